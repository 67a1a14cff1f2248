"""Sequences of text files, and of the tokens of a language model."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.option_groups import EVERY, FILE, FOLDER, TEXT
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.arguments import FORMAT, FileOptions
from keras_stream.sources.files.opener import FolderOptions
from keras_stream.sources.keywords import Folder, MoreKeywords
from keras_stream.sources.text.opener import (
    ENCODING,
    TextFiles,
    find_token_splits,
    open_text_folder,
    open_tokens,
)


@shows_options(FOLDER, TEXT, FILE, EVERY)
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

    Example:

    ```python
    seq = ks.TextFolderSequence("reviews", tokenizer=lambda text: list(text.encode()))
    ```
    """

    _find_splits = staticmethod(TextFiles.find_splits)

    def __init__(
        self,
        directory: Folder,
        labels: Any = FolderOptions.labels,
        label_mode: str | None = FolderOptions.label_mode,
        class_names: Sequence[str] | None = None,
        batch_size: int | None = Options.batch_size,
        max_length: int | None = None,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        validation_split: float | None = None,
        subset: str | None = None,
        follow_links: bool = FolderOptions.follow_links,
        format: str = FORMAT,
        verbose: bool = FileOptions.verbose,
        *,
        encoding: str = ENCODING,
        storage_options: dict[str, Any] | None = None,
        tokenizer: Any = None,
        sequence_length: int | None = None,
        padding_mask: bool = False,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreKeywords],
    ) -> None:
        opened = open_text_folder(
            directory,
            labels=labels,
            label_mode=label_mode,
            class_names=class_names,
            batch_size=batch_size,
            max_length=max_length,
            shuffle=shuffle,
            seed=seed,
            validation_split=validation_split,
            subset=subset,
            follow_links=follow_links,
            format=format,
            verbose=verbose,
            encoding=encoding,
            storage_options=storage_options,
            tokenizer=tokenizer,
            sequence_length=sequence_length,
            padding_mask=padding_mask,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)


@shows_options(FILE, EVERY)
class TokenSequence(StreamSequence):
    """Gives `(ids, next_ids)` for a language model, as int32 of shape (batch, sequence_length).

    The files count as one run of tokens, and each token after the first is predicted once in a
    pass. A last part that is shorter than a window is left out.

    Args:
        files: A file, folder, glob or list: `.npy` files or raw files of ids, or text with a
            `tokenizer`. Text may be compressed.
        sequence_length: The number of tokens in a window.
        dtype: The type of the ids in raw files, such as `"uint16"`. It is never guessed.
        tokenizer: As for `TextFolderSequence`. The text is tokenised once, into the user's cache
            folder. Each file is one document.
        column: Read the text from this column of anything that `TableSequence` reads. Each row is
            then one document. Two names, such as `("prompt", "answer")`, pack whole examples into
            windows, and give `(ids, next_ids, weights)` with weight 0 for prompts and padding.
        end_token: The id to put between documents, or False for none. By default it is the
            tokenizer's `eos_token_id`.
        encoding: That of text files, or of a CSV table.
        **options: The file options and options of every sequence.

    Example:

    ```python
    np.arange(1000, dtype="uint16").tofile("train.bin")
    seq = ks.TokenSequence("train.bin", sequence_length=64, dtype="uint16")
    ```
    """

    _find_splits = staticmethod(find_token_splits)

    def __init__(
        self,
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
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreKeywords],
    ) -> None:
        opened = open_tokens(
            files,
            sequence_length,
            dtype,
            tokenizer,
            column=column,
            end_token=end_token,
            encoding=encoding,
            storage_options=storage_options,
            verbose=verbose,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)

    def like(self, data: Any) -> Self:
        """Return an ordered view of other tokens or text, with this sequence's options.

        Args:
            data: As `files` in the constructor.
        """
        return self._like(data)
