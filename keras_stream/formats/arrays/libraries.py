"""Arrays of HDF5 and Zarr, and the choice of a store for whatever the user passes."""

import contextlib
import importlib
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np

from keras_stream._util.files import fingerprint
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentTypeError, DataError, MissingExtraError
from keras_stream.formats.arrays import npy
from keras_stream.formats.arrays.stores import (
    ArrayStore,
    ChunkedStore,
    FileStore,
    MemberStore,
    MemoryStore,
)
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path, check_folder
from keras_stream.storage.local import Storage, nearest_stamp, stamps_below

_FILTERS_OF_H5PY = {1, 2, 3, 4, 5, 6, 32000}
_MOST_OPEN = 64
# In the order of their opening, so that a read has nothing to note.
_open_stores: "weakref.WeakValueDictionary[int, Hdf5Store]" = weakref.WeakValueDictionary()
_open_stores_lock = threading.Lock()


class Hdf5Store(ChunkedStore):
    """A dataset of an HDF5 file.

    Workers open the file by its name, if that leads to the file of the user's dataset.
    """

    def __init__(self, dataset: Any) -> None:
        file = dataset.file
        self._name = dataset.name
        self._users_process = os.getpid()
        self._locking = _locking_of(file)
        self._writable = self.is_open_for_writing = file.mode != "r"
        self._in_one_file = not (dataset.is_virtual or dataset.external)
        if self._writable:
            file.flush()
        path = file.filename if self._name and _is_found_by_name(file) else ""
        workers_can_read = _load_filters(dataset)
        self._needs_plugins = "hdf5plugin" in sys.modules
        super().__init__(dataset, path, dataset)
        self.can_reopen &= workers_can_read
        if path:
            self.place += (self._name,)

    def version(self) -> object:
        if self._writable and self._is_held():
            self._given.file.flush()
        if self._path and self._in_one_file:
            return os.path.realpath(self._path), self._stat()
        return super().version()

    def _is_held(self) -> bool:
        return bool(self._given)  # False once it is closed.

    def _look(self, indices: Array | None) -> tuple[int, ...]:
        if self._writable and self._is_held():
            self._given.flush()
        return super()._look(indices)

    def _reopen(self, same_file: bool) -> None:
        # A handle that only reads may have cached an older version, even if it is new.
        is_needed = self._writable or not self._in_one_file
        self._adopt(self._given if is_needed and self._is_held() else self._open(afresh=True))

    def _adopt(self, dataset: Any) -> None:
        super()._adopt(dataset)
        self._inflates_scenes &= dataset.id.get_create_plist().get_nfilters() > 0

    def _dataset(self) -> Any:
        dataset = self._handle  # Another thread may let go of it.
        if not dataset and self._path:
            dataset = self._handle = self._open(afresh=self._users_process == os.getpid())
        return dataset

    def _let_go(self) -> None:
        """Hold no descriptor. The file closes once nobody reads it, and is opened when needed."""
        if not (self._is_held() and (self._writable or not self._in_one_file)):
            self._handle = None
            if self._given is not None:
                self._given = False  # As if closed, though the user may still have the file open.

    def _open(self, afresh: bool) -> Any:
        import h5py

        if self._needs_plugins:
            importlib.import_module("hdf5plugin")
        # HDF5 shares its caches among all who open a file by name; a file object is slower.
        with contextlib.ExitStack() as stack:
            file: Any = self._path
            if afresh and self._in_one_file:
                file = stack.enter_context(open(self._path, "rb", buffering=0))
            # The user may have it open for writing. Within that process, all who open it by name
            # must agree on the locks.
            is_shared = file is self._path and self._users_process == os.getpid()
            locking = self._locking if is_shared else False
            dataset = stack.enter_context(h5py.File(file, "r", locking=locking))[self._name]
            weakref.finalize(dataset, stack.pop_all().close)
        with _open_stores_lock:
            _open_stores.pop(id(self), None)
            _open_stores[id(self)] = self
            for key in list(_open_stores)[:-_MOST_OPEN]:
                if (oldest := _open_stores.pop(key, None)) is not None:
                    oldest._let_go()
        return dataset


def _locking_of(file: Any) -> bool | str:
    """The `locking` with which h5py has opened the file."""
    uses_locks, is_lenient = file.id.get_access_plist().get_file_locking()
    return "best-effort" if uses_locks and is_lenient else bool(uses_locks)


def _is_found_by_name(file: Any) -> bool:
    """True if the name of an open HDF5 file still leads to that very file."""
    try:
        return os.path.samestat(os.stat(file.filename), os.fstat(file.id.get_vfd_handle()))
    except (OSError, NotImplementedError):  # Or its driver has no plain file.
        return False


