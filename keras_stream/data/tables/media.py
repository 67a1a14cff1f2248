"""Columns whose cells are image or audio files, or the paths of such."""

import abc
import contextlib
import copy
import io
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from keras_stream._util.trees import Array, Path, spread
from keras_stream.data.audio import clips
from keras_stream.data.audio.reader import AUDIO_OPTION_NAMES, AudioReader
from keras_stream.data.images import formats
from keras_stream.data.images.like import reader_like
from keras_stream.data.images.masks import MaskReader
from keras_stream.data.images.options import IMAGE_OPTION_NAMES, ImageOptions
from keras_stream.data.images.reader import LIBRARIES, ImageReader
from keras_stream.data.images.source import HEADER_SAMPLE
from keras_stream.data.lists.table import Name
from keras_stream.data.tables.cells import AUDIO, IMAGE
from keras_stream.data.tables.fields import Field
from keras_stream.data.tables.store import Picked, RowStore
from keras_stream.errors import BAD_FILE, DataError, Fix, MissingFileError, blames_sample
from keras_stream.source import Part, Reading, Role
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import Storage


class Files:
    """The content of each cell of one column. Paths start in `folder`, or else beside the table."""

    def __init__(self, store: RowStore, column: Name, storage: Storage, folder: str | None) -> None:
        self.column, self._store, self._storage, self._folder = column, store, storage, folder
        self.has_paths = column in store.linked

    def _path(self, row: Picked) -> str | None:
        if not self.has_paths or row.cells(self.column)[0, 1] >= 0:
            return None
        path, folder = as_path("", row.contents(self.column)[0].decode()), self._folder
        if folder is None and self._store.paths:
            folder = os.path.dirname(self._store.paths[self._store.file_of(row.indices[0])])
        return self._storage.join(folder, path) if folder and "://" not in path else path

    def read(self, row: Picked) -> bytes:
        if (path := self._path(row)) is None:
            return row.contents(self.column)[0]
        try:
            return self._storage.read(path)
        except MissingFileError:
            raise MissingFileError(
                f"it has no bytes, but the path {path!r}, which does not exist.",
                Fix("directory", purpose="to look elsewhere"),
            ) from None

    def version(self, row: Picked) -> bytes | None:
        path = self._path(row)
        return b"" if path is None else self._storage.stamped("", [os.fsencode(path)])[0]

    def expect(self, rows: Picked) -> None:
        spans = rows.cells(self.column)
        self._store.space.expect(spans[:, 0], np.abs(spans[:, 1]))
        if self.has_paths:
            paths = (self._path(self._store.pick(it)) for it in rows.indices[:, None])
            self._storage.expect(lambda: list(filter(None, paths)))

    def some(self, count: int = HEADER_SAMPLE) -> Iterator[tuple[int, bytes]]:
        """Rows from all over the table. A bad one is reported when it is read, unless all are."""
        store, errors = self._store, []
        indices = spread(len(store), count)
        indices = indices[~store.are_bad(indices)]
        self.expect(store.pick(indices))
        for index in indices.tolist():
            try:
                yield index, self.read(store.pick(np.array([index])))
            except (DataError, MissingFileError) as error:
                errors.append(error.within(f"Column {self.column!r}, in {store.place(index)}: "))
        if errors and len(errors) == len(indices):
            raise errors[0]

    def media(self) -> str:
        """What most of them are by their content, if anything that we decode."""
        heads = [content[:64] for _, content in self.some(16) if content]
        for kind, sniff in ((IMAGE, formats.sniff), (AUDIO, clips.sniff)):
            if 2 * sum(map(bool, map(sniff, heads))) > len(heads):
                return kind
        return ""

    def close(self) -> None:
        self._storage.close()


class Media(Field):
    """Is read one sample at a time. Files of no kind that we know stay bytes."""

    option_names: tuple[str, ...] = ()

    def __init__(self, path: Path, files: Files) -> None:
        self._path, self.files = path, files
        self.parts = {path: Part(name=str(files.column))}

    def begin(self, row: Picked) -> Any:
        return self.files.read(row)

    def decode(self, file: Any, index: int, reading: Reading, name: Callable[[], str]) -> Any:
        return file

    def decoding(self) -> tuple[object, object]:
        return self.files.column, None


class Decoded(Media, abc.ABC):
    """Has a reader with options."""

    reader: Any
    has_fixed_shape: bool

    @abc.abstractmethod
    def _use(self, reader: Any) -> None: ...

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        field = copy.copy(self)
        own = {name: it for name, it in changes.items() if name in self.option_names}
        field._use(self.reader.with_options(own))
        return field


class Images(Decoded):
    """Images, or masks of class numbers."""

    option_names = IMAGE_OPTION_NAMES

    def __init__(
        self,
        path: Path,
        files: Files,
        options: ImageOptions,
        is_mask: bool,
        like: ImageReader | MaskReader | None = None,
    ) -> None:
        """`like` is the reader of another table, which takes the place of the options."""
        super().__init__(path, files)
        headers = []
        for _, content in files.some():
            try:
                headers.append(formats.describe(io.BytesIO(content)))
            except Exception as error:
                if not blames_sample(error):
                    raise
        kind = MaskReader if is_mask else ImageReader
        self._use(reader_like(like, headers) if like else kind(options, headers))

    def _use(self, reader: ImageReader | MaskReader) -> None:
        self.reader, options = reader, reader.options
        role = options.target_role if self._path[0] else Role.IMAGE
        self.has_fixed_shape = options.fixes_shape
        part = Part(
            Role.MASK if isinstance(reader, MaskReader) else role,
            reader.varying_axes,
            pads=False,
            channels_first=3 * (options.data_format == "channels_first"),
            name=str(self.files.column),
            void=reader.void if isinstance(reader, MaskReader) else None,
        )
        self.parts = {self._path: part}

    def begin(self, row: Picked) -> Any:
        return self.reader.job_for(self.files.read(row))

    def decode(self, file: Any, index: int, reading: Reading, name: Callable[[], str]) -> Any:
        return self.reader.decode(file, reading.notices, name)

    def decoding(self) -> tuple[object, object]:
        return (self.files.column, self.reader.decoding()), LIBRARIES


class Audio(Decoded):
    """Clips."""

    option_names = AUDIO_OPTION_NAMES

    def __init__(
        self,
        path: Path,
        files: Files,
        options: clips.AudioOptions,
        store: RowStore,
        fill: Any,
        like: AudioReader | None = None,
    ) -> None:
        """`like` is the reader of another table, which takes the place of the options."""
        super().__init__(path, files)
        found = {}
        for index, content in files.some():
            with contextlib.suppress(*BAD_FILE):
                found[store.key(index)] = clips.open_clip(io.BytesIO(content))
        self._use(like.for_other_clips(found) if like else AudioReader(options, found, fill))

    def _use(self, reader: AudioReader) -> None:
        self.reader, self.has_fixed_shape = reader, not reader.varies
        self.parts = {self._path: reader.part._replace(name=str(self.files.column))}

    def decode(self, file: Any, index: int, reading: Reading, name: Callable[[], str]) -> Any:
        return self.reader.decode(io.BytesIO(file), index, reading, name)

    def length(self, row: Picked) -> Array:
        return np.asarray(self.reader.length(io.BytesIO(self.files.read(row))))

    def decoding(self) -> tuple[object, object]:
        chosen, code = self.reader.decoding()
        return (self.files.column, chosen), code
