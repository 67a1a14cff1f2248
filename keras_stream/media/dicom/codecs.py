"""Decodes one compressed frame with imagecodecs."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import imagecodecs
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.dicom.header import Layout
from keras_stream.media.dicom.parsing import name_of_uid
from keras_stream.media.image import jpeg, jpeg_damage


class Decoded(NamedTuple):
    """A frame as its codec gives it."""

    samples: Array
    is_rgb: bool = False
    """True if the codec has turned any colours into RGB."""
    bits: int = 32
    """How many the stream has for a sample, where its sign is in the last of those."""


class Codec(NamedTuple):
    """How the frames of one transfer syntax are decoded."""

    decode: Callable[[bytes, Layout], Decoded]
    is_lossy: bool | None
    """`None` if the transfer syntax allows both."""


def _check_size(layout: Layout, rows: int, columns: int, samples: int) -> None:
    """The limit on pixels was held against the header, so the stream must not be larger."""
    if (rows, columns, samples) != layout[:3]:
        raise DataError(
            "the compressed pixels have another size than the DICOM header says. Export the file "
            "again."
        )


def _jpeg(data: bytes, layout: Layout) -> Decoded:
    header = jpeg.read_header(data)
    _check_size(layout, header.height, header.width, header.components)
    if layout.samples == 1 and (pixels := jpeg.decode(data, header, grey=True)) is not None:
        return Decoded(pixels)
    spaces = {}
    if layout.samples == 3:
        # Without a marker, libjpeg would guess the colours. It converts none if lossless.
        start = data[: data.find(header.frame) + 19]
        is_marked = b"JFIF\0" in start or b"\0\x0eAdobe" in start or start[-9::3] == b"RGB"
        if not (is_marked or header.is_lossless):
            stored = "RGB" if layout.colours == "RGB" else "YCbCr"
            spaces = {"colorspace": stored, "outcolorspace": "RGB"}

    def decode(content: bytes) -> Array:
        return np.atleast_3d(imagecodecs.jpeg8_decode(content, **spaces))

    tidy, _ = jpeg_damage.inspect(data, header, decode)
    return Decoded(decode(tidy), not header.is_lossless)


def _jpeg_ls(data: bytes, layout: Layout) -> Decoded:
    at = 2
    while data[at + 1] != 0xF7:
        if data[at + 1] == 0xE8:  # A SPIFF header, whose last segment holds a marker.
            at = data.index(b"\xff\xd8", at) + 2
        else:
            at += 2 + int.from_bytes(data[at + 2 : at + 4])
    bits, rows, columns, samples = struct.unpack_from(">BHHB", data, at + 4)
    _check_size(layout, rows, columns, samples)
    pixels = np.atleast_3d(imagecodecs.jpegls_decode(data))
    return Decoded(pixels if pixels.shape == layout[:3] else np.moveaxis(pixels, 0, 2), bits=bits)


def _jpeg_2000(data: bytes, layout: Layout) -> Decoded:
    """Also of the high-throughput kind. Any JP2 wrapper is dropped, as the header overrules it."""
    stream = data[data.index(b"\xff\x4f\xff\x51") :]
    right, bottom, left, top, samples, depth = struct.unpack_from(">4I16xHB", stream, 8)
    _check_size(layout, bottom - top, right - left, samples)
    coding = stream.index(b"\xff\x52", 42 + 3 * samples)
    pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(stream, numthreads=1))
    is_rgb = bool(stream[coding + 8]) or layout.colours in ("YBR_ICT", "YBR_RCT")
    return Decoded(pixels, is_rgb, (depth & 0x7F) + 1)


def _run_lengths(data: bytes, layout: Layout) -> Decoded:
    """Each byte of each sample is packed as a plane of its own, the highest first."""
    count, *starts = struct.unpack_from("<16I", data)
    width, area = layout.allocated // 8, layout.rows * layout.columns
    _check_size(layout, layout.rows, layout.columns, count / width)
    planes = []
    for start, end in zip(starts[:count], [*starts[1:count], len(data)], strict=True):
        planes.append(np.frombuffer(imagecodecs.packbits_decode(data[start:end]), np.uint8, area))
    pixels = np.stack(planes, axis=1).view(f">u{width}")
    return Decoded(pixels.reshape(layout[:3]))


_CODECS = {
    "4.50": Codec(_jpeg, True),
    "4.51": Codec(_jpeg, True),
    "4.57": Codec(_jpeg, False),
    "4.70": Codec(_jpeg, False),
    "4.80": Codec(_jpeg_ls, False),
    "4.81": Codec(_jpeg_ls, True),
    "4.90": Codec(_jpeg_2000, False),
    "4.91": Codec(_jpeg_2000, None),
    "4.201": Codec(_jpeg_2000, False),
    "4.202": Codec(_jpeg_2000, False),
    "4.203": Codec(_jpeg_2000, None),
    "5": Codec(_run_lengths, False),
}
"""By the end of the UID of the transfer syntax."""


def codec_of(syntax: str) -> Codec:
    if codec := _CODECS.get(syntax.removeprefix("1.2.840.10008.1.2.")):
        return codec
    raise DataError(
        f"the DICOM file is compressed with {name_of_uid(syntax) or 'an unknown transfer syntax'}, "
        "which is not read. Export it without compression, or as JPEG, JPEG-LS, JPEG 2000 or RLE."
    )
