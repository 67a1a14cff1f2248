"""Image files to pixels as they are stored. The content decides the format."""

import contextlib
import importlib
import io
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import cv2
import imagecodecs
import numpy as np

from keras_stream._util.contents import DAMAGE, may_be_damaged
from keras_stream._util.trees import Array
from keras_stream.errors import DataError, Fix, KerasStreamError, blames_sample
from keras_stream.media.dicom.frames import DicomFile
from keras_stream.media.dicom.picture import Picture
from keras_stream.media.image import jpeg, jpeg_damage, kernel, palettes, png, ppm
from keras_stream.media.image.alpha import straightened
from keras_stream.media.image.geometry import turn_upright
from keras_stream.media.image.limits import check_pixel_limit
from keras_stream.media.image.orientation import undoing
from keras_stream.media.image.signatures import HEAD_BYTES, format_of
from keras_stream.media.image.tiff import Tiff

_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_UINT8 = np.dtype(np.uint8)
_UINT16 = np.dtype(np.uint16)

# Topics of remarks that a reader may settle by itself.
STRETCHED = "stretched"
FOURTH_BAND = "fourth band"
UNNAMED_BANDS = "unnamed bands"
SEVERAL = "several"


class ImageInfo(NamedTuple):
    """What an image file's header says."""

    format: str
    height: int
    width: int
    dtype: np.dtype[Any]
    orientation: int
    palette: bytes = b""
    """That of a PNG whose pixels are indices."""
    states_white: bool = False
    """As for `DecodedImage`."""


class DecodedImage(NamedTuple):
    """An image as it is stored."""

    pixels: Array
    """Of shape (height, width, channels), before EXIF orientation."""
    orientation: int = 1
    colour_bands: bool = True
    """False where the bands are not grey or RGB with or without alpha."""
    remarks: Mapping[str, str] = {}
    """What the user must be told, by topic. Each follows the file's name."""
    gaps: Array | None = None
    """True where the file says that it has no data."""
    full_size: tuple[int, int] | None = None
    """The height and width in the file, where the pixels may have been decoded at a smaller one."""
    states_white: bool = False
    """True if the file says that the highest value of the dtype is white."""

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width in the file."""
        return self.full_size or self.pixels.shape[:2]

    def upright(self) -> "DecodedImage":
        turn = self.orientation
        if turn == 1:
            return self
        gaps = None if self.gaps is None else turn_upright(self.gaps, turn)
        size = self.full_size
        if size is not None and turn > 4:
            size = size[::-1]
        return self._replace(pixels=turn_upright(self.pixels, turn), gaps=gaps, full_size=size)

    def check_is_single(self, first_frame: bool, *fixes: Fix) -> None:
        """Refuse a stack or an animation, unless its first image was asked for."""
        if SEVERAL in self.remarks and not first_frame:
            first = Fix("first_frame", "True", "to read only the first")
            raise DataError(f"the file {self.remarks[SEVERAL]}", *fixes, first)

    def tell(self, notices: dict[str, str], name: Callable[[], str], *topics: str) -> None:
        """Pass on the remarks, except those on these topics. Each damaged file is named."""
        for topic, remark in self.remarks.items():
            if topic not in topics:
                key = f"{DAMAGE}: {name()}" if topic == DAMAGE else topic
                notices.setdefault(key, f"{name()!r} {remark}")


def describe(file: BinaryIO, thorough: bool = False) -> ImageInfo:
    """The size, dtype and orientation of an image, from its header alone.

    With `thorough`, an orientation that a PNG has after its pixels is found too.
    """
    head = file.read(HEAD_BYTES)
    file.seek(0)
    kind = format_of(head)
    if kind == "JPEG":
        try:
            header = jpeg.read_header(file.read(1 << 16))
        except DataError:
            file.seek(0)
            header = jpeg.read_header(file.read())
        dtype = _UINT8 if header.bits == 8 else _UINT16
        return ImageInfo(kind, header.height, header.width, dtype, header.orientation)
    if kind == "DICOM":
        picture = Picture.in_file(file)
        rows, columns = picture.header.layout[:2]
        return ImageInfo(kind, rows, columns, picture.dtype, 1, states_white=bool(picture.white))
    with as_damage(kind):
        if kind == "TIFF":
            tiff = Tiff(file)
            return ImageInfo(kind, tiff.height, tiff.width, tiff.dtype, tiff.orientation)
        if kind == "PNG":
            width, height, bits, colour_type = struct.unpack_from(">IIBB", head, 16)
            last = b"IEND" if thorough else b"IDAT"
            chunks = list(itertools.takewhile(lambda it: it[0] != last, png.chunks_in(file)))
            palette = png.content_of(b"PLTE", file, chunks) if colour_type == 3 else b""
            dtype = _UINT16 if bits == 16 else _UINT8
            return ImageInfo(kind, height, width, dtype, png.orientation_in(file, chunks), palette)
        head = file.read(1 << 16)
        file.seek(0)
        image = _open_with_pillow(kind, file)
        dtype = _UINT16 if _top_value(kind, head) > 255 else _UINT8
        return ImageInfo(kind, image.height, image.width, dtype, _orientation_of(image))


def _orientation_of(image: Any) -> int:
    return jpeg.exif_orientation(image.info.get("exif", b"").removeprefix(b"Exif\0\0"))


def is_lossy(data: bytes) -> bool | None:
    """Whether an undamaged file's compression changes values; `None` if its header does not say."""
    kind = format_of(data)
    if kind == "JPEG":
        return not jpeg.read_header(data).is_lossless
    if kind == "TIFF":
        return Tiff(io.BytesIO(data)).is_lossy
    if kind == "DICOM":
        return Picture.in_file(io.BytesIO(data)).is_lossy
    if kind == "WebP":
        at = 12
        while (name := data[at : at + 4]) not in (b"VP8 ", b"VP8L", b""):
            size = 16 if name == b"ANMF" else int.from_bytes(data[at + 4 : at + 8], "little")
            at += 8 + size + size % 2  # A frame has its chunks after 16 bytes.
        return name != b"VP8L"
    return None if kind == "AVIF" else False


