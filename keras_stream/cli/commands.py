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
from keras_stream.cli.dataset import check_flags, open_dataset, open_one, open_shards
from keras_stream.cli.output import emit, table
from keras_stream.errors import DataError, Fix, MissingFileError, warn
from keras_stream.loader.loader import Loader
from keras_stream.loader.options import Options
from keras_stream.packing.records import check_not_split
from keras_stream.preview import DEFAULT_COUNT, draw


def pack(options: argparse.Namespace) -> None:
    check_not_split(options.source)
    dataset = open_dataset(options.source, options, tolerant=options.skip_bad)
    check_flags(options, [dataset])
    if not options.x and (fault := next(iter(dataset.faults.values()), None)):
        others = [fix for fix in fault.fixes if fix.argument != "x"]
        raise DataError(fault.problem, Fix("x", purpose="to pack only some features"), *others)
    for name in dataset.untyped:
        if not options.x or name in (*options.x, *options.y):
            warn(f"{name!r} has no stored dtype and stays bytes. To give it one, pass `--feature`.")
    paths = packing.pack(
        dataset,
        options.dest,
        None if options.compression == "none" else options.compression,
        image_size=options.size,
        num_shards=options.shards,
        shuffle=not options.no_shuffle,
        seed=options.seed,
        on_error="skip" if options.skip_bad else "raise",
        workers=options.workers,
        prefix=options.prefix,
        overwrite=options.overwrite,
    )
    # Reading the result back proves it, and leaves its index ready for the first epoch.
    names = f"{glob.escape(options.prefix)}-{'[0-9]' * 5}-of-*"
    alone = len(os.listdir(options.dest)) == len(paths)
    path = options.dest if alone else os.path.join(glob.escape(options.dest), names)
    written = open_shards(path, options.workers, tolerant=False)
    count, size = len(written), sum(map(os.path.getsize, paths))
    skipped = len(dataset) - count
    report = {"paths": paths, "samples": count, "skipped": skipped, "bytes": size}
    report["python"] = written.python()
    summary = (
        f"Wrote {counted(count, 'record')} to {counted(len(paths), 'shard')} in {options.dest}, "
        f"{in_bytes(size)}" + f"; left out {skipped:,}" * bool(skipped)
    )
    emit(options, report, [summary, f"seq = {report['python']}"])


def preview(options: argparse.Namespace) -> None:
    source = open_one(options).source(options.size)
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
        caches, verb = [it for it in list_caches(folder) if options.matching in it.data], "Found"
    total = sum(cache.size for cache in caches)
    report = {"folder": folder, "caches": list(map(dataclasses.asdict, caches)), "bytes": total}
    summary = f"{verb} {counted(len(caches), 'cache')} in {folder}, {in_bytes(total)}"
    emit(options, report, [*table((in_bytes(it.size), it.data) for it in caches), summary])
