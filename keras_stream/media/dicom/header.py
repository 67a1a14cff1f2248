"""What a DICOM header says about the pixels. Messages name an element, and never quote one."""

import contextlib
import functools
import math
import struct
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from keras_stream.errors import DataError
from keras_stream.media.dicom.parsing import GROUPS, Elements, Parsed, name_of_uid, parse, text_of

MOST_FRAMES = 200_000
_HEADER_SIZES = tuple(1 << power for power in range(14, 27, 2))
"""How much of a file is read, in turn, until that holds the header."""
_BINARY = {"TemporalPositionIndex": "I", "EffectiveEchoTime": "d", "DiffusionBValue": "d"}
_SAMPLES = {
    **dict.fromkeys(("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"), 1),
    **dict.fromkeys(("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"), 3),
}


def damaged(name: str) -> DataError:
    return DataError(f"the DICOM header has no valid {name}. Export the file again.")


class Tags:
    """The elements of a file, or those that hold for one of its frames."""

    def __init__(self, elements: Elements, is_big_endian: bool) -> None:
        self.elements = elements
        self.order = ">" if is_big_endian else "<"

    def text(self, name: str) -> str:
        return text_of(self.elements.get(name, b""))

    def word(self, name: str, default: int | None = None) -> int:
        value = self.elements.get(name, b"")
        if len(value) == 2:
            return int(struct.unpack(self.order + "H", value)[0])
        if value or default is None:
            raise damaged(name)
        return default

    def numbers(self, name: str, count: int) -> tuple[float, ...] | None:
        """The `count` finite numbers of an element, or `None` if it is absent or empty."""
        if not (self.text(name) or (name in _BINARY and name in self.elements)):
            return None
        with contextlib.suppress(ValueError, struct.error):
            if name in _BINARY:
                values = struct.unpack(self.order + _BINARY[name], self.elements[name])
            else:
                values = tuple(map(float, self.text(name).split("\\")))
            if len(values) == count and all(abs(value) < 1e30 for value in values):
                return values
        raise damaged(name)

    def number(self, name: str, default: float) -> float:
        return (self.numbers(name, 1) or (default,))[0]

    def items(self, name: str) -> Sequence[Elements]:
        return list(self.elements.get(name, ()))


class Layout(NamedTuple):
    """How each frame is stored."""

    rows: int
    columns: int
    samples: int
    colours: str
    allocated: int
    """The bits that a sample takes."""
    stored: int
    """Those of them that hold its value."""
    shift: int
    """The unused bits below those."""
    kind: str
    """As of a dtype: "u", "i" or "f"."""
    is_planar: bool

    @property
    def range(self) -> tuple[int, int]:
        least = -(1 << self.stored - 1) if self.kind == "i" else 0
        return least, least + (1 << self.stored) - 1

    @property
    def frame_bits(self) -> int:
        samples = 2 if self.colours == "YBR_FULL_422" else self.samples
        return self.rows * self.columns * samples * self.allocated


class Header(Tags):
    """The header of one file."""

    def __init__(self, parsed: Parsed) -> None:
        super().__init__(parsed.elements, parsed.is_big_endian)
        self.pixel_data = parsed.pixel_data
        self.syntax = self.text("TransferSyntaxUID")
        uid = self.text("MediaStorageSOPClassUID") or self.text("SOPClassUID")
        self.content = name_of_uid(uid)
        """What the standard calls a file of this kind."""
        if self.pixel_data is None and (not uid or "Image Storage" in self.content):
            raise DataError("the DICOM file ends before its pixels. Copy it again.")

    @functools.cached_property
    def frame_count(self) -> int:
        count = self.number("NumberOfFrames", 1) or 1
        if count < 0 or count % 1:
            raise damaged("NumberOfFrames")
        if count > MOST_FRAMES:
            raise DataError(f"the DICOM file has more than the limit of {MOST_FRAMES:,} frames.")
        return int(count)

    @functools.cached_property
    def layout(self) -> Layout:
        if self.pixel_data is None:
            kind = f" ({self.content})" if self.content else ""
            raise DataError(f"the file is DICOM without an image{kind}. Move it out of the data.")
        samples, allocated = self.word("SamplesPerPixel", 1), self.word("BitsAllocated")
        colours = self.text("PhotometricInterpretation")
        if _SAMPLES.get(colours) != samples:
            raise DataError(
                f"the DICOM file's PhotometricInterpretation is none of {', '.join(_SAMPLES)}, or "
                "does not go with its SamplesPerPixel. Export it again as one of these."
            )
        is_float = self.pixel_data.is_float
        if allocated not in ((32, 64) if is_float else (1, 8, 16, 32)):
            raise damaged("BitsAllocated")
        stored = self.word("BitsStored", allocated)
        if not 0 < stored <= allocated:
            raise damaged("BitsStored")
        high = self.word("HighBit", stored - 1)
        sign = self.word("PixelRepresentation", 0)
        if sign > 1 or (not colours.startswith("MONO") and (is_float or (sign and samples > 1))):
            raise damaged("PixelRepresentation")
        layout = Layout(
            self.word("Rows"),
            self.word("Columns"),
            samples,
            colours,
            allocated,
            stored,
            high + 1 - stored if stored <= high < allocated else 0,
            "f" if is_float else "ui"[sign],
            samples > 1 and self.word("PlanarConfiguration", 0) == 1,
        )
        self._check_size(layout, self.pixel_data.length)
        return layout

    def _check_size(self, layout: Layout, length: int | None) -> None:
        if not layout.frame_bits:
            raise damaged("Rows and Columns")
        needed = math.ceil(layout.frame_bits * self.frame_count / 8)
        # Writers pad a little. Half as much again means that the header tells of other pixels.
        if length is not None and not needed <= length < needed * 1.5 + 2:
            raise DataError(
                f"the DICOM file has {length:,} bytes of pixels, but its header needs {needed:,}. "
                "Export it again."
            )

    def frame(self, index: int) -> Tags:
        """The elements that hold for a frame: its own, those of all frames, and the file's."""
        each = self.elements.get("PerFrameFunctionalGroupsSequence", [])
        if each and len(each) != self.frame_count:
            raise damaged("PerFrameFunctionalGroupsSequence")
        elements = dict(self.elements)
        for groups in (*self.items("SharedFunctionalGroupsSequence")[:1], *each[index : index + 1]):
            for name in GROUPS:
                for item in groups.get(name, ())[:1]:
                    elements |= item
        return Tags(elements, self.order == ">")


def read_header(file: BinaryIO) -> Header:
    """Read no more of a file than its header needs."""
    content = b""
    for size in _HEADER_SIZES:
        content += file.read(size - len(content))
        if len(content) < size:
            return Header(parse(content))
        with contextlib.suppress(DataError):  # It may end within a sequence.
            if (parsed := parse(content, 64 * size)).pixel_data:
                return Header(parsed)
    raise DataError("the DICOM header is damaged, or longer than the limit of 64 MiB.")
