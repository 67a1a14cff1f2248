"""The quick way into a batch, for a sample that is built like the one before it.

Converting and checking each value would cost more than reading a row of a table. Whatever is in
doubt here is declined, and then takes the `Collator`'s full checks.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from keras_stream._util.machine import usable_memory
from keras_stream._util.trees import Array, Tree, TreePath, leaves, leaves_with_paths, map_leaves
from keras_stream.source import Allocate

Slots: TypeAlias = list[tuple[Any, Any, Any]]
"""For each item of a tuple or dict: its key, its type, and its column or its own slots.

A column is an array, or a list of rows that wait to be padded.
"""


def slots_for(
    tree: Tree, columns: Mapping[TreePath, Array | list[Array]], path: TreePath = ()
) -> Slots | None:
    """The slots of a sample that is in these `columns`; `None` if a value needs converting."""
    slots: Slots = []
    for key, value in tree.items() if type(tree) is dict else enumerate(tree):
        target: Any = columns.get((*path, key))
        if type(value) in (tuple, dict):
            if (target := slots_for(value, columns, (*path, key))) is None:
                return None
        elif value is not None and not _goes_as_it_is(value, target):
            return None
        slots.append((key, type(value), target))
    return slots


def _goes_as_it_is(value: Any, column: Array | list[Array] | None) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.hasobject  # Each object would have to be looked at.
    if not isinstance(column, np.ndarray):
        return False
    if type(value) is int:  # Its type does not say its dtype.
        return bool(column.dtype == np.int64)
    return type(value) in (float, bool, str, bytes) or isinstance(value, np.number | np.bool_)


def put_row(slots: Slots, tree: Tree, row: int) -> bool:
    """Write a sample into a row of each column. If it differs, the row is left half written."""
    if len(tree) != len(slots):
        return False
    try:
        for key, kind, target in slots:
            value = tree[key]
            if type(value) is not kind:
                return False
            if type(target) is np.ndarray:
                is_array = kind is np.ndarray
                if is_array and (value.dtype != target.dtype or value.shape != target.shape[1:]):
                    return False
                target[row] = value
            elif kind is np.ndarray:
                if value.dtype != target[0].dtype or value.ndim != target[0].ndim:
                    return False
                target[row:] = [value.copy()]  # The source may reuse its array.
            elif value is not None and not put_row(target, value, row):
                return False
    except (KeyError, OverflowError):
        return False
    return True


class Stack:
    """A batch of trees of number arrays, which may come in any order. It takes only alike ones."""

    def __init__(self, count: int, allocate: Allocate) -> None:
        self._count, self._allocate = count, allocate
        self._batch: Tree = None
        self._slots: Slots | None = None
        self._tried = self._filled = 0

    def put(self, row: int, tree: Tree) -> Tree:
        """Copy a tree in, and give a view of its row. One that differs is given back as it is."""
        if not self._tried and self._can_hold(leaves(tree)):
            self._batch = map_leaves(self._column_for, tree)
            self._slots = slots_for((tree,), dict(leaves_with_paths((self._batch,))))
        self._tried += 1
        if self._slots is None or not put_row(self._slots, (tree,), row):
            return tree
        self._filled += 1
        return map_leaves(operator.itemgetter(row), self._batch)

    def _can_hold(self, values: list[Any]) -> bool:
        """A batch that is too large is left to the `Collator`, which says so."""
        if not all(map(_holds_numbers, values)):
            return False
        return bool(self._count * sum([leaf.nbytes for leaf in values]) <= usable_memory() / 2)

    def _column_for(self, leaf: Array) -> Array:
        return self._allocate((self._count, *leaf.shape), leaf.dtype)

    @property
    def has_gap(self) -> bool:
        return self._filled < self._tried

    def whole(self) -> Tree | None:
        """The batch, if all its rows are filled."""
        return self._batch if self._filled == self._count else None


class Rows:
    """The arrays of a batch, which gives each sample its row of one after the other."""

    def __init__(self, count: int, allocate: Allocate) -> None:
        self._count, self._allocate = count, allocate
        self.columns: list[Array] = []
        self.is_whole = True
        """False once a sample has differed from the first, or the batch has proved too large."""
        self._row = self._asked = 0

    def turn_to(self, row: int) -> None:
        self._row, self._asked = row, 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        number, self._asked = self._asked, self._asked + 1
        if not self._row and self._count * math.prod(shape) * dtype.itemsize <= usable_memory() / 2:
            self.columns.append(self._allocate((self._count, *shape), dtype))
        column = self.columns[number] if number < len(self.columns) else None
        if column is None or (column.shape[1:], column.dtype) != (shape, dtype):
            self.is_whole = False
            return np.empty(shape, dtype)
        return np.asarray(column[self._row])


def _holds_numbers(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.number | np.bool_) and not leaf.dtype.hasobject
