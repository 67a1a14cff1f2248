"""Finds how the steps of a model's output follow from those of its input, as after a stride."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array


class Stride(NamedTuple):
    """An input of `length` steps is the shortest that gives `size`.

    The output has `gain` more steps for `every` so many more of the input. Any chain of
    convolutions, poolings and spectrograms follows such a rule, whatever their padding.
    """

    length: int
    size: int
    every: int = 1
    gain: int = 0

    def sizes(self, lengths: Array | int) -> Array:
        """The steps of the output for inputs of these lengths."""
        sizes = self.size + (np.asarray(lengths) - self.length) // self.every * self.gain
        return np.asarray(np.maximum(0, sizes))


def find_stride(size_at: Callable[[int], int], longest: int) -> Stride | None:
    """The rule behind `size_at`, which gives 0 where the input is too short for the model.

    It asks for a few dozen lengths up to `longest`. `None` if they follow no such rule.
    """

    def shortest_with(size: int, at_most: int) -> int:
        return bisect.bisect_left(range(at_most), size, key=size_at)

    size = size_at(longest)
    if size_at(1) == size:
        return Stride(1, size)
    length = shortest_with(size, longest)
    if not (size and length and (smaller := size_at(length - 1))):
        return Stride(length, size)
    stride = Stride(length, size, length - shortest_with(smaller, length - 1), size - smaller)
    others = (longest // 3, longest // 2 + 1, longest * 5 // 7)
    if any(size_at(other) not in (0, stride.sizes(other)) for other in others):
        return None
    return stride
