"""Reads other data as some was read: the same columns, types, classes and codes."""

import copy
import dataclasses

from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import leaves
from keras_stream.columns.fields import Stack
from keras_stream.columns.labels.field import LabelField
from keras_stream.columns.listed.table import Name
from keras_stream.columns.media_fields import DecodedField
from keras_stream.columns.rows import Columns
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.columns.source import RowSource
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnRequest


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
    fields = leaves(source.fields)
    rows = [field for field in fields if isinstance(field, Stack | LabelField)]
    rows = [row for row in rows if row.columns != [row.column]]
    alone = {field.column for field in fields if field.columns == [field.column]}
    for row in rows:
        if row.dtype.kind == "f":
            for column in (types.keys() & set(row.columns)) - alone:
                if "float" not in types[column]:
                    types[column] = row.dtype.name
    return types


def want_like(want: ColumnRequest, number_type: str | None) -> ColumnRequest:
    """How other data's cells of a column are read, given its entry in `number_types`."""
    form = want.form
    assert form is not None
    if form.kind == TEXT and not form.shape:  # A few cells may look like numbers.
        return want._replace(cast=STRING)
    if form.kind == NUMBERS and number_type and not want.cast:
        cast = number_type if "float" in number_type else None  # A cast may round.
        return want._replace(form=form._replace(dtype=number_type), cast=cast)
    return want


def selection_like(selection: Selection, source: RowSource, other: Columns) -> Selection:
    """The selection for `other`. `source` is a view of what `selection` gave before."""
    settled = selection.settled
    assert settled is not None
    x, y, weight = settled.tree
    if not other.has_values(columns_in(y)):
        y = None
    if not other.has_values(columns_in(weight)):
        weight = None
    types = number_types(source)
    wants = {
        column: want_like(settled.wants[column], types.get(column))
        for column in columns_in((x, y, weight))
    }
    like = copy.copy(selection)
    like.categorical = source.vocabularies
    like.settled = dataclasses.replace(
        settled,
        tree=(x, y, weight),
        wants=wants,
        readers={
            field.column: field.reader
            for field in leaves(source.fields)
            if isinstance(field, DecodedField)
        },
    )
    return like
