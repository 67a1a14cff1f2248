"""Tells from its container that a file is cut short, or is several of which only one is read.

A decoder takes either for a shorter clip.
"""

import os
import re
import struct
from typing import BinaryIO

from keras_stream.media.video.nesting import matroska_element, mp4_box

CUT = "cut short"
JOINED = "several files end to end, in a format that cannot be joined so"

_MP4_STARTS = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
MATROSKA = b"\x1a\x45\xdf\xa3"
_ASF = b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
# The object that holds the file's size, and a flag if it is a broadcast and so has none.
_ASF_PROPERTIES = re.compile(rb"(?s)\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8}).{40}(.)")
_FLV_SIZE = re.compile(rb"(?s)\0\x08filesize\0(.{8})")
# Each size of a transport stream's packets, and where in them the mark is.
_TS_PACKETS = {188: 0, 192: 4, 204: 0}
_TS_MARKS = b"G" * 4
_HEAD_BYTES = 1024


def sniff(head: bytes) -> bool:
    is_mp4 = head[4:8] == b"ftyp" and head[8:11] in (b"iso", b"mp4", b"qt ", b"avc", b"M4V")
    return is_mp4 or head.startswith(MATROSKA) or head[8:12] == b"AVI "


def flaw(file: BinaryIO, drops_frames: bool = False) -> str:
    """`CUT` or `JOINED`, to follow "the file is". It is empty if neither shows.

    `drops_frames` says that FFmpeg leaves some out, as it does where MP4 fragments go back in time.
    """
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    if head[4:8] in _MP4_STARTS:
        return _flaw_of_boxes(file, size, drops_frames)
    if head.startswith(b"GIF8"):
        return _flaw_of_blocks(file, size)
    if head.startswith(b"FLV\1"):
        return _flaw_of_tags(file, head, size)
    if head.startswith(MATROSKA):
        return CUT if _has_cut_element(file, size) else ""
    if head[8:12] == b"AVI ":  # A writer that cannot seek leaves the size open.
        return CUT if size < int.from_bytes(head[4:8], "little") + 8 < 1 << 32 else ""
    if head.startswith(_ASF):
        return _flaw_of_asf(file, head, size)
    for length, mark in _TS_PACKETS.items():
        if head[mark::length].startswith(_TS_MARKS):
            return CUT if size % length else ""
    return ""


def _flaw_of_asf(file: BinaryIO, head: bytes, size: int) -> str:
    found = _ASF_PROPERTIES.search(head)
    if found is None or found[2][0] & 1 or not (stated := int.from_bytes(found[1], "little")):
        return ""
    if size < stated:
        return CUT
    file.seek(stated)
    return JOINED if file.read(len(_ASF)) == _ASF else ""


def _flaw_of_boxes(file: BinaryIO, size: int, drops_frames: bool) -> str:
    """Goes through an MP4, for a box of frames or their index that ends after the file does."""
    at = starts = 0
    is_fragmented = False
    while at + 8 <= size:
        file.seek(at)
        name, header_size, length = mp4_box(file.read(16))
        # It runs to the end, or is a camera's trailer.
        if length is None or header_size + length < 8 or not name.isalnum():
            break
        at += header_size + length
        if at > size and name in (b"mdat", b"moov", b"moof"):
            return CUT
        starts += name == b"ftyp"
        is_fragmented |= name == b"moof"
    return JOINED if starts > 1 and (drops_frames or not is_fragmented) else ""


def _flaw_of_tags(file: BinaryIO, start: bytes, size: int) -> str:
    """Goes through an FLV, in which the size of each tag also follows it. The last may lack it."""
    if (stated := _FLV_SIZE.search(start)) and size + 4 < struct.unpack(">d", stated[1])[0]:
        return CUT
    file.seek(5)
    at = int.from_bytes(file.read(4)) + 4
    while at < size:
        file.seek(at)
        head = file.read(4)
        if head == b"FLV\1":
            return JOINED
        if head[0] & 31 not in (8, 9, 18):  # Sound, a frame, or a description.
            return ""
        at += 11 + int.from_bytes(head[1:]) + 4
    return CUT if at > size + 4 else ""


def _flaw_of_blocks(file: BinaryIO, size: int) -> str:
    """Goes through a GIF. Many lack the byte that ends the file, or have others after it."""

    def palette_bytes(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags >= b"\x80" else 0

    file.seek(10)
    at = 13 + palette_bytes(file.read(1))
    while at < size:
        file.seek(at)
        head = file.read(10)
        if head[:1] == b"!":
            at += 2
        elif head[:1] == b",":
            at += 11 + palette_bytes(head[9:])
        else:
            return JOINED if head.startswith(b";GIF8") else ""
        file.seek(at)
        while (length := file.read(1)) != b"\0":
            if not length:
                return CUT
            at += 1 + len(file.read(length[0]))
        at += 1
    return CUT if at > size else ""


def _has_cut_element(file: BinaryIO, size: int) -> bool:
    """True if an element of a Matroska file ends after the file does."""
    at = 0
    while at < size:
        file.seek(at)
        head = file.read(12)
        id_bytes = 9 - head[0].bit_length()
        if id_bytes > 4:
            return False
        if len(head) <= id_bytes:
            return True
        _, header_size, length = matroska_element(head)
        at += header_size + (length or 0)  # One of open length, as in a live recording, is entered.
    return at > size
