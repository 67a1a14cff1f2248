"""The bytes of a shard: records framed by their length and checksums, plain or compressed."""

import copy
import itertools
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google_crc32c import value as crc32c
from isal import isal_zlib

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.formats.tfrecord.messages import Bytes

HEADER, FOOTER = 12, 4
MAX_RECORD_BYTES = 2**31 - 1  # The limit of protocol buffers.
_HEADER = struct.Struct("<QI")
_MASK_DELTA = 0xA282EAD8
_BAD_LENGTH = "the checksum of its length is wrong, so the file is damaged here"
_BAD_CONTENT = "its checksum is wrong, so a byte in it has changed"


def masked_crc(data: bytes | Array) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def masked(crcs: list[int] | Array) -> Array:
    values = np.asarray(crcs, np.uint32)
    return (values >> 15 | values << 17) + np.uint32(_MASK_DELTA)


def frame(record: bytes) -> list[bytes]:
    length = struct.pack("<Q", len(record))
    return [
        length + struct.pack("<I", masked_crc(length)),
        record,
        struct.pack("<I", masked_crc(record)),
    ]


def starts_record(data: Bytes, at: int = 0) -> bool:
    if len(data) < at + HEADER:
        return False
    return bool(_HEADER.unpack_from(data, at)[1] == masked_crc(bytes(data[at : at + 8])))


def unframe(framed: Bytes, check_crc: bool) -> memoryview:
    """The content of exactly one record."""
    size = len(framed) - HEADER - FOOTER
    if (
        size < 0
        or _HEADER.unpack_from(framed)[0] != size
        or (check_crc and not starts_record(framed))
    ):
        raise DataError("its length is not what it was when the file was indexed")
    if check_crc:
        content = np.frombuffer(framed, np.uint8, size, HEADER)
        if masked_crc(content) != int.from_bytes(framed[-FOOTER:], "little"):
            raise DataError(_BAD_CONTENT)
    return memoryview(framed)[HEADER:-FOOTER]


def intact(buffer: bytes, starts: Array, ends: Array, check_crc: bool) -> Array:
    """Which framed records of a buffer have the right length and checksums."""
    words = np.ndarray((len(buffer) - 3,), "<u4", buffer, strides=(1,))
    sizes = ends - starts - (HEADER + FOOTER)
    good: Array = (words[starts] == sizes) & (words[starts + 4] == 0)
    if check_crc:
        spans = zip((starts + HEADER).tolist(), (ends - FOOTER).tolist(), strict=True)
        good &= masked([crc32c(buffer[a:b]) for a, b in spans]) == words[ends - FOOTER]
        good &= _length_crcs(sizes) == words[starts + 8]
    return good


# A CRC is linear, so that of a length is an exclusive-or of one table entry per half.
def _half_table(shift: int) -> Array:
    zero = crc32c(bytes(8))
    table = np.array([0 if shift else zero], np.uint32)
    for bit in range(shift, shift + 16):
        table = np.concatenate(
            [table, table ^ np.uint32(crc32c(struct.pack("<Q", 1 << bit)) ^ zero)]
        )
    return table


_LOW, _HIGH = _half_table(0), _half_table(16)


def _length_crcs(sizes: Array) -> Array:
    return masked(_LOW[sizes & 0xFFFF] ^ _HIGH[sizes >> 16 & 0xFFFF])


class RecordRun(NamedTuple):
    """Consecutive records in `buffer`, which starts at `offset` in the stream."""

    offset: int
    buffer: bytes
    bounds: Array
    """Where each record starts, and where the last one ends."""


class Damage(NamedTuple):
    """A stretch of the stream that is no record."""

    offset: int
    reason: str
    is_cut_off: bool = False
    """True if the stream ends within a record."""


