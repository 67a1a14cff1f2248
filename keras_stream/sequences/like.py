"""Gives other data the options of a sequence."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from keras_stream._util.trees import Array
from keras_stream.loader.loader import Loader
from keras_stream.sequences.hosts import find_hosts
from keras_stream.source import Source


def loader_like(original: Loader, source: Source, columns: Callable[[Any], Array] | None) -> Loader:
    """An ordered loader of `source`, with the options of `original`."""
    options = original.options.ordered()
    if isinstance(options.pad_value, Mapping):
        absent = _part_names(original.source) - _part_names(source)
        kept = {name: value for name, value in options.pad_value.items() if name not in absent}
        options = dataclasses.replace(options, pad_value=kept)
    loader = Loader(source, options, find_hosts, columns=columns)
    loader.shuffles_in_training = original.shuffles_in_training
    return loader.view(ordered=True)


def _part_names(source: Source) -> set[object]:
    return {name for path, part in source.parts.items() for name in (*path, part.name)}
