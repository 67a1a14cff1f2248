"""Divides samples between hosts, by their keys alone."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order.samplers import scramble
from keras_stream.order.samples import Samples, as_array, take
from keras_stream.order.splits import identity_hashes
from keras_stream.source import Source

_CHUNK = 1 << 20


class Hosts(NamedTuple):
    """How many hosts share the data, and which one this is.

    Shares depend on neither the seed nor the pass. So hosts cannot overlap by getting out of step,
    and each host's cache holds only its own share.
    """

    total: int = 1
    own: int = 0
    engine: str | None = None
    """What found the hosts, if the user did not name them."""
    equal_sizes: bool = False
    """Whether all hosts' batches must have one size, which is then a multiple of `devices`."""
    devices: int = 1
    keras_deals: bool = False
    """Whether Keras gives each host every n-th index."""


class Share(NamedTuple):
    """One host's samples, of which a pass reads `used` in `steps` batches."""

    samples: Samples
    steps: int
    used: int
    dropped: int
    """How many samples all hosts together leave out of a pass, although the user did not ask."""
    size: int
    """The length of this host's pass before any are dropped."""
    is_filled: bool = False
    """True if batches are evened out between the hosts with filler."""


def in_dealing_order(source: Source, samples: Samples, hosts: Hosts) -> Samples:
    """The samples in an order that all hosts agree on. Each host gets every n-th."""
    if hosts.total == 1 or not source.order_may_differ:
        return samples
    indices = as_array(samples)
    return np.asarray(indices[source.canonical_order(indices)])


def share_of(
    source: Source,
    samples: Samples,
    hosts: Hosts,
    batch_size: int,
    drop_remainder: bool,
    drawn: int | None = None,
    is_filled: bool = False,
) -> Share:
    """The share of this host in `samples`, which are in dealing order.

    `drawn` is the length of a pass over all hosts, if that is not the number of samples. If the
    batches will be evened out with filler, nothing is dropped, and the last may have no sample.
    """
    own = samples[hosts.own :: hosts.total]
    if hosts.total > 1 and source.order_may_differ:
        own = np.sort(own)
    if batch_size % hosts.devices:
        raise ArgumentError(
            f"batch_size={batch_size} cannot be dealt out to this host's {hosts.devices} devices. "
            f"Use a multiple of {hosts.devices}."
        )
    total = len(samples) if drawn is None else drawn
    least, size = total // hosts.total, len(range(hosts.own, total, hosts.total))
    used, most, dropped = size, -(-total // hosts.total), 0
    if is_filled:
        return Share(own, -(-most // batch_size), used, dropped, size, is_filled)
    if drop_remainder:
        used = most = least - least % batch_size
    elif hosts.equal_sizes or -(-most // batch_size) > least:  # No host may run out of batches.
        used = most = least - least % hosts.devices
        dropped = total - used * hosts.total
    if not most or len(samples) < hosts.total:
        where = f" over {hosts.total} hosts" if hosts.total > 1 else ""
        cause = "`drop_remainder=True`" if drop_remainder else "Sharing them out"
        raise ArgumentError(
            f"{cause} leaves no batch: there are {min(total, len(samples))} samples{where}, and "
            f"batch_size={batch_size}. Use a smaller batch or fewer hosts, or keep the remainder."
        )
    return Share(own, -(-most // batch_size), used, dropped, size)


def names_digest(source: Source, samples: Samples, ordered: bool = False) -> int:
    """A 64-bit digest of which samples these are and, with `ordered`, of their order."""
    return digest_of_hashes(functools.partial(identity_hashes, source), samples, ordered)


def digest_of_hashes(hashes_of: Callable[[Array], Array], samples: Samples, ordered: bool) -> int:
    """As `names_digest`, from a function that hashes the names of some samples."""
    total = len(samples)
    for start in range(0, len(samples), _CHUNK):
        positions = np.arange(start, min(len(samples), start + _CHUNK))
        hashes = scramble(hashes_of(take(samples, positions)), 0)
        if ordered:
            hashes = scramble(hashes + positions.astype(np.uint64), 0)
        total += int(hashes.sum())
    return total % 2**64
