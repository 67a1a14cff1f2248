"""Divides samples between hosts, by their keys alone."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from keras_stream._util.signatures import as_bytes
from keras_stream._util.trees import Array, spread
from keras_stream.errors import ArgumentError
from keras_stream.order.samplers import scramble
from keras_stream.order.samples import Samples, as_array, take
from keras_stream.order.splits import identity_hashes
from keras_stream.source import Source

_CHUNK = 1 << 20
_MOST_NAMED, _NAMED_OF_MORE = 1 << 22, 1 << 12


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

    def start(self, step: int, batch_size: int) -> int:
        """The place in the host's order at which a batch starts.

        Hosts agree on the number of steps, so a host that is one sample short takes one from its
        last full batch rather than run empty.
        """
        kept_back = self.steps - step if self.used >= self.steps else 0
        return min(step * batch_size, self.used - kept_back)


def in_dealing_order(source: Source, samples: Samples, hosts: Hosts) -> Samples:
    """The samples in an order that all hosts agree on. Each host gets every n-th."""
    if hosts.total == 1 or not source.order_may_differ:
        return samples
    indices = as_array(samples)
    return np.asarray(indices[source.canonical_order(indices)])


def own_samples(source: Source, dealt: Samples, hosts: Hosts) -> Samples:
    """This host's part of samples that are in dealing order."""
    own = dealt[hosts.own :: hosts.total]
    return np.sort(own) if hosts.total > 1 and source.order_may_differ else own


def cut_into_batches(
    total: int, hosts: Hosts, batch_size: int, drop_remainder: bool, is_filled: bool = False
) -> Share:
    """The sizes of this host's share of `total` draws. Its `samples` only count them.

    If the batches will be evened out with filler, nothing is dropped, and the last may be empty.
    """
    own = range(hosts.own, total, hosts.total)
    least, size = total // hosts.total, len(own)
    used, most, dropped = size, -(-total // hosts.total), 0
    if is_filled:
        return Share(own, -(-most // batch_size), used, dropped, size, is_filled)
    if drop_remainder:
        used = most = least - least % batch_size
    elif hosts.equal_sizes or -(-most // batch_size) > least:  # No host may run out of batches.
        used = most = least - least % hosts.devices
        dropped = total - used * hosts.total
    return Share(own, -(-most // batch_size), used, dropped, size)


def check_share(
    share: Share, available: int, hosts: Hosts, batch_size: int, drop_remainder: bool
) -> None:
    """Refuse a share of `available` samples that gives no batch, or none that the devices take."""
    if batch_size % hosts.devices:
        raise ArgumentError(
            f"batch_size={batch_size} cannot be dealt out to this host's {hosts.devices} devices. "
            f"Use a multiple of {hosts.devices}."
        )
    if not share.is_filled and (not share.steps or available < hosts.total):
        where = f" over {hosts.total} hosts" if hosts.total > 1 else ""
        cause = "`drop_remainder=True`" if drop_remainder else "Sharing them out"
        raise ArgumentError(
            f"{cause} leaves no batch: there are {available} samples{where}, and "
            f"batch_size={batch_size}. Use a smaller batch or fewer hosts, or keep the remainder."
        )


def names_digest(source: Source, samples: Samples, ordered: bool = False) -> int:
    """A 64-bit digest of which samples these are and, with `ordered`, of their order.

    Where their numbers say as much, a very long list is digested by those and some of its names.
    """
    hashes_of = functools.partial(identity_hashes, source)
    if len(samples) <= _MOST_NAMED or not (ordered or _is_known_by_number(source)):
        return digest_of_hashes(hashes_of, samples, ordered)
    is_range = isinstance(samples, range)
    numbers = ascii(samples).encode() if is_range else as_bytes(as_array(samples).astype(np.int64))
    some = take(samples, spread(len(samples), _NAMED_OF_MORE))
    return int(xxhash.xxh3_64_intdigest(numbers, digest_of_hashes(hashes_of, some, ordered)))


def _is_known_by_number(source: Source) -> bool:
    numbers = np.zeros(1, np.int64)
    return source.identities(numbers) is numbers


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
