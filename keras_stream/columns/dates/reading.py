"""Reads many texts as dates. A format is the user's, or an order that a column has shown."""

import contextlib
import datetime
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.columns.dates.patterns import (
    DAY_FIRST,
    EITHER_ORDER,
    EPOCHS,
    ISO,
    MONTH_FIRST,
    MONTHS,
    USUAL,
    pattern_of,
)
from keras_stream.columns.numbers import NO_NUMBER_WORDS
from keras_stream.errors import DataError, Fix

MOMENT = "datetime64[us]"
FIRST_SHORT_YEAR = 69
"""As in `strptime`, 69 is 1969 and 68 is 2068."""
GIVE_FORMAT = Fix("date_format", purpose='with its spelling, such as "%d/%m/%y" or "unix_s"')
NULL_WORDS = NO_NUMBER_WORDS | {"", "NaT"}
"""The texts that stand for a null among dates."""
_ORDERS = ("", DAY_FIRST, MONTH_FIRST)
_LATEST_MICROSECOND = 253_402_300_800 * 10**6  # The year 10000.

Texts = Sequence[str | None]


class Dates(NamedTuple):
    """Dates as their own clock shows them. What is no date is NaT."""

    local: Array
    offsets: Array
    """How far each is ahead of UTC, which is 0 where that is not said."""

    @property
    def utc(self) -> Array:
        return np.asarray(self.local - self.offsets)


class UnknownOrderError(DataError):
    """Some dates may start with the day or with the month, and `find_order` must tell."""


def read_dates(texts: Texts, date_format: str = "") -> Dates:
    """The dates that these texts spell. Each distinct text is read once.

    Raises:
        UnknownOrderError: If there is no `date_format`, and the texts have need of an order.
    """
    distinct, places = _distinct(texts)
    dates = _of_distinct(distinct, date_format)
    return Dates(dates.local[places], dates.offsets[places])


def find_order(column: Iterable[Texts]) -> str:
    """Whether the day or the month comes first, by the first date in a column that shows it.

    `read_dates` refuses any later date that disagrees. If no date depends on it, either will do,
    and the result is empty.
    """
    unclear = None
    for texts in column:
        distinct, _ = _distinct(texts)
        found = _Found(distinct, EITHER_ORDER)
        first, second = found.number("first"), found.number("next")
        shown = np.flatnonzero(_shows_day(first, second) | _shows_day(second, first))
        if shown.size:
            return DAY_FIRST if first[shown[0]] > len(MONTHS) else MONTH_FIRST
        differ = (first != second) & (np.maximum(first, second) <= len(MONTHS))
        if unclear is None and differ.any():
            unclear = found.text(differ.argmax())
    if unclear is not None:
        raise DataError(
            f"has dates such as {unclear!r}, in which either the day or the month may come first",
            Fix("date_format", f'"{DAY_FIRST}"'),
            Fix("date_format", f'"{MONTH_FIRST}"'),
        )
    return ""


def read_column(texts: Texts, date_format: str = "") -> tuple[Dates, str]:
    """All texts of a column as dates, and the format with which to read further ones."""
    with contextlib.suppress(UnknownOrderError):
        return read_dates(texts, date_format), date_format
    order = find_order([texts])
    return read_dates(texts, order or DAY_FIRST), order


def read_date(value: Any, date_format: str = "") -> Dates:
    """One text, number, `datetime`, `date` or `datetime64`. The result has arrays of one item."""
    if isinstance(value, datetime.date | np.datetime64):
        value = value.astype(MOMENT) if isinstance(value, np.datetime64) else value.isoformat()
        date_format = ""
    dates, _ = read_column([text := as_text(value)], date_format)
    if np.isnat(dates.local[0]):
        raise DataError(no_date(text, date_format), GIVE_FORMAT)
    return dates


