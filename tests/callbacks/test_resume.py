import json
import os
import signal
import threading
import time

import keras
import numpy as np
import pytest

import keras_stream as ks
from keras_stream.callbacks.training_state import variables_of
from tests.support.helpers import Numbered, as_bytes, ids, image_folder, save_image, start_script
from tests.support.models import compile_or_skip, recording_model


class Stopped(Exception):
    pass


class StopAt(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.left = step

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise Stopped


def jitter(x, y, rng):
    return x / 10 + rng.random(x.shape, np.float32), y


def train(
    backup,
    stop=None,
    seed=0,
    compile_options=None,
    data_options=None,
    save_freq=1,
    delete=True,
    **fit_options,
):
    keras.utils.set_random_seed(seed)
    options = {"batch_size": 4, "augment": jitter, "workers": 0, **(data_options or {})}
    data = ks.StreamSequence(Numbered(18, 2), **options)
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(4), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    )
    compile_or_skip(model, "adam", "mse", metrics=["mae"], **(compile_options or {}))
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5)]
    callbacks += [ks.callbacks.Resume(data, backup, save_freq, delete)] if backup else []
    callbacks += [StopAt(stop)] if stop else []
    history = model.fit(data, verbose=0, callbacks=callbacks, **{"epochs": 2, **fit_options})
    return as_bytes([tuple(model.get_weights())]), [
        history.history[name][-1] for name in ("loss", "mae")
    ]


@pytest.mark.backends
@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({}, range(1, 11)),
        ({"steps_per_epoch": 3, "epochs": 4}, (2, 5, 6, 11)),
        ({"compile_options": {"steps_per_execution": 2}}, (2, 3, 5)),
        ({"data_options": {"shuffle": False}, "shuffle": False, "save_freq": 3}, (2, 9)),
    ],
    ids=["every step", "steps_per_epoch", "steps_per_execution", "unshuffled"],
)
def test_a_stop_at_any_step_ends_like_an_unbroken_run(tmp_path, options, stops):
    weights, logs = train(None, **options)
    for stop in stops:
        with pytest.raises(Stopped):
            train(tmp_path, stop, **options)
        # Another seed: all that is random must come from the backup.
        resumed, resumed_logs = train(tmp_path, seed=int(bool(os.listdir(tmp_path))), **options)
        assert resumed == weights, stop
        assert resumed_logs == pytest.approx(logs)
        assert not os.listdir(tmp_path)


SCRIPT = """
    import os, signal, sys, zipfile
    import keras
    from tests.callbacks import test_resume
    how, workers = sys.argv[1], int(sys.argv[2])
    class Trouble(test_resume.StopAt):
        def on_train_batch_begin(self, batch, logs=None):
            self.left -= 1
            if not self.left and how == "term":
                os.kill(os.getpid(), signal.SIGTERM)
            if not self.left and how == "kill":
                zipfile.ZipFile.close = lambda archive: os.kill(os.getpid(), signal.SIGKILL)
        def on_train_batch_end(self, batch, logs=None):
            pass
    test_resume.StopAt = Trouble
    every = 100 if how == "term" else 1
    test_resume.train("backup", 8, save_freq=every, data_options={"workers": workers})
"""


@pytest.mark.backends
@pytest.mark.parametrize(("how", "step"), [("kill", 7), ("term", 8)])
def test_a_kill_in_mid_save_and_sigterm(tmp_path, how, step):
    process = start_script(tmp_path, SCRIPT, how, 2)
    errors = process.communicate()[1]
    assert process.returncode == -signal.Signals[f"SIG{how.upper()}"], errors
    assert [path.name for path in (tmp_path / "backup").glob("host*")] == [f"host0-step{step}.zip"]
    assert train(tmp_path / "backup", seed=5, data_options={"workers": 1})[0] == train(None)[0]
    assert not os.listdir(tmp_path / "backup")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.backends
def test_batches_before_the_stop_are_not_read_again(tmp_path):
    read = []
    options = {
        "epochs": 1,
        "data_options": {"transform": lambda x, y: read.append(x[0]) or (x, y), "shuffle": False},
    }
    with pytest.raises(Stopped):
        train(tmp_path, 4, **options)  # A step counts once all its callbacks have ended.
    time.sleep(0.3)  # Lets TensorFlow's abandoned prefetch thread finish.
    read.clear()
    train(tmp_path, **options)
    assert set(read) == set(range(12, 18))


@pytest.mark.backends
def test_a_kept_backup_lets_a_finished_run_go_on(tmp_path):
    train(tmp_path, epochs=1, delete=False)
    assert train(tmp_path, seed=1) == train(None)


class Noisy(keras.layers.Layer):
    def call(self, x):
        return x + keras.random.normal(keras.ops.shape(x))


