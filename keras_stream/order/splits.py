"""Training and validation halves that depend only on keys, labels, groups and a seed."""

import numbers
from typing import Any

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.digest import hash_names
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order.permutation import SPLIT, derive_key, scramble
from keras_stream.source import Source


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
