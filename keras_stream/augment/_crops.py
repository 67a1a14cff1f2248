"""Crops and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import (
    check_choice,
    check_flag,
    check_integer,
    check_size,
    is_integer,
)
from keras_stream.augment._centred import CentredCrop, CentredPaddedCrop
from keras_stream.augment._operation import Crop, Operation
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.loader.worker.steps import Step
from keras_stream.media.image.geometry import Box, Geometry, Movement, with_shorter_side
from keras_stream.media.image.resizing import INTERPOLATIONS
from keras_stream.media.image.warping import PADDING_MODES, Fill, PaddedWindow, check_fill


def _fitting_crop(size: tuple[int, int], height: int, width: int) -> tuple[int, int]:
    if height < size[0] or width < size[1]:
        raise DataError(
            f"the image is {height} x {width}, smaller than the crop of {size[0]} x {size[1]}."
        )
    return size


class CenterCrop(Crop):
    """Cuts out the middle, in `size`. It draws nothing, so it also serves as `transform`.

    Args:
        size: `(height, width)`, or one side for a square.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", shorter_side=36, transform=ks.augment.CenterCrop(32))
    ```
    """

    is_random = False

    def __init__(self, size: tuple[int, int] | int) -> None:
        self.size = check_size("size", size)

    def centred(self) -> Step:
        return self

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        rows, columns = _fitting_crop(self.size, height, width)
        window = Box((height - rows) // 2, (width - columns) // 2, rows, columns)
        return Geometry((height, width), window)


class Resize(Operation):
    """Resizes to `size`, or to a `shorter_side` with the aspect ratio kept.

    It draws nothing, so it also serves as `transform`. Unlike the options of a sequence that have
    these names, it runs after the cache. Masks are resized by nearest neighbour.

    Args:
        size: `(height, width)`, or one side for a square.
        interpolation, antialias, shorter_side: As in the image options.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", image_size=None, transform=ks.augment.Resize(32))
    ```
    """

    is_random = False

    def __init__(
        self,
        size: tuple[int, int] | int | None = None,
        interpolation: str = "bilinear",
        antialias: bool = False,
        *,
        shorter_side: int | None = None,
    ) -> None:
        check_choice("interpolation", interpolation, INTERPOLATIONS)
        if (size is None) == (shorter_side is None):
            raise ArgumentError("Resize needs either `size` or `shorter_side`.")
        self.size = None if size is None else check_size("size", size)
        self.shorter_side = None if self.size else check_integer("shorter_side", shorter_side, 1)
        self.interpolation = interpolation
        self.antialias = antialias

    def centred(self) -> Step:
        return self

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        size = self.size or with_shorter_side(height, width, self.shorter_side or 0)
        return Geometry((height, width), Box(0, 0, height, width), size)


class RandomCrop(Crop):
    """Cuts out a window of `size` at a random place. Scores and predictions get the middle.

    Args:
        size: `(height, width)`, or one side for a square.
        padding: Pixels to add around the image first: one number, `(left and right, top and
            bottom)` or `(left, top, right, bottom)`.
        pad_if_needed: Pad an image that is smaller than `size`, which is otherwise a bad sample.
        fill: The value of constant padding: a number, or one for each channel. In masks, such
            padding counts in no score.
        padding_mode: `"constant"`, `"edge"`, `"reflect"` or `"symmetric"`, as in `np.pad`. The
            last two would show objects twice, and so refuse boxes and keypoints.

    Example:

    ```python
    crop = ks.augment.RandomCrop(32, padding=4)
    seq = ks.ImageFolderSequence("photos", image_size=32, augment=crop)
    ```
    """

    padding = (0, 0, 0, 0)
    pad_if_needed = False

    def __init__(
        self,
        size: tuple[int, int] | int,
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size = check_size("size", size)
        check_flag("pad_if_needed", pad_if_needed)
        check_choice("padding_mode", padding_mode, PADDING_MODES)
        sides, fill = _checked_padding(padding), check_fill(fill)
        if any(sides) or pad_if_needed:
            self.padding = sides
            self.pad_if_needed = pad_if_needed
            self.fill = fill
            self.padding_mode = padding_mode

    @property
    def fills(self) -> bool:  # type: ignore[override]
        return any(self.padding) or self.pad_if_needed

    def centred(self) -> Step:
        if self.fills:
            return CentredPaddedCrop(self.size, self.fill, self.padding_mode)
        return CentredCrop(self.size)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Movement:
        left, top, right, bottom = self.padding
        down, across = height + top + bottom, width + left + right
        if self.pad_if_needed:  # On both sides, so that the image may end up anywhere.
            lacks_rows, lacks_columns = max(0, self.size[0] - down), max(0, self.size[1] - across)
            top, down = top + lacks_rows, down + 2 * lacks_rows
            left, across = left + lacks_columns, across + 2 * lacks_columns
        if down < self.size[0] or across < self.size[1]:
            raise DataError(
                f"the {'padded ' if self.fills else ''}image is {down} x {across}, smaller than "
                f"the crop of {self.size[0]} x {self.size[1]}.",
                Fix("pad_if_needed", "True", "to RandomCrop"),
            )
        rows, columns = self.size
        first_row = int(rng.integers(down - rows + 1)) - top
        first_column = int(rng.integers(across - columns + 1)) - left
        window = Box(first_row, first_column, rows, columns)
        if self.fills:
            return PaddedWindow((height, width), window, self.padding_mode)
        return Geometry((height, width), window)


def _checked_padding(padding: Any) -> tuple[int, int, int, int]:
    """The padding on the left, top, right and bottom."""
    sides = list(padding) if isinstance(padding, tuple | list) else [padding or 0]
    if len(sides) not in (1, 2, 4) or not all(is_integer(side) and side >= 0 for side in sides):
        raise ArgumentError(
            "`padding` must be a number of pixels, or two or four of them, none negative. "
            f"Received: padding={padding!r}."
        )
    left, top, right, bottom = map(int, (sides * 4)[:4])
    return left, top, right, bottom


class RandomResizedCrop(Crop):
    """Cuts out a window of random area and aspect ratio, and resizes it to `size`.

    With `image_size=None` it crops the full-size image. Masks are resized by nearest neighbour.
    Scores and predictions get the middle in `size`. Where that would show less of the image than
    the average draw does, a window of that share is resized to it.

    Args:
        size: `(height, width)` of the result.
        scale: The range of the window's share of the area.
        ratio: The range of the window's width over its height.
        interpolation, antialias: As in the image options.

    Example:

    ```python
    crop = ks.augment.RandomResizedCrop(32, scale=(0.3, 1.0))
    seq = ks.ImageFolderSequence("photos", image_size=None, augment=crop)
    ```
    """

    def __init__(
        self,
        size: tuple[int, int] | int,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        antialias: bool = False,
    ) -> None:
        check_choice("interpolation", interpolation, INTERPOLATIONS)
        for name, pair, top in (("scale", scale, 1), ("ratio", ratio, math.inf)):
            if np.shape(pair) != (2,) or not 0 < pair[0] <= pair[1] <= top:
                raise ArgumentError(
                    f"`{name}` must be (low, high) with 0 < low <= high <= {top}. Received: "
                    f"{pair!r}."
                )
        self.size = check_size("size", size)
        self.scale = scale
        self.ratio = ratio
        self.interpolation = interpolation
        self.antialias = antialias

    def centred(self) -> Step:
        usual_side = math.sqrt(sum(self.scale) / 2)
        return CentredCrop(self.size, usual_side, self.interpolation, self.antialias)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        least, most = self.scale
        narrow, wide = self.ratio
        down, across, *tries = rng.random(22).tolist()
        for share, shape in zip(tries[::2], tries[1::2], strict=True):
            area = height * width * (least + share * (most - least))
            aspect = narrow * (wide / narrow) ** shape
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                break
        else:  # A very oblong image: take the largest window of an allowed shape.
            rows = max(1, min(height, round(width / narrow)))
            columns = max(1, min(width, round(height * wide)))
        top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
        return Geometry((height, width), Box(top, left, rows, columns), self.size)
