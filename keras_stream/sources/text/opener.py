"""Opens text files, and the tokens of a language model."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from keras_stream._util.checks import check_integer
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.formats.tables import search_tables
from keras_stream.loader.parent.loader import FindHosts
from keras_stream.loader.parent.options import Options
from keras_stream.media.tokens.tokens import Tokens
from keras_stream.parts import X
from keras_stream.source import Source
from keras_stream.sources.arguments import (
    FORMAT,
    WITHOUT_KERAS,
    Caller,
    FileOptions,
    check_format,
    text_options,
)
from keras_stream.sources.files.listed import Listed
from keras_stream.sources.files.opener import FilesRecipe, Medium, open_folder
from keras_stream.sources.keywords import (
    FileKeywords,
    Folder,
    FolderKeywords,
    SequenceKeywords,
    TextKeywords,
)
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Splits
from keras_stream.sources.text.corpus import Corpus, StreamMap
from keras_stream.sources.text.examples import ExampleSource, Packer
from keras_stream.sources.text.source import TEXT_FILES, TextSource
from keras_stream.sources.text.token_files import (
    TOKEN_FILES,
    TokenSource,
    in_shared_order,
    open_token_files,
)
from keras_stream.storage.split_search import SplitSearch
from keras_stream.workers.supervisor import map_in_parallel

ENCODING = "utf-8"
# WikiText names its files `wiki.train.raw` and `wiki.train.tokens`.
_SPLIT_FILES = dataclasses.replace(TEXT_FILES, rare=(".raw", ".tokens"))


class TextFolderKeywords(FolderKeywords, TextKeywords, FileKeywords, SequenceKeywords):
    """The `**options` of `open_text_folder`."""


@dataclasses.dataclass(frozen=True)
class TextFiles(Medium):
    """Text files, and how to read them."""

    kind = TEXT_FILES

    tokens: Tokens | None
    encoding: str
    max_length: int | None

    def source(self, listed: Listed) -> TextSource:
        if listed.weights is not None:
            raise ArgumentError("A `TextFolderSequence` takes no `sample_weight`.")
        return TextSource(listed.paths, listed.labels, self.tokens, self.encoding, self.max_length)


def open_text_folder(
    directory: Folder,
    *,
    max_length: int | None = None,
    format: str = FORMAT,
    encoding: str = ENCODING,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[TextFolderKeywords],
) -> Opened[FilesRecipe]:
    """Open what `TextFolderSequence` reads."""
    checked = caller.check(open_text_folder, options)
    check_format(format)
    tokens = text_options(options, checked).by_name(["x"], []).get("x")
    tokens = tokens and tokens.placed(X, "", checked.pad_value)
    texts = TextFiles(tokens, encoding, max_length)
    return open_folder(texts, directory, caller, options, checked)


@dataclasses.dataclass(frozen=True)
class TokenRecipe:
    """The arguments of `TokenSequence` that say how its files are read."""

    sequence_length: int
    dtype: Any
    tokenizer: Any
    columns: tuple[str, ...]
    end_token: int | bool | None
    encoding: str
    storage_options: dict[str, Any] | None
    verbose: bool
    find_hosts: FindHosts

    def open(self, files: Any, options: Options) -> "Opened[TokenRecipe]":
        files, is_sorted = in_shared_order(files, self.find_hosts(options).total > 1)
        if self.tokenizer is None:
            opened = open_token_files(files, self.dtype, self.storage_options)
            return Opened(TokenSource(opened, self.sequence_length, is_sorted), options, self)
        corpus = Corpus(files, self.columns, self.encoding, self.storage_options)
        prepared = corpus.prepared(self.tokenizer, self.end_token)
        run: StreamMap = functools.partial(
            map_in_parallel, workers=options.workers, processes=options.use_multiprocessing
        )
        if prepared.tokenizer.needs_threads:
            run = map
        if len(self.columns) == 2:
            packer = Packer(corpus, prepared, self.sequence_length, options)
            packed = packer.packed(run, self.verbose)
            return Opened(ExampleSource([packed], self.sequence_length, is_sorted), options, self)
        opened = [corpus.tokenized(prepared, run, self.verbose)]
        return Opened(TokenSource(opened, self.sequence_length, is_sorted), options, self)

    def like(self, original: Source, options: Options, data: Any) -> "Opened[TokenRecipe]":
        return self.open(data, options)


def open_tokens(
    files: Any,
    sequence_length: int,
    dtype: Any = None,
    tokenizer: Any = None,
    *,
    column: str | Sequence[str] | None = None,
    end_token: int | bool | None = None,
    encoding: str = ENCODING,
    storage_options: dict[str, Any] | None = None,
    verbose: bool = FileOptions.verbose,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[SequenceKeywords],
) -> Opened[TokenRecipe]:
    """Open what `TokenSequence` reads."""
    checked = caller.check(open_tokens, options)
    check_integer("sequence_length", sequence_length, 1)
    columns = _as_columns(column)
    if tokenizer is None and (column is not None or end_token is not None):
        raise ArgumentError("`column` and `end_token` are for text, and need a `tokenizer`.")
    if tokenizer is not None and dtype is not None:
        raise ArgumentError("`dtype` is for files of ids, and `tokenizer` for text. Pass one.")
    recipe = TokenRecipe(
        sequence_length=sequence_length,
        dtype=dtype,
        tokenizer=tokenizer,
        columns=columns,
        end_token=end_token,
        encoding=encoding,
        storage_options=storage_options,
        verbose=verbose,
        find_hosts=caller.find_hosts,
    )
    return recipe.open(files, checked)


def _as_columns(column: Any) -> tuple[str, ...]:
    if column is None or isinstance(column, str):
        return () if column is None else (column,)
    is_pair = isinstance(column, tuple | list) and len(column) == 2
    if not (is_pair and all(isinstance(name, str) for name in column) and column[0] != column[1]):
        raise ArgumentTypeError(
            '`column` must be the name of a column, or two names such as ("prompt", "answer"). '
            f"Received: column={column!r:.200}."
        )
    return tuple(column)


def find_token_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    storage_options = options.get("storage_options")
    if options.get("column") is not None:
        return Splits(search_tables(root, storage_options).places())
    kind = TOKEN_FILES if options.get("tokenizer") is None else _SPLIT_FILES
    search = SplitSearch.of_samples(root, kind, storage_options)
    return Splits(dataclasses.replace(search, takes_files=True).places())
