"""Sequences of arrays."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.option_groups import EVERY, FILE
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.arguments import FileOptions
from keras_stream.sources.arrays.opener import (
    ArrayFiles,
    find_arrays_splits,
    open_array_files,
    open_arrays,
)
from keras_stream.sources.keywords import MoreKeywords


@shows_options(EVERY)
class ArraySequence(StreamSequence):
    """Reads rows of arrays that are never loaded whole: memmaps, `.npy` paths, HDF5 and Zarr.

    Each worker opens the files itself. Arrays in memory are read by threads, without a copy; only
    with `transform` or `augment`, and up to 256 MB, do processes get one shared copy.

    Args:
        x: An array, memmap, `.npy` path, h5py dataset or Zarr array, or a dict or tuple of them.
        y, sample_weight: Likewise.
        **options: The options of every sequence.

    Example:

    ```python
    np.save("x.npy", np.zeros((100, 32, 32, 3), "uint8"))
    model.fit(ks.ArraySequence("x.npy", np.arange(100) % 2))
    ```
    """

    _find_splits = staticmethod(find_arrays_splits)

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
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
        opened = open_arrays(
            x,
            y,
            sample_weight,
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

    def like(self, data: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Return an ordered view of other arrays, with this sequence's options.

        Args:
            data: As `x` in the constructor.
            y, sample_weight: As in the constructor.
        """
        return self._like(data, y, sample_weight)


@shows_options(FILE, EVERY)
class ArrayFilesSequence(FileSequence):
    """Reads one `.npy` or `.npz` file per sample. The first axis may vary, and is padded per batch.

    Args:
        files: A folder, a glob, or a list of files.
        x: An npz key, or a list of keys, which gives a dict. By default all keys but `y`, as a dict
            if there are several.
        y: Likewise. By default there are no labels.
        labels: In place of `y`: one label per file, the path of a `.npy` file for each, or
            `"inferred"` for a folder per class.
        **options: The file options and options of every sequence.

    Example:

    ```python
    seq = ks.ArrayFilesSequence("scans/*.npz", x="rad", transform=lambda x, y: (x, x))
    ```
    """

    _find_splits = staticmethod(ArrayFiles.find_splits)

    def __init__(
        self,
        files: Any,
        x: str | Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        *,
        labels: Any = None,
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
        opened = open_array_files(
            files,
            x,
            y,
            labels=labels,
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
