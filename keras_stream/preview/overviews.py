"""Shows scenes that are too large to be loaded, from evenly spread pixels."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from keras_stream._util.trees import Array, TreePath
from keras_stream.errors import BAD_FILE
from keras_stream.media.volume.volume import spelled
from keras_stream.parts import Role, Y
from keras_stream.preview.cells import Cell, make_cell
from keras_stream.preview.slices import AXES_ACROSS, slice_panels
from keras_stream.scene import Raster, is_huge_grid
from keras_stream.source import Source

_BLOCK = 512
"""No window reaches over a multiple of it, so that few tiles are decoded, and seldom twice."""
_GIGANTIC = 1 << 31
_SIDE_IF_GIGANTIC = 80
"""Each of its pixels then costs a tile."""


def is_huge(source: Source, index: int) -> bool:
    try:
        return bool(source.scene_axes) and is_huge_grid(source.scene_shape(index))
    except BAD_FILE:  # Loading it will tell why.
        return False


def overview(source: Source, index: int, names: Mapping[TreePath, list[str]], side: int) -> Cell:
    scene, key = source.open_scene(index), source.key(index)
    shape = scene.x.shape[: source.scene_axes]
    longest = min(side, _SIDE_IF_GIGANTIC) if math.prod(shape[:2]) > _GIGANTIC else side
    counts = [max(1, round(length * longest / max(shape))) for length in shape]
    places = [
        (2 * np.arange(count) + 1) * length // (2 * count)
        for count, length in zip(counts, shape, strict=True)
    ]
    if len(shape) == 2:
        x, y = _picked(scene.x, places), None if scene.y is None else _picked(scene.y, places)
        roles = {path: part.role for path, part in source.parts.items()}
        cell = make_cell(source.scene_sample(index, x, y), key, names, roles, side)
    else:
        slices, masks = _middle_slices(scene.x, places), None
        if scene.y is not None and source.parts[Y].role is Role.VOLUME_MASK:
            masks = [np.atleast_3d(own)[..., 0] for own in _middle_slices(scene.y, places)]
        extent = np.multiply(shape, source.voxel_spacing(index) or 1).tolist()
        classes = {int(number) for mask in masks or () for number in np.unique(mask)} - {0}
        panels = slice_panels(list(map(np.atleast_3d, slices)), masks, extent, side)
        cell = Cell(panels, "", key, classes)
    cell.label = " | ".join(filter(None, [cell.label, f"all of {spelled(shape)}, before any step"]))
    return cell


def _middle_slices(raster: Raster, places: Sequence[Array]) -> list[Array]:
    slices = []
    for axis in AXES_ACROSS:
        own = [*places[:axis], np.array([raster.shape[axis] // 2]), *places[axis + 1 :]]
        slices.append(_picked(raster, own).squeeze(axis))
    return slices


def _picked(raster: Raster, places: Sequence[Array]) -> Array:
    """The values at these places along each axis of the grid."""
    picked = np.empty((*map(len, places), *raster.shape[len(places) :]), raster.dtype)
    runs = [
        np.split(np.arange(len(own)), np.flatnonzero(np.diff(own // _BLOCK)) + 1) for own in places
    ]
    for block in itertools.product(*runs):
        wanted = [own[run] for own, run in zip(places, block, strict=True)]
        values = raster.read(tuple(slice(int(own[0]), int(own[-1]) + 1) for own in wanted))
        picked[np.ix_(*block)] = values[np.ix_(*(own - own[0] for own in wanted))]
    return picked
