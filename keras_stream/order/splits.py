"""Divides samples between training and validation, by their keys alone."""

import itertools
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, is_real
from keras_stream._util.digest import hash_names
from keras_stream._util.trees import Array, in_blocks
from keras_stream.errors import ArgumentError
from keras_stream.order.samplers import SOME, SPLIT, derive_key, scramble
from keras_stream.order.samples import BLOCK, Samples, take
from keras_stream.source import PART_MARK, Source

_MANY_SINGLE_VALUES = 20
_SIZE_TOLERANCE = 0.1
"""How far a split by groups may miss its size in order to keep the classes in proportion."""


def identity_hashes(source: Source, indices: Array) -> Array:
    names = source.identities(indices)
    return names if isinstance(names, np.ndarray) else hash_names(names)


def whole_hashes(source: Source, indices: Array) -> Array:
    """As `identity_hashes`, but the segments of a recording all have that of their file."""
    names = source.identities(indices)
    if isinstance(names, np.ndarray):
        return names
    return hash_names(name.partition(PART_MARK)[0] for name in names)


def _checked_fraction(fraction: Any) -> float:
    if not is_real(fraction) or not 0 < fraction < 1:
        raise ArgumentError(
            f"The validation fraction must be between 0 and 1, such as 0.2. Received: {fraction!r}."
        )
    return float(fraction)


def validation_size(total: int, fraction: float) -> int:
    return min(max(1, int(total * _checked_fraction(fraction) + 1e-9)), max(1, total - 1))


def _numbered(classes: Array | None, count: int) -> Array:
    return (
        np.zeros(count, np.int32) if classes is None else np.unique(classes, return_inverse=True)[1]
    )


def _units(identities: Array, groups: Array | None, seed: int, least: int) -> tuple[int, Array]:
    """How many things can be placed apart, and the shuffled number of each sample's."""
    if groups is not None:
        identities = hash_names(str(group).encode("utf-8", "replace") for group in groups.tolist())
    # A file that is listed twice is a group of two: it must not be on both sides either.
    units, unit_of = np.unique(scramble(identities, derive_key(seed, SPLIT)), return_inverse=True)
    if len(units) < least:
        hint = ""
        if groups is None and len(identities) >= least:
            hint = " Samples of one file stay on one side."
            if len(units) == 1:
                hint += " To divide a recording, pass `groups`, or `shuffle=False` to `split`."
        raise ArgumentError(
            f"A split needs at least {least} {'samples' if groups is None else 'groups'}. "
            f"Found {counted(len(units), 'distinct one')}.{hint}"
        )
    return len(units), unit_of


def with_rare_as_one(classes: Array, fraction: float) -> Array:
    """Count the numbers that are too rare for a share as one class, if many occur only once.

    Each class keeps a sample for training, so the rarest prices would never be validated.
    """
    _, numbers, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    if (sizes == 1).sum() < _MANY_SINGLE_VALUES:
        return classes
    return np.where(sizes[numbers] * _checked_fraction(fraction) < 1, -1, numbers)


def choose_validation(
    fraction: float, identities: Array, classes: Array | None, groups: Array | None, seed: int
) -> Array:
    """Return a mask that is True for the samples of the validation half."""
    fraction, classes = _checked_fraction(fraction), _numbered(classes, len(identities))
    units, unit_of = _units(identities, groups, seed, 2)
    # Lots go by a class's samples, so that it does not matter which number the class has.
    lots = np.full(classes.max() + 1, units)
    np.minimum.at(lots, classes, unit_of)
    quotas = _quotas(np.bincount(classes), fraction, lots)
    if units == len(unit_of):
        return _first_of_each_class(unit_of, classes, quotas)
    chosen: Array = _whole_groups(unit_of, classes, quotas)[unit_of]
    return chosen


def choose_some(
    count: int, source: Source, samples: Samples, classes: Array | None, seed: int
) -> Array:
    """Exactly `count` of the samples, with the classes in proportion."""
    numbers = np.broadcast_to(0, len(samples)) if classes is None else _numbered(classes, 0)
    sizes = np.array([len(samples)]) if classes is None else np.bincount(numbers)
    exact = sizes.astype(float) * count / len(samples)
    quotas, key = np.floor(exact).astype(np.int64), derive_key(seed, SOME)
    claims = np.lexsort((scramble(np.arange(len(exact)), key), quotas - exact, quotas > 0))
    quotas[claims[quotas[claims] < exact[claims]][: count - quotas.sum()]] += 1
    # Only the best so far are kept, so a few of very many need little memory.
    places, ranks = np.zeros(0, np.int64), np.zeros(0, np.uint64)
    for block in in_blocks(range(len(samples)), max(4 * BLOCK, 4 * count)):
        hashes = scramble(identity_hashes(source, take(samples, block)), key)
        places, ranks = np.append(places, block), np.append(ranks, hashes)
        is_kept = _first_of_each_class(ranks, numbers[places], quotas)
        places, ranks = places[is_kept], ranks[is_kept]
    return take(samples, places)


