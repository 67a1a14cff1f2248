"""Sequences of video files."""

from collections.abc import Sequence
from typing import Any, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.media.video.options import FRAME_SIZE, VideoOptions
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.listed import ListSequence
from keras_stream.sequences.option_groups import EVERY, FILE, FOLDER, IMAGE, LIST, TEXT, VIDEO
from keras_stream.sequences.signatures import shows_options
from keras_stream.sources.arguments import FileOptions
from keras_stream.sources.files.listed import ListOptions
from keras_stream.sources.files.opener import FolderOptions
from keras_stream.sources.keywords import (
    ClassNames,
    Folder,
    LabelMode,
    LabelSeparator,
    Size,
    UserRead,
)
from keras_stream.sources.video.opener import (
    MoreVideoFolderKeywords,
    MoreVideoListKeywords,
    Videos,
    open_video_folder,
    open_video_list,
)


@shows_options(FOLDER, VIDEO, IMAGE, FILE, EVERY)
class VideoFolderSequence(FileSequence):
    """Reads a folder with one subfolder of videos per class. It needs the `video` extra.

    Batches are uint8 of shape (batch, frames, height, width, 3). The rotation and the shape of
    pixels that the file declares are applied, and a clip that is too short repeats its last frame.

    Args:
        directory: The folder.
        reader: For any other format, a function from a local path to `(frames, fps)`, with uint8
            frames of the shape (frames, height, width, 3). A dict from endings to
            functions chooses the files.
        **options: The folder options, video options, file options and options of every sequence.
            The image options apply to each frame, but for `dtype`, `reduced_decode`,
            `exif_transpose` and `first_frame`.

    Example:

    ```python
    seq = ks.VideoFolderSequence("clips", frames=4, fps=5, image_size=32, random_window=True)
    ```
    """

    _find_splits = staticmethod(Videos.find_splits)

    def __init__(
        self,
        directory: Folder,
        frames: int = VideoOptions.frames,
        fps: float | None = None,
        image_size: Size = FRAME_SIZE,
        random_window: bool = VideoOptions.random_window,
        *,
        labels: Any = FolderOptions.labels,
        label_mode: str | None = FolderOptions.label_mode,
        class_names: Sequence[str] | None = None,
        validation_split: float | None = None,
        subset: str | None = None,
        follow_links: bool = FolderOptions.follow_links,
        verbose: bool = FileOptions.verbose,
        storage_options: dict[str, Any] | None = None,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        reader: UserRead | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreVideoFolderKeywords],
    ) -> None:
        opened = open_video_folder(
            directory,
            frames=frames,
            fps=fps,
            image_size=image_size,
            random_window=random_window,
            labels=labels,
            label_mode=label_mode,
            class_names=class_names,
            validation_split=validation_split,
            subset=subset,
            follow_links=follow_links,
            verbose=verbose,
            storage_options=storage_options,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            reader=reader,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)


@shows_options(LIST, VIDEO, IMAGE, TEXT, FILE, EVERY)
class VideoListSequence(ListSequence):
    """Reads a list of videos. `from_table` takes the list from a CSV file or a DataFrame.

    Args:
        paths: The files.
        labels: One per file, as for `ImageListSequence`.
        reader: As for `VideoFolderSequence`.
        **options: The list options, video options, file options and options of every sequence, and
            the image options that `VideoFolderSequence` takes. For captions, also the text options.

    Example:

    ```python
    seq = ks.VideoListSequence(["clips/up/0.mp4", "clips/down/0.mp4"], ["up", "down"], frames=4)
    ```
    """

    _ks_medium = Videos

    def __init__(
        self,
        paths: Any,
        labels: Any = None,
        *,
        image_size: Size = FRAME_SIZE,
        frames: int = VideoOptions.frames,
        fps: float | None = None,
        random_window: bool = VideoOptions.random_window,
        label_mode: LabelMode | None = ListOptions.label_mode,
        class_names: ClassNames = None,
        label_separator: LabelSeparator = None,
        sample_weight: Any = None,
        directory: Folder | None = None,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        reader: UserRead | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreVideoListKeywords],
    ) -> None:
        opened = open_video_list(
            paths,
            labels,
            image_size=image_size,
            frames=frames,
            fps=fps,
            random_window=random_window,
            label_mode=label_mode,
            class_names=class_names,
            label_separator=label_separator,
            sample_weight=sample_weight,
            directory=directory,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            reader=reader,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)
