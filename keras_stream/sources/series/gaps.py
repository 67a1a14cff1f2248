"""Tells the gaps in a series from its ordinary steps in time."""

import datetime
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, is_real
from keras_stream._util.trees import Array
from keras_stream.columns.dates.parts import THURSDAY
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.sources.series.times import USUAL_STEPS_IN_A_GAP, Times

_ROUNDING = 1e-4
_HOUR, _DAY = np.timedelta64(1, "h"), np.timedelta64(1, "D")
_SHORTEST_NIGHT = 6 * _HOUR
_SATURDAY = 5
"""Counted from Monday."""
_TWO_WEEKS = 14
_SAME_INTERVAL = 0.02
"""By how much two intervals between pauses may differ, and still be one rhythm."""
_MOST_REGULAR_BY_CHANCE = 1 / 3
_MOST_LOST = 0.25
_COUNTERS = ((100, 59), (1000, 366))
"""For the last two or three digits of a date or a time of day, the most that they count to."""
_WEEK = 7


class Rhythm(NamedTuple):
    """What the times of some rows have settled, which fewer rows could not show again."""

    usual_step: Any
    shortest_step: Any
    """The usual step of the series that has the shortest."""
    open_days: Array | None
    """For daily rows, True for each day of the week that has them."""
    hours: Array
    """The hours of the week that have rows, if the times are dates."""


class Gaps(NamedTuple):
    """The gaps among the steps of some series."""

    places: Array
    """The place of the row after each gap."""
    are_chosen: bool = True
    """True if the user's `max_gap` decided."""
    doubt: str = ""
    """Why they may be pauses that a window should run across, and not missing rows."""
    fixes: tuple[Fix, ...] = ()
    rhythm: Rhythm | None = None
    """What they were judged by, unless `max_gap` decided."""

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


def find_gaps(read: Times, begins_series: Array, max_gap: Any, like: Rhythm | None = None) -> Gaps:
    """The gaps in times that rise within each series. `begins_series` has a flag for each step."""
    times, within = read.values, ~begins_series
    steps, places = np.diff(times)[within], np.flatnonzero(within) + 1
    if not steps.size:
        return NO_GAPS
    if max_gap is not None:
        limit = _as_limit(max_gap, steps.dtype, read.unit)
        return Gaps(places[_without_clock_changes(steps).astype(float) > limit])
    series = begins_series.cumsum()[within]
    own_steps, like = _median_steps(steps, series), _comparable(like, read)
    rhythm = _rhythm(times, steps, own_steps, like)
    # A series that is sparser than the others has gaps.
    is_long, doubt = steps / np.minimum(own_steps, rhythm.usual_step) > USUAL_STEPS_IN_A_GAP, ""
    ends, lengths = times[places[is_long]], steps[is_long]
    if rhythm.open_days is not None and not rhythm.open_days.all():
        is_long &= np.diff(_working_days(times, rhythm.open_days))[within] > 1
        doubt = "The rows are working days, so these may be holidays."
    elif _are_carries(times, rhythm.usual_step, ends, lengths):
        doubt = (
            "They lie where the last digits start again, as in a year with a week. If the numbers "
            "are dates, parse them first, as with `pandas.to_datetime`."
        )
    elif _recur(ends, lengths, series[is_long]):
        doubt = "They recur, as nights and weekends do."
    elif _are_closing_times(times, rhythm, ends, lengths):
        doubt = "No row has such a time, so they may be nights or weekends."
    if like and (is_long.all() or like.shortest_step / _median(steps) > USUAL_STEPS_IN_A_GAP):
        raise DataError(
            f"`times` has steps of {_spelt(like.usual_step)} in the original sequence, but of "
            f"{_spelt(_median(steps))} here, so a window would span another time. Resample the "
            "rows, or give the original sequence a `max_gap` that allows both."
        )
    if not is_long.any():
        return NO_GAPS._replace(rhythm=rhythm)
    fixes = (
        _max_gap_fix(steps.max(), "to let windows run across them all"),
        _max_gap_fix(steps[~is_long].max(), "to end windows at each longer step"),
    )
    return Gaps(places[is_long], False, doubt, fixes, rhythm)


def _comparable(like: Rhythm | None, read: Times) -> Rhythm | None:
    """The rhythm in the terms of these times, or `None` if only one of the two has dates."""
    has_dates = read.values.dtype.kind in "mM"
    if like is None or isinstance(like.usual_step, np.timedelta64) == has_dates:
        return like
    if read.unit is None:
        return None
    return like._replace(
        usual_step=like.usual_step * read.unit, shortest_step=like.shortest_step * read.unit
    )


def _rhythm(times: Array, steps: Array, own_steps: Array, like: Rhythm | None) -> Rhythm:
    usual_step = _median(steps) if like is None else like.usual_step
    hours, open_days = np.zeros(0, np.int64) if like is None else like.hours, None
    if times.dtype.kind == "M":
        hours = np.union1d(hours, np.flatnonzero(np.bincount(_hours_of_the_week(times))))
        if abs(usual_step / _DAY - 1) <= 0.1:
            open_days = _open_days(times, None if like is None else like.open_days)
    return Rhythm(usual_step, own_steps.min(), open_days, hours)