def decode_file(
    data: bytes, max_pixels: int, *, all_bands: bool = False, keep_indices: bool = False
) -> DecodedImage:
    """Decode an image of any format.

    With `keep_indices`, the numbers are the stored ones, whatever the palette or depth.
    """
    kind = format_of(data)
    if kind == "PNG" and hasattr(library := kernel.library(), "unfilter_png"):
        quickly = png.decode(data, max_pixels, keep_indices, library)
        if quickly is not None:
            return DecodedImage(*quickly)
    if kind == "DICOM":
        return _decode_dicom(data, max_pixels, keep_indices)
    with as_damage(kind):
        if kind == "PNG":
            return _decode_png(data, max_pixels, keep_indices)
        if kind == "TIFF":
            return _decode_tiff(data, max_pixels, all_bands, keep_indices)
        if kind == "JPEG":
            header = jpeg.read_header(data)
            check_pixel_limit(header.height, header.width, 1, max_pixels)
            return decode_jpeg(data, header, keep_indices=keep_indices)
        top = _top_value(kind, data)
        if top == 255:
            return _decode_with_pillow(kind, data, max_pixels, keep_indices)
        if kind == "PPM":
            deep = DecodedImage(ppm.decode(data, max_pixels))
        else:
            deep = _decode_avif(data, max_pixels)
        return deep if keep_indices else _stretched(deep, top)


@contextlib.contextmanager
def as_damage(kind: str) -> Iterator[None]:
    """Report what a library raises within the block as damage, unless the machine is at fault."""
    try:
        yield
    except Exception as error:
        if isinstance(error, KerasStreamError) or not blames_sample(error):
            raise
        raise DataError(
            f"the {kind} file is truncated, damaged or of a kind that cannot be decoded "
            f"({type(error).__name__}: {error})."
        ) from None


