"""A table's columns beside the files and labels: as more inputs, or to group and stratify by."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, exact_array
from keras_stream.data.labels import narrow_integers
from keras_stream.data.lists.cells import as_id, as_numbers, plain_cells, require_filled
from keras_stream.data.lists.file_lists import read_table
from keras_stream.data.lists.numbers import NO_VALUE, is_number, is_plain_integer, number_column
from keras_stream.data.lists.table import Column, Name, Table
from keras_stream.errors import DataError


@dataclass
class TableOrigin:
    """How to read a table again, for a column that is asked for later."""

    table: Any
    columns: list[Name]
    how: tuple[Any, ...]
    lines: Any
    files: Any
    no_samples: list[int] = field(default_factory=list)

    def __call__(self, name: Name) -> Array:
        read = read_table(self.table, [*self.columns, name], *self.how)
        if list(read.lines) != list(self.lines) or read.columns[self.columns[0]] != self.files:
            raise DataError(f"{read.name} has changed since the sequence was made. Make it again.")
        kept = Column(read, name).without(self.no_samples).table
        cells = plain_cells(kept, name)
        require_filled(kept, name, cells)
        return np.array([as_id(cell) for cell in cells])


@dataclass
class TableFiles(Column):
    """The column of files, with what else their table has."""

    origin: TableOrigin
    inputs: dict[str, Column]
