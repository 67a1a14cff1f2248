"""Audio files to (samples, channels) arrays."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from keras_stream._util.checks import check_choice, check_flag, check_integer
from keras_stream._util.contents import stand_in
from keras_stream._util.dtypes import dtype_name
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.media.audio import containers, framed, other_formats, packets
from keras_stream.media.audio.containers import Span, Stream, as_floats
from keras_stream.media.audio.mpeg import IndexedMpeg, mpeg_stream, stated_form
from keras_stream.media.segments import Remember, Segment
from keras_stream.storage.derived import Facts

_SIGNATURES = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|ID3|FORM....AIF|\.snd\0|caff\0|riff\x2e\x91|NIST_1A"
    rb"|\xff[\xe3\xf3\xfb]|....ftypM4[AB] ",
    re.DOTALL,
)
_PCM = 1
_MPEG = (0x50, 0x55)
_READ_FRAMES = 1 << 16
_MAX_VALUES = 1 << 30
_MOST_JOINED = 10_000
# Source samples on each side of a window, so that the resampling filter has settled.
_MARGIN = 2048
_LOSSY = ("VORBIS", "OPUS", "MPEG")


def sniff(head: bytes) -> bool:
    return _SIGNATURES.match(head) is not None


@dataclasses.dataclass(frozen=True)
class AudioOptions:
    """How audio is decoded. `AudioFolderSequence` describes each option."""

    sampling_rate: int | None = None
    output_sequence_length: int | None = None
    mono: bool = False
    random_window: bool = False
    dtype: str = "float32"
    channel_axis: bool = True

    def __post_init__(self) -> None:
        for name in ("sampling_rate", "output_sequence_length"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, "None")
        check_flag("mono", self.mono)
        check_flag("channel_axis", self.channel_axis)
        check_flag("random_window", self.random_window)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        check_choice("dtype", self.dtype, ("float32", "int16"))
        if self.random_window and self.output_sequence_length is None:
            raise ArgumentError(
                "`random_window=True` needs the length of the window.",
                Fix("output_sequence_length"),
            )


class Clip(NamedTuple):
    """An open file, to `read(start, count)` once: float32, or int16 straight from 16-bit WAV."""

    rate: int
    channels: int
    frames: int
    read: Callable[[int, int], Array]
    lossy: bool = False
    doubt: str = ""
    bits: int = 16

    def length_at(self, rate: int | None) -> int:
        return self.frames if rate is None else (self.frames * rate + self.rate // 2) // self.rate

    def places(self, rate: int | None, segment: Segment | None) -> range:
        """The samples of a segment, or of all, once the clip has this rate. Times are rounded."""
        length, rate = self.length_at(rate), rate or self.rate
        if segment is None:
            return range(length)
        segment.check_fits(self.frames / self.rate)
        places = range(*(round(min(time * rate, length)) for time in segment))
        if not places:
            raise DataError(f"the segment is shorter than one sample at {rate:,} Hz.")
        return places


def open_clip(file: BinaryIO, remember: Remember | None = None, form_only: bool = False) -> Clip:
    """With `remember`, whatever takes a pass over the file is done only once.

    With `form_only`, just the rate and the channels are of use, which may spare that pass.
    """
    whole = span = Span(file)
    head = span.at(0, 64)
    while size := containers.tag_size(head):
        if size >= span.size:
            raise DataError("the file is truncated: it has a tag, but no audio.")
        span = span.part(size)
        head = span.at(0, 64)
    if what := stand_in(head):
        raise DataError(f"the file is {what}.")
    if packets.SIGNATURES.match(head):
        sound = packets.Packets(span, remember, form_only)
        return Clip(sound.rate, sound.channels, sound.frames, sound.read, sound.is_lossy)
    if form_only and remember and (form := stated_form(span, span is not whole)):
        return Clip(*form, 0, lambda start, count: np.zeros((0, form[1]), np.float32), lossy=True)
    try:
        streams = _streams(span, head, span is not whole, remember)
        clip = _end_to_end(list(itertools.islice(streams, _MOST_JOINED + 1)))
    except DataError:
        other_formats.check_is_no_other_format(span.at(0, other_formats.HEAD_BYTES))
        raise
    if not clip.frames:
        raise DataError("the file holds no audio samples.")
    return clip


def _streams(
    span: Span, head: bytes, follows_tag: bool, remember: Remember | None
) -> Iterator[Clip]:
    """The clips of a file, which are several if files were joined end to end."""
    if head[:4] in containers.CHUNKED:
        while True:
            chunks = containers.read_chunks(span, head)
            yield _from_chunks(chunks)
            if not chunks.next_file:
                return
            span = span.part(chunks.next_file)
            head = span.at(0, 64)
    elif head.startswith((b"OggS", b"fLaC")):
        streams = framed.ogg_streams if head[:1] == b"O" else framed.flac_streams
        if remember:
            yield from _remembered(span, streams, remember)
        else:
            yield from map(_with_libsndfile, streams(span))
    elif remember and (mpeg := IndexedMpeg.of(span, follows_tag, remember, _length_of)):
        yield _from_index(mpeg)
    else:
        containers.check_header_length(span, head)
        stream = mpeg_stream(span, may_start_late=follows_tag) or Stream(span)
        yield _with_libsndfile(stream, unchecked=True)


def _remembered(
    span: Span, streams: Callable[[Span], Iterator[Stream]], remember: Remember
) -> Iterator[Clip]:
    """The clips of a FLAC or Ogg file, of which only those that are read get opened."""

    def build() -> Facts:
        rows = []
        for stream in itertools.islice(streams(span), _MOST_JOINED + 1):
            rate, channels, frames, _, *rest = _with_libsndfile(stream)
            rows.append([stream.span.described(), stream[1:], (rate, channels, frames), rest])
        return {"streams": rows}

    def read(stream: Stream, start: int, count: int) -> Array:
        return _with_libsndfile(stream).read(start, count)

    for place, about, (rate, channels, frames), rest in remember("streams", build)["streams"]:
        stream = Stream(span.restored(*place), *about)
        yield Clip(rate, channels, frames, functools.partial(read, stream), *rest)


def _length_of(stream: Stream) -> int:
    return _with_libsndfile(stream).frames


def _from_index(mpeg: IndexedMpeg) -> Clip:
    def read(start: int, count: int) -> Array:
        stream, first = mpeg.around(start, count)
        return _with_libsndfile(stream, may_seek=False).read(start - first, count)

    return Clip(mpeg.rate, mpeg.channels, mpeg.frames, read, lossy=True, doubt=mpeg.doubt)


def _from_chunks(chunks: containers.Chunks) -> Clip:
    stream, audio, form, _ = chunks
    coding, channels, rate, _, _, bits = struct.unpack("<HHIIHH", form.ljust(16, b"\0"))
    if audio is None or not (coding == _PCM and bits == 16 and channels and rate):
        if audio is not None and coding in _MPEG:
            stream = mpeg_stream(audio, may_start_late=True) or stream
        return _with_libsndfile(stream, unchecked=audio is None)

    def read(start: int, count: int) -> Array:
        content = audio.at(start * channels * 2, count * channels * 2)
        return np.frombuffer(content, "<i2").reshape(-1, channels)

    return Clip(rate, channels, audio.size // (channels * 2), read)


@functools.cache
def _sound_file() -> Any:
    import soundfile

    class InOrder(soundfile.SoundFile):  # type: ignore[misc]
        """A file that is read without seeking.

        soundfile would seek after each read, which makes a lossy decoder lose its state.
        """

        def seekable(self) -> bool:
            return False

    return InOrder


def _with_libsndfile(stream: Stream, unchecked: bool = False, may_seek: bool = True) -> Clip:
    """Open a stream with libsndfile.

    With `unchecked`, we do not know the format, and ask libsndfile's log whether it is cut.
    """
    span = stream.span

    @contextlib.contextmanager
    def explained(problem: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(getattr(error, "error_string", error)).rstrip(".")
            raise DataError(f"{problem} ({cause}); it starts with {span.at(0, 12)!r}.") from None
        finally:
            if span.error is not None:
                raise span.error

    with explained("it is not readable audio"):
        sound = _sound_file()(span)
    kind = sound.format
    frames = sound.frames if stream.frames is None else stream.frames
    doubt = stream.doubt
    is_rare = unchecked and kind not in ("MP3", "AU", "NIST", "VOC")
    if frames >= 1 << 62 or (is_rare and re.search(r"should be|truncated", sound.extra_info)):
        raise DataError(f"the {kind} file is truncated: it is shorter than its header says.")
    if is_rare:
        doubt = f"a cut is not always noticed in {kind} files, unlike in WAV"
    run_up = _run_up(sound) if may_seek else math.inf

    def read(start: int, count: int) -> Array:
        with explained(f"the {kind} file is truncated or damaged"):
            first = min(start, frames - stream.last_page) - run_up
            place = sound.seek(first) if first > 0 else 0
            while place < start:
                passed = len(sound.read(min(start - place, _READ_FRAMES), "int16"))
                if not passed:
                    break
                place += passed
            samples: Array = sound.read(count, "float32", always_2d=True)
        if len(samples) < count:
            raise DataError(f"the {kind} file is truncated after {place + len(samples):,} samples.")
        return samples

    lossy = sound.subtype.startswith(_LOSSY)
    return Clip(sound.samplerate, sound.channels, frames, read, lossy, doubt, _bits(sound.subtype))


def _bits(subtype: str) -> int:
    """The width of the integers that hold samples of one of libsndfile's subtypes."""
    if re.search(r"24|M_32|FLOAT|DOUBLE", subtype):
        return 32
    return 8 if "8" in subtype else 16


