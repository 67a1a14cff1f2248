"""Object storage and other URLs, through fsspec."""

import contextlib
import functools
import io
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.network_waits import waiting_for_network
from keras_stream._util.trees import Array, spread
from keras_stream.errors import ForbiddenError, MissingFileError, StorageError
from keras_stream.storage import http_ranges
from keras_stream.storage.connection import BUCKETS, Connection, Patience
from keras_stream.storage.local import Entry, Read, Storage, replaced
from keras_stream.storage.range_file import RangeFile
from keras_stream.storage.remote_folders import RemoteFolders
from keras_stream.storage.urls import as_folder, check_no_credentials, signed_queries
from keras_stream.storage.versions import Answer, Facts, digest_version

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.25
TIMEOUT_SECONDS = 120.0
MOST_WAIT_SECONDS = 600.0
RECHECK_SECONDS = 10.0
_MOST_EXPECTED = 4096
# Where a server names no version, this much of a file stands for one.
_COMPARED_BLOCKS, _BLOCK_BYTES = 64, 1 << 20

_connecting = threading.Lock()


class RemoteStorage(Storage):
    """Files on a server. A failure that stays is never a bad sample."""

    separator = "/"
    is_remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__()
        check_no_credentials(url)
        self._url, self._options = url, options
        self._protocol = url.partition("://")[0]
        self._is_http = self._protocol in ("http", "https")
        self.lists_folders = not self._is_http
        self._patience = Patience(ATTEMPTS, FIRST_PAUSE_SECONDS, TIMEOUT_SECONDS, MOST_WAIT_SECONDS)
        self._join = _join_on_the_web if self._is_http else _join
        self._tree = RemoteFolders(self._protocol in BUCKETS, self._join)
        self._content_stamps: dict[str, tuple[int, int]] = {}
        self._pinned_facts: dict[str, Facts] = {}
        self._whole_sizes: dict[str, int] = {}
        """The pinned files that come only whole."""
        self._connection: Connection | None = None
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        signed = signed_queries.copy() if "http" in self._protocol else {}
        return {**vars(self), "_connection": None, "signed": signed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for url, query in state.pop("signed").items():
            signed_queries.setdefault(url, query)
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"RemoteStorage({self._protocol!r})"

    def _connect(self) -> Connection:
        with _connecting:
            if self._connection is None or self._connection.owner != os.getpid():
                self._connection = Connection(self._url, self._options, self._patience)
            return self._connection

    def locate(self, path: str) -> str:
        return path

    def join(self, folder: str, name: str) -> str:
        return self._join(folder, name)

    def identify(self, path: str) -> str:
        return path.removesuffix("/")

    def _stored(self, path: str) -> str:
        return self._tree.true_paths.get(path, path)

    def _listed(self, path: str) -> Facts | None:
        return None if self._is_http else self._tree.files.get(path)  # A web page has no versions.

    def _facts(self, path: str) -> Facts:
        with waiting_for_network():
            return self._listed(path) or self._connect().describe(self._stored(path))

    def _find(self, path: str) -> Facts | None:
        with contextlib.suppress(MissingFileError):
            return self._facts(path)
        return None

    def is_folder(self, path: str) -> bool:
        if not self._is_http and path.removesuffix("/") in self._tree.folders:
            return True
        if self._listed(path):
            return False
        try:
            facts = self._find(path)
        except ForbiddenError:  # A policy may allow only what is below this prefix.
            return bool(self._list(path))
        if facts is None or facts.is_folder:
            return facts is not None
        is_named_as_file = facts.size != 0 and "." in path.rpartition("/")[2]
        return not is_named_as_file and self._has_keys_below(path)

    def is_file(self, path: str) -> bool:
        if self._listed(path):
            return True
        if (facts := self._find(path)) is None or facts.is_folder:
            return False
        return facts.size != 0 or not self._has_keys_below(path)  # Else it only marks a folder.

    def _has_keys_below(self, path: str) -> bool:
        """In a bucket, one name may be both a key and a folder."""
        with contextlib.suppress(ForbiddenError, MissingFileError):
            return self._protocol in BUCKETS and "?" not in path and bool(self._list(path))
        return False

    def has_vanished(self, folder: str) -> bool:
        if not self.lists_folders or folder.endswith("://"):
            return False
        self._tree.folders.discard(folder.removesuffix("/"))  # Only the server can tell.
        return not (self._tree.true_paths or self.is_folder(folder))

    def scan(self, folder: str) -> AbstractContextManager[Iterable[Any]]:
        expected = self._connect().scans.pop(folder, None)
        return contextlib.nullcontext(expected.result() if expected else self._list(folder))

    def expect_scans(self, folders: Iterable[str]) -> None:
        connection = self._connect()
        for folder in folders:
            connection.scans[folder] = connection.threads.submit(self._list, folder)

    def _list(self, folder: str) -> list[Entry]:
        if self._is_http and "?" in folder:  # The links of such a page would lack the query.
            return []
        return self._tree.list_folder(self._connect(), folder)

    def glob(self, pattern: str) -> list[str]:
        if self._is_http and "?" in pattern:
            return []
        found = self._tree.glob(self._connect(), pattern)
        return sorted(path for path in found if not path.rpartition("/")[2].startswith("."))

    def stamp(self, path: str) -> tuple[int, ...]:
        if path not in self._content_stamps:
            facts = self._facts(path)
            if facts.size is not None and facts.version:
                return facts.size, facts.version
            with waiting_for_network():  # Only the content tells.
                self._content_stamps[path] = self._content_stamp(path, facts)
        return self._content_stamps[path]

    def _content_stamp(self, path: str, facts: Facts) -> tuple[int, int]:
        if facts.size and not _is_told_by_content(facts):
            if facts.only_whole:
                return facts.size, 0
            offsets = spread(facts.size - _BLOCK_BYTES + 1, _COMPARED_BLOCKS).tolist()
            blocks = self.read_ranges((path, offset, _BLOCK_BYTES) for offset in offsets)
            return facts.size, digest_version(b"".join(blocks))
        content = self._connect().download(self._stored(path)).content
        return len(content), digest_version(content)

    def stamped(self, root: str, names: list[bytes]) -> list[bytes | None]:
        connection = self._connect()

        def stamp(name: bytes) -> bytes | None:
            # If it is missing or forbidden, reading it will tell.
            with contextlib.suppress(ForbiddenError, MissingFileError):
                facts = connection.describe(self._stored(root + os.fsdecode(name)))
                if facts.version:
                    return b"%b\0%d %d" % (name, facts.size or 0, facts.version)
            return None

        with waiting_for_network():
            return list(connection.threads.map(stamp, names))

    def keep_to(self, stamps: Mapping[str, tuple[int, ...]]) -> None:
        for path, stamp in stamps.items():
            self._pinned.setdefault(path, stamp)

    def pin(self, stamps: Mapping[str, tuple[int, ...]]) -> None:
        self.keep_to(stamps)
        with waiting_for_network():
            found = list(self._connect().threads.map(self._known, stamps))
        for path, facts in zip(stamps, found, strict=True):
            if facts and facts.only_whole:
                self._whole_sizes[path] = stamps[path][0]
                if sum(self._whole_sizes.values()) > http_ranges.MOST_WHOLE_BYTES:
                    raise http_ranges.ranges_ignored(path)

    def _known(self, path: str) -> Facts | None:
        """The facts of the pinned version, if there is one."""
        if path in self._pinned and path not in self._pinned_facts:
            facts = self._find(path)
            if facts is None or not _may_be(self._pinned[path], facts):
                raise replaced(path)
            self._pinned_facts[path] = facts
        return self._pinned_facts.get(path)

    def check_pinned(self, paths: Iterable[str]) -> None:
        """Nothing is left to check, since each answer was checked as it arrived."""

    def listed_stamps(self, paths: Iterable[str]) -> Array | None:
        files = self._tree.files
        if not (self.lists_folders and all(facts.version for facts in files.values())):
            return None
        found = map(files.get, paths)
        return np.fromiter(((it.size or 0) ^ it.version if it else 0 for it in found), np.uint64)

    def open(self, path: str) -> BinaryIO:
        self._connect().checked.pop(path, None)  # A new reading starts with a new look.
        if path not in self._connect().expected:
            facts = (known := self._known(path)) or self._facts(path)
            is_whole = facts.only_whole or (known and _is_told_by_content(known))
            if facts.size is not None and not is_whole:
                read = functools.partial(self._read_part, path, facts)
                return io.BufferedReader(RangeFile(path, facts.size, read))
        return io.BytesIO(self.read(path))

    def _read_part(self, path: str, opened: Facts, offset: int, size: int) -> bytes:
        """A range of an open file. Even if that is not pinned, all must be of one version."""
        if path in self._pinned:
            return self._take((path, offset, size))
        with waiting_for_network():
            answer = self._connect().download(self._stored(path), (offset, size), opened)
        if not answer.fits(opened):
            raise replaced(path)
        return answer.content

    def read(self, path: str) -> bytes:
        return self._take(path)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> list[bytes]:
        wanted = list(ranges)
        if len(wanted) > 1:
            self.expect(lambda: wanted)
        return list(map(self._take, wanted))

    def map_files(self, paths: Sequence[str]) -> None:
        return None

    def expect(self, reads: Callable[[], Sequence[Read]]) -> None:
        connection = self._connect()
        for read in reads()[:_MOST_EXPECTED]:
            if read not in connection.expected:
                connection.expected[read] = connection.threads.submit(self._fetch, read)
        for stale in list(connection.expected)[: -2 * _MOST_EXPECTED]:
            connection.expected.pop(stale, None)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and connection.owner == os.getpid():
            connection.close()

    def _take(self, read: Read) -> bytes:
        expected = self._connect().expected
        future = expected.pop(read, None)
        try:
            with waiting_for_network():
                return self._fetch(read) if future is None else future.result()
        except StorageError as error:
            if self.lists_folders or not isinstance(error, ForbiddenError):
                expected.clear()  # The others met the same outage; a later read must try anew.
            raise

    def _fetch(self, read: Read) -> bytes:
        path, span = (read, None) if isinstance(read, str) else (read[0], read[1:])
        if span is not None and not span[1]:
            return b""
        if path not in self._whole_sizes:
            return self._download(path, span)
        connection = self._connect()
        with connection.lock:
            if path not in connection.kept:
                connection.kept[path] = self._download(path, None)
        content = connection.kept[path]
        return content[span[0] : sum(span)] if span else content

    def _download(self, path: str, span: tuple[int, int] | None) -> bytes:
        known = self._known(path)
        try:
            answer = self._connect().download(self._stored(path), span, known)
            is_changed = known is not None and not self._is_unchanged(path, known, answer)
        except MissingFileError as error:
            raise replaced(path) if known else error from None
        if is_changed or (span and len(answer.content) < span[1]):
            raise replaced(path)
        return answer.content

    def _is_unchanged(self, path: str, known: Facts, answer: Answer) -> bool:
        """True if the answer is from the pinned version.

        Where it names no version, asking costs a request, so that is done now and then.
        """
        pinned = self._pinned[path]
        if _is_told_by_content(known) and known.size in (None, len(answer.content)):
            return pinned == (len(answer.content), digest_version(answer.content))[: len(pinned)]
        if answer.version or self._is_http:
            return answer.fits(known)
        connection = self._connect()
        if time.monotonic() - connection.checked.get(path, -math.inf) > RECHECK_SECONDS:
            facts, when = connection.describe_anew(self._stored(path), RECHECK_SECONDS)
            if (facts.size, facts.version) != (known.size, known.version):
                return False
            connection.checked[path] = when
        return True


def _may_be(stamp: tuple[int, ...], facts: Facts) -> bool:
    """True unless what the server says now contradicts a stamp, which may be only a size."""
    if facts.size is None:
        return True
    return stamp[0] == facts.size and (not facts.version or stamp[1:] in ((), (facts.version,)))


def _is_told_by_content(facts: Facts) -> bool:
    """True if the file's stamp is a digest of all of it."""
    return facts.size is None or not (facts.version or facts.size > _COMPARED_BLOCKS * _BLOCK_BYTES)


def _join(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}"


def _join_on_the_web(folder: str, name: str) -> str:
    return f"{as_folder(folder)}/{name.replace('#', '%23')}"
