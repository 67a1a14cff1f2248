"""Chooses the samples of a view from those of another."""

from typing import Any

import numpy as np

from keras_stream._util.checks import check_flag, check_integer, some_of
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order import by_time, recordings, splits, strata
from keras_stream.order.samplers import FIXED_ORDER, derive_key, shuffled_range
from keras_stream.order.samples import as_array, take
from keras_stream.overlapping import Overlapping


def _criteria(
    view: strata.View, stratify: Any, groups: Any, seed: int, sides: int = 2
) -> tuple[Array, Array | None, Array | None, int]:
    """The identities, classes, groups and seed that a split or folds go by."""
    if groups is not None:
        groups = recordings.joined_groups(view, strata.per_sample(view, "groups", groups), sides)
    return (
        splits.whole_hashes(view.source, as_array(view.samples)),
        strata.to_stratify_by(view, stratify),
        groups,
        check_integer("seed", seed, 0),
    )


def _windows(view: strata.View, stratify: Any, groups: Any) -> Overlapping | None:
    """The source, if it is one of windows that share rows."""
    source, *sides = view.sources
    if any(isinstance(side, Overlapping) for side in sides):
        raise ArgumentError(
            "Windows share rows, so they are split by time, which joined sequences do not have. "
            "Split each sequence first, and join the parts."
        )
    if not isinstance(source, Overlapping):
        return None
    if groups is None and not strata.is_flag(stratify):
        raise ArgumentError("Windows are split by time, so `stratify` needs `groups`.")
    return source


def split(
    view: strata.View,
    fraction: float,
    stratify: Any = True,
    groups: Any = None,
    seed: int = 0,
    shuffle: bool = True,
    gap: int = 0,
) -> tuple[Array, Array]:
    """The samples for training, and those for validation."""
    check_flag("shuffle", shuffle)
    recordings.check_several_scenes(view)
    indices, gap = as_array(view.samples), check_integer("gap", gap, 0)
    if (windows := _windows(view, stratify, groups)) and groups is None:
        return by_time.split(windows, indices, fraction, gap)
    if not shuffle and groups is None and strata.is_flag(stratify):
        start = len(indices) - splits.validation_size(len(indices), fraction)
        start = recordings.nearest_cut(view, start)
        if start <= gap:
            raise ArgumentError(
                f"`gap={gap}` leaves none of the {len(indices):,} samples for training."
            )
        return indices[: start - gap], indices[start:]
    if gap or not shuffle:
        raise ArgumentError(
            "`shuffle=False` keeps the end for validation. `gap` needs it, and `groups` and values "
            "for `stratify` do not go with it."
        )
    identities, classes, groups, seed = _criteria(view, stratify, groups, seed)
    if strata.is_flag(stratify) and classes is not None and strata.are_numbers(view, classes):
        classes = splits.with_rare_as_one(classes, fraction)
    chosen = splits.choose_validation(fraction, identities, classes, groups, seed)
    if windows:
        by_time.check_apart(windows, indices, chosen)
    return indices[~chosen], indices[chosen]


def folds(
    view: strata.View, count: int, stratify: Any, groups: Any, seed: int
) -> list[tuple[Array, Array]]:
    """For each fold, the samples for training and those for validation."""
    indices, count = as_array(view.samples), check_integer("count", count, 2)
    recordings.check_several_scenes(view)
    if (windows := _windows(view, stratify, groups)) and groups is None:
        return by_time.folds(windows, indices, count)
    fold_of = splits.choose_folds(count, *_criteria(view, stratify, groups, seed, count))
    if windows:
        by_time.check_apart(windows, indices, fold_of)
    return [(indices[fold_of != fold], indices[fold_of == fold]) for fold in range(count)]


def sample(view: strata.View, count: int, seed: int) -> Array:
    """Some of the samples, with the classes in proportion."""
    count, seed = check_integer("count", count, 1), check_integer("seed", seed, 0)
    if count >= len(view.samples):
        return as_array(view.samples)
    classes = strata.to_stratify_by(view, True)
    return splits.choose_some(count, view.source, view.samples, classes, seed)


def shuffled(view: strata.View, seed: int) -> Array:
    key = derive_key(check_integer("seed", seed, 0, "None"), FIXED_ORDER)
    return as_array(view.samples)[shuffled_range(len(view.samples), key)]


def subset(view: strata.View, selection: Any) -> Array:
    """The samples at some places, which a slice, a mask or a list of integers gives."""
    total = len(view.samples)
    if isinstance(selection, tuple) and len(selection) == 1 and np.ndim(selection[0]) == 1:
        (selection,) = selection  # As `numpy.where` gives it.
    if isinstance(selection, slice):
        selection = range(total)[selection]
    places = np.array(list(selection) if np.iterable(selection) else [None])
    if places.dtype == bool and places.shape == (total,):
        places = np.flatnonzero(places)
    if not places.size:
        raise ArgumentError("`selection` has no samples.")
    if places.ndim != 1 or places.dtype.kind not in "iu":
        raise ArgumentError(
            f"`selection` must be integers, or True or False for each of the {total:,} samples. "
            f"Received {places.dtype} of shape {places.shape}."
        )
    if (outside := places[(places < -total) | (places >= total)]).size:
        raise ArgumentError(
            f"`selection` has {some_of(outside.tolist())}, but there are {total:,} samples."
        )
    places = places.astype(np.int64) % total
    numbers, counts = np.unique(places, return_counts=True)
    if counts.max() > 1:
        raise ArgumentError(
            f"`selection` has {some_of(numbers[counts > 1].tolist())} more than once. A mask must "
            "be True and False. To repeat samples, use `ks.mix` or `balance`."
        )
    return take(view.samples, places)
