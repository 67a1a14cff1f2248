"""One image file per sample."""

import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.data.files import FileSource
from keras_stream.data.images.formats import ImageInfo, describe, sniff
from keras_stream.data.images.reader import LIBRARIES, ImageOptions, ImageReader
from keras_stream.data.labels import Labels
from keras_stream.errors import blames_sample
from keras_stream.source import Allocate, LoadsBatches, Part, Reading, Role, X
from keras_stream.storage.listing import FileKind
from keras_stream.storage.paths import PathTable

IMAGE_FILES = FileKind(
    "image",
    extensions=(
        *(".jpg", ".jpeg", ".png", ".jpe", ".jfif", ".mpo", ".tif", ".tiff", ".webp", ".avif"),
        *(".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
    ),
    unsupported=(
        *(".heic", ".heif", ".jxl", ".jp2", ".j2k", ".svg", ".psd", ".exr", ".hdr", ".tga"),
        *(".ico", ".pcx", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
    ),
    recognise=sniff,
)
HEADER_SAMPLE = 64
_THUMBNAIL_PIXELS = 96 * 96


def sample_headers(paths: PathTable) -> list[ImageInfo]:
    headers = []
    paths.expect(np.array(paths.spread(HEADER_SAMPLE)))
    for index in paths.spread(HEADER_SAMPLE):
        try:
            with paths.open(index) as file:
                headers.append(describe(file))
        except Exception as error:
            if not blames_sample(error):  # A bad file is reported when it is read.
                raise
    return headers


class ImageSource(FileSource, LoadsBatches):
    """Decodes an image for each sample, to one size if the options name one."""

    def __init__(
        self,
        paths: PathTable,
        options: ImageOptions,
        labels: Labels | None = None,
        weights: Array | None = None,
    ) -> None:
        super().__init__(paths, labels, weights)
        self.reader = ImageReader(options, sample_headers(paths))
        self.fixed_shapes &= options.image_size is not None
        rank = 3 if options.data_format == "channels_first" else 0
        self.parts[X] = Part(Role.IMAGE, self.reader.varying_axes, channels_first=rank)

    def _decoding(self) -> tuple[object, object]:
        return self.reader.decoding(), LIBRARIES

    def load(self, index: int, reading: Reading) -> Tree:
        decoded = self.reader.decode_upright(self.paths.read(index))
        return self.reader.fit(decoded, reading.notices, lambda: self.key(index))

    def load_batch(self, indices: Array, allocate: Allocate, reading: Reading) -> Tree | None:
        """For thumbnails, where handling each sample by itself would cost as much as decoding."""
        size, channels = self.reader.options.image_size, self.reader.channels
        if not (size and channels) or size[0] * size[1] > _THUMBNAIL_PIXELS or self._tables[1:]:
            return None
        batch = allocate((len(indices), *size, channels), self.reader.dtype)
        read, decode = self.paths.storage.read, self.reader.decode
        for row, path in enumerate(self.paths.spelled(indices)):
            batch[row] = decode(self.paths.access(read, path), reading.notices, path.__str__)
        return batch
