"""JPEG, the hot path."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from keras_stream._util.trees import Array
from keras_stream.errors import DataError

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_FRAME = struct.Struct(">BHHB")
# Chroma is smoothed with its next row, and one of its rows covers up to 4 of the image's.
_SMOOTHED_ROWS = 8
# libjpeg's words for lost pixels. Its other warnings are about harmless oddities.
_DAMAGE = ("remature end", "bad Huffman code", "bad arithmetic code", "instead of RST")


class JpegHeader(NamedTuple):
    """The frame header, with the EXIF orientation that comes before it."""

    bits: int
    height: int
    width: int
    components: int
    orientation: int
    frame_offset: int
    """Where the frame marker's second byte is."""


def read_header(data: bytes) -> JpegHeader:
    at, orientation = 2, 0
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 9:
        marker = data[at + 1]
        if marker in _FRAME_MARKERS:
            bits, height, width, components = _FRAME.unpack_from(data, at + 4)
            return JpegHeader(bits, height, width, components, orientation or 1, at + 1)
        if marker in (0xFF, 0x00):
            at += 1
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == 0xE1 and not orientation and data.startswith(b"Exif\0", at + 4):
            orientation = exif_orientation(data[at + 10 : end])
        at = end
    raise DataError("the JPEG ends before its image header; it is truncated or damaged.")


def exif_orientation(exif: bytes) -> int:
    """Read tag 274 of an EXIF block. A damaged block means upright, as it does to viewers."""
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind, values = struct.unpack_from(order + "HHI", exif, entry)
            if tag == 274 and values <= 2:  # More would not lie in the entry itself.
                form = {1: "B", 6: "B", 4: "I", 9: "I"}.get(kind, "H")
                (value,) = struct.unpack_from(order + form, exif, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def decode(data: bytes, header: JpegHeader, grey: bool, reduction: int = 1) -> Array | None:
    """Decode at 1/`reduction` size. Returns `None` for the rare kinds that Pillow should read."""
    if header.bits != 8:
        return None
    space = {1: "GRAY", 4: "CMYK"}.get(header.components, "GRAY" if grey else "RGB")
    try:
        pixels: Array = simplejpeg.decode_jpeg(
            data,
            space,
            min_height=-(-header.height // reduction),
            min_width=-(-header.width // reduction),
        )
    except ValueError as error:
        if any(sign in str(error) for sign in _DAMAGE):
            raise DataError(f"the JPEG is truncated or damaged ({error}).") from None
        return None
    return pixels if header.components != 4 else None  # CMYK was only checked for damage.


def decode_top(data: bytes, header: JpegHeader, grey: bool, rows: int) -> Array | None:
    """Decode only as far down as `rows`, to the same pixels; `None` where that cannot be done.

    The header is rewritten to claim a shorter image, which makes the decoder stop early.
    """
    height = rows + _SMOOTHED_ROWS
    sequential = data[header.frame_offset] == 0xC0 and header.components in (1, 3)
    scan = data.find(b"\xff\xda", header.frame_offset)
    if height >= header.height or not sequential or data.find(b"\xff\xdd\0\4", 0, scan) >= 0:
        return None
    at = header.frame_offset + 4
    shorter = b"".join([data[:at], height.to_bytes(2), memoryview(data)[at + 2 :]])
    pixels = np.empty((header.height, header.width, 1 if grey else header.components), np.uint8)
    try:
        simplejpeg.decode_jpeg(shorter, "RGB" if pixels.shape[2] == 3 else "GRAY", buffer=pixels)
    except ValueError as error:
        # The rest of the file is found unused only after every row has been written.
        if "extraneous bytes before marker 0xd9" not in str(error):
            return None
    pixels[height:] = 0
    return pixels
