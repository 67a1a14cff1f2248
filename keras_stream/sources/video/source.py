"""One video file per sample."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import cv2
import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.media.image.geometry import Geometry
from keras_stream.media.image.options import ImageOptions, UsualSize, fit_to_size
from keras_stream.media.random_windows import RANDOM_WINDOWS, WINDOW_STREAM
from keras_stream.media.video.frames import Timeline, Video, library
from keras_stream.media.video.options import VIDEO_OPTION_NAMES, VideoOptions
from keras_stream.parts import Part, Role
from keras_stream.source import CacheSpace, ReadContext
from keras_stream.sources.files.source import FileSource
from keras_stream.storage.derived import DerivedFiles
from keras_stream.storage.paths import PathTable

_LONG_FILE = 32 << 20
_MOST_PIXELS = 1 << 31


class VideoSource(FileSource):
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
        self.options = options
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

    def image_options(self) -> Mapping[TreePath, ImageOptions]:
        return {self._main: self.options.image}

    def _decoding(self) -> tuple[object, object]:
        # The first item rises when we decode differently, so that caches are filled anew.
        settings = self.options, self._follower is not None
        return settings, (3, library().__version__, cv2.__version__)

    def _is_random(self, reading: ReadContext) -> bool:
        return self.options.random_window and reading.random

    def cache_space(self) -> CacheSpace:
        caveat = RANDOM_WINDOWS if self.options.random_window else ""
        return super().cache_space()._replace(caveat=caveat)

    def cache_keys(self, indices: Array, reading: ReadContext) -> Sequence[bytes | None]:
        random = self._is_random(reading)
        return [None] * len(indices) if random else super().cache_keys(indices, reading)

    def expect(self, indices: Array, reading: ReadContext) -> None:
        """Fetch nothing ahead, since files may be long and are read by seeking."""

    def _fit(self, sizes: set[tuple[int, ...]], pixels: Array, shown: tuple[int, int]) -> Array:
        """Bring a frame, whose size in square pixels is `shown`, to what the options ask for."""
        sizes.add(pixels.shape[:2])
        image = self.options.image
        keeps_aspect = image.crop_to_aspect_ratio or image.pad_to_aspect_ratio
        is_stretched = shown != pixels.shape[:2] and (keeps_aspect or not image.image_size)
        if is_stretched and self._follower is not None:
            raise ArgumentError(
                "A video's pixels are not square, so its coordinates may count either those or "
                "the ones that a player shows.",
                Fix("image_size", purpose="without cropping or padding, if they count the stored"),
            )
        image = image.for_size(*shown)
        height, width = image.image_size or shown
        if self.options.frames * height * width > _MOST_PIXELS:
            raise DataError(
                f"{self.options.frames:,} frames of {height:,} x {width:,} are over the limit of "
                f"{_MOST_PIXELS:,} pixels for a clip.",
                Fix("image_size", purpose="or fewer `frames`"),
            )
        if is_stretched and (keeps_aspect or not image.image_size):
            stretch = Geometry(pixels.shape[:2], None, shown)
            pixels = stretch.apply(pixels, image.interpolation, image.antialias, 0)
        pixels = fit_to_size(pixels, image)
        is_grey = self.options.image.color_mode == "grayscale"
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None] if is_grey else pixels

    @contextlib.contextmanager
    def video(
        self, index: int, sizes: set[tuple[int, ...]] | None = None
    ) -> Iterator[tuple[Video, Timeline]]:
        """Open a file, with its timeline. That of a long file is kept, so it is made only once.

        `sizes` collects the stored sizes of the frames that are decoded.
        """
        fit = functools.partial(self._fit, set() if sizes is None else sizes)
        with self.paths.open(index) as file:
            is_long = file.seek(0, os.SEEK_END) > _LONG_FILE
            file.seek(0)
            with Video(file, fit, self.options.image.max_pixels).opened() as video:
                if not is_long:
                    yield video, video.timeline()
                    return
                storage = self.paths.storage
                path = self.paths[index]
                copies = DerivedFiles(storage.identify(path), storage.stamp(path), by_folder=True)
                what = "steady timeline", library().__version__
                yield video, Timeline(**copies.facts(what, lambda: video.timeline()._asdict()))

    def load(self, index: int, reading: ReadContext) -> Tree:
        draw = reading.rng(index, WINDOW_STREAM).random() if self._is_random(reading) else 0
        sizes: set[tuple[int, ...]] = set()
        with self.video(index, sizes) as (video, timeline):
            if self.options.fps:
                video.check_has_clock()
            if self.labels_follow_loaded and any(video.margins):
                raise DataError(
                    "it declares a crop, so its coordinates may count either the stored pixels or "
                    "the shown ones. Convert it to a file that stores just what was labelled."
                )
            frames = video.frames(timeline, functools.partial(self.options.choose, draw=draw))
        if len({frame.shape for frame in frames}) > 1:
            raise DataError(
                "its frames change in size.", Fix("image_size", purpose="to resize them")
            )
        if not self.labels_follow_loaded:
            return np.stack(frames)
        if len(sizes) > 1:
            raise DataError("its frames change in size, so its coordinates fit only some of them.")
        size = sizes.pop()
        return np.stack(frames), np.array([*size, *size, 1], np.int32)
