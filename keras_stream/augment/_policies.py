"""Policies that draw operations from one list of fourteen, with torchvision's strengths."""

import abc
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_integer
from keras_stream._util.trees import Array
from keras_stream.augment import _adjustments as adjust
from keras_stream.augment._affine import affine_matrix, warp_sample
from keras_stream.augment._arguments import check_value_range
from keras_stream.augment._pixels import Change, PixelStep, input_images
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.steps import Roles
from keras_stream.media.image.warping import WARP_INTERPOLATIONS, Fill, check_fill, for_each_channel
from keras_stream.source import Sample

_WARPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_ENHANCERS = {
    "brightness": adjust.brightness,
    "color": adjust.saturation,
    "contrast": adjust.contrast,
    "sharpness": adjust.sharpness,
}
_AUTOMATIC = {"autocontrast": adjust.autocontrast, "equalize": adjust.equalize}
_OPERATIONS = ("identity", *_WARPS, *_ENHANCERS, "posterize", "solarize", *_AUTOMATIC)


class _Policy(PixelStep):
    """Runs the operations that a subclass draws. The subclass also says how strong they can be."""

    fills = True
    _most_shear: float
    _most_degrees: float
    _most_enhancement: float
    _most_bits_lost: int

    def __init__(
        self, num_magnitude_bins: int, interpolation: str, fill: Any, value_range: Any, alpha: bool
    ) -> None:
        check_choice("interpolation", interpolation, WARP_INTERPOLATIONS)
        self.num_magnitude_bins = check_integer("num_magnitude_bins", num_magnitude_bins, 2)
        self.interpolation = interpolation
        self.fill = check_fill(0 if fill is None else fill)
        self.value_range = check_value_range(value_range)
        super().__init__(alpha)

    @abc.abstractmethod
    def _magnitudes(self, rng: np.random.Generator) -> list[int]:
        """The magnitude of each operation that one sample gets."""

    @abc.abstractmethod
    def _most_shift(self, side: int) -> float: ...

    def _check(self, image: Array) -> None:
        self._check_range(image)

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        step, is_warped = type(self).__name__, False
        images = self._images(sample, roles)
        if self.fill:  # A fill that does not suit must fail even if no warp is drawn.
            first = next(iter(images.values()))
            for_each_channel(self.fill, np.atleast_3d(first[0] if first.ndim == 4 else first))
        for magnitude in self._magnitudes(rng):
            choice, direction = rng.random(2).tolist()
            name = _OPERATIONS[int(choice * len(_OPERATIONS))]
            level = magnitude / (self.num_magnitude_bins - 1) * (1 if direction < 0.5 else -1)
            if name == "identity":
                continue
            if name in _WARPS:
                matrix_for = partial(self._matrix, name, level)
                sample = warp_sample(sample, roles, step, matrix_for, self.interpolation, self.fill)
                is_warped = True
            else:
                sample = self._changed(sample, images, self._in_range([self._change(name, level)]))
            images = input_images(sample[0], roles, step)
        if is_warped:
            return sample
        # All samples must get the same dtypes and the same errors, whatever they have drawn.
        return warp_sample(sample, roles, step, None, self.interpolation, self.fill)

    def _change(self, name: str, level: float) -> Change:
        """An operation on values. `level` is its share of the greatest strength, with a sign."""
        if name in _ENHANCERS:
            return partial(_ENHANCERS[name], factor=1 + level * self._most_enhancement)
        if name == "posterize":
            return partial(adjust.posterize, bits=8 - round(abs(level) * self._most_bits_lost))
        if name == "solarize":
            return partial(adjust.solarize, threshold=1 - abs(level))
        return _AUTOMATIC[name]

    def _matrix(self, name: str, level: float, height: int, width: int) -> Sequence[float]:
        """Where each pixel of the result comes from. Shears keep the top left corner in place."""
        if name == "shear_x":
            return 1, level * self._most_shear, 0, 0, 1, 0
        if name == "shear_y":
            return 1, 0, 0, level * self._most_shear, 1, 0
        if name == "translate_x":
            return 1, 0, -int(level * self._most_shift(width)), 0, 1, 0
        if name == "translate_y":
            return 1, 0, 0, 0, 1, -int(level * self._most_shift(height))
        middle = width / 2, height / 2
        return affine_matrix(middle, -level * self._most_degrees)


class RandAugment(_Policy):
    """Applies `num_ops` random operations of one strength, as torchvision's `RandAugment` does.

    Each is one of: nothing, a shear or a shift along either axis, a rotation, brightness,
    saturation, contrast, sharpness, posterizing, solarizing, autocontrast and equalizing. Masks,
    boxes and keypoints move with the image, and only the input images change their values.
    Saturation does nothing to an image that is not RGB.

    Args:
        num_ops: How many operations each sample gets. One may come twice.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: The number of strengths.
        interpolation: `"nearest"` or `"bilinear"`. Masks are never blended.
        fill: What uncovered pixels of an image get: one number, or one for each channel.
        value_range, alpha: As in `ColorJitter`.

    Example:

    ```python
    augment = [ks.augment.RandomResizedCrop(32), ks.augment.RandAugment(2, 9)]
    seq = ks.ImageFolderSequence("photos", image_size=None, augment=augment)
    ```
    """

    _most_shear, _most_degrees, _most_enhancement, _most_bits_lost = 0.3, 30, 0.9, 4

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: str = "nearest",
        fill: Fill | None = None,
        *,
        value_range: tuple[float, float] | None = None,
        alpha: bool = True,
    ) -> None:
        self.num_ops = check_integer("num_ops", num_ops, 0)
        self.magnitude = check_integer("magnitude", magnitude, 0)
        super().__init__(num_magnitude_bins, interpolation, fill, value_range, alpha)
        if magnitude >= num_magnitude_bins:
            raise ArgumentError(
                f"`magnitude` must be below `num_magnitude_bins`, which is {num_magnitude_bins}. "
                f"Received: magnitude={magnitude}."
            )

    def _magnitudes(self, rng: np.random.Generator) -> list[int]:
        return [self.magnitude] * self.num_ops

    def _most_shift(self, side: int) -> float:
        return 150 / 331 * side


class TrivialAugment(_Policy):
    """Applies one random operation at a random strength: torchvision's `TrivialAugmentWide`.

    It has the operations of `RandAugment`, with wider ranges and nothing to tune.

    Args:
        num_magnitude_bins, interpolation, fill: As in `RandAugment`.
        value_range, alpha: As in `ColorJitter`.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.TrivialAugment())
    ```
    """

    _most_shear, _most_degrees, _most_enhancement, _most_bits_lost = 0.99, 135, 0.99, 6

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: str = "nearest",
        fill: Fill | None = None,
        *,
        value_range: tuple[float, float] | None = None,
        alpha: bool = True,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill, value_range, alpha)

    def _magnitudes(self, rng: np.random.Generator) -> list[int]:
        return [int(rng.integers(self.num_magnitude_bins))]

    def _most_shift(self, side: int) -> float:
        return 32
