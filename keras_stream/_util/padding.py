"""Stacks arrays of different shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array, Path, spell_path
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.source import Allocate, Part


def pad_value_for(options: Sequence[Any], path: Path, part: Part, dtype: np.dtype[Any]) -> Any:
    """What pads this part: the user's choice by name, the source's, the user's for all, or ours."""
    names = [*path[:0:-1], part.name, spell_path(path[:1])]
    by_name = [it.get(name) for it in options if isinstance(it, Mapping) for name in names]
    for_all = [it for it in options if not isinstance(it, Mapping) and path[0] != 2]  # Not weights.
    for value in (*by_name, part.pad_value, *for_all, part.usual_pad_value):
        if value is not None and isinstance(value, str | bytes) == dtype.hasobject:
            try:
                return value if dtype.hasobject else convert(np.asarray(value), dtype, True)[()]
            except DataError as error:
                raise ArgumentError(
                    f"{spell_path(path)} cannot be padded: {error}.",
                    Fix("pad_value", '{"x": ..., "y": ...}', "to choose a value for each part"),
                ) from None
    if dtype.hasobject:
        return ""
    return -1 if path[0] == 1 and dtype.kind == "i" else 0  # In labels, 0 is a class.


def pad_and_stack(
    rows: list[Array], shape: tuple[int, ...], fill: Any, allocate: Allocate = np.empty
) -> Array:
    stacked = allocate((len(rows), *shape), rows[0].dtype)
    for at, row in enumerate(rows):
        if row.shape == shape:
            stacked[at, ...] = row
        elif row.shape[1:] == shape[1:]:
            stacked[at, : len(row)] = row
            stacked[at, len(row) :] = fill
        else:
            stacked[at] = fill
            stacked[at][tuple(slice(size) for size in row.shape)] = row
    return stacked
