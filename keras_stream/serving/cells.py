"""Reads the cells of a request as a table's scan does."""

import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_stream._util.categories import code_finder
from keras_stream._util.dtypes import STRING
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.dates.parts import part_of, split_part
from keras_stream.columns.dates.reading import NULL_WORDS, Dates, as_text, read_date
from keras_stream.columns.listed.table import Name
from keras_stream.columns.numbers import is_number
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
from keras_stream.columns.tables.python_cells import from_python
from keras_stream.columns.tables.scan import infinity_warning
from keras_stream.errors import DataError
from keras_stream.formats.csv.cells import CELL_PADDING, Spelling, from_text
from keras_stream.serving.inputs import content_of, name_of, naming
from keras_stream.serving.keys import is_null
from keras_stream.serving.text import encodable

_PLAIN = (int, float, bool, type(None))
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?", re.ASCII)


class Dialect(NamedTuple):
    """How the table of the training data spelt its cells."""

    na_values: tuple[str, ...] | None = None
    decimal: str | None = None
    empty_is_null: bool = False
    conventions: Conventions = Conventions()
    trims_text: bool = False
    """True if no text kept the spaces around it, as in a table that lists files."""


def _is_date(value: Any) -> bool:
    if isinstance(value, str):
        return not (
            value.strip() in NULL_WORDS or _PLAIN_NUMBER.fullmatch(value) or value.isdigit()
        )
    return isinstance(value, datetime.date | np.datetime64)


def _has_mark(text: str) -> bool:
    return ("." in text or "," in text) and is_number(text.strip())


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
        self._decimal = dialect.decimal or dialect.conventions.decimals.get(name)
        self._spaced = {text for text in vocabulary or () if text != text.strip(CELL_PADDING)}
        """The categories that had quotes around their spaces."""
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
        return (repr(self._want), self._decimal) if is_single and not self._spaced else self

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
        elif self._form.kind == NUMBERS and (
            warning := infinity_warning(self.name, self._want, cells.values)
        ):
            notices[f"infinite {self.name}"] = warning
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
        value = self._trimmed(value)
        return None if self._dialect.empty_is_null and not value else encodable(value)

    def _trimmed(self, text: str) -> str:
        """A CSV file keeps the spaces around a cell only within quotes, which some cells need."""
        if self._dialect.trims_text:
            return text.strip()
        delimiter = self._dialect.conventions.delimiter
        if not delimiter or text in self._spaced:
            return text
        trimmed = text.strip(CELL_PADDING)
        is_quoted = any(mark in text for mark in (delimiter, '"', "\n", "\r"))
        return text if is_quoted and self._code_of is None else trimmed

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
        usual = self._dialect.conventions.usual_mark
        if _PLAIN_NUMBER.fullmatch(text) and ((self._decimal or usual) == "." or "." not in text):
            return float(text) if "." in text else int(text)
        cast = None if self._want.cast == STRING else self._want.cast
        want = self._want._replace(form=ColumnType(NUMBERS, self._form.dtype), cast=cast)
        spelling = Spelling(usual, self._decimal)
        try:
            cells = from_text(pa.array([encodable(text)]), np.zeros(1, bool), want, spelling)
        except DataError as error:
            return Problem(error.problem)
        if cells.problems and self._decimal and not cells.decimal and _has_mark(text):
            mark = f"the decimal mark {self._decimal!r}"
            return Problem(f"holds {text!r:.80}, but text is read with {mark}, as in training")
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
