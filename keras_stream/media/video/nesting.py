"""The nested parts of MP4 and Matroska files, read without FFmpeg."""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

Place = tuple[int, int]
"""Where the content of a box or an element starts and ends."""
_Header = Callable[[bytes], tuple[bytes, int, int | None]]
"""Gives the name, the size of the header, and that of the content unless it is left open."""

_MOST_CHILDREN = 10_000
# Names of Matroska's elements.
TO_TRACKS = (b"\x18\x53\x80\x67", b"\x16\x54\xae\x6b")
TRACK_TYPE = b"\x83"


def mp4_box(head: bytes) -> tuple[bytes, int, int | None]:
    size = int.from_bytes(head[:4])
    if size == 1:
        return head[4:8], 16, int.from_bytes(head[8:16]) - 16
    return head[4:8], 8, size - 8 if size else None


def matroska_element(head: bytes) -> tuple[bytes, int, int | None]:
    name_end = 9 - head[0].bit_length()
    count = 9 - int.from_bytes(head[name_end : name_end + 1]).bit_length()
    open_ended = (1 << 7 * count) - 1
    size = int.from_bytes(head[name_end : name_end + count]) & open_ended
    return head[:name_end], name_end + count, None if size == open_ended else size


class Tree:
    """A file of nested parts, each with a name and a size."""

    def __init__(self, file: BinaryIO, header: _Header) -> None:
        self._file = file
        self._header = header
        self.whole = 0, file.seek(0, os.SEEK_END)

    def read(self, place: Place, most: int) -> bytes:
        self._file.seek(place[0])
        return self._file.read(max(0, min(most, place[1] - place[0])))

    def children(self, place: Place) -> Iterator[tuple[bytes, Place]]:
        at, end = place
        for _ in range(_MOST_CHILDREN):
            if at >= end or not (head := self.read((at, end), 16)):
                return
            name, header_size, size = self._header(head)
            if size is not None and size < 0:
                return
            start = at + header_size
            at = end if size is None else min(end, start + size)
            yield name, (start, at)

    def find(self, place: Place, *names: bytes) -> Place:
        """The first part at the end of this path. It is empty if there is none."""
        for wanted in names:
            place = next((found for name, found in self.children(place) if name == wanted), (0, 0))
        return place


def is_sound_alone(file: BinaryIO) -> bool:
    """True for an MP4 or Matroska file that has a track of sound, and none of video."""
    tree = Tree(file, mp4_box)
    if tree.read((4, 8), 4) == b"ftyp":
        tracks = tree.children(tree.find(tree.whole, b"moov"))
        kinds = {tree.read(tree.find(own, b"mdia", b"hdlr"), 12)[8:] for _, own in tracks}
        return b"soun" in kinds and b"vide" not in kinds
    tree = Tree(file, matroska_element)
    tracks = tree.children(tree.find(tree.whole, *TO_TRACKS))
    kinds = {tree.read(tree.find(own, TRACK_TYPE), 1) for _, own in tracks}
    return b"\2" in kinds and b"\1" not in kinds
