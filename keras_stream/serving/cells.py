"""Finds the cells in the rows of a request, and reads them as a table's scan does."""

import datetime
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_stream._util.categories import code_finder
from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING
from keras_stream.columns.dates.parts import part_of, split_part
from keras_stream.columns.dates.reading import NULL_WORDS, Dates, as_text, read_date
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import (
    BYTES,
    NUMBERS,
    TEXT,
    Cells,
    ColumnRequest,
    ColumnType,
    Problem,
)
from keras_stream.columns.tables.conform import coded, conform
from keras_stream.columns.tables.nulls import mark_nulls
from keras_stream.columns.tables.python_cells import field_of, from_python
from keras_stream.columns.tables.table import root_of
from keras_stream.errors import DataError
from keras_stream.formats.csv.cells import Spelling, from_text
from keras_stream.serving.inputs import content_of, is_file_cell, name_of, naming, wrong_kind
from keras_stream.serving.text import encodable

_ABSENT = object()
_PLAIN = (int, float, bool, type(None))
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?", re.ASCII)


class Dialect(NamedTuple):
    """How the table of the training data spelt its cells."""

    na_values: tuple[str, ...] | None = None
    decimal: str | None = None
    empty_is_null: bool = False


def rows_of_frame(rows: Any) -> Iterable[Any]:
    """The rows of a DataFrame as dicts. Anything else stays as it is."""
    if hasattr(rows, "to_dicts"):
        return list(rows.to_dicts())
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        return list(rows.to_dict("records"))
    unchanged: Iterable[Any] = rows
    return unchanged


def as_row(request: Any, columns: Collection[Name]) -> Mapping[Any, Any]:
    """A request as a row. The value of a lone column needs no dict around it."""
    if hasattr(request, "iloc") and not hasattr(request, "columns"):
        request = request.to_dict()
    is_file = is_file_cell(request) and request.keys().isdisjoint(columns)
    if isinstance(request, Mapping) and not is_file:
        return request
    if len(columns) == 1:
        return dict.fromkeys(columns, request)
    raise wrong_kind(request, f"a dict with {some_of(columns)}")


