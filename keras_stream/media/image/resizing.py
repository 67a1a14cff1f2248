"""Resizes images, with the kernels of `tf.image.resize`."""

import functools
from collections.abc import Callable

import cv2
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.image.antialiasing import antialiased
from keras_stream.media.image.kernel import resize_bilinear


def _cubic(b: float, c: float) -> Callable[[Array], Array]:
    """The Mitchell-Netravali kernel with these two parameters."""

    def kernel(x: Array) -> Array:
        near = ((12 - 9 * b - 6 * c) * x + (12 * b + 6 * c - 18)) * x * x + 6 - 2 * b
        far = (((-b - 6 * c) * x + 6 * b + 30 * c) * x - 12 * b - 48 * c) * x + 8 * b + 24 * c
        return np.where(x < 1, near, far) / 6

    return kernel


_KERNELS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic(0, 0.5)),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x)),
    "mitchellcubic": (2, _cubic(1 / 3, 1 / 3)),
}
INTERPOLATIONS = (*_KERNELS, "nearest", "area")
BLURRING = ("gaussian", "mitchellcubic")
"""The interpolations that change an image even if they keep its size."""
OPENCV_DTYPES = frozenset(map(np.dtype, (np.uint8, np.uint16, np.float32)))


def resize(
    image: Array, size: tuple[int, int], interpolation: str = "bilinear", antialias: bool = False
) -> Array:
    """Resize a (height, width, channels) array. An image of that size is returned as it is."""
    height, width, channels = image.shape
    if (height, width) == size and interpolation not in BLURRING:
        return image
    if interpolation == "nearest":
        return image.take(_nearest(height, size[0]), axis=0).take(_nearest(width, size[1]), axis=1)
    if channels <= 4 and image.dtype in OPENCV_DTYPES:
        if interpolation == "bilinear" and not antialias:
            return resize_bilinear(image, size)
        if interpolation == "area" and height >= size[0] and width >= size[1]:
            resized: Array = cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA)
            return resized if channels > 1 else resized[..., None]
    if antialias and (filtered := antialiased(image, size, interpolation)) is not None:
        return filtered
    rows = _filter_rows(image, *_taps(height, size[0], interpolation, antialias))
    columns = np.ascontiguousarray(rows.swapaxes(0, 1))
    resized = _filter_rows(columns, *_taps(width, size[1], interpolation, antialias)).swapaxes(0, 1)
    if image.dtype.kind in "iu":
        # Kernels with negative lobes overshoot at edges; the nearest value must not wrap.
        limits = np.iinfo(image.dtype)
        resized = np.rint(resized).clip(limits.min, limits.max)
    return resized.astype(image.dtype, order="C")


def resized_along(values: Array, axis: int, length: int, blends: bool) -> Array:
    """An array of any rank with a new length along one axis, with the half-pixel centres of images.

    With `blends`, the values are linear between the old centres, as floats. Otherwise each is that
    of the nearest.
    """
    old = values.shape[axis]
    if not blends:
        nearest: Array = (2 * np.arange(length) + 1) * old // (2 * length)
        return values.take(nearest, axis)
    places = ((np.arange(length) + 0.5) * old / length - 0.5).clip(0, old - 1)
    lower, upper = np.floor(places).astype(np.intp), np.ceil(places).astype(np.intp)
    shares = (places - lower).astype(np.promote_types(values.dtype, np.float32))
    shares = shares.reshape(-1, *[1] * (values.ndim - axis - 1))
    blended: Array = values.take(lower, axis) * (1 - shares)
    blended += values.take(upper, axis) * shares
    return blended


def _nearest(old: int, new: int) -> Array:
    """For each output row, the input row that is nearest, in TensorFlow's float32 arithmetic."""
    scale = np.float32(old) / np.float32(new)
    centres = (np.arange(new, dtype=np.float32) + np.float32(0.5)) * scale
    return np.minimum(centres.astype(np.intp), old - 1)


@functools.lru_cache(maxsize=256)
def _taps(old: int, new: int, interpolation: str, antialias: bool) -> tuple[Array, Array]:
    """For each output row, the input rows that it mixes and their weights."""
    scale = old / new
    centres = (np.arange(new)[:, None] + 0.5) * scale
    stretch = max(scale, 1) if antialias else 1
    reach = (scale + 1) / 2 if interpolation == "area" else _KERNELS[interpolation][0] * stretch
    rows = np.ceil(centres - reach - 0.5).astype(np.intp) + np.arange(int(2 * reach) + 1)
    distances = np.abs(rows + 0.5 - centres)
    if interpolation == "area":
        weights = np.minimum(reach - distances, min(scale, 1))
    else:
        weights = _KERNELS[interpolation][1](distances / stretch)
    weights = np.where((distances < reach) & (rows >= 0) & (rows < old), weights, 0)
    weights /= weights.sum(axis=1, keepdims=True)
    # Unused taps point at the main row, so that they do not spread a NaN from further away.
    main = np.take_along_axis(rows, weights.argmax(axis=1)[:, None], axis=1)
    used = weights.any(axis=0)
    return np.where(weights != 0, rows, main).T[used], weights.T[used].astype(np.float32)


def _filter_rows(image: Array, rows: Array, weights: Array) -> Array:
    total: Array = image[rows[0]] * weights[0, :, None, None]
    for tap_rows, tap_weights in zip(rows[1:], weights[1:], strict=True):
        total += image[tap_rows] * tap_weights[:, None, None]
    return total
