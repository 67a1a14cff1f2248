"""Object storage and other URLs, through fsspec."""

import contextlib
import io
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

import numpy as np
import xxhash

from keras_stream._util.network_waits import waiting_for_network
from keras_stream._util.trees import Array, leaves
from keras_stream.errors import (
    ArgumentError,
    ForbiddenError,
    KerasStreamError,
    MissingExtraError,
    MissingFileError,
    StorageError,
    blames_sample,
    warn,
)
from keras_stream.storage.extent import Extent
from keras_stream.storage.http_ranges import ranged_size, ranges_ignored
from keras_stream.storage.local import (
    MAX_FILE_BYTES,
    Entry,
    Storage,
    check_file_size,
    check_no_credentials,
    replaced,
)
from keras_stream.storage.s3_reads import S3Reads, suits

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.25
TIMEOUT_SECONDS = 120.0
RECHECK_SECONDS = 10.0
_CONNECTIONS = 32
_MOST_EXPECTED = 4096
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "md5Hash"),
    *("mtime", "LastModified", "Last-Modified", "created"),
)
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|sas|connection", re.IGNORECASE)

_T = TypeVar("_T")
_Read = str | tuple[str, int, int]


class RemoteStorage(Storage):
    """Files on a server.

    Every request has a time-out and is retried. A failure that stays is never a bad sample.
    """

    separator = "/"
    is_remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__()
        check_no_credentials(url)
        self._url, self._options = url, options
        self._protocol = url.partition("://")[0]
        self._is_http = self._protocol in ("http", "https")
        self.lists_folders = not self._is_http
        self._serves_ranges: dict[str, bool] = {}
        self._is_plain_s3 = _EXTRAS.get(self._protocol) == "s3" and suits(options)
        self._policy = (ATTEMPTS, FIRST_PAUSE_SECONDS, TIMEOUT_SECONDS)
        self._listed: dict[str, tuple[int, int]] = {}
        self._connection: _Connection | None = None
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_listed": {}, "_connection": None}

    def __repr__(self) -> str:
        return f"RemoteStorage({self._protocol!r})"

    def _connect(self) -> "_Connection":
        with _connecting:
            if self._connection is None or self._connection.owner != os.getpid():
                connection = _Connection(self._open_file_system())
                if self._is_plain_s3:
                    connection.direct = S3Reads(connection.file_system, self._policy[2])
                self._connection = connection
            return self._connection

    def _open_file_system(self) -> Any:
        options = {"use_listings_cache": False, "skip_instance_cache": True, **self._options}
        if _EXTRAS.get(self._protocol) == "s3":  # By default it has only 10 connections.
            options["config_kwargs"] = {
                "max_pool_connections": _CONNECTIONS,
                **options.get("config_kwargs", {}),
            }
        try:
            import fsspec

            return fsspec.core.url_to_fs(self._url, **options)[0]
        except ImportError as error:
            extra = _EXTRAS.get(self._protocol, "remote")
            raise MissingExtraError(
                f"Reading {self._protocol}:// needs an extra ({error}). From the keras_stream "
                f'checkout, run `pip install ".[{extra}]"`.'
            ) from None
        except (ValueError, TypeError) as error:
            raise ArgumentError(
                f"{self._url!r} cannot be opened: {self._scrubbed(error)}"
            ) from None

    def _scrubbed(self, error: BaseException) -> str:
        text = re.sub(r"(://)[^/\s]*@|\?\S+", r"\1", f"{type(error).__name__}: {error}")
        secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        secrets += [value for value in leaves(self._options) if "://" not in str(value)]
        telling = {secret for secret in secrets if isinstance(secret, str) and len(secret) > 3}
        for secret in sorted(telling, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def _request(self, path: str, action: Callable[..., _T]) -> _T:
        """Call `action(file_system, **timeout)` until it works."""
        attempts, pause, seconds = self._policy
        file_system = self._connect().file_system
        timeout = {"timeout": seconds} if file_system.async_impl else {}
        kind = StorageError
        for attempt in range(1, attempts + 1):
            try:
                return action(file_system, **timeout)
            except KerasStreamError:
                raise
            except Exception as error:
                # fsspec's HTTP file system reports any failure as a missing file.
                inner = error.__cause__ if self._is_http and error.__cause__ else error
                status, cause = getattr(inner, "status", None), self._scrubbed(inner)
                is_absent = isinstance(inner, FileNotFoundError | NotADirectoryError)
                if status in (404, 410) or (is_absent and blames_sample(error)):
                    raise MissingFileError("the file does not exist.") from None
                if status == 403 or isinstance(error, PermissionError):
                    kind, cause = ForbiddenError, f"{cause}, which can also mean that it is missing"
                    break
                if isinstance(error, TypeError) or "Credentials" in type(error).__name__:
                    break
            if attempt < attempts:
                time.sleep(pause * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1.5))
        raise kind(
            f"Reading {path!r} failed {attempt} time(s), last with {cause}. "
            "Check the network, the credentials and `storage_options`."
        )

    def locate(self, path: str) -> str:
        return path

    def join(self, folder: str, name: str) -> str:
        return f"{folder.removesuffix('/')}/{name.replace('#', '%23') if self._is_http else name}"

    def identify(self, path: str) -> str:
        return path.removesuffix("/")

    def _info(self, path: str) -> dict[str, Any] | None:
        with contextlib.suppress(MissingFileError):
            return dict(self._request(path, lambda fs, **limit: fs.info(path, **limit)))
        return None

    def is_folder(self, path: str) -> bool:
        try:
            return path not in self._listed and (self._info(path) or {}).get("type") == "directory"
        except ForbiddenError:  # A policy may allow only what is below this prefix.
            return bool(self._list(self.join(path, "")))

    def is_file(self, path: str) -> bool:
        return path in self._listed or (self._info(path) or {}).get("type") == "file"

    def has_vanished(self, folder: str) -> bool:
        return self.lists_folders and not folder.endswith("://") and not self.is_folder(folder)

    def scan(self, folder: str) -> AbstractContextManager[Iterable[Any]]:
        expected = self._connect().scans.pop(folder, None)
        return contextlib.nullcontext(expected.result() if expected else self._list(folder))

    def expect_scans(self, folders: Iterable[str]) -> None:
        connection = self._connect()
        for folder in folders:
            connection.scans[folder] = connection.threads.submit(self._list, folder)

    def _list(self, folder: str) -> list[Entry]:
        entries = []
        # A listing may take many pages, so it has only the client's time-out for each.
        own = self._connect().file_system._strip_protocol(folder).strip("/")
        for info in self._request(folder, lambda fs, **_: fs.ls(folder, detail=True)):
            if info["name"].strip("/") != own:  # Some tools store a folder as an empty object.
                name = info["name"].rstrip("/").rpartition("/")[2]
                is_folder = info["type"] == "directory" or info["name"].endswith("/")
                entries.append(Entry(name, is_folder))
                if self.lists_folders and not is_folder:  # A web page has no versions.
                    self._listed[self.join(folder, name)] = _stamp_of(info)
            elif info["type"] == "directory" and _EXTRAS.get(self._protocol) == "s3":
                warn(
                    f"Keys in {folder!r} that go on with a second slash are left out. Rename "
                    "them, or give the files as a list."
                )
        return entries

    def glob(self, pattern: str) -> list[str]:
        file_system = self._connect().file_system
        found = self._request(pattern, lambda fs, **_: fs.glob(pattern, detail=True))
        # Results lose the scheme and, on some file systems, the host.
        start = pattern[: len(pattern) - len(file_system._strip_protocol(pattern))]
        stamps = {
            start + name: _stamp_of(info) for name, info in found.items() if info["type"] == "file"
        }
        if self.lists_folders:
            self._listed.update(stamps)
        return sorted(path for path in stamps if not path.rpartition("/")[2].startswith("."))

    def stamp(self, path: str) -> tuple[int, ...]:
        if path in self._listed:
            return self._listed[path]
        return self._current_stamp(path)

    def _current_stamp(self, path: str) -> tuple[int, int]:
        with waiting_for_network():
            info = self._request(path, lambda fs, **limit: fs.info(path, **limit))
            is_unknown = info["size"] is None or (self._is_http and not info["size"])
            if is_unknown and (size := self._ranged_size(path)) is not None:
                info = {**info, "size": size}
            elif is_unknown:  # Only the download itself tells.
                content = self._fetch_through_client(path)
                return len(content), xxhash.xxh3_64_intdigest(content) >> 1
            return _stamp_of(info)

    def _ranged_size(self, path: str) -> int | None:
        if not self._is_http:
            return None
        return self._request(path, lambda fs, **limit: ranged_size(fs, path, **limit))

    def _has_ranges(self, path: str) -> bool:
        if self._is_http and (host := urlsplit(path).netloc) not in self._serves_ranges:
            with waiting_for_network():
                self._serves_ranges[host] = self._ranged_size(path) is not None
        return not self._is_http or self._serves_ranges[host]

    def stamped(self, root: str, names: list[bytes]) -> list[bytes | None]:
        def stamp(name: bytes) -> tuple[int, int]:
            with contextlib.suppress(ForbiddenError):  # Reading it will tell why.
                if info := self._info(root + os.fsdecode(name)):
                    return _stamp_of(info)
            return 0, 0

        with waiting_for_network():
            stamps = list(self._connect().threads.map(stamp, names))
        return [
            b"%b\0%d %d" % (name, size, version) if version else None
            for name, (size, version) in zip(names, stamps, strict=True)
        ]

    def keep_to(self, stamps: Mapping[str, tuple[int, ...]]) -> None:
        for path, stamp in stamps.items():
            self._pinned.setdefault(path, stamp)

    def pin(self, stamps: Mapping[str, tuple[int, ...]]) -> None:
        for path in stamps:
            if not self._has_ranges(path):
                raise ranges_ignored(path)
        self.keep_to(stamps)

    def check_pinned(self, paths: Iterable[str]) -> None:
        """Nothing is left to check, since each answer was checked as it arrived."""

    def listed_stamps(self, paths: Iterable[str]) -> Array | None:
        if not self.lists_folders:
            return None
        stamps = (self._listed.get(path, (0, 0)) for path in paths)
        return np.fromiter((size ^ version for size, version in stamps), np.uint64)

    def open(self, path: str) -> BinaryIO:
        self._connect().checked.pop(path, None)  # A new reading starts with a new look.
        if path in self._connect().expected or not self._has_ranges(path):
            return io.BytesIO(self.read(path))
        return Extent(self, path, 0, self.stamp(path)[0]).open()

    def read(self, path: str) -> bytes:
        return self._take(path)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> list[bytes]:
        wanted = list(ranges)
        if len(wanted) > 1:
            self.expect(lambda: wanted)
        return list(map(self._take, wanted))

    def map_files(self, paths: Sequence[str]) -> None:
        return None

    def expect(self, reads: Callable[[], Sequence[_Read]]) -> None:
        connection = self._connect()
        for read in reads()[:_MOST_EXPECTED]:
            if read not in connection.expected:
                connection.expected[read] = connection.threads.submit(self._fetch, read)
        for stale in list(connection.expected)[: -2 * _MOST_EXPECTED]:
            connection.expected.pop(stale, None)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and connection.owner == os.getpid():
            connection.threads.shutdown(wait=False, cancel_futures=True)

    def _take(self, read: _Read) -> bytes:
        expected = self._connect().expected
        future = expected.pop(read, None)
        try:
            with waiting_for_network():
                return self._fetch(read) if future is None else future.result()
        except StorageError as error:
            if self.lists_folders or not isinstance(error, ForbiddenError):
                expected.clear()  # The others met the same outage; a later read must try anew.
            raise

    def _fetch(self, read: _Read) -> bytes:
        path, span = (read, None) if isinstance(read, str) else (read[0], read[1:])
        if span is not None and not span[1]:
            return b""
        direct = self._connect().direct
        answer = direct.get(path, span, MAX_FILE_BYTES) if direct else None
        try:
            content, etag = answer or (self._fetch_through_client(read), None)
        except MissingFileError as error:
            raise replaced(path) if path in self._pinned else error from None
        if path in self._pinned:
            self._check_unchanged(path, etag)
        return content

    def _check_unchanged(self, path: str, etag: str | None) -> None:
        """Raise if the file is no longer the pinned version.

        Where the answer names no version, asking costs a request, so it is done now and then.
        """
        checked, pinned = self._connect().checked, self._pinned[path][1]
        if etag:
            unchanged = _version_of(etag) == pinned
        elif time.monotonic() - checked.get(path, -math.inf) > RECHECK_SECONDS:
            unchanged = self._current_stamp(path) == self._pinned[path]
            checked[path] = time.monotonic() if unchanged else -math.inf
        else:
            return
        if not unchanged:
            raise replaced(path)

    def _fetch_through_client(self, read: _Read) -> bytes:
        if isinstance(read, str):
            content: bytes = self._request(read, lambda fs, **limit: fs.cat_file(read, **limit))
            check_file_size(len(content))
            return content
        path, offset, size = read

        def fetch_range(file_system: Any, **limit: Any) -> bytes:
            part: bytes = file_system.cat_file(path, start=offset, end=offset + size, **limit)
            if len(part) > size:
                raise ranges_ignored(path)
            if len(part) < size:
                raise OSError(f"asked for {size:,} bytes and got {len(part):,}")
            return part

        return self._request(path, fetch_range)


_connecting = threading.Lock()
_jitter = random.Random()


class _Connection:
    """One process's client and threads, and the requests that it has started early."""

    def __init__(self, file_system: Any) -> None:
        self.owner = os.getpid()
        self.file_system = file_system
        self.direct: S3Reads | None = None
        self.threads = ThreadPoolExecutor(_CONNECTIONS, "keras_stream fetch")
        self.expected: dict[_Read, Future[bytes]] = {}
        self.scans: dict[str, Future[list[Entry]]] = {}
        self.checked: dict[str, float] = {}


def _stamp_of(info: dict[str, Any]) -> tuple[int, int]:
    version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), "")
    return int(info["size"] or 0), _version_of(version)


def _version_of(text: str) -> int:
    """A number for the version that a server names, or 0 where it names none."""
    return xxhash.xxh3_64_intdigest(text.strip('"').encode()) >> 1 if text else 0
