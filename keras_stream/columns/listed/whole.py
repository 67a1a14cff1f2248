"""Some columns of any table, whole and as Python's values, for a list of files."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream.columns.conventions import settled_marks
from keras_stream.columns.listed.table import ListedTable, Name
from keras_stream.columns.tables.cells import (
    BYTES,
    NUMBERS,
    TEXT,
    Cells,
    ColumnRequest,
    ColumnRequests,
    ColumnType,
)
from keras_stream.columns.tables.scan import check_columns
from keras_stream.columns.tables.table import Table
from keras_stream.errors import ArgumentError, DataError, warn


def whole_columns(table: Table, wanted: Sequence[Name], as_text: Collection[Name]) -> ListedTable:
    """The first of `wanted` holds the files. A null is empty text.

    In a CSV file, the columns of `as_text` stay text. A cell that does not fit the type of its
    column is given as it is.
    """
    wants = dict.fromkeys(wanted, ColumnRequest())
    check_columns(table, wants)
    reading = _Reading(table, wants, as_text)
    if not reading.row_count:
        raise DataError(f"{table.name} has no rows.")
    for name in wanted:
        kinds = {(form.kind, form.shape) for form in reading.forms[name]}
        if {(TEXT, ()), (NUMBERS, ())} <= kinds:  # Some of its chunks only looked like numbers.
            again = _Reading(table, {name: ColumnRequest(ColumnType(TEXT))}, as_text)
            reading.columns[name], reading.forms[name] = again.columns[name], []
    _refuse_contents(wanted[0], reading.columns[wanted[0]])
    for message in dict.fromkeys(reading.warnings):
        warn(message)
    read = ListedTable(table.name, reading.columns, range(reading.row_count), "row")
    if len(reading.lines) == reading.row_count and len(table.parts) == 1:
        read.lines, read.unit = reading.lines, "line"
    read.has_na_values = table.has_na_values
    read.conventions = table.parts[0].conventions._replace(decimals=settled_marks(reading.decimals))
    for name, forms in reading.forms.items():
        if class_names := _class_names(table, name, forms):
            read.class_names[name] = class_names
        if formats := [form.date for form in forms if form.date is not None]:
            read.date_formats[name] = max(formats)  # It is empty in chunks that needed none.
    return read


class _Reading:
    """One pass over a table."""

    def __init__(self, table: Table, wants: ColumnRequests, as_text: Collection[Name]) -> None:
        self.columns: dict[Name, list[Any]] = {name: [] for name in wants}
        self.forms: dict[Name, list[ColumnType]] = {name: [] for name in wants}
        self.decimals: dict[Name, set[str]] = {name: set() for name in wants}
        self.lines: list[int] = []
        self.warnings: list[str] = []
        self.row_count = 0
        self._name = table.name
        texts = {name: ColumnRequest(ColumnType(TEXT), STRING) for name in wants if name in as_text}
        for part in table.parts:
            own = {**wants, **texts} if part.delimiter else wants
            for count, chunk in part.chunks(own, self.warnings):
                for name, cells in chunk.items():
                    self._add(name, cells)
                lines = chunk[next(iter(wants))].lines
                if lines is not None:
                    self.lines += lines.tolist()
                self.row_count += count

    def _add(self, name: Name, cells: Cells) -> None:
        self.decimals[name].add(cells.decimal)
        if cells.form:
            self.forms[name].append(cells.form)
            if cells.form.kind == BYTES and cells.places is not None and (cells.places >= 0).any():
                raise _holds_contents(name)
        values = _values(cells)
        for row, problem in sorted(cells.problems.items()):
            if problem.value is None:
                place = f"row {self.row_count + row:,} of {self._name}"
                raise DataError(f"In {place}, column {name!r} {problem.text}.")
            values[row] = problem.value
        self.columns[name] += values


def _values(cells: Cells) -> list[Any]:
    form, nulls = cells.form, cells.nulls
    if form is None or form.kind != NUMBERS:
        values = [_without_none(value) for value in cells.values]
    elif cells.sizes is None:
        values = cells.values.tolist()
        nulls = nulls | (cells.values == -1) if form.class_names else nulls
    else:
        ends = cells.sizes.cumsum()[:-1]
        values = list(np.split(np.array(cells.values), ends))
        if cells.gaps is not None:
            for row, gaps in enumerate(np.split(cells.gaps, ends)):
                if gaps.any():
                    values[row] = np.where(gaps, "", values[row].astype(object)).tolist()
    for row in np.flatnonzero(nulls).tolist():
        values[row] = ""
    return values


def _without_none(value: Any) -> Any:
    if isinstance(value, list):
        return ["" if item is None else item for item in value]
    return "" if value is None else value


def _class_names(table: Table, name: Name, forms: list[ColumnType]) -> list[str] | None:
    declared = [form.class_names for form in forms if form.class_names]
    if any(names != declared[0] for names in declared):
        raise DataError(
            f"Column {name!r} has other class names in some files of {table.name} than in others, "
            "so its numbers differ too."
        )
    return declared[0] if declared else None


def _refuse_contents(name: Name, files: list[Any]) -> None:
    if any(isinstance(file, bytes) and b"\0" in file for file in files):
        raise _holds_contents(name)


def _holds_contents(name: Name) -> ArgumentError:
    return ArgumentError(
        f"Column {name!r} holds the files themselves, not their paths. Use TableSequence."
    )
