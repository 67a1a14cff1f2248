"""Which parts of a sample belong to its image. What may do so and is not declared is refused."""

import re
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves, leaves_with_paths, spell_path
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.worker.steps import Roles, surroundings
from keras_stream.media.keypoints import is_row_of_triples
from keras_stream.parts import BoxRole, Part, Role, X
from keras_stream.source import Sample

_UNDECLARED = Part()
_NAME_OF_COORDINATES = re.compile(r"(box(es)?|points|landmarks|joints|coords|coordinates)$", re.I)
# No list of points is this large both ways, with the channels and the unsigned type of the pixels.
_SMALLEST_PICTURE = 32
_SMALLEST_MAP = 4


def declared_part(path: TreePath) -> Part:
    """What the sequence that is being read knows about a part."""
    around = surroundings.get()
    return _UNDECLARED if around is None else around.parts.get(path, _UNDECLARED)


def known_role(path: TreePath, leaf: Any, roles: Roles) -> Role | BoxRole | None:
    """A part's role, or `None` where its source knows only that it holds numbers."""
    role = roles.get(path, Role.UNKNOWN)
    is_open = role is Role.NUMBERS or (role is Role.TOKENS and np.asarray(leaf).dtype.kind == "f")
    if role is Role.UNKNOWN or (is_open and not declared_part(path).is_declared):
        return None
    return role


def main_image(sample: Sample, roles: Roles, step: str) -> Array:
    """The input whose size a step draws for. Of a clip, it is the first frame."""
    images = []
    for path, leaf in leaves_with_paths(sample[0], X):
        role, array = known_role(path, leaf, roles), np.asarray(leaf)
        if role is not None and array.ndim == 4 and len(array):
            array = array[0]
        if role in (None, Role.IMAGE, Role.MASK) and array.ndim >= 2:
            images.append(array)
    if not images or max(map(np.ndim, images)) > 3:
        raise ArgumentError(
            f"{step} needs images of shape (height, width, channels). "
            f"Found {[np.shape(leaf) for leaf in leaves(sample[0])]}.",
            *(
                [Fix("roles", '{"x": "image"}', "if the first axis counts frames")]
                if images
                else []
            ),
        )
    return max(images, key=np.ndim)


def role_of(path: TreePath, leaf: Any, image: Array, roles: Roles, step: str) -> Role | BoxRole:
    """The role of one sample's part, for a `step` that moves the pixels of its `image`.

    An undeclared part is a picture that covers the image, or plainly no geometry, or an error.
    """
    if (role := known_role(path, leaf, roles)) is not None:
        return role
    array = np.asarray(leaf)
    if array.dtype.kind not in "biuf":
        return Role.NUMBERS
    if _covers(array, image, is_input=path[0] == 0):
        is_in_colour = array.shape[2:] >= (3,) and array.dtype == image.dtype
        is_copy = array.dtype == image.dtype and np.array_equal(array, image, equal_nan=True)
        return Role.IMAGE if path[0] == 0 or is_in_colour or is_copy else Role.MASK
    is_row = array.ndim < 2 or array.shape[1:] == (1,)
    if is_row and not _may_be_coordinates(path, array.ravel(), image.shape[:2], roles):
        return Role.NUMBERS
    name = next((key for key in path[:0:-1] if isinstance(key, str)), spell_path(path[:1]))
    raise ArgumentError(
        f"{step} moves the pixels of a {image.shape[0]} x {image.shape[1]} image, and cannot know "
        f"whether {spell_path(path)}, of shape {array.shape}, must move with them.",
        Fix(
            "roles",
            f'{{"{name}": ...}}',
            'with "keypoints", "boxes", "mask" or "image", or with "numbers" to leave it as it is',
        ),
    )


def _covers(array: Array, image: Array, is_input: bool) -> bool:
    """True for an array in the image's size, and for what can only be a picture in another."""
    height, width = image.shape[:2]
    if array.ndim in (2, 3) and array.shape[:2] == (height, width):
        return True
    if array.ndim != 3 or min(array.shape[:2]) < _SMALLEST_MAP:
        return False
    rows, columns, channels = array.shape
    is_like_image = channels >= 3 and (array.dtype, array.shape[2:]) == (
        image.dtype,
        image.shape[2:],
    )
    if is_input and (channels == 1 or is_like_image or min(rows, columns) >= _SMALLEST_PICTURE):
        return True
    if is_like_image and image.dtype.kind == "u" and min(rows, columns) >= _SMALLEST_PICTURE:
        return True
    has_proportions = abs(rows * width - columns * height) < max(height, width, rows, columns)
    # A smaller grid with channels of its own may hold offsets, as the targets of a detector do.
    return has_proportions and (channels == 1 or is_like_image or rows > height)


def _may_be_coordinates(path: TreePath, row: Array, size: tuple[int, ...], roles: Roles) -> bool:
    """True for a row of numbers that could be a box or some points, in pixels or from 0 to 1."""
    if len(row) < 2:
        return False
    if _NAME_OF_COORDINATES.search(str(path[-1])) or _NAME_OF_COORDINATES.search(
        declared_part(path).name
    ):
        return True
    is_beside_boxes = len(path) > 1 and any(
        isinstance(role, BoxRole) and other[:-1] == path[:-1] for other, role in roles.items()
    )
    if path[0] != 1 or is_beside_boxes or len(row) < 4:
        return False
    if len(row) % 2:
        return is_row_of_triples(row)
    values = row[row == row]  # NaN or -1 may stand for a point that is missing.
    if len(np.unique(values)) <= 2 or (values[values < 0] != -1).any():
        return False
    if values.max() <= 1:
        return row.dtype.kind == "f" and abs(float(values.sum()) - 1) > 0.01  # Not probabilities.
    return bool(min(size) / 4 <= values.max() <= max(size))
