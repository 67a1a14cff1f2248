"""Tells what kind of data a path holds, and opens folders and tables without Keras."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from keras_stream.errors import ArgumentError
from keras_stream.formats.audio import AudioOptions
from keras_stream.formats.image import ImageOptions
from keras_stream.sources.array_files import ARRAY_FILES, ArrayFilesSource
from keras_stream.sources.audio import AUDIO_FILES, AudioSource
from keras_stream.sources.file_lists import Column, read_table, resolve_files
from keras_stream.sources.files import FileSource, index_folder
from keras_stream.sources.images import IMAGE_FILES, ImageSource
from keras_stream.sources.label_columns import LabelReader
from keras_stream.sources.labels import Labels
from keras_stream.sources.listing import FileKind, is_litter
from keras_stream.sources.paths import PathTable
from keras_stream.sources.storage import Storage, storage_for

KINDS = {"images": IMAGE_FILES, "audio": AUDIO_FILES, "arrays": ARRAY_FILES}
_NAMES_LOOKED_AT = 200
_ANY_FILE = FileKind("file", tuple(itertools.chain(*(kind.extensions for kind in KINDS.values()))))


@dataclasses.dataclass
class FileSet:
    kind: str
    paths: PathTable
    labels: Labels | None

    def source(self, **options: Any) -> FileSource:
        if self.kind == "images":
            return ImageSource(self.paths, ImageOptions(**options), self.labels)
        if self.kind == "audio":
            return AudioSource(self.paths, AudioOptions(**options), self.labels)
        return ArrayFilesSource(self.paths, None, None, self.labels)


def _kind_of(names: Iterator[str]) -> str | None:
    votes = Counter(
        kind
        for name in itertools.islice(names, _NAMES_LOOKED_AT)
        for kind, files in KINDS.items()
        if name.lower().endswith(files.extensions)
    )
    return max(votes, key=votes.__getitem__, default=None)


def _some_files(storage: Storage, folder: str, depth: int = 0) -> Iterator[str]:
    """A few names from each folder, as paths below the top one."""
    with storage.scan(folder) as found:
        entries = [
            (e.name, e.is_dir()) for e in itertools.islice(found, 10_000) if not is_litter(e.name)
        ]
    yield from itertools.islice((name for name, is_folder in entries if not is_folder), 50)
    for name in sorted(name for name, is_folder in entries if is_folder and depth < 6):
        yield from (
            f"{name}/{below}"
            for below in _some_files(storage, storage.join(folder, name), depth + 1)
        )


def open_folder(path: str, verbose: bool = False, storage_options: Any = None) -> FileSet | None:
    """`None` if `path` is no folder of images, audio or array files; it may then be shards."""
    storage = storage_for(path, storage_options)
    if not storage.is_folder(path):
        return None
    names = list(itertools.islice(_some_files(storage, path), _NAMES_LOOKED_AT))
    kind = _kind_of(iter(names))
    if kind is None or any(".tfrecord" in name and "/" not in name for name in names):
        return None
    nested = any("/" in name and name.lower().endswith(KINDS[kind].extensions) for name in names)
    labels = "inferred" if nested else None
    return FileSet(
        kind, *index_folder(path, KINDS[kind], labels, "int", None, False, verbose, storage_options)
    )


def open_table(
    path: str,
    path_column: str,
    label_columns: list[str],
    directory: str | None,
    separator: str | None = None,
) -> FileSet:
    table, beside = read_table(path, [path_column, *label_columns], None)
    paths = resolve_files(Column(table, path_column, beside), _ANY_FILE, directory, False, None)
    kind = _kind_of(paths[index] for index in paths.spread(_NAMES_LOOKED_AT))
    if kind is None:
        raise ArgumentError(
            f"{os.path.basename(paths[0])!r} in {path!r} is no image, audio or array file."
        )
    reader, labels = LabelReader(table, separator=separator), None
    if label_columns:
        labels = (
            reader.several_columns(label_columns)
            if label_columns[1:]
            else reader.one_column(label_columns[0])
        )
    return FileSet(kind, paths, labels)
