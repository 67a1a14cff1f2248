"""Finds the stretches of rows that a window may lie in: one series each, with no gap in time."""

import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import is_real, some_of
from keras_stream._util.trees import Array
from keras_stream.columns.dates.reading import read_date
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.sources.series.gaps import NO_GAPS, Rhythm, find_gaps
from keras_stream.sources.series.row_values import RowValues, joint_ids
from keras_stream.sources.series.times import Times, as_times

EACH_FILE = "__file__"
"""As `series`, it makes each file of a table one."""
_ENDS_IN_A_ZONE = re.compile(r":\d\d(\.\d+)? ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)$", re.IGNORECASE)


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

    has_local_clock = False
    """True if the times were in a zone other than UTC, in which they are held."""

    def __init__(
        self,
        bounds: tuple[int, int],
        series: Sequence[RowValues] = (),
        read: Times | None = None,
        max_gap: Any = None,
        files: UnorderedFiles | None = None,
        is_usable: Array | None = None,
        like: Rhythm | None = None,
        may_reverse: bool = False,
    ) -> None:
        if read is None and max_gap is not None:
            raise ArgumentError("`max_gap` needs `times`.")
        self._first, self._end = bounds
        self._is_usable = is_usable
        self._rows: Array | None = None
        self.is_rearranged = False
        """True if ids or times have ordered the rows, so that the order of the files is lost."""
        self.id_columns: list[Array] = []
        """For each column of `series`, the value of each series."""
        self._times: Array | None = None
        is_new = self._group(series)
        self.gaps, self.max_gap = NO_GAPS, max_gap
        if read is not None:
            times = read.values
            if files and self._going_back(times, is_new).size:
                by_time = _with_files_by_time(files, times)
                is_new = self._group(series, by_time[self._first : self._end])
                self.is_rearranged = True
            if may_reverse:
                self._reverse_falling(times, is_new)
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

    def _group(self, series: Sequence[RowValues], rows: Array | None = None) -> Array:
        """Bring each series together, and return whether each place after the first begins one."""
        if self._is_usable is not None:
            rows = np.arange(self._first, self._end) if rows is None else rows
            rows = rows[self._is_usable[rows]]
        self._rows = rows
        if not series:
            return np.zeros((self._end - self._first if rows is None else len(rows)) - 1, bool)
        ids = self._in_places(joint_ids(series))
        heads = ids[_starts(ids[1:] != ids[:-1])[:-1]]
        if len(np.unique(heads)) < len(heads):
            order = ids.argsort(kind="stable")
            self._rows, ids = self.rows(order), ids[order]
            self.is_rearranged = True
        is_new = np.asarray(ids[1:] != ids[:-1])
        first_rows = self.rows(_starts(is_new)[:-1])
        self.id_columns = [column.at(first_rows) for column in series]
        return is_new

    def _going_back(self, times: Array, is_new: Array) -> Array:
        """The places whose time is no later than the one before it in their series."""
        times = self._in_places(times)
        return np.flatnonzero((times[1:] <= times[:-1]) & ~is_new) + 1

    def _reverse_falling(self, times: Array, is_new: Array) -> None:
        """Turn each series round if all have their newest row first.

        Rows in no order are not sorted, since they may be those of several series.
        """
        times = self._in_places(times)
        if is_new.all() or not ((times[1:] < times[:-1]) | is_new).all():
            return
        starts = _starts(is_new)
        mirrors = np.repeat(starts[:-1] + starts[1:] - 1, np.diff(starts))
        self._rows, self.is_rearranged = self.rows(mirrors - np.arange(len(times))), True

    def _check_rising(self, times: Array, is_new: Array) -> None:
        if not (back := self._going_back(times, is_new)).size:
            return
        before, row = self.rows(np.array([back[0] - 1, back[0]]))
        fixes = [] if self.id_columns else [Fix("series", purpose="if there are several")]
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

    def series_of(self, places: Array) -> Array:
        """The number of each place's series."""
        return np.asarray(self.series_starts.searchsorted(places, "right") - 1)

    def names(self) -> list[tuple[str, ...]]:
        """The ids of each series as text, by which it is found among those of other rows."""
        return list(zip(*(map(str, ids.tolist()) for ids in self.id_columns), strict=True)) or [()]

    @property
    def has_times(self) -> bool:
        return self._times is not None

    def moment(self, at: Any) -> Any:
        """The user's `at` on the scale of `time_of`."""
        if self._times is None:
            raise ArgumentError(
                "`at` is a time, but the rows have none.", Fix("times", purpose="to the sequence")
            )
        kind = self._times.dtype.kind
        expected = {"M": 'a date such as "2024-01-31"', "m": "a `timedelta`"}.get(kind, "a number")
        error = ArgumentError(f"`at` must be {expected}, as `times` has. Received: {at!r:.100}.")
        if isinstance(at, datetime.timedelta):
            at = np.timedelta64(at)
        is_time = isinstance(at, str | datetime.date | np.datetime64 | np.timedelta64)
        if not (is_time or is_real(at)) or at != at:
            raise error
        try:
            moment = _read_moment(at, self.settled.spelling)
        except (ArgumentError, DataError):
            raise error from None
        if moment.dtype.kind != kind and {moment.dtype.kind, kind} & {"M", "m"}:
            raise error
        if self.has_local_clock and not _ENDS_IN_A_ZONE.search(str(at)):
            raise ArgumentError(
                f'`times` has a time zone, so `at` needs one too, as in "2024-01-31 00:00+01:00". '
                f"Received: {at!r:.100}."
            )
        return moment[0]

    def time_of(self, places: Array) -> Array:
        """The time of each place, or without `times` how far through its series it is."""
        if self._times is not None:
            return self._times[places]
        series, starts = self.series_of(places), self.series_starts
        return np.asarray((places - starts[series]) / np.diff(starts)[series])


def _read_moment(at: Any, spelling: str | None) -> Array:
    """One time. It is written as those of the rows are, or as ISO writes dates."""
    if isinstance(at, datetime.date):
        return read_date(at).utc
    with contextlib.suppress(DataError):
        return as_times(np.array([at]), spelling).values
    if not re.match(r"\d{4}-", str(at)):
        raise DataError(f"{at!r} is no date.")
    return read_date(at).utc


def _starts(is_new: Array) -> Array:
    """The first place of each stretch and the number of places, given a flag for each step."""
    return np.concatenate([[0], np.flatnonzero(is_new) + 1, [len(is_new) + 1]])


def _with_files_by_time(files: UnorderedFiles, times: Array) -> Array:
    """All rows, with the files in the order of their earliest times."""
    starts = _starts(files.of_rows[1:] != files.of_rows[:-1])
    earliest = np.minimum.reduceat(times, starts[:-1])
    return np.repeat(earliest, np.diff(starts)).argsort(kind="stable")
