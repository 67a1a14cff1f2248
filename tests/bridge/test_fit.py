"""Exactly once, judged by what the model receives."""

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import Numbered, ids
from tests.support.models import pooling_model, recording_model

pytestmark = pytest.mark.backends

COUNT = 30
ALL = list(range(COUNT))


def sequence(count=COUNT, **options):
    return ks.StreamSequence(
        Numbered(count), **{"batch_size": 4, "seed": 1, "workers": 2, **options}
    )


def planned(passes, count=COUNT, **options):
    reference = sequence(count, workers=0, **options)
    return [number for _ in range(passes) for number in ids(reference)]


class StopAfter(keras.callbacks.Callback):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch + 1 >= self.steps


@pytest.mark.parametrize(
    ("model_options", "fit_options"),
    [
        ({}, {}),
        ({}, {"shuffle": False}),
        ({}, {"class_weight": {0: 1.0, 1: 2.0, 2: 3.0}}),
        ({"built": False}, {}),
        ({"steps_per_execution": 3}, {}),
        ({"steps_per_execution": 3, "built": False}, {}),
    ],
    ids=str,
)
def test_fit_sees_the_planned_order(model_options, fit_options):
    model, recorder = recording_model(**model_options)
    model.fit(sequence(), epochs=3, verbose=0, **fit_options)
    seen = recorder.seen()
    passes = [seen[at : at + COUNT] for at in range(0, len(seen), COUNT)]
    assert [sorted(one) for one in passes] == [ALL] * 3
    assert passes[0] != passes[1] != passes[2]
    assert seen == planned(3)


@pytest.mark.parametrize("count", [3, 7])
def test_probes_do_not_use_up_a_pass_of_one_or_two_batches(count):
    model, recorder = recording_model(built=False)
    model.fit(sequence(count, workers=0), epochs=3, verbose=0)
    assert recorder.seen() == planned(3, count)


@pytest.mark.parametrize("fit_shuffles", [True, False])
def test_unshuffled_sequence(fit_shuffles):
    model, recorder = recording_model()
    model.fit(sequence(shuffle=False), epochs=2, shuffle=fit_shuffles, verbose=0)
    seen = recorder.seen()
    assert sorted(seen[:COUNT]) == sorted(seen[COUNT:]) == ALL
    assert (seen == ALL * 2) != fit_shuffles


@pytest.mark.parametrize(("steps", "epochs"), [(3, 8), (1, 24), (12, 2)])
def test_steps_per_epoch_runs_on_through_the_pass(steps, epochs):
    model, recorder = recording_model()
    model.fit(sequence(), steps_per_epoch=steps, epochs=epochs, verbose=0)
    assert recorder.seen() == planned(3)


def test_validation_data():
    train, validation = sequence().split(0.3)
    model, recorder = recording_model()
    model.fit(train, validation_data=validation, epochs=2, verbose=0)
    held_out = ids(validation)
    assert recorder.seen(training=False) == held_out * 2
    assert sorted(recorder.seen()) == sorted(2 * [i for i in ALL if i not in held_out])


def test_one_sequence_for_training_and_validation_in_the_middle_of_a_pass():
    data = sequence()
    model, recorder = recording_model()
    model.fit(data, validation_data=data, steps_per_epoch=4, epochs=2, verbose=0)
    assert sorted(recorder.seen()) == ALL
    assert sorted(recorder.seen(training=False)) == sorted(ALL * 2)


def test_a_callback_that_reads_the_sequence_disturbs_nothing():
    data = sequence()
    peek = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: (data[0], len(data))
    )
    model, recorder = recording_model()
    model.fit(data, epochs=2, callbacks=[peek], verbose=0)
    assert recorder.seen() == planned(2)


def test_early_stopping_then_a_second_fit():
    data = sequence()
    model, recorder = recording_model()
    model.fit(data, epochs=5, callbacks=[StopAfter(3)], verbose=0)
    model.fit(data, epochs=2, verbose=0)
    plan = planned(3)
    assert recorder.seen() == plan[:12] + plan[COUNT:]


def test_short_fits_in_a_loop_do_not_repeat_the_same_batch():
    data = sequence()
    model, recorder = recording_model()
    for _ in range(3):
        model.fit(data, steps_per_epoch=1, verbose=0)
    plan = planned(3)
    assert recorder.seen() == plan[:4] + plan[COUNT:][:4] + plan[2 * COUNT :][:4]


