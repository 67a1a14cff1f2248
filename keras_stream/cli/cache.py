"""`keras-stream cache`: lists or clears the caches."""

import argparse
import dataclasses
import os

from keras_stream._util.checks import counted, in_bytes
from keras_stream._util.files import user_cache_folder
from keras_stream.caches import clear_caches, list_caches
from keras_stream.cli.output import emit, table
from keras_stream.errors import MissingFileError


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
