"""`pack`: converts a folder or any indexed source to shards, a task per shard."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import pickle
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from keras_stream._util.checks import check_integer, counted, some_of
from keras_stream._util.digest import digest_of
from keras_stream._util.files import fingerprint
from keras_stream._util.machine import automatic_workers
from keras_stream._util.progress import progress_bar
from keras_stream._util.signatures import plain_digest
from keras_stream._util.trees import Array, spread
from keras_stream.errors import ArgumentError, ArgumentTypeError, warn
from keras_stream.formats.tfrecord.writer import (
    DEFAULT_SHARD_BYTES,
    Destination,
    check_compression,
    make_encoder,
)
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.options import Options
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.order.batches import BatchPlan
from keras_stream.order.samplers import PACKING, Permutation, derive_key
from keras_stream.order.samples import take
from keras_stream.order.shares import names_digest
from keras_stream.packing.records import as_records
from keras_stream.packing.shards import Receipt, ShardWriter, prime
from keras_stream.sources.detect.call import RunOptions
from keras_stream.storage.listing import as_path
from keras_stream.workers.memory import Handler, private_workspace
from keras_stream.workers.pool import Watch
from keras_stream.workers.supervisor import Supervisor

_SIZE_SAMPLE = 16


def pack(
    source: Any,
    directory: str | os.PathLike[str],
    compression: str | None = None,
    *,
    image_size: tuple[int, int] | int | None = None,
    sampling_rate: int | None = None,
    mono: bool = False,
    num_shards: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    on_error: str = "raise",
    workers: int | str = "auto",
    executor: concurrent.futures.Executor | None = None,
    prefix: str = "data",
    class_names: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
    verbose: bool = True,
) -> list[str]:
    """Convert a folder or an indexed source to shuffled, typed shards, and return their paths.

    Each shard is one task, and the output is the same wherever the tasks run. If a run is
    interrupted, the same call finishes it. It keeps each complete shard whose source, options and
    files are unchanged, and of which a few records still come out the same.

    Args:
        source: A folder, which gives the features "image" (or "audio", or "x") and "label" (or
            "mask"); the path of a table, of WebDataset shards or of a file of arrays; one of
            our sequences, with its `transform`, `data_format` and `timeout` but
            not its `augment`; or any object with `__len__` and `__getitem__` that returns a dict
            or `(x, y)`. Unnamed parts are called "x", "y" and "weight". Audio without a
            `transform` also gets the feature "sampling_rate".
        directory: The folder to write into. An executor's workers must all see it.
        compression: `None`, `"GZIP"` or `"ZLIB"`.
        image_size: For a folder of images, store pixels of this size, not the files' own bytes.
        sampling_rate: For a path with audio, resample all clips to this. Mixed rates need it.
        mono: For a path with audio, mix each clip down to one channel. Mixed counts need it.
        num_shards: By default, as many as makes them about 256 MiB.
        shuffle: Shuffle across all shards.
        seed: Fixes that order.
        on_error: `"raise"`, or `"skip"` to leave bad samples out, with a warning.
        workers: The number of local worker processes.
        executor: Run the tasks on this `concurrent.futures.Executor`, such as Dask's, instead.
        prefix, class_names, overwrite: As for `TFRecordWriter`. By default the source's class
            names are stored, unless it has a `transform`, which could change the labels.
        storage_options, verbose: As in the file options.

    Example:

    ```python
    paths = ks.pack("photos", "packed")
    seq = ks.TFRecordSequence(paths, x="image", y="label", image_size=(32, 32))
    ```
    """
    checked = Options(shuffle=shuffle, seed=seed, on_error=on_error, workers=workers)  # type: ignore[arg-type]
    kind, folder = check_compression(compression), as_path("directory", directory)
    make_encoder(None, class_names)  # It checks them.
    opening = RunOptions(checked.on_error == "skip", workers, verbose, storage_options)
    sound = AudioOptions(sampling_rate=sampling_rate, mono=mono)
    loader, records = as_records(source, image_size, sound, opening)
    records.check_not_read_from(folder)
    own, total = dataclasses.replace(loader.options, workers=checked.workers), len(loader.samples)
    _check_executor(executor, own.timeout)
    names = records.class_names() if class_names is None else dict(class_names)
    destination = Destination(folder, prefix, kind, overwrite)
    origin = _origin(loader)  # Before any read, which may change the source's attributes.

    def plan(positions: Array) -> BatchPlan:
        return loader.batches.plan_of(take(loader.samples, positions))

    priming = functools.partial(prime, records, names, class_names is not None)
    ((encoder, record_bytes),) = _run_here(
        priming, [plan(spread(total, _SIZE_SAMPLE))], 1, own, loader
    )
    if num_shards is None:
        num_shards = -(-total * record_bytes // DEFAULT_SHARD_BYTES)
    count = min(total, check_integer("num_shards", num_shards, 1, "None"))
    staging = destination.staging(
        fingerprint(origin, image_size, kind, count, shuffle, seed, on_error, digest_of(names))
    )
    order = Permutation(total, derive_key(seed, PACKING)) if shuffle else None
    spans = (np.arange(total * at // count, total * (at + 1) // count) for at in range(count))
    tasks = enumerate(plan(span if order is None else order[span]) for span in spans)
    writer, receipts = ShardWriter(records, encoder, kind, staging), []
    with progress_bar("Packing", "shards", count, verbose) as bar:
        done = (
            _run_on(executor, writer, tasks)
            if executor
            else _run_here(writer, tasks, count, own, loader)
        )
        for receipt in done:
            receipts.append(receipt)
            bar.update(1)
    paths = destination.publish([staging / receipt.file for receipt in receipts])
    _remove_staging(staging.parent, prefix)
    if skipped := [key for receipt in receipts for key in receipt.skipped]:
        warn(f"Left out {counted(len(skipped), 'bad sample')}: {some_of(skipped, limit=20)}.")
    return paths


def _check_executor(executor: Any, timeout: float | None) -> None:
    if executor is None:
        return
    if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
        raise ArgumentTypeError(
            "`executor` must be a `concurrent.futures.Executor` or None. For a number of local "
            f"processes, pass `workers=`. Received: executor={executor!r:.200}."
        )
    if timeout is not None:
        raise ArgumentError(
            f"The sequence has `timeout={timeout}`, but a read on an `executor` cannot be "
            "stopped. Leave out one of the two."
        )


def _origin(loader: Loader) -> str:
    """All that decides the records, short of each sample's own version."""
    data = loader.source
    return fingerprint(
        names_digest(data, loader.samples, True),
        plain_digest(data.signature()),
        data.cache_space(),
        data.parts,
        digest_of(loader.options.transform),
    )