def _run_up(sound: Any) -> float:
    """How many samples before a window decoding must start, to give what it gives in the whole."""
    if sound.subtype.startswith("MPEG"):  # A frame keeps its bits in up to 12, or 100, before it.
        return 14 * 1152 if sound.samplerate >= 32000 else 100 * 576
    if sound.subtype in ("VORBIS", "OPUS"):
        return 2 * int(sound.samplerate) if sound.subtype == "OPUS" else 8192
    is_exact = re.match(r"PCM|FLOAT|DOUBLE|[UA]LAW|ALAC|(IMA|MS)_ADPCM", sound.subtype)
    return 0 if is_exact else math.inf


def _end_to_end(clips: list[Clip]) -> Clip:
    if len(clips) == 1:
        return clips[0]
    if len(clips) > _MOST_JOINED:
        raise DataError(f"it is more than {_MOST_JOINED:,} streams end to end. Convert it to one.")
    forms = dict.fromkeys((clip.rate, clip.channels) for clip in clips)
    if len(forms) > 1:
        raise DataError(
            f"it is several streams end to end, whose rates and channels differ: {list(forms)}. "
            "Convert it to one stream."
        )
    starts = list(itertools.accumulate((clip.frames for clip in clips), initial=0))

    def read(start: int, count: int) -> Array:
        parts = []
        for clip, offset in zip(clips, starts, strict=False):
            first = max(0, start - offset)
            end = min(clip.frames, start + count - offset)
            if first < end:
                parts.append(clip.read(first, end - first))
        if len({part.dtype for part in parts}) > 1:  # Streams may differ in their bit depth.
            parts = list(map(as_floats, parts))
        return np.concatenate(parts)

    doubt, bits = max(clip.doubt for clip in clips), max(clip.bits for clip in clips)
    return clips[0]._replace(frames=starts[-1], read=read, doubt=doubt, bits=bits)


