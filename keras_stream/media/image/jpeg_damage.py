"""Tells a JPEG that is only odd from one that has lost pixels.

libjpeg reports only its first complaint. So what is known to be harmless is taken out of the
file, and whatever libjpeg then still finds counts as damage.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np
import simplejpeg

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.image.jpeg import JpegHeader

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_JFIF = 0xE0
_ADOBE = 0xEE
_SCAN = 0xDA
_END = 0xD9
_COMMENT = 0xFE
_LEFTOVER = re.compile(r"(\d+) extraneous bytes")
_UNSUPPORTED = re.compile(r"subsampling|color conversion")
# Some cameras leave a few bytes after the pixels. Damage leaves hundreds, but may leave few.
_MOST_STRAY_BYTES = 16


def inspect(
    data: bytes, header: JpegHeader, decode_leniently: Callable[[bytes], Array]
) -> tuple[bytes, str | None]:
    """The file without oddities, and any doubt; `None` if it is not known. Raises for damage."""
    tidy, doubt = _tidied(data, header)
    complaint = _complaint(tidy, header)
    if _UNSUPPORTED.search(complaint):
        _check_not_cut(tidy, header, decode_leniently)
        return tidy, doubt or None
    if leftover := _LEFTOVER.search(complaint):
        padded = tidy[:-2].rstrip(tidy[-3:-2])  # The pixels themselves may end in such bytes.
        for unpadded in (tidy[: len(padded) + kept] + tidy[-2:] for kept in (0, 3)):
            if len(unpadded) < len(tidy) and not _complaint(unpadded, header):
                return unpadded, doubt
        if int(leftover[1]) <= _MOST_STRAY_BYTES:
            return tidy, complaint
    if complaint:
        raise DataError(f"the JPEG is truncated or damaged ({complaint}).")
    return tidy, doubt


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker, with where its segment starts and ends."""
    at = 2
    marker = 0
    while marker != _END and (found := _MARKER.search(data, at)):
        start = found.start()
        marker = found[0][1]
        at = start + 2
        if marker != _END:
            at += int.from_bytes(data[start + 2 : start + 4])
        yield marker, start, at


def _tidied(data: bytes, header: JpegHeader) -> tuple[bytes, str]:
    """The file without what is known to be harmless, and any doubt about its header."""
    segments = list(_segments(data))
    scans = [data[start:end] for marker, start, end in segments if marker == _SCAN]
    if not scans:
        raise DataError("the JPEG is truncated or damaged: it ends before its pixels.")
    parts = [data[:2]]
    done = 2
    doubt = ""
    for marker, start, end in segments:
        if data[done:start].strip(b"\0\xff"):
            doubt = f"its header has {start - done:,} stray bytes"
        segment = data[start:end]
        done = end
        if marker == _JFIF and segment[4:9] == b"JFIF\0":
            parts.append(segment[:9] + b"\1\1" + segment[11:])
        elif marker == _ADOBE and segment[4:9] == b"Adobe" and any(segment[15:16]):
            transform = b"\2" if header.components == 4 else b"\1"  # What libjpeg assumes.
            parts.append(segment[:15] + transform + segment[16:])
        elif marker == _SCAN:
            parts.append(segment[:-3] + b"\0\x3f\0" if header.is_sequential else segment)
            break
        elif marker == _ADOBE or not (_JFIF <= marker < _ADOBE + 2 or marker == _COMMENT):
            parts.append(segment)
    last, stop, _ = segments[-1]
    if last != _END and not _is_complete(scans, header):
        raise DataError("the JPEG is truncated: it has no end marker, and may lack detail.")
    pixels = data[done : stop if last == _END else None]
    return b"".join([*parts, pixels, b"\xff\xd9"]), doubt


def _is_complete(scans: list[bytes], header: JpegHeader) -> bool:
    """True if the scans cover every coefficient of every component.

    A decoder notices a cut within a Huffman-coded scan, but not one between two scans.
    """
    done: set[tuple[int, int]] = set()
    for scan in scans:
        if len(scan) < 10:
            continue
        first, last, bits = scan[-3:] if header.is_progressive else (0, 63, 0)
        if not bits & 15:
            done.update((part, at) for part in scan[5:-3:2] for at in range(first, last + 1))
    return len(done) == 64 * header.components and not header.is_arithmetic


def _complaint(tidy: bytes, header: JpegHeader) -> str:
    """What libjpeg says against the file; empty if it decodes without a word."""
    if header.bits != 8:  # The codes are alike at any depth, and the pixels are not used.
        tidy = tidy.replace(header.frame[:5], header.frame[:4] + b"\x08", 1)
    space = {1: "GRAY", 4: "CMYK"}.get(header.components, "RGB")
    try:
        simplejpeg.decode_jpeg(tidy, space, fastdct=True, fastupsample=True)
    except ValueError as error:
        return str(error)
    return ""


def _check_not_cut(tidy: bytes, header: JpegHeader, decode: Callable[[bytes], Array]) -> None:
    """Raise if more data would change a pixel. This serves a decoder that never complains."""
    longer = tidy[:-2] + b"\x55" * 32 + tidy[-2:]
    if not (header.is_arithmetic or np.array_equal(decode(longer), decode(tidy))):
        raise DataError("the JPEG is truncated or damaged: its data ends before its pixels do.")
