"""What a scan of all records proves about each feature. It is stored with the index."""

import contextlib
import dataclasses
import functools
import io
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.formats.tfrecord.example_table import ExampleTable, FeatureSpans, count_integers
from keras_stream.formats.tfrecord.messages import (
    BYTES,
    FLOAT,
    INT,
    LONGEST_VARINT,
    UNSET,
    Bytes,
    Example,
    Value,
    WireError,
    decode_varints,
    packed,
    parse_tensor,
)
from keras_stream.media.audio import clips
from keras_stream.media.image.decoding import describe
from keras_stream.media.image.signatures import sniff

_CONTROL_CHARACTERS = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
IMAGE_HEADERS = 64
_MOST_HEADERS = 16 * IMAGE_HEADERS
_MOST_DISTINCT = 16
_LEAST_LISTED, _MOST_LISTED = -1, 4095

Place = list[Any]
"""A file and a record number."""


@dataclasses.dataclass
class FeatureStats:
    """What the records hold of one feature. Each dict has the first place of what was seen."""

    present: int = 0
    missing_at: Place | None = None
    kinds: dict[int, Place] = dataclasses.field(default_factory=dict)
    counts: dict[int, Place] = dataclasses.field(default_factory=dict)
    """Values per record, or per step of a feature list: a few, with the lowest and highest."""
    sizes: dict[int, Place] = dataclasses.field(default_factory=dict)
    """Bytes per string, likewise."""
    size_divisor: int = 0
    steps: dict[int, Place] = dataclasses.field(default_factory=dict)
    contents: dict[str, Place] = dataclasses.field(default_factory=dict)
    """"image", "text", "raw", or "tensor <dtype> <rank>"."""
    shape: list[int | None] | None = None
    """The sizes that all tensors, or all values of a feature named like a shape, have in common."""
    images: list[list[Any]] = dataclasses.field(default_factory=list)
    """The format, height, width, dtype and orientation of some of them."""
    audio_lead: int = 0
    """Among the raw strings that were looked at, the audio files less the others."""
    bounds: list[int] | None = dataclasses.field(default_factory=list)
    """The lowest and highest of its single integers. `None` once a record has several."""
    listed: str = "0"
    """In hexadecimal, a bit for each of those integers, if all are as small as class numbers."""

    @property
    def is_audio(self) -> bool:
        return self.audio_lead > 0

    def distinct(self) -> list[int] | None:
        """Its different single integers, if they are known."""
        if not self._is_listed():
            return None
        bits = reversed(f"{int(self.listed, 16):b}")
        return [number for number, bit in enumerate(bits, _LEAST_LISTED) if bit == "1"]

    def _is_listed(self) -> bool:
        bounds = self.bounds
        return bool(bounds and _LEAST_LISTED <= bounds[0] <= bounds[1] <= _MOST_LISTED)

    @classmethod
    def from_json(cls, stored: dict[str, Any], file: str) -> "FeatureStats":
        stats = cls(**stored)
        for name in ("kinds", "counts", "sizes", "steps", "contents"):
            key = str if name == "contents" else int
            setattr(stats, name, {key(seen): [file, at[1]] for seen, at in stored[name].items()})
        stats.missing_at = stats.missing_at and [file, stats.missing_at[1]]
        return stats

    def merge(self, other: "FeatureStats") -> None:
        self.present += other.present
        self.missing_at = self.missing_at or other.missing_at
        self.kinds = {**other.kinds, **self.kinds}
        self.contents = {**other.contents, **self.contents}
        for name in ("counts", "sizes", "steps"):
            setattr(self, name, _thinned({**getattr(other, name), **getattr(self, name)}))
        self.size_divisor = int(np.gcd(self.size_divisor, other.size_divisor))
        if other.shape is not None:
            self.note_shape(other.shape)
        self.images += other.images if len(self.images) < _MOST_HEADERS else other.images[:1]
        self.audio_lead += other.audio_lead
        self._widen(other.bounds)
        self._list(int(other.listed, 16))

    def note_integers(self, content: Array, most_in_a_record: int) -> None:
        """Note the packed integers of some records, end to end."""
        if self.bounds is None or not len(content):
            return
        if most_in_a_record > 1:
            self._widen(None)
            return
        try:
            numbers = decode_varints(content)
        except WireError:  # It is reported when it is read.
            self._widen(None)
            return
        self._widen([int(numbers.min()), int(numbers.max())])
        if self._is_listed():
            flags = np.bincount(numbers - _LEAST_LISTED) > 0
            self._list(int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little"))

    def _widen(self, bounds: list[int] | None) -> None:
        if self.bounds is None or bounds is None:
            self.bounds = None
        elif bounds:
            self.bounds = [min(self.bounds + bounds), max(self.bounds + bounds)]

    def _list(self, bits: int) -> None:
        if bits:
            self.listed = f"{int(self.listed, 16) | bits:x}"

    def note(self, name: str, values: Array, numbers: Array) -> None:
        seen = getattr(self, name)
        if len(values):
            distinct, first = np.unique(values, return_index=True)
            for at in [*range(min(len(distinct), _MOST_DISTINCT)), -1]:
                seen.setdefault(int(distinct[at]), ["", int(numbers[first[at]])])
            setattr(self, name, _thinned(seen))

    def note_shape(self, shape: Sequence[int | None]) -> None:
        known = list(shape) if self.shape is None else self.shape
        self.shape = [a if a == b else None for a, b in zip(known, shape, strict=False)]

    def note_strings(
        self, sizes: Array, numbers: Array, get: Callable[[], Sequence[Bytes]]
    ) -> None:
        self.note("sizes", sizes, numbers)
        self.size_divisor = int(np.gcd.reduce(sizes, initial=self.size_divisor))
        if not len(sizes) or self.contents.keys() == {"raw"}:
            return
        strings = get()
        if self.contents.keys() == {"text"} and _is_text(b" ".join(strings)):
            return
        for string, number in zip(strings, numbers.tolist(), strict=True):
            if len(string):
                self.contents.setdefault(self._classify(string), ["", number])

    def _classify(self, string: Bytes) -> str:
        head = bytes(string[:132])
        kind = sniff(head)
        if kind and not _is_text(string):  # A sentence can start like a GIF file.
            if len(self.images) < IMAGE_HEADERS:
                with contextlib.suppress(Exception):  # It is reported when it is read.
                    info = describe(io.BytesIO(string))
                    self.images.append([*info[:3], info.dtype.name, info.orientation])
            return "image"
        if head.startswith(b"\x08") and head[2:3] == b"\x12":
            with contextlib.suppress(WireError):
                tensor = parse_tensor(string)
                self.note_shape(tensor.shape)
                return f"tensor {tensor.dtype} {len(tensor.shape)}"
        if _is_text(string):
            return "text"
        self.audio_lead += 1 if clips.sniff(head) else -1
        return "raw"


def _thinned(seen: dict[int, Place]) -> dict[int, Place]:
    keys = sorted(seen)
    return {key: seen[key] for key in [*keys[: _MOST_DISTINCT - 1], *keys[-1:]]}


def _is_text(string: Bytes) -> bool:
    if _CONTROL_CHARACTERS.search(string):
        return False
    try:
        str(string, "utf-8")
    except UnicodeDecodeError:
        return False
    return True


class Survey:
    """The statistics of one file, gathered a chunk of records at a time."""

    def __init__(self) -> None:
        self.features: dict[str, FeatureStats] = {}
        self.records = 0
        self._first: int | None = None

    def add_table(
        self, table: ExampleTable, columns: dict[str, FeatureSpans], numbers: Array
    ) -> None:
        rows = {}
        for name, column in columns.items():
            own, stats = numbers[column.rows], self._stats(name)
            counts = np.where(column.kinds == FLOAT, column.sizes // 4, column.filled)
            if (integers := column.kinds == INT).any():
                content = table.gather(_where(column, integers))
                counts[integers] = count_integers(content, column.sizes[integers])
                stats.note_integers(content, int(counts[integers].max()))
                if name.endswith("shape"):
                    _note_shapes(stats, content, counts[integers])
            typed, text = column.kinds != UNSET, (column.kinds == BYTES) & column.filled
            stats.note("kinds", column.kinds[typed], own[typed])
            stats.note("counts", counts[typed], own[typed])
            strings = functools.partial(table.strings, _where(column, text))
            stats.note_strings(column.sizes[text], own[text], strings)
            rows[name] = own[typed]
        self._note_presence(rows, numbers[table.regular])

    def add_examples(self, examples: Sequence[tuple[int, Example]]) -> None:
        values: dict[str, list[tuple[int, Value]]] = defaultdict(list)
        steps: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for number, example in examples:
            for name, value in example.features.items():
                values[name].append((number, value))
            for name, run in example.steps.items():
                steps[name].append((len(run), number))
                values[name] += [(number, value) for value in run]
        rows = {}
        for name, pairs in values.items():
            typed = [(number, *value) for number, value in pairs if value[0] != UNSET]
            rows[name] = self._add_values(name, typed)
            if name in steps:
                lengths, numbers = np.array(steps[name]).T
                self.features[name].note("steps", lengths, numbers)
                rows[name] = np.union1d(rows[name], numbers)
        self._note_presence(rows, np.array([number for number, _ in examples], np.int64))

    def _add_values(self, name: str, values: list[tuple[int, int, list[Bytes]]]) -> Array:
        stats, counts = self._stats(name), []
        integers = [np.zeros(0, np.uint8)]
        for _, kind, parts in values:
            if kind == INT:
                content = np.frombuffer(packed(parts), np.uint8)
                counts.append(int(np.count_nonzero(content < 0x80)))
                integers.append(content[:LONGEST_VARINT])
                if name.endswith("shape") and counts[-1] <= 32:
                    with contextlib.suppress(WireError):  # It is reported when it is read.
                        stats.note_shape(decode_varints(content).tolist())
            else:
                counts.append(len(parts) if kind == BYTES else sum(map(len, parts)) // 4)
        stats.note_integers(np.concatenate(integers), max(counts, default=0))
        numbers = np.array([number for number, _, _ in values], np.int64)
        stats.note("kinds", np.array([kind for _, kind, _ in values]), numbers)
        stats.note("counts", np.array(counts), numbers)
        owners, strings = [], []
        for number, kind, parts in values:
            if kind == BYTES:
                owners += [number] * len(parts)
                strings += parts
        sizes = np.array(list(map(len, strings)), np.int64)
        stats.note_strings(sizes, np.array(owners), lambda: strings)
        return numbers

    def _stats(self, name: str) -> FeatureStats:
        if name not in self.features:
            self.features[name] = FeatureStats(
                missing_at=["", self._first] if self.records else None
            )
        return self.features[name]

    def _note_presence(self, rows: dict[str, Array], numbers: Array) -> None:
        for name, stats in self.features.items():
            own = rows.get(name, numbers[:0])
            stats.present += len(own)
            if len(own) < len(numbers) and stats.missing_at is None:
                stats.missing_at = ["", int(np.setdiff1d(numbers, own)[0])]
        if len(numbers) and self._first is None:
            self._first = int(numbers[0])
        self.records += len(numbers)


def _where(column: FeatureSpans, chosen: Array) -> FeatureSpans:
    return column if chosen.all() else FeatureSpans(*[part[chosen] for part in column])


def _note_shapes(stats: FeatureStats, content: Array, counts: Array) -> None:
    bounds: list[list[int]] = [[]]
    if 0 < counts.min() == counts.max() <= 32:
        with contextlib.suppress(WireError):  # It is reported when it is read.
            shapes = decode_varints(content).reshape(len(counts), -1)
            bounds = [shapes.min(axis=0).tolist(), shapes.max(axis=0).tolist()]
    for shape in bounds:
        stats.note_shape(shape)
