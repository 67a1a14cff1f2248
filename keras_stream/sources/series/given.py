"""Tells what an argument of windows is: a table or arrays, and names of columns or values."""

import os
from typing import Any

import numpy as np

from keras_stream._util.checks import is_integer
from keras_stream._util.trees import leaves
from keras_stream.columns.listed.table import Name
from keras_stream.errors import ArgumentError
from keras_stream.formats.tables import is_frame, is_hub_dataset
from keras_stream.sources.arrays.source import ArraySource
from keras_stream.sources.series.readers import RowReader
from keras_stream.sources.series.runs import EACH_FILE

_ARRAY_ENDINGS = (".npy", ".npz", ".h5", ".hdf", ".hdf5", ".zarr")


def is_table(data: Any) -> bool:
    """True unless it is arrays, or a file of them."""
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, str | os.PathLike):
        return not os.fspath(first).lower().rstrip("/").endswith(_ARRAY_ENDINGS)
    return is_frame(data) or is_hub_dataset(data)


def is_column(value: Any) -> bool:
    """True for a name or a number, as opposed to a value for each row."""
    return isinstance(value, str) or (is_integer(value) and value >= 0)


def is_stored(value: Any) -> bool:
    """True for a column that the table itself has."""
    return is_column(value) and value != EACH_FILE


def as_name(column: Any) -> Name:
    return column if isinstance(column, str) else int(column)


def are_series_columns(series: Any) -> bool:
    """True for a list of columns. In a list with an id for each row, the ids recur."""
    if not (isinstance(series, list | tuple) and series and all(map(is_column, series))):
        return False
    return len(set(series)) == len(series)


def are_columns(targets: Any) -> bool:
    """True if `targets` names columns. A list of integers is a target for each row."""
    if is_integer(targets):
        return True
    names = leaves(tuple(targets) if isinstance(targets, list) else targets)
    return bool(names) and all(map(_is_name_or_names, names))


def _is_name_or_names(value: Any) -> bool:
    if isinstance(value, list):
        return are_columns(value)
    return isinstance(value, str) and not value.endswith(".npy")


def tells_order(data: Any, count: int) -> bool:
    """True if the user has put `count` files in order, as a list or as in `part-{1..9}.csv`."""
    if isinstance(data, list):
        return len(data) == count
    return not isinstance(data, str | os.PathLike) or "{" in os.fspath(data)


def array_rows(argument: str, arrays: Any) -> RowReader:
    """The reader of the arrays that are given as this argument."""
    if type(arrays) is list:  # A list of rows is one array here, as in Keras.
        try:
            arrays = np.asarray(arrays)
        except ValueError:
            raise ArgumentError(f"The rows of `{argument}` differ in shape.") from None
    return RowReader(ArraySource(arrays, None, None, x_name=argument))
