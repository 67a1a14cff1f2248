"""A user's own source and functions: their generators, their cache, and changes to them."""

import collections
import copy
import functools
import gc
import importlib
import os
import random
import signal
import sys
import textwrap
import threading
import types

import keras
import numpy as np
import pytest

import keras_stream as ks
from keras_stream._util.generators import find_generators, seed, state_of
from tests.cache.test_cache import hits
from tests.support.helpers import Numbered, stacked, start_script

SHARED = np.random.default_rng(99)


def from_a_global():
    return (lambda: SHARED.random())()


class Simulation:
    """Each column comes from a generator that is held in another way."""

    of_the_class = random.Random(0)

    def __init__(self, seed=0):
        self.rng, self.late = np.random.default_rng(seed), None
        self.nested = {"a": [types.SimpleNamespace(draw=np.random.RandomState(seed).normal)]}

    def __len__(self):
        return 24

    def __getitem__(self, i):
        self.late = self.late or np.random.default_rng(5)
        held = self.rng.random(), self.nested["a"][0].draw(), self.of_the_class.random()
        spawned = self.rng.spawn(1)[0].random()
        return np.float64([*held, spawned, self.late.random(), from_a_global()]), 0


def with_a_draw(generator):
    def add_column(x, y, rng=None):
        return np.concatenate([x, generator.random((*x.shape[:-1], 1))], axis=-1), y

    return add_column


def simulated(source=None, **options):
    transform, augment, batch_augment = (with_a_draw(np.random.default_rng(0)) for _ in range(3))
    functions = {"transform": transform, "augment": augment, "batch_augment": batch_augment}
    return ks.StreamSequence(source or Simulation(), batch_size=4, seed=1, **functions, **options)


def test_no_draw_repeats_across_workers_passes_restarts_and_views():
    with simulated(workers=2) as data:
        passes = [stacked(data), stacked(data)]
        data.close()
        passes.append(stacked(data))
        passes.append(stacked(data.with_options(seed=2, augment=with_a_draw(SHARED))))
    assert np.unique(passes).size == 4 * 24 * 9


def test_draws_are_the_same_for_any_number_of_workers_and_after_resuming():
    with simulated(workers=2) as data, simulated(workers=1) as resumed:
        list(data)
        resumed.set_state(data.get_state())
        np.testing.assert_array_equal(stacked(resumed), stacked(data))


class Paired(Numbered):
    def __init__(self, seed):
        super().__init__(8)
        self.for_x, self.for_y, self.template, self.once = map(np.random.default_rng, [seed] * 4)
        self.offset = None

    def __getitem__(self, i):
        self.offset = self.offset or self.once.random()
        fixed = copy.deepcopy(self.template).random()
        return np.float64([self.for_x.random(), self.for_y.random(), fixed, self.offset])


def test_generators_keep_what_their_own_seeds_mean():
    sides = [ks.StreamSequence(Paired(seed), seed=0, batch_size=2) for seed in (1, 2)]
    with ks.ZipSequence(*sides, batch_size=2, seed=0, workers=2) as data:
        one, other = map(np.concatenate, zip(*(x for (x,) in data), strict=True))
    assert one[:, 0].tolist() == one[:, 1].tolist()
    assert len({*one[:, 0], *other[:, 0]}) == 16
    assert set(one[:, 2:].flat) == {np.random.default_rng(1).random()}


def test_generators_of_libraries_are_found_and_seeded():
    albumentations, torch = map(pytest.importorskip, ("albumentations", "torch"))
    compose = albumentations.Compose([albumentations.GaussNoise(p=1)], seed=0)
    generator, image = torch.Generator(), np.full((4, 4, 3), 128, np.uint8)

    def draw(compose, generator):
        return compose(image=image)["image"].tobytes(), torch.rand(1, generator=generator).item()

    function, results = functools.partial(draw, compose, generator), []
    for key in (b"a", b"b", b"a"):
        for found in find_generators([function]):
            seed(found, key * 16)
        before = state_of(generator)
        results.append(function())
        assert state_of(generator) != before
    assert results[0] == results[2]
    assert not set(results[0]) & set(results[1])


MODULE = """
    import numpy as np
    rng, SCALE, SETTINGS = np.random.default_rng(0), 1, {"offset": 0}
    def value():
        return SCALE + SETTINGS["offset"]
    class Source:
        gain = 1
        def __len__(self):
            return 8
        def __getitem__(self, i):
            return np.float64([value() * self.gain, rng.random()])
"""


