"""Which arrays are scenes: those with a grid of two or three axes, and then perhaps channels."""

import abc
import copy
from typing import Any, Self

import numpy as np

from keras_stream.errors import DataError
from keras_stream.scene import Raster, Scene, WithChannel
from keras_stream.source import Source

_AXES_BY_RANK = {2: 2, 3: 2, 4: 3}


def grid_axes(rank: int, dtype: np.dtype[Any] | str, wanted: int = 0) -> int:
    """The last axis counts as the channels, unless as many axes are `wanted` as there are."""
    if dtype == "text" or np.dtype(dtype).hasobject:
        return 0
    return wanted if wanted == rank and rank in (2, 3) else _AXES_BY_RANK.get(rank, 0)


class ArrayScenes(Source):
    """A source of arrays, whose grid depends on how many axes are asked for."""

    @abc.abstractmethod
    def _grid_axes(self, wanted: int = 0) -> int:
        """What `grid_axes` gives for its x."""

    def with_scene_axes(self, axes: int) -> Self:
        if (chosen := self._grid_axes(axes)) == self.scene_axes:
            return self
        source = copy.copy(self)
        source.scene_axes = chosen
        return source


def array_scene(x: Raster, y: Raster | None, axes: int) -> Scene:
    if y is not None and y.shape[:axes] != x.shape[:axes]:
        raise DataError(
            f"its y has the shape {y.shape}, which is not on the grid {x.shape[:axes]} of its x, "
            "so it cannot be cut with x. Store both with the channels last and in one size."
        )
    return Scene(WithChannel(x) if len(x.shape) == axes else x, y)
