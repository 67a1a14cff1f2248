"""PGM and PPM files whose white is not 255, which Pillow would rescale."""

import math
import re

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.image.limits import check_pixel_limit

_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\n]*\n)+(\d+)" * 3 + rb"\s")
_MOST_HEADER_BYTES = 4096


def white_of(data: bytes) -> int:
    """The value of white. It is 255 for a bitmap, and for a header that Pillow will refuse."""
    header = _HEADER.match(data[:_MOST_HEADER_BYTES])
    return int(header[4]) if header else 255


def decode(data: bytes, max_pixels: int) -> Array:
    """The stored values of a file whose header states a white."""
    header = _HEADER.match(data[:_MOST_HEADER_BYTES])
    assert header is not None
    variant, width, height, top = map(int, header.groups())
    check_pixel_limit(height, width, 1, max_pixels)
    shape = (height, width, 3 if variant in (3, 6) else 1)
    dtype = np.dtype(np.uint16 if top > 255 else np.uint8)
    if variant > 4:
        values = np.frombuffer(data, dtype.newbyteorder(">"), math.prod(shape), header.end())
    else:
        words = re.sub(rb"#[^\n]*", b" ", data[header.end() :]).split()
        values = np.array(words[: math.prod(shape)]).astype(np.uint64)
    if not values.max() <= top < 1 << 16:
        raise DataError(f"the image has values up to {values.max()}, but its header allows {top}.")
    return values.astype(dtype).reshape(shape)
