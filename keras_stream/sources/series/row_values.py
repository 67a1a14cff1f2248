"""The `series` or `times` of windows, from an array or from a table's column."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_stream._util.trees import Array, spread
from keras_stream.columns.dates.reading import read_dates
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.sources.series.times import Times, as_times

_MOST_CODES = 1 << 31
_TEXTS_TO_JUDGE = 32


class RowValues(NamedTuple):
    """One value for each row. Text is a number too, so that it needs no object for each row."""

    values: Array
    texts: list[str] | None
    """The text for each number, if the values are text."""
    missing: Array
    """True for the rows that have no value."""
    zone: str = ""
    """The time zone of typed dates, which the values have in UTC."""

    @classmethod
    def of_array(cls, argument: str, given: Any, count: int) -> Self:
        """From anything that NumPy takes for an array of `count` values."""
        if zone := getattr(getattr(given, "dtype", None), "tz", None):  # From pandas.
            given = getattr(given, "dt", given).tz_convert(None)
        try:
            values = np.asarray(given)
        except ValueError:
            values = np.empty(0)
        if values.shape != (count,):
            raise ArgumentError(
                f"`{argument}` needs one value for each of the {count:,} rows, or a table's "
                f"column. Received: {given!r:.100}."
            )
        if values.dtype.kind not in "OSUT":
            return cls(values, None, values != values, str(zone or ""))
        cells = values.tolist()
        try:
            distinct = [cell for cell in dict.fromkeys(cells) if not _is_null(cell)]
        except TypeError:
            raise ArgumentError(f"`{argument}` has a list in place of one row's value.") from None
        code_of = {cell: code for code, cell in enumerate(distinct)}
        codes = np.fromiter((code_of.get(cell, -1) for cell in cells), np.int32, count)
        return cls(codes.clip(0), list(map(_as_text, distinct)), codes < 0)

    def check_filled(self, argument: str, bounds: tuple[int, int], may_skip: bool) -> None:
        """Raise if a row within `bounds` has no value. With `may_skip`, it could be left out."""
        missing = self.missing[slice(*bounds)]
        if not missing.any():
            return
        fixes = [Fix("on_error", '"skip"', "to leave such rows out")] if may_skip else []
        raise DataError(
            f"`{argument}` has no value, or none that can be read, in row "
            f"{bounds[0] + missing.argmax():,} (counted from 0). Fill it in, or drop the row.",
            *fixes,
        )

    def as_ids(self) -> Array:
        """Numbers that sort as the values do."""
        if self.texts is None:
            return self.values
        ranks = np.unique(np.array(self.texts, str), return_inverse=True)[1]
        return ranks.astype(np.int32)[self.values]

    def at(self, rows: Array) -> Array:
        """The numbers or texts of some rows."""
        values = self.values[rows]
        return values if self.texts is None else np.array(self.texts, str)[values]

    def has_local_clock(self, spelling: str | None) -> bool:
        """True for dates in a time zone other than UTC."""
        if self.texts is None:
            return self.zone not in ("", "UTC", "+00:00")
        some = [self.texts[at] for at in spread(len(self.texts), _TEXTS_TO_JUDGE)]
        try:
            return bool(read_dates(some, spelling or "").offsets.any())
        except (ArgumentError, DataError):  # Such as numbers of weeks.
            return False

    def as_times(self, like: str | None = None) -> Times:
        """Numbers or dates. A row without a value gets that of another."""
        if self.texts is not None:
            distinct, spelling = as_times(np.array(self.texts, object), like)
            return Times(distinct[self.values], spelling)
        values = self.values
        if self.missing.any():
            values = np.where(self.missing, values[self.missing.argmin()], values)
        return as_times(values, like)


def joint_ids(columns: Sequence[RowValues]) -> Array:
    """A number for each row, which sorts as its values in these columns do."""
    ids = columns[0].as_ids()
    for column in columns[1:]:
        ids, more = _as_codes(ids), _as_codes(column.as_ids())
        ids *= more.max() + 1
        ids += more
    return ids


def _as_codes(ids: Array) -> Array:
    """Small numbers from 0 on, in the same order. Only others than those need sorting."""
    if ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < _MOST_CODES:
        return ids.astype(np.int64)
    return np.unique(ids, return_inverse=True)[1].astype(np.int64, copy=False)


def _as_text(cell: object) -> str:
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)


def _is_null(cell: object) -> bool:
    """True for `None`, NaN, NaT and pandas' NA, none of which equals itself as a value does."""
    is_itself = cell == cell
    return cell is None or not (isinstance(is_itself, bool | np.bool_) and is_itself)
