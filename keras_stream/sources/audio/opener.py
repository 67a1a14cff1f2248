"""Opens audio files, in class folders or in a list."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from keras_stream._util.checks import check_flag
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.media.audio.files import AUDIO_FILES
from keras_stream.media.audio.reader import AudioReader
from keras_stream.sources.arguments import FORMAT, WITHOUT_KERAS, Caller, check_format
from keras_stream.sources.audio.source import INPUT_NAME, AudioSource
from keras_stream.sources.files.list_opener import open_list
from keras_stream.sources.files.listed import Listed
from keras_stream.sources.files.opener import FilesRecipe, Medium, open_folder
from keras_stream.sources.files.user_recordings import SoundReader
from keras_stream.sources.keywords import (
    AudioKeywords,
    CommonKeywords,
    FileKeywords,
    Folder,
    FolderKeywords,
    ListKeywords,
    MoreKeywords,
    ReaderKeywords,
    SequenceKeywords,
    TextKeywords,
    pick,
)
from keras_stream.sources.opened import Opened


class LengthKeywords(TypedDict, total=False):
    """What audio files share with the column options."""

    lengths: bool


class AudioFolderKeywords(
    FolderKeywords, LengthKeywords, AudioKeywords, ReaderKeywords, FileKeywords, SequenceKeywords
):
    """The `**options` of `open_audio_folder`."""


class MoreAudioListKeywords(TextKeywords, FileKeywords, MoreKeywords):
    """The `**options` of `AudioListSequence`."""


class AudioListKeywords(
    MoreAudioListKeywords,
    ListKeywords,
    LengthKeywords,
    AudioKeywords,
    ReaderKeywords,
    CommonKeywords,
):
    """The `**options` of its opener."""


@dataclasses.dataclass(frozen=True)
class Sounds(Medium):
    """Audio files, and how to decode them."""

    kind = AUDIO_FILES
    input_name = INPUT_NAME
    has_time = True
    reader_class = SoundReader

    options: AudioOptions
    pad_value: Any
    lengths: bool
    user_reader: SoundReader | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any], checked: Options) -> "Sounds":
        decoding = AudioOptions(**pick(options, AudioKeywords))
        lengths = options.get("lengths", False)
        check_flag("lengths", lengths)
        reader = SoundReader.of(options.get("reader"))
        return cls(decoding, checked.pad_value, lengths, reader)

    def source(self, listed: Listed, like: AudioReader | None = None) -> AudioSource:
        return AudioSource(
            listed.paths,
            self.options,
            listed.labels,
            listed.weights,
            self.pad_value,
            like,
            listed.times,
            self.lengths,
            self.user_reader,
        )

    def source_like(self, original: AudioSource, listed: Listed) -> AudioSource:
        return self.source(listed, original.reader)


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
