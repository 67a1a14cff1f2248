"""What the steps that change values share: which parts they change, and in what numbers."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_flag
from keras_stream._util.trees import Array, TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.augment._arguments import as_call
from keras_stream.augment._belonging import check_channels_last, check_no_volumes, known_role
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.worker.steps import Roles, Step
from keras_stream.parts import Role, X
from keras_stream.source import Sample

Images = dict[TreePath, Array]
Change = Callable[[Array], Array]
"""Takes the colour channels of one image or frame, and returns new ones."""

_USUAL_RANGES: dict[Any, tuple[float, float]] = {np.uint8: (0, 255), np.uint16: (0, 65535)}
_FILTER_DTYPES = frozenset(map(np.dtype, (np.uint8, np.uint16, np.int16, np.float32, np.float64)))
# Bicubic and Lanczos resizing leave floats up to this share beyond their range.
_OVERSHOOT = 0.3


class PixelStep(Step):
    """Changes the values of the input images, all by one draw. No other part is changed."""

    value_range: tuple[float, float] | None = None

    def __init__(self, alpha: bool) -> None:
        check_flag("alpha", alpha)
        self.alpha = alpha

    @abc.abstractmethod
    def _check(self, image: Array) -> None:
        """Refuse an image that some draw could not change, whatever is drawn this time."""

    def _images(self, sample: Sample, roles: Roles) -> Images:
        images = input_images(sample[0], roles, type(self).__name__)
        for image in images.values():
            self._check(image)
        return images

    def _changed(self, sample: Sample, images: Images, change: Change) -> Sample:
        def follow(path: TreePath, leaf: Any) -> Any:
            return self._frames_changed(images[path], change) if path in images else leaf

        x = follow(X, None) if X in images else map_with_paths(follow, sample[0], X)
        return x, sample[1], sample[2]

    def _frames_changed(self, image: Array, change: Change) -> Array:
        if not image.size:
            return image
        if image.ndim == 2:
            return change(image[..., None])[..., 0]
        if image.ndim == 4:
            return np.stack([self._frames_changed(frame, change) for frame in image])
        if self._colours(image) == image.shape[2]:
            return change(image)
        return np.dstack([change(np.ascontiguousarray(image[..., :3])), image[..., 3]])

    def _colours(self, image: Array) -> int:
        """The number of its channels, without alpha."""
        channels: int = image.shape[-1] if image.ndim > 2 else 1
        return 3 if channels == 4 and self.alpha else channels

    def _check_has_colours(self, image: Array, what: str) -> None:
        if self._colours(image) not in (1, 3):
            raise ArgumentError(
                f"{what} needs grey, RGB or RGBA images with the channels last, since other bands "
                f"have no colour. Found {self._colours(image)} bands in the shape {image.shape}."
            )

    def _range_of(self, dtype: np.dtype[Any]) -> tuple[float, float]:
        """Black and white. They depend on the dtype alone, never on what an image holds."""
        known = self.value_range or ((0, 1) if dtype.kind == "f" else _USUAL_RANGES.get(dtype.type))
        if known is None:
            raise ArgumentError(
                f"{type(self).__name__} cannot know black and white in an image of {dtype}.",
                Fix("value_range", "(black, white)", f"to {type(self).__name__}"),
            )
        return known

    def _check_range(self, image: Array) -> None:
        if self.value_range is None and image.dtype.type in _USUAL_RANGES:
            return
        name, (low, high) = type(self).__name__, self._range_of(image.dtype)
        if not (can_hold(image.dtype, low) and can_hold(image.dtype, high)):
            raise ArgumentError(
                f"{name} has value_range={self.value_range}, which an image of {image.dtype} "
                "cannot hold. Leave it out for uint8 and uint16 images that use their whole range."
            )
        if self._colours(image) == 3:
            image = image[..., :3]
        least = float(np.fmin.reduce(image, None)) if image.size else low
        most = float(np.fmax.reduce(image, None)) if image.size else high
        slack = _OVERSHOOT * (high - low)
        if least < low - slack or most > high + slack:
            raise ArgumentError(
                f"{name} expects this {image.dtype} image to run from {low:g} to {high:g}, but "
                f"it has values from {least:g} to {most:g}. If it is normalized, do that later.",
                Fix(
                    "value_range",
                    "(black, white)",
                    f"to {name} for another range, such as (0, 255)",
                ),
            )

    def _in_range(self, changes: Sequence[Change]) -> Change:
        """Several changes that need uint8 or floats from 0 to 1, as one that keeps any dtype."""

        def change_all(image: Array) -> Array:
            low, high = self._range_of(image.dtype)
            is_bytes = image.dtype == np.uint8 and (low, high) == (0, 255)
            pixels = image
            if not is_bytes:
                pixels = (image.astype(_exact_float(image.dtype)) - low) / (high - low)
                pixels.clip(0, 1, out=pixels)
            for change in changes:
                pixels = change(pixels)
            return pixels if is_bytes else as_dtype(pixels * (high - low) + low, image.dtype)

        return change_all

    def __repr__(self) -> str:
        return as_call(self)


def filtered(image: Array, change: Change) -> Array:
    """The result of a change that only averages values, and so needs no range."""
    if image.dtype in _FILTER_DTYPES:
        return change(image)
    return as_dtype(change(image.astype(_exact_float(image.dtype))), image.dtype)


def as_dtype(values: Array, dtype: np.dtype[Any]) -> Array:
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype, copy=False)


def can_hold(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    limits = np.iinfo(dtype)
    return limits.min <= value <= limits.max and value == int(value)


def _exact_float(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float32)


def input_images(x: Any, roles: Roles, step: str) -> Images:
    """The inputs that are images or clips. One that nobody declared must leave no doubt."""
    if (
        type(x) is np.ndarray
        and x.ndim == 3
        and x.dtype.kind in "uif"
        and roles.get(X) is Role.IMAGE
    ):
        return {X: x}
    check_no_volumes(roles, step)
    declared: Images = {}
    undeclared: Images = {}
    for path, leaf in leaves_with_paths(x, X):
        role, array = known_role(path, leaf, roles), np.asarray(leaf)
        if role is Role.IMAGE:
            declared[path] = array
        elif role is None and array.ndim >= 2 and array.dtype.kind in "biuf":
            check_channels_last(array, role, step)
            undeclared[path] = array
    images = declared | undeclared
    if undeclared and len(images) > 1 and not _are_colour_pictures(list(images.values())):
        path = min(undeclared, key=lambda path: _are_colour_pictures([images[path]]))
        raise ArgumentError(
            f"{step} changes all input images, and cannot know whether {spell_path(path)}, of "
            f"shape {images[path].shape} and {images[path].dtype}, is one.",
            Fix("roles", "{...}", 'to say which inputs are an "image", a "mask" or "numbers"'),
        )
    if not images or not all(2 <= a.ndim <= 4 and a.dtype.kind in "uif" for a in images.values()):
        found = [
            f"{spell_path(path)} of shape {np.shape(leaf)} and {np.asarray(leaf).dtype}"
            f" ({roles.get(path, Role.UNKNOWN).value})"
            for path, leaf in leaves_with_paths(x, X)
        ]
        raise ArgumentError(
            f"{step} needs an input image of numbers, with the shape (height, width, channels). "
            f"Found {', '.join(found) or 'no input'}."
        )
    return images


def _are_colour_pictures(images: Sequence[Array]) -> bool:
    """True for RGB images in one dtype, such as a stereo pair."""
    return all(it.ndim > 2 and it.shape[-1] == 3 and it.dtype == images[0].dtype for it in images)
