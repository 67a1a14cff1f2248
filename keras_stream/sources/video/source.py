"""One video file per sample."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import cv2
import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.media.image.options import ImageOptions, UsualSize
from keras_stream.media.random_windows import WINDOW_STREAM
from keras_stream.media.video.frames import library
from keras_stream.media.video.options import VIDEO_OPTION_NAMES, VideoOptions
from keras_stream.media.video.reader import VideoReader
from keras_stream.parts import Part, Role
from keras_stream.source import ReadContext
from keras_stream.sources.files.recordings import RecordingSource
from keras_stream.sources.files.user_reader import UserReader
from keras_stream.storage.paths import PathTable


class VideoSource(RecordingSource):
    """Decodes some frames for each sample."""

    decode_option_names = VIDEO_OPTION_NAMES

    def __init__(
        self,
        paths: PathTable,
        options: VideoOptions,
        labels: Labels | Outputs | None = None,
        weights: Array | None = None,
        times: Array | None = None,
        user_reader: UserReader | None = None,
    ) -> None:
        library()
        super().__init__(paths, labels, weights, times, user_reader)
        self._use(options)
        self._check_unit()

    def _use(self, options: VideoOptions) -> None:
        self.options, self.random_window = options, options.random_window
        image = options.image
        self.fixed_shapes = self._has_fixed_labels and image.fixes_shape
        rank = 4 if image.data_format == "channels_first" else 0
        part = Part(Role.IMAGE, () if image.fixes_shape else (1, 2), channels_first=rank)
        if isinstance(image.image_size, UsualSize):
            part = part._replace(shrunk_to=image.image_size)
        self.parts = {**self.parts, self._main: part}

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = copy.copy(self)
        source._use(self.options.changed(changes))
        return source

    def decode_options(self) -> dict[str, Any] | None:
        return None if self.user_reader else self.options.public()

    def image_options(self) -> Mapping[TreePath, ImageOptions]:
        return {self._main: self.options.image}

    def _decoding(self) -> tuple[object, object]:
        # The first item rises when we decode differently, so that caches are filled anew.
        settings = self.options, self._follower is not None
        return self._with_reader(settings), (3, library().__version__, cv2.__version__)

    def expect(self, indices: Array, reading: ReadContext) -> None:
        """Fetch nothing ahead, since files may be long and are read by seeking."""

    def _duration(self, index: int) -> float:
        with self._recording(index) as (file, remember):
            return VideoReader(self.options).duration(file, remember)

    def load(self, index: int, reading: ReadContext) -> Tree:
        is_random = self.random_window and reading.random
        draw = reading.rng(index, WINDOW_STREAM).random() if is_random else 0
        reader = VideoReader(self.options, self._follower is not None, self.labels_follow_loaded)
        with self._recording(index) as (file, remember):
            frames, size = reader.decode(file, remember, self._segment(index), draw)
        if not self.labels_follow_loaded:
            return frames
        return frames, np.array([*size, *size, 1], np.int32)
