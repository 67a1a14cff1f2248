"""Cells from the text of a CSV file. The first rows settle a column's type."""

import contextlib
import functools
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Array
from keras_stream.columns.numbers import (
    NO_NUMBER_WORDS,
    TRUTH_WORDS,
    is_number,
    is_plain_integer,
    numbers_and_mark,
    without_digit_groups,
)
from keras_stream.columns.tables.cells import NUMBERS, TEXT, Cells, ColumnRequest, ColumnType
from keras_stream.columns.tables.python_cells import from_python
from keras_stream.errors import located
from keras_stream.formats.arrow.cells import texts_of

CELL_PADDING = " \t\u00a0\ufeff\0\x1a"
_NOT_FINITE = re.compile(r"[-+]?(inf(inity)?|nan)", re.IGNORECASE)
_ID = re.compile(r"[-+]?0[0-9]+")
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FIRST_CELLS = 8


class Spelling(NamedTuple):
    """How a file writes numbers."""

    usual: str
    """See `Conventions.usual_mark`."""
    decimal: str | None
    earlier: str = ""
    """The decimal mark that the column has in the table that this one is read like, or in
    the earlier rows of this one."""


def from_text(column: Any, are_exact: Array, want: ColumnRequest, spelling: Spelling) -> Cells:
    """One column. Text keeps the spaces at its ends only in the rows that `are_exact`."""
    trimmed = pc.utf8_trim(column, CELL_PADDING)
    form = want.form or _cast_form(want.cast)
    if form is None or form.kind != TEXT:
        words = NO_NUMBER_WORDS if want.na_values is None else want.na_values
        present, nulls = _without(trimmed, words)
        # Most columns of text show it at once, and most of numbers are as Arrow reads them.
        likely = form or _form(list(filter(None, present[:_FIRST_CELLS].to_pylist())))
        if likely and likely.kind == NUMBERS and likely.dtype != "bool":
            values = _plain_numbers(present, "float" in likely.dtype, spelling)
            if values is not None:
                mark = "." if values.dtype.kind == "f" and _has_point(present) else ""
                return Cells(likely._replace(dtype=values.dtype.name), values, nulls, decimal=mark)
        if form is None:
            is_text = likely and likely.kind == TEXT
            form = likely if is_text else _form(pc.unique(present).drop_null().to_pylist())
        if form and form.kind != TEXT:
            return _spelt_numbers(present.to_pylist(), want._replace(form=form), spelling)
    texts = pc.if_else(are_exact, column, trimmed) if are_exact.any() else trimmed
    texts, nulls = _without(texts, want.na_values or ())
    return Cells(form, texts_of(texts, want), nulls)


def _has_point(texts: Any) -> bool:
    samples = (texts[:_FIRST_CELLS], texts)
    return any(pc.match_substring(sample, ".").true_count for sample in samples)


@functools.lru_cache(16)
def _lookup(words: frozenset[str] | tuple[str, ...]) -> Any:
    return pc.SetLookupOptions(pa.array(["", *words], pa.string()))


def _without(texts: Any, words: frozenset[str] | tuple[str, ...]) -> tuple[Any, Array]:
    """The texts with a null for each empty one and for these words, and where the nulls are."""
    are_words = pc.is_in(texts, options=_lookup(words))
    nulls = np.array(are_words)
    return pc.if_else(are_words, None, texts) if nulls.any() else texts, nulls


def _cast_form(cast: str | None) -> ColumnType | None:
    if cast is None:
        return None
    return ColumnType(TEXT) if cast == STRING else ColumnType(NUMBERS, cast)


def _form(texts: list[str]) -> ColumnType | None:
    if not texts:
        return None
    if all(is_plain_integer(without_digit_groups(text)) for text in texts):
        digits = map(without_digit_groups, texts)
        fits = all(len(text) < 19 or (len(text) < 21 and abs(int(text)) < 2**63) for text in digits)
        # A longer one can only be an id.
        return ColumnType(NUMBERS, "int64") if fits else ColumnType(TEXT)
    if all(text.lower() in TRUTH_WORDS for text in texts):
        return ColumnType(NUMBERS, "bool")
    if all(is_number(text) or _NOT_FINITE.fullmatch(text) for text in texts):
        return ColumnType(NUMBERS, "float64")
    return ColumnType(TEXT)


def _plain_numbers(texts: Any, are_floats: bool, spelling: Spelling) -> Array | None:
    """The numbers, if all are spelt as programs spell them."""
    # Arrow would read ids as numbers, and a point between thousands as the decimal mark.
    unusual = r"^[-+]?0[\dxX]"
    if (spelling.usual != "." or spelling.earlier == ",") and spelling.decimal is None:
        unusual += r"|^[-+]?\d{1,3}\.\d{3}$"
    if are_floats and spelling.decimal == ",":
        return None
    if pc.match_substring_regex(texts, unusual).true_count:
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        numbers = texts.cast(pa.float64() if are_floats else pa.int64())
        values: Array = (numbers.fill_null(0) if numbers.null_count else numbers).to_numpy()
        if not (are_floats and (np.abs(values) >= 2**53).any()):
            return values
    return None


def _spelt_numbers(texts: list[str | None], want: ColumnRequest, spelling: Spelling) -> Cells:
    """Numbers as people spell them. Any other text is a problem of its row."""
    distinct = [text for text in set(texts) if text and (want.cast or not _ID.fullmatch(text))]
    with located("is ambiguous: "):
        numbers, mark = numbers_and_mark(distinct, *spelling)
    values: dict[str | None, Any] = {}
    for text, number in zip(distinct, numbers, strict=True):
        if _INTEGER.fullmatch(digits := without_digit_groups(text)):
            values[text] = int(digits)
        elif number is not None or _NOT_FINITE.fullmatch(text):
            values[text] = float(text) if number is None else number
        elif text.lower() in TRUTH_WORDS:
            values[text] = TRUTH_WORDS[text.lower()]
    cells = from_python([values.get(text, text) for text in texts], want)
    cells.decimal = mark
    return cells
