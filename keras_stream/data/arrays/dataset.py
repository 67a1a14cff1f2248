"""What one `.npy`, `.npz`, HDF5 or Zarr file holds, with a guess at which arrays are x and y."""

import os
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import extra, some_of, suggestion
from keras_stream._util.trees import Shape
from keras_stream.data.arrays.libraries import open_store
from keras_stream.data.arrays.source import ArraySource
from keras_stream.data.datasets.base import (
    LABEL_NAME,
    Code,
    Dataset,
    Size,
    StoredSample,
    spell_call,
)
from keras_stream.errors import ArgumentError, DataError, KerasStreamError
from keras_stream.source import Reading
from keras_stream.storage.choice import storage_for
from keras_stream.storage.members import as_damage

_HDF5, _ZARR = (".h5", ".hdf5"), (".zarr",)
_ONLY = "x"


def is_store(path: str) -> bool:
    if not path.lower().rstrip("/").endswith((".npy", ".npz", *_HDF5, *_ZARR)):
        return False
    storage = storage_for(path)
    return storage.is_file(path) or storage.is_folder(path)


def arrays_in(path: str) -> Iterator[tuple[str, Any, str]]:
    """Each array's name, the array or its path, and the Python that gives that."""
    ending = os.path.splitext(path.lower().rstrip("/"))[1]
    if ending == ".npy":
        yield _ONLY, path, repr(path)
    elif ending == ".npz":
        with storage_for(path).open(path) as file, as_damage(path):
            names = zipfile.ZipFile(file).namelist()
        yield from ((it.removesuffix(".npy"), f"{path}/{it}", repr(f"{path}/{it}")) for it in names)
    else:
        try:
            if ending in _HDF5:
                top, code = extra("h5py", "hdf5", "HDF5").File(path), f"h5py.File({path!r})"
            else:
                top = extra("zarr", "zarr", "Zarr").open(path, mode="r")
                code = f"zarr.open({path!r}, mode='r')"
        except (OSError, ValueError) as error:
            raise DataError(f"{path!r} cannot be opened: {error}.") from None
        for name, array in _below(top, ""):
            yield name or _ONLY, array, code + f"[{name!r}]" * bool(name)


def _below(node: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if hasattr(node, "shape"):
        yield name, node
    elif hasattr(node, "keys") and depth < 16:
        for key in sorted(node.keys()):
            yield from _below(node.get(key), f"{name}/{key}".lstrip("/"), depth + 1)


class StoreDataset(Dataset):
    """The arrays that have as many rows as the largest one, or as the ones that are named."""

    kind, layout = "store", "rows"

    def __init__(self, path: str, x: Any = (), y: Any = ()) -> None:
        self.path, self.class_names = path, {}
        self._code: dict[str, str] = {}
        self._types: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._unread: dict[str, KerasStreamError] = {}
        for name, array, self._code[name] in arrays_in(path):
            try:
                store = open_store(array)
                self._types[name] = (
                    "string" if store.dtype.kind in "OSU" else store.dtype.name,
                    store.shape,
                )
            except KerasStreamError as error:
                self._unread[name] = error.within(f"The array {name!r} cannot be read: ")
        for name in (*x, *y):
            if name not in self._types:
                raise self._unread.get(name) or ArgumentError(
                    f"{path!r} has no array {name!r}.{suggestion(name, self._types)} It has "
                    f"{some_of(self._types, limit=30)}."
                )
        if not self._types:
            raise next(iter(self._unread.values()), DataError(f"{path!r} holds no arrays."))
        others = [name for name in self._types if name not in y] or list(y)
        largest = max(x or others, key=lambda name: np.prod(self._types[name][1]))
        self._length = self._types[largest][1][0]
        alike = [name for name in others if self._types[name][1][0] == self._length]
        labels = (it for it in alike if it not in (largest, *x) and _is_label(it))
        self._y = list(y) or list(labels)[:1]
        self._x = list(x) or [name for name in alike if name not in self._y]
        self._all = self.source(whole=True)
        self.stays_here = self._all.stays_here

    def __len__(self) -> int:
        return self._length

    def _tree(self, names: list[str], values: Any, whole: bool = False) -> Any:
        if names[1:] or (whole and names):
            return {name: values(name) for name in names}
        return values(names[0]) if names else None

    def source(self, size: Size = None, whole: bool = False) -> ArraySource:
        arrays = {name: array for name, array, _ in arrays_in(self.path)}
        x, y = (self._tree(names, arrays.get, whole) for names in (self._x, self._y))
        return ArraySource(x, y, None)

    def python(self, size: Size = None, **options: Any) -> str:
        trees = (self._tree(names, lambda it: Code(self._code[it])) for names in (self._x, self._y))
        return spell_call("ArraySequence", *filter(None, trees), **options)

    def key(self, index: int) -> str:
        return f"{self.path}#{index}"

    def close(self) -> None:
        self._all.close()

    def read(self, index: int) -> bytes:
        return b"".join(np.asarray(it).tobytes() for it in self.stored(index).arrays)

    def stored(self, index: int) -> StoredSample:
        x, y, _ = self._all.load(index, Reading())
        inputs = {name: [np.asarray(x[name])] for name in sorted(x)}
        return StoredSample(
            inputs, y or {}, list(map(np.asarray, (*x.values(), *(y or {}).values())))
        )

    @property
    def input_types(self) -> dict[str, tuple[str, Shape]]:
        return {it: (self._types[it][0], self._types[it][1][1:]) for it in sorted(self._x)}

    def describe(self) -> dict[str, Any]:
        used = {name: self._types[name] for name in (*self._x, *self._y)}
        others = (f"{name} {shape}" for name, (_, shape) in self._types.items() if name not in used)
        return {
            "samples": len(self),
            "files": 1,
            "bytes": None
            if os.path.isdir(self.path)
            else storage_for(self.path).stamp(self.path)[0],
            "columns": {name: {"dtype": it[0], "shape": it[1][1:]} for name, it in used.items()},
            "unread": list(self._unread.values()),
            "notes": [f"Left out, unless named with --x or --y: {it}" for it in others],
        }


def _is_label(name: str) -> bool:
    return bool(LABEL_NAME.fullmatch(name) or LABEL_NAME.fullmatch(name.rpartition("_")[0]))
