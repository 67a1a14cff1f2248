"""`.npy` and `.npz` files, and those behind memmaps. Nothing in them is ever unpickled."""

import contextlib
import functools
import io
import math
import mmap
import os
import zipfile
from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from keras_stream._util.checks import in_bytes, some_of
from keras_stream._util.contents import stand_in
from keras_stream._util.trees import Array
from keras_stream.errors import DataError, KerasStreamError, MissingFileError, StorageError, located
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.extent import Extent
from keras_stream.storage.listing import nearest_folder
from keras_stream.storage.local import Storage, unless_outage
from keras_stream.storage.patterns import lone_member
from keras_stream.storage.rasters import strides_of

MAX_ARRAY_BYTES = 1 << 32
_MOST_ROWS, _LARGEST_STORE = 1 << 36, 10**15
_LARGEST_SCENE = 1 << 40
"""For a row that can be read by windows."""
_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000


class NpyHeader(NamedTuple):
    """What a `.npy` file says of its array."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @property
    def order(self) -> Literal["C", "F"]:
        return "F" if self.fortran_order else "C"

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ArrayLayout(NamedTuple):
    """Where the values of an array lie in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]

    def check_fits(self, path: str, size: int) -> None:
        spans = (
            max(0, stride * (length - 1))
            for stride, length in zip(self.strides, self.shape, strict=True)
        )
        end = self.offset + self.dtype.itemsize + sum(spans)
        if size < end and all(self.shape):
            raise DataError(f"{path!r} is truncated: it needs {end:,} bytes, and has {size:,}.")


def _layout(header: NpyHeader, offset: int) -> ArrayLayout:
    shape, _, dtype = header
    return ArrayLayout(shape, dtype, offset, strides_of(shape, dtype, header.order))


def read_layout(path: str) -> ArrayLayout:
    try:
        with located(f"{path!r}: ", DataError), Storage().open(path) as file:
            return _layout(read_header(file), file.tell())
    except MissingFileError:
        raise MissingFileError(
            f"{path!r} does not exist. Arrays are read from local files."
        ) from None


def find_member(storage: ArchiveStorage, path: str) -> tuple[Extent, ArrayLayout]:
    """A `.npy` file in an archive, with its layout in the archive or in the member's copy."""
    path = lone_member(storage, path)
    if not storage.is_file(path):
        folder, _, names = nearest_folder(storage, path)
        raise MissingFileError(f"{path!r} does not exist. {folder!r} holds {some_of(names)}.")
    extent = storage.extent(path)
    with located(f"{path!r}: ", DataError):
        file = extent.open()
        header = read_header(file)
    if file.tell() + header.size > extent.size:
        raise DataError(f"{path!r} is truncated: its array needs {header.size:,} bytes.")
    check_rows(header)
    return extent, _layout(header, extent.start + file.tell())


def header_text(path: str) -> bytes:
    """The bytes of a `.npy` file's header; empty for a file of another kind."""
    with Storage().open(path) as file:
        start = file.read(12)
        return start + file.readline(_LONGEST_HEADER) if start.startswith(_MAGIC) else b""


def check_is_npy(path: str) -> None:
    advice = {
        ".npz": f"Name one array of the .npz archive, as in {path + '/x.npy'!r}",
        ".h5": 'Open it and pass a dataset, as in `h5py.File(path)["x"]`, after `pip install h5py`',
        ".zarr": "Open it and pass the array, as in `zarr.open(path)`, after `pip install zarr`",
    }.get(os.path.splitext(path.rstrip("/"))[1].lower().replace("hdf5", "h5"))
    if advice and os.path.isfile(path):
        with Storage().open(path) as file:
            if what := stand_in(file.read(64)):
                raise DataError(f"{path!r} is {what}.")
    if (advice and os.path.exists(path)) or os.path.isdir(path):
        raise DataError(
            f"{path!r} is not a .npy file. {advice or 'For a folder, use ArrayFilesSequence'}."
        )


def memmap_behind(array: Array) -> Any:
    """The whole memmap that `array` is a view of, if any. A slice's own `offset` is not its own."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap):
        return None
    check_not_cut(root)
    return root


def check_not_cut(memmap: Any) -> None:
    """Raise if a memmap's file has shrunk. Touching it past the end would kill the process."""
    needed = memmap.offset + memmap.nbytes
    size = memmap.base.size()
    if size < needed:
        raise StorageError(
            f"{str(memmap.filename)!r} is truncated: its memmap needs {needed:,} bytes, and it has "
            f"{size:,}. Once it is complete, open it and make the sequence again."
        )


def layout_in_named_file(array: Array, memmap: Any) -> ArrayLayout | None:
    """Where a view of a memmap lies in the file that the memmap names.

    `None` if that name is of no use, as when it belongs to another file by now.
    """
    path = os.fspath(memmap.filename or "")
    if memmap.mode == "c" or not Storage().is_file(path):
        return None
    offset = memmap.offset + array.ctypes.data - memmap.ctypes.data
    with unless_outage(path), open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(memory) != memmap.base.size():
            return None
        twin = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
        if _ends(array) == _ends(twin) and len(_files_mapped_at(array, twin)) <= 1:
            return ArrayLayout(array.shape, array.dtype, offset, array.strides)
    return None


def _ends(array: Array) -> list[bytes]:
    """The start of the first row and of the last."""
    return [array[row, ...].flat[:1024].tobytes() for row in (0, -1)]