def decode_jpeg(
    data: bytes,
    header: jpeg.JpegHeader,
    grey: bool = False,
    reduction: int = 1,
    keep_indices: bool = False,
) -> DecodedImage:
    """Decode a JPEG, and look into any complaint of libjpeg's.

    `grey` and `reduction` say what would suffice. The result may have colour, or be larger.
    """

    def leniently(content: bytes) -> Array:
        if header.bits != 8:
            return np.atleast_3d(imagecodecs.jpeg8_decode(content))
        pixels = jpeg.decode(content, header, grey, reduction, strict=False)
        if pixels is None:
            return _decode_with_pillow("JPEG", content, max_pixels=None, keep_indices=False).pixels
        return pixels

    if (pixels := jpeg.decode(data, header, grey, reduction)) is not None:
        return DecodedImage(pixels, header.orientation)
    remarks = {}
    with as_damage("JPEG"):
        tidy, doubt = jpeg_damage.inspect(data, header, leniently)
        if doubt:
            remarks[DAMAGE] = may_be_damaged(doubt)
        elif doubt is None:
            remarks["rare JPEG"] = "is a rare kind of JPEG, in which not all damage is noticed."
        decoded = DecodedImage(leniently(tidy), header.orientation, remarks=remarks)
    if header.bits == 8 or keep_indices:
        return decoded
    return _stretched(decoded, (1 << header.bits) - 1)


def _decode_png(data: bytes, max_pixels: int, keep_indices: bool) -> DecodedImage:
    width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
    check_pixel_limit(height, width, 1, max_pixels)
    file = io.BytesIO(data)
    chunks = list(png.chunks_in(file))
    if keep_indices and colour_type == 3:  # Pillow refuses a large profile or text.
        bare = [data[start:end] for name, start, end in chunks if name in _PNG_PIXEL_CHUNKS]
        pixels = _decode_with_pillow("PNG", b"".join([data[:8], *bare]), max_pixels, True).pixels
    else:
        pixels = np.atleast_3d(imagecodecs.png_decode(data))
        if keep_indices and bits < 8:
            pixels = pixels // (255 // ((1 << bits) - 1))
    counts = (data[start + 8 : start + 12] for name, start, _ in chunks if name == b"acTL")
    remarks = _several(int.from_bytes(next(counts, b"")), "frames")
    return DecodedImage(pixels, png.orientation_in(file, chunks), remarks=remarks)


def _several(count: int, parts: str) -> dict[str, str]:
    return {SEVERAL: f"has {count:,} {parts}; expected one image."} if count > 1 else {}


def _decode_tiff(data: bytes, max_pixels: int, all_bands: bool, keep_indices: bool) -> DecodedImage:
    tiff = Tiff(io.BytesIO(data), all_bands)
    check_pixel_limit(tiff.height, tiff.width, tiff.bands, max_pixels)
    if tiff.needs_pillow:
        remarks = _several(tiff.unread_pages + 1, "pages")
        upright = _decode_with_pillow("TIFF", data, max_pixels, keep_indices).pixels
        stored = turn_upright(upright, undoing(tiff.orientation))
        return DecodedImage(stored, tiff.orientation, remarks=remarks)
    return decoded_tiff(tiff, tiff.stored(), all_bands, keep_indices)


def shown_pixels(tiff: Tiff, stored: Array, all_bands: bool, keep_indices: bool) -> Array:
    """The pixels for some of the values that a TIFF stores."""
    pixels = tiff.shown(stored, keep_indices)
    is_straight = not tiff.is_premultiplied or all_bands or keep_indices
    return pixels if is_straight else straightened(pixels)


def decoded_tiff(tiff: Tiff, stored: Array, all_bands: bool, keep_indices: bool) -> DecodedImage:
    """As `shown_pixels`, with all that the file says about them."""
    remarks = _several(tiff.unread_pages + 1, "pages")
    pixels, gaps = shown_pixels(tiff, stored, all_bands, keep_indices), None
    if not keep_indices and (marked := tiff.gaps(pixels)):
        gaps, nodata = marked
        remarks["nodata"] = (
            f"marks pixels without data with {nodata:g}. They keep that value, also under "
            "`image_size`, but any later resizing blends it in. Replace it in `transform`."
        )
    if tiff.bands == 4 and not (tiff.has_alpha or keep_indices):
        topic = FOURTH_BAND if tiff.is_rgb else UNNAMED_BANDS
        remarks[topic] = "has 4 bands, of which 3 are read. Pass `color_mode=None` for all."
    colour_bands = tiff.bands in (1, 3, 4) or (tiff.bands == 2 and tiff.has_alpha)
    return DecodedImage(pixels, tiff.orientation, colour_bands, remarks, gaps)


