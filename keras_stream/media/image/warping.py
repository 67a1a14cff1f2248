"""Movements that may reach outside the image: affine maps, and crops of a padded image."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import cv2
import numpy as np

from keras_stream._util.checks import is_real
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.media.image.geometry import Box
from keras_stream.media.image.resizing import OPENCV_DTYPES

Fill: TypeAlias = float | Sequence[float]
"""The value of new pixels: one number, or one for each channel."""

WARP_INTERPOLATIONS = ("nearest", "bilinear")
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
# On the line between two pixels Pillow takes the later one, and OpenCV the even one.
_TIE_BREAK = 2.0**-10
_EXACT_IN_FLOAT32 = 1 << 24


class Warp(NamedTuple):
    """An affine map that keeps the image's size."""

    source: tuple[int, int]
    inverse: Sequence[float]
    """Takes a place in the result to one in the source, as in Pillow's `Image.transform`."""

    @property
    def result(self) -> tuple[int, int]:
        return self.source

    @property
    def matrix(self) -> Array:
        return np.linalg.inv(np.reshape([*self.inverse, 0, 0, 1], (3, 3)))[:2]

    def zoomed(self, zoom: int) -> "Warp":
        a, b, across, c, d, down = self.inverse
        size = self.source[0] * zoom, self.source[1] * zoom
        return Warp(size, (a, b, across * zoom, c, d, down * zoom))

    def apply(
        self, image: Array, interpolation: str = "nearest", antialias: bool = False, fill: Any = 0
    ) -> Array:
        a, b, across, c, d, down = self.inverse
        if (a, b, c, d, across % 1, down % 1) == (1, 0, 0, 1, 0, 0):  # A plain copy is quicker.
            window = Box(int(down), int(across), *self.source)
            return PaddedWindow(self.source, window, "constant").apply(image, fill=fill)
        fill = for_each_channel(fill, image)
        if interpolation == "nearest" or image.dtype.kind == "b":
            return self._picked(image, fill)
        # As in Pillow, the edge is not blended with the fill. So it lies where that of a mask does.
        is_new = self._nearest(np.zeros(self.source, np.uint8), 1)
        blended = self._blended(image)
        if _suits_opencv(image):
            canvas = _canvas(self.source, fill, image.dtype)
            return np.reshape(cv2.copyTo(canvas, is_new, blended), image.shape)
        blended[is_new.view(bool)] = fill
        return blended

    def _picked(self, image: Array, fill: Sequence[float]) -> Array:
        if _suits_opencv(image):
            return self._nearest(image, fill).reshape(image.shape)
        count = self.source[0] * self.source[1]
        numbers = np.arange(count, dtype=np.float32 if count < _EXACT_IN_FLOAT32 else np.float64)
        places = self._nearest(numbers.reshape(self.source), count).astype(np.intp)
        pixels = np.concatenate([image.reshape(count, -1), np.array([fill]).astype(image.dtype)])
        return pixels.take(places, axis=0)

    def _blended(self, image: Array) -> Array:
        if _suits_opencv(image):
            flags, matrix = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, self._between_centres()
            warped = cv2.warpAffine(
                image, matrix, self.source[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE
            )
            return np.reshape(warped, image.shape)
        if image.dtype in OPENCV_DTYPES:
            bands = range(image.shape[2])
            return np.dstack([self._blended(image[..., band, None].copy()) for band in bands])
        blended = self._blended(image.astype(np.float32))
        if image.dtype.kind != "f":
            limits = np.iinfo(image.dtype)
            blended = np.rint(blended, dtype=np.float64).clip(limits.min, limits.max)
        return blended.astype(image.dtype)

    def _nearest(self, image: Array, fill: Any) -> Array:
        flags, matrix = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP, self._between_centres(_TIE_BREAK)
        size = self.source[::-1]
        return np.asarray(cv2.warpAffine(image, matrix, size, flags=flags, borderValue=fill))

    def _between_centres(self, shift: float = 0) -> Array:
        """The inverse for OpenCV, to which (0, 0) is the centre of the first pixel."""
        a, b, across, c, d, down = self.inverse
        across, down = across + (a + b - 1) / 2, down + (c + d - 1) / 2
        return np.array([[a, b, across + shift], [c, d, down + shift]])


class PaddedWindow(NamedTuple):
    """A window that may reach beyond the image, which is padded there."""

    source: tuple[int, int]
    window: Box
    mode: str

    @property
    def result(self) -> tuple[int, int]:
        return self.window[2:]

    @property
    def matrix(self) -> Array:
        return np.array([[1, 0, -self.window.left], [0, 1, -self.window.top]], np.float64)

    def zoomed(self, zoom: int) -> "PaddedWindow":
        size = self.source[0] * zoom, self.source[1] * zoom
        return PaddedWindow(size, Box(*(number * zoom for number in self.window)), self.mode)

    def apply(
        self, image: Array, interpolation: str = "nearest", antialias: bool = False, fill: Any = 0
    ) -> Array:
        top, left, rows, columns = self.window
        if self.mode != "constant":
            image = image.take(self._places(top, rows, self.source[0]), axis=0)
            return image.take(self._places(left, columns, self.source[1]), axis=1)
        canvas = _canvas(self.result, for_each_channel(fill, image), image.dtype)
        seen = image[max(top, 0) : max(top + rows, 0), max(left, 0) : max(left + columns, 0)]
        if seen.size:
            Box(max(-top, 0), max(-left, 0), *seen.shape[:2]).of(canvas)[...] = seen
        return canvas

    def _places(self, start: int, count: int, length: int) -> Array:
        """Where each row or column of the window comes from."""
        places = np.arange(start, start + count)
        if self.mode == "edge" or length == 1:
            return np.minimum(np.maximum(places, 0), length - 1)
        repeats_edge = self.mode == "symmetric"
        period = 2 * length if repeats_edge else 2 * length - 2
        places %= period
        return np.where(places < length, places, period - repeats_edge - places)


def check_fill(fill: Any) -> Fill:
    def is_number(value: Any) -> bool:
        return is_real(value) or isinstance(value, float)  # NaN may mean "no data".

    if is_number(fill):
        number: float = fill
        return number
    if isinstance(fill, tuple | list) and fill and all(map(is_number, fill)):
        return tuple(fill)
    raise ArgumentError(
        f"`fill` must be a number, or one for each channel. Received: fill={fill!r:.200}."
    )


def for_each_channel(fill: Any, image: Array) -> tuple[float, ...]:
    channels: int = image.shape[2]
    values: tuple[float, ...] = tuple(fill) if isinstance(fill, tuple | list) else (fill,)
    if len(values) not in (1, channels):
        raise ArgumentError(
            f"`fill` has {len(values)} numbers, but the image has the shape {image.shape}. Give "
            "one number, or one for each channel."
        )
    if any(values) and image.dtype.kind in "iu":
        limits = np.iinfo(image.dtype)
        if not all(limits.min <= value <= limits.max and value % 1 == 0 for value in values):
            raise ArgumentError(
                f"`fill` must be whole numbers from {limits.min} to {limits.max} for an image of "
                f"{image.dtype}. Received: fill={fill!r}."
            )
    return values * (channels // len(values))


def _canvas(size: tuple[int, int], fill: Sequence[float], dtype: np.dtype[Any]) -> Array:
    canvas = np.empty((*size, len(fill)), dtype)
    canvas[0] = fill
    canvas[1:] = canvas[0]  # Whole rows are copied much faster than pixels.
    return canvas


def _suits_opencv(image: Array) -> bool:
    """True where OpenCV uses its vector code, so that all such parts pick the same pixels."""
    return image.shape[2] in (1, 3, 4) and image.dtype in OPENCV_DTYPES
