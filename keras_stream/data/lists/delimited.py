"""CSV, TSV and space-separated files as people save them, to columns of text."""

import csv
import dataclasses
import gzip
import io
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from keras_stream._util.checks import counted, some_of
from keras_stream._util.contents import stand_in
from keras_stream.data.lists.numbers import NO_VALUE, is_number
from keras_stream.data.lists.table import Name, Table, loosely, no_column, place_of
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.storage.local import MAX_FILE_BYTES

_DELIMITERS = ",;\t| "
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_HEAD_LINES = 200
_LARGEST_CELL = 1 << 24
_PADDING = "\x1a\0"
_EXTENSION = re.compile(r"(?<=.)\.[A-Za-z]\w{1,3}$")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_NOT_TEXT = {
    b"PK\3\4": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"BZh91AY&SY": "compressed with bzip2",
}


def from_bytes(
    data: bytes,
    file: str,
    wanted: Sequence[Name],
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Table:
    """The first of `wanted` holds the files. If any is a name, there is a header."""
    name, warnings = repr(file), list[str]()
    text = _decode(_unpacked(data, name), name, encoding, warnings)[0]
    for message in warnings:
        warn(message)
    return _layout(text, name, wanted, _checked(delimiter) or _DELIMITERS).read(wanted)


class Start(NamedTuple):
    """What the first lines of a large file say about all of it."""

    encoding: str
    delimiter: str
    quote: str | bool
    header: list[str] | None
    width: int
    body_at: int
    has_rows: bool


def read_start(
    head: bytes,
    is_whole: bool,
    file: str,
    wanted: Sequence[Name],
    delimiter: str | None,
    encoding: str | None,
    warnings: list[str],
) -> Start:
    """There is a header unless all of `wanted` are numbers."""
    if not is_whole:  # No character may be cut in two.
        end = head.rfind(b"\n") + 1
        head = head[: end + (head[end : end + 1] == b"\0" and end % 2)] if end else head
    name = repr(file)
    text, encoding = _decode(_unpacked(head, name), name, encoding, warnings)
    layout = _layout(text, name, wanted, _checked(delimiter) or _DELIMITERS.strip(" "))
    lines, body_at = layout.lines, layout.body_at
    starts = range(body_at, min(len(lines) - (not is_whole) * 20, body_at + _HEAD_LINES * 10))
    # Tab-separated files often have no quoting at all, so there a stray quote is text.
    is_literal = layout.delimiter == "\t" and any(
        len((_parse(lines, at, "\t", strict=True) or [[]])[0]) < layout.width
        for at in starts
        if len(_split(lines[at], "\t")) == layout.width
    )
    has_rows = any(map(str.strip, lines[body_at:]))
    body = [_stripped(_split(it, layout.delimiter)) for it in lines[body_at:][:20] if it.strip()]
    _check_header(layout.header, body, name, wanted)
    quote = False if is_literal else '"'
    return Start(encoding, layout.delimiter, quote, layout.header, layout.width, body_at, has_rows)


def _check_header(
    header: list[str] | None, body: list[list[str]], name: str, wanted: Sequence[Name]
) -> None:
    """A name that the user gives proves the header. Nothing else does."""
    if header is None:
        for first, *others in zip(*body, strict=False) if body[2:] else ():
            is_word = re.search(r"[^\W\d]", first) and not NO_VALUE.fullmatch(first)
            if is_word and not is_number(first) and all(map(is_number, others)):
                raise ArgumentError(
                    f"Columns are given by number, but {name} seems to have a header: "
                    f"{some_of(body[0])}. Give them by name."
                )
    elif all(is_number(str(it)) for it in wanted):
        numbers = list(filter(is_number, header))
        are_counted = all(
            b == str(int(a) + 1) for a, b in itertools.pairwise(numbers) if a.isdigit()
        )
        if numbers and not (are_counted and numbers[1:] and all(map(str.isdigit, numbers))):
            raise ArgumentError(
                f"{name} seems to have no header: it starts with {some_of(header)}. Give the "
                "columns by number, from 0. If that is its header, give a column by name."
            )


def _checked(delimiter: Any) -> str | None:
    if delimiter is not None and not (
        isinstance(delimiter, str) and re.fullmatch(r'[^"\r\n]', delimiter)
    ):
        raise ArgumentError(
            f'`delimiter` must be one character, such as "," or "\\t"; " " stands for any run of '
            f"spaces and tabs. Received: {delimiter!r}."
        )
    return delimiter


def _layout(text: str, name: str, wanted: Sequence[Name], delimiters: str) -> "_Layout":
    if not (text := text.replace("\ufeff", "").rstrip(_PADDING)).strip():
        raise DataError(f"{name} is empty.")
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_CELL))
    is_numbered = wanted and not any(isinstance(column, str) for column in wanted)
    lines = list(io.StringIO(text, newline=None))
    return (_by_number if is_numbered else _by_header)(lines, name, wanted, delimiters)


