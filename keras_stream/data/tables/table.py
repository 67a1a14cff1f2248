"""CSV and TSV files as people save them, and DataFrames, to columns of text."""

import codecs
import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from keras_stream._util.checks import some_of, suggestion
from keras_stream.errors import ArgumentError, DataError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 200
_LARGEST_CELL = 1 << 24
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\3\4": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1": "a Parquet file",
}


@dataclass
class Table:
    """The wanted columns. No cell is converted, so `007` and `NA` stay what they are."""

    name: str
    columns: dict[str | int, list[Any]]
    lines: Sequence[int]
    unit: str = "line"
    delimiter: str = ","

    def where(self, rows: Sequence[int], cells: Sequence[Any] | None = None) -> str:
        """Name the first few rows, with their cells."""
        shown = [
            f"{self.unit} {self.lines[row]}" + ("" if cells is None else f" ({cells[row]!r})")
            for row in rows[:5]
        ]
        return ", ".join(shown) + (f" and {len(rows) - 5:,} more" if len(rows) > 5 else "")


def from_frame(frame: Any, wanted: Sequence[str | int]) -> Table:
    header = list(frame.columns)
    columns = {}
    for name in wanted:
        found = _find(name, header, "the DataFrame")
        if found is None:
            raise _no_column([name], header, "the DataFrame")
        column = frame[header[found]]
        missing = (column.isna() if hasattr(column, "isna") else column.is_null()).to_list()
        values = zip(column.to_list(), missing, strict=True)
        columns[name] = ["" if gap else v.strip() if isinstance(v, str) else v for v, gap in values]
    return Table("the DataFrame", columns, range(len(frame)), "row")


def from_bytes(data: bytes, file: str, wanted: Sequence[str | int]) -> Table:
    """Columns are given by header name or, for a file without a header, all by number."""
    name, text = repr(file), _decode(data, file)
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_CELL))
    delimiter, skip, header = _find_header(text, wanted, name)
    places = [w if isinstance(w, int) else _find(w, header, name) or 0 for w in wanted]
    try:
        return _read(
            text, delimiter, skip, header, dict(zip(wanted, places, strict=True)), name, True
        )
    except csv.Error:
        # Text after a closing quote is harmless. A quote that never closes is not, and raises.
        return _read(
            text, delimiter, skip, header, dict(zip(wanted, places, strict=True)), name, False
        )


def _read(
    text: str,
    delimiter: str,
    skip: int,
    header: list[str],
    places: dict[str | int, int],
    name: str,
    strict: bool,
) -> Table:
    lines: list[int] = []
    table = Table(name, {column: [] for column in places}, lines, delimiter=delimiter)
    width = max(len(header), max(places.values()) + 1)
    named = not any(isinstance(column, int) for column in places)
    for line, row in itertools.islice(_rows(text, delimiter, name, strict), skip, None):
        if not any(row) or (named and row == header) or (width > 1 and _is_comment(row)):
            continue
        if any(row[width:]):
            raise DataError(
                f"Line {line} of {name} has {len(row)} cells, but the header has {width}. "
                f"Put quotes around cells that contain {delimiter!r}."
            )
        lines.append(line)
        for column, place in places.items():
            table.columns[column].append(row[place] if place < len(row) else "")
    if not lines:
        raise DataError(f"{name} has a header but no rows.")
    return table


def _is_comment(row: list[str]) -> bool:
    """`#4.png,` is a file with an empty cell."""
    if row[0][:1] != "#" or any(row[1:]):
        return False
    return len(row) == 1 or not re.fullmatch(r"#\S.*\.\w{2,5}", row[0])


def _decode(data: bytes, file: str) -> str:
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise DataError(f"{file!r} is {kind}, not CSV. Save it as CSV, or pass a DataFrame.")
    encoding = next((encoding for bom, encoding in _BOMS if data.startswith(bom)), None)
    if encoding is None and data[:200].count(0) > len(data[:200]) // 4:
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    for candidate in [encoding] if encoding else ["utf-8", "cp1252"]:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode(candidate).replace("\ufeff", "").rstrip("\x1a\0")
    raise DataError(f"{file!r} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")


def _rows(text: str, delimiter: str, name: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    # After the text, a line that an open quote would swallow.
    lines = itertools.chain(io.StringIO(text, newline=None), [] if strict else ["\n", "\x1a"])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    for row in reader:
        if not strict and row and row[-1].endswith("\x1a"):
            if row != ["\x1a"]:
                raise DataError(f"A quote that opens on line {line} of {name} never closes.")
            return
        yield line, [cell.strip("\0").strip() for cell in row]
        line = reader.line_num + 1


def _find_header(text: str, wanted: Sequence[str | int], name: str) -> tuple[str, int, list[str]]:
    """The delimiter, the number of rows up to and with the header, and the header."""
    heads: dict[str, list[list[str]]] = {}
    for delimiter in _DELIMITERS:
        heads[delimiter] = []
        with contextlib.suppress(csv.Error, DataError):
            rows = itertools.islice(
                _rows(text[: 1 << 22], delimiter, name, False), _HEADER_SEARCH_ROWS
            )
            heads[delimiter].extend(row for _, row in rows)
    by_width = sorted(heads, key=lambda d: -max(map(len, heads[d][:20]), default=0))
    if all(isinstance(column, int) for column in wanted):
        rows = heads[by_width[0]]  # type: ignore[assignment]
        return by_width[0], 0, [""] * max(map(len, rows), default=0)
    names = [str(column) for column in wanted]
    for commented in (False, True):  # `numpy.savetxt` writes its header as a comment.
        for at in range(_HEADER_SEARCH_ROWS):
            for delimiter in (d for d in by_width if at < len(heads[d]) and heads[d][at]):
                first, *rest = heads[delimiter][at]
                row = [first.lstrip("# ") if commented else first, *rest]
                is_comment = row[0].startswith("# ")
                if not is_comment and {*map(_plain, names)} <= {*map(_plain, row)}:
                    return delimiter, at + 1, row
    candidates = [row for delimiter in by_width for row in heads[delimiter][:20] if any(row)]
    if not candidates:
        raise DataError(f"{name} is empty.")
    likeliest = max(
        candidates, key=lambda row: (len({*map(_plain, names)} & {*map(_plain, row)}), len(row))
    )
    raise _no_column([n for n in names if _plain(n) not in map(_plain, likeliest)], likeliest, name)


def _plain(name: object) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", str(name))).strip().casefold()


def _find(wanted: str | int, header: Sequence[Any], name: str) -> int | None:
    found = [at for at, cell in enumerate(header) if cell == wanted]
    found = found or [at for at, cell in enumerate(header) if _plain(cell) == _plain(wanted)]
    if len(found) > 1:
        raise DataError(f"{len(found)} columns of {name} are named {wanted!r}. Rename all but one.")
    return found[0] if found else None


def _no_column(missing: Sequence[Any], header: Sequence[Any], name: str) -> ArgumentError:
    return ArgumentError(
        f"There is no column {some_of(missing)} in {name}."
        f"{suggestion(missing[0], map(str, header)) if missing else ''} The columns seem to be "
        f"{some_of(header, limit=30)}. For a file without a header, give column numbers."
    )
