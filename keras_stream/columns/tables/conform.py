"""Brings the cells of each chunk to the one form that their column has, or says why not."""

import contextlib
from typing import Any

import numpy as np

from keras_stream._util.dtypes import as_dtype, convert
from keras_stream._util.trees import Array, Shape
from keras_stream.columns.defaults import default_cell
from keras_stream.columns.tables.cells import (
    BYTES,
    NUMBERS,
    Cells,
    ColumnRequest,
    ColumnType,
    Problem,
    misfit,
)
from keras_stream.errors import DataError, Fix

MOST_CODES = 1 << 22
_NULL = Problem("is null or absent", "default")
_NULL_WITHIN = Problem("has a null within its list", "default")
_UNLABELLED = Problem("is -1, which stands for no label", "default")


def conform(cells: Cells, want: ColumnRequest) -> Cells:
    """The cells in their column's form. Each null gets its default, or is one of the `problems`."""
    form, found = want.form, cells.form
    assert form is not None
    if found is not None and _layout(found) != _layout(form):
        if not cells.nulls.all():
            raise DataError(f"holds {found}, but earlier rows hold {form}")
        # Writers give a column of nothing but nulls any type.
        cells, found = Cells.absent(len(cells)), None
    if found is None:
        cells = _untyped(cells, form)
    elif found.unit != form.unit:
        raise DataError(
            f"counts time in {found.unit or 'plain numbers'}, but earlier files count it in "
            f"{form.unit or 'plain numbers'}. Save all with one unit"
        )
    elif found.class_names and form.class_names and found.class_names != form.class_names:
        raise DataError("has other class names than the earlier files, so its numbers differ too")
    if form.kind == NUMBERS:
        _convert(cells, as_dtype(want.cast or form.dtype), bool(want.cast))
        _fill_numbers(cells, form, want.default)
    else:
        _fill_others(cells, form, want.default)
    cells.form = form
    return cells


def _layout(form: ColumnType) -> tuple[str, int, Shape]:
    return form.kind, len(form.shape), form.shape[1:]


def _untyped(cells: Cells, form: ColumnType) -> Cells:
    if not form.shape:
        for row in np.flatnonzero(~cells.nulls).tolist():
            cells.problems[row], cells.values[row] = misfit(cells.values[row], form), None
    if form.kind == NUMBERS:
        inner: Any = form.shape[1:]
        cells.values = np.zeros((0, *inner) if form.shape else len(cells), form.dtype)
        cells.sizes = np.zeros(len(cells), np.int64) if form.shape else None
    return cells


def _rows_of(cells: Cells, items: Array) -> list[int]:
    """The rows that have any of these items of `values`."""
    found = np.flatnonzero(items.reshape(len(items), -1).any(axis=1)) if items.size else items
    if cells.sizes is not None and found.size:
        found = np.unique(cells.sizes.cumsum().searchsorted(found, "right"))
    return list(found.tolist())


def _convert(cells: Cells, dtype: np.dtype[Any], may_round: bool) -> None:
    if cells.values.dtype == dtype:
        return
    cells.places = None
    with contextlib.suppress(DataError):
        cells.values = convert(cells.values, dtype, may_round)
        return
    values, ends = np.zeros(cells.values.shape, dtype), cells.sizes
    for at, item in enumerate(cells.values):
        try:
            values[at] = convert(np.asarray(item), dtype, may_round)
        except DataError:
            row = at if ends is None else int(ends.cumsum().searchsorted(at, "right"))
            cells.problems[row] = misfit(item.tolist(), dtype)
    cells.values = values


def _fill_numbers(cells: Cells, form: ColumnType, default: Any) -> None:
    values, nulls = cells.values, cells.nulls
    why = dict.fromkeys(np.flatnonzero(nulls).tolist(), _NULL)
    if form.class_names and not form.shape:
        why = dict.fromkeys(_rows_of(cells, values == -1), _UNLABELLED) | why
        for row in _rows_of(cells, (values < -1) | (values >= len(form.class_names))):
            cells.problems[row] = Problem(f"is {values[row]}, which is none of its classes")
    if cells.gaps is not None and np.ndim(default) == 0 and default is not None:
        cells.values = values = np.where(cells.gaps, np.array(default, values.dtype), values)
        cells.places = None
    elif cells.gaps is not None:
        cells.problems = dict.fromkeys(_rows_of(cells, cells.gaps), _NULL_WITHIN) | cells.problems
    if default is None:
        cells.problems = why | cells.problems
    elif why:
        fill, cells.places = default_cell(default, values.dtype.name, form.shape), None
        if cells.sizes is None:
            cells.values = values.copy()
            cells.values[list(why)] = fill
        else:
            rows = np.split(values, cells.sizes.cumsum()[:-1])
            rows = [fill if row in why else items for row, items in enumerate(rows)]
            cells.values, cells.sizes = np.concatenate(rows), np.array(list(map(len, rows)))


def _fill_others(cells: Cells, form: ColumnType, default: Any) -> None:
    values, is_list = cells.values, bool(form.shape)
    whole = [] if is_list and isinstance(default, str) else default
    for row in np.flatnonzero(cells.nulls).tolist():
        values[row] = whole
        if default is None:
            cells.problems.setdefault(row, _NULL)
    if is_list:
        for row, texts in enumerate(values):
            if texts and None in texts:
                values[row] = [default if text is None else text for text in texts]
                if not isinstance(default, str):
                    cells.problems[row] = _NULL_WITHIN
    for row in cells.problems:
        values[row] = [] if is_list else b"" if form.kind == BYTES else ""


def coded(cells: Cells, numbers: dict[str, int]) -> Cells:
    """Each distinct value as its number in `numbers`, to which new ones are added."""
    form, values, sizes = cells.form, cells.values, cells.sizes
    assert form is not None
    if len(form.shape) > 1:
        raise DataError("holds lists within lists, which cannot be categories")
    if form.kind == NUMBERS:
        values = _as_texts(values)
    elif form.kind == BYTES:
        values = [content.decode(errors="backslashreplace") for content in values]
    elif form.shape:
        sizes, values = np.array(list(map(len, values))), [text for row in values for text in row]
    if not form.shape:
        for row in cells.problems:
            values[row] = None
    elif form.kind == NUMBERS and cells.problems:  # The zeros that stand in are no categories.
        assert sizes is not None
        are_bad = np.isin(np.arange(len(cells)), list(cells.problems))
        for at in np.flatnonzero(np.repeat(are_bad, sizes)).tolist():
            values[at] = None
    own = {
        text: 0 if text is None else numbers.setdefault(text, len(numbers))
        for text in dict.fromkeys(values)
    }
    codes = np.fromiter(map(own.__getitem__, values), np.int32, len(values))
    if len(numbers) > MOST_CODES:
        raise DataError(
            f"has more than the limit of {MOST_CODES:,} different values for classes or codes",
            Fix("tokenizer", purpose="for free text"),
        )
    shape, sizes = form.shape, sizes if form.shape else None
    return Cells(
        ColumnType(NUMBERS, "int32", shape), codes, cells.nulls, sizes, problems=cells.problems
    )


def _as_texts(values: Array) -> list[str]:
    distinct, places = np.unique(values, return_inverse=True)
    texts = [
        str(int(number)) if float(number).is_integer() else str(number)
        for number in distinct.tolist()
    ]
    spelt: list[str] = np.array(texts, object)[places].tolist()
    return spelt