def choose_folds(
    count: int, identities: Array, classes: Array | None, groups: Array | None, seed: int
) -> Array:
    """The fold in which each sample is validated."""
    classes = _numbered(classes, len(identities))
    units, unit_of = _units(identities, groups, seed, count)
    fold_of = np.zeros(units, np.int32)
    if units == len(unit_of):
        fold_of[np.lexsort((unit_of, classes))] = np.arange(units) % count
        return fold_of
    # The largest groups go first, each to the fold that has the least of its classes.
    sizes = np.bincount(classes)
    starts, all_kinds, counts = _classes_by_group(unit_of, classes)
    shares, totals = np.zeros((count, len(sizes))), np.zeros(count)
    for unit in np.argsort(-np.bincount(unit_of), kind="stable").tolist():
        own = slice(starts[unit], starts[unit + 1])
        kinds = all_kinds[own]
        added = counts[own] / sizes[kinds]
        crowding = (shares[:, kinds] * added).sum(axis=1).round(12)
        fold = fold_of[unit] = np.lexsort((totals, crowding))[0]
        shares[fold, kinds] += added
        totals[fold] += counts[own].sum()
    return fold_of[unit_of]


def _classes_by_group(group_of: Array, classes: Array) -> tuple[list[int], Array, Array]:
    """Where each group starts in the next two arrays: its classes, and its count of each."""
    span = int(classes.max()) + 1
    pairs, counts = np.unique(group_of.astype(np.int64) * span + classes, return_counts=True)
    starts = np.searchsorted(pairs // span, np.arange(group_of.max() + 2))
    return starts.tolist(), pairs % span, counts


def _quotas(sizes: Array, fraction: float, lots: Array) -> Array:
    """Share the validation samples out to the classes, by largest remainder and then by lot."""
    total = validation_size(int(sizes.sum()), fraction)
    exact = sizes * fraction
    quotas: Array = np.minimum(np.floor(exact + 1e-9).astype(np.int64), sizes - 1)
    # A class gives up its last training sample only if no other class has one to spare.
    claims = np.lexsort((lots, (quotas - exact).round(9), quotas > 0, quotas + 1 == sizes))
    quotas[claims[: max(0, total - quotas.sum())]] += 1
    return quotas


def _first_of_each_class(ranks: Array, classes: Array, quotas: Array) -> Array:
    order = np.lexsort((ranks, classes))
    sizes = np.bincount(classes, minlength=len(quotas))
    place_in_class = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    mask = np.zeros(len(order), bool)
    mask[order] = place_in_class < np.repeat(quotas, sizes)
    return mask


def _whole_groups(group_of: Array, classes: Array, quotas: Array) -> Array:
    """Go through the shuffled groups and take each that brings the classes nearer their quotas."""
    starts, kinds, counts = _classes_by_group(group_of, classes)
    members = list(zip(kinds.tolist(), counts.tolist(), strict=True))
    wanted, sizes = quotas.tolist(), np.bincount(classes).tolist()
    gains = np.zeros(len(starts) - 1)
    for group in range(len(gains)):
        own = members[starts[group] : starts[group + 1]]
        gains[group] = sum(count * (2 * wanted[kind] - count) / sizes[kind] for kind, count in own)
        if gains[group] > 0:
            for kind, count in own:
                wanted[kind] -= count
    chosen = gains > 0
    target, group_sizes = int(quotas.sum()), np.bincount(group_of)
    if abs(group_sizes[chosen].sum() - target) > _SIZE_TOLERANCE * target:
        groups = [members[start:end] for start, end in itertools.pairwise(starts)]
        chosen = _nearer_in_size(chosen, groups, quotas, sizes)
    if not chosen.any():
        chosen[gains.argmax()] = True
    if chosen.all():
        chosen[gains.argmin()] = False
    return chosen


def _nearer_in_size(
    chosen: Array, groups: list[list[tuple[int, int]]], quotas: Array, sizes: list[int]
) -> Array:
    """Choose anew with the size first, and keep whichever choice is nearer to it.

    Each of `groups` has its count of each class.
    """
    target, group_sizes = int(quotas.sum()), np.array([sum(n for _, n in own) for own in groups])
    fitted, taken, room = np.zeros(len(groups), bool), [0] * len(sizes), target

    def is_wanted(group: int) -> bool:
        return all(taken[kind] < quotas[kind] for kind, _ in groups[group])

    def leaves_some(group: int) -> bool:
        return all(taken[kind] + count < sizes[kind] for kind, count in groups[group])

    # A class goes wholly into validation only if the size cannot be reached otherwise.
    for rules in ([chosen.__getitem__], [is_wanted, leaves_some], [leaves_some], []):
        for group in np.flatnonzero(~fitted).tolist():
            if group_sizes[group] <= room and all(rule(group) for rule in rules):
                fitted[group], room = True, room - group_sizes[group]
                for kind, count in groups[group]:
                    taken[kind] += count
    smallest = np.where(fitted, np.inf, group_sizes).argmin()
    if group_sizes[smallest] < 2 * room:
        fitted[smallest], room = True, room - group_sizes[smallest]
    return fitted if abs(room) < abs(group_sizes[chosen].sum() - target) else chosen
