"""WebDataset shards: tar archives in which neighbouring members with one key are a sample."""

import functools
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.checks import in_bytes
from keras_stream.columns.tables.cells import (
    AUDIO,
    BYTES,
    CHUNK_BYTES,
    IMAGE,
    Cells,
    ColumnRequest,
    ColumnRequests,
    ColumnType,
    Problem,
)
from keras_stream.columns.tables.nulls import mark_nulls
from keras_stream.columns.tables.python_cells import field_of, from_python
from keras_stream.columns.tables.table import Chunk, TablePart
from keras_stream.errors import DataError
from keras_stream.formats.arrays.npy import ArrayFile, read_array
from keras_stream.media.audio.files import AUDIO_FILES, OF_VIDEOS
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.storage.archive import MAX_INFLATED_BYTES
from keras_stream.storage.compression import COMPRESSED_ENDING, decompress
from keras_stream.storage.extent import Extent
from keras_stream.storage.members import (
    HARD_LINK,
    LINK,
    PLAIN,
    Member,
    as_unpacked,
    followed,
    link_targets,
    scanning,
    tar_members,
)
from keras_stream.storage.text import decode_text

KEY = "__key__"
_KEY_AND_EXTENSION = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_ROWS, _FIRST_ROWS = 4096, 256
_PICKLES = ("pkl", "pickle", "pyd", "pth", "pt")
_OF_FOLDERS = "np[yz]|tfrec|parquet|arrow|[ct]sv|jsonl"
_MEDIA = {
    **{
        ending[1:]: IMAGE
        for ending in (*IMAGE_FILES.extensions, *IMAGE_FILES.rare, ".img", ".image")
    },
    **{
        ending[1:]: AUDIO
        for ending in AUDIO_FILES.extensions + AUDIO_FILES.rare
        if ending not in OF_VIDEOS
    },
}
_COMPRESSED = re.compile(f"{COMPRESSED_ENDING}$")
_DAMAGE = (
    ValueError,
    RecursionError,
    NotImplementedError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
)

Sample = dict[str, Any]
"""By extension: each member's value, or the member itself where it stays in place."""


def _text(content: bytes) -> str:
    return decode_text(content, None, "utf-8")


def _integer_or_name(content: bytes) -> int | str:
    try:
        return int(content)
    except ValueError:
        return _text(content).strip()


def _array(content: bytes) -> Any:
    return read_array(io.BytesIO(content))


