"""One process's client for a server. Every request has a time-out and is retried."""

import os
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from keras_stream._util.network_waits import waiting_for_network
from keras_stream.errors import (
    ArgumentError,
    Fix,
    ForbiddenError,
    KerasStreamError,
    MissingExtraError,
    MissingFileError,
    StorageError,
    blames_sample,
)
from keras_stream.storage import http_ranges
from keras_stream.storage.local import MAX_FILE_BYTES, Entry, Read, check_file_size, replaced
from keras_stream.storage.refusals import refusal_in, scrubbed
from keras_stream.storage.s3_reads import S3Reads, range_through_client, suits
from keras_stream.storage.urls import address_of
from keras_stream.storage.versions import Answer, Facts

BUCKETS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
"""The extra for each protocol of object storage."""
_CONNECTIONS = 32

_T = TypeVar("_T")
_jitter = random.Random()


class Patience(NamedTuple):
    """How long a request is kept up. Times are in seconds."""

    attempts: int
    first_pause: float
    timeout: float
    most_wait: float
    """The sum of the waits that a server may ask for."""


class Connection:
    """One process's client and threads, and the requests that it has started early."""

    def __init__(self, url: str, options: dict[str, Any], patience: Patience) -> None:
        self.owner = os.getpid()
        self._options, self._patience = options, patience
        self._protocol = url.partition("://")[0]
        self._is_http = self._protocol in ("http", "https")
        self._is_s3 = BUCKETS.get(self._protocol) == "s3"
        self.file_system = self._open_file_system(url)
        is_plain = self._is_s3 and suits(options)
        self._direct = S3Reads(self.file_system, patience.timeout) if is_plain else None
        self.threads = ThreadPoolExecutor(_CONNECTIONS, "keras_stream fetch")
        self.expected: dict[Read, Future[bytes]] = {}
        self.scans: dict[str, Future[list[Entry]]] = {}
        self.checked: dict[str, float] = {}
        """When each file was last known to be unchanged."""
        self.kept: dict[str, bytes] = {}
        """Files that come only whole."""
        self.lock = threading.RLock()
        self._listed_at = time.monotonic()
        self._quiet_until = 0.0

    def _open_file_system(self, url: str) -> Any:
        options = {"use_listings_cache": False, "skip_instance_cache": True, **self._options}
        if self._is_s3:  # By default it has only 10 connections.
            options["config_kwargs"] = {
                "max_pool_connections": _CONNECTIONS,
                **options.get("config_kwargs", {}),
            }
        try:
            import fsspec

            return fsspec.core.url_to_fs(address_of(url), **options)[0]
        except ImportError as error:
            extra = BUCKETS.get(self._protocol, "remote")
            raise MissingExtraError(
                f"Reading {self._protocol}:// needs an extra ({error}). From the keras_stream "
                f'checkout, run `pip install ".[{extra}]"`.'
            ) from None
        except (ValueError, TypeError) as error:
            raise ArgumentError(
                f"{url!r} cannot be opened: {scrubbed(error, self._options)}"
            ) from None

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)

    def request(self, path: str, action: Callable[..., _T]) -> _T:
        """Call `action(file_system, **timeout)` until it works."""
        attempts, pause, seconds, most_wait = self._patience
        timeout = {"timeout": seconds} if self.file_system.async_impl else {}
        kind, advice = StorageError, "Check the network, the credentials and `storage_options`."
        failures, counted, waited = 0, 0, 0.0
        while True:
            if (quiet := self._quiet_until - time.monotonic()) > 0 and self._wait(quiet):
                raise StorageError(f"Reading {path!r} was given up, since the data was closed.")
            try:
                return action(self.file_system, **timeout)
            except KerasStreamError:
                raise
            except Exception as error:
                failures += 1
                (status, wait), cause = refusal_in(error), scrubbed(error, self._options)
                if status == 416:  # The range is no longer within the file.
                    raise replaced(path) from None
                if status == 403:
                    kind, cause = ForbiddenError, f"{cause}, which can also mean that it is missing"
                    if "?signed" in path:
                        advice += " A signed URL may have expired."
                    break
                is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
                if status in (404, 410) or (is_absent and blames_sample(error)):
                    raise MissingFileError("the file does not exist.") from None
                is_misuse = isinstance(error, TypeError | NotImplementedError)
                if status == 401 or is_misuse or "Credentials" in type(error).__name__:
                    break
            if wait > pause:  # This is no failed attempt, and all threads must keep to it.
                if (waited := waited + wait) > most_wait:
                    advice = (
                        f"The server asks to wait {waited:,.0f} s in all (`Retry-After`), and the "
                        f"limit is {most_wait:,.0f} s. Try later, or with fewer `workers`."
                    )
                    break
                self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
                continue
            counted += 1
            backoff = pause * 2 ** (counted - 1) * _jitter.uniform(0.5, 1.5)
            if counted == attempts or self._wait(max(wait, backoff)):
                break
        raise kind(f"Reading {path!r} failed {failures} time(s), last with {cause}. {advice}")

    def _wait(self, seconds: float) -> bool:
        """True if the wait was cut short, by `close` or by the end of the program."""
        end = time.monotonic() + seconds
        with waiting_for_network():
            while True:
                try:
                    self.threads.submit(int)  # Python would wait for this thread before it exits.
                except RuntimeError:
                    return True
                if (left := end - time.monotonic()) <= 0:
                    return False
                time.sleep(min(left, 1.0))

    def _address(self, path: str) -> str:
        address = address_of(path)
        if self._is_s3 and "?versionId=" in address and not self.file_system.version_aware:
            raise ArgumentError(  # s3fs would read the newest version.
                f"{path!r} names a version, which the client would ignore.",
                Fix("storage_options", '{"version_aware": True}', "to read that version"),
            )
        return address

    def describe(self, path: str) -> Facts:
        address = self._address(path)
        if self._is_http:
            return self.request(
                path, lambda fs, **limit: http_ranges.describe(fs, address, **limit)
            )
        return Facts.of(self.request(path, lambda fs, **limit: fs.info(address, **limit)))

    def describe_anew(self, path: str, most_age: float) -> tuple[Facts, float]:
        """The facts, and the time at which they were true."""
        if self._protocol != "hf":
            return self.describe(path), time.monotonic()
        # This client keeps its listings whatever it is told, and the Hub rations new ones.
        with self.lock:
            if time.monotonic() - self._listed_at > most_age:
                self.file_system.dircache.clear()
                self._listed_at = time.monotonic()
            return self.describe(path), self._listed_at

    def download(
        self, path: str, span: tuple[int, int] | None = None, known: Facts | None = None
    ) -> Answer:
        """The file, or the (offset, size) of it."""
        address = self._address(path)
        answer = self._direct.get(address, span, MAX_FILE_BYTES) if self._direct else None
        return answer or self._through_client(path, address, span, known)

    def _through_client(
        self, path: str, address: str, span: tuple[int, int] | None, known: Facts | None
    ) -> Answer:
        def fetch(file_system: Any, **limit: Any) -> Answer:
            if self._is_http:
                answer = http_ranges.download(file_system, address, span, **limit)
            elif span is None:
                answer = Answer(file_system.cat_file(address, **limit))
            elif self._is_s3:
                answer = range_through_client(file_system, address, span, **limit)
            elif file_system.async_impl:
                if known and known.generation:
                    limit["generation"] = known.generation
                answer = Answer(file_system.cat_file(address, span[0], sum(span), **limit))
            else:
                # With the size, the Hub's client need not search its listing for each read.
                given = {"size": known.size} if known and self._protocol == "hf" else {}
                answer = Answer(_read_exactly(file_system.open(address, "rb", **given), *span))
            size = check_file_size(len(answer.content))
            if span and size > span[1]:
                raise http_ranges.ranges_ignored(path)
            # Where the file itself is too short, the caller finds that it was replaced.
            is_shorter = span and answer.file_size is not None and answer.file_size < sum(span)
            if span and size < span[1] and not is_shorter:
                raise OSError(f"asked for {span[1]:,} bytes and got {size:,}")
            return answer

        return self.request(path, fetch)


def _read_exactly(file: Any, offset: int, size: int) -> bytes:
    """Read from a file of fsspec, which would download megabytes beyond each small range."""
    from fsspec.caching import BaseCache, BytesCache, ReadAheadCache

    with file:
        if isinstance(cache := getattr(file, "cache", None), ReadAheadCache | BytesCache):
            file.cache = BaseCache(cache.blocksize, cache.fetcher, cache.size)
        file.seek(offset)
        return bytes(file.read(size))
