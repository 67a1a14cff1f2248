"""Keeps each shard's index in the user's cache folder, and rebuilds it when the shard changes."""

import contextlib
import dataclasses
import json
import os
import platform
import random
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from isal import isal_zlib

from keras_stream._util.files import (
    ABANDONED_SECONDS,
    INDEX_FOLDER,
    SHARD_FILE,
    atomic_file,
    fingerprint,
    user_cache_folder,
)
from keras_stream.data.tfrecord.scan import ShardIndex, scan_shard
from keras_stream.errors import DataError, MissingFileError
from keras_stream.source import ParallelMap
from keras_stream.storage.local import Storage

INDEX_VERSION = 2
DEFAULT_INFLATE_LIMIT = 32 << 30
_MOST_INDEXES_TIDIED = 1000
# Hosts that share the cache folder may have shards that this one cannot see.
_FOREIGN_SECONDS = 30 * 86400


@dataclasses.dataclass
class Shard:
    """One file, with the index of the version that has this stamp."""

    path: str
    stamp: tuple[int, ...]
    index: ShardIndex
    copy: str | None
    """The inflated copy of a foreign compressed shard."""


@dataclasses.dataclass
class _Job:
    """One shard to index, and the bytes that its inflated copy may take."""

    storage: Storage
    path: str
    stamp: tuple[int, ...]
    check_crc: bool
    index_file: Path
    tolerate_damage: bool
    room: int = 0

    def wants_copy(self, index: ShardIndex) -> bool:
        """A shard that will be refused gets none."""
        usable = index.examples > 0 and (self.tolerate_damage or not index.problems)
        return usable and needs_copy(index)

    @property
    def copy(self) -> Path:
        return self.index_file.with_name(
            f"{self.index_file.stem}.{fingerprint(self.stamp)}.inflated"
        )

    def has_copy(self, index: ShardIndex) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.copy.stat().st_size == index.offsets[-1])
        return False


def needs_copy(index: ShardIndex) -> bool:
    return index.compression is not None and not index.blocks.size and len(index.offsets) > 1


