"""Image files to pixels as they are stored. The content decides the format."""

import importlib
import io
import re
import struct
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.data.images import jpeg
from keras_stream.errors import DataError, Fix, KerasStreamError, blames_sample

_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<WebP>RIFF....WEBP)|(?P<AVIF>....ftyp(?:.{4}){0,8}avi[fs])|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<PPM>P[1-6]\s+[#\d])",
    re.DOTALL,
)
_OTHER_CONTENT = {
    rb"....ftyp(hei|hev|mif1)": "a HEIC image, which is not read. Convert it to JPEG",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL image, which is not read. Convert it to JPEG or PNG",
    rb"\0\0\0\x0cjP  ": "a JPEG 2000 image, which is not read. Convert it to PNG or TIFF",
    rb"(\xef\xbb\xbf)?\s*<": "HTML or XML, as a failed download often is. Fetch it again",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    rb".?PNG\s": "a PNG whose signature is damaged, as after a transfer in text mode",
}
_DEEP_PPM = re.compile(rb"P([56])" + rb"(?:\s|#[^\n]*\n)+(\d+)" * 3 + rb"\s")
_UINT8, _UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)


class ImageInfo(NamedTuple):
    """What an image file's header says."""

    format: str
    height: int
    width: int
    dtype: np.dtype[Any]
    orientation: int


class Decoded(NamedTuple):
    """An image as it is stored."""

    pixels: Array
    """Of shape (height, width, channels), before EXIF orientation."""
    orientation: int = 1
    colour_bands: bool = True
    """False where the bands are not grey or RGB with or without alpha."""


def sniff(data: bytes) -> str | None:
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def describe(file: BinaryIO) -> ImageInfo:
    """Read only the header."""
    head = file.read(512)
    file.seek(0)
    kind = _format_of(head)
    if kind == "JPEG":
        try:
            header = jpeg.read_header(file.read(1 << 16))
        except DataError:
            file.seek(0)
            header = jpeg.read_header(file.read())
        dtype = _UINT8 if header.bits == 8 else _UINT16
        return ImageInfo(kind, header.height, header.width, dtype, header.orientation)
    try:
        if kind == "TIFF":
            tiff = Tiff(file)
            return ImageInfo(kind, tiff.height, tiff.width, tiff.dtype, tiff.orientation)
        image = _open_with_pillow(kind, file)
        dtype = _UINT16 if (head[24] == 16 if kind == "PNG" else _deep_ppm(head)) else _UINT8
        return ImageInfo(kind, image.height, image.width, dtype, _orientation_of(image))
    except Exception as error:
        if isinstance(error, KerasStreamError) or not blames_sample(error):
            raise
        raise _damaged(kind, error) from None


def _damaged(kind: str, error: Exception) -> DataError:
    return DataError(
        f"the {kind} file is truncated, damaged or of a kind that cannot be decoded "
        f"({type(error).__name__}: {error})."
    )


def _orientation_of(image: Any) -> int:
    return jpeg.exif_orientation(image.info.get("exif", b"").removeprefix(b"Exif\0\0"))


def decode_file(
    data: bytes, max_pixels: int, *, all_bands: bool = False, keep_indices: bool = False
) -> Decoded:
    """With `keep_indices`, palette and 1- to 4-bit images give their stored numbers."""
    kind = _format_of(data)

    def check(height: int, width: int, bands: int = 1) -> None:
        check_pixel_limit(height, width, bands, max_pixels)

    try:
        if kind == "PNG":
            return _decode_png(data, check, keep_indices)
        if kind == "TIFF":
            return _decode_tiff(data, check, all_bands, keep_indices)
        if kind == "JPEG":
            header = jpeg.read_header(data)
            check(header.height, header.width)
            if (pixels := jpeg.decode(data, header, grey=False)) is not None:
                return Decoded(pixels, header.orientation)
            if header.bits != 8:
                pixels = np.atleast_3d(imagecodecs.jpeg8_decode(data))
                return Decoded(_stretch(pixels, (1 << header.bits) - 1), header.orientation)
            return Decoded(_decode_with_pillow(kind, data, check, False).pixels, header.orientation)
        if kind == "PPM" and (match := _deep_ppm(data)):
            return _decode_deep_ppm(data, match, check)
        return _decode_with_pillow(kind, data, check, keep_indices)
    except (KerasStreamError, MemoryError):
        raise
    except Exception as error:
        raise _damaged(kind, error) from None


def check_pixel_limit(height: int, width: int, bands: int, max_pixels: int) -> None:
    if height * width * max(4, bands) > max_pixels * 4:
        of_bands = f" with {bands} bands (4 count as a pixel)" if bands > 4 else ""
        raise DataError(
            f"the image is {height:,} x {width:,} pixels{of_bands}, over the limit of "
            f"{max_pixels:,}.",
            Fix("max_pixels", purpose="with a higher limit if that size is real"),
        )
    if not height or not width:
        raise DataError(f"the image is {height} x {width} pixels; its header is damaged.")


