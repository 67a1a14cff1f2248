"""Reads windows of plain NIfTI files in place."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.formats import nifti
from keras_stream.media.volume.grids import Turn, sample_grid, turn_onto
from keras_stream.media.volume.resampling import copy_into
from keras_stream.media.volume.volume import Grid
from keras_stream.scene import Raster, Window
from keras_stream.sources.volumes.reader import is_packed_name, layout_of, naming
from keras_stream.sources.volumes.scans import Scan
from keras_stream.storage.compression import is_compressed
from keras_stream.storage.local import Storage
from keras_stream.storage.rasters import RawRaster, extent_of, strides_of


class Widened(Raster):
    """A raster that is stored in a smaller dtype than it gives."""

    def __init__(self, raster: Raster, dtype: Any) -> None:
        self._raster, self.shape, self.dtype = raster, raster.shape, np.dtype(dtype)

    def read_into(self, window: Window, out: Array) -> None:
        self._raster.read_into(window, out)


class PlainFile:
    """The voxels of one file, seen in the closest RAS orientation of an image's grid."""

    def __init__(self, storage: Storage, scan: Scan, layout: nifti.Layout, own: Grid) -> None:
        self.scan, self.layout = scan, layout
        extent = extent_of(storage, scan.files[-1])
        layout.check_fits(extent.size)
        onto, upright = turn_onto(layout.grid, own), Turn.between(own, sample_grid(own, None))
        self._turn = onto.then(upright)
        shape = (*layout.grid.shape, layout.header.channels)
        steps = strides_of((layout.colours, *layout.grid.shape, 1), layout.stored, "F")
        strides = (*steps[1:4], steps[4 if layout.colours == 1 else 0])
        self._stored = RawRaster(extent, layout.offset, shape, layout.stored, strides)

    def read(self, window: Window) -> Array:
        """The scaled values, which keep the file's order in memory."""
        stored = list(window)
        for part, axis, flip in zip(window, *self._turn, strict=True):
            length = self._stored.shape[axis]
            stored[axis] = slice(length - part.stop, length - part.start) if flip else part
        values = np.empty(self._stored.shape_of(tuple(stored)), self._stored.dtype, order="F")
        self._stored.read_into(tuple(stored), values)
        return self._turn.of_voxels(self.layout.scaled(values))


class InPlace(Raster):
    """Plain files as the channels of one raster. `convert` checks or changes each window."""

    def __init__(
        self,
        files: Sequence[PlainFile],
        grid: Grid,
        dtype: Any,
        role: str = "",
        convert: Callable[[Array], Array] = np.asarray,
    ) -> None:
        self._files, self._role, self._convert = files, role, convert
        self.shape = (*grid.shape, sum(file.layout.header.channels for file in files))
        self.dtype = np.dtype(dtype)

    def read_into(self, window: Window, out: Array) -> None:
        start = 0
        for file in self._files if out.size else ():
            with naming(file.scan, self._role):
                values = self._convert(file.read(window))
            copy_into(out[..., start : start + values.shape[3]], values)
            start += values.shape[3]


def may_be_plain(storage: Storage, scan: Scan) -> bool:
    """On a server, the many short rows of a window would cost more than the whole file."""
    return not storage.is_remote and scan.files[-1].lower().endswith((".nii", ".img"))


def plain_file(storage: Storage, scan: Scan, own: Grid) -> PlainFile | None:
    """The scan for reading in place, unless its content does not allow that."""
    if is_packed_name(scan.files[-1]):
        with storage.open(scan.files[-1]) as file:
            if is_compressed(file.read(16)):
                return None
    layout = layout_of(storage, scan)
    if layout.colours > 1 and layout.volumes > 1:  # No one stride leads through such channels.
        return None
    return PlainFile(storage, scan, layout, own)
