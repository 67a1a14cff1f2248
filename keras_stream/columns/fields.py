"""Fields, each of which makes one part of a sample from the cells of its row."""

import abc
import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.categories import codes_of
from keras_stream._util.dtypes import as_dtype, convert, is_float
from keras_stream._util.trees import Array, Tree, TreePath, map_leaves
from keras_stream.columns.imputing import NULL_CODE, NULL_NUMBER, NULL_TEXT
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Rows
from keras_stream.columns.tables.cells import TEXT, ColumnType
from keras_stream.errors import DataError, Fix
from keras_stream.media.tokens.tokens import Tokens
from keras_stream.parts import Part, Role, Vocabulary, X


class Field:
    """One name in `x`, `y` or `sample_weight`."""

    column: Name
    parts: dict[TreePath, Part]
    class_names: list[str] | None = None

    @property
    def columns(self) -> list[Name]:
        """The columns that it reads."""
        return [self.column]

    def decoding(self) -> tuple[object, object]:
        """What the user chose, and the code that does the work."""
        return (type(self).__name__, vars(self)), None


class Batched(Field, abc.ABC):
    """A field that is read for many rows at once."""

    @abc.abstractmethod
    def values(self, rows: Rows) -> Tree:
        """An array, or a list with an array for each row; or a dict of those."""

    def batch(self, rows: Rows) -> Tree:
        """Like `values`, but a `Ragged` may stand for a list."""
        return self.values(rows)

    def first(self, rows: Rows) -> Tree:
        """The value of the first row."""
        return self.values(rows)[0]


def varying_axes(form: ColumnType) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(form.shape) if size is None)


class Numbers(Batched):
    """A column of numbers, or of lists of them."""

    def __init__(self, path: TreePath, column: Name, form: ColumnType) -> None:
        self.column, self.shape, self.dtype = column, form.shape, as_dtype(form.dtype)
        varying = varying_axes(form)
        if form.shape == (None,):
            role = Role.TOKENS
        elif varying or len(form.shape) < 2:
            role = Role.NUMBERS
        else:  # More axes than a row may be a picture.
            role = Role.UNKNOWN
        self.parts = {path: Part(role, varying, name=str(column))}

    def values(self, rows: Rows) -> Any:
        return rows.numbers(self.column)

    def labels(self, rows: Rows) -> Any:
        return self.values(rows)


class StoredNumbers(Numbers):
    """Numbers that go into the batch as they are stored."""

    def batch(self, rows: Rows) -> Any:
        return rows.ragged(self.column) or rows.numbers(self.column)

    def first(self, rows: Rows) -> Any:
        return rows.first(self.column)


class Codes(Numbers):
    """A column of categories, as places in its vocabulary. `stored` has the store's texts."""

    def __init__(
        self,
        path: TreePath,
        column: Name,
        form: ColumnType,
        stored: list[str],
        vocabulary: list[str],
    ) -> None:
        super().__init__(path, column, form)
        # The number after those of the stored texts stands for any other, which a request may have.
        self._table = np.array([*codes_of(stored, vocabulary), len(vocabulary)], np.int32)
        if NULL_TEXT in stored:
            self._table[stored.index(NULL_TEXT)] = NULL_CODE
        self.parts[path] = self.parts[path]._replace(
            codes=(Vocabulary(str(column), tuple(vocabulary)),), usual_pad_value=len(vocabulary)
        )

    def values(self, rows: Rows) -> Any:
        stored = rows.numbers(self.column)
        if isinstance(stored, list):
            return [self._table[codes] for codes in stored]
        return self._table.take(stored)

    def as_floats(self, dtype: np.dtype[Any]) -> Self:
        """A copy for a row of floats that have room for every code. There a null is NaN."""
        field = copy.copy(self)
        field._table = np.where(self._table == NULL_CODE, NULL_NUMBER, self._table).astype(dtype)
        return field


