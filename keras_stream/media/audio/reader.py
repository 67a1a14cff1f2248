"""The clips of one data set, which all have one rate and channel count, or are given one."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from keras_stream._util.contents import DAMAGE, may_be_damaged
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.media.audio.clips import AudioOptions, Clip, decode
from keras_stream.media.random_windows import WINDOW_STREAM
from keras_stream.media.segments import Segment
from keras_stream.parts import Part, Role, X
from keras_stream.source import ReadContext

AUDIO_OPTION_NAMES = tuple(field.name for field in dataclasses.fields(AudioOptions))


def _check_channel_axis(clip: Clip, options: AudioOptions, name: str) -> None:
    if clip.channels > 1 and not (options.channel_axis or options.mono):
        raise ArgumentError(
            f"`channel_axis=False` needs one channel, but {name} has {clip.channels}.",
            Fix("mono", "True", "to mix each file down to one channel"),
        )


def decode_clip(
    clip: Clip,
    options: AudioOptions,
    fill: Any,
    notices: dict[str, str],
    name: Callable[[], str],
    draw: Callable[[int], int] | None = None,
    segment: Segment | None = None,
) -> Array:
    """Decode an open clip, pad it with `fill`, and put what the user must know in `notices`."""

    def too_loud(peak: float) -> None:
        message = f"{name()!r} has values up to {peak:.3g}; they are kept, outside -1 to 1."
        notices.setdefault("loud audio", message)

    if not options.channel_axis:
        _check_channel_axis(clip, options, repr(name()))
    if clip.doubt:
        notices[f"{DAMAGE}: {name()}"] = f"{name()!r} {may_be_damaged(clip.doubt)}"
    samples = decode(clip, options, draw, too_loud, segment)
    if fill and (length := len(clip.places(options.sampling_rate, segment))) < len(samples):
        samples[length:] = fill
    return samples if options.channel_axis else samples[:, 0]


def _without_readers(clips: Mapping[str, Clip]) -> dict[str, Clip]:
    """The clips without their `read`, whose file is closed by now and could not go to a worker."""
    return {name: clip._replace(read=None) for name, clip in clips.items()}  # type: ignore[arg-type]


class AudioReader:
    """Decodes the clips of one data set. A sample of them, given by name, settles what is usual."""

    def __init__(self, options: AudioOptions, clips: Mapping[str, Clip], pad_value: Any) -> None:
        forms = {name: (clip.rate, clip.channels) for name, clip in clips.items()}
        votes = Counter(forms.values())
        usual = max(votes, key=votes.__getitem__, default=(0, 0))
        self.rate, self.channels = usual
        self.forms = list(forms.values())
        self._usual = next((name for name, form in forms.items() if form == usual), "")
        self._clips = _without_readers(clips)
        self._pad_value = pad_value
        self._use(options)

    def _use(self, options: AudioOptions) -> None:
        self.options = options
        for name, clip in self._clips.items():
            self._check(clip, repr(name))
            _check_channel_axis(clip, options, repr(name))
        self.varies = options.output_sequence_length is None
        self.part = Part(Role.AUDIO, (0,) if self.varies else ())
        dtype = np.dtype(options.dtype)
        self._fill = 0 if self.varies else self.part.fill([self._pad_value], X, dtype)

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        reader = copy.copy(self)
        reader._use(dataclasses.replace(self.options, **changes))
        return reader

    def for_other_clips(self, clips: Mapping[str, Clip]) -> Self:
        """A reader that brings these clips to the rate and the channels of this one's."""
        reader = copy.copy(self)
        reader._clips = _without_readers(clips)
        rate = self.options.sampling_rate or self.rate
        mono = self.options.mono or self.channels == 1
        return reader.with_options({"sampling_rate": int(rate), "mono": bool(mono)})

    def public_options(self) -> dict[str, Any]:
        options = dataclasses.asdict(self.options)
        del options["random_window"]
        options["sampling_rate"] = int(self.options.sampling_rate or self.rate)
        options["mono"] = bool(self.options.mono or self.channels == 1)
        if self._fill:
            options["pad_value"] = np.asarray(self._fill).item()
        return options

    def _check(self, clip: Clip, name: str) -> None:
        if not self.rate:
            raise DataError("none of the sampled files was readable, so no sample rate is known.")
        if self.options.sampling_rate is None and clip.rate != self.rate:
            # An ArgumentError is never skipped: these files are good, the arguments are not.
            raise ArgumentError(
                f"The sample rates are mixed: {name} has {clip.rate} Hz, but {self._usual!r} has "
                f"{self.rate} Hz.",
                Fix("sampling_rate", "", "to resample all files to one rate"),
            )
        if not self.options.mono and clip.channels != self.channels:
            raise ArgumentError(
                f"The channel counts are mixed: {name} has {clip.channels}, but {self._usual!r} "
                f"has {self.channels}.",
                Fix("mono", "True", "to mix each file down to one channel"),
            )

    def decoding(self) -> tuple[object, object]:
        """The options, and the library versions, that decide the samples."""
        import soundfile
        import soxr

        usual = (self.options.sampling_rate or self.rate, self.options.mono or self.channels)
        # The first item rises when we decode differently, so that caches are filled anew.
        versions = (4, soundfile.__libsndfile_version__, soxr.__version__)
        return (self.options, usual, self._fill), versions

    def is_random(self, reading: ReadContext) -> bool:
        return self.options.random_window and reading.random

    def decode(
        self,
        clip: Clip,
        index: int,
        reading: ReadContext,
        name: Callable[[], str],
        segment: Segment | None = None,
    ) -> Array:
        def draw(last: int) -> int:
            return int(reading.rng(index, WINDOW_STREAM).integers(last + 1))

        self._check(clip, "this file")
        window = draw if self.is_random(reading) else None
        return decode_clip(clip, self.options, self._fill, reading.notices, name, window, segment)

    def length(self, clip: Clip, segment: Segment | None = None) -> int:
        """The samples that `decode` gives before any padding."""
        length = len(clip.places(self.options.sampling_rate, segment))
        return min(length, self.options.output_sequence_length or length)