def _arrays(content: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        infos = archive.infolist()
    if sum(info.file_size for info in infos) > MAX_INFLATED_BYTES:
        raise DataError(f"it would inflate past the limit of {in_bytes(MAX_INFLATED_BYTES)}")
    file, arrays = ArrayFile(io.BytesIO(content)), {}
    for key in file.keys:
        with file.member(key) as member:
            arrays[str(key)] = read_array(member)
    return arrays


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("cls", "cls2", "class", "id"), _integer_or_name),
    **dict.fromkeys(("count", "index", "inx"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": _array,
    "npz": _arrays,
}


@functools.lru_cache(256)
def _unpacked(extension: str) -> str:
    """An extension without the ending of a compressed file."""
    return _COMPRESSED.sub("", extension)


def _kind(extension: str) -> str:
    return _unpacked(extension).rpartition(".")[2]


def _names(column: Any, extension: str) -> bool:
    """True if a column such as "jpg;png" or "json.label" needs the member."""
    own = _unpacked(extension)
    return any(
        name.lower() in (own, extension) or name.lower().startswith(f"{own}.")
        for name in str(column).split(";")
    )


class Shard(TablePart):
    """A tar archive whose columns are extensions. Images, audio and unknown members stay in it."""

    knows_all_columns = False

    def __init__(self, name: str, extent: Extent, address: int) -> None:
        self.name, self._extent, self._address = name, extent, address

    def columns(self) -> list[str]:
        samples = next(self._samples(lambda extension: False), [])
        extensions = (extension for sample in samples for extension in sample if extension != KEY)
        return list(dict.fromkeys(map(_unpacked, extensions)))

    def is_webdataset(self) -> bool:
        """False for a folder of media, arrays or other shards, whose files each stand alone."""
        samples = next(self._samples(lambda extension: False), [])
        kinds = {_kind(extension) for sample in samples for extension in sample}
        is_folder = any(kind in _MEDIA or re.match(_OF_FOLDERS, kind) for kind in kinds)
        return bool(samples) and (
            2 * sum(len(sample) > 2 for sample in samples) > len(samples) or not is_folder
        )

    def has(self, column: Any) -> bool:
        return column == KEY or any(_names(column, extension) for extension in self.known_columns)

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        def is_wanted(extension: str) -> bool:
            return any(_names(column, extension) for column in wants)

        earlier: dict[str, frozenset[str]] = {}
        for samples in self._samples(is_wanted):
            self._check_neighbours(samples, earlier)
            cells = {}
            for column, want in wants.items():
                with self.naming(column):
                    cells[column] = mark_nulls(self._cells(samples, str(column), want), want)
            yield len(samples), cells

    def _check_neighbours(self, samples: list[Sample], earlier: dict[str, frozenset[str]]) -> None:
        """A key may come again with the same members, but not with only the rest of them."""
        for sample in samples:
            members = _shared(frozenset(sample))
            if earlier.setdefault(sample[KEY], members) & members == {KEY}:
                raise DataError(
                    f"In {self.name!r}, the members of {sample[KEY]!r} are not next to each other, "
                    "so they form no sample. Make the shard with `tar --sort=name`."
                )

    def _samples(self, is_wanted: Callable[[str], bool]) -> Iterator[list[Sample]]:
        samples: list[Sample] = []
        file, size, most = scanning(self._extent), 0, _FIRST_ROWS
        wanted: dict[str, bool] = {}
        for number, member in enumerate(tar_members(file, self._extent.size, self.name, False)):
            found = _KEY_AND_EXTENSION.fullmatch(member.name)
            if member.method not in (PLAIN, LINK, HARD_LINK) or not found or _is_about(member.name):
                continue
            key, extension = found[1], found[2].lower()
            if not samples or samples[-1][KEY] != key:
                if len(samples) == most or size > CHUNK_BYTES:
                    yield samples
                    samples, size, most = [], 0, _ROWS
                samples.append({KEY: key})
            if extension not in wanted:
                wanted[extension] = is_wanted(extension)
            if member.method != PLAIN:
                member = self._linked.get(number, member)
            value: Any = member
            if extension in samples[-1]:
                value = Problem(f"is there twice in a row, as {found[0]!r}")
            elif member.method != PLAIN:
                value = Problem(
                    f"is a link to {member.target!r}, which is no file in the shard. Make the "
                    "shard with `tar --dereference`"
                )
            elif wanted[extension] and _needs_decoding(extension):
                value, inflated = _decoded(file, member, extension)
                size += inflated
            samples[-1][extension] = value
        if samples:
            yield samples

    @functools.cached_property
    def _linked(self) -> dict[int, Member]:
        """For the number of each link among the members, the file that it leads to."""
        found: dict[str, Member] = {}
        linking: dict[int, tuple[str, Member]] = {}
        listed = tar_members(scanning(self._extent), self._extent.size, self.name, False)
        for number, member in enumerate(listed):
            name, is_link = as_unpacked(member.name), member.method in (LINK, HARD_LINK)
            if member.method == HARD_LINK:  # `tar` stores a second name as a link to the first.
                member = found.get(as_unpacked(member.target), member)
            found[name] = member
            if is_link:
                linking[number] = name, member
        links, linked = link_targets(found), {}
        for number, (name, member) in linking.items():
            if member.method != PLAIN:
                target = followed(link_targets({name: member})[name], links)
                member = found.get(target, member)
            if member.method == PLAIN:
                linked[number] = member
        return linked

    def _cells(self, samples: list[Sample], column: str, want: ColumnRequest) -> Cells:
        names = column.split(";")
        if any(_kind(name.lower()) in _PICKLES for name in names):
            raise DataError("holds pickles, which can run any code and are never read")
        values = [_first_of(sample, names) for sample in samples]
        placed = {row: value for row, value in enumerate(values) if isinstance(value, Member)}
        for row in placed:
            values[row] = b""
        cells = from_python(values, want)
        if cells.form and cells.form.kind == BYTES:
            cells.form = ColumnType(BYTES, media=_MEDIA.get(_kind(names[0].lower()), ""))
            cells.places, cells.sizes = np.full((2, len(values)), -1)
            for row, member in placed.items():
                cells.places[row], cells.sizes[row] = self._address + member.offset, member.size
        return cells


@functools.lru_cache(256)
def _shared(members: frozenset[str]) -> frozenset[str]:
    """One object for equal sets, of which a shard has one for each sample."""
    return members


def _needs_decoding(extension: str) -> bool:
    return extension != _unpacked(extension) or _kind(extension) in _DECODERS


def _is_about(name: str) -> bool:
    return bool(re.match(r"__[^/]*__($|/)", name))


def _first_of(sample: Sample, names: list[str]) -> Any:
    for name in names:
        if name.lower() in sample:
            return sample[name.lower()]
        for extension, value in sample.items():
            own = _unpacked(extension)
            if own == name.lower():
                return value
            if name.lower().startswith(f"{own}.") and _kind(own) in ("json", "jsn", "npz"):
                found = value
                if not isinstance(value, Problem):
                    found = field_of(value, name[len(own) + 1 :])
                if found is not None:
                    return found
    return None


def _too_large(name: str) -> Problem:
    return Problem(f"is past the limit of {in_bytes(MAX_INFLATED_BYTES)} in {name!r}")


def _decoded(file: BinaryIO, member: Member, extension: str) -> tuple[Any, int]:
    """A member's value, and its size once inflated."""
    if member.size > MAX_INFLATED_BYTES:
        return _too_large(member.name), 0
    file.seek(member.offset)
    return _value_of(functools.partial(file.read, member.size), member.name, extension)


def is_decoded_for(columns: Iterable[Any], extension: str) -> bool:
    """True for a member that these columns need, and whose bytes are not yet its value."""
    return _needs_decoding(extension) and any(_names(column, extension) for column in columns)


def is_json(extension: str) -> bool:
    return _kind(extension) in ("json", "jsn")


def member_of(content: bytes, extension: str) -> tuple[str, Any]:
    """The column and the value of a member that lies in no shard."""
    value, _ = _value_of(lambda: content, extension, extension)
    if isinstance(value, Problem):
        raise DataError(f"a member {value.text}.")
    return _unpacked(extension), value


def _value_of(read: Callable[[], bytes], name: str, extension: str) -> tuple[Any, int]:
    try:
        content = read()
        if extension != _unpacked(extension):
            content = decompress(content, None, MAX_INFLATED_BYTES)
        if len(content) > MAX_INFLATED_BYTES:
            return _too_large(name), 0
        value = _DECODERS.get(_kind(extension), bytes)(content)
    except _DAMAGE as error:
        cause = error.problem if isinstance(error, DataError) else str(error)
        return Problem(f"cannot be read from {name!r} ({cause.rstrip('.')})"), 0
    if _kind(extension) == "npz":
        return value, sum(array.nbytes for array in value.values())
    return value, len(content)
