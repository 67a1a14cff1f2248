"""What the first lines of a CSV file say about all of it: its delimiter, header and titles."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from keras_stream._util.checks import some_of
from keras_stream.columns.listed.table import Name, loosely
from keras_stream.columns.numbers import is_number, is_plain_integer, marks_shown
from keras_stream.columns.tables.table import check_width
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.formats.csv.lines import (
    FILE,
    NUMBER,
    PADDING,
    SPACE,
    Splitter,
    is_comment,
    kind_of,
    least_width,
)
from keras_stream.formats.csv.sample import TITLE_LINES, Kinds, Row, RowSample, fits, usual_width

_DELIMITERS = ",;\t| "
_DECLARED = re.compile(r'sep=([^"\r\n\0])[\r\n]*')  # A first line that Excel understands.
_TOO_LONG_FOR_CHANCE = 8
_LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "sentiment")


@dataclasses.dataclass
class CsvLayout:
    """How the lines of one file are cut into rows."""

    delimiter: str
    width: int
    body_at: int
    """The number of lines before the first row."""
    header: list[str] | None = None
    """`None` where all columns are given by number."""
    header_line: str = ""
    more_headers: int = 0
    """The number of rows of units or the like that follow the header."""
    kinds: Kinds = dataclasses.field(default_factory=dict)
    has_quotes: bool = True
    """False for a tab-separated file whose quotes are all text."""
    warning: str = ""
    decimal_marks: Collection[str] = ()
    """Those that the first rows show."""


class Head:
    """The first lines of a file. There is a header unless all of `named` are numbers."""

    def __init__(
        self,
        lines: list[str],
        name: str,
        named: Sequence[Name],
        delimiter: str | None,
        na_values: Collection[str] = (),
    ) -> None:
        self._lines, self._name, self._named = lines, repr(name), named
        self._is_guessed = delimiter is None
        # With one column, only the file's name tells which delimiter it would have.
        usual = "\t" if ".tsv" in name.lower() else ""
        self._splitters = list(map(Splitter, dict.fromkeys(delimiter or usual + _DELIMITERS)))
        check_width(self._name, least_width(lines[0], delimiter or _DELIMITERS))
        self._sample = RowSample(lines, na_values)

    def layout(self) -> CsvLayout:
        names = {loosely(column) for column in self._named if isinstance(column, str)}
        if self._named and not names:
            splitter = self._likeliest_splitter()
            layout = self._without_header(splitter)
        else:
            found = self._named_header(names) if names else None
            splitter, header = found or self._first_header()
            layout = self._with_header(splitter, header)
        check_width(self._name, layout.width)
        layout.has_quotes = not self._has_stray_quotes(splitter, layout)
        rows = self._sample.rows(splitter, layout.body_at)
        layout.decimal_marks = marks_shown(
            [row.cells[place] for row in rows if place < len(row.cells)]
            for place, kind in layout.kinds.items()
            if kind == NUMBER
        )
        return layout

    # The delimiter.

    def _likeliest_splitter(self) -> Splitter:
        if self._is_guessed and (found := _DECLARED.fullmatch(self._lines[0])):
            return Splitter(found[1])
        return max(self._splitters, key=self._likelihood)

    def _likelihood(self, splitter: Splitter) -> tuple[float, ...]:
        rows = self._sample.rows(splitter)
        width = usual_width(rows)
        whole = [row for row in rows if len(row.cells) == width]
        kinds = self._sample.kinds(whole[len(whole) // 2 :])
        last = max((column for column in self._named if isinstance(column, int)), default=0)
        is_space = splitter.delimiter == SPACE
        if width < 2:
            return (0,)
        # Names and prose have spaces too, so those part cells only where that gives values.
        if is_space and last == 0 and not self._is_spaced_list(rows, whole, kinds):
            return (-1,)
        has_files = FILE in kinds.values()
        is_wide = width > last and (bool(kinds) or not is_space)
        return (1, is_wide, has_files, not is_space, len(whole), len(kinds) / width, width)

    def _is_spaced_list(self, rows: list[Row], whole: list[Row], kinds: Kinds) -> bool:
        if kinds.get(0) == FILE:
            return True
        if FILE in kinds.values() and self._named:  # Such as "2024 trip.png".
            return False
        is_even = all(row in whole for row in rows[len(rows) // 2 :])
        return is_even and bool(kinds) and (len(kinds) > 1 or '"' in self._lines[whole[0].at])

    def _has_stray_quotes(self, splitter: Splitter, layout: CsvLayout) -> bool:
        """Tab-separated files often have no quoting at all, and a quote that is open shows it."""
        if layout.delimiter != "\t" or '"' in layout.header_line:
            return False
        at = layout.body_at
        while at < len(self._lines):
            if '"' not in self._lines[at]:
                at += 1
                continue
            cells, end = splitter.split(self._lines, at, layout.width)
            if is_comment(self._lines[at]):
                end = at + 1
            elif end > len(self._lines):  # It may close past the lines that we have.
                return splitter.are_rows(self._lines[at:], layout.width)
            elif cells is None or splitter.are_rows(self._lines[at:end], layout.width):
                return True
            at = end
        return False

    # A file with a header.

    def _headings(self) -> Iterator[tuple[Splitter, Row]]:
        """Each line that could be the header, cut at each delimiter, the likeliest first."""
        starts = [at for at, line in enumerate(self._lines[:TITLE_LINES]) if line.strip(PADDING)]
        # Titles have spaces too, and `numpy.savetxt` writes its header as a comment.
        for spaces, commented, at in itertools.product((False, True), (False, True), starts):
            line = self._lines[at]
            if line[0] != "#" if commented else is_comment(line):
                continue
            found = []
            for splitter in self._splitters:
                if (splitter.delimiter == SPACE) == spaces:
                    uncommented = Row(splitter.literally(line.lstrip("# ")), at, at + 1)
                    found.append(
                        (splitter, uncommented if commented else self._sample.row_at(splitter, at))
                    )
            yield from sorted(found, key=lambda pair: -len(pair[1].cells))

    def _named_header(self, names: set[str]) -> tuple[Splitter, Row] | None:
        """The first line with all of the names and rows of its width, or the nearest to that."""
        best, best_score = None, (0, False)
        spelling = functools.cache(loosely)
        tried = set()
        for splitter, row in self._headings():
            shared = len(names.intersection(map(spelling, row.cells)))
            if not shared or shared < best_score[0] or (row.at, *row.cells) in tried:
                continue
            tried.add((row.at, *row.cells))
            width = usual_width(self._sample.rows(splitter, row.end))
            has_rows = width in (0, len(row.cells), len(row.cells) + 1)
            score = (shared, has_rows and not self._is_title(row, 0))
            if score == (len(names), True):
                return splitter, row
            if score > best_score:
                best, best_score = (splitter, row), score
        return best

    def _first_header(self) -> tuple[Splitter, Row]:
        """The header, where no name proves it."""
        splitter = self._likeliest_splitter()
        rows = self._sample.rows(splitter)
        if not rows:
            raise DataError(f"{self._name} has nothing but comments and empty rows.")
        width = usual_width(rows)
        leading, kinds = self._sample.leading(rows)
        for row in leading:
            is_whole = len(row.cells) >= width and self._sample.words_over(row, kinds) == len(kinds)
            if is_whole and not (width > 1 and self._is_title(row, 0)):
                return splitter, row
        header = next((row for row in rows if not self._is_title(row, width)), rows[0])
        if fits(header.cells, kinds) and header.at and self._lines[header.at - 1][0] == "#":
            cells = splitter.literally(self._lines[header.at - 1].lstrip("# "))
            if len(cells) == width:
                return splitter, Row(cells, header.at - 1, header.at)
        return splitter, header

    def _is_title(self, row: Row, width: int) -> bool:
        is_apart = not "".join(self._lines[row.end : row.end + 1]).strip(PADDING)
        is_alone = max(width, len(row.cells)) > 1 and not any(row.cells[1:])
        return is_alone or (is_apart and len(row.cells) < width)

    def _with_header(self, splitter: Splitter, header: Row) -> CsvLayout:
        rows = self._sample.rows(splitter, header.end)
        line, names = self._lines[header.at], header.cells
        if all(is_number(str(column)) for column in self._named):
            self._check_is_header(names)
        if self._has_row_names(splitter, header, rows):
            names = ["", *names]
        leading, kinds = self._sample.leading([row for row in rows if row.cells != header.cells])
        layout = CsvLayout(splitter.delimiter, len(names), header.end, names, line, kinds=kinds)
        if len(kinds) > 1 and 2 * len(leading) < len(rows):
            worded = itertools.takewhile(lambda row: self._sample.words_over(row, kinds), leading)
            layout.more_headers = len(list(worded))
        above = (
            [row for row in self._sample.rows(splitter) if row.at < header.at] if header.at else []
        )
        if above and self._are_samples(above, rows, len(names)):
            layout.body_at, layout.more_headers = above[0].at, 0
        return layout

    def _check_is_header(self, names: list[str]) -> None:
        numbers = list(filter(is_number, names))
        if numbers and not _are_counted(numbers):
            raise ArgumentError(
                f"{self._name} seems to have no header: it starts with {some_of(names)}. Give the "
                "columns by number, from 0. If that is its header, give a column by name."
            )

    def _has_row_names(self, splitter: Splitter, header: Row, rows: list[Row]) -> bool:
        """True if the first column has no name, as R and CelebA write it."""
        if not rows or any(len(row.cells) != len(header.cells) + 1 for row in rows):
            return False
        are_distinct = len({row.cells[0] for row in rows}) == len(rows)
        if not (are_distinct and any(row.cells[-1] for row in rows)):
            return False
        if self._lines[header.at].startswith('"'):
            return len(header.cells) > 1 or self._lines[rows[0].at].startswith('"')
        # Otherwise one cell too many may be a comma or a space within a cell.
        if splitter.delimiter == SPACE:
            kinds = self._sample.kinds(rows)
            return all(kinds.get(place + 1) == NUMBER for place in range(len(header.cells)))
        return splitter.delimiter != "," and len(header.cells) > 1

    def _are_samples(self, above: list[Row], below: list[Row], width: int) -> bool:
        """True if the lines above the header are no titles, because sorting has moved it down."""
        kinds = self._sample.kinds(above + below)
        are_whole = all(len(row.cells) == width and all(row.cells) for row in above)
        return are_whole and width > 1 and (0 in kinds or FILE in kinds.values())

    # A file whose columns are given by number.

    def _without_header(self, splitter: Splitter) -> CsvLayout:
        rows = self._sample.rows(splitter)
        width, last = usual_width(rows), max(map(int, self._named))
        if not rows:
            raise DataError(f"{self._name} has nothing but comments and empty rows.")
        leading, kinds = self._sample.leading(rows)
        layout = CsvLayout(splitter.delimiter, width, 0, kinds=kinds)
        if _DECLARED.fullmatch(self._lines[0]):
            layout.body_at = 1
        for row in leading:
            is_header = self._sample.words_over(row, kinds) == len(kinds)
            if is_header and len(row.cells) == width:
                layout.header_line = self._lines[row.at]
                layout.warning = self._doubt_header(row, kinds)
            if is_header or len(row.cells) < width:
                layout.body_at = row.end
        if _is_pandas_header(rows):
            self._check_no_saved_index(rows[0], last)
            layout.body_at, layout.header_line = rows[0].end, self._lines[rows[0].at]
        elif not layout.body_at and _names_its_labels(rows):
            raise self._unexpected_header(rows[0])
        if splitter.delimiter == SPACE and self._is_guessed:
            self._check_no_word_is_cut([row for row in rows if row.at >= layout.body_at], last)
        return layout

    def _doubt_header(self, row: Row, kinds: Kinds) -> str:
        """One word over one column may also be a stray value."""
        if len(kinds) > 1:
            return ""
        if FILE not in kinds.values():
            raise self._unexpected_header(row)
        return (
            f"Line {row.at + 1} of {self._name} names no file, so it is taken for a header: "
            f"{some_of(row.cells)}. Give the columns by name to confirm that."
        )

    def _unexpected_header(self, row: Row) -> ArgumentError:
        return ArgumentError(
            f"Columns are given by number, but {self._name} seems to have a header: "
            f"{some_of(row.cells)}. Give them by name."
        )

    def _check_no_saved_index(self, header: Row, last: int) -> None:
        """Behind an index, the column that is named 0 is not the first."""
        if not header.cells[0] and str(last) in header.cells:
            raise ArgumentError(
                f"{self._name} starts with an index, and its other columns have numbers for names, "
                f"so {last} could mean two of them. Give the names as text, such as '{last}'."
            )

    def _check_no_word_is_cut(self, rows: list[Row], last: int) -> None:
        pairs = [row.cells[last : last + 2] for row in rows]
        if last and pairs and all(len(pair) == 2 and all(map(_is_word, pair)) for pair in pairs):
            raise DataError(
                f"In {self._name} spaces seem to separate the cells, so of "
                f"{' '.join(pairs[0])!r} only the first word would be read. Put quotes around "
                "cells of several words.",
                Fix("delimiter", '" "', "if each word is a cell"),
            )


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha() and not kind_of(cell)


def _are_counted(cells: Sequence[str]) -> bool:
    """True for names such as 0, 1, 2 or 2023, 2024."""
    if len(cells) < 2 or not all(map(is_plain_integer, cells)):
        return False
    return all(int(left) + 1 == int(right) for left, right in itertools.pairwise(cells))


def _is_pandas_header(rows: list[Row]) -> bool:
    """True if the first row is how pandas names columns that have no names: 0, 1, 2 and so on."""
    first, *others = (row.cells for row in rows)
    has_index = not first[0] and all(cells[0] for cells in others)
    names = first[1:] if has_index else first
    if not (others and names) or names != list(map(str, range(len(names)))):
        return False
    columns = list(zip(*others, strict=False))
    if has_index or any(not any(map(is_plain_integer, cells)) for cells in columns):
        return True
    numbers = [[int(cell) for cell in cells if is_plain_integer(cell)] for cells in columns]
    steps = {later - earlier for earlier, later in itertools.pairwise([0, *numbers[0]])}
    if len(names) < 3 or (len(steps) == 1 and steps != {0}):  # The rows count on from the first.
        return False
    are_unlike = (not min(own) <= name <= max(own) for name, own in enumerate(numbers) if name)
    return len(names) >= _TOO_LONG_FOR_CHANCE or any(are_unlike)


def _names_its_labels(rows: list[Row]) -> bool:
    """True if the first row has a word such as "label", which no other row has in its place."""
    first, *others = (row.cells for row in rows)
    return any(
        cell.lower() in _LABEL_HEADINGS and all(cell not in cells for cells in others)
        for cell in first
    )
