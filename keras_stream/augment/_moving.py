"""Moves an image, and with it all that belongs to it."""

from typing import Any

import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.augment._belonging import declared_part, main_image, role_of
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.loader.worker.steps import (
    LOST_BOXES,
    Roles,
    check_not_made_of_boxes,
    surroundings,
)
from keras_stream.loader.worker.voids import declared_void, void_of, with_room_for
from keras_stream.media import boxes, keypoints
from keras_stream.media.image.geometry import Geometry, Movement
from keras_stream.media.image.warping import Fill, PaddedWindow
from keras_stream.parts import NO_CLASS, BoxRole, Role, X, Y
from keras_stream.roles import are_coordinates
from keras_stream.source import Sample

_PICTURES = (Role.IMAGE, Role.MASK)


def is_usual(sample: Sample, roles: Roles) -> bool:
    """True for one image with at most a class and a weight, which needs no walk through parts."""
    x, y, weight = sample
    if not (type(x) is np.ndarray and x.ndim == 3 and roles.get(X, Role.IMAGE) is Role.IMAGE):
        return False
    is_class = _is_single(y) or (type(y) is np.ndarray and roles.get(Y) is Role.CLASS)
    return is_class and _is_single(weight)


def _is_single(part: Any) -> bool:
    return part is None or type(part) in (int, float) or getattr(part, "ndim", 1) == 0


def moved_sample(
    sample: Sample,
    roles: Roles,
    step: str,
    movement: Movement,
    interpolation: str = "nearest",
    antialias: bool = False,
    fill: Fill | None = None,
    has_own_swap: bool = False,
) -> Sample:
    """The sample after a movement of its image. `fill` is `None` for a step that never fills.

    A step that `has_own_swap` makes left and right keypoints trade places by itself.
    """
    if is_usual(sample, roles):
        return movement.apply(sample[0], interpolation, antialias, fill or 0), sample[1], sample[2]
    image, parts = main_image(sample, roles, step), dict(leaves_with_paths(sample))
    if LOST_BOXES in roles:
        fix = "afterwards, such as in `batch_transform`"
        check_not_made_of_boxes(parts, image.shape[:2], step, fix)
    found = {path: role_of(path, leaf, image, roles, step) for path, leaf in parts.items()}
    for path, role in found.items():
        if role in _PICTURES and np.ndim(parts[path]) in (2, 3, 4):
            picture, own_fill = np.asarray(parts[path]), 0.0
            _check_is_no_volume(path, picture, image, step)
            if fill is not None:
                picture, own_fill = ready_to_fill(path, picture, role, image, fill, step)
                if role is Role.MASK and own_fill:
                    roles[path] = role  # So that a later function cannot make a class of the fill.
            method = interpolation if role is Role.IMAGE else "nearest"
            parts[path] = _moved_picture(picture, step, movement, method, antialias, own_fill)
        elif role is Role.INSTANCES:
            parts[path] = _moved_instances(parts[path], step, movement)
        elif are_coordinates(role):
            _check_makes_no_twins(path, movement, step)
            if role is Role.KEYPOINTS:
                parts[path] = keypoints.moved(parts[path], movement)
                if not has_own_swap and keypoints.mirrors(movement.matrix):
                    flip_idx = declared_part(path).flip_idx
                    parts[path] = keypoints.mirrored(parts[path], flip_idx, step)
    for path, role in found.items():
        if isinstance(role, BoxRole):
            _move_boxes(parts, path, role, found, movement)
    changed: Sample = map_with_paths(lambda path, _: parts[path], sample)
    return changed


def ready_to_fill(
    path: TreePath, picture: Array, role: Role | BoxRole, image: Array, fill: Fill, step: str
) -> tuple[Array, Any]:
    """A picture in a dtype that holds the value of its new pixels, and that value."""
    if role is Role.IMAGE:
        is_alike = picture.dtype == image.dtype and picture.shape[-1] == image.shape[-1]
        is_on_one_scale = picture.dtype == image.dtype and np.ndim(fill) == 0
        return picture, fill if is_alike or is_on_one_scale else 0
    around = surroundings.get()
    void = None if around is None else void_of(path, picture.dtype, around.parts)
    if around is None or void is None:
        return picture, 0
    if declared_void(path, around.parts) is None:
        _check_can_mark(path, picture, around.expects_voids, step)
    return with_room_for(void, picture), void


def _check_can_mark(path: TreePath, mask: Array, expects_voids: bool, step: str) -> None:
    """Refuse to put -1 into a mask of the user's own, if scores could not tell it from a value."""
    if not expects_voids:
        raise ArgumentError(
            f"{step} gives {spell_path(path)} pixels that must count in no score, so the sequence "
            "must know of it. List it in `augment`, and do not call it from a function."
        )
    if mask.dtype.kind == "i" and mask.min(initial=0) < NO_CLASS:
        raise ArgumentError(
            f"{step} marks the new pixels of a mask with {NO_CLASS}, but {spell_path(path)} has "
            f"negative values of its own, such as {mask.min()}.",
            Fix("roles", '{"y": "image"}', "if they are amounts"),
        )


