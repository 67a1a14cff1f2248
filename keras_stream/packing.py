"""Converts a folder or any indexed source to shards, a task per shard."""

import concurrent.futures
import dataclasses
import json
import os
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from keras_stream.cache_folder import fingerprint
from keras_stream.checks import check_integer, counted, some_of
from keras_stream.engine.options import Options
from keras_stream.engine.parallel import Parallel
from keras_stream.engine.permutation import Permutation, derive_key
from keras_stream.engine.pipeline import Pipeline
from keras_stream.engine.plan import Samples, take
from keras_stream.engine.shares import names_digest
from keras_stream.errors import ArgumentError, DataError, warn
from keras_stream.formats.record_encoder import RecordEncoder
from keras_stream.progress import progress_bar
from keras_stream.source import Reading, Source
from keras_stream.sources.detect import FileSet, open_folder
from keras_stream.sources.digest import digest_of
from keras_stream.sources.images import ImageSource
from keras_stream.sources.listing import as_path, check_folder
from keras_stream.sources.shard_names import Destination
from keras_stream.sources.shard_writer import (
    DEFAULT_SHARD_BYTES,
    RECORDS_WITH_SCHEMA,
    ShardFile,
    check_compression,
    make_encoder,
)
from keras_stream.sources.storage import storage_for
from keras_stream.sources.user import UserSource
from keras_stream.tree import leaves_with_paths

_ORDER = 6
_SIZE_SAMPLE = 16


@dataclasses.dataclass
class _Records:
    """Sample number to the dict that is stored."""

    pipeline: Pipeline
    samples: Samples
    names: tuple[str, str, str] = ("x", "y", "weight")
    keeps_files: bool = False

    def __call__(self, index: int) -> dict[str, Any]:
        source = self.pipeline.source
        sample = self.pipeline.sample(
            index, Reading()
        )  # For kept files, this proves that they decode.
        if self.keeps_files and isinstance(source, ImageSource):
            sample = (source.paths.read(index), *sample[1:])
        record = {}
        for (part, *keys), value in leaves_with_paths(sample):
            named = keys and isinstance(keys[0], str)
            name = "/".join(map(str, keys if named else [self.names[int(part)], *keys]))
            if name in record:
                raise ArgumentError(f"Both x and y have a part named {name!r}. Rename one.")
            record[name] = value
        return record