class Stack(Numbers):
    """Several columns as one row, in a type that holds all of them."""

    def __init__(self, path: TreePath, fields: Sequence[Numbers], cast: str | None) -> None:
        self.column = "x" if path == X else str(path[-1])
        self._fields, self.may_round = fields, bool(cast)
        widths = (math.prod(size or 0 for size in field.shape) for field in fields)
        bounds = [0, *itertools.accumulate(widths)]
        self._places = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        self.shape = (bounds[-1],)
        self.dtype = as_dtype(cast) if cast else np.result_type(*{field.dtype for field in fields})
        if self.dtype in (np.float32, np.float64):
            self._fields = [
                field.as_floats(self.dtype) if isinstance(field, Codes) else field
                for field in fields
            ]
        self._columns = [field.column for field in fields]
        self._are_plain = all(
            isinstance(field, StoredNumbers) and not field.shape for field in fields
        )
        codes = tuple(
            vocabulary._replace(places=places)
            for field, places in zip(fields, self._places, strict=True)
            for vocabulary in field.parts[path].codes
        )
        names = () if any(field.shape for field in fields) else tuple(map(str, self._columns))
        self.parts = {path: Part(Role.NUMBERS, name=self.column, codes=codes, columns=names)}

    @property
    def columns(self) -> list[Name]:
        return self._columns

    @property
    def members(self) -> list[tuple[Numbers, range]]:
        """The field of each column, with its places in the row."""
        return list(zip(self._fields, self._places, strict=True))

    @property
    def names(self) -> list[Name]:
        """The column at each place. The items of a list are numbered, as in `"pixels[0]"`."""
        return [
            f"{field.column}[{item}]" if field.shape else field.column
            for field, places in self.members
            for item in range(len(places))
        ]

    def values(self, rows: Rows) -> Array:
        if self._are_plain and (row := rows.side_by_side(self._columns, self.dtype)) is not None:
            return row
        stacked = np.empty((len(rows.indices), self._places[-1].stop), self.dtype)
        for field, places in zip(self._fields, self._places, strict=True):
            values = field.values(rows)
            if values.dtype != self.dtype:
                values = self._converted(field, values)
            stacked[:, places.start : places.stop] = values.reshape(len(stacked), -1)
        return stacked

    def _converted(self, field: Numbers, values: Array) -> Array:
        try:
            if isinstance(field, Codes) and is_float(self.dtype):
                values = np.where(values == NULL_CODE, NULL_NUMBER, values)
            return convert(values, self.dtype, self.may_round)
        except DataError as error:
            raise DataError(
                f"column {field.column!r}: {error}, the type of the row {self.column!r}. Give the "
                "column a name of its own in `x`.",
                Fix("cast", f'{{{self.column!r}: "float64"}}', "to round it"),
            ) from None


class Texts(Batched):
    """Text or bytes as they are. `names` are those of a column that is stored as their numbers."""

    def __init__(
        self, path: TreePath, column: Name, form: ColumnType, names: Sequence[str] = ()
    ) -> None:
        self.column, self._names = column, np.array(names, object)
        padding = "" if form.kind == TEXT else b""
        self.parts = {
            path: Part(varying=varying_axes(form), usual_pad_value=padding, name=str(column))
        }

    def values(self, rows: Rows) -> Any:
        if not self._names.size:
            return rows.strings(self.column)
        stored = rows.numbers(self.column)
        if isinstance(stored, list):
            return [self._names[codes] for codes in stored]
        return self._names[stored]

    def batch(self, rows: Rows) -> Any:
        lists = None if self._names.size else rows.ragged(self.column)
        return lists or self.values(rows)


def by_part(made: list[Tree]) -> Tree:
    """What was made of each row as a list, or where each is a dict, as a dict of lists."""
    if isinstance(made[0], dict):
        return {name: [row[name] for row in made] for name in made[0]}
    return made


class TokenIds(Batched):
    """Text, through a tokenizer."""

    def __init__(self, texts: Texts, tokens: Tokens) -> None:
        self.column, self._texts, self.tokens = texts.column, texts, tokens
        self.parts = tokens.parts

    def values(self, rows: Rows) -> Tree:
        return by_part(list(map(self.tokens, self._texts.values(rows).ravel())))

    def first(self, rows: Rows) -> Tree:
        return map_leaves(lambda made: made[0], self.values(rows))

    def decoding(self) -> tuple[object, object]:
        chosen, code = self.tokens.decoding()
        return (self._texts.decoding(), chosen), code
