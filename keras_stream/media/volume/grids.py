"""The grid that samples get, and how two grids with parallel axes relate."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import extra, is_real
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError
from keras_stream.media.volume.volume import Grid, check_size, spelled

Spacing = tuple[float | None, ...] | None
"""Millimetres along x, y and z. An axis with `None` keeps its own."""

_TOLERANCE = 1e-3
"""In millimetres. Tools round the numbers of a grid differently."""
_MOST_OF_A_VOXEL = 0.02
"""It lowers the tolerance for microscopic voxels."""


def library() -> Any:
    return extra("nibabel", "medical", "Reading scans")


class Turn(NamedTuple):
    """A change of orientation: for each new axis, the old one, and whether it runs backwards."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...]

    @classmethod
    def between(cls, source: Grid, target: Grid) -> "Turn":
        steps = np.linalg.solve(source.affine[:3, :3], target.affine[:3, :3])
        axes = np.abs(steps).argmax(axis=0).tolist()
        return cls(tuple(axes), tuple((steps[axes, range(3)] < 0).tolist()))

    def then(self, other: "Turn") -> "Turn":
        flips = (self.flips[axis] != flip for axis, flip in zip(*other, strict=True))
        return Turn(tuple(self.axes[axis] for axis in other.axes), tuple(flips))

    def of_voxels(self, voxels: Array) -> Array:
        """A view in the new orientation."""
        steps = tuple(slice(None, None, -1 if flip else 1) for flip in self.flips)
        return voxels.transpose(*self.axes, *range(3, voxels.ndim))[steps]

    def of_grid(self, grid: Grid) -> Grid:
        affine = grid.affine[:, [*self.axes, 3]]
        shape = tuple(grid.shape[axis] for axis in self.axes)
        for axis in np.flatnonzero(self.flips):
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return grid._replace(shape=shape, affine=affine)


def checked_spacing(spacing: Any) -> Spacing:
    if spacing is None:
        return None
    steps = tuple(spacing) if np.iterable(spacing) else (spacing,) * 3
    given = [step for step in steps if step is not None]
    if len(steps) != 3 or not all(is_real(step) and 0 < step < math.inf for step in given):
        raise ArgumentError(
            "`spacing` must be the millimetres between voxels: one positive number, or three for "
            f"x, y and z. Received: spacing={spacing!r:.200}."
        )
    return tuple(None if step is None else float(step) for step in steps)


def sample_grid(stored: Grid, spacing: Spacing) -> Grid:
    """The grid in the closest RAS orientation, with this spacing and the same centre."""
    places, signs = library().io_orientation(stored.affine).T
    axes = np.argsort(places)
    grid = Turn(tuple(axes.tolist()), tuple((signs[axes] < 0).tolist())).of_grid(stored)
    if spacing is None:
        return grid
    shape, affine = list(grid.shape), grid.affine.copy()
    for axis, (wanted, own) in enumerate(zip(spacing, grid.spacing.tolist(), strict=True)):
        if wanted is None or math.isclose(wanted, own, rel_tol=1e-5):
            continue
        step, length = wanted / own, shape[axis]
        shape[axis] = max(1, math.floor(min(length / step, 1e18) + 0.5))
        affine[:, 3] += affine[:, axis] * ((length - 1) - (shape[axis] - 1) * step) / 2
        affine[:, axis] *= step
    if tuple(shape) != grid.shape:
        own = spelled(grid.spacing)
        check_size(tuple(shape), f"its voxels measure {own} mm, so at this `spacing` it would have")
    return grid._replace(shape=tuple(shape), affine=affine)


def turn_onto(grid: Grid, other: Grid) -> Turn:
    """The turn that lays the voxels of `grid` on those of the `other`, which is an image's."""
    turn = Turn.between(grid, other)
    tolerance = min(_TOLERANCE, _MOST_OF_A_VOXEL * other.spacing.min())
    if sorted(turn.axes) != [0, 1, 2]:
        raise _off_grid("its axes point in other directions")
    turned = turn.of_grid(grid)
    if turned.shape != other.shape:
        raise _off_grid(f"it has {spelled(turned.shape)} voxels, not {spelled(other.shape)}")
    if np.abs(turned.spacing - other.spacing).max() > tolerance:
        raise _off_grid(
            f"its voxels measure {spelled(turned.spacing)} mm, not {spelled(other.spacing)}"
        )
    errors = (turned.affine - other.affine)[:3]
    if np.abs(errors[:, :3] / other.spacing).max() > _TOLERANCE:
        raise _off_grid("its axes point in other directions")
    # Where an axis runs backwards, the rounding of each step has added up in the origin.
    slack = np.abs(errors[:, :3]) @ np.multiply(turn.flips, other.shape)
    if (np.abs(errors[:, 3]) > tolerance + slack).any():
        raise _off_grid(f"it is shifted by {np.linalg.norm(errors[:, 3]):.3g} mm")
    return turn


def _off_grid(difference: str) -> DataError:
    return DataError(
        f"it lies on another grid than the image: {difference}. Resample it onto the image's "
        "grid or, if only its header is wrong, save it with the image's affine."
    )
