"""Which files a string in a request may name. A client writes such strings, so few may."""

import contextlib
import contextvars
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

from keras_stream.errors import DataError
from keras_stream.storage.listing import as_path

_RULE: contextvars.ContextVar[tuple[str | None, frozenset[str]]] = contextvars.ContextVar(
    "files of requests", default=(None, frozenset())
)
"""The preprocessor's `directory`, and the strings that are whole inputs of the current call."""
_OPTION = "to `load_preprocessor` or `seq.preprocessor`"


@contextlib.contextmanager
def reading_for(requests: Sequence[Any], directory: str | None) -> Iterator[None]:
    # A tuple has an input for each sequence of a zip, and JSON cannot make one.
    inputs = (one for own in requests for one in (own if isinstance(own, tuple) else [own]))
    token = _RULE.set((directory, frozenset(one for one in inputs if isinstance(one, str))))
    try:
        yield
    finally:
        _RULE.reset(token)


def allowed_path(file: str | os.PathLike[str]) -> str:
    """The path or URL to open for this file of a request."""
    directory, whole_inputs = _RULE.get()
    path, is_text = as_path("input", file), isinstance(file, str)
    if is_text and directory is not None:
        return _within(directory, path)
    if "://" in path:
        raise DataError(
            f"{path!r:.200} is a URL, which is not fetched unasked. Pass the file's bytes, or pass "
            f"the URL of a folder that requests may read as `directory` {_OPTION}."
        )
    if is_text and file not in whole_inputs:
        raise DataError(
            f"the string {file!r:.200} in a row is not opened as a file, since a client could name "
            "any. Pass bytes or a `pathlib.Path`, or pass the folder that requests may read as "
            f"`directory` {_OPTION}."
        )
    return path


def _within(directory: str, path: str) -> str:
    if "://" in directory:
        folder = directory.rstrip("/") + "/"
        name = path.removeprefix(folder)
        steps = re.split(r"[/\\?#;]", re.sub(r"\s", "", urllib.parse.unquote(name)))
        whole, is_inside = folder + name, not ("://" in name or "::" in name or ".." in steps)
    else:
        whole = os.path.abspath(os.path.join(directory, path))
        is_inside = "://" not in path and whole.startswith(os.path.join(directory, ""))
    if not is_inside:
        raise DataError(f"{path!r:.200} lies outside the preprocessor's `directory`.")
    return whole
