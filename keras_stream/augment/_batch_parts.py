"""Sorts the parts of a batch by what must happen to them when its images are mixed or moved."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.augment._belonging import role_of
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.worker.batch_steps import Arrays
from keras_stream.parts import MASK_ROLES, Part, Role
from keras_stream.roles import are_coordinates, fits


@dataclass
class BatchParts:
    """The arrays of a batch, by kind."""

    images: Arrays = field(default_factory=dict)
    """Inputs and targets whose pixels may be blended."""
    masks: Arrays = field(default_factory=dict)
    """Whatever else has a value for each pixel."""
    points: Arrays = field(default_factory=dict)
    """Boxes, keypoints and the masks of objects."""
    others: Arrays = field(default_factory=dict)
    refusal: ArgumentError | None = None
    """What to raise if pixels move or mix, because one of the others may have to follow them."""


def first_image(arrays: Arrays, parts: Mapping[TreePath, Part]) -> TreePath | None:
    """The input that the rest of the batch belongs to, if any is an image or a clip."""
    roles = {path: parts.get(path, Part()).role for path in arrays if not path[0]}
    for wanted in (Role.IMAGE, Role.UNKNOWN):
        found = [path for path, role in roles.items() if role is wanted and arrays[path].ndim > 2]
        if found:
            return max(found, key=lambda path: arrays[path].ndim)
    return None


def sort_parts(
    arrays: Arrays,
    parts: Mapping[TreePath, Part],
    step: str,
    image: TreePath | None,
    is_mixed: bool = False,
) -> BatchParts:
    """Sort the arrays of a batch whose main `image` is at that path. `step` is for errors.

    If it `is_mixed`, an earlier step has already seen that its rows are no coordinates.
    """
    found = BatchParts()
    roles = {path: parts.get(path, Part()).role for path in arrays}
    roles = {path: role for path, role in roles.items() if fits(role, arrays[path].shape[1:])}
    for path, leaf in arrays.items():
        role = roles.get(path, Role.UNKNOWN)
        is_declared = parts.get(path, Part()).is_declared and path in roles
        if path == image:
            role = Role.IMAGE
        elif not (image is None or is_declared or (is_mixed and leaf.ndim < 3)):
            try:
                role = role_of(path, _first(leaf), _first(arrays[image]), roles, step, parts)
            except ArgumentError as error:
                found.refusal = error
        if role in (Role.IMAGE, Role.VOLUME):
            found.images[path] = leaf
        elif role in MASK_ROLES:
            found.masks[path] = leaf
        else:
            is_of_objects = are_coordinates(role) or role is Role.INSTANCES
            (found.points if is_of_objects else found.others)[path] = leaf
    return found


def _first(batch: Array) -> Array:
    """The first sample, or the first frame of the first clip."""
    first: Array = batch[0, 0] if batch.ndim == 5 else batch[0]
    return first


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
