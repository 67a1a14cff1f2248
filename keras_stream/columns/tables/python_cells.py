"""Cells from Python's own values, as JSON, WebDataset members and DataFrames give them."""

import contextlib
import datetime
import decimal
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING, convert
from keras_stream._util.trees import Array, exact_array
from keras_stream.columns.tables.cells import (
    BYTES,
    NUMBERS,
    RECORDS,
    TEXT,
    Cells,
    ColumnRequest,
    ColumnType,
    Problem,
    misfit,
)
from keras_stream.columns.tables.table import root_of
from keras_stream.errors import DataError

_NONE = type(None)
_PLAIN_NUMBERS = frozenset([int, float, bool, _NONE])
_PLAIN = _PLAIN_NUMBERS | {str}
_EXACT_IN_FLOAT = 2**53

Numbers = tuple[Array, Array | None]
"""An array, and where there were nulls in it."""


class _Path(str):
    """Names the file that holds a cell's bytes."""


def field_of(record: Any, name: Any) -> Any:
    """The value under a name, in which dots may lead into dicts and into lists of them."""
    if isinstance(record, list):
        return [field_of(item, name) for item in record]
    if not isinstance(record, Mapping):
        return None
    if name in record:
        return record[name]
    root = root_of(name, record)
    return None if root is None else field_of(record[root], name[len(str(root)) + 1 :])


def from_python(values: list[Any], want: ColumnRequest) -> Cells:
    """One column. Without a wanted form, most of the values decide it.

    A value may be a `Problem` already.
    """
    kinds = set(map(type, values))
    problems = {}
    if not kinds <= _PLAIN:
        problems = {row: value for row, value in enumerate(values) if isinstance(value, Problem)}
        values = [None if row in problems else _plain(value) for row, value in enumerate(values)]
    if not (kinds <= _PLAIN_NUMBERS or kinds <= {str, _NONE}) or want.cast == STRING:
        values = [None if _is_null(value, want) else value for value in values]
        if want.cast == STRING:
            values = list(map(_as_text, values))
        kinds = set(map(type, values))
    nulls = np.zeros(len(values), bool)
    if _NONE in kinds:
        nulls = np.array([value is None for value in values], bool)
    cells = Cells(want.form or _usual_form(values, kinds), values, nulls, problems=problems)
    if cells.form is None:
        _note_unread(cells)
    elif cells.form.kind == NUMBERS:
        _make_numbers(cells, cells.form, kinds, None if want.cast == STRING else want.cast)
    elif cells.form.kind != RECORDS and not (
        cells.form == ColumnType(TEXT) and kinds <= {str, _NONE}
    ):
        for row, value in enumerate(values):
            if not (value is None or _suits(value, cells.form)):
                values[row], problems[row] = None, misfit(value, cells.form)._replace(argument="")
    return cells


def _is_null(value: Any, want: ColumnRequest) -> bool:
    if isinstance(value, str):
        return value in (want.na_values or ())
    return isinstance(value, float) and value != value


def _as_text(value: Any) -> Any:
    # One gap makes pandas turn a column of integers into floats.
    return str(value).removesuffix(".0") if isinstance(value, int | float) else value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping) and value and value.keys() <= {"bytes", "path"}:
        return value.get("bytes") or (_Path(value["path"]) if value.get("path") else None)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, set | frozenset):  # Its items have no order, so they can only be names.
        return sorted(map(str, value))
    return list(value) if isinstance(value, tuple) else value


def _suits(value: Any, form: ColumnType) -> bool:
    if form.kind == BYTES:
        return isinstance(value, bytes | _Path)
    if form.shape:
        return isinstance(value, list) and all(isinstance(item, str | None) for item in value)
    return isinstance(value, str)


def _note_unread(cells: Cells) -> None:
    """Where no value has told a form, each is a null, an empty list, or nothing that we read."""
    for row, value in enumerate(cells.values):
        if value is None or _as_array(value) is not None or isinstance(value, Mapping):
            continue
        if isinstance(value, int):
            problem = Problem(f"holds {value!r:.80}, which is too large for int64", "cast", value)
        else:
            text = f"holds {value!r:.80}, which is no number, text, file or regular list"
            problem = Problem(text, value=value)
        cells.values[row], cells.problems[row] = None, problem


