"""Names each number in the rows of windows, so that what is fitted on one table suits another."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, in_blocks, leaves_with_paths
from keras_stream.columns.fields import Field
from keras_stream.columns.imputing import NULL_CODE
from keras_stream.columns.labels.field import LabelField
from keras_stream.sources.series.readers import InputColumns, Readers, RowReader

CODE_OF = "code of "
"""The start of the name of a category."""
_VALUES_AT_ONCE = 1 << 19


class Number(NamedTuple):
    """One of the numbers in a row."""

    name: str
    """Such as "sold", or "data[2]" for a place in a list or an array."""
    column: str
    is_code: bool = False
    """True for a category, which is never scaled."""
    has_nulls: bool = True
    """False for whole numbers, which have no way to be null."""


Layout = dict[TreePath, list[Number]]
"""For each part, the numbers of its flattened row. Parts of classes or text are left out."""


def layouts_of(readers: Readers) -> dict[str, Layout]:
    """The layout of "inputs", "future" and "targets", as far as there are such."""
    inputs, targets, future, _ = readers
    present = {"inputs": inputs, "future": future, "targets": targets}
    return {
        side: _layout(reader, "data" if reader is inputs else side)
        for side, reader in present.items()
        if reader is not None
    }


def _layout(reader: RowReader, argument: str) -> Layout:
    fields, layout = dict(leaves_with_paths(reader.fields)), Layout()
    if reader.class_names and not fields:
        return layout
    for path, row in leaves_with_paths(reader.some_row()):
        numbers: list[Number] = []
        if row.dtype.kind not in "biuf" or (fields and _are_classes(fields[path])):
            continue
        if isinstance(reader, InputColumns):
            for column in fields[path].columns:
                form = reader.source.store.forms[column]
                own = _numbers(str(column), math.prod(size or 0 for size in form.shape))
                if column in reader.source.vocabularies or form.class_names:
                    own = [Number(f"{CODE_OF}{it.name}", it.column, True) for it in own]
                numbers += own
        else:
            numbers += _numbers(argument + "".join(f"[{key!r}]" for key in path), row.size)
        if numbers and len(numbers) == row.size:
            are_floats = row.dtype.kind == "f"
            layout[path] = [it._replace(has_nulls=are_floats or it.is_code) for it in numbers]
    return layout


def _are_classes(field: Field) -> bool:
    mode = field.kind.mode if isinstance(field, LabelField) else None
    return bool(field.class_names) or mode in ("binary", "categorical", "tags")


def _numbers(column: str, count: int) -> list[Number]:
    if count == 1:
        return [Number(column, column)]
    return [Number(f"{column}[{place}]", column) for place in range(count)]


def numbers_in(layout: Layout) -> Iterator[Number]:
    return (number for numbers in layout.values() for number in numbers)


def are_null(values: Array) -> Array:
    """True for each null among the values of a number that `has_nulls`."""
    return np.asarray(np.isnan(values) if values.dtype.kind == "f" else values == NULL_CODE)


def with_nan(values: Array) -> Array:
    """Such values as float64, in which a null is NaN."""
    return np.where(are_null(values), np.nan, values.astype(np.float64))


def by_name(layout: Layout, rows: Tree) -> dict[str, Array]:
    """The values of each number in some rows."""
    parts: dict[TreePath, Any] = dict(leaves_with_paths(rows))
    return {
        number.name: values
        for path, numbers in layout.items()
        for number, values in zip(numbers, parts[path].reshape(-1, len(numbers)).T, strict=True)
    }


def blocks_of(count: int, *layouts: Layout) -> Iterator[Array]:
    """The numbers below `count`, as many at a time as make a few MB of such rows."""
    width = sum(len(numbers) for layout in layouts for numbers in layout.values())
    step = max(1, _VALUES_AT_ONCE // max(1, width))
    return in_blocks(range(count), step)
