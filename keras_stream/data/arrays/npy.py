"""`.npy` and `.npz` files. Nothing in them is ever unpickled."""

import contextlib
import functools
import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError

MAX_ARRAY_BYTES = 1 << 32
_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(file: IO[bytes]) -> Header:
    start = file.read(8)
    if not start.startswith(_MAGIC) or len(start) < 8:
        found = f"starts with {start!r}" if start else "is empty (0 bytes)"
        raise DataError(f"it is not a NumPy file: it {found}. Pickles are never read.")
    length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    return _parse_header(file.read(min(length, _LONGEST_HEADER)))


@functools.lru_cache(maxsize=1024)
def _parse_header(text: bytes) -> Header:
    try:
        parse: Any = np.lib.format.read_array_header_2_0
        header = Header(*parse(io.BytesIO(len(text).to_bytes(4, "little") + text)))
    except Exception as error:
        raise DataError(f"its NumPy header is damaged ({error}).") from None
    if min(header.shape, default=0) < 0:
        raise DataError(f"its NumPy header is damaged: the shape is {header.shape}.")
    check_dtype(header.dtype)
    return header


def check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise DataError(
            "it is an object array, which only unpickling could read, and that can run any code. "
            "Save arrays of one number type instead."
        )
    if dtype.names:
        raise DataError(
            f"it is a structured array with the fields {list(dtype.names)}. Pass those as a dict, "
            "as in `ArraySequence({name: array[name] for name in array.dtype.names})`."
        )
    if dtype.kind not in "biufcSU" and dtype.name != "bfloat16":
        raise DataError(f"its dtype is {dtype}; expected numbers or text. Convert it first.")


def read_array(file: IO[bytes]) -> Array:
    header = read_header(file)
    if header.size > MAX_ARRAY_BYTES:
        raise DataError(
            f"its array of shape {header.shape} takes {header.size:,} bytes; the limit for one "
            f"sample is {MAX_ARRAY_BYTES:,}. For one big array of many samples, use ArraySequence."
        )
    content = file.read(header.size)
    if len(content) < header.size:
        raise DataError(
            f"it is truncated: its array needs {header.size:,} bytes, and it has {len(content):,}."
        )
    order: Any = "F" if header.fortran_order else "C"
    array = np.frombuffer(content, header.dtype).reshape(header.shape, order=order)
    return array.astype(header.dtype.newbyteorder("="), copy=False)


class ArrayFile:
    """The arrays of one file, by key. A `.npy` file has one, with the key `None`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._archive = None
        self.keys: list[str | None] = [None]
        if file.read(2) == b"PK":
            with _as_data_error():
                self._archive = zipfile.ZipFile(file)
            self.keys = [name[:-4] for name in self._archive.namelist() if name.endswith(".npy")]

    @contextlib.contextmanager
    def member(self, key: str | None) -> Iterator[IO[bytes]]:
        if key not in self.keys:
            found = (
                f"its keys are {self.keys}"
                if self._archive
                else "it is a .npy file, which has none"
            )
            raise DataError(f"it has no key {key!r}; {found}.")
        if self._archive is None:
            self._file.seek(0)
            yield self._file
            return
        with _as_data_error(), self._archive.open(f"{key}.npy") as member:
            yield member


@contextlib.contextmanager
def _as_data_error() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise DataError(f"the .npz archive is truncated or damaged ({error}).") from None