def _unpacked(data: bytes, name: str) -> bytes:
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{name} is truncated or damaged ({error}). Copy it again.") from None
        if len(data) > MAX_FILE_BYTES:
            raise DataError(f"{name} inflates past the limit of {MAX_FILE_BYTES:,} bytes.")
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise DataError(f"{name} is {kind}, not CSV. Save it as CSV, or pass a DataFrame.")
    if what := stand_in(data):
        raise DataError(f"{name} is {what}.")
    return data


def _decode(data: bytes, name: str, encoding: str | None, warnings: list[str]) -> tuple[str, str]:
    """The text, and its encoding."""
    if encoding is not None:
        try:
            return data.decode(encoding), encoding
        except (LookupError, TypeError):
            raise ArgumentError(
                f'`encoding` must be a name such as "cp1251". Received: {encoding!r}.'
            ) from None
        except UnicodeError as error:
            raise DataError(f"{name} is not {encoding} text: {error}.") from None
    from charset_normalizer import from_bytes as readings_of

    # Names and ids are no prose. Ranked as prose, valid UTF-8 can lose to Windows-1252.
    reading = max(
        readings_of(data, cp_isolation=_ENCODINGS, threshold=float("inf")),
        key=lambda it: (_line_ends(str(it)), -_ENCODINGS.index(it.encoding)),
        default=None,
    )
    if reading is None or (b"\n" in data and "\n" not in str(reading)):
        raise DataError(
            f"{name} is not UTF-8, UTF-16 or Windows-1252 text.",
            Fix("encoding", purpose="with the one that it has"),
        )
    if reading.encoding == "cp1252":
        example = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", str(reading))
        warnings.append(
            f"{name} is not Unicode, so it is read as Windows-1252 (cp1252), which gives text such "
            f"as {example and example[0]!r}. Pass `encoding=` to confirm that or to name another."
        )
    return str(reading), reading.encoding


def _line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.rstrip(_PADDING).count("\0")


def _split(line: str, delimiter: str) -> list[str]:
    """The cells of one line, where a quote counts only if it wraps a whole cell."""
    cells = _stripped(line.split(None if delimiter == " " else delimiter))
    if '"' not in line:
        return cells
    return [it[1].replace('""', '"') if (it := _QUOTED.fullmatch(c)) else c for c in cells]


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\0").strip() for cell in cells]


def _parse(
    lines: list[str], at: int, delimiter: str, strict: bool = False
) -> tuple[list[str], int] | None:
    """The row that starts on this line, and where it ends; `None` if its quotes are broken."""
    if '"' not in lines[at]:
        return _split(lines[at], delimiter), at + 1
    # After the text, a line that only an open quote would take.
    rest = itertools.chain(map(lines.__getitem__, range(at, len(lines))), ["\n"])
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        cells = _stripped(next(reader))
    except csv.Error:
        return None
    if delimiter == " " and lines[at].endswith(" \n"):
        cells.pop()
    return (cells, at + reader.line_num) if at + reader.line_num <= len(lines) else None


