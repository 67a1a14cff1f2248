"""Counts the frames of an MP3, whose length is otherwise an estimate from its size."""

import functools
import io
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_stream.errors import DataError
from keras_stream.media.audio.containers import Span, Stream, cut, tag_size
from keras_stream.media.segments import Remember
from keras_stream.storage.derived import Facts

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
# The decoder's filter comes round after 8 frames, so from such a place it rounds as in the whole.
_MARK_EVERY = 8
_RESERVOIR_BYTES = 511
_MOST_TRIMMED = 2 * 4096  # A header states the encoder's delay and padding in 12 bits each.

Run = tuple[int, int]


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


def _from_first_frame(file: Span, may_start_late: bool) -> Span | None:
    head = file.at(0, _HEAD_BYTES)
    if _frame(head[:4]) is not None:
        return file
    start = _next_frame(head, 0) if may_start_late else None
    return file.part(start) if start else None


class _Opening(NamedTuple):
    """The first frame, which may hold the length of the file in place of sound."""

    frame: _Frame
    has_length: bool
    flags: int
    frames: int | None
    size: int


def _opening(file: Span) -> _Opening:
    head = file.at(0, 64)
    first = _frame(head[:4])
    assert first is not None
    at = first.content_at
    stated = None
    has_length = head[at : at + 4] in (b"Xing", b"Info")
    flags = int.from_bytes(head[at + 4 : at + 8]) if has_length else 0
    if flags & 1:
        stated = int.from_bytes(head[at + 8 : at + 12])
    elif head[36:40] == b"VBRI":
        stated = int.from_bytes(head[50:54])
    size = int.from_bytes(head[at + 12 : at + 16]) if flags & 3 == 3 else 0
    return _Opening(first, has_length, flags, stated, size)


def mpeg_stream(span: Span, may_start_late: bool) -> Stream | None:
    """The MPEG audio of a file, with its exact length.

    `None` if it is no MPEG audio, or has a free bit rate, whose frames state no size.
    """
    if (file := _from_first_frame(span, may_start_late)) is None:
        return None
    opening = _opening(file)
    if opening.frames and opening.size and file.size - opening.size in (0, 128):
        return Stream(file)  # At most an ID3v1 tag follows.
    content, _, count, doubt = _checked_frames(file, opening)
    return _stream_of(content, count, opening, doubt)


def stated_form(span: Span, may_start_late: bool) -> tuple[int, int] | None:
    """The rate and the channels, if the file surely begins with frames."""
    file = _from_first_frame(span, may_start_late)
    if file is None or _next_frame(file.at(0, _HEAD_BYTES), 0) != 0:
        return None
    rate, _, is_mono = _opening(file).frame.form
    return rate, 1 if is_mono else 2


def _checked_frames(file: Span, opening: _Opening) -> tuple[bytes, list[Run], int, str]:
    """The frames without tags, where their runs lie, how many hold sound, and any doubt."""
    data = file.at(0, file.size)
    runs, count, doubt = _frames_only(data, opening.frame)
    count -= opening.has_length
    # Some encoders count the frame that holds the length.
    if opening.frames and count < opening.frames - 1:
        raise cut("MP3", opening.frames, count, "frames")
    return b"".join(data[start:end] for start, end in runs), runs, count, doubt


def _stream_of(content: bytes, count: int, opening: _Opening, doubt: str = "") -> Stream:
    """These frames as a file whose length libsndfile gets right."""
    first, flags, at = opening.frame, opening.flags, opening.frame.content_at
    if flags & 1:
        exact = count.to_bytes(4)
        if flags & 2:
            exact += len(content).to_bytes(4)
        return Stream(Span(io.BytesIO(content)).patched(at + 8, exact), doubt=doubt)
    # libsndfile stops at its estimate, which assumes that all frames are as large as the first.
    padded = content.ljust((count + 4) * (first.size + 4), b"\0")
    return Stream(Span(io.BytesIO(padded)), count * first.samples, doubt)