@pytest.mark.backends
@pytest.mark.skipif(keras.backend.backend() == "jax", reason="JAX refuses draws without a seed")
def test_draws_without_a_seed_go_on_where_they_stopped(tmp_path):
    def run(seed, *callbacks):
        keras.backend.clear_session()  # Older Keras keeps its generator through a new seed.
        keras.utils.set_random_seed(seed)
        data = ks.StreamSequence(Numbered(18, 2), batch_size=4, workers=0)
        model = keras.Sequential([keras.Input((2,)), Noisy(), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(data, verbose=0, callbacks=[ks.callbacks.Resume(data, tmp_path, 1), *callbacks])
        return as_bytes([tuple(model.get_weights())])

    unbroken = run(0)
    with pytest.raises(Stopped):
        run(0, StopAt(2))
    assert run(1) == unbroken


@pytest.mark.backends
def test_optimizers_are_found_wherever_the_model_keeps_them():
    inner = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    inner.compile("adam", "mse")
    model = keras.Sequential([keras.Input((2,)), inner])
    model.compile("adam", "mse")
    model.others = {"critic": [keras.optimizers.Adam()]}
    optimizers = [model.optimizer, inner.optimizer, *model.others["critic"]]
    for optimizer in optimizers:
        optimizer.build(model.trainable_variables)
    saved = set(map(id, variables_of(model)))
    assert all(id(v) in saved for optimizer in optimizers for v in optimizer.variables)


def test_optimizers_that_a_train_step_builds_are_restored(tmp_path):
    if keras.backend.backend() != "tensorflow":
        pytest.skip("its step is written in TensorFlow")
    import tensorflow as tf

    class OwnStep(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(batch[0]) - 1) ** 2)
            self.own.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    def run(seed, *callbacks):
        keras.utils.set_random_seed(seed)
        data = ks.StreamSequence(Numbered(18, 2), batch_size=4, workers=0)
        model = OwnStep([keras.Input((2,)), keras.layers.Dense(1)])
        model.own = keras.optimizers.Adam()
        model.compile()
        model.fit(data, verbose=0, callbacks=[ks.callbacks.Resume(data, tmp_path, 1), *callbacks])
        return as_bytes([tuple(model.get_weights())])

    unbroken = run(0)
    with pytest.raises(Stopped):
        run(0, StopAt(3))
    assert run(1) == unbroken


def test_sigterm_is_not_held_back_in_a_later_fit(tmp_path):
    received = []
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append(1))
    try:
        with pytest.raises(Stopped):
            train(tmp_path, 2)
        data = ks.StreamSequence(Numbered(4), workers=0)
        terminate = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: signal.raise_signal(signal.SIGTERM)
        )
        recording_model()[0].fit(data, verbose=0, callbacks=[terminate])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert received == [1]


def run_on(backup, batch_size, *callbacks, steps_per_execution=1, hosts=None, **fit_options):
    """The samples that a model has got over all runs, and the epochs of this one."""
    data = ks.StreamSequence(Numbered(30), batch_size=batch_size, workers=0, **(hosts or {}))
    model, recorder = recording_model()
    compile_or_skip(model, "sgd", "mse", steps_per_execution=steps_per_execution)
    if fit_options.get("steps_per_epoch") == "a pass":
        fit_options["steps_per_epoch"] = len(data)
    resume = ks.callbacks.Resume(data, backup, 1)
    history = model.fit(data, epochs=2, verbose=0, callbacks=[resume, *callbacks], **fit_options)
    return recorder.seen(), history.epoch


@pytest.mark.backends
@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 2}, {"steps_per_epoch": "a pass"}], ids=str
)
def test_other_batch_sizes_twice_in_one_pass(tmp_path, options):
    for batch_size in (2, 4):
        with pytest.raises(Stopped):
            run_on(tmp_path, batch_size, StopAt(3), **options)
    seen, epochs = run_on(tmp_path, 3, **options)
    assert sorted(seen[:30]) == sorted(seen[30:]) == list(range(30))
    assert epochs == [0, 1] and not os.listdir(tmp_path)


def test_an_epoch_of_fixed_steps_goes_on_at_the_same_share(tmp_path):
    with pytest.raises(Stopped):
        run_on(tmp_path, 2, StopAt(3), steps_per_epoch=4)
    seen, epochs = run_on(tmp_path, 4, steps_per_epoch=2)
    assert len(set(seen)) == len(seen) == 16 and epochs == [0, 1]


