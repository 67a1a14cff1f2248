"""Applies the label rule to labels that are all in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, TreePath
from keras_stream.columns.labels.cells import held_values, with_texts_read
from keras_stream.columns.labels.held import Labels, Sequences, Tags
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.columns.labels.options import CLASS_MODES, LabelOptions
from keras_stream.columns.labels.rule import decide_labels
from keras_stream.columns.labels.values import HeldValues, Origin
from keras_stream.columns.listed.cells import GROUPS, as_id, is_empty
from keras_stream.columns.listed.table import loosely
from keras_stream.errors import ArgumentError, DataError


def read_cells(
    cells: list[Any] | Array,
    origin: Origin,
    options: LabelOptions,
    like: LabelKind | None = None,
    *,
    path: TreePath,
    pad_value: Any = None,
    declared_names: list[str] | None = None,
    column_names: list[str] | None = None,
    is_stored: bool = False,
) -> tuple[Labels, LabelKind]:
    """The label of each cell, and their kind. See `LabelValues` for the last three arguments."""
    if like is not None:
        options = like.options(options.separator)
    if options.mode == "text":
        return _as_texts(cells, origin), LabelKind("text", np.dtype(object))
    if isinstance(cells, list):
        cells = with_texts_read(cells, origin, options)
    values = held_values(cells, origin, options)
    values.declared_names, values.column_names = declared_names, column_names
    values.is_stored = is_stored
    kind = decide_labels(values, options, like)
    return _as_labels(values, kind, path, pad_value), kind


def _as_texts(cells: Any, origin: Origin) -> Labels:
    for row, cell in enumerate(cells):
        if isinstance(cell, GROUPS) or is_empty(cell):
            raise origin.refusal("a text", row, cells)
    return Labels(np.array(list(map(as_id, cells)), object))


def _as_labels(values: HeldValues, kind: LabelKind, path: TreePath, pad_value: Any) -> Labels:
    _, stored, sizes = values.block
    try:
        numbers = kind.numbers(stored)
    except DataError as error:
        raise DataError(f"{values.origin.about}: {error.problem}.") from None
    if kind.mode in CLASS_MODES:
        return Labels(numbers, kind.class_names, kind.mode)
    if kind.mode not in ("tags", "sequence"):
        return Labels(numbers, kind.class_names)
    if sizes is None:
        sizes = np.full(len(numbers), numbers.shape[1] if values.shape else 1)
        numbers = numbers.reshape(-1, *numbers.shape[2:])
    starts = np.cumsum([0, *sizes])
    if kind.mode == "tags":
        return Tags(numbers, kind.class_names, starts=starts, separator=kind.separator)
    return Sequences.padded_with(pad_value, numbers, starts, kind.class_names, path)


def in_order_of_names(columns: Sequence[Any], class_names: Sequence[str] | None) -> list[Any]:
    """Several label columns in the order in which `class_names` has them. Other names rename."""
    own, given = list(map(loosely, columns)), list(map(loosely, class_names or ()))
    if sorted(own) == sorted(given) and len(set(own)) == len(own):
        return [columns[own.index(name)] for name in given]
    is_moved = any(name in own and own.index(name) != place for place, name in enumerate(given))
    if len(own) > 1 and is_moved:
        raise ArgumentError(
            f"`class_names` is {some_of(class_names or (), limit=20)}, but the label columns are "
            f"{some_of(columns, limit=20)}. Give the same names in any order, or a new name for "
            "each column."
        )
    return list(columns)
