"""Hands the files of a sequence to the decoders: as bytes, or as pixels that others have read."""

import contextlib
import dataclasses
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.digest import digest_of
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentTypeError, DataError, Fix, blames_sample
from keras_stream.formats.arrays.npy import read_array, read_header
from keras_stream.media.image.decoding import UNNAMED_BANDS, DecodedImage, ImageInfo, describe
from keras_stream.media.image.files import IMAGE_FILES, sample_headers
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.local import Storage
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable

NPY_MAGIC = np.lib.format.MAGIC_PREFIX
_TARGET_ENDINGS = IMAGE_FILES.endings + IMAGE_FILES.targets
# Each of these is decoded whole.
_READER_SAMPLE = 4
_FEW_BANDS = 16
_BY_ENDING = '{".ending": fn}'
_Read = TypeVar("_Read")


class UserReader:
    """A user's function from a path to pixels, or one such function for each ending."""

    noun = "image"

    def __init__(self, reader: Any) -> None:
        self.given = reader
        self._by_ending = dict(reader) if isinstance(reader, Mapping) else {"": reader}
        are_endings = not isinstance(reader, Mapping) or all(
            isinstance(ending, str) and ending.startswith(".") for ending in reader
        )
        if not (self._by_ending and are_endings and all(map(callable, self._by_ending.values()))):
            raise ArgumentTypeError(
                "`reader` must be a function from a path to an array, or a dict from endings such "
                f'as ".fits" to such functions. Received: {reader!r:.200}.'
            )
        longest_first = sorted(self._by_ending, key=len, reverse=True)
        self._by_ending = {ending.lower(): self._by_ending[ending] for ending in longest_first}

    @classmethod
    def of(cls, reader: Any) -> Self | None:
        return None if reader is None else cls(reader)

    @property
    def takes_all(self) -> bool:
        return "" in self._by_ending

    @property
    def kind(self) -> FileKind:
        """The files that a folder has for it."""
        if not self.takes_all:
            return FileKind(self.noun, tuple(self._by_ending), targets=_TARGET_ENDINGS)
        advice = f"Text files count as side files. To read them, pass `reader={_BY_ENDING}`."
        return FileKind(self.noun, (), (), bool, ("",), targets=_TARGET_ENDINGS, advice=advice)

    def function_for(self, path: str) -> Callable[[str], Any] | None:
        name = path.lower()
        return next((own for ending, own in self._by_ending.items() if name.endswith(ending)), None)

    @staticmethod
    def convert(result: Any) -> Any:
        """What our decoders take for a result of the function."""
        return _as_pixels(result)

    def read(self, storage: Storage, path: str) -> Any:
        return self.read_as(storage, path, self.convert)

    def read_content(self, content: bytes, name: str) -> Any:
        return self._call_on_copy(content, name, self.convert)

    def read_as(self, storage: Storage, path: str, convert: Callable[[Any], _Read]) -> _Read:
        """The function always gets a local file, which may be a copy that lasts for the call."""
        if storage.is_remote or (isinstance(storage, ArchiveStorage) and storage.holds(path)):
            return self._call_on_copy(storage.read(path), path, convert)
        storage.stamp(path)  # A missing file is told as for any other sequence.
        return convert(self._call(storage.locate(path)))

    def _call_on_copy(self, content: bytes, name: str, convert: Callable[[Any], _Read]) -> _Read:
        with tempfile.TemporaryDirectory() as folder:
            with open(path := os.path.join(folder, os.path.basename(name)), "wb") as file:
                file.write(content)
            return convert(self._call(path))

    def _call(self, path: str) -> Any:
        function = self.function_for(path)
        assert function is not None
        try:
            return function(path)
        except Exception as error:
            if not blames_sample(error):
                raise
            choose = Fix("reader", _BY_ENDING, "if only some files of the folder are samples")
            raise DataError(
                f"`reader` raised {type(error).__name__}: {str(error).rstrip('.')}.",
                *([choose] if self.takes_all else []),
            ) from error


def _as_pixels(result: Any) -> DecodedImage:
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

    user_reader: UserReader | None = None
    are_targets: bool = False
    maker: object = None
    """What the user's function is and what it made of some files, once `headers` has run it."""

    def is_users(self, path: str) -> bool:
        """True if `reader` opens the file. Masks and targets of our own formats are left to us."""
        if self.user_reader is None or self.user_reader.function_for(path) is None:
            return False
        return not (self.are_targets and path.lower().endswith(_TARGET_ENDINGS))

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


def check_one_file_each(paths: PathTable) -> None:
    """A header beside its data would make two samples of one image."""
    by_stem: dict[str, str] = {}
    for path in paths.all():
        stem, ending = os.path.splitext(path)
        if ending[1:2].isalpha() and (first := by_stem.setdefault(stem, path)) != path:
            raise DataError(
                f"{some_of([first, path])} differ only in their endings, so they may be one image.",
                Fix("reader", _BY_ENDING, "to say which files are samples"),
            )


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
