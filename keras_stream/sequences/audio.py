"""Sequences of audio files."""

from collections.abc import Sequence
from typing import Any, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.listed import ListSequence
from keras_stream.sequences.option_groups import AUDIO, EVERY, FILE, FOLDER, LIST, TEXT
from keras_stream.sequences.signatures import shows_options
from keras_stream.sources.arguments import FORMAT, FileOptions
from keras_stream.sources.audio.opener import (
    MoreAudioListKeywords,
    Sounds,
    open_audio_folder,
    open_audio_list,
)
from keras_stream.sources.files.listed import ListOptions
from keras_stream.sources.files.opener import FolderOptions
from keras_stream.sources.keywords import (
    ClassNames,
    Folder,
    LabelMode,
    LabelSeparator,
    MoreKeywords,
    UserRead,
)


@shows_options(FOLDER, AUDIO, FILE, EVERY)
class AudioFolderSequence(FileSequence):
    """Reads a folder with one subfolder of WAV, FLAC, Ogg or MP3 files per class.

    With the `video` extra it also reads M4A, AAC, WebM and the sound of MP4 files.

    It takes the arguments of `keras.utils.audio_dataset_from_directory`. Batches are
    (batch, samples, channels), with values from -1 to 1.

    Args:
        directory: The folder.
        ragged: It must be False, because batches are NumPy arrays.
        format: It has no effect, and is accepted so that Keras's calls work unchanged.
        lengths: Make `x` a dict of "audio" and "audio_length", which is the number of samples in
            each clip before padding.
        reader: For any other format, a function from a local path to `(samples, sampling_rate)`,
            with samples of the shape (samples,) or (samples, channels). A dict from endings to
            functions chooses the files.
        **options: The folder options, audio options, file options and options of every sequence.

    Example:

    ```python
    seq = ks.AudioFolderSequence("sounds", sampling_rate=8000, output_sequence_length=4000)
    ```
    """

    _find_splits = staticmethod(Sounds.find_splits)

    def __init__(
        self,
        directory: Folder,
        labels: Any = FolderOptions.labels,
        label_mode: str | None = FolderOptions.label_mode,
        class_names: Sequence[str] | None = None,
        batch_size: int | None = Options.batch_size,
        sampling_rate: int | None = None,
        output_sequence_length: int | None = None,
        ragged: bool = False,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        validation_split: float | None = None,
        subset: str | None = None,
        follow_links: bool = FolderOptions.follow_links,
        format: str = FORMAT,
        verbose: bool = FileOptions.verbose,
        *,
        random_window: bool = AudioOptions.random_window,
        mono: bool = AudioOptions.mono,
        dtype: Any = AudioOptions.dtype,
        channel_axis: bool = AudioOptions.channel_axis,
        lengths: bool = False,
        storage_options: dict[str, Any] | None = None,
        reader: UserRead | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreKeywords],
    ) -> None:
        opened = open_audio_folder(
            directory,
            labels=labels,
            label_mode=label_mode,
            class_names=class_names,
            batch_size=batch_size,
            sampling_rate=sampling_rate,
            output_sequence_length=output_sequence_length,
            ragged=ragged,
            shuffle=shuffle,
            seed=seed,
            validation_split=validation_split,
            subset=subset,
            follow_links=follow_links,
            format=format,
            verbose=verbose,
            random_window=random_window,
            mono=mono,
            dtype=dtype,
            channel_axis=channel_axis,
            lengths=lengths,
            storage_options=storage_options,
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


@shows_options(LIST, AUDIO, TEXT, FILE, EVERY)
class AudioListSequence(ListSequence):
    """Reads a list of audio files. `from_table` takes the list from a CSV file or a DataFrame.

    Args:
        paths: The files.
        labels: One per file, as for `ImageListSequence`.
        lengths: As for `AudioFolderSequence`.
        reader: As for `AudioFolderSequence`.
        **options: The list options, audio options, file options and options of every sequence.
            For transcripts, also the text options.

    Example:

    ```python
    seq = ks.AudioListSequence(["sounds/low/0.wav", "sounds/high/0.wav"], [220.0, 880.0])
    ```
    """

    _ks_medium = Sounds

    def __init__(
        self,
        paths: Any,
        labels: Any = None,
        *,
        sampling_rate: int | None = None,
        output_sequence_length: int | None = None,
        random_window: bool = AudioOptions.random_window,
        mono: bool = AudioOptions.mono,
        dtype: Any = AudioOptions.dtype,
        channel_axis: bool = AudioOptions.channel_axis,
        lengths: bool = False,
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
        **options: Unpack[MoreAudioListKeywords],
    ) -> None:
        opened = open_audio_list(
            paths,
            labels,
            sampling_rate=sampling_rate,
            output_sequence_length=output_sequence_length,
            random_window=random_window,
            mono=mono,
            dtype=dtype,
            channel_axis=channel_axis,
            lengths=lengths,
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
