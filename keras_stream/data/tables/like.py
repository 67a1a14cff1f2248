"""Reads another table as one was read: the same columns, types, classes and codes."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import leaves, leaves_with_paths
from keras_stream.data.lists.table import Name
from keras_stream.data.tables.cells import NUMBERS, TEXT, Form, Want
from keras_stream.data.tables.fields import Codes, Stack
from keras_stream.data.tables.media import Decoded
from keras_stream.data.tables.selection import Selection, columns_in
from keras_stream.data.tables.source import RowSource
from keras_stream.data.tables.table import Table, TablePart
from keras_stream.errors import ArgumentError


def open_by_inputs(
    opener: Callable[[list[Name]], Table], inputs: list[Name], others: list[Name]
) -> Table:
    """A table that may lack the `others`. The names of its columns help to find a CSV's header."""
    table = opener([*inputs, *others])
    try:
        table.parts[0].columns()
    except ArgumentError:
        return opener(inputs)
    return table


def _has(part: TablePart, column: Name) -> bool:
    if isinstance(column, int) and column not in (columns := part.columns()):
        return column < len(columns) and part.has(column)
    return part.has(column)


def has_values(table: Table, columns: Iterable[Name]) -> bool:
    """Whether any row has something in one of these columns. A class of -1 stands for none."""
    for part in table.parts:
        wants = {column: Want() for column in columns if _has(part, column)}
        if not wants:
            continue
        with contextlib.closing(part.chunks(wants, [])) as chunks:  # type: ignore[type-var]
            for _, chunk in chunks:
                for cells in chunk.values():
                    absent = cells.nulls
                    if cells.form and cells.form.class_names and not cells.form.shape:
                        absent = absent | (np.asarray(cells.values) == -1)
                    if cells.problems or not absent.all():
                        return True
    return False


def number_types(source: RowSource) -> dict[Name, str]:
    """The dtype that other tables' cells get, for each column of plain numbers.

    Whole numbers that only ever go into a row of floats may have fractions elsewhere.
    """
    store = source.store
    types = {
        column: form.dtype
        for column, form in store.forms.items()
        if form.kind == NUMBERS and not (form.unit or form.class_names or store.codes[column])
    }
    fields = leaves(source.layout)
    alone = {getattr(field, "column", None) for field in fields if not isinstance(field, Stack)}
    for row in fields:
        if isinstance(row, Stack) and row.dtype.kind == "f":
            for column in (types.keys() & set(row.columns)) - alone:
                if "float" not in types[column]:
                    types[column] = row.dtype.name
    return types


def selection_like(selection: Selection, source: RowSource, table: Table) -> Selection:
    """For `table`. `selection` has been read before, and `source` is a view of what it gave."""
    assert selection.settled is not None
    x, y, weight = selection.settled.tree
    if not has_values(table, columns_in(y)):
        y = None
    if weight is not None and not has_values(table, [weight]):
        weight = None
    used, types = columns_in((x, y, weight)), number_types(source)
    named_by_integers = {
        field.column
        for field in leaves(source.layout[1])
        if isinstance(field, Codes) and field.keys is not None
    }
    wants = {}
    for column in used:
        want = selection.settled.wants[column]
        form = want.form
        assert form is not None
        if column in named_by_integers:
            default = None if want.default is None else str(want.default)
            want = Want(Form(TEXT, shape=form.shape), STRING, default, is_coded=True)
        elif form == Form(TEXT):  # A few of its cells may all look like numbers.
            want = want._replace(cast=STRING)
        elif column in types and not want.cast:
            cast = types[column] if "float" in types[column] else None  # A cast may round.
            want = want._replace(form=form._replace(dtype=types[column]), cast=cast)
        wants[column] = want
    like = copy.copy(selection)
    like.categorical = source.vocabularies
    tokens = {column: own for column, own in selection.settled.tokens.items() if column in used}
    readers = {
        field.files.column: field.reader
        for field in leaves(source.layout)
        if isinstance(field, Decoded)
    }
    like.settled = dataclasses.replace(
        selection.settled, tree=(x, y, weight), wants=wants, tokens=tokens, readers=readers
    )
    if y is None:
        like.class_names = None
    return like


def note_contents(selection: Selection, source: RowSource) -> None:
    """Add to what `selection` has settled all that only reading every row tells."""
    assert selection.settled is not None
    for path, field in leaves_with_paths(source.layout[1], (1,)):
        if field.class_names:
            selection.settled.class_names[path] = field.class_names
    forms = source.store.forms
    selection.settled.varying = {column for column in forms if forms[column].shape[:1] == (None,)}