def test_a_module_that_workers_import_has_other_draws_and_the_current_values(tmp_path, monkeypatch):
    (tmp_path / "own_module.py").write_text(textwrap.dedent(MODULE))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_module")
    try:
        module.SCALE = 2
        with ks.StreamSequence(module.Source(), batch_size=2, workers=2) as data:
            first = stacked(data)
            module.SETTINGS["offset"], module.Source.gain = 1, 10
            second = stacked(data)
    finally:
        del sys.modules["own_module"]
    assert (set(first[:, 0]), set(second[:, 0])) == ({2}, {30})
    assert len({*first[:, 1], *second[:, 1]}) == 16


class FromFile:
    def __init__(self, path):
        self.path = str(path)

    def __len__(self):
        return 100

    def __getitem__(self, i):
        return np.load(self.path)[i : i + 1]


def test_without_versions_a_cache_serves_only_its_sequence_and_ends_with_it(tmp_path):
    values = np.zeros(100)
    np.save(tmp_path / "x.npy", values)
    first = ks.StreamSequence(FromFile(tmp_path / "x.npy"), cache=True, workers=0)
    assert (hits(first), hits(first.split(0.2)[1])) == (0, 20)
    values[37] = 1
    np.save(tmp_path / "x.npy", values)
    second = ks.StreamSequence(FromFile(tmp_path / "x.npy"), cache=True, workers=0)
    copied = copy.deepcopy(first)
    assert stacked(second).sum() == stacked(copied).sum() == 1
    assert hits(first) == hits(second) == hits(copied) == 100
    del first, second, copied
    gc.collect()
    assert os.listdir(os.environ["KERAS_STREAM_CACHE"]) == []


def test_the_cache_of_a_killed_run_is_deleted_and_that_of_a_live_one_is_not(tmp_path):
    code = """
        import time
        from keras_stream.cache.folder import open_cache
        from keras_stream.sources.user.source import UserSource
        cache = open_cache(UserSource([1.0]), True, None)
        print(cache.folder, flush=True)
        time.sleep(100)
    """
    with start_script(tmp_path, code) as process:
        try:
            folder = process.stdout.readline().strip()
            ks.StreamSequence(Numbered(2), cache=True)
            assert os.path.isdir(folder)
        finally:
            process.send_signal(signal.SIGKILL)
    ks.StreamSequence(Numbered(2), cache=True)
    assert not os.path.exists(folder)


class Noisy(Numbered):
    def __init__(self, draw, noisy):
        super().__init__(64)
        self.draw, self.noisy = draw, noisy

    def __getitem__(self, i):
        return np.float64([self.draw() if i in self.noisy else -1])

    def version(self, i):
        return 0


@pytest.mark.parametrize(
    ("draw", "noisy", "workers"),
    [
        (lambda: np.random.default_rng().random(), range(64), 0),
        (lambda: np.random.rand(), [43], 0),
        (np.random.default_rng(0).random, [43], 2),
    ],
    ids=["a new generator", "a global one for one sample", "its own for one sample"],
)
def test_a_random_source_is_read_anew(draw, noisy, workers):
    options = {"cache": True, "shuffle": False, "batch_size": 4, "workers": workers}
    with (
        ks.StreamSequence(Noisy(draw, noisy), **options) as data,
        pytest.warns(ks.KerasStreamWarning, match="read anew.*`augment`") as caught,
    ):
        drawn = [stacked(data)[noisy] for _ in range(3)]
    assert (np.unique(drawn).size, len(caught)) == (3 * len(noisy), 1)


def test_a_source_that_seeds_itself_is_cached():
    class Seeded(Numbered):
        def __getitem__(self, i):
            np.random.seed(i)
            return np.random.rand(1)

    data = ks.StreamSequence(Seeded(40), cache=True, workers=0)
    assert (hits(data), hits(data)) == (0, 40)


class Holder:
    def __init__(self, held, pick):
        self.held, self.pick = held, pick

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return np.float32([self.pick(self.held)[0]])


LARGE = {
    "array": lambda: Holder(np.zeros(20_000_000, "f4"), lambda held: held[19_000_003:]),
    "strided": lambda: Holder(np.zeros((3000, 4000), "f4")[:, ::2], lambda held: held[77, 1003:]),
    "list": lambda: Holder([np.zeros(1) for _ in range(12_000)], lambda held: held[-2]),
    "after a lock": lambda: Holder([threading.Lock(), np.zeros(1)], lambda held: held[1]),
}


