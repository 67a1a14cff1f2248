"""Tells the labels of a batch from the padding around them."""

from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array


class Padding(NamedTuple):
    """How one part of a batch was padded."""

    sizes: Array
    """The shape that each sample had, as one row for each."""
    shape: tuple[int, ...]
    """The shape that they were padded to."""
    fill: Any

    def real_positions(self, labels: Array) -> Array | None:
        """True for what is no padding, or `None` if a function has left no way to tell.

        The mask lacks the axes after the last one that was padded.
        """
        padded_axes = np.flatnonzero((self.sizes != self.shape).any(axis=0))
        if not len(padded_axes) or len(labels) != len(self.sizes):
            return None
        rank = int(padded_axes[-1]) + 1
        if labels.shape[1 : rank + 1] == self.shape[:rank]:
            real = np.ones(labels.shape[: rank + 1], bool)
            for axis, places in enumerate(np.indices(self.shape[:rank], sparse=True)):
                real &= places < self.sizes[:, axis].reshape(-1, *[1] * rank)
            return real
        return self.before_tail(labels) if rank == 1 else None

    def before_tail(self, labels: Array) -> Array | None:
        """For rows that a function has cut or moved. What is left of the padding is last."""
        if labels.ndim < 2 or len(labels) != len(self.sizes):
            return None
        most = self.shape[0] - self.sizes[:, :1]
        return before_tail(labels, self.fill) | (np.arange(labels.shape[1])[::-1] >= most)


def before_tail(labels: Array, fill: Any) -> Array:
    """True for each step of each row that comes before its last run of `fill`."""
    differs = (labels != fill).reshape(*labels.shape[:2], -1).any(axis=2)
    return np.logical_or.accumulate(differs[:, ::-1], axis=1)[:, ::-1]


def recognised(labels: Array, fill: Any) -> Padding | None:
    """The padding of a whole batch by its value, or `None` if labels may have that value too."""
    if labels.dtype.kind != "i" or fill >= 0:
        return None
    real = before_tail(labels, fill)
    if (labels[real] == fill).any():
        return None
    sizes = np.tile(labels.shape[1:], (len(labels), 1))
    sizes[:, 0] = real.sum(axis=1)
    return Padding(sizes, labels.shape[1:], fill)
