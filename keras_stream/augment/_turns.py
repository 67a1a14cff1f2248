"""Flips and quarter turns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice
from keras_stream._util.trees import TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.augment._operation import Operation
from keras_stream.augment._pixels import check_probability
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.worker.steps import Roles
from keras_stream.media.image.geometry import Geometry, Movement
from keras_stream.media.keypoints import as_points, swapped
from keras_stream.parts import Role
from keras_stream.source import Sample

# EXIF orientations: by whether columns and rows are flipped, and by the number of quarter turns.
_FLIPS = {(False, False): 1, (True, False): 2, (False, True): 4, (True, True): 3}
_QUARTER_TURNS = (1, 8, 3, 6)


class RandomFlip(Operation):
    """Mirrors some of the samples, by default half.

    Args:
        mode: `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`.
        p: The probability of a flip, for each of the directions.
        swap: Pairs of indices of keypoints that trade places in a mirror image, such as those of
            the left and the right eye.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomFlip("horizontal"))
    flip_faces = ks.augment.RandomFlip(swap=[(0, 1), (3, 4)])
    ```
    """

    p = 0.5
    swap: Sequence[tuple[int, int]] = ()

    def __init__(
        self, mode: str = "horizontal", *, p: float = 0.5, swap: Sequence[tuple[int, int]] = ()
    ) -> None:
        check_choice("mode", mode, ("horizontal", "vertical", "horizontal_and_vertical"))
        self.mode = mode
        if check_probability(p) != self.p:  # Defaults stay out of the repr.
            self.p = float(p)
        if pairs := _checked_pairs(swap):
            self.swap = pairs

    def _move(self, sample: Sample, roles: Roles, movement: Movement) -> Sample:
        sample = super()._move(sample, roles, movement)
        if not self.swap:
            return sample
        pairs = np.array(self.swap)
        _check_has_keypoints(sample, roles, int(pairs.max()))
        if np.linalg.det(movement.matrix[:, :2]) > 0:  # Two flips make a half turn.
            return sample

        def follow(path: TreePath, leaf: Any) -> Any:
            return swapped(leaf, pairs) if roles.get(path) is Role.KEYPOINTS else leaf

        changed: Sample = map_with_paths(follow, sample)
        return changed

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        flips_columns = "horizontal" in self.mode and rng.random() < self.p
        flips_rows = "vertical" in self.mode and rng.random() < self.p
        return Geometry((height, width), orientation=_FLIPS[flips_columns, flips_rows])


class RandomRotate90(Operation):
    """Turns by a random number of quarter turns. Oblong images get half turns, to keep their shape.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomRotate90())
    ```
    """

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        turns = int(rng.integers(4))
        if height != width:
            turns = 2 * turns % 4
        return Geometry((height, width), orientation=_QUARTER_TURNS[turns])


def _checked_pairs(swap: Any) -> list[tuple[int, int]]:
    try:
        pairs = np.array(swap)
    except ValueError:
        pairs = np.array(None)
    if pairs.shape == (0,):
        return []
    are_pairs = pairs.shape[1:] == (2,) and pairs.dtype.kind in "iu"
    if not (are_pairs and pairs.min() >= 0 and len(np.unique(pairs)) == pairs.size):
        raise ArgumentError(
            "`swap` must be pairs of indices of keypoints, with no index twice, such as "
            f"[(1, 2), (3, 4)]. Received: swap={swap!r:.200}."
        )
    return [(left, right) for left, right in pairs.tolist()]


def _check_has_keypoints(sample: Sample, roles: Roles, index: int) -> None:
    parts = leaves_with_paths(sample)
    found = {path: as_points(leaf) for path, leaf in parts if roles.get(path) is Role.KEYPOINTS}
    if not found and sample[1] is not None:  # A test set may lack the labels.
        raise ArgumentError(
            "RandomFlip has `swap`, but no part of the sample is known to hold keypoints.",
            Fix("roles", '{"y": "keypoints"}', "to the sequence"),
        )
    for path, points in found.items():
        if points.size and index >= points.shape[-2]:
            raise ArgumentError(
                f"`swap` names keypoint {index}, but {spell_path(path)} has only "
                f"{points.shape[-2]}, counted from 0."
            )
