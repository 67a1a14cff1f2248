"""Changes of tone and colour, as Pillow defines them.

Each takes (height, width, channels) without alpha, as uint8 or as floats from 0 to 1, and leaves
that array unchanged. One channel is grey, three are RGB, and any other number are unrelated bands.
A NaN counts in no statistic.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.image.levels import histograms, looked_up, looked_up_by_channel

_LEVELS = np.arange(256, dtype=np.float32)
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_GREY = np.tile(_LUMA, (3, 1))
_SAME_COLOUR = np.eye(3)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
_FINE_LEVELS = 1 << 16
_MOST_OPENCV_CHANNELS = 4


def brightness(image: Array, factor: float) -> Array:
    return _away_from(image, 0, factor)


def contrast(image: Array, factor: float) -> Array:
    """Stretch around the mean of the grey image. Unrelated bands each have their own."""
    if image.shape[2] != 3:
        return _each_plane(image, lambda plane: _away_from(plane, _mean(plane), factor))
    is_bytes = image.dtype == np.uint8
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if is_bytes else _luma(image)
    return _away_from(image, _mean(grey), factor)


def saturation(image: Array, factor: float) -> Array:
    if image.shape[2] != 3:
        return image
    return _clipped(cv2.transform(image, factor * _SAME_COLOUR + (1 - factor) * _TO_GREY))


def hue(image: Array, turns: float) -> Array:
    if image.shape[2] != 3:
        return image
    # In floats, since a hue of 8 bits would put a colour up to three levels off.
    hsv = cv2.cvtColor(image.astype(np.float32, copy=False), cv2.COLOR_RGB2HSV)
    hsv[..., 0] += 360 * (turns % 1)  # OpenCV wraps angles above 360, but none below 0.
    turned = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    if image.dtype == np.uint8:
        return np.asarray(cv2.convertScaleAbs(turned))
    if math.isnan(image.sum()):
        return np.where(np.isnan(image).any(axis=2, keepdims=True), image, turned)
    return np.asarray(turned)


def sharpness(image: Array, factor: float) -> Array:
    """Move away from a smoothed copy. The outermost pixels stay."""
    if image.shape[2] > _MOST_OPENCV_CHANNELS:
        return _each_plane(image, lambda plane: sharpness(plane[..., None], factor)[..., 0])
    if image.dtype == np.uint8:  # The smoothing is 9 parts of a box filter, which is much quicker.
        share = (1 - factor) * 9 / 13
        changed = cv2.addWeighted(image, 1 - share, cv2.blur(image, (3, 3)), share, 0)
    else:
        kernel = (1 - factor) * _SMOOTHING
        kernel[1, 1] += factor
        changed = _clipped(cv2.filter2D(image, -1, kernel))
    changed = changed.reshape(image.shape)
    changed[0], changed[-1] = image[0], image[-1]
    changed[:, 0], changed[:, -1] = image[:, 0], image[:, -1]
    return np.asarray(changed)


def posterize(image: Array, bits: int) -> Array:
    """Keep the highest `bits` of each value."""
    if image.dtype == np.uint8:
        return image & np.uint8(256 - (256 >> bits))
    levels = 1 << bits
    stepped: Array = np.minimum(np.floor(image * levels), levels - 1) / levels
    return stepped


def solarize(image: Array, threshold: float) -> Array:
    """Invert the values that reach `threshold`, a share of the range."""
    threshold -= 1e-6  # A value on the threshold must not slip under it by rounding.
    if image.dtype != np.uint8:
        return np.where(image >= threshold, 1 - image, image)
    _, inverted = cv2.threshold(_rows(image), math.floor(255 * threshold), 255, cv2.THRESH_BINARY)
    changed: Array = image ^ inverted.reshape(image.shape)
    return changed


def autocontrast(image: Array) -> Array:
    """Stretch each channel over the whole range."""
    if image.dtype == np.uint8:
        return _stretched_bytes(image)
    return _each_plane(image, _stretched_floats)


def equalize(image: Array) -> Array:
    """Flatten the histogram of each channel."""
    if image.dtype == np.uint8:
        return _equalized_bytes(image)
    return _each_plane(image, _equalized_floats)


def greyscale(image: Array) -> Array:
    """Grey in all three channels. It needs no range, so it takes any dtype of OpenCV's."""
    if image.shape[2] != 3:
        return image
    if image.dtype == np.uint8:
        return np.asarray(cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB))
    return np.asarray(cv2.transform(image, _TO_GREY))


