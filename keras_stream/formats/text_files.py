"""What CSV and JSON files share, and the reader of CSV files."""

import codecs
import contextlib
import functools
import io
import itertools
import os
from collections.abc import Iterator
from typing import TextIO

import numpy as np
import pyarrow.compute as pc

from keras_stream._util.checks import in_bytes
from keras_stream._util.contents import stand_in
from keras_stream._util.dtypes import STRING
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.dates.parts import split_part
from keras_stream.columns.listed.table import Header, Name
from keras_stream.columns.numbers import usual_mark
from keras_stream.columns.tables.cells import Cells, ColumnRequest, ColumnRequests, Problem
from keras_stream.columns.tables.table import LONGEST_ROW, Chunk, ReadOptions, TablePart
from keras_stream.errors import DataError, Fix, located
from keras_stream.formats.csv.cells import Spelling, from_text
from keras_stream.formats.csv.layout import CsvLayout, Head
from keras_stream.formats.csv.lines import PADDING
from keras_stream.formats.csv.rows import CsvRowReader, CsvRows
from keras_stream.storage.compression import decompressed
from keras_stream.storage.local import Storage
from keras_stream.storage.text import decoding, find_encoding, read_head

_HEAD_LINES, _LEAST_HEAD_LINES, _HEAD_CHARACTERS = 1000, 20, 1 << 18
_WORKBOOKS = {
    b"PK\3\4": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
}

Marks = dict[int | None, str]
"""Decimal marks, by the place of their column."""


class TextFile(TablePart):
    """A file that is read from start to end. It may be compressed."""

    def __init__(self, name: str, storage: Storage, options: ReadOptions, is_shard: bool) -> None:
        """One of several shards may be empty."""
        self.name, self._storage, self._options, self._is_shard = name, storage, options, is_shard
        self._codec: str | None = None
        self._warnings: list[str] = []

    @contextlib.contextmanager
    def _open(self, warnings: list[str]) -> Iterator[TextIO]:
        with located(f"Could not read {self.name!r}: ", DataError):
            opened = self._storage.open(self.name)
        with opened as file:
            content = decompressed(file, self.name)
            if self._codec is None:  # A file is opened several times, and detection is slow.
                self._check_start(head := read_head(content), is_plain=content is file)
                self._codec = self._find_codec(head)
            warnings += self._warnings
            with (
                decoding(self.name, self._codec),
                io.TextIOWrapper(content, self._codec, newline="") as text,
            ):
                yield text

    @property
    def conventions(self) -> Conventions:
        return Conventions(encoding=self._codec or "")

    def _find_codec(self, head: bytes) -> str:
        """The code page of the earlier table is likelier than a new guess at one."""
        guesses: list[str] = []
        codec = find_encoding(head, self.name, self._options.encoding, guesses.append)
        earlier = self._options.earlier.encoding if self._options.earlier else ""
        if guesses and earlier and not earlier.startswith("utf"):
            with contextlib.suppress(UnicodeError):
                codecs.getincrementaldecoder(earlier)().decode(head)
                return earlier
        self._warnings += guesses
        return codec

    def _check_length(self, line: str, number: int) -> None:
        if len(line) >= LONGEST_ROW:
            raise DataError(
                f"Line {number:,} of {self.name!r} is past the limit of {in_bytes(LONGEST_ROW)} "
                "for one row. Save each row on a line of its own."
            )

    def _check_start(self, start: bytes, is_plain: bool) -> None:
        if self._is_shard and not start:
            # Spark and Hadoop write such files. Elsewhere it may be a download that failed.
            if is_plain and not os.path.basename(self.name).startswith("part-"):
                self._warnings.append(f"{self.name!r} is empty (0 bytes), so it gives no rows.")
        elif what := stand_in(start):
            raise DataError(f"{self.name!r} is {what}.")
        for magic, kind in _WORKBOOKS.items():
            if start.startswith(magic):
                raise DataError(f"{self.name!r} is {kind}. Save it as CSV, or pass a DataFrame.")


