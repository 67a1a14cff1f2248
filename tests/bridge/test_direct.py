"""The direct way into each backend: when it is taken, what it shares, and what it must not."""

import ctypes
import threading

import keras
import numpy as np
import pytest
from keras import ops

import keras_stream as ks
from keras_stream.bridge.feed import Feed
from tests.support.helpers import Numbered, ids
from tests.support.models import recording_model

pytestmark = pytest.mark.backends
BACKEND = keras.backend.backend()
WIDTH = 8192  # Two rows are large enough to be shared.
THREADS = {"workers": 1, "use_multiprocessing": False}


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"it is about {backends}")


@pytest.fixture
def ways(monkeypatch):
    """For each iterator of an epoch, whether it was a direct one."""
    taken, direct_batches = [], Feed.direct_batches

    def noting(feed, stepping):
        batches = direct_batches(feed, stepping)
        if not feed._is_probed:
            taken.append(batches is not None)
        return batches

    monkeypatch.setattr(Feed, "direct_batches", noting)
    return taken


@pytest.fixture
def addresses(monkeypatch):
    """Where the x of each batch lay when it left the feed."""
    found, batches = [], Feed.batches

    def noting(feed):
        for batch in batches(feed):
            if not feed._is_probed:
                found.append(batch[0].ctypes.data)
            yield batch

    monkeypatch.setattr(Feed, "batches", noting)
    return found


def wide_rows(count=8, width=WIDTH):
    return np.arange(count, dtype="float32")[:, None].repeat(width, 1)


def address_of(tensor):
    if BACKEND == "jax":
        return tensor.unsafe_buffer_pointer()
    return tensor.data_ptr() if BACKEND == "torch" else np.from_dlpack(tensor).ctypes.data


class Keeping(keras.Model):
    """Keeps every batch that its step is given, after `change` has had it."""

    def __init__(self, change=lambda batch: None):
        super().__init__()
        kept = []
        self.kept = lambda: kept  # Keras would track a list.
        self.change = change
        self.compile("sgd", "mse", run_eagerly=True)

    def call(self, x):
        return ops.cast(keras.tree.flatten(x)[0][:, :1], "float32")

    def train_step(self, *arguments):
        *state, batch = arguments
        self.change(batch)
        self.kept().append(batch)
        return ({"loss": 0.0}, *state) if state else {"loss": 0.0}


def kept_by_fit(data, change=lambda batch: None, **options):
    model = Keeping(change)
    model.fit(data, verbose=0, shuffle=False, **options)
    return model.kept()


def first_values(batches, part=0):
    return [int(value) for batch in batches for value in ops.convert_to_numpy(batch[part])[:, 0]]


class Wrapper(keras.utils.PyDataset):
    def __init__(self, inner, change=lambda batch: batch):
        super().__init__()
        self.inner, self.change = inner, change

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.change(self.inner[index])


def wide(rows, **options):
    options = {"batch_size": 2, "shuffle": False, **THREADS, **options}
    return ks.ArraySequence(rows, rows[:, :1].copy(), **options)


@only_on("tensorflow", "torch")
def test_a_step_gets_the_workers_own_memory_which_stays_while_it_is_kept(addresses):
    with wide(wide_rows(24), workers=1, use_multiprocessing=True, max_queue_size=1) as data:
        kept = kept_by_fit(data, epochs=2)
    assert [address_of(batch[0]) for batch in kept] == addresses
    assert first_values(kept) == 2 * list(range(24))


@only_on("jax")
def test_a_compiled_step_reads_the_workers_own_memory(ways, addresses):
    import jax

    def overwrite():
        ctypes.c_float.from_address(addresses[0]).value = 7
        return np.int32(0)

    class Looking(keras.layers.Layer):
        """Reads its input only after the host has written into the batch."""

        def call(self, x):
            column = jax.pure_callback(overwrite, jax.ShapeDtypeStruct((), "int32"))
            return jax.lax.dynamic_slice_in_dim(x, column, 1, axis=1)

    model = keras.Sequential([keras.Input((WIDTH,)), Looking()])
    assert model.predict(wide(wide_rows(2)), verbose=0).tolist() == [[7], [1]]
    assert set(ways) == {True}


def test_a_buffer_goes_back_to_its_worker_after_the_step(addresses):
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    waiting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    model.fit(wide(wide_rows(80), max_queue_size=1), verbose=0, callbacks=[waiting])
    assert len(addresses) == 40
    assert len(set(addresses)) < 10


@only_on("torch")
@pytest.mark.parametrize("kind", ["arrays", "cache", "x as y", "a wrapper's own batch"])
def test_a_model_that_writes_into_its_input_spoils_nothing(kind, tmp_path):
    rows = wide_rows()
    data = {
        "arrays": lambda: wide(rows, workers=0),
        "cache": lambda: ks.StreamSequence(
            [(row, row[:1]) for row in rows], batch_size=2, shuffle=False, cache=tmp_path, workers=0
        ),
        "x as y": lambda: wide(rows, batch_transform=lambda x, y: (x, x)),
        "a wrapper's own batch": lambda: Wrapper(
            wide(rows), lambda batch: (rows[int(batch[1][0, 0]) :][:2], batch[1])
        ),
    }[kind]()
    kept = kept_by_fit(data, lambda batch: batch[0].add_(100), epochs=3)
    assert first_values(kept) == 3 * list(range(100, 108))
    assert first_values(kept, part=1) == 3 * list(range(8))
    assert (rows == wide_rows()).all()