def _letters(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def _find(row: Mapping[Any, Any], column: Name) -> Any:
    """JSON has no numbers as keys, and the name of a WebDataset member may have alternatives."""
    for name in (column, str(column), *str(column).split(";")):
        if root_of(name, row) is not None:
            return field_of(row, name)
    return _ABSENT


def values_in(row: Mapping[Any, Any], columns: Collection[Name]) -> list[Any]:
    """The value of each column, or `None`. No default may hide a key that is misspelt."""
    values = [row[column] if column in row else _find(row, column) for column in columns]
    absent = [column for column, value in zip(columns, values, strict=True) if value is _ABSENT]
    if not absent:
        return values
    if len(absent) == len(columns):
        raise DataError(f"it has none of the keys {some_of(columns)}, but {some_of(row)}.")
    others = {_letters(key): key for key in row if key not in columns}
    for column in absent:
        if (key := others.get(_letters(column))) is not None:
            raise DataError(f"it has the key {key!r}, but the column is spelt {column!r}.")
    return [None if value is _ABSENT else value for value in values]


def is_null(value: Any) -> bool:
    """True for `None`, and for what pandas has in its place."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, float) and value != value


def _is_date(value: Any) -> bool:
    if isinstance(value, str):
        return not (
            value.strip() in NULL_WORDS or _PLAIN_NUMBER.fullmatch(value) or value.isdigit()
        )
    return isinstance(value, datetime.date | np.datetime64)


def _read_date(value: Any, date_format: str) -> Dates | Problem:
    # Moments in two time zones are equal, though their clocks differ, so only text is remembered.
    read = _read_text_date if isinstance(value, str) else read_date
    try:
        return read(value, date_format)
    except DataError as error:
        return Problem(error.problem.rstrip("."))


@functools.lru_cache(maxsize=1024)  # Each part of a date asks for it.
def _read_text_date(text: str, date_format: str) -> Dates:
    return read_date(encodable(text), date_format)


class ColumnReader:
    """Makes one column of a request's values, in the form that `Rows` gives."""

    def __init__(
        self, name: Name, want: ColumnRequest, dialect: Dialect, vocabulary: list[str] | None
    ) -> None:
        assert want.form is not None
        self.name, self._form, self._dialect = name, want.form, dialect
        self._want = want._replace(na_values=dialect.na_values)
        self.key, self._date_part = name, ""
        """The key of a row that has its value. That of `date.month` is `date`."""
        if self._form.date is not None and (split := split_part(name)):
            column, self._date_part = split
            self.key = int(column) if column.isdecimal() else column
        self._code_of = None if vocabulary is None else code_finder(vocabulary)
        self._unknown = len(vocabulary or ())
        self.stored = self._form
        """The form of what it gives."""
        if vocabulary is not None or self._form.kind == NUMBERS:
            dtype = (want.cast or self._form.dtype) if vocabulary is None else "int32"
            self.stored = self._form._replace(kind=NUMBERS, dtype=dtype)

    @property
    def rule(self) -> object:
        """It is equal for columns whose cells can be checked together, which is far quicker."""
        is_single = self._form.kind != BYTES and not (self._form.shape or self._date_part)
        return repr(self._want) if is_single else self

    def read(self, values: Sequence[Any], names: Sequence[str], notices: dict[str, str]) -> Any:
        """`names` are what messages call the rows."""
        if self._form.kind == BYTES:
            return self._files(values, names)
        if self._date_part:
            values = list(map(self._part_of_date, values))
        cells = self.conformed(values)
        for row, problem in sorted(cells.problems.items()):
            text = problem.text.replace("other rows hold", "the training data holds")
            raise self._error(names[row], text)
        return self.of_cells(cells, names, notices)

    def conformed(self, values: Sequence[Any]) -> Cells:
        cells = from_python(list(map(self._plain, values)), self._want)
        return conform(mark_nulls(cells, self._want), self._want)

    def of_cells(self, cells: Cells, names: Sequence[str], notices: dict[str, str]) -> Any:
        if self._code_of is not None:
            cells = self._coded(cells, notices)
        return self._by_row(cells, names)

    def _error(self, name: str, problem: str) -> DataError:
        return DataError(f"Could not read {name}: column {self.name!r} {problem}.")

    def _plain(self, value: Any) -> Any:
        """A value as the training data would have had it."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return value.item()
        if is_null(value):
            return None
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, list | tuple) and self._form.shape:
            if self._form.kind == TEXT and self._code_of is not None:
                value = [str(item) if type(item) is int else item for item in value]
            return list(map(self._plain, value))
        if self._form.unit and _is_date(value):
            date = _read_date(value, "")
            unit = f"datetime64[{self._form.unit}]"
            return date if isinstance(date, Problem) else int(date.utc.astype(unit).view("i8")[0])
        if not isinstance(value, str):
            return value
        if self._form.kind == NUMBERS:
            return self._number(value)
        return None if self._dialect.empty_is_null and not value else encodable(value)

    def _part_of_date(self, value: Any) -> Any:
        if is_null(value) or (text := as_text(value).strip()) in NULL_WORDS:
            return None
        if text in (self._dialect.na_values or ()):
            return None
        if not isinstance(value, str | int | float | datetime.date | np.generic | bytes):
            return Problem(f"holds {value!r:.80}, which is no date")
        date = _read_date(value, self._form.date or "")
        return date if isinstance(date, Problem) else int(part_of(date.local, self._date_part)[0])

    def _number(self, text: str) -> Any:
        """A number that is spelt as in a CSV file, a null, or the problem with it."""
        if self._dialect.decimal != "," and _PLAIN_NUMBER.fullmatch(text):
            return float(text) if "." in text else int(text)
        cast = None if self._want.cast == STRING else self._want.cast
        want = self._want._replace(form=ColumnType(NUMBERS, self._form.dtype), cast=cast)
        spelling = Spelling(",", self._dialect.decimal)
        try:
            cells = from_text(pa.array([encodable(text)]), np.zeros(1, bool), want, spelling)
        except DataError as error:
            return Problem(error.problem)
        if cells.problems:
            return cells.problems[0]
        return None if cells.nulls[0] else cells.values[0].item()

    def _coded(self, cells: Cells, notices: dict[str, str]) -> Cells:
        assert self._code_of is not None
        texts, places = cells.values, slice(None)
        if self._form.kind != TEXT or self._form.shape:
            texts = {}
            cells = coded(cells, texts)
            places = cells.values
        codes = list(map(self._code_of, texts))
        if self._unknown in codes:  # Without the value, so that Python shows it only once.
            notices[f"unknown {self.name}"] = (
                f"Column {self.name!r} has a value that its vocabulary lacks. Such values get the "
                "code after its last."
            )
        cells.values = np.array(codes, np.int32)[places]
        return cells

    def _by_row(self, cells: Cells, names: Sequence[str]) -> Any:
        shape = self.stored.shape
        if self.stored.kind == TEXT:
            return self._stacked([np.array(value, object) for value in cells.values], names)
        if not shape:
            return cells.values
        assert cells.sizes is not None
        return self._stacked(np.split(cells.values, cells.sizes.cumsum()[:-1]), names)

    def _stacked(self, rows: list[Any], names: Sequence[str]) -> Any:
        """One array, or a list of them where their lengths may differ."""
        shape = self.stored.shape
        if shape[:1] == (None,):
            return rows
        for row, name in zip(rows, names, strict=True):
            if row.shape[:1] != shape[:1]:
                raise self._error(name, f"has {len(row):,} items, but needs {shape[0]:,}")
        return np.stack(rows)

    def _files(self, values: Sequence[Any], names: Sequence[str]) -> Any:
        rows = []
        for value, name in zip(values, names, strict=True):
            value = self._want.default if is_null(value) else value
            if value is None:
                raise self._error(name, "is null or absent")
            files = np.array(value if self._form.shape else None, object)
            if files.ndim != len(self._form.shape):
                raise self._error(name, f"must be a list of files with shape {self._form.shape}")
            with naming(f"column {self.name!r} of {name}"):
                for place, file in np.ndenumerate(files):
                    file = file if place else value
                    is_text = isinstance(file, str) and not self._form.media
                    files[place] = encodable(file).encode() if is_text else content_of(file)
            rows.append(files)
        return self._stacked(rows, names)


def read_alike(
    readers: Sequence[ColumnReader],
    values: Mapping[Name, Sequence[Any]],
    names: Sequence[str],
    notices: dict[str, str],
) -> dict[Name, Any]:
    """Read columns that have one `rule`. Where a cell is bad, its own column says so."""
    if len(readers) > 1:
        cells = readers[0].conformed([value for own in readers for value in values[own.key]])
        if not cells.problems:
            starts = range(0, len(cells), len(names))
            spans = (slice(start, start + len(names)) for start in starts)
            each = (Cells(cells.form, cells.values[span], cells.nulls[span]) for span in spans)
            pairs = zip(readers, each, strict=True)
            return {own.name: own.of_cells(part, names, notices) for own, part in pairs}
    return {own.name: own.read(values[own.key], names, notices) for own in readers}


def names_of(requests: Sequence[Any]) -> list[str]:
    return [name_of(request, number) for number, request in enumerate(requests)]