class IndexedMpeg:
    """A long MPEG file with the places of its frames, since its decoder seeks by reading all."""

    def __init__(self, file: Span, remember: Remember, length_of: Callable[[Stream], int]) -> None:
        self._file, self._opening = file, _opening(file)
        facts = remember("places of MPEG frames", lambda: self._index(length_of))
        self._marks, self._runs, self._count = facts["marks"], facts["runs"], facts["count"]
        self.frames: int = facts["frames"]
        self.doubt: str = facts["doubt"]
        self.rate, _, is_mono = self._opening.frame.form
        self.channels = 1 if is_mono else 2

    @classmethod
    def of(
        cls,
        span: Span,
        may_start_late: bool,
        remember: Remember,
        length_of: Callable[[Stream], int],
    ) -> "IndexedMpeg | None":
        file = _from_first_frame(span, may_start_late)
        return None if file is None else cls(file, remember, length_of)

    def _index(self, length_of: Callable[[Stream], int]) -> Facts:
        content, runs, count, doubt = _checked_frames(self._file, self._opening)
        places, at = [], 0
        while frame := _frame(content[at : at + 4]):
            places.append(at)
            at += frame.size
        marks = [*places[self._opening.has_length :: _MARK_EVERY], at]
        return {
            "marks": np.array(marks, np.min_scalar_type(at)),
            "runs": np.array(runs),
            "count": count,
            "frames": length_of(_stream_of(content, count, self._opening)),
            "doubt": doubt,
        }

    def around(self, start: int, count: int) -> tuple[Stream, int]:
        """A short file that holds these samples, and the place of its first one in the whole.

        It has the same opening frame, so that the decoder drops the same delay and padding.
        """
        frame, marks = self._opening.frame, self._marks
        # A frame overlaps those before it, and keeps some of its bits in still earlier ones.
        first = settled = max(0, start // frame.samples - 2) // _MARK_EVERY
        headers = _MARK_EVERY * (frame.content_at + 2)
        while first and int(marks[settled] - marks[first]) < (
            _RESERVOIR_BYTES + (settled - first) * headers
        ):
            first -= 1
        last = (start + count + _MOST_TRIMMED) // (frame.samples * _MARK_EVERY) + 1
        last = min(last, len(marks) - 1)
        sound = _without_orphans(self._bytes(int(marks[first]), int(marks[last])))
        content = self._bytes(0, int(marks[0])) + sound
        frames = min(last * _MARK_EVERY, self._count) - first * _MARK_EVERY
        opening = self._opening
        if not opening.has_length:  # The length is then estimated from the frame that comes first.
            opening = _opening(Span(io.BytesIO(content)))
        return _stream_of(content, frames, opening), first * _MARK_EVERY * frame.samples

    def _bytes(self, start: int, end: int) -> bytes:
        """A range of the frames, as if no tags lay between them."""
        parts, at = [], 0
        for first, last in self._runs.tolist():
            low, high = max(start - at, 0), min(end - at, last - first)
            if low < high:
                parts.append(self._file.at(first + low, high - low))
            at += last - first
        return b"".join(parts)


def _without_orphans(content: bytes) -> bytes:
    """Silence the first frames if their bits lie before the content, or the decoder complains."""
    mended, at, held = bytearray(content), 0, 0
    while held < _RESERVOIR_BYTES and (frame := _frame(content[at : at + 4])):
        if frame.form[1] != 3:
            break
        checksum = 0 if content[at + 1] & 1 else 2
        side, end = at + 4 + checksum, at + frame.content_at + checksum
        shift = 7 if frame.samples == 1152 else 8
        if int.from_bytes(content[side : side + 2]) >> shift > held:
            # It still points back, since the decoder passes on only the bytes that a frame claims.
            mended[side:end] = (held << shift).to_bytes(2).ljust(end - side, b"\0")
        held += at + frame.size - end
        at += frame.size
    return bytes(mended)


def _frames_only(data: bytes, first: _Frame) -> tuple[list[Run], int, str]:
    """Where the frames lie between any tags, their count, and any doubt."""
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
        runs.append((start, at))
        end = at
        at = _next_frame(data, end + tag_size(data[end : end + 10]))
        if at is not None and not _TAG_OR_PADDING.match(data[end:at]):
            doubt = f"{at - end:,} bytes in its middle are no audio"
    return runs, count, doubt
