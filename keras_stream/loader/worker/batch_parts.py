"""Sorts the parts of a batch by what must happen to them when its images are mixed or moved."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.errors import ArgumentError, DataError
from keras_stream.parts import BoxRole, Part, Role

Arrays = dict[TreePath, Array]


@dataclass
class BatchParts:
    """The arrays of a batch, by kind."""

    images: Arrays = field(default_factory=dict)
    """Inputs and targets whose pixels may be blended."""
    masks: Arrays = field(default_factory=dict)
    """Whatever else has a value for each pixel."""
    points: Arrays = field(default_factory=dict)
    """Boxes and keypoints."""
    others: Arrays = field(default_factory=dict)


def first_image(arrays: Arrays, parts: Mapping[TreePath, Part]) -> TreePath | None:
    """The input that the rest of the batch belongs to, if any is an image or a clip."""
    roles = {path: parts.get(path, Part()).role for path in arrays if not path[0]}
    for wanted in (Role.IMAGE, Role.UNKNOWN):
        found = [path for path, role in roles.items() if role is wanted and arrays[path].ndim > 2]
        if found:
            return max(found, key=lambda path: arrays[path].ndim)
    return None


def sort_parts(arrays: Arrays, parts: Mapping[TreePath, Part], step: str) -> BatchParts:
    """Sort the arrays by their roles. `step` is the name for errors."""
    found, first = BatchParts(), first_image(arrays, parts)
    for path, leaf in arrays.items():
        role = parts.get(path, Part()).role
        if path == first:
            role = Role.IMAGE
        elif role is Role.UNKNOWN and first and leaf.shape[1:3] == arrays[first].shape[1:3]:
            role = Role.MASK if path[0] else Role.IMAGE
        if role in (Role.IMAGE, Role.MASK) and leaf.ndim > 2:
            (found.images if role is Role.IMAGE else found.masks)[path] = leaf
        elif role is Role.KEYPOINTS or isinstance(role, BoxRole):
            found.points[path] = leaf
        else:
            found.others[path] = leaf
    return found


def mixable(path: TreePath, leaf: Array, part: Part, step: str) -> Array:
    """A part that is no picture as floats, or an error if a blend of two would mean nothing."""
    name = spell_path(path)
    if leaf.dtype.hasobject or part.role in (Role.TOKENS, Role.PRESENCE):
        raise ArgumentError(
            f"{step} mixes samples, but {name} is text or a list of tokens, which cannot be "
            "mixed. Leave out that part or this step."
        )
    if part.codes:
        raise ArgumentError(
            f"{step} mixes samples, but {name} holds the codes of the categories in "
            f"{part.codes[0].column!r}, which cannot be mixed. Leave out that column or this step."
        )
    if leaf.dtype.kind in "fc":
        return leaf
    is_hot = path[0] == 1 and leaf.ndim == 2 and leaf.min() >= 0 and leaf.max() <= 1
    if not (is_hot or path[0] == 2):
        raise DataError(
            f"{step} mixes samples, so {name} must be classes or rows of floats. Found "
            f"{leaf.dtype} {leaf.shape}. Convert it in `batch_transform`."
        )
    return leaf.astype(np.float32)
