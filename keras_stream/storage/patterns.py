"""Finds the files that paths and patterns name."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError, MissingFileError
from keras_stream.storage.archived import ARCHIVE_ENDING
from keras_stream.storage.compression import COMPRESSED_ENDING
from keras_stream.storage.listing import as_path, nearest_folder
from keras_stream.storage.local import WILDCARD, Storage
from keras_stream.storage.odd_files import is_litter
from keras_stream.storage.split_names import refuse_splits
from keras_stream.storage.urls import check_no_credentials

_PACKED = re.compile(rf"(?:{COMPRESSED_ENDING}|(\.(?:tgz|tbz2?|txz|tzst)))$", re.IGNORECASE)


def as_patterns(files: Any, name: str = "files") -> list[str]:
    if isinstance(files, str | bytes | os.PathLike):
        return [as_path(name, files)]
    if not hasattr(files, "__iter__"):
        raise ArgumentTypeError(
            f"`{name}` must be a path, folder, glob or list of them. Received: {files!r:.200}."
        )
    patterns = [as_path(name, item.numpy() if hasattr(item, "numpy") else item) for item in files]
    if not patterns:
        raise MissingFileError(
            f"`{name}` is an empty list. If it came from a glob, that matched nothing: pass the "
            "pattern itself to see where it looked."
        )
    return patterns


def expand(
    storage: Storage, patterns: list[str], in_folder: Callable[[str], list[str]]
) -> list[str]:
    """The files that some paths, folders and patterns name.

    Each must match something, all of one split, and no file may come twice.
    """
    paths = []
    for pattern in patterns:
        check_no_credentials(pattern)
        if storage.is_file(pattern):
            paths.append(pattern)
        elif storage.is_folder(pattern):
            found = in_folder(pattern)
            refuse_splits(pattern, found)
            _refuse_packed_copies(pattern, found)
            paths += found
        elif WILDCARD.search(pattern) and (matches := storage.glob(pattern)):
            refuse_splits(pattern, matches)
            _refuse_packed_copies(pattern, matches)
            paths += _once_each(storage, matches)
        else:
            raise MissingFileError(_explain_no_match(storage, pattern))
    places = {path: os.path.normpath(storage.locate(path)) for path in paths}
    counts = Counter(map(places.__getitem__, paths))
    if twice := [path for path, place in places.items() if counts[place] > 1]:
        raise ArgumentError(
            f"`files` names these more than once: {some_of(twice)}. List each once."
        )
    return paths


def _refuse_packed_copies(pattern: str, paths: list[str]) -> None:
    """Unpacking often keeps the packed file, and its samples would then come twice."""
    first: dict[str, str] = {}
    for path in paths:
        plain = _PACKED.sub(lambda ending: ".tar" if ending[1] else "", path)
        if (other := first.setdefault(plain, path)) != path:
            raise DataError(
                f"{pattern!r} has both {other!r} and {path!r}, so their samples would be read "
                "twice. Remove one, or choose with a pattern that gives the ending. If they "
                "differ, pass the files as a list."
            )


def _once_each(storage: Storage, paths: list[str]) -> list[str]:
    """The paths, without those that links to folders make of the same files."""
    places = {folder: storage.identify(folder) for folder in set(map(os.path.dirname, paths))}
    first: dict[tuple[str, str], str] = {}
    for path in paths:
        folder, name = os.path.split(path)
        first.setdefault((places[folder], name), path)
    return list(first.values())


def _explain_no_match(storage: Storage, pattern: str) -> str:
    fixed = WILDCARD.split(pattern)[0]
    folder, _, names = nearest_folder(storage, fixed + "x" if fixed != pattern else pattern)
    wanted = WILDCARD.sub("", os.path.basename(pattern))
    nearest = difflib.get_close_matches(wanted, names[:2000], n=5, cutoff=0)
    found = (
        f"The nearest names there are {some_of(nearest, len(names))}." if names else "It is empty."
    )
    return f"No file matches {pattern!r}. The folder searched was {folder!r}. {found}"


def lone_member(storage: Storage, path: str) -> str:
    """The one file in an archive such as `train.csv.zip`. Any other path stays as it is."""
    if not (ARCHIVE_ENDING.search(os.path.basename(path)) and storage.is_folder(path)):
        return path
    names = [name for name in storage.names_in(path) if not is_litter(name)]
    if len(names) != 1 or storage.is_folder(member := storage.join(path, names[0])):
        raise ArgumentError(
            f"Expected one file, but {path!r} holds {some_of(names)}. Name the one to read, as in "
            f"{storage.join(path, 'train.csv')!r}."
        )
    return member
