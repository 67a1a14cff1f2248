"""Finds the scans that a table names: by their files, their folders or their patients' ids."""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_stream._util.checks import counted, some_of
from keras_stream.columns.listed.cells import as_id, plain_cells, require_filled
from keras_stream.errors import DataError, Fix, MissingFileError
from keras_stream.formats.table_files import format_by_name
from keras_stream.formats.tables import is_frame
from keras_stream.sources.files.table_columns import ListedColumns, TableContents
from keras_stream.sources.volumes.cases import Case, group_channels
from keras_stream.sources.volumes.finding import Finder, Found
from keras_stream.sources.volumes.scans import Scan, is_nifti
from keras_stream.storage.compression import without_endings
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import Storage
from keras_stream.storage.split_names import split_of
from keras_stream.storage.split_search import entries_of, folder_for_split
from keras_stream.storage.urls import check_no_credentials


class TableOfScans(NamedTuple):
    """What `from_table` gives the constructor as its `images`."""

    contents: TableContents
    reading: "TableReading"


@dataclasses.dataclass(frozen=True)
class TableReading:
    """The columns of a table, and where its relative paths start."""

    columns: ListedColumns
    directory: Any

    def like(self, table: Any, directory: Any, labelled: bool, finder: Finder) -> TableOfScans:
        if directory is None and self.directory is not None:
            directory = as_path("directory", self.directory)
            if isinstance(table, str | os.PathLike):
                split = split_of(os.path.basename(table))
                directory = folder_for_split(finder.storage(directory), directory, split)
        contents = self.columns.read_like(table, finder.files.storage_options, labelled)
        return TableOfScans(contents, TableReading(self.columns, directory))


def is_table(data: Any) -> bool:
    is_path = isinstance(data, str | os.PathLike)
    return bool(format_by_name(os.fspath(data))) if is_path else is_frame(data)


def find_rows(given: TableOfScans, finder: Finder, suffixes: Sequence[str], skips: bool) -> Found:
    """A case for each row. With `skips`, that of a missing scan fails when it is read."""
    table, column = given.contents.files.table, given.contents.files.name
    names = [as_id(cell).strip().replace("\\", "/") for cell in plain_cells(table, column)]
    require_filled(table, column, names)
    if not names:
        raise MissingFileError(f"{table.about(column)} is empty.")
    for name in names:
        check_no_credentials(name)
    bases = list(dict.fromkeys(["", table.folder or ""]))
    if given.reading.directory is not None:
        bases = [as_path("directory", given.reading.directory)]
    attempts = []
    for base in bases:
        storage = finder.storage(names[0] if "://" in names[0] else base, [base, *names])
        paths = [name if "://" in name or not base else storage.join(base, name) for name in names]
        found = list(map(_Lookup(finder, storage, suffixes).case_at, paths))
        missing = [row for row, case in enumerate(found) if case is None]
        attempts.append((missing, found, paths, storage, base))
        if not missing:
            break
    missing, found, paths, storage, base = min(attempts, key=lambda attempt: len(attempt[0]))
    if missing and not (skips and len(missing) < len(names)):
        lack = f" or lack one of {some_of(suffixes)}" if suffixes else ""
        raise MissingFileError(
            f"{len(missing):,} of the {counted(len(names), 'scan')} in {table.name} are missing"
            f"{lack}: {table.where(missing, paths)}. Relative paths were looked for in "
            f"{storage.identify(base)!r}.",
            Fix("directory", purpose="to look elsewhere"),
            Fix("channel_suffixes", purpose="if the files have more in their names"),
            Fix("on_error", '"skip"', "to go on without them"),
        )
    stems = (path + "".join(suffixes) for path in paths)
    absent = (stem if is_nifti(stem) else stem + ".nii" for stem in stems)
    cases = [
        case or Case.of([Scan(path, (path,))]) for case, path in zip(found, absent, strict=True)
    ]
    return Found(storage, [scan for case in cases for scan in case.scans], True, cases)


class _Lookup:
    """Finds samples by their paths, with one listing for each folder."""

    def __init__(self, finder: Finder, storage: Storage, suffixes: Sequence[str]) -> None:
        self._finder, self._storage, self._suffixes = finder, storage, suffixes
        self._entries = functools.cache(self._list)

    def case_at(self, path: str) -> Case | None:
        """The channels lie beside each other as `path` and a suffix, or in the folder `path`."""
        path, suffixes = path.rstrip("/"), self._suffixes
        channels = [self._scans_at(path + suffix) for suffix in suffixes]
        if suffixes and all(len(scans) == 1 for scans in channels):
            return Case.of([scans[0] for scans in channels], suffixes[0])
        scans = self._scans_at(path)
        if not all(any(scan.stem.endswith(own) for scan in scans) for own in suffixes):
            return None
        cases = group_channels(scans, suffixes, skips=bool(suffixes))
        if len(cases) > 1:
            raise DataError(
                f"{path!r} holds several scans: {some_of(case.scans[0].path for case in cases)}. "
                "Name one of them in the table.",
                Fix("channel_suffixes", purpose="to choose by how their names end"),
            )
        return cases[0] if cases else None

    def _scans_at(self, path: str) -> list[Scan]:
        folder, name = os.path.split(path)
        if not self._storage.lists_folders:
            return self._finder.find("table", path, False).scans
        entries = self._entries(folder).get(name, {})
        entries = {name: entries[name]} if name in entries else entries
        files = [path.removesuffix(name) + own for own, is_in in entries.items() if not is_in]
        if files:
            return [self._finder.scan_at(self._storage, file) for file in files]
        try:
            return self._finder.find("table", path, False).scans if entries else []
        except MissingFileError:  # The folder is empty.
            return []

    def _list(self, folder: str) -> dict[str, dict[str, bool]]:
        """For each name and each scan's stem, the entries that have it, and which are folders."""
        named: dict[str, dict[str, bool]] = defaultdict(dict)
        place, endings = folder or os.curdir, self._finder.own_format.kind.extensions
        entries = entries_of(self._storage, place) if self._storage.is_folder(place) else []
        for name, is_folder in entries:
            named[name][name] = is_folder
            is_scan = not is_folder and (is_nifti(name) or name.lower().endswith(endings or ""))
            if is_scan and not name.lower().endswith((".img", ".img.gz")):  # Its header counts.
                named[without_endings(name)][name] = False
        return named
