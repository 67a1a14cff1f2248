"""The wanted columns of a table, and how their names are matched."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import counted
from keras_stream.columns.conventions import Conventions
from keras_stream.errors import DataError

Name = str | int
_ROWS_SHOWN = 5


def named_rows(
    rows: Sequence[int], place: Callable[[int], str], cells: Sequence[Any] | None
) -> str:
    """The `place` of the first few rows, with their cells, for a message."""
    shown = [
        place(row) + ("" if cells is None else f" ({cells[row]!r:.200})")
        for row in rows[:_ROWS_SHOWN]
    ]
    more = f" and {len(rows) - len(shown):,} more" if len(rows) > len(shown) else ""
    return ", ".join(shown) + more


@dataclasses.dataclass
class ListedTable:
    """Whole columns of Python's values, and where each row comes from."""

    name: str
    columns: dict[Name, Any]
    lines: Sequence[int]
    unit: str = "line"
    decimal: str | None = None
    folder: str = ""
    """Where relative paths are looked for if they are not in the current folder."""
    class_names: dict[Name, list[str]] = dataclasses.field(default_factory=dict)
    """For the columns of numbers whose classes the table itself names."""
    has_na_values: bool | None = False
    """True if the user has said which texts stand for a null."""
    date_formats: dict[Name, str] = dataclasses.field(default_factory=dict)
    """For each part of dates, such as `date.month`, the format that they were read with."""
    conventions: Conventions = dataclasses.field(default_factory=Conventions)

    def where(self, rows: Sequence[int], cells: Sequence[Any] | None = None) -> str:
        """Name the first few rows, with their cells."""
        return named_rows(rows, lambda row: f"{self.unit} {self.lines[row]}", cells)

    def about(self, column: Name) -> str:
        return self.name if self.unit == "item" else f"Column {column!r} of {self.name}"

    def emptiness(self, column: Name, rows: Sequence[int]) -> str:
        return f"{self.about(column)} is empty in {counted(len(rows), 'row')}: {self.where(rows)}."


@dataclasses.dataclass
class Column:
    """A column, or with a list of names several, whose table lets messages name the lines."""

    table: ListedTable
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
        return Column(dataclasses.replace(table, columns=columns, lines=lines), self.name)


def listed(argument: str, cells: Any) -> Column:
    return Column(
        ListedTable(f"`{argument}`", {argument: cells}, range(len(cells)), "item"), argument
    )


def loosely(name: object) -> str:
    """One spelling for names that differ in letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", str(name))).strip().casefold()


class Header:
    """The names of a table's columns, to look up as they are or `loosely`."""

    def __init__(self, names: Sequence[Name], table: str) -> None:
        self.names, self._table = names, table
        self._exact: dict[Name, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._exact.setdefault(name, []).append(place)
            self._loose.setdefault(loosely(name), []).append(place)

    def count(self, name: Name) -> int:
        return len(self._exact.get(name, ()))

    def place_of(self, name: Name) -> int | None:
        found = self._exact.get(name) or self._loose.get(loosely(name), [])
        if len(found) > 1:
            raise DataError(
                f"{len(found)} columns of {self._table} are named {name!r}. Rename all but one."
            )
        return found[0] if found else None
