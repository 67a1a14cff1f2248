"""Finds the files of a folder, in the order of Keras's loaders."""

import difflib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
    warn,
)
from keras_stream.storage.archived import ARCHIVE_ENDING
from keras_stream.storage.choice import storage_for, unchained
from keras_stream.storage.local import Storage, unless_outage
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable
from keras_stream.storage.split_names import SplitOfClasses, refuse_splits, split_of
from keras_stream.storage.walk import Walk

_WEB = ("http:", "https:")
# Some loaders need a class folder, so data without labels is often put into one of these.
_NO_CLASS = frozenset({"images", "data", "unknown", "unlabeled", "unlabelled"})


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
    if folder in _WEB:
        raise MissingFileError(f"The server has no file at {path!r}. Check the URL.")
    if storage.is_remote and folder.endswith(":"):
        raise MissingFileError(f"The bucket or host {name!r} of {path!r} does not exist.")
    with unless_outage(folder):
        return folder, name, storage.names_in(folder)
    return folder, name, []


def check_folder(storage: Storage, directory: str) -> None:
    if storage.is_folder(directory):
        return
    if storage.is_file(directory):
        if directory.startswith(_WEB) and not os.path.splitext(directory)[1]:
            raise MissingFileError(
                f"Expected a folder, but {directory!r} is a web page. Pass the URL of a zip or tar "
                "archive, or name the files in a list or a table."
            )
        raise MissingFileError(
            f"Expected a folder, but {directory!r} is a file. An archive is read like a folder if "
            "its name ends in .zip, .tar, .tar.gz or the like."
        )
    folder, name, names = nearest_folder(storage, directory)
    raise MissingFileError(
        f"The folder {directory!r} does not exist. {folder!r} holds {some_of(names)}."
        f"{suggestion(name, names[:2000])}"
    )


