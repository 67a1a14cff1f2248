"""Reads with FFmpeg the sound of MP4, M4A, AAC, WebM and Matroska files.

One pass finds where each packet lies and which samples it holds. A part is then decoded from its
packets alone, because FFmpeg would load an MP4's whole index, and WebM's clock is not exact.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import numpy as np

from keras_stream._util.checks import extra
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.audio.containers import Span, as_floats
from keras_stream.media.ffmpeg import main_stream, open_container
from keras_stream.media.segments import Remember, keep_nothing
from keras_stream.media.video import cuts
from keras_stream.storage.derived import Facts

SIGNATURES = re.compile(rb"(?s)....(ftyp|moov|mdat)|\x1a\x45\xdf\xa3|\xff[\xf0\xf1\xf8\xf9]")
_CONTAINERS = "mov,matroska,aac"
# In these, all packets but those at the ends hold equally many samples.
_STEADY = ("aac", "mp3", "mp3float", "mp2", "ac3", "eac3", "alac")
_LOSSLESS = ("alac", "flac", "pcm", "wavpack", "truehd")
_OPUS = "libopus"
"""FFmpeg's own decoder holds samples back, so that a packet's could not be told."""
_OPUS_FRAMES = (*(480, 960, 1920, 2880) * 3, *(480, 960) * 2, *(120, 240, 480, 960) * 4)
# How many packets before a part decoding must start. Opus forgets slowly, so it goes by samples.
_RUN_UP, _MP3_RUN_UP, _OPUS_RUN_UP = 4, 32, 48000
_FIRST_PACKETS = 3
_PACKETS_FOR_FORM = 256
"""Enough to get past those that an edit list drops."""
_PAGE = 2048
_BLOCK_HEADER = 1024


def library() -> Any:
    return extra("av", "video", "Reading M4A, AAC, WebM and the sound of videos")


def is_container(head: bytes) -> bool:
    """True for MP4 and Matroska, which may hold pictures too. Bare AAC has no sure signature."""
    return head[4:8] == b"ftyp" or head.startswith(cuts.MATROSKA)


class Packets:
    """The first or default stream of sound in an open file."""

    def __init__(self, file: Span, remember: Remember | None, form_only: bool = False) -> None:
        """With `form_only`, only the first packets are read, and it counts as having no samples."""
        self._av, self._file = library(), file
        self._remember: Remember = remember or keep_nothing
        self._what = "packets of sound", self._av.__version__
        facts = self._form() if form_only else self._remember(self._what, self._keep_pages)
        self.rate: int = facts["rate"]
        self.channels: int = facts["channels"]
        self.frames: int = facts["frames"]
        self.is_lossy = not facts["codec"].startswith(_LOSSLESS)
        self._facts = facts

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            problem = f"the file is damaged, or has no sound that can be read ({error.strerror})."
        else:
            return
        raise DataError(problem)  # Out here it has no cause, which would count as a disk's fault.

    @contextlib.contextmanager
    def _demuxed(self) -> Iterator[tuple[Any, Iterator[Any]]]:
        span = self._file.part(0)  # It has a position of its own.
        try:
            with open_container(self._av, span, _CONTAINERS) as container:
                stream = main_stream(self._av, container.streams.audio)
                if stream is None or stream.codec_context is None:
                    raise DataError("the file has no sound that can be decoded.")
                for other in container.streams:
                    if other is not stream:  # So that the frames of a video are not read.
                        other.discard = self._av.stream.Discard.all
                yield stream, (packet for packet in container.demux(stream) if packet.size)
        finally:
            if span.error is not None:
                raise span.error

    def _decoder(self, facts: Facts, trims: bool) -> Any:
        decoder = self._av.CodecContext.create(facts["codec"], "r")
        decoder.sample_rate, decoder.layout = facts["stated rate"], facts["stated layout"]
        decoder.extradata = bytes.fromhex(facts["setup"]) or None
        decoder.thread_count = 1
        options = {"request_sample_fmt": "flt"} if facts["codec"] == _OPUS else {}
        decoder.options = options if trims else {**options, "flags2": "+skip_manual"}
        return decoder

    @functools.cached_property
    def _scanned(self) -> tuple[Facts, Array]:
        """The facts, and for each packet its first sample, its samples, offset and size."""
        file = self._file.part(0)
        flaw = cuts.flaw(cast(BinaryIO, file))
        if file.error is not None:
            raise file.error
        if flaw:
            raise DataError(f"the file is {flaw}.")
        facts, rows = self._listed(None)
        ends = rows[:, 0].cumsum()
        table = np.column_stack([ends - rows[:, 0], rows])
        return {**facts, "frames": int(ends[-1]), "pages": table[::_PAGE, 0].copy()}, table

    def _form(self) -> Facts:
        return self._listed(_PACKETS_FOR_FORM)[0] | {"frames": 0}

    def _listed(self, most: int | None) -> tuple[Facts, Array]:
        with self._explained(), self._demuxed() as (stream, packets):
            stated = stream.codec_context
            facts: Facts = {
                "codec": _OPUS if stated.name == "opus" else stated.name,
                "setup": (stated.extradata or b"").hex(),
                "stated rate": stated.sample_rate,
                "stated layout": f"{max(1, stated.channels)}c",
            }
            measured = itertools.islice(self._measured(packets, facts), most)
            rows = np.fromiter(measured, np.dtype((np.int64, 3)))
        if "rate" not in facts:
            raise DataError("the file holds no audio samples.")
        return facts, rows

    def _measured(self, packets: Iterator[Any], facts: Facts) -> Iterator[tuple[int, int, int]]:
        """Each packet's samples, offset and size. It is decoded only if nothing else tells."""
        decoder, codec = self._decoder(facts, trims=True), facts["codec"]
        heard = usual = end = 0
        padded: Iterator[Any] = itertools.chain(packets, [None])
        for packet, following in itertools.pairwise(padded):
            if packet.is_corrupt:
                raise DataError("the file is cut short or damaged. Copy it again.")
            content = bytes(packet)
            is_trimmed = packet.is_discard or packet.has_sidedata("skip_samples")
            is_plain = heard >= _FIRST_PACKETS and following is not None and not is_trimmed
            if is_plain and codec == _OPUS:
                count = _opus_samples(content)
            elif is_plain and codec in _STEADY:
                count = usual
            else:
                frames = decoder.decode(packet)
                count = sum(frame.samples for frame in frames)
                if count:
                    heard, usual = heard + 1, count if heard < _FIRST_PACKETS else usual
                    facts.setdefault("rate", frames[0].sample_rate)
                    facts.setdefault("channels", frames[0].layout.nb_channels)
            # Matroska gives the place of a block, which has a header and may hold several packets.
            near = max(end, packet.pos or 0)
            found = self._file.at(near, len(content) + _BLOCK_HEADER).find(content)
            end = near + found + len(content) if found >= 0 else 0
            yield count, near + found if found >= 0 else -1, len(content)

    def _keep_pages(self) -> Facts:
        facts = self._scanned[0]
        for number in range(len(facts["pages"])):
            self._page(number)
        return facts

    def _page(self, number: int) -> Array:
        """Some rows of the table. To load all of an hour's would cost more than a part does."""

        def build() -> Facts:
            return {"rows": self._scanned[1][number * _PAGE : (number + 1) * _PAGE]}

        return np.asarray(self._remember((self._what, number), build)["rows"])

    def read(self, start: int, count: int) -> Array:
        codec, pages = self._facts["codec"], self._facts["pages"]
        earliest = max(0, start - _OPUS_RUN_UP) if codec == _OPUS else start
        first_page = max(0, int(pages.searchsorted(earliest)) - 2)
        numbers = range(first_page, int(pages.searchsorted(start + count)))
        rows = np.concatenate([self._page(number) for number in numbers])
        firsts = rows[:, 0]
        run_up = _MP3_RUN_UP if codec.startswith("mp3") else _RUN_UP
        begin = max(0, int(firsts.searchsorted(earliest, "right")) - 1 - run_up) if earliest else 0
        rows = rows[begin : firsts.searchsorted(start + count)]
        decoder, parts = self._decoder(self._facts, trims=False), []
        with self._explained():
            contents = self._contents(rows, first_page * _PAGE + begin)
            for (first, length), content in zip(rows[:, :2].tolist(), contents, strict=False):
                is_wanted = length and first + length > start
                # The first packets of a run-up may lack what came before them.
                with contextlib.suppress(*(() if is_wanted else (self._av.InvalidDataError,))):
                    frames = decoder.decode(self._av.Packet(content))
                if is_wanted:
                    samples = self._samples(frames, length, is_first=not first)
                    parts.append(samples[max(0, start - first) : start + count - first])
        return as_floats(np.concatenate(parts))

    def _contents(self, rows: Array, number: int) -> Iterator[bytes]:
        """The bytes of these packets, of which the first has this number."""
        if (rows[:, 2] >= 0).all():
            yield from itertools.starmap(self._file.at, rows[:, 2:].tolist())
        else:  # Matroska may store packets in a shortened form.
            with self._demuxed() as (_, packets):
                yield from map(bytes, itertools.islice(packets, number, number + len(rows)))

    def _samples(self, frames: list[Any], length: int, is_first: bool) -> Array:
        """What counts of a packet. The encoder's delay comes first, and its padding last."""
        forms = {(frame.sample_rate, frame.layout.nb_channels) for frame in frames}
        if forms != {(self.rate, self.channels)} or sum(own.samples for own in frames) < length:
            raise DataError("the sound is damaged, or changes its rate or channels.")
        parts = [
            frame.to_ndarray().T
            if frame.format.is_planar
            else frame.to_ndarray().reshape(-1, self.channels)
            for frame in frames
        ]
        samples: Array = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return samples[-length:] if is_first and length < self.frames else samples[:length]


def _opus_samples(packet: bytes) -> int:
    """The first byte has the length of a frame, and says how many there are."""
    frames = (1, 2, 2, int.from_bytes(packet[1:2]) & 63)[packet[0] & 3]
    return frames * _OPUS_FRAMES[packet[0] >> 3]
