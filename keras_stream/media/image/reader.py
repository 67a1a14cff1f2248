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
from keras_stream.media.image.alpha import on_a_ground
from keras_stream.media.image.decoding import (
    FOURTH_BAND,
    SEVERAL,
    STRETCHED,
    UNNAMED_BANDS,
    DecodedImage,
    ImageInfo,
    decode_file,
    decode_jpeg,
)
from keras_stream.media.image.kernel import JpegJob
from keras_stream.media.image.limits import check_pixel_limit
from keras_stream.media.image.options import CHANNELS, DTYPES, ImageOptions, fit_to_size, size_facts
from keras_stream.media.image.together import Encoded

# Its first item rises when we decode differently, so that caches are filled anew.
LIBRARIES = [
    3,
    *(library.__version__ for library in (cv2, imagecodecs, PIL, simplejpeg)),
    antialiasing.library_version(),
]
_UINT8, _UINT16, _FLOAT32 = DTYPES
_TOP_OF_14_BITS = (1 << 14) - 1
_AS_BANDS = Fix("color_mode", "None", "to keep all bands")
_PAGES_AS_BANDS = Fix("color_mode", "None", "to read the grey pages of a TIFF as bands")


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

    def decode(self, data: Encoded, notices: dict[str, str], name: Callable[[], str]) -> Array:
        """Return (height, width, channels). `name` is called only if a warning needs it."""
        return self.fit(self.decode_upright(data), notices, name)

    def job_for(self, data: bytes | DecodedImage) -> Encoded:
        """A job for the kernel, or else the data itself. Both can be decoded."""
        options = self.options
        if isinstance(data, DecodedImage):
            return data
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

    def decode_upright(self, data: Encoded) -> DecodedImage:
        if isinstance(data, DecodedImage):
            return data
        if isinstance(data, JpegJob) and data.pixels is not None:
            return DecodedImage(data.pixels, data.orientation, full_size=data.full_size).upright()
        decoded = self._decode_stored(data.data if isinstance(data, JpegJob) else data)
        return decoded.upright() if self.options.exif_transpose else decoded

    def fit(self, decoded: DecodedImage, notices: dict[str, str], name: Callable[[], str]) -> Array:
        pixels = decoded.pixels
        options = self.options.for_size(*(decoded.full_size or pixels.shape[:2]))
        if decoded.remarks:
            self._heed_remarks(decoded, notices, name)
        channels = self.channels or pixels.shape[2]
        if options.color_mode and not decoded.colour_bands:
            raise DataError(
                f"the image has {pixels.shape[2]} bands, which are not {options.color_mode}.",
                _AS_BANDS,
            )
        loses_band = pixels.shape[2] in (2, 4) and channels in (1, 3)
        if loses_band and FOURTH_BAND not in decoded.remarks and decoded.gaps is None:
            pixels = on_a_ground(pixels)
        if pixels.dtype != self.dtype:
            pixels = self._convert_depth(pixels, decoded.states_white, notices, name)
        if pixels.shape[2] == 1 and channels == 3:  # Resizing one channel is a third of the work.
            return self._convert_channels(_sized(pixels, decoded.gaps, options), channels)
        if pixels.shape[2] != channels:
            pixels = self._convert_channels(pixels, channels)
        return _sized(pixels, decoded.gaps, options)

    def _heed_remarks(
        self, decoded: DecodedImage, notices: dict[str, str], name: Callable[[], str]
    ) -> None:
        options = self.options
        as_bands = [_PAGES_AS_BANDS] if options.color_mode else []
        decoded.check_is_single(options.first_frame, *as_bands)
        settled = [SEVERAL, STRETCHED] if options.dtype else [SEVERAL]
        if self.channels in (None, 4):
            settled += [FOURTH_BAND, UNNAMED_BANDS]
        elif UNNAMED_BANDS in decoded.remarks:
            raise DataError("the image has 4 bands, and does not say which are RGB.", _AS_BANDS)
        decoded.tell(notices, name, *settled)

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
        self, pixels: Array, states_white: bool, notices: dict[str, str], name: Callable[[], str]
    ) -> Array:
        stored = pixels.dtype
        if stored.kind not in "iuf" or (stored.kind == "f" and self.dtype != _FLOAT32):
            raise DataError(
                f"the image holds {stored} values, but this data set is read as {self.dtype}, and "
                "they have no range to rescale from.",
                Fix("dtype", '"float32"', "to read float images"),
            )
        usual = self.usual_dtype
        if stored.kind in "iu" and stored not in DTYPES and self.dtype != _FLOAT32:
            pixels = _with_same_values(pixels, usual if usual.kind == "u" else self.dtype)
            stored = pixels.dtype
        if stored in (_UINT8, _UINT16) and self.options.dtype is None:
            self._check_scale_is_known(pixels, states_white)
        # Floats keep the values of the usual files, so other depths are brought to their range.
        target = usual if self.dtype == _FLOAT32 else self.dtype
        if stored in (_UINT8, _UINT16) and target.kind == "u" and stored != target:
            notices.setdefault(
                "image depth",
                f"{name()!r} holds {stored} values, but this data set is read as {target}. "
                "Such files are rescaled by range.",
            )
            pixels = _rescale(pixels, target)
        with np.errstate(over="ignore"):
            converted = pixels.astype(self.dtype, copy=False)
        if stored.itemsize > 4 and np.isinf(converted).sum() != np.isinf(pixels).sum():
            raise DataError(
                f"the image holds {stored} values that are too large for float32. If they mark "
                "missing data, save it with NaN there."
            )
        return converted

    def _check_scale_is_known(self, pixels: Array, states_white: bool) -> None:
        """Refuse another depth than the usual, since 16 bits often hold values of only 12 or 14."""
        stored, usual = pixels.dtype, self.usual_dtype
        if states_white and usual != _FLOAT32:
            # A preprocessor knows no formats, but only the depth that it was trained with.
            deep = (info for info in self.headers if info.format and info.dtype != _UINT8)
            if usual == _UINT8 or all(info.states_white for info in deep):
                return
        if usual == _FLOAT32:
            # Signed files come as floats, and have the scale of unsigned ones of their size.
            if stored == _UINT16 and all(info.dtype.kind != "f" for info in self.headers):
                return
            fix = Fix("dtype", '"float32"', "to keep the values of all files as they are")
        elif stored == usual or (usual == _UINT8 and pixels.max() > _TOP_OF_14_BITS):
            return
        else:
            fix = Fix("dtype", f'"{usual}"', "if 255 in 8 bits is as bright as 65,535 in 16")
        raise DataError(
            f"the image holds {stored} values up to {pixels.max():,}, but this data set is read as "
            f"{usual}, and nothing says how their scales compare.",
            fix,
        )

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


def _with_same_values(pixels: Array, target: np.dtype[Any]) -> Array:
    """Signed and wide integers are measurements, which have no range to be rescaled by."""
    least, most = pixels.min(), pixels.max()
    if least < 0 or most > np.iinfo(target).max:
        raise DataError(
            f"the image holds {pixels.dtype} values from {least:,} to {most:,}, which do not fit "
            f"the {target} of this data set.",
            Fix("dtype", '"float32"', "to keep them"),
        )
    return pixels.astype(target)


def _rescale(pixels: Array, target: np.dtype[Any]) -> Array:
    """Map the whole range of uint8 to that of uint16, or the reverse."""
    is_wider = target == _UINT16
    scaled: Array = pixels.astype(_UINT16) * 257 if is_wider else np.rint(pixels / np.float32(257))
    return scaled.astype(target, copy=False)