def as_text(value: object) -> str:
    """A cell as the text of its date. One gap makes pandas turn 20240131 into a float."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def no_date(text: object, date_format: str) -> str:
    """What is wrong with a cell that was read as NaT, to follow the name of its column."""
    how = "that reads only one way" if date_format in _ORDERS else f"as {date_format!r} spells it"
    return f"holds {text!r:.60}, which is no date {how}"


def _distinct(texts: Texts) -> tuple[Any, Array]:
    import pyarrow as pa  # Most workers need no Arrow.
    import pyarrow.compute as pc

    coded = pa.array(texts, pa.large_string()).fill_null("").dictionary_encode()
    return pc.utf8_trim_whitespace(coded.dictionary), coded.indices.to_numpy()


def _of_distinct(texts: Any, date_format: str) -> Dates:
    import pyarrow as pa
    import pyarrow.compute as pc

    dates = Dates(np.full(len(texts), "NaT", MOMENT), np.zeros(len(texts), "timedelta64[m]"))
    patterns: Sequence[str]
    if date_format in _ORDERS:
        patterns = USUAL
        with contextlib.suppress(pa.ArrowInvalid):  # Plain ISO dates need no pattern.
            filled = pc.if_else(pc.equal(texts, ""), None, texts)
            local = filled.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False)
            return dates._replace(local=local)
    elif date_format in EPOCHS:
        patterns = [r"(?P<count>-?\d{1,19}(?:\.\d+)?)", ISO]
    else:
        # Typed dates come as ISO text, which is clear unless the format has the day second.
        is_like_iso = date_format.startswith("%Y-%d")
        patterns = [pattern_of(date_format), *([] if is_like_iso else [ISO])]
    left = np.arange(len(texts))
    for pattern in patterns:
        found = _Found(texts.take(left), pattern)
        if found.places.size:
            own = left[found.places]
            dates.local[own] = (
                _counted(found, date_format) if "count" in found else _local(found, date_format)
            )
            dates.offsets[own] = _offsets(found)
            left = np.delete(left, found.places)
        if not left.size:
            break
    return dates


class _Found:
    """The groups of a pattern, in those texts that fit it."""

    def __init__(self, texts: Any, pattern: str) -> None:
        import pyarrow.compute as pc

        groups = pc.extract_regex(texts, f"(?i)^(?:{pattern})$")
        self.places = np.flatnonzero(np.array(groups.is_valid()))
        self._texts, self._groups = texts, groups.drop_null()

    def __contains__(self, group: str) -> bool:
        return bool(self._groups.type.get_field_index(group) >= 0)

    def text(self, at: Any) -> str:
        return str(self._texts[int(self.places[at])].as_py())

    def number(self, group: str, absent: int = 0, read: Any = int, dtype: Any = np.int64) -> Array:
        """What `read` makes of a group of each text. It gets each distinct one once."""
        if group not in self:
            return np.full(len(self.places), absent, dtype)
        coded = self._groups.field(group).dictionary_encode()
        numbers = [read(text.lower()) if text else absent for text in coded.dictionary.to_pylist()]
        return np.asarray(np.array(numbers, dtype)[coded.indices.to_numpy()])


def _counted(found: _Found, date_format: str) -> Array:
    step, start = EPOCHS[date_format]

    def microseconds(text: str) -> float:
        if "." in text:  # A fraction of a day may fall just short of its second.
            return round((float(text) - start) * step / 1000, -3 if start else 0)
        return (int(text) - start) * step // 1000

    counts = found.number("count", read=microseconds, dtype=np.float64)
    is_date = np.abs(counts) < _LATEST_MICROSECOND
    moments = np.where(is_date, counts, 0).round().astype(np.int64).astype(MOMENT)
    return np.where(is_date, moments, np.datetime64("NaT"))


def _shows_day(day: Array, month: Array) -> Array:
    return np.asarray((day > len(MONTHS)) & (day <= 31) & (month >= 1) & (month <= len(MONTHS)))


def _day_and_month(found: _Found, order: str) -> tuple[Array, Array]:
    if "name" in found:
        month = found.number("name", read=lambda name: MONTHS.index(name[:3]) + 1)
        return found.number("day", 1), month
    if "first" not in found:
        return found.number("day", 1), found.number("month", 1)
    if not order:
        raise UnknownOrderError(f"has dates such as {found.text(0)!r} in no known order")
    day, month = found.number("first"), found.number("next")
    if order == MONTH_FIRST:
        day, month = month, day
    # To skip such a row would leave those that only seem to agree.
    if (disagrees := _shows_day(month, day)).any():
        raise DataError(
            f"has the date {found.text(disagrees.argmax())!r}, but its dates are read with the "
            f"{order}. Write all in one order",
            Fix("date_format", purpose="with a format that fits the rows to keep"),
        )
    return day, month


def _local(found: _Found, order: str) -> Array:
    year = found.number("year", 1900)
    if "short_year" in found:
        year = found.number("short_year")
        year += np.where(year < FIRST_SHORT_YEAR, 2000, 1900)
    day, month = _day_and_month(found, order)
    start = (year - 1970).astype("datetime64[Y]")
    if "day_of_year" in found:
        day = found.number("day_of_year")
    else:
        start = start.astype("datetime64[M]") + (month - 1)
    days = start.astype("datetime64[D]") + (day - 1)
    hour, minute, second = map(found.number, ("hour", "minute", "second"))
    half = found.number("half", -1, lambda text: text.startswith("p"))
    is_date = (days.astype(start.dtype) == start) & (month >= 1) & (month <= len(MONTHS))
    is_date &= (hour <= np.where(half < 0, 23, 12)) & (minute < 60) & (second < 60)
    hour = np.where(half < 0, hour, hour % 12 + 12 * half)
    fraction = found.number("fraction", read=lambda digits: int(digits[:6].ljust(6, "0")))
    moments = days.astype(MOMENT) + ((hour * 60 + minute) * 60 + second) * 10**6 + fraction
    return np.where(is_date, moments, np.datetime64("NaT"))


def _offsets(found: _Found) -> Array:
    def minutes(zone: str) -> int:
        signed = zone.lstrip("utcgmz").replace(":", "").ljust(5, "0")
        return (int(signed[1:3]) * 60 + int(signed[3:])) * (-1 if signed[0] == "-" else 1)

    return found.number("zone", read=minutes).astype("timedelta64[m]")