def _heading(lines: list[str], at: int, delimiter: str) -> tuple[list[str], int]:
    """Like `_parse`, for a line that may be a title with any text."""
    parsed = _parse(lines[: at + 20], at, delimiter)
    return parsed or (_split(lines[at], delimiter), at + 1)


def extension_of(cell: str) -> str:
    return found[0].lower() if (found := _EXTENSION.search(cell)) else ""


@dataclasses.dataclass
class _Layout:
    """How the lines of one file are cut into rows, and which are the wanted cells."""

    lines: list[str]
    name: str
    delimiter: str
    places: list[int]
    width: int
    header: list[str] | None = None
    header_at: int = 0
    body_at: int = 0

    def read(self, wanted: Sequence[Name]) -> Table:
        numbers: list[int] = []
        doubtful: dict[int, str] = {}
        columns: dict[Name, list[str]] = {column: [] for column in wanted}
        for at, row, doubt in self._rows():
            if doubt:
                doubtful[len(numbers)] = doubt
            elif any(row[self.width :]) or (self.delimiter == " " and len(row) < self.width):
                raise DataError(
                    f"Line {at + 1} of {self.name} has {counted(len(row), 'cell')}, but the "
                    f"{'header has' if self.header else 'others have'} {self.width}. Put quotes "
                    f"around cells that contain {self.delimiter!r}.",
                    Fix("delimiter", purpose="if the cells are separated by something else"),
                )
            numbers.append(at + 1)
            for column, place in zip(wanted, self.places, strict=True):
                columns[column].append(row[place] if place < len(row) else "")
        if not numbers:
            raise DataError(f"{self.name} has a header but no rows.")
        return Table(self.name, columns, numbers, delimiter=self.delimiter, doubtful=doubtful)

    def _file_in(self, row: list[str]) -> str:
        return row[self.places[0]] if self.places[0] < len(row) else ""

    def _rows(self) -> Iterator[tuple[int, list[str], str]]:
        """Each row's line and cells, and what it is if it names no file."""
        for at in range(self.header_at):  # Sorting a file moves its header down.
            row = _heading(self.lines, at, self.delimiter)[0]
            if len(row) == self.width > 1 and extension_of(file := self._file_in(row)):
                yield from [(at, row, "comment")] * ("://" not in file)
        at, first_file = self.body_at, 0
        if self.header is None:  # What comes before the first file name may be a header.
            heads = (_split(line, self.delimiter) for line in self.lines[:20])
            named = (n for n, row in enumerate(heads) if extension_of(self._file_in(row)))
            first_file = next(named, 0)
        while at < len(self.lines):
            row, end = self._row_at(at)
            file = self._file_in(row)
            if row and row[0][:1] == "#" and (row[0][1:2] in " " or not any(row[1:])):
                if file and "://" not in file:
                    yield at, row, "comment"
            elif any(row) and row != self.header and (file or at >= first_file):
                yield at, row, "header" * (at < first_file and "://" not in file)
            at = end

    def _row_at(self, at: int) -> tuple[list[str], int]:
        """Tab-separated files often have no quoting at all, so there a stray quote is text."""
        literal = self.delimiter == "\t" or self.lines[at].startswith("# ")
        parsed = _parse(self.lines, at, self.delimiter, strict=literal)
        if '"' not in self.lines[at] and parsed:
            return parsed
        own = _split(self.lines[at], self.delimiter)
        if parsed is None and not literal:
            raise DataError(
                f"A quote that opens on line {at + 1} of {self.name} never closes. Write a quote "
                'in a cell as "", and put quotes around that cell.'
            )
        swallows = parsed is not None and self._are_rows(at, *parsed)
        if parsed is None or (literal and (swallows or len(parsed[0]) < len(own) == self.width)):
            return own, at + 1
        if swallows:
            problem = (
                f"A quote that opens on line {at + 1} of {self.name} closes on line {parsed[1]}, "
                "so the rows between are read as one cell. If it is a stray quote, write it as "
                '"" and put quotes around its cell.'
            )
            if _parse(self.lines, at, self.delimiter, strict=True) is None:
                raise DataError(problem)
            warn(problem)
        return parsed

    def _are_rows(self, at: int, row: list[str], end: int) -> bool:
        """Whether the lines of one quoted row look like rows of their own."""
        if end == at + 1:
            return False
        rows = [_split(line, self.delimiter) for line in self.lines[at:end] if line.strip()]
        if sum(bool(extension_of(self._file_in(it).strip('"'))) for it in rows) > 1:
            return True
        return not extension_of(self._file_in(row)) and all(len(it) >= self.width for it in rows)


