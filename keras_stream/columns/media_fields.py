"""Fields for columns whose cells are image or audio files, or the paths of such."""

import abc
import contextlib
import copy
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.dtypes import as_dtype, convert
from keras_stream._util.trees import Array, Shape, TreePath, spread
from keras_stream.columns.fields import Field
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Rows, Store, StoredImages
from keras_stream.columns.tables.cells import AUDIO, IMAGE
from keras_stream.errors import BAD_FILE, DataError, Fix, MissingFileError, blames_sample
from keras_stream.media.audio import clips, packets
from keras_stream.media.audio.reader import AUDIO_OPTION_NAMES, AudioReader
from keras_stream.media.image import decoding
from keras_stream.media.image.files import HEADER_SAMPLE
from keras_stream.media.image.following import sizes_of
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.options import IMAGE_OPTION_NAMES
from keras_stream.media.image.overlay import Overlay
from keras_stream.media.image.reader import LIBRARIES, ImageReader
from keras_stream.media.image.signatures import sniff
from keras_stream.media.video.nesting import is_sound_alone
from keras_stream.parts import Part, Role
from keras_stream.source import ReadContext
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import Storage

_SNIFFED_FILES, _SNIFFED_BYTES = 16, 132

Namer = Callable[[], str]
"""Gives the key of the sample, where a warning needs it."""
Sizes = list[Array] | None
"""A list that collects the `sizes_of` each decoded image, where coordinates must follow it."""


class Files:
    """The content of each cell of one column. Paths start in `folder`, or else beside the table."""

    def __init__(self, store: Store, column: Name, storage: Storage, folder: str | None) -> None:
        self.column, self._store, self._storage, self._folder = column, store, storage, folder
        self.has_paths = column in store.linked

    def _path(self, row: Rows) -> str | None:
        if not self.has_paths or (link := row.link(self.column)) is None:
            return None
        path, folder = as_path("", link), self._folder
        if folder is None and self._store.paths:
            folder = os.path.dirname(self._store.paths[self._store.file_of(row.indices[0])])
        return self._storage.join(folder, path) if folder and "://" not in path else path

    def read(self, row: Rows) -> bytes:
        if (path := self._path(row)) is None:
            return row.file(self.column)
        error: DataError | MissingFileError
        try:
            return self._storage.read(path)
        except MissingFileError:
            error = MissingFileError(
                f"it has no bytes, but the path {path!r}, which does not exist.",
                Fix("directory", purpose="to look elsewhere"),
            )
        except DataError as damage:
            error = damage
        raise self._store.cell_error(int(row.indices[0]), self.column, error)

    def version(self, row: Rows) -> bytes | None:
        path = self._path(row)
        return b"" if path is None else self._storage.stamped("", [os.fsencode(path)])[0]

    def expect_paths(self, indices: Array) -> None:
        """Start fetching the files that these rows have only the paths of."""
        if self.has_paths:
            paths = (self._path(self._store.pick(index)) for index in indices[:, None])
            self._storage.expect(lambda: list(filter(None, paths)))

    def some(self, count: int = HEADER_SAMPLE) -> Iterator[tuple[int, bytes]]:
        """Rows from all over the table. A bad one is reported when it is read, unless all are."""
        store, errors = self._store, []
        indices = spread(len(store), count)
        indices = indices[~store.are_bad(indices)]
        store.expect(indices, [self.column])
        self.expect_paths(indices)
        for index in indices.tolist():
            try:
                yield index, self.read(store.pick(np.array([index])))
            except (DataError, MissingFileError) as error:
                errors.append(error.within(f"In {store.place(index)}, "))
        if errors and len(errors) == len(indices):
            raise errors[0]

    def media(self, wants_sound: bool = False) -> str:
        """What most of them are by their content, if anything that we decode.

        Videos are audio only where an option `wants_sound`.
        """

        def is_image(content: bytes) -> bool:
            return bool(sniff(content[:_SNIFFED_BYTES]))

        def is_audio(content: bytes) -> bool:
            if packets.is_container(content):
                return wants_sound or is_sound_alone(io.BytesIO(content))
            return clips.sniff(content[:_SNIFFED_BYTES])

        kinds = [
            IMAGE if is_image(content) else AUDIO if is_audio(content) else ""
            for _, content in self.some(_SNIFFED_FILES)
            if content
        ]
        for kind in (IMAGE, AUDIO):
            if 2 * kinds.count(kind) > len(kinds):
                return kind
        return ""

    def image_headers(self) -> list[decoding.ImageInfo]:
        headers = []
        for _, content in self.some():
            try:
                headers.append(decoding.describe(io.BytesIO(content)))
            except Exception as error:
                if not blames_sample(error):
                    raise
        return headers

    def open_clips(self) -> dict[str, clips.Clip]:
        """Some of the clips, by the keys of their rows."""
        found = {}
        for index, content in self.some():
            with contextlib.suppress(*BAD_FILE):
                found[self._store.key(index)] = clips.open_clip(io.BytesIO(content))
        return found

    def close(self) -> None:
        self._storage.close()


