"""A path, folder, glob or list of them, to a list of files."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from keras_stream.checks import some_of
from keras_stream.errors import ArgumentError, ArgumentTypeError, MissingFileError
from keras_stream.sources.listing import as_path, nearest_folder
from keras_stream.sources.storage import Storage, check_no_credentials

_MAGIC = re.compile(r"[*?\[]")


def as_patterns(files: Any) -> list[str]:
    if isinstance(files, str | bytes | os.PathLike):
        return [as_path("files", files)]
    if not hasattr(files, "__iter__"):
        raise ArgumentTypeError(
            f"`files` must be a path, folder, glob or list of them. Received: {files!r:.200}."
        )
    patterns = [
        as_path("files", item.numpy() if hasattr(item, "numpy") else item) for item in files
    ]
    if not patterns:
        raise MissingFileError(
            "`files` is an empty list. If it came from a glob, that matched nothing: pass the "
            "pattern itself to see where it looked."
        )
    return patterns


def expand(
    storage: Storage, patterns: list[str], in_folder: Callable[[str], list[str]]
) -> list[str]:
    """Every pattern must match something, and no file may come twice."""
    paths = []
    for pattern in patterns:
        check_no_credentials(pattern)
        if storage.is_file(pattern):
            paths.append(pattern)
        elif storage.is_folder(pattern):
            paths += in_folder(pattern)
        elif _MAGIC.search(pattern) and (matches := storage.glob(pattern)):
            paths += matches
        else:
            raise MissingFileError(_explain_no_match(storage, pattern))
    if twice := [
        path
        for path, count in Counter(os.path.normpath(storage.locate(p)) for p in paths).items()
        if count > 1
    ]:
        raise ArgumentError(
            f"`files` names these more than once: {some_of(twice)}. List each once."
        )
    return paths


def _explain_no_match(storage: Storage, pattern: str) -> str:
    fixed = _MAGIC.split(pattern)[0]
    folder, _, names = nearest_folder(storage, fixed + "x" if fixed != pattern else pattern)
    wanted = _MAGIC.sub("", os.path.basename(pattern))
    nearest = difflib.get_close_matches(wanted, names[:2000], n=5, cutoff=0)
    found = (
        f"The nearest names there are {some_of(nearest, len(names))}." if names else "It is empty."
    )
    return f"No file matches {pattern!r}. The folder searched was {folder!r}. {found}"
