"""Some cells of a table as text, spelt as its files have them."""

import re
from collections.abc import Sequence

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Array
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import NUMBERS, TEXT, Cells, ColumnRequest
from keras_stream.columns.tables.scan import check_columns
from keras_stream.columns.tables.store import forms_of
from keras_stream.columns.tables.table import Table
from keras_stream.errors import ArgumentError, DataError

_NO_FRACTION = re.compile(r"\.0+(?!\d)")
_MIDNIGHT = " 00:00:00"


def written_cells(table: Table, names: Sequence[Name], rows: Array) -> list[Array]:
    """For each column, the text of these rows. A null is empty, but one of `na_values` stays."""
    wants = dict.fromkeys(names, ColumnRequest(cast=STRING, na_values=()))
    check_columns(table, wants)
    order = np.argsort(rows, kind="stable")
    ascending, start = rows[order], 0
    found = {name: np.empty(len(rows), object) for name in wants}
    for part in table.parts:
        for count, chunk in part.chunks(wants, []):
            own = slice(*ascending.searchsorted([start, start + count]))
            for name, cells in chunk.items():
                found[name][order[own]] = _texts(name, cells)[ascending[own] - start]
            start += count
    if len(rows) and start <= ascending[-1]:
        raise DataError(f"{table.name} has lost rows since the sequence was made. Make it again.")
    if not any(part.delimiter for part in table.parts):
        for name, form in forms_of(table, dict.fromkeys(names, ColumnRequest(default=""))).items():
            if form.unit:
                found[name] = _shortened(found[name])
    return [found[name] for name in names]


def _texts(name: Name, cells: Cells) -> Array:
    form = cells.form
    if form and (form.shape or form.kind not in (NUMBERS, TEXT)) and not cells.nulls.all():
        raise ArgumentError(f"`keep` needs one number or text a row, but {name!r} holds {form}.")
    if form and form.kind == NUMBERS and not form.shape:
        texts: Array = cells.values.astype(str).astype(object)
    else:
        texts = np.full(len(cells), "", object)
        if form and form.kind == TEXT:
            texts[:] = cells.values
    texts[cells.nulls] = ""
    for row, problem in cells.problems.items():
        texts[row] = "" if problem.value is None else str(problem.value)
    return texts


def _shortened(times: Array) -> Array:
    """Typed times have no spelling of their own, and get that of pandas."""
    texts = [_NO_FRACTION.sub("", text.replace("T", " ")) for text in times.tolist()]
    if all(text.endswith(_MIDNIGHT) for text in texts if text):
        texts = [text.removesuffix(_MIDNIGHT) for text in texts]
    return np.array(texts, object)