def decode(
    clip: Clip,
    options: AudioOptions,
    draw: Callable[[int], int] | None,
    too_loud: Callable[[float], None],
    segment: Segment | None = None,
) -> Array:
    """The samples of a clip, at the rate and in the length that the options ask for.

    `draw(n)` picks the start of a window from 0 to n; without it, the window is at the start.
    """
    rate = options.sampling_rate or clip.rate
    length = options.output_sequence_length
    places = clip.places(rate, segment)
    available = len(places)
    wanted = min(available, length or available)
    if wanted * clip.channels * max(1, clip.rate // rate) > _MAX_VALUES:
        raise DataError(
            f"it has {clip.frames:,} samples of {clip.channels} channels, and at most "
            f"{_MAX_VALUES:,} values are read at once.",
            Fix("output_sequence_length", purpose="to read a part of it"),
        )
    start = places[draw(available - wanted) if draw and available > wanted else 0] if places else 0
    first, count, skip = start, wanted, 0
    if rate != clip.rate:
        # Start where both rates have a sample, so that a window equals that part of the whole.
        step = clip.rate // math.gcd(rate, clip.rate)
        first = max(0, start * clip.rate // rate - _MARGIN) // step * step
        count = min(clip.frames, (start + wanted) * clip.rate // rate + _MARGIN) - first
        skip = start - first * rate // clip.rate
    samples = clip.read(first, count)
    mixes = options.mono and clip.channels > 1
    if samples.dtype.kind == "i" and (mixes or rate != clip.rate or options.dtype == "float32"):
        samples = as_floats(samples)
        loud = False
    else:
        peak = float(np.abs(samples).max(initial=0)) if samples.dtype.kind == "f" else 0
        if not math.isfinite(peak):
            raise DataError("it has samples that are NaN or infinite.")
        loud = peak > 1 and not clip.lossy
        if loud:
            too_loud(peak)
    if mixes:
        samples = samples.mean(axis=1, keepdims=True)
    if rate != clip.rate:
        import soxr

        samples = soxr.resample(samples, clip.rate, rate)[skip : skip + wanted]
    if (rate != clip.rate or clip.lossy) and not loud:
        samples = samples.clip(-1, 1)  # Filters ring a little past full scale.
    return _fitted(samples, length or available, options.dtype, loud)


def as_integers(clip: Clip, channels: int) -> Array:
    """All samples as integers of 8, 16 or 32 bits, whichever holds those of the file."""
    samples = decode(clip, AudioOptions(mono=channels == 1), None, lambda peak: None)
    limit = 1 << (clip.bits - 1)
    whole = np.floor(samples.astype(np.float64) * limit + 0.25).clip(-limit, limit - 1)
    return np.repeat(whole.astype(np.int64), channels if clip.channels == 1 else 1, axis=1)


def _fitted(samples: Array, length: int, dtype: str, loud: bool) -> Array:
    """The samples in `dtype`, padded with silence to `length`."""
    if samples.dtype != dtype:
        if loud:
            raise DataError(
                "it has values outside -1 to 1, which int16 cannot hold.", Fix("dtype", '"float32"')
            )
        samples = np.rint(samples * 32768).clip(-32768, 32767).astype(np.int16)
    if len(samples) == length:
        return samples
    padded = np.zeros((length, samples.shape[1]), dtype)
    padded[: len(samples)] = samples
    return padded
