"""Serves scans."""

import os
from typing import Any

from keras_stream._util.trees import Tree
from keras_stream.media.volume.grids import checked_spacing
from keras_stream.parts import Part, Role, X
from keras_stream.serving.access import allowed_path
from keras_stream.serving.file_format import Description
from keras_stream.serving.inputs import SingleInputs, content_of
from keras_stream.serving.readers import describe_user_reader
from keras_stream.source import ReadContext
from keras_stream.sources.volumes.loading import read_sample
from keras_stream.sources.volumes.own_format import OwnFormat
from keras_stream.sources.volumes.reader import VolumeReader, note_nan
from keras_stream.sources.volumes.source import VolumeSource


class VolumeInputs(SingleInputs):
    """A request is a file, the folder or zip of a series, or a list of channels or slices."""

    kind = "volume"

    @staticmethod
    def describe(source: VolumeSource) -> Description:
        own: Description = {"spacing": source.reader.spacing, "channels": source.reader.channels}
        return own | describe_user_reader(source, source.reader.own_format.reader, "NIfTI")

    def __init__(self, description: Description) -> None:
        spacing = checked_spacing(description["spacing"])
        function, self._ending = None, ""
        if "reader" in description:
            function, self._ending = description["reader"].value
        self._reader = VolumeReader(spacing, description["channels"], OwnFormat(function))
        self.parts = {X: Part(Role.VOLUME)}

    def read(self, request: Any, reading: ReadContext, name: str) -> Tree:
        files = request if isinstance(request, list) and request else [request]
        are_paths = all(isinstance(file, str | os.PathLike) for file in files)
        files = list(map(allowed_path if are_paths else content_of, files))
        voxels, _ = read_sample(self._reader, files, ending=self._ending)
        note_nan(voxels, reading.notices, lambda: name)
        return voxels
