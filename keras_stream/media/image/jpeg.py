"""Reads the header of a JPEG, and decodes the usual kinds with libjpeg-turbo."""

import struct
from typing import NamedTuple

import simplejpeg

from keras_stream._util.trees import Array
from keras_stream.errors import DataError

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_FRAME = struct.Struct(">BHHB")


class JpegHeader(NamedTuple):
    """The frame header, with the EXIF orientation that comes before it."""

    bits: int
    height: int
    width: int
    components: int
    orientation: int
    frame: bytes
    """The start of the frame's segment, whose marker says how the pixels are coded."""

    @property
    def is_sequential(self) -> bool:
        return self.frame[1] & 3 < 2

    @property
    def is_progressive(self) -> bool:
        return self.frame[1] & 3 == 2

    @property
    def is_lossless(self) -> bool:
        return self.frame[1] & 3 == 3

    @property
    def is_arithmetic(self) -> bool:
        return self.frame[1] > 0xC8


def read_header(data: bytes) -> JpegHeader:
    at = 2
    orientation = 0
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 9:
        marker = data[at + 1]
        if marker in _FRAME_MARKERS:
            bits, height, width, components = _FRAME.unpack_from(data, at + 4)
            return JpegHeader(bits, height, width, components, orientation or 1, data[at : at + 5])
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


def decode(
    data: bytes, header: JpegHeader, grey: bool, reduction: int = 1, strict: bool = True
) -> Array | None:
    """Decode at 1/`reduction` size; `None` for a rare kind, or if libjpeg has any complaint."""
    if header.bits != 8 or header.components == 4:
        return None
    if header.is_lossless:  # libjpeg cannot scale these, and would write past the smaller image.
        reduction, grey = 1, False
    least_height = least_width = 0
    if reduction > 1:
        least_height = -(-header.height // reduction)
        least_width = -(-header.width // reduction)
    try:
        pixels: Array = simplejpeg.decode_jpeg(
            data,
            "GRAY" if grey or header.components == 1 else "RGB",
            min_height=least_height,
            min_width=least_width,
            strict=strict,
        )
    except ValueError:
        return None
    return pixels
