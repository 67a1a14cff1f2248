"""Rows that differ in length: how long each is, and the padded batch that they make."""

import contextlib
from typing import Any

import numpy as np

from keras_stream._util.trees import (
    Array,
    TreePath,
    pad_and_stack,
)
from keras_stream.columns.fields import Batched, Field
from keras_stream.columns.media_fields import Media
from keras_stream.columns.rows import Ragged, Store
from keras_stream.errors import BAD_FILE
from keras_stream.source import Allocate

Lists = Ragged | list[Array]


def lengths_of(rows: Array | Lists) -> Array | list[int]:
    return rows.lengths if isinstance(rows, Ragged) else list(map(len, rows))


def dtype_of(rows: Lists) -> np.dtype[Any]:
    return (rows.values if isinstance(rows, Ragged) else rows[0]).dtype


def padded(rows: Lists, fill: Any, left: bool, least: int, allocate: Allocate) -> Array:
    if dtype_of(rows).hasobject:  # Objects cannot lie in shared memory.
        allocate = np.empty
    if isinstance(rows, Ragged):
        return rows.padded(fill, allocate, left, least)
    shape = (max(least, *map(len, rows)), *rows[0].shape[1:])
    return pad_and_stack(rows, shape, fill, allocate, left=left)


def read_lengths(store: Store, path: TreePath, field: Field, indices: Array) -> Array:
    """The length of the part at `path` in these rows. Those of bad rows are masked."""
    lengths: Array = np.ma.masked_all(len(indices), np.int64)
    if isinstance(field, Media):
        for place, index in enumerate(indices.tolist()):
            with contextlib.suppress(*BAD_FILE):
                lengths[place] = field.length(store.row(index))
        return lengths
    assert isinstance(field, Batched)
    rows = store.pick_good(indices, field.columns)
    if rows.indices.size:
        values = field.batch(rows)
        own = values[path[-1]] if isinstance(values, dict) else values
        lengths[np.isin(indices, rows.indices)] = lengths_of(own)
    return lengths
