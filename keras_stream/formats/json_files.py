"""JSON files: a record on each line, one list of records, or a table as pandas saves it."""

import contextlib
import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from keras_stream._util.checks import in_bytes
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import CHUNK_BYTES, ColumnRequests, Problem
from keras_stream.columns.tables.python_cells import field_of, from_python
from keras_stream.columns.tables.table import LONGEST_ROW, Chunk, root_of
from keras_stream.errors import DataError
from keras_stream.formats.text_files import TextFile

_ROWS = 10_000
_LONGEST = 1 << 30
_PADDING = " \t\r\n\ufeff\0\x1a"

Record = dict[str, Any] | Problem


class JsonFile(TextFile):
    """A file of records, whose keys are the columns."""

    knows_all_columns = False
    _just_read: list[Record] | None = None
    """All records of a small file, from `columns` until the pass that follows it."""

    def columns(self) -> list[Name]:
        chunks = self._records([])
        records = next(chunks, [])
        if 0 < len(records) < _ROWS and next(chunks, None) is None:
            self._just_read = records
        good = [record for record in records if isinstance(record, dict)]
        if records and not good and isinstance(problem := records[0], Problem):
            raise DataError(f"{self.name!r} {problem.text}. Save one record on each line.")
        return list(dict.fromkeys(itertools.chain.from_iterable(good)))

    def name_at(self, number: int) -> None:
        """The keys of a record have no order."""

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        just_read, self._just_read = self._just_read, None
        warnings += self._warnings
        for records in [just_read] if just_read else self._records(warnings):
            values, cells = _values(records, list(wants)), {}
            for name, want in wants.items():
                with self.naming(name):
                    cells[name] = from_python(values[name], want)
            yield len(records), cells

    def _records(self, warnings: list[str]) -> Iterator[list[Record]]:
        with self._open(warnings) as text:
            lines = self._lines(text)
            first = list(itertools.islice(lines, 2))
            if not (first and self._is_one_value(first[0][1], is_alone=len(first) == 1)):
                yield from _by_lines(itertools.chain(first, lines))
                return
            start = "\n".join(line for _, line in first) + "\n"
            records = self._of_one_value(self._with_rest(start, text).strip(_PADDING))
        for at in range(0, len(records), _ROWS):
            yield [_checked(record, "it") for record in records[at : at + _ROWS]]

    def _lines(self, text: TextIO) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        count = 0
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW), ""), 1):
            bare = line.strip(_PADDING)
            if len(line) >= LONGEST_ROW:
                # `json.dump` writes a whole table on one line.
                if count or not (bare and self._is_one_value(bare, is_alone=True)):
                    self._check_length(line, number)
                bare = self._with_rest(line, text).strip(_PADDING)
            if bare:
                count += 1
                yield number, bare

    def _with_rest(self, start: str, text: TextIO) -> str:
        pieces, size = [start], len(start)
        while piece := text.read(CHUNK_BYTES):
            pieces.append(piece)
            if (size := size + len(piece)) > _LONGEST:
                raise DataError(
                    f"{self.name!r} is one JSON value past the limit of {in_bytes(_LONGEST)}. Save "
                    "a record on each line, in a file that ends in `.jsonl`."
                )
        return "".join(pieces)

    def _is_one_value(self, first_line: str, is_alone: bool) -> bool:
        if first_line[0] == "[" or first_line == "{":
            return True
        is_named_lines = re.search(r"\.(jsonl|ndjson)\b", self.name, re.IGNORECASE)
        return not is_named_lines and (is_alone or first_line[-1] in "[{,")

    def _of_one_value(self, text: str) -> list[Any]:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{self.name!r} has neither a record on each line, nor one list of records "
                f"({error})."
            ) from None
        if not isinstance(value, dict):
            return value if isinstance(value, list) else [value]
        rows = _rows_under_data(value)
        return self._rows_of_columns(value) if rows is None else rows

    def _rows_of_columns(self, table: dict[str, Any]) -> list[Any]:
        """The rows of an object that has a list or an object for each column, or else itself."""
        parts = list(table.values())
        if parts and all(isinstance(part, dict) for part in parts):
            named = {str(name) for name in self._options.named}
            keys = list(dict.fromkeys(itertools.chain.from_iterable(parts)))
            known = set(keys)
            are_in_rows = all(root_of(name, known) is not None for name in named)
            if named and are_in_rows and not named <= table.keys():
                return parts
            if _are_row_numbers(table) and not _are_row_numbers(keys):
                return parts
            if _are_row_numbers(keys) or all(len(part) == len(keys) for part in parts):
                rows = _transposed(table, keys)
                return self._unless_record(table, rows, is_sure=_are_row_numbers(keys))
        elif parts and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
            rows = [dict(zip(table, cells, strict=True)) for cells in zip(*parts, strict=True)]
            return self._unless_record(table, rows, is_sure=False)
        return [table]

    def _unless_record(self, table: dict[str, Any], rows: list[Any], is_sure: bool) -> list[Any]:
        """A lone file is no table of one row, but each of several files may be one record."""
        fields = (field_of(table, name) for name in self._options.named if name not in table)
        # A column has no fields, so `date.month` gives a null for each of its rows.
        if any(field and not _are_nulls(field) for field in fields):
            return [table]
        if self._is_shard and not is_sure:
            raise DataError(
                f"{self.name!r} may be one record, or {len(rows):,} rows saved by columns. Save a "
                "record on each line, in files that end in `.jsonl`."
            )
        return rows