def _files_mapped_at(*arrays: Array) -> set[tuple[bytes, ...]]:
    """The device and inode of each file that these arrays map. Only Linux tells."""
    found = set()
    addresses = [array.ctypes.data for array in arrays]
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for span, _, _, *file in map(bytes.split, lines):
            start, stop = (int(bound, 16) for bound in span.split(b"-"))
            if any(start <= address < stop for address in addresses):
                found.add(tuple(file[:2]))
    return found


def read_header(file: IO[bytes]) -> NpyHeader:
    start = file.read(8)
    if not start.startswith(_MAGIC) or len(start) < 8:
        if what := stand_in(start + file.read(64)):
            raise DataError(f"it is {what}.")
        raise DataError(
            f"it is not a NumPy file: it starts with {start!r}. Pickles are never read."
        )
    length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    return _parse_header(file.read(min(length, _LONGEST_HEADER)))


@functools.lru_cache(maxsize=1024)
def _parse_header(text: bytes) -> NpyHeader:
    try:
        parse: Any = np.lib.format.read_array_header_2_0
        header = NpyHeader(*parse(io.BytesIO(len(text).to_bytes(4, "little") + text)))
        # Raises for a shape or dtype that no array can have.
        np.broadcast_to(np.uint8(0), (*header.shape, header.dtype.itemsize or -1))
    except Exception as error:
        raise DataError(f"its NumPy header is damaged ({error}).") from None
    check_dtype(header.dtype)
    return header


def check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise DataError(
            "it is an object array, whose items may be anything. Those of a NumPy file would have "
            "to be unpickled, which can run any code. Save arrays of one number type instead."
        )
    if dtype.names:
        raise DataError(
            f"it is a structured array with the fields {list(dtype.names)}. Pass those as a dict, "
            "as in `ArraySequence({name: array[name] for name in array.dtype.names})`."
        )
    if dtype.kind not in "biufcSU" and dtype.name != "bfloat16":
        raise DataError(f"its dtype is {dtype}; expected numbers or text. Convert it first.")


def check_rows(array: Any) -> None:
    if not array.shape or not array.shape[0]:
        raise DataError(f"it has shape {array.shape}; expected one row per sample.")
    _check_size(array)
    if not (array.dtype.kind in "OT" and isinstance(np.ravel(array[:1])[0], str | bytes)):
        check_dtype(np.dtype(array.dtype))


def _check_size(array: Any) -> None:
    """HDF5 and Zarr can declare any shape without storing a byte."""
    shape, item = tuple(array.shape), np.dtype(array.dtype).itemsize
    chunks = getattr(array, "chunks", None) or ()
    most = _LARGEST_SCENE if len(shape) in (3, 4, 5) else MAX_ARRAY_BYTES
    if shape[0] > _MOST_ROWS:
        problem = f"more rows than the limit of {_MOST_ROWS:,}"
    elif math.prod(shape) * item >= _LARGEST_STORE:
        problem = f"past the limit of {in_bytes(_LARGEST_STORE)}"
    elif math.prod(shape[1:]) * item > most:
        problem = f"whose rows are past the limit of {in_bytes(most)} for one sample"
    elif math.prod(size for size in chunks if isinstance(size, int)) * item > MAX_ARRAY_BYTES:
        problem = f"in chunks of {chunks}, which are past the limit of {in_bytes(MAX_ARRAY_BYTES)}"
    else:
        return
    raise DataError(f"it has shape {shape}, {problem}. If that is meant, save it in smaller parts.")


def read_array(file: IO[bytes]) -> Array:
    header = read_header(file)
    if max((header.size, *header.shape)) > MAX_ARRAY_BYTES:
        raise DataError(
            f"its array of shape {header.shape} takes {header.size:,} bytes; the limit for one "
            f"sample is {MAX_ARRAY_BYTES:,}. For one big array of many samples, use ArraySequence, "
            "and for parts of a scene, `seq.patches`."
        )
    content = file.read(header.size)
    if len(content) < header.size:
        raise DataError(
            f"it is truncated: its array needs {header.size:,} bytes, and it has {len(content):,}."
        )
    array = np.frombuffer(content, header.dtype).reshape(header.shape, order=header.order)
    return array.astype(header.dtype.newbyteorder("="), copy=False)


class ArrayFile:
    """The arrays of one file, by key. A `.npy` file has one, with the key `None`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._archive = None
        self.keys: list[str | None] = [None]
        if file.read(2) == b"PK":
            with _as_data_error(file):
                self._archive = zipfile.ZipFile(file)
            self.keys = [name[:-4] for name in self._archive.namelist() if name.endswith(".npy")]

    def entry(self, key: str | None) -> zipfile.ZipInfo | None:
        """Where the archive has an array; `None` for a `.npy` file."""
        if key not in self.keys:
            found = (
                f"its keys are {self.keys}"
                if self._archive
                else "it is a .npy file, which has none"
            )
            raise DataError(f"it has no key {key!r}; {found}.")
        return None if self._archive is None else self._archive.getinfo(f"{key}.npy")

    @contextlib.contextmanager
    def member(self, key: str | None) -> Iterator[IO[bytes]]:
        entry = self.entry(key)
        if self._archive is None or entry is None:
            self._file.seek(0)
            yield self._file
            return
        with _as_data_error(self._file), self._archive.open(entry) as member:
            yield member


@contextlib.contextmanager
def _as_data_error(file: IO[bytes]) -> Iterator[None]:
    try:
        yield
    except (KerasStreamError, MemoryError):
        raise
    except Exception as error:  # Damage comes out of `zipfile` as a dozen kinds of error.
        with unless_outage(getattr(file, "name", "")):
            cause = error.__context__ or error
            if isinstance(cause, OSError):
                raise cause from None
        raise DataError(f"the .npz archive is truncated or damaged ({error}).") from None
