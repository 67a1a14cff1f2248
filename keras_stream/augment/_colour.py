"""Changes of colour, and blurring."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from keras_stream._util.checks import is_integer, is_real
from keras_stream._util.trees import Array
from keras_stream.augment import _adjustments as adjust
from keras_stream.augment._arguments import check_interval, check_probability, check_value_range
from keras_stream.augment._pixels import Change, PixelStep, filtered
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.steps import Roles
from keras_stream.source import Sample

Jitter = float | tuple[float, float] | None

_SIGMAS_IN_REACH = 3


class ColorJitter(PixelStep):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness, contrast, saturation: The range `(low, high)` of a factor, in which 1 changes
            nothing. One number `v` means `(max(0, 1 - v), 1 + v)`.
        hue: The range of a turn of the colour wheel, within `(-0.5, 0.5)`. One number `v` means
            `(-v, v)`. Saturation and hue leave grey images as they are, and refuse other bands.
        value_range: Black and white. By default those are the ends of uint8 and uint16, and 0 and
            1 for floats. An image with values far outside is an error.
        alpha: Whether the last of four channels is alpha, which stays as it is, or a band.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.ColorJitter(0.4, 0.4, 0.4, 0.1))
    ```
    """

    def __init__(
        self,
        brightness: Jitter = 0,
        contrast: Jitter = 0,
        saturation: Jitter = 0,
        hue: Jitter = 0,
        *,
        value_range: tuple[float, float] | None = None,
        alpha: bool = True,
    ) -> None:
        self.brightness = _jitter_range("brightness", brightness)
        self.contrast = _jitter_range("contrast", contrast)
        self.saturation = _jitter_range("saturation", saturation)
        self.hue = _jitter_range("hue", hue, neutral=0, least=-0.5, most=0.5)
        self.value_range = check_value_range(value_range)
        super().__init__(alpha)

    def _check(self, image: Array) -> None:
        if self.saturation or self.hue:
            self._check_has_colours(image, "ColorJitter with `saturation` or `hue`")
        self._check_range(image)

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        images = self._images(sample, roles)
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        functions = (adjust.brightness, adjust.contrast, adjust.saturation, adjust.hue)
        shares, changes = rng.random(4).tolist(), []
        for at in rng.permutation(4).tolist():
            if ends := ranges[at]:
                changes.append(_by(functions[at], ends[0] + shares[at] * (ends[1] - ends[0])))
        return self._changed(sample, images, self._in_range(changes)) if changes else sample


class RandomGrayscale(PixelStep):
    """Turns some images grey. They keep their number of channels.

    Args:
        p: The share of samples that are changed.
        alpha: As in `ColorJitter`.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomGrayscale(0.2))
    ```
    """

    def __init__(self, p: float = 0.1, *, alpha: bool = True) -> None:
        self.p = check_probability(p)
        super().__init__(alpha)

    def _check(self, image: Array) -> None:
        self._check_has_colours(image, "RandomGrayscale")

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        images = self._images(sample, roles)
        if rng.random() >= self.p:
            return sample
        return self._changed(sample, images, partial(filtered, change=adjust.greyscale))


class RandomBlur(PixelStep):
    """Blurs with a Gaussian of random width, as torchvision's `GaussianBlur` does.

    Args:
        kernel_size: The most pixels that the kernel covers: an odd number, or `(across, down)` as
            in torchvision. It never reaches further than three times sigma, rounded up.
        sigma: The range of the standard deviation in pixels, or one fixed value.
        p: The share of samples that are changed.
        alpha: As in `ColorJitter`.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomBlur(sigma=(0.1, 2), p=0.5))
    ```
    """

    def __init__(
        self,
        kernel_size: int | tuple[int, int] | None = None,
        sigma: float | tuple[float, float] = (0.1, 2.0),
        p: float = 1.0,
        *,
        alpha: bool = True,
    ) -> None:
        self.kernel_size = None if kernel_size is None else _check_kernel_size(kernel_size)
        self.sigma = check_interval("sigma", (sigma, sigma) if is_real(sigma) else sigma, 0)
        if not self.sigma[0]:
            raise ArgumentError(f"`sigma` must be above 0. Received: sigma={sigma!r}.")
        self.p = check_probability(p)
        super().__init__(alpha)

    def _check(self, image: Array) -> None:
        """Any numbers can be blurred."""

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        images = self._images(sample, roles)
        chance, share = rng.random(2).tolist()
        if chance >= self.p:
            return sample
        sigma = self.sigma[0] + share * (self.sigma[1] - self.sigma[0])
        needed = 2 * math.ceil(_SIGMAS_IN_REACH * sigma) + 1
        across, down = self.kernel_size or (needed, needed)
        size = min(across, needed), min(down, needed)
        blur = partial(adjust.blur, kernel_size=size, sigma=sigma)
        return self._changed(sample, images, partial(filtered, change=blur))


def _by(function: Callable[[Array, float], Array], amount: float) -> Change:
    return lambda image: function(image, amount)


def _jitter_range(
    name: str, value: Any, neutral: float = 1, least: float = 0, most: float = math.inf
) -> tuple[float, float] | None:
    """The range of an amount, or `None` if it would change nothing."""
    if value is None:
        return None
    if is_real(value):
        if not 0 <= value <= most or math.isinf(value):
            allowed = f"from 0 to {most}" if math.isfinite(most) else "of at least 0"
            raise ArgumentError(
                f"`{name}` must be a number {allowed}, or (low, high). Received: {name}={value!r}."
            )
        value = max(least, neutral - value), neutral + value
    ends = check_interval(name, value, least, most)
    return None if ends == (neutral, neutral) else ends


def _check_kernel_size(size: Any) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list | np.ndarray) else (size, size)
    if len(sides) != 2 or not all(is_integer(side) and side > 0 and side % 2 for side in sides):
        raise ArgumentError(
            "`kernel_size` must be an odd positive integer or two of them. Received: "
            f"kernel_size={size!r}."
        )
    return int(sides[0]), int(sides[1])
