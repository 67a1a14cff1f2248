"""Divides samples between training and validation, and between hosts, by their keys alone."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.digest import hash_names
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order.samplers import SPLIT, Samples, as_array, derive_key, scramble, take
from keras_stream.source import Source, Stored


def identity_hashes(source: Source, indices: Array) -> Array:
    names = source.identities(indices)
    return names if isinstance(names, np.ndarray) else hash_names(names)


def choose_validation(
    identities: Array, fraction: float, classes: Array | None, groups: Array | None, seed: int
) -> Array:
    """Return a mask that is True for the samples of the validation half."""
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ArgumentError(
            f"The validation fraction must be between 0 and 1, such as 0.2. Received: {fraction!r}."
        )
    if classes is None:
        classes = np.zeros(len(identities), np.int32)
    classes = np.unique(classes, return_inverse=True)[1]
    if groups is not None:
        identities = hash_names(str(group).encode("utf-8", "replace") for group in groups.tolist())
    # A file that is listed twice is a group of two: it must not be on both sides either.
    units, unit_of = np.unique(scramble(identities, derive_key(seed, SPLIT)), return_inverse=True)
    if len(units) < 2:
        raise ArgumentError(
            f"A split needs at least 2 {'samples' if groups is None else 'groups'}. "
            f"Found {counted(len(units), 'distinct one')}."
        )
    quotas = _quotas(np.bincount(classes), float(fraction))
    if len(units) == len(unit_of):
        return _first_of_each_class(unit_of, classes, quotas)
    chosen: Array = _whole_groups(unit_of, classes, quotas)[unit_of]
    return chosen


def _quotas(sizes: Array, fraction: float) -> Array:
    """Share the validation samples out to the classes, by largest remainder."""
    total = min(max(1, int(sizes.sum() * fraction + 1e-9)), sizes.sum() - 1)
    exact = sizes * fraction
    quotas: Array = np.minimum(np.floor(exact + 1e-9).astype(np.int64), sizes - 1)
    # A class gives up its last training sample only if no other class has one to spare.
    claims = np.lexsort((quotas - exact, quotas > 0, quotas + 1 == sizes))
    quotas[claims[: max(0, total - quotas.sum())]] += 1
    return quotas


def _first_of_each_class(ranks: Array, classes: Array, quotas: Array) -> Array:
    order = np.lexsort((ranks, classes))
    sizes = np.bincount(classes)
    place_in_class = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    mask = np.zeros(len(order), bool)
    mask[order] = place_in_class < np.repeat(quotas, sizes)
    return mask


def _whole_groups(group_of: Array, classes: Array, quotas: Array) -> Array:
    """Go through the shuffled groups and take each that brings the classes nearer their quotas."""
    pairs, counts = np.unique(group_of.astype(np.int64) * len(quotas) + classes, return_counts=True)
    starts = np.searchsorted(pairs // len(quotas), np.arange(group_of.max() + 2)).tolist()
    members = list(zip((pairs % len(quotas)).tolist(), counts.tolist(), strict=True))
    wanted, sizes = quotas.tolist(), np.bincount(classes).tolist()
    gains = np.zeros(len(starts) - 1)
    for group in range(len(gains)):
        own = members[starts[group] : starts[group + 1]]
        gains[group] = sum(count * (2 * wanted[kind] - count) / sizes[kind] for kind, count in own)
        if gains[group] > 0:
            for kind, count in own:
                wanted[kind] -= count
    chosen = gains > 0
    if not chosen.any():
        chosen[gains.argmax()] = True
    if chosen.all():
        chosen[gains.argmin()] = False
    return chosen


def group_values(groups: Any, source: Source, indices: Array) -> Array:
    """One value per sample, from a list of them or a function of the key."""
    if callable(groups):
        groups = [groups(source.key(index)) for index in indices.tolist()]
    values = np.fromiter(groups, object) if np.iterable(groups) else np.empty(0)
    if isinstance(groups, str | dict) or len(values) != len(indices):
        raise ArgumentError(
            f"`groups` needs one value for each of the {len(indices):,} samples, or a function "
            f"of a sample's key. Received a {type(groups).__name__} with {len(values):,}."
        )
    return values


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
