"""Makes one array of the frames that the options ask for."""

import functools
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.media.image.geometry import Geometry
from keras_stream.media.image.options import fit_to_size
from keras_stream.media.segments import Remember, Segment
from keras_stream.media.video.frames import Timeline, Video, library
from keras_stream.media.video.options import VideoOptions

_MOST_PIXELS = 1 << 31


class VideoReader(NamedTuple):
    """Decodes the clips of one data set."""

    options: VideoOptions
    has_coordinates: bool = False
    """True if boxes or keypoints lie in the frames."""
    needs_stored_size: bool = False
    """True if those must be moved, which goes by the size of the stored frames."""

    def decode(
        self, file: BinaryIO, remember: Remember | None, segment: Segment | None, draw: float = 0
    ) -> tuple[Array, tuple[int, ...]]:
        """The frames, and their stored size. `draw`, from 0 to below 1, places the window."""
        sizes: set[tuple[int, ...]] = set()
        fit = functools.partial(self._fit, sizes)
        with Video(file, fit, self.options.image.max_pixels).opened() as video:
            timeline = _timeline(video, remember)
            if self.options.fps or segment:
                video.check_has_clock(for_segment=segment is not None)
            if self.needs_stored_size and any(video.margins):
                raise DataError(
                    "it declares a crop, so its coordinates may count either the stored pixels or "
                    "the shown ones. Convert it to a file that stores just what was labelled."
                )
            if segment:
                segment.check_fits(video.duration(timeline.shown))
            choose = functools.partial(self.options.choose, draw=draw, segment=segment)
            frames = video.frames(timeline, choose)
        if len({frame.shape for frame in frames}) > 1:
            raise DataError(
                "its frames change in size.", Fix("image_size", purpose="to resize them")
            )
        if self.needs_stored_size and len(sizes) > 1:
            raise DataError("its frames change in size, so its coordinates fit only some of them.")
        return np.stack(frames), sizes.pop()

    def duration(self, file: BinaryIO, remember: Remember | None) -> float:
        fit = functools.partial(self._fit, set())
        with Video(file, fit, self.options.image.max_pixels).opened() as video:
            return video.duration(_timeline(video, remember).shown)

    def _fit(self, sizes: set[tuple[int, ...]], pixels: Array, shown: tuple[int, int]) -> Array:
        """Bring a frame, whose size in square pixels is `shown`, to what the options ask for."""
        sizes.add(pixels.shape[:2])
        image = self.options.image
        keeps_aspect = image.crop_to_aspect_ratio or image.pad_to_aspect_ratio
        is_stretched = shown != pixels.shape[:2] and (keeps_aspect or not image.image_size)
        if is_stretched and self.has_coordinates:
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


def _timeline(video: Video, remember: Remember | None) -> Timeline:
    if remember is None:
        return video.timeline()
    what = "steady timeline", library().__version__
    return Timeline(**remember(what, lambda: video.timeline()._asdict()))
