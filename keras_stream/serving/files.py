"""Serves images, audio and video that are a file each, with any more inputs from their table."""

import abc
import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Tree, TreePath
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnRequest, ColumnType
from keras_stream.errors import DataError
from keras_stream.media.audio.clips import open_clip
from keras_stream.media.segments import Segment, keep_nothing, seconds_in
from keras_stream.media.video.options import VideoOptions
from keras_stream.media.video.reader import VideoReader
from keras_stream.parts import Part, Role, X
from keras_stream.serving import readers
from keras_stream.serving.access import allowed_path
from keras_stream.serving.cells import Dialect
from keras_stream.serving.file_format import Description
from keras_stream.serving.inputs import (
    Inputs,
    ReadInputs,
    content_of,
    is_file_cell,
    name_of,
    naming,
)
from keras_stream.serving.keys import as_row, values_in
from keras_stream.serving.rows import RowInputs, describe_column, describe_rows
from keras_stream.source import ReadContext, Source
from keras_stream.sources.audio.source import LENGTH_NAME, AudioSource
from keras_stream.sources.files.source import FileSource
from keras_stream.sources.images.contents import unless_array
from keras_stream.sources.images.source import ImageSource
from keras_stream.sources.video.source import VideoSource
from keras_stream.storage.choice import storage_for


def _describe_listing(source: Source) -> Description:
    """The columns of the table that lists the files, if there is one."""
    origin = source.origin if isinstance(source, FileSource) else None
    if origin is None:
        return {"path_column": None, "input_columns": None, "start": None, "end": None}
    assert isinstance(source, FileSource)
    columns: dict[Name, Description] = {}
    for name, own in origin.input_columns.items():
        values, codes = source.input_values[name], source.parts[0, name].codes
        if isinstance(own, list):
            want = ColumnRequest(ColumnType(NUMBERS, "float64"))
            columns = {column: describe_column(column, want) for column in own} | columns
        elif codes or values.dtype.hasobject:
            want = ColumnRequest(ColumnType(TEXT), STRING)
            columns[own] = describe_column(own, want, vocabulary=codes[0].values if codes else None)
        else:
            cast = values.dtype.name if values.dtype.kind == "f" else None
            form = ColumnType(NUMBERS, values.dtype.name, values.shape[1:])
            columns[own] = describe_column(own, ColumnRequest(form, cast))
    for column in columns.keys() & origin.date_formats.keys():
        columns[column]["date_format"] = origin.date_formats[column]
    stacks = [name for name, own in origin.input_columns.items() if isinstance(own, list)]
    dialect = Dialect(
        origin.na_values,
        origin.decimal,
        empty_is_null=True,
        conventions=origin.conventions,
        trims_text=True,
    )
    beside = [origin.path_column, origin.start, origin.end, *origin.label_names.values()]
    rows = describe_rows(
        dict(origin.input_columns),
        list(columns.values()),
        dialect,
        [name for name in beside if name is not None],
        row_dtypes=[[name, source.input_values[name].dtype.name] for name in stacks],
    )
    return {
        "path_column": origin.path_column,
        "input_columns": rows if columns else None,
        "start": origin.start,
        "end": origin.end,
    }


def _seconds(value: Any) -> Any:
    try:
        return seconds_in(value) if isinstance(value, str) else value
    except ValueError:
        raise DataError(f"{value!r:.80} is no number of seconds.") from None


