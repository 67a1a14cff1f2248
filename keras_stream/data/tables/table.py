"""What all tables can do, wherever their rows are."""

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from keras_stream.data.lists.table import Name
from keras_stream.data.tables.cells import Cells, Wants
from keras_stream.errors import DataError
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.copies import Copies
from keras_stream.storage.extent import Extent

Chunk = tuple[int, dict[Name, Cells]]
"""A number of rows, and the wanted columns that they have."""


class TablePart(abc.ABC):
    """One file of a table, or all of a table that is in memory."""

    name: str

    @abc.abstractmethod
    def columns(self) -> list[Any]: ...

    @abc.abstractmethod
    def chunks(self, wants: Wants, warnings: list[str]) -> Iterator[Chunk]: ...

    def has(self, column: Name) -> bool:
        return any(it == column or str(column).startswith(f"{it}.") for it in self.columns())

    @contextlib.contextmanager
    def naming(self, column: Name) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            problem = f"Column {column!r} of {self.name!r} {error.problem}."
            raise DataError(problem, *error.fixes) from None


@dataclass
class Table:
    """Rows that can be read in order. Addresses count through `extents`, one after another."""

    name: str
    parts: list[TablePart]
    storage: ArchiveStorage
    extents: list[Extent] = field(default_factory=list)
    copies: Copies | None = None
    """`None` for a table in memory."""
    version: object = None
    paths: list[str] = field(default_factory=list)
    """The file of each part, if it has one."""
    fingerprint: str = ""
    """Tells a table that has no files of its own from others."""
    key_column: str | None = None
    """Has the name of each row."""
    has_na_values: bool = False
    """True if the user has said which texts stand for a null."""
