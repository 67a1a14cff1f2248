"""Opens whatever a PATH argument names."""

import argparse
import contextlib
import io

from keras_stream.cli.file_data import FileData
from keras_stream.cli.shard_data import ShardData
from keras_stream.errors import ArgumentError
from keras_stream.sources.detect import open_folder, open_table

Data = FileData | ShardData


def open_data(path: str, options: argparse.Namespace, tolerant: bool = True) -> Data:
    """With `tolerant`, damaged shards open, and their bad records fail when they are read."""
    if path.lower().endswith((".csv", ".tsv")):
        if options.path_column is None:
            raise ArgumentError(
                f"{path!r} is a table. Name its column of files with `--path-column NAME`, and "
                "its labels with `--label-column NAME`."
            )
        columns = (options.path_column, options.label_column, options.directory)
        files = open_table(path, *columns)
        return FileData(files.kind, files.paths, files.labels, path, columns)
    # The progress bar is wanted, but "Found ..." would spoil the JSON.
    with contextlib.redirect_stdout(io.StringIO()):
        found = open_folder(path, verbose=True)
    if found is None:
        return ShardData(path, options, tolerant)
    if options.x or options.y or options.feature or options.mask or options.default:
        raise ArgumentError(
            f"--x, --y, --mask, --feature and --default are for shards, but {path!r} is a "
            f"folder of {found.kind}. Leave them out."
        )
    return FileData(found.kind, found.paths, found.labels, path)
