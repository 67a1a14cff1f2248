"""One image file per sample."""

import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.data.files import FileSource
from keras_stream.data.images.formats import ImageInfo, describe, sniff
from keras_stream.data.images.reader import LIBRARIES, ImageOptions, ImageReader
from keras_stream.data.images.together import BegunImages, DecodesJpegs
from keras_stream.data.labels import Labels
from keras_stream.errors import blames_sample
from keras_stream.source import Part, Reading, Role, X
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


class ImageSource(FileSource, DecodesJpegs):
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

    def begin(self, index: int) -> BegunImages:
        file = self.reader.job_for(self.paths.read(index))

        def finish(reading: Reading) -> Tree:
            return self.reader.decode(file, reading.notices, lambda: self.key(index))

        return BegunImages([file], finish).shaped(self.reader.options.image_size, file)
