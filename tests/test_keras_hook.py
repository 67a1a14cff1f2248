"""Holds what we assume about the inside of Keras."""

import time

import keras
import numpy as np
import pytest

import keras_stream as ks
from keras_stream.sequences.keras_hook import FitLoop, find_keras_call
from tests.helpers import Numbered
from tests.models import recording_model

pytestmark = pytest.mark.backends


class Spy(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.probes, self.passes, self.models = [], [], []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        call = find_keras_call()
        assert call.feeds_model
        if call.probes_shapes or call.builds_model():
            self.probes.append(index)
            self.models.append(call.model())
        else:
            assert call.reads_pass
            if "asked" not in call.notes():
                self.passes.append((call.order(6), call.notes().setdefault("asked", [])))
            call.notes()["asked"].append(index)
        return np.zeros((2, 1), np.float32), np.zeros(2, np.float32)


def test_probes_passes_and_their_order_are_recognised():
    spy = Spy()
    model, _ = recording_model(built=False)
    model.fit(spy, epochs=2, verbose=0)
    assert spy.probes
    assert all(found is model for found in spy.models)
    assert [sorted(asked) for _, asked in spy.passes] == [list(range(6))] * 2
    assert all((order or list(range(6))) == asked for order, asked in spy.passes)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it is about tf.data")
def test_tensorflow_prefetches_a_few_batches_and_runs_no_autotuner():
    class Counting(ks.StreamSequence):
        handed_out = 0

        def __getitem__(self, index):
            self.handed_out += 1
            time.sleep(0.05 * (index % 5 == 0))  # A buffer that runs dry makes the tuner grow it.
            return super().__getitem__(index)

    class Watching(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.dataset = FitLoop(self.model)._adapter.get_tf_dataset()
            self.probes, self.ahead = data.handed_out, []

        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.3 * (batch % 15 == 14))
            self.ahead.append(data.handed_out - self.probes - batch - 1)

    data, watching = Counting(Numbered(60), batch_size=1, workers=0), Watching()
    recording_model()[0].fit(data, verbose=0, callbacks=[watching])
    assert 0 < max(watching.ahead) <= 3
    assert watching.dataset.options().autotune.enabled is False


def test_other_callers_are_not_keras():
    assert (lambda: find_keras_call())() is None


@pytest.mark.parametrize("shuffle", [True, False])
def test_look_ahead_stays_full_under_shuffled_requests(shuffle, monkeypatch):
    data = ks.StreamSequence(Numbered(80), batch_size=2, shuffle=shuffle, workers=2)
    feed, misses = data._feed, []
    get = feed._get

    def counting_get(wanted):
        misses.append(wanted[0] not in feed._ahead)
        return get(wanted)

    monkeypatch.setattr(feed, "_get", counting_get)
    recording_model()[0].fit(data, epochs=2, verbose=0)
    assert len(misses) >= 80
    assert sum(misses) <= 4  # The probes, and the first batch of a pass.
