"""Ogg and FLAC files: the streams that they hold, and how long each really is."""

import itertools
import re
import struct
from collections.abc import Callable, Iterator

from keras_stream.errors import DataError
from keras_stream.media.audio.containers import Span, Stream, cut

# Up to this size, a file is searched whole for further streams. A larger one is probed first.
_MOST_SEARCHED = 16 << 20
_END_BYTES = 1 << 18
_PROBE_BYTES = 1 << 15

_Counters = Callable[[bytes], Iterator[tuple[int, ...]]]
"""Gives the numbers that rise throughout a stream, for each frame or page in some of its bytes."""


def _is_one_stream(file: Span, start: re.Pattern[bytes], counters: _Counters) -> bool:
    """Whether no stream starts near an end, and the numbering never goes back in between.

    The probes close up towards the ends, so that a short stream beside a long one gets its share.
    """
    tail = file.at(max(0, file.size - _END_BYTES), _END_BYTES)
    if start.search(file.at(0, _END_BYTES), 1) or start.search(tail, 1):
        return False
    places, distance = set(), file.size // 2
    while distance > _END_BYTES // 2:
        places |= {distance, file.size - distance}
        distance = distance * 3 // 4
    found: list[tuple[int, ...]] = []
    for place in sorted(places):
        blocks = (file.at(place, size) for size in (_PROBE_BYTES, _END_BYTES))
        found += itertools.islice(itertools.chain.from_iterable(map(counters, blocks)), 1)
    return all(list(numbers) == sorted(numbers) for numbers in zip(*found, strict=True))


def _joined(
    file: Span, start: re.Pattern[bytes], counters: _Counters, ends_fit: bool
) -> list[Span]:
    """Cut the file wherever a stream starts."""
    if file.size > _MOST_SEARCHED and ends_fit and _is_one_stream(file, start, counters):
        return [file]
    content = file.at(0, file.size)
    starts = [0, *(found.start() for found in start.finditer(content, 1)), file.size]
    return [file.part(first, end - first) for first, end in itertools.pairwise(starts)]


_PAGE = re.compile(rb"OggS\0[\0-\x07]")
_OGG_START = re.compile(rb"(?s)OggS\0\x02.{20}\x01.(\x01vorbis|OpusHead)")
_PAGE_HEADER = 27
_LARGEST_PAGE = 65307
_LAST_PAGE = 4


def ogg_streams(file: Span) -> Iterator[Stream]:
    ends_fit = _last_pages(file)[-1][14:18] == file.at(14, 4)
    for span in _joined(file, _OGG_START, _page_counters, ends_fit):
        pages = _last_pages(span)
        positions = [int.from_bytes(page[6:14], "little", signed=True) for page in pages]
        before, end = [0, *positions][-2:]
        doubt = "" if pages[-1][5] & _LAST_PAGE else "its last page is not marked as the last"
        yield Stream(span, doubt=doubt, last_page=end - before)


def _page_counters(content: bytes) -> Iterator[tuple[int, int, int]]:
    for found in _PAGE.finditer(content, 0, len(content) - _PAGE_HEADER):
        position, serial, number = struct.unpack_from("<qII", content, found.end())
        if position >= 0:  # A page on which no packet ends has none.
            yield position, serial, number


def _last_pages(file: Span) -> list[bytes]:
    """The headers of the last two pages of an Ogg file."""
    tail = file.at(max(0, file.size - 2 * _LARGEST_PAGE), 2 * _LARGEST_PAGE)
    if starts := [found.start() for found in _PAGE.finditer(tail)]:
        page = tail[starts[-1] :]
        table_end = _PAGE_HEADER + int.from_bytes(page[_PAGE_HEADER - 1 : _PAGE_HEADER])
        size = table_end + sum(page[_PAGE_HEADER:table_end])
        if size == len(page) or (size < len(page) and not b"OggS\0".startswith(page[size:])):
            return [tail[start : start + _PAGE_HEADER] for start in starts[-2:]]
    raise DataError("the Ogg file is truncated: it ends in the middle of a page.")


