"""What a reader of scans returns."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError

MOST_VALUES = 2**31
"""The most that a scan may have if it is held whole. As float32, they take 8 GiB."""
_LEAST_VOLUME = 1e-3
"""The share of a box that a voxel fills, below which its axes count as lying in one plane."""


class Grid(NamedTuple):
    """Where the voxels of a scan lie."""

    shape: tuple[int, ...]
    """The number of voxels along each of the three axes."""
    affine: Array
    """The 4 x 4 matrix from a voxel's indices to its centre, in RAS millimetres."""
    space: int = 1
    """NIfTI's code for what the coordinates refer to: 1 is the scanner, and 0 is unknown."""
    unit: str = "mm"
    """The unit in which the file has its coordinates."""

    @property
    def spacing(self) -> Array:
        """The millimetres between voxels along each axis."""
        spacing: Array = np.linalg.norm(self.affine[:3, :3], axis=0)
        return spacing


class Volume(NamedTuple):
    """A scan in any orientation, with its stored scaling applied."""

    voxels: Array
    """It has three axes of space and one of channels, in any memory order."""
    affine: Array
    """As in `Grid`."""

    @property
    def grid(self) -> Grid:
        return Grid(self.voxels.shape[:3], self.affine)

    @property
    def header(self) -> "Header":
        return Header(self.grid, self.voxels.shape[3], self.voxels.dtype)


class Header(NamedTuple):
    """What is known of a scan without its voxels."""

    grid: Grid
    channels: int
    dtype: np.dtype[Any]
    """That of its `Volume`."""


def spelled(numbers: Any) -> str:
    return " x ".join(f"{number:g}" for number in numbers)


def check_size(shape: tuple[int, ...], what: str = "it has") -> None:
    if math.prod(shape) > MOST_VALUES:
        raise DataError(f"{what} {spelled(shape)} values; the limit is {MOST_VALUES:,}.")


def check_affine(affine: Array) -> None:
    """Refuse a matrix that does not give each voxel a place of its own."""
    if np.abs(affine).max() < 1e12:  # False for NaN.
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        if spacing.min() > 1e-9 and abs(np.linalg.det(affine[:3, :3] / spacing)) > _LEAST_VOLUME:
            return
    raise DataError(
        "its affine is flat or not finite, so its voxels have no place in space. Write it anew "
        "with the right spacing and orientation."
    )
