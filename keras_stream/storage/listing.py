"""Finds the files of a folder, in the order of Keras's loaders."""

import difflib
import heapq
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_stream._util.checks import check_class_names, counted, some_of, suggestion
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    Fix,
    MissingFileError,
    StorageError,
    warn,
)
from keras_stream.storage.archived import ARCHIVE_ENDING
from keras_stream.storage.choice import storage_for, unchained
from keras_stream.storage.local import (
    SortedEntries,
    Storage,
    is_subfolder,
    unless_outage,
)
from keras_stream.storage.paths import PathTable
from keras_stream.storage.split_names import SplitOfClasses, refuse_splits, split_of

_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir"})
# Of each unknown extension, this many files are opened to see whether they hold data after all.
_SNIFFS_PER_EXTENSION = 3
_SNIFFS_WITHOUT_EXTENSION = 100
_CHUNK = 1 << 15
# Some loaders need a class folder, so data without labels is often put into one of these.
_NO_CLASS = frozenset({"images", "data", "unknown", "unlabeled", "unlabelled"})


@dataclass(frozen=True)
class FileKind:
    """The files that one kind of sequence reads."""

    noun: str
    extensions: tuple[str, ...]
    unsupported: tuple[str, ...] = ()
    """Extensions of the same kind of data in formats that we lack."""
    recognise: Callable[[bytes], object] | None = None
    """Tells from a file's first bytes whether it is of this kind."""
    rare: tuple[str, ...] = ()
    """Read only where there are no others, which may be their converted copies."""


def as_path(name: str, value: Any) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise ArgumentTypeError(f"`{name}` must be a path. Received: {name}={value!r:.200}.")
    return unchained(os.path.expanduser(os.fsdecode(value)))


def nearest_folder(storage: Storage, path: str) -> tuple[str, str, list[str]]:
    """The nearest existing folder above `path`, the name missing there, and the names it has."""
    folder, name = os.path.split(storage.identify(path))
    while not folder.endswith(":") and not storage.is_folder(folder):
        if not (above := os.path.split(folder))[1]:
            break
        folder, name = above
    if storage.is_remote and folder.endswith(":"):
        raise MissingFileError(f"The bucket or host {name!r} of {path!r} does not exist.")
    with unless_outage(folder):
        return folder, name, storage.names_in(folder)
    return folder, name, []


def check_folder(storage: Storage, directory: str) -> None:
    if storage.is_folder(directory):
        return
    if storage.is_file(directory):
        raise MissingFileError(
            f"Expected a folder, but {directory!r} is a file. An archive is read like a folder if "
            "its name ends in .zip, .tar, .tar.gz or the like."
        )
    folder, name, names = nearest_folder(storage, directory)
    raise MissingFileError(
        f"The folder {directory!r} does not exist. {folder!r} holds {some_of(names)}."
        f"{suggestion(name, names[:2000])}"
    )


