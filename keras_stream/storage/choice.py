"""Chooses the storage for a path."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from keras_stream._util.checks import check_kind
from keras_stream.errors import ArgumentError
from keras_stream.storage.archived import ARCHIVE_ENDING, ArchiveStorage
from keras_stream.storage.local import Storage
from keras_stream.storage.text import check_encoding
from keras_stream.storage.urls import as_named

_CHAINED = re.compile(r"(?:zip|tar)://(.*?)::(.+)", re.DOTALL)


def unchained(path: str) -> str:
    """Turn fsspec's `zip://train::data.zip` into `data.zip/train`, and a URL into its path."""
    if "::" not in path or not (found := _CHAINED.fullmatch(path)):
        return as_named(path, ARCHIVE_ENDING) if "?" in path else path
    archive = os.path.expanduser(unchained(found[2]).removeprefix("file://"))
    if not ARCHIVE_ENDING.search(archive + "/x"):  # Only fsspec knows that it is an archive.
        return path
    return f"{archive}/{found[1].lstrip('/')}".removesuffix("/")


def storage_for(
    path: str, storage_options: Mapping[str, Any] | None = None, others: Iterable[str] = ()
) -> Storage:
    """The storage that serves a path, and any `others` too."""
    if ARCHIVE_ENDING.search(path) or any(map(ARCHIVE_ENDING.search, others)):
        return with_archives(path, storage_options)
    return _beneath(path, storage_options)


def with_archives(path: str, storage_options: Mapping[str, Any] | None = None) -> ArchiveStorage:
    """The storage for a path, able to look into archives."""
    check_kind("storage_options", storage_options, Mapping | None, "a dict for fsspec")
    options = dict(storage_options or {})
    encoding = options.pop("metadata_encoding", None)
    try:
        check_encoding(encoding)
    except ArgumentError:
        raise ArgumentError(
            f'"metadata_encoding" must be a name such as "gbk". Received: {encoding!r}.'
        ) from None
    # With a chained URL, fsspec takes the options of each protocol under its name.
    own = options.get(path.partition("://")[0])
    return ArchiveStorage(_beneath(path, own if isinstance(own, Mapping) else options), encoding)


def _beneath(path: str, storage_options: Mapping[str, Any] | None) -> Storage:
    check_kind("storage_options", storage_options, Mapping | None, "a dict for fsspec")
    if "://" not in path:
        return Storage()
    from keras_stream.storage.remote import RemoteStorage

    return RemoteStorage(path, dict(storage_options or {}))