class CsvFile(TextFile):
    """A file of cells between delimiters. Its first lines tell its layout."""

    @functools.cached_property
    def _layout(self) -> CsvLayout | None:
        """`None` for an empty shard."""
        lines: list[str] = []
        size = 0
        with self._open([]) as text:
            for line in itertools.islice(iter(lambda: text.readline(LONGEST_ROW), ""), _HEAD_LINES):
                self._check_length(line, len(lines) + 1)
                lines.append(line)
                size += len(line)
                if size > (_HEAD_CHARACTERS if len(lines) >= _LEAST_HEAD_LINES else LONGEST_ROW):
                    break
        if any(line.strip(PADDING) for line in lines):
            options = self._options
            na_values = options.na_values or ()
            named = [column for name in options.named for column in _may_mean(name)]
            return Head(lines, self.name, named, options.delimiter, na_values).layout()
        if self._is_shard:
            return None
        raise DataError(f"{self.name!r} is empty.")

    @functools.cached_property
    def _header(self) -> Header:
        return Header((self._layout and self._layout.header) or [], repr(self.name))

    @functools.cached_property
    def conventions(self) -> Conventions:
        layout, earlier = self._layout, self._options.earlier
        delimiter = layout.delimiter if layout else ","
        before = earlier.usual_mark if earlier and earlier.delimiter == delimiter else None
        mark = usual_mark(delimiter, layout.decimal_marks if layout else (), before)
        return Conventions(delimiter, encoding=self._codec or "", usual_mark=mark)

    def columns(self) -> list[Name]:
        if (layout := self._layout) is None:
            return []
        return list(range(layout.width) if layout.header is None else filter(None, layout.header))

    def name_at(self, number: int) -> Name | None:
        if self._layout is None or number >= self._layout.width:
            return None
        header = self._layout.header
        is_named = header and header[number] and self._header.count(header[number]) == 1
        return header[number] if header and is_named else number

    def has(self, column: Name) -> bool:
        return self._layout is not None and self._place(column, self._layout) is not None

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        layout = self._layout
        with self._open(warnings) as text:
            if layout is None:
                return
            if layout.warning:
                warnings.append(layout.warning)
            places = {name: self._place(name, layout) for name in wants}
            used = sorted({place for place in places.values() if place is not None})
            reader = CsvRowReader(self.name, layout, self._keeps_empty_rows(layout), warnings)
            earlier = self._earlier_marks(layout)
            so_far: Marks = {}
            for rows in reader.read(text, used):
                cells = self._chunk(rows, wants, places, earlier | so_far)
                if _column_with_other_mark(cells, places, earlier) is not None:
                    earlier = {}  # One column has shown that the file is in another format.
                    cells = self._chunk(rows, wants, places, so_far)
                if (name := _column_with_other_mark(cells, places, so_far)) is not None:
                    with self.naming(name):
                        raise _two_marks(cells[name].decimal, rows)
                so_far |= {places[name]: own.decimal for name, own in cells.items() if own.decimal}
                yield len(rows.lines), cells

    def _earlier_marks(self, layout: CsvLayout) -> Marks:
        """A comma or semicolon that the earlier table lacked is a sign of another format."""
        if (earlier := self._options.earlier) is None:
            return {}
        if layout.width > 1 and layout.delimiter in {",", ";"} - {earlier.delimiter}:
            return {}
        return {self._place(name, layout): mark for name, mark in earlier.decimals.items()}

    def _chunk(
        self, rows: CsvRows, wants: ColumnRequests, places: dict[Name, int | None], marks: Marks
    ) -> dict[Name, Cells]:
        cells, usual = {}, self.conventions.usual_mark
        for name, want in wants.items():
            spelling = Spelling(usual, self._options.decimal, marks.get(places[name], ""))
            with self.naming(name):
                cells[name] = _cells(rows, places[name], want, spelling)
                if cells[name].decimal == "," and not (want.form or want.cast):
                    self._check_is_no_list()
            cells[name].lines = rows.lines
        return cells

    def _check_is_no_list(self) -> None:
        """Refuse `4,11` as a number where both the delimiter and other columns say otherwise."""
        has_points = self._layout is not None and "." in self._layout.decimal_marks
        if has_points and self.conventions.usual_mark == "." and not self._options.decimal:
            raise DataError(
                "may hold lists or numbers with a decimal comma, while other columns have decimal "
                "points",
                Fix("label_separator", '","', "for lists of labels"),
                Fix("cast", purpose='with "string" or "float32" for it'),
                Fix("decimal", '","', "if you read none of those columns"),
            )

    def _place(self, name: Name, layout: CsvLayout) -> int | None:
        if isinstance(name, int):
            return name if name < layout.width else None
        return self._header.place_of(name)

    def _keeps_empty_rows(self, layout: CsvLayout) -> bool:
        if self._options.lists_files:
            return False
        # With one column, a blank line is how an empty cell is saved.
        return layout.width == 1 or not self._options.skip_empty_rows


def _column_with_other_mark(
    cells: dict[Name, Cells], places: dict[Name, int | None], marks: Marks
) -> Name | None:
    for name, own in cells.items():
        if own.decimal and own.decimal != marks.get(places[name], own.decimal):
            return name
    return None


def _two_marks(later: str, rows: CsvRows) -> DataError:
    first = "," if later == "." else "."
    return DataError(
        f"must keep to one decimal mark, but has {later!r} in lines {rows.lines[0]:,} to "
        f"{rows.lines[-1]:,}, and was read with {first!r} before them",
        Fix("decimal", '"."'),
        Fix("decimal", '","'),
    )


def _may_mean(name: Name) -> list[Name]:
    """The columns of the file that a name may need. `date.month` may be one, or a part of one."""
    if (split := split_part(name)) is None:
        return [name]
    return [int(split[0])] if split[0].isdecimal() else [name, split[0]]


def _cells(rows: CsvRows, place: int | None, want: ColumnRequest, spelling: Spelling) -> Cells:
    """One column. Rows that seem to be no samples are bad ones, and have no say in its type."""
    if place is None:
        return Cells.absent(len(rows.lines))
    column = rows.columns[place]
    if not rows.strays or want.cast == STRING:
        return from_text(column, rows.are_exact, want, spelling)
    are_strays = np.isin(np.arange(len(column)), list(rows.strays))
    cells = from_text(pc.if_else(are_strays, "", column), rows.are_exact, want, spelling)
    for row, what in rows.strays.items():
        text = column[row].as_py()
        cells.problems[row] = Problem(f"holds {text!r:.80}, as part of {what}", value=text)
    return cells