def _load_filters(dataset: Any) -> bool:
    """Load the compression filters of a dataset, and say whether a worker can do so too.

    It cannot load those that the user has registered.
    """
    import h5py

    settings = dataset.id.get_create_plist()
    used = {settings.get_filter(at)[0] for at in range(settings.get_nfilters())} - _FILTERS_OF_H5PY
    with contextlib.suppress(ImportError):
        if used and used <= set(importlib.import_module("hdf5plugin").FILTERS.values()):
            return True
    if lacking := [number for number in used if not h5py.h5z.filter_avail(number)]:
        raise MissingExtraError(
            f"it is compressed with the HDF5 filter {lacking[0]}, which is not installed. Most "
            "filters come with `pip install hdf5plugin`."
        )
    return not used


class ZarrStore(ChunkedStore):
    """A Zarr array in a local folder. It is opened anew, since the user's path may be relative."""

    def __init__(self, array: Any, folder: str) -> None:
        self._watched = "/zarr.json" if array.metadata.zarr_format == 3 else "/.zarray"
        super().__init__(array, folder)

    def version(self) -> object:
        return os.path.realpath(self._path), self._stat(), fingerprint(stamps_below(self._path))

    def _look(self, indices: Array | None) -> tuple[int, ...]:
        """The stamp of the array, with the latest modification time that any chunk has shown."""
        size, written, changed = self._stat()
        if indices is None:
            stamps = list(stamps_below(self._path).values())
        else:  # Writing a row rewrites all of its chunks, so the first stands for them.
            files = set((indices // self._rows_per_file).tolist())
            stamps = [nearest_stamp(f"{self._path}/{self._key % number}") for number in files]
        return size, max(written, *self._known[1:2], *(stamp[1] for stamp in stamps)), changed

    def _reopen(self, same_file: bool) -> None:
        array = self._open()
        self._adopt(array)
        self._rows_per_file = (array.shards or (self._run,))[0]
        second_chunk = array.metadata.encode_chunk_key((1, *[0] * (array.ndim - 1)))
        self._key = second_chunk.replace("1", "%d")

    def _dataset(self) -> Any:
        if self._handle is None:
            self._handle = self._open()
        return self._handle

    def _open(self) -> Any:
        import zarr

        return zarr.open_array(self._path, mode="r")


def _library_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_group(value: object) -> bool:
    """True for an open `.npz` file, or a group of HDF5 or Zarr, whose arrays a user must name."""
    return _library_of(value) in ("h5py", "zarr", "numpy") and hasattr(value, "keys")


def open_store(value: Any) -> ArrayStore:
    """The store for an array of any library, or for the path of a `.npy` file."""
    library = _library_of(value)
    if isinstance(value, str | os.PathLike):
        path = as_path("array", value)
        storage = storage_for(path)
        if isinstance(storage, ArchiveStorage) and not storage.is_remote and storage.holds(path):
            return MemberStore(*npy.find_member(storage, path))
        npy.check_is_npy(path)
        return FileStore(path, npy.read_layout(path))
    if is_group(value):
        raise ArgumentTypeError(
            f"it is a {type(value).__name__} with the keys {list(value.keys())}. Pass one of its "
            f"arrays."
        )
    if library in ("h5py", "zarr") and type(value).__name__ not in ("Dataset", "Array"):
        raise ArgumentTypeError(
            f"it is a {type(value).__name__} of {library}, not a dataset or array. Pass that "
            "itself, and convert its rows in `transform`."
        )
    if library in ("h5py", "zarr"):
        npy.check_rows(value)
        return Hdf5Store(value) if library == "h5py" else _open_zarr(value)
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
    npy.check_rows(array)
    memmap = npy.memmap_behind(array)
    if memmap is not None and (layout := npy.layout_in_named_file(array, memmap)):
        return FileStore(os.fspath(memmap.filename), layout, memmap)
    return MemoryStore(array, memmap)


def _open_zarr(array: Any) -> ArrayStore:
    store = array.store
    files = getattr(store, "fs", None)
    if type(getattr(files, "sync_fs", files)).__name__ == "LocalFileSystem":
        root = store.path
    else:
        root = store.root if type(store).__name__ == "LocalStore" else None
    if not isinstance(root, str | os.PathLike):
        return ChunkedStore(array)
    folder = os.path.join(root, array.path)
    check_folder(Storage(), folder)  # Zarr itself would give its fill value for every row.
    return ZarrStore(array, folder)
