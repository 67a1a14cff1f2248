"""Histograms and tables for uint8 images, by the kernel where it can, or else by OpenCV."""

import cv2
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.image import kernel


def histograms(image: Array) -> Array:
    """How often each level occurs in each channel of an image: (channels, 256)."""
    library, channels = kernel.library(), image.shape[2]
    if channels == 3 and image.size < 1 << 32 and hasattr(library, "count_levels"):
        image, counts = np.ascontiguousarray(image, np.uint8), np.empty((3, 256), np.int64)
        library.count_levels(image.ctypes.data, image.size // 3, counts.ctypes.data)
        return counts
    planes = _planes(image)
    found = [cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel() for plane in planes]
    return np.array(found, np.int64)


def looked_up(pixels: Array, table: Array) -> Array:
    """Replace each byte by its entry in a table of 256 bytes."""
    library = kernel.library()
    if not hasattr(library, "look_up_bytes"):
        # As one channel, which OpenCV takes however many bands there are.
        return np.asarray(cv2.LUT(pixels.reshape(len(pixels), -1), table)).reshape(pixels.shape)
    pixels, changed = np.ascontiguousarray(pixels, np.uint8), np.empty(pixels.shape, np.uint8)
    entries = table.reshape(256).tobytes()
    library.look_up_bytes(pixels.ctypes.data, pixels.size, entries, changed.ctypes.data)
    return changed


def looked_up_by_channel(image: Array, tables: Array) -> Array:
    """Replace each byte by its entry in the table of its channel. `tables` is (channels, 256)."""
    library, channels = kernel.library(), image.shape[2]
    if channels == 3 and hasattr(library, "look_up_colours"):
        image, changed = np.ascontiguousarray(image, np.uint8), np.empty(image.shape, np.uint8)
        entries = tables.reshape(3, 256).tobytes()
        library.look_up_colours(image.ctypes.data, image.size // 3, entries, changed.ctypes.data)
        return changed
    planes = list(map(looked_up, _planes(image), tables))
    merged = cv2.merge(planes) if channels <= 4 else np.stack(planes, axis=2)
    return np.asarray(merged).reshape(image.shape)


def _planes(image: Array) -> list[Array]:
    if image.shape[2] <= 4:
        return list(cv2.split(image))
    return list(np.ascontiguousarray(np.moveaxis(image, 2, 0)))
