"""Writes one shard, or proves that the one from an interrupted run still holds."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from keras_stream._util.files import atomic_file
from keras_stream._util.trees import Array, spread
from keras_stream.errors import SampleError
from keras_stream.formats.tfrecord.encoder import RecordEncoder
from keras_stream.formats.tfrecord.writer import RECORDS_WITH_SCHEMA, ShardFile, make_encoder
from keras_stream.loader.worker.pipeline import none_readable
from keras_stream.loader.worker.readers import reader_for
from keras_stream.loader.worker.seeding import seeder_of
from keras_stream.order.batches import BatchPlan
from keras_stream.packing.records import Records
from keras_stream.source import ReadContext
from keras_stream.workers.memory import IDLE, Workspace

_PROBES = 8
_KEYS_AT_ONCE = 1 << 14


class _Encoding:
    """Turns some samples into records. One that does not fit the schema is a bad sample."""

    def __init__(self, records: Records, plan: BatchPlan, workspace: Workspace) -> None:
        self._records, self._workspace = records, workspace
        self._reader = reader_for(records.pipeline, plan, workspace)
        self.failures = self._reader.report.failures
        workspace.mark(IDLE)  # `timeout` is for reading one sample.

    def __call__(self, position: int, encode: Callable[[dict[str, Any]], bytes]) -> bytes | None:
        try:
            record = self._record(position)
            self._workspace.mark(IDLE)
            return None if record is None else encode(record)
        except SampleError:
            raise
        except Exception as error:
            index = int(self._reader.plan.indices[position])
            self.failures.append(self._records.pipeline.failure(index, error))
            return None

    def _record(self, position: int) -> dict[str, Any] | None:
        pipeline, earlier_failures = self._records.pipeline, len(self.failures)

        def read() -> dict[str, Any] | None:
            del self.failures[earlier_failures:]  # A seeder may read twice.
            return self._records(self._reader, position)

        if not self._workspace.isolated or pipeline.has_fixed_shapes(random=False):
            return read()
        return seeder_of(pipeline).run(BatchPlan(self._reader.plan.indices[[position]]), read)


def prime(
    records: Records,
    class_names: dict[str, list[str]],
    given: bool,
    plan: BatchPlan,
    workspace: Workspace,
) -> tuple[RecordEncoder, int]:
    """Fix the schema for all tasks from a few samples, and find their mean size.

    Class names that were not `given` are dropped where the records have no such feature.
    """
    encoder: RecordEncoder | None = None

    def encode(record: dict[str, Any]) -> bytes:
        nonlocal encoder
        names = {name: own for name, own in class_names.items() if given or name in record}
        tried = encoder or make_encoder(None, names)
        encoded = tried.encode(record, with_schema=False)
        encoder = tried
        return encoded

    encoding = _Encoding(records, plan, workspace)
    encoded = (encoding(position, encode) for position in range(len(plan.indices)))
    sizes = [len(record) for record in encoded if record is not None]
    if encoder is None:
        raise none_readable("samples tried", encoding.failures[0])
    return encoder, sum(sizes) // len(sizes)


class Receipt(NamedTuple):
    """The proof that a shard is complete, and of what it was made."""

    file: str
    versions: str
    """A digest of the versions that the samples had before they were read."""
    probes: list[tuple[int, bool, str | None]]
    """Some samples: the position, whether the schema went with it, and the record's digest."""
    skipped: list[str]


@dataclasses.dataclass
class ShardWriter:
    """Writes shards on a worker. Each task is a shard's number and its samples."""

    records: Records
    encoder: RecordEncoder
    compression: str | None
    staging: Path

    def __call__(self, task: tuple[int, BatchPlan], workspace: Workspace) -> Receipt:
        shard, plan = task
        encoding = _Encoding(self.records, plan, workspace)
        versions, path = self._versions(plan.indices), self.staging / f".{shard}.json"
        if path.exists():
            earlier = Receipt(*json.loads(path.read_bytes()))
            if self._still_holds(earlier, versions, encoding):
                return earlier
            (self.staging / earlier.file).unlink(missing_ok=True)
        receipt = self._write(
            shard, len(plan.indices), versions, _Encoding(self.records, plan, workspace)
        )
        with atomic_file(path, durable=True) as file:
            file.write(json.dumps(receipt).encode())
        return receipt

    def _versions(self, indices: Array) -> str:
        state, source = xxhash.xxh3_128(), self.records.pipeline.source
        for start in range(0, len(indices), _KEYS_AT_ONCE):
            keys = source.cache_keys(indices[start : start + _KEYS_AT_ONCE], ReadContext())
            state.update(ascii(list(keys)).encode())
        return str(state.hexdigest())

    def _still_holds(self, receipt: Receipt, versions: str, encoding: _Encoding) -> bool:
        """True if the shard of an earlier run would come out the same."""
        # Versions miss what a source or a transform reads on the side, so records are compared.
        probes = ((self._encode(encoding, at, schema), old) for at, schema, old in receipt.probes)
        return (
            receipt.versions == versions
            and (self.staging / receipt.file).exists()
            and all(_digest(record) == old for record, old in probes)
        )

    def _encode(self, encoding: _Encoding, position: int, schema: bool) -> bytes | None:
        return encoding(position, functools.partial(self.encoder.encode, with_schema=schema))

    def _write(self, shard: int, count: int, versions: str, encoding: _Encoding) -> Receipt:
        # A name of its own, since a task that was given up may still be writing.
        receipt = Receipt(f".{shard}.{os.urandom(4).hex()}", versions, [], [])
        probed = set(spread(count, _PROBES).tolist())
        file = ShardFile(self.staging / receipt.file, self.compression)
        with file.file:
            for position in range(count):
                schema = file.records in RECORDS_WITH_SCHEMA
                record = self._encode(encoding, position, schema)
                if position in probed or record is None:  # A bad sample may get well.
                    receipt.probes.append((position, schema, _digest(record)))
                if record is not None:
                    file.write(record)
            file.finish()
        receipt.skipped.extend(failure.key for failure in encoding.failures)
        return receipt


def _digest(record: bytes | None) -> str | None:
    return None if record is None else str(xxhash.xxh3_128_hexdigest(record))
