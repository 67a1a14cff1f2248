"""The commands that only hand their flags to the library: `pack`, `preview` and `cache`."""

import argparse
import contextlib
import dataclasses
import glob
import os

import numpy as np

from keras_stream import packing
from keras_stream._util.checks import counted, in_bytes
from keras_stream._util.files import user_cache_folder
from keras_stream.caches import clear_caches, list_caches
from keras_stream.cli.output import emit, flag_with, table
from keras_stream.cli.paths import check_flags, find, find_one
from keras_stream.errors import DataError, Fix, MissingFileError, warn
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.options import Options
from keras_stream.packing.records import check_not_split
from keras_stream.preview import DEFAULT_COUNT, draw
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


def preview(options: argparse.Namespace) -> None:
    source = find_one(options).open(options.size).source
    count = min(options.count or DEFAULT_COUNT, len(source))
    chosen = np.sort(np.random.default_rng(options.seed).choice(len(source), count, replace=False))
    with contextlib.closing(Loader(source, Options(workers=0, on_error="skip"))) as loader:
        sheet = draw(loader, chosen, count, options.columns)
    sheet.save(options.output)
    report = {"output": options.output, "keys": sheet.keys, "labels": sheet.labels}
    emit(options, report, [f"Drew {counted(count, 'sample')} in {options.output}"])


def cache(options: argparse.Namespace) -> None:
    if options.folder is not None and not os.path.isdir(os.path.expanduser(options.folder)):
        raise MissingFileError(
            f"There is no folder {options.folder!r}. Pass the one that was given as `cache=`, or "
            "leave `--folder` out for the user's cache folder."
        )
    folder = options.folder or str(user_cache_folder())
    if options.action == "clear":
        caches, verb = clear_caches(folder, options.matching), "Cleared"
    else:
        matching = (cache for cache in list_caches(folder) if options.matching in cache.data)
        caches, verb = list(matching), "Found"
    total = sum(cache.size for cache in caches)
    report = {"folder": folder, "caches": list(map(dataclasses.asdict, caches)), "bytes": total}
    summary = f"{verb} {counted(len(caches), 'cache')} in {folder}, {in_bytes(total)}"
    rows = ((in_bytes(cache.size), cache.data) for cache in caches)
    emit(options, report, [*table(rows), summary])
