"""Sequences of text files, and of the tokens of a language model."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from keras_stream._util.checks import check_choice, check_integer, check_kind
from keras_stream.data.files import index_folder
from keras_stream.data.lists.like import FileRecipe
from keras_stream.data.lists.listed import Listed
from keras_stream.data.tables.opening import search_tables
from keras_stream.data.text.corpus import Corpus
from keras_stream.data.text.source import TEXT_FILES, TextSource
from keras_stream.data.text.token_files import (
    TOKEN_FILES,
    TokenSource,
    in_shared_order,
    open_token_files,
)
from keras_stream.data.text.tokens import TEXT_OPTION_NAMES, TextOptions
from keras_stream.errors import ArgumentError
from keras_stream.loader.options import Options
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.hosts import find_hosts
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import Source, X
from keras_stream.storage.split_search import SplitSearch
from keras_stream.workers.supervisor import map_in_parallel

# WikiText names its files `wiki.train.raw` and `wiki.train.tokens`.
_CORPUS_FILES = dataclasses.replace(TEXT_FILES, rare=(".raw", ".tokens"))


class TextFolderSequence(FileSequence):
    """Reads a folder with one subfolder of `.txt` files per class.

    It takes the arguments of `keras.utils.text_dataset_from_directory`. With a `tokenizer`, batches
    are int32 ids and train on every backend. Without one they are strings, which only TensorFlow
    models take.

    Args:
        directory: The folder.
        max_length: Keep only this many characters of each file.
        format: It has no effect, and is accepted so that Keras's calls work unchanged.
        encoding: That of the files.
        **options: The folder options, text options, file options and options of every sequence.

    Text options:
        tokenizer: A function from a string to ids, a Hugging Face tokenizer, or an adapted
            `TextVectorization` layer. It runs on the workers. Where a sample has several texts, it
            is for those in `x`, or else those in `y`; a dict from columns to tokenizers chooses
            otherwise.
        sequence_length: Cut and pad each text to this many ids. By default a batch is padded to its
            longest. With `buckets`, this only cuts.
        padding_mask: Give `{"token_ids", "padding_mask"}` in place of the ids, as KerasHub's models
            take it. The mask comes from the lengths, so 0 may be a real token.

    Example:

    ```python
    seq = ks.TextFolderSequence("reviews", tokenizer=lambda text: list(text.encode()))
    ```
    """

    _ks_kind = TEXT_FILES

    def __init__(
        self,
        directory: str | os.PathLike[str],
        labels: Any = "inferred",
        label_mode: str | None = "int",
        class_names: Sequence[str] | None = None,
        batch_size: int | None = Options.batch_size,
        max_length: int | None = None,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        validation_split: float | None = None,
        subset: str | None = None,
        follow_links: bool = False,
        format: str = "tf",
        verbose: bool = True,
        *,
        encoding: str = "utf-8",
        storage_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_choice("format", format, ("tf", "grain"))
        options.update(batch_size=batch_size, shuffle=shuffle, seed=seed)
        tokens = TextOptions.take(options).by_name(["x"], []).get("x")
        checked = checked_options(self, options, *TEXT_OPTION_NAMES)
        how = label_mode, class_names, follow_links, verbose, storage_options
        paths, found = index_folder(directory, TEXT_FILES, labels, *how)
        tokens = tokens and tokens.placed(X, "", checked.pad_value)
        source = TextSource(paths, found, tokens, encoding, max_length)
        source.verbose = verbose
        super().__init__(source, **options)
        self._ks_text_options = tokens, encoding, max_length
        self._ks_recipe = FileRecipe.of_folder(
            TEXT_FILES, found, labels, class_names, follow_links, verbose, storage_options
        )
        self._keep_subset(validation_split, subset)

    def _source_like(self, listed: Listed) -> Source:
        if listed.weights is not None:
            raise ArgumentError("A `TextFolderSequence` takes no `sample_weight`.")
        source = TextSource(listed.paths, listed.labels, *self._ks_text_options)
        source.verbose = self._ks_recipe.options.verbose
        return source


class _TokenRecipe(NamedTuple):
    """See `TokenSequence` for what each one means."""

    sequence_length: int
    dtype: Any
    tokenizer: Any
    column: str | None
    end_token: int | bool | None
    encoding: str
    storage_options: dict[str, Any] | None
    verbose: bool

    def open(self, files: Any, options: Options) -> TokenSource:
        files, is_sorted = in_shared_order(files, find_hosts(options).total > 1)
        if self.tokenizer is None:
            opened = open_token_files(files, self.dtype, self.storage_options)
        else:
            run = functools.partial(
                map_in_parallel, workers=options.workers, processes=options.use_multiprocessing
            )
            corpus = Corpus(files, self.column, self.encoding, self.storage_options)
            opened = [corpus.tokenized(self.tokenizer, self.end_token, run, self.verbose)]
        return TokenSource(opened, self.sequence_length, is_sorted)


class TokenSequence(StreamSequence):
    """Gives `(ids, next_ids)` for a language model, as int32 of shape (batch, sequence_length).

    The files count as one run of tokens, and each token after the first is predicted once in a
    pass. A last part that is shorter than a window is left out.

    Args:
        files: A file, folder, glob or list: `.npy` files or raw files of ids, or text with a
            `tokenizer`.
        sequence_length: The number of tokens in a window.
        dtype: The type of the ids in raw files, such as `"uint16"`. It is never guessed.
        tokenizer: As for `TextFolderSequence`. The text is tokenised once, into the user's cache
            folder. Each file is one document.
        column: Read the text from this column of anything that `TableSequence` reads. Each row is
            then one document.
        end_token: The id to put between documents, or False for none. By default it is the
            tokenizer's `eos_token_id`.
        encoding: That of text files.
        **options: The file options and options of every sequence.

    Example:

    ```python
    np.arange(1000, dtype="uint16").tofile("train.bin")
    seq = ks.TokenSequence("train.bin", sequence_length=64, dtype="uint16")
    ```
    """

    def __init__(
        self,
        files: Any,
        sequence_length: int,
        dtype: Any = None,
        tokenizer: Any = None,
        *,
        column: str | None = None,
        end_token: int | bool | None = None,
        encoding: str = "utf-8",
        storage_options: dict[str, Any] | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        checked = checked_options(self, options)
        check_integer("sequence_length", sequence_length, 1)
        check_kind("column", column, str | None, "the name of a column")
        if tokenizer is None and (column is not None or end_token is not None):
            raise ArgumentError("`column` and `end_token` are for text, and need a `tokenizer`.")
        if tokenizer is not None and dtype is not None:
            raise ArgumentError("`dtype` is for files of ids, and `tokenizer` for text. Pass one.")
        self._ks_recipe = _TokenRecipe(
            sequence_length, dtype, tokenizer, column, end_token, encoding, storage_options, verbose
        )
        super().__init__(self._ks_recipe.open(files, checked), **options)

    def like(self, data: Any) -> Self:
        """Return an ordered view of other tokens or text, with this sequence's options.

        Args:
            data: As `files` in the constructor.
        """
        return self._view_of_other(self._ks_recipe.open(data, self._ks_loader.options))

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        storage_options = options.get("storage_options")
        if options.get("column") is not None:
            return search_tables(root, storage_options).places()
        kind = TOKEN_FILES if options.get("tokenizer") is None else _CORPUS_FILES
        search = SplitSearch.of_samples(root, kind, storage_options)
        return dataclasses.replace(search, takes_files=True).places()
