"""Each host's share of the samples.

Shares are fixed, and depend on neither the seed nor the pass. So hosts cannot overlap by getting
out of step, and each host's cache holds only its own share.
"""

from typing import NamedTuple

import numpy as np

from keras_stream.errors import ArgumentError
from keras_stream.order.permutation import scramble
from keras_stream.order.samplers import Samples, as_array, take
from keras_stream.order.splits import identity_hashes
from keras_stream.source import Source, Stored

_CHUNK = 1 << 20


class Hosts(NamedTuple):
    """How many hosts share the data, and which one this is."""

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
    """Over all hosts: how many are left out of a pass although the user did not ask for that."""


def share_of(
    source: Source, samples: Samples, hosts: Hosts, batch_size: int, drop_remainder: bool
) -> Share:
    own = samples[hosts.own :: hosts.total]
    if hosts.total > 1 and isinstance(source, Stored) and source.order_may_differ:
        indices = as_array(samples)
        own = np.sort(indices[source.canonical_order(indices)[hosts.own :: hosts.total]])
    if batch_size % hosts.devices:
        raise ArgumentError(
            f"batch_size={batch_size} cannot be dealt out to this host's {hosts.devices} devices. "
            f"Use a multiple of {hosts.devices}."
        )
    least = len(samples) // hosts.total
    used, most, dropped = len(own), -(-len(samples) // hosts.total), 0
    if drop_remainder:
        used = most = least - least % batch_size
    elif hosts.equal_sizes or -(-most // batch_size) > least:  # No host may run out of batches.
        used = most = least - least % hosts.devices
        dropped = len(samples) - used * hosts.total
    if not most:
        where = f" over {hosts.total} hosts" if hosts.total > 1 else ""
        cause = "`drop_remainder=True`" if drop_remainder else "Sharing them out"
        raise ArgumentError(
            f"{cause} leaves no batch: there are {len(samples)} samples{where}, and "
            f"batch_size={batch_size}. Use a smaller batch or fewer hosts, or keep the remainder."
        )
    return Share(own, -(-most // batch_size), used, dropped)


def names_digest(source: Source, samples: Samples, ordered: bool = False) -> int:
    """A 64-bit digest of which samples these are and, with `ordered`, of their order."""
    total = len(samples)
    for start in range(0, len(samples), _CHUNK):
        positions = np.arange(start, min(len(samples), start + _CHUNK))
        hashes = scramble(identity_hashes(source, take(samples, positions)), 0)
        total += int(
            (scramble(hashes + positions.astype(np.uint64), 0) if ordered else hashes).sum()
        )
    return total % 2**64
