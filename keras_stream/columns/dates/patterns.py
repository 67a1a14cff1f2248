"""The spellings of dates, as regular expressions whose groups have the names of their parts."""

import re
from collections.abc import Mapping
from typing import Any

from keras_stream.errors import ArgumentError

DAY_FIRST, MONTH_FIRST = "day first", "month first"
EPOCHS = {
    "unix_s": (10**9, 0),
    "unix_ms": (10**6, 0),
    "unix_us": (10**3, 0),
    "unix_ns": (1, 0),
    "excel": (86_400 * 10**9, 25_569),
}
"""The formats of numbers that count time: the nanoseconds in a step, and the count at 1970."""
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

DateFormat = str | Mapping[Any, str] | None
"""The user's `date_format`: one for all columns, or a dict by column."""

_YEAR, _MONTH, _DAY = r"(?P<year>\d{4})", r"(?P<month>1[0-2]|0?[1-9])", r"(?P<day>[0-3]?\d)"
_NAME = (
    "(?P<name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_WEEKDAY = "(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_ZONE = r"(?P<zone>z|(?:utc|gmt)?[-+]\d\d(?::?\d\d)?|utc|gmt)"
_SPACE = r"[\s\x{a0}\x{202f}]"
_CLOCK = (
    rf"(?:(?:t|_|,?{_SPACE}+(?:at )?)(?P<hour>\d\d?)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    rf"{_SPACE}*(?P<half>[ap]\.?m\.?)?{_SPACE}*{_ZONE}?)?"
)
_BEFORE, _ORDINAL = rf"(?:{_WEEKDAY}\.?,? +)?", r"(?:st|nd|rd|th|\.)?"

EITHER_ORDER = rf"{_BEFORE}(?P<first>\d\d?)(?:[-/]|\. ?)(?P<next>\d\d?)(?:[-/]|\. ?){_YEAR}{_CLOCK}"
"""Only the other dates of its column can tell whether such a date starts with its day."""
ISO = rf"{_YEAR}-{_MONTH}-{_DAY}{_CLOCK}"
USUAL = (
    rf"{_YEAR}(?:[-/年]|\. ?){_MONTH}(?:[-/月]|\. ?){_DAY}[日.]?{_CLOCK}",
    EITHER_ORDER,
    rf"{_BEFORE}{_DAY}{_ORDINAL}[-/ ]?{_NAME}\.?,?[-/ ]?{_YEAR}{_CLOCK}",
    rf"{_BEFORE}{_NAME}\.?[-/ ]{_DAY}{_ORDINAL}(?:, ?|[-/ ]){_YEAR}{_CLOCK}",
    rf"{_YEAR}[-/ ]{_NAME}[-/ ]{_DAY}{_CLOCK}",
    # Other years would be Unix times or ids.
    r"(?P<year>(?:19|20|21)\d\d)(?P<month>\d\d)(?P<day>\d\d)"
    rf"(?:[t _]?(?P<hour>\d\d)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d))?)?{_ZONE}?)?",
    rf"{_YEAR}[-/]{_MONTH}",
    rf"{_NAME}\.?[-/ ]{_YEAR}",
)
"""What is read without a `date_format`. A year of two digits is not, as it may be the day."""

_DIRECTIVES = {
    "Y": _YEAR,
    "y": r"(?P<short_year>\d\d)",
    "m": _MONTH,
    "b": _NAME,
    "B": _NAME,
    "d": r"(?P<day>3[01]|[12]\d|0?[1-9])",
    "j": r"(?P<day_of_year>\d{1,3})",
    "a": _WEEKDAY,
    "A": _WEEKDAY,
    "H": r"(?P<hour>2[0-3]|[01]?\d)",
    "I": r"(?P<hour>1[0-2]|0?[1-9])",
    "p": "(?P<half>[ap]m)",
    "M": r"(?P<minute>[0-5]?\d)",
    "S": r"(?P<second>[0-5]?\d)",
    "f": r"(?P<fraction>\d+)",
    "z": _ZONE,
    "%": "%",
}


def pattern_of(date_format: str) -> str:
    """The pattern for a format of `strptime`."""
    pieces = []
    for directive, space, other in re.findall(r"%(.?)|(\s+)|(.)", date_format):
        if space or other:
            pieces.append(f"{_SPACE}+" if space else re.escape(other))
        else:
            pieces.append(_DIRECTIVES.get(directive, ""))
    groups = re.findall(r"\?P<(\w+)>", "".join(pieces))
    if not (all(pieces) and groups) or len(set(groups)) < len(groups):
        raise ArgumentError(
            f'`date_format` must be a format such as "%d/%m/%Y", with each part once and only '
            f"{' '.join(f'%{letter}' for letter in _DIRECTIVES)}, or else one of "
            f"{[DAY_FIRST, MONTH_FIRST, *EPOCHS]}. Received: {date_format!r:.100}."
        )
    return "".join(pieces)


def check_date_format(given: Any) -> DateFormat:
    """The user's `date_format`, with text for the name of each column."""
    if given is None:
        return None
    for one in given.values() if isinstance(given, Mapping) else [given]:
        if not isinstance(one, str):
            raise ArgumentError(
                '`date_format` must be a format such as "%d/%m/%Y", or a dict of them by column. '
                f"Received: {given!r:.100}."
            )
        if one not in (DAY_FIRST, MONTH_FIRST, *EPOCHS):
            pattern_of(one)
    return given if isinstance(given, str) else {str(name): one for name, one in given.items()}


def format_for(given: DateFormat, column: object) -> str:
    """The format that the user has given for a column, or else empty text."""
    return (given.get(str(column)) if isinstance(given, Mapping) else given) or ""
