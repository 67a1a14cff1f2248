"""Sequences of arrays."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_stream.data.arrays.files import ARRAY_FILES, ArrayFilesSource, has_any_key
from keras_stream.data.arrays.source import ArraySource
from keras_stream.data.arrays.splits import find_array_splits
from keras_stream.data.files import index_folder
from keras_stream.data.lists.file_lists import as_files
from keras_stream.data.lists.like import FileRecipe
from keras_stream.data.lists.listed import Listed, ListOptions, as_column
from keras_stream.errors import ArgumentError
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import Source
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import Listing
from keras_stream.storage.paths import PathTable
from keras_stream.storage.patterns import as_patterns, expand
from keras_stream.storage.split_names import refuse_splits
from keras_stream.storage.split_search import SplitSearch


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

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> None:
        checked = checked_options(self, options)
        source = ArraySource(x, y, sample_weight)
        if checked.shuffle and not checked.cache:
            source.warn_of_inflation()
        super().__init__(source, **options)

    def like(self, data: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Return an ordered view of other arrays, with this sequence's options.

        Args:
            data: As `x` in the constructor.
            y, sample_weight: As in the constructor.
        """
        return self._view_of_other(ArraySource(data, y, sample_weight))

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        names = [options.pop(part, None) for part in ("x", "y", "sample_weight")]
        return find_array_splits(root, *names)


class ArrayFilesSequence(FileSequence):
    """Reads one `.npy` or `.npz` file per sample. The first axis may vary, and is padded per batch.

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

    _ks_kind = ARRAY_FILES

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
            recipe = FileRecipe.of_folder(
                ARRAY_FILES, found, labels, None, False, verbose, storage_options
            )
        else:
            shared = ListOptions.shared(options)
            listed = ListOptions(storage_options=storage_options, verbose=verbose, **shared)
            if isinstance(files, str | os.PathLike):
                paths = _find(files, verbose, storage_options)
                found = listed.read_labels(as_column("labels", labels, len(paths)))
            else:
                paths, found, *_ = listed.read(as_files(files, "files"), labels, ARRAY_FILES)
            recipe = FileRecipe(ARRAY_FILES, listed)
        source = ArrayFilesSource(paths, x, y, found)
        super().__init__(source, **options)
        self._ks_recipe, self._ks_keys = recipe, source.keys

    def _source_like(self, listed: Listed) -> Source:
        if listed.weights is not None:
            raise ArgumentError("An `ArrayFilesSequence` takes no `sample_weight`.")
        x, y = self._ks_keys
        y = y if has_any_key(listed.paths, y) else None
        return ArrayFilesSource(listed.paths, x, y, listed.labels)

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        search = SplitSearch.of_samples(root, ARRAY_FILES, options.get("storage_options"))
        return dataclasses.replace(search, takes_files=options.get("labels") is None).places()


def _find(files: Any, verbose: bool, storage_options: dict[str, Any] | None) -> PathTable:
    (pattern,) = as_patterns(files)
    storage = storage_for(pattern, storage_options)
    if storage.is_folder(pattern):
        folder = files if isinstance(files, str) else pattern
        paths = Listing(folder, ARRAY_FILES, False, verbose, storage_options).flat()
        refuse_splits(pattern, paths.spelled(np.arange(len(paths))))
        return paths
    return PathTable.from_list(storage, expand(storage, [pattern], storage.names_in))
