"""TIFF files: which of their pages and bands make the image."""

import contextlib
import math
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.image.signatures import CAMERA_RAW

_WHITE_IS_ZERO = 0
_RGB = 2
_PALETTE = 3
_YCBCR = 6
_SENSOR_DATA = (32803, 34892)
_JPEG = 7
_JPEG_COMPRESSIONS = (6, _JPEG, 33007, 34892)
_LOSSY_OR_NOT = (33003, 33004, 33005, 34712, 34887, 34927, 34934, 50001, 50002, 52546)
"""The compressions JPEG 2000, LERC, WebP, JPEG XR and JPEG XL."""
_PREMULTIPLIED, _STRAIGHT = 1, 2
_MAKE_TAG = 271
_ORIENTATION_TAG = 274
_DNG_TAG = 50706
_OF_A_SLIDE = ("Label", "Macro", "Thumbnail")
_NODATA_TAG = 42113
_MOST_BANDS_AS_PAGES = 512
_TOO_NARROW_FOR_A_PAGE = 17
WRONG_SHAPE = "the TIFF is damaged: its pixels do not have the declared shape."


def check_not_cut(end_of_pixels: int, file_size: int) -> None:
    if end_of_pixels > file_size:
        raise DataError(
            f"the TIFF is truncated: its pixels end at byte {end_of_pixels:,}, but it has "
            f"{file_size:,} bytes."
        )


