"""GZIP and ZLIB streams. Ours are made of blocks that can each be inflated alone."""

import copy
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from isal import isal_zlib

from keras_stream.errors import DataError
from keras_stream.formats.tfrecord import starts_record

COMPRESSIONS = (None, "GZIP", "ZLIB")
WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
CHUNK = 1 << 22
BLOCK_END = b"\0\0\xff\xff"
"""What a full flush writes."""
BLOCK_BYTES = 1 << 14
OUR_HEADERS = {"GZIP": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "ZLIB": b"\x78\x9c"}
INFLATE_ERRORS = (zlib.error, isal_zlib.error)


def detect_compression(head: bytes) -> str | None:
    """A valid length checksum comes first: a plain record's length can look like either header."""
    if starts_record(head) or len(head) < 2:
        return None
    if head.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    is_zlib = head[0] & 0x8F == 8 and not int.from_bytes(head[:2]) % 31
    return "ZLIB" if is_zlib and head[4:8] != bytes(4) else None


class Inflater:
    """Reads a compressed stream from front to back, through any number of members."""

    def __init__(self, compression: str, copyable: bool = False) -> None:
        self.consumed = 0
        self.produced = 0
        self._window_bits = WINDOW_BITS[compression]
        self._library: Any = zlib if copyable else isal_zlib
        self._state = self._library.decompressobj(self._window_bits)

    def copy(self) -> "Inflater":
        twin = copy.copy(self)
        twin._state = self._state.copy()
        return twin

    def read(self, file: BinaryIO, most: int) -> bytes:
        """Return up to `most` bytes, or none at the end. `file` may have been moved meanwhile."""
        while True:
            file.seek(self.consumed)
            data = file.read(max(1 << 12, most // 8))
            if self._state.eof:
                if not data.strip(b"\0"):
                    return b""
                self._state = self._library.decompressobj(self._window_bits)
            try:
                out: bytes = self._state.decompress(data, most)
            except INFLATE_ERRORS as error:
                raise DataError(f"the compressed data is damaged ({error})") from None
            left = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            self.consumed += len(data) - len(left)
            self.produced += len(out)
            if out:
                return out
            if not data and not self._state.eof:
                raise DataError("the file is cut off: its compressed data does not end")


def inflate_block(block: bytes, size: int) -> bytes:
    """Inflate the first `size` bytes of one of our blocks."""
    try:
        return bytes(isal_zlib.decompressobj(-15).decompress(block, size))
    except INFLATE_ERRORS as error:
        raise DataError(f"the compressed data is damaged ({error})") from None


def pieces_up_to_block_ends(file: BinaryIO) -> Iterator[bytes]:
    """Cut the rest of a file after each `BLOCK_END`, which can also occur by chance."""
    rest = b""
    while chunk := file.read(CHUNK):
        *whole, rest = (rest + chunk).split(BLOCK_END)
        yield from (piece + BLOCK_END for piece in whole)
        if len(rest) > CHUNK:
            yield rest[:-3]
            rest = rest[-3:]
    yield rest


class BlockDeflater:
    """Makes one ordinary stream with a full flush after every `BLOCK_BYTES` of whole records."""

    def __init__(self, compression: str) -> None:
        self._gzip = compression == "GZIP"
        self.header = OUR_HEADERS[compression]
        self._state = zlib.compressobj(6, zlib.DEFLATED, -15)
        self._checksum = 0 if self._gzip else 1
        self._total = 0
        self._pending = 0

    def add(self, record: bytes) -> bytes:
        self._checksum = (zlib.crc32 if self._gzip else zlib.adler32)(record, self._checksum)
        self._total += len(record)
        self._pending += len(record)
        out = self._state.compress(record)
        return out + self._end_block() if self._pending >= BLOCK_BYTES else out

    def finish(self) -> bytes:
        out = (self._end_block() if self._pending else b"") + self._state.flush()
        if self._gzip:
            return out + struct.pack("<II", self._checksum, self._total & 0xFFFFFFFF)
        return out + struct.pack(">I", self._checksum)

    def _end_block(self) -> bytes:
        self._pending = 0
        return self._state.flush(zlib.Z_FULL_FLUSH)