def _format_of(data: bytes) -> str:
    if kind := sniff(data):
        return kind
    if not data:
        raise DataError("the file is empty (0 bytes).")
    for pattern, description in _OTHER_CONTENT.items():
        if re.match(pattern, data[:64], re.DOTALL):
            raise DataError(f"the file is {description}.")
    raise DataError(
        f"the file starts with {data[:12]!r}, which is none of {', '.join(_SIGNATURES.groupindex)}."
    )


def _decode_png(data: bytes, check: Callable[..., None], keep_indices: bool) -> Decoded:
    width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
    check(height, width)
    at, orientation, chunk = 8, 1, b""
    while chunk != b"IEND":
        if at + 12 > len(data):
            raise DataError(
                f"the PNG is truncated or damaged: it has no end after {len(data):,} bytes."
            )
        length, chunk = struct.unpack_from(">I4s", data, at)
        if chunk == b"eXIf":
            exif = data[at + 8 : at + 8 + length].removeprefix(b"Exif\0\0")
            orientation = jpeg.exif_orientation(exif)
        at += length + 12
    if keep_indices and colour_type == 3:
        return _decode_with_pillow("PNG", data, check, keep_indices)
    pixels = np.atleast_3d(imagecodecs.png_decode(data))
    if keep_indices and bits < 8:
        pixels = pixels // (255 // ((1 << bits) - 1))
    return Decoded(pixels, orientation)


def _decode_tiff(
    data: bytes, check: Callable[..., None], all_bands: bool, keep_indices: bool
) -> Decoded:

    tiff = Tiff(io.BytesIO(data), all_bands)
    check(tiff.height, tiff.width, tiff.bands)
    if tiff.needs_pillow:  # It turns the image upright itself.
        return _decode_with_pillow("TIFF", data, check, keep_indices)
    colour_bands = tiff.bands in (1, 3, 4) or (tiff.bands == 2 and tiff.has_alpha)
    return Decoded(tiff.pixels(keep_indices), tiff.orientation, colour_bands)


def _deep_ppm(data: bytes) -> "re.Match[bytes] | None":
    """Match a binary PPM with more than 8 bits, which Pillow would cut to 8."""
    match = _DEEP_PPM.match(data[:4096])
    return match if match and int(match[4]) > 255 else None


def _decode_deep_ppm(data: bytes, match: "re.Match[bytes]", check: Callable[..., None]) -> Decoded:
    width, height, top = map(int, match.groups()[1:])
    check(height, width)
    shape = (height, width, 3 if match[1] == b"6" else 1)
    pixels = np.frombuffer(data, ">u2", height * width * shape[2], match.end()).reshape(shape)
    return Decoded(_stretch(pixels, top))


def _stretch(pixels: Array, top: int) -> Array:
    if pixels.max() > top:
        raise DataError(f"the image has values up to {pixels.max()}, but its header allows {top}.")
    return ((pixels.astype(np.uint32) * 65535 + top // 2) // top).astype(np.uint16)


def _open_with_pillow(kind: str, file: BinaryIO) -> Any:
    # The plugin is used directly because `Image.open` enforces a global pixel limit of its own.
    name = kind if kind == "WebP" else kind.capitalize()
    return getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")(file)


def _decode_with_pillow(
    kind: str, data: bytes, check: Callable[..., None], keep_indices: bool
) -> Decoded:
    image = _open_with_pillow(kind, io.BytesIO(data))
    check(image.height, image.width)
    image.load()
    if image.mode == "I":
        pixels = np.array(image).astype(np.uint16)
    elif keep_indices and image.mode in ("P", "1"):
        pixels = np.array(image).astype(np.uint8)
    else:
        mode = "L" if image.mode in ("1", "L") else "RGB"
        pixels = np.array(image.convert("RGBA" if image.has_transparency_data else mode))
    return Decoded(np.atleast_3d(pixels), _orientation_of(image))


_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_JPEG_COMPRESSION = 7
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
        photometric = self._page.photometric
        self.needs_pillow = photometric > _PALETTE and not (
            photometric == _YCBCR and self._page.compression == _JPEG_COMPRESSION
        )
        eight_bit = self.needs_pillow or photometric == _PALETTE or self._page.dtype == bool
        self.dtype = np.dtype(np.uint8 if eight_bit else self._page.dtype)

    def _choose_image(self, all_bands: bool) -> tuple[Any, str]:
        file, page = self._file, self._page
        if page.samplesperpixel == 1 and (file.is_shaped or file.is_imagej or file.is_ome):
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
