"""The rows of one call as a store, so that the fields of a sequence can read them."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.columns.filling import Filling
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Columns, Declared, Rows, Store
from keras_stream.columns.source import RowSource
from keras_stream.columns.tables.cells import ColumnRequests, ColumnType
from keras_stream.serving.inputs import name_of
from keras_stream.source import CacheSpace
from keras_stream.storage.local import Storage

_NAME = "the request"


class RequestStore(Store):
    """Columns whose cells have all been read and checked. It has no rows until it is `filled`.

    The `codes` of a column are its vocabulary, and a value that this lacks gets the next number.
    """

    def __init__(
        self,
        forms: dict[Name, ColumnType],
        codes: Mapping[Name, list[str]],
        declared: Mapping[Name, Declared],
    ) -> None:
        self.name, self.paths, self.storage = _NAME, [], Storage()
        self.forms, self._declared = forms, declared
        self.codes = {column: codes.get(column, []) for column in forms}
        self.cells: Mapping[Name, Any] = {}
        self._count = 0

    def filled(self, cells: Mapping[Name, Any], count: int) -> Self:
        store = copy.copy(self)
        store.cells, store._count = cells, count
        return store

    def __len__(self) -> int:
        return self._count

    def tell(self, tolerant: bool) -> None:
        """A bad cell has raised before it gets here."""

    def declared(self, column: Name) -> Declared:
        return self._declared[column]

    def are_bad(self, indices: Array) -> Array:
        return np.zeros(len(indices), bool)

    def check(self, indices: Array) -> None:
        """No row is bad."""

    def pick(self, indices: Array) -> Rows:
        return _RequestRows(self.cells, indices)

    def expect(self, indices: Array, files: Sequence[Name]) -> None:
        """All is in memory."""

    def file_of(self, indices: Any) -> Any:
        return np.zeros_like(indices)

    def place(self, index: int) -> str:
        return name_of(None, index)

    def key(self, index: int) -> str:
        return name_of(None, index)

    def identities(self, indices: Array) -> Array:
        return indices

    def close(self) -> None:
        """Nothing is open."""


class _RequestRows(Rows):
    """Some rows of a `RequestStore`."""

    def __init__(self, cells: Mapping[Name, Any], indices: Array) -> None:
        self._cells, self.indices = cells, indices

    def numbers(self, column: Name) -> Any:
        cells = self._cells[column]
        if isinstance(cells, list):
            return [cells[index] for index in self.indices.tolist()]
        return cells[self.indices]

    def strings(self, column: Name) -> Any:
        return self.numbers(column)

    def file(self, column: Name) -> bytes:
        content: bytes = self._cells[column][self.indices[0]]
        return content


class RequestColumns(Columns):
    """Columns that follow a selection which is already settled."""

    name = _NAME

    def __init__(self, store: RequestStore) -> None:
        self._store = store

    def inputs_beside(self, taken: Sequence[Name]) -> list[Name]:
        return [column for column in self._store.forms if column not in taken]

    def forms(self, hints: ColumnRequests, for_all: Mapping[Name, Any]) -> dict[Name, ColumnType]:
        return {column: self._store.forms[column] for column in hints}

    def has_values(self, columns: Sequence[Name]) -> bool:
        return any(column in self._store.forms for column in columns)

    def store(self, wants: ColumnRequests, targets: Collection[Name] = ()) -> Store:
        return self._store


class RequestSource(RowSource):
    """The fields are built once, and each call gets a copy with its own rows."""

    store: RequestStore

    def filled(self, cells: Mapping[Name, Any], count: int) -> Self:
        source = copy.copy(self)
        source.store = self.store.filled(cells, count)
        return source

    def fill_with(self, imputed: Mapping[str, Any]) -> None:
        """Use the values that `impute` has found in training."""
        self._imputed = dict.fromkeys(imputed, "given")
        self._filling = Filling(self.fields[0], imputed)

    def _stored_space(self) -> CacheSpace:
        raise NotImplementedError("Requests are not cached.")

    def _stored_keys(self, indices: Array) -> list[bytes]:
        raise NotImplementedError("Requests are not cached.")
