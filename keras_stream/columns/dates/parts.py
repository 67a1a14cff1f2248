"""The parts of a date that are columns of their own, such as `date.month`. They equal pandas'."""

from collections.abc import Callable

import numpy as np

from keras_stream._util.trees import Array

PART_DTYPE = "int32"
THURSDAY = 3
"""Counted from Monday. NumPy's day 0 is a Thursday."""


def _count(dates: Array, unit: str) -> Array:
    """Whole units since 1970, rounded down."""
    return dates.astype(f"datetime64[{unit}]").astype(np.int64)


def _days_into(dates: Array, unit: str) -> Array:
    return np.asarray(_count(dates, "D") - _count(dates.astype(f"datetime64[{unit}]"), "D"))


def _weekday(dates: Array) -> Array:
    return np.asarray((_count(dates, "D") + THURSDAY) % 7)


def _week(dates: Array) -> Array:
    """The ISO week, which belongs to the year of its Thursday."""
    thursdays = dates.astype("datetime64[D]") + (THURSDAY - _weekday(dates))
    return np.asarray(_days_into(thursdays, "Y") // 7 + 1)


PARTS: dict[str, Callable[[Array], Array]] = {
    "year": lambda dates: _count(dates, "Y") + 1970,
    "quarter": lambda dates: _count(dates, "M") % 12 // 3 + 1,
    "month": lambda dates: _count(dates, "M") % 12 + 1,
    "week": _week,
    "day": lambda dates: _days_into(dates, "M") + 1,
    **dict.fromkeys(("weekday", "dayofweek", "day_of_week"), _weekday),
    **dict.fromkeys(("dayofyear", "day_of_year"), lambda dates: _days_into(dates, "Y") + 1),
    "hour": lambda dates: _count(dates, "h") % 24,
    "minute": lambda dates: _count(dates, "m") % 60,
    "second": lambda dates: _count(dates, "s") % 60,
}


def split_part(name: object) -> tuple[str, str] | None:
    """The column and the part, if a name is spelt like `date.month`."""
    column, _, part = str(name).rpartition(".")
    return (column, part) if column and part in PARTS else None


def part_of(dates: Array, part: str) -> Array:
    """One of `PARTS` of each `datetime64`. It is 0 for NaT."""
    absent = np.isnat(dates)
    if not absent.any():
        return PARTS[part](dates).astype(PART_DTYPE)
    values = np.zeros(dates.shape, PART_DTYPE)
    values[~absent] = PARTS[part](dates[~absent])
    return values
