"""Tells the gaps in a series from its ordinary steps in time."""

import datetime
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, is_real
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, Fix

# Months differ by a tenth, and clocks jitter; one missing row doubles the step.
_USUAL_STEPS_IN_A_GAP = 1.5
_ROUNDING = 1e-4
_HOUR, _DAY = np.timedelta64(1, "h"), np.timedelta64(1, "D")
_SHORTEST_NIGHT = 6 * _HOUR
_THURSDAY, _SATURDAY = 3, 5
"""Counted from Monday. NumPy's day 0 is a Thursday."""
_TWO_WEEKS = 14
_SAME_INTERVAL = 0.02
"""By how much two intervals between pauses may differ, and still be one rhythm."""
_MOST_REGULAR_BY_CHANCE = 1 / 3
_MOST_LOST = 0.25


class Gaps(NamedTuple):
    """The gaps among the steps of some series."""

    places: Array
    """The place of the row after each gap."""
    are_chosen: bool = True
    """True if the user's `max_gap` decided."""
    doubt: str = ""
    """Why they may be pauses that a window should run across, and not missing rows."""
    fixes: tuple[Fix, ...] = ()

    def check(self, lost: float) -> str:
        """Refuse to lose this share of the windows on a guess, or return what is worth telling."""
        if self.are_chosen or not lost:
            return ""
        loss = (
            f"{max(lost, 0.01):.0%} of the windows cross a gap in `times`, which has "
            f"{counted(len(self.places), 'gap')}."
        )
        if self.doubt or (lost > _MOST_LOST and len(self.places) > 1):
            raise ArgumentError(f"{loss} {self.doubt}".strip(), *self.fixes)
        return f"{loss} They are left out." if lost > _MOST_LOST else ""


NO_GAPS = Gaps(np.zeros(0, np.int64))


def find_gaps(times: Array, begins_series: Array, max_gap: Any) -> Gaps:
    """The gaps in times that rise within each series. `begins_series` has a flag for each step."""
    within = ~begins_series
    steps, places = np.diff(times)[within], np.flatnonzero(within) + 1
    if not steps.size:
        return NO_GAPS
    if max_gap is not None:
        return Gaps(places[steps.astype(float) > _as_limit(max_gap, steps.dtype)])
    series = begins_series.cumsum()[within]
    limits = _usual_steps(steps, series) * _USUAL_STEPS_IN_A_GAP
    is_long, doubt = steps.astype(float) > limits, ""
    if not is_long.any():
        return NO_GAPS
    ends, lengths = times[places[is_long]], steps[is_long]
    if (working_days := _in_working_days(times, steps)) is not None:
        is_long &= np.diff(working_days)[within] > 1
        doubt = "The rows are working days, so these may be holidays."
    elif _recur(ends, lengths, series[is_long]):
        doubt = "They recur, as nights and weekends do."
    elif _are_closing_times(times, _median(steps), ends, lengths):
        doubt = "No row has such a time, so they may be nights or weekends."
    fixes = (
        _max_gap_fix(steps.max(), "to let windows run across them all"),
        _max_gap_fix(steps[~is_long].max(), "to end windows at each longer step"),
    )
    return Gaps(places[is_long], False, doubt, fixes)


def _as_limit(max_gap: Any, step_type: np.dtype[Any]) -> float:
    """The user's `max_gap`, in the unit of the steps."""
    is_dated = step_type.kind == "m"
    if is_dated and isinstance(max_gap, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(max_gap) / np.ones((), step_type))
    if is_real(max_gap) and (not is_dated or max_gap == np.inf):
        return float(max_gap * (1 + _ROUNDING) if step_type.kind == "f" else max_gap)
    kind, expected = ("dates", "a `datetime.timedelta`") if is_dated else ("numbers", "a number")
    raise ArgumentError(f"`times` has {kind}, so `max_gap` must be {expected}. Found {max_gap!r}.")


def _usual_steps(steps: Array, series: Array) -> Array:
    """The median step of each series, but no longer than that of all: a sparse one has gaps."""
    order = np.lexsort((steps, series))
    starts = series.searchsorted(np.arange(series[-1] + 2))
    own = steps[order[np.maximum(0, (starts[:-1] + starts[1:] - 1) // 2)]]
    return np.asarray(np.minimum(own, _median(steps))[series], float)


def _median(steps: Array) -> Any:
    middle = (len(steps) - 1) // 2
    return np.partition(steps, middle)[middle]


def _in_working_days(times: Array, steps: Array) -> Array | None:
    """The number of each row's working day, if rows are daily but skip some days of every week."""
    if times.dtype.kind != "M" or abs(_median(steps) / _DAY - 1) > 0.1:
        return None
    # Counting from the first row keeps a change of the clocks from moving a row to another day.
    days = np.rint((times - times[0]) / _DAY).astype(np.int64)
    days += times[0].astype("datetime64[D]").astype(np.int64)
    is_open = np.bincount((days + _THURSDAY) % 7, minlength=7) > 0
    if np.ptp(days) < _TWO_WEEKS:  # Too short to tell a weekly closing from a missing row.
        is_open[:_SATURDAY] = True
        is_open[_SATURDAY:] = is_open[_SATURDAY:].any()
    if is_open.all():
        return None
    weeks, weekdays = np.divmod(days + _THURSDAY, 7)
    return np.asarray(weeks * is_open.sum() + is_open.cumsum()[weekdays])


def _recur(ends: Array, lengths: Array, series: Array) -> bool:
    """True if the gaps from some length on come at regular intervals, which outages do not."""
    sizes = np.floor(np.log2(lengths.astype(float)))
    for size in np.unique(sizes):
        is_chosen = sizes >= size
        owners, intervals = series[is_chosen], np.diff(ends[is_chosen]).astype(float)
        in_one_series = owners[2:] == owners[:-2]
        is_regular = np.isclose(intervals[1:], intervals[:-1], _SAME_INTERVAL, 0)[in_one_series]
        if is_regular.sum() > _MOST_REGULAR_BY_CHANCE * len(is_regular):
            return True
    return False


def _are_closing_times(times: Array, usual_step: Any, ends: Array, lengths: Array) -> bool:
    """True if a gap lies on a weekend or at an hour without rows. It need not come twice."""
    if times.dtype.kind != "M" or usual_step >= _DAY or np.ptp(times) <= _DAY:
        return False
    middles = (ends - lengths // 2)[lengths >= _SHORTEST_NIGHT]
    hours, gap_hours = (own.astype("datetime64[h]").astype(np.int64) for own in (times, middles))
    if usual_step <= _HOUR and not np.isin(gap_hours % 24, hours % 24).all():
        return True
    weekdays, gap_weekdays = ((own // 24 + _THURSDAY) % 7 for own in (hours, gap_hours))
    return not np.isin(gap_weekdays[gap_weekdays >= _SATURDAY], weekdays).all()


def _max_gap_fix(step: Any, purpose: str) -> Fix:
    """The advice to pass this step as `max_gap`."""
    if not isinstance(step, np.timedelta64):
        return Fix("max_gap", repr(step.item()), purpose, name=repr(step.item()))
    time = datetime.timedelta(microseconds=np.ceil(step / np.timedelta64(1, "us")))
    is_whole_days = time == datetime.timedelta(time.days)
    flag = f"{time.days}d" if is_whole_days else f"{time.total_seconds():.15g}s"
    return Fix("max_gap", repr(time), purpose, name=flag)
