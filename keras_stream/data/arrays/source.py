"""Arrays that are sliced on their first axis."""

from typing import Any

import numpy as np

from keras_stream._util.digest import digest_of
from keras_stream._util.trees import (
    Array,
    Path,
    Tree,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
    spell_path,
)
from keras_stream.data.arrays.stores import MemoryStore, Store, open_store
from keras_stream.errors import ArgumentError, KerasStreamError, warn
from keras_stream.source import Allocate, Reading, Sample, Source

# Up to this much in memory is copied once, into memory that all worker processes share.
MOST_SHARED_BYTES = 256 << 20
_WASTEFUL_INFLATION = 4
_SIGNATURE_ROWS, _SIGNATURE_BYTES = 256, 32 << 20


def _open(path: Path, value: Any) -> Store:
    try:
        return open_store(value)
    except KerasStreamError as error:
        raise type(error)(f"`{spell_path(path)}` cannot be read: {error}") from None


def _lists_as_tuples(tree: Any) -> Any:
    """As in `model.fit`, a list of arrays means several inputs."""
    if isinstance(tree, list) and tree and all(getattr(part, "shape", ()) for part in tree):
        return tuple(tree)
    return tree


class ArraySource(Source):
    fixed_shapes = True

    def __init__(self, x: Any, y: Any, weight: Any, has_functions: bool) -> None:
        if x is None:
            raise ArgumentError(
                "`x` must be an array, or a dict or tuple of arrays. Received None."
            )
        self._stores: Sample = map_with_paths(_open, tuple(map(_lists_as_tuples, (x, y, weight))))
        lengths = {
            spell_path(path): store.shape[0] for path, store in leaves_with_paths(self._stores)
        }
        if len(set(lengths.values())) != 1:
            found = ", ".join(
                f"{name} has {length:,}" for name, length in list(lengths.items())[:20]
            )
            raise ArgumentError(
                f"All arrays need the same number of rows, one per sample, but {found}."
            )
        self._length: int = next(iter(lengths.values()))
        stores = leaves(self._stores)
        in_memory = [store for store in stores if isinstance(store, MemoryStore)]
        held = sum(store.array.nbytes for store in in_memory)
        # Copying rows needs no other process; user code and files do gain from one.
        self.stays_here = (
            held > MOST_SHARED_BYTES
            or (len(in_memory) == len(stores) and not has_functions)
            or any(not store.travels for store in stores if store not in in_memory)
        )
        self._in_memory = len(in_memory) == len(stores)
        label = self._stores[1]
        self.surveys_labels = isinstance(label, Store) and len(label.shape) <= 2

    def warn_of_inflation(self) -> None:
        for path, store in leaves_with_paths(self._stores):
            if store.inflation >= _WASTEFUL_INFLATION:
                warn(
                    f"`{spell_path(path)}` is stored in chunks of {store.inflation:,} rows, and is "
                    f"too large to keep inflated, so a shuffled pass inflates a chunk for most "
                    f"samples. Pass `cache=True` to pay that only once, or store it with one row "
                    f"per chunk."
                )

    def __len__(self) -> int:
        return self._length

    def load_batch(self, indices: Array, allocate: Allocate, reading: Reading) -> Tree:
        return map_leaves(lambda store: _rows(store, indices, allocate), self._stores)

    def load(self, index: int, reading: Reading) -> Tree:
        rows = self.load_batch(np.array([index]), np.empty, reading)
        return map_leaves(lambda batch: batch[0], rows)

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        sample: Sample = loaded
        return sample

    def survey(self, indices: Array, what: str) -> Array:
        return _rows(self._stores[1], indices, np.empty)

    def signature(self) -> object:
        def sampled(store: Store) -> object:
            if isinstance(store, MemoryStore):
                return digest_of(store.array)
            count = max(2, min(_SIGNATURE_ROWS, _SIGNATURE_BYTES // max(1, store.row_bytes)))
            rows = np.unique(np.linspace(0, self._length - 1, count).astype(np.int64))
            return store.shape, digest_of(_rows(store, rows, np.empty))

        return list(map(sampled, leaves(self._stores)))

    def cache_space(self) -> tuple[str, object] | None:
        if self._in_memory:
            return None
        described = []
        for path, store in leaves_with_paths(self._stores):
            version = digest_of(store.array) if isinstance(store, MemoryStore) else store.version()
            if version is None:
                return None
            described.append((path, store.shape, store.stored_dtype.str, version))
        return f"arrays of {self._length:,} rows", described

    def cache_keys(self, indices: Array, reading: Reading) -> list[bytes]:
        return [b"%d" % index for index in indices.tolist()]


def _rows(store: Store, indices: Array, allocate: Allocate) -> Array:
    out = allocate((len(indices), *store.shape[1:]), store.dtype)
    store.read(indices, out)
    return out
