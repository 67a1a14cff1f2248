"""The parts of a feature's dates, such as `date.month`, which are found as a record is read."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING, as_dtype, convert
from keras_stream._util.trees import Array, in_blocks
from keras_stream.columns.dates.parts import part_of
from keras_stream.columns.dates.patterns import DAY_FIRST
from keras_stream.columns.dates.reading import (
    GIVE_FORMAT,
    NULL_WORDS,
    UnknownOrderError,
    as_text,
    find_order,
    no_date,
    read_column,
    read_dates,
)
from keras_stream.columns.rows import Store
from keras_stream.errors import DataError
from keras_stream.formats.tfrecord.recoding import filling_in

NO_NUMBER = np.iinfo(np.int64).min
"""Stands for the date of a record that lacks it, where dates are numbers."""
_BLOCK_ROWS = 256


def _texts(values: Array) -> list[str]:
    return ["" if value == NO_NUMBER else as_text(value) for value in values.ravel().tolist()]


def settle_format(store: Store, feature: str, date_format: str) -> str:
    """The format of a feature's dates. Only an unknown order costs more than a few records."""

    def blocks() -> Iterator[list[str]]:
        for indices in in_blocks(range(len(store)), _BLOCK_ROWS):
            rows = store.pick_good(indices, [feature])
            texts = _texts(rows.numbers(feature)) if rows.indices.size else []
            if texts := [text for text in texts if text.strip() not in NULL_WORDS]:
                yield texts

    first = next(later := blocks(), [])
    try:
        dates = read_dates(first, date_format)
    except UnknownOrderError:
        date_format = find_order(itertools.chain([first], later))
        dates = read_dates(first, date_format or DAY_FIRST)
    if first and np.isnat(dates.local).all():
        raise DataError(no_date(first[0], date_format), GIVE_FORMAT)
    return date_format


@dataclasses.dataclass(frozen=True)
class DatePart:
    """Turns the decoded dates of a feature into one of their parts."""

    name: str
    date_format: str
    dtype: str
    default: Any

    def __call__(self, values: Array) -> Array:
        texts = _texts(values)
        dates, order = read_column(texts, self.date_format)
        if order != self.date_format:  # These few records must not decide for themselves.
            raise DataError(f"it has dates such as {texts[0]!r}, unlike the first", GIVE_FORMAT)
        absent = np.isnat(dates.local)
        for text in itertools.compress(texts, absent):
            if text.strip() not in NULL_WORDS:
                raise DataError(f"it {no_date(text, order)}", GIVE_FORMAT)
            if self.default is None:
                raise DataError("its date is missing in this record", filling_in(self.name))
        parts = part_of(dates.local, self.name.rpartition(".")[2])
        if self.dtype == STRING:
            parts = parts.astype(str).astype(object)
        else:
            parts = convert(parts, as_dtype(self.dtype), may_round=True)
        if absent.any():
            parts[absent] = self.default
        return parts.reshape(values.shape)