@pytest.mark.parametrize("built", [True, False])
def test_evaluate(built):
    model, recorder = recording_model(built)
    loss = model.evaluate(sequence(), verbose=0)
    assert sorted(recorder.seen(training=False)) == ALL
    assert loss == pytest.approx(np.mean([(i - i % 3) ** 2 for i in ALL]), rel=1e-5)


@pytest.mark.parametrize(("built", "steps_per_execution"), [(True, 1), (False, 1), (True, 3)])
def test_predict_is_in_order(built, steps_per_execution):
    model, _ = recording_model(built, steps_per_execution=steps_per_execution)
    assert model.predict(sequence(), verbose=0)[:, 0].tolist() == ALL


def test_a_subclass_may_change_batches():
    class Doubled(ks.StreamSequence):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return 2 * x, y

    data = Doubled(Numbered(COUNT), batch_size=4, seed=1, workers=1)
    model, recorder = recording_model()
    model.fit(data, epochs=2, verbose=0)
    assert recorder.seen() + ids(data) == [2 * number for number in planned(3)]


def test_a_wrapper_on_keras_threads_still_sees_each_sample_once():
    class Wrapper(keras.utils.PyDataset):
        def __init__(self, inner):
            super().__init__(workers=2)
            self.inner = inner

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return self.inner[index]

    model, recorder = recording_model()
    model.evaluate(Wrapper(sequence()), verbose=0)
    model.evaluate(Wrapper(sequence()), verbose=0)
    assert sorted(recorder.seen(training=False)[-COUNT:]) == ALL


def test_dicts_tuples_and_sample_weights():
    samples = [
        ({"a": np.float32([i]), "b": np.int32([i, 1])}, (np.float32([0]), np.float32([0])))
        for i in range(10)
    ]
    a, b = keras.Input((1,), name="a"), keras.Input((2,), dtype="int32", name="b")
    total = keras.ops.sum(keras.ops.cast(b, "float32"), axis=1, keepdims=True)
    model = keras.Model({"a": a, "b": b}, (a * 1, total))
    model.compile(loss=("mae", "mae"))
    loss = model.evaluate(ks.StreamSequence(samples, batch_size=5), verbose=0, return_dict=True)
    assert loss["loss"] == pytest.approx(4.5 + 5.5)
    weighted = [(np.float32([1]), np.float32([0]), np.float32(i)) for i in range(10)]
    model, _ = recording_model()
    assert model.evaluate(ks.StreamSequence(weighted, workers=0), verbose=0) == pytest.approx(4.5)


def test_lengths_that_first_vary_late_reach_a_model_that_allows_them():
    samples = [(np.ones((5 if i < 9 else 8, 2), np.float32), np.float32(1)) for i in range(12)]
    data = ks.StreamSequence(samples, batch_size=2, shuffle=False, pad_to_largest=True, workers=0)
    assert pooling_model((None, 2)).predict(data, verbose=0).shape == (12, 1)
    assert [x.shape[1] for x, _ in data] == [5, 5, 5, 5, 8, 8]


def test_errors_stand_alone_inside_fit():
    def fail(x, y):
        if x[0] == 29:
            raise ValueError("no good")
        return x, y

    model, _ = recording_model()
    with pytest.raises(ks.KerasStreamError, match=r"(?s)sample '29'.*no good.*in fail"):
        model.fit(sequence(transform=fail, shuffle=False), verbose=0)


def test_text_reaches_tensorflow_and_is_refused_elsewhere():
    data = ks.StreamSequence([("a\0",), ("b\u00e9",)], shuffle=False, workers=0)
    assert data[0][0].tolist() == ["a\0", "b\u00e9"]
    if keras.backend.backend() != "tensorflow":
        with pytest.raises(ValueError, match="no string tensors"):
            recording_model()[0].predict(data, verbose=0)
        return
    lookup = keras.layers.StringLookup(vocabulary=["b\u00e9"])
    model = keras.Sequential([keras.Input((), dtype="string"), lookup])
    assert model.predict(data, verbose=0).tolist() == [0, 1]
