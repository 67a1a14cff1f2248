"""Samples that are read a window at a time, since one may be larger than the model or memory."""

import abc
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import StorageError

Window: TypeAlias = tuple[slice, ...]
"""A `slice(start, stop)` within bounds for each axis of the grid. Further axes are read whole."""

_SLAB_BYTES = 16 << 20
_MOST_LOADED = {2: 1 << 26, 3: 1 << 28}
"""Pixels or voxels, by the number of axes."""


def is_huge_grid(shape: tuple[int, ...]) -> bool:
    """True for a scene that is better looked at a window at a time than loaded."""
    return math.prod(shape) > _MOST_LOADED[len(shape)]


class Raster(abc.ABC):
    """An array of which only a window is read. Threads may share it, but it is not pickled."""

    shape: tuple[int, ...]
    """The two or three axes of the grid, and then the channels."""
    dtype: np.dtype[Any]

    @abc.abstractmethod
    def read_into(self, window: Window, out: Array) -> None:
        """Fill `out`, which has the window's shape but may have other strides or another dtype."""

    def read(self, window: Window, out: Array | None = None) -> Array:
        """The values in a window, in `out` or else in a new array."""
        for part, length in zip(window, self.shape, strict=False):
            if not 0 <= part.start <= part.stop <= length:
                raise StorageError(
                    f"A scene has the shape {self.shape}, but was larger when its windows were "
                    "chosen. Make the sequence again."
                )
        if out is None:
            out = np.empty(self.shape_of(window), self.dtype)
        self.read_into(window, out)
        return out

    def shape_of(self, window: Window) -> tuple[int, ...]:
        return (*(part.stop - part.start for part in window), *self.shape[len(window) :])

    def slabs(self, axes: int, most_bytes: int = _SLAB_BYTES) -> Iterator[Window]:
        """Windows of a bounded size that cover a grid of so many `axes` once, in C order."""
        steps, room = [], most_bytes // max(1, math.prod(self.shape[axes:]) * self.dtype.itemsize)
        for length in reversed(self.shape[:axes]):
            steps.append(max(1, min(length, room)))
            room //= max(1, length)
        ranges = [
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(self.shape[:axes], reversed(steps), strict=True)
        ]
        return itertools.product(*ranges)


class ArrayRaster(Raster):
    """A raster in memory."""

    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def read_into(self, window: Window, out: Array) -> None:
        out[...] = self.array[window]


class MappedRaster(Raster):
    """Another raster, whose pixels each pass through a function that gives these `channels`."""

    def __init__(
        self, raster: Raster, function: Callable[[Array], Array], channels: int, dtype: Any
    ) -> None:
        self._raster, self._function = raster, function
        self.shape, self.dtype = (*raster.shape[:-1], channels), np.dtype(dtype)

    def read_into(self, window: Window, out: Array) -> None:
        out[...] = self._function(self._raster.read(window))


class WithChannel(Raster):
    """A raster that lacks channels, with an axis of one channel."""

    def __init__(self, raster: Raster) -> None:
        self._raster, self.shape, self.dtype = raster, (*raster.shape, 1), raster.dtype

    def read_into(self, window: Window, out: Array) -> None:
        self._raster.read_into(window, out[..., 0])


class Scene(NamedTuple):
    """One sample, opened. It holds no file open, and may be kept for as long as is useful."""

    x: Raster
    y: Raster | None = None
    """A mask or target on the same grid. `Source.scene_sample` adds any other label.

    It lacks the axis of channels where the y of `load` does.
    """
    notices: Mapping[str, str] = {}
    """Warnings for whoever reads it, as in `ReadContext`."""
    nodata: float | None = None
    """The value of the pixels of x that have no data, if the file names one."""
