"""Sequences of arrays."""

import os
from collections.abc import Sequence
from typing import Any

from keras_stream.data.arrays.files import ARRAY_FILES, ArrayFilesSource
from keras_stream.data.arrays.source import ArraySource
from keras_stream.data.files import index_folder
from keras_stream.data.lists.file_lists import as_files
from keras_stream.data.lists.listed import ListOptions, as_column
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import Listing
from keras_stream.storage.paths import PathTable
from keras_stream.storage.patterns import as_patterns, expand


class ArraySequence(StreamSequence):
    """Reads rows of arrays that are never loaded whole: memmaps, `.npy` paths, HDF5 and Zarr.

    Each worker opens the files itself. Arrays in memory are read by threads, without a copy; only
    with `transform` or `augment`, and up to 256 MB, do processes get one shared copy.

    Every read is shuffled unless `shuffle=False`; for predictions use `ordered()` or `ks.predict`.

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

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> None:
        checked = checked_options(self, options)
        source = ArraySource(x, y, sample_weight)
        if checked.shuffle and not checked.cache:
            source.warn_of_inflation()
        super().__init__(source, **options)


class ArrayFilesSequence(StreamSequence):
    """Reads one `.npy` or `.npz` file per sample. The first axis may vary, and is padded per batch.

    Every read is shuffled unless `shuffle=False`; for predictions use `ordered()` or `ks.predict`.

    Args:
        files: A folder, a glob, or a list of files.
        x: An npz key, or a list of keys, which gives a dict. By default all keys but `y`, as a dict
            if there are several.
        y: Likewise. By default there are no labels.
        labels: In place of `y`: one label per file, or `"inferred"` for a folder per class.
        **options: The file options and options of every sequence.

    Example:

    ```python
    seq = ks.ArrayFilesSequence("scans/*.npz", x="rad", transform=lambda x, y: (x, x))
    ```
    """

    def __init__(
        self,
        files: Any,
        x: str | Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        *,
        labels: Any = None,
        storage_options: dict[str, Any] | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        checked_options(self, options)
        if isinstance(labels, str):
            paths, found = index_folder(
                files, ARRAY_FILES, labels, "int", None, False, verbose, storage_options
            )
        else:
            listed = ListOptions(storage_options=storage_options, **ListOptions.shared(options))
            if isinstance(files, str | os.PathLike):
                paths = _find(files, verbose, storage_options)
                found = listed.read_labels(as_column("labels", labels, len(paths)))
            else:
                paths, found, *_ = listed.read(as_files(files, "files"), labels, ARRAY_FILES)
        super().__init__(ArrayFilesSource(paths, x, y, found), **options)


def _find(files: Any, verbose: bool, storage_options: dict[str, Any] | None) -> PathTable:
    (pattern,) = as_patterns(files)
    storage = storage_for(pattern, storage_options)
    if storage.is_folder(pattern):
        return Listing(pattern, ARRAY_FILES, False, verbose, storage_options).flat()
    return PathTable.from_list(storage, expand(storage, [pattern], storage.names_in))
