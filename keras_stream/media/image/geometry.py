"""Cuts, resizes, pads and turns images, with the geometry and kernels of `tf.image.resize`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np

from keras_stream._util.trees import Array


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
_OPENCV_DTYPES = frozenset(map(np.dtype, (np.uint8, np.uint16, np.float32)))


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    rows: int
    columns: int

    def of(self, image: Array) -> Array:
        return image[self.top : self.top + self.rows, self.left : self.left + self.columns]


class Geometry(NamedTuple):
    """What an operation does to an image, in this order. Whatever belongs to it can follow."""

    source: tuple[int, int]
    """The height and width that it starts from."""
    window: Box | None = None
    """The part that is kept."""
    size: tuple[int, int] | None = None
    """What that is resized to."""
    placed: Box | None = None
    """Where it lies within `size`, if there are bars around it."""
    orientation: int = 1
    """A turn or flip, as the EXIF orientation that it undoes."""

    @property
    def result(self) -> tuple[int, int]:
        """The height and width that it ends with."""
        rows, columns = self.size or (self.window[2:] if self.window else self.source)
        return (columns, rows) if self.orientation > 4 else (rows, columns)

    def apply(
        self, image: Array, interpolation: str = "nearest", antialias: bool = False, fill: Any = 0
    ) -> Array:
        if self.window is not None:
            part = self.window.of(image)
            # A small view would keep a large photo in memory.
            image = part.copy() if self.size is None and 2 * part.size < image.size else part
        if self.placed is not None and self.size is not None:
            canvas = np.full((*self.size, image.shape[2]), fill, image.dtype)
            self.placed.of(canvas)[...] = resize(image, self.placed[2:], interpolation, antialias)
            image = canvas
        elif self.size is not None:
            image = resize(image, self.size, interpolation, antialias)
        return image if self.orientation == 1 else turn_upright(image, self.orientation)

    def zoomed(self, zoom: int) -> "Geometry":
        """The same for an image that is `zoom` times as large."""

        def scaled_size(size: tuple[int, int]) -> tuple[int, int]:
            return size[0] * zoom, size[1] * zoom

        def scaled_box(box: Box | None) -> Box | None:
            return None if box is None else Box(*(number * zoom for number in box))

        return Geometry(
            scaled_size(self.source),
            scaled_box(self.window),
            None if self.size is None else scaled_size(self.size),
            scaled_box(self.placed),
            self.orientation,
        )


def turn_upright(pixels: Array, orientation: int) -> Array:
    """Undo an EXIF orientation."""
    if 4 < orientation <= 8:
        pixels = cv2.transpose(pixels) if _suits_opencv(pixels) else pixels.swapaxes(0, 1)
    return _flipped(pixels, orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7))


def _flipped(pixels: Array, rows: bool, columns: bool) -> Array:
    if columns and _suits_opencv(pixels):  # NumPy would copy such a view three bytes at a time.
        return np.asarray(cv2.flip(pixels, -1 if rows else 1))
    return pixels[:: -1 if rows else 1, :: -1 if columns else 1]


def _suits_opencv(pixels: Array) -> bool:
    return pixels.shape[2] in (3, 4) and pixels.dtype in _OPENCV_DTYPES


def resize(
    image: Array, size: tuple[int, int], interpolation: str = "bilinear", antialias: bool = False
) -> Array:
    """Resize a (height, width, channels) array. An image of that size is returned as it is."""
    height, width, channels = image.shape
    if (height, width) == size and interpolation not in BLURRING:
        return image
    if interpolation == "nearest":
        return image.take(_nearest(height, size[0]), axis=0).take(_nearest(width, size[1]), axis=1)
    if channels <= 4 and image.dtype in _OPENCV_DTYPES:
        method = None
        if interpolation == "bilinear" and not antialias:
            method = cv2.INTER_LINEAR
        elif interpolation == "area" and height >= size[0] and width >= size[1]:
            method = cv2.INTER_AREA
        if method is not None:
            resized: Array = cv2.resize(image, size[::-1], interpolation=method)
            return resized if channels > 1 else resized[..., None]
    if interpolation == "bilinear" and image.dtype == np.uint8 and channels in (1, 3):
        from PIL import Image

        picture = Image.fromarray(image if channels == 3 else image[..., 0])
        return np.atleast_3d(np.array(picture.resize(size[::-1], Image.Resampling.BILINEAR)))
    rows = _filter_rows(image, *_taps(height, size[0], interpolation, antialias))
    columns = np.ascontiguousarray(rows.swapaxes(0, 1))
    resized = _filter_rows(columns, *_taps(width, size[1], interpolation, antialias)).swapaxes(0, 1)
    if image.dtype.kind in "iu":
        # Kernels with negative lobes overshoot at edges; the nearest value must not wrap.
        limits = np.iinfo(image.dtype)
        resized = np.rint(resized).clip(limits.min, limits.max)
    return resized.astype(image.dtype, order="C")


def with_shorter_side(height: int, width: int, side: int) -> tuple[int, int]:
    """The size whose shorter side is `side`. The longer is rounded down, as torchvision does."""
    return height * side // min(height, width), width * side // min(height, width)


def crop_box(height: int, width: int, size: tuple[int, int]) -> Box:
    """The largest central window with the aspect ratio of `size`."""
    rows = max(1, min(height, width * size[0] // size[1]))
    columns = max(1, min(width, height * size[1] // size[0]))
    top, left = (height - rows) // 2, (width - columns) // 2
    return Box(top, left, rows, columns)


def pad_box(height: int, width: int, size: tuple[int, int]) -> Box:
    """Where an image lies on a canvas of `size`, with the rounding of `resize_with_pad`."""
    sides = np.array([height, width], np.float32)
    target = np.array(size, np.float32)
    scaled = sides / (sides / target).max()
    rows, columns = np.maximum(1, np.floor(scaled)).astype(int).tolist()
    top, left = np.maximum(0, np.floor((target - scaled) / 2)).astype(int).tolist()
    return Box(top, left, rows, columns)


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