@dataclasses.dataclass
class _Plan:
    records: _Records
    encoder: RecordEncoder
    compression: str | None
    staging: Path
    num_shards: int
    order_key: int | None

    def part(self, shard: int) -> Path:
        return self.staging / f".{shard}"

    def skipped_list(self, shard: int) -> Path:
        return self.staging / f".{shard}.skipped"

    def write(self, shard: int) -> None:
        """Write one shard under a temporary name, so that its real one proves it complete."""
        total = len(self.records.samples)
        span = slice(total * shard // self.num_shards, total * (shard + 1) // self.num_shards)
        positions = (
            np.arange(span.start, span.stop)
            if self.order_key is None
            else Permutation(total, self.order_key)[span]
        )
        temporary, skipped = self.staging / f".{shard}.{os.urandom(4).hex()}", []
        file = ShardFile(temporary, self.compression)
        with file.file:
            for index in take(self.records.samples, positions).tolist():
                try:
                    record = self.encoder.encode(
                        self.records(index), file.records in RECORDS_WITH_SCHEMA
                    )
                except Exception as error:
                    skipped.append(self.records.pipeline.failure(index, error).key)
                else:
                    file.write(record)
            file.finish()
        self.skipped_list(shard).write_text(json.dumps(skipped))
        temporary.replace(self.part(shard))


def _write_shard(pickled_plan: bytes, shard: int) -> None:
    pickle.loads(pickled_plan).write(shard)


def pack(
    source: Any,
    directory: str | os.PathLike[str],
    compression: str | None = None,
    *,
    image_size: tuple[int, int] | int | None = None,
    num_shards: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    on_error: str = "raise",
    workers: int | str = "auto",
    executor: concurrent.futures.Executor | None = None,
    prefix: str = "data",
    class_names: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> list[str]:
    """Convert a folder or an indexed source to shuffled, typed shards, and return their paths.

    Each shard is one task, and the output is the same wherever the tasks run. If a run is
    interrupted, the same call finishes it and keeps the shards that were complete.

    Args:
        source: A folder, which gives the features "image" (or "audio", or "x") and "label"; one of
            our sequences, after its `transform`; or any object with `__len__` and `__getitem__`
            that returns a dict or `(x, y)`. Unnamed parts are called "x", "y" and "weight".
        directory: The folder to write into. An executor's workers must all see it.
        compression: `None`, `"GZIP"` or `"ZLIB"`.
        image_size: For a folder of images, store pixels of this size, not the files' own bytes.
        num_shards: By default, as many as makes them about 256 MiB.
        shuffle: Shuffle across all shards, by `seed`.
        on_error: `"raise"`, or `"skip"` to leave bad samples out, with a warning.
        workers: The number of local worker processes.
        executor: Run the tasks on this `concurrent.futures.Executor`, such as Dask's, instead.
        prefix, class_names, overwrite: As for `TFRecordWriter`. A folder's class names are stored.
        verbose: Show progress.

    Example:

    ```python
    paths = ks.pack("photos", "packed")
    seq = ks.TFRecordSequence(paths, x="image", y="label", image_size=(32, 32))
    ```
    """
    checked = Options(shuffle=shuffle, seed=seed, on_error=on_error, workers=workers)  # type: ignore[arg-type]
    kind = check_compression(compression)
    records = _as_records(source, image_size)
    records.pipeline = dataclasses.replace(records.pipeline, skip=checked.on_error == "skip")
    data, total = records.pipeline.source, len(records.samples)
    if class_names is None and data.class_names and data.classes is not None:
        class_names = {records.names[1]: data.class_names}
    destination = Destination(as_path("directory", directory), prefix, kind, overwrite)
    encoder = make_encoder(None, class_names)
    record_bytes = _prime(encoder, records)
    if num_shards is None:
        num_shards = -(-total * record_bytes // DEFAULT_SHARD_BYTES)
    num_shards = min(total, check_integer("num_shards", num_shards, 1, "None"))
    # Shards of an earlier run are kept only if everything that made them is the same.
    run = (
        names_digest(data, records.samples, True),
        data.signature(),
        image_size,
        _options_of(data),
        digest_of(records.pipeline.transform),
    )
    staging = destination.staging(fingerprint(run, kind, num_shards, shuffle, seed, class_names))
    plan = _Plan(
        records, encoder, kind, staging, num_shards, derive_key(seed, _ORDER) if shuffle else None
    )
    pending = [shard for shard in range(num_shards) if not plan.part(shard).exists()]
    if executor is None:
        Parallel(checked.workers, not data.stays_here, verbose)(plan.write, pending, "Packing")
    else:
        _run_on(executor, plan, pending, verbose)
    parts = list(map(plan.part, range(num_shards)))
    skipped = [
        key
        for shard in range(num_shards)
        for key in json.loads(plan.skipped_list(shard).read_text())
    ]
    paths = destination.publish(parts)
    shutil.rmtree(staging, ignore_errors=True)
    if skipped:
        warn(f"Left out {counted(len(skipped), 'bad sample')}: {some_of(skipped, limit=20)}.")
    return paths


def _as_records(source: Any, image_size: Any) -> _Records:
    if isinstance(source, str | os.PathLike):
        path = as_path("source", source)
        check_folder(storage_for(path), path)
        if (source := open_folder(path)) is None:
            raise ArgumentError(f"{path!r} holds no images, audio or array files to pack.")
    images = isinstance(source, FileSet) and source.kind == "images"
    if image_size is not None and not images:
        raise ArgumentError("`image_size` is for a folder or table of images.")
    if isinstance(source, FileSet):
        opened = source.source(image_size=image_size) if images else source.source()
        name = {"images": "image", "audio": "audio"}.get(source.kind, "x")
        return _Records(
            Pipeline(opened),
            range(len(opened)),
            (name, "label", "weight"),
            images and not image_size,
        )
    if hasattr(source, "_crew"):
        return _Records(source._crew.pipeline, source._samples)
    data = source if isinstance(source, Source) else UserSource(source)
    return _Records(Pipeline(data), range(len(data)))


def _options_of(data: Source) -> object:
    """For a source of the user's, only its code: its attributes may count reads or hold handles."""
    return digest_of(type(data.samples)) if isinstance(data, UserSource) else data.cache_space()


def _prime(encoder: RecordEncoder, records: _Records) -> int:
    """Fix the schema for all tasks from a few samples, and return their mean size."""
    sizes, total = [], len(records.samples)
    spread = np.unique(np.linspace(0, total - 1, _SIZE_SAMPLE).astype(np.int64))
    for index in take(records.samples, spread).tolist():
        try:
            sizes.append(len(encoder.encode(records(index), with_schema=False)))
        except Exception as error:
            failure = records.pipeline.failure(index, error)
    if not sizes:
        raise DataError(
            f"None of the samples tried can be read. For example {failure.key!r}: {failure.reason}"
        )
    return sum(sizes) // len(sizes)


def _run_on(
    executor: concurrent.futures.Executor, plan: _Plan, shards: list[int], verbose: bool
) -> None:
    pickled = cloudpickle.dumps(plan)  # Plain pickle, which executors use, cannot send a lambda.
    futures = [executor.submit(_write_shard, pickled, shard) for shard in shards]
    try:
        with progress_bar("Packing", "shards", len(futures), verbose) as bar:
            for future in concurrent.futures.as_completed(futures):
                future.result()
                bar.update(1)
    finally:
        for future in futures:
            future.cancel()
