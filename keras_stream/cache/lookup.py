"""Keeps what `Source.load` made of each sample, for later passes and later runs."""

import contextlib
import json
import os
import shutil
import sqlite3
import threading
from pathlib import Path
from typing import Any

import numpy as np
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
from keras_stream._util.trees import Array, Tree
from keras_stream.cache.entry import Layout, Uncacheable, encode, parse_layout
from keras_stream.cache.store import CacheStore
from keras_stream.errors import ArgumentError, warn
from keras_stream.source import Allocate, Reading, Source

CACHE_VERSION = 1
_FAULTS = (sqlite3.Error, OSError)
# Samples wait for one write per batch, but not past this many bytes.
_MOST_WAITING_BYTES = 32 << 20


def open_cache(source: Source, where: Any, limit: int | None) -> "Cache | None":
    if where is None or where is False:
        return None
    space = source.cache_space()
    if space is None:
        warn(
            "`cache` has no effect here: the data is in memory, or changes to it could not be "
            "noticed."
        )
        return None
    if source.cache_caveat:
        warn(source.cache_caveat)
    root = user_cache_folder() if where is True else Path(where).expanduser().absolute()
    # A hidden name keeps a cache inside the data folder from being listed as a class.
    folder = root / (SAMPLES_PREFIX + fingerprint(CACHE_VERSION, __version__, space))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / ABOUT_FILE).exists():
            with atomic_file(folder / ABOUT_FILE) as file:
                file.write(
                    json.dumps({"keras_stream_cache": CACHE_VERSION, "data": space[0]}).encode()
                )
        _create(folder)
        held, free = (folder / DATA_FILE).stat().st_size, shutil.disk_usage(folder).free
    except _FAULTS as error:
        if isinstance(error, NotADirectoryError | FileExistsError):
            raise ArgumentError(
                f"`cache` must be a folder, but {str(root)!r} is or lies in a file."
            ) from None
        warn(f"The cache in {str(root)!r} cannot be used ({error}), so every pass decodes anew.")
        return None
    return Cache(folder, (held + free) // 2 if limit is None else limit)


def _create(folder: Path) -> None:
    try:
        with contextlib.closing(CacheStore(folder)) as store:
            store.create()
    except sqlite3.DatabaseError as error:
        if not _discard_if_damaged(folder, error):
            raise
        with contextlib.closing(CacheStore(folder)) as store:
            store.create()


def _discard_if_damaged(folder: Path, error: Exception) -> bool:
    damaged = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
    for name in (*INDEX_FILES, DATA_FILE) if damaged else ():
        with contextlib.suppress(OSError):
            (folder / name).unlink()
    return damaged


class Cache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self.writable = True
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.folder, self.limit)

    @property
    def store(self) -> CacheStore:
        if getattr(self._local, "owner", None) != os.getpid():
            self._local.store, self._local.owner = CacheStore(self.folder), os.getpid()
        store: CacheStore = self._local.store
        return store

    def close(self) -> None:
        self._local = threading.local()


class Lookup:
    """The cache's part in reading one batch."""

    def __init__(self, cache: Cache, source: Source, indices: Array, reading: Reading) -> None:
        self._cache, self._source, self._reading = cache, source, reading
        self._indices = indices.tolist()
        self._keys: dict[int, tuple[int, int]] = {}
        self._found: dict[int, tuple[int, Layout]] = {}
        self._waiting: dict[int, tuple[int, str, bytes]] = {}
        self._waiting_bytes = 0
        # Stamps are taken before the read, so a file that changes meanwhile is read again.
        for index, name in zip(self._indices, source.cache_keys(indices, reading), strict=True):
            if name is not None:
                digest = xxhash.xxh3_128_intdigest(name)
                self._keys[index] = (digest >> 65, digest & 0xFFFF_FFFF_FFFF_FFFF)
        try:
            places = cache.store.find([key for key, _ in self._keys.values()])
            for index, (key, _) in self._keys.items():
                if key in places:
                    self._found[index] = (places[key][0], parse_layout(places[key][1]))
            cache.store.read_ahead(
                [(offset, layout.size) for offset, layout in self._found.values()]
            )
        except (*_FAULTS, ValueError, TypeError) as error:
            self._found = {}
            self._give_up(error)

    def missing(self) -> Array:
        return np.array([index for index in self._indices if index not in self._found], np.int64)

    def load_batch(self, allocate: Allocate) -> Tree | None:
        """Read straight into a batch, if all samples are there and alike."""
        entries = [self._found.get(index) for index in self._indices]
        layout = entries[0] and entries[0][1]
        if not layout or not layout.stacks or not all(e and e[1] is layout for e in entries):
            return None
        arrays = [allocate((len(entries), *shape), dtype) for dtype, shape in layout.parts]
        rows = [array.reshape(len(array), -1).view(np.uint8) for array in arrays]
        places = [(index, self._found[index][0], self._keys[index][1]) for index in self._indices]
        try:
            if not self._cache.store.read_rows(
                places, rows, len(self._source), self._reading.isolated
            ):
                return None
        except _FAULTS:
            return None
        self._count(layout, len(entries))
        return layout.build(arrays, batched=True)

    def load(self, index: int) -> Tree:
        if index in self._found:
            layout = self._found[index][1]
            arrays = [np.empty(shape, dtype) for dtype, shape in layout.parts]
            if self._read(index, [array.reshape(-1).view(np.uint8) for array in arrays]):
                self._count(layout, 1)
                return layout.build(arrays, batched=False)
        reading = self._reading
        earlier, reading.notices = reading.notices, {}
        try:
            loaded = self._source.load(index, reading)
        finally:
            own, reading.notices = reading.notices, earlier
            earlier.update({**own, **earlier})
        if self._cache.writable and index in self._keys:
            self._keep(index, loaded, own)
        return loaded

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        try:
            if waiting and not self._cache.store.write(waiting, self._cache.limit):
                self._stop(
                    f"has reached its limit of {self._cache.limit:,} bytes (raise `cache_limit`; "
                    "if many files have changed, `keras-stream cache clear` frees old entries)"
                )
        except _FAULTS as error:
            self._give_up(error)

    def _read(self, index: int, buffers: list[Array]) -> bool:
        try:
            return self._cache.store.read(self._found[index][0], buffers, self._keys[index][1])
        except (*_FAULTS, OverflowError, TypeError):
            return False

    def _count(self, layout: Layout, hits: int) -> None:
        self._reading.cache_hits += hits
        for topic, message in layout.notices.items():
            self._reading.notices.setdefault(topic, message)

    def _keep(self, index: int, loaded: Tree, notices: dict[str, str]) -> None:
        try:
            layout, content = encode(loaded, notices)
        except Uncacheable as error:
            self._stop(f"holds arrays, numbers and text, but the source gave a {error}")
            return
        key, seed = self._keys[index]
        self._waiting[key] = (seed, layout, content)
        self._waiting_bytes += len(content)
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self.flush()

    def _give_up(self, error: Exception) -> None:
        _discard_if_damaged(self._cache.folder, error)
        self._stop(f"cannot be extended ({error})")

    def _stop(self, why: str) -> None:
        self._cache.writable = False
        self._reading.notices.setdefault(
            "cache",
            f"The cache in {str(self._cache.folder.parent)!r} {why}. Training goes on; "
            "samples that are not in it are decoded each time.",
        )
