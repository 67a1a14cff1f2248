"""Tells the labels of a batch from the padding around them."""

from collections.abc import Sequence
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
    left: bool = False
    """True if the first axis was padded in front."""

    def real_positions(self, labels: Array) -> Array | None:
        """True for what is no padding, or `None` if a function has left no way to tell.

        The mask lacks the axes after the last one that was padded.
        """
        if self.left and labels.ndim > 1:
            real = self._replace(left=False).real_positions(labels[:, ::-1])
            return None if real is None else real[:, ::-1]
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
        """True for what is no padding, in rows that a function has cut or moved."""
        if labels.ndim < 2 or len(labels) != len(self.sizes):
            return None
        most_padding = self.shape[0] - self.sizes[:, :1]
        from_edge = np.arange(labels.shape[1])[:: 1 if self.left else -1]
        return before_tail(labels, self.fill, self.left) | (from_edge >= most_padding)


class PaddedAxis(NamedTuple):
    """Where one part of each batch has its padding, and what that is."""

    axis: int
    fill: Any
    """One value, or the values of one step."""
    left: bool = False

    @classmethod
    def seen_in(cls, batches: Sequence[Array], axis: int, left: bool) -> "PaddedAxis | None":
        """The padding, if over a third of the rows have one and the same step twice at the edge."""
        if any(batch.shape[axis] < 2 for batch in batches):
            return None
        edges = [batch.take([0, 1] if left else [-1, -2], axis) for batch in batches]
        outer, inner = np.moveaxis(np.concatenate(edges), axis, 0)
        repeated = outer[(outer == inner).reshape(len(outer), -1).all(axis=1)]
        if not repeated.size:
            return None
        steps, counts = np.unique(repeated, axis=0, return_counts=True)
        return cls(axis, steps[counts.argmax()], left) if 3 * counts.max() > len(outer) else None

    def is_in(self, batch: Array) -> bool:
        """True if a row of the batch ends in padding. The longest does so only by chance."""
        edge = batch.take(0 if self.left else -1, self.axis)
        is_filled = (edge == self.fill).reshape(len(batch), -1).all(axis=1)
        return len(batch) > 1 and bool(is_filled.any())

    def counts(self, batch: Array) -> Array:
        """For each row, the number of steps at its edge that look like padding."""
        steps = np.moveaxis(batch, self.axis, 1)
        return np.asarray((~before_tail(steps, self.fill, self.left)).sum(axis=1))

    def to(self, length: int, batch: Array) -> Array:
        """A copy of the batch that is padded to `length`."""
        shape = list(batch.shape)
        shape[self.axis] = length
        longer = np.empty(shape, batch.dtype)
        old, new = batch, longer
        if self.axis != 1:
            old, new = np.moveaxis(batch, self.axis, 1), np.moveaxis(longer, self.axis, 1)
        if self.left:
            old, new = old[:, ::-1], new[:, ::-1]
        new[:, : old.shape[1]] = old
        new[:, old.shape[1] :] = self.fill
        return longer


def before_tail(labels: Array, fill: Any, left: bool = False) -> Array:
    """True for each step of each row, but for the run of `fill` at its end, or on the `left`."""
    if left:
        return before_tail(labels[:, ::-1], fill)[:, ::-1]
    differs = (labels != fill).reshape(*labels.shape[:2], -1).any(axis=2)
    return np.logical_or.accumulate(differs[:, ::-1], axis=1)[:, ::-1]


def recognised_padding(labels: Array, fill: Any, left: bool = False) -> Padding | None:
    """The padding of a whole batch by its value, or `None` if labels may have that value too."""
    if labels.dtype.kind != "i" or fill >= 0:
        return None
    real = before_tail(labels, fill, left)
    if (labels[real] == fill).any():
        return None
    sizes = np.tile(labels.shape[1:], (len(labels), 1))
    sizes[:, 0] = real.sum(axis=1)
    return Padding(sizes, labels.shape[1:], fill, left)
