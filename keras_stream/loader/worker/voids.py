"""The number that steps give to the new pixels of a mask, which count in no score."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, map_leaves, map_with_paths
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.steps import Roles, Step
from keras_stream.parts import MASK_ROLES, NO_CLASS, Part, Role, Y
from keras_stream.source import Sample, Source


def declared_void(path: TreePath, parts: Mapping[TreePath, Part]) -> int | None:
    # A function may have made several labels of one mask, as for deep supervision.
    part = parts.get(path if path in parts or path[0] != 1 else Y)
    return None if part is None else part.void


def void_of(path: TreePath, dtype: np.dtype[Any], parts: Mapping[TreePath, Part]) -> int | None:
    """The number for a mask of classes. It is `None` for weights, amounts and the like."""
    if (void := declared_void(path, parts)) is not None:
        return void
    return NO_CLASS if path[0] == 1 and dtype.kind in "biu" else None


def with_void(part: Part, labels: Array) -> Part:
    """The part of a batch's labels, where a step may have filled them as `void_of` says."""
    is_open = part.role in (Role.UNKNOWN, Role.NUMBERS) and not part.is_declared
    may_be_mask = (
        labels.ndim > 2 and labels.dtype.kind == "i" and (is_open or part.role in MASK_ROLES)
    )
    return part._replace(void=NO_CLASS) if may_be_mask and part.void is None else part


def with_room_for(void: int, mask: Array) -> Array:
    """The mask in a dtype that can hold the number."""
    if mask.dtype.kind == "f":
        return mask
    if mask.dtype.kind != "b" and np.iinfo(mask.dtype).min <= void <= np.iinfo(mask.dtype).max:
        return mask
    return mask.astype(np.int32 if mask.itemsize < 4 else np.int64)


class WideningMasks(Step):
    """Gives masks the dtype that they have after a step that fills, where that does not run."""

    is_random = False

    def __init__(self, parts: Mapping[TreePath, Part]) -> None:
        self._parts = parts

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        def widened(path: TreePath, leaf: Any) -> Any:
            if roles.get(path) not in MASK_ROLES or not isinstance(leaf, np.ndarray):
                return leaf
            void = void_of(path, leaf.dtype, self._parts)
            return leaf if void is None else with_room_for(void, leaf)

        changed: Sample = map_with_paths(widened, sample)
        return changed


def are_void(mask: Array, void: int) -> Array:
    return np.asarray(mask < 0 if void == NO_CLASS else mask == void)


def keeping_voids(source: Source) -> Callable[[str, Tree, Tree], Tree] | None:
    """What mends the labels of a user's function, where void pixels are the edges of patches."""
    part = source.parts.get(Y) if source.in_patches else None
    if part is None or part.void is None:
        return None
    return functools.partial(_with_voids_kept, part.void, 3 if part.role is Role.VOLUME_MASK else 2)


def _with_voids_kept(void: int, axes: int, function: str, mask: Tree, labels: Tree) -> Tree:
    """Make the pixels void again that a function such as `y > 0` has given a class."""
    if not isinstance(mask, np.ndarray) or mask.ndim < axes:
        return labels
    grid, has_voids = mask.shape[:axes], are_void(mask, void).any()

    def kept(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.shape[:axes] != grid:
            return leaf
        leaf = with_room_for(void, leaf)
        if not has_voids or are_void(leaf, void).any():
            return leaf
        if mask.size == math.prod(grid):
            is_void = are_void(mask, void).reshape(grid)
            # Other -1 than those around a box are the user's own, and may be meant as a class.
            if (void != NO_CLASS or _is_box(~is_void)) and _is_recoded(mask.reshape(grid), leaf):
                return np.where(is_void.reshape(grid + (1,) * (leaf.ndim - axes)), void, leaf)
        raise ArgumentError(
            f"`{function}` has given a class to the pixels of a patch that do not count, which are "
            f"{void}. Keep them, as `np.where(y == {void}, {void}, changed)` does."
        )

    return map_leaves(kept, labels)


def _is_box(is_inside: Array) -> bool:
    axes = set(range(is_inside.ndim))
    sides = [is_inside.any(axis=tuple(axes - {axis})).sum() for axis in axes]
    return bool(is_inside.sum() == math.prod(sides))


def _is_recoded(mask: Array, changed: Array) -> bool:
    """True if each pixel's new values follow from its class alone, so that none has moved."""
    low, high = mask.min(), mask.max()
    if not high - float(low) < mask.size + 256:
        return False
    numbers = mask.astype(np.intp) - int(low)
    table = np.zeros((int(high) - int(low) + 1, *changed.shape[mask.ndim :]), changed.dtype)
    table[numbers] = changed
    return np.array_equal(table[numbers], changed)
