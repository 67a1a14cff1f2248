"""Finds out by trial whether a Keras layer mixes samples, and by which shares."""

import contextlib

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.bridge.seeded_layer import SeededLayer, layers_within
from keras_stream.errors import ArgumentError

Shape = tuple[int, ...]
TRIAL_SIZE = 4
"""The number of samples in a made-up batch."""
_MIXING_TRIAL_SIZE = 24
_MADE_UP_IMAGE = (16, 16, 3)


def trial_seeds(layer: SeededLayer, usual: int) -> range:
    """The draws to try. A layer that is not Keras's own may act only now and then."""
    return range(usual if layer.is_of_keras or not layer.training else 16)


def mixes_made_up_images(layer: SeededLayer) -> bool | None:
    """Whether it mixes samples, before any are read. `None` if it takes no such images."""
    answers: list[bool | None] = []
    # A user's layer may call those within it too rarely for a trial to see.
    for one in [layer.layer] if layer.is_of_keras else layers_within(layer.layer):
        try:
            # A call would build the user's layer for the wrong shape, or change its weights.
            copy = one if one.built and not one.weights else type(one).from_config(one.get_config())
            answers.append(mixes(SeededLayer(copy, training=True), _MADE_UP_IMAGE))
        except Exception:
            answers.append(None)
    return any(answers) or answers[0]


def mixes(layer: SeededLayer, shape: Shape) -> bool:
    """True if changing some samples of a batch changes what the layer makes of the others.

    They only trade places, so a layer that uses the batch's mean or histogram does not count.
    """
    rng, is_simple = np.random.default_rng(0), len(layers_within(layer.layer)) == 1
    # Keras's policies, such as `RandAugment`, can take seconds for a call.
    is_policy = layer.is_of_keras and layer.is_for_images and not is_simple
    count, draws = (8, 1) if is_policy else (_MIXING_TRIAL_SIZE, 2)
    changed, kept = np.split(rng.permutation(count), 2)
    # Each value range has something to show: from 0 to 1, and from 0 to 255.
    batch = (rng.random((count, *shape)) ** 8 * 255).astype(np.float32)
    # Where one inner layer follows another, the first has changed that histogram a little.
    tolerance = 0.01 if is_simple else 0.25

    def differ(one: Array, other: Array) -> bool:
        return bool(_means(np.abs(one - other)).max() > tolerance * np.abs(one - one.mean()).mean())

    for seed in trial_seeds(layer, draws):
        first, other = layer(batch, seed), batch.copy()
        other[changed] = batch[np.roll(changed, 1)]
        if not differ(first[kept], layer(other, seed)[kept]):
            continue
        if np.allclose(first, layer(batch, seed)):
            return True
        # Its draws do not repeat, so results cannot be compared. NaN shows in a single one.
        other[changed] = np.nan
        if np.isnan(layer(other, seed)[kept]).any():
            return True
    return False


def mixes_labels_rightly(layer: SeededLayer, shape: Shape) -> bool:
    """True if the layer takes labels, and mixes them by the shares that the pixels have."""
    levels, rows = _levels(TRIAL_SIZE), np.eye(TRIAL_SIZE, dtype=np.float32)
    # A rectangle's share may be taken before its edges are rounded to pixels.
    tolerance = 0.01 + sum(1 / side for side in shape[:2])
    with contextlib.suppress(Exception):  # Many layers take no labels.
        for seed in trial_seeds(layer, 2):
            results = layer.with_targets(_plain(levels, shape), seed, labels=rows)
            if not np.allclose(
                _means(results["images"]), results["labels"] @ levels, atol=tolerance
            ):
                return False
        return True
    return False


def read_shares(layer: SeededLayer, batch_shape: Shape, seed: int) -> Array:
    """The share of each sample (column) in each result (row), from one call for each sample."""
    count, shape = batch_shape[0], batch_shape[1:]
    dark = _means(layer(_plain(np.zeros(count), shape), seed))

    def response(levels: Array) -> Array:
        change: Array = _means(layer(_plain(levels, shape), seed)) - dark
        return change

    parts, levels = np.stack([response(row) for row in np.eye(count)], axis=1), _levels(count)
    with np.errstate(all="ignore"):
        totals = parts.sum(axis=1)
        shares: Array = parts / totals[:, None]
        adds_up = np.allclose(response(levels) / totals, shares @ levels, atol=0.01)
    if not (adds_up and shares.min() > -0.01):
        raise ArgumentError(
            f"{layer.name} mixes samples, but the labels cannot follow: its result is no blend "
            "that repeats for a seed. Give it as a list of layers that each do one thing and draw "
            "from a `keras.random.SeedGenerator`, or use `ks.augment.MixUp` or `CutMix`."
        )
    return np.maximum(shares, 0).astype(np.float32)


def _levels(count: int) -> Array:
    return np.random.default_rng(0).permutation(np.linspace(0.05, 0.95, count))


def _plain(levels: Array, shape: Shape) -> Array:
    """A batch in which each sample has one value throughout."""
    column = levels.astype(np.float32).reshape(-1, *[1] * len(shape))
    return np.broadcast_to(column, (len(levels), *shape)).copy()


def _means(batch: Array) -> Array:
    means: Array = batch.reshape(len(batch), -1).mean(axis=1, dtype=np.float64)
    return means
