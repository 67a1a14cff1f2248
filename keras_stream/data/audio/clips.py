"""Audio files to (samples, channels) arrays."""

import dataclasses
import math
import os
import re
import struct
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from keras_stream._util.checks import check_choice, check_flag, check_integer
from keras_stream._util.dtypes import dtype_name
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix

_SIGNATURES = re.compile(rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|ID3|FORM....AIF", re.DOTALL)
_HEAD_BYTES = 4096
# What programs that write to a pipe put where the size belongs.
_UNKNOWN_SIZE = 0x7FFF0000
_MAX_VALUES = 1 << 30
# Source samples on each side of a window, so that the resampling filter has settled.
_MARGIN = 2048
_LOSSY = ("VORBIS", "OPUS", "MPEG")


def sniff(head: bytes) -> bool:
    return _SIGNATURES.match(head) is not None


@dataclasses.dataclass(frozen=True)
class AudioOptions:
    """See `AudioFolderSequence` for what each one means."""

    sampling_rate: int | None = None
    output_sequence_length: int | None = None
    mono: bool = False
    random_window: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for name in ("sampling_rate", "output_sequence_length"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, "None")
        check_flag("mono", self.mono)
        check_flag("random_window", self.random_window)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        check_choice("dtype", self.dtype, ("float32", "int16"))
        if self.random_window and self.output_sequence_length is None:
            raise ArgumentError(
                "`random_window=True` needs the length of the window.",
                Fix("output_sequence_length"),
            )


class Clip(NamedTuple):
    """An open file. `read(start, count)` gives float32, or int16 straight from 16-bit WAV."""

    rate: int
    channels: int
    frames: int
    read: Callable[[int, int], Array]
    lossy: bool = False

    def length_at(self, rate: int | None) -> int:
        return self.frames if rate is None else (self.frames * rate + self.rate // 2) // self.rate


def open_clip(file: BinaryIO) -> Clip:
    head = file.read(_HEAD_BYTES)
    if not head:
        raise DataError("the file is empty (0 bytes).")
    clip = _plain_wav(file, head) if head.startswith((b"RIFF", b"RIFX")) else None
    clip = clip or _with_libsndfile(file, head)
    if not clip.frames:
        raise DataError("the file holds no audio samples.")
    return clip


def _plain_wav(file: BinaryIO, head: bytes) -> Clip | None:
    """Read 16-bit PCM directly. For any WAV, notice truncation, which libsndfile lets pass."""
    at, form, little = 12, None, head.startswith(b"RIFF")
    while at + 8 <= len(head):
        name, size = struct.unpack_from("<4sI" if little else ">4sI", head, at)
        at += 8
        if little and name == b"fmt " and at + 16 <= len(head):
            form = struct.unpack_from("<HHIIHH", head, at)
        elif name == b"data":
            break
        at += size + size % 2
    else:
        return None
    left = file.seek(0, os.SEEK_END) - at
    if left < size < _UNKNOWN_SIZE:
        raise DataError(
            f"the WAV is truncated: it should have {size:,} bytes of audio, but has {left:,}."
        )
    if form is None or (form[0], form[5]) != (1, 16) or not all(form[1:3]) or not size:
        return None
    channels = form[1]

    def read(start: int, count: int) -> Array:
        file.seek(at + start * channels * 2)
        return np.frombuffer(file.read(count * channels * 2), "<i2").reshape(-1, channels)

    return Clip(form[2], channels, min(size, left) // (channels * 2), read)


class _Guarded:
    """libsndfile would take a failed read for the end of the file; this keeps the real error."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self._error: OSError | None = None

    def read(self, size: int) -> bytes:
        try:
            return self._file.read(size)
        except OSError as error:
            self._error = error
            return b""

    def check(self) -> None:
        if self._error is not None:
            raise self._error


def _with_libsndfile(file: BinaryIO, head: bytes) -> Clip:
    import soundfile

    file.seek(0)
    guarded = _Guarded(file)
    try:
        sound = soundfile.SoundFile(guarded)
    except RuntimeError as error:
        guarded.check()
        cause = getattr(error, "error_string", error)
        raise DataError(
            f"it is not readable audio ({cause}); it starts with {head[:12]!r}."
        ) from None
    guarded.check()
    if sound.frames >= 1 << 62:
        raise DataError(f"the {sound.format} file has no end; it is truncated.")

    def read(start: int, count: int) -> Array:
        try:
            if start:
                sound.seek(start)
            samples: Array = sound.read(count, "float32", always_2d=True)
        except RuntimeError as error:
            raise DataError(f"the {sound.format} file is truncated or damaged ({error}).") from None
        finally:
            guarded.check()
        # An MP3's length can be an estimate.
        if len(samples) < count - (2304 if sound.format == "MP3" else 0):
            raise DataError(
                f"the {sound.format} file is truncated after {start + len(samples):,} samples."
            )
        return samples

    return Clip(
        sound.samplerate, sound.channels, sound.frames, read, sound.subtype.startswith(_LOSSY)
    )


def decode(
    clip: Clip,
    options: AudioOptions,
    draw: Callable[[int], int] | None,
    too_loud: Callable[[float], None],
) -> Array:
    """`draw(n)` picks the start of a window from 0 to n; without it, the window is at the start."""
    rate, length = options.sampling_rate or clip.rate, options.output_sequence_length
    available = clip.length_at(rate)
    wanted = min(available, length or available)
    if wanted * clip.channels * max(1, clip.rate // rate) > _MAX_VALUES:
        raise DataError(
            f"it has {clip.frames:,} samples of {clip.channels} channels, and at most "
            f"{_MAX_VALUES:,} values are read at once.",
            Fix("output_sequence_length", purpose="to read a part of it"),
        )
    start = draw(available - wanted) if draw and available > wanted else 0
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
        samples, loud = samples * np.float32(1 / 32768), False
    else:
        peak = float(np.abs(samples).max(initial=0)) if samples.dtype.kind == "f" else 0
        if loud := not (peak <= 1 or clip.lossy):
            too_loud(peak)
    if mixes:
        samples = samples.mean(axis=1, keepdims=True)
    if rate != clip.rate:
        import soxr

        samples = soxr.resample(samples, clip.rate, rate)[skip : skip + wanted]
    if (rate != clip.rate or clip.lossy) and not loud:
        samples = samples.clip(-1, 1)  # Filters ring a little past full scale.
    return _fitted(samples, length or available, options.dtype, loud)


def _fitted(samples: Array, length: int, dtype: Any, loud: bool) -> Array:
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
