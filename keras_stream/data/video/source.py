"""One video file per sample."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import cv2
import numpy as np

from keras_stream._util.checks import check_choice, check_flag, check_integer, is_real
from keras_stream._util.trees import Array, Tree
from keras_stream.data.audio.reader import RANDOM_WINDOWS, WINDOW_STREAM
from keras_stream.data.files import FileSource
from keras_stream.data.images.options import ImageOptions, UsualSize, fit_to_size
from keras_stream.data.labels import Labels, Outputs
from keras_stream.data.video.cuts import sniff
from keras_stream.data.video.frames import Timeline, Video, library
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.source import CacheSpace, Decodes, Part, Reading, Role
from keras_stream.storage.copies import Copies
from keras_stream.storage.listing import FileKind
from keras_stream.storage.paths import PathTable

VIDEO_FILES = FileKind(
    "video",
    extensions=(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv"),
    unsupported=(".h264", ".h265", ".hevc", ".yuv", ".y4m", ".rm", ".rmvb", ".mxf", ".dv", ".m3u8"),
    rare=(".ts", ".mts", ".m2ts", ".3gp", ".ogv", ".asf", ".vob", ".gif"),
    recognise=sniff,
)
_OF_TIME = ("frames", "fps", "random_window")
_NOT_FOR_VIDEO = ("dtype", "reduced_decode", "exif_transpose")
VIDEO_OPTION_NAMES = (
    *_OF_TIME,
    *(it.name for it in dataclasses.fields(ImageOptions) if it.name not in _NOT_FOR_VIDEO),
)
_MOST_FRAMES = 100_000
_LONG_FILE = 32 << 20
_ROUNDING_SECONDS = 0.0011  # Matroska keeps whole milliseconds.


@dataclasses.dataclass(frozen=True)
class VideoOptions:
    """See `VideoFolderSequence` for what each one means."""

    frames: int = 16
    fps: float | None = None
    random_window: bool = False
    image: ImageOptions = dataclasses.field(default_factory=ImageOptions)

    def __post_init__(self) -> None:
        if check_integer("frames", self.frames, 1) > _MOST_FRAMES:
            raise ArgumentError(f"`frames` may be at most {_MOST_FRAMES:,}. Found {self.frames}.")
        check_flag("random_window", self.random_window)
        check_choice("color_mode", self.image.color_mode, ("rgb", "grayscale"))
        if self.fps is not None and not (is_real(self.fps) and 0 < self.fps < math.inf):
            raise ArgumentError(f"`fps` must be a positive number or None. Found {self.fps!r}.")
        if self.random_window and self.fps is None:
            raise ArgumentError(
                "Without `fps` the frames span the whole clip, so there is no window to move.",
                Fix("fps", purpose="with `random_window=True`"),
            )

    def changed(self, changes: Mapping[str, Any]) -> "VideoOptions":
        image = self.image.changed({n: it for n, it in changes.items() if n not in _OF_TIME})
        own = {name: it for name, it in changes.items() if name in _OF_TIME}
        return dataclasses.replace(self, image=image, **own)

    def choose(self, seconds: Array, draw: float = 0) -> Array:
        """Frame numbers. `draw`, from 0 to below 1, places the window."""
        last = len(seconds) - 1
        if self.fps is None:
            numbers = np.linspace(0, max(last, self.frames - 1), self.frames).round()
            return np.minimum(numbers.astype(np.int64), last)
        times = np.arange(self.frames) / self.fps
        starts = seconds.searchsorted(seconds[-1] - times[-1] + _ROUNDING_SECONDS, "right")
        times += seconds[int(draw * starts)] + _ROUNDING_SECONDS
        return seconds.searchsorted(times, "right") - 1


class VideoSource(FileSource, Decodes):
    """Decodes some frames for each sample."""

    decode_option_names = VIDEO_OPTION_NAMES

    def __init__(
        self,
        paths: PathTable,
        options: VideoOptions,
        labels: Labels | Outputs | None = None,
        weights: Array | None = None,
    ) -> None:
        library()
        super().__init__(paths, labels, weights)
        self._use(options)

    def _use(self, options: VideoOptions) -> None:
        self.options, image = options, options.image
        self.fixed_shapes = self._has_fixed_labels and image.fixes_shape
        rank = 4 * (image.data_format == "channels_first")
        part = Part(Role.IMAGE, () if image.fixes_shape else (1, 2), channels_first=rank)
        if isinstance(image.image_size, UsualSize):
            part = part._replace(shrunk_to=image.image_size)
        self.parts = {**self.parts, self._main: part}

    def decode_options(self) -> None:
        return None

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = copy.copy(self)
        source._use(self.options.changed(changes))
        return source

    def _decoding(self) -> tuple[object, object]:
        # The first item rises when we decode differently, so that caches are filled anew.
        return self.options, (1, library().__version__, cv2.__version__)

    def _is_random(self, reading: Reading) -> bool:
        return self.options.random_window and reading.random

    def cache_space(self) -> CacheSpace:
        return super().cache_space()._replace(caveat=RANDOM_WINDOWS * self.options.random_window)

    def cache_keys(self, indices: Array, reading: Reading) -> Sequence[bytes | None]:
        random = self._is_random(reading)
        return [None] * len(indices) if random else super().cache_keys(indices, reading)

    def expect(self, indices: Array, reading: Reading) -> None:
        """Files may be long, and are read by seeking."""

    def _fit(self, pixels: Array) -> Array:
        pixels = fit_to_size(pixels, self.options.image.for_size(*pixels.shape[:2]))
        is_grey = self.options.image.color_mode == "grayscale"
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None] if is_grey else pixels

    @contextlib.contextmanager
    def video(self, index: int) -> Iterator[tuple[Video, Timeline]]:
        """The packets of a long file are gone through only once."""
        with self.paths.open(index) as file:
            is_long = file.seek(0, os.SEEK_END) > _LONG_FILE
            file.seek(0)
            with Video(file, self._fit, self.options.image.max_pixels).opened() as video:
                if not is_long:
                    yield video, video.timeline()
                    return
                storage, path = self.paths.storage, self.paths[index]
                copies = Copies(storage.identify(path), storage.stamp(path))
                what = "timeline", library().__version__
                yield video, Timeline(**copies.facts(what, lambda: video.timeline()._asdict()))

    def load(self, index: int, reading: Reading) -> Tree:
        draw = reading.rng(index, WINDOW_STREAM).random() if self._is_random(reading) else 0
        with self.video(index) as (video, timeline):
            frames = video.frames(timeline, functools.partial(self.options.choose, draw=draw))
        if len({frame.shape for frame in frames}) > 1:
            raise DataError(
                "its frames change in size.", Fix("image_size", purpose="to resize them")
            )
        return np.stack(frames)