class Tiff:
    """The first image of a file; with `all_bands`, a stack of pages counts as one image."""

    def __init__(self, file: BinaryIO, all_bands: bool = False) -> None:
        import tifffile  # Slow to load, and most data has no TIFF.

        self._file = tifffile.TiffFile(file)
        if not self._file.pages:
            raise DataError("the TIFF holds no image; it is truncated or damaged.")
        self._page: Any = self._first_full_page()
        self._image, self._axes = self._choose_image(all_bands)
        sizes = dict(zip(self._axes, self._image.shape, strict=True))
        self.height, self.width, self.bands = sizes["Y"], sizes["X"], sizes.get("S", 1)
        orientation = self._page.tags.valueof(_ORIENTATION_TAG, 1)
        self.orientation = int(orientation) if orientation in range(1, 9) else 1
        self.has_alpha = any(
            kind in (_PREMULTIPLIED, _STRAIGHT) for kind in self._page.extrasamples
        )
        self.is_premultiplied = tuple(self._page.extrasamples) == (_PREMULTIPLIED,)
        compression = self._page.compression
        self.is_lossy = None if compression in _LOSSY_OR_NOT else compression in _JPEG_COMPRESSIONS
        """`None` if its compression may be either."""
        photometric = self._page.photometric
        # `tifffile.imwrite` declares that False is white, unless it is told otherwise.
        is_array_of_flags = self._page.dtype == bool and self._file.is_shaped
        self.shows_true_as_black = is_array_of_flags and photometric == _WHITE_IS_ZERO
        self.is_rgb = photometric == _RGB
        is_jpeg_colour = photometric == _YCBCR and compression == _JPEG
        self.needs_pillow = photometric > _PALETTE and not is_jpeg_colour
        eight_bit = self.needs_pillow or photometric == _PALETTE or self._page.dtype == bool
        self.dtype = np.dtype(np.uint8 if eight_bit else self._page.dtype)

    def _first_full_page(self) -> Any:
        """The first page, unless that is a thumbnail. The RAW files of cameras start with one."""
        first: Any = self._file.pages[0]
        hides_sensor_data = first.is_reduced and first.subifds and _MAKE_TAG in first.tags
        if hides_sensor_data or _DNG_TAG in first.tags or first.photometric in _SENSOR_DATA:
            raise DataError(f"the file is {CAMERA_RAW}.")
        if not first.is_reduced:
            return first
        pages = (series.keyframe for series in self._file.series)
        return next((page for page in pages if not (page.is_reduced or page.is_mask)), first)

    @property
    def _may_be_stack(self) -> bool:
        file = self._file
        return bool(file.is_shaped or file.is_imagej or file.is_ome or file.pages.is_multipage)

    @property
    def unread_pages(self) -> int:
        """The number of pages beyond the image, its smaller copies and its transparency."""
        if not self._may_be_stack:
            return 0
        pages = 0
        for series in self._file.series:
            page = series.keyframe
            is_small = (
                2 * page.imagelength <= self._page.imagelength + 1
                and 2 * page.imagewidth <= self._page.imagewidth + 1
            )
            is_extra = is_small or page.is_reduced or page.is_mask
            if page.offset == self._page.offset or not (is_extra or series.name in _OF_A_SLIDE):
                pages += series.size // page.size
        return int(max(0, pages - math.prod(self._image.shape) // self._page.size))

    @property
    def nodata(self) -> float | None:
        """The value of the pixels in which a GeoTIFF has no data."""
        with contextlib.suppress(TypeError, ValueError):
            return float(self._page.tags.valueof(_NODATA_TAG, "").replace(",", "."))
        return None

    def gaps(self, pixels: Array) -> tuple[Array, float] | None:
        """Where a GeoTIFF has no data, and the value that says so."""
        if (value := self.nodata) is None:
            return None
        with np.errstate(all="ignore"):
            if pixels.dtype.kind != "f":
                found = pixels == value
            elif abs(value) > 1e30:  # Writers round the largest float in many ways.
                found = np.sign(value) * pixels > min(abs(value), 3.4e38) * 0.999
            elif math.isnan(value):
                found = np.isnan(pixels)
            else:
                found = pixels == pixels.dtype.type(value)
        return (found.any(axis=2, keepdims=True), value) if found.any() else None

    def _choose_image(self, all_bands: bool) -> tuple[Any, str]:
        """The page or stack of pages that is read, and the names of its axes."""
        file, page = self._file, self._page
        is_grey = page.samplesperpixel == 1 and page.photometric != _PALETTE
        if is_grey and page.index == 0 and self._may_be_stack:
            stack = file.series[0]
            if stack.ndim == 3:
                # `tifffile.imwrite` stores a (height, width, bands) array as a page per row.
                most = _MOST_BANDS_AS_PAGES if all_bands else _TOO_NARROW_FOR_A_PAGE
                if file.is_shaped and stack.shape[2] < min(*stack.shape[:2], most):
                    return stack, "YXS"
                if all_bands:
                    return stack, "SYX"
        if set(page.axes) - set("YXS"):
            raise DataError(f"the TIFF has the axes {page.axes}; expected a flat image.")
        return page, page.axes

    def plain_layout(self) -> tuple[int, np.dtype[Any], str] | None:
        """The offset, dtype and axes of the values, if they lie in the file as one array."""
        if self._image is self._page:
            offset = self._page.dataoffsets[0] if self._page.is_final else None
        else:
            offset = self._image.dataoffset
        if not offset:
            return None
        return offset, np.dtype(self._page.dtype).newbyteorder(self._file.byteorder), self._axes

    def pages_of_bands(self) -> list[Any]:
        """The page with all bands, or one for each. There is none where a page is a row."""
        if self._image is self._page:
            return [self._page]
        pages = list(self._image.pages) if self._axes == "SYX" else []
        are_here = all(page is not None and page.parent is self._file for page in pages)
        return pages if are_here and len(pages) == self.bands else []

    @property
    def shows_stored_values(self) -> bool:
        """True if nothing is left to do to the stored values."""
        page = self._page
        has_whole_bytes = page.bitspersample in (8, 16, 32, 64)
        is_direct = page.photometric not in (_PALETTE, _WHITE_IS_ZERO)
        return has_whole_bytes and is_direct and not self.is_premultiplied

    def stored(self) -> Array:
        """The values in the file, as (height, width, bands)."""
        page = self._page
        spans = zip(page.dataoffsets, page.databytecounts, strict=False)
        end = max((offset + count for offset, count in spans), default=0)
        check_not_cut(end, self._file.filehandle.size)
        pixels: Array = self._image.asarray(maxworkers=1)
        if "S" not in self._axes:
            pixels = pixels[..., None]
        pixels = np.moveaxis(pixels, self._axes.find("S"), -1)
        if pixels.shape != (self.height, self.width, self.bands) or not pixels.size:
            raise DataError(WRONG_SHAPE)
        return pixels

    def shown(self, pixels: Array, keep_indices: bool) -> Array:
        """The colours that some stored values stand for. It may change `pixels`."""
        page = self._page
        if pixels.dtype == bool:
            pixels = pixels.astype(np.uint8)
        if keep_indices:
            return pixels
        if page.photometric == _PALETTE:
            colours = page.colormap.T
            colours = colours >> 8 if colours.max() > 255 else colours
            alpha = pixels[..., 1:2] if self.has_alpha else pixels[..., :0]
            pixels = np.concatenate([colours[pixels[..., 0]], alpha], axis=2).astype(np.uint8)
        elif pixels.dtype.kind == "u" and isinstance(page.bitspersample, int):
            top = (1 << page.bitspersample) - 1
            if page.photometric == _WHITE_IS_ZERO:
                grey = np.s_[..., :-1] if self.has_alpha else np.s_[...]
                pixels[grey] = top - pixels[grey]
            if top < 255:
                pixels = (pixels.astype(np.uint16) * 255 // top).astype(np.uint8)
        return pixels