def test_hosts_with_seeds_of_their_own_leave_the_pass_to_fewer(tmp_path):
    def host(number, total):
        return {"num_shards": total, "shard_index": number, "seed": number}

    for number in range(3):
        with pytest.raises(Stopped):
            run_on(tmp_path, 2, StopAt(3), hosts=host(number, 3))
    second, third = (
        ids(list(ks.StreamSequence(Numbered(30), batch_size=2, workers=0, **host(number, 3)))[:2])
        for number in (1, 2)
    )
    hidden = [path.rename(path.with_suffix(".hidden")) for path in tmp_path.glob("host2*")]
    with pytest.raises(ValueError, match="seed of each of the 3 earlier ones"):
        run_on(tmp_path, 5, hosts=host(0, 1))
    for path in hidden:
        path.rename(path.with_suffix(".zip"))
    seen, _ = run_on(tmp_path, 5, hosts=host(0, 1))
    assert sorted(seen[:22] + second + third) == sorted(seen[22:]) == list(range(30))
    assert not os.listdir(tmp_path)


def test_named_hosts_take_the_newest_backup_that_all_have(tmp_path):
    for number, stop in ((0, 4), (1, 3)):
        with pytest.raises(Stopped):
            run_on(tmp_path, 2, StopAt(stop), hosts={"num_shards": 2, "shard_index": number})
    with pytest.raises(Stopped):
        run_on(tmp_path, 5, StopAt(1), hosts={"num_shards": 2, "shard_index": 0})
    assert {path.name[6:] for path in tmp_path.iterdir()} == {"step1.zip", "step2.zip"}


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": "a pass"}], ids=str)
def test_too_few_samples_for_the_new_hosts_end_the_epoch(tmp_path, options):
    with pytest.raises(Stopped):
        run_on(tmp_path, 7, StopAt(5), **options)
    with pytest.warns(ks.KerasStreamWarning, match="2 of 30 samples are left out of the resumed"):
        seen, epochs = run_on(tmp_path, 5, hosts={"num_shards": 3, "shard_index": 2}, **options)
    assert sorted(seen[28:]) == list(range(2, 30, 3)) and epochs == [1]


def test_fit_goes_on_from_the_state_of_a_loop_over_unshuffled_data():
    first = ks.StreamSequence(Numbered(30), batch_size=2, shuffle=False, workers=0)
    for _ in zip(range(6), first, strict=False):
        pass
    for batch_size in (2, 4):
        later = first.with_options(batch_size=batch_size)
        later.set_state(first.get_state())
        model, recorder = recording_model()
        model.fit(later, verbose=0, initial_epoch=3, epochs=4)
        assert recorder.seen() == list(range(12, 30))


def test_other_conditions_are_refused_with_the_reason(tmp_path):
    with pytest.raises(Stopped):
        train(tmp_path, 2)
    for options, reason in (
        ({"data_options": {"drop_remainder": True}}, "`drop_remainder` was False and is now True"),
        ({"data_options": {"seed": 7}}, "`seed` was"),
        ({"steps_per_epoch": 2}, "`steps_per_epoch` was None"),
        ({"compile_options": {"weighted_metrics": ["mse"]}}, "optimizer or metrics have changed"),
    ):
        with pytest.raises(ValueError, match=reason):
            train(tmp_path, **options)


@pytest.mark.backends
def test_changed_data_goes_on_with_the_next_epoch_if_that_is_asked_for(tmp_path):
    def run(count, *callbacks, **options):
        data = ks.StreamSequence(Numbered(count), batch_size=4, workers=0)
        model, recorder = recording_model()
        resume = ks.callbacks.Resume(data, tmp_path, 1, **options)
        history = model.fit(data, epochs=3, verbose=0, callbacks=[resume, *callbacks])
        return history.epoch, recorder.seen(), int(model.optimizer.iterations.numpy())

    with pytest.raises(Stopped):
        run(16, StopAt(7))
    with pytest.raises(ValueError, match="on_changed_data"):
        run(20)
    epochs, seen, steps = run(20, on_changed_data="next_epoch")
    assert (epochs, steps) == ([2], 6 + 5)
    assert (sorted(seen[:16]), sorted(seen[24:])) == (list(range(16)), list(range(20)))


def test_a_checkpoint_that_is_new_to_the_backup_keeps_its_best_model(tmp_path):
    def run(*callbacks):
        data = ks.StreamSequence(Numbered(8), batch_size=2, workers=0)
        resume = ks.callbacks.Resume(data, tmp_path, 1)
        recording_model()[0].fit(data, verbose=0, callbacks=[resume, *callbacks])

    def checkpoint(**options):
        return keras.callbacks.ModelCheckpoint(best, "loss", save_best_only=True, **options)

    (best := tmp_path / "best.keras").write_text("the best so far")
    with pytest.raises(Stopped):
        run(StopAt(2))
    with pytest.raises(ValueError, match="initial_value_threshold"):
        run(checkpoint())
    with pytest.warns(ks.KerasStreamWarning, match="start anew"):
        run(checkpoint(initial_value_threshold=1e-9))
    assert best.read_text() == "the best so far"


