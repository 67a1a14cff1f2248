"""Cuts, resizes, pads and turns images, with the geometry of `tf.image.resize`."""

from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.image.orientation import FLIPS_COLUMNS, FLIPS_ROWS
from keras_stream.media.image.resizing import OPENCV_DTYPES, resize


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    rows: int
    columns: int

    def of(self, image: Array) -> Array:
        return image[self.top : self.top + self.rows, self.left : self.left + self.columns]


class Movement(Protocol):
    """A way to move an image's pixels that all which belongs to the image can follow."""

    @property
    def source(self) -> tuple[int, int]:
        """The height and width that it starts from."""

    @property
    def result(self) -> tuple[int, int]:
        """The height and width that it ends with."""

    @property
    def matrix(self) -> Array:
        """The 2 x 3 matrix that takes (x, y, 1) to its new place. (0, 0) is the image's corner."""

    def apply(
        self, image: Array, interpolation: str = "nearest", antialias: bool = False, fill: Any = 0
    ) -> Array: ...

    def zoomed(self, zoom: int) -> "Movement":
        """The same for an image that is `zoom` times as large."""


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

    @property
    def matrix(self) -> Array:
        window = self.window or Box(0, 0, *self.source)
        placed = self.placed or Box(0, 0, *(self.size or window[2:]))
        across, down = placed.columns / window.columns, placed.rows / window.rows
        matrix = np.array(
            [
                [across, 0, placed.left - across * window.left],
                [0, down, placed.top - down * window.top],
            ]
        )
        if self.orientation > 4:
            matrix = matrix[::-1]
        if self.orientation in FLIPS_COLUMNS:
            matrix[0] = (0, 0, self.result[1]) - matrix[0]
        if self.orientation in FLIPS_ROWS:
            matrix[1] = (0, 0, self.result[0]) - matrix[1]
        return matrix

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
    return _flipped(pixels, orientation in FLIPS_ROWS, orientation in FLIPS_COLUMNS)


def _flipped(pixels: Array, rows: bool, columns: bool) -> Array:
    if columns and _suits_opencv(pixels):  # NumPy would copy such a view three bytes at a time.
        return np.asarray(cv2.flip(pixels, -1 if rows else 1))
    return pixels[:: -1 if rows else 1, :: -1 if columns else 1]


def _suits_opencv(pixels: Array) -> bool:
    return pixels.shape[2] in (3, 4) and pixels.dtype in OPENCV_DTYPES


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