def _decode_dicom(data: bytes, max_pixels: int, keep_indices: bool) -> DecodedImage:
    file = DicomFile(data)
    picture = Picture.of(file.header)
    check_pixel_limit(*file.header.layout[:3], max_pixels)
    remarks = _several(file.header.frame_count, "frames")
    decoded = DecodedImage(picture.pixels(file, keep_indices), remarks=remarks)
    if keep_indices or picture.white is None:
        return decoded
    return _stretched(decoded, picture.white)._replace(states_white=True)


def _top_value(kind: str, data: bytes) -> int:
    """The value of white, where Pillow would change it to 255."""
    if kind == "PPM":
        return ppm.white_of(data)
    if kind == "AVIF" and (at := data.find(b"av1C", 0, 1 << 16)) > 0:
        return {0x40: 1023, 0x60: 4095}.get(int.from_bytes(data[at + 6 : at + 7]) & 0x60, 255)
    return 255


def _decode_avif(data: bytes, max_pixels: int) -> DecodedImage:
    image = _open_with_pillow("AVIF", io.BytesIO(data))
    check_pixel_limit(image.height, image.width, 1, max_pixels)
    pixels = np.atleast_3d(imagecodecs.avif_decode(data, index=0, numthreads=1))
    return DecodedImage(pixels, _orientation_of(image), remarks=_several(image.n_frames, "frames"))


def _stretched(decoded: DecodedImage, top: int) -> DecodedImage:
    """Make white the highest value of the dtype, as it is in all other files."""
    pixels = decoded.pixels
    full = int(np.iinfo(pixels.dtype).max)
    if full <= top:
        return decoded
    remarks = dict(decoded.remarks)
    remarks[STRETCHED] = (
        f"stores white as {top:,}, so its values are stretched to {pixels.dtype} from 0 to "
        f"{full:,}. Pass `dtype=` to confirm that or to choose another depth."
    )
    wide = np.minimum(pixels, top).astype(np.uint32) * full + top // 2
    return decoded._replace(pixels=(wide // top).astype(pixels.dtype), remarks=remarks)


def _open_with_pillow(kind: str, file: BinaryIO) -> Any:
    # The plugin is used directly because `Image.open` enforces a global pixel limit of its own.
    name = kind if kind == "WebP" else kind.capitalize()
    return getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")(file)


def _decode_with_pillow(
    kind: str, data: bytes, max_pixels: int | None, keep_indices: bool
) -> DecodedImage:
    """Decode with Pillow. `max_pixels` is `None` if the size has been checked already."""
    image = _open_with_pillow(kind, io.BytesIO(data))
    if max_pixels is not None:
        check_pixel_limit(image.height, image.width, 1, max_pixels)
    remarks = {} if kind in ("JPEG", "TIFF") else _several(getattr(image, "n_frames", 1), "frames")
    if kind == "BMP" and image.mode in ("1", "L"):  # Pillow judges the depth by a grey palette.
        grey: Any = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE)
        return DecodedImage(grey[..., None] // (255 if keep_indices and image.mode == "1" else 1))
    image.load()
    if keep_indices and image.mode in ("P", "1"):
        pixels = np.array(image).astype(np.uint8)
        if kind == "GIF":
            remarks |= palettes.renumbered(pixels, image.getpalette())
    else:
        mode = "L" if image.mode in ("1", "L") else "RGB"
        pixels = np.array(image.convert("RGBA" if image.has_transparency_data else mode))
    return DecodedImage(np.atleast_3d(pixels), _orientation_of(image), remarks=remarks)
