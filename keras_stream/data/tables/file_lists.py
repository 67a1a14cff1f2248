"""Files that the user lists or a table names, checked with one listing per folder."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.trees import Array
from keras_stream.data.tables import table as tables
from keras_stream.data.tables.label_columns import LabelReader, as_column
from keras_stream.data.tables.table import Table
from keras_stream.errors import ArgumentError, DataError, Fix, MissingFileError
from keras_stream.storage.listing import FileKind, as_path
from keras_stream.storage.local import (
    Storage,
    check_no_credentials,
    is_subfolder,
    storage_for,
    unless_outage,
)
from keras_stream.storage.paths import PathTable


@dataclass
class Column:
    """A column of a table that stands in for a list, so that messages can name its lines."""

    table: Table
    name: str | int
    beside: str = ""
    """The table's own folder, where relative paths are looked for if they are not found."""


def read_table(table: Any, columns: Sequence[Any], storage_options: Any) -> tuple[Table, str]:
    wanted = list(dict.fromkeys(column for column in columns if column is not None))
    if hasattr(table, "columns"):
        return tables.from_frame(table, wanted), ""
    path = as_path("table", table)
    if len({isinstance(column, int) for column in wanted}) > 1:
        raise ArgumentError(f"Give all columns by name or all by number. Received: {wanted}.")
    storage = storage_for(path, storage_options if "://" in path else None)
    if not storage.is_file(path):
        raise MissingFileError(f"The table {path!r} does not exist.")
    return tables.from_bytes(storage.read(path), path, wanted), os.path.dirname(path)


def as_weights(weights: Any, count: int) -> Array | None:
    if weights is None:
        return None
    cells = as_column("sample_weight", weights, count)
    table = Table("the list", {"sample_weight": cells}, range(count), "item")
    values = LabelReader(table).numbers("sample_weight")
    if (values < 0).any():
        raise DataError(
            f"Sample weights must not be negative: "
            f"{table.where(np.flatnonzero(values < 0).tolist())}."
        )
    return values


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

    def find(self, name: str) -> list[str]:
        if self._names is None or name in self._names:
            return [name]
        if self._loose is None:
            self._loose = defaultdict(list)
            for real in sorted(self._names):
                self._loose[_folded(real)].append(real)
                if real.lower().endswith(self._kind.extensions):
                    self._loose[_folded(os.path.splitext(real)[0])].append(real)
        found = self._loose.get(_folded(name), [])
        return [real for real in found if os.path.splitext(real)[0] == name] or found


def resolve_files(
    files: Any,
    kind: FileKind,
    directory: Any,
    allow_missing: bool,
    storage_options: Any,
    argument: str = "paths",
) -> PathTable:
    """Turn a list or a `Column` into paths. Missing ones are counted and named."""
    if not isinstance(files, Column):
        if isinstance(files, str | bytes | os.PathLike) or not np.iterable(files):
            raise ArgumentError(
                f"`{argument}` must be a list of files. Received: {files!r:.200}. For a folder, "
                f"use the folder sequence; for a CSV file, use `from_table`."
            )
        cells = list(files)
        files = Column(
            Table(f"`{argument}`", {argument: cells}, range(len(cells)), "item"), argument
        )
    table, cells = files.table, files.table.columns[files.name]
    if not cells:
        raise MissingFileError(
            f"`{argument}` is empty. If it came from a glob, that matched nothing."
        )
    LabelReader(table).require_filled(files.name)
    names = [
        as_path(argument, c) if isinstance(c, str | bytes | os.PathLike) else _id(c) for c in cells
    ]
    for name in names:
        check_no_credentials(name)
    bases = (
        [""] + [files.beside] * bool(files.beside)
        if directory is None
        else [as_path("directory", directory)]
    )
    attempts = []
    for base in bases:
        storage = storage_for(names[0] if "://" in names[0] else base, storage_options)
        attempts.append((*_look_up(storage, base, names, kind, table), storage, base))
        if not attempts[-1][1]:
            break
    paths, missing, storage, base = min(attempts, key=lambda attempt: len(attempt[1]))
    if missing and not (allow_missing and len(missing) < len(paths)):
        raise MissingFileError(
            f"{len(missing):,} of the {counted(len(paths), 'file')} in {table.name} are missing: "
            f"{table.where(missing, paths)}. Relative paths were looked for in "
            f"{storage.identify(base)!r}.",
            Fix("directory", purpose="to look elsewhere"),
            Fix("on_error", '"skip"', "to go on without them"),
        )
    return PathTable.from_list(storage, paths)


def _id(cell: Any) -> str:
    """A DataFrame turns a column of ids into floats as soon as one is missing."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _look_up(
    storage: Storage, base: str, names: list[str], kind: FileKind, table: Table
) -> tuple[list[str], list[int]]:
    folders: dict[str, _Folder] = {}
    paths, missing = [], []
    for row, name in enumerate(names):
        for spelling in dict.fromkeys([name, name.replace("\\", "/")]):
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
        paths.append(path[: len(path) - len(file)] + found[0] if found else path)
        if not found:
            missing.append(row)
    return paths, missing