_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_FLAC_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_LENGTH_AT = 21
_LENGTH_BITS = (1 << 36) - 1


def flac_streams(file: Span) -> Iterator[Stream]:
    first_length = int.from_bytes(file.at(_LENGTH_AT, 5)) & _LENGTH_BITS
    usual_size = int.from_bytes(file.at(10, 2))

    def counters(content: bytes) -> Iterator[tuple[int, int]]:
        """Sound may look like a header, so a frame counts only if the next one follows it."""
        ends = set()
        for sync in _FLAC_SYNC.finditer(content, 0, len(content) - 16):
            if frame := _flac_frame(content[sync.start() : sync.start() + 16], usual_size):
                if frame[0] in ends:
                    yield frame
                ends.add(frame[1])

    is_long = file.size > _MOST_SEARCHED
    ends_fit = is_long and first_length in (0, _flac_length(file, first_length))
    for span in _joined(file, _FLAC_START, counters, ends_fit):
        field = int.from_bytes(span.at(_LENGTH_AT, 5))
        stated = field & _LENGTH_BITS
        real = _flac_length(span, stated)
        if real < stated or not real:
            raise cut("FLAC file", stated, real, "samples")
        yield Stream(span.patched(_LENGTH_AT, (field - stated + (real & _LENGTH_BITS)).to_bytes(5)))


def _flac_length(file: Span, stated: int) -> int:
    """The number of samples from the start of the first frame to the end of the last."""
    at = 4
    is_last = False
    while not is_last and len(block := file.at(at, 4)) == 4:
        is_last = block[0] > 127
        at += 4 + int.from_bytes(block[1:])
    header = file.at(at, 16).ljust(16)
    usual = int.from_bytes(file.at(10, 2))
    first = _flac_frame(header, usual)
    if first is None:
        return stated if at + 16 < file.size else 0
    tail_size = 2 * (int.from_bytes(file.at(15, 3)) or 1 << 19) + (1 << 12)
    tail = file.at(max(at, file.size - tail_size), tail_size)
    end = len(tail)
    while (end := tail.rfind(header[:2], 0, end)) >= 0:
        other = tail[end : end + 16].ljust(16)
        is_alike = other[2] & 15 == header[2] & 15 and other[3] & 15 == header[3] & 15
        if is_alike and (frame := _flac_frame(other, usual)):
            return frame[1] - first[0]
    return stated


def _flac_frame(header: bytes, usual_size: int) -> tuple[int, int] | None:
    """The samples that a frame spans, if this is the header of one."""
    if header[:2] not in (b"\xff\xf8", b"\xff\xf9") or header[2] < 16:
        return None
    size_code, rate_code = divmod(header[2], 16)
    width = max(1, 8 - (header[4] ^ 0xFF).bit_length())  # The number is coded like UTF-8.
    number = header[4] & (0xFF >> width)
    for byte in header[5 : 4 + width]:
        number = (number << 6) | (byte & 63)
    at = 4 + width
    if size_code == 1:
        size = 192
    elif size_code < 6:
        size = 144 << size_code
    elif size_code < 8:  # The size follows, in one byte or two.
        size_end = at + size_code - 5
        size = int.from_bytes(header[at:size_end]) + 1
        at = size_end
    else:
        size = 1 << size_code
    at += {12: 1, 13: 2, 14: 2}.get(rate_code, 0)  # So may the rate.
    if _crc8(header[: at + 1]):
        return None
    start = number if header[1] & 1 else number * usual_size
    return start, start + size


def _crc8(content: bytes) -> int:
    """FLAC's checksum of a frame header. It is 0 for content that ends with its own."""
    checksum = 0
    for byte in content:
        checksum ^= byte
        for _ in range(8):
            checksum <<= 1
            if checksum & 0x100:
                checksum ^= 0x107
    return checksum