@pytest.mark.filterwarnings("ignore:Skipped")
def test_batches_that_are_left_out_do_not_shift_the_position(tmp_path):
    def fail(x, y):
        if x[0] in (2, 3, 8, 9):
            raise ValueError("no good")
        return x, y

    def run(*callbacks):
        options = {"batch_size": 2, "shuffle": False, "on_error": "skip", "workers": 0}
        data = ks.StreamSequence(Numbered(10), transform=fail, **options)
        model, recorder = recording_model()
        model.fit(
            data,
            epochs=2,
            verbose=0,
            callbacks=[ks.callbacks.Resume(data, tmp_path, 1), *callbacks],
        )
        return recorder.seen()

    for stop in (3, 4):
        with pytest.raises(Stopped):
            run(StopAt(stop))
        assert run() == [0, 1, 4, 5, 6, 7] * 2


def test_state_for_loops_of_your_own(tmp_path):
    def make(**options):
        return ks.StreamSequence(Numbered(18), batch_size=4, augment=jitter, **options)

    data, seen, states = make(workers=0), [], []
    for _ in range(3):
        for batch in data:
            seen.append(batch)
            states.append(json.dumps(data.get_state()))
    for done, state in enumerate(states[:9], 1):
        again = make(workers=done % 2)
        again.set_state(json.loads(state))
        rest = [*again, *again]
        assert as_bytes(rest) == as_bytes(seen[done:][: len(rest)])
        assert len(rest) == 10 - done % 5
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        data.set_state({**json.loads(states[0]), "version": 3})


def test_the_state_follows_whichever_way_of_reading_came_last():
    def make():
        return ks.StreamSequence(Numbered(40), batch_size=4, seed=0, workers=0)

    def place(data):
        return data.get_state()["pass"], data.get_state()["step"]

    data = make()
    batches = iter(data)
    assert place(data) == (0, 0)
    next(batches), data[7]
    assert place(data) == (0, 1)
    del batches
    for _ in range(2):
        [data[i] for i in range(10)]
        assert place(data)[1] == 0
        data.on_epoch_end()
    [data[i] for i in range(5)]
    assert place(data) == (3, 5)
    again = make()
    again.set_state(data.get_state())
    assert as_bytes([again[5], again[6]]) == as_bytes([data[5], data[6]])
    assert place(again) == (3, 7)
    data = make()
    data[0], list(data), list(data)
    assert place(data) == (2, 0)


def test_state_format_1_is_what_was_released():
    data = ks.StreamSequence(Numbered(8), batch_size=3, workers=0)
    data.set_state(
        {
            "version": 1,
            "seed": 5,
            "pass": 0,
            "step": 1,
            "batch_size": 3,
            "num_samples": 8,
            "num_shards": 1,
            "shuffle": True,
            "drop_remainder": False,
            "balance": False,
            "buckets": None,
            "data": "1f58d5f183257a99527ed572",
        }
    )
    assert ids(data) == [2, 4, 3, 5, 0]


def test_state_follows_a_folder_that_moves_but_not_one_that_changes(tmp_path):
    state = ks.ImageFolderSequence(image_folder(tmp_path / "here", {"a": 3, "b": 3})).get_state()
    folder = (tmp_path / "here").rename(tmp_path / "there")
    ks.ImageFolderSequence(folder).set_state(state)
    save_image(folder / "a" / "001.png", np.full((12, 12, 3), 2, np.uint8))
    with pytest.raises(ValueError, match="data has changed"):
        ks.ImageFolderSequence(folder).set_state(state)


@pytest.mark.backends
@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="its steps always wait")
def test_steps_wait_for_no_logs_but_a_backup_waits_for_the_callbacks(tmp_path):
    class Lagging(keras.callbacks.Callback):
        """Takes in no step until the third has begun."""

        async_safe = True

        def __init__(self, stop=None):
            super().__init__()
            self.steps, self.stop, self.is_free = [], stop, threading.Event()

        def on_train_batch_begin(self, batch, logs=None):
            if batch >= 2:
                self.is_free.set()
            if batch == self.stop:
                raise Stopped

        def on_train_batch_end(self, batch, logs=None):
            assert self.is_free.wait(30)
            time.sleep(0.1)
            self.steps.append(batch)

        def get_state(self):
            return {"steps": list(self.steps)}

        def set_state(self, state):
            self.steps = state["steps"]

    def run(lagging):
        data = ks.StreamSequence(Numbered(12), batch_size=2, seed=1, workers=0)
        model, recorder = recording_model()
        model.fit(data, verbose=0, callbacks=[ks.callbacks.Resume(data, tmp_path, 3), lagging])
        return recorder.seen(), sorted(lagging.steps)

    unbroken = run(Lagging())
    with pytest.raises(Stopped):
        run(Lagging(stop=4))
    assert run(Lagging()) == unbroken
    assert unbroken[1] == list(range(6))
