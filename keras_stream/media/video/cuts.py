"""Tells from its container that a file is cut short, which a decoder takes for a shorter clip."""

import os
from typing import BinaryIO

_MP4_STARTS = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_TS_SYNC = b"\x47"
_TS_PACKET = 188


def sniff(head: bytes) -> bool:
    is_mp4 = head[4:8] == b"ftyp" and head[8:11] in (b"iso", b"mp4", b"qt ", b"avc", b"M4V")
    return is_mp4 or head.startswith(_MATROSKA) or head[8:12] == b"AVI "


def is_cut(file: BinaryIO) -> bool:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(2 * _TS_PACKET)
    if head[4:8] in _MP4_STARTS:
        return _has_cut_box(file, size)
    if head.startswith(_MATROSKA):
        return _has_cut_element(file, size)
    if head[8:12] == b"AVI ":  # A writer that cannot seek leaves the size open.
        return size < int.from_bytes(head[4:8], "little") + 8 < 1 << 32
    return head[::_TS_PACKET] == 2 * _TS_SYNC and size % _TS_PACKET != 0


def _has_cut_box(file: BinaryIO, size: int) -> bool:
    """True if a box of an MP4 that holds frames or their index ends after the file does."""
    at = 0
    while at + 8 <= size:
        file.seek(at)
        head = file.read(16)
        length = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        if length < 8 or not head[4:8].isalnum():  # It runs to the end, or is a camera's trailer.
            return False
        at += length
        if at > size:
            return head[4:8] in (b"mdat", b"moov", b"moof")
    return False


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
        count = 9 - head[id_bytes].bit_length()
        open_ended = (1 << 7 * count) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + count]) & open_ended
        at += id_bytes + count
        if length != open_ended:  # One of open length, as a live recording has, is entered.
            at += length
    return at > size
