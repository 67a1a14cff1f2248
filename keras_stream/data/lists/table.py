"""The wanted columns of a table, and how their names are matched."""

import dataclasses
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, some_of, suggestion
from keras_stream.errors import ArgumentError, DataError

Name = str | int


@dataclasses.dataclass
class Table:
    """No cell is converted, so `007` and `NA` stay what they are."""

    name: str
    columns: dict[Name, Any]
    lines: Sequence[int]
    unit: str = "line"
    delimiter: str = ","
    decimal: str | None = None
    folder: str = ""
    """Where relative paths are looked for if they are not in the current folder."""
    class_names: dict[Name, list[str]] = dataclasses.field(default_factory=dict)
    """For the columns of numbers whose classes the table itself names."""
    has_na_values: bool = False
    """True if the user has said which texts stand for a null."""
    doubtful: Mapping[int, str] = dataclasses.field(default_factory=dict)
    """Rows that are a "comment" or a "header", unless the file that they name exists."""

    def where(self, rows: Sequence[int], cells: Sequence[Any] | None = None) -> str:
        """Name the first few rows, with their cells."""
        shown = [
            f"{self.unit} {self.lines[row]}" + ("" if cells is None else f" ({cells[row]!r:.200})")
            for row in rows[:5]
        ]
        return ", ".join(shown) + (f" and {len(rows) - 5:,} more" if len(rows) > 5 else "")

    def about(self, column: Name) -> str:
        return self.name if self.unit == "item" else f"Column {column!r} of {self.name}"

    def emptiness(self, column: Name, rows: Sequence[int]) -> str:
        return f"{self.about(column)} is empty in {counted(len(rows), 'row')}: {self.where(rows)}."


@dataclasses.dataclass
class Column:
    """Stands in for a list, so that messages can name the lines. With a list of names, rows."""

    table: Table
    name: Any

    @property
    def names(self) -> list[Name]:
        return self.name if isinstance(self.name, list) else [self.name]

    def without(self, rows: Sequence[int]) -> "Column":
        return self._picked(np.delete(np.arange(len(self.table.lines)), rows)) if rows else self

    def filled(self, rows: Sequence[int], stand_in: int) -> "Column":
        """With a copy of the row `stand_in` in place of `rows`."""
        picks = np.arange(len(self.table.lines))
        picks[rows] = stand_in
        return self._picked(picks)

    def _picked(self, rows: Any) -> "Column":
        table, rows = self.table, rows.tolist()
        columns = {name: [table.columns[name][row] for row in rows] for name in self.names}
        lines = [table.lines[row] for row in rows]
        return Column(
            dataclasses.replace(table, columns=columns, lines=lines, doubtful={}), self.name
        )


def listed(argument: str, cells: Any) -> Column:
    return Column(Table(f"`{argument}`", {argument: cells}, range(len(cells)), "item"), argument)


def from_frame(frame: Any, wanted: Sequence[Name]) -> Table:
    header, columns = list(frame.columns), {}
    for name in wanted:
        column = frame[header[place_of(name, header, "the DataFrame")]]
        missing = (column.isna() if hasattr(column, "isna") else column.is_null()).to_list()
        values = zip(column.to_list(), missing, strict=True)
        columns[name] = ["" if gap else v.strip() if isinstance(v, str) else v for v, gap in values]
    return Table("the DataFrame", columns, range(len(frame)), "row")


def loosely(name: object) -> str:
    """One spelling for names that differ in letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", str(name))).strip().casefold()


def place_of(wanted: Name, header: Sequence[Any], table: str) -> int:
    found = [at for at, cell in enumerate(header) if cell == wanted]
    found = found or [at for at, cell in enumerate(header) if loosely(cell) == loosely(wanted)]
    if len(found) > 1:
        raise DataError(
            f"{len(found)} columns of {table} are named {wanted!r}. Rename all but one."
        )
    if not found:
        raise no_column([wanted], header, table)
    return found[0]


def no_column(missing: Sequence[Any], header: Sequence[Any], table: str) -> ArgumentError:
    return ArgumentError(
        f"There is no column {some_of(missing)} in {table}."
        f"{suggestion(missing[0], map(str, header))} The columns seem to be "
        f"{some_of(header, limit=30)}. For a file without a header, give column numbers."
    )
