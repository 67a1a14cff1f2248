"""Files that the user lists or a table names, checked with one listing per folder."""

import contextlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, is_integer, some_of
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.listed.cells import as_id, plain_cells, require_filled
from keras_stream.columns.listed.table import Column, ListedTable, listed
from keras_stream.columns.listed.whole import whole_columns
from keras_stream.errors import (
    ArgumentError,
    DataError,
    Fix,
    ForbiddenError,
    MissingFileError,
)
from keras_stream.formats.tables import is_frame, lone_table, open_table
from keras_stream.storage.archived import ARCHIVE_ENDING
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import (
    Storage,
    is_subfolder,
    unless_outage,
)
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable
from keras_stream.storage.urls import check_no_credentials, without_repeated_name


def read_table(
    table: Any,
    columns: Sequence[Any],
    storage_options: Any = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    *,
    decimal: str | None = None,
    na_values: Any = None,
    date_format: Any = None,
    as_text: Sequence[Any] = (),
    earlier: Conventions | None = None,
) -> ListedTable:
    """Whole columns of whatever `TableSequence` takes, with the types that they have there.

    The first of `columns` holds the files. In a CSV file, it and those of `as_text` stay text.
    """
    if not is_frame(table):
        if odd := [name for name in columns if not _is_column(name)]:
            raise ArgumentError(
                f"A column is a name, or a number from 0. Received: {some_of(odd)}."
            )
    elif delimiter is not None or encoding is not None:
        raise ArgumentError("`delimiter` and `encoding` are for files, not for a DataFrame.")
    wanted = list(dict.fromkeys(int(name) if is_integer(name) else name for name in columns))
    opened = open_table(
        table,
        storage_options,
        named=wanted,
        delimiter=delimiter,
        encoding=encoding,
        decimal=decimal,
        na_values=na_values,
        date_format=date_format,
        lists_files=True,
        earlier=earlier,
    )
    with contextlib.closing(opened.storage):
        read = whole_columns(opened, wanted, {wanted[0], *as_text})
        read.decimal = decimal
        read.folder = os.path.dirname(opened.paths[0]) if opened.paths else ""
        if isinstance(table, str | bytes | os.PathLike):
            path = as_path("table", table)
            if [lone_table(opened.storage, path)] == opened.paths:
                read.folder = os.path.dirname(path)  # Beside `labels.csv.zip`, not in it.
    return read


def _is_column(name: Any) -> bool:
    return isinstance(name, str) or (is_integer(name) and name >= 0)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Folder:
    """One folder's names. An id or a name in other letter case counts if it is unambiguous."""

    def __init__(self, storage: Storage, path: str, kind: FileKind) -> None:
        self._kind = kind
        self._loose: dict[str, list[str]] | None = None
        self._names: set[str] | None = set() if storage.lists_folders else None
        if self._names is None:
            return
        with unless_outage(path):
            try:
                with storage.scan(path) as entries:
                    self._names = {entry.name for entry in entries if not is_subfolder(entry)}
            except PermissionError:
                self._names = None  # Its files may still be readable; reading will tell.
            except ForbiddenError:
                self._names, storage.lists_folders = None, False

    def find(self, name: str) -> list[str]:
        if self._names is None or name in self._names:
            return [name]
        if self._loose is None:
            self._loose = defaultdict(list)
            rare = defaultdict(list)  # An id means such a file only if it has no converted copy.
            for real in sorted(self._names):
                self._loose[_folded(real)].append(real)
                if _has_ending(real, self._kind):
                    self._loose[_folded(os.path.splitext(real)[0])].append(real)
                elif real.lower().endswith(self._kind.rare):
                    rare[_folded(os.path.splitext(real)[0])].append(real)
            self._loose = {**rare, **self._loose}
        found = self._loose.get(_folded(name), [])
        return [real for real in found if os.path.splitext(real)[0] == name] or found


class RowPaths(NamedTuple):
    """The path of each row of a list."""

    storage: Storage
    paths: list[str]
    missing: list[int]
    """The rows whose file is not there."""

    def table(self) -> PathTable:
        return PathTable.from_list(self.storage, self.paths)


def as_files(files: Any, argument: str) -> Column:
    if isinstance(files, Column):
        return files
    if isinstance(files, str | bytes | os.PathLike) or not np.iterable(files):
        raise ArgumentError(
            f"`{argument}` must be a list of files. Received: {files!r:.200}. For a folder, "
            f"use the folder sequence; for a CSV file, use `from_table`."
        )
    return listed(argument, list(files))


def find_files(
    files: Column, kind: FileKind, directory: Any, allow_missing: bool, storage_options: Any
) -> RowPaths:
    """The path of each row. Missing files are counted and named."""
    table, cells = files.table, files.table.columns[files.name]
    if not len(cells):
        raise MissingFileError(
            f"{table.about(files.name)} is empty. If it came from a glob, that matched nothing."
        )
    if not all(isinstance(cell, str | bytes | os.PathLike) and cell for cell in cells):
        cells = plain_cells(table, files.name)
    names = [
        without_repeated_name(as_path("", cell), ARCHIVE_ENDING)
        if isinstance(cell, str | bytes | os.PathLike)
        else as_id(cell)
        for cell in cells
    ]
    require_filled(table, files.name, map(str.strip, names))
    for name in names:
        check_no_credentials(name)
    bases = ["", table.folder] if table.folder else [""]
    attempts = []
    for base in bases if directory is None else [as_path("directory", directory)]:
        first = names[0] if "://" in names[0] else base
        storage = storage_for(first, storage_options, (base, *names))
        attempts.append((_look_up(storage, base, names, kind, table), base))
        if not attempts[-1][0].missing:
            break
    found, base = min(attempts, key=lambda attempt: len(attempt[0].missing))
    missing, total = found.missing, len(names)
    if missing and not (allow_missing and len(missing) < total):
        hint = ""
        if missing == [0] and isinstance(files.name, int):
            hint = " If that line is a header, give the columns by name."
        raise MissingFileError(
            f"{len(missing):,} of the {counted(total, 'file')} in {table.name} are missing: "
            f"{table.where(missing, found.paths)}. Relative paths were looked for in "
            f"{found.storage.identify(base)!r}.{hint}",
            Fix("directory", purpose="to look elsewhere"),
            Fix("on_error", '"skip"', "to go on without them"),
        )
    return found


def resolve_files(
    files: Any, kind: FileKind, allow_missing: bool, storage_options: Any, argument: str
) -> PathTable:
    return find_files(as_files(files, argument), kind, None, allow_missing, storage_options).table()


def _has_ending(name: str, kind: FileKind) -> bool:
    return name.lower().endswith(kind.extensions)


def _look_up(
    storage: Storage, base: str, names: list[str], kind: FileKind, table: ListedTable
) -> RowPaths:
    folders: dict[str, _Folder] = {}
    result = RowPaths(storage, [], [])
    for row, name in enumerate(names):
        for spelling in dict.fromkeys([name, name.strip(), name.strip().replace("\\", "/")]):
            path = spelling if "://" in spelling or not base else storage.join(base, spelling)
            folder, file = os.path.split(path)
            if folder not in folders:
                folders[folder] = _Folder(storage, folder, kind)
            if found := folders[folder].find(file):
                break
        if len(found) > 1:
            raise DataError(
                f"{table.where([row], names)} of {table.name} could mean {some_of(found)}. "
                "Give the full file name."
            )
        result.paths.append(path[: len(path) - len(file)] + found[0] if found else path)
        if not found:
            result.missing.append(row)
    return result
