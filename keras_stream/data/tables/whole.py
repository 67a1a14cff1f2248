"""Some columns of any table, whole and as Python's values, for a list of files."""

import os
from collections.abc import Sequence
from typing import Any

from keras_stream.data.lists import table as listed
from keras_stream.data.tables.cells import BYTES, Cells, Want
from keras_stream.data.tables.scan import check_columns
from keras_stream.data.tables.table import Table
from keras_stream.errors import ArgumentError, DataError, warn


def whole_columns(table: Table, wanted: Sequence[listed.Name]) -> listed.Table:
    """A null is empty text, as in a CSV file."""
    wants, warnings = dict.fromkeys(wanted, Want()), list[str]()
    check_columns(table, wants)
    folder = os.path.dirname(table.paths[0]) if table.paths else ""
    read = listed.Table(table.name, {name: [] for name in wants}, (), "row", folder=folder)
    for part in table.parts:
        for _, chunk in part.chunks(wants, warnings):
            for name, cells in chunk.items():
                for row, problem in sorted(cells.problems.items()):
                    place = f"row {len(read.columns[name]) + row:,} of {table.name}"
                    raise DataError(f"In {place}, column {name!r} {problem.text}.")
                read.columns[name] += _values(cells, name, name == wanted[0])
                if cells.form and cells.form.class_names:
                    read.class_names[name] = cells.form.class_names
    for message in dict.fromkeys(warnings):
        warn(message)
    read.lines = range(len(read.columns[wanted[0]]))
    return read


def _values(cells: Cells, name: listed.Name, are_files: bool) -> list[Any]:
    values = cells.to_list()
    if cells.form and cells.form.kind == BYTES:
        in_place = cells.places is not None and (cells.places >= 0).any()
        if in_place or (are_files and any(isinstance(it, bytes) and b"\0" in it for it in values)):
            raise ArgumentError(
                f"Column {name!r} holds the files themselves, not their paths. Use TableSequence."
            )
    return ["" if it is None else it.strip() if isinstance(it, str) else it for it in values]
