"""The labels of many rows, for splitting, balancing and counting."""

import math
from collections.abc import Iterator
from typing import TypeGuard

import numpy as np

from keras_stream._util.trees import Array, Tree, in_blocks, leaves, map_leaves
from keras_stream.columns.fields import Field, Numbers, Texts
from keras_stream.columns.rows import Store
from keras_stream.source import classes_of

_BLOCK_VALUES = 1 << 18
_MOST_SURVEYED_VALUES = 1 << 26


def is_listable(field: Field | None) -> TypeGuard[Numbers]:
    """True for labels that are a number, or a row of a fixed length, for each sample."""
    return isinstance(field, Numbers) and len(field.shape) < 2 and None not in field.shape


def width_of(field: Numbers) -> int:
    return math.prod(size or 0 for size in field.shape)


def fit_in_memory(store: Store, field: Field | None) -> bool:
    """True for single numbers, and for rows of classes that are few enough to hold for all rows."""
    if not is_listable(field):
        return False
    width = width_of(field)
    return width == 1 or (bool(field.class_names) and len(store) * width <= _MOST_SURVEYED_VALUES)


def read_labels(store: Store, field: Numbers, indices: Array) -> Array:
    """The labels of these rows, in which those of bad rows are masked."""
    rows = store.pick_good(indices, field.columns)
    if len(rows.indices) == len(indices):
        return np.array(field.labels(rows))
    shape = (len(indices), *(size or 0 for size in field.shape))
    labels: Array = np.ma.masked_all(shape, field.dtype)
    if rows.indices.size:
        good = field.labels(rows)
        labels = labels.astype(good.dtype)
        labels[np.isin(indices, rows.indices)] = good
    return labels


def _blocks(store: Store, field: Numbers) -> Iterator[Array]:
    size = max(1, _BLOCK_VALUES // max(1, width_of(field)))
    for indices in in_blocks(range(len(store)), size):
        yield read_labels(store, field, indices)


def all_labels(store: Store, y: Tree) -> Tree:
    """An array with the labels of all rows, or a dict of those outputs that have such."""

    def of_output(field: Field) -> Array | None:
        if not is_listable(field):
            return None
        labels = np.ma.concatenate(list(_blocks(store, field)))
        return labels if np.ma.is_masked(labels) else np.asarray(labels)

    labels = map_leaves(of_output, y)
    if isinstance(labels, dict):
        return {name: own for name, own in labels.items() if isinstance(own, np.ndarray)} or None
    return labels


def all_classes(store: Store, y: Tree) -> Array | None:
    """The class of each row. Labels may be as large as the inputs, so they are read in blocks."""
    fields = leaves(y)
    if len(fields) > 1:
        fields = [field for field in fields if field.class_names]
    if len(fields) != 1 or not is_listable(fields[0]):
        return None
    blocks = []
    for block in map(classes_of, _blocks(store, fields[0])):
        if block is None:
            return None
        blocks.append(block)
    return np.concatenate(blocks)


def texts_as_classes(store: Store, field: Texts) -> Array | None:
    """The text of each row, unless most are unique."""
    texts = np.full(len(store), "", object)
    for indices in in_blocks(range(len(store)), _BLOCK_VALUES):
        rows = store.pick_good(indices, field.columns)
        texts[rows.indices] = field.values(rows)
    return texts.astype(str) if 2 * len(set(texts)) <= len(texts) else None
