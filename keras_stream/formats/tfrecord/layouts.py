"""The fastest way through small records: where they share one byte layout, features are slices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from keras_stream._util.dtypes import as_dtype, convert
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.formats.tfrecord.decoder import FeatureDecoder
from keras_stream.formats.tfrecord.feature import known_size
from keras_stream.formats.tfrecord.framing import FOOTER, HEADER, masked, unframe
from keras_stream.formats.tfrecord.messages import FLOAT, INT, UNSET, Bytes, parse_example
from keras_stream.source import Allocate

_MOST_SIZES = 4
_MOST_LAYOUTS = 32
_LIST_DTYPES = {INT: as_dtype("int64"), FLOAT: as_dtype("float32")}


class _Slice(NamedTuple):
    """Where one feature's values lie in a framed record."""

    start: int
    stop: int
    shifts: Array | None
    """For integers: how far each byte's seven bits move. `firsts` is each number's first byte."""
    firsts: Array | None


class _Layout:
    """One record's structure: all of its bytes but the values and the last checksum."""

    def __init__(
        self, framed: bytes, decoders: Mapping[str, FeatureDecoder], check_crc: bool
    ) -> None:
        example = parse_example(unframe(framed, check_crc))
        whole = np.frombuffer(framed, np.uint8)
        mask = np.full(len(whole), 0xFF, np.uint8)
        mask[-FOOTER:] = 0

        def span(part: Bytes) -> tuple[int, int]:
            start = np.frombuffer(part, np.uint8).ctypes.data - whole.ctypes.data
            return start, start + len(part)

        for kind, parts in example.features.values():
            for part in filter(len, parts):
                # The top bits of varints say where each number ends.
                mask[slice(*span(part))] = 0x80 if kind == INT else 0
        self.slices = {}
        for name, decoder in decoders.items():
            kind, parts = example.features.get(decoder.name, (UNSET, []))
            if (
                kind != decoder.kind
                or len(parts) != 1
                or not len(parts[0])
                or decoder.name in example.steps
            ):
                raise DataError("an unusual list")
            self.slices[name] = _slice(whole, *span(parts[0]), decoder)
        self._places = np.flatnonzero(mask)
        self._mask = mask[self._places]
        self._expected = (whole[self._places] & self._mask).tobytes()

    def matches(self, block: Array) -> Array | None:
        """Which rows have this layout; `None` if all do."""
        found = block.take(self._places, axis=1) & self._mask
        if found.tobytes() == self._expected * len(block):
            return None
        return np.asarray((found == np.frombuffer(self._expected, np.uint8)).all(axis=1))


def _slice(whole: Array, start: int, stop: int, decoder: FeatureDecoder) -> _Slice:
    count = known_size(decoder.feature.shape)
    if decoder.kind != INT:
        if stop - start != count * (4 if decoder.kind == FLOAT else decoder.dtype.itemsize):
            raise DataError("an unusual length")
        return _Slice(start, stop, None, None)
    ends = np.flatnonzero(whole[start:stop] < 0x80) + 1
    firsts = np.concatenate([[0], ends[:-1]])
    shifts = 7 * (np.arange(stop - start) - np.repeat(firsts, ends - firsts))
    if len(ends) != count or shifts.max() > 63:
        raise DataError("an unusual length")
    return _Slice(start, stop, shifts, firsts)


class Layouts:
    """Learns the few layouts of a data set, and decodes batches that consist of them."""

    def __init__(self, decoders: Mapping[str, FeatureDecoder], check_crc: bool) -> None:
        self._decoders = decoders
        self._check_crc = check_crc
        self._by_size: dict[int, list[_Layout]] = {}
        self._room = _MOST_LAYOUTS
        self._widths = {name: known_size(own.feature.shape) for name, own in decoders.items()}
        self._possible = all(
            None not in decoder.feature.shape
            and not decoder.dtype.hasobject
            and (decoder.kind == INT or decoder.dtype.kind != "b")
            for decoder in decoders.values()
        )

    def decode(self, framed: Sequence[Bytes], allocate: Allocate) -> dict[str, Array] | None:
        """Returns `None` if the records have too many layouts, or any is unusual or damaged."""
        sizes = list(map(len, framed))
        if not self._possible or len(distinct := set(sizes)) > _MOST_SIZES:
            return None
        columns = {}
        for name, decoder in self._decoders.items():
            stored = _LIST_DTYPES.get(decoder.kind, decoder.dtype)
            columns[name] = allocate((len(framed), self._widths[name]), stored)
        for size in distinct:
            if len(distinct) == 1:
                rows, own = np.arange(len(framed)), framed
            else:
                rows = np.flatnonzero(np.array(sizes) == size)
                own = [framed[row] for row in rows.tolist()]
            if not self._decode_one_size(own, rows, columns):
                return None
        for name, decoder in self._decoders.items():
            batch = convert(columns[name], decoder.dtype).reshape(-1, *decoder.feature.shape)
            columns[name] = convert(batch, as_dtype(decoder.cast), True) if decoder.cast else batch
        return columns

    def _decode_one_size(
        self, framed: Sequence[Bytes], rows: Array, columns: dict[str, Array]
    ) -> bool:
        size = len(framed[0])
        block = np.frombuffer(b"".join(framed), np.uint8).reshape(-1, size)
        if self._check_crc:
            found = masked(list(map(crc32c, block[:, HEADER:-FOOTER])))
            if found.tobytes() != block[:, -FOOTER:].tobytes():
                return False
        layouts = self._by_size.setdefault(size, []) if self._room else self._by_size.get(size, [])
        for number in range(_MOST_SIZES):
            if number == len(layouts):
                if not self._room:
                    return False
                self._room -= 1
                try:
                    layouts.append(_Layout(block[0].tobytes(), self._decoders, self._check_crc))
                except DataError:
                    return False
            own = layouts[number].matches(block)
            if own is None:
                _copy_out(layouts[number], block, rows, columns)
                return True
            _copy_out(layouts[number], block[own], rows[own], columns)
            block, rows = block[~own], rows[~own]
        return False


def _copy_out(layout: _Layout, block: Array, rows: Array, columns: dict[str, Array]) -> None:
    for name, (start, stop, shifts, firsts) in layout.slices.items():
        values, column = block[:, start:stop], columns[name]
        places = slice(None) if len(rows) == len(column) else rows
        if firsts is None or shifts is None:
            column.view(np.uint8)[places] = values
        elif len(firsts) == stop - start:
            column[places] = values
        else:
            column[places] = np.add.reduceat((values & 0x7F) << shifts, firsts, axis=1)