class Listing:
    """One walk over a folder, which remembers what it passed over."""

    def __init__(
        self,
        directory: Any,
        kind: FileKind,
        follow_links: bool = False,
        verbose: bool = True,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self.directory = as_path("directory", directory)
        self._split = directory.split_name if isinstance(directory, SplitOfClasses) else None
        self._storage = storage_for(self.directory, storage_options)
        check_folder(self._storage, self.directory)
        self._root = self._storage.join(self.directory, "")
        self._kind = kind
        self._follow_links = follow_links
        self._verbose = verbose
        self._other: Counter[str] = Counter()
        self._unread: Counter[str] = Counter()
        self._unfollowed: list[str] = []
        self._filled: list[str] = []
        """The folders in which files were found."""
        self._bar: Any = None

    def flat(self, any_splits: bool = False) -> PathTable:
        """All files below the folder. Unless `any_splits`, they must be of one split."""
        with progress_bar("Listing", "files", show=self._verbose) as self._bar:
            paths = PathTable(self._storage, self._root, self._walk(""))
        if not len(paths) and self._turn_to_rare():
            return self.flat(any_splits)
        if not any_splits:
            refuse_splits(self.directory, self._filled)
        self._report(len(paths))
        return paths

    def by_class(self, class_names: Sequence[str] | None) -> tuple[PathTable, Array, list[str]]:
        """The files below each subfolder, the class number of each, and the class names."""
        with progress_bar("Listing", "files", show=self._verbose) as self._bar:
            loose, subfolders = self._scan("")
            present = {entry.name for entry in subfolders}
            names = self._choose_classes(sorted(present), class_names)
            paths, counts = self._walk_classes(names, present)
        if not len(paths) and self._turn_to_rare():
            return self.by_class(class_names)
        if loose and not len(paths):
            raise ArgumentError(
                f"{self.directory!r} holds {counted(len(loose), self._kind.noun)} but no class "
                "folders with any. Put each class in a folder of its own.",
                Fix("labels", "None", "to read the files without labels"),
            )
        if class_names is None:
            tops = [name for name, count in zip(names, counts, strict=True) if count]
            refuse_splits(self.directory, tops, Fix("class_names", purpose="if they are classes"))
        self._refuse_splits_in_classes()
        self._report(len(paths))
        is_archive = ARCHIVE_ENDING.search(os.path.basename(self.directory.rstrip("/")))
        if is_archive and len(names) == 1 and class_names is None:
            warn(
                f"{self.directory!r} has one folder at its top, so all files are of one class. If "
                f"the classes are inside it, pass {self._root + names[0]!r}."
            )
        self._warn_of_loose(loose)
        unfilled = [name for name, count in zip(names, counts, strict=True) if not count]
        if empty := [name for name in unfilled if name in present]:
            warn(
                f"These class folders of {self.directory!r} hold no {self._kind.noun}s but still "
                f"get a class number: {some_of(empty)}. Remove them, or pass `class_names`."
            )
        return paths, np.repeat(np.arange(len(names), dtype=np.int32), counts), names

    def by_known_class(
        self, class_names: list[str], skips_others: bool
    ) -> tuple[PathTable, Array | None]:
        """The files with their numbers among the classes of other data; `None` if in no class."""
        with progress_bar("Listing", "files", show=self._verbose) as self._bar:
            loose, subfolders = self._scan("")
            present = {entry.name for entry in subfolders}
            others = sorted(present - set(class_names))
            if skips_others and len(others) < len(present):
                others = []
            paths, counts = self._walk_classes([*class_names, *others], present)
        known, rest = counts[: len(class_names)], counts[len(class_names) :]
        new = [name for name, count in zip(others, rest, strict=True) if count]
        if not any(known) and (loose or new) and all(map(self._is_no_class, new)):
            self._forget()
            return self.flat(), None
        if not len(paths) and self._turn_to_rare():
            return self.by_known_class(class_names, skips_others)
        if new:
            refuse_splits(self.directory, new)
            raise DataError(
                f"{self.directory!r} has the classes {some_of(new)}, which the original sequence "
                f"lacks. It has {some_of(class_names, limit=20)}. Give the original all classes in "
                "`class_names`.",
                Fix("labels", "None", "to `like` to read the files without labels"),
            )
        self._refuse_splits_in_classes()
        self._report(len(paths))
        self._warn_of_loose(loose)
        return paths, np.repeat(np.arange(len(class_names), dtype=np.int32), known)

    def _is_no_class(self, name: str) -> bool:
        own = split_of(os.path.basename(self.directory.rstrip("/" + os.sep)))
        return name.lower() in _NO_CLASS or (own is not None and split_of(name) == own)

    def _walk_classes(self, names: list[str], present: set[str]) -> tuple[PathTable, list[int]]:
        counts: list[int] = []

        def runs() -> Iterator[tuple[str, list[str]]]:
            for name in names:
                counts.append(0)
                if name not in present:
                    continue
                for folder, files in self._walk(name):
                    counts[-1] += len(files)
                    yield folder, files

        self._expect(name for name in names if name in present)
        return PathTable(self._storage, self._root, runs()), counts

    def _refuse_splits_in_classes(self) -> None:
        below = (folder.partition(self._storage.separator)[2] for folder in self._filled)
        refuse_splits(self.directory, list(set(below)))

    def _warn_of_loose(self, loose: list[str]) -> None:
        if loose:
            warn(
                f"Left out {counted(len(loose), self._kind.noun)} in {self.directory!r} that are "
                f"in no class folder: {some_of(loose)}."
            )

    def _forget(self) -> None:
        """Drop what the last walk passed over, before another."""
        self._other, self._unread, self._unfollowed, self._filled = Counter(), Counter(), [], []

    def _turn_to_rare(self) -> bool:
        kind = self._kind
        if not self._unread.keys() & kind.rare:
            return False
        self._kind = replace(kind, extensions=kind.extensions + kind.rare, rare=())
        self._forget()
        return True

    def _choose_classes(self, found: list[str], wanted: Sequence[str] | None) -> list[str]:
        if (names := check_class_names(wanted)) is None:
            return found
        absent, unlisted = sorted(set(names) - set(found)), sorted(set(found) - set(names))
        lower = [name.lower() for name in unlisted[:2000]]
        is_misspelt = any(
            difflib.get_close_matches(name.lower(), lower, 1, 0.75) for name in absent[:50]
        )
        if is_misspelt or len(absent) == len(names):
            raise ArgumentError(
                f"`class_names` must name folders in {self.directory!r}. Not found: "
                f"{some_of(absent)}. The folders are: {some_of(found, limit=20)}."
            )
        if absent and unlisted:
            warn(
                f"{self.directory!r} has no folder for the classes {some_of(absent)}, and its "
                f"folders {some_of(unlisted)} are left out, because `class_names` lacks them."
            )
        return names

    def _walk(self, top: str) -> Iterator[tuple[str, list[str]]]:
        # Keras sorts whole folder paths, which puts "a-b" between "a" and "a/b".
        waiting: list[tuple[str, tuple[str, ...]]] = [(top, ())]
        while waiting:
            folder, above = heapq.heappop(waiting)
            prefix = folder + self._storage.separator if folder else ""
            if self._follow_links:
                real = self._storage.identify(self._root + prefix)
                if real in above:
                    continue  # A link to a folder above it would never end.
                above = (*above, real)
            files, subfolders = self._scan(prefix)
            if self._split and prefix.count(self._storage.separator) < 2:
                files = []
                if prefix:
                    subfolders = [own for own in subfolders if split_of(own.name) == self._split]
            if files:
                self._filled.append(prefix)
            self._expect(prefix + entry.name for entry in subfolders)
            yield prefix, files
            for entry in subfolders:
                if self._follow_links or not entry.is_symlink():
                    heapq.heappush(waiting, (prefix + entry.name, above))
                else:
                    self._unfollowed.append(prefix + entry.name)

    def _expect(self, folders: Iterable[str]) -> None:
        self._storage.expect_scans(self._root + name + self._storage.separator for name in folders)

    def _scan(self, folder: str) -> tuple[list[str], list[Any]]:
        files: list[str] = []
        subfolders: list[Any] = []
        try:
            with self._storage.scan(self._root + folder) as found:
                if isinstance(found, SortedEntries):
                    files, found = self._select(folder, found.files), found.folders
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
                    files += self._select(folder, names)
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
        files.sort()
        return files, [entry for entry in subfolders if not is_litter(entry.name)]

    def _select(self, folder: str, names: list[str]) -> list[str]:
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
        extensions = self._kind.extensions
        return [
            name
            for name in names
            if name[0] != "." and (name.lower().endswith(extensions) or self._adopt(folder, name))
        ]

    def _adopt(self, folder: str, name: str) -> bool:
        """Count a file without one of our extensions. One with none at all is read by content."""
        if is_litter(name):
            return False
        extension = os.path.splitext(name)[1].lower()
        sniffs = _SNIFFS_PER_EXTENSION if extension else _SNIFFS_WITHOUT_EXTENSION
        if extension in self._kind.unsupported + self._kind.rare or extension in self._unread:
            self._unread[extension] += 1
        elif self._other[extension] < sniffs and self._has_our_content(self._root + folder + name):
            if not extension:
                return True
            self._unread[extension] += 1
        else:
            self._other[extension] += 1
        return False

    def _has_our_content(self, path: str) -> bool:
        if self._kind.recognise is None:
            return False
        with unless_outage(path), self._storage.open(path) as file:
            return bool(self._kind.recognise(file.read(64)))
        return False

    def _report(self, found: int) -> None:
        noun, readable = self._kind.noun, ", ".join(self._kind.extensions)
        links, follow = "", []
        if self._unfollowed:
            links = f"Linked folders were left out: {some_of(self._unfollowed)}."
            follow = [Fix("follow_links", "True", "to read them")]
        if not found:
            others = _tally(self._other + self._unread)
            entries = some_of(self._storage.names_in(self.directory))
            raise MissingFileError(
                f"Found no {noun}s in {self.directory!r}. It holds {entries}"
                f"{'; the files below it are ' + others if others else ''}. "
                f"Expected files that end in {readable}. {links}".rstrip(),
                *follow,
            )
        if self._unread:
            warn(
                f"Left out {counted(self._unread.total(), 'file')} in {self.directory!r} that look "
                f"like {noun}s but have a format or extension that is not read: "
                f"{_tally(self._unread)}. Convert or rename them to one of {readable}."
            )
        if links:
            warn(f"{links} Pass `follow_links=True` to read them.")


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _tally(extensions: Counter[str]) -> str:
    return ", ".join(
        f"{count:,} {extension!r}" if extension else f"{count:,} without an extension"
        for extension, count in extensions.most_common(8)
    )
