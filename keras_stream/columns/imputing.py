"""The option `impute`: which columns it is for, and the values that it finds for their nulls.

A store keeps a mark in place of each such null, so that one copy and one cache serve every split.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING, as_dtype, is_float
from keras_stream._util.trees import Array, in_blocks
from keras_stream.columns.listed.table import Name
from keras_stream.columns.numbers import MISSING_WORDS, is_plain_integer
from keras_stream.columns.rows import Rows, Store
from keras_stream.columns.statistics import MOST_FREQUENT, STRATEGIES, fit_columns
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnType
from keras_stream.errors import ArgumentError, Fix, warn

NULL_NUMBER = math.nan
NULL_TEXT = "\ufdd0"
"""Unicode keeps this character for a program's own use."""
NULL_CODE = -1
_BLOCK_VALUES, _LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 1 << 21, 1 << 8, 1 << 16

StoreRows = Sequence[tuple[Store, Array | range]]


def checked_impute(impute: Any, allowed: Sequence[str] = STRATEGIES) -> Any:
    """The option as it was given: `None`, one of the `allowed` strategies, or a dict of those."""
    if impute is None:
        return None
    for strategy in impute.values() if isinstance(impute, Mapping) else [impute]:
        if isinstance(strategy, str) and strategy in allowed:
            continue
        problem = (
            f"`impute` must be one of {some_of(allowed)}, or a dict from columns to those. Found "
            f"{strategy!r:.200}."
        )
        if isinstance(strategy, str) and strategy == "previous":
            raise ArgumentError(f"{problem} Only the rows of a `WindowSequence` have an order.")
        raise ArgumentError(problem, Fix("default", purpose="to fill nulls with a fixed value"))
    return impute


def strategy_for(
    column: Name, form: ColumnType, impute: Any, cast: str | None, is_coded: bool
) -> str | None:
    """How the nulls of an input are filled. One strategy for all passes over what it cannot fill.

    Args:
        cast: The type that the user has chosen for the column.
        is_coded: True for a column of `categorical`.
    """
    is_named = isinstance(impute, Mapping)
    strategy: str | None = impute.get(column) if is_named else impute
    if strategy is None:
        return None
    is_category = is_coded or bool(form.class_names)
    if form.shape or form.kind not in (NUMBERS, TEXT) or (form.unit and not cast):
        why = f"it holds {'times' if form.unit else form}"
    elif cast not in (None, STRING) and not is_float(as_dtype(cast)):
        why = f"`cast` makes it {cast}, and imputed numbers are floats"
    elif is_category and not is_named:
        return MOST_FREQUENT
    elif (is_category or form.kind == TEXT) and strategy != MOST_FREQUENT:
        why = f"categories and text have no {strategy}, only a {MOST_FREQUENT!r} value"
    else:
        return strategy
    if is_named:
        raise ArgumentError(
            f"`impute` cannot fill {column!r}: {why}.",
            Fix("default", f"{{{column!r}: ...}}", "to fill it with a fixed value"),
        )
    return None


def describe(strategies: Mapping[Name, str]) -> str:
    """The same words for the same strategies, whatever the order of the columns."""
    by_name = {str(column): strategy for column, strategy in strategies.items()}
    return f"`impute={dict(sorted(by_name.items()))}`" if strategies else ""


def fit_values(
    strategies: Mapping[Name, str], texts: Sequence[Name], rows: StoreRows, has_na_values: bool
) -> dict[str, Any]:
    """The value for each column's nulls. That of `texts` is text, or `None` if they have none."""
    coded = set(texts)
    numbers = [column for column in strategies if column not in coded]

    def blocks() -> Iterator[list[Array]]:
        for store, indices in rows:
            for block in _good_rows(store, indices, numbers):
                yield [block.numbers(column) for column in numbers]

    fitted = fit_columns([strategies[column] for column in numbers], blocks, numbers)
    found: dict[Name, Any] = dict(zip(numbers, fitted, strict=True))
    for column, counts in _count_texts(texts, rows).items():
        word = None if has_na_values else _word_for_gaps(counts)
        found[column] = word or _most_frequent(counts)
    if empty := [column for column, value in found.items() if value is None]:
        warn(
            f"No training row has a value in {some_of(empty)}, so `impute` fills in 0, or for "
            "categories the code after the last. A model can learn nothing from such a column: "
            "leave it out with `exclude`."
        )
        found |= {column: 0.0 for column in empty if column not in coded}
    return {str(column): found[column] for column in strategies}


def _good_rows(store: Store, indices: Array | range, columns: Sequence[Name]) -> Iterator[Rows]:
    size = min(_MOST_BLOCK_ROWS, max(_LEAST_BLOCK_ROWS, _BLOCK_VALUES // len(store.forms)))
    for own in in_blocks(indices if columns else range(0), size):
        if (rows := store.pick_good(own, columns)).indices.size:
            yield rows


def _count_texts(columns: Sequence[Name], rows: StoreRows) -> dict[Name, Counter[str]]:
    totals: dict[Name, Counter[str]] = {column: Counter() for column in columns}
    for store, indices in rows:
        counts = {column: np.zeros(len(store.codes[column]), np.int64) for column in columns}
        for block in _good_rows(store, indices, columns):
            for column in columns:
                np.add.at(counts[column], block.numbers(column), 1)
        for column in columns:
            totals[column].update(
                dict(zip(store.codes[column], counts[column].tolist(), strict=True))
            )
    return totals


def _word_for_gaps(counts: Counter[str]) -> str | None:
    """The word, such as `NA`, that a column without nulls has in their place.

    The model has learnt it as a category, and pandas or a client's JSON makes a null of it.
    """
    if counts[NULL_TEXT]:
        return None
    return _most_frequent(Counter({word: counts[word] for word in MISSING_WORDS}))


def _most_frequent(counts: Counter[str]) -> str | None:
    """Of texts that are equally frequent it takes the smallest, as scikit-learn does."""
    del counts[NULL_TEXT]
    most = max(counts.values(), default=0)
    if not most:
        return None
    tied = [text for text, count in counts.items() if count == most]
    return min(tied, key=int) if all(map(is_plain_integer, tied)) else min(tied)
