"""Finds how much audio a file really holds, and shows libsndfile a file that says so.

libsndfile believes a stated or estimated length, and takes most cut files for short ones.
"""

import contextlib
import os
import re
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError

_MOST_CHUNKS = 10_000
_STRAY_BYTES = 64
_WRAP, _MOST_WRAPS = 1 << 32, 256
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
# One of these proves that the sound has ended, even if it is cut short.
_USUAL_CHUNKS = (b"LIST", b"id3 ", b"ID3 ", b"JUNK", b"cue ", b"smpl", b"bext", b"iXML", b"_PMX")
_TAG_START = re.compile(rb"ID3[\2-\4]\0|TAG|APETAGEX|LYRICSBEGIN")


class Span:
    """A part of a file, perhaps with some bytes changed, as a file of its own."""

    def __init__(self, file: BinaryIO, start: int = 0, size: int | None = None) -> None:
        self._file = file
        self._start = start
        self._position = 0
        self.size = file.seek(0, os.SEEK_END) - start if size is None else size
        self._patch = (0, b"")
        self.error: OSError | None = None
        """The error of a failed `read`, which libsndfile would take for the end of the file."""

    def part(self, start: int, size: int | None = None) -> "Span":
        return Span(self._file, self._start + start, self.size - start if size is None else size)

    def patched(self, at: int, content: bytes) -> "Span":
        span = self.part(0)
        span._patch = at, content
        return span

    def described(self) -> list[Any]:
        """Its place and its changed bytes, as JSON for `restored`."""
        return [self._start, self.size, self._patch[0], self._patch[1].hex()]

    def restored(self, start: int, size: int, at: int, patch: str) -> "Span":
        """The span of the same file that was described so."""
        return Span(self._file, start, size).patched(at, bytes.fromhex(patch))

    def at(self, offset: int, size: int) -> bytes:
        if offset >= self.size:
            return b""
        self._file.seek(self._start + offset)
        data = self._file.read(max(0, min(size, self.size - offset)))
        patch_start, patch = self._patch
        place = patch_start - offset
        if patch and -len(patch) < place < len(data):
            changed = data[: max(0, place)] + patch[max(0, -place) :] + data[place + len(patch) :]
            return changed[: len(data)]
        return data

    def read(self, size: int) -> bytes:
        try:
            data = self.at(self._position, size)
        except OSError as error:
            self.error = error
            data = b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, self.size)[whence]
        self._position = min(max(0, origin + offset), 1 << 48)
        return self._position

    def tell(self) -> int:
        return self._position


class Stream(NamedTuple):
    """One run of audio. Files that were joined end to end have several."""

    span: Span
    frames: int | None = None
    """The length, where libsndfile would get it wrong."""
    doubt: str = ""
    last_page: int = 0
    """The samples in an Ogg's last page, within which libsndfile seeks to the wrong place."""


def as_floats(samples: Array) -> Array:
    """Samples as float32. The range of integers becomes -1 to 1."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    scaled: Array = np.multiply(samples, 2.0 ** (1 - 8 * samples.itemsize), dtype=np.float32)
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def cut(kind: str, stated: int, found: int, unit: str = "bytes of audio") -> DataError:
    return DataError(
        f"the {kind} is truncated: it should have {stated:,} {unit}, but has {found:,}."
    )


def tag_size(head: bytes) -> int:
    """The size of the ID3 tag that starts here, if one does."""
    if not head.startswith(b"ID3") or len(head) < 10:
        return 0
    size = 0
    for byte in head[6:10]:
        size = (size << 7) | (byte & 127)
    return size + (20 if head[5] & 0x10 else 10)


class _Chunked(NamedTuple):
    """A format that is a list of chunks, each with a name and a size."""

    name: str
    first: int
    header: struct.Struct
    audio: bytes
    alignment: int
    counts_header: bool = False


_WAV = _Chunked("WAV", 12, struct.Struct("<4sI"), b"data", 2)
CHUNKED = {
    b"RIFF": _WAV,
    b"RF64": _WAV,
    b"RIFX": _WAV._replace(header=struct.Struct(">4sI")),
    b"FORM": _Chunked("AIFF", 12, struct.Struct(">4sI"), b"SSND", 2),
    b"caff": _Chunked("CAF", 8, struct.Struct(">4sQ"), b"data", 1),
    b"riff": _Chunked("Wave64", 40, struct.Struct("<4s12xQ"), b"data", 8, counts_header=True),
}


def _is_unknown(size: int) -> bool:
    """True for what programs that write to a pipe put where the size belongs."""
    return 0x7F000000 <= size <= 0x80000100 or 0xFFFF0000 <= size < 1 << 32 or size >> 62 > 0


class Chunks(NamedTuple):
    """What the chunks of a file say about its audio."""

    stream: Stream
    audio: Span | None = None
    form: bytes = b""
    """The start of a little-endian WAV's format chunk."""
    next_file: int = 0
    """Where another such file begins, if several were joined."""


