"""Stacks arrays of different shapes."""

from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.source import Allocate


def usual_pad_value(dtype: np.dtype[Any], is_label: bool) -> Any:
    if dtype.kind == "O":
        return ""
    return -1 if is_label and dtype.kind == "i" else 0  # In labels, 0 is a class.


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
