"""Rotations, shifts, zooms and shears."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, is_real
from keras_stream.augment._arguments import check_interval
from keras_stream.augment._moving import is_usual, moved_sample
from keras_stream.augment._operation import Operation, image_size
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.steps import Roles
from keras_stream.media.image.warping import WARP_INTERPOLATIONS, Fill, Warp, check_fill
from keras_stream.source import Sample

Pair = tuple[float, float]


class RandomAffine(Operation):
    """Turns, shifts, zooms and shears by one draw, as torchvision's does. The size stays.

    The new corners of a mask count in no score, and those of pixel weights are 0. A box becomes the
    upright box around its four corners.

    Args:
        degrees: The range of the clockwise angle, or one number for `(-degrees, degrees)`.
        translate: The largest shift across and down, as shares of the width and the height.
        scale: The range of the zoom. Above 1, things get larger.
        shear: The range of the shear along x in degrees, or one number for `(-shear, shear)`, or
            four numbers for the ranges along x and y.
        interpolation: `"nearest"` or `"bilinear"`. Masks are never blended.
        fill: The value of new pixels: a number, or one for each channel.
        center: The `(x, y)` to turn about, from the top left corner. The default is the middle.

    Example:

    ```python
    affine = ks.augment.RandomAffine(15, translate=(0.1, 0.1), scale=(0.9, 1.1))
    seq = ks.ImageFolderSequence("photos", augment=affine)
    ```
    """

    fills = True

    def __init__(
        self,
        degrees: float | Pair,
        translate: Pair | None = None,
        scale: Pair | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: str = "nearest",
        fill: Fill = 0,
        center: Pair | None = None,
    ) -> None:
        check_choice("interpolation", interpolation, WARP_INTERPOLATIONS)
        self.degrees = _checked_angles("degrees", degrees)
        self.translate = (0.0, 0.0) if translate is None else _checked_pair("translate", translate)
        if not all(0 <= share <= 1 for share in self.translate):
            raise ArgumentError(
                "`translate` must be two shares from 0 to 1, of the width and of the height. "
                f"Received: translate={translate!r}."
            )
        self.scale = (1.0, 1.0) if scale is None else check_interval("scale", scale, 0)
        if not self.scale[0]:
            raise ArgumentError(f"`scale` must be above 0. Received: scale={scale!r}.")
        self.shear = _checked_shear(shear)
        self.interpolation = interpolation
        self.fill = check_fill(fill)
        self.center = None if center is None else _checked_pair("center", center)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Warp:
        across, down = self.translate[0] * width, self.translate[1] * height
        shifts = (-across, across), (-down, down)
        ranges = self.degrees, *shifts, self.scale, self.shear[:2], self.shear[2:]
        angle, across, down, scale, shear_x, shear_y = (
            low + share * (high - low)
            for (low, high), share in zip(ranges, rng.random(6).tolist(), strict=True)
        )
        center, shift = self.center or (width / 2, height / 2), (round(across), round(down))
        return Warp((height, width), affine_matrix(center, angle, shift, scale, (shear_x, shear_y)))


def affine_matrix(
    center: Pair, angle: float = 0, translate: Pair = (0, 0), scale: float = 1, shear: Pair = (0, 0)
) -> tuple[float, ...]:
    """The `inverse` of a `Warp` that shears, zooms and turns about `center`, and then shifts.

    Angles are in degrees, and a positive `angle` turns clockwise.
    """
    turn, along_x, along_y = map(math.radians, (angle, *shear))
    # Where the unit vectors go, before the zoom. They span an area of 1.
    a, c = (
        math.cos(turn - along_y) / math.cos(along_y),
        math.sin(turn - along_y) / math.cos(along_y),
    )
    b, d = -a * math.tan(along_x) - math.sin(turn), -c * math.tan(along_x) + math.cos(turn)
    a, b, c, d = d / scale, -b / scale, -c / scale, a / scale
    x, y = center[0] + translate[0], center[1] + translate[1]
    return a, b, center[0] - a * x - b * y, c, d, center[1] - c * x - d * y


def warp_sample(
    sample: Sample,
    roles: Roles,
    step: str,
    matrix_for: Callable[[int, int], Sequence[float]] | None,
    interpolation: str = "nearest",
    fill: Fill = 0,
) -> Sample:
    """Warp a sample by the `inverse` that `matrix_for` gives for its image's height and width.

    With `None` nothing moves, but the parts get the checks and the dtypes of a warped sample.
    """
    if matrix_for is None and is_usual(sample, roles):
        return sample
    size = image_size(sample, roles, step)
    if matrix_for is None:
        return moved_sample(sample, roles, step, Warp(size, (1, 0, 0, 0, 1, 0)), fill=fill)
    return moved_sample(
        sample, roles, step, Warp(size, matrix_for(*size)), interpolation, fill=fill
    )


def _checked_angles(name: str, given: Any, most: float = math.inf) -> Pair:
    return check_interval(name, (-given, given) if is_real(given) else given, -most, most)


def _checked_shear(shear: Any) -> tuple[float, float, float, float]:
    has_both = isinstance(shear, tuple | list) and len(shear) == 4
    along_x, along_y = (shear[:2], shear[2:]) if has_both else (0 if shear is None else shear, 0)
    return *_checked_angles("shear", along_x, 89), *_checked_angles("shear", along_y, 89)


def _checked_pair(name: str, pair: Any) -> Pair:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not (is_pair and all(is_real(number) and math.isfinite(number) for number in pair)):
        raise ArgumentError(
            f"`{name}` must be two numbers, for x and y. Received: {name}={pair!r}."
        )
    return float(pair[0]), float(pair[1])
