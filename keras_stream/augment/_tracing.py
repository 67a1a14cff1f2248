"""Finds where the steps of a read have taken an image, so that predictions can go the way back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Tree, leaves
from keras_stream.augment._albumentations import Albumentations
from keras_stream.augment._operation import Operation
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.steps import Roles, Step, UserStep
from keras_stream.media.boxes import Size, extent
from keras_stream.parts import BoxRole, Role, X, Y

# The top, bottom, left and right of two marks, as shares. Each flip or turn changes them.
_MARKS = ((0.1, 0.35, 0.15, 0.45), (0.6, 0.9, 0.65, 0.8))
_CENTRES = np.array([[0.45, 0.45], [0.55, 0.45], [0.45, 0.55], [0.55, 0.55], [0.49, 0.52]])
_MOST_ERROR = 0.01


def unknown_movement(what: str) -> ArgumentError:
    return ArgumentError(
        f"Predictions cannot be mapped back, because {what} may move the pixels in a way that is "
        "not known. Size the images with `image_size`, `shorter_side` or `pad_to_aspect_ratio`, "
        "or list `ks.augment.Resize` or `CenterCrop` in `transform`."
    )


def is_opaque(step: Step) -> bool:
    """True for a step that runs code of the user's, which only a trial can judge."""
    return isinstance(step, UserStep) or (isinstance(step, Albumentations) and step.has_functions)


def movement_of(step: Step, size: Size) -> tuple[Array, Size]:
    """The matrix of a step that is not opaque, and the size of its result."""
    if not step.moves_pixels:
        return np.eye(2, 3), size
    if isinstance(step, Operation):
        movement = step._draw(*size, np.random.default_rng(0))
        return movement.matrix, movement.result
    centres = _CENTRES * extent(size)[:2]
    boxes = np.hstack([centres, centres]) + extent(size) * (-0.01, -0.01, 0.01, 0.01)
    roles: Roles = {X: Role.IMAGE, Y: BoxRole.XYXY}
    image, moved, _ = step.apply((np.zeros((*size, 3), np.uint8), boxes, None), roles, None)
    before, after = np.c_[centres, np.ones(len(centres))], (moved[:, :2] + moved[:, 2:]) / 2
    matrix = np.linalg.lstsq(before, after, rcond=None)[0]
    if not moved.any(axis=1).all() or np.abs(before @ matrix - after).max() > _MOST_ERROR:
        raise unknown_movement(f"{step!r:.200}")
    return matrix.T, image.shape[:2]


def check_keeps_places(
    function: Callable[[Array], Tree], image: Any, size: Size, what: str
) -> None:
    """Refuse a function unless two marks, in an image like this one, stay where they are."""
    if not (isinstance(image, np.ndarray) and image.shape[:2] == size):
        raise unknown_movement(what)
    is_marked, middles = np.zeros(size, bool), []
    for mark in _MARKS:
        top, bottom, left, right = (np.repeat(size, 2) * mark).astype(int)
        is_marked[top : bottom + 1, left : right + 1] = True
        middles.append(((top + bottom) // 2, (left + right) // 2))
    least, most = float(image.min()), float(image.max())
    if image.dtype == np.uint8 or not least < most:
        least, most = 0, 255
    probe = np.full_like(image, (3 * least + most) / 4)
    probe[is_marked] = (least + 3 * most) / 4
    planes = _planes(function(probe), size)
    if planes is None:
        raise unknown_movement(what)
    contrast = np.abs(planes - np.median(planes, axis=(0, 1))).sum(axis=2)
    # A blur rounds the corners of a mark, but leaves the middles of its sides in place.
    differs = (contrast > contrast.max() / 2) != is_marked
    if any(differs[row].any() or differs[:, column].any() for row, column in middles):
        raise unknown_movement(what)


def _planes(x: Tree, size: Size) -> Array | None:
    """The first input of this size, with its channels last."""
    for leaf in map(np.asarray, leaves(x)):
        if size in (leaf.shape[:2], leaf.shape[1:]) and leaf.ndim <= 3:
            last = leaf if leaf.shape[:2] == size else np.moveaxis(leaf, 0, -1)
            return np.atleast_3d(last).astype(np.float32)
    return None
