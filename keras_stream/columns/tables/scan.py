"""One pass over a table, which stores each row so that it can be read by its number.

What lies in the table's own files as it is stays there. The rest goes into one copy, in which the
numbers of a row, and the address and size of each of its other cells, lie side by side.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of, suggestion
from keras_stream._util.dtypes import STRING
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.columns.conventions import settled_marks
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import (
    BYTES,
    NUMBERS,
    TEXT,
    Cells,
    ColumnRequest,
    ColumnRequests,
    ColumnType,
    Problem,
)
from keras_stream.columns.tables.conform import coded, conform
from keras_stream.columns.tables.table import Table, TablePart
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.storage.derived import Facts

TEXT_END = b"\xff"
"""Follows each text of a list. UTF-8 never has this byte."""
SPAN = "2i8"
"""An address and a size. The size of a path is negative."""
_MOST_PROBLEMS = 1000
_MOST_WARNINGS = 20


def check_columns(table: Table, wants: ColumnRequests) -> None:
    """Raise for a column that the table lacks, unless it has a default."""
    for name, want in wants.items():
        if want.default is None and not table.parts[0].has(name):
            raise _no_column(table, name)


def _no_column(table: Table, name: Name) -> ArgumentError:
    first = table.parts[0]
    known = first.columns()
    problem = (
        f"There is no column {name!r} in {first.name!r}."
        f"{suggestion(name, map(str, known))} It has {some_of(known, limit=30)}."
    )
    if not first.delimiter:
        return ArgumentError(problem)
    if isinstance(name, str):
        problem += " For a file without a header, give column numbers."
    fixes = [] if len(known) > 1 else [Fix("delimiter", purpose="if its cells have an unusual one")]
    encoding = first.conventions.encoding
    if not (encoding.startswith("utf") or table.options.encoding):
        fixes.append(Fix("encoding", purpose=f"if it is not {encoding}, which is a guess"))
    return ArgumentError(problem, *fixes)


def find_forms(table: Table, wants: ColumnRequests) -> dict[Name, ColumnType]:
    """The form of each column, from the first rows that have a value in it, or from its default."""
    check_columns(table, wants)
    if all(part.knows_all_columns for part in table.parts):
        _check_present(table, wants)
    forms: dict[Name, ColumnType] = {}
    problems: dict[Name, Problem] = {}
    has_rows = False
    for part in table.parts:
        unknown = {name: want for name, want in wants.items() if name not in forms}
        with contextlib.closing(part.chunks(unknown, [])) as chunks:  # type: ignore[type-var]
            for count, chunk in chunks:
                has_rows = has_rows or count > 0
                for name, cells in chunk.items():
                    if cells.form and _tells_form(cells, wants[name]):
                        forms.setdefault(name, cells.form)
                    elif cells.problems:
                        problems.setdefault(name, next(iter(cells.problems.values())))
                if len(forms) == len(wants):
                    return forms
    if not has_rows:
        raise DataError(f"{table.name} has no rows.")
    empty = {name: want for name, want in wants.items() if name not in forms}
    _check_present(table, empty)
    for name, want in empty.items():
        if name in problems:
            text, argument, _ = problems[name]
            fixes = [Fix(argument, f"{{{name!r}: ...}}", "to choose a type")] if argument else []
            raise DataError(f"Column {name!r} of {table.name} {text}.", *fixes)
        if want.default is None:
            raise DataError(
                f"Column {name!r} of {table.name} has no value in any row.",
                Fix("default", f"{{{name!r}: ...}}", "to fill it", name=str(name)),
            )
        forms[name] = _form_of_default(want)
    return forms


def _check_present(table: Table, wants: ColumnRequests) -> None:
    """A default must not hide a misspelt name."""
    for name in wants:
        if not any(part.has(name) for part in table.parts):
            raise _no_column(table, name)


def _tells_form(cells: Cells, want: ColumnRequest) -> bool:
    # pandas makes floats of any column without a value.
    return not (isinstance(want.default, str) and not want.cast and cells.nulls.all())


def _form_of_default(want: ColumnRequest) -> ColumnType:
    default = np.asarray(want.default)
    shape = (None, *default.shape[1:]) if default.ndim else ()
    if isinstance(want.default, bytes):
        return ColumnType(BYTES)
    if want.cast == STRING or default.dtype.kind not in "biuf":
        return ColumnType(TEXT, shape=shape[:1])
    return ColumnType(NUMBERS, want.cast or default.dtype.name, shape)


def infinity_warning(name: Name, want: ColumnRequest, values: Array) -> str:
    """Empty unless the numbers have an infinity that is not the column's default."""
    has_infinity = values.dtype.kind == "f" and np.isinf(values).any()
    if not has_infinity or (want.default is not None and np.isinf(want.default).any()):
        return ""
    return (
        f"Column {name!r} has infinity, which is kept, and can make a loss NaN. In a "
        'table, `na_values=["inf", "-inf"]` reads it as a null.'
    )