def _rows_under_data(table: dict[str, Any]) -> list[Any] | None:
    """The rows of what pandas saves with `orient="split"` or `orient="table"`."""
    rows, names = table.get("data"), table.get("columns")
    if not isinstance(rows, list):
        return None
    if isinstance(names, list) and all(
        isinstance(row, list) and len(row) == len(names) for row in rows
    ):
        return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if "schema" in table and all(isinstance(row, dict) for row in rows):
        # pandas gives the name "index" to an index that has none.
        if field_of(table, "schema.primaryKey") == ["index"]:
            for row in rows:
                row.pop("index", None)
        return rows
    return None


def _transposed(table: dict[str, dict[str, Any]], keys: list[str]) -> list[Any]:
    """The rows of columns that may lack some. The first row names every column."""
    rows = {key: {} if number else dict.fromkeys(table) for number, key in enumerate(keys)}
    for name, column in table.items():
        for key, value in column.items():
            rows[key][name] = value
    return list(rows.values())


def _are_nulls(value: Any) -> bool:
    return isinstance(value, list) and all(item is None for item in value)


def _are_row_numbers(keys: Iterable[str]) -> bool:
    return all(key.isdecimal() for key in keys)


def _by_lines(lines: Iterable[tuple[int, str]]) -> Iterator[list[Record]]:
    chunk: dict[int, str] = {}
    size = 0
    for number, line in lines:
        chunk[number] = line
        size += len(line)
        if len(chunk) == _ROWS or size > CHUNK_BYTES:
            yield _parsed(chunk)
            chunk, size = {}, 0
    if chunk:
        yield _parsed(chunk)


def _parsed(lines: dict[int, str]) -> list[Record]:
    """The record on each line. One call for all lines is faster, since they share their keys."""
    with contextlib.suppress(ValueError, RecursionError):
        records: list[Record] = json.loads("[" + ",\n".join(lines.values()) + "]")
        if len(records) == len(lines) and set(map(type, records)) == {dict}:
            return records
    return [_record(line, number) for number, line in lines.items()]


def _record(line: str, number: int) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        return Problem(f"cannot be read: line {number:,} is no whole JSON record ({cause})")
    return record if isinstance(record, dict) else _checked(record, f"line {number:,}")


def _checked(record: Any, where: str) -> Record:
    if isinstance(record, dict):
        return record
    return Problem(f"cannot be read: {where} holds {record!r:.40}, which is no record")


def _values(records: list[Any], names: list[Name]) -> dict[Name, list[Any]]:
    """The values of each column. Most files have every key in every record."""
    if len(names) > 1:
        with contextlib.suppress(KeyError, TypeError):
            columns = zip(*map(operator.itemgetter(*names), records), strict=True)
            return dict(zip(names, map(list, columns), strict=True))
    are_whole = set(map(type, records)) == {dict}
    return {name: _values_of(records, name, are_whole) for name in names}


def _values_of(records: list[Any], name: Name, are_whole: bool) -> list[Any]:
    if are_whole and "." not in str(name):
        return [record.get(name) for record in records]
    return [record if isinstance(record, Problem) else field_of(record, name) for record in records]
