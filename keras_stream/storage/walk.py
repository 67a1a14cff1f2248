"""Walks through the folders below one, and picks the files of one kind in each."""

import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from keras_stream.errors import StorageError
from keras_stream.storage.local import SortedEntries, Storage, is_subfolder
from keras_stream.storage.odd_files import FileKind, OddFiles, is_litter
from keras_stream.storage.reached import Reached
from keras_stream.storage.split_names import split_of

_CHUNK = 1 << 15


class Walk:
    """Goes in the order of Keras's loaders, and keeps what it has passed over.

    With `split`, only the subfolder of that split is read in each class.
    """

    def __init__(
        self,
        storage: Storage,
        directory: str,
        kind: FileKind,
        follow_links: bool,
        split: str | None,
    ) -> None:
        self._storage, self.directory, self._kind = storage, directory, kind
        self._follow_links, self._split = follow_links, split
        self._bar: Any = None
        self._begin()

    def _begin(self) -> None:
        """Drop what the last walk passed over, before another."""
        self._root = self._storage.join(self.directory, "")
        self._odd = OddFiles(self._storage, self._kind)
        self._reached = Reached(self._storage, self.directory)
        self._filled: list[str] = []
        """The folders in which files were found."""

    def _turn_to_rare(self, found: int) -> bool:
        kind = self._kind
        if not self._odd.rare_outnumber(found):
            return False
        self._kind = replace(kind, extensions=kind.endings, rare=())
        self._begin()
        return True

    def _walk(
        self, top: str, place: str, repeats: Callable[[str, str], bool]
    ) -> Iterator[tuple[str, list[str]]]:
        """Each folder with its files. `repeats` says whether to enter one again by a new name."""
        separator = self._storage.separator
        # Keras sorts whole folder paths, which puts "a-b" between "a" and "a/b".
        waiting, start = [(top, place)], place
        while waiting:
            folder, place = heapq.heappop(waiting)
            if folder and not self._reached.enter(folder, place, repeats):
                continue
            prefix = folder + separator if folder else ""
            files, subfolders = self._scan(prefix, top)
            if self._split and prefix.count(separator) < 2:
                files = []
                if prefix:
                    subfolders = [own for own in subfolders if split_of(own.name) == self._split]
            if files:
                self._filled.append(prefix)
            self._expect(prefix + entry.name for entry in subfolders)
            yield prefix, files
            for entry in subfolders:
                name, is_link = prefix + entry.name, entry.is_symlink()
                target = self._reached.place(name, is_link, place)
                if is_link and not self._follow_links:
                    continue
                # A folder that the walk reaches anyway keeps its own name, and so its turn.
                if is_link and target.startswith(start) and not self._split:
                    steps = target[len(start) : -1].split(os.sep)
                    own = separator.join([top, *steps] if top else steps)
                    if not (any(map(is_litter, steps)) or repeats(name, own)):
                        continue
                heapq.heappush(waiting, (name, target))

    def _expect(self, folders: Iterable[str]) -> None:
        self._storage.expect_scans(self._root + name + self._storage.separator for name in folders)

    def _scan(self, folder: str, owner: str) -> tuple[list[str], list[Any]]:
        files: list[str] = []
        odd: list[str] = []
        subfolders: list[Any] = []
        try:
            with self._storage.scan(self._root + folder) as found:
                if isinstance(found, SortedEntries):
                    files, found = self._select(found.files, odd), found.folders
                entries = iter(found)
                while True:
                    before, names = len(subfolders), []
                    for entry in itertools.islice(entries, _CHUNK):
                        try:
                            is_folder = entry.is_dir()  # Spares millions of files a call.
                        except OSError:
                            is_folder = is_subfolder(entry)
                        if is_folder:
                            subfolders.append(entry)
                        else:
                            names.append(entry.name)
                    files += self._select(names, odd)
                    self._bar.update(len(names))
                    if len(names) + len(subfolders) - before < _CHUNK:
                        break
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"Could not list {self._root + folder!r}: {error.strerror or error}. "
                "Fix its permissions, or move it out of the data folder."
            ) from error
        if odd:
            files += self._odd.adopt(self._root + folder, odd, files, owner)
            self._odd.note_archives(self._root + folder, odd, (own.name for own in subfolders))
        files.sort()
        return files, [entry for entry in subfolders if not is_litter(entry.name)]

    def _select(self, names: list[str], odd: list[str]) -> list[str]:
        """The names with the usual extensions. The others are added to `odd`."""
        if not names:
            return names
        # Usually all names end alike, and counting in one string is far faster than a loop.
        joined = "\0" + "\0".join(names) + "\0"
        ending = os.path.splitext(names[0])[1]
        if (
            ending.lower() in self._kind.extensions
            and joined.count(ending + "\0") == len(names)
            and "\0." not in joined
        ):
            return names
        usual: list[str] = []
        for name in names:
            if name[0] != ".":
                (usual if name.lower().endswith(self._kind.extensions) else odd).append(name)
        return usual