class Scan:
    """Writes the copy, and gives the facts that say where each cell is."""

    def __init__(self, table: Table, wants: ColumnRequests, copy: Any) -> None:
        self._table, self._wants, self._copy = table, wants, copy
        self._start = sum(extent.size for extent in table.extents)
        self._rows = 0
        self._blocks: list[list[tuple[str, str]]] = []
        """The fields of each kind of record. The first is that of the copy."""
        self._firsts: list[int] = []
        self._addresses: list[list[int]] = []
        self._codes: dict[Name, dict[str, int]] = defaultdict(dict)
        self._lengths: dict[Name, set[int]] = defaultdict(set)
        self._decimals: dict[Name, set[str]] = defaultdict(set)
        self._problems: dict[tuple[int, str, str], int] = {}
        self._bad: list[Array] = [np.zeros((0, 2), np.int64)]
        self._bad_lines: list[Array] = [np.zeros(0, np.int64)]
        """For each bad row, its line in a CSV file, or else 0."""
        self._counts: Counter[str] = Counter()
        self._warnings: list[str] = []
        self._linked: set[int] = set()

    def run(self, verbose: bool) -> Facts:
        counts = []
        with progress_bar("Indexing", "rows", show=verbose) as bar:
            for part in self._table.parts:
                before = self._rows
                for count, chunk in part.chunks(self._wants, self._warnings):
                    if count:
                        lines = (cells.lines for cells in chunk.values() if cells.lines is not None)
                        self._add(count, next(lines, None), list(self._conformed(part, chunk)))
                    self._warnings[:] = list(dict.fromkeys(self._warnings))[:_MOST_WARNINGS]
                    bar.update(count)
                counts.append(self._rows - before)
        lengths = [self._lengths[name] for name in self._wants]
        first, marks = self._table.parts[0].conventions, settled_marks(self._decimals)
        return {
            "counts": np.array(counts, np.int64),
            "firsts": np.array(self._firsts, np.int64),
            "addresses": np.array(self._addresses, np.int64).T.copy(),
            "blocks": self._blocks,
            "lengths": [min(own) if len(own) == 1 else None for own in lengths],
            "codes": [list(self._codes[name]) for name in self._wants],
            "delimiter": first.delimiter,
            "encoding": first.encoding,
            "usual mark": first.usual_mark,
            "decimals": [marks.get(name, "") for name in self._wants],
            "linked": sorted(self._linked),
            "bad": np.concatenate(self._bad).T.copy(),
            "bad lines": np.concatenate(self._bad_lines),
            "problems": list(self._problems),
            "bad counts": self._counts,
            "warnings": self._warnings,
        }

    def _conformed(self, part: TablePart, chunk: dict[Name, Cells]) -> Iterator[Cells]:
        is_remote = self._table.storage.is_remote
        for name, want in self._wants.items():
            self._decimals[name].add(chunk[name].decimal)
            with part.naming(name):
                cells = conform(chunk[name], want)
                cells = coded(cells, self._codes[name]) if want.is_coded else cells
            assert cells.form is not None
            if is_remote and cells.form.kind != BYTES:  # Each read would be a request.
                cells.places = None
            if cells.form.kind == NUMBERS:
                self._look_at(name, want, cells)
            yield cells

    def _look_at(self, name: Name, want: ColumnRequest, cells: Cells) -> None:
        if warning := infinity_warning(name, want, cells.values):
            self._warnings.append(warning)
        if cells.sizes is not None and len(self._lengths[name]) < 2:
            self._lengths[name].update(
                np.unique(np.delete(cells.sizes, list(cells.problems))).tolist()
            )

    def _add(self, count: int, lines: Array | None, columns: list[Cells]) -> None:
        if not self._blocks:
            self._lay_out(columns)
        self._note_problems(columns, lines)
        rows = np.zeros(count, self._blocks[0])
        for field, kind in self._blocks[0]:
            cells = columns[int(field)]
            rows[field] = self._spans(int(field), cells) if kind == SPAN else cells.values
        addresses = [self._write(rows)]
        for ((field, _),) in self._blocks[1:]:
            cells = columns[int(field)]
            addresses.append(self._write(cells.values) if cells.places is None else cells.places[0])
        self._addresses.append(addresses)
        self._firsts.append(self._rows)
        self._rows += count

    def _lay_out(self, columns: list[Cells]) -> None:
        self._blocks = [[]]
        for number, cells in enumerate(columns):
            assert cells.form is not None
            is_scalar = cells.form.kind == NUMBERS and not cells.form.shape
            field = (str(number), cells.values.dtype.name if is_scalar else SPAN)
            if is_scalar and cells.places is not None:
                self._blocks.append([field])
            else:
                self._blocks[0].append(field)

    def _write(self, content: Array | bytes) -> int:
        address: int = self._start + self._copy.tell()
        self._copy.write(content if isinstance(content, bytes) else content.tobytes())
        return address

    def _spans(self, number: int, cells: Cells) -> Array:
        spans = np.full((len(cells), 2), -1)
        if cells.sizes is not None and isinstance(values := cells.values, np.ndarray):
            spans[:, 1] = sizes = cells.sizes * (values[:1].nbytes)
            starts = sizes.cumsum() - sizes
            spans[:, 0] = self._write(values) + starts if cells.places is None else cells.places
            return spans
        if cells.places is not None:
            spans[:, 0], spans[:, 1] = cells.places, cells.sizes
        rows = np.flatnonzero(spans[:, 0] < 0)
        values = cells.values
        if len(rows) < len(values):
            values = [values[row] for row in rows.tolist()]
        try:
            contents = list(map(str.encode, values))  # Most are text, and this is much faster.
        except (TypeError, UnicodeError):
            contents = list(map(_as_bytes, values))
        spans[rows, 1] = sizes = np.fromiter(map(len, contents), np.int64, len(contents))
        spans[rows, 0] = self._write(b"".join(contents)) + sizes.cumsum() - sizes
        if cells.form and cells.form.kind == BYTES:
            paths = rows[np.array([isinstance(value, str) for value in values], bool)]
            spans[paths, 1] *= -1
            if len(paths):
                self._linked.add(number)
        return spans

    def _note_problems(self, columns: list[Cells], lines: Array | None) -> None:
        bad: dict[int, int] = {}
        for number, cells in enumerate(columns):
            if cells.problems:
                self._counts[str(number)] += len(cells.problems)
            for row, problem in sorted(cells.problems.items()):
                key = (number, problem.text, problem.argument)
                if key not in self._problems and len(self._problems) >= _MOST_PROBLEMS:
                    key = (number, "cannot be read, as in earlier rows", problem.argument)
                bad.setdefault(
                    self._rows + row, self._problems.setdefault(key, len(self._problems))
                )
        self._bad.append(np.array(sorted(bad.items()), np.int64).reshape(-1, 2))
        rows = self._bad[-1][:, 0] - self._rows
        self._bad_lines.append(np.zeros_like(rows) if lines is None else lines[rows])


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode("utf-8", "replace")  # JSON can hold half of a surrogate pair.
    if isinstance(value, list):
        return b"".join(_as_bytes(item) + TEXT_END for item in value)
    return bytes(value)
