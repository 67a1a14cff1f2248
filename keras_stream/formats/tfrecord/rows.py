"""Decodes features of some records: many small ones at once, or one record at a time."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, in_blocks
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Error, Ragged, Rows
from keras_stream.errors import DataError
from keras_stream.formats.tfrecord import framing
from keras_stream.formats.tfrecord.decoder import FeatureDecoder
from keras_stream.formats.tfrecord.example_table import PADDING, ExampleTable
from keras_stream.formats.tfrecord.layouts import Layouts
from keras_stream.formats.tfrecord.messages import BYTES, UNSET, Bytes, Example, parse_example
from keras_stream.formats.tfrecord.recoding import Recode
from keras_stream.formats.tfrecord.scan import is_small
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.source import Allocate

_MOST_AT_ONCE = 4096

Values = Array | Ragged | list[Array]
"""One feature of some records."""


class RecordReader:
    """Reads records, checks their checksums, and decodes the features of `decoders`."""

    def __init__(self, opened: ShardSet, decoders: dict[str, FeatureDecoder]) -> None:
        self.shards, self.decoders = opened.shards, decoders
        self.recodes: dict[str, list[Recode]] = {}
        self._check_crc, self._usual_shapes = opened.check_crc, opened.usual_shapes
        self._layouts = Layouts(decoders, opened.check_crc)
        stats = opened.catalog.stats
        self._columnar: set[str] = set()
        """The features that can be decoded for many records at once."""
        if is_small(self.shards.total_bytes / len(self.shards), len(stats)):
            self._columnar = {
                name
                for name, decoder in decoders.items()
                if decoder.decodes_columns
                and not (decoder.name in stats and stats[decoder.name].steps)
            }
        self._are_all_columnar = self._columnar == decoders.keys()

    def placed(self, index: int, name: str | None, error: Error) -> Error:
        """The error, as one about this record or about a feature of it."""
        feature = "" if name is None else f"feature {name!r}: "
        problem = f"{self.shards.place(index)}: {feature}{error.problem.rstrip('.')}."
        return type(error)(problem, *error.fixes)

    # One record.

    def example(self, index: int) -> Example:
        try:
            (framed,) = self.shards.read(np.array([index]))
            return parse_example(framing.unframe(framed, self._check_crc))
        except DataError as error:
            raise self.placed(index, None, error) from None

    def decode(self, index: int, example: Example, name: str) -> Array:
        decoder, usual_shape = self.decoders[name], None
        if len(decoder.feature.shape) > 1:
            usual_shape = self._usual_shapes[self.shards.shard_of(index)].get(name)
        try:
            values = decoder.decode(example, usual_shape)
            return self._recoded(name, values) if name in self.recodes else values
        except DataError as error:
            raise self.placed(index, name, error) from None

    def _recoded(self, name: str, values: Array) -> Array:
        for recode in self.recodes[name]:
            values = recode(values)
        return values

    # Many records.

    def batch(self, indices: Array, allocate: Allocate, may_map: bool) -> "DecodedRows | None":
        """All features, or `None` if the records are large, unusual or bad."""
        if not self._are_all_columnar:
            return None
        try:
            framed = self.shards.read(indices, may_map)
            values: Mapping[str, Values] | None = self._layouts.decode(framed, allocate)
            if values is None:
                values = self._columns(framed, self.decoders)
            return DecodedRows(indices, self._all_recoded(values))
        except (DataError, UnicodeDecodeError):  # Single records read the unusual, and explain.
            return None

    def _columns(self, framed: Sequence[Bytes], names: Collection[str]) -> dict[str, Values]:
        sizes = np.fromiter(map(len, framed), np.int64, len(framed))
        buffer, ends = b"".join([*framed, PADDING]), sizes.cumsum()
        starts = ends - sizes
        if not framing.intact(buffer, starts, ends, self._check_crc).all():
            raise DataError("a record is damaged")
        table = ExampleTable(buffer, starts + framing.HEADER, ends - framing.FOOTER)
        decoders = {name: self.decoders[name] for name in names}
        stored = {decoder.name for decoder in decoders.values()}
        columns = table.columns(stored) if table.regular.all() else None
        if columns is None:
            raise DataError("a record has an unusual encoding")
        return {
            name: own.decode_column(table, columns.get(own.name)) for name, own in decoders.items()
        }

    def _all_recoded(self, columns: Mapping[str, Values]) -> Mapping[str, Values]:
        if not self.recodes:
            return columns
        recoded = dict(columns)
        for name in self.recodes.keys() & columns.keys():
            values = columns[name]
            if isinstance(values, Ragged):
                recoded[name] = Ragged(self._recoded(name, values.values), values.lengths)
            else:
                recoded[name] = self._recoded(name, np.asarray(values))
        return recoded

    def good_rows(self, indices: Array, names: Sequence[str]) -> "DecodedRows":
        """These features of those records in which all of them can be read."""
        parts = [self._good_rows(block, names) for block in in_blocks(indices, _MOST_AT_ONCE)]
        parts = [part for part in parts if part.indices.size]
        if len(parts) < 2:
            return parts[0] if parts else DecodedRows(indices[:0], {})
        values = {name: _joined([part.values[name] for part in parts]) for name in names}
        return DecodedRows(np.concatenate([part.indices for part in parts]), values)

    def _good_rows(self, indices: Array, names: Sequence[str]) -> "DecodedRows":
        if self._columnar.issuperset(names):
            with contextlib.suppress(DataError, UnicodeDecodeError):
                columns = self._columns(self.shards.read(indices), set(names))
                return DecodedRows(indices, self._all_recoded(columns))
        good = {}
        for index in indices.tolist():
            with contextlib.suppress(DataError):
                example = self.example(index)
                # A view would keep all the bytes of the record.
                good[index] = [self.decode(index, example, name).copy() for name in names]
        values = {
            name: self.stacked(name, [row[place] for row in good.values()])
            for place, name in enumerate(names)
        }
        return DecodedRows(np.array(list(good), np.int64), values)

    def stacked(self, name: str, rows: list[Array]) -> Array | list[Array]:
        """One array for these rows of a feature, unless it varies in shape."""
        if not rows or None in self.decoders[name].feature.shape:
            return rows
        return rows[0][None] if len(rows) == 1 else np.stack(rows)


def _joined(parts: list[Values]) -> Values:
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts):
        return np.concatenate(arrays)
    return [row for part in parts for row in (part.rows() if isinstance(part, Ragged) else part)]


class DecodedRows(Rows):
    """Records whose features have been decoded."""

    are_final = True

    def __init__(self, indices: Array, values: Mapping[str, Values]) -> None:
        self.indices, self.values = indices, values

    def numbers(self, column: Name) -> Any:
        values = self.values[str(column)]
        return values.rows() if isinstance(values, Ragged) else values

    def strings(self, column: Name) -> Any:
        return self.numbers(column)

    def ragged(self, column: Name) -> Ragged | None:
        values = self.values[str(column)]
        return values if isinstance(values, Ragged) else None

    def file(self, column: Name) -> bytes:
        return bytes(self.numbers(column)[0])


class ParsedRows(Rows):
    """Records that are read when a feature is first needed. Each feature is decoded on demand."""

    def __init__(self, reader: RecordReader, indices: Array) -> None:
        self._reader, self.indices = reader, indices
        self._examples: dict[int, Example] = {}

    def _example(self, index: int) -> Example:
        if index not in self._examples:
            self._examples[index] = self._reader.example(index)
        return self._examples[index]

    def numbers(self, column: Name) -> Any:
        reader, name = self._reader, str(column)
        rows = [reader.decode(index, self._example(index), name) for index in self.indices.tolist()]
        return reader.stacked(name, rows)

    def first(self, column: Name) -> Any:
        index = self.indices.item(0)
        return self._reader.decode(index, self._example(index), str(column))[()]

    def strings(self, column: Name) -> Any:
        return self.numbers(column)

    def file(self, column: Name) -> bytes:
        kind, parts = self._example(self.indices.item(0)).features.get(str(column), (UNSET, ()))
        if kind == BYTES and len(parts) == 1:
            return bytes(parts[0])
        return bytes(self.numbers(column)[0])  # It has the default, or says what is wrong.
