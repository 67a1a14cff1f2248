"""The margins that a container tells players to hide, read without FFmpeg."""

import itertools
import struct
from fractions import Fraction
from typing import BinaryIO, NamedTuple

from keras_stream._util.trees import Array
from keras_stream.media.video.nesting import (
    TO_TRACKS,
    TRACK_TYPE,
    Place,
    Tree,
    matroska_element,
    mp4_box,
)

_TO_FORMATS = (b"mdia", b"minf", b"stbl", b"stsd")
_BEFORE_FORMATS = 8
_FORMAT_FIELDS = 78
_TRACK, _VIDEO = b"\xae", b"\xe0"
_PIXEL_CROPS = (b"\x54\xbb", b"\x54\xaa", b"\x54\xcc", b"\x54\xdd")


class Margins(NamedTuple):
    """In stored pixels, before any rotation."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def inside(self, pixels: Array) -> Array:
        """The part that is shown. As in FFmpeg, margins that do not fit are passed over."""
        height, width = pixels.shape[:2]
        if min(self) < 0 or self.top + self.bottom >= height or self.left + self.right >= width:
            return pixels
        return pixels[self.top : height - self.bottom, self.left : width - self.right]


def of_mp4(file: BinaryIO, track_id: int) -> Margins:
    """What lies around the clean aperture of an MP4 or MOV track."""
    tree = Tree(file, mp4_box)
    for name, track in tree.children(tree.find(tree.whole, b"moov")):
        header = tree.read(tree.find(track, b"tkhd"), 24) if name == b"trak" else b""
        if header and int.from_bytes(header[20:] if header[0] else header[12:16]) == track_id:
            start, end = tree.find(track, *_TO_FORMATS)
            for _, (first, last) in tree.children((start + _BEFORE_FORMATS, end)):
                aperture = tree.read(tree.find((first + _FORMAT_FIELDS, last), b"clap"), 32)
                return _around(aperture, tree.read((first + 24, last), 4))
    return Margins()


def _around(aperture: bytes, size: bytes) -> Margins:
    """An aperture is a width, a height and the offset of its centre, each as a fraction."""
    if len(aperture) < 32 or not all((numbers := struct.unpack(">8i", aperture))[1::2]):
        return Margins()
    width, height, across, down = map(Fraction, numbers[::2], numbers[1::2])

    def margins(whole: int, shown: Fraction, offset: Fraction) -> tuple[int, int]:
        first = (whole - shown) / 2 + offset
        return int(first), whole - int(first + shown)

    whole_width, whole_height = struct.unpack(">HH", size)
    return Margins(*margins(whole_height, height, down), *margins(whole_width, width, across))


def of_matroska(file: BinaryIO, number: int) -> Margins:
    """The `PixelCrop` of the video track that has so many others before it."""
    tree = Tree(file, matroska_element)

    def value(place: Place) -> int:
        return int.from_bytes(tree.read(place, 8))

    tracks = tree.children(tree.find(tree.whole, *TO_TRACKS))
    entries = (place for name, place in tracks if name == _TRACK)
    videos = (place for place in entries if value(tree.find(place, TRACK_TYPE)) == 1)
    track = next(itertools.islice(videos, number, None), (0, 0))
    fields = dict(tree.children(tree.find(track, _VIDEO)))
    return Margins(*(value(fields[name]) if name in fields else 0 for name in _PIXEL_CROPS))
