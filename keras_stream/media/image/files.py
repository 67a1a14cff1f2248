"""Which files are images, and what the headers of some of them say."""

from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from keras_stream.errors import blames_sample
from keras_stream.media.image.decoding import ImageInfo, describe
from keras_stream.media.image.signatures import DICOM_ENDINGS, sniff, unread_image
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable

IMAGE_FILES = FileKind(
    "image",
    extensions=(
        *(".jpg", ".jpeg", ".png", ".jpe", ".jfif", ".mpo", ".tif", ".tiff", ".webp", ".avif"),
        *(".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
    ),
    unsupported=(
        *(".heic", ".heif", ".jxl", ".jp2", ".j2k", ".svg", ".psd", ".exr", ".hdr", ".tga"),
        *(".ico", ".pcx", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
        *(".pef", ".srw", ".nrw", ".3fr"),
    ),
    recognise=sniff,
    targets=(".npy",),
    rare=DICOM_ENDINGS,
    recognise_unsupported=unread_image,
)
HEADER_SAMPLE = 64


def sample_headers(
    paths: PathTable, describe: Callable[[BinaryIO], ImageInfo] = describe
) -> list[ImageInfo]:
    """The headers of some files that are spread over the table, without the unreadable ones."""
    headers = []
    sampled = paths.spread(HEADER_SAMPLE)
    paths.expect(np.array(sampled))
    for index in sampled:
        try:
            with paths.open(index) as file:
                headers.append(describe(file))
        except Exception as error:
            if not blames_sample(error):  # A bad file is reported when it is read.
                raise
    return headers
