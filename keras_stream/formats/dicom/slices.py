"""What each file adds to a volume, and which files add nothing."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted
from keras_stream.errors import DataError, located
from keras_stream.media.dicom.header import Header, Tags, read_header
from keras_stream.media.dicom.parsing import VOLUME_KEYS
from keras_stream.media.dicom.values import Meaning
from keras_stream.storage.local import Storage

INDEX, SCOUT, REPORT, FLAT = "DICOMDIR", "scout", "file without an image", "single image"
_OVERLAYS = {"SEG": "DICOM segmentation", "RTDOSE": "dose grid"}
_PLURALS = {REPORT: "files without an image"}


class Slice(NamedTuple):
    """One frame and its place, in the patient's millimetres towards left, back and head."""

    path: str
    frame: int
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    """The directions along a row and down a column."""
    spacing: tuple[float, ...] | None
    """Between rows, and between columns."""
    shape: tuple[int, int, int]
    dtype: np.dtype[Any]
    keys: tuple[float | None, ...]
    """The values of `VOLUME_KEYS`."""


class Member(NamedTuple):
    """A file, as a part of its series."""

    path: str
    series: str = ""
    """Its UID, which is only compared, and never shown or stored."""
    slices: tuple[Slice, ...] = ()
    instead: str = ""
    """What the file is if it has no slices."""
    is_mosaic: bool = False


def read_member(storage: Storage, path: str) -> Member:
    with located(f"in {path!r}, "):
        with storage.open(path) as file:
            header = read_header(file)
        types = header.text("ImageType").split("\\")
        if instead := _other_use(header, types):
            return Member(path, instead=instead)
        slices = tuple(_slice(path, header, index) for index in range(header.frame_count))
        return Member(path, header.text("SeriesInstanceUID"), slices, is_mosaic="MOSAIC" in types)


def _other_use(header: Header, types: list[str]) -> str:
    if header.pixel_data is None:
        return INDEX if header.content == "Media Storage Directory Storage" else REPORT
    if "LOCALIZER" in types:
        return SCOUT
    if overlay := _OVERLAYS.get(header.text("Modality")):
        return overlay
    is_of_a_scan = header.content.startswith(
        ("CT ", "MR ", "Positron ", "Enhanced CT", "Enhanced MR")
    )
    if is_of_a_scan and types[0] == "ORIGINAL":
        return ""  # Without a position it is a damaged slice, which must not just be left out.
    is_placed = header.frame(0).text("ImagePositionPatient")
    has_own_places = header.frame_count == 1 or header.items("PerFrameFunctionalGroupsSequence")
    return "" if is_placed and has_own_places else "unplaced image"


def _slice(path: str, header: Header, index: int) -> Slice:
    tags, layout = header.frame(index), header.layout
    position = tags.numbers("ImagePositionPatient", 3)
    orientation = tags.numbers("ImageOrientationPatient", 6)
    if position is None or orientation is None:
        raise DataError(
            "the slice lacks ImagePositionPatient or ImageOrientationPatient, so its place in the "
            "volume is unknown. Export the series again with both."
        )
    meaning = Meaning(layout, tags)
    shape = (layout.rows, layout.columns, meaning.channels)
    spacing = tags.numbers("PixelSpacing", 2)
    keys = tuple(_key(tags, name) for name in VOLUME_KEYS)
    return Slice(path, index, position, orientation, spacing, shape, meaning.dtype, keys)


def _key(tags: Tags, name: str) -> float | None:
    with contextlib.suppress(DataError):  # Most series never need it.
        return (tags.numbers(name, 1) or (None,))[0]
    return None


def plane_of(one: Slice) -> int:
    """The axis of the patient that a slice is most across."""
    a, b, c, d, e, f = one.orientation
    normal = [abs(b * f - c * e), abs(c * d - a * f), abs(a * e - b * d)]
    return normal.index(max(normal))


def sort_out(members: Iterable[Member]) -> tuple[list[list[Member]], list[Member]]:
    """The members of each series that is a stack of slices, and the files that are in none."""
    by_series: dict[str, list[Member]] = defaultdict(list)
    others: list[Member] = []
    for member in members:
        (others if member.instead else by_series[member.series]).append(member)
    stacks = []
    for series in by_series.values():
        planes = Counter(plane_of(one) for member in series for one in member.slices)
        if planes.total() == 1 and not series[0].is_mosaic:
            others.append(series[0]._replace(instead=FLAT))
        elif len(planes) == 3 and 3 * max(planes.values()) <= 2 * planes.total():
            others += [member._replace(instead=SCOUT) for member in series]  # As MR has them.
        else:
            stacks.append(series)
    return stacks, others


def tally(others: Iterable[Member]) -> str:
    counts = Counter(member.instead for member in others)
    return ", ".join(counted(count, what, _PLURALS.get(what, "")) for what, count in counts.items())
