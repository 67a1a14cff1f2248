"""The order of a pass: a pure function of the seed and the pass's number."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.order import permutation
from keras_stream.order.permutation import Permutation, derive_key, scramble, shuffled_range

Samples: TypeAlias = range | Array
"""Sample numbers of a source. A range costs no memory."""


def take(samples: Samples, positions: Array) -> Array:
    if isinstance(samples, range):
        return np.asarray(positions * samples.step + samples.start)
    return np.asarray(samples[positions])


def as_array(samples: Samples) -> Array:
    if isinstance(samples, range):
        return np.arange(samples.start, samples.stop, samples.step)
    return samples


@dataclass(frozen=True)
class Buckets:
    """The length of every sample of a source, and the lengths that batches are padded to."""

    lengths: Array
    bounds: Array

    @classmethod
    def choose(cls, lengths: Array, buckets: int | Sequence[int]) -> "Buckets":
        """From a number of equally full buckets, or from their upper bounds."""
        lengths = np.ma.filled(lengths, 0)
        if isinstance(buckets, int):
            bounds = np.quantile(lengths, np.arange(1, buckets + 1) / buckets, method="higher")
        else:
            bounds = np.array([*buckets, max(*buckets, lengths.max())])
        return cls(lengths, np.unique(np.maximum(bounds, 1)))

    def of(self, indices: Array) -> Array:
        return np.searchsorted(self.bounds, self.lengths[indices])


class Sampler:
    """Says which of `size` samples stands at each place of a pass. This one keeps their order."""

    def draw(self, pass_number: int, places: Array) -> tuple[Array, Array | None]:
        """The samples' positions and, if any may repeat, how often each was drawn before."""
        return places, None


class Shuffled(Sampler):
    """Each sample once, in a new order each pass."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._passes: dict[int, tuple[Any, Array | None]] = {}

    def draw(self, pass_number: int, places: Array) -> tuple[Array, Array | None]:
        known = self._passes.get(pass_number)
        if known is None:
            known = self._whole_pass(pass_number)
            # Look-ahead spans two passes at most.
            self._passes = dict([*list(self._passes.items())[-1:], (pass_number, known)])
        order, repeats = known
        return order[places], None if repeats is None else repeats[places]

    def _whole_pass(self, number: int) -> tuple[Any, Array | None]:
        return Permutation(self._size, derive_key(self._seed, permutation.ORDER, number)), None


class Balanced(Shuffled):
    """Deals a pass out to the classes in turn; each cycles through shuffles of its own."""

    def __init__(self, classes: Array, seed: int) -> None:
        super().__init__(len(classes), seed)
        self._classes = classes

    @functools.cached_property
    def _members(self) -> list[Array]:
        by_class = np.argsort(self._classes, kind="stable")
        return np.split(by_class, np.flatnonzero(np.diff(self._classes[by_class])) + 1)

    def _whole_pass(self, number: int) -> tuple[Array, Array]:
        drawn, repeats, count = [], [], len(self._members)
        for turn, members in enumerate(self._members):
            first, last = (
                (n * self._size - turn + count - 1) // count for n in (number, number + 1)
            )
            key = derive_key(self._seed, permutation.CLASS_MEMBERS, turn)
            drawn.append(members[_cycle_evenly(len(members), key, first, last)])
            repeats.append(np.arange(first, last) // len(members) - first // len(members))
        order = super()._whole_pass(number)[0][np.arange(self._size)]
        return np.concatenate(drawn)[order], np.concatenate(repeats)[order]


class Bucketed(Shuffled):
    """Sorts the full batches of another order by bucket, then shuffles those batches."""

    def __init__(
        self, inner: Sampler, buckets: Array, used: int, steps: int, batch_size: int, seed: int
    ) -> None:
        super().__init__(used, seed)
        self._inner, self._buckets, self._batch_size = inner, buckets, batch_size
        self._full = min(steps, (used - steps) // (batch_size - 1)) if batch_size > 1 else steps

    def _whole_pass(self, number: int) -> tuple[Array, Array | None]:
        order, repeats = self._inner.draw(number, np.arange(self._size))
        count = self._full * self._batch_size
        by_bucket = np.argsort(self._buckets[order[:count]], kind="stable")
        turns = shuffled_range(self._full, derive_key(self._seed, permutation.BATCH_ORDER, number))
        grouped = by_bucket.reshape(self._full, self._batch_size)[turns].ravel()
        places = np.concatenate([grouped, np.arange(count, self._size)])
        return order[places], None if repeats is None else repeats[places]


def sampler_for(samples: Samples, shuffle: bool, classes: Array | None, seed: int) -> Sampler:
    """With the source's `classes`, the order is balanced."""
    if not shuffle:
        return Sampler()
    if classes is None:
        return Shuffled(len(samples), seed)
    return Balanced(classes[as_array(samples)], seed)


def _cycle_evenly(size: int, key: int, first: int, last: int) -> Array:
    """Items `first` to `last` of an endless run of fresh shuffles of `range(size)`."""
    start, stop = first // size * size, -(-last // size) * size
    rounds = np.argsort(scramble(np.arange(start, stop), key).reshape(-1, size), axis=1)
    return rounds.ravel()[first - start : last - start]
