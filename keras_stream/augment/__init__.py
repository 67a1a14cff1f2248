"""A few fast random operations for `augment=`. They run on the workers, one sample at a time.

Each takes `x` of shape (height, width, channels), or a tuple or dict of such. Masks, target
images and pixel weights get the same draw. A label from a source of your own gets it only if its
height and width fit the image's, so boxes and keypoints need a function of your own.

Example:

```python
augment = ks.augment.Chain(ks.augment.RandomResizedCrop((32, 32)), ks.augment.RandomFlip())
seq = ks.ImageFolderSequence("photos", image_size=None, augment=augment)
```
"""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_size
from keras_stream._util.trees import Array, Path, leaves, map_with_paths
from keras_stream.data.images.geometry import INTERPOLATIONS, Box, Geometry
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError
from keras_stream.loader.steps import Roles, Step, steps_of
from keras_stream.source import Begun, Role, Sample, X

__all__ = ["Chain", "RandomCrop", "RandomFlip", "RandomResizedCrop", "RandomRotate90"]

_SMALLEST_TARGET_SHARE = 1 / 8


class _Operation(Step):
    """Draws a geometry for the sample's image, and applies it to all that belongs to the image."""

    interpolation, antialias = "nearest", False

    @abc.abstractmethod
    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry: ...

    def drawn_for(self, begun: Begun, rng: Any) -> Step:
        if begun.size is None:
            return self
        geometry = self._draw(*begun.size, rng)
        if geometry.window is not None:
            begun.narrow(geometry.window, geometry.size)
        return _Drawn(self, geometry)

    def apply(
        self, sample: Sample, roles: Roles, rng: Any, drawn: Geometry | None = None
    ) -> Sample:
        x, y, weight = sample
        if type(x) is np.ndarray and x.ndim == 3 and _is_flat(y) and _is_flat(weight):
            geometry = drawn or self._draw(x.shape[0], x.shape[1], rng)
            method = "nearest" if roles.get(X) is Role.MASK else self.interpolation
            return geometry.apply(x, method, self.antialias), y, weight
        images = [leaf for leaf in leaves(sample[0]) if np.ndim(leaf) >= 2]
        if not images or max(map(np.ndim, images)) > 3:
            raise ArgumentError(
                f"{type(self).__name__} needs images of shape (height, width, channels). "
                f"Found {[np.shape(leaf) for leaf in leaves(sample[0])]}."
            )
        first = np.asarray(max(images, key=np.ndim))
        geometry = drawn or self._draw(first.shape[0], first.shape[1], rng)

        def follow(path: Path, leaf: Any) -> Any:
            role = roles.get(path) or _likely_role(leaf, first, is_input=not path[0])
            if role not in (Role.IMAGE, Role.MASK) or np.ndim(leaf) not in (2, 3):
                return leaf
            image = np.atleast_3d(leaf)
            interpolation = self.interpolation if role is Role.IMAGE else "nearest"
            changed = self._scaled(geometry, image).apply(image, interpolation, self.antialias)
            return changed if np.ndim(leaf) == 3 else changed[..., 0]

        changed: Sample = map_with_paths(follow, sample)
        return changed

    def _scaled(self, geometry: Geometry, image: Array) -> Geometry:
        """A super-resolution target is a multiple of its input."""
        if geometry.window is None or image.shape[:2] == geometry.source:
            return geometry
        zoomed = geometry.zoomed(image.shape[0] // geometry.source[0])
        if image.shape[:2] != zoomed.source:
            raise DataError(
                f"{type(self).__name__} cannot crop {image.shape} like the {geometry.source[0]} x "
                f"{geometry.source[1]} input: it must have that size or a whole multiple of it."
            )
        return zoomed

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


class _Drawn(Step):
    """An operation whose draw has been made."""

    def __init__(self, operation: _Operation, geometry: Geometry) -> None:
        self._operation, self._geometry = operation, geometry

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        return self._operation.apply(sample, roles, rng, self._geometry)


def _is_flat(part: Any) -> bool:
    """The usual label, which spares a walk through the sample."""
    return part is None or getattr(part, "ndim", 2) < 2


def _likely_role(leaf: Any, image: Array, is_input: bool) -> Role:
    """For a part that no source has declared. A label must cover the image, at whatever scale."""
    shape, (height, width) = np.shape(leaf), image.shape[:2]
    fits = shape == (height, width) or (len(shape) == 3 and is_input)
    if len(shape) == 3 and shape[0] >= _SMALLEST_TARGET_SHARE * height:
        fits |= abs(shape[0] * width - shape[1] * height) < max(height, width)  # Within rounding.
    if not fits:
        return Role.NUMBERS
    is_picture = shape[2:] >= (3,) and np.asarray(leaf).dtype == image.dtype
    return Role.IMAGE if is_input or is_picture else Role.MASK


class RandomCrop(_Operation):
    """Cuts out a window of `size` at a random place.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", image_size=40, augment=ks.augment.RandomCrop(32))
    ```
    """

    def __init__(self, size: tuple[int, int] | int) -> None:
        self.size = check_size("size", size)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        rows, columns = self.size
        if height < rows or width < columns:
            raise DataError(
                f"the image is {height} x {width}, smaller than the crop of {rows} x {columns}."
            )
        top, left = int(rng.integers(height - rows + 1)), int(rng.integers(width - columns + 1))
        return Geometry((height, width), Box(top, left, rows, columns))


class RandomResizedCrop(_Operation):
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

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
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
        top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
        return Geometry((height, width), Box(top, left, rows, columns), self.size)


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

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        columns, rows = (
            name in self.mode and rng.random() < 0.5 for name in ("horizontal", "vertical")
        )
        return Geometry((height, width), orientation=(1, 2, 4, 3)[columns + 2 * rows])


class RandomRotate90(_Operation):
    """Turns by a random number of quarter turns. Oblong images get half turns, to keep their shape.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomRotate90())
    ```
    """

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        turns = int(rng.integers(4)) * (1 if height == width else 2) % 4
        return Geometry((height, width), orientation=(1, 8, 3, 6)[turns])


class Chain(Step):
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
        self._steps = [inner for step in listed for inner in steps_of("augment", step)]

    def steps(self) -> Sequence[Step]:
        return self._steps

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        for step in self._steps:
            sample = step.apply(sample, roles, rng)
        return sample

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self._steps))})"
