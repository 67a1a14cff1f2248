"""A column of labels as the label rule sees it, whatever holds the column."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.trees import Array, Shape
from keras_stream.columns.listed.table import named_rows
from keras_stream.errors import DataError, Fix

MOST_CLASSES = 1 << 20


@dataclasses.dataclass
class Origin:
    """Where some labels come from: what messages call them, and how their table is spelt."""

    about: str
    """Such as "Column 'y' of 'train.csv'"."""
    place: Callable[[int], str]
    """Names a row, as in "line 12"."""
    row_count: int
    """The number of samples, which is larger than that of the cells if each is listed once."""
    column: object = None
    """The name of the column; `None` for a Python list."""
    has_na_values: bool | None = None
    """Whether the user has said which texts are nulls; `None` if no argument can say that."""
    usual_mark: str = "."
    decimal: str | None = None

    def where(self, rows: Sequence[int], cells: Sequence[Any] | None = None) -> str:
        """Name the first few of these rows, with their cells."""
        return named_rows(rows, self.place, cells)

    def among(self, rows: Iterable[int]) -> "Origin":
        """The origin of a list of cells that were taken from these rows."""
        taken = list(rows)
        return dataclasses.replace(self, place=lambda number: self.place(taken[number]))

    def emptiness(self, rows: Sequence[int]) -> str:
        return f"{self.about} is empty in {counted(len(rows), 'row')}: {self.where(rows)}."

    def as_null(self, text: str, purpose: str) -> list[Fix]:
        """The advice to read this text as a null, where that can be done."""
        if self.column is None or self.has_na_values is None:
            return []
        return [Fix("na_values", repr([text]), purpose)]

    def refusal(self, expected: str, row: int, cells: Sequence[Any], *fixes: Fix) -> DataError:
        found = self.where([row], cells)
        return DataError(f"{self.about}: expected {expected}, but found {found}.", *fixes)


class Block(NamedTuple):
    """The numbers of some rows."""

    rows: Array
    values: Array
    """With `sizes`, the lists of all these rows end to end."""
    sizes: Array | None = None

    def row_of_each_value(self) -> Array:
        """The row of each item of `values.ravel()`."""
        rows = self.rows if self.sizes is None else np.repeat(self.rows, self.sizes)
        return np.repeat(rows, int(np.prod(self.values.shape[1:])))


@dataclasses.dataclass
class LabelValues(abc.ABC):
    """A number or a list of numbers for each row. Text is a number that indexes `texts`."""

    origin: Origin
    shape: Shape
    dtype: np.dtype[Any]
    texts: list[str] = dataclasses.field(default_factory=list)
    declared_names: list[str] | None = None
    """The classes that the table itself names for its numbers."""
    container: type = list
    """What holds the items of a row: `list`, `set`, or `np.ndarray` for typed numbers."""
    is_stored: bool = False
    """True for the lists that a table stores, which may be far larger than memory."""
    keeps_type: bool = False
    """True if the user has named the dtype."""
    column_names: list[str] | None = None
    """The name of each number of a row that was made of several columns."""

    @abc.abstractmethod
    def blocks(self) -> Iterator[Block]:
        """All good rows, some at a time."""

    def known_without_reading(self) -> bool:
        """False where `distinct` would cost a pass over large files."""
        return True

    @functools.cached_property
    def distinct(self) -> Array:
        """The different numbers, sorted. Of more than `MOST_CLASSES`, some with both extremes."""
        found = np.zeros(0, self.dtype)
        for block in self.blocks():
            found = np.union1d(found, block.values)
            if len(found) > MOST_CLASSES + 1:
                found = np.append(found[:MOST_CLASSES], found[-1])
        return found

    def first_row_with(self, number: Any) -> int:
        for block in self.blocks():
            if (places := np.flatnonzero(block.values == number)).size:
                return int(block.row_of_each_value()[places[0]])
        return 0

    def origin_of_texts(self) -> Origin:
        """An origin whose rows are the items of `texts`, each named by its first sample."""
        return dataclasses.replace(
            self.origin, place=lambda code: self.origin.place(self.first_row_with(code))
        )


@dataclasses.dataclass(kw_only=True)
class HeldValues(LabelValues):
    """Labels that are all in memory."""

    block: Block

    def blocks(self) -> Iterator[Block]:
        yield self.block
