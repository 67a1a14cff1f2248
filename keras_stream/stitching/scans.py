"""Results for scans, which go to NIfTI files on the grid that the scan is stored on."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_stream._util.mapping import forget_pages, map_to_read
from keras_stream._util.trees import Array
from keras_stream.formats.nifti import read_layout, read_voxels, write_on_own_grid
from keras_stream.media.volume.grids import sample_grid
from keras_stream.media.volume.resampling import regrid
from keras_stream.media.volume.volume import Grid
from keras_stream.stitching.outputs import Classes
from keras_stream.stitching.sinks import ArraySink, Form, PixelFile, Write

_HELD_BYTES = 16 << 20


def finer(grid: Grid, factor: int) -> Grid:
    """The same space, with this many voxels along each axis in the place of one."""
    steps = np.diag([*[1 / factor] * 3, 1])
    steps[:3, 3] = (1 / factor - 1) / 2
    shape = tuple(factor * length for length in grid.shape)
    return grid._replace(shape=shape, affine=grid.affine @ steps)


@contextlib.contextmanager
def values_to_nifti(path: Path, form: Form, grid: Grid, own_grid: Grid) -> Iterator[Write]:
    """The format has its axes the other way round, so the values wait in a file without a name."""
    form = form._replace(channel_axis=0)  # Each channel is read by itself.
    with tempfile.TemporaryFile(dir=path.parent) as file:
        yield PixelFile(form, file).write
        file.flush()
        memory = map_to_read(file.fileno(), form.nbytes)
        voxels = np.moveaxis(np.frombuffer(memory, form.dtype).reshape(form.shape), 0, -1)
        nearest = form.dtype.kind != "f"
        write_on_own_grid(str(path), voxels, grid, own_grid, nearest, lambda: forget_pages(memory))


@contextlib.contextmanager
def classes_to_nifti(
    path: Path, form: Form, grid: Grid, own_grid: Grid, classes: Classes
) -> Iterator[Write]:
    """The scores are resampled before a class is chosen, which keeps the borders smooth."""
    upright = sample_grid(own_grid, None)
    sink = ArraySink(Form(upright.shape, 1, classes.dtype, -1))
    yield _Regridding(form, grid, upright, lambda scores: sink.write(classes(scores))).write
    write_on_own_grid(str(path), sink.array, upright, own_grid, nearest=True)


class _Regridding:
    """Passes runs of voxels on to a grid of the same orientation, and holds only a few planes."""

    def __init__(self, form: Form, grid: Grid, target: Grid, write: Write) -> None:
        self._grid, self._target, self._write = grid, target, write
        area = max(math.prod(own.shape[1:]) for own in (grid, target))
        self._at_once = max(1, _HELD_BYTES // (area * form.channels * form.dtype.itemsize))
        count = min(grid.shape[0], self._at_once + 1)
        self._planes = np.empty((count, *grid.shape[1:], form.channels), form.dtype)
        step, _, _, origin = np.linalg.solve(grid.affine, target.affine)[0]
        self._places = (origin + step * np.arange(target.shape[0])).clip(0, grid.shape[0] - 1)
        self._first_plane = self._voxels_held = self._planes_passed = 0

    def write(self, voxels: Array) -> None:
        while len(voxels):
            planes = self._planes[: self._grid.shape[0] - self._first_plane]
            room = planes.reshape(-1, planes.shape[-1])[self._voxels_held :]
            taken, voxels = voxels[: len(room)], voxels[len(room) :]
            room[: len(taken)] = taken
            self._voxels_held += len(taken)
            if len(taken) == len(room):
                self._pass_on(planes)

    def _pass_on(self, planes: Array) -> None:
        last = self._first_plane + len(planes) - 1
        held = _planes_of(self._grid, self._first_plane, last + 1)
        stop = int(self._places.searchsorted(last, "right"))
        for start in range(self._planes_passed, stop, self._at_once):
            part = _planes_of(self._target, start, min(stop, start + self._at_once))
            values = regrid(planes, held, part, nearest=planes.dtype.kind != "f")
            self._write(values.reshape(-1, planes.shape[-1]))
        planes[0] = planes[-1]  # The next voxels lie between this plane and those that follow.
        self._first_plane, self._planes_passed = last, stop
        self._voxels_held = math.prod(planes.shape[1:3])


def _planes_of(grid: Grid, start: int, stop: int) -> Grid:
    affine = grid.affine.copy()
    affine[:, 3] += start * affine[:, 0]
    return grid._replace(shape=(stop - start, *grid.shape[1:]), affine=affine)


def read_nifti(path: Path, channel_axis: int | None) -> Array:
    """A result in the orientation of samples, at the spacing of its scan."""
    with open(path, "rb") as file:
        layout = read_layout(file)
        voxels = read_voxels(layout, file)
    voxels = regrid(voxels, layout.grid, sample_grid(layout.grid, None), nearest=True)
    return voxels[..., 0] if channel_axis is None else np.moveaxis(voxels, -1, channel_axis)
