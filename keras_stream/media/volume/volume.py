"""What a reader of scans returns."""

from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array


class Grid(NamedTuple):
    """Where the voxels of a scan lie."""

    shape: tuple[int, ...]
    """The number of voxels along each of the three axes."""
    affine: Array
    """The 4 x 4 matrix from a voxel's indices to its centre, in RAS millimetres."""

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
