"""One small column for all rows, such as the ids by which samples are grouped."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.dtypes import as_dtype
from keras_stream._util.trees import Array, in_blocks
from keras_stream.columns.listed.table import Name
from keras_stream.columns.plan import Plan
from keras_stream.columns.rows import Columns, Store
from keras_stream.columns.selection import Selection
from keras_stream.columns.tables.cells import NUMBERS, TEXT
from keras_stream.errors import ArgumentError, DataError

_BLOCK_ROWS = 1 << 14


class CodedColumn(NamedTuple):
    """A number for each row. Text is a number too, so that it needs no object for each row."""

    values: Array
    texts: list[str] | None
    """The text for each number, if the column holds text."""
    missing: Array
    """True for the rows that lack the cell. Their value is 0."""
    unit: str = ""
    """Such as "ms", for integers that are times."""

    def decoded(self) -> Array:
        """The numbers or the texts. A row that lacks its text has an empty one."""
        if self.texts is None:
            return self.values
        return np.array([*self.texts, ""], object)[np.where(self.missing, -1, self.values)]


def coded_column(
    columns: Columns, name: Name, tolerant: bool = False, cast: Any = None, default: Any = None
) -> CodedColumn:
    """Read a column whole. `cast` and `default` are as for `Selection`."""
    plan = Plan(columns, Selection(name, default=default, cast=cast))
    if plan.tree[0] != name or not _is_one_value(plan, name):
        raise ArgumentError(f"Column {name!r} must have one number or text in each row.")
    with contextlib.closing(_open_store(plan, name)) as store:
        store.tell(tolerant)
        spans = store.read_spans(functools.partial(_read_span, name))
    values = np.concatenate([span.values for span in spans])
    missing = np.concatenate([span.missing for span in spans])
    form = plan.form(name)
    if form.kind == NUMBERS:
        return CodedColumn(values, None, missing, form.unit)
    if store.forms[name].kind == NUMBERS:
        return CodedColumn(values, store.codes[name], missing)
    codes: dict[str, int] = {}
    start = 0
    for span in spans:  # Each has numbered its texts by itself.
        own = values[start : start + len(span.values)]
        if span.texts:
            own[...] = _coded(span.texts, codes)[own]
        start += len(own)
    return CodedColumn(values, list(codes), missing)


def _is_one_value(plan: Plan, name: Name) -> bool:
    form = plan.form(name)
    return form.kind in (NUMBERS, TEXT) and form.shape in ((), (1,))


def _open_store(plan: Plan, name: Name) -> Store:
    if plan.form(name).kind == TEXT and plan.columns.is_columnar:
        # Codes are kept for later runs, but their number has a limit. Other errors come again.
        with contextlib.suppress(DataError):
            return plan.columns.store({name: plan.wants[name]._replace(is_coded=True)})
    return plan.open_store()


def _read_span(name: Name, store: Store, span: range) -> CodedColumn:
    form = store.forms[name]
    is_text = form.kind == TEXT
    values = np.zeros(len(span), np.int32 if is_text else as_dtype(form.dtype))
    missing = np.ones(len(span), bool)
    codes: dict[str, int] = {}
    for indices in in_blocks(span, _BLOCK_ROWS):
        rows = store.pick_good(indices, [name])
        if rows.indices.size:
            cells = rows.strings(name) if is_text else rows.numbers(name)
            places = rows.indices - span.start
            values[places] = _coded(cells.ravel().tolist(), codes) if is_text else cells.ravel()
            missing[places] = False
    return CodedColumn(values, list(codes), missing)


def _coded(texts: list[str], codes: dict[str, int]) -> Array:
    """Each text as its number in `codes`, to which new ones are added."""
    return np.array([codes.setdefault(text, len(codes)) for text in texts], np.int32)
