"""Crops and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_flag, check_integer, is_integer
from keras_stream.augment._centred import CentredCrop, CentredPaddedCrop
from keras_stream.augment._operation import Crop, Size, Sizing
from keras_stream.augment._volumes import Cut, Sides, check_fits, middle
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.loader.worker.steps import Step
from keras_stream.media.image.geometry import Box, Geometry, Movement, with_shorter_side
from keras_stream.media.image.resizing import INTERPOLATIONS
from keras_stream.media.image.warping import PADDING_MODES, Fill, PaddedWindow, check_fill


class CenterCrop(Crop):
    """Cuts out the middle, in `size`. It draws nothing, so it also serves as `transform`.

    Args:
        size: `(height, width)`, `(x, y, z)` for volumes, or one side for a square or a cube.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", shorter_side=36, transform=ks.augment.CenterCrop(32))
    ```
    """

    is_random = False

    def __init__(self, size: Size) -> None:
        self._set_size(size)

    def centred(self) -> Step:
        return self

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        rows, columns = self._flat_size()
        if height < rows or width < columns:
            raise DataError(
                f"the image is {height} x {width}, smaller than the crop of {rows} x {columns}."
            )
        window = Box((height - rows) // 2, (width - columns) // 2, rows, columns)
        return Geometry((height, width), window)

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Cut:
        size = self._block_size()
        check_fits(grid, size, can_pad=False)
        return Cut(middle(grid, size), size)


class Resize(Sizing):
    """Resizes to `size`, or to a `shorter_side` with the aspect ratio kept.

    It draws nothing, so it also serves as `transform`. Unlike the options of a sequence that have
    these names, it runs after the cache. Masks are resized by nearest neighbour.

    Args:
        size: `(height, width)`, `(x, y, z)` for volumes, or one side for a square or a cube.
        interpolation, antialias, shorter_side: As in the image options.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", image_size=None, transform=ks.augment.Resize(32))
    ```
    """

    is_random = False
    resizes = True

    def __init__(
        self,
        size: Size | None = None,
        interpolation: str = "bilinear",
        antialias: bool = False,
        *,
        shorter_side: int | None = None,
    ) -> None:
        check_choice("interpolation", interpolation, INTERPOLATIONS)
        if (size is None) == (shorter_side is None):
            raise ArgumentError("Resize needs either `size` or `shorter_side`.")
        self.size = None
        if size is not None:
            self._set_size(size)
        self.shorter_side = None if self.size else check_integer("shorter_side", shorter_side, 1)
        self.interpolation = interpolation
        self.antialias = antialias

    def centred(self) -> Step:
        return self

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        side = self.shorter_side
        size = with_shorter_side(height, width, side) if side else self._flat_size()
        return Geometry((height, width), Box(0, 0, height, width), size)

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Cut:
        side = self.shorter_side
        size = tuple(own * side // min(grid) for own in grid) if side else self._block_size()
        return Cut((0, 0, 0), grid, size)


class RandomCrop(Crop):
    """Cuts out a window of `size` at a random place. Scores and predictions get the middle.

    Args:
        size: `(height, width)`, `(x, y, z)` for volumes, or one side for a square or a cube.
        padding: Pixels to add around the image first: one number, `(left and right, top and
            bottom)` or `(left, top, right, bottom)`. Volumes take one number or, if `size` has
            three sides, one for each axis.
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

    padding: tuple[int, ...] = (0, 0, 0, 0)
    pad_if_needed = False

    def __init__(
        self,
        size: Size,
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        self._set_size(size)
        check_flag("pad_if_needed", pad_if_needed)
        check_choice("padding_mode", padding_mode, PADDING_MODES)
        sides, fill = _checked_padding(padding, len(self.size)), check_fill(fill)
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
            return CentredPaddedCrop(self.given_size, self.fill, self.padding_mode)
        return CentredCrop(self.given_size)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Movement:
        rows, columns = self._flat_size()
        left, top, right, bottom = self.padding
        down, across = height + top + bottom, width + left + right
        if self.pad_if_needed:  # On both sides, so that the image may end up anywhere.
            lacks_rows, lacks_columns = max(0, rows - down), max(0, columns - across)
            top, down = top + lacks_rows, down + 2 * lacks_rows
            left, across = left + lacks_columns, across + 2 * lacks_columns
        if down < rows or across < columns:
            raise DataError(
                f"the {'padded ' if self.fills else ''}image is {down} x {across}, smaller than "
                f"the crop of {rows} x {columns}.",
                Fix("pad_if_needed", "True", "to RandomCrop"),
            )
        first_row = int(rng.integers(down - rows + 1)) - top
        first_column = int(rng.integers(across - columns + 1)) - left
        window = Box(first_row, first_column, rows, columns)
        if self.fills:
            return PaddedWindow((height, width), window, self.padding_mode)
        return Geometry((height, width), window)

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Cut:
        size = self._block_size()
        if len(self.padding) == 4 and len(set(self.padding)) > 1:
            raise ArgumentError(
                "For volumes, `padding` must be one number or, with a `size` of (x, y, z), one "
                f"for each axis. Received: padding={self.padding}."
            )
        margins = np.array(self.padding[:3])
        if self.pad_if_needed:
            margins += np.maximum(0, np.subtract(size, grid + 2 * margins))
        padded = tuple((grid + 2 * margins).tolist())
        check_fits(padded, size, can_pad=True)
        start = tuple((rng.integers(np.subtract(padded, size) + 1) - margins).tolist())
        return Cut(start, size, padding_mode=self.padding_mode if self.fills else "constant")


def _checked_padding(padding: Any, axes: int) -> tuple[int, ...]:
    """The padding on the left, top, right and bottom, or on both sides of each of three `axes`."""
    sides = list(padding) if isinstance(padding, tuple | list) else [padding or 0]
    counts, others = ((1, 3), "three") if axes == 3 else ((1, 2, 4), "two or four")
    if len(sides) not in counts or not all(is_integer(side) and side >= 0 for side in sides):
        raise ArgumentError(
            f"`padding` must be a number of pixels, or {others} of them, none negative. "
            f"Received: padding={padding!r}."
        )
    return tuple(map(int, (sides * 4)[: max(counts)]))


class RandomResizedCrop(Crop):
    """Cuts out a window of random area and aspect ratio, and resizes it to `size`.

    With `image_size=None` it crops the full-size image. Masks are resized by nearest neighbour.
    Scores and predictions get the middle in `size`. Where that would show less of the image than
    the average draw does, a window of that share is resized to it.

    Args:
        size: `(height, width)` of the result, or `(x, y, z)` for volumes.
        scale: The range of the window's share of the area, or of the voxels.
        ratio: The range of the window's width over its height. In a volume, it is how far the
            proportions of the window may be from those of the whole.
        interpolation, antialias: As in the image options.

    Example:

    ```python
    crop = ks.augment.RandomResizedCrop(32, scale=(0.3, 1.0))
    seq = ks.ImageFolderSequence("photos", image_size=None, augment=crop)
    ```
    """

    resizes = True

    def __init__(
        self,
        size: Size,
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
        self._set_size(size)
        self.scale = scale
        self.ratio = ratio
        self.interpolation = interpolation
        self.antialias = antialias

    def centred(self) -> Step:
        usual_side = math.sqrt(sum(self.scale) / 2)
        return CentredCrop(self.given_size, usual_side, self.interpolation, self.antialias)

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
        return Geometry((height, width), Box(top, left, rows, columns), self._flat_size())

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Cut:
        narrow, wide = self.ratio
        stretch = np.sqrt(narrow * (wide / narrow) ** rng.random(3))
        shares = stretch * np.cbrt(rng.uniform(*self.scale) / stretch.prod())
        sides = np.rint(shares * grid).clip(1, grid).astype(int)
        start = rng.integers(grid - sides + 1)
        return Cut(tuple(start.tolist()), tuple(sides.tolist()), self._block_size())
