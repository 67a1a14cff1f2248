"""Writes one shard, or proves that the one from an interrupted run still holds."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from keras_stream._util.files import atomic_file
from keras_stream._util.trees import Array
from keras_stream.data.tfrecord.encoder import RecordEncoder
from keras_stream.data.tfrecord.writer import RECORDS_WITH_SCHEMA, ShardFile, make_encoder
from keras_stream.loader.pipeline import readable
from keras_stream.order.permutation import Permutation
from keras_stream.order.samplers import take
from keras_stream.packing.records import Records
from keras_stream.source import Reading
from keras_stream.workers.supervisor import Timer

_SIZE_SAMPLE = 16
_PROBES = 8
_KEYS_AT_ONCE = 1 << 14


def _spread(total: int, count: int) -> Array:
    return np.unique(np.linspace(0, total - 1, count).astype(np.int64))


def prime(
    records: Records, given: bool, class_names: dict[str, list[str]], timer: Timer
) -> tuple[RecordEncoder, int]:
    """Fix the schema for all tasks from a few samples, and find their mean size.

    Class names that were not `given` are dropped where the records have no such feature.
    """
    encoder: RecordEncoder | None = None

    def size(index: int) -> int:
        nonlocal encoder
        with timer.reading(index):
            record = records(index)
        names = {name: it for name, it in class_names.items() if given or name in record}
        tried = encoder or make_encoder(None, names)
        encoded = tried.encode(record, with_schema=False)
        encoder = tried
        return len(encoded)

    indices = take(records.samples, _spread(len(records.samples), _SIZE_SAMPLE)).tolist()
    sizes = list(readable(records.pipeline, indices, size))
    assert encoder is not None
    return encoder, sum(sizes) // len(sizes)


class Receipt(NamedTuple):
    """Written once its shard is complete."""

    file: str
    versions: str
    """A digest of the versions that the samples had before they were read."""
    probes: list[tuple[int, bool, str | None]]
    """Some samples: the number, whether the schema went with it, and the record's digest."""
    skipped: list[str]


@dataclasses.dataclass
class ShardPlan:
    records: Records
    encoder: RecordEncoder
    compression: str | None
    staging: Path
    num_shards: int
    order_key: int | None

    def __call__(self, shard: int, timer: Timer) -> Receipt:
        total = len(self.records.samples)
        span = slice(total * shard // self.num_shards, total * (shard + 1) // self.num_shards)
        positions = (
            np.arange(span.start, span.stop)
            if self.order_key is None
            else Permutation(total, self.order_key)[span]
        )
        indices = take(self.records.samples, positions)
        versions, path = self._versions(indices), self.staging / f".{shard}.json"
        if path.exists():
            earlier = Receipt(*json.loads(path.read_bytes()))
            if self._still_holds(earlier, versions, timer):
                return earlier
            (self.staging / earlier.file).unlink(missing_ok=True)
        receipt = self._write(shard, indices, versions, timer)
        with atomic_file(path, durable=True) as file:
            file.write(json.dumps(receipt).encode())
        return receipt

    def _versions(self, indices: Array) -> str:
        state, source = xxhash.xxh3_128(), self.records.pipeline.source
        for start in range(0, len(indices), _KEYS_AT_ONCE):
            keys = source.cache_keys(indices[start : start + _KEYS_AT_ONCE], Reading())
            state.update(ascii(list(keys)).encode())
        return str(state.hexdigest())

    def _still_holds(self, receipt: Receipt, versions: str, timer: Timer) -> bool:
        """Versions miss what a source or a transform reads on the side, so records are compared."""
        encode = functools.partial(self._encode, timer=timer, skipped=[])
        return (
            receipt.versions == versions
            and (self.staging / receipt.file).exists()
            and all(_digest(encode(at, schema)) == digest for at, schema, digest in receipt.probes)
        )

    def _encode(self, index: int, schema: bool, timer: Timer, skipped: list[str]) -> bytes | None:
        try:
            with timer.reading(index):
                record = self.records(index)
            return self.encoder.encode(record, schema)
        except Exception as error:
            skipped.append(self.records.pipeline.failure(index, error).key)
            return None

    def _write(self, shard: int, indices: Array, versions: str, timer: Timer) -> Receipt:
        # A name of its own, since a task that was given up may still be writing.
        receipt = Receipt(f".{shard}.{os.urandom(4).hex()}", versions, [], [])
        probed = set(_spread(len(indices), _PROBES).tolist())
        file = ShardFile(self.staging / receipt.file, self.compression)
        with file.file:
            for position, index in enumerate(indices.tolist()):
                schema = file.records in RECORDS_WITH_SCHEMA
                record = self._encode(index, schema, timer, receipt.skipped)
                if position in probed or record is None:  # A bad sample may get well.
                    receipt.probes.append((index, schema, _digest(record)))
                if record is not None:
                    file.write(record)
            file.finish()
        return receipt


def _digest(record: bytes | None) -> str | None:
    return None if record is None else str(xxhash.xxh3_128_hexdigest(record))
