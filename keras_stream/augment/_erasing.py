"""Hiding a part of the image."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.augment._arguments import check_interval, check_probability, check_value_range
from keras_stream.augment._pixels import PixelStep, can_hold
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.steps import Roles
from keras_stream.media.image.geometry import Box
from keras_stream.source import Sample

_TRIES = 10


class RandomErasing(PixelStep):
    """Overwrites a random rectangle of the input. Masks, boxes and keypoints stay as they are.

    Args:
        p: The share of samples that are changed.
        scale: The range of the rectangle's share of the area.
        ratio: The range of its height over its width.
        value: What it is filled with, in the image's own numbers: one number, one for each channel
            without alpha, or `"random"` for noise that is uniform between black and white.
        value_range, alpha: As in `ColorJitter`. Only noise needs a range.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomErasing(0.25, value="random"))
    ```
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        *,
        value_range: tuple[float, float] | None = None,
        alpha: bool = True,
    ) -> None:
        self.p = check_probability(p)
        self.scale = check_interval("scale", scale, 0, 1)
        self.ratio = check_interval("ratio", ratio, 0)
        if not self.ratio[0]:
            raise ArgumentError(f"`ratio` must be above 0. Received: ratio={ratio!r}.")
        self.value = value
        self._values = _check_value(value)
        self.value_range = check_value_range(value_range)
        super().__init__(alpha)

    def _check(self, image: Array) -> None:
        if self._values is None:
            self._check_range(image)
        elif len(self._values) not in (1, self._colours(image)):
            raise ArgumentError(
                f"RandomErasing has value={self.value!r}, but the image of shape {image.shape} "
                f"needs one number, or one for each channel without alpha ({self._colours(image)})."
            )
        elif not all(can_hold(image.dtype, value) for value in self._values if value):
            raise ArgumentError(
                f"RandomErasing has value={self.value!r}, which an image of {image.dtype} cannot "
                "hold. Give it in the image's own numbers, such as 128 for grey in uint8."
            )

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        images = self._images(sample, roles)
        if rng.random() >= self.p:
            return sample
        first = next(iter(images.values()))
        height, width = first.shape[1:3] if first.ndim == 4 else first.shape[:2]
        box = self._draw(height, width, rng)
        if box is None:
            return sample
        noise_seed = int(rng.integers(1 << 63)) if self._values is None else 0

        def erase(image: Array) -> Array:
            erased = image.copy()
            hole = _scaled(box, len(image) / height, image.shape[1] / width).of(erased)
            if self._values is None:
                hole[...] = self._noise(hole, np.random.default_rng(noise_seed))
            else:  # NumPy copies a whole row much faster than a pixel at a time.
                hole[:1] = self._values
                hole[1:] = hole[:1]
            return erased

        return self._changed(sample, images, erase)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Box | None:
        """A rectangle that is smaller than the image both ways, if a few tries find one."""
        (least, most), (flat, tall) = self.scale, self.ratio
        down, across, *tries = rng.random(2 + 2 * _TRIES).tolist()
        for share, shape in zip(tries[::2], tries[1::2], strict=True):
            area = height * width * (least + share * (most - least))
            aspect = flat * (tall / flat) ** shape
            rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if rows < height and columns < width:
                top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
                return Box(top, left, rows, columns)
        return None

    def _noise(self, hole: Array, rng: np.random.Generator) -> Array:
        low, high = self._range_of(hole.dtype)
        if hole.dtype.kind == "f":
            return rng.uniform(low, high, hole.shape)
        return rng.integers(int(low), int(high), hole.shape, hole.dtype.type, endpoint=True)


def _scaled(box: Box, down: float, across: float) -> Box:
    """The same part of the scene, in an input image of another size."""
    top, left = round(box.top * down), round(box.left * across)
    return Box(top, left, round(box.rows * down), round(box.columns * across))


def _check_value(value: Any) -> tuple[float, ...] | None:
    """The numbers to fill with, or `None` for noise."""
    if isinstance(value, str) and value == "random":
        return None
    values = tuple(value) if isinstance(value, tuple | list | np.ndarray) else (value,)
    if not values or not all(isinstance(number, numbers.Real) for number in values):
        raise ArgumentError(
            f'`value` must be a number, one for each channel, or "random". Received: {value!r}.'
        )
    return tuple(map(float, values))
