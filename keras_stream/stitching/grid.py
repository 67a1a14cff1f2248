"""Where the tiles of a scene lie, and how much each counts at each pixel."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.sources.patches.cutting import tile_counts

Shape = tuple[int, ...]

_SIGMAS_IN_A_TILE = 8


def steps_for(tile: Shape, overlap: tuple[float, ...]) -> Shape:
    """The distance between neighbouring tiles along each axis."""
    # Rounding keeps 10 * (1 - 0.8) from falling just short of 2.
    steps = (round(side * (1 - share), 6) for side, share in zip(tile, overlap, strict=True))
    return tuple(max(1, int(step)) for step in steps)


class TileGrid(NamedTuple):
    """The tiles that cover one scene. They are numbered in C order."""

    shape: Shape
    tile: Shape
    steps: Shape

    @property
    def counts(self) -> Shape:
        """The number of tiles along each axis."""
        return tuple(tile_counts(np.array(self.shape), self.tile, self.steps).tolist())

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    def starts(self, axis: int) -> list[int]:
        """Where the tiles begin along an axis. The last ends with the scene."""
        last = max(0, self.shape[axis] - self.tile[axis])
        return [*range(0, last, self.steps[axis]), last]

    def scaled(self, factor: int) -> "TileGrid":
        """The same tiles, with this many pixels along each axis in the place of one."""
        return TileGrid(*(tuple(factor * number for number in own) for own in self))

    def of_one_pixel_each(self) -> "TileGrid":
        ones = (1,) * len(self.shape)
        return TileGrid(self.counts, ones, ones)

    def weights(self, axis: int, dtype: np.dtype[Any]) -> list[Array]:
        """The weights of each tile along an axis, which add up to 1 at each pixel.

        A Gaussian is the product of one for each axis, and so is the sum over a grid of them. So
        the products of these weights add up to 1 too, and no scene needs a map of its sums.

        Whole numbers may be classes, which have no mean. There, the nearest tile alone counts.
        """
        length, side, starts = self.shape[axis], self.tile[axis], self.starts(axis)
        sigmas = (np.arange(side) - (side - 1) / 2) * _SIGMAS_IN_A_TILE / side
        bell = np.exp(-0.5 * sigmas**2)[:length]
        windows = [slice(start, start + len(bell)) for start in starts]
        if dtype.kind == "f":
            sums = np.zeros(length)
            for window in windows:
                sums[window] += bell
            return [(bell / sums[window]).astype(dtype) for window in windows]
        centres = np.array(starts) + (side - 1) / 2
        nearest = np.searchsorted((centres[1:] + centres[:-1]) / 2, np.arange(length))
        return [(nearest[window] == place).astype(dtype) for place, window in enumerate(windows)]