def read_chunks(file: Span, head: bytes) -> Chunks:
    layout = CHUNKED[head[:4]]
    header = layout.header
    counted_header = header.size if layout.counts_header else 0
    form = b""
    long_size_at = 0
    at = layout.first
    for _ in range(_MOST_CHUNKS):
        start = file.at(at, header.size + 16)
        if len(start) < header.size:
            break
        name, size = header.unpack_from(start)
        size = max(0, size - counted_header)
        at += header.size
        if name == b"fmt " and layout is _WAV:
            form = start[header.size :]
        elif name == b"ds64":
            long_size_at = at + 8
        elif name == layout.audio:
            width = 4 if header.size == 8 and not long_size_at else 8
            if long_size_at:
                size = int.from_bytes(file.at(long_size_at, 8), "little")
            real, next_file = _true_size(file, head, at, size, layout)
            stated = min(real + counted_header, (1 << 8 * width) - 1)
            field = stated.to_bytes(width, "little" if header.format[0] == "<" else "big")
            span = file.part(0, next_file or None).patched(long_size_at or at - width, field)
            return Chunks(Stream(span), file.part(at, real), form, next_file)
        at += size + -size % layout.alignment
    return Chunks(Stream(file))


def _true_size(file: Span, head: bytes, at: int, size: int, layout: _Chunked) -> tuple[int, int]:
    """The bytes of audio in the chunk at `at` that states `size`, and where a next file begins."""
    left = file.size - at
    if size > left:
        # Some writers count the header too. A size for the whole file that fits proves it whole.
        whole = layout is _WAV and int.from_bytes(head[4:8], "little") in (file.size - 8, file.size)
        if whole or _is_unknown(size) or size in (file.size, file.size - 8):
            return left, 0
        raise cut(layout.name, size, left)
    if left - size < _STRAY_BYTES:
        return size or left, 0
    # A size of 32 bits wraps around in a file of more than 4 GB.
    for real in range(size, min(left, size + _MOST_WRAPS * _WRAP) + 1, _WRAP):
        end = _end_of_chunks(file, at + real, layout)
        if file.at(end, 4) == head[:4] and file.at(end + 8, 4) == head[8:12]:
            return real, end
        has_ended = _is_trailer(file, end) or file.at(at + real + real % 2, 4) in _USUAL_CHUNKS
        if has_ended and (real or file.at(at, 1) != b"\0"):
            return real, 0
    if not size or _is_unknown(size):
        return left, 0
    raise _outdated(layout.name, size, left)


def _end_of_chunks(file: Span, at: int, layout: _Chunked) -> int:
    """Where the chunks end that follow the audio. Sound may look like one, so each must fit."""
    header = layout.header
    for _ in range(_MOST_CHUNKS):
        start = file.at(at, layout.alignment + header.size)
        padding = -at % layout.alignment
        padding = 0 if any(start[:padding]) else padding  # Some writers leave it out.
        if len(start) < padding + header.size:
            break
        name, size = header.unpack_from(start, padding)
        if name in CHUNKED:
            return at + padding
        end = at + padding + max(header.size, size + header.size * (not layout.counts_header))
        if not _CHUNK_NAME.match(name) or end > file.size:
            break
        at = end
    return at


def _is_trailer(file: Span, at: int) -> bool:
    """True if no more than a tag, or padding, is left from here on."""
    for place in range(at, file.size, 1 << 16):
        block = file.at(place, 1 << 16)
        if rest := block.lstrip(b"\0"):
            start = place + len(block) - len(rest)
            return file.size - at < _STRAY_BYTES or _TAG_START.match(file.at(start, 16)) is not None
    return True


def _outdated(kind: str, stated: int, found: int) -> DataError:
    """What follows may be sound of a recorder that was stopped, or may be anything else."""
    return DataError(
        f"the {kind} header states {stated:,} bytes of audio, and {found - stated:,} more follow "
        "that are neither a chunk nor a tag. If they are sound, mend the header, as "
        "`ffmpeg -ignore_length 1 -i FILE out.wav` does for a WAV. Otherwise cut them off."
    )


def check_header_length(file: Span, head: bytes) -> None:
    """Raise if a file is shorter than it says, in the formats whose one header has a length."""
    if head.startswith((b".snd", b"dns.")) and len(head) >= 12:
        offset, size = struct.unpack_from(">II" if head[:1] == b"." else "<II", head, 4)
        if size > file.size - offset and not _is_unknown(size):
            raise cut("AU file", size, max(0, file.size - offset))
        if not (_is_unknown(size) or _is_trailer(file, offset + size)):
            raise _outdated("AU", size, file.size - offset)
    elif head.startswith(b"Creative Voice"):
        if not 0 <= file.size - 30 - int.from_bytes(head[27:30], "little") <= 16:
            raise DataError("the VOC file is truncated, or has several blocks. Convert it to WAV.")
    elif head.startswith(b"NIST_1A"):
        text = file.at(0, 1024)
        fields = dict(re.findall(rb"(\w+) -\w+ (\d+)", text))
        with contextlib.suppress(KeyError):
            size = int(fields[b"sample_count"]) * int(fields[b"sample_n_bytes"])
            size *= int(fields.get(b"channel_count", 1))
            if size > file.size - 1024 and b"shorten" not in text:
                raise cut("SPHERE file", size, max(0, file.size - 1024))
