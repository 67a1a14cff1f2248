"""Cells from Python's own values, as JSON, WebDataset members and DataFrames give them."""

import contextlib
import datetime
import decimal
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING, convert
from keras_stream._util.trees import Array, exact_array
from keras_stream.data.tables.cells import (
    BYTES,
    NUMBERS,
    RECORDS,
    TEXT,
    Cells,
    Form,
    Problem,
    Want,
    misfit,
)
from keras_stream.errors import DataError

_PLAIN = frozenset([int, float, bool, type(None)])
_EXACT_IN_FLOAT = 2**53


def field_of(record: Any, name: Any) -> Any:
    """The value under a name, in which dots may lead into dicts and into lists of them."""
    if isinstance(record, list):
        return [field_of(item, name) for item in record]
    if not isinstance(record, Mapping):
        return None
    if name in record:
        return record[name]
    heads = (key for key in record if str(name).startswith(f"{key}."))
    head = max(heads, key=len, default=None)
    return None if head is None else field_of(record[head], name[len(head) + 1 :])


def from_python(values: list[Any], want: Want) -> Cells:
    """A value may be a `Problem` already. Without a wanted form, most of the values decide it."""
    kinds = set(map(type, values))
    problems = {}
    if not (kinds <= _PLAIN or kinds <= {str, type(None)}):
        problems = {row: it for row, it in enumerate(values) if isinstance(it, Problem)}
        values = [None if row in problems else _plain(it) for row, it in enumerate(values)]
    if want.cast == STRING:
        values = [_as_text(it) if isinstance(it, int | float) else it for it in values]
    nulls = np.array([it is None for it in values], bool)
    cells = Cells(want.form or _usual_form(values), values, nulls, problems=problems)
    if (form := cells.form) is None or form.kind == RECORDS:
        return cells
    if form.kind == NUMBERS:
        return _numbers(cells, form, want.cast)
    for row, value in enumerate(values):
        if not (value is None or _suits(value, form)):
            values[row], problems[row] = None, misfit(value, form)._replace(argument="")
    return cells


def _as_text(number: float) -> str:
    """One gap makes pandas turn a column of integers into floats."""
    return str(number).removesuffix(".0")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping) and value and value.keys() <= {"bytes", "path"}:
        return value.get("bytes") or (_Path(value["path"]) if value.get("path") else None)
    if isinstance(value, np.ndarray) and (value.dtype.kind in "OSU" or not value.ndim):
        return value.tolist() if value.ndim or value.dtype.kind in "OSU" else value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return list(value) if isinstance(value, tuple) else value


class _Path(str):
    """Names the file that holds a cell's bytes."""


def _suits(value: Any, form: Form) -> bool:
    if form.kind == BYTES:
        return isinstance(value, bytes | _Path)
    if form.shape:
        return isinstance(value, list) and all(isinstance(it, str | None) for it in value)
    return isinstance(value, str)


def _form_of(value: Any) -> Form | None:
    if isinstance(value, bytes | _Path):
        return Form(BYTES)
    if isinstance(value, str):
        return Form(TEXT)
    if isinstance(value, list) and any(isinstance(item, str) for item in value):
        return Form(TEXT, shape=(None,))
    if isinstance(value, Mapping):
        return Form(RECORDS, fields=tuple(map(str, value))) if value else None
    if (found := _as_array(value)) is None:
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            return _form_of(value[0])
        raise DataError(f"holds {value!r:.80}, which is no number, text, file or regular list")
    array, gaps = found
    is_telling = array.size and (gaps is None or not gaps.all())
    return Form(NUMBERS, array.dtype.name, array.shape) if is_telling else None


def _usual_form(values: list[Any]) -> Form | None:
    forms = Counter(_form_of(it) for it in values if it is not None)
    votes: Counter[object] = Counter()
    for form in filter(None, forms):
        votes[form.kind, len(form.shape)] += forms[form]
    alike = [it for it in forms if it and (it.kind, len(it.shape)) == votes.most_common(1)[0][0]]
    if not alike:
        return None
    usual = max(alike, key=forms.__getitem__)
    if usual.kind != NUMBERS:
        return usual._replace(fields=tuple({name: 0 for it in alike for name in it.fields}))
    dtypes = {it.dtype for it in alike}
    dtype = "uint64" if dtypes == {"int64", "uint64"} else np.result_type(*dtypes).name
    is_even = len({it.shape[:1] for it in alike}) == 1
    return Form(NUMBERS, dtype, usual.shape if is_even else (None, *usual.shape[1:]))


def _as_array(value: Any) -> tuple[Array, Array | None] | None:
    """Numbers, and where there were nulls among them."""
    with contextlib.suppress(ValueError, TypeError):
        array, gaps = exact_array(value), None
        if array.dtype.hasobject and array.ndim:
            gaps = np.equal(array, None)  # type: ignore[call-overload]
            array = exact_array(np.where(gaps, False, array).tolist())
        if array.dtype.kind in "biuf":
            return array, gaps
    return None


def _numbers(cells: Cells, form: Form, cast: str | None) -> Cells:
    dtype, values = np.dtype(cast or form.dtype), cells.values
    if not form.shape and (kinds := set(map(type, values))) <= _PLAIN:
        whole = exact_array([False if it is None else it for it in values])
        if not (whole.dtype.hasobject or ({int, float} <= kinds and _is_huge(whole))):
            cells.form, cells.values = form._replace(dtype=whole.dtype.name), whole
            return cells
    inner: Any = form.shape[1:]
    nothing = np.zeros((0, *inner) if form.shape else (), dtype)
    rows, gaps = [], []
    for row, value in enumerate(values):
        found = None if value is None else _converted(value, form, dtype, bool(cast))
        if value is not None and found is None:
            cells.problems[row] = misfit(value, form._replace(dtype=dtype.name))
        array, gap = found or (nothing, None)
        rows.append(array if array.size else nothing)
        gaps.append(gap)
    cells.form = form._replace(dtype=dtype.name)
    cells.values = np.concatenate(rows) if form.shape else np.array(rows, dtype)
    cells.sizes = np.array(list(map(len, rows)), np.int64) if form.shape else None
    if any(gap is not None for gap in gaps):
        pairs = zip(rows, gaps, strict=True)
        cells.gaps = np.concatenate([np.zeros(a.shape, bool) if g is None else g for a, g in pairs])
    return cells


def _is_huge(values: Array) -> bool:
    return bool((np.abs(values) >= _EXACT_IN_FLOAT).any())


def _converted(value: Any, form: Form, dtype: Any, may_round: bool) -> tuple[Array, Any] | None:
    if (found := _as_array(value)) is None:
        return None
    array, gaps = found
    fits = array.ndim == len(form.shape) and array.shape[1:] == form.shape[1:]
    if not (fits or (form.shape and array.shape == (0,))):
        return None
    try:
        return convert(array, dtype, may_round), gaps
    except DataError:
        return None
