"""Opens video files, in class folders or in a list."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

from keras_stream.media.video.files import VIDEO_FILES
from keras_stream.media.video.options import FRAME_SIZE, VideoOptions
from keras_stream.sources.arguments import WITHOUT_KERAS, Caller
from keras_stream.sources.files.list_opener import open_list
from keras_stream.sources.files.listed import Listed
from keras_stream.sources.files.opener import FilesRecipe, Medium, open_folder
from keras_stream.sources.files.user_recordings import FrameReader
from keras_stream.sources.images.opener import sized_options
from keras_stream.sources.keywords import (
    CommonKeywords,
    FileKeywords,
    Folder,
    FolderKeywords,
    FrameKeywords,
    ListKeywords,
    MoreKeywords,
    ReaderKeywords,
    Size,
    TextKeywords,
    VideoKeywords,
    pick,
)
from keras_stream.sources.opened import Opened
from keras_stream.sources.video.source import VideoSource


class MoreVideoFolderKeywords(FrameKeywords, MoreKeywords):
    """The `**options` of `VideoFolderSequence`."""


class VideoFolderKeywords(
    MoreVideoFolderKeywords,
    FolderKeywords,
    VideoKeywords,
    ReaderKeywords,
    FileKeywords,
    CommonKeywords,
):
    """The `**options` of its opener."""


class MoreVideoListKeywords(FrameKeywords, TextKeywords, FileKeywords, MoreKeywords):
    """The `**options` of `VideoListSequence`."""


class VideoListKeywords(
    MoreVideoListKeywords, ListKeywords, VideoKeywords, ReaderKeywords, CommonKeywords
):
    """The `**options` of its opener."""


@dataclasses.dataclass(frozen=True)
class Videos(Medium):
    """Video files, and which of their frames to decode."""

    kind = VIDEO_FILES
    input_name = "video"
    has_time = True
    reader_class = FrameReader

    options: VideoOptions
    user_reader: FrameReader | None = None

    @classmethod
    def of(cls, caller: Caller, image_size: Size, options: Mapping[str, Any]) -> "Videos":
        given = sized_options(caller, image_size, options) | pick(options, VideoKeywords)
        return cls(VideoOptions().changed(given), FrameReader.of(options.get("reader")))

    def source(self, listed: Listed) -> VideoSource:
        return VideoSource(
            listed.paths,
            self.options,
            listed.labels,
            listed.weights,
            listed.times,
            self.user_reader,
        )

    def source_like(self, original: VideoSource, listed: Listed) -> VideoSource:
        return Videos(original.options, self.user_reader).source(listed)


def open_video_folder(
    directory: Folder,
    *,
    image_size: Size = FRAME_SIZE,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[VideoFolderKeywords],
) -> Opened[FilesRecipe]:
    """Open what `VideoFolderSequence` reads."""
    checked = caller.check(open_video_folder, options)
    return open_folder(Videos.of(caller, image_size, options), directory, caller, options, checked)


def open_video_list(
    paths: Any,
    labels: Any = None,
    *,
    image_size: Size = FRAME_SIZE,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[VideoListKeywords],
) -> Opened[FilesRecipe]:
    """Open what `VideoListSequence` reads."""
    checked = caller.check(open_video_list, options)
    return open_list(Videos.of(caller, image_size, options), paths, labels, options, checked)
