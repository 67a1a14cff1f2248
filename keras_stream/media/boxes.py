"""Boxes as their left, top, right and bottom in pixels, and Keras's other ways to write them."""

import math

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.image.geometry import Geometry, Movement
from keras_stream.media.image.orientation import FLIPS_COLUMNS, FLIPS_ROWS
from keras_stream.parts import BoxRole

Size = tuple[int, int]
_SWAPPED = [1, 0, 3, 2]
# A box that is cut to less than this many pixels is what rounding has left of one at the edge.
_THINNEST = 1e-3


def extent(size: Size) -> Array:
    """The right or bottom edge, for each of a box's four numbers."""
    return np.array([size[1], size[0]] * 2, np.float64)


def to_corners(boxes: Array, role: BoxRole, size: Size) -> Array:
    name = role.value
    corners = np.array(boxes, np.float64)
    if "yx" in name.replace("xyxy", ""):
        corners = corners[..., _SWAPPED]
    if "center" in name:
        corners[..., :2] -= corners[..., 2:] / 2
    if "w" in name:
        corners[..., 2:] += corners[..., :2]
    return corners * extent(size) if "rel" in name else corners


def from_corners(corners: Array, role: BoxRole, size: Size) -> Array:
    name = role.value
    boxes = corners / extent(size) if "rel" in name else corners.astype(np.float64)
    if "w" in name:
        boxes[..., 2:] -= boxes[..., :2]
    if "center" in name:
        boxes[..., :2] += boxes[..., 2:] / 2
    return (boxes[..., _SWAPPED] if "yx" in name.replace("xyxy", "") else boxes).astype(np.float32)


def clipped(corners: Array, edges: Array) -> tuple[Array, Array]:
    """The boxes within these edges, and whether anything is left of each."""
    corners = np.minimum(np.maximum(corners, 0), edges)
    sides = corners[..., 2:] - corners[..., :2]
    return corners, np.minimum(sides[..., 0], sides[..., 1]) > _THINNEST


def moved(corners: Array, geometry: Movement) -> tuple[Array, Array]:
    """Where a geometry or a warp takes boxes, and whether anything is left of each."""
    if not isinstance(geometry, Geometry):
        return _warped(corners, geometry)
    window, placed = geometry.window, geometry.placed
    size = geometry.source
    if window is not None:
        corners = corners - extent(window[:2])
        size = window[2:]
    edges = extent(size)
    corners, kept = clipped(corners, edges)
    if geometry.size is not None:
        size = geometry.size
        if placed is None:
            corners = corners * extent(size) / edges
        else:
            corners = corners * extent(placed[2:]) / edges + extent(placed[:2])
    turn = geometry.orientation
    if turn > 4:
        corners = corners[:, _SWAPPED]
        size = size[::-1]
    if turn in FLIPS_COLUMNS:
        corners[:, 0::2] = size[1] - corners[:, 2::-2]
    if turn in FLIPS_ROWS:
        corners[:, 1::2] = size[0] - corners[:, 3::-2]
    return corners, kept


def _warped(corners: Array, warp: Movement) -> tuple[Array, Array]:
    corners, was_there = clipped(corners, extent(warp.source))
    corners, kept = clipped(moved_by(corners, warp.matrix), extent(warp.result))
    return corners, kept & was_there


def moved_by(corners: Array, matrix: Array) -> Array:
    """The upright box around the four corners of each, after the matrix of a `Movement`."""
    points = corners[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:, :2].T + matrix[:, 2]
    return np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)


def chained(*matrices: Array) -> Array:
    """The one matrix of a `Movement` that does what these do in turn."""
    whole = np.eye(3)
    for matrix in matrices:
        whole[:2] = matrix @ whole
    return whole[:2]


def turned_sides(width: float, height: float, degrees: float) -> tuple[float, float]:
    """The sides of the upright box around one that CVAT has turned about its centre."""
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    return width * cos + height * sin, width * sin + height * cos
