"""Sequences of video files."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from keras_stream.data.files import index_folder
from keras_stream.data.images.options import UsualSize
from keras_stream.data.lists.like import FileRecipe
from keras_stream.data.lists.listed import Listed, ListOptions
from keras_stream.data.video.source import (
    VIDEO_FILES,
    VIDEO_OPTION_NAMES,
    VideoOptions,
    VideoSource,
)
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.listed import ListSequence
from keras_stream.source import Source

_USUAL_SIZE = UsualSize((224, 224))


def _split_video_options(owner: object, keywords: dict[str, Any], **named: Any) -> VideoOptions:
    taken = {name: keywords.pop(name) for name in VIDEO_OPTION_NAMES if name in keywords}
    checked_options(owner, keywords, *VIDEO_OPTION_NAMES)
    taken["data_format"] = taken.get("data_format") or keras.config.image_data_format()
    if taken.get("shorter_side") is not None and isinstance(named["image_size"], UsualSize):
        del named["image_size"]
    return VideoOptions().changed(taken | named)


def _videos_like(original: Source, listed: Listed) -> VideoSource:
    assert isinstance(original, VideoSource)
    return VideoSource(listed.paths, original.options, listed.labels, listed.weights)


class VideoFolderSequence(FileSequence):
    """Reads a folder with one subfolder of videos per class. It needs the `video` extra.

    Batches are uint8 of shape (batch, frames, height, width, 3). A rotation that the file declares
    is applied, and a clip that is too short repeats its last frame.

    Args:
        directory: The folder.
        **options: The folder options, video options, file options and options of every sequence.
            The image options apply to each frame, but for `dtype`, `reduced_decode` and
            `exif_transpose`.

    Video options:
        frames: The number of frames in a sample. By default they are spread over the whole clip.
        fps: Take this many frames a second, by their time stamps, from the start of the clip.
        random_window: With `fps`, start at a new random frame in each pass. `ordered()` views
            start at the first.

    Example:

    ```python
    seq = ks.VideoFolderSequence("clips", frames=4, fps=5, image_size=32, random_window=True)
    ```
    """

    _ks_kind = VIDEO_FILES

    def __init__(
        self,
        directory: str | os.PathLike[str],
        frames: int = VideoOptions.frames,
        fps: float | None = None,
        image_size: tuple[int, int] | int | None = _USUAL_SIZE,
        random_window: bool = False,
        *,
        labels: Any = "inferred",
        label_mode: str | None = "int",
        class_names: Sequence[str] | None = None,
        validation_split: float | None = None,
        subset: str | None = None,
        follow_links: bool = False,
        verbose: bool = True,
        storage_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        timing = {"frames": frames, "fps": fps, "random_window": random_window}
        chosen = _split_video_options(self, options, image_size=image_size, **timing)
        how = label_mode, class_names, follow_links, verbose, storage_options
        paths, found = index_folder(directory, VIDEO_FILES, labels, *how)
        super().__init__(VideoSource(paths, chosen, found), **options)
        self._ks_recipe = FileRecipe.of_folder(
            VIDEO_FILES, found, labels, class_names, follow_links, verbose, storage_options
        )
        self._keep_subset(validation_split, subset)

    def _source_like(self, listed: Listed) -> Source:
        return _videos_like(self._ks_loader.source, listed)


class VideoListSequence(ListSequence):
    """Reads a list of videos. `from_table` takes the list from a CSV file or a DataFrame.

    Args:
        paths: The files.
        labels: One per file, as for `ImageListSequence`.
        **options: The list options, video options, file options and options of every sequence, and
            the image options that `VideoFolderSequence` takes.

    Example:

    ```python
    seq = ks.VideoListSequence(["clips/up/0.mp4", "clips/down/0.mp4"], ["up", "down"], frames=4)
    ```
    """

    _ks_kind = VIDEO_FILES

    def __init__(
        self,
        paths: Any,
        labels: Any = None,
        *,
        image_size: tuple[int, int] | int | None = _USUAL_SIZE,
        **options: Any,
    ) -> None:
        listed = ListOptions.take(options)
        chosen = _split_video_options(self, options, image_size=image_size)
        read = listed.read(paths, labels, VIDEO_FILES)
        source = VideoSource(read.paths, chosen, read.labels, read.weights)
        source.add_inputs("video", read.inputs)
        super().__init__(source, **options)
        self._ks_loader.columns = read.columns
        self._ks_recipe = FileRecipe.of_list(VIDEO_FILES, listed, read)

    def _source_like(self, listed: Listed) -> Source:
        source = _videos_like(self._ks_loader.source, listed)
        return self._with_inputs(source, "video", listed.inputs)
