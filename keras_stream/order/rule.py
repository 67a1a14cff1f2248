"""The order of a view on any hardware: each host's share, and how a pass goes through it."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.order.class_batches import (
    ClassBatches,
    InGroups,
    PerClass,
    Regrouped,
    check_enough_classes,
    groups_in,
)
from keras_stream.order.groups import Mixing
from keras_stream.order.samplers import (
    Among,
    Bucketed,
    Buckets,
    Mixed,
    MixedOverPasses,
    Sampler,
    exact_quotas,
    sampler_for,
    whole_quotas,
)
from keras_stream.order.samples import Samples, as_array
from keras_stream.order.shares import (
    Hosts,
    Share,
    check_share,
    cut_into_batches,
    in_dealing_order,
    own_samples,
)
from keras_stream.source import Source

_QUOTA_TOLERANCE = 0.02
"""How far a side's share of a mix may be off, where that is more than one sample of a pass."""


@dataclass
class OrderRule:
    """All that decides the order of a view, but for the hardware and the seed."""

    source: Source
    samples: Samples
    shuffle: bool
    drop_remainder: bool
    is_filled: bool
    """True if batches will be evened out between the hosts with filler."""
    balanced_classes: Array | None
    mixing: Mixing | None
    buckets: Buckets | None
    per_class: PerClass | None
    scored_in_groups: PerClass | None
    """The groups that a view for scores keeps together, although it has each sample once."""
    _dealt_by_hosts: dict[int, Samples] = field(default_factory=dict)
    _common_by_hosts: dict[int, Array] = field(default_factory=dict)

    # The sizes of shares.

    def cut_pass(self, hosts: Hosts, batch_size: int) -> Share:
        """The sizes of a host's share of a whole pass."""
        share = cut_into_batches(
            self._pass_length, hosts, batch_size, self.drop_remainder, self.is_filled
        )
        if self.per_class is None:
            return share
        count = self.per_class.count
        in_groups = int(groups_in(self._class_sizes, count).sum()) * count
        steps = max(1, in_groups // (batch_size * hosts.total))
        return share._replace(steps=steps, used=steps * batch_size, dropped=0)

    def cut_rest(self, total: int, hosts: Hosts, batch_size: int) -> Share:
        """The sizes of a host's share of the last `total` samples of a pass."""
        if self.per_class is None:
            return cut_into_batches(total, hosts, batch_size, self.drop_remainder)
        share = cut_into_batches(total, hosts, batch_size, drop_remainder=True)
        return share._replace(dropped=total - share.used * hosts.total)

    def places_in(self, share: Share) -> int:
        """The length of a host's order. It goes on into the remainder, unless it has quotas."""
        return share.used if self.mixing or self.per_class else share.size

    @property
    def _pass_length(self) -> int:
        return self.mixing.count_for(self.samples) if self.mixing else len(self.samples)

    @functools.cached_property
    def _class_sizes(self) -> Array:
        assert self.per_class is not None
        return np.unique(self.per_class.classes[as_array(self.samples)], return_counts=True)[1]

    # The order of a whole pass.

    def order_of(self, hosts: Hosts, batch_size: int, seed: int) -> tuple[Share, Sampler]:
        """A host's share, and a sampler that draws the source's sample numbers for it."""
        own = own_samples(self.source, self._dealt(hosts), hosts)
        share = self.cut_pass(hosts, batch_size)._replace(samples=own)
        available = min(self._pass_length, len(self.samples))
        check_share(share, available, hosts, batch_size, self.drop_remainder)
        if self.per_class:
            return share, self._in_class_batches(self.per_class, share, hosts, batch_size, seed)
        if self.mixing:
            sampler = self._mixed(self.mixing, share, hosts, seed)
        elif groups := self.scored_in_groups:
            dealt = self._dealt(hosts)
            classes = groups.classes[as_array(dealt)]
            sampler = Among(dealt, InGroups(classes, groups.count, batch_size, hosts))
        else:
            sampler = Among(own, sampler_for(own, self.shuffle, self.balanced_classes, seed))
        return share, self._bucketed(sampler, share, batch_size, seed)

    def _dealt(self, hosts: Hosts) -> Samples:
        if hosts.total not in self._dealt_by_hosts:
            self._dealt_by_hosts[hosts.total] = in_dealing_order(self.source, self.samples, hosts)
        return self._dealt_by_hosts[hosts.total]

    def _in_class_batches(
        self, per_class: PerClass, share: Share, hosts: Hosts, batch_size: int, seed: int
    ) -> Sampler:
        check_enough_classes(self._class_sizes, per_class.count, batch_size)
        dealt, is_balanced = self._dealt(hosts), self.balanced_classes is not None
        classes = per_class.classes[as_array(dealt)]
        batches = ClassBatches(
            classes, per_class.count, batch_size, share.steps, is_balanced, hosts, seed
        )
        return Among(dealt, batches)

    def _bucketed(self, sampler: Sampler, share: Share, batch_size: int, seed: int) -> Sampler:
        if self.buckets is None or not self.shuffle:
            return sampler
        size = self.places_in(share)
        return Bucketed(sampler, self.buckets, size, share.used, share.steps, batch_size, seed)

    def _mixed(self, mixing: Mixing, share: Share, hosts: Hosts, seed: int) -> Among:
        samples = share.samples
        if self.mixes_evenly(share, hosts):
            return Among(samples, Mixed(mixing, samples, share.used, seed))
        common = self._common_groups(mixing, hosts)
        if common.size:
            own, every = as_array(samples), as_array(self._dealt(hosts))
            is_common = np.isin(mixing.groups.at(np.arange(len(mixing.groups))), common)
            samples = np.concatenate([own[~is_common[own]], every[is_common[every]]])
        mixed = MixedOverPasses(mixing, samples, share.used, seed, common, hosts.own, hosts.total)
        return Among(samples, mixed)

    def _common_groups(self, mixing: Mixing, hosts: Hosts) -> Array:
        """The groups of a mix that some host would get no sample of, so that all must have them."""
        if hosts.total not in self._common_by_hosts:
            owners, dealt = np.zeros(len(mixing.weights), np.int64), self._dealt(hosts)
            for host in range(hosts.total):
                owners[mixing.groups.of(dealt[host :: hosts.total]).present()] += 1
            is_rare = (owners > 0) & (owners < hosts.total) & (mixing.weights > 0)
            self._common_by_hosts[hosts.total] = np.flatnonzero(is_rare)
        return self._common_by_hosts[hosts.total]

    def mixes_evenly(self, share: Share, hosts: Hosts) -> bool:
        """True if a mix keeps its weights with the same quotas in each pass, from each own share.

        All hosts get the same answer.
        """
        mixing, total = self.mixing, self._pass_length
        assert mixing is not None
        if self._common_groups(mixing, hosts).size:
            return False
        weights = mixing.weights[mixing.groups.of(self.samples).present()]
        sizes = {total // hosts.total, -(-total // hosts.total)}
        if self.drop_remainder or share.dropped:
            sizes = {share.used}
        for size in sizes:
            exact = exact_quotas(weights, size)
            error = np.abs(whole_quotas(weights, size) - exact)
            is_near = (error * hosts.total < 1) | (error <= _QUOTA_TOLERANCE * exact)
            if not is_near.all() or ((exact > 0) & (exact < 1 - 1e-9)).any():
                return False
        return True

    # The order of the rest of a pass.

    def kept_together(self, old_batch_size: int, batch_size: int) -> int:
        """How many neighbours in an old host's order must go to one new host."""
        return math.gcd(old_batch_size, batch_size) if self.per_class else 1

    @property
    def rearranges(self) -> bool:
        """True if it matters which samples share a batch."""
        return self.per_class is not None or (self.buckets is not None and self.shuffle)

    def rearranged(self, inherited: Sampler, share: Share, batch_size: int) -> Sampler:
        """The order in which a host reads the samples that it has taken over."""
        if self.per_class:
            return Regrouped(inherited, self.per_class, share.used, batch_size)
        return self._bucketed(inherited, share, batch_size, seed=0)
