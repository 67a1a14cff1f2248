"""Counts the frames of an MP3, whose length is otherwise an estimate from its size."""

import functools
import io
import re
from typing import NamedTuple

from keras_stream.errors import DataError
from keras_stream.media.audio.containers import Span, Stream, cut, tag_size

_RATES = (44100, 48000, 32000)
_LOW_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# By whether it is MPEG-1, and by layer.
_KILOBITS = {
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW_KILOBITS,
    (False, 3): _LOW_KILOBITS,
}
# By whether it is MPEG-1, and by whether it is mono.
_SIDE_BYTES = {(True, True): 17, (True, False): 32, (False, True): 9, (False, False): 17}
_SYNC = re.compile(rb"\xff[\xe2-\xff]")
_HEAD_BYTES = 1 << 14
_TAG_OR_PADDING = re.compile(rb"\0*(ID3|TAG|APETAGEX|LYRICSBEGIN|\Z)")


class _Frame(NamedTuple):
    """What the four bytes at the start of a frame say."""

    size: int
    samples: int
    form: tuple[int, int, bool]
    """The rate, the layer, and whether it is mono."""
    content_at: int


@functools.lru_cache(maxsize=4096)
def _frame(header: bytes) -> _Frame | None:
    bits = int.from_bytes(header)
    version = (bits >> 19) & 3
    layer = 4 - ((bits >> 17) & 3)
    speed = (bits >> 12) & 15
    rate = (bits >> 10) & 3
    if bits >> 21 != 0x7FF or version == 1 or layer == 4 or speed in (0, 15) or rate == 3:
        return None
    is_mpeg1 = version == 3
    is_mono = (bits >> 6) & 3 == 3
    hertz = _RATES[rate] >> {3: 0, 2: 1, 0: 2}[version]
    if layer == 1:
        samples, slot_bytes = 384, 4
    elif layer == 2 or is_mpeg1:
        samples, slot_bytes = 1152, 1
    else:
        samples, slot_bytes = 576, 1
    bytes_per_second = 125 * _KILOBITS[is_mpeg1, layer][speed - 1]
    padding = (bits >> 9) & 1
    slots = samples * bytes_per_second // (hertz * slot_bytes) + padding
    side_bytes = _SIDE_BYTES[is_mpeg1, is_mono]
    return _Frame(slots * slot_bytes, samples, (hertz, layer, is_mono), 4 + side_bytes)


def _next_frame(data: bytes, at: int) -> int | None:
    """The next place where frames go on. One header may be chance; three in a row are not."""
    for found in _SYNC.finditer(data, at):
        place = found.start()
        run = 0
        while run < 3 and (frame := _frame(data[place : place + 4])):
            place += frame.size
            run += 1
        if run == 3:
            return found.start()
    return None


def mpeg_stream(file: Span, may_start_late: bool) -> Stream | None:
    """The MPEG audio of a file, with its exact length.

    `None` if it is no MPEG audio, or has a free bit rate, whose frames state no size.
    """
    head = file.at(0, _HEAD_BYTES)
    if _frame(head[:4]) is None:
        start = _next_frame(head, 0) if may_start_late else None
        if not start:
            return None
        file, head = file.part(start), head[start:]
    first = _frame(head[:4])
    assert first is not None
    at = first.content_at
    stated = None
    has_length = head[at : at + 4] in (b"Xing", b"Info")
    flags = int.from_bytes(head[at + 4 : at + 8]) if has_length else 0
    if flags & 1:
        stated = int.from_bytes(head[at + 8 : at + 12])
        size = int.from_bytes(head[at + 12 : at + 16])
        if stated and flags & 2 and file.size - size in (0, 128):  # That is an ID3v1 tag.
            return Stream(file)
    elif head[36:40] == b"VBRI":
        stated = int.from_bytes(head[50:54])
    content, count, doubt = _frames_only(file.at(0, file.size), first)
    if has_length:
        count -= 1
    if stated and count < stated - 1:  # Some encoders count the frame that holds the length.
        raise cut("MP3", stated, count, "frames")
    if flags & 1:
        exact = count.to_bytes(4)
        if flags & 2:
            exact += len(content).to_bytes(4)
        return Stream(Span(io.BytesIO(content)).patched(at + 8, exact), doubt=doubt)
    # libsndfile stops at its estimate, which assumes that all frames are as large as the first.
    padded = content.ljust((count + 4) * (first.size + 4), b"\0")
    return Stream(Span(io.BytesIO(padded)), count * first.samples, doubt)


def _frames_only(data: bytes, first: _Frame) -> tuple[bytes, int, str]:
    """The frames without the tags between them, their count, and any doubt."""
    runs = []
    count = 0
    doubt = ""
    at: int | None = 0
    while at is not None:
        start = at
        while frame := _frame(data[at : at + 4]):
            if frame.form != first.form:
                raise DataError(
                    f"the MP3 is damaged, or changes its rate or channels, after {count:,} frames."
                )
            at += frame.size
            count += 1
        if at > len(data) or (0 < len(data) - at < 4 and data[at] == 0xFF):
            raise DataError("the MP3 is truncated: it ends in the middle of a frame.")
        runs.append(data[start:at])
        end = at
        at = _next_frame(data, end + tag_size(data[end : end + 10]))
        if at is not None and not _TAG_OR_PADDING.match(data[end:at]):
            doubt = f"{at - end:,} bytes in its middle are no audio"
    return b"".join(runs), count, doubt