def _without_clock_changes(steps: Array) -> Array:
    """Among rows that are whole days apart, a step with one hour more has had the clocks set."""
    if steps.dtype.kind != "m" or _median(steps) < _DAY - _HOUR:
        return steps
    is_changed = (steps > _DAY) & (steps % _DAY == _HOUR)
    return np.where(is_changed, (steps - _HOUR).astype(steps.dtype), steps)


def _as_limit(max_gap: Any, step_type: np.dtype[Any], unit: np.timedelta64 | None) -> float:
    """The user's `max_gap`, in the unit of the steps. `unit` is what a number counts in dates."""
    if unit is not None and is_real(max_gap):
        return float(max_gap * (unit / np.ones((), step_type)))
    is_dated = step_type.kind == "m"
    if is_dated and isinstance(max_gap, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(max_gap) / np.ones((), step_type))
    if is_real(max_gap) and (not is_dated or max_gap == np.inf):
        return float(max_gap * (1 + _ROUNDING) if step_type.kind == "f" else max_gap)
    kind, expected = ("dates", "a `datetime.timedelta`") if is_dated else ("numbers", "a number")
    raise ArgumentError(f"`times` has {kind}, so `max_gap` must be {expected}. Found {max_gap!r}.")


def _median_steps(steps: Array, series: Array) -> Array:
    """For each step, the median of those in its series."""
    order = np.lexsort((steps, series))
    starts = series.searchsorted(np.arange(series[-1] + 2))
    own = steps[order[np.maximum(0, (starts[:-1] + starts[1:] - 1) // 2)]]
    return np.asarray(own[series])


def _median(steps: Array) -> Any:
    middle = (len(steps) - 1) // 2
    return np.partition(steps, middle)[middle]


def _days(times: Array) -> Array:
    """The day of each of some daily rows, counted from a Monday."""
    # Counting from the first row keeps a change of the clocks from moving a row to another day.
    days = np.rint((times - times[0]) / _DAY).astype(np.int64)
    return np.asarray(days + times[0].astype("datetime64[D]").astype(np.int64) + THURSDAY)


def _open_days(times: Array, known: Array | None) -> Array:
    days = _days(times)
    is_open = np.bincount(days % _WEEK, minlength=_WEEK) > 0
    if known is not None:
        is_open |= known
    elif np.ptp(days) < _TWO_WEEKS:  # Too short to tell a weekly closing from a missing row.
        is_open[:_SATURDAY] = True
        is_open[_SATURDAY:] = is_open[_SATURDAY:].any()
    return is_open


def _working_days(times: Array, is_open: Array) -> Array:
    """The number of each row's working day."""
    weeks, weekdays = np.divmod(_days(times), _WEEK)
    return np.asarray(weeks * is_open.sum() + is_open.cumsum()[weekdays])


def _hours_of_the_week(times: Array) -> Array:
    return (times.astype("datetime64[h]").astype(np.int64) + 24 * THURSDAY) % (24 * _WEEK)


def _are_carries(times: Array, usual_step: Any, ends: Array, lengths: Array) -> bool:
    """True if a gap only skips digits that no row has, as the one from 202052 to 202101 does."""
    if times.dtype.kind not in "iuf" or usual_step > _WEEK:
        return False
    for scale, most in _COUNTERS:
        before, after = (ends - lengths).astype(float), ends.astype(float)
        restarts = (before >= scale) & (after % scale <= _WEEK) & (after % scale < before % scale)
        if restarts.any() and (times.astype(float) % scale).max() <= most:
            return True
    return False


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


def _are_closing_times(times: Array, rhythm: Rhythm, ends: Array, lengths: Array) -> bool:
    """True if a gap lies on a weekend or at an hour without rows. It need not come twice."""
    if times.dtype.kind != "M" or rhythm.usual_step >= _DAY or np.ptp(times) <= _DAY:
        return False
    gap_hours = _hours_of_the_week((ends - lengths // 2)[lengths >= _SHORTEST_NIGHT])
    if rhythm.usual_step <= _HOUR and not np.isin(gap_hours % 24, rhythm.hours % 24).all():
        return True
    weekdays, gap_weekdays = rhythm.hours // 24, gap_hours // 24
    return not np.isin(gap_weekdays[gap_weekdays >= _SATURDAY], weekdays).all()


def _as_timedelta(step: np.timedelta64) -> datetime.timedelta:
    return datetime.timedelta(microseconds=np.ceil(step / np.timedelta64(1, "us")))


def _spelt(step: Any) -> str:
    text = str(_as_timedelta(step) if isinstance(step, np.timedelta64) else step)
    return text.removesuffix(", 0:00:00")


def _max_gap_fix(step: Any, purpose: str) -> Fix:
    """The advice to pass this step as `max_gap`."""
    if not isinstance(step, np.timedelta64):
        return Fix("max_gap", repr(step.item()), purpose, name=repr(step.item()))
    time = _as_timedelta(step)
    is_whole_days = time == datetime.timedelta(time.days)
    flag = f"{time.days}d" if is_whole_days else f"{time.total_seconds():.15g}s"
    return Fix("max_gap", repr(time), purpose, name=flag)
