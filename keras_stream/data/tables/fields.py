"""Each makes one part of a sample from the cells of its row."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.dtypes import as_dtype, convert
from keras_stream._util.trees import Array, Path, Tree
from keras_stream.data.labels import Labels
from keras_stream.data.lists.table import Name
from keras_stream.data.tables.cells import TEXT, Form
from keras_stream.data.tables.scan import TEXT_END
from keras_stream.data.tables.store import Picked
from keras_stream.data.text.tokens import Tokens
from keras_stream.errors import DataError, Fix
from keras_stream.source import Part, Role


class Field:
    """One name in `x`, `y` or `sample_weight`."""

    parts: dict[Path, Part]
    class_names: list[str] | None = None

    def decoding(self) -> tuple[object, object]:
        """What the user chose, and the code that does the work."""
        return (type(self).__name__, vars(self)), None


class Batched(Field, abc.ABC):
    """Is read for many rows at once."""

    @abc.abstractmethod
    def values(self, rows: Picked) -> Tree:
        """An array, or a list with an array for each row; or a dict of those."""


class Numbers(Batched):
    """A column of numbers, or of lists of them."""

    def __init__(self, path: Path, column: Name, form: Form) -> None:
        self.column, self.shape, self.dtype = column, form.shape, as_dtype(form.dtype)
        self.parts = {path: _part(column, form)}

    def values(self, rows: Picked) -> Any:
        return rows.numbers(self.column)

    def labels(self, rows: Picked) -> Any:
        return self.values(rows)


def _part(column: Name, form: Form) -> Part:
    if form.shape[:1] == (None,):
        return Part(Role.TOKENS if len(form.shape) == 1 else Role.NUMBERS, (0,), name=str(column))
    # More axes than a row may be a picture.
    return Part(Role.NUMBERS if len(form.shape) < 2 else Role.UNKNOWN, name=str(column))


class Codes(Numbers):
    """Numbers that stand for names. `table` has the final number for each stored one."""

    def __init__(
        self, path: Path, column: Name, form: Form, table: Array | None, names: list[str] | None
    ) -> None:
        super().__init__(path, column, form)
        self._path, self._table, self.class_names, self._mode = path, table, names, "int"
        self.keys: Array | None = None
        """The stored numbers, sorted, where those are names and not places in `table`."""
        if table is not None:
            self.dtype = table.dtype
        if names and not form.shape:
            self.parts[path] = self.parts[path]._replace(role=Role.CLASS)

    def encoded_as(self, mode: str) -> "Codes":
        self._mode = mode
        if mode == "tags":
            self.shape = (len(self.class_names or ()),)
            self.parts[self._path] = Part(Role.CLASS, name=str(self.column))
        return self

    def _final(self, stored: Array) -> Array:
        assert self._table is not None
        return self._table[stored if self.keys is None else self.keys[:-1].searchsorted(stored)]

    def labels(self, rows: Picked) -> Any:
        numbers = rows.numbers(self.column)
        if self._table is not None:
            is_list = isinstance(numbers, list)
            numbers = list(map(self._final, numbers)) if is_list else self._final(numbers)
        if self._mode != "tags":
            return numbers
        hot = np.zeros((len(numbers), len(self.class_names or ())), np.float32)
        for row, tags in zip(hot, numbers, strict=True):
            row[tags] = 1
        return hot

    def values(self, rows: Picked) -> Any:
        numbers = self.labels(rows)
        if self._mode in ("int", "tags"):
            return numbers
        return Labels(numbers, self.class_names, self._mode).encode(np.arange(len(numbers)))


class Stack(Numbers):
    """Several columns as one row, in a type that holds all of them."""

    def __init__(self, path: Path, fields: Sequence[Numbers], cast: str | None) -> None:
        self.column, self._fields, self._may_round = str(path[-1]), fields, bool(cast)
        self._ends = np.cumsum([int(np.prod(it.shape)) for it in fields]).tolist()  # type: ignore[arg-type]
        self.shape = (self._ends[-1],)
        self.dtype = as_dtype(cast) if cast else np.result_type(*(it.dtype for it in fields))
        are_plain = all(type(it) is Numbers and not it.shape for it in fields)
        self._plain = [it.column for it in fields] * are_plain
        codes = tuple(
            vocabulary._replace(places=range(start, end))
            for field, start, end in zip(fields, [0, *self._ends], self._ends, strict=False)
            for vocabulary in field.parts[path].codes
        )
        self.parts = {path: Part(Role.NUMBERS, name=self.column, codes=codes)}

    @property
    def columns(self) -> list[Name]:
        return [field.column for field in self._fields]

    def values(self, rows: Picked) -> Array:
        if self._plain and (stored := rows.side_by_side(self._plain, self.dtype)) is not None:
            return stored
        stacked, start = np.empty((len(rows.indices), self._ends[-1]), self.dtype), 0
        for field, end in zip(self._fields, self._ends, strict=True):
            values = field.values(rows)
            if values.dtype != self.dtype:
                values = self._converted(field, values)
            stacked[:, start:end], start = values.reshape(len(stacked), -1), end
        return stacked

    def _converted(self, field: Numbers, values: Array) -> Array:
        try:
            return convert(values, self.dtype, self._may_round)
        except DataError as error:
            raise DataError(
                f"column {field.column!r}: {error}, the type of the row {self.column!r}. Give the "
                "column a name of its own in `x`.",
                Fix("cast", f'{{{self.column!r}: "float64"}}', "to round it"),
            ) from None


class Texts(Batched):
    """Text or bytes as they are. `names` are those of a column that is stored as their numbers."""

    def __init__(self, path: Path, column: Name, form: Form, names: Sequence[str] = ()) -> None:
        self._column, self._form, self._names = column, form, np.array(names, object)
        pad = "" if form.kind == TEXT else b""
        self.parts = {
            path: Part(varying=(0,) * len(form.shape), usual_pad_value=pad, name=str(column))
        }

    def values(self, rows: Picked) -> Any:
        if self._names.size:
            numbers = rows.numbers(self._column)
            return [self._names[it] for it in numbers] if self._form.shape else self._names[numbers]
        contents = rows.contents(self._column)
        if self._form.shape:
            lists = (content.split(TEXT_END)[:-1] for content in contents)
            return [np.array([it.decode() for it in texts], object) for texts in lists]
        is_text = self._form.kind == TEXT
        return np.fromiter(map(bytes.decode, contents) if is_text else contents, object)


class TokenIds(Batched):
    """Text, through a tokenizer."""

    def __init__(self, texts: Texts, tokens: Tokens) -> None:
        self._texts, self.tokens, self.parts = texts, tokens, tokens.parts

    def values(self, rows: Picked) -> Tree:
        made = list(map(self.tokens, self._texts.values(rows)))
        return (
            {name: [it[name] for it in made] for name in made[0]} if len(self.parts) > 1 else made
        )

    def decoding(self) -> tuple[object, object]:
        chosen, code = self.tokens.decoding()
        return (self._texts.decoding(), chosen), code
