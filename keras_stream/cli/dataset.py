"""Opens what a PATH argument names."""

import argparse
import contextlib
import dataclasses
import functools
import io
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.data.datasets import detect
from keras_stream.data.datasets.base import Dataset
from keras_stream.data.datasets.sources import open_tokens, open_windows
from keras_stream.data.tables.dataset import TABLE, kind_of
from keras_stream.data.text.token_files import TOKEN_FILES
from keras_stream.data.tfrecord.dataset import ShardDataset
from keras_stream.errors import ArgumentError, DataError, MissingFileError, warn
from keras_stream.storage.split_search import SplitSearch
from keras_stream.workers.supervisor import index_in_parallel

_FLAGS_FOR = {
    "a table": ("path_column", "label_column", "directory"),
    "shards": ("x", "y", "mask", "feature", "default"),
    "rows": ("x", "y", "mask", "default", "directory"),
    "boxes": ("directory",),
    "tokens": ("sequence_length", "dtype"),
    "windows": ("sequence_length", "x", "y", "series", "times"),
}


def open_dataset(path: str, options: argparse.Namespace, tolerant: bool = True) -> Dataset:
    """With `tolerant`, damaged or missing samples fail only when they are read."""
    length = options.sequence_length
    if options.dtype or (length and path.lower().endswith(".bin")):
        if not (length and options.dtype):
            raise ArgumentError(
                "Tokens are read in windows, and their type is never guessed. Pass both "
                "`--sequence-length` and `--dtype`."
            )
        return open_tokens(path, length, options.dtype)
    if length:
        beside = {"series": options.series, "times": options.times}
        return open_windows(path, length, options.x, options.y, **beside)
    if options.path_column is not None and (
        path.lower().removesuffix(".gz").endswith(".txt") or kind_of(path) == TABLE
    ):
        columns = (options.path_column, options.label_column, options.directory)
        return detect.open_table(path, *columns, tolerant)
    if path.lower().removesuffix(".gz").endswith(".txt") or (
        options.label_column and kind_of(path)
    ):
        raise ArgumentError(
            f"{path!r} is a table here. Name its column of files with `--path-column NAME`, and "
            "its labels with `--label-column NAME`."
            + " Plain text needs a tokenizer: read it with `ks.TokenSequence`."
            * (not options.label_column)
        )
    if rows := detect.open_rows(path, **{it: getattr(options, it) for it in _FLAGS_FOR["rows"]}):
        return rows
    # The progress bar is wanted, but "Found ..." would spoil the JSON.
    with contextlib.redirect_stdout(io.StringIO()):
        found = detect.open_folder(path, tolerant, True, images=options.directory)
    found = found or detect.open_pattern(path)
    flags = {name: getattr(options, name) for name in _FLAGS_FOR["shards"]}
    try:
        return found or open_shards(path, options.workers, tolerant, **flags)
    except DataError as error:
        if path.lower().endswith(".bin"):
            raise DataError(
                f"{error.problem} If it holds tokens, pass `--sequence-length` and `--dtype`."
            ) from None
        raise


def splits_of(path: str, options: argparse.Namespace) -> list[str]:
    """The path of each split in `path`, the one for training first, if it holds such."""
    if not options.dtype:
        return detect.find_splits(path)
    search = dataclasses.replace(SplitSearch.of_samples(path, TOKEN_FILES, None), takes_files=True)
    with contextlib.suppress(MissingFileError, ArgumentError):  # Opening it will tell of that.
        places = list(search.places().values())
        return places if len(places) > 1 and all(isinstance(own, str) for own in places) else []
    return []


def tell_of_splits(path: str, splits: list[str], what_follows: str) -> None:
    names = [getattr(split, "split_name", split) for split in splits]
    warn(f"The parts of {path!r} are splits, not classes: {some_of(names)}. {what_follows}")


def open_one(options: argparse.Namespace) -> Dataset:
    """Open PATH, or its training split."""
    path = options.path
    if splits := splits_of(path, options):
        tell_of_splits(path, splits, "This is about the first only.")
        path = splits[0]
    dataset = open_dataset(path, options)
    check_flags(options, [dataset])
    if getattr(options, "size", None) and not dataset.image_size(options.size):
        raise ArgumentError(
            f"--size resizes encoded images, but the {dataset.kind} in {path!r} have none. "
            "Leave it out."
        )
    return dataset


def check_flags(options: argparse.Namespace, datasets: list[Dataset]) -> None:
    """Each flag must apply to one of the sets."""
    used = {name for it in datasets for name in _FLAGS_FOR.get(it.layout, ())}
    for layout, names in _FLAGS_FOR.items():
        idle = [name for name in names if getattr(options, name) and name not in used]
        if given := [f"--{name.replace('_', '-')}" for name in idle]:
            raise ArgumentError(
                f"Leave out {', '.join(given)}: that is for {layout}, but {datasets[0].path!r} "
                f"is read as {datasets[0].layout}."
            )


def open_shards(path: str, workers: int | str, tolerant: bool, **flags: Any) -> ShardDataset:
    run = functools.partial(index_in_parallel, workers=workers)
    return ShardDataset(path, run, tolerant, **flags)
