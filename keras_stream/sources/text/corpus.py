"""Tokenises text once, into one file of ids in the user's cache folder."""

import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_integer
from keras_stream._util.digest import digest_of
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.columns.tables.cells import TEXT, ColumnRequest, ColumnType
from keras_stream.columns.tables.conform import conform
from keras_stream.columns.tables.scan import check_columns
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.formats.table_files import format_by_name
from keras_stream.formats.tables import open_table
from keras_stream.media.tokens.bare import BareTokenizer
from keras_stream.media.tokens.tokenizers import Tokenizer
from keras_stream.sources.text.source import TEXT_FILES, check_text
from keras_stream.sources.text.token_files import TokenFile, expand_files
from keras_stream.storage.compression import decompressed
from keras_stream.storage.derived import Copy, DerivedFiles
from keras_stream.storage.extent import Extent, Held
from keras_stream.storage.local import Storage
from keras_stream.storage.text import UTF8, check_encoding, open_text

StreamMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like `map`, on workers."""

# A tokenizer may need a hundred times the memory of its text.
_PIECE_CHARACTERS, TASK_CHARACTERS = 1 << 21, 1 << 19
_LAST_BREAK = (re.compile(r"(?s).*\S\r?\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)"))
_PROBE_CHARACTERS, _PROBES = 20_000, 4
_PACKED_TEXT = tuple(f".txt.{ending}" for ending in ("gz", "bz2", "xz", "zst", "zstd"))
_CORPUS_FILES = dataclasses.replace(TEXT_FILES, rare=TEXT_FILES.rare + _PACKED_TEXT)
_TOKEN_ENDINGS = (".npy", ".bin")


class _Piece(NamedTuple):
    """A document, or a part of a long one."""

    begins_document: bool
    text: str


class Prepared(NamedTuple):
    """How a corpus is to be tokenised."""

    tokenizer: BareTokenizer
    end: int | bool | None
    """The id that ends a document: False if there is to be none, and `None` if none is known."""
    digest: object
    """Of all that decides the ids, apart from the text."""


class Corpus:
    """Documents of text: one for each file, or for each row of a table that has these `columns`."""

    def __init__(
        self,
        files: Any,
        columns: Sequence[str],
        encoding: str,
        storage_options: dict[str, Any] | None,
    ) -> None:
        self._columns, self._encoding = list(columns), check_encoding(encoding) or UTF8
        self._warnings: list[str] = []
        if columns:
            # The default leaves it to the table's reader, which takes no encoding for some formats.
            named = None if self._encoding == UTF8 else encoding
            self._table = table = open_table(
                files, storage_options, named=self._columns, encoding=named
            )
            check_columns(table, dict.fromkeys(columns, ColumnRequest()))
            self.name, self._copies = table.name, table.copies
            return
        self._storage, self._paths = storage, paths = expand_files(
            files, _CORPUS_FILES, storage_options
        )
        for path in paths:
            if format_by_name(path) or path.lower().endswith(_TOKEN_ENDINGS):
                raise ArgumentError(
                    f"`tokenizer` needs text, but {path!r} is no plain text file.",
                    Fix("column", purpose="if it is a table"),
                )
        stamps = list(map(storage.stamp, paths))
        storage.keep_to(dict(zip(paths, stamps, strict=True)))
        version = list(zip(map(storage.identify, paths), stamps, strict=True))
        self.name, self._copies = repr(paths[0]), DerivedFiles.of_group(version)

    def _pieces(self) -> Iterator[_Piece]:
        if self._columns:
            yield from (_Piece(True, text) for row in self.rows() for text in row if text)
            return
        for path in self._paths:
            yield from _of_file(self._storage, path, self._encoding)

    def rows(self) -> Iterator[tuple[str, ...]]:
        """The texts of each row of the table. A null is a text with nothing in it."""
        want = ColumnRequest(ColumnType(TEXT), default="")
        for part in self._table.parts:
            for _, chunk in part.chunks(dict.fromkeys(self._columns, want), self._warnings):
                texts = []
                for column in self._columns:
                    with part.naming(column):
                        cells = conform(chunk[column], want)
                        if cells.problems:
                            raise DataError(next(iter(cells.problems.values())).text)
                    texts.append([text or "" for text in cells.values])
                yield from zip(*texts, strict=True)

    def prepared(self, given: Any, end_token: int | bool | None) -> Prepared:
        tokenizer = Tokenizer(given, never_cuts=True)
        if end_token is not False and end_token is not None:
            check_integer("end_token", end_token, 0, "False")
        end = tokenizer.end_id if end_token is None else end_token
        # No digest of code is complete, so what it makes of some text counts too.
        probes = [text[:_PROBE_CHARACTERS] for _, text in itertools.islice(self._pieces(), _PROBES)]
        digest = digest_of(
            (tokenizer, list(map(tokenizer, probes)), end, self._columns, self._encoding)
        )
        return Prepared(BareTokenizer(tokenizer, probes[0] if probes else ""), end, digest)

    def stored(self, what: object, runs: Callable[[], Iterable[Array]], verbose: bool) -> TokenFile:
        """These runs of int32 as one file. They are made now, unless an earlier run kept them."""

        def write(copy: Copy | io.BytesIO) -> None:
            with progress_bar("Tokenising", "tokens", show=verbose) as bar:
                for ids in runs():
                    copy.write(ids.data)
                    bar.update(len(ids))

        if self._copies is None:
            write(held := io.BytesIO())
            extent: Extent = Held(held.getbuffer())
        else:
            extent = self._copies.made(what, write)
        for message in dict.fromkeys(self._warnings):
            warn(message)
        return TokenFile(self.name, extent, np.dtype(np.int32))

    def tokenized(self, prepared: Prepared, run: StreamMap, verbose: bool) -> TokenFile:
        """The ids of all documents."""
        tokenizer, end, digest = prepared

        def runs() -> Iterator[Array]:
            tasks = _tasks(self._pieces(), end, tokenizer.opening, tokenizer.closing)
            return run(functools.partial(_encoded, tokenizer), tasks)

        return self.stored(digest, runs, verbose)


def _of_file(storage: Storage, path: str, codec: str) -> Iterator[_Piece]:
    """The text of a file, which may be compressed, in pieces."""
    with (
        storage.open(path) as file,
        open_text(decompressed(file, path), path, codec, newline="") as stream,
    ):
        rest, is_first = "", True
        while True:
            more = stream.read(_PIECE_CHARACTERS)
            check_text(more, path, codec)
            if not (text := rest + more):
                return
            end = _last_break(text) if len(more) == _PIECE_CHARACTERS else len(text)
            yield _Piece(is_first, text[:end])
            rest, is_first = text[end:], False


def _last_break(text: str) -> int:
    """Where the last line or else the last word begins. A cut there changes the fewest tokens."""
    for pattern in _LAST_BREAK:
        if found := pattern.match(text):
            return found.end()
    return len(text)


def _tasks(
    pieces: Iterator[_Piece], end: int | bool | None, opening: list[int], closing: list[int]
) -> Iterator[list[str | int]]:
    """Work for one worker at a time: texts, and the single ids that go between them."""
    task: list[str | int] = []
    size = 0
    for number, (begins, text) in enumerate(pieces):
        if begins and number:
            if end is None:
                raise ArgumentError(
                    "There are several documents, and the tokenizer has no token to put between "
                    "them.",
                    Fix("end_token", purpose="with its id"),
                    Fix("end_token", "False", "for none"),
                )
            task += closing if end is False else [*closing, end]
        task += [*opening, text] if begins else [text]
        if (size := size + len(text)) >= TASK_CHARACTERS:
            yield task
            task, size = [], 0
    task += closing
    if task:
        yield task


def _encoded(tokenizer: BareTokenizer, task: list[str | int]) -> Array:
    """A task's texts and single ids as one array."""
    parts = (tokenizer(item) if isinstance(item, str) else [item] for item in task)
    return np.concatenate(list(parts), dtype=np.int32)
