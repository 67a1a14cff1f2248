"""Our own JPEG decoder, which is optional. Its pixels are those of libjpeg-turbo."""

import ctypes
import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_stream._util.trees import Array

_INTERFACE = 1
_LANES = 4
_MOST_BYTES_IN_LANES = 128 << 20
_NO_BYTES = ctypes.c_char * 0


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
    room: Array | None = None
    """Where to decode to: contiguous bytes of `shape`."""

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]


def load(path: Path) -> Any:
    """The library, or `None` if it was not built from these sources for this machine."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        return None
    pointer = ctypes.c_void_p
    library.open_decoder.restype = pointer
    library.close_decoder.argtypes = library.finish_file.argtypes = [pointer]
    library.start_file.argtypes = [pointer, pointer, ctypes.c_size_t, pointer, *[ctypes.c_int] * 8]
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
    """The kernel to decode with. It is false where libjpeg-turbo must do all the work."""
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


def decode(jobs: Iterable[JpegJob], kernel: Any) -> Iterator[JpegJob]:
    """Decode several at a time, and give each job back as it ends."""
    if not (decoder := kernel.open_decoder()):
        raise MemoryError("there is no memory for a JPEG decoder.")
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
            pixels = np.empty(job.shape, np.uint8) if job.room is None else job.room
            top, left, rows, columns = job.window or (0, 0, *job.shape[:2])
            wanted = (*job.shape, job.reduction, top, left, top + rows, left + columns)
            output = _NO_BYTES.from_buffer(pixels.data)
            lane = kernel.start_file(decoder, job.data, len(job.data), output, *wanted)
            if lane < 0:
                yield job
            else:
                lanes[lane] = job, pixels
                held += pixels.size
        while lanes:
            yield finished()
    finally:
        kernel.close_decoder(decoder)
