"""Runs pydicom so that nothing about a patient gets out of it.

Its warnings, logs and exceptions quote values, and in a damaged file any value may be a name. So
all three are dropped, and only the elements that are listed here leave this module, as bytes.
"""

import contextlib
import functools
import io
import logging
import threading
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from keras_stream._util.checks import extra
from keras_stream.errors import DataError, KerasStreamError

GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "FrameContentSequence", "MREchoSequence"),
    "MRDiffusionSequence",
)
"""Where an enhanced file has what a classic one says of its one frame."""
PALETTE = tuple(f"{colour}PaletteColorLookupTable" for colour in ("Red", "Green", "Blue"))
VOLUME_KEYS = (
    *("TemporalPositionIdentifier", "TemporalPositionIndex", "EchoNumbers", "EchoTime"),
    *("EffectiveEchoTime", "AcquisitionNumber", "DiffusionBValue", "TriggerTime"),
)
"""What tells the slices at one position apart."""
_SEQUENCES = (
    *GROUPS,
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "ModalityLUTSequence"),
)
_VALUES = (
    *("TransferSyntaxUID", "MediaStorageSOPClassUID", "SOPClassUID", "SeriesInstanceUID"),
    *("ImageType", "Modality", "Rows", "Columns", "NumberOfFrames", "SamplesPerPixel"),
    *("PhotometricInterpretation", "PlanarConfiguration", "BitsAllocated", "BitsStored", "HighBit"),
    *("PixelRepresentation", "RescaleSlope", "RescaleIntercept", "DoseGridScaling"),
    *("LUTDescriptor", "LUTData", "ImagePositionPatient", "ImageOrientationPatient"),
    "PixelSpacing",
    *(table + part for table in PALETTE for part in ("Descriptor", "Data")),
    *VOLUME_KEYS,
)
_IMPLICIT, _BIG_ENDIAN, _DEFLATED = (f"1.2.840.10008.1.2{end}" for end in ("", ".2", ".1.99"))
_PIXEL_TAGS = {0x7FE00008: "f", 0x7FE00009: "f", 0x7FE00010: "u"}
_UNDEFINED_LENGTH = 0xFFFFFFFF
_MOST_ELEMENTS = 50_000
_MOST_INFLATED_BYTES = 1 << 30
_LOCK = threading.RLock()
_T = TypeVar("_T")

Elements = dict[str, Any]
"""By keyword, the bytes of a value, or the `Elements` of each item of a sequence."""


class PixelData(NamedTuple):
    """Where the pixels are in a file's content."""

    start: int
    length: int | None
    """`None` where they are compressed."""
    is_float: bool
    is_words: bool


class Parsed(NamedTuple):
    """All that is taken from a header."""

    elements: Elements
    is_big_endian: bool
    pixel_data: PixelData | None
    inflated: bytes | None
    """The content that `pixel_data` refers to, if the file was deflated as a whole."""


def pydicom(part: str) -> Any:
    extra("pydicom", "medical", "Reading DICOM")
    return extra(f"pydicom.{part}", "medical", "Reading DICOM")


def discreetly(work: Callable[[], _T], problem: str) -> _T:
    """Do work with pydicom. Any error of that becomes `problem`, with no chain behind it."""
    logger, thread = logging.getLogger("pydicom"), threading.get_ident()
    pydicom("filereader")

    def is_of_others(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with _LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"pydicom|keras_stream\.media\.dicom")
        logger.addFilter(is_of_others)
        try:
            return or_else(work, problem)
        finally:
            logger.removeFilter(is_of_others)


def or_else(work: Callable[[], _T], problem: str) -> _T:
    """Do the work. A library's error becomes `problem`, with no chain behind it."""
    try:
        return work()
    except KerasStreamError as error:
        error.__context__ = None
        raise
    except MemoryError:
        raise
    except Exception:
        pass
    raise DataError(problem)


def text_of(value: bytes) -> str:
    return value.strip(b"\0 ").decode("latin-1")


@functools.cache
def _keywords() -> dict[int, str]:
    return {pydicom("datadict").tag_for_keyword(name): name for name in (*_VALUES, *_SEQUENCES)}


def parse(content: bytes, most_bytes: int | None = None) -> Parsed:
    """Read up to the pixels. With `most_bytes`, this is only so much of the start of a file."""
    problem = "the DICOM header is cut short or damaged. Copy the file again."
    return discreetly(lambda: _parse(content, most_bytes), problem)


def _parse(content: bytes, most_bytes: int | None) -> Parsed:
    read_dataset = pydicom("filereader").read_dataset
    file = io.BytesIO(content)
    file.seek(132 if content[128:132] == b"DICM" else 0)
    meta = _kept(read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2))
    syntax = text_of(meta.get("TransferSyntaxUID", b""))
    inflated = None
    if syntax == _DEFLATED:
        inflated = zlib.decompressobj(-15).decompress(
            file.read(), most_bytes or _MOST_INFLATED_BYTES
        )
        if len(inflated) == _MOST_INFLATED_BYTES:
            raise DataError("the DICOM file inflates to more than the limit of 1 GiB.")
        file = io.BytesIO(inflated)
    found: list[PixelData] = []
    count = 0

    def is_at_pixels(tag: int, form: str | None, length: int) -> bool:
        nonlocal count
        if (count := count + 1) > _MOST_ELEMENTS:
            raise DataError(f"the DICOM header has more than {_MOST_ELEMENTS:,} elements.")
        if kind := _PIXEL_TAGS.get(int(tag)):
            known = None if length == _UNDEFINED_LENGTH else length
            found.append(PixelData(file.tell(), known, kind == "f", form == "OW"))
        return bool(kind)

    is_big_endian = syntax == _BIG_ENDIAN
    dataset = read_dataset(
        file,
        syntax in (_IMPLICIT, ""),
        not is_big_endian,
        stop_when=is_at_pixels,
        specific_tags=list(_keywords()),
    )
    return Parsed(meta | _kept(dataset), is_big_endian, found[-1] if found else None, inflated)


def _kept(dataset: Any) -> Elements:
    elements: Elements = {}
    keywords = _keywords()
    for tag, element in list(dataset.items()):
        name = keywords.get(int(tag))
        if name in _SEQUENCES:
            elements[name] = [_kept(item) for item in dataset[tag].value]
        elif name and isinstance(element.value, bytes) and element.value:
            elements[name] = element.value
    return elements


def name_of_uid(uid: str) -> str:
    """The standard's name for a UID. Any other has none, since it may lead to a patient."""
    with contextlib.suppress(KeyError):
        return str(pydicom("uid").UID_dictionary[uid][0])
    return ""
