"""Divides windows that overlap by time, so that no row is on both sides."""

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order.splits import validation_size
from keras_stream.source import Overlapping

_TOO_FEW = "Use shorter windows, a smaller share for validation, or more rows."


def _times(source: Overlapping, indices: Array) -> tuple[Array, Array]:
    first, last = source.rows_spanned(indices)
    return source.time_of(first), source.time_of(last)


def split(source: Overlapping, indices: Array, fraction: float, gap: int) -> tuple[Array, Array]:
    """The latest windows validate. Those that end before any of them begins train."""
    first, last = _times(source, indices)
    cut = np.sort(first)[-validation_size(len(indices), fraction)]
    training = np.flatnonzero(last < cut)
    latest_first = np.argsort(last[training], kind="stable")[::-1]
    if not (training := np.sort(training[latest_first[gap:]])).size:
        raise ArgumentError(f"No window ends before those for validation begin. {_TOO_FEW}")
    return indices[training], indices[first >= cut]


def folds(source: Overlapping, indices: Array, count: int) -> list[tuple[Array, Array]]:
    """Each stretch of time validates once, against the windows before and after it."""
    first, last = _times(source, indices)
    cuts = np.sort(first)[np.arange(min(count, len(indices) + 1)) * len(indices) // count]
    fold_of, pairs = cuts.searchsorted(first, "right") - 1, []
    for own in (fold_of == fold for fold in range(count)):
        apart = own.any() and (last < first[own].min()) | (first > last[own].max())
        if not np.any(apart):
            raise ArgumentError(f"There are too few windows for {count} folds. {_TOO_FEW}")
        pairs.append((indices[apart], indices[own]))
    return pairs


def check_apart(source: Overlapping, indices: Array, sides: Array) -> None:
    """`sides` has the side of each window."""
    first, last = source.rows_spanned(indices)
    order = first.argsort()
    if ((first[order][1:] <= last[order][:-1]) & (sides[order][1:] != sides[order][:-1])).any():
        raise ArgumentError(
            "With these `groups`, windows that share rows would be on both sides. Group by "
            "series, or leave `groups` out to split by time."
        )
