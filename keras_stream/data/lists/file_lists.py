"""Files that the user lists or a table names, checked with one listing per folder."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, is_integer, some_of
from keras_stream.data.lists.cells import as_id, plain_cells, require_filled
from keras_stream.data.lists.delimited import from_bytes
from keras_stream.data.lists.table import Column, Table, from_frame, listed
from keras_stream.data.tables.opening import (
    ARROW,
    JSON,
    JSON_LINES,
    PARQUET,
    format_by_name,
    format_of,
    is_hub_dataset,
    open_table,
)
from keras_stream.data.tables.whole import whole_columns
from keras_stream.errors import (
    ArgumentError,
    DataError,
    Fix,
    ForbiddenError,
    MissingFileError,
    warn,
)
from keras_stream.storage.choice import storage_for, with_archives
from keras_stream.storage.listing import FileKind, as_path
from keras_stream.storage.local import (
    WILDCARD,
    Storage,
    check_no_credentials,
    is_subfolder,
    unless_outage,
)
from keras_stream.storage.paths import PathTable
from keras_stream.storage.patterns import lone_member


def read_table(
    table: Any,
    columns: Sequence[Any],
    storage_options: Any = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    *,
    decimal: str | None = None,
    na_values: Any = None,
    as_text: Sequence[Any] = (),
) -> Table:
    """The first of `columns` holds the files."""
    if hasattr(table, "columns"):
        if delimiter is not None or encoding is not None:
            raise ArgumentError("`delimiter` and `encoding` are for files, not for a DataFrame.")
        return from_frame(table, columns)
    if odd := [c for c in columns if not (isinstance(c, str) or (is_integer(c) and c >= 0))]:
        raise ArgumentError(f"A column is a name, or a number from 0. Received: {some_of(odd)}.")
    wanted = list(dict.fromkeys(it if isinstance(it, str) else int(it) for it in columns))
    if not isinstance(table, list | tuple) and not is_hub_dataset(table):
        storage = with_archives(path := as_path("table", table), storage_options)
        folder = os.path.dirname(path)
        if not format_by_name(path) or path.lower().endswith(("tar", "gz")):
            path = lone_member(storage, path)
        if storage.is_file(path) and format_of(storage, path) not in (
            PARQUET,
            ARROW,
            JSON_LINES,
            JSON,
        ):
            read = from_bytes(storage.read(path), path, wanted, delimiter, encoding)
            read.folder = folder
            return read
        if not (storage.is_file(path) or storage.is_folder(path) or WILDCARD.search(path)):
            raise MissingFileError(f"The table {path!r} does not exist.")
    how = {"delimiter": delimiter, "encoding": encoding, "named": wanted}
    return whole_columns(open_table(table, storage_options, **how), wanted)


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
            for real in sorted(self._names):
                self._loose[_folded(real)].append(real)
                if _has_ending(real, self._kind):
                    self._loose[_folded(os.path.splitext(real)[0])].append(real)
        found = self._loose.get(_folded(name), [])
        return [real for real in found if os.path.splitext(real)[0] == name] or found


class Found(NamedTuple):
    """The path of each row of a list."""

    storage: Storage
    paths: list[str]
    missing: list[int]
    """The rows whose file is not there. Those that are `no_samples` are not among them."""
    no_samples: list[int]
    """The rows that turned out to be comments or a header."""

    def table(self) -> PathTable:
        gone = set(self.no_samples)
        kept = [path for row, path in enumerate(self.paths) if row not in gone]
        return PathTable.from_list(self.storage, kept)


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
) -> Found:
    """Missing files are counted and named."""
    table, cells = files.table, files.table.columns[files.name]
    if not len(cells):
        raise MissingFileError(
            f"{table.about(files.name)} is empty. If it came from a glob, that matched nothing."
        )
    if not all(isinstance(cell, str | bytes | os.PathLike) and cell for cell in cells):
        cells = plain_cells(table, files.name)
    names = [
        as_path("", c) if isinstance(c, str | bytes | os.PathLike) else as_id(c) for c in cells
    ]
    require_filled(table, files.name, map(str.strip, names))
    for name in names:
        check_no_credentials(name)
    bases = [""] + [table.folder] * bool(table.folder)
    first = next((name for row, name in enumerate(names) if row not in table.doubtful), "")
    attempts = []
    for base in bases if directory is None else [as_path("directory", directory)]:
        storage = storage_for(first if "://" in first else base, storage_options, (base, *names))
        attempts.append((_look_up(storage, base, names, kind, table), base))
        if not attempts[-1][0].missing + attempts[-1][0].no_samples:
            break
    found, base = min(attempts, key=lambda it: (len(it[0].missing), len(it[0].no_samples)))
    missing, total = found.missing, len(names) - len(found.no_samples)
    if not total:
        raise DataError(f"{table.name} has no rows that name a file.")
    if missing and not (allow_missing and len(missing) < total):
        header = " If that line is a header, give the columns by name."
        raise MissingFileError(
            f"{len(missing):,} of the {counted(total, 'file')} in {table.name} are missing: "
            f"{table.where(missing, found.paths)}. Relative paths were looked for in "
            f"{found.storage.identify(base)!r}.{header * (missing == [0] and files.name == 0)}",
            Fix("directory", purpose="to look elsewhere"),
            Fix("on_error", '"skip"', "to go on without them"),
        )
    if told := [
        r for r in found.no_samples if table.doubtful[r] == "header" or _has_ending(names[r], kind)
    ]:
        warn(
            f"These lines of {table.name} name no file that exists, so they are taken for a header "
            f"or for comments: {table.where(told, names)}."
        )
    return found


def resolve_files(
    files: Any, kind: FileKind, allow_missing: bool, storage_options: Any, argument: str
) -> PathTable:
    return find_files(as_files(files, argument), kind, None, allow_missing, storage_options).table()


def _has_ending(name: str, kind: FileKind) -> bool:
    return name.lower().endswith(kind.extensions)


def _look_up(storage: Storage, base: str, names: list[str], kind: FileKind, table: Table) -> Found:
    folders: dict[str, _Folder] = {}
    result = Found(storage, [], [], [])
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
        result.paths.append(path[: len(path) - len(file)] + found[0] if found else path)
        if row not in table.doubtful:
            result.missing.extend([] if found else [row])
        elif not (found and (storage.lists_folders or _has_ending(name, kind))):
            result.no_samples.append(row)
    # CelebA's first line counts the files, and is also the stem of the last one.
    heads = [row for row, what in table.doubtful.items() if what == "header"]
    repeated = [row for row in heads if result.paths.count(result.paths[row]) > 1]
    result.no_samples[:] = sorted({*result.no_samples, *repeated})
    return result
