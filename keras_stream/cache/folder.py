"""A cache's folder: how it is made, shared by threads, and removed when nothing can use it."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import sqlite3
import threading
import weakref
from pathlib import Path
from typing import Any

import xxhash

from keras_stream import __version__
from keras_stream._util.files import (
    ABOUT_FILE,
    DATA_FILE,
    INDEX_FILES,
    SAMPLES_PREFIX,
    atomic_file,
    fingerprint,
    user_cache_folder,
)
from keras_stream.cache.repeats import RepeatCheck
from keras_stream.cache.store import CacheStore
from keras_stream.errors import ArgumentError, warn
from keras_stream.source import CacheSpace, Changing, Source

CACHE_VERSION = 2
FAULTS = (sqlite3.Error, OSError)
_LOCK_FILE = "owner.lock"


class _Claim:
    """Marks a private cache as in use, and deletes it when the last user is gone.

    The mark is a lock, which the system lifts however the process ends.
    """

    def __init__(self, folder: Path) -> None:
        weakref.finalize(self, _release, folder, _lock(folder), os.getpid())


def _lock(folder: Path) -> sqlite3.Connection:
    """Take the folder's lock, or raise. SQLite's works on all systems, and within one process."""
    lock = sqlite3.connect(folder / _LOCK_FILE, timeout=0, check_same_thread=False)
    try:
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")
    except BaseException:
        lock.close()
        raise
    return lock


def _release(folder: Path, lock: sqlite3.Connection, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has no say.
        with contextlib.suppress(*FAULTS):
            lock.close()
            delete(folder, files_of(folder))


class Cache:
    """One run's use of a cache. Its entries name it as their `writer`."""

    def __init__(self, folder: Path, limit: int, space: CacheSpace, claim: _Claim | None) -> None:
        self.folder, self.limit, self.block_rows = folder, limit, space.block_rows
        self.maker = xxhash.xxh3_64_intdigest(ascii((__version__, space.maker)).encode())
        self.readable = self.writable = True
        self._space, self._claim = space, claim
        self._repeat_check: RepeatCheck | None = None
        self._is_taken = False
        self._local = threading.local()
        self.renew()

    def renew(self) -> None:
        """Count as another run from now on, so that what was stored until now is checked."""
        self.writer = secrets.randbits(62)
        self.is_random = False
        """Whether this process has seen the source give other values for one sample."""

    def take(self, source: Source) -> None:
        """Start to serve a set of workers. The source may have changed since an earlier set."""
        if self._is_taken and isinstance(source, Changing):
            is_borrowed = self._space.is_private and self._claim is None
            if is_borrowed or source.cache_space() != self._space:
                self.reopen(source, used=False)
        self._is_taken = True
        self.renew()

    def repeat_check(self, source: Source) -> RepeatCheck | None:
        if self._space.may_be_random and self._repeat_check is None:
            self._repeat_check = RepeatCheck(source)
        return self._repeat_check

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_local": None, "_claim": None, "_repeat_check": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _local=threading.local())

    @property
    def store(self) -> CacheStore:
        local = self._local
        if getattr(local, "owner", None) != os.getpid():
            local.store, local.owner = CacheStore(self.folder), os.getpid()
        store: CacheStore = local.store
        return store

    def close(self) -> None:
        self._local = threading.local()

    def for_source(self, source: Source) -> "Cache | None":
        """The cache in the same place for a source that decodes otherwise, or has changed."""
        return open_cache(source, self.folder.parent, self.limit, again=True)

    def reopen(self, source: Source, used: bool) -> None:
        """Follow a source that has changed. What was `used` for it before is dead."""
        cache = self.for_source(source)
        if used and (cache is None or cache.folder != self.folder):
            self.clear(len(source))
        self.close()
        off = {"readable": False, "writable": False, "block_rows": 0}
        vars(self).update(vars(cache) if cache else off)  # In place, since views share this.
        self._is_taken = True

    def clear(self, samples: int) -> None:
        with contextlib.suppress(*FAULTS):
            self.store.clear(samples)


