"""A map of where each pixel of a batch has come from, and what it does to masks and points."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from keras_stream._util.trees import Array

_FITTED_POINTS = 1500
_FEWEST_POINTS = 12
_LARGEST_FOLD = 0.05
"""The share of a result that a bend may turn over without counting as a mirror."""
_ROUNDING = 0.8
"""How far a map of whole pixels may be from the exact one."""


@dataclass
class PixelMap:
    """For each pixel of a batch of results, its place in the batch of inputs.

    The arrays have the shape (batch, height, width). 0 is the centre of the first pixel.
    """

    source: tuple[int, int]
    is_shown: Array
    """False for pixels that come from no input, such as those of a border."""
    rows: Array
    columns: Array
    samples: Array | None = None
    """`None` if each result is made of its own input."""

    @classmethod
    def identity(cls, count: int, size: tuple[int, int]) -> "PixelMap":
        planes = (np.ones(size, bool), *np.indices(size, np.int32))
        is_shown, rows, columns = (np.broadcast_to(plane, (count, *size)) for plane in planes)
        return cls(size, is_shown, rows, columns)

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.shape[1], self.rows.shape[2]

    @functools.cached_property
    def is_identity(self) -> bool:
        if self.size != self.source or self.samples is not None or not self.is_shown.all():
            return False
        rows, columns = np.indices(self.size, sparse=True)
        return bool((self.rows == rows).all() and (self.columns == columns).all())

    def take(self, pictures: Array, fill: Any) -> Array:
        """Move a batch of masks or images by nearest neighbour."""
        if pictures.ndim == 5:
            return np.stack([self.take(frame, fill) for frame in pictures.swapaxes(0, 1)], axis=1)
        samples = np.arange(len(pictures))[:, None, None] if self.samples is None else self.samples
        places = (samples * self.source[0] + _whole(self.rows)) * self.source[1]
        moved: Array = pictures.reshape(math.prod(pictures.shape[:3]), *pictures.shape[3:]).take(
            places + _whole(self.columns), 0
        )
        if not self.is_shown.all():
            moved[~self.is_shown] = fill
        return moved

    def has_mirror_images(self) -> bool:
        """True if a result shows its input both ways round, as a reflected border does."""
        step = max(3, min(self.size) // 32)
        is_shown, rows, columns = (
            plane[:, ::step, ::step] for plane in (self.is_shown, self.rows, self.columns)
        )
        places = np.stack([columns, rows]).astype(np.float32)
        across = places[..., :-1, 1:] - places[..., :-1, :-1]
        down = places[..., 1:, :-1] - places[..., :-1, :-1]
        areas = across[0] * down[1] - across[1] * down[0]
        lengths = np.abs([*across, *down]).max(axis=0)
        is_known = is_shown[:, :-1, :-1] & is_shown[:, :-1, 1:] & is_shown[:, 1:, :-1]
        for area, length, known in zip(areas, lengths, is_known, strict=True):
            if known.any():
                smooth = area[known & (length <= 2 * np.median(length[known]))]  # Not on a seam.
                least = np.median(np.abs(smooth)) / 2
                if min((smooth < -least).mean(), (smooth > least).mean()) > _LARGEST_FOLD:
                    return True
        return False

    def boxes(self, number: int, corners: Array) -> Iterator[tuple[int, int, Array]]:
        """The sample, the place and the new corners of each box that result `number` may show.

        `corners` is (batch, boxes, 4). A box that a seam cuts in two is given twice.
        """
        is_shown, matrix = self.is_shown[number], self._exact_matrix(number)
        has_area = np.asarray((corners[..., 2:] > corners[..., :2]).all(axis=-1))
        if matrix is not None:
            left, top, width, height = cv2.boundingRect(is_shown.astype(np.uint8))
            for place in np.flatnonzero(has_area[number]).tolist():
                points = corners[number, place, [[0, 1], [2, 1], [0, 3], [2, 3]]]
                points = _projected(points - 0.5, matrix) + 0.5
                points = points.clip([left, top], [left + width, top + height])
                yield number, place, np.concatenate([points.min(axis=0), points.max(axis=0)])
            return
        samples = np.full(self.size, number) if self.samples is None else self.samples[number]
        x, y = self.columns[number] + 0.5, self.rows[number] + 0.5
        for sample in np.unique(samples[is_shown]).tolist():
            is_own = is_shown & (samples == sample)
            for place in np.flatnonzero(has_area[sample]).tolist():
                start, end = corners[sample, place].reshape(2, 2)
                centre, reach = (start + end) / 2, np.maximum(end - start, 1) / 2
                inside = (
                    is_own & (abs(x - centre[0]) <= reach[0]) & (abs(y - centre[1]) <= reach[1])
                )
                for piece in _pieces(inside):
                    yield sample, place, piece

    def points(self, number: int, points: Array) -> Array:
        """Where result `number` has these rows of x and y. Those that have left it lie outside."""
        if (matrix := self._exact_matrix(number)) is not None:
            return _projected(points, matrix)
        is_shown = self.is_shown[number]
        if not is_shown.any():
            return np.full_like(points, -1)
        origins = np.stack([self.columns[number][is_shown], self.rows[number][is_shown]], axis=1)
        places = np.argwhere(is_shown)[:, ::-1]
        nearest = [np.square(origins - point).sum(axis=1).argmin() for point in points]
        scale = np.sqrt(len(places) / np.prod(np.ptp(origins, axis=0) + 1))
        found: Array = places[nearest] + (points - origins[nearest]) * scale
        return found

    def _exact_matrix(self, number: int) -> Array | None:
        """The projective map from input to result, if the map of this sample is one."""
        if self.samples is not None:
            return None
        rows, columns = self.rows[number], self.columns[number]
        # The outermost pixels may have been stretched over a border.
        is_inner = (rows >= 1) & (rows <= self.source[0] - 2) & self.is_shown[number]
        inner = np.flatnonzero(is_inner & (columns >= 1) & (columns <= self.source[1] - 2))
        if len(inner) < _FEWEST_POINTS:
            return None
        if len(inner) > _FITTED_POINTS:
            inner = np.random.default_rng(0).choice(inner, _FITTED_POINTS)
        y, x = np.divmod(inner, self.size[1])
        places = np.stack([x, y], axis=1).astype(np.float64)
        origins = np.stack([columns[y, x], rows[y, x]], axis=1).astype(np.float64)
        affine = np.linalg.lstsq(np.c_[places, np.ones(len(places))], origins, rcond=None)[0]
        back: Any = np.r_[affine.T, [[0, 0, 1]]]
        if np.abs(_projected(places, back) - origins).max() > _ROUNDING:
            back = cv2.findHomography(places, origins)[0]
            if back is None or np.abs(_projected(places, back) - origins).max() > _ROUNDING:
                return None
        return np.linalg.inv(back) if abs(np.linalg.det(back)) > 1e-6 else None


def _whole(coordinates: Array) -> Array:
    return np.rint(coordinates).astype(np.int32) if coordinates.dtype.kind == "f" else coordinates


def _projected(points: Array, matrix: Array) -> Array:
    moved = points @ matrix[:, :2].T + matrix[:, 2]
    projected: Array = moved[:, :2] / moved[:, 2:]
    return projected


def _pieces(inside: Array) -> Iterator[Array]:
    """The corners of each connected region. Specks that a bend has split off join the nearest."""
    joined = cv2.dilate(inside.astype(np.uint8), np.ones((3, 3), np.uint8))
    count, regions = cv2.connectedComponents(joined)
    for region in range(1, count):
        left, top, width, height = cv2.boundingRect((inside & (regions == region)).astype(np.uint8))
        yield np.array([left, top, left + width, top + height], np.float64)
