"""Rasters that give, a window at a time, what the readers of images and masks give whole."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.image.alpha import on_a_ground
from keras_stream.media.image.decoding import (
    FOURTH_BAND,
    DecodedImage,
    as_damage,
    decoded_tiff,
    shown_pixels,
)
from keras_stream.media.image.limits import check_pixel_limit
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.orientation import FLIPS_COLUMNS, FLIPS_ROWS
from keras_stream.media.image.reader import ImageReader
from keras_stream.media.image.tiff import Tiff
from keras_stream.media.image.tiff_raster import SegmentRaster, stored_raster
from keras_stream.scene import MappedRaster, Raster, Window
from keras_stream.storage.derived import DerivedFiles
from keras_stream.storage.extent import Extent

MOST_SCENE_PIXELS = 1 << 40
SMALL_PIXELS = 1 << 22
"""Up to this size, an image whose reading depends on all of its pixels is decoded whole."""
_SAMPLED_SIDE, _SAMPLES_ACROSS = 256, 4
_MOST_DISTINCT = 1 << 16


class _Turned(Raster):
    """Another raster, with its EXIF orientation undone."""

    def __init__(self, raster: Raster, orientation: int) -> None:
        self._raster, self._swaps = raster, orientation > 4
        self._flips = orientation in FLIPS_ROWS, orientation in FLIPS_COLUMNS
        height, width, channels = raster.shape
        self.shape = (width, height, channels) if self._swaps else raster.shape
        self.dtype = raster.dtype

    def read_into(self, window: Window, out: Array) -> None:
        stored = list(window)
        for axis in itertools.compress(range(2), self._flips):
            stored[axis] = slice(
                self.shape[axis] - window[axis].stop, self.shape[axis] - window[axis].start
            )
            out = np.flip(out, axis)
        if self._swaps:
            stored, out = stored[::-1], out.swapaxes(0, 1)
        self._raster.read_into(tuple(stored), out)


def turned_upright(raster: Raster, orientation: int) -> Raster:
    """Undo an EXIF orientation."""
    return raster if orientation == 1 else _Turned(raster, orientation)


@dataclasses.dataclass
class StoredImage:
    """A file whose values can be read by windows."""

    raster: Raster
    probe: DecodedImage
    """What decoding gives for a single pixel."""
    shown: Callable[[Array], Array] | None = None
    """Makes decoded pixels of stored values, where they differ."""
    is_lossy: bool | None = False
    nodata: float | None = None

    @classmethod
    def of_tiff(cls, extent: Extent, reader: ImageReader | MaskReader) -> "StoredImage | None":
        is_mask, options = isinstance(reader, MaskReader), reader.options
        all_bands = options.color_mode is None and not is_mask
        keep_indices = isinstance(reader, MaskReader) and reader.keeps_numbers
        with as_damage("TIFF"):
            tiff = Tiff(extent.open(), all_bands)
            # The usual limit protects memory, which windows do not need.
            is_lowered = options.max_pixels < ImageOptions.max_pixels
            limit = options.max_pixels if is_lowered else max(options.max_pixels, MOST_SCENE_PIXELS)
            check_pixel_limit(tiff.height, tiff.width, tiff.bands, limit)
            if (raster := stored_raster(extent, tiff, options.max_pixels)) is None:
                return None
            one = np.zeros((1, 1, tiff.bands), raster.dtype)
            probe = decoded_tiff(tiff, one, all_bands, keep_indices)
        remarks = {topic: text for topic, text in probe.remarks.items() if topic != "nodata"}
        is_inverted = is_mask and not keep_indices and tiff.shows_true_as_black

        def shown(stored: Array) -> Array:
            pixels = shown_pixels(tiff, stored, all_bands, keep_indices)
            return ~pixels if is_inverted else pixels

        return cls(
            raster,
            probe._replace(remarks=remarks, gaps=None),
            None if tiff.shows_stored_values else shown,
            tiff.is_lossy,
            tiff.nodata,
        )

    @property
    def is_quick(self) -> bool:
        """True if a window costs little more than its own pixels."""
        return not isinstance(self.raster, SegmentRaster) or self.raster.is_quick

    @property
    def is_small(self) -> bool:
        return self.raster.shape[0] * self.raster.shape[1] <= SMALL_PIXELS

    def expect_whole_pass(self) -> None:
        if isinstance(self.raster, SegmentRaster):
            self.raster.keep_a_row()

    def decoded(self, stored: Array) -> Array:
        return stored if self.shown is None else self.shown(stored)


def image_windows(
    image: StoredImage, reader: ImageReader, store: DerivedFiles, notices: dict[str, str], name: str
) -> Raster | None:
    """The pixels before any turn, or `None` if they depend on all of the image."""
    probe, stored = image.probe, image.probe.pixels.dtype
    has_other_depth = stored.kind == "u" and stored.itemsize <= 2 and stored != reader.dtype
    if has_other_depth and reader.options.dtype is None:  # Its highest value decides.
        return None
    fitted = reader.fit(probe, notices, lambda: name)
    loses_band = probe.pixels.shape[2] in (2, 4) and reader.channels in (1, 3)
    if loses_band and FOURTH_BAND not in probe.remarks and _may_be_drawing(image, store):
        return None
    form = fitted.shape[2], fitted.dtype
    if image.shown is None and form == (image.raster.shape[2], image.raster.dtype):
        return image.raster

    def fit(values: Array) -> Array:
        pixels = image.decoded(values)
        return reader.fit(DecodedImage(pixels[..., :-1] if loses_band else pixels), {}, str)

    return MappedRaster(image.raster, fit, *form)


def _may_be_drawing(image: StoredImage, store: DerivedFiles) -> bool:
    """Whether alpha may hold the shapes. A large image is judged by windows spread over it."""

    def windows_along(length: int) -> list[slice]:
        side = min(_SAMPLED_SIDE, length)
        starts = np.linspace(0, length - side, _SAMPLES_ACROSS, dtype=np.int64).tolist()
        return [slice(start, start + side) for start in starts]

    def judge() -> dict[str, bool]:
        windows = itertools.product(*map(windows_along, image.raster.shape[:2]))
        sample = image.decoded(np.concatenate([image.raster.read(own) for own in windows]))
        return {"is_drawing": on_a_ground(sample) is not sample}

    return image.is_small or (image.nodata is None and store.facts("alpha", judge)["is_drawing"])


def mask_windows(
    mask: StoredImage, reader: MaskReader, notices: dict[str, str], name: str
) -> Raster | None:
    """The class numbers before any turn, or `None` if the mask is to be decoded whole."""
    if mask.is_lossy is not False or (mask.is_small and not has_plain_numbers(mask, reader)):
        return None
    probe = mask.probe
    if reader.judges_values(probe.pixels.shape[2]):
        mask.expect_whole_pass()
        probe = probe._replace(pixels=_distinct_pixels(mask))
    reader.check(probe, lambda: False, notices, lambda: name)
    is_as_stored = mask.shown is None and mask.raster.dtype == reader.dtype
    if is_as_stored and has_plain_numbers(mask, reader):
        return mask.raster
    return MappedRaster(
        mask.raster, lambda values: reader.fit(mask.decoded(values)), 1, reader.dtype
    )


def has_plain_numbers(mask: StoredImage, reader: MaskReader) -> bool:
    """True if the stored values are the classes, so that a copy would save nothing."""
    return reader.keeps_numbers and mask.raster.shape[2] == 1


def _distinct_pixels(mask: StoredImage) -> Array:
    """One row with each pixel value once. Of very many, it has some from the least to the most."""
    bands = mask.probe.pixels.shape[2]
    found = np.empty((0, bands), mask.probe.pixels.dtype)
    for slab in mask.raster.slabs(2):
        flat = mask.decoded(mask.raster.read(slab)).reshape(-1, bands)
        changes = np.flatnonzero(flat[1:] != flat[:-1]) // bands + 1
        found = np.concatenate([found, flat[:1], flat[changes]])
        found = np.unique(found)[:, None] if bands == 1 else np.unique(found, axis=0)
        if len(found) > _MOST_DISTINCT:
            found = found[np.linspace(0, len(found) - 1, _MOST_DISTINCT, dtype=np.int64)]
    return found[None]
