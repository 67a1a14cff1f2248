"""WebDataset shards: tar archives in which neighbouring members with one key are a sample."""

import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.checks import in_bytes
from keras_stream.data.arrays.npy import read_array
from keras_stream.data.audio.source import AUDIO_FILES
from keras_stream.data.images.source import IMAGE_FILES
from keras_stream.data.tables.cells import (
    AUDIO,
    BYTES,
    CHUNK_BYTES,
    IMAGE,
    Cells,
    Form,
    Problem,
    Want,
    Wants,
)
from keras_stream.data.tables.python_cells import field_of, from_python
from keras_stream.data.tables.table import Chunk, TablePart
from keras_stream.errors import DataError
from keras_stream.storage.archive import MAX_INFLATED_BYTES
from keras_stream.storage.extent import Extent
from keras_stream.storage.members import (
    HARD_LINK,
    INFLATING_ERRORS,
    LINK,
    PLAIN,
    Member,
    scanning,
    tar_members,
)

KEY = "__key__"
_KEY_AND_EXTENSION = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_ROWS, _FIRST_ROWS = 4096, 256
_PICKLES = ("pkl", "pickle", "pyd", "pth", "pt")
_OF_FOLDERS = "np[yz]|tfrec|parquet|arrow|[ct]sv|jsonl"
_MEDIA = {
    **{ending[1:]: IMAGE for ending in (*IMAGE_FILES.extensions, ".img", ".image")},
    **{ending[1:]: AUDIO for ending in AUDIO_FILES.extensions + AUDIO_FILES.rare},
}
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), lambda it: it.decode("utf-8-sig")),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": lambda it: read_array(io.BytesIO(it)),
    "npz": lambda it: _arrays(it),
}

Sample = dict[str, Any]
"""By extension: each member's value, or the member itself where it stays in place."""


def _arrays(content: bytes) -> dict[str, Any]:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return dict(arrays)


def _kind(extension: str) -> str:
    return extension.removesuffix(".gz").rpartition(".")[2]


def _names(column: Any, extension: str) -> bool:
    """Whether a column such as "jpg;png" or "json.label" needs the member."""
    own = extension.removesuffix(".gz")
    return any(
        name.lower() in (own, extension) or name.lower().startswith(f"{own}.")
        for name in str(column).split(";")
    )


class Shard(TablePart):
    """Its columns are the extensions. Images, audio and unknown members stay where they are."""

    def __init__(self, name: str, extent: Extent, address: int) -> None:
        self.name, self._extent, self._address = name, extent, address

    def columns(self) -> list[str]:
        samples = next(self._samples(lambda extension: False), [])
        return list({it.removesuffix(".gz"): 0 for sample in samples for it in sample if it != KEY})

    def is_webdataset(self) -> bool:
        """As opposed to a folder of media, arrays or other shards, whose files each stand alone."""
        samples = next(self._samples(lambda extension: False), [])
        kinds = {_kind(it) for sample in samples for it in sample}
        is_folder = any(it in _MEDIA or re.match(_OF_FOLDERS, it) for it in kinds)
        return bool(samples) and (
            2 * sum(len(it) > 2 for it in samples) > len(samples) or not is_folder
        )

    def has(self, column: Any) -> bool:
        return column == KEY or any(
            _names(column, it) or _names(column, f"{it}.gz") for it in self.columns()
        )

    def chunks(self, wants: Wants, warnings: list[str]) -> Iterator[Chunk]:
        for samples in self._samples(lambda it: any(_names(column, it) for column in wants)):
            ((key, count),) = Counter(it[KEY] for it in samples).most_common(1)
            if count > 1:
                warnings.append(
                    f"In {self.name!r}, the members of {key!r} are not next to each other, so they "
                    "count as several samples. Make the shard with `tar --sort=name`."
                )
            cells = {}
            for column, want in wants.items():
                with self.naming(column):
                    cells[column] = self._cells(samples, str(column), want)
            yield len(samples), cells

    def _samples(self, is_wanted: Callable[[str], bool]) -> Iterator[list[Sample]]:
        samples: list[Sample] = []
        file, size, most = scanning(self._extent), 0, _FIRST_ROWS
        wanted: dict[str, bool] = {}
        files: dict[str, Member] = {}
        for member in tar_members(file, self._extent.size, self.name, show=False):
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
            # `tar` stores a file's second name as a link to its first.
            member = files[member.name] = files.get(member.target, member)
            value: Any = member
            if extension in samples[-1]:
                value = Problem(f"is there twice in a row, as {found[0]!r}")
            elif member.method != PLAIN:
                value = Problem("is a link. Make the shard with `tar --dereference`")
            elif wanted[extension] and (extension.endswith(".gz") or _kind(extension) in _DECODERS):
                value, size = _decoded(file, member, extension), size + member.size
            samples[-1][extension] = value
        yield from [samples] * bool(samples)

    def _cells(self, samples: list[Sample], column: str, want: Want) -> Cells:
        names = column.split(";")
        if any(_kind(name.lower()) in _PICKLES for name in names):
            raise DataError("holds pickles, which can run any code and are never read")
        values = [_first_of(sample, names) for sample in samples]
        placed = {row: it for row, it in enumerate(values) if isinstance(it, Member)}
        cells = from_python([b"" if row in placed else it for row, it in enumerate(values)], want)
        if cells.form and cells.form.kind == BYTES:
            cells.form = Form(BYTES, media=_MEDIA.get(_kind(names[0].lower()), ""))
            cells.places, cells.sizes = np.full((2, len(values)), -1)
            for row, member in placed.items():
                cells.places[row], cells.sizes[row] = self._address + member.offset, member.size
        return cells


def _is_about(name: str) -> bool:
    return bool(re.match(r"__[^/]*__($|/)", name))


def _first_of(sample: Sample, names: list[str]) -> Any:
    for name in names:
        for extension in (name.lower(), f"{name.lower()}.gz"):
            if extension in sample:
                return sample[extension]
        for extension, value in sample.items():
            own = extension.removesuffix(".gz")
            if name.lower().startswith(f"{own}.") and _kind(own) in ("json", "jsn", "npz"):
                is_bad = isinstance(value, Problem)
                if (
                    found := value if is_bad else field_of(value, name[len(own) + 1 :])
                ) is not None:
                    return found
    return None


def _decoded(file: BinaryIO, member: Member, extension: str) -> Any:
    file.seek(member.offset)
    try:
        content = file.read(min(member.size, MAX_INFLATED_BYTES + 1))
        if extension.endswith(".gz"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_INFLATED_BYTES + 1)
        if len(content) > MAX_INFLATED_BYTES:
            return Problem(
                f"is past the limit of {in_bytes(MAX_INFLATED_BYTES)} in {member.name!r}"
            )
        return _DECODERS.get(_kind(extension), bytes)(content)
    except (ValueError, RecursionError, *_DAMAGE) as error:
        return Problem(f"cannot be read from {member.name!r} ({str(error).rstrip('.')})")


_DAMAGE = (*INFLATING_ERRORS, gzip.BadGzipFile)
