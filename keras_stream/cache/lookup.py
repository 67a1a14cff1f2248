"""The cache's part in reading one batch."""

from collections.abc import Container, Iterable, Sequence

import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.cache.entries import EntryLayout, Uncacheable, encode
from keras_stream.cache.folder import FAULTS, Cache, discard_if_damaged
from keras_stream.cache.store import CacheEntry, Place, key_numbers
from keras_stream.loads import PendingSample
from keras_stream.source import Allocate, ReadContext, Source

# Samples wait for one write per batch, but not past this many bytes.
_MOST_WAITING_BYTES = 32 << 20
# Larger samples are copied into their batch one by one, while they are in the CPU cache.
_MOST_BYTES_IN_ROWS = 1 << 20


class Lookup:
    """Finds some samples in the cache, and keeps those that it must load."""

    def __init__(
        self,
        cache: Cache,
        source: Source,
        indices: Array,
        reading: ReadContext,
        distrusted: Container[int] = (),
    ) -> None:
        self._cache, self._source, self._reading = cache, source, reading
        self._indices = indices.tolist()
        self._found: dict[int, Place] = {}
        self._waiting: dict[int, CacheEntry] = {}
        self._waiting_bytes = 0
        self.hits = 0
        self.by_writer: dict[int, list[int]] = {}
        """The samples that were found, by the run that stored them."""
        # A run that distrusts itself has found its source to be random.
        is_on = cache.readable and cache.writer not in distrusted
        # Stamps are taken before the read, so a file that changes meanwhile is read again.
        keys = zip(self._indices, source.cache_keys(indices, reading), strict=True)
        self._keys = {index: key for index, key in keys if key is not None and is_on}
        try:
            if self._keys:
                self._find(distrusted)
        except (*FAULTS, ValueError, TypeError) as error:
            self._found, self.by_writer, cache.readable = {}, {}, False
            self._give_up(error)

    def _find(self, distrusted: Container[int]) -> None:
        store = self._cache.store
        places = store.places(self._keys.values(), self._cache.maker)
        for index, key in self._keys.items():
            if (place := places.get(key)) and place.writer not in distrusted:
                self._found[index] = place
                self.by_writer.setdefault(place.writer, []).append(index)
        store.read_ahead(list(self._found.values()))

    def missing(self) -> Array:
        return np.array([index for index in self._indices if index not in self._found], np.int64)

    def _batch_layout(self) -> EntryLayout | None:
        """The one layout of all samples, if all are there and can be stacked."""
        if len(self._found) < len(set(self._indices)):
            return None
        layout, *others = [place.layout for place in self._found.values()]
        return layout if layout.stacks and others.count(layout) == len(others) else None

    def small_rows(self) -> list[Tree] | None:
        """The samples, if all are there, are small, and differ only in the length of arrays."""
        layouts = [place.layout for place in self._found.values()]
        if len(layouts) < len(self._indices) or not layouts[0].stacks:
            return None
        if sum([layout.size for layout in layouts]) > _MOST_BYTES_IN_ROWS:
            return None
        if any(layout.form != layouts[0].form for layout in layouts):
            return None
        hits, found = self.hits, list(map(self.cached, self._indices))
        rows = [entry[0] for entry in found if entry]
        if len(rows) < len(found):
            self.hits = hits  # They will all be read again.
            return None
        return rows

    def _read_into(self, arrays: list[Array], rows: Iterable[int]) -> bool:
        columns = [array.reshape(len(array), -1).view(np.uint8) for array in arrays]
        places = map(self._found.__getitem__, self._indices)
        entries = list(zip(self._indices, places, rows, strict=True))
        try:
            store, isolated = self._cache.store, self._reading.isolated
            return store.read_rows(entries, columns, len(self._source), isolated)
        except (*FAULTS, OverflowError, TypeError, ValueError):  # A damaged index says anything.
            return False

    def cached(self, index: int) -> tuple[Tree] | None:
        """The stored sample, if it is there and whole."""
        if index not in self._found:
            return None
        offset, seed, _, layout = self._found[index]
        arrays = [np.empty(shape, dtype) for dtype, shape in layout.parts]
        try:
            if not self._cache.store.read(offset, arrays, seed):
                return None
        except (*FAULTS, OverflowError, TypeError):
            return None
        self._count(layout, 1)
        return (layout.build(arrays, batched=False),)

    def has(self, index: int) -> bool:
        return index in self._found

    def load(self, index: int, pending: PendingSample | None = None) -> Tree:
        if found := self.cached(index):
            return found[0]
        reading = self._reading
        check = self._cache.repeat_check(self._source) if self._would_keep(index) else None
        must_repeat = check.begin() if check else None
        earlier, reading.notices = reading.notices, {}
        try:
            loaded = pending.finish(reading) if pending else self._source.load(index, reading)
        finally:
            own, reading.notices = reading.notices, earlier
            earlier.update({**own, **earlier})
        if must_repeat and must_repeat():
            loaded = self._load_again(index, loaded)
        self.keep(index, loaded, own)
        return loaded

    def _load_again(self, index: int, first: Tree) -> Tree:
        try:
            expected = encode(first, {})  # Now, since the source may write to the same buffer.
            again = self._source.load(index, self._reading)
            if encode(again, {}) != expected:
                self._cache.is_random = True
        except Uncacheable:  # `keep` tells the user.
            return first
        return again

    def _would_keep(self, index: int) -> bool:
        return self._cache.writable and not self._cache.is_random and index in self._keys

    def keep(self, index: int, loaded: Tree, notices: dict[str, str]) -> None:
        if not self._would_keep(index):
            return
        try:
            layout, content = encode(loaded, notices)
        except Uncacheable as error:
            self._stop(f"holds arrays, numbers and text, but the source gave a {error}")
            return
        key, version = key_numbers(self._keys[index], self._cache.maker)
        self._waiting[key] = CacheEntry(version, layout, content)
        self._waiting_bytes += len(content)
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self.flush()

    def flush(self) -> None:
        cache, waiting, self._waiting, self._waiting_bytes = self._cache, self._waiting, {}, 0
        try:
            is_due = waiting and not cache.is_random
            if is_due and not cache.store.write(waiting, cache.writer, cache.limit):
                self._stop(f"has reached its limit of {cache.limit:,} bytes (raise `cache_limit`)")
        except (*FAULTS, TypeError) as error:
            self._give_up(error)

    def _count(self, layout: EntryLayout, hits: int) -> None:
        self.hits += hits
        for topic, message in layout.notices.items():
            self._reading.notices.setdefault(topic, message)

    def _give_up(self, error: Exception) -> None:
        discard_if_damaged(self._cache.folder, error)
        fix = "free some space there, or pass another folder as `cache=`"
        self._stop(f"cannot be extended ({error}; {fix})")

    def _stop(self, why: str) -> None:
        self._cache.writable = False
        self._reading.notices.setdefault(
            "cache",
            f"The cache in {str(self._cache.folder.parent)!r} {why}. Training goes on; "
            "samples that are not in it are decoded each time.",
        )


def load_shared_batch(
    parts: Sequence[tuple[Lookup | None, Array]], allocate: Allocate
) -> Tree | None:
    """Have each lookup read its rows straight into one batch, if all are there and alike."""
    lookups = [(lookup, rows) for lookup, rows in parts if lookup]
    layouts = [lookup._batch_layout() for lookup, _ in lookups]
    if len(lookups) < len(parts) or not (layout := layouts[0]):
        return None
    if any(other != layout for other in layouts):
        return None
    count = sum(len(rows) for _, rows in lookups)
    arrays = [allocate((count, *shape), dtype) for dtype, shape in layout.parts]
    if not all(lookup._read_into(arrays, rows.tolist()) for lookup, rows in lookups):
        return None
    for lookup, rows in lookups:
        lookup._count(layout, len(rows))
    return layout.build(arrays, batched=True)
