"""The values of a column of categories, in the order of their codes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from keras_stream._util.categories import codes_of
from keras_stream._util.checks import check_class_names, counted, some_of
from keras_stream.columns.imputing import NULL_TEXT
from keras_stream.columns.labels.class_names import in_class_order
from keras_stream.columns.listed.cells import as_id, plain_cells
from keras_stream.columns.listed.table import Column, Name
from keras_stream.errors import ArgumentError, warn


def vocabulary_of(column: Name, values: Iterable[str], given: Any) -> list[str]:
    """The `given` vocabulary of a column, or else its sorted values."""
    found = set(values) - {NULL_TEXT}
    try:
        known = check_class_names(given) or in_class_order(found)
    except ArgumentError:
        raise ArgumentError(
            f"The vocabulary of {column!r} in `categorical` must be a list of different "
            f"values. Received: {given!r:.200}."
        ) from None
    others = sorted(found - set(known))
    coded = zip(others, codes_of(others, known), strict=True)
    if new := [text for text, code in coded if code == len(known)]:
        warn(
            f"Column {column!r} has {counted(len(new), 'value')} that its vocabulary lacks: "
            f"{some_of(new)}. They get the code {len(known)}."
        )
    return known


def as_codes(column: Column, given: Any) -> tuple[Column, list[str]]:
    """The column with codes, and its vocabulary. Empty cells stay, to be reported as gaps."""
    table, name = column.table, column.name
    texts = [as_id(cell) for cell in plain_cells(table, name)]
    known = vocabulary_of(name, filter(None, texts), given)
    coded = zip(texts, codes_of(texts, known), strict=True)
    cells = [code if text else "" for text, code in coded]
    return Column(dataclasses.replace(table, columns={name: cells}), name), known
