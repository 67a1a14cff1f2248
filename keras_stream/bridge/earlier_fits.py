"""Refuses held-out samples that an earlier `fit` trained on, as with one model for all folds."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_stream.bridge.overlap import origin_of, was_picked_from
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.loader import Loader
from keras_stream.order.samples import Samples, as_array

_KEPT_SETS = 2
"""Each fold's validation set lies in the training set of the fold before."""
_WATCHED_WEIGHTS = 3


class _TrainingSet(NamedTuple):
    """Some samples of a source, which is not kept alive for this."""

    origin: "weakref.ref[Any]"
    samples: Samples

    @classmethod
    def of(cls, loader: Loader) -> "_TrainingSet":
        return cls(weakref.ref(origin_of(loader.pipeline, loader)), loader.samples)

    def is_of_same_data(self, loader: Loader) -> bool:
        return self.origin() is origin_of(loader.pipeline, loader)


class _Fits(NamedTuple):
    """The last sets that a model was trained on, and how that left a few of its weights."""

    sets: list[_TrainingSet]
    weights: dict[int, bytes]


_by_model: weakref.WeakKeyDictionary[Any, _Fits] = weakref.WeakKeyDictionary()


def _values(model: Any, places: Sequence[int]) -> dict[int, bytes]:
    weights = model.weights
    places = [place for place in places if place < len(weights)]
    return {place: keras.ops.convert_to_numpy(weights[place]).tobytes() for place in places}


def _smallest_trainable(model: Any) -> dict[int, bytes]:
    sizes = {at: np.prod(own.shape) for at, own in enumerate(model.weights) if own.trainable}
    return _values(model, sorted(sizes, key=sizes.__getitem__)[:_WATCHED_WEIGHTS])


def _sets_in(model: Any) -> list[_TrainingSet]:
    """What is still in its weights. Those may have been reset or loaded since."""
    fits = _by_model.get(model)
    return fits.sets if fits and _values(model, list(fits.weights)) == fits.weights else []


@contextlib.contextmanager
def noting(model: Any, training: Sequence[Loader]) -> Iterator[None]:
    """Goes around a `fit`. On several hosts, fetching a weight could wait for the others."""
    sets = _sets_in(model)
    _by_model.pop(model, None)
    if len(training) != 1 or training[0].hosts.total > 1:
        yield
        return
    (loader,), before = training, _smallest_trainable(model)
    yield
    if (after := _smallest_trainable(model)) != before:
        others = [own for own in sets if own.samples is not loader.samples]
        _by_model[model] = _Fits([*others, _TrainingSet.of(loader)][-_KEPT_SETS:], after)


def check_never_trained_on(model: Any, scored: Loader, training: Sequence[Loader] = ()) -> None:
    """Refuse samples that seem held out, since the latest training set has none of them.

    That is `training` if a `fit` is about to begin.
    """
    sets = [*_sets_in(model), *map(_TrainingSet.of, training)]
    if len(sets) < 2 or not sets[-1].is_of_same_data(scored):
        return
    *earlier, latest = (own.samples for own in sets if own.is_of_same_data(scored))
    earlier = [samples for samples in earlier if samples is not latest]
    if not earlier or np.isin(indices := as_array(scored.samples), as_array(latest)).any():
        return
    for samples in earlier:
        shared = int(np.isin(indices, as_array(samples)).sum())
        is_on_purpose = len(indices) == len(samples) or was_picked_from(scored, {len(samples)})
        if shared and not (shared == len(indices) and is_on_purpose):
            raise ArgumentError(
                f"An earlier `fit` has trained this model on {shared:,} of these {len(indices):,} "
                "held-out samples, so the score would be too good. Build a new model for each "
                "fold or split, or reset its weights."
            )
