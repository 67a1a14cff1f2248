"""Reads other images as those of one data set are read."""

import copy
from collections.abc import Sequence
from typing import TypeVar

from keras_stream.errors import DataError, Fix
from keras_stream.media.image.decoding import ImageInfo
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.reader import ImageReader

_Reader = TypeVar("_Reader", bound=ImageReader | MaskReader)


def reader_like(original: _Reader, headers: Sequence[ImageInfo]) -> _Reader:
    """A reader with the options and the depth of `original`, for the files with these headers."""
    reader = copy.copy(original)
    if isinstance(original, ImageReader):
        _check_depth(original, ImageReader(original.options, headers))
        headers = [header._replace(dtype=original.usual_dtype) for header in headers]
    reader.headers = headers
    return reader.with_options({})  # type: ignore[return-value]


def _check_depth(original: ImageReader, own: ImageReader) -> None:
    """Refuse floats beside integers, since only integers have a range to be rescaled by."""
    is_unlike = own.headers and own.usual_dtype.kind != original.usual_dtype.kind
    if is_unlike and original.options.dtype is None:
        raise DataError(
            f"These images hold {own.usual_dtype} values, but those of the original sequence hold "
            f"{original.usual_dtype}, and there is no range to convert by.",
            Fix("dtype", '"float32"', "to the original if both have one scale"),
        )
