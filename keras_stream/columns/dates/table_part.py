"""Gives a table of any format the parts of its dates as columns, such as `date.month`."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Array
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.dates.parts import PART_DTYPE, part_of, split_part
from keras_stream.columns.dates.patterns import DAY_FIRST, DateFormat, format_for
from keras_stream.columns.dates.reading import (
    GIVE_FORMAT,
    NULL_WORDS,
    UnknownOrderError,
    as_text,
    find_order,
    no_date,
    read_dates,
)
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import (
    NUMBERS,
    TEXT,
    Cells,
    ColumnRequest,
    ColumnRequests,
    ColumnType,
    Problem,
)
from keras_stream.columns.tables.table import Chunk, TablePart
from keras_stream.errors import DataError

_FIXED_ZONE = re.compile(r"([-+])(\d\d):?(\d\d)")


def with_date_parts(parts: Sequence[TablePart], date_format: DateFormat) -> list[TablePart]:
    columns = _DateColumns(parts, date_format)
    return [_WithDateParts(part, columns) for part in parts]


def _as_stored(part: TablePart) -> ColumnRequest:
    """In a CSV file, 2024.10 and 010224 would lose digits as numbers."""
    return ColumnRequest(ColumnType(TEXT), STRING) if part.delimiter else ColumnRequest()


class _DateColumns:
    """What holds for a column of dates in all files of a table."""

    def __init__(self, parts: Sequence[TablePart], date_format: DateFormat) -> None:
        self._parts, self.given = parts, date_format
        self._are_single: dict[Name, bool] = {}
        self._orders: dict[Name, str] = {}

    def named_by(self, name: Name) -> Name | None:
        """The column of which a name may mean a part. A column with that very name comes first."""
        if (split := split_part(name)) is None:
            return None
        first = self._parts[0]
        if name in first.known_columns or (first.delimiter and first.has(name)):
            return None
        column = split[0]
        known: list[Name] = [column, int(column)] if column.isdecimal() else [column]
        return next((own for own in known if any(part.has(own) for part in self._parts)), None)

    def has_single_values(self, column: Name) -> bool:
        """False for records, in which `month` is a field, and for lists and files."""
        if column not in self._are_single:
            with contextlib.closing(self._cells(column)) as chunks:  # type: ignore[type-var]
                form = next((cells.form for cells in chunks if cells.form), ColumnType(TEXT))
            self._are_single[column] = form.kind in (NUMBERS, TEXT) and not form.shape
        return self._are_single[column]

    def order(self, column: Name) -> str:
        if column not in self._orders:
            with contextlib.closing(self._cells(column)) as chunks:  # type: ignore[type-var]
                texts = (_texts(cells) for cells in chunks if cells.zone is None)
                self._orders[column] = find_order(texts)
        return self._orders[column]

    def _cells(self, column: Name) -> Iterator[Cells]:
        for part in self._parts:
            chunks = part.chunks({column: _as_stored(part)}, [])
            with contextlib.closing(chunks):  # type: ignore[type-var]
                yield from (chunk[column] for _, chunk in chunks)


class _WithDateParts(TablePart):
    """A part in which a name such as `date.month` is a column of numbers."""

    def __init__(self, part: TablePart, dates: _DateColumns) -> None:
        self.stored, self._dates = part, dates
        self.name, self.knows_all_columns = part.name, part.knows_all_columns

    @property
    def conventions(self) -> Conventions:
        return self.stored.conventions

    def columns(self) -> list[Name]:
        return self.stored.columns()

    def name_at(self, number: int) -> Name | None:
        return self.stored.name_at(number)

    def has(self, column: Name) -> bool:
        if self.stored.has(column):
            return True
        whole = self._dates.named_by(column)
        return whole is not None and self.stored.has(whole)

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        own = dict(wants)
        derived: dict[Name, dict[Name, ColumnRequest]] = {}
        for name in wants:
            column = self._dates.named_by(name)
            if column is not None and self._dates.has_single_values(column):
                derived.setdefault(column, {})[name] = own.pop(name)
                own.setdefault(column, _as_stored(self.stored))
        chunks = self.stored.chunks(own, warnings)
        with contextlib.closing(chunks):  # type: ignore[type-var]
            for count, chunk in chunks:
                for column, parts in derived.items():
                    with self.naming(column):
                        chunk |= self._parts_of(column, chunk[column], parts)
                yield count, {name: chunk[name] for name in wants} if derived else chunk

    def _parts_of(self, column: Name, cells: Cells, wants: ColumnRequests) -> dict[Name, Cells]:
        forms = [want.form for want in wants.values() if want.form]
        date_format = format_for(self._dates.given, column)
        date_format = date_format or next((form.date for form in forms if form.date), "")
        problems = {row: own for row, own in cells.problems.items() if own.value is None}
        if cells.zone is not None:
            dates = _on_own_clock(cells)
        else:
            texts = _texts(cells)
            try:
                dates = read_dates(texts, date_format).local
            except UnknownOrderError:
                date_format = self._dates.order(column)
                dates = read_dates(texts, date_format or DAY_FIRST).local
            for row in np.flatnonzero(np.isnat(dates)).tolist():
                if (text := texts[row]) is not None and text.strip() not in NULL_WORDS:
                    problems[row] = Problem(no_date(text, date_format), GIVE_FORMAT.argument)
        nulls = np.isnat(dates)
        if nulls.all() and not problems:
            return {name: Cells.absent(len(cells)) for name in wants}
        if nulls.all() and not forms:  # To skip these rows would leave none.
            raise DataError(next(iter(problems.values())).text, GIVE_FORMAT)
        nulls[list(problems)] = False
        form = ColumnType(NUMBERS, PART_DTYPE, date=date_format)
        return {
            name: Cells(
                form,
                part_of(dates, str(name).rpartition(".")[2]),
                nulls.copy(),
                problems=dict(problems),
                lines=cells.lines,
            )
            for name in wants
        }


def _texts(cells: Cells) -> list[str | None]:
    """The text of each cell, also of those that do not fit the type of their neighbours."""
    texts: list[str | None]
    if cells.form is None or cells.form.shape or cells.form.kind not in (NUMBERS, TEXT):
        texts = [None if is_null else f"{cells.form or 'lists'}" for is_null in cells.nulls]
    elif cells.form.kind == TEXT:
        texts = list(cells.values)
    else:
        distinct, places = np.unique(cells.values, return_inverse=True)
        spelt = np.array([*map(as_text, distinct.tolist()), None], object)
        texts = spelt[np.where(cells.nulls, -1, places)].tolist()
    for row, problem in cells.problems.items():
        texts[row] = None if problem.value is None else as_text(problem.value)
    return texts


def _on_own_clock(cells: Cells) -> Array:
    """Typed dates as the clock of their time zone shows them, which is how they are written."""
    import pyarrow as pa  # Most workers need no Arrow.
    import pyarrow.compute as pc

    assert cells.form is not None
    dates: Array = cells.values.astype(f"datetime64[{cells.form.unit}]")
    if fixed := _FIXED_ZONE.fullmatch(cells.zone or ""):
        dates += np.timedelta64(int(f"{fixed[1]}1") * (int(fixed[2]) * 60 + int(fixed[3])), "m")
    elif cells.zone not in ("", "UTC"):
        zoned = pa.array(cells.values, pa.timestamp(cells.form.unit, cells.zone))
        dates = pc.local_timestamp(zoned).to_numpy()
    return np.where(cells.nulls, np.datetime64("NaT"), dates)
