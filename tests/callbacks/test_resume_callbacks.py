"""Resume among other callbacks."""

import copy
import threading
import types

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.callbacks.test_resume import StopAt, Stopped
from tests.support.helpers import Numbered
from tests.support.models import recording_model


class Decay(keras.callbacks.Callback):
    """Sets the rate after each step, from a count of its own."""

    def on_train_begin(self, logs=None):
        self.state = {"steps": np.int64(0), 3: (np.float32([0.5]), None)}

    def on_train_batch_end(self, batch, logs=None):
        self.state["steps"] += 1
        self.model.optimizer.learning_rate = self.state[3][0][0] / (20 + self.state["steps"])

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


@pytest.mark.backends
@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("extra", ["plateau", "own"])
def test_other_callbacks_go_on_where_they_stopped_wherever_resume_stands(tmp_path, place, extra):
    x, stock = np.ones((8, 1), np.float32), keras.callbacks

    def run(name, stop=None):
        data = ks.ArraySequence(x, x * 10, batch_size=4, seed=0, workers=0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
        model.compile(keras.optimizers.SGD(0.0125), "mse")
        callbacks = [
            stock.ModelCheckpoint(tmp_path / f"{name}.keras", save_best_only=True),
            stock.EarlyStopping(patience=5, restore_best_weights=True),
            stock.ReduceLROnPlateau(patience=3, factor=0.5) if extra == "plateau" else Decay(),
            StopAt(stop or -1),
        ]
        callbacks.insert(place, ks.callbacks.Resume(data, tmp_path / name, save_freq=1))
        fit = model.fit(data, validation_data=(x, x), epochs=12, verbose=0, callbacks=callbacks)
        best = keras.saving.load_model(tmp_path / f"{name}.keras")
        ends = [*model.get_weights(), *best.get_weights(), fit.history["loss"][-1], fit.epoch[-1]]
        return [np.asarray(value).tolist() for value in ends]

    with pytest.raises(Stopped):
        run("broken", stop=8)
    assert run("broken") == run("whole")


def test_state_that_cannot_be_saved_or_is_missing_is_named(tmp_path):
    data = ks.StreamSequence(Numbered(8), batch_size=2, workers=0)

    def fit(*callbacks):
        resume = ks.callbacks.Resume(data, tmp_path, 1)
        recording_model()[0].fit(data, verbose=0, callbacks=[resume, *callbacks])

    unsavable = Decay()
    unsavable.get_state = lambda: {"file": tmp_path}
    with pytest.raises(ks.KerasStreamError, match=r"cannot save Decay.*nothing is pickled"):
        fit(unsavable)
    with pytest.raises(Stopped):
        fit(StopAt(3))
    with pytest.warns(ks.KerasStreamWarning, match=r"no state for 'EarlyStopping\(loss\)"):
        fit(keras.callbacks.EarlyStopping("loss"))


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def apply_gradients(self, pairs):
        self.inner.apply_gradients(pairs)


def test_an_optimizer_in_a_wrapper_or_a_callback_goes_on_where_it_stopped(tmp_path):
    def steps(*more):
        held = [keras.optimizers.Adam() for _ in range(2)]
        variable = keras.Variable(np.ones(2, np.float32))
        for optimizer in held:
            optimizer.build([variable])

        class Steps(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                for optimizer in (self.model.wrapped, self.own["optimizer"]):
                    optimizer.apply_gradients([(keras.ops.ones(2), variable)])

        def callbacks(data, model):
            model.wrapped, stepper = Wrapper(held[0]), Steps()
            stepper.own = {"optimizer": held[1]}
            return [ks.callbacks.Resume(data, tmp_path, 1), stepper, *more]

        steps_trained(callbacks)
        return [int(optimizer.iterations.numpy()) for optimizer in held]

    with pytest.raises(Stopped):
        steps(StopAt(7))
    assert steps() == [8, 8]


@pytest.mark.parametrize("holder", ["model", "callback"])
def test_an_optimizer_that_cannot_be_saved_is_refused(tmp_path, holder):
    def callbacks(data, model):
        other = keras.callbacks.Callback()
        (model if holder == "model" else other).held = types.SimpleNamespace(own=Wrapper(None))
        return [ks.callbacks.Resume(data, tmp_path), other]

    with pytest.raises(ks.KerasStreamError, match="cannot save the optimizer Wrapper"):
        steps_trained(callbacks)


@pytest.mark.backends
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="it trains with torch.optim")
def test_a_torch_optimizer_and_its_scheduler_resume_exactly(tmp_path):
    import torch

    class Model(keras.Sequential):
        def train_step(self, data):
            self.zero_grad()
            loss = ((self(data[0]) - keras.ops.convert_to_tensor(data[1])) ** 2).mean()
            loss.backward()
            self.own.step()
            return {"loss": loss.detach()}

    def run(name, stop=-1, more=()):
        x = np.arange(8, dtype=np.float32)[:, None]
        data = ks.ArraySequence(x, x * 3, batch_size=2, seed=0, workers=0)
        model = Model([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile()
        model.own = torch.optim.Adam([*model.parameters(), *more], lr=0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(model.own, [3, 9], 0.5)
        decay = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: scheduler.step()
        )
        callbacks = [ks.callbacks.Resume(data, tmp_path / name, 1), decay, StopAt(stop)]
        model.fit(data, epochs=3, callbacks=callbacks, verbose=0)
        return [weight.tolist() for weight in model.get_weights()]

    with pytest.raises(Stopped):
        run("broken", stop=7)
    assert run("broken") == run("whole")
    with pytest.raises(ks.KerasStreamError, match="optimizer Adam trains: 1 of its 3"):
        run("loose", more=[torch.zeros(1, requires_grad=True)])


@pytest.mark.backends
def test_each_trial_of_a_tuner_gets_copies_and_a_backup_of_its_own(tmp_path):
    data = ks.StreamSequence(Numbered(8), batch_size=2, workers=0)
    given = [ks.callbacks.InputMonitor(data, False), ks.callbacks.Resume(data, tmp_path, 1)]

    def trial(number, *more, rate=0.1):
        tuners = keras.callbacks.Callback()
        chosen = types.SimpleNamespace(values={"rate": rate})
        tuners.trial = types.SimpleNamespace(trial_id=str(number), hyperparameters=chosen)
        model, recorder = recording_model()
        steps = []
        count = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda n, logs: steps.append(n))
        fit = model.fit(data, verbose=0, callbacks=[*copy.deepcopy(given), tuners, count, *more])
        assert "input_wait" in fit.history
        assert sorted(recorder.seen()) == list(range(8))
        return steps

    with pytest.raises(Stopped):
        trial(0, StopAt(3))
    assert trial(1) == trial(0, rate=0.5) == [0, 1, 2, 3]
    assert trial(0) == [2, 3]


def steps_trained(make_callbacks, **options):
    data = ks.StreamSequence(Numbered(8), batch_size=2, seed=0, workers=0)
    model, recorder = recording_model()
    model.fit(data, verbose=0, callbacks=make_callbacks(data, model), **{"epochs": 2, **options})
    return recorder.seen()


@pytest.mark.backends
def test_a_later_callback_begins_with_the_restored_model(tmp_path):
    found = []

    def callbacks(data, model, *more):
        def look(logs):
            found.append(int(model.optimizer.iterations.numpy()))

        begin = keras.callbacks.LambdaCallback(on_train_begin=look)
        return [ks.callbacks.Resume(data, tmp_path, 1), begin, *more]

    with pytest.raises(Stopped):
        steps_trained(lambda *given: callbacks(*given, StopAt(7)))
    steps_trained(callbacks)
    assert found == [0, 6]


def test_a_run_that_early_stopping_ended_goes_on_only_with_more_patience(tmp_path):
    def steps(patience):
        stop = keras.callbacks.EarlyStopping("loss", 1e9, patience)
        seen = steps_trained(
            lambda data, _: [ks.callbacks.Resume(data, tmp_path, delete_checkpoint=False), stop],
            epochs=8,
        )
        return len(seen) // 2

    assert [steps(2), steps(2), steps(3)] == [12, 12, 16]


@pytest.mark.parametrize("way", ["nested", "own list", "two"])
def test_each_way_to_pass_resume_is_exact(tmp_path, way):
    def callbacks(data, model, stop=-1):
        resume, stop = ks.callbacks.Resume(data, tmp_path / "often", 1), StopAt(stop)
        if way == "own list":
            return keras.callbacks.CallbackList([resume, stop], add_history=True, model=model)
        if way == "two":
            return [ks.callbacks.Resume(data, tmp_path / "seldom"), resume, stop]
        return [keras.callbacks.CallbackList([resume]), stop]

    with pytest.raises(Stopped):
        steps_trained(lambda *given: callbacks(*given, 7))
    left = sorted(path.name for path in tmp_path.glob("*/*"))
    assert left == ["host0-step4.zip", "host0-step6.zip"][way != "two" :]
    assert steps_trained(callbacks) == steps_trained(lambda *_: [])
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.backends
def test_resume_without_a_list_stays_on_the_thread_of_fit(tmp_path):
    threads = []

    class Watched(ks.callbacks.Resume):
        def on_train_batch_end(self, batch, logs=None):
            threads.append(threading.current_thread())

    steps_trained(lambda data, _: Watched(data, tmp_path, 1))
    assert threads == [threading.current_thread()] * 8