def _by_number(lines: list[str], name: str, wanted: Sequence[Name], delimiters: str) -> _Layout:
    places = list(map(int, wanted))
    starts = [at for at, line in enumerate(lines[:_HEAD_LINES]) if line.strip()]

    def fit(delimiter: str) -> tuple[int, int, bool, int]:
        rows = [_heading(lines, at, delimiter)[0] for at in starts]
        whole = [row for row in rows if len(row) > max(places)]
        files = sum(bool(extension_of(row[places[0]])) for row in whole)
        width = max(map(len, rows[:20]), default=0)
        return files, len(whole), delimiter != " ", width

    delimiter = max(delimiters, key=fit)
    widths = Counter(len(_heading(lines, at, delimiter)[0]) for at in starts)
    usual = max(widths, key=lambda width: (widths[width] * (delimiter == " "), width), default=0)
    if usual <= max(places):
        raise ArgumentError(
            f"There is no column {max(places)} in {name}: its rows have {counted(usual, 'cell')}, "
            "numbered from 0.",
            Fix("delimiter", purpose="if they are separated by something unusual"),
        )
    if delimiter == " " and len(places) > 1 and usual > max(places) + 1 and len(delimiters) > 1:
        words = _split(lines[starts[-1]], " ")[max(places) :][:2]
        if max(places) != places[0] and all(word[0].isalpha() for word in words):
            warn(
                f"In {name} spaces separate the cells, so of {' '.join(words)!r} only the first "
                'word is read. Put quotes around such labels, or confirm with `delimiter=" "`.'
            )
    return _Layout(lines, name, delimiter, places, usual)


def _by_header(lines: list[str], name: str, wanted: Sequence[Name], delimiters: str) -> _Layout:
    names = {loosely(column): column for column in wanted if isinstance(column, str)}
    likeliest: tuple[int, int, list[str]] = (0, 0, [])
    # Titles and comments have spaces too, and `numpy.savetxt` writes its header as a comment.
    for spaces, commented, at in itertools.product(
        (False, True), (False, True), range(min(len(lines), _HEAD_LINES))
    ):
        if not lines[at].strip() or (lines[at].startswith("# ") and not commented):
            continue
        head = [*lines[:at], lines[at].lstrip("# "), *lines[at + 1 : at + 20]]
        found = []
        for delimiter in (it for it in delimiters if (it == " ") == spaces):
            row, end = _heading(head if commented else lines, at, delimiter)
            shared = len(names.keys() & map(loosely, row))
            found += [(len(row), delimiter, row, end)] * (shared == len(names))
            if at < 20 and (shared or not spaces):
                likeliest = max(likeliest, (shared, len(row), row), key=lambda it: it[:2])
        if found:
            _, delimiter, header, end = max(found, key=lambda it: it[0])
            body = [_split(line, " ") for line in lines[end : end + 20] if line.strip()]
            if spaces and body and all(len(row) == len(header) + 1 for row in body):
                header = ["", *header]  # As R and CelebA write it: the first column has no name.
            places = [c if isinstance(c, int) else place_of(c, header, name) for c in wanted]
            if max(places, default=0) >= len(header):
                raise no_column([max(places)], header, name)
            return _Layout(lines, name, delimiter, places, len(header), header, at, end)
    present = set(map(loosely, likeliest[2]))
    raise no_column([it for key, it in names.items() if key not in present], likeliest[2], name)
