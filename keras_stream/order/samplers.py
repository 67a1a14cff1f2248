"""Which samples make up each batch of each pass: a pure function of the seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.order.permutation import Permutation, derive_key, scramble, shuffled_range

Samples: TypeAlias = range | Array
"""Sample numbers of a source. A range costs no memory."""

_ORDER, _CLASS_MEMBERS, _BATCH_ORDER = 1, 2, 3


def take(samples: Samples, positions: Array) -> Array:
    if isinstance(samples, range):
        return np.asarray(positions * samples.step + samples.start)
    return np.asarray(samples[positions])


def as_array(samples: Samples) -> Array:
    if isinstance(samples, range):
        return np.arange(samples.start, samples.stop, samples.step)
    return samples


@dataclass(slots=True)
class Task:
    """One batch for a worker to read."""

    indices: Array
    seed: int = 0
    pass_number: int = 0
    random: bool = False
    repeats: Array | None = None
    """How often each sample was drawn earlier in this pass."""
    lengths: Array | None = None
    """With buckets: each sample's length, and in `pad_to` the length of the batch."""
    pad_to: int = 0
    one_by_one: bool = False
    """Set after a crash, so that the next crash can be traced to a sample."""
    condemned: dict[int, tuple[str, str]] = field(default_factory=dict)
    """Samples that must not be read again: the reason, and the built-in error to raise."""
    first_good_only: bool = False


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


class Plan:
    """The batches of one view of a source.

    `used` samples are read per pass, in `steps` batches. Hosts agree on `steps`, so a host that
    is one sample short takes one from its last full batch rather than run empty.
    """

    def __init__(
        self,
        samples: Samples,
        *,
        batch_size: int,
        steps: int,
        used: int,
        seed: int,
        shuffle: bool,
        random: bool,
        balanced_classes: Array | None = None,
        buckets: Buckets | None = None,
    ) -> None:
        self.samples = samples
        self.steps = steps
        self.used = used
        self.seed = seed
        self.shuffle = shuffle
        self._batch_size = batch_size
        self.random = random
        self._classes = balanced_classes
        self._buckets = buckets
        self._orders: dict[int, tuple[Permutation | Array, Array | None]] = {}

    def task(self, pass_number: int, step: int, steps: int = 1) -> Task:
        span = slice(self.start(step), self.start(step + steps))
        repeats = None
        if self.shuffle:
            order, all_repeats = self._order(pass_number)
            positions = order[span]
            repeats = None if all_repeats is None else all_repeats[span]
        else:
            positions = np.arange(span.start, span.stop)
        task = Task(take(self.samples, positions), self.seed, pass_number, self.random, repeats)
        if self._buckets is not None:
            task.lengths = self._buckets.lengths[task.indices]
            task.pad_to = int(self._buckets.bounds[self._buckets.of(task.indices).max()])
        return task

    def start(self, step: int) -> int:
        return min(step * self._batch_size, self.used - (self.steps - step))

    def _order(self, pass_number: int) -> tuple[Permutation | Array, Array | None]:
        if pass_number not in self._orders:
            if len(self._orders) == 2:  # Look-ahead spans two passes at most.
                del self._orders[next(iter(self._orders))]
            self._orders[pass_number] = self._draw(pass_number)
        return self._orders[pass_number]

    def _draw(self, pass_number: int) -> tuple[Permutation | Array, Array | None]:
        order: Permutation | Array
        order = Permutation(len(self.samples), derive_key(self.seed, _ORDER, pass_number))
        repeats = None
        if self._classes is not None:
            drawn, repeats = self._draw_balanced(self._classes, pass_number)
            order, repeats = drawn[order[:]], repeats[order[:]]
        if self._buckets is not None:
            regrouping = self._group_by_length(self._buckets, order[: self.used], pass_number)
            order = order[: self.used][regrouping]
            repeats = None if repeats is None else repeats[regrouping]
        return order, repeats

    def _draw_balanced(self, classes: Array, pass_number: int) -> tuple[Array, Array]:
        """Deal the pass out to the classes in turn; each cycles through its own shuffles."""
        own = classes[as_array(self.samples)]
        by_class = np.argsort(own, kind="stable")
        groups = np.split(by_class, np.flatnonzero(np.diff(own[by_class])) + 1)
        drawn, repeats = [], []
        for turn, members in enumerate(groups):
            first, last = (
                (number * len(own) - turn + len(groups) - 1) // len(groups)
                for number in (pass_number, pass_number + 1)
            )
            key = derive_key(self.seed, _CLASS_MEMBERS, turn)
            drawn.append(members[_cycle_evenly(len(members), key, first, last)])
            repeats.append(np.arange(first, last) // len(members) - first // len(members))
        return np.concatenate(drawn), np.concatenate(repeats)

    def _group_by_length(self, buckets: Buckets, order: Array, pass_number: int) -> Array:
        """Sort the full batches' samples by bucket, then shuffle those batches."""
        whole = min(
            self.steps,
            (self.used - self.steps) // (self._batch_size - 1)
            if self._batch_size > 1
            else self.steps,
        )
        count = whole * self._batch_size
        by_bucket = np.argsort(buckets.of(take(self.samples, order[:count])), kind="stable")
        batch_order = shuffled_range(whole, derive_key(self.seed, _BATCH_ORDER, pass_number))
        grouped = by_bucket.reshape(whole, self._batch_size)[batch_order].ravel()
        return np.concatenate([grouped, np.arange(count, self.used)])


def _cycle_evenly(size: int, key: int, first: int, last: int) -> Array:
    """Items `first` to `last` of an endless run of fresh shuffles of `range(size)`."""
    start, stop = first // size * size, -(-last // size) * size
    rounds = np.argsort(scramble(np.arange(start, stop), key).reshape(-1, size), axis=1)
    return rounds.ravel()[first - start : last - start]
