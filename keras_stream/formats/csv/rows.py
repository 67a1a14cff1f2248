"""The rows of a CSV file, a block of lines at a time, as pyarrow cuts them into cells."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_stream._util.checks import counted, in_bytes
from keras_stream._util.trees import Array
from keras_stream.columns.numbers import is_number
from keras_stream.columns.tables.table import LONGEST_ROW
from keras_stream.errors import DataError, Fix
from keras_stream.formats.csv.blocks import LineBlock, cut_at
from keras_stream.formats.csv.layout import CsvLayout
from keras_stream.formats.csv.lines import PADDING, SPACE, Splitter, is_comment, kind_of
from keras_stream.formats.csv.sample import fits

BLOCK_CHARACTERS = 8 << 20
_UNIT_SEPARATOR = "\x1f"
_LINES_THAT_TELL = 20
_TOTAL = re.compile(r"(Grand [Tt]otal|Totals?|TOTALS?|Sum|SUM):?")
_HOW_TO_QUOTE = 'Write a quote in a cell as "", and put quotes around that cell.'


class CsvRows(NamedTuple):
    """Some neighbouring rows."""

    columns: dict[int, Any]
    """An Arrow array of text for each wanted place."""
    lines: Array
    """The line on which each row starts, counted from 1."""
    are_exact: Array
    """The rows whose cells have no padding left, so that any spaces were within quotes."""
    strays: dict[int, str]
    """The rows that seem to be no samples, and what each is."""


class CsvRowReader:
    """Reads the rows of one file.

    A line that is plain CSV goes to pyarrow as it is. Comments and blank lines are taken out, and
    the other lines are rewritten as plain CSV first.
    """

    def __init__(
        self, name: str, layout: CsvLayout, keeps_empty_rows: bool, warnings: list[str]
    ) -> None:
        self._name, self._layout, self._warnings = repr(name), layout, warnings
        self._keeps_empty_rows = keeps_empty_rows
        self._splitter = Splitter(layout.delimiter, layout.has_quotes)
        self._has_warned = self._has_hash_rows = False
        # pyarrow takes one ASCII character, and knows no runs of it.
        self._is_native = layout.delimiter != SPACE and layout.delimiter.isascii()
        self._delimiter = layout.delimiter if self._is_native else _UNIT_SEPARATOR

    def read(self, text: TextIO, places: list[int]) -> Iterator[CsvRows]:
        for _ in itertools.islice(text, self._layout.body_at):
            pass
        waiting, number = "", self._layout.body_at + 1
        headers = self._layout.more_headers
        while True:
            size = max(BLOCK_CHARACTERS, len(waiting))
            more = text.read(size)
            is_last = len(more) < size
            rest = text.readline(LONGEST_ROW)
            if max(len(waiting), len(rest)) >= LONGEST_ROW:
                raise DataError(
                    f"A row at or after line {number} of {self._name} is past the limit of "
                    f"{in_bytes(LONGEST_ROW)}, or has a quote that never closes."
                )
            content = waiting + more + rest
            if not content.endswith(("\n", "\r")):
                content += "\n"
            block = LineBlock(content, number, is_last)
            rows = self._rows(block, places)
            if rows is not None:
                rows.strays.update(
                    dict.fromkeys(range(min(headers, len(rows.lines))), "a second header")
                )
                if is_last and self._ends_in_totals(block):
                    rows.strays[len(rows.lines) - 1] = "a last row of totals"
                yield rows
                headers = 0
            if is_last:
                return
            waiting = block.content[block.offsets[block.end] :].decode()
            number = int(block.numbers[block.end])

    def _ends_in_totals(self, block: LineBlock) -> bool:
        last = block.lines[np.flatnonzero(block.are_kept)[-1]].as_py()
        first, *others = list(filter(None, self._splitter.literally(last))) or [""]
        return bool(_TOTAL.fullmatch(first) and others) and all(map(is_number, others))

    def _rows(self, block: LineBlock, places: list[int]) -> CsvRows | None:
        are_odd = self._odd_lines(block)
        with contextlib.suppress(pa.ArrowInvalid):
            self._sort_lines(block, are_odd)
            return self._parse(block, places)
        # Some row has another number of cells. Counting them in every block would cost time.
        delimiters = pc.count_substring(self._for_pyarrow(block.lines), self._delimiter)
        are_odd |= (np.asarray(delimiters) != self._layout.width - 1) | (block.quote_counts > 0)
        self._sort_lines(block, are_odd)
        return self._parse(block, places)

    def _odd_lines(self, block: LineBlock) -> Array:
        """The lines that pyarrow might read wrongly."""
        are_odd = np.zeros(len(block.lines), bool)
        if self._layout.has_quotes and block.quote_counts.any():
            if self._is_native and (block.quote_counts % 2).any():
                are_odd = self._join_rows(block)
            else:
                are_odd = self._are_misquoted(block.lines, block.quote_counts)
            are_odd |= np.asarray(pc.starts_with(block.lines, '""'))  # It may be an empty row.
        are_odd |= np.asarray(pc.starts_with(block.lines, "#"))
        return are_odd

    def _are_misquoted(self, lines: Any, quote_counts: Array) -> Array:
        found: Array = quote_counts > 0
        if self._is_native and found.any():
            quoted = lines if found.all() else lines.filter(found)
            are_plain = pc.match_substring_regex(quoted, _plain_row(self._delimiter))
            found[found.copy()] = ~np.asarray(are_plain)
        return found

    def _join_rows(self, block: LineBlock) -> Array:
        """Join the lines of each row, as far as all quotes are in place, and give the odd lines."""
        quotes_before = np.append(0, block.quote_counts.cumsum())
        starts = np.flatnonzero(quotes_before % 2 == 0)
        rows = cut_at(block.content, block.offsets[starts])
        are_long = np.diff(starts) > 1
        are_wrong = self._are_misquoted(rows, np.diff(quotes_before[starts]))
        are_wrong |= are_long & np.asarray(pc.starts_with(rows, "#"))
        stop = int(are_wrong.argmax()) if are_wrong.any() else len(rows)
        for row in np.flatnonzero((are_long & self._may_be_rows(block, starts))[:stop]).tolist():
            lines = block.lines[starts[row] : starts[row + 1]].to_pylist()
            if self._splitter.are_rows(lines, self._layout.width):
                stop = row
                break
            self._doubt_quotes(lines, block.numbers[starts[row]])
        block.join(np.append(starts[:stop], np.arange(starts[stop], len(block.offsets))))
        others = self._are_misquoted(block.lines[stop:], block.quote_counts[stop:])
        return np.append(np.zeros(stop, bool), others)

    def _may_be_rows(self, block: LineBlock, starts: Array) -> Array:
        """For each run of lines, a quick first test of whether each line is a row of its own."""

        def count_in_runs(lines: Array) -> Array:
            return np.diff(np.append(0, lines.cumsum())[starts])

        are_whole = block.count(self._delimiter) == self._layout.width - 1
        are_blank = np.diff(block.offsets) <= len("\r\n")
        found: Array = count_in_runs(~are_whole & ~are_blank) == 0
        if self._delimiter != "\t" and (self._layout.kinds or self._has_warned):
            lines = np.flatnonzero(np.repeat(found, np.diff(starts)))
            values = pc.match_substring_regex(block.lines.take(lines), _value(self._delimiter))
            have_values = np.zeros(len(block.lines), bool)
            have_values[lines] = np.asarray(values)
            found &= 2 * count_in_runs(have_values) > count_in_runs(are_whole)
        return found

    def _sort_lines(self, block: LineBlock, are_odd: Array) -> None:
        """Decide which lines are rows, and rewrite the odd ones."""
        layout, blanks = self._layout, PADDING + self._layout.delimiter
        bare = pc.utf8_trim(block.lines, blanks)
        block.are_empty = np.asarray(pc.binary_length(bare)) == 0
        block.are_kept, block.end = ~block.are_empty, len(bare)
        if layout.header_line and layout.width > 1:  # Joined files have their header again.
            block.are_kept &= np.asarray(pc.not_equal(bare, layout.header_line.strip(blanks)))
        if layout.width > 1 and block.are_empty.any():  # A blank line is not even an empty row.
            has_cells = np.asarray(pc.match_substring(block.lines, layout.delimiter))
            block.are_empty &= has_cells & (layout.delimiter != SPACE)
        if starts := np.flatnonzero(are_odd & block.are_kept).tolist():
            self._rewrite(block, starts)
        # Spreadsheets end in empty rows, so those count only once another row follows.
        filled = np.flatnonzero(block.are_kept[: block.end])
        after = int(filled[-1]) + 1 if len(filled) else 0
        if self._keeps_empty_rows:
            empty = np.flatnonzero(block.are_empty[: block.end])
            for at in empty[empty < after].tolist():
                block.are_kept[at] = True
                block.rewritten[at] = self._delimiter * (layout.width - 1) + "\n"
            block.end = int(min(empty[empty >= after][:1], default=block.end))
        block.are_kept[block.end :] = False

    def _rewrite(self, block: LineBlock, starts: list[int]) -> None:
        lines, end = block.lines.to_pylist(), 0
        for at in starts:
            if at < end:
                continue
            found = self._row_at(block, lines, at)
            if found is None:
                block.end = at
                return
            cells, end = found
            if end > at + 1:
                block.are_kept[at + 1 : end] = block.are_empty[at + 1 : end] = False
            if not cells or (cells == self._layout.header and len(cells) > 1):
                block.are_kept[at] = False
            elif not any(cells) and len(cells) > 1:
                block.are_kept[at], block.are_empty[at] = False, True
            else:
                block.rewritten[at] = self._written(cells)

    def _written(self, cells: list[str]) -> str:
        if self._layout.has_quotes:
            cells = ['"' + cell.replace('"', '""') + '"' for cell in cells]
        return self._delimiter.join(cells) + "\n"

    def _row_at(self, block: LineBlock, lines: list[str], at: int) -> tuple[list[str], int] | None:
        """The cells, none for a comment, and the next line. `None` if it needs more lines."""
        splitter, width, line = self._splitter, self._layout.width, lines[at]
        number = block.numbers[at]
        if is_comment(line) and not self._is_row_with_hash(line, number):
            return [], at + 1
        cells, end = splitter.split(lines, at, width)
        if end > len(lines) and not block.is_last:
            following = lines[at : at + _LINES_THAT_TELL]
            if len(following) < _LINES_THAT_TELL or not splitter.are_rows(following, width):
                return None
        if cells is not None and end > at + 1:
            if splitter.are_rows(lines[at:end], width):
                cells = None
            else:
                self._doubt_quotes(lines[at:end], number)
        if splitter.delimiter == "\t" and (cells is None or len(cells) != width):
            cells, end = splitter.literally(line), at + 1  # There, a stray quote is text.
        if cells is not None and len(cells) >= width and not any(cells[width:]):
            self._has_hash_rows |= line[0] == "#"
            return cells[:width], end
        if line[0] == "#" and not self._is_broken_row(splitter.literally(line)):
            return [], at + 1
        if cells is None:
            raise self._stray_quote(number, end - at, end > len(lines))
        raise DataError(
            f"Line {number} of {self._name} has {counted(len(cells), 'cell')}, but the others have "
            f"{width}: {line.strip()!r:.200}. Put quotes around cells that contain "
            f"{splitter.delimiter!r}, and give each row all its cells.",
            Fix("delimiter", purpose="if the cells are separated by something else"),
        )

    def _is_broken_row(self, cells: list[str]) -> bool:
        """True if a line with a `#` and the wrong number of cells is too like the rows to drop."""
        kinds = self._layout.kinds
        starts_alike = kind_of(cells[0]) == kinds.get(0)
        ends_alike = kind_of(cells[-1]) == kinds.get(self._layout.width - 1)
        return starts_alike or (len(cells) > 1 and (ends_alike or self._has_hash_rows))

    def _stray_quote(self, number: int, line_count: int, is_open: bool) -> DataError:
        if is_open:
            fault = "never closes"
        elif line_count == 1:
            fault = "closes in the middle of its cell"
        else:
            fault = (
                f"closes on line {number + line_count - 1}, so the rows between would be one cell"
            )
        return DataError(
            f"A quote that opens on line {number} of {self._name} {fault}. {_HOW_TO_QUOTE}"
        )

    def _doubt_quotes(self, lines: list[str], number: int) -> None:
        """Where all cells are text, nothing tells rows from lines that have as many commas."""
        if self._layout.width > 1 and not (self._layout.kinds or self._has_warned):
            count, values = self._splitter.count_values(lines, self._layout.width)
            if count > 1 and not values:
                self._warn(
                    f"The quoted cell on line {number} of {self._name} runs over lines that look "
                    f"like rows of their own. If they are, a quote is stray. {_HOW_TO_QUOTE}"
                )

    def _is_row_with_hash(self, line: str, number: int) -> bool:
        """Text may start with "# ", as Markdown does, and no writer puts quotes around that."""
        layout = self._layout
        cells = self._splitter.split([line], 0).cells or self._splitter.literally(line)
        if len(cells) != layout.width or layout.kinds.get(0):
            return False
        if not (fits(cells, layout.kinds) if layout.kinds else all(cells)):
            return False
        is_row = bool(layout.kinds or layout.header_line) and layout.delimiter != SPACE
        verdict = (
            "has all its cells, so it is read as a row, as are others like it. If it is a comment, "
            "remove it."
            if is_row
            else "is taken for a comment, as are others like it. If it is a row, put quotes around "
            "its first cell."
        )
        self._warn(f"Line {number} of {self._name} starts with '# ' and {verdict}")
        return is_row

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._warnings.append(message)
        self._has_warned = True

    def _for_pyarrow(self, lines: Any) -> Any:
        """Lines without quotes, with a delimiter that pyarrow takes."""
        if self._is_native:
            return lines
        if self._layout.delimiter != SPACE:
            return pc.replace_substring(lines, self._layout.delimiter, self._delimiter)
        cells = pc.ascii_split_whitespace(pc.utf8_trim(lines, PADDING))
        return pc.binary_join_element_wise(pc.binary_join(cells, self._delimiter), "", "\n")

    def _parse(self, block: LineBlock, places: list[int]) -> CsvRows | None:
        if not block.are_kept.any():
            return None
        lines, are_exact = self._for_pyarrow(block.lines), np.zeros(len(block.lines), bool)
        if block.rewritten:
            starts = sorted(block.rewritten)
            are_exact[starts] = True
            rewritten = pa.array([block.rewritten[at] for at in starts], pa.string())
            lines = pc.replace_with_mask(lines, pa.array(are_exact), rewritten)
        if self._layout.has_quotes:
            are_exact |= block.quote_counts > 0
        if not block.are_kept.all():
            lines = lines.filter(block.are_kept)
        _, offsets, content = lines.buffers()
        content = content.slice(0, np.frombuffer(offsets, np.int32)[len(lines)])
        names = list(map(str, range(self._layout.width)))
        used = [names[place] for place in places] or names[:1]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=content.size + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char='"' if self._layout.has_quotes else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(used, pa.string()),
                include_columns=used,
            ),
        )
        columns = dict(zip(places, map(_one_array, table.columns), strict=False))
        kept = np.flatnonzero(block.are_kept)
        return CsvRows(columns, block.numbers[kept], are_exact[kept], {})


def _one_array(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _value(delimiter: str) -> str:
    """A pattern for a line with a cell that may be a number, a date or the name of a file."""
    mark = rf"\x{ord(delimiter):02x}"
    return rf'(^|{mark})[^\pL{mark}]*\d|\.[A-Za-z]\w{{1,3}}[" ]*[{mark}\r\n]'


def _plain_row(delimiter: str) -> str:
    """A pattern for a whole row whose cells are rightly quoted and have no padding."""
    mark = rf"\x{ord(delimiter):02x}"
    edge = rf'[^"{mark} \t\r\n\x00\x1a\xa0\x{{feff}}]'
    # Tabs between two quotes may part cells that each have a stray one.
    within = r'[^"\t]' if delimiter == "\t" else '[^"]'
    cell = rf'(?:"(?:{within}|"")*"|{edge}(?:[^"{mark}]*{edge})?)?'
    return rf"\A{cell}(?:{mark}{cell})*[\r\n]+\z"
