"""Plans the order of a view: this host's share, and how a pass goes through it."""

from typing import TYPE_CHECKING

from keras_stream.errors import ArgumentError
from keras_stream.loader import strata
from keras_stream.loader.fetcher import Fetcher
from keras_stream.loader.options import Options
from keras_stream.order.samplers import Bucketed, Buckets, Mixed, Sampler, as_array, sampler_for
from keras_stream.order.shares import Hosts, Share, share_of

if TYPE_CHECKING:
    from keras_stream.loader.loader import Loader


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


def order(loader: "Loader", hosts: Hosts, seed: int) -> tuple[Share, Sampler, Buckets | None]:
    options, mixing = loader.options, loader.active_mixing
    size = options.batch_size or 1
    drawn = mixing.count_for(loader.samples) if mixing else None
    share = share_of(
        loader.source, loader.samples, hosts, size, options.drop_remainder, drawn, loader.is_filled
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
        sampler = Mixed(mixing, share.samples, share.used, seed)
    if buckets is not None and shuffle:
        own = buckets.of(as_array(share.samples))
        sampler = Bucketed(sampler, own, share.used, share.steps, size, seed)
    return share, sampler, buckets