@only_on("tensorflow", "torch")
@pytest.mark.parametrize("kind", ["reused", "read-only", "not aligned", "reversed"])
def test_any_array_of_a_wrapper_arrives_as_it_was(kind):
    buffer = np.empty(2 * WIDTH + 32, "float32")
    start = -buffer.ctypes.data % 64 // 4 + (kind == "not aligned")

    def change(batch):
        x = buffer[start : start + 2 * WIDTH].reshape(2, WIDTH)
        x[...] = batch[0]
        x.flags.writeable = kind != "read-only"
        return x[:, ::-1] if kind == "reversed" else x, batch[1]

    assert first_values(kept_by_fit(Wrapper(wide(wide_rows()), change))) == list(range(8))


@only_on("tensorflow", "torch")
def test_both_ways_give_the_same_forms_dtypes_and_random_numbers(ways, monkeypatch):
    names = ["bool", "uint8", "int16", "uint16", "uint32", "int64", "float16", "float64"]
    x = {name: wide_rows(5, 2 * WIDTH + 1).astype(name) for name in names}
    if BACKEND == "tensorflow":
        x["words"] = np.array([["a"], ["b"], ["c"], ["d"], ["é"]], object)
    y = (np.arange(5), np.ones((5, 2), "float32"))

    def run():
        keras.utils.set_random_seed(0)
        model = Keeping()
        model.compile("sgd", run_eagerly=True)
        model.compute_loss = lambda *arguments, **keywords: 0.0
        model.fit(ks.ArraySequence(x, y, batch_size=2, **THREADS), epochs=2, verbose=0)
        draws = []
        if BACKEND == "torch":
            import torch

            draws = torch.rand(2).tolist()
        return draws, keras.tree.map_structure(
            lambda leaf: f"{leaf.dtype} {leaf.shape} {leaf.numpy()}", model.kept()
        )

    direct = run()
    assert set(ways) == {True}
    monkeypatch.setattr(Feed, "direct_batches", lambda feed, stepping: None)
    assert run() == direct


def sequence(source=None, **options):
    return ks.StreamSequence(source or Numbered(9), batch_size=2, seed=1, **THREADS, **options)


@pytest.mark.parametrize(
    ("options", "direct_on"),
    [
        ({}, ["tensorflow", "jax", "torch"]),
        ({"run_eagerly": True}, ["tensorflow", "torch"]),
        ({"steps_per_execution": 2}, ["torch"]),
    ],
    ids=["plain", "run_eagerly", "steps_per_execution"],
)
def test_each_way_gives_every_batch_of_training_and_validation(options, direct_on, ways):
    model, recorder = recording_model(**options)
    model.fit(sequence(), validation_data=sequence(), epochs=2, verbose=0)
    assert set(ways) == {BACKEND in direct_on}
    planned = sequence()
    assert recorder.seen() == ids(planned) + ids(planned)
    assert recorder.seen(training=False) == 2 * list(range(9))
    assert model.predict(sequence(), verbose=0).ravel().tolist() == list(range(9))


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:Your input ran out")
def test_a_pass_that_skips_whole_batches_ends_early():
    def refuse(x, y):
        if x[0] in (2, 3, 8):
            raise ks.DataError("bad")
        return x, y

    model, recorder = recording_model()
    data = sequence(transform=refuse, on_error="skip", shuffle=False)
    model.fit(data, shuffle=False, epochs=2, verbose=0)
    assert recorder.seen() == 2 * [0, 1, 4, 5, 6, 7]


@only_on("tensorflow")
@pytest.mark.parametrize("reason", ["strategy", "own function", "device"])
def test_tensorflow_keeps_tf_data_where_it_does_more(reason, ways, monkeypatch):
    import tensorflow as tf

    strategy = tf.distribute.get_strategy()
    if reason == "strategy":
        strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    with strategy.scope():
        model, recorder = recording_model()
    if reason == "own function":
        model.train_function = tf.function(lambda batches: model.train_step(batches.get_next()))
    if reason == "device":
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda: [gpu])
    model.fit(sequence(), verbose=0)
    assert set(ways) == {False}
    assert recorder.seen() == ids(sequence())


@only_on("tensorflow")
def test_the_direct_way_traces_no_more_often(monkeypatch):
    def traced_shapes():
        shapes = []

        class Noting(keras.Sequential):
            def train_step(self, batch):
                shapes.append(batch[0].shape.as_list())
                return super().train_step(batch)

        model = Noting([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D()])
        model.add(keras.layers.Dense(1))
        model.compile("sgd", "mse")
        samples = [(np.ones((n + 1, 1), "float32"), np.float32([0])) for n in range(13)]
        model.fit(sequence(samples, pad_to_largest=True), epochs=2, verbose=0)
        return shapes

    direct = traced_shapes()
    monkeypatch.setattr(Feed, "direct_batches", lambda feed, stepping: None)
    assert direct == traced_shapes()


@only_on("tensorflow")
@pytest.mark.parametrize("work", ["wrapper", "no workers"])
def test_work_in_the_training_process_overlaps_the_step(work):
    is_read = [threading.Event() for _ in range(4)]

    def note(x, y):
        is_read[int(x[0, 0]) // 2].set()
        return x, y

    class Waiting(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            is_read[1].clear()  # It was a probe.

        def on_train_batch_end(self, batch, logs=None):
            assert is_read[min(batch + 1, 3)].wait(30)

    rows = wide_rows(width=1)
    data = Wrapper(wide(rows), lambda batch: note(*batch))
    if work == "no workers":
        data = wide(rows, workers=0, batch_transform=note)
    assert first_values(kept_by_fit(data, callbacks=[Waiting()])) == list(range(8))
