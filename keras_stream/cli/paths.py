"""Finds what a PATH argument holds, by the flags that were given with it."""

import argparse
import dataclasses
from collections.abc import Sequence

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, warn
from keras_stream.sources.detect import detect
from keras_stream.sources.detect.call import RunOptions
from keras_stream.sources.detect.found import Found, Hints, Layout
from keras_stream.sources.detect.layouts import find_splits, splits_found_by
from keras_stream.storage.split_names import SplitOfClasses

_HINTS = [field.name for field in dataclasses.fields(Hints)]
_HINTS_FOR = {
    Layout.TABLE_OF_FILES: ("path_column", "label_column", "label_mode", "directory"),
    Layout.SHARDS: ("x", "y", "label_mode", "mask", "feature", "default"),
    Layout.ROWS: ("x", "y", "label_mode", "mask", "default", "directory"),
    Layout.STORE: ("x", "y"),
    Layout.BOXES: ("directory",),
    Layout.TOKENS: ("sequence_length", "dtype"),
    Layout.WINDOWS: ("sequence_length", "x", "y", "label_mode", "series", "times", "max_gap"),
}


def _hints_of(options: argparse.Namespace) -> Hints:
    flags = {name: getattr(options, name) for name in _HINTS}
    return Hints(**{name: value for name, value in flags.items() if value != []})


def find(path: str, options: argparse.Namespace, tolerant: bool = True) -> Found:
    """What a path holds. With `tolerant`, bad samples fail only when they are read."""
    running = RunOptions(tolerant, options.workers, keywords=dict(options.option))
    return detect(path, _hints_of(options), running)


def splits_of(path: str, options: argparse.Namespace, what_follows: str) -> list[str]:
    """The path of each split in `path`, the one for training first, or else `path` alone."""
    splits = splits_found_by("TokenSequence", path) if options.dtype else find_splits(path)
    if not splits:
        return [path]
    names = [split.split_name if isinstance(split, SplitOfClasses) else split for split in splits]
    warn(f"The parts of {path!r} are splits, not classes: {some_of(names)}. {what_follows}")
    return splits


def find_one(options: argparse.Namespace) -> Found:
    """What PATH holds, or its training split."""
    path = splits_of(options.path, options, "This is about the first only.")[0]
    found = find(path, options)
    check_flags(options, [found])
    if getattr(options, "size", None) and not found.has_images:
        raise ArgumentError(f"--size resizes encoded images, but {path!r} has none. Leave it out.")
    return found


def check_flags(options: argparse.Namespace, sets: Sequence[Found]) -> None:
    """Refuse a flag that applies to none of the sets."""
    calls = [found.whole.call for found in sets]
    for name, value in dict(options.option).items():
        if all((name, value) not in call.keywords.items() for call in calls):
            raise ArgumentError(
                f"Leave out `--option {name}`: it does not apply to {sets[0].path!r}, which is "
                f"read with {calls[0].name}."
            )
    used = {name for found in sets for name in _HINTS_FOR.get(found.layout, ())}
    for layout, names in _HINTS_FOR.items():
        idle = [name for name in names if getattr(options, name) and name not in used]
        if flags := [f"--{name.replace('_', '-')}" for name in idle]:
            raise ArgumentError(
                f"Leave out {', '.join(flags)}: that is for {layout.value}, but {sets[0].path!r} "
                f"is read as {sets[0].layout.value}."
            )
