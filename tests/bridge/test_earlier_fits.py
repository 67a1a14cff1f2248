"""One model for several folds would be scored on samples that it has trained on."""

import gc
import weakref

import keras
import numpy as np
import pytest

import keras_stream as ks

LEAK = "An earlier `fit` has trained this model on 8 of these 8 held-out samples"


@pytest.fixture
def seq():
    x = np.random.default_rng(0).random((24, 3), "float32")
    return ks.ArraySequence(x, x.sum(axis=1), batch_size=8, workers=0)


@pytest.fixture
def model():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.backends
def test_the_next_fold_is_refused_until_the_weights_are_reset(seq, model):
    first, (train, validation), _ = seq.folds(3)
    untrained = model.get_weights()
    for _ in range(2):  # Two stages on one fold are fine.
        model.fit(first[0], validation_data=first[1], verbose=0)
    with pytest.raises(ValueError, match=LEAK):
        model.fit(train, validation_data=validation, verbose=0)
    model.set_weights(untrained)
    model.fit(train, validation_data=validation, verbose=0)
    assert model.evaluate(validation, verbose=0) > 0


def test_evaluate_refuses_only_what_passes_for_held_out(seq, model):
    first, (train, validation), _ = seq.folds(3)
    for data in first[0], train, train:
        model.fit(data, verbose=0)
    with pytest.raises(ValueError, match=LEAK):
        model.evaluate(validation, verbose=0)
    for on_purpose in seq, train, first[0]:
        assert model.evaluate(on_purpose, verbose=0) > 0


def test_an_earlier_task_may_be_scored_for_what_is_forgotten(seq, model):
    earlier, later = seq.split(0.5)
    model.fit(earlier, verbose=0)
    for scored in earlier, earlier.sample(4):
        assert model.fit(later, validation_data=scored, verbose=0).history["val_loss"][0] > 0


def test_a_model_does_not_keep_its_data_alive(model):
    x = np.ones((8, 3), "float32")
    model.fit(ks.ArraySequence(x, x[:, 0], workers=0), verbose=0)
    watched = weakref.ref(x)
    del x
    gc.collect()
    assert watched() is None