def _moved_picture(
    picture: Array, step: str, movement: Movement, interpolation: str, antialias: bool, fill: Any
) -> Array:
    # Planes may be stacked in front, as the masks of a clip or those of several objects are.
    is_stack = picture.shape[1:] == movement.source != picture.shape[:2]
    if picture.ndim == 4 or is_stack:
        frames = [
            _moved_picture(frame, step, movement, interpolation, antialias, fill)
            for frame in picture
        ]
        empty = np.empty((0, *movement.result, *picture.shape[3:]), picture.dtype)
        return np.stack(frames) if frames else empty
    pixels = np.atleast_3d(picture)
    moved = _scaled(movement, pixels, step).apply(pixels, interpolation, antialias, fill)
    return moved if picture.ndim == 3 else moved[..., 0]


def _moved_instances(masks: Array, step: str, movement: Movement) -> Array:
    """New pixels belong to no object, so they are 0."""
    planes = np.asarray(masks)[..., None]
    if planes.shape[1:3] != movement.source:
        raise ArgumentError(
            f"{step} needs the masks of objects in the size of their image, {movement.source}. "
            f"Found {planes.shape[1:3]}. Give them another size last."
        )
    moved = np.empty((len(planes), *movement.result), planes.dtype)
    for number, plane in enumerate(planes):
        moved[number] = movement.apply(plane)[..., 0]
    return moved


def _scaled(movement: Movement, picture: Array, step: str) -> Movement:
    """The movement for a picture that may be a multiple of the input, as in super-resolution."""
    only_turns = isinstance(movement, Geometry) and movement.window is None
    if only_turns or picture.shape[:2] == movement.source:
        return movement
    height, width = movement.source
    zoomed = movement.zoomed(picture.shape[0] // height)
    if picture.shape[:2] != zoomed.source:
        verb = "crop" if isinstance(movement, Geometry | PaddedWindow) else "warp"
        raise DataError(
            f"{step} cannot {verb} {picture.shape} like the {height} x {width} input: it must have "
            f"that size or a whole multiple of it. If one is made from the other, {verb} first and "
            "resize afterwards."
        )
    return zoomed


def _check_is_no_volume(path: TreePath, picture: Array, image: Array, step: str) -> None:
    if picture.ndim == 4 and picture.shape[:3] == image.shape != picture.shape[1:]:
        raise ArgumentError(
            f"{step} would take the input of shape {image.shape} for one image, and "
            f"{spell_path(path)} of shape {picture.shape} for several. Give both a last axis of "
            "channels, and declare both in `roles`."
        )


def _check_makes_no_twins(path: TreePath, movement: Movement, step: str) -> None:
    if isinstance(movement, PaddedWindow) and movement.mode in ("reflect", "symmetric"):
        raise ArgumentError(
            f'{step} with padding_mode="{movement.mode}" makes mirror images of objects, which '
            f'{spell_path(path)} would lack. Use padding_mode="constant".'
        )


def _move_boxes(
    parts: dict[TreePath, Any], own: TreePath, role: BoxRole, roles: Roles, movement: Movement
) -> None:
    """Move boxes. One that is cropped away takes along its row of what lies beside the boxes."""
    shape = np.shape(parts[own])
    corners = boxes.to_corners(np.reshape(parts[own], (-1, 4)), role, movement.source)
    corners, kept = boxes.moved(corners, movement)
    parts[own] = boxes.from_corners(corners, role, movement.result).reshape(shape)
    drop_boxes(parts, own, kept, roles, movement.result)


def drop_boxes(
    parts: dict[TreePath, Any], own: TreePath, kept: Array, roles: Roles, size: tuple[int, int]
) -> None:
    """Take away the boxes that are not `kept` in an image that now has this `size`."""
    if kept.all():
        return
    shape = np.shape(parts[own])
    beside = [path for path in parts if len(own) > 1 and path[:-1] == own[:-1]]
    # A source that has classes for its boxes pads them itself. The user's arrays keep their shape.
    drops_rows = any(roles[path] is Role.BOX_CLASSES for path in beside)
    if drops_rows:
        parts[own] = parts[own][kept]
    else:
        parts[own].reshape(-1, 4)[~kept] = 0
    if len(shape) < 2:
        return
    weights = [path for path in parts if path[0] == 2 and own[0] == 1]
    for path in beside + weights:
        rows = np.asarray(parts[path])
        if _has_row_for_each(rows, roles[path], len(kept), size):
            parts[path] = rows[kept] if drops_rows else _with_padding(path, rows, ~kept)


def _has_row_for_each(rows: Array, role: Role | BoxRole, count: int, size: tuple[int, int]) -> bool:
    if role in _PICTURES:
        return len(rows) == count and rows.shape[1:3] == size != rows.shape[:2]
    return rows.shape[:1] == (count,) and role is not Role.CLASS and not isinstance(role, BoxRole)


def _with_padding(path: TreePath, rows: Array, is_gone: Array) -> Array:
    """A copy in which the rows that are gone look like the padding of a batch."""
    around, padded = surroundings.get(), rows.copy()
    if rows.dtype.kind in "US":
        padded[is_gone] = ""
    elif around is None:
        padded[is_gone] = declared_part(path).fill((), path, rows.dtype)
    else:
        padded[is_gone] = around.pad_value(path, rows.dtype)
    return padded
