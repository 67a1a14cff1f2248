"""Gives classes and categories the numbers that they have in other data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, map_with_paths
from keras_stream.errors import ArgumentError
from keras_stream.parts import X, Y
from keras_stream.source import Sample


@dataclass
class Renumbering:
    """Gives classes other numbers."""

    tables: Mapping[TreePath, tuple[Array, int]]
    """For each label that has classes: the new number of each, and how many there now are."""

    def __call__(self, labels: Tree) -> Tree:
        """Renumber the labels of one sample, or those of many."""
        return map_with_paths(self._renumbered, labels, Y)

    def _renumbered(self, path: TreePath, labels: Any) -> Any:
        if path not in self.tables:
            return labels
        (table, count), labels = self.tables[path], np.asanyarray(labels)
        numbers = np.ma.filled(labels, -1) if labels.dtype.kind in "iu" else None
        if numbers is not None and numbers.max(initial=0) < len(table):
            renumbered = np.where(numbers < 0, numbers, table[numbers.clip(0)]).astype(np.int32)
            return np.ma.array(renumbered, mask=labels.mask) if np.ma.isMA(labels) else renumbered
        if labels.dtype.kind == "f" and labels.shape[-1:] == (len(table),):
            rows = np.zeros((*labels.shape[:-1], count), labels.dtype)
            rows[..., table] = labels
            return rows
        if labels.dtype.kind == "f" and labels.shape[-1:] == (1,) and len(table) == count == 2:
            return 1 - labels if table[0] else labels
        raise ArgumentError(
            f"Labels of {labels.dtype} {labels.shape} for {len(table)} classes cannot be turned "
            f"into those for the {count} classes of all sequences. Give each the same "
            "`class_names`."
        )

    def check_kept(self, before: Tree, after: Tree) -> None:
        old, new = (dict(leaves_with_paths(labels, Y)) for labels in (before, after))
        if not all(np.array_equal(old[path], new.get(path, ())) for path in self.tables):
            raise ArgumentError(
                "A function of one of the joined sequences changes its labels, so their classes "
                "cannot be matched by name. Give that function to `concat` or `mix` instead."
            )


class CodeTable(NamedTuple):
    """The new code for each code of one column."""

    table: Array
    places: range | None
    """Where the codes lie in a row that has several columns."""


@dataclass
class Recoding:
    """Gives classes and categories the numbers of the training data.

    It runs before the user's functions, which were written for those numbers.
    """

    labels: Renumbering
    inputs: Mapping[TreePath, Sequence[CodeTable]]

    def __call__(self, sample: Sample) -> Sample:
        """Recode one sample, or a batch."""
        x, y, weight = sample
        return map_with_paths(self._recoded, x, X), self.labels(y), weight

    def _recoded(self, path: TreePath, values: Any) -> Any:
        if path not in self.inputs:
            return values
        values = np.array(values)
        for table, places in self.inputs[path]:
            codes = values if places is None else values[..., places.start : places.stop]
            codes[...] = np.where(codes < 0, codes, table[codes.astype(np.intp).clip(0)])
        return values
