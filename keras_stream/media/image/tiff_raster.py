"""The stored values of a TIFF, of which only the tiles or strips under a window are decoded."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.image.decoding import as_damage
from keras_stream.media.image.limits import check_pixel_limit
from keras_stream.media.image.tiff import WRONG_SHAPE, Tiff, check_not_cut
from keras_stream.scene import Raster, Window
from keras_stream.storage.extent import Extent
from keras_stream.storage.rasters import RawRaster, strides_of

TILE_CACHE_BYTES = 32 << 20
_MOST_PIXELS_OF_A_TILE = 2048 * 2048
_MOST_READ_AT_ONCE = 64


class _Latest:
    """The decoded segments that were used last, up to a number of bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._kept: OrderedDict[Hashable, Array] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Array | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def keep(self, key: Hashable, segment: Array) -> None:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = segment
                self._bytes += segment.nbytes
            while self._bytes > self._most_bytes:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes


_tiles = _Latest(TILE_CACHE_BYTES)


class SegmentRaster(Raster):
    """Tiles or strips, in one plane for all bands or in a plane for each."""

    def __init__(self, extent: Extent, tiff: Tiff, pages: list[Any], max_pixels: int) -> None:
        page = pages[0].keyframe
        self.shape, self.dtype = (tiff.height, tiff.width, tiff.bands), np.dtype(page.dtype)
        strip = min(page.rowsperstrip or tiff.height, tiff.height), tiff.width
        self._rows, self._columns = (page.tilelength, page.tilewidth) if page.is_tiled else strip
        check_pixel_limit(self._rows, self._columns, tiff.bands, max_pixels)
        self.is_quick = page.is_tiled and self._rows * self._columns <= _MOST_PIXELS_OF_A_TILE
        """False where a small window would decode far more than itself."""
        self._bands = page.shaped[-1]
        self._across = -(-tiff.width // self._columns)
        self._in_a_plane = self._across * -(-tiff.height // self._rows)
        self._offsets = np.concatenate([np.array(own.dataoffsets, np.int64) for own in pages])
        self._sizes = np.concatenate([np.array(own.databytecounts, np.int64) for own in pages])
        self._check_segments(extent.size)
        self._in_a_page = len(self._offsets) // len(pages)
        self._tables = [{"jpegtables": own.jpegtables} for own in pages]
        if page.jpegheader is not None:
            self._tables[0]["jpegheader"] = page.jpegheader
        self._extent, self._decode, self._fill = extent, page.decode, page.nodata
        self._latest, self._key = _tiles, object()

    def _check_segments(self, file_size: int) -> None:
        count = self._in_a_plane * self.shape[2] // self._bands
        if not len(self._offsets) == len(self._sizes) == count:
            raise DataError(
                f"the TIFF is damaged: it lists {len(self._sizes):,} tiles or strips, but its size "
                f"needs {count:,}."
            )
        check_not_cut(int((self._offsets + self._sizes).max()), file_size)

    def keep_a_row(self) -> None:
        """Keep a whole row of segments, so that a pass from top to bottom decodes each once."""
        pixels = self._rows * self._columns * self._across
        self._latest = _Latest(pixels * self.shape[2] * self.dtype.itemsize)

    def read_into(self, window: Window, out: Array) -> None:
        if not out.size:
            return
        rows, columns = window
        down = range(rows.start // self._rows, (rows.stop - 1) // self._rows + 1)
        across = range(columns.start // self._columns, (columns.stop - 1) // self._columns + 1)
        missing = []
        for row, plane, column in itertools.product(
            down, range(self.shape[2] // self._bands), across
        ):
            number = plane * self._in_a_plane + row * self._across + column
            if (segment := self._latest.get((self._key, number))) is None:
                missing.append(number)
            else:
                self._place(number, segment, window, out)
        for start in range(0, len(missing), _MOST_READ_AT_ONCE):
            numbers = missing[start : start + _MOST_READ_AT_ONCE]
            ranges = zip(
                self._offsets[numbers].tolist(), self._sizes[numbers].tolist(), strict=True
            )
            for number, content in zip(numbers, self._extent.read_each(ranges), strict=True):
                self._place(number, self._decoded(number, content), window, out)

    def _decoded(self, number: int, content: bytes) -> Array:
        if not (content and self._offsets[number]):  # Writers may leave out empty segments.
            shape = (self._rows, self._columns, self._bands)
            return np.broadcast_to(np.array(self._fill).astype(self.dtype), shape)
        page, within = divmod(number, self._in_a_page)
        with as_damage("TIFF"):
            segment: Array = self._decode(content, within, **self._tables[page])[0][0]
        self._latest.keep((self._key, number), segment)
        return segment

    def _place(self, number: int, segment: Array, window: Window, out: Array) -> None:
        plane, within = divmod(number, self._in_a_plane)
        row, column = divmod(within, self._across)
        in_rows, out_rows = _overlap(window[0], row * self._rows, self._rows)
        in_columns, out_columns = _overlap(window[1], column * self._columns, self._columns)
        target = out[out_rows, out_columns, plane * self._bands : (plane + 1) * self._bands]
        if (part := segment[in_rows, in_columns]).shape != target.shape:
            raise DataError(WRONG_SHAPE)
        target[...] = part


def _overlap(wanted: slice, start: int, length: int) -> tuple[slice, slice]:
    """What a segment shares with a window along one axis, counted from the start of each."""
    first, end = max(wanted.start, start), min(wanted.stop, start + length)
    return slice(first - start, end - start), slice(first - wanted.start, end - wanted.start)


def stored_raster(extent: Extent, tiff: Tiff, max_pixels: int) -> RawRaster | SegmentRaster | None:
    """The values as (height, width, bands), or `None` if they can only be decoded whole."""
    if tiff.needs_pillow:
        return None
    if (plain := tiff.plain_layout()) is not None:
        offset, dtype, axes = plain
        sizes = {"Y": tiff.height, "X": tiff.width, "S": tiff.bands}
        steps = dict(zip(axes, strides_of([sizes[axis] for axis in axes], dtype), strict=True))
        strides = [steps.get(axis, dtype.itemsize) for axis in sizes]
        return RawRaster(extent, offset, list(sizes.values()), dtype, strides)
    pages = tiff.pages_of_bands()
    return SegmentRaster(extent, tiff, pages, max_pixels) if pages else None
