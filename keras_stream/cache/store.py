"""A cache's files: samples end to end in one, and an SQLite index of where each lies.

The index is only a hint. Each entry ends in a checksum that is seeded with its key, so whatever
a crash, a truncation or a second writer leaves behind reads as a miss, never as a wrong sample.
The index has a plain journal: a write-ahead log is mapped into memory, which fails on network
file systems and kills the process if the file is cut.
"""

import contextlib
import io
import os
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from keras_stream._util.files import DATA_FILE, INDEX_FILES, OWNER_ONLY
from keras_stream._util.mapping import map_to_read
from keras_stream._util.trees import Array
from keras_stream.cache.entries import EntryLayout, parse_layout

CHECKSUM_BYTES = 8
_INDEX_BYTES_PER_ENTRY = 48
# Several lists of one folder share a cache, but past this many times the longest, most are dead.
_MOST_ENTRIES_PER_SAMPLE = 3
_LOCK_SECONDS = 30
_MOST_PARAMETERS = 900
_MOST_BUFFERS = 1000
_MOST_REMEMBERED = 1 << 16  # About 20 MB.
_MOST_MAPPED_BYTES = 16 << 30  # Page tables take 0.2% of what is mapped.


class CacheEntry(NamedTuple):
    """One sample on its way into the cache."""

    version: int
    layout: str
    content: bytes


class Place(NamedTuple):
    """Where the index says that a sample lies."""

    offset: int
    seed: int
    """That of its checksum."""
    writer: int
    layout: EntryLayout


def key_numbers(key: bytes, maker: int) -> tuple[int, int]:
    """What the index holds of one of `Source.cache_keys`: the sample's name, and its version."""
    digest = xxhash.xxh3_64_intdigest
    return digest(key.partition(b"\0")[0]) >> 1, digest(key, maker) >> 1


