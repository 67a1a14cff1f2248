"""Tells the format of an image file from its first bytes, also where we do not read it."""

import functools
import re

from keras_stream._util.contents import stand_in
from keras_stream.errors import DataError

HEAD_BYTES = 512
"""As much of a file as these functions look at."""
CAMERA_RAW = "a camera's RAW file, which is not read. Develop it to TIFF or JPEG"
DICOM_ENDINGS = (".dcm", ".dicom", ".ima")

_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)"
    # DICOM may start as a TIFF does. Old files lack the preamble, and start with an element.
    rb"|(?P<DICOM>.{128}DICM|\x02\0\0\0UL\x04\0|\x08\0\0\0(?:UL\x04\0|\x04\0\0\0)....\x08\0"
    rb"|\x08\0[\x05\x08\x16]\0(?:CS.\0|UI.\0|.\0\0\0)(?:ISO[_ ]|ORIG|DERI|1\.2\.))"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<WebP>RIFF....WEBP)|(?P<AVIF>....ftyp(?:.{4}){0,8}avi[fs])|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<PPM>P[1-6]\s+[#\d])",
    re.DOTALL,
)
_TO_CONVERT = {
    rb"....ftyp(hei|hev|mif1|msf1)": ("a HEIC image", "JPEG"),
    rb"\xff\x0a|\0\0\0\x0cJXL ": ("a JPEG XL image", "JPEG or PNG"),
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": ("a JPEG 2000 image", "PNG or TIFF"),
    rb"II\xbc[\0\x01]": ("a JPEG XR image", "PNG or TIFF"),
    rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<(!DOCTYPE )?svg": ("an SVG drawing", "PNG"),
    rb"8BPS\0[\x01\x02]": ("a Photoshop document (PSD)", "PNG or TIFF"),
    rb"gimp xcf ": ("a GIMP document (XCF)", "PNG"),
    rb"v/1\x01": ("an OpenEXR image", "a TIFF of floats"),
    rb"#\?(RADIANCE|RGBE)": ("a Radiance HDR image", "a TIFF of floats"),
    rb"P[Ff]\s+\d+\s+\d": ("a PFM image", "a TIFF of floats"),
    rb"P7\s+(WIDTH|HEIGHT|#)": ("a PAM image", "PNG"),
    rb"SIMPLE  =": ("a FITS image", "TIFF"),
    rb"qoif": ("a QOI image", "PNG"),
    rb"DDS \x7c": ("a DDS texture", "PNG"),
    rb"\0\0[\x01\x02]\0[^\0]\0...\0[\0\x01]\0|icns\0": ("an icon file", "PNG"),
    rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]": ("a PCX image", "PNG"),
    rb"\x01\xda[\0\x01][\x01\x02]": ("an SGI image", "PNG"),
    rb"\x59\xa6\x6a\x95": ("a Sun raster image", "PNG"),
    rb"\xd7\xcd\xc6\x9a|\x01\0\0\0.{36} EMF": ("a Windows metafile", "PNG"),
}
_UNREAD_IMAGES = {
    rb"II\*\0....CR\x02|....ftypcrx |II(RO|RS|U\0)|MMOR|FUJIFILMCCD-RAW|FOVb|\0MRM"
    rb"|II\x1a\0\0\0HEAPCCDR": CAMERA_RAW,
    **{
        start: f"{name}, which is not read. Convert it to {other}"
        for start, (name, other) in _TO_CONVERT.items()
    },
}
_OTHER_CONTENT = {
    rb".?PNG\s": "a PNG whose signature is damaged, as after a transfer in text mode",
    rb"%PDF-": "a PDF document, which is not read. Save its pages as PNG",
    rb"%!PS|\xc5\xd0\xd3\xc6": "a PostScript document, which is not read. Convert it to PNG",
    rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ": "a video. Use `ks.VideoFolderSequence`",
    rb"\x93NUMPY": "a NumPy array. Use `ks.ArrayFilesSequence`",
    rb".{344}n[+i]1\0": "a NIfTI volume, which is not read. Convert it to a NumPy array",
    rb"PK\x03\x04": "a ZIP archive. Unpack it",
    rb"\x1f\x8b\x08": "compressed with gzip. Unpack it",
    rb"\0\x05\x16\x07": "the metadata that macOS keeps beside a file. Delete it",
    rb"data:image/|/9j/|iVBORw0KGgo": "an image in Base64 text. Decode it to bytes",
    rb'\s*\{\s*"': "JSON, as a failed download often is. Fetch it again",
}


def sniff(data: bytes) -> str | None:
    """The name of the format that these first bytes belong to, if it is one that we read."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def unread_image(head: bytes) -> str | None:
    """The format and the fix, to follow "the file is", for an image that we do not read."""
    return _first_match(_UNREAD_IMAGES, head)


def _first_match(descriptions: dict[bytes, str], data: bytes) -> str | None:
    match = _one_of(tuple(descriptions)).match(data[:HEAD_BYTES])
    return list(descriptions.values())[int(str(match.lastgroup)[1:])] if match else None


@functools.cache
def _one_of(patterns: tuple[bytes, ...]) -> re.Pattern[bytes]:
    """Each pattern is a group that is named by its number."""
    groups = (b"(?P<_%d>%b)" % numbered for numbered in enumerate(patterns))
    return re.compile(b"|".join(groups), re.DOTALL)


def format_of(data: bytes) -> str:
    """As `sniff`, but any other file is an error that says what it is."""
    kind = sniff(data)
    if kind and kind != "TIFF":  # RAW files may start as a TIFF does.
        return kind
    what = unread_image(data)
    if kind and not what:
        return kind
    if what := what or stand_in(data) or _first_match(_OTHER_CONTENT, data):
        raise DataError(f"the file is {what}.")
    raise DataError(
        f"the file starts with {data[:12]!r}, which is none of {', '.join(_SIGNATURES.groupindex)}."
    )