def open_cache(
    source: Source,
    where: bool | str | os.PathLike[str] | None,
    limit: int | None,
    again: bool = False,
) -> Cache | None:
    """The cache that `cache=where` asks for, or `None` if there can be none."""
    if where is None or where is False:
        return None
    space = source.cache_space()
    if space is None:
        warn(
            "`cache` has no effect here: the data is in memory, or changes to it could not be "
            "noticed."
        )
        return None
    if space.caveat and not again:
        warn(space.caveat)
    root = user_cache_folder() if where is True else Path(where).expanduser().absolute()
    name = fingerprint(CACHE_VERSION, space.data, space.settings)
    # A hidden name keeps a cache inside the data folder from being listed as a class.
    folder = root / (SAMPLES_PREFIX + (secrets.token_hex(12) if space.is_private else name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        claim = _Claim(folder) if space.is_private else None
        _remove_dead_caches(root)
        if not (folder / ABOUT_FILE).exists():
            about = {
                "keras_stream_cache": CACHE_VERSION,
                "data": space.data,
                "host": socket.gethostname(),
                "private": space.is_private,
            }
            with atomic_file(folder / ABOUT_FILE) as file:
                file.write(json.dumps(about).encode())
        _prepare(folder, len(source))
        held, free = (folder / DATA_FILE).stat().st_size, shutil.disk_usage(folder).free
    except FAULTS as error:
        if isinstance(error, NotADirectoryError | FileExistsError):
            raise ArgumentError(
                f"`cache` must be a folder, but {str(root)!r} is or lies in a file."
            ) from None
        warn(
            f"The cache in {str(root)!r} cannot be used ({error}), so every pass decodes anew. "
            "Pass a folder on a local disk as `cache=`."
        )
        return None
    return Cache(folder, (held + free) // 2 if limit is None else limit, space, claim)


def _prepare(folder: Path, samples: int, retry: bool = True) -> None:
    try:
        with contextlib.closing(CacheStore(folder)) as store:
            store.prepare(samples)
    except sqlite3.DatabaseError as error:
        if not (retry and discard_if_damaged(folder, error)):
            raise
        _prepare(folder, samples, retry=False)


def discard_if_damaged(folder: Path, error: Exception) -> bool:
    """Delete a cache's content if the error says that its index is damaged, and tell if so."""
    if not getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return False
    for name in (*INDEX_FILES, DATA_FILE):
        with contextlib.suppress(OSError):
            (folder / name).unlink()
    return True


def _remove_dead_caches(root: Path) -> None:
    """Remove caches in an older format, of deleted data, or left by a killed run."""
    for folder in root.glob(SAMPLES_PREFIX + "*"):
        with contextlib.suppress(*FAULTS, KeyError, TypeError):
            about = read_about(folder)
            if about.get("private"):
                _release(folder, _lock(folder), os.getpid())
            elif about["keras_stream_cache"] < CACHE_VERSION or (
                about["host"] == socket.gethostname() and _was_deleted(Path(about["data"]))
            ):
                delete(folder, files_of(folder))


def _was_deleted(data: Path) -> bool:
    """True if the data is gone for good. An unmounted disk leaves an empty folder, or none."""
    return data.is_absolute() and not os.path.lexists(data) and any(data.parent.iterdir())


def read_about(folder: Path) -> dict[str, Any]:
    """What a cache says of itself, which is nothing for a folder that is not ours."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        about = json.loads((folder / ABOUT_FILE).read_bytes())
        if about["keras_stream_cache"] and not folder.is_symlink():
            return dict(about)
    return {}


def files_of(folder: Path) -> list[Path]:
    paths = (folder / name for name in (DATA_FILE, *INDEX_FILES, _LOCK_FILE, ABOUT_FILE))
    return [path for path in paths if path.exists()]


def delete(folder: Path, files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # It stays if someone put a file of their own there.
        folder.rmdir()