def blur(image: Array, kernel_size: tuple[int, int], sigma: float) -> Array:
    """A Gaussian blur with mirrored edges. It needs no range, so it takes any dtype of OpenCV's."""
    if image.shape[2] > _MOST_OPENCV_CHANNELS:
        return _each_plane(image, lambda plane: cv2.GaussianBlur(plane, kernel_size, sigma))
    return np.asarray(cv2.GaussianBlur(image, kernel_size, sigma)).reshape(image.shape)


def _away_from(pixels: Array, level: float, factor: float) -> Array:
    if pixels.dtype != np.uint8:
        return _clipped((pixels - level) * factor + level)
    return looked_up(pixels, _entries((_LEVELS - level) * factor + level))


def _mean(plane: Array) -> float:
    if plane.dtype == np.uint8:
        return int(cv2.mean(plane)[0] + 0.5)
    mean = float(plane.mean())
    if math.isnan(mean) and not np.isnan(plane).all():
        return float(np.nanmean(plane))
    return mean


def _luma(image: Array) -> Array:
    return np.asarray(cv2.transform(image, _LUMA[None]))


def _stretched_floats(plane: Array) -> Array:
    low, high = np.fmin.reduce(plane, None), np.fmax.reduce(plane, None)
    return (plane - low) / (high - low) if low < high else plane


def _stretched_bytes(image: Array) -> Array:
    # Whole rows are compared much faster than pixels.
    lows, highs = (image.min(axis=0).T.copy().min(axis=1), image.max(axis=0).T.copy().max(axis=1))
    ranges = list(zip(lows.tolist(), highs.tolist(), strict=True))
    if all(high - low in (0, 255) for low, high in ranges):
        return image.copy()
    tables = np.empty((len(ranges), 256))
    for table, (low, high) in zip(tables, ranges, strict=True):
        scale = 255 / (high - low or 255)
        table[:] = np.arange(256) * scale - (low * scale if low < high else 0)
    return looked_up_by_channel(image, _entries(tables))


def _equalized_bytes(image: Array) -> Array:
    counts = histograms(image)
    tables = counts.cumsum(axis=1) - counts
    for table, own in zip(tables, counts, strict=True):
        step = int(table[own.nonzero()[0][-1]]) // 255
        table[:] = (table + step // 2) // step if step else _LEVELS
    return looked_up_by_channel(image, _entries(tables))


def _equalized_floats(plane: Array) -> Array:
    """Each value becomes the share of pixels that are darker, at the depth of 16 bits."""
    missing = np.isnan(plane)
    levels = np.rint(np.where(missing, 0, plane) * (_FINE_LEVELS - 1)).astype(np.intp)
    counts = np.bincount(levels[~missing], minlength=1)
    darker = counts.cumsum() - counts
    if not darker[-1]:
        return plane
    return np.where(missing, plane, (darker / darker[-1]).astype(plane.dtype)[levels])


def _entries(table: Array) -> Array:
    """A table as bytes, which are rounded down as in Pillow."""
    entries: Array = np.minimum(np.maximum(table, 0), 255)  # `clip` is slow to start.
    return entries.astype(np.uint8)


def _each_plane(image: Array, change: Callable[[Array], Array]) -> Array:
    if image.shape[2] > _MOST_OPENCV_CHANNELS:
        planes = np.ascontiguousarray(np.moveaxis(image, 2, 0))
        return np.stack([change(plane) for plane in planes], axis=2)
    return np.asarray(cv2.merge([change(plane) for plane in cv2.split(image)])).reshape(image.shape)


def _rows(pixels: Array) -> Array:
    """The same values as one channel, which OpenCV takes however many bands there are."""
    return pixels.reshape(len(pixels), -1)


def _clipped(changed: Array) -> Array:
    return changed if changed.dtype == np.uint8 else changed.clip(0, 1, out=changed)
