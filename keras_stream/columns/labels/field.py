"""Applies the label rule to a column of a row store."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, TreePath
from keras_stream.columns.fields import Numbers
from keras_stream.columns.labels.from_memory import read_cells
from keras_stream.columns.labels.held import Labels, Sequences, Tags, encode_classes, multi_hot
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.columns.labels.options import CLASS_MODES, LabelOptions
from keras_stream.columns.labels.rule import decide_labels
from keras_stream.columns.labels.values import Block, LabelValues, Origin
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Ragged, Rows, Store
from keras_stream.parts import Part, Role

_FIRST_BLOCK_ROWS, _BLOCK_VALUES = 256, 1 << 18
_USUAL_LIST_LENGTH = 64


class LabelField(Numbers):
    """The labels of one output. `stored` reads the numbers from which they are made."""

    def __init__(self, path: TreePath, stored: Numbers, kind: LabelKind) -> None:
        self.column, self.kind, self.class_names = stored.column, kind, kind.class_names
        self._stored, self.dtype, self.shape = stored, kind.dtype, kind.row_shape
        part = stored.parts[path]
        if kind.mode == "tags":
            self.dtype, self.shape = np.dtype(np.float32), (len(kind.class_names or ()),)
            part = Part(Role.CLASS, name=part.name, is_multi_label=True, separator=kind.separator)
        elif kind.mode == "sequence":
            self.shape = stored.shape or (None,)
            if not stored.shape:
                part = Part(Role.TOKENS, varying=(0,), name=part.name)
        elif kind.class_names and len(self.shape) < 2 and kind.mode != "stored":
            is_row = bool(self.shape) and kind.mode not in CLASS_MODES
            part = part._replace(role=Role.CLASS, is_multi_label=is_row)
        self.parts = {path: part._replace(is_truth=stored.dtype == bool and not stored.shape)}

    @property
    def columns(self) -> list[Name]:
        return self._stored.columns

    def labels(self, rows: Rows) -> Any:
        """Like `values`, but a class is its number in every mode."""
        stored = self._stored.values(rows)
        if isinstance(stored, list):
            numbers: Any = list(map(self.kind.numbers, stored))
        else:
            numbers = self.kind.numbers(stored)
        if self.kind.mode == "tags":
            return multi_hot(numbers, len(self.class_names or ()))
        if self.kind.mode == "sequence" and not self._stored.shape:
            return list(numbers[:, None])
        return numbers

    def values(self, rows: Rows) -> Any:
        labels = self.labels(rows)
        if self.kind.mode in CLASS_MODES:
            return encode_classes(labels, self.class_names, self.kind.mode)
        return labels

    def batch(self, rows: Rows) -> Any:
        is_list = self.kind.mode == "sequence" and self._stored.shape
        if is_list and (lists := rows.ragged(self.column)):
            return Ragged(self.kind.numbers(lists.values), lists.lengths)
        return self.values(rows)


class IntegerLabelField(LabelField):
    """Single integers that are known to fit their type, so that reading them needs no check."""

    def labels(self, rows: Rows) -> Any:
        return rows.numbers(self.column).astype(self.dtype)

    def batch(self, rows: Rows) -> Any:
        return self.labels(rows)

    def first(self, rows: Rows) -> Any:
        return self.dtype.type(rows.first(self.column))


class TextLabelField(LabelField):
    """Labels from a column of text, which is stored as a number for each different text."""

    def __init__(self, path: TreePath, stored: Numbers, kind: LabelKind, of_texts: Labels) -> None:
        super().__init__(path, stored, kind)
        self._of_texts = of_texts
        if isinstance(of_texts, Sequences):
            self.shape = (None, *of_texts.values.shape[1:])

    def labels(self, rows: Rows) -> Any:
        codes = self._stored.values(rows)
        if isinstance(self._of_texts, Sequences):
            return list(map(self._of_texts.encode, codes))
        if isinstance(self._of_texts, Tags):
            return self._of_texts.encode(codes)
        return self._of_texts.values[codes]


@dataclasses.dataclass(kw_only=True)
class _StoredValues(LabelValues):
    """Labels that are read from a store, a block at a time."""

    store: Store
    field: Numbers
    is_cheap_to_read: bool

    def has_distinct(self) -> bool:
        """True if the different numbers have been found or were given."""
        return "distinct" in vars(self)

    def known_without_reading(self) -> bool:
        return self.has_distinct() or self.is_cheap_to_read

    def blocks(self) -> Iterator[Block]:
        width = int(np.prod([size or _USUAL_LIST_LENGTH for size in self.shape]))
        most_rows = max(1, _BLOCK_VALUES // width)
        start, count = 0, min(_FIRST_BLOCK_ROWS, most_rows)
        while start < len(self.store):
            rows = np.arange(start, min(len(self.store), start + count))
            start, count = start + count, most_rows
            picked = self.store.pick_good(rows, self.field.columns)
            if not (rows := picked.indices).size:
                continue
            values = self.field.values(picked)
            if isinstance(values, list):
                yield Block(rows, np.concatenate(values), np.array(list(map(len, values))))
            else:
                yield Block(rows, values)


def label_field(
    path: TreePath,
    stored: Numbers,
    store: Store,
    options: LabelOptions,
    like: LabelKind | None = None,
    *,
    keeps_type: bool = False,
    has_na_values: bool | None = None,
    stacked_columns: list[str] | None = None,
    distinct: Array | None = None,
    is_cheap_to_read: bool = True,
) -> LabelField:
    """The field for one output of `y`.

    Args:
        stored: Reads a column of numbers or of coded text as it is, or a stack of columns.
        like: The `kind` of the field of other data, which takes the place of `options`.
        keeps_type: True if the user has named the dtype.
        has_na_values: As in `Origin`.
        stacked_columns: The columns that `stored` stacks.
        distinct: The sorted different numbers of the column, if the store knows them.
        is_cheap_to_read: False if a pass over the column is one over all the data.
    """
    column = stored.column
    about = f"Column {column!r} of {store.name}"
    origin = Origin(about, store.place, len(store), column, has_na_values)
    values = _StoredValues(
        origin,
        stored.shape,
        stored.dtype,
        container=np.ndarray,
        keeps_type=keeps_type,
        column_names=stacked_columns,
        store=store,
        field=stored,
        is_cheap_to_read=is_cheap_to_read and not stored.shape,
    )
    if stacked_columns is None:
        values.texts, values.declared_names = store.codes[column], store.forms[column].class_names
        values.is_stored = True
    if distinct is not None:
        values.distinct = distinct
    if values.texts and not values.shape:
        texts: list[Any] = [text.strip() for text in values.texts]
        of_texts, kind = read_cells(texts, values.origin_of_texts(), options, like, path=path)
        return TextLabelField(path, stored, kind, of_texts)
    options = options if like is None else like.options(options.separator)
    kind = decide_labels(values, options, like)
    are_integers = kind.mode == "int" and not stored.shape and stored.dtype.kind in "iu"
    if are_integers and kind.table is None and values.has_distinct():
        distinct = values.distinct
        if np.array_equal(distinct.astype(kind.dtype), distinct):
            return IntegerLabelField(path, stored, kind)
    return LabelField(path, stored, kind)
