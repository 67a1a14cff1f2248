"""A cache's files: samples end to end in one, and an SQLite index of where each lies.

The index is only a hint. Each entry ends in a checksum that is seeded with its key, so whatever
a crash, a truncation or a second writer leaves behind reads as a miss, never as a wrong sample.
"""

import contextlib
import io
import mmap
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from keras_stream._util.files import DATA_FILE, INDEX_FILES
from keras_stream._util.trees import Array

CHECKSUM_BYTES = 8
_INDEX_BYTES_PER_ENTRY = 32
_LOCK_SECONDS = 30
_MOST_PARAMETERS = 900
_MOST_BUFFERS = 1000
_MOST_MAPPED_BYTES = 16 << 30  # Page tables take 0.2% of what is mapped.

Place = tuple[int, str]
"""An entry's offset and layout."""


class CacheStore:
    """One thread's connection to a cache."""

    def __init__(self, folder: Path) -> None:
        self._index = sqlite3.connect(
            folder / INDEX_FILES[0],
            timeout=_LOCK_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        self._version: tuple[int, ...] = ()
        self._mapped: memoryview | None = None
        try:
            self._index.execute("PRAGMA synchronous = OFF")
            flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
            self._data = io.FileIO(os.open(folder / DATA_FILE, flags, 0o666), "r+")
        except BaseException:
            self._index.close()
            raise

    def create(self) -> None:
        # Two runs may start at once, and changing the journal mode does not wait for a lock.
        for attempt in range(100):
            try:
                self._index.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or attempt == 99:
                    raise
                time.sleep(0.05)
        with self._transaction():
            self._index.execute(
                "CREATE TABLE IF NOT EXISTS entries (key INTEGER PRIMARY KEY, offset, layout)"
            )
            self._index.execute(
                "CREATE TABLE IF NOT EXISTS used (id INTEGER PRIMARY KEY, data, total)"
            )
            self._index.execute("INSERT OR IGNORE INTO used VALUES (0, 0, 0)")

    def close(self) -> None:
        self._index.close()
        self._data.close()

    def __del__(self) -> None:
        if hasattr(self, "_data"):  # Uses no module, since at exit they may be gone.
            self.close()

    def find(self, keys: Sequence[int]) -> dict[int, Place]:
        found = {}
        for start in range(0, len(keys), _MOST_PARAMETERS):
            some = keys[start : start + _MOST_PARAMETERS]
            marks = ",".join("?" * len(some))
            query = f"SELECT key, offset, layout FROM entries WHERE key IN ({marks})"
            found.update({key: (at, text) for key, at, text in self._index.execute(query, some)})
        return found

    def read(self, offset: int, buffers: list[Array], seed: int) -> bool:
        """Fill the uint8 `buffers`, and say whether the checksum proves them right."""
        stored = bytearray(CHECKSUM_BYTES)
        if hasattr(os, "preadv") and len(buffers) < _MOST_BUFFERS:
            os.preadv(self._data.fileno(), [*buffers, stored], offset)  # type: ignore[list-item]
        else:
            self._data.seek(offset)
            for buffer in (*buffers, stored):
                self._data.readinto(buffer)  # type: ignore[arg-type]
        if len(buffers) == 1:
            return bool(xxhash.xxh3_64_digest(buffers[0], seed) == stored)
        state = xxhash.xxh3_64(seed=seed)
        for buffer in buffers:
            state.update(buffer)
        return bool(state.digest() == stored)

    def read_rows(
        self, places: list[tuple[int, int, int]], columns: list[Array], samples: int, may_map: bool
    ) -> bool:
        """Fill a row of each column from each (sample, offset, seed).

        While the file stays untouched, an entry that has proved right once is simply copied from a
        mapping. A mapped file that shrinks kills the process, so only workers may do that.
        """
        status = os.fstat(self._data.fileno())
        version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if version != self._version or not may_map or not 0 < status.st_size <= _MOST_MAPPED_BYTES:
            self._version, self._mapped = version, None
            rows = zip(places, *columns, strict=True)
            return all(self.read(offset, buffers, seed) for (_, offset, seed), *buffers in rows)
        if self._mapped is None:
            memory = mmap.mmap(self._data.fileno(), status.st_size, access=mmap.ACCESS_READ)
            self._mapped, self._proved = (
                memoryview(memory),
                np.zeros(samples, np.uint64).data,
            )
        mapped, proved = self._mapped, self._proved
        size = sum(column.shape[1] for column in columns)
        for sample, offset, seed in places:
            if proved[sample] != seed ^ offset:
                stored = mapped[offset + size : offset + size + CHECKSUM_BYTES]
                if xxhash.xxh3_64_digest(mapped[offset : offset + size], seed) != stored:
                    return False
                proved[sample] = seed ^ offset
        within = 0
        for column in columns:
            target, width = column.reshape(-1).data, column.shape[1]
            for row, (_, offset, _) in enumerate(places):
                target[row * width : (row + 1) * width] = mapped[
                    offset + within : offset + within + width
                ]
            within += width
        return True

    def read_ahead(self, spans: Sequence[tuple[int, int]]) -> None:
        """If one entry is not in memory, have the disk fetch all of them at once."""
        if not (spans and hasattr(os, "RWF_NOWAIT")):
            return
        try:
            os.preadv(self._data.fileno(), [bytearray(1)], spans[-1][0], os.RWF_NOWAIT)
        except BlockingIOError:
            for offset, size in spans:
                os.posix_fadvise(
                    self._data.fileno(), offset, size + CHECKSUM_BYTES, os.POSIX_FADV_WILLNEED
                )
        except OSError:  # Not every file system can tell.
            pass

    def write(self, entries: dict[int, tuple[int, str, bytes]], limit: int) -> bool:
        """Store each key's seed, layout and content. Returns False if some did not fit."""
        with self._transaction():
            places = self.find(list(entries))
            end, total = self._index.execute("SELECT data, total FROM used").fetchone()
            offsets = {}
            for key, (_, layout, content) in entries.items():
                cost = len(content) + CHECKSUM_BYTES + _INDEX_BYTES_PER_ENTRY + len(layout)
                if key in places and places[key][1] == layout:
                    offsets[key] = places[key][0]  # It was torn or cut off: mend it in place.
                elif total + cost <= limit:
                    offsets[key] = end
                    self._index.execute(
                        "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", (key, end, layout)
                    )
                    end, total = end + len(content) + CHECKSUM_BYTES, total + cost
            self._index.execute("UPDATE used SET data = ?, total = ?", (end, total))
        for key, offset in offsets.items():
            seed, _, content = entries[key]
            self._data.seek(offset)
            for part in (content, xxhash.xxh3_64_digest(content, seed)):
                rest = memoryview(part)
                while rest:
                    rest = rest[self._data.write(rest) :]
        return len(offsets) == len(entries)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._index.execute("BEGIN IMMEDIATE")
        with self._index:
            yield