class Listing(Walk):
    """One walk over a folder, which leaves no sample out in silence.

    With `skips`, samples that cannot be read give a warning and no error. It is `None` where the
    user has no `on_error` to pass.
    """

    def __init__(
        self,
        directory: Any,
        kind: FileKind,
        follow_links: bool = True,
        verbose: bool = True,
        storage_options: dict[str, Any] | None = None,
        skips: bool | None = None,
    ) -> None:
        path = as_path("directory", directory)
        split = directory.split_name if isinstance(directory, SplitOfClasses) else None
        storage = storage_for(path, storage_options)
        check_folder(storage, path)
        super().__init__(storage, path, kind, follow_links, split)
        self._skips, self._verbose = skips, verbose

    def flat(self, any_splits: bool = False) -> PathTable:
        """All files below the folder. Unless `any_splits`, they must be of one split."""
        with progress_bar("Listing", "files", show=self._verbose) as self._bar:
            runs = self._walk("", self._reached.top, lambda *_: any_splits)
            paths = PathTable(self._storage, self._root, runs)
        if self._turn_to_rare(len(paths)):
            return self.flat(any_splits)
        if not any_splits:
            refuse_splits(self.directory, self._filled)
        self._report({"": len(paths)})
        return paths

    def by_class(self, class_names: Sequence[str] | None) -> tuple[PathTable, Array, list[str]]:
        """The files below each subfolder, the class number of each, and the class names."""
        with progress_bar("Listing", "files", show=self._verbose) as self._bar:
            loose, present = self._scan_top(check_class_names(class_names) or ())
            names = self._choose_classes(sorted(present), class_names)
            paths, counts = self._walk_classes(names, present)
        if self._turn_to_rare(len(paths)):
            return self.by_class(class_names)
        without_labels = Fix("labels", "None", "to read the files without labels")
        if loose and (not len(paths) or (class_names is None and len(loose) > len(paths))):
            rest = "but no class folders with any"
            if len(paths):
                rest = f"but only {len(paths):,} in class folders"
            raise ArgumentError(
                f"{self.directory!r} holds {counted(len(loose), self._kind.noun)} {rest}. Put each "
                "class in a folder of its own.",
                without_labels,
            )
        if class_names is None:
            tops = [name for name, count in zip(names, counts, strict=True) if count]
            refuse_splits(self.directory, tops, Fix("class_names", purpose="if they are classes"))
            self._refuse_copy_within(tops)
        self._refuse_splits_in_classes()
        if class_names is None and len(names) == 1 and len(inner := self._inner_folders()) > 1:
            raise ArgumentError(
                f"{self.directory!r} has one folder, so all files would be of one class. If "
                f"{some_of(inner)} are the classes, pass {self._root + names[0]!r}.",
                Fix("class_names", repr(names), "if there is only one"),
                without_labels,
            )
        self._report(dict(zip(names, counts, strict=True)))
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
            loose, present = self._scan_top(class_names)
            others = sorted(present.keys() - set(class_names))
            if skips_others and len(others) < len(present):
                others = []
            paths, counts = self._walk_classes([*class_names, *others], present)
        known, rest = counts[: len(class_names)], counts[len(class_names) :]
        new = [name for name, count in zip(others, rest, strict=True) if count]
        if not any(known) and (loose or new) and all(map(self._is_no_class, new)):
            self._begin()
            return self.flat(), None
        if self._turn_to_rare(len(paths)):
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
        self._report(dict(zip([*class_names, *others], counts, strict=True)))
        self._warn_of_loose(loose)
        return paths, np.repeat(np.arange(len(class_names), dtype=np.int32), known)

    def _is_no_class(self, name: str) -> bool:
        own = split_of(os.path.basename(self.directory.rstrip("/" + os.sep)))
        return name.lower() in _NO_CLASS or (own is not None and split_of(name) == own)

    def _scan_top(self, class_names: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The files in no class folder, and where each class folder really is.

        An archive of a folder has that folder at its top, and the classes within it.
        """
        loose, subfolders = self._scan("", "")
        is_archive = ARCHIVE_ENDING.search(os.path.basename(self.directory.rstrip("/")))
        while is_archive and not loose and len(subfolders) == 1 and not self._split:
            (only,) = subfolders
            if only.name in class_names or only.is_symlink():
                break
            inner_files, inner = self._scan(only.name + self._storage.separator, "")
            if not inner:
                self._begin()
                break
            self.directory, loose, subfolders = self._root + only.name, inner_files, inner
            self._begin()
        places = {
            entry.name: self._reached.place(entry.name, entry.is_symlink(), self._reached.top)
            for entry in subfolders
        }
        return loose, {
            name: place for name, place in places.items() if not self._reached.is_loop(name, place)
        }

    def _inner_folders(self) -> list[str]:
        """The folders right below the class folders, unless those hold files themselves."""
        inner = {folder.split(self._storage.separator)[1] for folder in self._filled}
        return [] if "" in inner or self._split else sorted(inner)

    def _walk_classes(
        self, names: list[str], present: dict[str, str]
    ) -> tuple[PathTable, list[int]]:
        counts: list[int] = []

        def runs() -> Iterator[tuple[str, list[str]]]:
            for name in names:
                counts.append(0)
                if name not in present:
                    continue
                for folder, files in self._walk(name, present[name], self._is_in_other_class):
                    counts[-1] += len(files)
                    yield folder, files

        self._expect(name for name in names if name in present)
        return PathTable(self._storage, self._root, runs()), counts

    def _refuse_splits_in_classes(self) -> None:
        below = (folder.partition(self._storage.separator)[2] for folder in self._filled)
        refuse_splits(self.directory, list(set(below)))

    def _refuse_copy_within(self, classes: list[str]) -> None:
        """Many downloads hold all their classes once more, in a folder beside them."""
        inner: dict[str, set[str]] = defaultdict(set)
        for folder in self._filled:
            top, below = folder.split(self._storage.separator)[:2]
            inner[top].add(below)
        # Where other classes have such subfolders too, these are a second way to sort the files.
        nests = [top for top, own in inner.items() if len(own.intersection(classes) - {top}) > 1]
        if len(nests) == 1 and len(inner[nests[0]].intersection(classes)) >= len(classes) - 1:
            others = [name for name in classes if name != nests[0]]
            raise ArgumentError(
                f"The folder {nests[0]!r} in {self.directory!r} holds the classes "
                f"{some_of(others)} once more, but would be a class itself. Pass "
                f"{self._root + nests[0]!r} to read those, or move it out.",
                Fix("class_names", purpose="to name the folders that are classes"),
            )

    def _warn_of_loose(self, loose: list[str]) -> None:
        if loose:
            warn(
                f"Left out {counted(len(loose), self._kind.noun)} in {self.directory!r} that are "
                f"in no class folder: {some_of(loose)}."
            )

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

    def _is_in_other_class(self, folder: str, earlier: str) -> bool:
        """True if two names of one folder are in two classes, which it may be only while empty."""
        separator = self._storage.separator
        if folder.partition(separator)[0] == earlier.partition(separator)[0]:
            return False
        if earlier + separator in self._filled:
            raise DataError(
                f"{earlier!r} and {folder!r} in {self.directory!r} are one folder, so its files "
                "would be in two classes. Remove one of the links to it, or pass "
                "`follow_links=False` to leave out the links within class folders."
            )
        return True

    def _report(self, counts: dict[str, int]) -> None:
        if not any(counts.values()):
            others, entries = self._odd.tally(), some_of(self._storage.names_in(self.directory))
            expected = f"Expected files that end in {', '.join(self._kind.extensions)}."
            raise MissingFileError(
                f"Found no {self._kind.noun}s in {self.directory!r}. It holds {entries}"
                f"{'; the files below it are ' + others if others else ''}. "
                f"{self._kind.advice or expected}"
            )
        self._odd.report(self.directory, counts, self._skips)
