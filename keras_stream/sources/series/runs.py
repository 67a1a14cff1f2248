"""Finds the stretches of rows that a window may lie in: one series each, with no gap in time."""

from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.sources.series.gaps import NO_GAPS, Rhythm, find_gaps
from keras_stream.sources.series.row_values import RowValues
from keras_stream.sources.series.times import Times

EACH_FILE = "__file__"
"""As `series`, it makes each file of a table one."""


class UnorderedFiles(NamedTuple):
    """The files of a table, where the user has not said in which order their rows follow."""

    paths: list[str]
    of_rows: Array
    """The number of each row's file."""


class SettledTimes(NamedTuple):
    """What the times of some rows have shown, by which those of other rows are read."""

    spelling: str | None = None
    rhythm: Rhythm | None = None


class Runs:
    """The stretches of rows that windows are cut from.

    A place is a row's position once each series is together and in order, which the rows of a
    table need not be. `starts` has the first place of each stretch, and then the number of places.
    """

    def __init__(
        self,
        bounds: tuple[int, int],
        series: RowValues | None = None,
        read: Times | None = None,
        max_gap: Any = None,
        files: UnorderedFiles | None = None,
        is_usable: Array | None = None,
        like: Rhythm | None = None,
    ) -> None:
        if read is None and max_gap is not None:
            raise ArgumentError("`max_gap` needs `times`.")
        self._first, self._end = bounds
        self._is_usable = is_usable
        self._rows: Array | None = None
        self.is_rearranged = False
        """True if ids or times have ordered the rows, so that the order of the files is lost."""
        self._ids: Array | None = None
        self._times: Array | None = None
        is_new = self._group(series)
        self.gaps = NO_GAPS
        if read is not None:
            times = read.values
            if files and self._going_back(times, is_new).size:
                by_time = _with_files_by_time(files, times)
                is_new = self._group(series, by_time[self._first : self._end])
                self.is_rearranged = True
            self._check_rising(times, is_new)
            self._times = self._in_places(times)
            self.gaps = find_gaps(read._replace(values=self._times), is_new, max_gap, like)
        elif files:
            self._check_unjoined(files, is_new)
        self.settled = SettledTimes(None if read is None else read.spelling, self.gaps.rhythm)
        self.series_starts = _starts(is_new)
        self.starts = np.union1d(self.series_starts, self.gaps.places)

    def _in_places(self, per_row: Array) -> Array:
        return per_row[self._first : self._end] if self._rows is None else per_row[self._rows]

    def _group(self, series: RowValues | None, rows: Array | None = None) -> Array:
        """Bring each series together, and return whether each place after the first begins one."""
        if self._is_usable is not None:
            rows = np.arange(self._first, self._end) if rows is None else rows
            rows = rows[self._is_usable[rows]]
        self._rows = rows
        if series is None:
            return np.zeros((self._end - self._first if rows is None else len(rows)) - 1, bool)
        ids, names = series.as_ids()
        ids = self._in_places(ids)
        heads = ids[_starts(ids[1:] != ids[:-1])[:-1]]
        if len(np.unique(heads)) < len(heads):
            order = ids.argsort(kind="stable")
            self._rows, ids = self.rows(order), ids[order]
            self.is_rearranged = True
        is_new = np.asarray(ids[1:] != ids[:-1])
        heads = ids[_starts(is_new)[:-1]]
        self._ids = heads if names is None else names[heads]
        return is_new

    def _going_back(self, times: Array, is_new: Array) -> Array:
        """The places whose time is no later than the one before it in their series."""
        times = self._in_places(times)
        return np.flatnonzero((times[1:] <= times[:-1]) & ~is_new) + 1

    def _check_rising(self, times: Array, is_new: Array) -> None:
        if not (back := self._going_back(times, is_new)).size:
            return
        before, row = self.rows(np.array([back[0] - 1, back[0]]))
        fixes = [Fix("series", purpose="if there are several")] if self._ids is None else []
        raise DataError(
            f"`times` must rise within a series, but row {row:,} (counted from 0) has "
            f"{times[row]} after {times[before]}. Sort the rows by time, and drop repeated ones.",
            *fixes,
        )

    def _check_unjoined(self, files: UnorderedFiles, is_new: Array) -> None:
        """Names do not tell the order of time: day10 sorts before day2."""
        numbers = self._in_places(files.of_rows)
        if not ((numbers[1:] != numbers[:-1]) & ~is_new).any():
            return
        raise ArgumentError(
            f"A series would run on through the files {some_of(files.paths)} in the order of their "
            "names. If that is the order of time, pass them as a list.",
            Fix("times", purpose="to order them by a column"),
            Fix("series", f'"{EACH_FILE}"', "if each file is a series", name=EACH_FILE),
        )

    def rows(self, places: Array) -> Array:
        """The row at each place."""
        if self._rows is not None:
            return self._rows[places]
        return np.add(places, self._first) if self._first else places

    def _series_of(self, places: Array) -> Array:
        return np.asarray(self.series_starts.searchsorted(places, "right") - 1)

    def ids(self, places: Array) -> Array | None:
        """The id of each place's series, if `series` was given."""
        return None if self._ids is None else self._ids[self._series_of(places)]

    def time_of(self, places: Array) -> Array:
        """The time of each place, or without `times` how far through its series it is."""
        if self._times is not None:
            return self._times[places]
        series, starts = self._series_of(places), self.series_starts
        return np.asarray((places - starts[series]) / np.diff(starts)[series])


def _starts(is_new: Array) -> Array:
    """The first place of each stretch and the number of places, given a flag for each step."""
    return np.concatenate([[0], np.flatnonzero(is_new) + 1, [len(is_new) + 1]])


def _with_files_by_time(files: UnorderedFiles, times: Array) -> Array:
    """All rows, with the files in the order of their earliest times."""
    starts = _starts(files.of_rows[1:] != files.of_rows[:-1])
    earliest = np.minimum.reduceat(times, starts[:-1])
    return np.repeat(earliest, np.diff(starts)).argsort(kind="stable")
