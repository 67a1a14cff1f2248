"""Single lines of a CSV file: where their quotes open and close, and what their cells look like.

pyarrow cuts the rows into cells. This is for the first lines of a file, and for the few that must
be rewritten before pyarrow can read them.
"""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from keras_stream.columns.numbers import is_number
from keras_stream.columns.tables.table import MOST_COLUMNS

SPACE = " "
"""As a delimiter, it stands for any run of spaces and tabs."""
PADDING = " \t\r\n\u00a0\ufeff\0\x1a"
"""What is no part of a cell at either end, unless it is within quotes."""
NUMBER, FILE, DATE = "number", "file", "date"
_FILE_NAME = re.compile(r"[^,;|\t]+\.[A-Za-z]\w{1,3}")
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}([ T].*)?")
_LONGEST_VALUE = 1000
_WITHIN_QUOTES = r'(?:[^"]++|"")*+'
_QUOTED = re.compile(rf'"({_WITHIN_QUOTES})"')
_CLOSING = re.compile(rf'{_WITHIN_QUOTES}"')
_UNCLOSED = re.compile(rf'[ \t]*+"{_WITHIN_QUOTES}\Z')
_BLANKS = re.compile(r"[ \t]+")


def kind_of(cell: str) -> str:
    """`NUMBER`, `DATE` or `FILE` for a cell that no header would have, or else empty text."""
    if len(cell) > _LONGEST_VALUE:
        return ""
    if cell.isdigit() or is_number(cell):
        return NUMBER
    if _DATE.fullmatch(cell):
        return DATE
    return FILE if _FILE_NAME.fullmatch(cell) else ""


def least_width(line: str, delimiters: str) -> int:
    """A quick count of the cells of a line, at its commonest delimiter other than a space."""
    bare = _QUOTED.sub("", line, count=MOST_COLUMNS + 1).partition('"')[0]
    return 1 + max((bare.count(mark) for mark in delimiters if mark != SPACE), default=0)


def is_comment(line: str) -> bool:
    """True for a `#` and a space. Any other line with a `#` is a row if it has all its cells."""
    is_count = line.startswith("# of ")  # Such as "# of rooms".
    return line[:1] == "#" and line[1:2] in " \r\n" and not is_count


class Split(NamedTuple):
    """The cells of a row, and the number of the line after it."""

    cells: list[str] | None
    """`None` if a quote is out of place. If it never closes, `end` is past the last line."""
    end: int


class Splitter:
    """Cuts lines at one delimiter."""

    def __init__(self, delimiter: str, has_quotes: bool = True) -> None:
        self.delimiter, self._has_quotes = delimiter, has_quotes
        marks = r" \t" if delimiter == SPACE else re.escape(delimiter)
        pad = "[ \0\x1a\ufeff]*+" if delimiter == "\t" else "[ \t\0\x1a\ufeff]*+"
        gap = r"(?<=[ \t])|[ \t]" if delimiter == SPACE else marks
        # As in `"Weird Al" Yankovic`, quotes that do not wrap the whole cell are text.
        bare = rf'(?:"[^"{marks}\r\n]*+")?(?!")[^{marks}\r\n]*+'
        self._cell = re.compile(
            rf'{pad}(?:"(?P<quoted>{_WITHIN_QUOTES})"{pad}|(?P<bare>{bare}))'
            rf"(?:(?P<last>{pad}[\r\n]*+\Z)|{gap})"
        )

    def literally(self, line: str) -> list[str]:
        """The cells of one line, where a quote counts only if it wraps a whole cell."""
        if self.delimiter == SPACE:
            return self._unwrapped(_BLANKS.split(line.strip(PADDING), MOST_COLUMNS), line)
        cells = line.split(self.delimiter, MOST_COLUMNS)
        return self._unwrapped([cell.strip(PADDING) for cell in cells], line)

    def _unwrapped(self, cells: list[str], line: str) -> list[str]:
        if not (self._has_quotes and '"' in line):
            return cells
        wrapped = zip(map(_QUOTED.fullmatch, cells), cells, strict=True)
        return [found[1].replace('""', '"') if found else cell for found, cell in wrapped]

    def split(self, lines: Sequence[str], at: int, most_cells: int = sys.maxsize) -> Split:
        """The row that starts on line `at`. It takes in more lines only up to `most_cells`."""
        text, position, end = lines[at], 0, at + 1
        if not (self._has_quotes and '"' in text):
            return Split(self.literally(text), end)
        cells: list[str] = []
        while True:
            if found := self._cell.match(text, position):
                quoted, bare, last = found.groups()
                cells.append(bare.strip(PADDING) if quoted is None else quoted.replace('""', '"'))
                if last is not None or len(cells) > MOST_COLUMNS:
                    return Split(cells, end)
                position = found.end()
            elif len(cells) < most_cells and _UNCLOSED.match(text, position):
                closing = _closing_line(lines, end)
                if closing is None:
                    return Split(None, len(lines) + 1)
                text = "".join([text[position:], *lines[end : closing + 1]])
                position, end = 0, closing + 1
            else:
                return Split(None, end)

    def count_values(self, lines: Sequence[str], width: int) -> tuple[int, int]:
        """How much the lines of a quoted cell look like rows of their own.

        That is their count, and the most numbers, dates or file names in one of their columns. Both
        are 0 unless each line has `width` cells.
        """
        rows = []
        for line in lines:
            if line.strip(PADDING):
                rows.append(self.literally(line))
                if len(rows[-1]) != width:
                    return 0, 0
        kinds = Counter(
            (place, kind)
            for cells in rows
            for place, cell in enumerate(cells)
            if (kind := kind_of(cell.strip('"')))
        )
        return len(rows), max(kinds.values(), default=0)

    def are_rows(self, lines: Sequence[str], width: int) -> bool:
        """True if quotes around these lines must be stray ones, since each line is a row."""
        count, values = self.count_values(lines, width)
        if count < 2:
            return False
        # Prose has commas by chance, but no tabs.
        is_tabular = self.delimiter == "\t" and width > 1 and (count > 2 or not values)
        return is_tabular or 2 * values > count


def _closing_line(lines: Sequence[str], start: int) -> int | None:
    for at in range(start, len(lines)):
        if '"' in lines[at] and _CLOSING.match(lines[at]):
            return at
    return None