class FileInputs(Inputs):
    """A request is a file. Where a table listed the files, it may be a row of such a table."""

    pads = False

    def __init__(self, description: Description, part: Part) -> None:
        path_column, rows = description["path_column"], description["input_columns"]
        self._path_column = self.kind if path_column is None else path_column
        self._times = description["start"], description["end"]
        self._users = description["reader"].value if "reader" in description else None
        self._rows = None if rows is None else RowInputs(rows)
        self._is_named = self._rows is not None or bool(description.get("lengths"))
        own: dict[TreePath, Part] = {(0, self.kind) if self._is_named else X: part}
        self.parts = own | dict(self._rows.parts if self._rows else {})

    @abc.abstractmethod
    def decode(
        self, content: bytes, segment: Segment | None, reading: ReadContext, name: str
    ) -> Tree:
        """What the file holds, or a dict of that and what is known about it."""

    def content(self, file: Any) -> Any:
        """What `decode` takes for the file of a request."""
        if self._users is None:
            return content_of(file)
        reader, usual_ending = self._users
        if not isinstance(file, str | os.PathLike):
            content, name = content_of(file), f"request{usual_ending}"
            return reader.read_content(content, name) if reader.function_for(name) else content
        if not reader.function_for(path := allowed_path(file)):
            return content_of(file)
        with contextlib.closing(storage_for(path)) as storage:
            return reader.read(storage, path)

    def source_for(self, requests: Sequence[Any], notices: dict[str, str]) -> Source:
        reading, values = ReadContext(notices=notices), []
        rows = self._rows.source_for(requests, notices) if self._rows else None
        for number, request in enumerate(requests):
            with naming(name := name_of(request, number)):
                row = as_row(request, [self._path_column])
                content = self.content(self._file_in(row))
                x = self.decode(content, self._segment(request), reading, name)
            if self._is_named and not isinstance(x, dict):
                x = {self.kind: x}
            if rows is not None:
                x = x | rows.assemble(number, rows.load(number, reading))[0]
            values.append(x)
        return ReadInputs(values, self.parts, self.pads)

    def _file_in(self, row: Mapping[Any, Any]) -> Any:
        """The file is under the name of its column, or under that of its medium."""
        is_by_medium = self.kind in row and self._path_column not in row
        return values_in(row, [self.kind if is_by_medium else self._path_column])[0]

    def _segment(self, request: Any) -> Segment | None:
        """A file without a row around it is read whole."""
        if not isinstance(request, Mapping) or is_file_cell(request):
            return None
        times = (None if name is None else values_in(request, [name])[0] for name in self._times)
        return Segment.of(*map(_seconds, times))


class ImageInputs(FileInputs):
    """Images, also those of segmentation and detection."""

    kind = "image"

    @staticmethod
    def describe(source: Any) -> Description:
        own = readers.describe_images(source.reader) | _describe_listing(source)
        if isinstance(source, ImageSource):
            own |= readers.describe_user_reader(source, source.contents.user_reader, "TIFF")
        return own

    def __init__(self, description: Description) -> None:
        self._reader = readers.image_reader(description)
        rank = 3 if self._reader.options.data_format == "channels_first" else 0
        super().__init__(description, Part(Role.IMAGE, channels_first=rank))

    def content(self, file: Any) -> Any:
        content = super().content(file)
        return unless_array(content) if isinstance(content, bytes) else content

    def decode(
        self, content: bytes, segment: Segment | None, reading: ReadContext, name: str
    ) -> Tree:
        return self._reader.decode(content, reading.notices, lambda: name)


class AudioInputs(FileInputs):
    """Clips, which are brought to the rate and the channels of the training data."""

    kind = "audio"

    @staticmethod
    def describe(source: AudioSource) -> Description:
        own = readers.describe_audio(source.reader) | {"lengths": source.has_lengths}
        return (
            own
            | _describe_listing(source)
            | readers.describe_user_reader(source, source.user_reader, "WAV")
        )

    def __init__(self, description: Description) -> None:
        self._reader = readers.audio_reader(description)
        self.pads = self._reader.varies
        super().__init__(description, self._reader.part)
        self._has_lengths = bool(description.get("lengths"))
        if self._has_lengths:
            self.parts = {**self.parts, (0, LENGTH_NAME): Part(Role.NUMBERS)}

    def decode(
        self, content: bytes, segment: Segment | None, reading: ReadContext, name: str
    ) -> Tree:
        clip = open_clip(io.BytesIO(content), keep_nothing if segment else None)
        samples = self._reader.decode(clip, 0, reading, lambda: name, segment)
        if not self._has_lengths:
            return samples
        length = np.array(self._reader.length(clip, segment), np.int32)
        return {self.kind: samples, LENGTH_NAME: length}


class VideoInputs(FileInputs):
    """The frames of clips."""

    kind = "video"

    @staticmethod
    def describe(source: VideoSource) -> Description:
        own = {"options": source.options.public()} | _describe_listing(source)
        return own | readers.describe_user_reader(source, source.user_reader, "MP4")

    def __init__(self, description: Description) -> None:
        options = VideoOptions().changed(description["options"])
        self._reader = VideoReader(options)
        rank = 4 if options.image.data_format == "channels_first" else 0
        super().__init__(description, Part(Role.IMAGE, channels_first=rank))

    def decode(
        self, content: bytes, segment: Segment | None, reading: ReadContext, name: str
    ) -> Tree:
        return np.asarray(self._reader.decode(io.BytesIO(content), None, segment)[0])
