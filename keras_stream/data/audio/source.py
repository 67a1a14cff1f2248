"""One audio file per sample."""

import contextlib
import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.contents import DAMAGE, may_be_damaged
from keras_stream._util.trees import Array, Tree
from keras_stream.data.audio import clips as audio
from keras_stream.data.audio.clips import AudioOptions, Clip
from keras_stream.data.files import FileSource
from keras_stream.data.images.source import HEADER_SAMPLE
from keras_stream.data.labels import Labels, Outputs
from keras_stream.errors import BAD_FILE, ArgumentError, DataError, Fix
from keras_stream.source import CacheSpace, Decodes, Part, Reading, Role, Surveyed, X
from keras_stream.storage.listing import FileKind
from keras_stream.storage.paths import PathTable

AUDIO_FILES = FileKind(
    "audio file",
    extensions=(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"),
    unsupported=(
        *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".awb", ".ape", ".wv", ".webm", ".weba", ".mp4"),
        *(".mka", ".ac3", ".eac3", ".dts", ".3gp", ".3ga", ".ra", ".spx", ".tta", ".shn", ".mpc"),
        *(".dsf", ".dff", ".gsm", ".vox", ".pcm", ".raw", ".mid", ".midi", ".wv1", ".wv2"),
        *(".voc", ".sf", ".8svx"),
    ),
    rare=(
        *(".au", ".snd", ".aifc", ".caf", ".w64", ".rf64", ".bwf", ".sph", ".nist", ".mp2"),
        ".mpga",
    ),
    recognise=audio.sniff,
)
_WINDOW_STREAM = 1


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
) -> Array:
    def too_loud(peak: float) -> None:
        message = f"{name()!r} has values up to {peak:.3g}; they are kept, outside -1 to 1."
        notices.setdefault("loud audio", message)

    if not options.channel_axis:
        _check_channel_axis(clip, options, repr(name()))
    if clip.doubt:
        notices[f"{DAMAGE}: {name()}"] = f"{name()!r} {may_be_damaged(clip.doubt)}"
    samples = audio.decode(clip, options, draw, too_loud)
    if fill and (length := clip.length_at(options.sampling_rate)) < len(samples):
        samples[length:] = fill
    return samples if options.channel_axis else samples[:, 0]


class AudioSource(FileSource, Surveyed, Decodes):
    """Decodes a clip for each sample. All have one rate and channel count, or are given one."""

    decode_option_names = tuple(field.name for field in dataclasses.fields(AudioOptions))

    def __init__(
        self,
        paths: PathTable,
        options: AudioOptions,
        labels: Labels | Outputs | None = None,
        weights: Array | None = None,
        pad_value: Any = None,
    ) -> None:
        super().__init__(paths, labels, weights)
        self._pad_value = pad_value
        clips = {}
        for index in paths.spread(HEADER_SAMPLE):
            # A bad file is reported when it is read, where `on_error` applies.
            with contextlib.suppress(*BAD_FILE), paths.open(index) as file:
                clips[index] = audio.open_clip(file)
        forms = Counter((clip.rate, clip.channels) for clip in clips.values())
        self.rate, self.channels = max(forms, key=forms.__getitem__, default=(0, 0))
        usual = (
            at
            for at, clip in clips.items()
            if (clip.rate, clip.channels) == (self.rate, self.channels)
        )
        self._usual = self.key(next(usual, 0))
        # They are closed by now, and their readers could not go to a worker.
        self._clips = {at: clip._replace(read=None) for at, clip in clips.items()}  # type: ignore[arg-type]
        self._use(options)

    def _use(self, options: AudioOptions) -> None:
        self.options = options
        for index, clip in self._clips.items():
            self._check(clip, repr(self.key(index)))
            _check_channel_axis(clip, options, repr(self.key(index)))
        self.pads = options.output_sequence_length is None
        self.fixed_shapes = self._has_fixed_labels and not self.pads
        self.surveys = {"lengths"} if self.pads else set()
        part = Part(Role.AUDIO, (0,) if self.pads else ())
        self.parts = {**self.parts, self._main: part}
        self._fill = 0 if self.pads else part.fill([self._pad_value], X, np.dtype(options.dtype))

    def decode_options(self) -> dict[str, Any]:
        options = dataclasses.asdict(self.options)
        del options["random_window"]
        options["sampling_rate"] = int(self.options.sampling_rate or self.rate)
        options["mono"] = bool(self.options.mono or self.channels == 1)
        return options | ({"pad_value": np.asarray(self._fill).item()} if self._fill else {})

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = copy.copy(self)
        source._use(dataclasses.replace(self.options, **changes))
        return source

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

    def _decoding(self) -> tuple[object, object]:
        import soundfile
        import soxr

        usual = (self.options.sampling_rate or self.rate, self.options.mono or self.channels)
        return (self.options, usual, self._fill), (
            2,  # It rises when we decode differently, so that caches are filled anew.
            soundfile.__libsndfile_version__,
            soxr.__version__,
        )

    def cache_space(self) -> CacheSpace:
        caveat = "Random windows are read anew each time; only `ordered()` views are cached."
        return super().cache_space()._replace(caveat=caveat * self.options.random_window)

    def cache_keys(self, indices: Array, reading: Reading) -> Sequence[bytes | None]:
        random = self.options.random_window and reading.random
        return [None] * len(indices) if random else super().cache_keys(indices, reading)

    def expect(self, indices: Array, reading: Reading) -> None:
        if not self.options.random_window:  # Windows are read by seeking.
            super().expect(indices, reading)

    def load(self, index: int, reading: Reading) -> Tree:
        def draw(last: int) -> int:
            return int(reading.rng(index, _WINDOW_STREAM).integers(last + 1))

        with self.paths.open(index) as file:
            self._check(clip := audio.open_clip(file), "this file")
            random = self.options.random_window and reading.random
            name, window = functools.partial(self.key, index), draw if random else None
            return decode_clip(clip, self.options, self._fill, reading.notices, name, window)

    def survey(self, indices: Array, what: str) -> Array:
        lengths: Array = np.ma.masked_all(len(indices), np.int64)
        for row, index in enumerate(indices.tolist()):
            with (
                contextlib.suppress(*BAD_FILE),
                self.paths.open(index) as file,
            ):
                lengths[row] = audio.open_clip(file).length_at(self.options.sampling_rate)
        return lengths
