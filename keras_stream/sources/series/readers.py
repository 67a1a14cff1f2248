"""Reads the single rows that windows are made of, from arrays or from a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.signatures import Signature
from keras_stream._util.trees import Array, Tree, map_leaves
from keras_stream.columns.fields import Batched, Field, Numbers, Stack
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Rows
from keras_stream.columns.tables.source import TableSource
from keras_stream.source import Allocate, ReadContext
from keras_stream.sources.arrays.source import ArraySource

ROW = "row"
"""The name for a table's only input or output, which stands for all of x or y."""
PAST, FUTURE = "past", "future"
"""The names in x for a window's rows and for what is known ahead, unless the user gives others."""


class RowReader:
    """Reads rows of arrays, which its source has as its x."""

    source: ArraySource | TableSource
    class_names: Any = None
    fields: Tree = None
    """The field of each part, if the rows are a table's."""

    def __init__(self, source: ArraySource) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    @property
    def bad_rows(self) -> Array:
        return np.zeros(0, np.int64)

    def read(self, rows: Array, allocate: Allocate = np.empty) -> Tree:
        """The rows with these numbers, laid out like the numbers."""
        return _laid_out(self._read(rows.ravel(), allocate), rows)

    def _read(self, rows: Array, allocate: Allocate) -> Tree:
        loaded: Any = self.source.load_batch(rows, allocate, ReadContext())
        return loaded[0]

    def labels(self, rows: Array) -> Tree:
        """Like `read`, but a class is its number in every `label_mode`."""
        return self.read(rows)

    def some_row(self) -> Tree:
        """A batch of one row, which is a good one if there is any."""
        bad = self.bad_rows
        good = np.setdiff1d(np.arange(min(len(self), len(bad) + 1)), bad)
        return self.read(good[:1] if len(good) else np.zeros(1, np.int64))

    def first_version_signature(self) -> Signature:
        """The signature against which resume state of version 1 is checked."""
        return self.source.signature()


class InputColumns(RowReader):
    """Reads the columns of a table that its source has as its x."""

    source: TableSource

    def __init__(self, source: TableSource, first_version: Callable[[], TableSource]) -> None:
        self.source, self._first_version = source, first_version
        self.fields = unnamed(source.fields[0])

    @property
    def bad_rows(self) -> Array:
        return np.asarray(self.source.store.bad)

    def _read(self, rows: Array, allocate: Allocate) -> Tree:
        self.source.store.check(rows)
        return unnamed(super()._read(rows, allocate))

    def first_version_signature(self) -> Signature:
        source = self._first_version()
        try:
            return source.signature()
        finally:
            source.close()


class TargetColumns(InputColumns):
    """Reads the columns of a table that its source has as its y."""

    def __init__(self, source: TableSource, first_version: Callable[[], TableSource]) -> None:
        super().__init__(source, first_version)
        self.class_names = unnamed(source.class_names)
        self.fields = unnamed(source.fields[1])

    def _pick(self, rows: Array) -> Rows:
        self.source.store.check(rows)
        return self.source.store.pick(rows)

    def _read(self, rows: Array, allocate: Allocate) -> Tree:
        picked = self._pick(rows)

        def batch(field: Batched) -> Array:
            values: Array = field.values(picked)
            if values.dtype.hasobject:  # Objects cannot lie in shared memory.
                return values
            copied = allocate(values.shape, values.dtype)
            copied[...] = values
            return copied

        return map_leaves(batch, self.fields)

    def labels(self, rows: Array) -> Tree:
        if not isinstance(self.fields, Numbers):
            return self.read(rows)
        return _laid_out(np.array(self.fields.labels(self._pick(rows.ravel()))), rows)


class Readers(NamedTuple):
    """What reads each part of a window."""

    inputs: RowReader
    targets: RowReader | None = None
    future: RowReader | None = None
    """Reads what is known ahead, in the rows of the horizon."""
    ids: RowReader | None = None
    """Reads the codes of a series, in any of its rows."""

    def present(self) -> list[RowReader]:
        return [reader for reader in self if reader is not None]

    def columns(self) -> Tree:
        """The columns of each part of x. It is `None` for a part that arrays give."""

        def names(field: Field) -> list[Name]:
            return field.names if isinstance(field, Stack) else [field.column]

        past, future, ids = (
            map_leaves(names, None if reader is None else reader.fields)
            for reader in (self.inputs, self.future, self.ids)
        )
        return as_inputs(past, future, ids)


def as_inputs(past: Tree, future: Tree, ids: Tree) -> Tree:
    """The x of windows. The last two may be `None`."""
    if future is None and ids is None:
        return past
    x = dict(past) if isinstance(past, dict) else {PAST: past}
    if future is not None:
        x |= future if isinstance(future, dict) else {FUTURE: future}
    return x | (ids or {})


def unnamed(tree: Tree) -> Tree:
    return tree[ROW] if isinstance(tree, dict) and tree.keys() == {ROW} else tree


def _laid_out(batch: Tree, rows: Array) -> Tree:
    return map_leaves(lambda values: values.reshape(*rows.shape, *values.shape[1:]), batch)