class Media(Field):
    """A field that is read one sample at a time. Files of no kind that we know stay bytes."""

    option_names: tuple[str, ...] = ()
    has_fixed_shape = True

    def __init__(self, path: TreePath, files: Files) -> None:
        self._path, self.files, self.column = path, files, files.column
        self.parts = {path: Part(name=str(files.column))}

    def raw(self, row: Rows) -> Any:
        """The bytes of the file."""
        return self.files.read(row)

    def begin(self, row: Rows) -> Any:
        """Read what `decode` takes."""
        return self.files.read(row)

    def each_file(self, pending: Any) -> Iterable[Any]:
        """The files, or the jobs for them, in what `begin` gave."""
        return (pending,)

    def decode(self, pending: Any, index: int, reading: ReadContext, name: Namer) -> Any:
        return pending

    def length(self, row: Rows) -> int:
        """The size of the first axis, where that varies and is padded."""
        raise NotImplementedError

    def decoding(self) -> tuple[object, object]:
        return self.column, None


class DecodedField(Media, abc.ABC):
    """A field that has a reader with options."""

    reader: Any

    @abc.abstractmethod
    def _use(self, reader: Any) -> None: ...

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        field = copy.copy(self)
        own = {name: value for name, value in changes.items() if name in self.option_names}
        field._use(self.reader.with_options(own))
        return field


class Images(DecodedField):
    """An image, or a mask of class numbers."""

    option_names = IMAGE_OPTION_NAMES
    list_shape: Shape = ()
    """The axes before those of one image."""

    def __init__(
        self,
        path: TreePath,
        files: Files,
        reader: ImageReader | MaskReader,
        stored: StoredImages,
        cast: str | None,
    ) -> None:
        super().__init__(path, files)
        self.stored, self.cast = stored._replace(headers=None), cast
        self._use(reader)

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        return super().with_options({**changes, **self.stored.fixed_options})

    def _use(self, reader: ImageReader | MaskReader) -> None:
        self.reader, options = reader, reader.options
        self._is_resized = options.least_size is not None
        self.has_fixed_shape = options.fixes_shape or None not in self.image_shape
        if isinstance(reader, MaskReader) or self.stored.are_masks:
            role = Role.MASK
        else:
            role = options.target_role if self._path[0] else Role.IMAGE
        outer = len(self.list_shape)
        varying = [axis for axis, size in enumerate(self.list_shape) if size is None]
        varying += [outer + axis for axis in reader.varying_axes]
        part = Part(
            role,
            tuple(varying),
            pads=bool(outer),
            channels_first=outer + 3 if options.data_format == "channels_first" else 0,
            name=str(self.column),
            void=reader.void if isinstance(reader, MaskReader) else None,
            is_resized=self._is_resized,
        )
        self.parts = {self._path: part}

    @property
    def image_shape(self) -> Shape:
        """What is known of the shape of one decoded image."""
        options = self.reader.options
        size = (None, None) if options.shorter_side else options.image_size or self.stored.size
        return (*size, self.reader.channels)

    def begin(self, row: Rows) -> Any:
        return self.reader.job_for(self.files.read(row))

    def decode(
        self,
        pending: Any,
        index: int,
        reading: ReadContext,
        name: Namer,
        sizes: Sizes = None,
        overlay: Overlay | None = None,
    ) -> Any:
        if self.stored.default is not None and pending == b"":
            pixels = self.stored.default
        else:
            if isinstance(self.reader, MaskReader):
                mask = self.reader.decode_upright(pending, reading.notices, name)
                pixels = self.reader.fit(
                    (overlay.turned(mask, "the mask") if overlay else mask).pixels
                )
            else:
                decoded = self.reader.decode_upright(pending)
                if sizes is not None:
                    sizes.append(sizes_of(decoded, self.reader.options))
                if overlay:
                    overlay.start_from(pending, decoded)
                pixels = self.reader.fit(decoded, reading.notices, name)
            if not self._is_resized and self.stored.size != (None, None):
                self._check_size(pixels)
        return pixels if self.cast is None else convert(pixels, as_dtype(self.cast), True)

    def _check_size(self, pixels: Array) -> None:
        sides = zip(self.stored.size, pixels.shape, strict=False)
        if any(expected not in (None, found) for expected, found in sides):
            raise DataError(f"it has shape {pixels.shape} here, not {(*self.stored.size, None)}.")

    def decoding(self) -> tuple[object, object]:
        chosen = self.reader.decoding(), self.stored.size, self.stored.default, self.cast
        return (self.column, chosen), LIBRARIES


