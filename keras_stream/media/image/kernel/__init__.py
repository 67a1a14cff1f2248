"""Our own code for JPEG, PNG and resizing. It is optional, and gives the libraries' pixels."""

import ctypes
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from keras_stream._util.trees import Array

_INTERFACE = 1
_LANES = 4
_MOST_BYTES_IN_LANES = 128 << 20
_RADII = {"bilinear": 1, "bicubic": 2}
_NO_BYTES = ctypes.c_char * 0
_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# The result and the arguments of each function. Not every build has all of them.
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "open_decoder": (_POINTER, []),
    "close_decoder": (None, [_POINTER]),
    "start_file": (_INT, [_POINTER, _POINTER, _SIZE, _POINTER, *[_INT] * 8]),
    "finish_file": (_INT, [_POINTER]),
    "decode_batch": (None, [_POINTER, _POINTER, _POINTER, _INT, _POINTER, *[_INT] * 3, _POINTER]),
    "unfilter_png": (ctypes.c_bool, [_POINTER, _SIZE, _POINTER, *[_INT] * 4]),
    "apply_palette": (None, [_POINTER, _SIZE, _POINTER, _POINTER, _INT]),
    "resize_bilinear": (
        ctypes.c_bool,
        [_POINTER, ctypes.c_ssize_t, *[_INT] * 3, _POINTER, _INT, _INT],
    ),
    "resize_antialiased": (
        ctypes.c_bool,
        [_POINTER, ctypes.c_ssize_t, *[_INT] * 3, _POINTER, *[_INT] * 3],
    ),
    "count_levels": (None, [_POINTER, _SIZE, _POINTER]),
    "look_up_colours": (None, [_POINTER, _SIZE, _POINTER, _POINTER]),
    "look_up_bytes": (None, [_POINTER, _SIZE, _POINTER, _POINTER]),
}


@dataclass(slots=True, eq=False)
class JpegJob:
    """One JPEG, and what is wanted of it."""

    data: bytes
    shape: tuple[int, int, int]
    reduction: int = 1
    orientation: int = 1
    full_size: tuple[int, int] | None = None
    window: tuple[int, int, int, int] | None = None
    """Top, left, rows and columns. The pixels outside it may hold anything."""
    pixels: Array | None = None
    """Stays `None` if the kernel declines the file."""

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]


