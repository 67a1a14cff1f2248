"""Reads the `times` of windows as numbers or dates, however they are written."""

import contextlib
import datetime
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError

# Ten digits from 1900000000 on are no Unix time before the year 2030.
_FIRST_YEAR, _LAST_YEAR = 1900, 2199
_DIGITS_OF_DATES = (6, 8, 10, 12, 14)
_PARTS_AFTER_THE_YEAR = (("M", 1), ("D", 1), ("h", 0), ("m", 0), ("s", 0))
"""The unit of each pair of digits in 20240131235959, and what it counts from."""
_ISO_START = re.compile(r"\d{4}-\d\d(-\d\d|$)")
_DAYS = (
    *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%Y%m%d", "%d.%m.%Y", "%d-%b-%Y", "%d %b %Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%b %d, %Y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_PARSE_THEM = "Parse them first, as with `pandas.to_datetime`, and pass the result as `times`."
_PLAIN, _DAY_FIRST, _MONTH_FIRST = "plain numbers", "day first", "month first"
_WEEKS, _DAYS_OF_YEARS, _SHORT_YEARS = "yyyyww", "yyyyddd", "yymmdd"
_FIRST_SHORT_YEAR = 69
"""As in `strptime`, 69 is 1969 and 68 is 2068."""
THURSDAY = 3
"""Counted from Monday. NumPy's day 0 is a Thursday."""
# Months differ by a tenth, and clocks jitter; one missing row doubles the step.
USUAL_STEPS_IN_A_GAP = 1.5


class Times(NamedTuple):
    """Numbers, `datetime64` or `timedelta64`, and how they were written."""

    values: Array
    spelling: str | None = None
    """The reading that was chosen, where a few of these rows alone may allow another."""

    @property
    def unit(self) -> np.timedelta64 | None:
        """What 1 stands for in dates that would be plain numbers within one month or year."""
        if self.spelling not in _COUNTS:
            return None
        return np.timedelta64(7 if self.spelling == _WEEKS else 1, "D")


def as_times(values: Array, like: str | None = None) -> Times:
    """Read values without nulls, which may be text. `like` is the `spelling` of earlier rows."""
    spelling = None
    if values.dtype.kind in "OSUT":
        texts = [str(text).strip() for text in values.astype(str).tolist()]
        values, spelling = _of_texts(texts, like)
    if values.dtype.kind not in "iufmM":
        raise ArgumentError(f"`times` must be numbers or dates. Found {values.dtype}.")
    if values.dtype.kind in "iuf":
        values, spelling = _of_numbers(values, like)
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in "YM":
        values = values.astype("datetime64[D]")  # Months and years have no one length.
    return Times(values, spelling)


def _of_numbers(numbers: Array, like: str | None) -> Times:
    if like in _COUNTS and (dates := _COUNTS[like](numbers)) is not None:
        return Times(dates, like)
    if like != _PLAIN and (dates := _of_digits(numbers)) is not None:
        return Times(dates)
    readings = [
        Times(dates, spelling)
        for spelling, read in _COUNTS.items()
        if (dates := read(numbers)) is not None and _closes_a_jump(numbers, dates)
    ]
    return readings[0] if len(readings) == 1 else Times(numbers, _PLAIN)


def _closes_a_jump(numbers: Array, dates: Array) -> bool:
    """True if a jump in the numbers, as from 202152 to 202201, is an ordinary step in the dates."""
    distinct, firsts = np.unique(numbers, return_index=True)
    if len(distinct) < 3:
        return False
    jumps, steps = np.diff(distinct), np.diff(dates[firsts]).astype(float)
    usual_jump, usual_step = (np.quantile(own, 0.5, method="lower") for own in (jumps, steps))
    shrinks = jumps / usual_jump > USUAL_STEPS_IN_A_GAP * steps / usual_step
    longest = steps[~shrinks].max(initial=USUAL_STEPS_IN_A_GAP * usual_step)
    return bool((steps[shrinks] <= longest).any())


def _whole_within(numbers: Array, low: int, end: int) -> Array | None:
    if not low <= float(numbers.min()) <= float(numbers.max()) < end:
        return None
    whole = numbers.astype(np.int64)
    return whole if (whole == numbers).all() else None


def _years_and_rest(numbers: Array, scale: int) -> tuple[Array, Array] | None:
    whole = _whole_within(numbers, _FIRST_YEAR * scale, (_LAST_YEAR + 1) * scale)
    if whole is None:
        return None
    return (whole // scale - 1970).astype("datetime64[Y]"), whole % scale


def _of_weeks(numbers: Array) -> Array | None:
    """The Mondays of ISO weeks such as 202452."""
    if (parts := _years_and_rest(numbers, 100)) is None:
        return None
    years, weeks = parts
    days = years.astype("datetime64[D]")
    # A week belongs to the year of its Thursday.
    thursdays = days + -days.astype(np.int64) % 7 + 7 * (weeks - 1)
    return thursdays - THURSDAY if (thursdays.astype(years.dtype) == years).all() else None


def _of_days_of_years(numbers: Array) -> Array | None:
    """Dates such as 2024366."""
    if (parts := _years_and_rest(numbers, 1000)) is None:
        return None
    years, days = parts
    dates = years.astype("datetime64[D]") + (days - 1)
    return dates if (dates.astype(years.dtype) == years).all() else None


def _of_short_years(numbers: Array) -> Array | None:
    """Dates such as 240131."""
    if (whole := _whole_within(numbers, 10**4, 10**6)) is None:
        return None
    return _of_digits(whole + np.where(whole // 10**4 < _FIRST_SHORT_YEAR, 20, 19) * 10**6)


_COUNTS: dict[str, Callable[[Array], Array | None]] = {
    _WEEKS: _of_weeks,
    _DAYS_OF_YEARS: _of_days_of_years,
    _SHORT_YEARS: _of_short_years,
}
"""Spellings that many plain numbers fit too, so that only their steps can prove them."""


def _of_digits(numbers: Array) -> Array | None:
    """The dates, if all numbers are dates such as 202401, 20240131 or 202401311300."""
    low, high = numbers.min(), numbers.max()
    for digits in _DIGITS_OF_DATES:
        scale = 10 ** (digits - 4)
        if _FIRST_YEAR * scale <= float(low) and float(high) < (_LAST_YEAR + 1) * scale:
            break
    else:
        return None
    whole = numbers.astype(np.int64)
    if (whole != numbers).any():
        return None
    dates: Array = (whole // scale - 1970).astype("datetime64[Y]")
    for unit, first in _PARTS_AFTER_THE_YEAR[: (digits - 4) // 2]:
        scale //= 100
        later = dates + (whole // scale % 100 - first).astype(f"timedelta64[{unit}]")
        if (later.astype(dates.dtype) != dates).any():  # Such as a 13th month.
            return None
        dates = later
    return dates


def _of_texts(texts: list[str], like: str | None) -> Times:
    for number_type in (np.int64, np.float64):
        with contextlib.suppress(ValueError, OverflowError):
            return Times(np.array(texts, number_type))
    if all(map(_ISO_START.match, texts)):
        # NumPy warns that it turns time zones into UTC, which is what we want.
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            return Times(np.array(texts, "datetime64[us]"))
    return _of_local_dates(texts, like)


def _of_local_dates(texts: list[str], like: str | None) -> Times:
    """Dates as spreadsheets write them. All of them together must leave only one reading."""
    readings: dict[str | None, list[datetime.datetime]] = {}
    most_read = 0
    for spelling in (day + clock for day in _DAYS for clock in _CLOCKS):
        dates: list[datetime.datetime] = []
        with contextlib.suppress(ValueError):
            for text in texts:
                dates.append(datetime.datetime.strptime(text, spelling))
            readings[{"%d": _DAY_FIRST, "%m": _MONTH_FIRST}.get(spelling[:2])] = dates
        most_read = max(most_read, len(dates))
    if not readings:
        odd = texts[most_read]
        if most_read == 0 and _ISO_START.match(odd):
            odd = next((text for text in texts if not _ISO_START.match(text)), odd)
        raise DataError(
            "`times` must be numbers, or dates in one spelling such as 2024-01-31 13:00. "
            f"Found {odd!r:.60}. {_PARSE_THEM}"
        )
    if like is not None and like in readings:
        readings = {like: readings[like]}
    (order, dates), *others = readings.items()
    if any(other != dates for _, other in others):
        raise DataError(
            f"In `times` such as {texts[-1]!r}, either the day or the month may come first. "
            + _PARSE_THEM
        )
    return Times(np.array(dates, "datetime64[us]"), None if others else order)