def index_shards(
    storage: Storage,
    paths: Sequence[str],
    check_crc: bool,
    inflate_limit: int,
    parallel_map: ParallelMap,
    tolerate_damage: bool,
) -> list[Shard]:
    folder = user_cache_folder() / INDEX_FOLDER
    jobs = []
    for path in paths:
        file = folder / f"{fingerprint(storage.identify(path), check_crc)}.index"
        jobs.append(_Job(storage, path, _stamp(storage, path), check_crc, file, tolerate_damage))
    indexes = [_load(job) for job in jobs]
    free = 0
    with contextlib.suppress(OSError):  # Without a cache folder, the index is just not kept.
        folder.mkdir(parents=True, exist_ok=True)
        if not all(indexes):
            _tidy(folder)
        free = shutil.disk_usage(folder).free
    pending, room = [], inflate_limit
    for job, index in zip(jobs, indexes, strict=True):
        if index is not None and needs_copy(index) and job.has_copy(index):
            room -= int(index.offsets[-1])
    room = max(0, min(room, free // 2))
    for number, (job, index) in enumerate(zip(jobs, indexes, strict=True)):
        if index is None:
            pending.append(number)
        elif job.wants_copy(index) and not job.has_copy(index) and index.offsets[-1] <= room:
            job.room = int(index.offsets[-1])
            room -= job.room
            pending.append(number)
    sizes = [jobs[number].stamp[0] for number in pending]
    for number, size in zip(pending, sizes, strict=True):
        jobs[number].room = jobs[number].room or room * size // max(1, sum(sizes))
    if pending:
        work = [jobs[number] for number in pending]
        built = parallel_map(_build, work, sizes)
        for number, index in zip(pending, built, strict=True):
            indexes[number] = index
    return [
        Shard(
            job.path,
            job.stamp,
            index,
            str(job.copy) if needs_copy(index) and job.has_copy(index) else None,
        )
        for job, index in zip(jobs, indexes, strict=True)
        if index is not None
    ]


def _tidy(folder: Path) -> None:
    """Remove what no run can use. Indexes are small, so of many only a sample is looked at."""
    owned: dict[str, list[Path]] = {}
    for name in os.listdir(folder):
        if match := SHARD_FILE.fullmatch(name):
            owned.setdefault(match["stem"], []).append(folder / name)
    sample = set(random.Random().sample(list(owned), min(len(owned), _MOST_INDEXES_TIDIED)))
    for stem, files in owned.items():
        index = folder / f"{stem}.index"
        if files != [index] or stem in sample:
            with contextlib.suppress(OSError):  # Whatever is in doubt stays.
                dead = index in files and _is_dead(index)
                for file in files:
                    stray = file.suffix == ".partial" or index not in files
                    if dead or (stray and _age(file) > ABANDONED_SECONDS):
                        file.unlink()


def _age(file: Path) -> float:
    return time.time() - file.stat().st_mtime


def _is_dead(index_file: Path) -> bool:
    with index_file.open("rb") as file:
        start = file.read(1 << 15).partition(b', "stamp": ')[0]  # The rest can be megabytes.
    try:
        header = json.loads(start + b"}")
        if header["version"] != INDEX_VERSION:
            return bool(header["version"] < INDEX_VERSION)
        is_here = header.get("host", platform.node()) == platform.node()
        known = "://" not in header["path"] and (is_here or _age(index_file) > _FOREIGN_SECONDS)
        holders = (Path(header["path"]), *Path(header["path"]).parents)  # It may be in an archive.
        return known and not any(Storage().is_file(str(path)) for path in holders)
    except (ValueError, KeyError, TypeError):
        return _age(index_file) > _FOREIGN_SECONDS


def _stamp(storage: Storage, path: str) -> tuple[int, ...]:
    try:
        return storage.stamp(path)
    except FileNotFoundError:
        raise MissingFileError(f"{path!r} does not exist, or is a link to nothing.") from None


def _build(job: _Job) -> ShardIndex:
    if job.index_file.exists():
        for outdated in job.index_file.parent.glob(f"{job.index_file.stem}.*.inflated"):
            outdated.unlink(missing_ok=True)
    try:
        with job.storage.open(job.path) as file:
            index = scan_shard(file, job.check_crc, job.copy if job.room else None, job.room)
    except (PermissionError, DataError) as error:
        raise DataError(f"{job.path!r} cannot be read: {error}") from None
    with contextlib.suppress(OSError):
        if not job.wants_copy(index):
            job.copy.unlink(missing_ok=True)
        _save(job, index)
    return index


def _save(job: _Job, index: ShardIndex) -> None:
    # Blocks are stored as steps, which keeps a shard of one-record blocks within 24 bytes a record.
    arrays = index.offsets.astype("<i8").tobytes()
    arrays += np.diff(index.blocks, prepend=0).astype("<u4").tobytes()
    facts = {
        name: value for name, value in vars(index).items() if name not in ("offsets", "blocks")
    }
    header = {
        "version": INDEX_VERSION,
        "path": job.storage.identify(job.path),
        "host": platform.node(),
        "stamp": job.stamp,
        "records": len(index.offsets) - 1,
        "facts": facts,
    }
    content = json.dumps(header).encode() + b"\n" + arrays
    with atomic_file(job.index_file) as file:
        file.write(content + isal_zlib.crc32(content).to_bytes(4))


def _load(job: _Job) -> ShardIndex | None:
    try:
        content = job.index_file.read_bytes()
        if isal_zlib.crc32(memoryview(content)[:-4]).to_bytes(4) != content[-4:]:
            return None
        start = content.index(b"\n") + 1
        header = json.loads(content[:start])
    except (OSError, ValueError):
        return None
    if header["version"] != INDEX_VERSION or tuple(header["stamp"]) != job.stamp:
        return None
    offsets = np.frombuffer(content, "<i8", header["records"] + 1, start)
    steps = np.frombuffer(memoryview(content)[start + offsets.nbytes : -4], "<u4").reshape(2, -1)
    return ShardIndex(
        offsets=offsets, blocks=steps.cumsum(axis=1, dtype=np.int64), **header["facts"]
    )
