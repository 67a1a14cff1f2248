"""The hook into Keras, on this Keras and on altered copies of it."""

import inspect
import re
import sys
import time

import keras
import numpy as np
import pytest
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import py_dataset_adapter

import keras_stream as ks
from keras_stream.bridge import keras_hook
from keras_stream.bridge.feed import Feed
from keras_stream.bridge.keras_hook import FitLoop
from keras_stream.loader.parent.look_ahead import LookAhead
from tests.callbacks import test_resume
from tests.support.helpers import LIGHT, Numbered, ids, run_script
from tests.support.models import recording_model

on_each_backend = pytest.mark.backends
ALL = list(range(24))


def sequence(**options):
    return ks.StreamSequence(Numbered(24), **{"batch_size": 2, "seed": 1, "workers": 0, **options})


def alter_adapter(monkeypatch, old, new):
    """Have Keras use a copy of its adapter, from a file of another name, with this change."""
    source, space = inspect.getsource(py_dataset_adapter), {"__name__": "keras.altered"}
    assert re.search(old, source)
    source = re.sub(r"@keras_export\(.*\)", "", re.sub(old, new, source))
    exec(compile(source, "renamed.py", "exec"), space)
    monkeypatch.setattr(data_adapters, "PyDatasetAdapter", space["PyDatasetAdapter"])


def two_passes(**options):
    """What the model sees, where Keras calls its epoch hooks in the middle of each pass."""
    model, recorder = recording_model(built=False)
    model.fit(sequence(**options), steps_per_epoch=4, epochs=6, verbose=0)
    return recorder.seen()


def reads_past_a_resumed_epoch():
    """The JAX loop of older Keras keeps two batches ready, also on the CPU."""
    trainer = sys.modules.get("keras.src.backend.jax.trainer")
    return trainer is not None and hasattr(trainer.JAXEpochIterator, "_prefetch_numpy_iterator")


def resumed_and_unbroken(folder):
    with pytest.raises(test_resume.Stopped):
        test_resume.train(folder, 8)
    return test_resume.train(folder, seed=1)[0], test_resume.train(folder)[0]


@on_each_backend
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            r"_finite_generator|_output_signature|_standardize_batch|(?<=self\.)py_dataset",
            r"\g<0>2",
        ),
        ("_get_iterator", "_make_iterator"),
    ],
    ids=["names that we do not use", "the name that we use"],
)
def test_passes_and_resume_stay_exact_whatever_the_adapter_calls_things(
    old, new, monkeypatch, tmp_path
):
    alter_adapter(monkeypatch, old, new)
    planned = sequence()
    assert two_passes() == ids(planned) + ids(planned)
    if new == "_make_iterator" and reads_past_a_resumed_epoch():
        with pytest.raises(ks.KerasStreamError, match="end an epoch early"):
            resumed_and_unbroken(tmp_path)
    else:
        resumed, unbroken = resumed_and_unbroken(tmp_path)
        assert resumed == unbroken


@on_each_backend
def test_a_loop_that_we_do_not_know_is_fed_in_the_usual_way(monkeypatch):
    monkeypatch.setattr(keras_hook, "_BACKENDS", "keras.src.elsewhere.")
    monkeypatch.delattr(Feed, "direct_batches")
    planned = sequence()
    assert two_passes() == ids(planned) + ids(planned)


def test_an_epoch_that_cannot_be_ended_early_is_refused(monkeypatch):
    alter_adapter(monkeypatch, "_get_iterator", "_make_iterator")
    data = sequence()
    next(iter(data))
    data.set_state(data.get_state())
    with pytest.raises(Exception, match=r"does not know.*_get_iterator.*end an epoch early"):
        recording_model()[0].fit(data, verbose=0)