def load(path: Path) -> Any:
    """The library, or `None` if it was not built from these sources for this machine."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        return None
    for name, (result, arguments) in _SIGNATURES.items():
        if function := getattr(library, name, None):
            function.restype, function.argtypes = result, arguments
    return library if library.interface() == _INTERFACE else None


@functools.cache
def _fastest() -> tuple[str | None, Any]:
    """The name and library of the best build. The name is "" if none suits this processor."""
    portable = load(Path(__file__).with_name("kernel.portable.so"))
    if portable is None:
        return None, None
    name = ("", "portable", "avx2")[portable.fastest_build()]
    if not name:
        return name, None
    return name, load(Path(__file__).with_name(f"kernel.{name}.so"))


def library() -> Any:
    """The kernel to decode with. It is false where the libraries must do all the work."""
    return os.environ.get("KERAS_STREAM_KERNEL") != "0" and _fastest()[1]


def describe() -> str:
    """Which decoder runs, for a person to read."""
    if library():
        return f"our kernel ({_fastest()[0]})"
    if _fastest()[1]:
        return "libjpeg-turbo, because KERAS_STREAM_KERNEL=0"
    if _fastest()[0] == "":
        return "libjpeg-turbo, because our kernel needs AVX2 or a 64-bit ARM processor"
    return "libjpeg-turbo, because our kernel is not built: install again with GCC or Clang"


def _start(array: Array) -> Any:
    """A pointer to a contiguous, writable array. `array.ctypes` takes several times as long."""
    return _NO_BYTES.from_buffer(array.data)


def _open_decoder(kernel: Any) -> Any:
    if not (decoder := kernel.open_decoder()):
        raise MemoryError("there is no memory for a JPEG decoder.")
    return decoder


def decode(jobs: Iterable[JpegJob], kernel: Any) -> Iterator[JpegJob]:
    """Decode several at a time, and give each job back as it ends."""
    decoder = _open_decoder(kernel)
    lanes: dict[int, tuple[JpegJob, Array]] = {}
    held = 0

    def finished() -> JpegJob:
        nonlocal held
        declined, lane = divmod(kernel.finish_file(decoder), _LANES)
        job, pixels = lanes.pop(lane)
        job.pixels = None if declined else pixels
        held -= pixels.size
        return job

    try:
        for job in jobs:
            while len(lanes) == _LANES or (lanes and held + job.size > _MOST_BYTES_IN_LANES):
                yield finished()
            pixels = np.empty(job.shape, np.uint8)
            top, left, rows, columns = job.window or (0, 0, *job.shape[:2])
            wanted = (*job.shape, job.reduction, top, left, top + rows, left + columns)
            lane = kernel.start_file(decoder, job.data, len(job.data), _start(pixels), *wanted)
            if lane < 0:
                yield job
            else:
                lanes[lane] = job, pixels
                held += pixels.size
        while lanes:
            yield finished()
    finally:
        kernel.close_decoder(decoder)


def decode_into(files: Sequence[bytes], batch: Array) -> list[int]:
    """Decode each JPEG that has the size of its row of `batch` into it, and list those rows.

    The other rows may hold anything. No EXIF turn is made.
    """
    count, kernel = len(files), library()
    if batch.dtype != np.uint8 or batch.ndim != 4 or len(batch) < count:
        raise ValueError(f"{count} images do not fit a batch of {batch.dtype} {batch.shape}.")
    if not (count and hasattr(kernel, "decode_batch")):
        return []
    starts, sizes = (ctypes.c_char_p * count)(*files), (_SIZE * count)(*map(len, files))
    pixels, done = _start(batch), np.zeros(count, bool)
    decoder = _open_decoder(kernel)
    try:
        kernel.decode_batch(decoder, starts, sizes, count, pixels, *batch.shape[1:], _start(done))
    finally:
        kernel.close_decoder(decoder)
    rows: list[int] = done.nonzero()[0].tolist()
    return rows


def unfilter(rows: bytes, shape: tuple[int, int, int], bits: int, kernel: Any) -> Array | None:
    """The samples in the inflated rows of a PNG, or `None` if the kernel declines them."""
    samples = np.empty(shape, np.uint16 if bits == 16 else np.uint8)
    is_done = kernel.unfilter_png(rows, len(rows), _start(samples), *shape, bits)
    return samples if is_done else None


def coloured(indices: Array, palette: bytes, alphas: bytes | None, kernel: Any) -> Array:
    """RGB pixels for the indices that `unfilter` gave, or RGBA if the palette has alphas."""
    table = np.full((256, 4), 255, np.uint8)
    table[: len(palette) // 3, :3] = np.frombuffer(palette, np.uint8).reshape(-1, 3)
    if alphas:
        table[: len(alphas), 3] = np.frombuffer(alphas, np.uint8)
    channels = 4 if alphas else 3
    pixels = np.empty((*indices.shape[:2], channels), np.uint8)
    kernel.apply_palette(_start(indices), indices.size, _start(table), _start(pixels), channels)
    return pixels


def resize_bilinear(image: Array, size: tuple[int, int]) -> Array:
    """What OpenCV gives for a (height, width, channels) array, by the kernel where it can."""
    if (kernel := library()) and resizes_as_opencv(kernel):
        resized = resize(image, size, kernel)
        if resized is not None:
            return resized
    return _resize_with_opencv(image, size)


def _resize_with_opencv(image: Array, size: tuple[int, int]) -> Array:
    resized: Array = cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)
    return resized if image.shape[2] > 1 else resized[..., None]


@functools.cache
def resizes_as_opencv(kernel: Any) -> bool:
    """Whether this build can resize, and rounds as the installed OpenCV does."""
    if not hasattr(kernel, "resize_bilinear"):
        return False
    noise = np.frombuffer(np.random.default_rng(0).bytes(1 << 18), np.uint8)
    for channels, size in itertools.product((1, 3, 4), ((97, 113), (125, 130), (259, 270))):
        image = noise[: 250 * 260 * channels].reshape(250, 260, channels)
        resized = resize(image, size, kernel)
        if resized is None or not np.array_equal(resized, _resize_with_opencv(image, size)):
            return False
    return True


def resize(image: Array, size: tuple[int, int], kernel: Any) -> Array | None:
    """What OpenCV's bilinear resizing gives, or `None` if the kernel declines the image."""
    if image.shape[2] == 2:  # OpenCV halves two channels in another way.
        return None
    return _resized_by(kernel.resize_bilinear, image, size)


def antialiased(
    image: Array, size: tuple[int, int], interpolation: str, kernel: Any
) -> Array | None:
    """What fast_image_resize gives, or `None` if the kernel declines the image or the filter."""
    if interpolation not in _RADII or not hasattr(kernel, "resize_antialiased"):
        return None
    return _resized_by(kernel.resize_antialiased, image, size, _RADII[interpolation])


def _resized_by(function: Any, image: Array, size: tuple[int, int], *settings: int) -> Array | None:
    height, width, channels = image.shape
    stride, across, within = image.strides
    if image.dtype != np.uint8:
        return None
    if across != channels or (within != 1 and channels > 1) or max(*size, height, width) >> 16:
        return None
    resized = np.empty((*size, channels), np.uint8)
    source = (image.ctypes.data, stride, height, width, channels)
    return resized if function(*source, _start(resized), *size, *settings) else None
