"""Plans the order of a view: this host's share, and how a pass goes through it."""

from typing import TYPE_CHECKING

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.fetcher import Fetcher
from keras_stream.loader.parent.options import Options
from keras_stream.order import strata
from keras_stream.order.groups import Mixing
from keras_stream.order.samplers import (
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
from keras_stream.order.shares import Hosts, Share, in_dealing_order, share_of

if TYPE_CHECKING:
    from keras_stream.loader.parent.loader import Loader

_QUOTA_TOLERANCE = 0.02
"""How far a side's share of a mix may be off, where that is more than one sample of a pass."""


def _buckets(fetcher: Fetcher, options: Options, hosts: Hosts) -> Buckets | None:
    if options.buckets is None:
        return None
    if hosts.equal_sizes and hosts.total > 1:
        raise ArgumentError(
            f"`buckets` gives hosts different shapes, which {hosts.engine} cannot take."
        )
    if (lengths := fetcher.survey("lengths")) is None:
        raise ArgumentError(
            "`buckets` needs samples of varying length: text with a `tokenizer`, audio without "
            "`output_sequence_length`, array files, or features or columns that are lists."
        )
    return Buckets.choose(lengths, options.buckets)


def _common_groups(dealt: Samples, mixing: Mixing, hosts: Hosts) -> Array:
    """The groups of a mix that some host would get no sample of, so that all must have them."""
    owners = np.zeros(len(mixing.weights), np.int64)
    for host in range(hosts.total):
        owners[mixing.groups.of(dealt[host :: hosts.total]).present()] += 1
    return np.flatnonzero((owners > 0) & (owners < hosts.total) & (mixing.weights > 0))


def _has_whole_quotas(loader: "Loader", mixing: Mixing, hosts: Hosts, share: Share) -> bool:
    """Whether the same quotas in each pass keep the weights. All hosts get the same answer."""
    weights = mixing.weights[mixing.groups.of(loader.samples).present()]
    total = mixing.count_for(loader.samples)
    sizes = {total // hosts.total, -(-total // hosts.total)}
    if loader.options.drop_remainder or share.dropped:
        sizes = {share.used}
    for size in sizes:
        exact = exact_quotas(weights, size)
        error = np.abs(whole_quotas(weights, size) - exact)
        is_near = (error * hosts.total < 1) | (error <= _QUOTA_TOLERANCE * exact)
        if not is_near.all() or ((exact > 0) & (exact < 1 - 1e-9)).any():
            return False
    return True


def mix_is_even(loader: "Loader") -> bool:
    """Whether a mix gives each side the same quota in every pass, from this host's own samples."""
    sampler = loader.batches.sampler
    if isinstance(sampler, Bucketed):
        sampler = sampler.inner
    return not isinstance(sampler, MixedOverPasses)


def _mixed(
    loader: "Loader", dealt: Samples, mixing: Mixing, hosts: Hosts, share: Share, seed: int
) -> tuple[Samples, Sampler]:
    """The samples that this host draws from, and how."""
    common = _common_groups(dealt, mixing, hosts)
    if not common.size and _has_whole_quotas(loader, mixing, hosts, share):
        return share.samples, Mixed(mixing, share.samples, share.used, seed)
    samples = share.samples
    if common.size:
        own, every = as_array(samples), as_array(dealt)
        is_common = np.isin(mixing.groups.at(np.arange(len(mixing.groups))), common)
        samples = np.concatenate([own[~is_common[own]], every[is_common[every]]])
    sampler = MixedOverPasses(mixing, samples, share.used, seed, common, hosts.own, hosts.total)
    return samples, sampler


def order_of(loader: "Loader", hosts: Hosts, seed: int) -> tuple[Share, Sampler, Buckets | None]:
    """This host's share of a view, the order of its passes, and any buckets."""
    options, mixing = loader.options, loader.active_mixing
    size = options.batch_size or 1
    drawn = mixing.count_for(loader.samples) if mixing else None
    dealt = in_dealing_order(loader.source, loader.samples, hosts)
    share = share_of(
        loader.source, dealt, hosts, size, options.drop_remainder, drawn, loader.is_filled
    )
    if mixing and options.balance:
        raise ArgumentError("`balance` would undo the quotas of a mix. Balance its sides.")
    classes = (
        strata.require_classes(loader, "balance", options.balance) if options.balance else None
    )
    shuffle = options.shuffle and not loader.sides
    sampler = sampler_for(share.samples, shuffle, classes, seed)
    buckets = _buckets(loader.fetcher, options, hosts)
    if mixing:
        samples, sampler = _mixed(loader, dealt, mixing, hosts, share, seed)
        share = share._replace(samples=samples)
    if buckets is not None and shuffle:
        own = buckets.of(as_array(share.samples))
        sampler = Bucketed(sampler, own, share.used, share.steps, size, seed)
    return share, sampler, buckets
