"""Flips and quarter turns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, is_integer
from keras_stream._util.trees import TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.augment._arguments import check_probability
from keras_stream.augment._operation import Operation
from keras_stream.augment._volumes import Sides, Turn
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
        mode: `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`. In a volume, horizontal
            is along x, which runs from left to right in a scan, and vertical is along y.
        axes: In place of `mode`, the axes to mirror along, such as `(0, 1, 2)` for a volume.
        p: The probability of a flip, for each of the directions.
        swap: Pairs of indices of keypoints that trade places in a mirror image, such as those of
            the left and the right eye.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomFlip("horizontal"))
    flip_faces = ks.augment.RandomFlip(swap=[(0, 1), (3, 4)])
    flip_scans = ks.augment.RandomFlip(axes=(0, 1, 2))
    ```
    """

    p = 0.5
    swap: Sequence[tuple[int, int]] = ()
    axes: tuple[int, ...] = ()

    def __init__(
        self,
        mode: str = "horizontal",
        *,
        axes: Sequence[int] | int | None = None,
        p: float = 0.5,
        swap: Sequence[tuple[int, int]] = (),
    ) -> None:
        check_choice("mode", mode, ("horizontal", "vertical", "horizontal_and_vertical"))
        if axes is None:
            self.mode = mode
        elif mode == "horizontal":
            self.axes = _checked_axes(axes, 1)
        else:
            raise ArgumentError("RandomFlip takes either `mode` or `axes`, and not both.")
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
        if self.axes:
            _check_are_flat(self.axes, "RandomFlip")
            across, down = 1 in self.axes, 0 in self.axes
        else:
            across, down = "horizontal" in self.mode, "vertical" in self.mode
        flips_columns = across and rng.random() < self.p
        flips_rows = down and rng.random() < self.p
        return Geometry((height, width), orientation=_FLIPS[flips_columns, flips_rows])

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Turn:
        if self.swap:
            raise ArgumentError("RandomFlip has `swap`, but volumes have no keypoints.")
        named = enumerate(("horizontal", "vertical"))
        axes = self.axes or [axis for axis, name in named if name in self.mode]
        return Turn(flipped=tuple(axis for axis in axes if rng.random() < self.p))


class RandomRotate90(Operation):
    """Turns by a random number of quarter turns. Oblong images get half turns, to keep their shape.

    Args:
        axes: For a volume, the two axes whose plane it turns in, or `(0, 1, 2)` for any of the 24
            turns of a cube. Axes trade places only if they are equally long. Name only those
            that also have the same spacing.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomRotate90())
    ```
    """

    axes: tuple[int, ...] = (0, 1)

    def __init__(self, axes: Sequence[int] = (0, 1)) -> None:
        if (checked := _checked_axes(axes, 2)) != self.axes:
            self.axes = checked

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        _check_are_flat(self.axes, "RandomRotate90")
        turns = int(rng.integers(4))
        if height != width:
            turns = 2 * turns % 4
        return Geometry((height, width), orientation=_QUARTER_TURNS[turns])

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Turn:
        turns = _turns_that_keep(grid, self.axes)
        return turns[rng.integers(len(turns))]


def _turns_that_keep(grid: Sides, axes: tuple[int, ...]) -> list[Turn]:
    """The turns among these axes that keep a volume's shape. None is a mirror image."""
    turns = []
    for order in itertools.permutations(range(3)):
        moved = [axis for axis in range(3) if order[axis] != axis]
        if all(axis in axes and grid[order[axis]] == grid[axis] for axis in moved):
            # To exchange two axes mirrors the volume, and so does each flip.
            for count in (1, 3) if len(moved) == 2 else (0, 2):
                turns += [Turn(order, flipped) for flipped in itertools.combinations(axes, count)]
    return turns


def _checked_axes(given: Any, fewest: int) -> tuple[int, ...]:
    axes = list(given) if isinstance(given, tuple | list | range) else [given]
    are_axes = all(is_integer(axis) and 0 <= axis <= 2 for axis in axes)
    if not (are_axes and fewest <= len(axes) == len(set(axes))):
        raise ArgumentError(
            f"`axes` must be {fewest} to 3 of the axes 0, 1 and 2, with none twice. Received: "
            f"axes={given!r:.200}."
        )
    return tuple(sorted(map(int, axes)))


def _check_are_flat(axes: tuple[int, ...], step: str) -> None:
    if 2 in axes:
        raise ArgumentError(
            f"{step} has axes={axes}, but an image has only the axes 0 and 1.",
            Fix("roles", '{"x": "volume"}', "if the samples are volumes"),
        )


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
