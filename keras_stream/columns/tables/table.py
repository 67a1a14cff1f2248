"""What all tables can do, wherever their rows are."""

import abc
import contextlib
import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_stream.columns.conventions import Conventions
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import Cells, ColumnRequests
from keras_stream.errors import DataError
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.derived import DerivedFiles
from keras_stream.storage.extent import Extent

MOST_COLUMNS = 1_000_000
LONGEST_ROW = 256 << 20

Chunk = tuple[int, dict[Name, Cells]]
"""A number of rows, and the wanted columns that they have."""


class ReadOptions(NamedTuple):
    """How a table is read. See `TableSequence` for the first four."""

    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    na_values: tuple[str, ...] | None = None
    named: tuple[Name, ...] = ()
    """The columns that the user has named, by which the header is found."""
    skip_empty_rows: bool = False
    """True if a CSV row of nothing but delimiters is a blank one, and no row of nulls."""
    lists_files: bool = False
    """True if each row names a file, so that no empty row is a sample."""
    earlier: Conventions | None = None
    """Those of the table that this one is read like."""


def root_of(name: Name, columns: Container[Any]) -> Name | None:
    """The column that is or holds what a name with dots names."""
    while name not in columns:
        name, dot, _ = str(name).rpartition(".")
        if not dot:
            return None
    return name


def check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(
            f"{name} has more columns than the limit of {MOST_COLUMNS:,}. Save such rows as an "
            "array, or as one column of lists."
        )


class TablePart(abc.ABC):
    """One file of a table, or all of a table that is in memory."""

    name: str
    knows_all_columns = True
    """False where later rows may bring more columns than the first ones have."""

    @abc.abstractmethod
    def columns(self) -> list[Any]: ...

    @abc.abstractmethod
    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]: ...

    @functools.cached_property
    def known_columns(self) -> dict[Any, None]:
        """The columns in their order, read once and quick to look up."""
        check_width(repr(self.name), len(columns := self.columns()))
        return dict.fromkeys(columns)

    @property
    def conventions(self) -> Conventions:
        """Those that do not depend on a column."""
        return Conventions()

    @property
    def delimiter(self) -> str:
        """Empty unless it is a CSV file."""
        return self.conventions.delimiter

    def has(self, column: Name) -> bool:
        return root_of(column, self.known_columns) is not None

    def name_at(self, number: int) -> Name | None:
        """The column with this number, counted from 0."""
        return self._in_order[number] if number < len(self._in_order) else None

    @functools.cached_property
    def _in_order(self) -> list[Name]:
        return self.columns()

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
    copies: DerivedFiles | None = None
    """`None` for a table in memory."""
    version: object = None
    paths: list[str] = field(default_factory=list)
    """The file of each part, if it has one."""
    fingerprint: str = ""
    """Tells a table that has no files of its own from others."""
    key_column: str | None = None
    """Has the name of each row."""
    has_na_values: bool | None = None
    """Whether the user has said which texts are nulls; `None` if no argument can say that."""
    options: ReadOptions = field(default_factory=ReadOptions)
