"""A few fast operations for `augment=` and `transform=`. They run on the workers, on each sample.

Each takes `x` of shape (height, width, channels), or a tuple or dict of such. Masks, target
images, pixel weights, the boxes of a `DetectionSequence` and all frames of a video get the same
draw. A label from a source of your own gets it only if its height and width fit the image's.

Example:

```python
augment = ks.augment.Chain(ks.augment.RandomResizedCrop((32, 32)), ks.augment.RandomFlip())
seq = ks.ImageFolderSequence("photos", image_size=None, augment=augment)
```
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_integer, check_size
from keras_stream.augment._centred import CentredCrop
from keras_stream.augment._operation import Crop, Operation
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError
from keras_stream.loader.worker.steps import Roles, Step, steps_of
from keras_stream.media.image.geometry import INTERPOLATIONS, Box, Geometry, with_shorter_side
from keras_stream.source import Sample

__all__ = [
    "CenterCrop",
    "Chain",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRotate90",
    "Resize",
]


# EXIF orientations: by whether columns and rows are flipped, and by the number of quarter turns.
_FLIPS = {(False, False): 1, (True, False): 2, (False, True): 4, (True, True): 3}
_QUARTER_TURNS = (1, 8, 3, 6)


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

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", image_size=40, augment=ks.augment.RandomCrop(32))
    ```
    """

    def __init__(self, size: tuple[int, int] | int) -> None:
        self.size = check_size("size", size)

    def centred(self) -> Step:
        return CentredCrop(self.size)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        rows, columns = _fitting_crop(self.size, height, width)
        top = int(rng.integers(height - rows + 1))
        left = int(rng.integers(width - columns + 1))
        return Geometry((height, width), Box(top, left, rows, columns))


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


class RandomFlip(Operation):
    """Mirrors half of the samples.

    Args:
        mode: `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomFlip("horizontal"))
    ```
    """

    def __init__(self, mode: str = "horizontal") -> None:
        check_choice("mode", mode, ("horizontal", "vertical", "horizontal_and_vertical"))
        self.mode = mode

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        flips_columns = "horizontal" in self.mode and rng.random() < 0.5
        flips_rows = "vertical" in self.mode and rng.random() < 0.5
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


def _kind_of(function: Callable[..., Any]) -> str:
    """The argument that a function would suit: "augment" if it takes an `rng`, or "transform"."""
    try:
        inspect.signature(function).bind("x", "y", "rng")
    except TypeError:
        return "transform"
    except ValueError:  # Compiled functions may have no signature.
        pass
    return "augment"


class Chain(Step):
    """Applies several steps in turn. A chain that draws nothing serves as `transform` too.

    Args:
        *steps: Those of `ks.augment`, or functions `fn(x, y, rng)` or `fn(x, y)` that return
            `(x, y)`.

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
        self._steps = [inner for step in listed for inner in steps_of(_kind_of(step), step)]
        self.is_random = any(step.is_random for step in self._steps)

    def steps(self) -> Sequence[Step]:
        return self._steps

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        for step in self._steps:
            sample = step.apply(sample, roles, rng)
        return sample

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self._steps))})"
