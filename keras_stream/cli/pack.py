"""`keras-stream pack`: writes shuffled, typed shards, and opens them once."""

import argparse
import glob
import os

from keras_stream import packing
from keras_stream._util.checks import counted, in_bytes
from keras_stream.cli.flags import flag_with
from keras_stream.cli.output import emit
from keras_stream.cli.paths import check_flags, find
from keras_stream.errors import DataError, Fix, warn
from keras_stream.packing.records import check_not_split
from keras_stream.sources.detect.call import OpenCall, RunOptions
from keras_stream.sources.detect.found import Found, Hints, Layout
from keras_stream.sources.detect.shards import detect_shards


def pack(options: argparse.Namespace) -> None:
    check_not_split(options.source)
    found = find(options.source, options, tolerant=options.skip_bad)
    check_flags(options, [found])
    if found.faults and not options.x:
        fault = next(iter(found.faults.values()))
        others = [fix for fix in fault.fixes if fix.argument != "x"]
        raise DataError(fault.problem, Fix("x", purpose="to pack only some features"), *others)
    for name in found.untyped:
        if not options.x or name in (*options.x, *options.y):
            flag = flag_with("--feature", name)
            warn(f"{name!r} has no stored dtype and stays bytes. To give it one, pass `{flag}`.")
    paths = packing.pack(
        found,
        options.dest,
        None if options.compression == "none" else options.compression,
        image_size=options.size,
        sampling_rate=options.sampling_rate,
        mono=options.mono,
        num_shards=options.shards,
        shuffle=not options.no_shuffle,
        seed=options.seed,
        on_error="skip" if options.skip_bad else "raise",
        workers=options.workers,
        prefix=options.prefix,
        overwrite=options.overwrite,
    )
    written = _read_back(options, found, len(paths))
    count, size = len(written.source), sum(map(os.path.getsize, paths))
    skipped = len(found.whole.source) - count
    python = written.call.python()
    report = {"paths": paths, "samples": count, "skipped": skipped, "bytes": size, "python": python}
    summary = (
        f"Wrote {counted(count, 'record')} to {counted(len(paths), 'shard')} in {options.dest}, "
        f"{in_bytes(size)}"
    )
    if skipped:
        summary += f"; left out {skipped:,}"
    emit(options, report, [summary, f"seq = {python}"])


def _read_back(options: argparse.Namespace, found: Found, shard_count: int) -> OpenCall:
    """Open the new shards. That proves them, and leaves their index ready for the first epoch."""
    path = options.dest
    if len(os.listdir(path)) != shard_count:
        names = f"{glob.escape(options.prefix)}-{'[0-9]' * 5}-of-*"
        path = os.path.join(glob.escape(path), names)
    hints = Hints()
    if found.layout is Layout.SHARDS and (options.y or options.label_mode):
        # Records are copied as they are stored, so their labels are made when they are read.
        hints = Hints(x=options.x or (), y=options.y or (), label_mode=options.label_mode)
    written = detect_shards(path, hints, RunOptions(tolerant=False, workers=options.workers))
    return written.open(written.usual_size)
