"""The columns that say where each row's segment of a recording starts and ends."""

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.trees import Array
from keras_stream.columns.listed.cells import as_numbers, plain_cells, require_filled
from keras_stream.columns.listed.table import ListedTable, Name
from keras_stream.errors import DataError
from keras_stream.media.segments import seconds_in


def read_times(table: ListedTable, start: Name | None, end: Name | None) -> Array | None:
    """Each row's start and end in seconds, or `None` if neither column is named."""
    if start is None and end is None:
        return None
    times = np.empty((len(table.lines), 2))
    times[:, 0] = 0 if start is None else _seconds(table, start)
    times[:, 1] = np.inf if end is None else _seconds(table, end)
    if rows := np.flatnonzero(times[:, 1] <= times[:, 0]).tolist():
        raise DataError(
            f"`end` must be after `start`, but {table.name} has an empty or swapped segment in "
            f"{counted(len(rows), 'row')}: {table.where(rows, times.tolist())}. `end` is a time in "
            "the recording, not a duration. Correct or remove the rows."
        )
    return times


def _seconds(table: ListedTable, name: Name) -> Array:
    cells = plain_cells(table, name)
    require_filled(table, name, cells)
    # Labels are float32, which after an hour would be off by several samples.
    seconds = as_numbers(cells)
    if seconds is None or seconds.ndim != 1:
        seconds = np.array([_number(cell) for cell in cells])
    if rows := np.flatnonzero(~np.isfinite(seconds) | (seconds < 0)).tolist():
        raise DataError(
            f"{table.about(name)} must hold seconds from the start of the recording, such as "
            f"12.5 or 0:00:12.5. Found {table.where(rows, cells)}. Convert it to such times."
        )
    return seconds


def _number(cell: object) -> float:
    try:
        if isinstance(cell, str):
            return seconds_in(cell)
        return float(cell) if isinstance(cell, int | float) else np.nan
    except (ValueError, OverflowError):
        return np.nan
