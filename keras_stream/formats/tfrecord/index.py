"""Gives each shard its index and, if it needs one, its inflated copy, from the store of copies."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_stream.errors import DataError, MissingFileError
from keras_stream.formats.tfrecord.scan import ShardIndex, scan_shard
from keras_stream.formats.tfrecord.stats import FeatureStats
from keras_stream.source import ParallelMap
from keras_stream.storage.derived import CopyLimit, DerivedFiles, Facts
from keras_stream.storage.extent import Extent
from keras_stream.storage.local import Storage

INDEX_VERSION = 3
_INFLATED = "inflated"


@dataclasses.dataclass
class IndexedShard:
    """One file, with the index of the version that has this stamp."""

    path: str
    identity: str
    stamp: tuple[int, ...]
    index: ShardIndex
    copy: Extent | None = None
    """The inflated copy of a foreign compressed shard."""


class _Job(NamedTuple):
    """What a worker needs to index one shard."""

    storage: Storage
    path: str
    copies: DerivedFiles
    check_crc: bool
    tolerate_damage: bool


def needs_copy(index: ShardIndex) -> bool:
    """True if the shard is compressed as one stream, so that its records have no place in it."""
    return index.compression is not None and not index.blocks.size and len(index.offsets) > 1


def _wants_copy(index: ShardIndex, tolerate_damage: bool) -> bool:
    """A shard that will be refused gets no copy."""
    is_usable = index.examples > 0 and (tolerate_damage or not index.problems)
    return is_usable and needs_copy(index)


def index_shards(
    storage: Storage,
    paths: Sequence[str],
    check_crc: bool,
    limit: CopyLimit,
    parallel_map: ParallelMap,
    tolerate_damage: bool,
) -> list[IndexedShard]:
    """Load or build the index of each shard, and inflate as many as fit within the limit."""
    identities = [storage.identify(path) for path in paths]
    stamps = [_stamp(storage, path) for path in paths]
    local = Storage()
    stores = [
        DerivedFiles(identity, stamp, local, by_folder=True, limit=limit)
        for identity, stamp in zip(identities, stamps, strict=True)
    ]
    loaded = (store.load(_index_key(check_crc)) for store in stores)
    indexes = {number: _as_index(facts) for number, facts in enumerate(loaded) if facts}

    def scan(rooms: dict[int, int]) -> None:
        """Scan these shards, each with so many bytes for its copy."""
        jobs = []
        for number, room in rooms.items():
            copies = DerivedFiles(
                identities[number], stamps[number], by_folder=True, limit=CopyLimit(room)
            )
            jobs.append(_Job(storage, paths[number], copies, check_crc, tolerate_damage))
        with contextlib.suppress(OSError):  # Without a cache folder, the index is just not kept.
            DerivedFiles.prepare_all(job.copies for job in jobs)
        sizes = [stamps[number][0] for number in rooms]
        indexes.update(zip(rooms, parallel_map(_build, jobs, sizes), strict=True))

    def find_copies() -> dict[int, Extent | None]:
        return {number: _copy_of(stores[number], index) for number, index in indexes.items()}

    copies = find_copies()
    # A new shard is inflated while it is scanned. Its size is not known yet, so it gets a share.
    if new := {number: stamp[0] for number, stamp in enumerate(stamps) if number not in indexes}:
        room, total = limit.room(), max(1, sum(new.values()))
        scan({number: room * size // total for number, size in new.items()})
        copies = find_copies()
    lacking = {
        number: int(index.offsets[-1])
        for number, index in sorted(indexes.items())
        if copies[number] is None and _wants_copy(index, tolerate_damage)
    }
    if lacking and (fitting := _fitting(lacking, limit.room())):
        scan(fitting)
        copies = find_copies()
    return [
        IndexedShard(path, identities[number], stamps[number], indexes[number], copies[number])
        for number, path in enumerate(paths)
    ]


def _fitting(sizes: dict[int, int], room: int) -> dict[int, int]:
    chosen = {}
    for number, size in sizes.items():
        if size <= room:
            chosen[number] = size
            room -= size
    return chosen


def _copy_of(store: DerivedFiles, index: ShardIndex) -> Extent | None:
    extent = store.extent(_INFLATED) if needs_copy(index) else None
    return extent if extent and extent.size == index.offsets[-1] else None


def _stamp(storage: Storage, path: str) -> tuple[int, ...]:
    try:
        return storage.stamp(path)
    except FileNotFoundError:
        raise MissingFileError(f"{path!r} does not exist, or is a link to nothing.") from None


def _build(job: _Job) -> ShardIndex:
    # The copy's size is compared with the index, and each of its records has a checksum.
    new_copy = functools.partial(job.copies.writing, _INFLATED, durable=False)
    try:
        with job.storage.open(job.path) as file:
            index = scan_shard(file, job.check_crc, new_copy)
    except (PermissionError, DataError) as error:
        raise DataError(f"{job.path!r} cannot be read: {error}") from None
    if index.compression and not _wants_copy(index, job.tolerate_damage):
        job.copies.discard(_INFLATED)
    job.copies.save(_index_key(job.check_crc), _as_facts(index))
    return index


@functools.cache
def _index_key(check_crc: bool) -> str:
    statistics = [field.name for field in dataclasses.fields(FeatureStats)]
    return f"index {INDEX_VERSION} {check_crc} {statistics}"


def _as_facts(index: ShardIndex) -> Facts:
    if not index.blocks.size:
        return {name: value for name, value in vars(index).items() if name != "blocks"}
    # Blocks are stored as steps, which keeps a shard of one-record blocks within 24 bytes a record.
    return vars(index) | {"blocks": np.diff(index.blocks, prepend=0).astype(np.uint32)}


def _as_index(facts: Facts) -> ShardIndex:
    if "blocks" in facts:
        facts["blocks"] = facts["blocks"].cumsum(axis=1, dtype=np.int64)
    return ShardIndex(**facts)
