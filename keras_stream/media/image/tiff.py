"""TIFF files: which of their pages and bands make the image."""

import contextlib
import math
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError

_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_PALETTE = 3
_YCBCR = 6
_JPEG_COMPRESSION = 7
_NODATA_TAG = 42113
_MOST_BANDS_AS_PAGES = 512
_TOO_NARROW_FOR_A_PAGE = 17


class Tiff:
    """The first image of a file; with `all_bands`, a stack of pages counts as one image."""

    def __init__(self, file: BinaryIO, all_bands: bool = False) -> None:
        import tifffile  # Slow to load, and most data has no TIFF.

        self._file = tifffile.TiffFile(file)
        if not self._file.pages:
            raise DataError("the TIFF holds no image; it is truncated or damaged.")
        self._page: Any = self._file.pages[0]
        self._image, self._axes = self._choose_image(all_bands)
        sizes = dict(zip(self._axes, self._image.shape, strict=True))
        self.height, self.width, self.bands = sizes["Y"], sizes["X"], sizes.get("S", 1)
        self.orientation = int(self._page.tags.valueof(274, 1))
        self.has_alpha = any(kind in (1, 2) for kind in self._page.extrasamples)
        self.is_lossy = self._page.compression == _JPEG_COMPRESSION
        photometric = self._page.photometric
        self.needs_pillow = photometric > _PALETTE and not (photometric == _YCBCR and self.is_lossy)
        eight_bit = self.needs_pillow or photometric == _PALETTE or self._page.dtype == bool
        self.dtype = np.dtype(np.uint8 if eight_bit else self._page.dtype)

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
            if not (series.keyframe.is_reduced or series.keyframe.is_mask):
                pages += series.size // series.keyframe.size
        return int(max(0, pages - math.prod(self._image.shape) // self._page.size))

    def gaps(self, pixels: Array) -> tuple[Array, float] | None:
        """Where a GeoTIFF has no data, and the value that says so."""
        with contextlib.suppress(TypeError, ValueError), np.errstate(all="ignore"):
            value = float(self._page.tags.valueof(_NODATA_TAG, "").replace(",", "."))
            if pixels.dtype.kind != "f":
                found = pixels == value
            elif abs(value) > 1e30:  # Writers round the largest float in many ways.
                found = np.sign(value) * pixels > min(abs(value), 3.4e38) * 0.999
            elif math.isnan(value):
                found = np.isnan(pixels)
            else:
                found = pixels == pixels.dtype.type(value)
            if found.any():
                return found.any(axis=2, keepdims=True), value
        return None

    def _choose_image(self, all_bands: bool) -> tuple[Any, str]:
        """The page or stack of pages that is read, and the names of its axes."""
        file, page = self._file, self._page
        is_grey = page.samplesperpixel == 1 and page.photometric != _PALETTE
        if is_grey and self._may_be_stack:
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

    def pixels(self, keep_indices: bool) -> Array:
        page = self._page
        spans = zip(page.dataoffsets, page.databytecounts, strict=False)
        end = max((offset + count for offset, count in spans), default=0)
        if end > self._file.filehandle.size:
            raise DataError(
                f"the TIFF is truncated: its pixels end at byte {end:,}, "
                f"but it has {self._file.filehandle.size:,} bytes."
            )
        pixels: Array = self._image.asarray(maxworkers=1)
        if "S" not in self._axes:
            pixels = pixels[..., None]
        pixels = np.moveaxis(pixels, self._axes.find("S"), -1)
        if pixels.dtype == bool:
            pixels = pixels.astype(np.uint8)
        if keep_indices:
            return pixels
        if page.photometric == _PALETTE:
            colours = page.colormap.T
            colours = colours >> 8 if colours.max() > 255 else colours
            pixels = colours.astype(np.uint8)[pixels[..., 0]]
        elif pixels.dtype.kind == "u" and isinstance(page.bitspersample, int):
            top = (1 << page.bitspersample) - 1
            if page.photometric == _WHITE_IS_ZERO:
                pixels = top - pixels
            if top < 255:
                pixels = (pixels.astype(np.uint16) * 255 // top).astype(np.uint8)
        return pixels