@pytest.mark.parametrize("kind", LARGE)
@pytest.mark.parametrize(
    "options",
    [{"cache": True, "workers": 0}, {"use_multiprocessing": False, "workers": 1}],
    ids=["cached", "read ahead"],
)
def test_a_small_edit_to_large_data_is_seen(kind, options):
    source = LARGE[kind]()
    with ks.StreamSequence(source, batch_size=1, **options) as data:
        assert stacked(data).sum() == 0
        source.pick(source.held)[0] = 1
        assert stacked(data).sum() == 4


def test_a_sequence_made_from_another_does_not_get_its_outdated_cache():
    samples = [np.zeros(1) for _ in range(100)]
    data = ks.StreamSequence(samples, cache=True, workers=0)
    list(data)
    samples[37][0] = 1
    assert stacked(data.with_options(workers=1, use_multiprocessing=False)).sum() == 1


@pytest.mark.parametrize("count", [3, 5])
def test_a_source_of_another_length_is_refused_until_it_is_as_before(tmp_path, count):
    path = tmp_path / "count"

    class Outside(Numbered):
        def __len__(self):
            return int(path.read_text())

    path.write_text("4")
    data = ks.StreamSequence(Outside(5), workers=0)
    path.write_text(str(count))
    for view in (data, data, data.ordered()):
        with pytest.raises(ValueError, match=f"had 4 samples.*now has {count}.*new sequence"):
            list(view)
    path.write_text("4")
    assert len(stacked(data)) == 4


def test_an_epoch_hook_is_refused_unless_it_does_nothing_and_the_advice_works():
    class Curriculum(Numbered):
        level = 0

        def __getitem__(self, i):
            return np.float32([self.level]), np.float32([0])

        def advance(self):
            self.level += 1

        def on_epoch_end(self):
            """Nothing to do."""

    class Hooked(Curriculum):
        on_epoch_end = Curriculum.advance

    with pytest.raises(ValueError, match=r"Hooked has an `on_epoch_end`.*LambdaCallback"):
        ks.StreamSequence(Hooked(2))
    source = Curriculum(2)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: source.advance())
    with ks.StreamSequence(source, workers=1, cache=True) as data:
        history = model.fit(data, epochs=3, verbose=0, callbacks=[callback]).history
    assert history["loss"] == [0, 1, 2]


def test_pack_does_not_repeat_draws_and_needs_no_epoch_hook(tmp_path):
    class Hooked(Simulation):
        def on_epoch_end(self):
            self.late = None

    ks.pack(Hooked(), tmp_path / "plain", verbose=False)
    ks.pack(Simulation(), tmp_path / "x", num_shards=4, workers=2, verbose=False)
    assert np.unique(stacked(ks.TFRecordSequence(tmp_path / "x", x="x", workers=0))).size == 24 * 6


def as_mapping(x, y, rng=None):
    return collections.UserDict(ids=x, twice=2 * x), y


@pytest.mark.parametrize("maker", ["source", "transform", "augment", "batch_transform"])
def test_a_mapping_that_is_no_dict_keeps_its_values(maker):
    samples, options = [(np.int32([n, n]), n) for n in range(3)], {maker: as_mapping}
    if maker == "source":
        samples, options = [as_mapping(*sample) for sample in samples], {"cache": True}
    seq = ks.StreamSequence(samples, workers=0, shuffle=False, **options)
    for x, _ in [*seq, *seq]:
        assert type(x) is dict
        assert (x["ids"][:, 0].tolist(), x["twice"][:, 0].tolist()) == ([0, 1, 2], [0, 2, 4])


def test_a_list_of_mappings_is_refused():
    with pytest.raises(ks.KerasStreamError, match="x is a list of dicts"):
        ks.StreamSequence([([collections.UserDict(ids=1)], 0)], workers=0)[0]


def test_a_generator_is_refused_with_fixes_that_work(tmp_path):
    def generate():
        for number in range(5):
            yield np.float32([number, -number]), number

    for given in (generate, generate(), map(tuple, generate())):
        with pytest.raises(TypeError, match=r"Shuffling, resuming.*list\(samples\).*tfrecords"):
            ks.StreamSequence(given)
    ks.write_tfrecords(({"x": x, "y": y} for x, y in generate()), tmp_path)
    in_memory = ks.StreamSequence(list(generate()), workers=0)
    for data in (in_memory, ks.TFRecordSequence(tmp_path, x="x", y="y", workers=0)):
        x, y = data[0]
        assert x[:, 0].tolist() == y.tolist()
        assert sorted(y) == list(range(5))
