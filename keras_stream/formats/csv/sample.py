"""The first rows of a CSV file, from which its layout is judged."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from keras_stream.columns.numbers import NO_NUMBER_WORDS
from keras_stream.formats.csv.lines import (
    Splitter,
    is_comment,
    kind_of,
)

TITLE_LINES = 200
_SAMPLE_ROWS, _LEAST_ROWS, _SAMPLE_CELLS = 30, 8, 2000

Kinds = dict[int, str]
"""By place, the columns that hold nothing but numbers, dates or file names."""


class Row(NamedTuple):
    """The cells that start on line `at`, and end before line `end`."""

    cells: list[str]
    at: int
    end: int


def fits(cells: Sequence[str], kinds: Kinds) -> bool:
    """True if some cell is the kind of value that its column holds."""
    return any(kind_of(cell) == kinds.get(place) for place, cell in enumerate(cells))


class RowSample:
    """Cuts the first lines into rows at any delimiter, and says what their columns hold."""

    def __init__(self, lines: list[str], na_values: Collection[str]) -> None:
        self._lines = lines
        self._missing = {"", *NO_NUMBER_WORDS, *na_values}
        self._samples: dict[tuple[Splitter, int], list[Row]] = {}

    def row_at(self, splitter: Splitter, at: int) -> Row:
        """A title may have any text, so broken quotes are no error here."""
        line = self._lines[at]
        own = splitter.literally(line)
        if '"' not in line:
            return Row(own, at, at + 1)
        cells, end = splitter.split(self._lines[at : at + TITLE_LINES], 0)
        if cells is None or splitter.are_rows(self._lines[at : at + end], len(own)):
            return Row(own, at, at + 1)
        return Row(cells, at, at + end)

    def rows(self, splitter: Splitter, start: int = 0) -> list[Row]:
        """A sample of the rows from line `start` on, without comments and empty rows."""
        if (splitter, start) in self._samples:
            return self._samples[splitter, start]
        rows = self._samples[splitter, start] = []
        at, size = start, 0
        while at < len(self._lines) and len(rows) < _SAMPLE_ROWS:
            if is_comment(self._lines[at]):
                at += 1
                continue
            row = self.row_at(splitter, at)
            if any(row.cells):
                rows.append(row)
            at, size = row.end, size + len(row.cells)
            if size > _SAMPLE_CELLS and len(rows) >= _LEAST_ROWS:
                break
        return rows

    def kinds(self, rows: Sequence[Row]) -> Kinds:
        found: dict[int, set[str]] = {}
        for row in rows:
            for place, cell in enumerate(row.cells):
                if cell not in self._missing:
                    found.setdefault(place, set()).add(kind_of(cell))
        return {place: min(own) for place, own in found.items() if len(own) == 1 and min(own)}

    def leading(self, rows: list[Row]) -> tuple[list[Row], Kinds]:
        """The first rows that have words where all later ones have values, and those columns."""
        later = self.kinds(rows[len(rows) * 3 // 4 :])
        count = next((at for at, row in enumerate(rows) if fits(row.cells, later)), 0)
        if not count:
            return [], later
        kinds = self.kinds(rows[count:])
        worded = sum(self.words_over(row, kinds) == len(kinds) for row in rows[:count])
        if not kinds or worded > len(rows) - count:  # Too few values to speak for their columns.
            return [], self.kinds(rows)
        return rows[:count], kinds

    def words_over(self, row: Row, kinds: Kinds) -> int:
        cells = (cell for place, cell in enumerate(row.cells) if place in kinds)
        return sum(cell not in self._missing for cell in cells)


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells. Of two as common, the later one, since titles come first."""
    widths = Counter(len(row.cells) for row in reversed(rows))
    return max(widths, key=widths.__getitem__, default=0)