class ImageLists(Images):
    """Several images of one size, such as the frames of a clip, or lists of such lists."""

    def __init__(self, images: Images, list_shape: Shape, pad_options: Sequence[Any]) -> None:
        self.list_shape, self._pad_options = list_shape, pad_options
        super().__init__(images._path, images.files, images.reader, images.stored, images.cast)

    def _files(self, row: Rows) -> Array:
        """The bytes of each image, with `None` where an inner list is padded."""
        files: Array = row.strings(self.column)[0]
        return files

    def raw(self, row: Rows) -> Any:
        return self._files(row).tolist()

    def length(self, row: Rows) -> int:
        return len(self._files(row))

    def begin(self, row: Rows) -> Any:
        jobs = self._files(row).copy()
        for place, content in np.ndenumerate(jobs):
            if content is not None:
                jobs[place] = self.reader.job_for(content)
        return jobs

    def each_file(self, pending: Any) -> Iterable[Any]:
        return [job for job in pending.flat if job is not None]

    def decode(
        self,
        pending: Any,
        index: int,
        reading: ReadContext,
        name: Namer,
        sizes: Sizes = None,
        overlay: Overlay | None = None,
    ) -> Any:
        images = {
            place: Images.decode(self, job, index, reading, name, sizes, overlay)
            for place, job in np.ndenumerate(pending)
            if job is not None
        }
        shapes = {image.shape for image in images.values()}
        if len(shapes) > 1:
            raise DataError(
                "its images differ in size.", Fix("image_size", purpose="to resize them")
            )
        shape = shapes.pop() if shapes else tuple(size or 0 for size in self.image_shape)
        dtype = as_dtype(self.cast) if self.cast else self.reader.dtype
        stacked = np.empty((*pending.shape, *shape), dtype)
        if len(images) < pending.size:
            stacked[...] = self.parts[self._path].fill(self._pad_options, self._path, dtype)
        for place, image in images.items():
            stacked[place] = image
        return stacked


class Audio(DecodedField):
    """A clip."""

    option_names = AUDIO_OPTION_NAMES

    def __init__(self, path: TreePath, files: Files, reader: AudioReader) -> None:
        super().__init__(path, files)
        self._use(reader)

    def _use(self, reader: AudioReader) -> None:
        self.reader, self.has_fixed_shape = reader, not reader.varies
        self.parts = {self._path: reader.part._replace(name=str(self.column))}

    def decode(self, pending: Any, index: int, reading: ReadContext, name: Namer) -> Any:
        return self.reader.decode(clips.open_clip(io.BytesIO(pending)), index, reading, name)

    def length(self, row: Rows) -> int:
        return int(self.reader.length(clips.open_clip(io.BytesIO(self.files.read(row)))))

    def decoding(self) -> tuple[object, object]:
        chosen, code = self.reader.decoding()
        return (self.column, chosen), code
