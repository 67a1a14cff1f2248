"""What holds for the files of every format: how columns are named, and what is a null."""

import copy
import functools
import re
import urllib.parse
from collections.abc import Iterator, Sequence

from keras_stream._util.dtypes import STRING
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.listed.table import Header, Name
from keras_stream.columns.tables.cells import TEXT, Cells, ColumnRequest, ColumnRequests
from keras_stream.columns.tables.nulls import mark_nulls
from keras_stream.columns.tables.python_cells import from_python
from keras_stream.columns.tables.table import Chunk, ReadOptions, TablePart, root_of
from keras_stream.errors import ArgumentError

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)?")
# Months, days and hours have two digits. Any longer number with a leading zero is an id.
_PARTITION_NUMBER = re.compile(r"-?[1-9][0-9]{0,17}|0[0-9]?")


def as_asked(parts: Sequence[TablePart], options: ReadOptions) -> list[TablePart]:
    """The parts, with columns that go by number or in any letter case, and with `na_values`."""
    names = _Names(parts, options.named)
    return [_AsAsked(part, names, options.na_values) for part in parts]


class _Names:
    """Finds the column that a name or number means, by the first part that has columns."""

    def __init__(self, parts: Sequence[TablePart], named: Sequence[Name]) -> None:
        self._parts, self._named = parts, named

    @functools.cached_property
    def first(self) -> TablePart:
        return next((part for part in self._parts if part.known_columns), self._parts[0])

    @functools.cached_property
    def _header(self) -> Header:
        return Header(list(self.first.known_columns), repr(self.first.name))

    def stored(self, name: Name) -> Name:
        """The name that the files have for a column."""
        if root_of(name, self.first.known_columns) is not None:
            return name
        if isinstance(name, int):
            own = self.first.name_at(name)
            if own not in (None, str(name)) and str(name) in self.first.known_columns:
                raise ArgumentError(
                    f"In {self.first.name!r}, {name} may mean the column {str(name)!r} or the one "
                    f"in that place, {own!r}. Give its name as text."
                )
            return name if own is None else own
        place = self._header.place_of(name)
        return name if place is None else self._header.names[place]

    def columns(self) -> list[Name]:
        """Each as the user calls it. An index that pandas has saved is none, unless it is named."""
        asked = {self.stored(name): name for name in self._named}
        return [
            asked.get(column, column)
            for column in self._header.names
            if column in asked or not _PANDAS_INDEX.fullmatch(str(column))
        ]


class _AsAsked(TablePart):
    """A part whose columns have the names that the user gives them."""

    def __init__(self, part: TablePart, names: _Names, na_values: tuple[str, ...] | None) -> None:
        self._part, self._names, self._na_values = part, names, na_values
        self.name, self.knows_all_columns = part.name, part.knows_all_columns

    @property
    def conventions(self) -> Conventions:
        return self._part.conventions

    def columns(self) -> list[Name]:
        return self._names.columns()

    def has(self, column: Name) -> bool:
        part = self._part if self._part.known_columns else self._names.first
        return part.has(self._names.stored(column))

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        stored = {name: self._names.stored(name) for name in wants}
        own: dict[Name, ColumnRequest] = {}
        for name, want in wants.items():
            if want.na_values is None:
                want = want._replace(na_values=self._na_values)
            if own.setdefault(stored[name], want) is not want and own[stored[name]] != want:
                raise ArgumentError(
                    f"The column {stored[name]!r} is also asked for as {name!r}. Give it one name."
                )
        is_shared = len(own) < len(wants)
        for count, chunk in self._part.chunks(own, warnings):
            for name, want in own.items():
                mark_nulls(chunk[name], want)
            cells = {name: chunk[stored[name]] for name in wants}
            if is_shared:  # Cells are changed in place later.
                cells = {name: copy.deepcopy(column) for name, column in cells.items()}
            yield count, cells


def partitions(folders: Sequence[str]) -> list[dict[Name, str | None]]:
    """The columns that each path of folders spells, such as `year=2024/month=01`."""
    return [
        {
            urllib.parse.unquote(name): (
                None if text == "__HIVE_DEFAULT_PARTITION__" else urllib.parse.unquote(text)
            )
            for name, text in re.findall(r"([^/\\=]+)=([^/\\]*)", path)
        }
        for path in folders
    ]


def text_partitions(found: Sequence[dict[Name, str | None]]) -> set[Name]:
    """The columns of which some value is no integer, so that all are text."""
    return {
        name
        for values in found
        for name, text in values.items()
        if text is not None and not _PARTITION_NUMBER.fullmatch(text)
    }


class Partition(TablePart):
    """A file below folders such as `year=2024`, each of which is one more column."""

    def __init__(self, part: TablePart, values: dict[Name, str | None], texts: set[Name]) -> None:
        self._part, self._values, self._texts = part, values, texts
        self.name, self.knows_all_columns = part.name, part.knows_all_columns

    @property
    def conventions(self) -> Conventions:
        return self._part.conventions

    def columns(self) -> list[Name]:
        own = self._part.known_columns
        return list(dict.fromkeys([*own, *self._values])) if own else []

    def name_at(self, number: int) -> Name | None:
        return self._part.name_at(number)

    def has(self, column: Name) -> bool:
        return column in self._values or self._part.has(column)

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        own = {name: want for name, want in wants.items() if name not in self._values}
        for count, cells in self._part.chunks(own, warnings):
            for name in wants.keys() - own.keys():
                cells[name] = self._cells(name, wants[name], count)
            yield count, cells

    def _cells(self, name: Name, want: ColumnRequest, count: int) -> Cells:
        text = self._values[name]
        if want.cast or want.form:
            is_text = want.cast == STRING or bool(want.form and want.form.kind == TEXT)
        else:
            is_text = name in self._texts
        is_number = text is not None and not is_text and re.fullmatch(r"-?[0-9]{1,18}", text)
        return from_python([int(text) if text and is_number else text] * count, want)
