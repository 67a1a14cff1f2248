"""The number that steps give to the new pixels of a mask, which count in no score."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, TreePath, map_with_paths
from keras_stream.loader.worker.steps import Roles, Step
from keras_stream.parts import NO_CLASS, Part, Role, Y
from keras_stream.source import Sample

_MASKS = (Role.MASK, Role.VOLUME_MASK)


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
    may_be_mask = labels.ndim > 2 and labels.dtype.kind == "i" and (is_open or part.role in _MASKS)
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
            if roles.get(path) not in _MASKS or not isinstance(leaf, np.ndarray):
                return leaf
            void = void_of(path, leaf.dtype, self._parts)
            return leaf if void is None else with_room_for(void, leaf)

        changed: Sample = map_with_paths(widened, sample)
        return changed
