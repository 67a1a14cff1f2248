"""Shares out what is left of a pass when the number of hosts or the batch size has changed.

Each earlier host has read the start of its order, which follows from the seed. So the rest is
known by arithmetic, and no list of samples is kept or made.
"""

import abc
from collections.abc import Sequence

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.order.legs import Hardware, Leg
from keras_stream.order.rule import OrderRule
from keras_stream.order.samplers import Sampler
from keras_stream.order.shares import Share

_DEEPEST_CHAIN = 50
"""Samplers that rearrange the leg before them call each other, and Python's stack is finite."""


class PassOnHosts(abc.ABC):
    """A pass, or the rest of one, as all the hosts of some hardware read it."""

    def __init__(self, rule: OrderRule, hardware: Hardware) -> None:
        self.rule, self.hardware = rule, hardware
        self._samplers: dict[int, Sampler] = {}

    @abc.abstractmethod
    def share_of(self, host: int) -> Share:
        """The sizes of a host's share."""

    @abc.abstractmethod
    def _new_sampler(self, host: int) -> Sampler: ...

    def sampler_of(self, host: int) -> Sampler:
        if host not in self._samplers:
            self._samplers[host] = self._new_sampler(host)
        return self._samplers[host]

    def unread(self, steps: int) -> tuple[Array, Array]:
        """For each host, the first place that these steps have not read, and how many are left."""
        shares = [self.share_of(host) for host in range(self.hardware.num_shards)]
        firsts = np.array([share.start(steps, self.hardware.batch_size) for share in shares])
        return firsts, np.array([self.rule.places_in(share) for share in shares]) - firsts

    def draw(self, pass_number: int, hosts: Array, places: Array) -> tuple[Array, Array | None]:
        """The sample that each of these hosts has at its place, as `Sampler.draw` gives it."""
        indices, repeats = np.zeros((2, len(places)), np.int64)
        may_repeat = False
        by_host = np.argsort(hosts, kind="stable")
        for own in np.split(by_host, np.flatnonzero(np.diff(hosts[by_host])) + 1):
            sampler = self.sampler_of(int(hosts[own[0]]))
            indices[own], drawn_before = sampler.draw(pass_number, places[own])
            if drawn_before is not None:
                repeats[own], may_repeat = drawn_before, True
        return indices, repeats if may_repeat else None


class WholePass(PassOnHosts):
    """A pass as it was planned when it began."""

    def __init__(self, rule: OrderRule, leg: Leg) -> None:
        super().__init__(rule, leg.hardware)
        self._leg = leg

    def share_of(self, host: int) -> Share:
        return self.rule.cut_pass(self.hardware.host(host), self.hardware.batch_size)

    def _new_sampler(self, host: int) -> Sampler:
        hosts, size = self.hardware.host(host), self.hardware.batch_size
        return self.rule.order_of(hosts, size, self._leg.seed_of(host))[1]


class Rest(PassOnHosts):
    """What the hosts of `before` have left after some steps, dealt out to those of `hardware`.

    It is dealt in rounds. With m old hosts and n new ones, a round lines up the next n items of
    each old host, and gives each new host m neighbours of that line. So the pass keeps its rough
    order, and a new host needs the orders, and finds the caches, of only a few old ones. The few
    items after the last full round are lined up and cut in the same way.
    """

    def __init__(self, before: PassOnHosts, steps: int, hardware: Hardware) -> None:
        super().__init__(before.rule, hardware)
        self.before = before
        self._firsts, left = before.unread(steps)
        self._total = int(left.sum())
        self._item_size = self.rule.kept_together(before.hardware.batch_size, hardware.batch_size)
        items, hosts = left // self._item_size, hardware.num_shards
        self._rounds = int(items.min()) // hosts
        self._old_tails = np.cumsum([0, *(items - self._rounds * hosts)])
        tail = int(self._old_tails[-1])
        self._new_tails = np.cumsum([0, *(len(range(host, tail, hosts)) for host in range(hosts))])

    def share_of(self, host: int) -> Share:
        return self.rule.cut_rest(self._total, self.hardware.host(host), self.hardware.batch_size)

    def _new_sampler(self, host: int) -> Sampler:
        inherited = _Inherited(self, host)
        return self.rule.rearranged(inherited, self.share_of(host), self.hardware.batch_size)

    def origins(self, hosts: Array, places: Array) -> tuple[Array, Array]:
        """The old host, and the place in its order, behind each of these places of new hosts."""
        old_count, new_count = len(self._firsts), self.hardware.num_shards
        items, within_item = np.divmod(places, self._item_size)
        rounds, within_round = np.divmod(items, old_count)
        old_hosts, old_items = np.divmod(hosts * old_count + within_round, new_count)
        old_items += rounds * new_count
        if (is_tail := rounds >= self._rounds).any():
            lined_up = self._new_tails[hosts[is_tail]] + items[is_tail] - self._rounds * old_count
            owners = self._old_tails.searchsorted(lined_up, "right") - 1
            old_hosts[is_tail] = owners
            old_items[is_tail] = self._rounds * new_count + lined_up - self._old_tails[owners]
        return old_hosts, self._firsts[old_hosts] + old_items * self._item_size + within_item


class _Inherited(Sampler):
    """The samples that one host takes over, in the order in which they are dealt to it."""

    def __init__(self, rest: Rest, host: int) -> None:
        self._rest, self._host = rest, host

    def draw(self, pass_number: int, places: Array) -> tuple[Array, Array | None]:
        hosts, places = self._rest.origins(np.full(len(places), self._host), places)
        before = self._rest.before
        while isinstance(before, Rest) and not before.rule.rearranges:
            hosts, places = before.origins(hosts, places)
            before = before.before
        return before.draw(pass_number, hosts, places)


def rest_after(
    rule: OrderRule, pass_number: int, legs: Sequence[Leg], hardware: Hardware
) -> Rest | None:
    """What these legs have left of a pass. `None` if one has more steps than there were."""
    current: PassOnHosts = WholePass(rule, legs[0])
    rest = None
    following = [*(leg.hardware for leg in legs[1:]), hardware]
    for number, (leg, next_hardware) in enumerate(zip(legs, following, strict=True), 1):
        if leg.steps >= current.share_of(0).steps:
            return None
        if rule.rearranges and not number % _DEEPEST_CHAIN:
            hosts = np.arange(leg.hardware.num_shards)
            current.draw(pass_number, hosts, np.zeros_like(hosts))  # They keep their whole pass.
        current = rest = Rest(current, leg.steps, next_hardware)
    return rest
