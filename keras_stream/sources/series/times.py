"""Reads the `times` of windows as numbers or dates, however they are written."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.columns.dates.parts import THURSDAY
from keras_stream.columns.dates.patterns import DAY_FIRST, MONTH_FIRST
from keras_stream.columns.dates.reading import FIRST_SHORT_YEAR, GIVE_FORMAT, as_text, read_column
from keras_stream.errors import ArgumentError, DataError

# Ten digits from 1900000000 on are no Unix time before the year 2030.
_FIRST_YEAR, _LAST_YEAR = 1900, 2199
_DIGITS_OF_DATES = (6, 8, 10, 12, 14)
_PARTS_AFTER_THE_YEAR = (("M", 1), ("D", 1), ("h", 0), ("m", 0), ("s", 0))
"""The unit of each pair of digits in 20240131235959, and what it counts from."""
_PLAIN = "plain numbers"
_WEEKS, _DAYS_OF_YEARS, _SHORT_YEARS = "yyyyww", "yyyyddd", "yymmdd"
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
    """Read values without nulls, which may be text.

    `like` is the user's `date_format`, or else the `spelling` of earlier rows.
    """
    spelling = None
    is_format = like not in (None, "", _PLAIN, DAY_FIRST, MONTH_FIRST, *_COUNTS)
    if is_format and values.dtype.kind in "iufOSUT":
        return _of_dates(list(map(as_text, values.tolist())), like)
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
    return _of_digits(whole + np.where(whole // 10**4 < FIRST_SHORT_YEAR, 20, 19) * 10**6)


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
    return _of_dates(texts, None if like in (_PLAIN, *_COUNTS) else like)


def _of_dates(texts: list[str], date_format: str | None) -> Times:
    """Dates in UTC, so that no step changes with the clocks."""
    try:
        dates, spelling = read_column(texts, date_format or "")
    except DataError as error:
        raise DataError(f"`times` {error.problem}.", *error.fixes) from None
    if (unread := np.isnat(dates.local)).any():
        raise DataError(
            "`times` must be numbers, or dates that read only one way, such as 2024-01-31 13:00. "
            f"Found {texts[unread.argmax()]!r:.60}.",
            GIVE_FORMAT,
        )
    return Times(dates.utc, spelling or None)
