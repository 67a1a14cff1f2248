"""Finds the stretches of rows that a window may lie in: one series each, with no gap in time."""

import datetime
import warnings
from typing import Any

import numpy as np

from keras_stream._util.checks import is_real
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix

# Months differ by a tenth, and clocks jitter; one missing row doubles the step.
_USUAL_STEPS_IN_A_GAP = 1.5
_ROUNDING = 1e-4


def per_row(name: str, values: Any, count: int) -> Array:
    if getattr(getattr(values, "dtype", None), "tz", None):  # From pandas, in a time zone.
        values = getattr(values, "dt", values).tz_convert(None)
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.empty(0)
    if array.shape != (count,):
        raise ArgumentError(
            f"`{name}` needs one value for each of the {count:,} rows, or the name of a table's "
            f"column. Received: {values!r:.100}."
        )
    return array


def _as_times(values: Array) -> Array:
    if values.dtype.kind in "OSUT":
        try:
            with warnings.catch_warnings(action="ignore"):  # It tells that it turns zones to UTC.
                values = values.astype(str).astype("datetime64[us]")
        except ValueError as error:
            raise DataError(
                f"`times` must be numbers, or dates as in 2024-01-31 13:00 ({error}). For other "
                "spellings, parse them first, and pass the result."
            ) from None
    if values.dtype.kind not in "iufmM":
        raise ArgumentError(f"`times` must be numbers or dates. Found {values.dtype}.")
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in "YM":
        values = values.astype("datetime64[D]")  # Months and years have no one length.
    if (missing := np.flatnonzero(values != values)).size:
        raise DataError(f"`times` has no value in row {missing[0]:,} (counted from 0).")
    return values


def _usual_steps(steps: Array, series: Array) -> Array:
    """The median step of each series, but no longer than that of all: a sparse one has gaps."""
    order = np.lexsort((steps, series))
    starts = series.searchsorted(np.arange(series[-1] + 2))
    own = steps[order[np.maximum(0, (starts[:-1] + starts[1:] - 1) // 2)]]
    return np.asarray(np.minimum(own, np.sort(steps)[(len(steps) - 1) // 2])[series], float)


def _longest_step(steps: Array, series: Array, max_gap: Any) -> Any:
    is_dated = steps.dtype.kind == "m"
    if max_gap is None:
        return _usual_steps(steps, series) * _USUAL_STEPS_IN_A_GAP
    if is_dated and isinstance(max_gap, datetime.timedelta | np.timedelta64):
        return np.timedelta64(max_gap) / np.ones((), steps.dtype)
    if is_real(max_gap) and (not is_dated or max_gap == np.inf):
        return max_gap * (1 + _ROUNDING * (steps.dtype.kind == "f"))
    expected = "a `datetime.timedelta`" if is_dated else "a number"
    raise ArgumentError(f"For these `times`, `max_gap` must be {expected}. Found {max_gap!r}.")


class Runs:
    """Its places count through the rows with each series together, which they need not be."""

    def __init__(self, first: int, end: int, series: Any, times: Any, max_gap: Any) -> None:
        if times is None and max_gap is not None:
            raise ArgumentError("`max_gap` needs `times`.")
        self._first, self.gaps, self.has_own_limit = first, 0, max_gap is not None
        self._order: Array | None = None
        self._ids: Array | None = None
        self._times: Array | None = None
        is_new = np.zeros(0, bool)
        if series is not None:
            is_new = self._group(series[first:end])
        self.series_starts = np.r_[0, np.flatnonzero(is_new) + 1, end - first]
        if times is not None:
            is_new = np.zeros(end - first - 1, bool) if series is None else is_new
            is_new = is_new | self._gaps(_as_times(times), is_new, max_gap)
        self.starts = np.r_[0, np.flatnonzero(is_new) + 1, end - first]

    def _group(self, ids: Array) -> Array:
        """Whether each place after the first begins a series."""
        ids = (
            ids.astype(str) if ids.dtype.hasobject and all(ids == ids) and None not in ids else ids
        )
        if ids.dtype.hasobject or (ids != ids).any():
            raise DataError("`series` has no value in some rows. Fill these in, or drop them.")
        is_new = ids[1:] != ids[:-1]
        heads = ids[np.r_[0, np.flatnonzero(is_new) + 1]]
        if len(np.unique(heads)) < len(heads):
            self._order = ids.argsort(kind="stable")
            ids = ids[self._order]
            is_new = ids[1:] != ids[:-1]
        self._ids = ids[np.r_[0, np.flatnonzero(is_new) + 1]]
        return np.asarray(is_new)

    def _gaps(self, times: Array, is_new: Array, max_gap: Any) -> Array:
        self._times = times = times[self.rows(np.arange(len(is_new) + 1))]
        if (back := np.flatnonzero((times[1:] <= times[:-1]) & ~is_new)).size:
            raise DataError(
                f"`times` must rise within a series, but row {self.rows(back[:1] + 1)[0]:,} "
                f"(counted from 0) has {times[back[0] + 1]} after {times[back[0]]}. Sort the rows "
                "by time, and drop repeated ones.",
                *[Fix("series", purpose="if there are several")] * (self._ids is None),
            )
        gaps = np.zeros(len(is_new), bool)
        if (within := ~is_new).any():
            steps, series = np.diff(times)[within], is_new.cumsum()[within]
            gaps[within] = steps.astype(float) > _longest_step(steps, series, max_gap)
        self.gaps = int(gaps.sum())
        return gaps

    @property
    def is_sorted_by_id(self) -> bool:
        """Whether the series had to be gathered, which puts them in the order of their ids."""
        return self._order is not None

    def rows(self, places: Array) -> Array:
        rows: Array = places if self._order is None else self._order[places]
        return np.add(rows, self._first) if self._first else rows

    def _series_of(self, places: Array) -> Array:
        return np.asarray(self.series_starts.searchsorted(places, "right") - 1)

    def ids(self, places: Array) -> Array | None:
        return None if self._ids is None else self._ids[self._series_of(places)]

    def time_of(self, places: Array) -> Array:
        """Without times, it is how far through its series each place is."""
        if self._times is not None:
            return self._times[places]
        series, starts = self._series_of(places), self.series_starts
        return np.asarray((places - starts[series]) / np.diff(starts)[series])
