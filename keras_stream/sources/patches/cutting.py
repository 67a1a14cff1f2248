"""Where patches lie in a scene, and how one is cut out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.scene import Raster, Window

Shape: TypeAlias = tuple[int, ...]


class Place(NamedTuple):
    """Where one patch lies."""

    window: Window
    """Its part of the scene. It is smaller than the patch where the scene is."""
    counted: Window
    """The part of the patch that is neither padding nor counted in another tile."""


def window_at(corner: Sequence[int], size: Shape, shape: Shape) -> Window:
    """The window that is nearest to this corner and lies within a scene of that `shape`."""
    window = []
    for wanted, side, length in zip(corner, size, shape, strict=True):
        start = max(0, min(wanted, length - side))
        window.append(slice(start, min(start + side, length)))
    return tuple(window)


def within_patch(window: Window) -> Window:
    """Where the pixels of a window go. Any padding follows them."""
    return tuple([slice(0, part.stop - part.start) for part in window])


def tile_counts(shapes: Array, size: Shape, steps: Shape | None = None) -> Array:
    """The number of tiles along each axis of each scene. `steps` below `size` make them overlap."""
    return np.asarray(1 - (-np.maximum(0, shapes - size) // np.array(steps or size)))


def overlapping_tile_at(number: int, size: Shape, steps: Shape, shape: Shape) -> Place:
    """Like `tile_at`, for tiles that are blended, so that all of each counts."""
    places = np.unravel_index(number, tile_counts(np.array(shape), size, steps))
    window = window_at(np.multiply(places, steps).tolist(), size, shape)
    return Place(window, within_patch(window))


def tile_at(number: int, size: Shape, shape: Shape) -> Place:
    """A tile of the grid, in C order. The last of an axis moves back, so it needs no padding."""
    corner: list[int] = []
    for side, length in zip(size[::-1], shape[::-1], strict=True):
        number, step = divmod(number, math.ceil(length / side))
        corner.insert(0, step * side)
    window = window_at(corner, size, shape)
    counted = (
        slice(start - part.start, part.stop - part.start)
        for start, part in zip(corner, window, strict=True)
    )
    return Place(window, tuple(counted))


def fill_around(patch: Array, kept: Window, value: Any) -> None:
    """Give everything outside a part of the patch this value."""
    for axis, part in enumerate(kept):
        before = (slice(None),) * axis
        if part.start:
            patch[(*before, slice(part.start))] = value
        if part.stop < patch.shape[axis]:
            patch[(*before, slice(part.stop, None))] = value


def cut(raster: Raster, window: Window, patch: Array, fill: Any) -> None:
    """Read a window into a patch, and pad the rest."""
    real = within_patch(window)
    raster.read_into(window, patch[real])
    fill_around(patch, real, fill)


def spell_window(window: Window) -> str:
    return f"[{', '.join(f'{part.start}:{part.stop}' for part in window)}]"
