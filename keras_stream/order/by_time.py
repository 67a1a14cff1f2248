"""Divides windows that overlap by time, so that training sees no target of validation."""

from typing import Protocol, runtime_checkable

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order.splits import validation_size

_TOO_FEW = "Use shorter windows, a smaller share for validation, or more rows."


@runtime_checkable
class Windows(Protocol):
    """An `Overlapping` source that knows which of its rows are targets."""

    def rows_spanned(self, indices: Array) -> tuple[Array, Array]: ...

    def time_of(self, rows: Array) -> Array: ...

    def first_target_rows(self, indices: Array) -> Array: ...


def _times(source: Windows, indices: Array) -> tuple[Array, Array]:
    """The time of each window's first target, and that of its last row or target."""
    last = source.rows_spanned(indices)[1]
    return source.time_of(source.first_target_rows(indices)), source.time_of(last)


def split(source: Windows, indices: Array, fraction: float, gap: int) -> tuple[Array, Array]:
    """The latest windows validate. Those that end before the first of their targets train."""
    first, last = _times(source, indices)
    cut = np.sort(first)[-validation_size(len(indices), fraction)]
    training = np.flatnonzero(last < cut)
    latest_first = np.argsort(last[training], kind="stable")[::-1]
    if not (training := np.sort(training[latest_first[gap:]])).size:
        raise ArgumentError(f"No window ends before those for validation begin. {_TOO_FEW}")
    return indices[training], indices[first >= cut]


def folds(source: Windows, indices: Array, count: int) -> list[tuple[Array, Array]]:
    """Of `count + 1` stretches of time, each but the first validates against all before it."""
    too_few = ArgumentError(f"There are too few windows for {count} folds. {_TOO_FEW}")
    if count >= len(indices):
        raise too_few
    first, last = _times(source, indices)
    cuts = np.sort(first)[np.arange(1, count + 1) * len(indices) // (count + 1)]
    fold_of = cuts.searchsorted(first, "right") - 1
    pairs = [(indices[last < cut], indices[fold_of == fold]) for fold, cut in enumerate(cuts)]
    if not all(training.size and validation.size for training, validation in pairs):
        raise too_few
    return pairs


def check_apart(source: Windows, indices: Array, sides: Array) -> None:
    """`sides` has the side of each window."""
    first, last = source.rows_spanned(indices)
    order = first.argsort()
    if ((first[order][1:] <= last[order][:-1]) & (sides[order][1:] != sides[order][:-1])).any():
        raise ArgumentError(
            "With these `groups`, windows that share rows would be on both sides. Group by "
            "series, or leave `groups` out to split by time."
        )
