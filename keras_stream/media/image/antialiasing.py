"""Antialiased resizing in vector code, by fast_image_resize, or by Pillow where that has no wheel.

Both filter one axis after the other, and round and clip whole numbers in between. Our kernel
gives the same bytes as fast_image_resize in half the time, for the usual images and filters.
"""

import functools
import importlib.metadata
import itertools
import threading
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.image import kernel

# Its Gaussian is cut off further out than TensorFlow's, and it has no Lanczos of five lobes.
_FILTERS = {
    "bilinear": "bilinear",
    "bicubic": "catmull_rom",
    "lanczos3": "lanczos3",
    "mitchellcubic": "mitchell",
}
_DEPTHS = {np.dtype(np.uint8): "U8", np.dtype(np.uint16): "U16", np.dtype(np.float32): "F32"}
_PILLOW_FILTERS = {"bilinear": "BILINEAR", "bicubic": "BICUBIC", "lanczos3": "LANCZOS"}

_of_thread = threading.local()


@functools.cache
def library_version() -> str | None:
    """The version of `cykooz-resizer`, which wraps fast_image_resize; `None` if it is absent."""
    try:
        return importlib.metadata.version("cykooz-resizer")
    except importlib.metadata.PackageNotFoundError:
        return None


def antialiased(image: Array, size: tuple[int, int], interpolation: str) -> Array | None:
    """The resized image, or `None` if no library has this filter for such an image."""
    if library_version() is None:
        return _by_pillow(image, size, interpolation)
    if (library := kernel.library()) and _filters_as_the_library(library):
        resized = kernel.antialiased(image, size, interpolation, library)
        if resized is not None:
            return resized
    return by_library(image, size, interpolation)


@functools.cache
def _filters_as_the_library(library: Any) -> bool:
    """Whether this build of the kernel can filter, and rounds as the installed library does."""
    noise = np.frombuffer(np.random.default_rng(0).bytes(1 << 15), np.uint8)
    for channels, size, name in itertools.product(
        (1, 2, 3, 4), ((23, 37), (75, 91)), ("bilinear", "bicubic")
    ):
        image = noise[: 60 * 70 * channels].reshape(60, 70, channels)
        ours, theirs = kernel.antialiased(image, size, name, library), by_library(image, size, name)
        if ours is None or theirs is None or not np.array_equal(ours, theirs):
            return False
    return True


def by_library(image: Array, size: tuple[int, int], interpolation: str) -> Array | None:
    """What fast_image_resize gives, or `None` if it lacks this filter for such an image."""
    height, width, channels = image.shape
    if interpolation not in _FILTERS or image.dtype not in _DEPTHS or channels > 4:
        return None
    if interpolation == "mitchellcubic" and (height == size[0] or width == size[1]):
        return None  # It would leave that axis sharp.
    from cykooz_resizer import ImageData, Resizer

    if not hasattr(_of_thread, "resizer"):  # One that threads share would make them take turns.
        _of_thread.resizer = Resizer()
    pixel_type, options = _settings(image.dtype, channels, interpolation)
    # It takes only bytes. A window goes straight from its image into those.
    source = ImageData(width, height, pixel_type, image.tobytes())
    resized = ImageData(size[1], size[0], pixel_type)
    _of_thread.resizer.resize(source, resized, options)
    values = np.frombuffer(resized.get_buffer(), image.dtype, size[0] * size[1] * channels)
    return values.reshape(*size, channels).copy()  # A user's function may write to it.


@functools.cache
def _settings(dtype: np.dtype[Any], channels: int, interpolation: str) -> tuple[Any, Any]:
    from cykooz_resizer import FilterType, PixelType, ResizeAlg, ResizeOptions

    pixel_type = PixelType[_DEPTHS[dtype] + (f"x{channels}" if channels > 1 else "")]
    method = ResizeAlg.convolution(FilterType[_FILTERS[interpolation]])
    # A last channel may be any band, and colours under a clear alpha must stay.
    return pixel_type, ResizeOptions(method, use_alpha=False)


def _by_pillow(image: Array, size: tuple[int, int], interpolation: str) -> Array | None:
    channels = image.shape[2]
    if interpolation not in _PILLOW_FILTERS or image.dtype != np.uint8 or channels not in (1, 3):
        return None
    from PIL import Image

    picture = Image.fromarray(image if channels == 3 else image[..., 0])
    method = Image.Resampling[_PILLOW_FILTERS[interpolation]]
    return np.atleast_3d(np.array(picture.resize(size[::-1], method)))
