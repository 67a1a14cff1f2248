"""Where the pixels of one result go: into an array, or into a `.npy` file."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, overload

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.stitching.grid import Shape

Write = Callable[[Array], None]
"""Takes the next pixels of a result in C order, as (pixels, channels). It must not keep them."""


class Form(NamedTuple):
    """The array that a result is."""

    size: Shape
    channels: int
    dtype: np.dtype[Any]
    channel_axis: int | None

    @property
    def shape(self) -> Shape:
        if self.channel_axis is None:
            return self.size
        return (*self.size, self.channels) if self.channel_axis else (self.channels, *self.size)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ArraySink:
    """Fills an array with runs of pixels."""

    def __init__(self, form: Form) -> None:
        self.array: Array = np.empty(form.shape, form.dtype)
        if form.channel_axis == 0:
            self._pixels = self.array.reshape(form.channels, -1).T
        else:
            self._pixels = self.array.reshape(-1, form.channels)
        self._done = 0

    def write(self, pixels: Array) -> None:
        self._pixels[self._done : self._done + len(pixels)] = pixels
        self._done += len(pixels)


class PixelFile:
    """Writes runs of pixels to a file, as the bytes of their array."""

    def __init__(self, form: Form, file: BinaryIO) -> None:
        self._form, self._file = form, file
        self._position = file.tell()

    def write(self, pixels: Array) -> None:
        planes = pixels.T if self._form.channel_axis == 0 else pixels[None]
        for number, plane in enumerate(planes):
            self._file.seek(self._position + number * (self._form.nbytes // len(planes)))
            self._file.write(np.ascontiguousarray(plane).data)
        self._position += planes[0].nbytes


def write_npy_header(file: BinaryIO, dtype: np.dtype[Any], shape: Shape) -> None:
    write: Any = np.lib.format.write_array_header_1_0
    write(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})


def npy_file(form: Form, file: BinaryIO) -> PixelFile:
    write_npy_header(file, form.dtype, form.shape)
    return PixelFile(form, file)


def open_npy(path: Path) -> Array:
    values: Array = np.load(path, mmap_mode="r")
    return values


class Stored(NamedTuple):
    """The file of a result, and what reads it."""

    path: Path
    read: Callable[[Path], Array]


class StoredValues(Sequence[Array]):
    """The results in some files. Each is opened when it is asked for, as a map holds its file."""

    def __init__(self, files: Sequence[Stored]) -> None:
        self._files = [Stored(path.absolute(), read) for path, read in files]

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> Array: ...

    @overload
    def __getitem__(self, index: slice) -> "StoredValues": ...

    def __getitem__(self, index: int | slice) -> "Array | StoredValues":
        if isinstance(index, slice):
            return StoredValues(self._files[index])
        path, read = self._files[index]
        return read(path)

    def __repr__(self) -> str:
        return f"<the values of {len(self):,} files>"
