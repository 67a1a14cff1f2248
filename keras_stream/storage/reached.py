"""Keeps a walk over folders finite, and each folder in it once, whatever links there are."""

import os
from collections.abc import Callable

from keras_stream.errors import DataError
from keras_stream.storage.local import MAX_DEPTH, MAX_NAMES_OF_A_FOLDER, Storage

MAX_NAME_BYTES = 4096


def check_depth(place: str, name: str, separator: str = "/") -> None:
    """Refuse a path within a folder or archive that is past the limits."""
    if name.count(separator) > MAX_DEPTH:
        raise DataError(
            f"{place!r} holds {name[:60]!r}..., which is past the limit of {MAX_DEPTH} folders "
            "within each other."
        )
    if 4 * len(name) > MAX_NAME_BYTES and len(name.encode(errors="replace")) > MAX_NAME_BYTES:
        raise DataError(
            f"{place!r} holds {name[:60]!r}..., which is past the limit of {MAX_NAME_BYTES:,} "
            "bytes for a path."
        )


class Reached:
    """The folders that a walk has entered, by where they really are."""

    def __init__(self, storage: Storage, root: str) -> None:
        self._storage, self._root = storage, storage.join(root, "")
        self.top = self._real("")
        self._names: dict[str, list[str]] = {}

    def _real(self, folder: str) -> str:
        return self._storage.identify(self._root + folder).rstrip("/" + os.sep) + os.sep

    def place(self, folder: str, is_link: bool, parent: str) -> str:
        """Where a folder below the root really is, given where its parent is."""
        check_depth(self._root, folder, self._storage.separator)
        name = folder.rpartition(self._storage.separator)[2]
        return self._real(folder) if is_link else parent + name + os.sep

    def is_loop(self, folder: str, place: str) -> bool:
        """True if a folder is really one that it lies within."""
        above = (name + self._storage.separator for name in self._names.get(place, ()))
        return self.top.startswith(place) or folder.startswith(tuple(above))

    def enter(
        self, folder: str, place: str, repeats: Callable[[str, str], bool] | None = None
    ) -> bool:
        """True if a folder is new, or if `repeats` allows it for its name and its first name."""
        names = self._names.setdefault(place, [])
        if self.is_loop(folder, place) or (names and not (repeats and repeats(folder, names[0]))):
            return False
        if len(names) == MAX_NAMES_OF_A_FOLDER:
            raise DataError(
                f"Links in {self._root!r} lead to {names[0]!r} more often than the limit of "
                f"{MAX_NAMES_OF_A_FOLDER:,} times."
            )
        names.append(folder)
        return True
