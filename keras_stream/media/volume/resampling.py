"""Brings voxels onto another grid with parallel axes, one axis at a time."""

from typing import Any

import cv2
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.volume.grids import Turn
from keras_stream.media.volume.volume import Grid

_ROUNDING = 1e-4
"""A place that is this share of a voxel from a centre or a border counts as lying on it."""
_SLAB_VALUES = 1 << 18
"""So few stay in the processor's cache between the passes over a slab."""
_SAME_BYTES = {1: np.uint8, 2: np.uint16, 4: np.float32}


def regrid(voxels: Array, source: Grid, target: Grid, nearest: bool = False) -> Array:
    """The (x, y, z, channels) voxels on the `target` grid, in any memory order, or a view of them.

    Blended values are float32. Beyond the outermost centres, the border's value holds.
    """
    turn = Turn.between(source, target)
    voxels = turn.of_voxels(voxels)
    steps = np.linalg.solve(turn.of_grid(source).affine, target.affine)
    axes = [
        _Axis(steps[axis, 3] + steps[axis, axis] * np.arange(count), voxels.shape[axis], nearest)
        for axis, count in enumerate(target.shape)
    ]
    if all(axis.run for axis in axes):
        return voxels[tuple(axis.run or slice(0) for axis in axes)]
    axes.append(_Axis(np.arange(voxels.shape[3]), voxels.shape[3], nearest))
    # Rows are quick to gather only in the order in which they lie in memory.
    order = sorted(range(4), key=lambda at: (voxels.shape[at] > 1, -abs(voxels.strides[at])))
    resampled = _resample(voxels.transpose(order), [axes[at] for at in order])
    return resampled.transpose(np.argsort(order))


class _Axis:
    """Where along one axis of the source each new voxel lies."""

    def __init__(self, places: Array, length: int, nearest: bool) -> None:
        places = np.clip(places, 0, length - 1)
        self.lower = np.floor(places + _ROUNDING + 0.5 * nearest).astype(np.intp)
        shares = np.where(nearest | (places - self.lower < _ROUNDING), 0, places - self.lower)
        self.upper = self.lower + (shares > 0)
        self.shares = shares.astype(np.float32)
        self.blends = bool(shares.any())
        is_run = not self.blends and (np.diff(self.lower) == 1).all()
        self.run = slice(self.lower[0], self.lower[-1] + 1) if is_run else None

    def sample(self, values: Array, axis: int, part: slice = slice(None)) -> Array:
        before = (slice(None),) * axis
        if self.run:
            return values[(*before, self.run)][(*before, part)]
        lower = _gather(values, self.lower[part], axis)
        if not self.blends:
            return lower
        shares = self.shares[part].reshape(-1, *[1] * (values.ndim - axis - 1))
        upper = _gather(values, self.upper[part], axis)
        with np.errstate(invalid="ignore", over="ignore"):
            blended: Array = np.subtract(upper, lower, dtype=np.float32)
            blended *= shares
            return np.add(blended, lower, out=blended, dtype=np.float32)


def _gather(values: Array, indices: Array, axis: int) -> Array:
    if values.flags.c_contiguous:  # `take` is quicker, but would first copy any other array whole.
        return values.take(indices, axis)
    place: Any = (*(slice(None),) * axis, indices)
    return np.ascontiguousarray(values[place])


def _resample(voxels: Array, axes: list[_Axis]) -> Array:
    dtype = np.float32 if any(axis.blends for axis in axes) else voxels.dtype
    out = np.empty([len(axis.lower) for axis in axes], dtype)
    outer = next((at for at, length in enumerate(voxels.shape) if length > 1), 0)
    plane = max(voxels.size // voxels.shape[outer], out.size // out.shape[outer])
    thickness = max(1, _SLAB_VALUES // plane)
    for start in range(0, out.shape[outer], thickness):
        part = slice(start, start + thickness)
        slab = axes[outer].sample(voxels, outer, part)
        for at, axis in enumerate(axes):
            slab = slab if at == outer else axis.sample(slab, at)
        out[(*(slice(None),) * outer, part)] = slab
    return out


def copy_into(out: Array, voxels: Array) -> None:
    """Do `out[...] = voxels`, which is slow in NumPy where the two differ in their memory order."""
    own, new = (_innermost(array) for array in (voxels, out))
    if own == new or voxels.itemsize not in _SAME_BYTES or voxels.size < _SLAB_VALUES // 64:
        out[...] = voxels
        return
    order = (3, 3 - own - new, new, own)
    voxels, out = voxels.transpose(order), out.transpose(order)
    if voxels.strides[3] < 0:
        voxels, out = voxels[..., ::-1], out[..., ::-1]
    if voxels.strides[2] < 0:
        voxels, out = voxels[:, :, ::-1], out[:, :, ::-1]
    planes: Any = voxels.view(_SAME_BYTES[voxels.itemsize])
    for at in np.ndindex(voxels.shape[:2]):
        out[at] = cv2.transpose(planes[at]).view(voxels.dtype).T


def _innermost(voxels: Array) -> int:
    return min(range(3), key=lambda axis: (voxels.shape[axis] == 1, abs(voxels.strides[axis])))
