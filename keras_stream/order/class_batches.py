"""Batches of a few classes with several samples each, for losses that compare samples.

A *group* is the `count` samples that one class has in a batch.
"""

from dataclasses import dataclass

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order.samplers import (
    BATCH_ORDER,
    CLASS_MEMBERS,
    ORDER,
    Sampler,
    Shuffled,
    derive_key,
    scramble,
    shuffled_range,
)
from keras_stream.order.shares import Hosts

_TRADING_ROUNDS = 6
"""After each round, a batch has its classes from twice as many of the first batches."""


@dataclass(frozen=True)
class PerClass:
    """How many samples a class has in a batch, and the class of every sample of the source."""

    count: int
    classes: Array


def check_enough_classes(sizes: Array, count: int, batch_size: int) -> None:
    wanted = batch_size // count
    if len(sizes) >= wanted:
        return
    fix = f"Pass batch_size={len(sizes) * count}, or a larger `per_class`."
    raise ArgumentError(
        f"batch_size={batch_size} with per_class={count} needs {wanted} classes for each batch, "
        f"but these samples have {len(sizes)}. {fix if len(sizes) > 1 else 'Add other classes.'}"
    )


def groups_in(sizes: Array, count: int) -> Array:
    """How many groups classes of these sizes fill. One that is too small repeats its samples."""
    return np.asarray(np.maximum(sizes // count, 1))


class ClassBatches(Shuffled):
    """Deals each class's groups out to the batches of all hosts, at most one to a batch.

    Fixed shares would cut small classes apart, and keep most pairs of classes from ever meeting.
    So each pass is shared out anew, by a key that no host's own seed has a part in.
    """

    def __init__(
        self,
        classes: Array,
        count: int,
        batch_size: int,
        steps: int,
        is_balanced: bool,
        hosts: Hosts,
        seed: int,
    ) -> None:
        super().__init__(steps * batch_size, seed)
        _, self._classes, self._sizes = np.unique(classes, return_inverse=True, return_counts=True)
        self._count, self._width, self._batches = count, batch_size // count, steps * hosts.total
        self._weights = np.ones_like(self._sizes) if is_balanced else groups_in(self._sizes, count)
        self._hosts = hosts

    def _whole_pass(self, number: int) -> tuple[Array, Array]:
        common_seed = self._seed if self._hosts.total == 1 else 0
        key = derive_key(common_seed, ORDER, number)
        lined_up = shuffled_range(len(self._sizes), key)
        quotas = _quotas(self._weights[lined_up], self._batches, self._width, key)
        ends = quotas.cumsum()
        groups = np.arange(self._hosts.own, ends[-1], self._hosts.total)
        turns = ends.searchsorted(groups, "right")
        order = _into_batches(turns, self._width, derive_key(self._seed, BATCH_ORDER, number))
        groups, turns = groups[order, None], turns[order, None]
        classes = lined_up[turns]
        items = (groups - ends[turns] + quotas[turns]) * self._count + np.arange(self._count)
        repeats, places = np.divmod(items, self._sizes[classes])
        members = _shuffled_by_class(self._classes, derive_key(common_seed, CLASS_MEMBERS, number))
        firsts = self._sizes.cumsum() - self._sizes
        return members[firsts[classes] + places].ravel(), repeats.ravel()


class Regrouped(Shuffled):
    """Makes batches of different classes from the groups that another order has."""

    def __init__(self, inner: Sampler, per_class: PerClass, size: int, batch_size: int) -> None:
        super().__init__(size, 0)
        self._inner, self._per_class, self._batch_size = inner, per_class, batch_size

    def _whole_pass(self, number: int) -> tuple[Array, Array | None]:
        count, key = self._per_class.count, derive_key(0, BATCH_ORDER, number)
        indices, repeats = self._inner.draw(number, np.arange(self._size))
        classes = self._per_class.classes[indices[::count]].astype(np.int64)
        by_class = np.argsort(classes, kind="stable")
        groups = by_class[_into_batches(classes[by_class], self._batch_size // count, key)]
        places = (groups[:, None] * count + np.arange(count)).ravel()
        return indices[places], None if repeats is None else repeats[places]


class InGroups(Shuffled):
    """Each sample once, in batches like those of training, so that a score has pairs to compare.

    Hosts take whole batches in turn. Groups that are short, or fill no batch, come last.
    """

    def __init__(self, classes: Array, count: int, batch_size: int, hosts: Hosts) -> None:
        super().__init__(len(classes), 0)
        self._classes, self._count, self._batch_size = classes.astype(np.int64), count, batch_size
        self._hosts = hosts

    def _whole_pass(self, number: int) -> tuple[Array, None]:
        order, total, own = self._order_of_all(), self._hosts.total, self._hosts.own
        in_rounds = len(order) - len(order) % (total * self._batch_size)
        batches = order[:in_rounds].reshape(-1, total, self._batch_size)[:, own]
        last = np.array_split(order[in_rounds:], total)[own]
        return np.concatenate([batches.ravel(), last]), None

    def _order_of_all(self) -> Array:
        count, width = self._count, max(1, self._batch_size // self._count)
        members = _shuffled_by_class(self._classes, 0)
        classes, places = self._classes[members], np.arange(self._size)
        is_first = (places - classes.searchsorted(classes)) % count == 0
        firsts = places[is_first & (places + count <= classes.searchsorted(classes, "right"))]
        firsts = np.delete(firsts, shuffled_range(len(firsts), 0)[: len(firsts) % width])
        firsts = firsts[_into_batches(classes[firsts], width, 0)]
        grouped = (firsts[:, None] + np.arange(count)).ravel()
        return np.asarray(members[np.concatenate([grouped, np.delete(places, grouped)])])


def _shuffled_by_class(classes: Array, key: int) -> Array:
    """The positions of the first class in random order, then those of the second, and so on."""
    shuffled = shuffled_range(len(classes), key)
    return np.asarray(shuffled[np.argsort(classes[shuffled], kind="stable")])


def _quotas(weights: Array, batches: int, width: int, key: int) -> Array:
    """How many groups each class has in a pass: by its weight, but at most one in each batch."""
    quotas, weights = np.zeros_like(weights), weights.copy()
    left, total = batches * width, int(weights.sum())
    for heavy in np.argsort(-weights, kind="stable")[:width].tolist():
        if int(weights[heavy]) * left <= batches * total:
            break
        left, total = left - batches, total - int(weights[heavy])
        quotas[heavy], weights[heavy] = batches, 0
    # Rounding the running sum from a random point gives each class its due on average.
    ends = (weights.cumsum() * left + key % total) // total
    return np.asarray(quotas + np.diff(ends, prepend=0))


def _into_batches(classes: Array, width: int, key: int) -> Array:
    """An order for groups that are sorted by class, in which each `width` differ in class.

    Dealing them out in turn does that, but would always bring the same classes together. So random
    pairs of batches then pool their groups, shuffle the classes, and deal them out again.
    """
    batches = np.arange(len(classes)).reshape(width, len(classes) // width).T
    pairs = len(batches) // 2
    for turn in range(_TRADING_ROUNDS):
        own_key = derive_key(key, turn)
        batches = batches[shuffled_range(len(batches), own_key)]
        pools = batches[: 2 * pairs].reshape(pairs, 2 * width)
        hashes = scramble(classes[pools] * pairs + np.arange(pairs)[:, None], own_key)
        pools = np.take_along_axis(pools, np.argsort(hashes, axis=1, kind="stable"), axis=1)
        batches[: 2 * pairs] = np.concatenate([pools[:, ::2], pools[:, 1::2]])
    return batches.ravel()
