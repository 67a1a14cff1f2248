"""Which parts of a sample belong to its image. What may do so and is not declared is refused."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.column_names import axis_pairs, name_amounts
from keras_stream._util.trees import Array, TreePath, leaves, leaves_with_paths, spell_path
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.worker.steps import Roles, has_volumes, surroundings
from keras_stream.media.keypoints import is_row_of_triples
from keras_stream.parts import BoxRole, Part, Role, X
from keras_stream.source import Sample

_UNDECLARED = Part()
_NAME_OF_COORDINATES = re.compile(r"(box(es)?|points|landmarks|joints|coords|coordinates)$", re.I)
# No list of points is this large both ways, with the channels and the unsigned type of the pixels.
_SMALLEST_PICTURE = 32
_LARGEST_PICTURE = 10_000
_SMALLEST_MAP = 4
# No image that is one or three pixels high has this many columns and bands.
_SMALLEST_PLANE = 16


def _declared_parts() -> Mapping[TreePath, Part]:
    around = surroundings.get()
    return {} if around is None else around.parts


def declared_part(path: TreePath) -> Part:
    """What the sequence that is being read knows about a part."""
    return _declared_parts().get(path, _UNDECLARED)


def check_channels_last(image: Array, role: Role | BoxRole | None, step: str) -> None:
    """Refuse an array of no known role that plainly has its channels in front."""
    has_planes = image.ndim == 3 and len(image) in (1, 3)
    if has_planes and min(image.shape[1:]) >= _SMALLEST_PLANE and role is None:
        raise ArgumentError(
            f"{step} needs images of shape (height, width, channels), but {image.shape} seems to "
            "have its channels first. Move them with `transform=lambda x, y: (x.transpose(1, 2, "
            '0), y)`, or declare it as an "image" in `roles` if they are last.'
        )


def check_no_volumes(roles: Roles, step: str) -> None:
    """Refuse volumes for a step that would take their slices for images."""
    if has_volumes(roles):
        raise not_for_volumes(step)


def not_for_volumes(step: str) -> ArgumentError:
    return ArgumentError(
        f"{step} is for flat images, but the samples are volumes. Use crops, `Resize`, "
        "`RandomFlip`, `RandomRotate90`, or a function `fn(x, y, rng)` of your own."
    )


def known_role(path: TreePath, leaf: Any, roles: Roles) -> Role | BoxRole | None:
    """A part's role, or `None` where its source knows only that it holds numbers."""
    role = roles.get(path, Role.UNKNOWN)
    is_open = role is Role.NUMBERS or (role is Role.TOKENS and np.asarray(leaf).dtype.kind == "f")
    if role is Role.UNKNOWN or (is_open and not declared_part(path).is_declared):
        return None
    return role


def main_image(sample: Sample, roles: Roles, step: str) -> Array:
    """The input whose size a step draws for. Of a clip, it is the first frame."""
    check_no_volumes(roles, step)
    images = []
    for path, leaf in leaves_with_paths(sample[0], X):
        role, array = known_role(path, leaf, roles), np.asarray(leaf)
        if role is not None and array.ndim == 4 and len(array):
            array = array[0]
        if role in (None, Role.IMAGE, Role.MASK) and array.ndim >= 2:
            check_channels_last(array, role, step)
            images.append(array)
    if not images or max(map(np.ndim, images)) > 3:
        for_more_axes = (
            Fix("roles", '{"x": "image"}', "if the first axis counts frames"),
            Fix("roles", '{"x": "volume"}', "if three axes are those of space"),
        )
        raise ArgumentError(
            f"{step} needs images of shape (height, width, channels). "
            f"Found {[np.shape(leaf) for leaf in leaves(sample[0])]}.",
            *(for_more_axes if images else ()),
        )
    return max(images, key=np.ndim)


