"""Rasters whose values lie plainly in a file, and the copy that makes one of any other."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.scene import ArrayRaster, Raster, Window
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.derived import Copy, DerivedFiles
from keras_stream.storage.extent import Extent
from keras_stream.storage.local import Storage

# Reading across a gap of this many bytes is cheaper than asking twice.
_LOCAL_GAP, _REMOTE_GAP = 4 << 10, 64 << 10
# Up to this many runs are read one by one. More, as in a volume, are quicker through a map.
_MOST_READS = 1024
_MOST_BYTES_AT_ONCE = 32 << 20
_DECODED = "decoded 1"  # The number rises when such a copy is laid out differently.
_LENGTH_BYTES = 8


def extent_of(storage: Storage, path: str) -> Extent:
    """All of a file as it is now, wherever it lies."""
    if isinstance(storage, ArchiveStorage):
        return storage.extent(path)
    return Extent.of_file(storage, path, storage.stamp(path))


def strides_of(shape: Sequence[int], dtype: np.dtype[Any], order: str = "C") -> tuple[int, ...]:
    if order == "F":
        return strides_of(shape[::-1], dtype)[::-1]
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))


class RawRaster(Raster):
    """Values of any byte order in an extent. `order` is "C", "F", or the stride of each axis."""

    def __init__(
        self,
        extent: Extent,
        offset: int,
        shape: Sequence[int],
        dtype: Any,
        order: str | Sequence[int] = "C",
    ) -> None:
        self._extent, self._offset, self._stored = extent, offset, np.dtype(dtype)
        self.shape, self.dtype = tuple(map(int, shape)), self._stored.newbyteorder("=")
        is_named = isinstance(order, str)
        self._strides = strides_of(self.shape, self._stored, str(order)) if is_named else (*order,)
        reach = zip(self._strides, self.shape, strict=True)
        end = offset + self.dtype.itemsize + sum(max(0, step * (size - 1)) for step, size in reach)
        if extent.size < end and all(self.shape):
            raise DataError(f"it is truncated: it needs {end:,} bytes, and has {extent.size:,}.")

    def read_into(self, window: Window, out: Array) -> None:
        if out.size:
            corner = zip(window, self._strides, strict=False)
            self._fill(self._offset + sum(part.start * step for part, step in corner), out)

    def _fill(self, start: int, out: Array) -> None:
        """Read the block of the shape of `out` whose first value is at `start`."""
        strides = list(self._strides)
        for axis, step in enumerate(strides):
            if step < 0:
                start += step * (out.shape[axis] - 1)
                strides[axis], out = -step, np.flip(out, axis)
        axes = sorted(range(out.ndim), key=strides.__getitem__, reverse=True)
        self._fill_in_order(start, [strides[axis] for axis in axes], out.transpose(axes))

    def _fill_in_order(self, start: int, strides: list[int], out: Array) -> None:
        """The axes go from the longest stride to the shortest. The last few make up a run."""
        extent = self._extent
        gap = _REMOTE_GAP if extent.storage.is_remote else _LOCAL_GAP
        outer, run = out.ndim, self.dtype.itemsize
        while outer and (out.shape[outer - 1] == 1 or strides[outer - 1] - run <= gap):
            outer -= 1
            run += strides[outer] * (out.shape[outer] - 1)
        count = math.prod(out.shape[:outer])
        is_scattered = count > _MOST_READS or (out.ndim > 3 and count > 1)
        if is_scattered and extent.copy_strided(start, strides, self._stored, out):
            return
        if count * run > _MOST_BYTES_AT_ONCE:
            axis = next(axis for axis, size in enumerate(out.shape) if size > 1)
            first, second = np.split(out, [out.shape[axis] // 2], axis)
            self._fill_in_order(start, strides, first)
            self._fill_in_order(start + first.shape[axis] * strides[axis], strides, second)
            return
        starts = np.array([start])
        for size, step in zip(out.shape[:outer], strides, strict=False):
            starts = (starts[:, None] + step * np.arange(size)).ravel()
        content = b"".join(extent.read_each([(at, run) for at in starts.tolist()]))
        between_runs = strides_of(out.shape[:outer], np.dtype((np.void, run)))
        out[...] = np.ndarray(
            out.shape, self._stored, content, 0, (*between_runs, *strides[outer:])
        )


def decoded_once(
    store: DerivedFiles,
    what: object,
    decode: Callable[[], Array | Raster],
    notices: dict[str, str] | None = None,
) -> RawRaster:
    """A copy of what `decode` gives. Of all threads and processes that want it, one calls that.

    Args:
        store: That of the files which are decoded.
        what: All else that decides the values.
        decode: Gives the values. A raster is copied slab by slab, so it may exceed memory.
        notices: Whatever `decode` adds to these is kept with the copy, and added by later calls.
    """
    notices = {} if notices is None else notices

    def write(copy: Copy) -> None:
        before = set(notices)
        values = decode()
        raster = values if isinstance(values, Raster) else ArrayRaster(values)
        copy.reserve(math.prod(raster.shape) * raster.dtype.itemsize)
        for slab in raster.slabs(len(raster.shape) - 1):
            copy.write(raster.read(slab).reshape(-1).view(np.uint8))
        added = {topic: text for topic, text in notices.items() if topic not in before}
        about = json.dumps([raster.shape, raster.dtype.str, added]).encode()
        copy.write(about + len(about).to_bytes(_LENGTH_BYTES))

    return _in_copy(store.made_once((_DECODED, what), write), notices)


def decoded_copy(store: DerivedFiles, what: object, notices: dict[str, str]) -> RawRaster | None:
    """What `decoded_once` has made, if it has."""
    extent = store.extent((_DECODED, what))
    return None if extent is None else _in_copy(extent, notices)


def _in_copy(extent: Extent, notices: dict[str, str]) -> RawRaster:
    """The values come first, then JSON about them, and then its length."""
    end = extent.size - _LENGTH_BYTES
    length = int.from_bytes(extent.read(end, _LENGTH_BYTES))
    shape, dtype, added = json.loads(extent.read(end - length, length))
    notices.update(added)
    return RawRaster(extent, 0, shape, dtype)
