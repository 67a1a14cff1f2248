"""Finds the features of many small Examples at once, with NumPy in place of a loop.

It understands the encoding that protobuf libraries write. Any other record is marked irregular
and left to `parse_example`.
"""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from keras_stream._util.trees import Array
from keras_stream.formats.tfrecord.messages import (
    BYTES,
    FLOAT,
    INT,
    SCHEMA_FIELD,
    SIZED,
    decode_varints,
    varint,
)

LONGEST_NAME = 256
PADDING = bytes(LONGEST_NAME + 8)
"""Must follow the last record in the buffer, so that names can be read as whole words."""

_SCHEMA_TAG = varint(SCHEMA_FIELD << 3 | SIZED)
_WORD_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_WORD_FACTORS = np.arange(1, LONGEST_NAME // 8 + 1, dtype=np.uint64) * np.uint64(
    0x9E3779B97F4A7C16
) | np.uint64(1)


class FeatureSpans(NamedTuple):
    """One feature in the records `rows`: the content of its single list field, if it has one."""

    rows: Array
    kinds: Array
    starts: Array
    sizes: Array
    filled: Array
    """False where the list is empty."""
    single: Array
    """False where the list has several strings or is not packed; the rest is then meaningless."""


class ExampleTable:
    """The map entries of the records in one buffer. Only `regular` records are understood."""

    def __init__(self, buffer: bytes, starts: Array, ends: Array) -> None:
        self.buffer = buffer
        self.data = np.frombuffer(buffer, np.uint8)
        self.count = len(starts)
        self.regular, first, last = self._enter(starts, 0x0A)
        self.regular &= last <= ends
        self.with_schema = np.flatnonzero(self.regular & (last < ends))
        for row in self.with_schema.tolist():
            self.regular[row] = buffer.startswith(_SCHEMA_TAG, int(last[row]))
        if len(rows := self.with_schema):  # More features could follow the schema.
            self.regular[rows] &= self._span(last[rows] + len(_SCHEMA_TAG))[1] == ends[rows]
        self._read_entries(*self._find_entries(first, last))

    def columns(self, names: Collection[str] | None = None) -> dict[str, FeatureSpans] | None:
        """The named features (or all) of the regular records; `None` if names cannot be told."""
        entries = np.flatnonzero(self.regular[self._rows])
        if not len(entries):
            return {}
        starts, sizes = self._name_starts[entries], self._name_sizes[entries]
        offsets = np.arange(0, max(1, int(sizes.max())), 8)
        words = np.ndarray((len(self.buffer) - 7,), "<u8", self.buffer, strides=(1,))
        words = words[starts + offsets[:, None]]
        words &= _WORD_MASKS.take(sizes - offsets[:, None], mode="clip")
        hashes = (words * _WORD_FACTORS[: len(offsets), None]).sum(axis=0)
        order = np.argsort(hashes, kind="stable")
        hashes = hashes[order]
        new = _differs(words[:, order], sizes[order])
        if (new & (hashes[1:] == hashes[:-1])).any():  # Among thousands, names do share a hash.
            order = np.lexsort((sizes, *words))
            new = _differs(words[:, order], sizes[order])
        entries, sizes = entries[order], sizes[order]
        rows = self._rows[entries]
        if ((rows[1:] == rows[:-1]) & ~new).any():
            return None  # A record has a name twice.
        bounds = [0, *(np.flatnonzero(new) + 1).tolist(), len(entries)]
        parts = [rows, *(values[entries] for values in self._values)]
        found = {}
        for first, last in itertools.pairwise(bounds):
            at = int(self._name_starts[entries[first]])
            try:
                name = self.buffer[at : at + int(sizes[first])].decode()
            except UnicodeDecodeError:
                return None
            if names is None or name in names:
                found[name] = FeatureSpans(*[part[first:last] for part in parts])
        return found

    def leave_out_lists_of_strings(self) -> None:
        """Mark the records irregular in which some feature is not `single`."""
        self.regular[self._rows[~self._values[-1]]] = False

    def gather(self, column: FeatureSpans) -> Array:
        """The content of all rows, end to end."""
        size = int(column.sizes[0])
        if (column.sizes == size).all():
            windows = as_strided(self.data, (len(self.data) - size + 1, size), (1, 1))
            return windows[column.starts].ravel()
        ends = np.cumsum(column.sizes)
        if ends[-1] > 32 * len(ends):
            return np.frombuffer(b"".join(self.strings(column)), np.uint8)
        shifts = np.repeat(column.starts - ends + column.sizes, column.sizes)
        return np.asarray(self.data[shifts + np.arange(len(shifts))])

    def strings(self, column: FeatureSpans) -> list[bytes]:
        buffer, stops = self.buffer, column.starts + column.sizes
        return [buffer[a:b] for a, b in zip(column.starts.tolist(), stops.tolist(), strict=True)]

    def integers(self, column: FeatureSpans) -> tuple[Array, Array]:
        """All rows' values end to end, and how many each row has."""
        content = self.gather(column)
        values = decode_varints(content)
        if len(values) == len(content):
            return values, column.sizes
        if len(values) == np.count_nonzero(column.sizes):
            return values, np.minimum(column.sizes, 1)
        return values, count_integers(content, column.sizes)

    def _enter(self, at: Array, tag: int) -> tuple[Array, Array, Array]:
        """Whether the field at `at` has this tag, and where its content starts and stops."""
        return self.data.take(at, mode="clip") == tag, *self._span(at + 1)

    def _span(self, at: Array) -> tuple[Array, Array]:
        byte = self.data.take(at, mode="clip")
        start, size = at + 1, byte.astype(np.int64)
        for shift in (7, 14, 21, 28):
            more = byte >> 7
            if not more.any():
                break
            byte = self.data.take(start, mode="clip") * more
            size += (byte.astype(np.int64) - more) << shift
            start += more
        return start, start + size

    def _find_entries(self, at: Array, last: Array) -> tuple[Array, Array]:
        """Step through all records' maps together; the entries come out record by record."""
        rows = np.flatnonzero(self.regular & (at < last))
        at, ends, steps = at[rows], last[rows], []
        while len(rows):
            steps.append((rows, at))
            at = self._span(at + 1)[1]
            # Finished records drop out, or one with many features would multiply the others.
            if not (going := at < ends).all():
                rows, at, ends = rows[going], at[going], ends[going]
        rows, at = map(np.concatenate, zip(*steps or [(rows, at)], strict=True))
        order = np.argsort(at, kind="stable")
        self._rows = rows[order]
        return at[order], last[self._rows]

    def _read_entries(self, at: Array, limits: Array) -> None:
        is_entry, start, end = self._enter(at, 0x0A)
        is_name, self._name_starts, name_end = self._enter(start, 0x0A)
        self._name_sizes = name_end - self._name_starts
        is_value, value, value_end = self._enter(name_end, 0x12)
        unset = value == end
        tags = self.data.take(value, mode="clip")
        kinds = (tags >> 3) * ~unset
        items, items_end = self._span(value + 1)
        is_list = (items_end == end) & (tags & 7 == SIZED) & (kinds >= BYTES) & (kinds <= INT)
        good = is_entry & is_name & is_value & (value_end == end) & (end <= limits)
        good &= (unset | is_list) & (self._name_sizes <= LONGEST_NAME)
        self.regular[self._rows[~good]] = False
        filled = ~unset & (items < end)
        is_item, content, content_end = self._enter(items, 0x0A)
        sizes = (end - content) * filled
        cut = ((kinds == FLOAT) & (sizes & 3 != 0)) | (
            (kinds == INT) & (sizes > 0) & (self.data.take(end - 1, mode="clip") >= 0x80)
        )
        single = ~filled | (is_item & (content_end == end) & ~cut)
        self._values = (kinds, np.minimum(content, end), sizes, filled, single)


def count_integers(content: Array, sizes: Array) -> Array:
    """How many varints each of the packed lists in `content` has."""
    return np.diff(np.searchsorted(np.flatnonzero(content < 0x80), np.cumsum(sizes)), prepend=0)


def _differs(words: Array, sizes: Array) -> Array:
    """For each name but the first: whether it is another than the one before."""
    return np.asarray((words[:, 1:] != words[:, :-1]).any(axis=0) | (sizes[1:] != sizes[:-1]))
