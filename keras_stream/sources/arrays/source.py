"""Arrays that are sliced on their first axis."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import xxhash

from keras_stream._util.checks import in_bytes
from keras_stream._util.digest import digest_of
from keras_stream._util.signatures import Signature, as_bytes, rows_to_compare
from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
    spell_path,
    spread,
)
from keras_stream.errors import ArgumentError, KerasStreamError, StorageError, located, warn
from keras_stream.formats.arrays.libraries import is_group, open_store
from keras_stream.formats.arrays.npy import MAX_ARRAY_BYTES
from keras_stream.formats.arrays.rasters import RowRaster
from keras_stream.formats.arrays.stores import ArrayStore, MemoryStore
from keras_stream.loads import LoadsBatches
from keras_stream.parts import X, Y
from keras_stream.scene import Raster, Scene
from keras_stream.source import Allocate, CacheSpace, Changing, ReadContext, Sample, classes_of
from keras_stream.sources.arrays.scenes import ArrayScenes, array_scene, grid_axes

# Up to this much in memory is copied once, into memory that all worker processes share.
MOST_SHARED_BYTES = 256 << 20
_WASTEFUL_INFLATION = 4
_LABEL_BLOCK_BYTES = 1 << 20
_DIGEST_BLOCK_BYTES = 8 << 20
_MIDDLE = 32
_SIGNATURE_ROWS = 256
_SIGNATURE_BYTES = 32 << 20


def _open_all(tree: Tree, name: str) -> Tree:
    """The same tree with a store for each array. `name` is what messages call it."""
    if tree is None:
        return None
    if isinstance(tree, tuple):
        return tuple(_open_all(branch, f"{name}[{place}]") for place, branch in enumerate(tree))
    if isinstance(tree, Mapping) and not is_group(tree):
        return {key: _open_all(branch, f"{name}[{key!r}]") for key, branch in tree.items()}
    with located(f"`{name}` cannot be read: ", KerasStreamError):
        return open_store(tree)


def _lists_as_tuples(tree: Any) -> Any:
    """A list of arrays as a tuple, since it means several inputs, as in `model.fit`."""
    if isinstance(tree, list) and tree and all(getattr(part, "shape", ()) for part in tree):
        return tuple(tree)
    return tree


class ArraySource(ArrayScenes, LoadsBatches, Changing):
    """A source whose sample i is row i of each array."""

    fixed_shapes = True

    def __init__(self, x: Any, y: Any, weight: Any, x_name: str = "x") -> None:
        """Open the arrays. `x_name` is what messages call `x`."""
        if x is None:
            raise ArgumentError(
                f"`{x_name}` must be an array, or a dict or tuple of arrays. Received None."
            )
        self._x_name = x_name
        self._stores: Sample = (
            _open_all(_lists_as_tuples(x), x_name),
            _open_all(_lists_as_tuples(y), "y"),
            _open_all(_lists_as_tuples(weight), "sample_weight"),
        )
        lengths = {
            self._spell(path): store.shape[0] for path, store in leaves_with_paths(self._stores)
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
        self._in_memory = len(in_memory) == len(stores)
        self._cannot_travel = held > MOST_SHARED_BYTES or any(
            not store.can_reopen for store in stores if store not in in_memory
        )
        self.needs_threads = self._cannot_travel or self._in_memory
        self._is_too_large = any(store.row_bytes > MAX_ARRAY_BYTES for store in stores)
        self.scene_axes = self._grid_axes()

    @property
    def input_stores(self) -> Tree:
        return self._stores[0]

    def _spell(self, path: TreePath) -> str:
        if path[0] != 0:
            return spell_path(path)
        return self._x_name + "".join(f"[{key!r}]" for key in path[1:])

    def for_functions(self) -> Self:
        source = copy.copy(self)
        source.needs_threads = self._cannot_travel
        return source

    def warn_of_inflation(self) -> None:
        for path, store in leaves_with_paths(self._stores):
            if store.inflation >= _WASTEFUL_INFLATION:
                warn(
                    f"`{self._spell(path)}` is stored in chunks of {store.inflation:,} rows, "
                    "and is too large to keep inflated, so a shuffled pass inflates a chunk for "
                    "most samples. Pass `cache=True` to pay that only once, or store it with one "
                    "row per chunk."
                )

    def __len__(self) -> int:
        return self._length

    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Tree:
        if self._is_too_large:
            raise ArgumentError(
                f"The rows of these arrays are past the limit of {in_bytes(MAX_ARRAY_BYTES)} for "
                "one sample. Read parts of them with `seq.patches`."
            )

        def rows_of(path: TreePath, store: ArrayStore) -> Array:
            rows = allocate((len(indices), *store.shape[1:]), store.dtype)
            if store.read(indices, rows):
                edit = f"The file of `{self._spell(path)}` was edited in the middle of a pass"
                if not store.is_open_for_writing:
                    raise StorageError(
                        f"{edit}, which would have both old and new rows. Edit it between epochs."
                    )
                reading.notices["edited array"] = (
                    f"{edit}. If you wrote to these rows, the pass has both old and new ones; "
                    "edit them between epochs."
                )
            return rows

        return map_with_paths(rows_of, self._stores)

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        sample: Sample = loaded
        return sample

    def _grid_axes(self, wanted: int = 0) -> int:
        x = self._stores[0]
        return grid_axes(len(x.shape) - 1, x.dtype, wanted) if isinstance(x, ArrayStore) else 0

    def open_scene(self, index: int) -> Scene:
        rasters: dict[TreePath, Raster] = {}
        for path, store in leaves_with_paths(self._stores):
            if len(store.shape) > self.scene_axes:
                if path not in (X, Y):
                    raise ArgumentError(
                        f"`{self._spell(path)}` has the shape {store.shape}, but only `x` and one "
                        "array as `y` can be cut into windows. Stack them as channels."
                    )
                rasters[path] = RowRaster(store, index, self._spell(path))
        return array_scene(rasters[X], rasters.get(Y), self.scene_axes)

    def scene_sample(self, index: int, x: Array, y: Array | None) -> Sample:
        def row_of(store: ArrayStore) -> Any:
            return _rows(store, np.array([index]))[0]

        _, labels, weights = self._stores
        return x, map_leaves(row_of, labels) if y is None else y, map_leaves(row_of, weights)

    def files_read(self) -> Iterator[str]:
        return (store.place[0] for store in leaves(self._stores) if store.place)

    def labels(self) -> Array | None:
        store = self._label_store()
        return None if store is None else _rows(store, np.arange(self._length))

    def outputs(self) -> Mapping[str, Array]:
        labels = self._stores[1]
        if not isinstance(labels, dict):
            return {}
        return {
            name: _rows(store, np.arange(self._length))
            for name, store in labels.items()
            if isinstance(store, ArrayStore) and len(store.shape) <= 2
        }

    def classes(self) -> Array | None:
        """The class of each sample, found a block at a time, since labels may be very large."""
        store = self._label_store()
        if store is None:
            return None
        step = max(1, _LABEL_BLOCK_BYTES // max(1, store.row_bytes))
        blocks = []
        for start in range(0, self._length, step):
            block = classes_of(_rows(store, np.arange(start, min(self._length, start + step))))
            if block is None:
                return None
            blocks.append(block)
        return np.concatenate(blocks)

    def _label_store(self) -> ArrayStore | None:
        store = self._stores[1]
        return store if isinstance(store, ArrayStore) and len(store.shape) <= 2 else None

    def watched(self) -> list[object]:
        stores = leaves(self._stores)
        return [store.version() or getattr(store, "array", None) for store in stores]

    def refresh(self) -> None:
        for store in leaves(self._stores):
            store.refresh()

    def signature(self) -> Signature:
        def sampled(store: ArrayStore) -> object:
            if isinstance(store, MemoryStore):
                return digest_of(store.array)
            if store.row_bytes > MAX_ARRAY_BYTES:
                return store.shape, _digest_of_middles(store)
            count = max(2, min(_SIGNATURE_ROWS, _SIGNATURE_BYTES // max(1, store.row_bytes)))
            return store.shape, digest_of(_rows(store, spread(self._length, count)))

        return {
            "kind": "arrays",
            "arrays": list(map(sampled, leaves(self._stores))),
            "labels": [self.values_digest(1), self.values_digest(2)],
        }

    def values_digest(self, side: int) -> str:
        """A digest of x, y or the weights, where those are on disk. `signature` has the others."""
        state = xxhash.xxh3_128()
        for store in leaves(self._stores[side]):
            if isinstance(store, MemoryStore):
                continue
            if store.row_bytes > MAX_ARRAY_BYTES:
                state.update(_digest_of_middles(store).encode())
                continue
            rows = rows_to_compare(self._length, self._length * store.row_bytes)
            step = max(1, _DIGEST_BLOCK_BYTES // max(1, store.row_bytes))
            for start in range(0, len(rows), step):
                state.update(as_bytes(_rows(store, rows[start : start + step])))
        return str(state.hexdigest())

    def cache_space(self) -> CacheSpace | None:
        stores = dict(leaves_with_paths(self._stores))
        versions = [
            digest_of(watched) if isinstance(watched, np.ndarray) else watched
            for watched in self.watched()
        ]
        if self._in_memory or any(version is None for version in versions):
            return None
        # Edited or replaced files take over the room of the old ones.
        settings = [
            (path, store.place, store.shape[1:], store.stored_dtype.str)
            for path, store in stores.items()
        ]
        block = int(max(store.inflation for store in stores.values()))
        data = next(store.place[0] for store in stores.values() if store.place)
        block_rows = block if block >= _WASTEFUL_INFLATION else 0
        return CacheSpace(data, settings, versions, block_rows=block_rows)

    def cache_keys(self, indices: Array, reading: ReadContext) -> list[bytes]:
        stamps = b" ".join([store.stamp() for store in leaves(self._stores)])
        return [b"%d\0%b" % (index, stamps) for index in indices.tolist()]


def _rows(store: ArrayStore, indices: Array) -> Array:
    out = np.empty((len(indices), *store.shape[1:]), store.dtype)
    store.read(indices, out)
    return out


def _digest_of_middles(store: ArrayStore) -> str:
    """A digest of the middle of some rows, where those are too large to be read whole."""
    middle = tuple(slice(size // 2, min(size, size // 2 + _MIDDLE)) for size in store.shape[1:])
    rows = spread(store.shape[0], _SIGNATURE_ROWS).tolist()
    return digest_of([digest_of(RowRaster(store, row, "x").read(middle)) for row in rows])
