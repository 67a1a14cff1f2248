"""One audio file per sample."""

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.errors import BAD_FILE
from keras_stream.media.audio import clips as audio
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.media.audio.reader import AUDIO_OPTION_NAMES, AudioReader
from keras_stream.media.image.files import HEADER_SAMPLE
from keras_stream.media.random_windows import RANDOM_WINDOWS
from keras_stream.source import CacheSpace, ReadContext, Sample
from keras_stream.sources.files.source import FileSource
from keras_stream.storage.paths import PathTable


class AudioSource(FileSource):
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
    ) -> None:
        """Sample the clips. `like`, the reader of other clips, takes the place of the options."""
        super().__init__(paths, labels, weights)
        clips = {}
        for index in paths.spread(HEADER_SAMPLE):
            # A bad file is reported when it is read, where `on_error` applies.
            with contextlib.suppress(*BAD_FILE), paths.open(index) as file:
                clips[self.key(index)] = audio.open_clip(file)
        self._use(like.for_other_clips(clips) if like else AudioReader(options, clips, pad_value))

    def _use(self, reader: AudioReader) -> None:
        self.reader = reader
        self.pads = reader.varies
        self.fixed_shapes = self._has_fixed_labels and not self.pads
        self.surveys = {"lengths"} if self.pads else set()
        self.parts = {**self.parts, self._main: reader.part}

    def decode_options(self) -> dict[str, Any]:
        return self.reader.public_options()

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = copy.copy(self)
        source._use(self.reader.with_options(changes))
        return source

    def _decoding(self) -> tuple[object, object]:
        return self.reader.decoding()

    def cache_space(self) -> CacheSpace:
        caveat = RANDOM_WINDOWS if self.reader.options.random_window else ""
        return super().cache_space()._replace(caveat=caveat)

    def cache_keys(self, indices: Array, reading: ReadContext) -> Sequence[bytes | None]:
        random = self.reader.is_random(reading)
        return [None] * len(indices) if random else super().cache_keys(indices, reading)

    def expect(self, indices: Array, reading: ReadContext) -> None:
        if not self.reader.options.random_window:  # Windows are read by seeking.
            super().expect(indices, reading)

    def raw(self, index: int) -> Sample:
        return self.assemble(index, self.paths.read(index))

    def load(self, index: int, reading: ReadContext) -> Tree:
        with self.paths.open(index) as file:
            return self.reader.decode(file, index, reading, functools.partial(self.key, index))

    def survey(self, indices: Array, what: str) -> Array:
        lengths: Array = np.ma.masked_all(len(indices), np.int64)
        for row, index in enumerate(indices.tolist()):
            with contextlib.suppress(*BAD_FILE), self.paths.open(index) as file:
                lengths[row] = self.reader.length(file)
        return lengths
