"""Rows of an array, wherever it lives: in memory, in a plain file, in HDF5 or in Zarr."""

import abc
import functools
import math
import mmap
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.data.arrays.npy import check_dtype, read_header
from keras_stream.errors import ArgumentTypeError, DataError, MissingFileError
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import Storage

CHUNK_CACHE_BYTES = 128 << 20
# From this size on, a system call per row beats mapping, which would grow the page tables.
_LEAST_READ_ROW = 1 << 14


class Store(abc.ABC):
    travels = True
    """Whether a worker process can open the data by itself."""
    inflation = 0.0
    """How many rows are inflated for each one read at random, beyond what is kept in memory."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = tuple(shape)
        self.stored_dtype = dtype
        self.dtype = np.dtype(object) if dtype.kind in "OSUT" else dtype.newbyteorder("=")
        self.row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        self._handle: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handle": None}

    @abc.abstractmethod
    def read(self, indices: Array, out: Array) -> None: ...

    def version(self) -> object:
        """Changes whenever the data does; `None` if that cannot be told."""
        return None


class MemoryStore(Store):
    travels = False

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def __getstate__(self) -> dict[str, Any]:
        # Only contiguous arrays are shared between workers rather than copied to each.
        return {**vars(self), "array": np.ascontiguousarray(self.array)}

    def read(self, indices: Array, out: Array) -> None:
        _gather(self.array, indices, out)


def _gather(array: Array, indices: Array, out: Array) -> None:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype == out.dtype:
        array.take(indices, axis=0, out=out, mode="clip")  # "raise" would go through a buffer.
    else:
        out[...] = array[indices]


class FileStore(Store):
    """Any strided view of an uncompressed file."""

    def __init__(
        self,
        path: str,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        super().__init__(shape, dtype)
        self._path, self._offset, self._strides = os.path.abspath(path), offset, tuple(strides)
        packed = self._strides[1:] == _c_strides(shape, dtype)[1:]
        self._direct = packed and dtype == self.dtype and self.row_bytes >= _LEAST_READ_ROW
        self._end = (
            offset
            + dtype.itemsize
            + sum(max(0, s * (n - 1)) for s, n in zip(strides, shape, strict=True))
        )
        self._check_size(os.path.getsize(path))

    def _check_size(self, size: int) -> None:
        if size < self._end and all(self.shape):
            raise DataError(
                f"{self._path!r} is truncated: it needs {self._end:,} bytes, and has {size:,}."
            )

    def read(self, indices: Array, out: Array) -> None:
        if not self._direct:
            self._check_size(os.path.getsize(self._path))  # A mapping past the end would crash.
            _gather(self.mapped(), indices, out)
            return
        rows = out.reshape(len(out), -1).view(np.uint8)
        with open(self._path, "rb") as file:
            for row, index in zip(rows, indices.tolist(), strict=True):
                file.seek(self._offset + index * self._strides[0])
                if file.readinto(row.data) != len(row):
                    self._check_size(0)

    def mapped(self) -> Array:
        if self._handle is None:
            with open(self._path, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._handle = np.ndarray(
                self.shape, self.stored_dtype, memory, self._offset, self._strides
            )
        array: Array = self._handle
        return array

    def version(self) -> object:
        return self._path, Storage().stamp(self._path), self._offset, self._strides


def _c_strides(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))


class ChunkedStore(Store):
    """Reads whole runs of rows, as they are stored, and keeps the latest ones inflated."""

    def __init__(self, dataset: Any, reopen: Callable[[], Any] | None, files: list[str]) -> None:
        super().__init__(dataset.shape, np.dtype(dataset.dtype))
        self._handle, self._reopen, self._files = dataset, reopen, files
        self.travels = reopen is not None
        rows = (getattr(dataset, "chunks", None) or (1,))[0]
        self._run = min(rows if isinstance(rows, int) else rows[0], self.shape[0])
        if self.shape[0] * self.row_bytes > CHUNK_CACHE_BYTES:
            self.inflation = self._run
        self._kept: OrderedDict[int, Array] = OrderedDict()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": OrderedDict(), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def read(self, indices: Array, out: Array) -> None:
        runs = indices // self._run
        for run in np.unique(runs).tolist():
            rows = np.flatnonzero(runs == run)
            if self._run * self.row_bytes > 4 * CHUNK_CACHE_BYTES:
                for row in rows.tolist():  # The run would not fit; the library goes chunk by chunk.
                    out[row, ...] = self._dataset()[int(indices[row])]
            else:
                out[rows] = self._rows_of(run)[indices[rows] - run * self._run]

    def _dataset(self) -> Any:
        if self._handle is None and self._reopen is not None:
            self._handle = self._reopen()
        return self._handle

    def _rows_of(self, run: int) -> Array:
        with self._lock:
            if run in self._kept:
                self._kept.move_to_end(run)
                return self._kept[run]
        rows = np.asarray(self._dataset()[run * self._run : (run + 1) * self._run])
        if self._run > 1:
            with self._lock:
                self._kept[run] = rows
                while len(self._kept) > max(
                    1, CHUNK_CACHE_BYTES // max(1, self._run * self.row_bytes)
                ):
                    self._kept.popitem(last=False)
        return rows

    def version(self) -> object:
        if not self._files:
            return None
        walked = (
            os.path.join(top, n)
            for root in self._files
            for top, _, names in os.walk(root)
            for n in names
        )
        files = [path for path in self._files if os.path.isfile(path)] + sorted(walked)
        storage = Storage()
        return getattr(self._dataset(), "name", None), [
            (path, storage.stamp(path)) for path in files
        ]


def open_store(value: Any) -> Store:
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, str | os.PathLike):
        return _open_npy(as_path("array", value))
    if library in ("h5py", "zarr", "numpy") and not hasattr(value, "shape"):
        raise ArgumentTypeError(
            f"it is a {type(value).__name__} with the keys {list(value.keys())}. Pass one of its "
            f"arrays."
        )
    if library in ("h5py", "zarr"):
        _check_array(value)
        return _open_hdf5(value) if library == "h5py" else _open_zarr(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError(
            "it is a masked array; choose a value for the masked places with `.filled`."
        )
    if library in ("dask", "xarray", "netCDF4", "scipy"):
        raise ArgumentTypeError(
            f"a {type(value).__name__} would be loaded whole. Save it as .npy, HDF5 or Zarr, or "
            f"wrap it in a source for StreamSequence."
        )
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(
            "its rows differ in shape. Use StreamSequence with `pad_to_largest`."
        ) from None
    _check_array(array)
    return _as_file(array) or MemoryStore(array)


def _check_array(array: Any) -> None:
    if not array.shape or not array.shape[0]:
        raise DataError(f"it has shape {array.shape}; expected one row per sample.")
    if not (array.dtype.kind in "OT" and isinstance(np.ravel(array[:1])[0], str | bytes)):
        check_dtype(np.dtype(array.dtype))


def _open_npy(path: str) -> Store:
    if not os.path.exists(path):
        raise MissingFileError(f"{path!r} does not exist. Arrays are read from local files.")
    advice = {
        ".npz": "An .npz archive cannot be read in parts: save each array with `np.save`",
        ".h5": 'Open it and pass a dataset, as in `h5py.File(path)["x"]`, after `pip install h5py`',
        ".zarr": "Open it and pass the array, as in `zarr.open(path)`, after `pip install zarr`",
    }.get(os.path.splitext(path.rstrip("/"))[1].lower().replace("hdf5", "h5"))
    if advice or os.path.isdir(path):
        raise DataError(
            f"{path!r} is not a .npy file. {advice or 'For a folder, use ArrayFilesSequence'}."
        )
    with open(path, "rb") as file:
        try:
            header = read_header(file)
        except DataError as error:
            raise DataError(f"{path!r}: {error}") from None
        _check_array(header)
        order = slice(None, None, -1 if header.fortran_order else 1)
        strides = _c_strides(header.shape[order], header.dtype)[order]
        return FileStore(path, file.tell(), header.shape, strides, header.dtype)


def _as_file(array: Array) -> Store | None:
    """Find the file behind a memmap or any view of one. A slice's own `offset` is not its own."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or not isinstance(root.base, mmap.mmap):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    try:
        store = FileStore(
            os.fspath(root.filename or ""), offset, array.shape, array.strides, array.dtype
        )
        # The name may by now belong to another file.
        for row in (0, -1):
            if (
                store.mapped()[row, ...].flat[:1024].tobytes()
                != array[row, ...].flat[:1024].tobytes()
            ):
                return None
    except (OSError, ValueError):
        return None
    return store


def _open_hdf5(dataset: Any) -> Store:
    file = dataset.file
    if file.driver not in ("sec2", "stdio", "windows") or not os.path.isfile(file.filename):
        return ChunkedStore(dataset, None, [])
    if file.mode != "r":
        file.flush()
    path = os.path.abspath(file.filename)
    return ChunkedStore(
        dataset,
        functools.partial(_reopen_hdf5, path, dataset.name),
        [] if dataset.is_virtual else [path],
    )


def _reopen_hdf5(path: str, name: str) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)[name]  # The parent may have it open for writing.


def _open_zarr(array: Any) -> Store:
    store = array.store
    root = getattr(store, "root", None) or getattr(store, "path", None)
    if isinstance(root, str | os.PathLike) and os.path.isdir(root):
        folder = os.path.join(os.path.abspath(root), array.path)
        return ChunkedStore(array, functools.partial(_reopen_zarr, folder), [folder])
    return ChunkedStore(array, None, [])


def _reopen_zarr(folder: str) -> Any:
    import zarr

    return zarr.open_array(folder, mode="r")
