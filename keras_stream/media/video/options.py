"""The options that say which frames of a video are read, and in what size."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_flag, check_integer, is_real
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, Fix
from keras_stream.media.image.options import IMAGE_OPTION_NAMES, ImageOptions, UsualSize
from keras_stream.media.segments import Segment

FRAME_SIZE = UsualSize((224, 224))
_OF_TIME = ("frames", "fps", "random_window")
_NOT_FOR_VIDEO = ("dtype", "reduced_decode", "exif_transpose", "first_frame")
VIDEO_OPTION_NAMES = (
    *_OF_TIME,
    *(name for name in IMAGE_OPTION_NAMES if name not in _NOT_FOR_VIDEO),
)
_MOST_FRAMES = 100_000
_ROUNDING_SECONDS = 0.0011  # Matroska keeps whole milliseconds.


@dataclasses.dataclass(frozen=True)
class VideoOptions:
    """How videos are decoded. `VideoFolderSequence` describes each option."""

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
        of_image = {name: value for name, value in changes.items() if name not in _OF_TIME}
        of_time = {name: value for name, value in changes.items() if name in _OF_TIME}
        return dataclasses.replace(self, image=self.image.changed(of_image), **of_time)

    def public(self) -> dict[str, Any]:
        """The arguments that make `load_video` decode as an ordered view does."""
        of_image = {
            name: getattr(self.image, name) for name in VIDEO_OPTION_NAMES if name not in _OF_TIME
        }
        size = self.image.image_size
        of_image["image_size"] = size and [int(side) for side in size]
        return {"frames": int(self.frames), "fps": self.fps and float(self.fps), **of_image}

    def choose(self, seconds: Array, draw: float = 0, segment: Segment | None = None) -> Array:
        """The numbers of the frames to read. `draw`, from 0 to below 1, places the window."""
        if segment:
            first, end = seconds.searchsorted(np.array(segment) - _ROUNDING_SECONDS).tolist()
            if first == end:  # No frame begins in it, so it shows the one before.
                first, end = max(0, first - 1), max(1, end)
            return np.asarray(first + self.choose(seconds[first:end], draw))
        last = len(seconds) - 1
        if self.fps is None:
            numbers = np.linspace(0, max(last, self.frames - 1), self.frames).round()
            return np.minimum(numbers.astype(np.int64), last)
        times = np.arange(self.frames) / self.fps
        starts = seconds.searchsorted(seconds[-1] - times[-1] + _ROUNDING_SECONDS, "right")
        times += seconds[int(draw * starts)] + _ROUNDING_SECONDS
        return seconds.searchsorted(times, "right") - 1
