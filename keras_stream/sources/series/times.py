"""Reads the `times` of windows as numbers or dates, however they are written."""

import contextlib
import datetime
import re
import warnings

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


def as_times(values: Array) -> Array:
    """Numbers, `datetime64` or `timedelta64`. `values` has no nulls, and may be text."""
    if values.dtype.kind in "OSUT":
        values = _of_texts([str(text).strip() for text in values.astype(str).tolist()])
    if values.dtype.kind not in "iufmM":
        raise ArgumentError(f"`times` must be numbers or dates. Found {values.dtype}.")
    if values.dtype.kind in "iuf" and (dates := _of_digits(values)) is not None:
        values = dates
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in "YM":
        return values.astype("datetime64[D]")  # Months and years have no one length.
    return values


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


def _of_texts(texts: list[str]) -> Array:
    for number_type in (np.int64, np.float64):
        with contextlib.suppress(ValueError, OverflowError):
            return np.array(texts, number_type)
    if all(map(_ISO_START.match, texts)):
        # NumPy warns that it turns time zones into UTC, which is what we want.
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            return np.array(texts, "datetime64[us]")
    return _of_local_dates(texts)


def _of_local_dates(texts: list[str]) -> Array:
    """Dates as spreadsheets write them. All of them together must leave only one reading."""
    readings: list[list[datetime.datetime]] = []
    most_read = 0
    for spelling in (day + clock for day in _DAYS for clock in _CLOCKS):
        dates: list[datetime.datetime] = []
        with contextlib.suppress(ValueError):
            for text in texts:
                dates.append(datetime.datetime.strptime(text, spelling))
            readings.append(dates)
        most_read = max(most_read, len(dates))
    if not readings:
        odd = texts[most_read]
        if most_read == 0 and _ISO_START.match(odd):
            odd = next((text for text in texts if not _ISO_START.match(text)), odd)
        raise DataError(
            "`times` must be numbers, or dates in one spelling such as 2024-01-31 13:00. "
            f"Found {odd!r:.60}. {_PARSE_THEM}"
        )
    if readings[0] != readings[-1]:
        raise DataError(
            f"In `times` such as {texts[-1]!r}, either the day or the month may come first. "
            + _PARSE_THEM
        )
    return np.array(readings[0], "datetime64[us]")
