"""A few fast random operations for `augment=`. They run on the workers, one sample at a time.

Each takes `x` of shape (height, width, channels), or a tuple or dict of such. Whatever in `y`
has that layout too, such as a mask, gets the same draw; other labels pass unchanged, so boxes
and keypoints need a function of your own.

Example:

```python
augment = ks.augment.Chain(ks.augment.RandomResizedCrop((32, 32)), ks.augment.RandomFlip())
seq = ks.ImageFolderSequence("photos", image_size=None, augment=augment)
```
"""

import abc
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_size
from keras_stream._util.trees import Array, Tree, leaves, map_leaves
from keras_stream.data.images.geometry import INTERPOLATIONS, resize
from keras_stream.data.images.reader import flipped, turn_upright
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError

__all__ = ["Chain", "RandomCrop", "RandomFlip", "RandomResizedCrop", "RandomRotate90"]

_Change = Callable[[Array, bool], Array]
"""Takes an image, and whether it may be blended; a mask may not."""


class _Operation(abc.ABC):
    # The engine reads these two: no defensive copy is needed, and weights travel with `y`.
    _leaves_input_alone = True
    _moves_weights = True

    def __call__(self, x: Tree, y: Tree, rng: np.random.Generator) -> tuple[Tree, Tree]:
        images = [leaf for leaf in leaves(x) if np.ndim(leaf) >= 2]
        if not images or max(map(np.ndim, images)) > 3:
            raise ArgumentError(
                f"{type(self).__name__} needs images of shape (height, width, channels). "
                f"Found {[np.shape(leaf) for leaf in leaves(x)]}."
            )
        first = max(images, key=np.ndim)
        change = self._draw(first.shape[0], first.shape[1], rng)

        def apply(leaf: Any, is_input: bool) -> Any:
            shape = np.shape(leaf)
            if len(shape) != 3 and shape != first.shape[:2]:
                return leaf
            image = np.atleast_3d(leaf)
            is_picture = image.shape[2] >= 3 and image.dtype == first.dtype
            changed = change(image, is_input or is_picture)
            return changed if len(shape) == 3 else changed[..., 0]

        return map_leaves(lambda v: apply(v, True), x), map_leaves(lambda v: apply(v, False), y)

    @abc.abstractmethod
    def _draw(self, height: int, width: int, rng: np.random.Generator) -> _Change: ...

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


class _Crop(_Operation):
    size: tuple[int, int]

    @abc.abstractmethod
    def _box(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        """Top, left, rows and columns."""

    def _resize(self, window: Array, size: tuple[int, int], blend: bool) -> Array:
        return window

    def _rows_needed(self, rng: np.random.Generator, height: int, width: int) -> int:
        """Lets the decoder stop below the window that `rng` will pick next."""
        state = rng.bit_generator.state
        try:
            top, _, rows, _ = self._box(height, width, rng)
        finally:
            rng.bit_generator.state = state
        return top + rows

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> _Change:
        top, left, rows, columns = self._box(height, width, rng)

        def crop(image: Array, blend: bool) -> Array:
            zoom = image.shape[0] // height  # A super-resolution target is a multiple.
            if image.shape[:2] != (height * zoom, width * zoom):
                raise DataError(
                    f"{type(self).__name__} cannot crop {image.shape} like the {height} x {width} "
                    "input: it must have that size or a whole multiple of it."
                )
            window = image[top * zoom :, left * zoom :][: rows * zoom, : columns * zoom]
            return self._resize(window, (self.size[0] * zoom, self.size[1] * zoom), blend)

        return crop


class RandomCrop(_Crop):
    """Cuts out a window of `size` at a random place.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", image_size=40, augment=ks.augment.RandomCrop(32))
    ```
    """

    def __init__(self, size: tuple[int, int] | int) -> None:
        self.size = check_size("size", size)

    def _box(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        rows, columns = self.size
        if height < rows or width < columns:
            raise DataError(
                f"the image is {height} x {width}, smaller than the crop of {rows} x {columns}."
            )
        return (
            int(rng.integers(height - rows + 1)),
            int(rng.integers(width - columns + 1)),
            rows,
            columns,
        )


class RandomResizedCrop(_Crop):
    """Cuts out a window of random area and aspect ratio, and resizes it to `size`.

    With `image_size=None` it crops the full-size image. Masks are resized by nearest neighbour.

    Args:
        size: `(height, width)` of the result.
        scale: The range of the window's share of the area.
        ratio: The range of the window's width over its height.
        interpolation: As for `ImageFolderSequence`.
        antialias: Filter when shrinking.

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
        self.scale, self.ratio = scale, ratio
        self.interpolation, self.antialias = interpolation, antialias

    def _box(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        (least, most), (narrow, wide) = self.scale, self.ratio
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
        return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns

    def _resize(self, window: Array, size: tuple[int, int], blend: bool) -> Array:
        return resize(window, size, self.interpolation if blend else "nearest", self.antialias)


class RandomFlip(_Operation):
    """Mirrors half of the samples: `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomFlip("horizontal"))
    ```
    """

    def __init__(self, mode: str = "horizontal") -> None:
        check_choice("mode", mode, ("horizontal", "vertical", "horizontal_and_vertical"))
        self.mode = mode

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> _Change:
        columns, rows = (
            name in self.mode and rng.random() < 0.5 for name in ("horizontal", "vertical")
        )
        return lambda image, _: flipped(image, rows, columns)


class RandomRotate90(_Operation):
    """Turns by a random number of quarter turns. Oblong images get half turns, to keep their shape.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomRotate90())
    ```
    """

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> _Change:
        turns = int(rng.integers(4)) * (1 if height == width else 2) % 4
        return lambda image, _: turn_upright(image, (1, 8, 3, 6)[turns])


class Chain:
    """Applies several `fn(x, y, rng) -> (x, y)` in turn, ours and your own.

    Example:

    ```python
    def darken(x, y, rng):
        return (x * rng.uniform(0.5, 1)).astype(x.dtype), y

    augment = ks.augment.Chain(ks.augment.RandomFlip(), darken)
    ```
    """

    def __init__(self, *steps: Any) -> None:
        listed = steps[0] if len(steps) == 1 and isinstance(steps[0], list | tuple) else steps
        if not listed or not all(callable(step) and not isinstance(step, type) for step in listed):
            raise ArgumentTypeError(
                f"Chain takes functions `fn(x, y, rng)`. Received: {steps!r:.200}."
            )
        self._augment_steps: list[Any] = [
            inner for step in listed for inner in getattr(step, "_augment_steps", [step])
        ]

    def __call__(self, x: Tree, y: Tree, rng: np.random.Generator) -> tuple[Tree, Tree]:
        for step in self._augment_steps:
            x, y = step(x, y, rng)
        return x, y

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self._augment_steps))})"