def role_of(
    path: TreePath,
    leaf: Any,
    image: Array,
    roles: Roles,
    step: str,
    parts: Mapping[TreePath, Part] | None = None,
) -> Role | BoxRole:
    """The role of one sample's part, for a `step` that moves the pixels of its `image`.

    An undeclared part is a picture that covers the image, or plainly no geometry, or an error.
    `parts` are by default those of the sequence that is being read.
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
    parts = _declared_parts() if parts is None else parts
    if array.size == 1 and path[0] == 1 and len(path) > 1:
        _check_is_no_lone_axis(path, parts, step)
    if is_row and not _may_be_coordinates(path, array.ravel(), image.shape[:2], roles, parts):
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


def _check_is_no_lone_axis(path: TreePath, parts: Mapping[TreePath, Part], step: str) -> None:
    """Refuse a point whose x and y are labels of their own, which no role can move."""
    names = tuple(str(other[-1]) for other in parts if other[:-1] == path[:-1])
    for x, y in axis_pairs(names):
        if names[x] == path[-1]:
            raise ArgumentError(
                f"{step} moves the pixels, but cannot move {names[x]!r} and {names[y]!r}, which "
                f'are separate labels. Stack them, as in `y={{"points": {[names[x], names[y]]}}}` '
                'with `roles={"points": "keypoints"}`.',
                Fix("roles", f'{{"{names[x]}": "numbers"}}', "if they are no place in the image"),
            )


def _covers(array: Array, image: Array, is_input: bool) -> bool:
    """True for an array in the image's size, and for what can only be a picture in another."""
    height, width = image.shape[:2]
    if array.ndim in (2, 3) and array.shape[:2] == (height, width):
        return True
    if array.ndim != 3 or min(array.shape[:2]) < _SMALLEST_MAP:
        return False
    rows, columns, channels = array.shape
    is_like_image = channels >= 3 and array.dtype == image.dtype and image.shape[2:] == (channels,)
    if is_input and (channels == 1 or is_like_image or min(rows, columns) >= _SMALLEST_PICTURE):
        return True
    if is_like_image and image.dtype.kind == "u" and min(rows, columns) >= _SMALLEST_PICTURE:
        return True
    has_proportions = abs(rows * width - columns * height) < max(height, width, rows, columns)
    # A smaller grid with channels of its own may hold offsets, as the targets of a detector do.
    return has_proportions and (channels == 1 or is_like_image or rows > height)


def may_be_places_in_volume(
    path: TreePath, row: Array, grid: tuple[int, ...], roles: Roles
) -> bool:
    """True for a row of numbers that could be a box or some points in three dimensions."""
    if path[0] == 1 and len(row) % 3 == 0 and _are_places(row, min(grid) / 4, max(grid)):
        return True
    return _may_be_coordinates(path, row, grid, roles, _declared_parts())


def _may_be_coordinates(
    path: TreePath,
    row: Array,
    size: tuple[int, ...],
    roles: Roles,
    parts: Mapping[TreePath, Part],
) -> bool:
    """True for a row of numbers that could be a box or some points, by its names or its values."""
    if len(row) < 2:
        return False
    part = parts.get(path, _UNDECLARED)
    columns = part.columns if len(part.columns) == len(row) else ()
    if _NAME_OF_COORDINATES.search(str(path[-1])) or _NAME_OF_COORDINATES.search(part.name):
        return True
    is_beside_boxes = len(path) > 1 and any(
        isinstance(role, BoxRole) and other[:-1] == path[:-1] for other, role in roles.items()
    )
    if path[0] != 1 or is_beside_boxes or name_amounts(columns):
        return False
    if axis_pairs(columns):
        return True
    if len(row) % 2:
        return is_row_of_triples(row)
    least, most = min(size) / 4, max(size)
    if any(other.is_resized for other in parts.values()):  # Points are in the stored size.
        least, most = min(least, _SMALLEST_PICTURE / 4), max(most, _LARGEST_PICTURE)
    return _are_places(row, least, most)


def _are_places(row: Array, least: float, most: float) -> bool:
    """True for numbers from 0 to 1, or for pixels of which the largest is within these bounds."""
    values = row[row == row]  # NaN or -1 may stand for a point that is missing.
    if not values.size or (values[values < 0] != -1).any():
        return False
    has_two_levels = len(row) > 2 and len(set(values.tolist())) <= 2
    if has_two_levels or {*values.tolist()} <= {-1, 0, 1}:  # Flags, which may be smoothed.
        return False
    if values.max() <= 1:
        return abs(float(values.sum()) - 1) > 0.01  # Not probabilities.
    return bool(least <= values.max() <= most)
