"""The row store of TFRecord shards. It keeps no copy: each record is decoded when it is read."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.digest import digest_of, row_identities
from keras_stream._util.dtypes import as_dtype, convert
from keras_stream._util.trees import Array, in_blocks
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Declared, Error, Result, Rows, Store
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnType
from keras_stream.columns.tables.conform import MOST_CODES
from keras_stream.errors import DataError, Fix
from keras_stream.formats.tfrecord.decoder import FeatureDecoder
from keras_stream.formats.tfrecord.feature import Feature
from keras_stream.formats.tfrecord.recoding import (
    CheckedAmounts,
    CheckedClasses,
    FeatureRenumbering,
    Recode,
    TextCodes,
    as_texts,
)
from keras_stream.formats.tfrecord.rows import ParsedRows, RecordReader
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.source import Allocate, ParallelMap, ReadContext
from keras_stream.storage.derived import Facts

_MOST_SPANS, _BLOCK_ROWS = 64, 4096


class RecordColumn(NamedTuple):
    """How one feature is read."""

    feature: Feature
    decoder: FeatureDecoder
    """For images, it gives the bytes of their files."""
    form: ColumnType
    declared: Declared
    is_coded: bool = False
    is_target: bool = False
    """True for labels and weights."""
    for_nan: Any = None
    """The default that takes the place of NaN, which no scan has looked for."""
    derive: Recode | None = None
    """Makes the column from another feature, which `decoder` reads."""


class RecordStore(Store):
    """Some features of shards. Only coding text costs a pass, whose result is kept."""

    def __init__(
        self, name: str, opened: ShardSet, columns: dict[str, RecordColumn], run: ParallelMap
    ) -> None:
        self.name, self.columns, self._run = name, columns, run
        self.shards = shards = opened.shards
        self.paths, self.storage = shards.paths, shards.storage
        self.reader = RecordReader(opened, {name: own.decoder for name, own in columns.items()})
        self.forms = {name: column.form for name, column in columns.items()}
        self.codes = {name: [] for name in columns}
        self._distinct: dict[Name, Array] = {}
        self._bounds: dict[Name, Array] = {}
        self._problems: list[DataError] = []
        for feature, column in columns.items():
            self._note_integers(opened, feature, column)
            if recodes := self._recodes(opened, feature, column):
                self.reader.recodes[feature] = recodes
        if coded := [feature for feature, column in columns.items() if column.is_coded]:
            self._code(opened, coded)

    def _note_integers(self, opened: ShardSet, name: str, column: RecordColumn) -> None:
        """Take from the index which single integers a feature has."""
        stats, decoder = opened.catalog.stats.get(name), column.decoder
        is_plain = (
            column.form.kind == NUMBERS and not column.form.shape and decoder.packing.is_plain
        )
        if not (column.is_target and is_plain and stats and stats.bounds):
            return
        dtype, filled = as_dtype(column.form.dtype), []
        if decoder.default is not None and (stats.missing_at or 0 in stats.counts):
            filled = [decoder.default]
        for known, numbers in ((self._bounds, stats.bounds), (self._distinct, stats.distinct())):
            try:
                if numbers is not None:
                    known[name] = convert(np.unique([*numbers, *filled]), dtype, may_round=True)
            except DataError:  # The record that does not fit says so when it is read.
                return

    def _recodes(self, opened: ShardSet, name: str, column: RecordColumn) -> list[Recode]:
        feature, form = column.feature, column.form
        if column.derive:
            return [column.derive]
        if form.kind == TEXT:
            return [] if feature.encoding == "text" else [as_texts]
        if not form.shape and "float" in form.dtype and "float" in feature.dtype:
            keeps_nan = isinstance(column.for_nan, float) and np.isnan(column.for_nan)
            return [] if keeps_nan else [CheckedAmounts(name, column.for_nan)]
        own = opened.class_names.get(name)
        if not (own and form.class_names):
            return []
        if own != form.class_names:
            about = f"Feature {name!r} of {self.name}"
            if "int" not in feature.dtype or feature.shape not in ((), (1,), (None,)):
                raise DataError(
                    f"{about} has other classes than the original sequence, and {feature.dtype} "
                    f"{feature.shape} cannot be renumbered. Write both with the same `class_names`."
                )
            return [FeatureRenumbering(about, own, form.class_names)]
        bounds = self._bounds.get(name)
        if bounds is None or 0 <= bounds[0] <= bounds[-1] < len(own):
            return []
        check = CheckedClasses(name, len(own), column.decoder.default)
        try:
            check(bounds)
        except DataError as error:
            self._problems.append(
                error.within(f"In some records of {self.name}, feature {name!r}: ")
            )
        del self._bounds[name]
        self._distinct.pop(name, None)
        return [check]

    def _code(self, opened: ShardSet, names: list[str]) -> None:
        def find() -> Facts:
            spans = self.read_spans(functools.partial(_texts_of, names))
            found = zip(names, zip(*spans, strict=True), strict=True)
            return {"texts": [_distinct_texts(name, texts) for name, texts in found]}

        columns = [self.columns[name] for name in names]
        decoders = [(own.decoder, own.derive) if own.derive else own.decoder for own in columns]
        facts = opened.copies.facts(("texts", digest_of((decoders, opened.check_crc))), find)
        for name, texts in zip(names, facts["texts"], strict=True):
            self.codes[name] = texts
            self.forms[name] = self.forms[name]._replace(kind=NUMBERS, dtype="int32")
            self.reader.recodes.setdefault(name, []).append(TextCodes(texts))

    def __len__(self) -> int:
        return len(self.shards)

    def tell(self, tolerant: bool) -> None:
        if self._problems and not tolerant:
            error = self._problems[0]
            skip = Fix("on_error", '"skip"', "to leave those records out")
            raise DataError(f"{error.problem}.", *error.fixes, skip)

    def declared(self, column: Name) -> Declared:
        return self.columns[str(column)].declared

    def distinct(self, column: Name) -> Array | None:
        return self._distinct.get(column)

    def bounds(self, column: Name) -> Array | None:
        return self._bounds.get(column)

    def are_bad(self, indices: Array) -> Array:
        return np.zeros(len(indices), bool)

    def check(self, indices: Array) -> None:
        """A record is only found to be bad when it is read."""

    def pick(self, indices: Array) -> Rows:
        return ParsedRows(self.reader, indices)

    def pick_good(self, indices: Array, columns: Sequence[Name]) -> Rows:
        return self.reader.good_rows(indices, list(map(str, columns)))

    def pick_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Rows | None:
        return self.reader.batch(indices, allocate, may_map=reading.isolated)

    def read_spans(self, read: Callable[[Store, range], Result]) -> list[Result]:
        count = min(_MOST_SPANS, -(-len(self) // _BLOCK_ROWS))
        bounds = np.linspace(0, len(self), count + 1).astype(np.int64).tolist()
        spans = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        sizes = [self.shards.total_bytes // count] * count
        return self._run(functools.partial(read, self), spans, sizes)

    def expect(self, indices: Array, files: Sequence[Name]) -> None:
        self.storage.expect(lambda: self.shards.stored_ranges(indices))

    def cell_error(self, index: int, column: Name, error: Error) -> Error:
        return self.reader.placed(index, str(column), error)

    def file_of(self, indices: Any) -> Any:
        return self.shards.shard_of(indices)

    def place(self, index: int) -> str:
        shard = self.file_of(index)
        return f"record {index - self.shards.firsts[shard]:,} of {self.paths[shard]!r}"

    def key(self, index: int) -> str:
        return self.shards.key(index)

    def identities(self, indices: Array) -> Array:
        shards = self.file_of(indices)
        return row_identities(self.paths, shards, indices - self.shards.firsts[shards])

    def close(self) -> None:
        self.shards.close()


def _texts_of(names: list[str], store: Store, span: range) -> list[list[str]]:
    """The different texts of each feature in these records, in the order in which they come."""
    seen: list[dict[str, None]] = [{} for _ in names]
    for indices in in_blocks(span, _BLOCK_ROWS):
        rows = store.pick_good(indices, names)
        if not rows.indices.size:
            continue
        for name, texts in zip(names, seen, strict=True):
            texts.update(dict.fromkeys(_all_strings(rows, name).ravel().tolist()))
            _check_count(name, len(texts))
    return list(map(list, seen))


def _all_strings(rows: Rows, name: str) -> Array:
    if lists := rows.ragged(name):
        return lists.values
    strings = rows.strings(name)
    return np.concatenate(strings) if isinstance(strings, list) else np.asarray(strings)


def _distinct_texts(name: str, spans: Sequence[list[str]]) -> list[str]:
    texts = list(dict.fromkeys(itertools.chain.from_iterable(spans)))
    _check_count(name, len(texts))
    return texts


def _check_count(name: str, count: int) -> None:
    if count > MOST_CODES:
        raise DataError(
            f"Feature {name!r} has more than the limit of {MOST_CODES:,} different values for "
            "classes or codes.",
            Fix("tokenizer", purpose="for free text"),
        )
