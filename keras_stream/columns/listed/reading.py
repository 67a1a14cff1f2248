"""Reads the columns beside a list of files: labels, weights and further inputs."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array, TreePath
from keras_stream.columns.labels.class_names import check_not_numbers
from keras_stream.columns.labels.from_memory import in_order_of_names, read_cells
from keras_stream.columns.labels.held import Labels, narrow_integers
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.columns.labels.options import LabelOptions
from keras_stream.columns.labels.values import Origin
from keras_stream.columns.listed.cells import (
    GROUPS,
    as_id,
    as_numbers,
    is_empty,
    plain_cells,
    require_filled,
    saved_group,
)
from keras_stream.columns.listed.table import Column, ListedTable, Name, listed
from keras_stream.columns.numbers import is_number
from keras_stream.errors import ArgumentError, DataError, warn
from keras_stream.parts import Y

_FLAGS = {"0", "1", "true", "false"}


def origin_of(table: ListedTable, name: Any) -> Origin:
    return Origin(
        table.about(name),
        lambda row: table.where([row]),
        len(table.lines),
        None if table.unit == "item" else name,
        table.has_na_values,
        table.conventions.usual_mark,
        table.decimal,
    )


def read_labels(
    column: Column,
    options: LabelOptions,
    like: LabelKind | None = None,
    path: TreePath = Y,
    pad_value: Any = None,
) -> tuple[Labels, LabelKind]:
    """The labels in one column, or in several that form a row."""
    table, origin = column.table, origin_of(column.table, column.name)
    cells: Any
    declared = stacked = None
    is_stored = False
    if isinstance(column.name, list):
        asked = options if like is None else like.options(options.separator)
        cells, stacked = _side_by_side(table, column.name, asked)
    else:
        declared, cells = table.class_names.get(column.name), table.columns[column.name]
        is_stored = origin.column is not None and any(type(cell) is np.ndarray for cell in cells)
        numbers = as_numbers(cells)
        cells = plain_cells(table, column.name) if numbers is None else numbers
    return read_cells(
        cells,
        origin,
        options,
        like,
        path=path,
        pad_value=pad_value,
        declared_names=declared,
        column_names=stacked,
        is_stored=is_stored,
    )


def _side_by_side(
    table: ListedTable, names: list[Name], options: LabelOptions
) -> tuple[Any, list[str] | None]:
    """A cell for each row, and the name of each of its places if those mean something."""
    if options.mode in ("tags", "sequence"):
        rows = zip(*(plain_cells(table, name) for name in names), strict=True)
        lists = [[as_id(cell) for cell in row if not is_empty(cell)] for row in rows]
        if options.mode == "sequence":
            return [" ".join(row) for row in lists], None
        if {text.lower() for row in lists for text in row} - _FLAGS:
            return lists, None
    names = in_order_of_names(names, options.class_names)
    return np.stack([numbers_of(table, name) for name in names], axis=1), list(map(str, names))


def numbers_of(table: ListedTable, name: Name) -> Array:
    """One number for each row. Integers stay integers."""
    numbers = as_numbers(table.columns[name])
    if numbers is None or numbers.dtype.kind == "f":
        numbers = read_labels(Column(table, name), LabelOptions("float"))[0].values
    if numbers.ndim != 1 or len(numbers) != len(table.lines):
        raise origin_of(table, name).refusal("one number", 0, table.columns[name])
    return numbers


def _floats_of(table: ListedTable, name: Name) -> Array:
    return convert(numbers_of(table, name), np.dtype(np.float32), may_round=True)


def read_weights(column: Column) -> Array:
    weights = _floats_of(column.table, column.name)
    if negative := np.flatnonzero(weights < 0).tolist():
        raise DataError(f"Sample weights must not be negative: {column.table.where(negative)}.")
    return weights


def read_input(column: Column) -> Array:
    """Integers stay integers, other numbers are float32, and several columns are a row."""
    table, name = column.table, column.name
    if isinstance(name, list):
        return np.stack([_floats_of(table, own) for own in name], axis=1)
    cells = plain_cells(table, name)
    require_filled(table, name, cells)
    if (numbers := as_numbers(cells)) is None:
        texts = list(map(str, cells))
        first_rows = {text: row for row, text in reversed(list(enumerate(texts)))}
        check_not_numbers(list(first_rows), origin_of(table, name).among(first_rows.values()))
        return np.array(texts, object)
    if numbers.dtype.kind in "biu":
        return narrow_integers(numbers)
    return _floats_of(table, name) if numbers.ndim == 1 else numbers.astype(np.float32)


def rows_with_stray_labels(column: Column, missing: list[int], options: LabelOptions) -> list[int]:
    """The rows without a file whose label no row with a file has, such as a header."""
    if not missing:
        return []
    strays, absent = set(), set(missing)
    for name in column.names:
        labels = [_texts_in(cell, options) for cell in plain_cells(column.table, name)]
        known = {text for row, texts in enumerate(labels) if row not in absent for text in texts}
        new = {text for row in missing for text in labels[row]} - known
        new -= set(options.class_names or ())
        if all(map(is_number, known)):
            new = {text for text in new if not is_number(text)}
        elif not options.class_names:
            _tell_of_moved_classes(column.table, new, known)
        strays |= {row for row in missing if labels[row] & new}
    return sorted(strays)


def _tell_of_moved_classes(table: ListedTable, dropped: set[str], kept: set[str]) -> None:
    last = max(kept, default="")
    if early := sorted(name for name in dropped if "" < name < last):
        warn(
            f"Only rows without a file have the labels {some_of(early)} in {table.name}, so those "
            "get no class number, and the classes after them move up. Pass `class_names` to fix "
            "the numbers."
        )


def _texts_in(cell: Any, options: LabelOptions) -> set[str]:
    """The names or numbers in one cell, as text."""
    if isinstance(cell, str) and (group := saved_group(cell)) is not None:
        cell = group
    elif isinstance(cell, str) and options.separator:
        cell = cell.split(options.separator)
    elif isinstance(cell, str) and options.mode == "sequence":
        cell = re.split(r"[\s,]+", cell)
    return _flattened(cell)


def _flattened(cell: Any) -> set[str]:
    if isinstance(cell, GROUPS):
        return {text for item in cell for text in _flattened(item)} - {""}
    return {str(cell).strip()}


def as_column(name: str, values: Any, count: int) -> Column | None:
    """A list, an array, a Series or a DataFrame with one value for each file, by position."""
    if values is None or isinstance(values, Column):
        return values
    if hasattr(values, "columns") and hasattr(values, "to_numpy"):
        values = values.to_numpy()
    elif hasattr(values, "to_list"):
        values = values.to_list()
    elif hasattr(values, "__array__"):
        values = np.asanyarray(values)
    is_list = isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0
    is_list = is_list and not isinstance(values, str | bytes)
    if not is_list or len(values) != count:
        found = f"{len(values):,}" if is_list else repr(values)[:100]
        raise ArgumentError(
            f"`{name}` must list one value for each of the {count:,} paths. Found {found}."
        )
    return listed(name, values)
