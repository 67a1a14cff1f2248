"""Keypoints as annotations write them, and which of them trade places in a mirror image."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def as_triples(numbers: Any, width: int = 3) -> Array:
    """Rows of x, y and visibility, from `width` numbers each. An absent point is (0, 0, 0)."""
    values = np.array(numbers, np.float64)
    if values.size % width or not (np.abs(values) < 1e30).all():
        raise ValueError(f"its keypoints must be {width} finite numbers each")
    points = values.reshape(-1, width)
    if width == 2:
        is_marked = (points >= 0).all(axis=1) & points.any(axis=1)
        points = np.column_stack([points, 2 * is_marked])
    points[points[:, 2] <= 0] = 0
    return points.astype(np.float32)


def flip_of_names(names: Sequence[Any]) -> list[int]:
    """The partner of each keypoint, by names such as "left_eye". Empty if they do not tell."""
    words = [tuple(word.lower() for word in _WORD.findall(str(name))) for name in names]
    places = {own: place for place, own in enumerate(words)}
    partners = [places.get(tuple(_OTHER_SIDE.get(word, word) for word in own), -1) for own in words]
    has_sides = partners != list(range(len(names)))
    return partners if has_sides and is_flip(partners, len(names)) else []


def is_flip(partners: Sequence[int], count: int) -> bool:
    """True if each of `count` keypoints is the partner of its own partner."""
    is_order = sorted(partners) == list(range(count))
    return is_order and all(partners[other] == own for own, other in enumerate(partners))
