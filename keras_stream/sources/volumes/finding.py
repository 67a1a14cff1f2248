"""Lists the scans that an argument names: a folder, a pattern, a list, or lists of channels."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentTypeError, MissingFileError, located
from keras_stream.sources.arguments import FileOptions
from keras_stream.sources.files.finding import resolve_files
from keras_stream.sources.files.user_reader import check_one_file_each
from keras_stream.sources.images.pair_folders import as_images_and_masks
from keras_stream.sources.volumes.cases import Case
from keras_stream.sources.volumes.challenge import refuse_whole_set
from keras_stream.sources.volumes.own_format import OwnFormat
from keras_stream.sources.volumes.scans import (
    Scan,
    is_nifti,
    is_whole_file,
    scans_among,
)
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import Listing, as_path
from keras_stream.storage.local import WILDCARD, Storage
from keras_stream.storage.odd_files import is_litter
from keras_stream.storage.paths import PathTable
from keras_stream.storage.patterns import as_patterns, expand
from keras_stream.storage.split_search import entries_of


class Found(NamedTuple):
    """The scans that an argument names."""

    storage: Storage
    scans: list[Scan]
    is_list: bool = False
    cases: list[Case] | None = None
    """The samples, if the user has listed the channels of each."""


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _matches(storage: Storage, pattern: str) -> list[str]:
    """The files that match, or else those in the folders that do, such as those of series."""
    try:
        return expand(storage, [pattern], storage.names_in)
    except MissingFileError:
        if not storage.glob(below := storage.join(pattern, "**")):
            raise
    return expand(storage, [below], storage.names_in)


@dataclasses.dataclass(frozen=True)
class Finder:
    """Finds scans by the rules for all files."""

    files: FileOptions
    own_format: OwnFormat

    def of_masks(self) -> "Finder":
        return Finder(self.files, self.own_format.of_masks())

    def storage(self, path: str, others: list[str] | None = None) -> Storage:
        return storage_for(path, self.files.storage_options, others or ())

    def is_folder(self, data: Any) -> bool:
        return _is_path(data) and self.storage(path := as_path("data", data)).is_folder(path)

    def listing(self, folder: Any, skips: bool) -> Listing:
        verbose, storage_options = self.files.verbose, self.files.storage_options
        return Listing(folder, self.own_format.kind, True, verbose, storage_options, skips)

    def find(self, argument: str, given: Any, skips: bool) -> Found:
        if not _is_path(given):
            return self._listed(argument, given, skips)
        path = as_path(argument, given)
        storage = self.storage(path)
        is_folder = storage.is_folder(path)
        if not is_folder and storage.is_file(path):
            return Found(storage, [self.scan_at(storage, path)], is_list=True)
        if is_folder or not WILDCARD.search(path):
            paths = self.listing(path, skips).flat()
            storage, files = paths.storage, paths.all()
        else:
            matches = _matches(storage, path)
            files = [file for file in matches if not is_litter(os.path.basename(file))]
        return Found(storage, self.scans(path, storage, files))

    def scans(self, place: str, storage: Storage, files: list[str]) -> list[Scan]:
        """The scans among the files of a folder or pattern."""
        refuse_whole_set(place, files)
        return self._among(place, storage, files)

    def _among(self, place: str, storage: Storage, files: list[str]) -> list[Scan]:
        own = list(filter(self.own_format.takes, files))
        if own:
            check_one_file_each(PathTable.from_list(storage, own))
        ours = [path for path in files if not self.own_format.takes(path)]
        scans = [Scan(path, (path,)) for path in own]
        scans += scans_among(storage, ours, self.files.verbose)
        if not scans:
            raise MissingFileError(f"Found no scans in {place!r}, which holds {some_of(files)}.")
        return scans

    def images_and_masks_in(self, folder: str, mask_suffix: str) -> tuple[str, str | None]:
        """Where in a folder the images are, and where the masks, if it has any."""
        storage = self.storage(folder)
        folders = [name for name, is_folder in entries_of(storage, folder) if is_folder]
        if pair := as_images_and_masks(folders):
            return storage.join(folder, pair[0]), storage.join(folder, pair[1])
        scans = self.of_masks().find("data", folder, True).scans if mask_suffix else []
        return folder, folder if any(scan.stem.endswith(mask_suffix) for scan in scans) else None

    def _listed(self, argument: str, given: Any, skips: bool) -> Found:
        """Each entry is a file, the folder of a series, or a list of those as channels."""
        if not np.iterable(given) or isinstance(given, Mapping):
            raise ArgumentTypeError(
                f"`{argument}` must be a folder, a pattern or a list. Received: {given!r:.200}."
            )
        entries = given.to_numpy().tolist() if hasattr(given, "to_numpy") else list(given)
        rows = [as_patterns(entry, argument) for entry in entries or [[]]]
        paths = [path for row in rows for path in row]
        storage = self.storage(paths[0], paths)
        folders = {path for path in paths if not is_nifti(path) and storage.is_folder(path)}
        if files := [path for path in paths if path not in folders]:
            table = resolve_files(
                files, self.own_format.kind, skips, self.files.storage_options, argument
            )
            spellings = dict(zip(files, table.all(), strict=True))
            rows = [[spellings.get(path, path) for path in row] for row in rows]
        if not all(map(_is_path, entries)):
            cases = [Case.of([self.scan_at(storage, path) for path in row]) for row in rows]
            return Found(storage, [scan for case in cases for scan in case.scans], True, cases)
        paths = [row[0] for row in rows]
        if folders or all(is_whole_file(path) or self.own_format.takes(path) for path in paths):
            return Found(storage, [self.scan_at(storage, path) for path in paths], True)
        return Found(storage, self._among(argument, storage, paths), True)

    def scan_at(self, storage: Storage, path: str) -> Scan:
        with located(f"Could not read {path!r}: "):
            return self.own_format.scan_at(storage, path)
