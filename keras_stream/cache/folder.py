"""A cache's folder: how it is made, shared by threads, and removed when nothing can use it."""

import contextlib
import json
import os
import secrets
import shutil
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
    OWNER_ONLY,
    SAMPLES_PREFIX,
    USER,
    atomic_file,
    fingerprint,
    make_private_folder,
    user_cache_folder,
)
from keras_stream._util.holds import Hold, unless_held
from keras_stream._util.leftovers import Sweeps, Whereabouts, is_missing, note_use, supersedes
from keras_stream._util.open_files import Kept, Limit
from keras_stream.cache.repeats import RepeatCheck
from keras_stream.cache.store import CacheStore
from keras_stream.errors import ArgumentError, warn
from keras_stream.source import CacheSpace, Changing, Source

CACHE_VERSION = 3
FAULTS = (sqlite3.Error, OSError)
_OUTDATED_FILE = "outdated"
_OLD_LOCK_FILE = "owner.lock"  # Caches of older releases have it, and must be deleted whole.
# Each has two descriptors. The limit is one for each thread, which has connections of its own.
_MOST_OPEN_STORES = 32
_threads = threading.local()


class _Claim:
    """Deletes a private cache when its last user is gone."""

    def __init__(self, folder: Path) -> None:
        weakref.finalize(self, _release, folder, os.getpid())


def _release(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has no say.
        with contextlib.suppress(OSError):
            delete(folder, files_of(folder))


class Cache:
    """One run's use of a cache. Its entries name it as their `writer`."""

    def __init__(self, folder: Path, limit: int, space: CacheSpace, hold: Hold) -> None:
        self.folder, self.limit, self.block_rows = folder, limit, space.block_rows
        self.maker = xxhash.xxh3_64_intdigest(ascii((__version__, space.maker)).encode())
        self.readable = self.writable = True
        self._space = space
        self._hold = hold  # While it lives, no sweep removes the folder.
        self._claim = _Claim(folder) if space.is_private else None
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
            local.stores, local.owner = Kept(), os.getpid()
        stores: Kept[CacheStore] = local.stores
        if (store := stores.get("")) is None:
            limit = vars(_threads).setdefault("limit", Limit(_MOST_OPEN_STORES))
            store = stores.keep("", CacheStore(self.folder), limit)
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
    name = fingerprint(CACHE_VERSION, USER, space.data, space.settings, space.files)
    # A hidden name keeps a cache inside the data folder from being listed as a class.
    folder = root / (SAMPLES_PREFIX + (secrets.token_hex(12) if space.is_private else name))
    try:
        root.mkdir(parents=True, exist_ok=True)
        hold = Hold(folder)
        make_private_folder(folder)
        (folder / _OUTDATED_FILE).unlink(missing_ok=True)
        if not read_about(folder):
            _describe(folder, space)
            if space.files:
                _mark_superseded(folder, space)
        note_use(folder / ABOUT_FILE)
        _sweeps(root)
        _prepare(folder, len(source))
        held, free = (folder / DATA_FILE).stat().st_size, shutil.disk_usage(folder).free
    except FAULTS as error:
        if isinstance(error, NotADirectoryError | FileExistsError):
            raise ArgumentError(
                f"`cache` must be a folder, but {str(root)!r} is or lies in a file."
            ) from None
        warn(
            f"The cache in {str(root)!r} cannot be used ({error}), so every pass decodes anew. "
            "Pass a folder on a local disk with free space as `cache=`."
        )
        return None
    return Cache(folder, (held + free) // 2 if limit is None else limit, space, hold)


def _describe(folder: Path, space: CacheSpace) -> None:
    about = {
        "keras_stream_cache": CACHE_VERSION,
        "data": space.data,
        "whereabouts": Whereabouts.of(space.data),
        "private": space.is_private,
        "settings": fingerprint(space.settings),
        "files": space.files,
    }
    with atomic_file(folder / ABOUT_FILE, private=True) as file:
        file.write(json.dumps(about).encode())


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


def _mark_superseded(folder: Path, space: CacheSpace) -> None:
    """Mark the caches of what a set of files was before, which go once nobody holds them."""
    settings = fingerprint(space.settings)
    for other in folder.parent.glob(SAMPLES_PREFIX + "*"):
        about = read_about(other)
        is_alike = other != folder and about.get("settings") == settings
        if is_alike and supersedes(space.files, about["files"]):
            with contextlib.suppress(OSError):
                (other / _OUTDATED_FILE).touch(OWNER_ONLY)


def _remove_dead_caches(root: Path) -> None:
    for folder in root.glob(SAMPLES_PREFIX + "*"):
        with contextlib.suppress(OSError, KeyError, TypeError):  # Whatever is in doubt stays.
            if _is_dead(folder, read_about(folder)):
                with unless_held(folder, "", files := files_of(folder)) as is_free:
                    if is_free:
                        delete(folder, files)


_sweeps = Sweeps(_remove_dead_caches)


def _is_dead(folder: Path, about: dict[str, Any]) -> bool:
    """True if a cache that nobody holds has no use: it is outdated, private, or of deleted data."""
    if (version := about["keras_stream_cache"]) != CACHE_VERSION:
        return bool(version < CACHE_VERSION)
    if about["private"] or (folder / _OUTDATED_FILE).exists():
        return True
    if about["whereabouts"] is None:
        return False
    where = Whereabouts(*about["whereabouts"])
    # A file in an archive has no place of its own.
    files = [path for path in about["files"] if os.path.isdir(os.path.dirname(path))]
    return any(map(is_missing, [where.place, *files])) and where.is_for_good(folder / ABOUT_FILE)


def read_about(folder: Path) -> dict[str, Any]:
    """What a cache says of itself, which is nothing for a folder that is not ours."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        about = json.loads((folder / ABOUT_FILE).read_bytes())
        if about["keras_stream_cache"] and not folder.is_symlink():
            return dict(about)
    return {}


def files_of(folder: Path) -> list[Path]:
    names = DATA_FILE, *INDEX_FILES, _OLD_LOCK_FILE, _OUTDATED_FILE, ABOUT_FILE
    paths = (folder / name for name in names)
    return [path for path in paths if path.exists()]


def delete(folder: Path, files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # It stays if someone put a file of their own there.
        folder.rmdir()
