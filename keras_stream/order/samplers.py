"""The order of a pass: a pure function of seed and pass, the same on every machine."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, in_blocks
from keras_stream.order.groups import Groups, Mixing
from keras_stream.order.samples import BLOCK, Samples, as_array, take

# Up to here a permutation is sorted out in full; beyond, it is computed a block at a time.
_LARGEST_STORED = 1 << 18
_BLOCK = 1 << 14
LARGEST_SORTED_GROUP = 1 << 30
"""Up to this size, a group's shuffle is the order of its hashes, which each pass goes through."""
_FEISTEL_ROUNDS, _MOST_TABLED_BITS = 8, 28
# What a key is derived for. The order of a seed depends on these numbers.
ORDER, CLASS_MEMBERS, BATCH_ORDER, SPLIT, ZIP_SIDE, PACKING, SOME, FIXED_ORDER = range(1, 9)


def derive_key(seed: int, *purpose: int) -> int:
    """An independent 64-bit key for each purpose. `seed + pass` would make runs overlap."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1, np.uint64)[0])


def scramble(values: Array, key: int) -> Array:
    """Hash integers to uint64 with the SplitMix64 finaliser, which is a bijection."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: Array = mixed ^ (mixed >> np.uint64(31))
    return result


def shuffled_range(size: int, key: int) -> Array:
    return np.argsort(scramble(np.arange(size), key))


