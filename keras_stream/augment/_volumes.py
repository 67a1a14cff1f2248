"""Moves a volume, and with it all that belongs to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.augment._belonging import known_role, may_be_places_in_volume
from keras_stream.augment._moving import ready_to_fill
from keras_stream.augment._pixels import as_dtype
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.loader.worker.steps import Roles
from keras_stream.media.image.resizing import resized_along
from keras_stream.media.image.warping import Fill, for_each_channel
from keras_stream.media.volume.volume import spelled
from keras_stream.parts import VOLUME_ROLES, Role
from keras_stream.roles import are_coordinates, fits, misfit
from keras_stream.source import Sample

Sides = tuple[int, ...]
"""A number for each of x, y and z."""

INTERPOLATIONS = ("nearest", "bilinear")


class Cut(NamedTuple):
    """A block of a volume, which is padded where it reaches outside, and may then be resized."""

    start: Sides
    sides: Sides
    size: Sides | None = None
    padding_mode: str = "constant"

    def zoomed(self, zoom: Sequence[int]) -> "Cut":
        def scaled(numbers: Sides) -> Sides:
            return tuple(number * factor for number, factor in zip(numbers, zoom, strict=True))

        size = self.size and scaled(self.size)
        return Cut(scaled(self.start), scaled(self.sides), size, self.padding_mode)

    def apply(self, voxels: Array, blends: bool, fill: Any) -> Array:
        spans = list(zip(self.start, self.sides, voxels.shape, strict=False))
        margins = [(max(-at, 0), max(at + side - whole, 0)) for at, side, whole in spans]
        if self.padding_mode != "constant":
            for axis, ((at, side, whole), margin) in enumerate(zip(spans, margins, strict=True)):
                places = np.pad(np.arange(whole), margin, self.padding_mode)  # type: ignore[call-overload]
                voxels = voxels.take(places[max(at, 0) :][:side], axis)
            return voxels
        block = voxels[tuple(slice(max(at, 0), max(at + side, 0)) for at, side, _ in spans)]
        if any(map(any, margins)):
            values = for_each_channel(fill, voxels[0])
            canvas = np.full((*self.sides, voxels.shape[3]), values, voxels.dtype)
            places = zip(margins, block.shape, strict=False)
            canvas[tuple(slice(before, before + side) for (before, _), side in places)] = block
            return canvas
        if self.size is not None and self.size != self.sides:
            return _resized(block, self.size, blends)
        # A small view would keep a large scan in memory.
        return block.copy() if 2 * block.size < voxels.size else block


class Turn(NamedTuple):
    """Puts the axes in another order, and then reverses some of them."""

    order: Sides = (0, 1, 2)
    flipped: tuple[int, ...] = ()

    def apply(self, voxels: Array, blends: bool, fill: Any) -> Array:
        return np.flip(voxels.transpose(*self.order, 3), self.flipped)


def middle(grid: Sides, sides: Sides) -> Sides:
    """Where a block in the middle starts. An odd voxel of padding comes last."""
    return tuple(int((whole - side) / 2) for whole, side in zip(grid, sides, strict=True))


def check_fits(grid: Sides, size: Sides, can_pad: bool) -> None:
    if any(whole < side for whole, side in zip(grid, size, strict=True)):
        raise DataError(
            f"the volume is {spelled(grid)}, smaller than the crop of {spelled(size)}.",
            Fix("pad_if_needed", "True", "to RandomCrop" + ("" if can_pad else " in its place")),
        )


def _resized(voxels: Array, size: Sides, blends: bool) -> Array:
    """Resize one axis at a time, with the half-voxel centres that images have."""
    dtype, blends = voxels.dtype, blends and voxels.dtype.kind != "b"
    for axis in np.argsort(np.divide(size, voxels.shape[:3])).tolist():  # Shrinking saves work.
        if voxels.shape[axis] != size[axis]:
            voxels = resized_along(voxels, axis, size[axis], blends)
    return as_dtype(voxels, dtype) if blends else voxels


def main_volume(sample: Sample, roles: Roles) -> Array | None:
    """The first part that is declared as a volume or its mask, whose grid a step draws for."""
    for path, leaf in leaves_with_paths(sample):
        if (role := roles.get(path)) in VOLUME_ROLES:
            if not fits(role, np.shape(leaf)):
                raise misfit(path, role, np.shape(leaf))
            return np.asarray(leaf)
    return None


def moved_volumes(
    sample: Sample,
    roles: Roles,
    step: str,
    volume: Array,
    movement: Cut | Turn,
    blends: bool,
    fill: Fill | None,
) -> Sample:
    """The sample after a movement of its `volume`. `fill` is `None` for a step that never fills."""

    def follow(path: TreePath, leaf: Any) -> Any:
        if (role := _role_beside(volume, path, leaf, roles, step)) is None:
            return leaf
        voxels, own_fill = _with_channels(np.asarray(leaf)), 0
        if fill is not None:
            flat_role = Role.IMAGE if role is Role.VOLUME else Role.MASK
            voxels, own_fill = ready_to_fill(
                path, voxels, flat_role, _with_channels(volume), fill, step
            )
            if role is Role.VOLUME_MASK and own_fill:
                roles[path] = role  # So that a later function cannot make a class of the fill.
        own = movement
        if isinstance(own, Cut) and voxels.shape[:3] != volume.shape[:3]:
            own = own.zoomed(_zoom(path, voxels.shape[:3], volume.shape[:3], step))
        moved = own.apply(voxels, blends and role is Role.VOLUME, own_fill)
        return moved if np.ndim(leaf) == 4 else moved[..., 0]

    changed: Sample = map_with_paths(follow, sample)
    return changed


def _with_channels(voxels: Array) -> Array:
    return voxels if voxels.ndim == 4 else voxels[..., None]


def _zoom(path: TreePath, own: Sides, grid: Sides, step: str) -> list[int]:
    """How many times finer a part is along each axis, as a target of super-resolution is."""
    if any(side % whole for side, whole in zip(own, grid, strict=True)):
        raise DataError(
            f"{step} cannot crop {spell_path(path)}, of {spelled(own)} voxels, like the volume "
            f"of {spelled(grid)}: it must have that size or a whole multiple of it."
        )
    return [side // whole for side, whole in zip(own, grid, strict=True)]


def _role_beside(volume: Array, path: TreePath, leaf: Any, roles: Roles, step: str) -> Role | None:
    """The role of a part that moves with the volume, or `None` for one that stays as it is."""
    role, array, grid = known_role(path, leaf, roles), np.asarray(leaf), volume.shape[:3]
    covers = array.ndim in (3, 4) and array.shape[:3] == grid
    if role in VOLUME_ROLES and array.ndim in (3, 4):
        return Role.VOLUME if role is Role.VOLUME else Role.VOLUME_MASK
    if role is None and array.dtype.kind not in "biuf":
        return None
    if covers and role in (None, Role.IMAGE, Role.MASK):
        is_amount = role is None and path[0] != 2 and array.dtype.kind == "f"
        is_amount = is_amount and (path[0] == 0 or np.array_equal(array, volume, equal_nan=True))
        return Role.VOLUME if is_amount or role is Role.IMAGE else Role.VOLUME_MASK
    if role is None:
        is_row = array.ndim < 2 or array.shape[1:] == (1,)
        if is_row and not may_be_places_in_volume(path, array.ravel(), grid, roles):
            return None
    elif not (are_coordinates(role) or role in (Role.IMAGE, Role.MASK, *VOLUME_ROLES)):
        return None
    name = next((key for key in path[:0:-1] if isinstance(key, str)), spell_path(path[:1]))
    raise ArgumentError(
        f"{step} moves the voxels of a {spelled(grid)} volume, and cannot move "
        f"{spell_path(path)}, of shape {array.shape}, with them. Only volumes and their masks can "
        "follow; boxes, points and flat images cannot.",
        Fix(
            "roles",
            f'{{"{name}": ...}}',
            'with "volume" or "volume_mask", or with "numbers" to leave it as it is',
        ),
    )