class CacheStore:
    """One thread's connection to a cache."""

    def __init__(self, folder: Path) -> None:
        with contextlib.suppress(FileExistsError):  # SQLite gives its journal the same mode.
            (folder / INDEX_FILES[0]).touch(OWNER_ONLY, exist_ok=False)
        self._index = sqlite3.connect(
            folder / INDEX_FILES[0],
            timeout=_LOCK_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        self._version: tuple[int, ...] = ()
        self._mapped: memoryview | None = None
        self._known: dict[bytes, Place] = {}
        self._remembered_at: tuple[int, ...] = ()
        try:
            self._index.execute("PRAGMA synchronous = OFF")
            self._index.execute("PRAGMA journal_mode = PERSIST")
            flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
            self._data = io.FileIO(os.open(folder / DATA_FILE, flags, OWNER_ONLY), "r+")
        except BaseException:
            self._index.close()
            raise

    def prepare(self, samples: int) -> None:
        """Make the tables, or empty them if most of what they hold is dead."""
        with self._transaction():
            self._index.execute(
                "CREATE TABLE IF NOT EXISTS entries "
                "(key INTEGER PRIMARY KEY, version, writer, offset, layout, room)"
            )
            self._index.execute(
                "CREATE TABLE IF NOT EXISTS used "
                "(id INTEGER PRIMARY KEY, data, total, dead, entries, samples)"
            )
            self._index.execute("INSERT OR IGNORE INTO used VALUES (0, 0, 0, 0, 0, 0)")
            self._index.execute("UPDATE used SET samples = max(samples, ?)", (samples,))
            query = "SELECT 2 * dead > data OR entries > ? * samples FROM used"
            (wasteful,) = self._index.execute(query, (_MOST_ENTRIES_PER_SAMPLE,)).fetchone()
        if wasteful:
            self.clear(samples)

    def clear(self, samples: int) -> None:
        with self._transaction():
            self._index.execute("DELETE FROM entries")
            self._index.execute("REPLACE INTO used VALUES (0, 0, 0, 0, 0, ?)", (samples,))
            self._data.truncate(0)

    def close(self) -> None:
        self._index.close()
        self._data.close()

    def __del__(self) -> None:
        if hasattr(self, "_data"):  # Uses no module, since at exit they may be gone.
            self.close()

    def find(
        self, keys: Sequence[int], columns: str = "version, writer, offset, layout"
    ) -> dict[int, Any]:
        """The row of each key that is there: the key, then `columns`."""
        found = {}
        for start in range(0, len(keys), _MOST_PARAMETERS):
            some = keys[start : start + _MOST_PARAMETERS]
            query = f"SELECT key, {columns} FROM entries WHERE key IN ({','.join('?' * len(some))})"
            found.update({row[0]: row for row in self._index.execute(query, some)})
        return found

    def places(self, keys: Collection[bytes], maker: int) -> Mapping[bytes, Place]:
        """The place of each of these `Source.cache_keys` that is stored in its present version.

        The answers are remembered for as long as the data file is untouched.
        """
        if (stamp := (*self._stamp(), maker)) != self._remembered_at:
            self._known, self._remembered_at = {}, stamp
        known = self._known
        places = {key: known[key] for key in keys if key in known}
        unknown = {key: key_numbers(key, maker) for key in keys if key not in known}
        rows = self.find([name for name, _ in unknown.values()])
        for key, (name, version) in unknown.items():
            if name in rows:
                _, stored_version, writer, offset, layout = rows[name]
                if stored_version == version:
                    places[key] = Place(offset, version ^ writer, writer, parse_layout(layout))
        if rows and len(known) < _MOST_REMEMBERED:
            known.update(places)
        return places

    def read(self, offset: int, buffers: list[Array], seed: int) -> bool:
        """Fill the contiguous `buffers`, and say whether the checksum proves them right."""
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
        self,
        entries: Sequence[tuple[int, Place, int]],
        columns: list[Array],
        samples: int,
        may_map: bool,
    ) -> bool:
        """Fill a row of each column from each (sample, place, row).

        While the file stays untouched, an entry that has proved right once is simply copied from a
        mapping. A mapped file that shrinks kills the process, so only workers may do that.
        """
        version = self._stamp()
        if version != self._version or not may_map or not 0 < version[0] <= _MOST_MAPPED_BYTES:
            self._version, self._mapped = version, None
            return all(
                self.read(place.offset, [column[row] for column in columns], place.seed)
                for _, place, row in entries
            )
        if self._mapped is None:
            self._mapped = map_to_read(self._data.fileno(), version[0])
            self._proved = np.zeros(samples, np.uint64).data
        mapped, proved = self._mapped, self._proved
        size = sum(column.shape[1] for column in columns)
        targets = [(column.reshape(-1).data, column.shape[1]) for column in columns]
        for sample, place, row in entries:
            start, seed = place.offset, place.seed
            # The copy follows the check at once, while the entry is in the CPU cache.
            if proved[sample] != seed ^ start:
                stored = mapped[start + size : start + size + CHECKSUM_BYTES]
                if xxhash.xxh3_64_digest(mapped[start : start + size], seed) != stored:
                    return False
                proved[sample] = seed ^ start
            for target, width in targets:
                target[row * width : (row + 1) * width] = mapped[start : start + width]
                start += width
        return self._stamp() == version  # Or else an entry may have been replaced meanwhile.

    def _stamp(self) -> tuple[int, ...]:
        status = os.fstat(self._data.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read_ahead(self, places: Sequence[Place]) -> None:
        """If one entry is not in memory, have the disk fetch all of them at once."""
        if not (places and hasattr(os, "RWF_NOWAIT")):
            return
        try:
            os.preadv(self._data.fileno(), [bytearray(1)], places[-1].offset, os.RWF_NOWAIT)
        except BlockingIOError:
            for place in places:
                size = place.layout.size + CHECKSUM_BYTES
                os.posix_fadvise(self._data.fileno(), place.offset, size, os.POSIX_FADV_WILLNEED)
        except OSError:  # Not every file system can tell.
            pass

    def write(self, entries: dict[int, CacheEntry], writer: int, limit: int) -> bool:
        """Store each in the room of its last version, if it fits. False if some met the limit."""
        with self._transaction():
            old = self.find(list(entries), "offset, room")
            end, total, dead, count = self._index.execute("SELECT * FROM used").fetchone()[1:5]
            rows = []
            for key, (version, layout, content) in entries.items():
                size = len(content) + CHECKSUM_BYTES
                _, offset, room = old.get(key, (key, 0, 0))
                if size > room:
                    cost = size + _INDEX_BYTES_PER_ENTRY + len(layout)
                    if total + cost > limit:
                        continue
                    total, dead = total + cost, dead + room
                    if not room:
                        count += 1
                    offset, room, end = end, size, end + size
                rows.append((key, version, writer, offset, layout, room))
            self._index.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)", rows)
            self._index.execute(
                "UPDATE used SET data = ?, total = ?, dead = ?, entries = ?",
                (end, total, dead, count),
            )
        for key, version, _, offset, _, _ in rows:
            content = entries[key].content
            self._data.seek(offset)
            for part in (content, xxhash.xxh3_64_digest(content, version ^ writer)):
                rest = memoryview(part)
                while rest:
                    rest = rest[self._data.write(rest) :]
        return len(rows) == len(entries)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._index.execute("BEGIN IMMEDIATE")
        with self._index:
            yield
