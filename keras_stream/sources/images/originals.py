"""Takes boxes, keypoints and maps from the pixels that a model saw back to those of the file."""

import io
import math

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.media import keypoints
from keras_stream.media.boxes import Size, chained, moved_by, to_corners
from keras_stream.media.image.decoding import describe
from keras_stream.media.image.following import geometries_of
from keras_stream.media.image.kernel import JpegJob
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.reader import ImageReader
from keras_stream.media.image.together import Encoded
from keras_stream.parts import BoxRole

_ROUNDING = 1e-2


def sizes_in(reader: ImageReader, file: Encoded) -> tuple[Size, Size, int]:
    """An image's size in its file and as it is decoded, and its orientation."""
    if isinstance(file, JpegJob):
        small, turn = file.shape[:2], file.orientation
        size = file.full_size or small
    elif isinstance(file, bytes) and not file.startswith(b"\xff\xd8\xff"):
        info = describe(io.BytesIO(file))
        size = small = info.height, info.width
        turn = info.orientation
    else:  # Only decoding shows whether a rare kind of JPEG is reduced.
        decoded = reader.decode_upright(file)
        small = decoded.pixels.shape[:2]
        return decoded.full_size or small, small, decoded.orientation
    if turn > 4 and reader.options.exif_transpose:
        return size[::-1], small[::-1], turn
    return size, small, turn


def matrix_of_declared(options: ImageOptions, size: Size, small: Size, turn: int) -> Array:
    """How decoding moves the coordinates that `roles` declares."""
    geometries = geometries_of(options, *size, *small, turn if options.exif_transpose else 1)
    return chained(*(geometry.matrix for geometry in geometries))


def _inverse(matrix: Array) -> Array:
    return np.linalg.inv(np.vstack([matrix, (0, 0, 1)]))[:2]


def corners_in_file(boxes: Array, role: BoxRole, matrix: Array, seen: Size) -> tuple[Array, Array]:
    """One image's boxes as corners before `matrix` moved them, and whether each is padding."""
    if boxes.shape[-1:] != (4,) and boxes.shape != (0,):
        raise ArgumentError(
            f"`boxes` needs four numbers for each box, but one image has the shape "
            f"{boxes.shape}. Decode the model's outputs first."
        )
    rows = boxes.reshape(-1, 4)
    is_padding = (rows == 0).all(axis=1) | (rows == -1).all(axis=1)
    return moved_by(to_corners(rows, role, seen), _inverse(matrix)), is_padding


def keypoints_in_file(points: Array, matrix: Array) -> Array:
    """One image's keypoints before `matrix` moved them. A visibility or a score stays."""
    return keypoints.moved_by(points, _inverse(matrix), None) if points.size else points


def map_in_file(
    values: Array, matrix: Array, seen: Size, size: Size, channels_first: bool = False
) -> Array:
    """A map of an image of the size `seen`, laid over the file of `size` that `matrix` moved.

    Floats are interpolated, and all else is taken from the nearest pixel.
    """
    if channels_first and values.ndim == 3:
        return np.moveaxis(map_in_file(np.moveaxis(values, 0, -1), matrix, seen, size), -1, 0)
    if values.ndim not in (2, 3) or not _covers(values.shape[:2], seen):
        raise ArgumentError(
            f"`maps` needs a value for each pixel of the {seen[0]} x {seen[1]} input, or of a "
            f"finer or coarser grid over it, but one image has the shape {values.shape}."
        )
    matrix = matrix * np.divide(values.shape[:2], seen)[::-1, None]
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):  # It was turned.
        values, matrix = values.swapaxes(0, 1), matrix[::-1]
    if abs(matrix[0, 1] * size[0]) + abs(matrix[1, 0] * size[1]) > _ROUNDING:
        raise ArgumentError("Maps cannot be taken back through a rotation or a shear.")
    rows = _resampled(values, matrix[1, 1], matrix[1, 2], size[0])
    columns = _resampled(rows.swapaxes(0, 1), matrix[0, 0], matrix[0, 2], size[1])
    return np.ascontiguousarray(columns.swapaxes(0, 1))


def _covers(grid: tuple[int, ...], seen: Size) -> bool:
    """True if a grid has the proportions of the image, but for rounding."""
    return min(grid) > 0 and abs(grid[0] * seen[1] - grid[1] * seen[0]) < max(seen)


def _resampled(values: Array, scale: float, shift: float, count: int) -> Array:
    """`count` rows, for an axis whose places `scale` and `shift` take to those of `values`."""
    start, end = sorted([shift, shift + scale * count])
    first, last = math.floor(start + _ROUNDING), math.ceil(end - _ROUNDING) - 1
    if first < 0 or last >= len(values):
        raise ArgumentError(
            "The model saw only a crop of an image, so its map does not cover the file. Predict "
            "on a view with `augment=None`, an `image_size` and `pad_to_aspect_ratio=True`, or "
            "pass `tile`."
        )
    # Nothing is taken from the bars, which lie before `first` and after `last`.
    places = np.clip((np.arange(count) + 0.5) * scale + shift - 0.5, first, last)
    if values.dtype.kind in "biu":
        return np.asarray(values[np.floor(places + 0.5).astype(int)])
    values, below = values.astype(np.result_type(values.dtype, np.float32)), places.astype(int)
    share = (places - below).astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    return np.asarray(values[below] * (1 - share) + values[np.minimum(below + 1, last)] * share)
