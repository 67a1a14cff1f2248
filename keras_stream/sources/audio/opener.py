"""Opens audio files, in class folders or in a list."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.media.audio.files import AUDIO_FILES
from keras_stream.sources.arguments import FORMAT, WITHOUT_KERAS, Caller, check_format, file_options
from keras_stream.sources.audio.source import AudioSource
from keras_stream.sources.files.list_opener import open_list
from keras_stream.sources.files.listed import Listed
from keras_stream.sources.files.opener import FilesRecipe, Medium, open_folder
from keras_stream.sources.keywords import (
    AudioKeywords,
    CommonKeywords,
    FileKeywords,
    Folder,
    FolderKeywords,
    ListKeywords,
    MoreKeywords,
    SequenceKeywords,
    TextKeywords,
    pick,
)
from keras_stream.sources.opened import Opened


class AudioFolderKeywords(FolderKeywords, AudioKeywords, FileKeywords, SequenceKeywords):
    """The `**options` of `open_audio_folder`."""


class MoreAudioListKeywords(TextKeywords, FileKeywords, MoreKeywords):
    """The `**options` of `AudioListSequence`."""


class AudioListKeywords(MoreAudioListKeywords, ListKeywords, AudioKeywords, CommonKeywords):
    """The `**options` of its opener."""


@dataclasses.dataclass(frozen=True)
class Sounds(Medium):
    """Audio files, and how to decode them."""

    kind = AUDIO_FILES
    input_name = "audio"

    options: AudioOptions
    pad_value: Any
    verbose: bool

    @classmethod
    def of(cls, options: Mapping[str, Any], checked: Options) -> "Sounds":
        decoding = AudioOptions(**pick(options, AudioKeywords))
        return cls(decoding, checked.pad_value, file_options(options).verbose)

    def source(self, listed: Listed) -> AudioSource:
        source = AudioSource(
            listed.paths, self.options, listed.labels, listed.weights, self.pad_value
        )
        source.verbose = self.verbose
        return source

    def source_like(self, original: AudioSource, listed: Listed) -> AudioSource:
        reader = original.reader
        source = AudioSource(
            listed.paths, reader.options, listed.labels, listed.weights, like=reader
        )
        source.verbose = self.verbose
        return source


def open_audio_folder(
    directory: Folder,
    *,
    ragged: bool = False,
    format: str = FORMAT,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[AudioFolderKeywords],
) -> Opened[FilesRecipe]:
    """Open what `AudioFolderSequence` reads."""
    checked = caller.check(open_audio_folder, options)
    check_format(format)
    if ragged:
        raise ArgumentError(
            "`ragged=True` needs TensorFlow's ragged tensors. Leave it out to pad each batch, "
            "and pass `buckets=` or `batch_size=1` for less padding or none."
        )
    return open_folder(Sounds.of(options, checked), directory, caller, options, checked)


def open_audio_list(
    paths: Any,
    labels: Any = None,
    *,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[AudioListKeywords],
) -> Opened[FilesRecipe]:
    """Open what `AudioListSequence` reads."""
    checked = caller.check(open_audio_list, options)
    return open_list(Sounds.of(options, checked), paths, labels, options, checked)
