"""Random access to the records of many shards."""

import bisect
import threading
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.formats.tfrecord.framing import Inflater, inflate_block
from keras_stream.formats.tfrecord.index import IndexedShard, needs_copy
from keras_stream.storage.derived import stamp_of_copy
from keras_stream.storage.local import Storage

_MOST_SEEK_POINTS = 1024  # About 40 KB each, in every worker.
_LEAST_SPACING = 1 << 18
_MOST_MAPPED_BYTES = 8 << 30  # Page tables take 0.2% of what is mapped.
_LARGEST_MAPPED_RECORD = 1 << 13  # A cold mapped record is fetched one page at a time.


class Shards:
    """The records of all shards under one run of numbers, with their offsets in one array."""

    def __init__(self, storage: Storage, shards: Sequence[IndexedShard]) -> None:
        self.paths = [shard.path for shard in shards]
        self.stamps = [shard.stamp for shard in shards]
        self.compressions = [shard.index.compression for shard in shards]
        self.firsts = np.cumsum([0, *(len(shard.index.offsets) - 1 for shard in shards)])
        self.problems = {
            int(first) + number: reason
            for first, shard in zip(self.firsts, shards, strict=False)
            for number, reason in shard.index.problems
        }
        self.total_bytes = sum(int(shard.index.offsets[-1]) for shard in shards)
        self.in_place = [
            at for at, shard in enumerate(shards) if needs_copy(shard.index) and not shard.copy
        ]
        self.in_place_bytes = sum(int(shards[at].index.offsets[-1]) for at in self.in_place)
        self.spacing = max(_LEAST_SPACING, self.in_place_bytes // _MOST_SEEK_POINTS)
        self.storage = storage
        self._local = Storage() if storage.is_remote else storage
        self._copies = [shard.copy.path if shard.copy else None for shard in shards]
        self._holds = [shard.copy.hold for shard in shards if shard.copy]
        self._offsets = np.concatenate([shard.index.offsets for shard in shards])
        self._blocks = np.concatenate([shard.index.blocks for shard in shards], axis=1)
        self._first_blocks = np.cumsum([0, *(shard.index.blocks.shape[1] for shard in shards)])
        self._plain = self._blocks.size == 0 and not self.in_place and self._local is storage
        self._files = [shard.copy.path if shard.copy else shard.path for shard in shards]
        small = self.total_bytes < min(_MOST_MAPPED_BYTES, _LARGEST_MAPPED_RECORD * len(self))
        self._mappable = self._plain and small
        self._maps: list[Any] | None = None
        storage.pin({shard.path: shard.stamp for shard in shards if not shard.copy})
        self._local.pin({it.copy.path: stamp_of_copy(it.copy) for it in shards if it.copy})
        self._walkers: dict[int, _Walker] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_walkers": {}, "_maps": None}

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def shard_of(self, index: Any) -> Any:
        return self.firsts.searchsorted(index, side="right") - 1

    def spans(self, indices: Array) -> tuple[Array, Array, Array]:
        """The shard, offset and framed size of each record."""
        shards = self.shard_of(indices)
        slots = indices + shards  # Each shard has one more offset than records.
        offsets = self._offsets[slots]
        return shards, offsets, self._offsets[slots + 1] - offsets

    def key(self, index: int) -> str:
        shard = self.shard_of(index)
        return f"{self.paths[shard]}#{index - self.firsts[shard]}"

    def place(self, index: int) -> str:
        shard = self.shard_of(index)
        inflated = " of the inflated data" if self.compressions[shard] else ""
        return (
            f"record {index - self.firsts[shard]}, offset {self._offsets[index + shard]}{inflated}"
        )

    def read(self, indices: Array, may_map: bool = False) -> list[bytes]:
        """The framed bytes of each record."""
        if self.problems and (damaged := self.problems.keys() & indices.tolist()):
            raise DataError(self.problems[min(damaged)])
        shards, offsets, sizes = (part.tolist() for part in self.spans(indices))
        try:
            return self._read(shards, offsets, sizes, may_map)
        finally:
            # Afterwards, to cover all that was read; and an error may be due to a change too.
            self._local.check_pinned(map(self._files.__getitem__, set(shards)))

    def _read(
        self, shards: list[int], offsets: list[int], sizes: list[int], may_map: bool
    ) -> list[bytes]:
        if may_map and self._maps is None:
            self._maps = (self._mappable and self.storage.map_files(self._files)) or []
        if may_map and (maps := self._maps):
            spans = zip(shards, offsets, sizes, strict=True)
            return [maps[shard][offset : offset + size] for shard, offset, size in spans]
        if self._plain:
            files = map(self._files.__getitem__, shards)
            return self.storage.read_ranges(zip(files, offsets, sizes, strict=True))
        inflated: dict[tuple[str, int, int], bytes] = {}
        return [
            self._read_one(*span, inflated) for span in zip(shards, offsets, sizes, strict=True)
        ]

    def stored_ranges(self, indices: Array) -> list[tuple[str, int, int]]:
        """What reading these records will ask the storage for."""
        spans = zip(*(part.tolist() for part in self.spans(indices)), strict=True)
        return [
            self._block_of(shard, offset)[0]
            if self.compressions[shard]
            else (self.paths[shard], offset, size)
            for shard, offset, size in spans
            if not self._copies[shard] and shard not in self.in_place
        ]

    def close(self) -> None:
        self.storage.close()
        self._local.close()
        self._walkers.clear()

    def _block_of(self, shard: int, offset: int) -> tuple[tuple[str, int, int], int, int]:
        """The block's range in the file, and its offset and size once inflated."""
        own = slice(self._first_blocks[shard], self._first_blocks[shard + 1])
        stored, inflated = self._blocks[:, own]
        at = min(int(inflated.searchsorted(offset, side="right")), len(inflated) - 1)
        start, stop = stored[at - 1 : at + 1].tolist()
        first, last = inflated[at - 1 : at + 1].tolist()
        return (self.paths[shard], start, stop - start), first, last - first

    def _read_one(
        self, shard: int, offset: int, size: int, inflated: dict[tuple[str, int, int], bytes]
    ) -> bytes:
        kind, copy = self.compressions[shard], self._copies[shard]
        if copy is not None:
            return self._local.read_ranges([(copy, offset, size)])[0]
        if kind is None:
            return self.storage.read_ranges([(self.paths[shard], offset, size)])[0]
        if self._first_blocks[shard] == self._first_blocks[shard + 1]:
            walker = self._walkers.setdefault(shard, _Walker(kind, self.spacing))
            with self.storage.open(self.paths[shard]) as file:
                return walker.read(file, offset, size)
        block, first, _ = self._block_of(shard, offset)
        start = offset - first
        if len(inflated.get(block, b"")) < start + size:
            inflated[block] = inflate_block(self.storage.read_ranges([block])[0], start + size)
        return inflated[block][start : start + size]


class _Walker:
    """Reads a foreign compressed shard in place, from the nearest saved state of the inflater."""

    def __init__(self, kind: str, spacing: int) -> None:
        self._spacing = spacing
        self._points = [Inflater(kind, copyable=True)]
        self._latest = self._points[0]
        self._lock = threading.Lock()

    def read(self, file: BinaryIO, offset: int, size: int) -> bytes:
        with self._lock:
            at = bisect.bisect_right(self._points, offset, key=lambda point: point.produced)
            nearest = self._points[at - 1]
            if nearest.produced <= self._latest.produced <= offset:
                nearest = self._latest
            inflater = nearest.copy()
            while inflater.produced < offset:
                if not inflater.read(file, min(_LEAST_SPACING, offset - inflater.produced)):
                    break
                if inflater.produced >= self._points[-1].produced + self._spacing:
                    self._points.append(inflater.copy())
            content = b""
            while len(content) < size and (more := inflater.read(file, size - len(content))):
                content += more
            self._latest = inflater
            return content