def _form_of(value: Any) -> ColumnType | None:
    if isinstance(value, bytes | _Path):
        return ColumnType(BYTES)
    if isinstance(value, str):
        return ColumnType(TEXT)
    if isinstance(value, list) and any(isinstance(item, str) for item in value):
        return ColumnType(TEXT, shape=(None,))
    if isinstance(value, Mapping):
        return ColumnType(RECORDS, fields=tuple(map(str, value))) if value else None
    if (found := _as_array(value)) is None:
        is_records = isinstance(value, list) and value and isinstance(value[0], Mapping)
        return _form_of(value[0]) if is_records else None
    array, gaps = found
    is_telling = array.size and (gaps is None or not gaps.all())
    return ColumnType(NUMBERS, array.dtype.name, array.shape) if is_telling else None


def _usual_form(values: list[Any], kinds: set[type]) -> ColumnType | None:
    if kinds - {_NONE} == {str}:
        return ColumnType(TEXT)
    if kinds <= _PLAIN_NUMBERS and kinds != {_NONE}:
        dtype = _plain_numbers(values, kinds).dtype
        if not dtype.hasobject:
            return ColumnType(NUMBERS, dtype.name)
    forms = Counter(filter(None, (_form_of(value) for value in values if value is not None)))
    if not forms:
        return None
    votes: Counter[tuple[str, int]] = Counter()
    for form, count in forms.items():
        votes[form.kind, len(form.shape)] += count
    winner = max(votes, key=votes.__getitem__)
    alike = [form for form in forms if (form.kind, len(form.shape)) == winner]
    usual = max(alike, key=forms.__getitem__)
    if usual.kind != NUMBERS:
        return usual._replace(fields=tuple({name: 0 for form in alike for name in form.fields}))
    dtypes = {form.dtype for form in alike}
    name = "uint64" if dtypes == {"int64", "uint64"} else np.result_type(*dtypes).name
    is_even = len({form.shape[:1] for form in alike}) == 1
    return ColumnType(NUMBERS, name, usual.shape if is_even else (None, *usual.shape[1:]))


def _plain_numbers(values: list[Any], kinds: set[type]) -> Array:
    """Single numbers, with 0 for each null."""
    if _NONE in kinds:
        values = [False if value is None else value for value in values]
    return exact_array(values)


def _as_array(value: Any) -> Numbers | None:
    with contextlib.suppress(ValueError, TypeError):
        array, gaps = exact_array(value), None
        if array.dtype.hasobject and array.ndim:
            gaps = np.equal(array, None)  # type: ignore[call-overload]
            array = exact_array(np.where(gaps, False, array).tolist())
        if array.dtype.kind in "biuf":
            return array, gaps
    return None


def _make_numbers(cells: Cells, form: ColumnType, kinds: set[type], cast: str | None) -> None:
    dtype, values = np.dtype(cast or form.dtype), cells.values
    # `true` among amounts is no 1, unless the user casts it.
    takes_truth = bool(cast) or dtype.kind == "b"
    if not form.shape and kinds <= _PLAIN_NUMBERS and (takes_truth or bool not in kinds):
        whole = _plain_numbers(values, kinds)
        if not (whole.dtype.hasobject or ({int, float} <= kinds and _is_huge(whole))):
            cells.form, cells.values = form._replace(dtype=whole.dtype.name), whole
            return
    inner: Any = form.shape[1:]
    nothing = np.zeros((0, *inner) if form.shape else (), dtype)
    rows, gaps = [], []
    for row, value in enumerate(values):
        found = None
        if value is not None and (takes_truth or not isinstance(value, bool | np.bool_)):
            found = _converted(value, form, dtype, may_round=bool(cast))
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
        cells.gaps = np.concatenate(
            [np.zeros(array.shape, bool) if gap is None else gap for array, gap in pairs]
        )


def _is_huge(values: Array) -> bool:
    return bool((np.abs(values) >= _EXACT_IN_FLOAT).any())


def _converted(
    value: Any, form: ColumnType, dtype: np.dtype[Any], may_round: bool
) -> Numbers | None:
    if may_round and dtype.kind == "f" and isinstance(value, int):
        with contextlib.suppress(OverflowError):
            value = float(value)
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
