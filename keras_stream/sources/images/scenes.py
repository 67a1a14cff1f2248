"""Opens image files as rasters: in place where the format allows it, or else through a copy."""

import functools
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError, located
from keras_stream.formats.arrays.rasters import npy_raster
from keras_stream.media.image.decoding import as_damage
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.options import UsualSize
from keras_stream.media.image.reader import LIBRARIES, ImageReader
from keras_stream.media.image.signatures import HEAD_BYTES, format_of
from keras_stream.media.image.tiff import Tiff
from keras_stream.media.image.windows import (
    StoredImage,
    has_plain_numbers,
    image_windows,
    mask_windows,
    turned_upright,
)
from keras_stream.scene import Raster, Window, WithChannel
from keras_stream.sources.images.contents import (
    NPY_MAGIC,
    Contents,
    check_picture,
    decoded_array,
    describe_file,
)
from keras_stream.storage.derived import DerivedFiles, DerivedOfEach
from keras_stream.storage.paths import PathTable
from keras_stream.storage.rasters import decoded_copy, decoded_once, extent_of

# Beside the warnings, a copy keeps these facts.
_ORIENTATION, _NODATA, _UPRIGHT = "\0orientation", "\0nodata", "\0upright"


class Picture(NamedTuple):
    """An opened file, turned as the options say."""

    raster: Raster
    orientation: int
    """The one that the file has."""
    nodata: float | None
    notices: dict[str, str]


class Pictures:
    """Opens the files of one table with the values that their reader gives."""

    def __init__(
        self,
        paths: PathTable,
        reader: ImageReader | MaskReader,
        contents: Contents,
        copies: DerivedOfEach,
    ) -> None:
        self._paths, self._given, self._contents, self._copies = paths, reader, contents, copies

    @functools.cached_property
    def reader(self) -> ImageReader | MaskReader:
        """The reader without any size that the user did not choose."""
        is_usual = isinstance(self._given.options.image_size, UsualSize)
        return self._given.with_options({"image_size": None}) if is_usual else self._given

    @property
    def is_resized(self) -> bool:
        return self.reader.options.least_size is not None

    @functools.cached_property
    def decoding(self) -> object:
        """All that decides the values of a file."""
        return self._contents.beside(self.reader.decoding()), LIBRARIES, self._contents.maker

    def __getstate__(self) -> dict[str, Any]:
        # The digest of a function may differ between processes, which must share their copies.
        return {"decoding": self.decoding, **vars(self)}

    def store(self, index: int) -> DerivedFiles:
        paths = self._paths
        return paths.access(lambda path: self._copies.of(paths.storage, path), paths[index])

    def shape(self, index: int) -> tuple[int, ...] | None:
        """The height and width of an image, if its header tells them."""
        options = self.reader.options
        if options.image_size is not None:
            return options.image_size
        if self._contents.is_users(self._paths[index]):
            return None
        with self._paths.open(index) as file:
            head = file.read(HEAD_BYTES)
            is_tiff = not head.startswith(NPY_MAGIC) and format_of(head) == "TIFF"
            file.seek(0)
            if is_tiff:
                with as_damage("TIFF"):
                    tiff = Tiff(file, options.color_mode is None)
                size, orientation = (tiff.height, tiff.width), tiff.orientation
            else:
                info = describe_file(file, thorough=True)
                size, orientation = (info.height, info.width), info.orientation
        size = size[::-1] if options.exif_transpose and orientation > 4 else size
        return options.for_size(*size).image_size or size

    def open(self, index: int) -> Picture:
        store, notes = self.store(index), dict[str, str]()
        raster: Raster | None = decoded_copy(store, self.decoding, notes)
        if raster is None:
            raster = self._open_anew(index, store, notes)
        orientation, nodata = int(notes.pop(_ORIENTATION)), notes.pop(_NODATA, None)
        if self.reader.options.exif_transpose and not notes.pop(_UPRIGHT, ""):
            raster = turned_upright(raster, orientation)
        notices = {topic: text for topic, text in notes.items() if topic[0] != "\0"}
        return Picture(raster, orientation, None if nodata is None else float(nodata), notices)

    def _open_anew(self, index: int, store: DerivedFiles, notes: dict[str, str]) -> Raster:
        reader, name = self.reader, self._paths[index]
        stored = None if self.is_resized else self._stored(index)

        def by_windows() -> Raster | None:
            if stored is None:
                return None
            notes[_ORIENTATION] = str(stored.probe.orientation)
            if stored.nodata is not None:
                notes[_NODATA] = str(stored.nodata)
            if isinstance(reader, MaskReader):
                return mask_windows(stored, reader, notes, name)
            return image_windows(stored, reader, store, notes, name)

        def decode() -> Raster | Array:
            if stored is not None:
                stored.expect_whole_pass()
            return by_windows() or self._whole(index, notes)

        needs_copy = stored is None or not stored.is_quick
        if stored and isinstance(reader, MaskReader):
            needs_copy |= not has_plain_numbers(stored, reader)
        if not needs_copy and (in_place := by_windows()):
            return in_place
        notes.clear()
        return decoded_once(store, self.decoding, decode, notes)

    def _stored(self, index: int) -> StoredImage | None:
        """The file, if it is of a format that has windows."""
        paths, path = self._paths, self._paths[index]
        if self._contents.is_users(path):
            return None
        with paths.open(index) as file:
            head = file.read(HEAD_BYTES)
        if head.startswith(NPY_MAGIC):
            raster: Raster = npy_raster(extent_of(paths.storage, path))
            check_picture(raster, "it holds")
            raster = WithChannel(raster) if len(raster.shape) == 2 else raster
            probe = decoded_array(np.zeros((1, 1, raster.shape[2]), raster.dtype))
            shown = (lambda flags: flags.astype(np.uint8)) if raster.dtype == bool else None
            return StoredImage(raster, probe, shown)
        if format_of(head) != "TIFF":
            return None
        return StoredImage.of_tiff(extent_of(paths.storage, path), self.reader)

    def _whole(self, index: int, notes: dict[str, str]) -> Array:
        reader, content = self.reader, self._contents.read(self._paths, index)
        name = functools.partial(self._paths.__getitem__, index)
        if isinstance(reader, MaskReader):
            decoded = reader.decode_upright(content, notes, name)
            pixels = reader.fit(decoded.pixels)
        else:
            decoded = reader.decode_upright(content)
            pixels = reader.fit(decoded, notes, name)
        notes.update({_ORIENTATION: str(decoded.orientation), _UPRIGHT: "yes"})
        return pixels


class ExplainedRaster(Raster):
    """A raster whose errors say which file they are about."""

    def __init__(self, raster: Raster, place: str) -> None:
        self._raster, self._place = raster, place
        self.shape, self.dtype = raster.shape, raster.dtype

    def read_into(self, window: Window, out: Array) -> None:
        with located(self._place, DataError):
            self._raster.read_into(window, out)
