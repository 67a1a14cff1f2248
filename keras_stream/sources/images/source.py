"""One image file per sample."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.errors import BAD_FILE
from keras_stream.media.image import jpeg, kernel
from keras_stream.media.image.decoding import DecodedImage
from keras_stream.media.image.following import sizes_of
from keras_stream.media.image.options import IMAGE_OPTION_NAMES, ImageOptions
from keras_stream.media.image.reader import LIBRARIES, ImageReader
from keras_stream.media.image.resizing import BLURRING
from keras_stream.media.image.together import DecodesJpegs, PendingImages
from keras_stream.parts import Part, Role
from keras_stream.scene import Scene
from keras_stream.source import Allocate, ReadContext, Sample
from keras_stream.sources.files.source import FileSource
from keras_stream.sources.images.contents import Contents
from keras_stream.sources.images.scenes import Pictures
from keras_stream.storage.derived import DerivedOfEach
from keras_stream.storage.paths import PathTable

_MOST_METADATA_BYTES = 1 << 17


def _are_plain(reader: ImageReader) -> bool:
    """True if the sampled files are JPEGs that need nothing but decoding."""
    options = reader.options
    if options.image_size is None:
        return False
    height, width = options.image_size
    forms = {(header.format, header.height, header.width) for header in reader.headers}
    return (
        forms == {("JPEG", height, width)}
        and reader.dtype == np.uint8
        and reader.channels in (1, 3)
        and options.interpolation not in BLURRING
        and height * width <= options.max_pixels
    )


class ImageSource(FileSource, DecodesJpegs):
    """Decodes an image for each sample, to one size if the options name one."""

    decode_option_names = IMAGE_OPTION_NAMES
    scene_axes = 2

    def __init__(
        self,
        paths: PathTable,
        options: ImageOptions,
        labels: Labels | Outputs | None = None,
        weights: Array | None = None,
        contents: Contents | None = None,
    ) -> None:
        super().__init__(paths, labels, weights)
        self.contents, self._copies = contents or Contents(), DerivedOfEach()
        self._use(ImageReader(options, self.contents.headers(paths)))

    def _use(self, reader: ImageReader) -> None:
        self.reader = reader
        self._pictures = Pictures(self.paths, reader, self.contents, self._copies)
        options = reader.options
        self.has_plain = _are_plain(reader)
        self.fixed_shapes = self._has_fixed_labels and options.fixes_shape
        rank = 3 if options.data_format == "channels_first" else 0
        shrunk_to = options.shrinks_by_default(reader.headers)
        image = Part(Role.IMAGE, reader.varying_axes, channels_first=rank, shrunk_to=shrunk_to)
        image = image._replace(is_resized=options.least_size is not None)
        self.parts = {**self.parts, self._main: image}

    def decode_options(self) -> dict[str, Any] | None:
        return self.reader.public_options() if self.contents.user_reader is None else None

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = copy.copy(self)
        source._use(self.reader.with_options(changes))
        return source

    def image_options(self) -> Mapping[TreePath, ImageOptions]:
        return {self._main: self.reader.options}

    def _decoding(self) -> tuple[object, object]:
        return self.contents.beside(self.reader.decoding()), LIBRARIES

    def raw(self, index: int) -> Sample:
        return self.assemble(index, self.contents.encoded(self.paths, index))

    def begin(self, index: int) -> PendingImages:
        file = self.reader.job_for(self.contents.read(self.paths, index))

        def finish(reading: ReadContext) -> Tree:
            return self._fitted(index, self.reader.decode_upright(file), reading)

        return PendingImages([file], finish).shaped(self.reader.options, file)

    def _fitted(self, index: int, decoded: DecodedImage, reading: ReadContext) -> Tree:
        pixels = self.reader.fit(decoded, reading.notices, lambda: self.key(index))
        if self.labels_follow_loaded:
            return pixels, sizes_of(decoded, self.reader.options)
        return pixels

    def open_scene(self, index: int) -> Scene:
        picture = self._pictures.open(index)
        return Scene(picture.raster, None, picture.notices, picture.nodata)

    def scene_shape(self, index: int) -> tuple[int, ...]:
        return self._pictures.shape(index) or self._pictures.open(index).raster.shape[:2]

    def load_plain(self, indices: Array, allocate: Allocate) -> tuple[Array, list[int]] | None:
        """Decode the JPEGs of the wanted size straight into a batch, and list their rows.

        Thumbnails cost less to decode than to handle one by one.
        """
        if self.labels_follow_loaded or not (self.has_plain and kernel.library()):
            return None
        shape: Any = (*(self.reader.options.image_size or ()), self.reader.channels)
        batch = allocate((len(indices), *shape), self.reader.dtype)
        most_bytes = batch[0].size + _MOST_METADATA_BYTES
        files = [self._plain_file(path, most_bytes) for path in self.paths.spelled(indices)]
        return batch, kernel.decode_into(files, batch)

    def _plain_file(self, path: str, most_bytes: int) -> bytes:
        """The file's bytes, or none if it is bad, turned or too large to hold: `begin` reads it."""
        try:
            data = self.paths.access(self.paths.storage.read, path)
            is_turned = b"Exif\0" in data and jpeg.read_header(data).orientation > 1
        except BAD_FILE:
            return b""
        return b"" if is_turned or len(data) > most_bytes else data