class Permutation:
    """A shuffle of `range(size)` whose memory does not grow with `size`."""

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._key = key
        stored = size <= _LARGEST_STORED
        self._block = (0, shuffled_range(size if stored else 0, key))

    def __getitem__(self, positions: Array) -> Array:
        first, values = self._block
        if len(values) < self._size and len(positions):
            low, high = int(positions.min()), int(positions.max())
            if high - low >= _BLOCK:
                return self._compute(positions)
            if low < first or high >= first + len(values):
                first, values = low, self._compute(np.arange(low, min(self._size, low + _BLOCK)))
                self._block = (first, values)
        return np.asarray(values[positions - first])

    def _compute(self, positions: Array) -> Array:
        values = self._feistel(positions.astype(np.int64))
        # The network permutes a power of two; walking on from values past the end stays exact.
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = self._feistel(values[outside])
            outside = outside[values[outside] >= self._size]
        return values

    def _feistel(self, values: Array) -> Array:
        low_bits = (self._size - 1).bit_length() // 2
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        for hashed in self._rounds:
            high, low = low, high ^ hashed(low)
        return np.asarray((high << low_bits) | low)

    @functools.cached_property
    def _rounds(self) -> Sequence[Callable[[Array], Array]]:
        """For each round, a hash of one half of a value to the width of the other."""
        bits = (self._size - 1).bit_length()
        widths, rounds = (bits - bits // 2, bits // 2), []
        for number, key in enumerate(scramble(np.arange(_FEISTEL_ROUNDS), self._key).tolist()):
            hashed = functools.partial(_top_bits, key, widths[number % 2])
            is_small = bits <= _MOST_TABLED_BITS  # Then a table is quicker.
            rounds.append(hashed(np.arange(1 << widths[0])).take if is_small else hashed)
        return rounds


def _top_bits(key: int, bits: int, values: Array) -> Array:
    return (scramble(values, key) >> np.uint64(64 - bits)).view(np.int64)


@dataclass(frozen=True)
class Buckets:
    """The length of every sample of a source, and the lengths that batches are padded to."""

    lengths: Array
    bounds: Array

    @classmethod
    def choose(cls, lengths: Array, buckets: int | Sequence[int]) -> "Buckets":
        """Make a number of equally full buckets, or buckets with these upper bounds."""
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


class Among(Sampler):
    """Turns the positions that another sampler draws among some samples into those samples."""

    def __init__(self, samples: Samples, inner: Sampler) -> None:
        self._samples, self._inner = samples, inner

    def draw(self, pass_number: int, places: Array) -> tuple[Array, Array | None]:
        positions, repeats = self._inner.draw(pass_number, places)
        return take(self._samples, positions), repeats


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
        return Permutation(self._size, derive_key(self._seed, ORDER, number)), None


class Balanced(Shuffled):
    """Deals a pass out to the classes in turn; each cycles through shuffles of its own."""

    def __init__(self, classes: Groups, seed: int) -> None:
        super().__init__(len(classes), seed)
        self._classes = classes

    @functools.cached_property
    def _members(self) -> list[Samples]:
        return self._classes.members()

    def _span(self, turn: int, number: int) -> tuple[int, int]:
        """Which part of a class's endless run this pass takes."""
        count = len(self._members)
        first, last = ((n * self._size - turn + count - 1) // count for n in (number, number + 1))
        return first, last

    def _items(self, turn: int, number: int) -> range:
        """The items of a class's endless run that this host takes in this pass."""
        return range(*self._span(turn, number))

    def _whole_pass(self, number: int) -> tuple[Array, Array]:
        drawn, repeats = [], []
        for turn, members in enumerate(self._members):
            items = self._items(turn, number)
            key = derive_key(self._seed, CLASS_MEMBERS, turn)
            run = _cycle_evenly(len(members), key, items.start, items.stop)
            drawn.append(take(members, run[:: items.step]))
            first = items.start - items.start % items.step
            repeats.append(as_array(items) // len(members) - first // len(members))
        order = super()._whole_pass(number)[0][np.arange(self._size)]
        return np.concatenate(drawn)[order], np.concatenate(repeats)[order]


def exact_quotas(weights: Array, size: int) -> Array:
    """Each group's share of `size` samples. Weights that are all 0 count as equal."""
    shares = weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
    return np.asarray(size * shares)


def whole_quotas(weights: Array, size: int) -> Array:
    """Each group's share of `size` samples, rounded by largest remainder."""
    exact = exact_quotas(weights, size)
    quotas: Array = np.floor(exact + 1e-9).astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: size - quotas.sum()]] += 1
    return quotas


class Mixed(Balanced):
    """Each group has the same quota in every pass."""

    def __init__(self, mixing: Mixing, samples: Samples, size: int, seed: int) -> None:
        super().__init__(mixing.groups.of(samples), seed)
        self._size, self._groups = size, self._classes.present()
        self._weights = mixing.weights[self._groups]
        self._quotas: list[int] = whole_quotas(self._weights, size).tolist()

    def _span(self, turn: int, number: int) -> tuple[int, int]:
        return number * self._quotas[turn], (number + 1) * self._quotas[turn]


class MixedOverPasses(Mixed):
    """Carries each group's fraction of a sample over to the next pass.

    Every host has all samples of the `common` groups, and takes every n-th of their endless run.
    """

    def __init__(
        self,
        mixing: Mixing,
        samples: Samples,
        size: int,
        seed: int,
        common: Array,
        host: int,
        hosts: int,
    ) -> None:
        super().__init__(mixing, samples, size, seed)
        self._is_common = np.isin(self._groups, common)
        self._host, self._hosts = host, hosts
        self._totals: dict[int, list[int]] = {}

    def _drawn_before(self, number: int) -> list[int]:
        """How many samples of each group the earlier passes have had.

        Each group, the rarest first, takes its share of what is left. So no count ever falls, and
        they add up. Hosts round at different points, so that their errors cancel out.
        """
        shares = [Fraction(share) for share in exact_quotas(self._weights, 1).tolist()]
        offset = Fraction(2 * self._host + 1, 2 * self._hosts)
        counts, left, rest = [0] * len(shares), number * self._size, sum(shares)
        for turn in np.argsort(self._weights, kind="stable").tolist():
            counts[turn] = int(left * shares[turn] / rest + offset)
            left, rest = left - counts[turn], rest - shares[turn]
        return counts

    def _span(self, turn: int, number: int) -> tuple[int, int]:
        totals = self._totals
        if number not in totals or number + 1 not in totals:
            self._totals = totals = {n: self._drawn_before(n) for n in (number, number + 1)}
        return totals[number][turn], totals[number + 1][turn]

    def _items(self, turn: int, number: int) -> range:
        first, last = self._span(turn, number)
        if not self._is_common[turn]:
            return range(first, last)
        return range(first * self._hosts + self._host, last * self._hosts + self._host, self._hosts)


class Bucketed(Shuffled):
    """Sorts the full batches of another order by bucket, then shuffles those batches."""

    def __init__(
        self,
        inner: Sampler,
        buckets: Buckets,
        size: int,
        used: int,
        steps: int,
        batch_size: int,
        seed: int,
    ) -> None:
        """Of the `size` samples that `inner` draws, a pass reads `used` in `steps` batches."""
        super().__init__(size, seed)
        self._inner, self._buckets, self._batch_size = inner, buckets, batch_size
        self._full = min(steps, (used - steps) // (batch_size - 1)) if batch_size > 1 else steps

    def _whole_pass(self, number: int) -> tuple[Array, Array | None]:
        order, repeats = self._inner.draw(number, np.arange(self._size))
        count = self._full * self._batch_size
        by_bucket = np.argsort(self._buckets.of(order[:count]), kind="stable")
        turns = shuffled_range(self._full, derive_key(self._seed, BATCH_ORDER, number))
        grouped = by_bucket.reshape(self._full, self._batch_size)[turns].ravel()
        places = np.concatenate([grouped, np.arange(count, self._size)])
        return order[places], None if repeats is None else repeats[places]


def sampler_for(samples: Samples, shuffle: bool, classes: Array | None, seed: int) -> Sampler:
    """The plain, shuffled or, with the source's `classes`, balanced order of these samples."""
    if not shuffle:
        return Sampler()
    if classes is None:
        return Shuffled(len(samples), seed)
    return Balanced(Groups.listed(classes[as_array(samples)]), seed)


def _cycle_evenly(size: int, key: int, first: int, last: int) -> Array:
    """Items `first` to `last` of an endless run of fresh shuffles of `range(size)`."""
    if size > BLOCK:
        cuts = [first, *range(first - first % size + size, last, size), last]
        spans = itertools.pairwise(cuts)
        return np.concatenate([_part_of_shuffle(size, key, *span) for span in spans])
    start, stop = first // size * size, -(-last // size) * size
    rounds = np.argsort(scramble(np.arange(start, stop), key).reshape(-1, size), axis=1)
    return rounds.ravel()[first - start : last - start]


def _part_of_shuffle(size: int, key: int, first: int, last: int) -> Array:
    """Items of that run which lie in one shuffle. Its memory grows with their number alone."""
    start = first - first % size
    first, last = first - start, last - start
    if size > LARGEST_SORTED_GROUP or first == last:
        return Permutation(size, derive_key(key, start // size))[np.arange(first, last)]
    # Hashes are spread evenly, so an item's place in their order tells roughly what its hash is.
    margin = 3 * math.isqrt(size)
    while True:
        low, high = max(0, first - margin), min(size, last + margin)
        least, most = np.uint64((low << 64) // size), np.uint64((high << 64) // size - 1)
        below, near = 0, []
        for items in in_blocks(range(start, start + size), _BLOCK):
            hashes = scramble(items, key)
            below += int(np.count_nonzero(hashes < least))
            near.append(items[(hashes >= least) & (hashes <= most)])
        items = np.concatenate(near)
        if below <= first and last <= below + len(items):
            return items[np.argsort(scramble(items, key))[first - below : last - below]] - start
        margin *= 4
