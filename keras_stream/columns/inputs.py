"""The options `exclude` and `stack`, which choose the columns of `x` and make one row of them."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from keras_stream._util.checks import some_of, suggestion
from keras_stream._util.trees import Tree
from keras_stream.columns.dates.patterns import DAY_FIRST, MONTH_FIRST
from keras_stream.columns.dates.reading import NULL_WORDS, read_dates
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnType
from keras_stream.errors import ArgumentError, DataError, Fix, warn

STACKED = "float32"
_FEW_CATEGORIES = 50


def without(x: Tree, excluded: Collection[Name]) -> Tree:
    """The inputs that are left. A row or a record that loses all its columns goes too."""
    names = set(map(str, excluded))

    def left(tree: Tree) -> Tree:
        if isinstance(tree, dict):
            inner = {name: left(own) for name, own in tree.items()}
            return {name: own for name, own in inner.items() if own is not None} or None
        if isinstance(tree, list):
            return [column for column in tree if str(column) not in names] or None
        return None if str(tree) in names else tree

    if (kept := left(x)) is None:
        raise ArgumentError(f"`exclude` leaves no column for `x`. It names {some_of(excluded)}.")
    return kept


def check_excluded(excluded: Collection[Name], known: Collection[Name]) -> None:
    """A misspelt name must not let an id or a copy of the label through."""
    names = list(dict.fromkeys(map(str, known)))
    for column in excluded:
        if str(column) not in names:
            raise ArgumentError(
                f"`exclude` names {column!r}, but there is no such column."
                f"{suggestion(column, names)} There are {some_of(names, limit=30)}."
            )


def check_stackable(columns: Sequence[Name], forms: Mapping[Name, ColumnType], cast: Tree) -> None:
    for column in columns:
        form, leave_out = forms[column], Fix("exclude", f"[{column!r}]", "to leave it out")
        if form.unit and column not in cast:
            raise ArgumentError(
                f"`stack=True` makes a row of float32, which is too coarse for the times in "
                f"{column!r}. Name their parts in `x`, such as '{column}.month'.",
                leave_out,
                Fix("cast", f'{{{column!r}: "float32"}}', "to round them"),
            )
        if form.kind not in (NUMBERS, TEXT):
            raise ArgumentError(
                f"`stack=True` makes a row of numbers, but {column!r} holds {form}. To read it "
                "beside the row, give `x` as a dict in which the row is a list of columns.",
                leave_out,
            )


def check_no_dates(vocabularies: Mapping[Name, Sequence[str]]) -> None:
    """Refuse to code dates that are stored as text, since every later day would be unknown."""
    for column, values in vocabularies.items():
        texts = [text for text in values if text.strip() not in NULL_WORDS]
        if texts and _are_dates(texts[:1]) and _are_dates(texts):
            raise ArgumentError(
                f"`stack=True` makes a row of numbers, but {column!r} holds dates such as "
                f"{texts[0]!r}. Name their parts in `x`, such as '{column}.month'.",
                Fix("exclude", f"[{column!r}]", "to leave it out"),
                Fix("categorical", f"[{column!r}]", "to give each date a code"),
            )


def _are_dates(texts: Sequence[str]) -> bool:
    if not any(map(str.isdigit, texts[0])):  # Most categories need no pattern.
        return False
    for order in (DAY_FIRST, MONTH_FIRST):
        with contextlib.suppress(DataError):
            return not np.isnat(read_dates(texts, order).local).any()
    return False


def warn_of_ids(vocabularies: Mapping[Name, Sequence[str]], rows: int) -> None:
    """Tell of text that `stack` has coded, although most rows have a value of their own."""
    many = max(_FEW_CATEGORIES, rows // 2)
    if ids := [column for column, values in vocabularies.items() if len(values) > many]:
        warn(
            f"`stack=True` gives each text in {some_of(ids)} a code, but most of them occur once, "
            "as names and ids do. Leave such columns out with `exclude`, or name them in "
            "`categorical` to keep them without this warning."
        )
