"""Sequences of audio files."""

import os
from collections.abc import Sequence
from typing import Any

from keras_stream._util.checks import check_choice
from keras_stream.data.audio.clips import AudioOptions
from keras_stream.data.audio.reader import AUDIO_OPTION_NAMES
from keras_stream.data.audio.source import AUDIO_FILES, AudioSource
from keras_stream.data.files import index_folder
from keras_stream.data.lists.like import FileRecipe
from keras_stream.data.lists.listed import Listed, ListOptions
from keras_stream.errors import ArgumentError
from keras_stream.loader.options import Options
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.listed import ListSequence
from keras_stream.source import Source


def _split_audio_options(owner: object, keywords: dict[str, Any]) -> AudioOptions:
    taken = {name: keywords.pop(name) for name in AUDIO_OPTION_NAMES if name in keywords}
    checked_options(owner, keywords, *AUDIO_OPTION_NAMES)
    return AudioOptions(**taken)


def _audio_like(original: Source, listed: Listed) -> AudioSource:
    assert isinstance(original, AudioSource)
    reader = original.reader
    source = AudioSource(listed.paths, reader.options, listed.labels, listed.weights, like=reader)
    source.verbose = original.verbose
    return source


class AudioFolderSequence(FileSequence):
    """Reads a folder with one subfolder of WAV, FLAC, Ogg or MP3 files per class.

    It takes the arguments of `keras.utils.audio_dataset_from_directory`. Batches are
    (batch, samples, channels), with values from -1 to 1.

    Args:
        directory: The folder.
        ragged: It must be False, because batches are NumPy arrays.
        format: It has no effect, and is accepted so that Keras's calls work unchanged.
        **options: The folder options, audio options, file options and options of every sequence.

    Audio options:
        sampling_rate: Resample to this rate. Without it, mixed rates are an error.
        output_sequence_length: Pad or crop each clip to this many samples. By default a batch is
            padded to its longest clip; `buckets=` cuts that padding.
        random_window: Crop at a new random place in each pass, reading only that part of the file.
            `ordered()` views crop at the start.
        mono: Average the channels. Without it, mixed channel counts are an error.
        dtype: Or `"int16"`.
        channel_axis: False gives mono clips as (batch, samples), as `MelSpectrogram` needs.

    Example:

    ```python
    seq = ks.AudioFolderSequence("sounds", sampling_rate=8000, output_sequence_length=4000)
    ```
    """

    _ks_kind = AUDIO_FILES

    def __init__(
        self,
        directory: str | os.PathLike[str],
        labels: Any = "inferred",
        label_mode: str | None = "int",
        class_names: Sequence[str] | None = None,
        batch_size: int | None = Options.batch_size,
        sampling_rate: int | None = None,
        output_sequence_length: int | None = None,
        ragged: bool = False,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        validation_split: float | None = None,
        subset: str | None = None,
        follow_links: bool = False,
        format: str = "tf",
        verbose: bool = True,
        **options: Any,
    ) -> None:
        check_choice("format", format, ("tf", "grain"))
        if ragged:
            raise ArgumentError(
                "`ragged=True` needs TensorFlow's ragged tensors. Leave it out to pad each batch, "
                "and pass `buckets=` or `batch_size=1` for less padding or none."
            )
        options.update(batch_size=batch_size, shuffle=shuffle, seed=seed)
        options.update(sampling_rate=sampling_rate, output_sequence_length=output_sequence_length)
        storage_options = options.pop("storage_options", None)
        chosen = _split_audio_options(self, options)
        paths, found = index_folder(
            directory,
            AUDIO_FILES,
            labels,
            label_mode,
            class_names,
            follow_links,
            verbose,
            storage_options,
        )
        source = AudioSource(paths, chosen, found, None, options.get("pad_value"))
        source.verbose = verbose
        super().__init__(source, **options)
        self._ks_recipe = FileRecipe.of_folder(
            AUDIO_FILES, found, labels, class_names, follow_links, verbose, storage_options
        )
        self._keep_subset(validation_split, subset)

    def _source_like(self, listed: Listed) -> Source:
        return _audio_like(self._ks_loader.source, listed)


class AudioListSequence(ListSequence):
    """Reads a list of audio files. `from_table` takes the list from a CSV file or a DataFrame.

    Args:
        paths: The files.
        labels: One per file, as for `ImageListSequence`.
        **options: The list options, audio options, file options and options of every sequence.
            For transcripts, also the text options.

    Example:

    ```python
    seq = ks.AudioListSequence(["sounds/low/0.wav", "sounds/high/0.wav"], [220.0, 880.0])
    ```
    """

    _ks_kind = AUDIO_FILES

    def __init__(self, paths: Any, labels: Any = None, **options: Any) -> None:
        listed = ListOptions.take(options)
        chosen = _split_audio_options(self, options)
        read = listed.read(paths, labels, AUDIO_FILES)
        source = AudioSource(
            read.paths, chosen, read.labels, read.weights, options.get("pad_value")
        )
        source.verbose = listed.verbose
        source.add_inputs("audio", read.inputs)
        super().__init__(source, **options)
        self._ks_loader.columns = read.columns
        self._ks_recipe = FileRecipe.of_list(AUDIO_FILES, listed, read)

    def _source_like(self, listed: Listed) -> Source:
        return self._with_inputs(
            _audio_like(self._ks_loader.source, listed), "audio", listed.inputs
        )
