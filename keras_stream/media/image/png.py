"""The chunks of a PNG, and the usual kinds decoded by ISA-L and our kernel as libpng would."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from isal import igzip_lib
from isal.isal_zlib import crc32

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.image import jpeg, kernel

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER = struct.Struct(">IIBB3s")
_CHUNK = struct.Struct(">I4s")
_GREY = 0
_PALETTE = 3
# The channels and the depths of each colour type.
_KINDS = {
    _GREY: (1, (1, 2, 4, 8, 16)),
    2: (3, (8, 16)),
    _PALETTE: (1, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}
_NEEDED = (b"IHDR", b"PLTE", b"tRNS", b"eXIf")
_ANIMATION = (b"acTL", b"fcTL", b"fdAT")
_LARGEST_SIDE = 65535
_LARGEST_NOTE = 1 << 22  # libpng has a limit for chunks other than the pixels.
_LARGEST_WINDOW = 1 << 15


class _Chunks(NamedTuple):
    """The chunks that decoding needs, by name, and the compressed pixels."""

    needed: dict[bytes, bytes]
    stream: bytes | memoryview


def chunks_in(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's name, and where the chunk starts and ends."""
    at = 8
    name = b""
    while name != b"IEND":
        file.seek(at)
        if len(start := file.read(12)) < 12:
            raise DataError("the PNG is truncated or damaged: it has no end.")
        length, name = _CHUNK.unpack_from(start)
        end = at + length + 12
        yield name, at, end
        at = end


def content_of(wanted: bytes, file: BinaryIO, chunks: Iterable[tuple[bytes, int, int]]) -> bytes:
    for name, start, end in chunks:
        if name == wanted:
            file.seek(start + 8)
            return file.read(end - start - 12)
    return b""


def orientation_in(file: BinaryIO, chunks: Iterable[tuple[bytes, int, int]]) -> int:
    return jpeg.exif_orientation(content_of(b"eXIf", file, chunks).removeprefix(b"Exif\0\0"))


def decode(
    data: bytes, max_pixels: int, keep_indices: bool, library: Any
) -> tuple[Array, int] | None:
    """The pixels and their orientation; `None` for a rare kind, or at any sign of damage."""
    if not data.startswith(_START) or (chunks := _read_chunks(data)) is None:
        return None
    width, height, bits, colour_type, methods = _HEADER.unpack(chunks.needed[b"IHDR"])
    channels, depths = _KINDS.get(colour_type, (0, ()))
    if bits not in depths or any(methods):  # The last method is interlacing.
        return None
    if not 0 < height * width <= max_pixels or max(height, width) > _LARGEST_SIDE:
        return None
    palette, alphas = chunks.needed.get(b"PLTE"), chunks.needed.get(b"tRNS")
    if colour_type != _PALETTE and (palette, alphas) != (None, None):
        return None
    rows = _inflate(chunks.stream, height * (1 + (width * channels * bits + 7) // 8))
    if rows is None:
        return None
    pixels = kernel.unfilter(rows, (height, width, channels), bits, library)
    if pixels is None:
        return None
    if colour_type == _PALETTE:
        if not _suits(palette or b"", alphas, bits, pixels):
            return None
        if not keep_indices:
            pixels = kernel.coloured(pixels, palette or b"", alphas, library)
    elif bits < 8 and not keep_indices:
        pixels *= 255 // ((1 << bits) - 1)
    exif = chunks.needed.get(b"eXIf")
    return pixels, jpeg.exif_orientation(exif.removeprefix(b"Exif\0\0")) if exif else 1


def _read_chunks(data: bytes) -> _Chunks | None:
    """`None` unless every chunk has its right checksum and stands where it should."""
    view = memoryview(data)
    needed: dict[bytes, bytes] = {}
    parts: list[memoryview] = []
    at, last = 8, b""
    while at + 12 <= len(data):
        length, name = _CHUNK.unpack_from(data, at)
        end = at + 8 + length
        if end + 4 > len(data) or crc32(view[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            return None
        if name == b"IDAT":
            if parts and last != name:
                return None
            parts.append(view[at + 8 : end])
        elif name == b"IEND":
            stream = parts[0] if len(parts) == 1 else b"".join(parts)
            return None if length else _Chunks(needed, stream)
        elif length > _LARGEST_NOTE:
            return None
        elif name in _NEEDED:
            is_late = (parts and name != b"eXIf") or (name == b"PLTE" and b"tRNS" in needed)
            if is_late or name in needed:
                return None
            needed[name] = data[at + 8 : end]
        elif not _may_be_skipped(name):
            return None
        at, last = end + 4, name
    return None


def _may_be_skipped(name: bytes) -> bool:
    """The case of the letters says that a chunk is optional, and of this version of PNG."""
    return name.isalpha() and name[:1].islower() and name[2:3].isupper() and name not in _ANIMATION


def _inflate(stream: bytes | memoryview, size: int) -> bytes | None:
    """Exactly `size` bytes that match the stream's own checksum."""
    window = 256 << (stream[0] >> 4) if stream else 0
    if not min(size, _LARGEST_WINDOW) <= window <= _LARGEST_WINDOW:
        return None  # Only zlib holds a stream to the window that it declares.
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        rows: bytes = inflater.decompress(stream, size + 1)
    except igzip_lib.IsalError:
        return None
    return rows if inflater.eof and len(rows) == size and not inflater.unused_data else None


def _suits(palette: bytes, alphas: bytes | None, bits: int, indices: Array) -> bool:
    """Whether the palette is as the standard wants it, with a colour for each index."""
    colours, rest = divmod(len(palette), 3)
    if rest or colours > 1 << bits or not (alphas is None or 0 < len(alphas) <= colours):
        return False
    return colours == 1 << bits or int(indices.max()) < colours