def _remove_staging(folder: Path, prefix: str) -> None:
    """Remove this prefix's unfinished shards, also those of runs with other data or options."""
    for path in folder.iterdir():
        if re.fullmatch(rf"\.{re.escape(prefix)}\.[0-9a-f]+\.partial", path.name):
            shutil.rmtree(path, ignore_errors=True)


def _run_here(
    handler: Handler, tasks: Iterable[Any], count: int, options: Options, loader: Loader
) -> Iterator[Any]:
    workers = min(count, automatic_workers() if options.workers == "auto" else options.workers)
    if workers == 1 and options.timeout is None:  # Only a worker can be stopped.
        workers = 0
    processes = options.use_multiprocessing and not loader.source.needs_threads
    with contextlib.closing(
        Supervisor(handler, workers, processes, Watch(options.timeout))
    ) as pool:
        yield from pool.map(tasks)


def _write_shard(pickled_writer: bytes, task: tuple[int, BatchPlan]) -> Receipt:
    writer: ShardWriter = pickle.loads(pickled_writer)
    return writer(task, private_workspace({}))


def _run_on(
    executor: concurrent.futures.Executor,
    writer: ShardWriter,
    tasks: Iterable[tuple[int, BatchPlan]],
) -> Iterator[Receipt]:
    pickled = cloudpickle.dumps(writer)  # Plain pickle, which executors use, cannot send a lambda.
    futures = [executor.submit(_write_shard, pickled, task) for task in tasks]
    try:
        yield from (future.result() for future in futures)
    finally:
        for future in futures:
            future.cancel()
