"""A folder or table of files, with the options that it needs to load."""

import contextlib
import dataclasses
import functools
import os
from collections import Counter
from typing import Any, NamedTuple

from keras_stream.cli.python_line import call
from keras_stream.errors import DataError
from keras_stream.formats.audio import open_clip
from keras_stream.formats.image import ImageOptions, ImageReader, size_facts
from keras_stream.formats.image_files import describe
from keras_stream.progress import progress_bar
from keras_stream.sources.detect import FileSet
from keras_stream.sources.files import FileSource

USUAL_IMAGE_SIZE = (224, 224)
BAD_FILE = (DataError, FileNotFoundError, PermissionError)
_HEADERS = 500
_REMOTE_HEADERS = 32


class Looked(NamedTuple):
    """One file's size, and its header unless that cannot be read."""

    size: int
    header: Any


@dataclasses.dataclass
class FileData(FileSet):
    path: str
    columns: tuple[str, list[str], str | None] | None = None
    """For a table: the path column, the label columns and the folder of the files."""

    @functools.cached_property
    def looked_at(self) -> list[Looked]:
        """A sample spread over all files."""
        storage, found = self.paths.storage, []
        indices = self.paths.spread(_REMOTE_HEADERS if storage.is_remote else _HEADERS)
        read: Any = {"images": describe, "audio": open_clip}.get(self.kind, lambda file: ())
        with progress_bar("Reading headers", "files", len(indices)) as bar:
            for index in indices:
                size, header = 0, None
                with contextlib.suppress(*BAD_FILE), storage.open(self.paths[index]) as file:
                    size = file.seek(0, os.SEEK_END)
                    file.seek(0)
                    with contextlib.suppress(Exception):  # Parsers raise all kinds on damage.
                        header = read(file)
                found.append(Looked(size, header))
                bar.update(1)
        return found

    @property
    def headers(self) -> list[Any]:
        return [header for _, header in self.looked_at if header is not None]

    @functools.cached_property
    def needed(self) -> dict[str, Any]:
        """The options without which the files would not load."""
        needed: dict[str, Any] = {}
        if self.kind == "audio":
            rates = Counter(clip.rate for clip in self.headers)
            if len(rates) > 1:
                needed["sampling_rate"] = rates.most_common(1)[0][0]
            if len({clip.channels for clip in self.headers}) > 1:
                needed["mono"] = True
        elif self.kind == "images" and any(info.format == "TIFF" for info in self.headers):
            with contextlib.suppress(*BAD_FILE):
                first = ImageReader(ImageOptions(), []).decode_upright(self.paths.read(0))
                if not first.colour_bands:
                    needed["color_mode"] = None
        return needed

    def batch_options(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        """What gives all images one size: the one asked for, else the one they have."""
        if self.kind != "images":
            return {}
        return {
            "image_size": size or size_facts(self.headers, ImageOptions())[0] or USUAL_IMAGE_SIZE
        }

    def source(self, **options: Any) -> FileSource:
        return super().source(**self.needed, **options)

    def python(self, size: tuple[int, int] | None = None, **more: Any) -> str | None:
        """`None` for a table of array files, which no sequence reads."""
        keywords = {**self.batch_options(size), **self.needed, **more}
        if self.kind == "arrays":
            labels = {"labels": "inferred"} if self.labels else {}
            return None if self.columns else call("ArrayFilesSequence", self.path, **labels, **more)
        kind = "Image" if self.kind == "images" else "Audio"
        if self.columns is None:
            unlabelled = {} if self.labels else {"labels": None}
            return call(f"{kind}FolderSequence", self.path, **unlabelled, **keywords)
        path_column, names, directory = self.columns
        if directory is not None:
            keywords = {"directory": directory, **keywords}
        named = [names] if names[1:] else names
        return call(f"{kind}ListSequence.from_table", self.path, path_column, *named, **keywords)
