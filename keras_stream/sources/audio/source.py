"""One audio file per sample."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.columns.source import LENGTH_SUFFIX
from keras_stream.errors import BAD_FILE
from keras_stream.media.audio import clips as audio
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.media.audio.reader import AUDIO_OPTION_NAMES, AudioReader
from keras_stream.media.image.files import HEADER_SAMPLE
from keras_stream.parts import Part, Role
from keras_stream.source import ReadContext, Sample
from keras_stream.sources.files.recordings import RecordingSource
from keras_stream.sources.files.user_reader import UserReader
from keras_stream.storage.paths import PathTable

INPUT_NAME = "audio"
LENGTH_NAME = INPUT_NAME + LENGTH_SUFFIX


class AudioSource(RecordingSource):
    """Decodes a clip for each sample."""

    decode_option_names = AUDIO_OPTION_NAMES

    def __init__(
        self,
        paths: PathTable,
        options: AudioOptions,
        labels: Labels | Outputs | None = None,
        weights: Array | None = None,
        pad_value: Any = None,
        like: AudioReader | None = None,
        times: Array | None = None,
        lengths: bool = False,
        user_reader: UserReader | None = None,
    ) -> None:
        """Sample the clips. `like`, the reader of other clips, takes the place of the options."""
        super().__init__(paths, labels, weights, times, user_reader)
        self.has_lengths = lengths
        if lengths:
            self._main = (0, INPUT_NAME)
            self.parts[0, LENGTH_NAME] = Part(Role.NUMBERS)
        clips = {}
        some = paths.spread(HEADER_SAMPLE) if times is None else [own[0] for own in self._probed()]
        for index in some:
            # A bad file is reported when it is read, where `on_error` applies.
            with contextlib.suppress(*BAD_FILE), self._recording(index) as recording:
                clips[paths[index]] = audio.open_clip(*recording, form_only=True)
        self._check_unit()
        self._use(like.for_other_clips(clips) if like else AudioReader(options, clips, pad_value))

    def _use(self, reader: AudioReader) -> None:
        self.reader, self.random_window = reader, reader.options.random_window
        self.pads = reader.varies
        self.fixed_shapes = self._has_fixed_labels and not self.pads
        self.surveys = {"lengths"} if self.pads else set()
        self.parts = {**self.parts, self._main: reader.part}

    def decode_options(self) -> dict[str, Any] | None:
        return None if self.user_reader else self.reader.public_options()

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = copy.copy(self)
        source._use(self.reader.with_options(changes))
        return source

    def _decoding(self) -> tuple[object, object]:
        settings, libraries = self.reader.decoding()
        settings = self._with_reader(settings)
        return (settings, LENGTH_NAME) if self.has_lengths else settings, libraries

    def _duration(self, index: int) -> float:
        with self._recording(index) as recording:
            clip = audio.open_clip(*recording)
        return clip.frames / clip.rate

    def _as_inputs(self, loaded: Tree) -> dict[str, Tree]:
        return dict(loaded) if self.has_lengths else super()._as_inputs(loaded)

    def expect(self, indices: Array, reading: ReadContext) -> None:
        # Windows and segments are read by seeking.
        if not self.random_window and self._times is None:
            super().expect(indices, reading)

    def raw(self, index: int) -> Sample:
        if self._times is not None or self.has_lengths:  # No file holds just that sample.
            return super().raw(index)
        return self.assemble(index, self._from_reader(index) or self.paths.read(index))

    def load(self, index: int, reading: ReadContext) -> Tree:
        segment, name = self._segment(index), functools.partial(self.key, index)
        with self._recording(index) as recording:
            clip = audio.open_clip(*recording)
            samples = self.reader.decode(clip, index, reading, name, segment)
        if not self.has_lengths:
            return samples
        length = np.array(self.reader.length(clip, segment), np.int32)
        return {INPUT_NAME: samples, LENGTH_NAME: length}

    def survey(self, indices: Array, what: str) -> Array:
        lengths: Array = np.ma.masked_all(len(indices), np.int64)
        for row, index in enumerate(indices.tolist()):
            with contextlib.suppress(*BAD_FILE), self._recording(index) as recording:
                lengths[row] = self.reader.length(audio.open_clip(*recording), self._segment(index))
        return lengths