ALTERED_LOOP = """
    import importlib.machinery, re, sys
    old, new = sys.argv[1:]
    class Loader(importlib.machinery.SourceFileLoader):
        def get_code(self, name):
            if not re.fullmatch(r"keras\\.src\\.(trainers.*|backend\\.jax\\.trainer)", name):
                return plain(self, name)
            return compile(re.sub(old, new, self.get_source(name)), self.path, "exec")
    plain = importlib.machinery.SourceFileLoader.get_code
    importlib.machinery.SourceFileLoader.get_code = Loader.get_code
    from tests.bridge import test_keras_hook as test
    planned = test.sequence()
    assert test.two_passes() == test.ids(planned) + test.ids(planned)
    try:
        resumed, unbroken = test.resumed_and_unbroken("backup")
        print("exact" if resumed == unbroken else "wrong")
    except NotImplementedError:
        print("refused")
"""


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        pytest.param(r"\bEpochIterator\b", "Epochs", "refused", marks=pytest.mark.long),
        (r"self\._initial_epoch or ", "", "refused"),
        pytest.param(
            r"\bepoch_iterator\b(?! import)", "epochs_of_fit", "exact", marks=pytest.mark.long
        ),
    ],
)
def test_an_altered_training_loop(tmp_path, old, new, outcome):
    assert " ".join(run_script(tmp_path, ALTERED_LOOP, old, new, env=LIGHT).split()) == outcome


class Wrapper(keras.utils.PyDataset):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@on_each_backend
def test_a_wrapper_gets_a_new_pass_each_time_without_forwarding_any_hook():
    planned, wrapper = sequence(), Wrapper(sequence())
    model, recorder = recording_model(built=False)
    model.fit(wrapper, steps_per_epoch=4, epochs=6, verbose=0)
    assert recorder.seen() + ids(wrapper) == ids(planned) + ids(planned) + ids(planned)


@on_each_backend
def test_other_data_sets_are_read_as_ever():
    batches = [(np.float32([[n]]), np.float32([0])) for n in range(5)]
    model, recorder = recording_model()
    model.fit(Wrapper(batches), shuffle=False, verbose=0)
    assert recorder.seen() == ids(Wrapper(batches)) == list(range(5))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it is about tf.data")
def test_tensorflow_prefetches_a_few_batches_and_runs_no_autotuner():
    class Counting(ks.StreamSequence):
        handed_out = 0

        def __getitem__(self, index):
            self.handed_out += 1
            time.sleep(
                0.05 if index % 5 == 0 else 0
            )  # A buffer that runs dry makes the tuner grow it.
            return super().__getitem__(index)

    class Watching(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.dataset = FitLoop(self.model)._epochs.data_adapter.get_tf_dataset()
            self.probes, self.ahead = data.handed_out, []

        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.3 if batch % 15 == 14 else 0)
            self.ahead.append(data.handed_out - self.probes - batch - 1)

    data, watching = Counting(Numbered(60), batch_size=1, workers=0), Watching()
    recording_model()[0].fit(data, verbose=0, callbacks=[watching])
    assert 0 < max(watching.ahead) <= 3
    assert watching.dataset.options().autotune.enabled is False


@on_each_backend
@pytest.mark.parametrize("shuffle", [True, False])
def test_look_ahead_stays_full_under_shuffled_requests(shuffle, monkeypatch):
    data = ks.StreamSequence(Numbered(80), batch_size=2, shuffle=shuffle, workers=2)
    get, misses = LookAhead._get, []

    def counting_get(self, wanted):
        misses.append(wanted[0] not in self.under_way)
        return get(self, wanted)

    monkeypatch.setattr(LookAhead, "_get", counting_get)
    recording_model()[0].fit(data, epochs=2, verbose=0)
    assert len(misses) >= 80
    assert sum(misses) <= 4  # The probes, and the first batch of a pass.


@on_each_backend
def test_the_users_own_epoch_hooks_count_inside_a_model():
    def short_passes(data):
        for _ in range(3):
            data.on_epoch_begin()
            yield from (data[0], data[1])
            data.on_epoch_end()

    class OwnLoop(keras.Model):
        def fit(self, data):
            return ids(short_passes(data))

    planned = sequence()
    assert OwnLoop().fit(sequence()) == [batch for _ in range(3) for batch in ids(planned)[:4]]


@on_each_backend
def test_a_look_in_a_subclass_uses_up_no_pass():
    class Looking(ks.StreamSequence):
        def on_epoch_begin(self):
            self._loader = self[0]  # A name that a subclass may well choose.

    model, recorder = recording_model()
    model.fit(Looking(Numbered(24), batch_size=2, seed=1, workers=0), epochs=2, verbose=0)
    planned = sequence()
    assert recorder.seen() == ids(planned) + ids(planned)