def split_records(
    chunks: Iterable[bytes], check_crc: bool, least_run: Callable[[], int] = lambda: 0
) -> Iterator[RecordRun | Damage]:
    """Find every intact record of a stream, holding only the largest, or `least_run()` bytes."""
    buffer, offset, wanted, lost = b"", 0, HEADER, False
    waiting: list[bytes] = []
    have = 0
    for chunk in itertools.chain(chunks, [None]):
        if chunk is not None:
            waiting.append(chunk)
            have += len(chunk)
            if len(buffer) + have < max(wanted, least_run()):
                continue
        buffer, waiting, have, at = b"".join([buffer, *waiting]), [], 0, 0
        while True:
            if lost:
                at, lost = _next_header(buffer, at)
                if lost:
                    wanted = HEADER
                    break
            bounds, wanted = _walk(buffer, at, check_crc)
            yield from _checked(RecordRun(offset, buffer, bounds), check_crc)
            at = int(bounds[-1])
            if wanted:
                break
            yield Damage(offset + at, _BAD_LENGTH)
            at, lost = at + 1, True
        buffer, offset = buffer[at:], offset + at
    if buffer and not lost:
        needs = f"{wanted:,} bytes" if wanted > HEADER else f"a {HEADER}-byte header"
        reason = f"the file is cut off: the record needs {needs}, and {len(buffer):,} are left"
        yield Damage(offset, reason, is_cut_off=True)


def _walk(buffer: bytes, at: int, check_crc: bool) -> tuple[Array, int]:
    """Follow the lengths. Also returns the bytes that the next record needs, or 0 if it is bad."""
    starts, end, unpack = [at], len(buffer), _HEADER.unpack_from
    while at + HEADER <= end and (at := at + unpack(buffer, at)[0] + HEADER + FOOTER) <= end:
        starts.append(at)
    bounds = np.array(starts, np.int64)
    if check_crc and len(starts) > 1:
        words = np.ndarray((end - 3,), "<u4", buffer, strides=(1,))
        wrong = _length_crcs(np.diff(bounds) - HEADER - FOOTER) != words[bounds[:-1] + 8]
        if wrong.any():
            return bounds[: wrong.argmax() + 1], 0
    if starts[-1] + HEADER > end:
        return bounds, HEADER
    size = unpack(buffer, starts[-1])[0]
    trusted = size <= MAX_RECORD_BYTES and (not check_crc or starts_record(buffer, starts[-1]))
    return bounds, size + HEADER + FOOTER if trusted else 0


def _checked(run: RecordRun, check_crc: bool) -> Iterator[RecordRun | Damage]:
    bounds, first = run.bounds, 0
    if len(bounds) < 2:
        return
    bad = np.flatnonzero(~intact(run.buffer, bounds[:-1], bounds[1:], check_crc)).tolist()
    for last in [*bad, len(bounds) - 1]:
        if last > first:
            yield run._replace(bounds=bounds[first : last + 1])
        if last < len(bounds) - 1:
            yield Damage(run.offset + int(bounds[last]), _BAD_CONTENT)
        first = last + 1


def _next_header(buffer: bytes, at: int) -> tuple[int, bool]:
    """Search for a length with the right checksum. Gives where to go on, and if still lost."""
    last = len(buffer) - HEADER
    while at <= last:
        count = min(last - at + 1, 1 << 16)
        words = np.ndarray((count + 8,), "<u4", buffer, at, strides=(1,))
        found = (words[4:-4] == 0) & (_length_crcs(words[:-8]) == words[8:])
        if found.any():
            return at + int(found.argmax()), False
        at += count
    return at, True


COMPRESSIONS = (None, "GZIP", "ZLIB")
WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
CHUNK = 1 << 22
BLOCK_END = b"\0\0\xff\xff"
"""What a full flush writes."""
BLOCK_BYTES = 1 << 14
OUR_HEADERS = {"GZIP": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "ZLIB": b"\x78\x9c"}
INFLATE_ERRORS = (zlib.error, isal_zlib.error)


def detect_compression(head: bytes) -> str | None:
    """The compression of a shard that starts with these bytes."""
    # A valid length checksum comes first: a plain record's length can look like either header.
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
