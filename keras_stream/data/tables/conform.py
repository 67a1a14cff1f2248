"""Brings the cells of each chunk to the one form that their column has, or says why not."""

import contextlib
from typing import Any

import numpy as np

from keras_stream._util.dtypes import as_dtype, convert
from keras_stream._util.trees import Array
from keras_stream.data.tables.cells import BYTES, NUMBERS, TEXT, Cells, Form, Problem, Want, misfit
from keras_stream.data.tfrecord.feature import Feature
from keras_stream.errors import DataError, Fix

MOST_CODES = 1 << 22
_NULL = Problem("is null or absent", "default")
_NULL_WITHIN = Problem("has a null within its list", "default")
_UNLABELLED = Problem("is -1, which stands for no label", "default")


def conform(cells: Cells, want: Want) -> Cells:
    """Afterwards there are no nulls: each has its default, or is one of the `problems`."""
    form, found = want.form, cells.form
    assert form is not None
    if found is None:
        cells = _untyped(cells, form)
    elif (found.kind, len(found.shape), found.shape[1:]) != (
        form.kind,
        len(form.shape),
        form.shape[1:],
    ):
        raise DataError(f"holds {found}, but earlier rows hold {form}")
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


def _untyped(cells: Cells, form: Form) -> Cells:
    for row in () if form.shape else np.flatnonzero(~cells.nulls).tolist():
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


def _fill_numbers(cells: Cells, form: Form, default: Any) -> None:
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
        fill, cells.places = (
            Feature(values.dtype, form.shape, default=default)._default_array(),
            None,
        )
        if cells.sizes is None:
            cells.values = values.copy()
            cells.values[list(why)] = fill
        else:
            rows = np.split(values, cells.sizes.cumsum()[:-1])
            rows = [fill if row in why else it for row, it in enumerate(rows)]
            cells.values, cells.sizes = np.concatenate(rows), np.array(list(map(len, rows)))


def _fill_others(cells: Cells, form: Form, default: Any) -> None:
    values, is_list = cells.values, bool(form.shape)
    whole = [] if is_list and isinstance(default, str) else default
    for row in np.flatnonzero(cells.nulls).tolist():
        values[row] = whole
        if default is None:
            cells.problems.setdefault(row, _NULL)
    for row, texts in enumerate(values if is_list else ()):
        if texts and None in texts:
            values[row] = [default if it is None else it for it in texts]
            if not isinstance(default, str):
                cells.problems[row] = _NULL_WITHIN
    for row in cells.problems:
        values[row] = [] if is_list else b"" if form.kind == BYTES else ""


def coded(cells: Cells, numbers: dict[str, int]) -> Cells:
    """Each distinct value as its number in `numbers`, to which new ones are added."""
    form, values, sizes = cells.form, cells.values, cells.sizes
    assert form is not None
    if form.kind == TEXT and form.shape:
        sizes, values = np.array(list(map(len, values))), [it for row in values for it in row]
    elif form.kind == NUMBERS:
        values = [str(int(it)) if float(it).is_integer() else str(it) for it in values.tolist()]
    elif form.kind == BYTES:
        values = [it.decode(errors="backslashreplace") for it in values]
    for row in () if form.shape else cells.problems:
        values[row] = None
    number = numbers.setdefault
    codes = np.array([0 if it is None else number(it, len(numbers)) for it in values], np.int32)
    if len(numbers) > MOST_CODES:
        raise DataError(
            f"has more than the limit of {MOST_CODES:,} different values for classes or codes",
            Fix("tokenizer", purpose="for free text"),
        )
    shape, sizes = form.shape, sizes if form.shape else None
    return Cells(Form(NUMBERS, "int32", shape), codes, cells.nulls, sizes, problems=cells.problems)
