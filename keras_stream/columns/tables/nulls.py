"""Values that stand for a null in every format: NaN, and those that the user names."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.columns.tables.cells import NUMBERS, TEXT, Cells, ColumnRequest


class _Marks(NamedTuple):
    """The user's `na_values`, as text and as numbers."""

    texts: frozenset[str]
    numbers: list[int | float]


@functools.lru_cache(16)
def _marks(na_values: tuple[str, ...]) -> _Marks:
    texts, numbers = set(na_values), list[int | float]()
    for text in na_values:
        with contextlib.suppress(ValueError):
            number = float(text.replace(",", ".").replace("\u2212", "-"))
            if number.is_integer():
                number = int(text) if text.lstrip("-").isdigit() else int(number)
                texts |= {str(number), f"{number}.0"}
            numbers.append(number)
    return _Marks(frozenset(texts), numbers)


def mark_nulls(cells: Cells, want: ColumnRequest) -> Cells:
    """The same cells, with a null for each NaN and for each of `want.na_values`."""
    marks = _marks(want.na_values or ())
    for row, problem in list(cells.problems.items()):
        if isinstance(problem.value, str | int | float) and str(problem.value) in marks.texts:
            del cells.problems[row]
            cells.nulls[row] = True
    if cells.form and cells.form.kind == NUMBERS:
        _mark_numbers(cells, marks.numbers, want.default)
    elif cells.form and cells.form.kind == TEXT:
        is_name = want.is_one_label and not cells.form.shape  # No class is called "".
        if texts := marks.texts | {""} if is_name and "" in cells.values else marks.texts:
            _mark_texts(cells, texts)
    return cells


def _mark_numbers(cells: Cells, numbers: list[int | float], default: Any) -> None:
    values = cells.values
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            marked = np.isin(values, np.array(numbers, float).astype(values.dtype))
        if not (isinstance(default, float) and np.isnan(default)):  # It would be put back.
            marked |= np.isnan(values)
    elif values.dtype.kind in "iu" and numbers:
        limits = np.iinfo(values.dtype)
        whole = [number for number in numbers if isinstance(number, int)]
        possible = [number for number in whole if limits.min <= number <= limits.max]
        marked = np.isin(values, np.array(possible, values.dtype))
    else:
        return
    if cells.sizes is None:
        marked[list(cells.problems)] = False
    if marked.any():
        _clear(cells, marked)


def _clear(cells: Cells, marked: Array) -> None:
    cells.values, cells.places = np.where(marked, cells.values.dtype.type(0), cells.values), None
    if cells.sizes is None:
        cells.nulls = cells.nulls | marked
    else:
        cells.gaps = marked if cells.gaps is None else cells.gaps | marked


def _mark_texts(cells: Cells, texts: frozenset[str]) -> None:
    for row, value in enumerate(cells.values):
        if isinstance(value, list):
            cells.values[row] = [None if item in texts else item for item in value]
        elif value in texts:
            cells.values[row], cells.nulls[row] = None, True
            if cells.places is not None:
                cells.places[row] = -1
