"""Encoded images to arrays of one size, dtype and number of channels."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import cv2
import imagecodecs
import numpy as np
import PIL
import simplejpeg

from keras_stream._util.trees import Array
from keras_stream.errors import DataError, Fix
from keras_stream.media.image import antialiasing, jpeg, kernel
from keras_stream.media.image.decoding import (
    FOURTH_BAND,
    STRETCHED,
    DecodedImage,
    ImageInfo,
    check_pixel_limit,
    decode_file,
    decode_jpeg,
)
from keras_stream.media.image.kernel import JpegJob
from keras_stream.media.image.options import CHANNELS, DTYPES, ImageOptions, fit_to_size, size_facts

# Its first item rises when we decode differently, so that caches are filled anew.
LIBRARIES = [2, *(library.__version__ for library in (cv2, imagecodecs, PIL, simplejpeg))]
LIBRARIES += [antialiasing.library_version()]
_UINT8, _UINT16, _FLOAT32 = DTYPES


class ImageReader:
    """Decodes the images of one data set. A sample of their headers settles the dtype."""

    def __init__(self, options: ImageOptions, headers: Sequence[ImageInfo]) -> None:
        self.options = options
        self.headers = headers
        self.channels = CHANNELS[options.color_mode]
        votes = Counter(info.dtype if info.dtype in DTYPES else _FLOAT32 for info in headers)
        self.usual_dtype = max(votes, key=lambda kind: (votes[kind], kind.itemsize), default=_UINT8)
        self.dtype = np.dtype(options.dtype or self.usual_dtype)
        self.usual_size, self.varying_axes = size_facts(headers, options)

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        reader = copy.copy(self)
        ImageReader.__init__(reader, self.options.changed(changes), self.headers)
        return reader

    def public_options(self) -> dict[str, Any]:
        size = self.options.image_size
        settled = {"image_size": size and list(size), "dtype": self.dtype.name}
        usual = {"usual_dtype": self.usual_dtype.name} if self.dtype == _FLOAT32 else {}
        return dataclasses.asdict(self.options) | settled | usual

    def decoding(self) -> object:
        """All that decides the pixels, beside `LIBRARIES`."""
        options = dataclasses.replace(self.options, data_format="channels_last")
        return options, self.dtype.name, self.usual_dtype.name

    def decode(
        self, data: JpegJob | bytes, notices: dict[str, str], name: Callable[[], str]
    ) -> Array:
        """Return (height, width, channels). `name` is called only if a warning needs it."""
        return self.fit(self.decode_upright(data), notices, name)

    def job_for(self, data: bytes) -> JpegJob | bytes:
        """A job for the kernel, or else the bytes themselves. Both can be decoded."""
        options = self.options
        if not (data.startswith(b"\xff\xd8\xff") and kernel.library()):
            return data
        try:
            header = jpeg.read_header(data)
        except DataError:
            return data
        _, height, width, components, orientation, _ = header
        if not header.is_sequential or height * width > options.max_pixels:
            return data
        reduction = self._reduction(header)
        if reduction > 1 and max(height, width) < 8:  # The library reduces these in other steps.
            return data
        channels = 1 if self.channels == 1 else min(components, 3)
        shape = (-(-height // reduction), -(-width // reduction), channels)
        turn = orientation if options.exif_transpose else 1
        return JpegJob(data, shape, reduction, turn, (height, width))

    def decode_upright(self, data: JpegJob | bytes) -> DecodedImage:
        if isinstance(data, JpegJob) and data.pixels is not None:
            return DecodedImage(data.pixels, data.orientation, full_size=data.full_size).upright()
        decoded = self._decode_stored(data.data if isinstance(data, JpegJob) else data)
        return decoded.upright() if self.options.exif_transpose else decoded

    def fit(self, decoded: DecodedImage, notices: dict[str, str], name: Callable[[], str]) -> Array:
        pixels = decoded.pixels
        options = self.options.for_size(*(decoded.full_size or pixels.shape[:2]))
        if decoded.remarks:
            settled = []
            if options.dtype:
                settled.append(STRETCHED)
            if self.channels in (None, 4):
                settled.append(FOURTH_BAND)
            decoded.tell(notices, name, *settled)
        if pixels.dtype != self.dtype:
            pixels = self._convert_depth(pixels, notices, name)
        channels = self.channels or pixels.shape[2]
        if options.color_mode and not decoded.colour_bands:
            raise DataError(
                f"the image has {pixels.shape[2]} bands, which are not {options.color_mode}.",
                Fix("color_mode", "None", "to keep all bands"),
            )
        if pixels.shape[2] in (2, 4) and channels in (1, 3) and _is_only_in_alpha(pixels):
            notices.setdefault(
                "only alpha",
                f"{name()!r} has one colour, and its picture is in the alpha channel, which is "
                'not read. Pass `color_mode="rgba"`.',
            )
        if pixels.shape[2] == 1 and channels == 3:  # Resizing one channel is a third of the work.
            return self._convert_channels(_sized(pixels, decoded.gaps, options), channels)
        if pixels.shape[2] != channels:
            pixels = self._convert_channels(pixels, channels)
        return _sized(pixels, decoded.gaps, options)

    def _decode_stored(self, data: bytes) -> DecodedImage:
        options = self.options
        if not data.startswith(b"\xff\xd8\xff"):
            return decode_file(data, options.max_pixels, all_bands=options.color_mode is None)
        header = jpeg.read_header(data)
        check_pixel_limit(header.height, header.width, 1, options.max_pixels)
        decoded = decode_jpeg(data, header, self.channels == 1, self._reduction(header))
        return decoded._replace(full_size=(header.height, header.width))

    def _reduction(self, header: jpeg.JpegHeader) -> int:
        """The largest of 1, 2, 4 and 8 that leaves at least the pixels that the output needs."""
        options = self.options
        size = options.least_size
        if size is None or not options.reduced_decode or options.interpolation == "nearest":
            return 1
        if options.exif_transpose and header.orientation > 4:
            size = size[::-1]
        spare = (header.height // size[0], header.width // size[1])
        most = max(spare) if options.pad_to_aspect_ratio else min(spare)
        for reduction in (8, 4, 2):
            if most >= reduction:
                return reduction
        return 1

    def _convert_depth(
        self, pixels: Array, notices: dict[str, str], name: Callable[[], str]
    ) -> Array:
        stored = pixels.dtype
        if stored.kind not in "iuf" or (stored.kind == "f" and self.dtype != _FLOAT32):
            raise DataError(
                f"the image holds {stored} values, but this data set is read as {self.dtype}, and "
                "they have no range to rescale from.",
                Fix("dtype", '"float32"', "to read float images"),
            )
        # Floats keep the values of the usual files, so other depths are brought to their range.
        target = self.usual_dtype if self.dtype == _FLOAT32 else self.dtype
        if stored.kind in "iu" and target.kind == "u" and stored != target:
            fix = "" if self.options.dtype else " Pass `dtype=` to choose the depth."
            notices.setdefault(
                "image depth",
                f"{name()!r} holds {stored} values, but this data set is read as {target}. "
                f"Such files are rescaled by range.{fix}",
            )
            pixels = _rescale(pixels, target)
        elif stored.kind == "u" and stored.itemsize <= 2 and self.options.dtype is None:
            notices.setdefault(
                "image depth",
                f"{name()!r} holds {stored} values among float images; they are not rescaled. "
                'Pass `dtype="float32"` if that is what you want.',
            )
        with np.errstate(over="ignore"):
            converted = pixels.astype(self.dtype, copy=False)
        if stored.itemsize > 4 and np.isinf(converted).sum() != np.isinf(pixels).sum():
            raise DataError(
                f"the image holds {stored} values that are too large for float32. If they mark "
                "missing data, save it with NaN there."
            )
        return converted

    def _convert_channels(self, pixels: Array, channels: int) -> Array:
        if pixels.shape[2] == 2:
            pixels = pixels[..., [0, 0, 0, 1]] if channels == 4 else pixels[..., :1]
        had = pixels.shape[2]
        if had == channels:
            return pixels
        names = {1: "GRAY", 3: "RGB", 4: "RGBA"}
        code = getattr(cv2, f"COLOR_{names[had]}2{names[channels]}")
        converted = np.atleast_3d(cv2.cvtColor(pixels, code))
        if channels == 4 and self.dtype == _FLOAT32 and self.usual_dtype.kind == "u":
            converted[..., 3] = np.iinfo(self.usual_dtype).max
        return converted


def _sized(pixels: Array, gaps: Array | None, options: ImageOptions) -> Array:
    if gaps is None:
        return fit_to_size(pixels, options)
    # Where a pixel without data would be blended in, the nearest pixel is taken whole.
    touched = np.isnan(fit_to_size(np.where(gaps, np.float32("nan"), 0), options))
    blended = fit_to_size(np.where(gaps, 0, pixels), options)
    return np.where(touched, options.geometry(*gaps.shape[:2]).apply(pixels), blended)


def _is_only_in_alpha(pixels: Array) -> bool:
    """True if all pixels have one colour, but differ in alpha."""
    first = pixels[0, 0]
    middle_row = pixels[len(pixels) // 2]  # It settles most images, so it is looked at first.
    is_plain = all((part[..., :-1] == first[:-1]).all() for part in (middle_row, pixels))
    return is_plain and bool((pixels[..., -1] != first[-1]).any())


def _rescale(pixels: Array, target: np.dtype[Any]) -> Array:
    """Map the whole range of one integer type to that of another."""
    stored = np.iinfo(pixels.dtype)
    top = np.iinfo(target).max
    exact: Any = np.float32 if pixels.dtype.itemsize <= 2 and target == _UINT8 else np.float64
    scaled = (pixels.astype(exact) - stored.min) * (top / (stored.max - stored.min))
    rescaled: Array = np.rint(scaled).astype(target)
    return rescaled
