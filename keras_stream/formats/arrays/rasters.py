"""Windows of the arrays in `.npy` and `.npz` files, and of the rows of any store."""

import struct
import zipfile
from collections.abc import Callable

from keras_stream._util.trees import Array
from keras_stream.errors import DataError, StorageError
from keras_stream.formats.arrays.npy import ArrayFile, read_header
from keras_stream.formats.arrays.stores import ArrayStore
from keras_stream.scene import Raster, Window
from keras_stream.storage.derived import Copy, DerivedFiles
from keras_stream.storage.extent import Extent
from keras_stream.storage.rasters import RawRaster

_LOCAL_HEADER = struct.Struct("<26xHH")


def npy_raster(extent: Extent) -> RawRaster:
    """The array of a `.npy` file."""
    file = extent.open()
    header = read_header(file)
    return RawRaster(extent, file.tell(), header.shape, header.dtype, header.order)


def array_raster(
    extent: Extent, arrays: ArrayFile, key: str | None, store: Callable[[], DerivedFiles]
) -> RawRaster:
    """An array of a `.npy` or `.npz` file. One that is compressed is unpacked once, to a copy."""
    entry = arrays.entry(key)
    if entry is None:
        return npy_raster(extent)
    if entry.compress_type == zipfile.ZIP_STORED:
        header = extent.read(entry.header_offset, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
        start = entry.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        if not header.startswith(b"PK") or start + entry.file_size > extent.size:
            raise DataError("the .npz archive is truncated or damaged.")
        return npy_raster(extent.part(start, entry.file_size))

    def unpack(copy: Copy) -> None:
        copy.reserve(entry.file_size)
        with arrays.member(key) as member:
            while chunk := member.read(1 << 22):
                copy.write(chunk)

    return npy_raster(store().made_once(("member", key), unpack))


class RowRaster(Raster):
    """One row of a store."""

    def __init__(self, store: ArrayStore, row: int, name: str) -> None:
        self._store, self._row, self._name = store, row, name
        self.shape, self.dtype = store.shape[1:], store.dtype

    def read_into(self, window: Window, out: Array) -> None:
        if self._store.read_window(self._row, window, out) and not self._store.is_open_for_writing:
            raise StorageError(
                f"The file of `{self._name}` was edited while its windows were read. Make the "
                "sequence again."
            )
