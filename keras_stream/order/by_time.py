"""Divides windows that overlap by time, so that training sees no target of validation."""

from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order.splits import validation_size
from keras_stream.overlapping import Overlapping

_TOO_FEW = "Use shorter windows, a smaller share for validation, or more rows."


def _times(source: Overlapping, indices: Array) -> tuple[Array, Array]:
    """The time of each window's first target, and that of its last row or target."""
    last = source.rows_spanned(indices)[1]
    return source.time_of(source.first_target_rows(indices)), source.time_of(last)


def split(source: Overlapping, indices: Array, fraction: float, gap: int) -> tuple[Array, Array]:
    """The windows for training, and the latest ones for validation.

    Training ends before the first target of validation, and `gap` more windows earlier.
    """
    first = source.time_of(source.first_target_rows(indices))
    cut = np.sort(first)[-validation_size(len(indices), fraction)]
    return split_at(source, indices, cut, gap)


def split_at(source: Overlapping, indices: Array, cut: Any, gap: int) -> tuple[Array, Array]:
    """The windows that end before a moment, but for `gap` of them, and those that follow it."""
    first, last = _times(source, indices)
    if not (first >= cut).any():
        raise ArgumentError(
            f"No window has all its targets at or after {cut}. Pass an `at` of {first.max()} or "
            "earlier."
        )
    training = np.flatnonzero(last < cut)
    if gap:
        latest_first = np.argsort(last[training], kind="stable")[::-1]
        training = np.sort(training[latest_first[gap:]])
    if not training.size:
        raise ArgumentError(f"No window ends before those for validation begin. {_TOO_FEW}")
    return indices[training], indices[first >= cut]


def folds(source: Overlapping, indices: Array, count: int) -> list[tuple[Array, Array]]:
    """The windows for training and for validation in each fold.

    Of `count + 1` stretches of time, each but the first validates, and all before it train.
    """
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


def check_apart(source: Overlapping, indices: Array, sides: Array) -> None:
    """Refuse a split in which windows on two sides share rows. `sides` has each one's side."""
    first, last = source.rows_spanned(indices)
    order = first.argsort()
    first, last, sides = first[order], last[order], sides[order]
    overlaps_next = first[1:] <= last[:-1]
    if (overlaps_next & (sides[1:] != sides[:-1])).any():
        raise ArgumentError(
            "With these `groups`, windows that share rows would be on both sides. Group by "
            "series, or leave `groups` out to split by time."
        )
