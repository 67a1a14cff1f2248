"""Hands the files of a sequence to the decoders: as bytes, or as pixels that others have read."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.digest import digest_of
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.formats.arrays.npy import read_array, read_header
from keras_stream.media.image.decoding import UNNAMED_BANDS, DecodedImage, ImageInfo, describe
from keras_stream.media.image.files import sample_headers
from keras_stream.sources.files.user_reader import TARGET_ENDINGS, UserReader, check_one_file_each
from keras_stream.storage.paths import PathTable

NPY_MAGIC = np.lib.format.MAGIC_PREFIX
# Each of these is decoded whole.
_READER_SAMPLE = 4
_FEW_BANDS = 16


class PixelReader(UserReader):
    """A user's function from a path to pixels."""

    noun = "image"

    @staticmethod
    def convert(result: Any) -> DecodedImage:
        if np.ma.is_masked(result):
            raise DataError("`reader` gave a masked array. Choose a value with `.filled`.")
        pixels = np.asarray(result)
        check_picture(pixels, "`reader` gave")
        # It may be the function's own buffer, or a map of the file.
        return decoded_array(np.array(pixels, pixels.dtype.newbyteorder("="), order="C"))


def unless_array(content: bytes) -> bytes | DecodedImage:
    """The bytes of an image, or the pixels of a `.npy` file."""
    if not content.startswith(NPY_MAGIC):
        return content
    array = read_array(io.BytesIO(content))
    check_picture(array, "it holds")
    return decoded_array(array)


def decoded_array(array: Array) -> DecodedImage:
    """Pixels that come with no word on what their bands are."""
    pixels = np.atleast_3d(array.astype(np.uint8) if array.dtype == bool else array)
    remarks = {UNNAMED_BANDS: ""} if pixels.shape[2] == 4 else {}
    return DecodedImage(pixels, colour_bands=pixels.shape[2] in (1, 3, 4), remarks=remarks)


def check_picture(array: Any, subject: str) -> None:
    """Refuse what is not numbers of the shape (height, width) or (height, width, bands)."""
    shape, dtype = tuple(array.shape), array.dtype
    if dtype.kind not in "biuf" or len(shape) not in (2, 3) or not all(shape):
        raise DataError(
            f"{subject} {dtype} {shape}; expected numbers of the shape (height, width) or "
            "(height, width, bands)."
        )
    if len(shape) == 3 and shape[0] <= _FEW_BANDS and min(shape[1:]) > 2 * _FEW_BANDS:
        raise DataError(
            f"{subject} the shape {shape}, which seems to have the bands first. Put them last, "
            "with `np.moveaxis(array, 0, -1)`."
        )


@dataclasses.dataclass
class Contents:
    """Reads the inputs of a sequence, or its targets. Both may be `.npy` files too."""

    user_reader: PixelReader | None = None
    are_targets: bool = False
    maker: object = None
    """What the user's function is and what it made of some files, once `headers` has run it."""

    def is_users(self, path: str) -> bool:
        """True if `reader` opens the file. Masks and targets of our own formats are left to us."""
        if self.user_reader is None or self.user_reader.function_for(path) is None:
            return False
        return not (self.are_targets and path.lower().endswith(TARGET_ENDINGS))

    def read(self, paths: PathTable, index: int) -> bytes | DecodedImage:
        if (reader := self.user_reader) is not None and self.is_users(path := paths[index]):
            image: DecodedImage = paths.access(lambda path: reader.read(paths.storage, path), path)
            return image
        return unless_array(paths.read(index))

    def encoded(self, paths: PathTable, index: int) -> bytes:
        """The bytes of an image file that has the same pixels."""
        content = self.read(paths, index)
        return content if isinstance(content, bytes) else _as_tiff(content.pixels)

    def headers(self, paths: PathTable) -> list[ImageInfo]:
        if self.user_reader is None or not self.is_users(paths[0]):
            return sample_headers(paths, describe_file)
        if self.user_reader.takes_all and not paths.given_as_list:
            check_one_file_each(paths)
        headers, digests, errors = [], [], list[DataError]()
        for index in paths.spread(_READER_SAMPLE):
            with _collecting(errors, paths[index]):
                if isinstance(content := self.read(paths, index), DecodedImage):
                    headers.append(_info_of(content.pixels))
                    digests.append(digest_of(content.pixels))
        if errors and not headers:  # Otherwise a bad file is reported when it is read.
            raise errors[0]
        self.maker = digests
        return headers

    def beside(self, decoding: object) -> object:
        """What decides the pixels, where `decoding` does for the formats that we read."""
        if self.user_reader is None:
            return decoding
        return decoding, digest_of(self.user_reader.given)


@contextlib.contextmanager
def _collecting(errors: list[DataError], path: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        errors.append(error.within(f"Could not read {path!r}: "))
        errors[-1].__cause__ = error.__cause__
    except (FileNotFoundError, PermissionError):
        pass


def _info_of(array: Any) -> ImageInfo:
    dtype = np.dtype(np.uint8) if array.dtype == bool else array.dtype.newbyteorder("=")
    return ImageInfo("array", array.shape[0], array.shape[1], dtype, 1)


def describe_file(file: Any, thorough: bool = False) -> ImageInfo:
    is_array = file.read(len(NPY_MAGIC)) == NPY_MAGIC
    file.seek(0)
    if not is_array:
        return describe(file, thorough=thorough)
    check_picture(header := read_header(file), "it holds")
    return _info_of(header)


def _as_tiff(pixels: Array) -> bytes:
    import tifffile

    file, bands = io.BytesIO(), pixels.shape[2]
    layout: Any = {"planarconfig": "contig"} if bands > 1 else {}
    tifffile.imwrite(file, pixels, photometric="rgb" if bands == 3 else "minisblack", **layout)
    return file.getvalue()
