"""`keras-stream pack`: a folder, a table or other shards to shuffled, typed shards."""

import argparse
import glob
import os
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, in_bytes
from keras_stream._util.trees import Tree
from keras_stream.cli.data import check_flags, open_data
from keras_stream.cli.output import emit
from keras_stream.cli.shard_data import Choices, ShardData, stored_parts
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.errors import DataError, warn
from keras_stream.packing import pack
from keras_stream.packing.records import check_not_split
from keras_stream.source import Reading


class _KeptImages(RecordSource):
    """Gives each image as the bytes of its file, once it has proved to decode."""

    def load(self, index: int, reading: Reading) -> Tree:
        values, example = super().load(index, reading), self.example(index)
        for name in self.readers:
            files = stored_parts(example, name)
            values[name] = np.array(files, object) if len(self.shape_of(name)) == 4 else files[0]
        return values


def _records(data: ShardData, options: argparse.Namespace) -> RecordSource:
    if data.faults and not options.x:
        raise DataError(
            f"{next(iter(data.faults.values()))} To pack only some, name them with --x."
        )
    for name in set(data.untyped) & set(data.chosen):
        warn(f"{name!r} has no stored dtype and stays bytes. To give it one, pass `--feature`.")
    selection = data.selection(data.chosen)
    if options.size:
        return RecordSource(data.opened, selection, {**data.needed, "image_size": options.size})
    if data.images(data.chosen):
        return _KeptImages(data.opened, selection, {"color_mode": None})
    return RecordSource(data.opened, selection, {})


def run(options: argparse.Namespace) -> int:
    check_not_split(options.source)
    data = open_data(options.source, options, tolerant=options.skip_bad)
    check_flags(options, [data])
    source: Any = data
    size, class_names = options.size, None
    if isinstance(data, ShardData):  # Any of its features may have names, not only a label.
        source, size = _records(data, options), None
        class_names = {n: it for n, it in data.opened.class_names.items() if n in data.chosen}
    paths = pack(
        source,
        options.dest,
        None if options.compression == "none" else options.compression,
        image_size=size,
        num_shards=options.shards,
        shuffle=not options.no_shuffle,
        seed=options.seed,
        on_error="skip" if options.skip_bad else "raise",
        workers=options.workers,
        prefix=options.prefix,
        class_names=class_names,
        overwrite=options.overwrite,
    )
    # Reading the result back proves it, and leaves its index ready for the first epoch.
    names = f"{glob.escape(options.prefix)}-{'[0-9]' * 5}-of-*"
    alone = len(os.listdir(options.dest)) == len(paths)
    path = options.dest if alone else os.path.join(glob.escape(options.dest), names)
    written = ShardData(path, Choices(), options.workers, tolerant=False)
    total = len(source if isinstance(data, ShardData) else data.paths)
    count, stored = written.evidence.records, sum(map(os.path.getsize, paths))
    report = {"paths": paths, "samples": count, "skipped": total - count, "bytes": stored}
    report["python"] = written.python()
    summary = (
        f"Wrote {counted(count, 'record')} to {counted(len(paths), 'shard')} in {options.dest}, "
        f"{in_bytes(stored)}" + f"; left out {total - count:,}" * (count < total)
    )
    emit(options, report, [summary, f"seq = {report['python']}"])
    return 0
