"""What a table has beside the files and labels: more inputs, and columns to split by."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.digest import digest_of
from keras_stream._util.trees import Array
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.listed.cells import as_id, plain_cells, require_filled
from keras_stream.columns.listed.table import Column, ListedTable, Name
from keras_stream.columns.tables.table import Table
from keras_stream.columns.tables.written import written_cells
from keras_stream.errors import ArgumentError, DataError


@dataclasses.dataclass
class TableOrigin:
    """Reads a table again, for a column that is asked for later."""

    table: Any
    read: Callable[[Any, Name], ListedTable]
    """Reads the column of files of a table, and one more as text."""
    path_column: Name
    files_digest: str
    input_columns: Mapping[str, Any]
    start: Name | None
    end: Name | None
    na_values: tuple[str, ...] | None
    decimal: str | None
    open: Callable[[Any, Sequence[Name]], Table]
    """Opens a table of which these columns are needed."""
    label_names: Mapping[str, str]
    """The column of each output that has only one. A lone output has no name of its own."""
    date_formats: Mapping[Name, str]
    conventions: Conventions

    def column(self, name: Name) -> Array:
        table = self._read_again(name)
        cells = plain_cells(table, name)
        require_filled(table, name, cells)
        return np.array([as_id(cell) for cell in cells])

    def written_cells(self, names: Sequence[Name], rows: Array) -> list[Array]:
        self._read_again(names[0])
        table = self.open(self.table, names)
        with contextlib.closing(table.storage):
            return written_cells(table, names, rows)

    def _read_again(self, name: Name) -> ListedTable:
        if self.table is None:
            raise ArgumentError(
                f"A pickled sequence no longer has its DataFrame, so {name!r} cannot be read. "
                "Pass the values of that column in place of its name."
            )
        table = self.read(self.table, name)
        if files_digest(table, self.path_column) != self.files_digest:
            raise DataError(f"{table.name} has changed since the sequence was made. Make it again.")
        return table

    def __getstate__(self) -> dict[str, Any]:
        """A table in memory may be large, and no worker needs it."""
        is_on_disk = isinstance(self.table, str | list | tuple)
        return {**vars(self), "table": self.table if is_on_disk else None}


def files_digest(table: ListedTable, path_column: Name) -> str:
    return digest_of("\0".join(map(str, table.columns[path_column])))


@dataclasses.dataclass
class TableFiles(Column):
    """The column of files, with what else their table has."""

    origin: TableOrigin
    inputs: dict[str, Column]
    times: Array | None = None
    """The start and the end of each row's segment, in seconds."""
