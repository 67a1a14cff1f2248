"""A source or a cache that changes never gives old rows, and what is dead does not pile up."""

import copy
import functools
import json
import os
import shutil
import sqlite3
import threading
import time

import h5py
import keras
import numpy as np
import pytest

import keras_stream as ks
from keras_stream.formats.arrays import stores
from tests.cache.test_cache import Scaled, hits, images
from tests.support.helpers import LIGHT, image_folder, run_script, save_image, stacked

caching = pytest.mark.parametrize("cache", [None, True])


@pytest.fixture(params=["processes", "threads", "inline"])
def any_workers(request):
    """Each way to read. How processes share their memory has no bearing on what is stale."""
    if request.param == "inline":
        return {"workers": 0}
    return {"workers": 2, "use_multiprocessing": request.param == "processes"}


def values(data):
    return sorted(stacked(data)[:, 0].tolist())


def cached_bytes():
    return sum(os.path.getsize(f"{cache.path}/samples.bin") for cache in ks.caches.list_caches())


class FromFile(Scaled):
    """Depends on something that no digest of code or attributes can see."""

    def __getitem__(self, i):
        with open(self.scale) as file:
            return np.float32([json.load(file)[i]]), 0


@pytest.mark.parametrize("changed", [range(40), range(30, 40)], ids=["all", "the last quarter"])
def test_what_an_earlier_run_cached_is_checked_against_new_samples(tmp_path, any_workers, changed):
    path = tmp_path / "values.json"
    for content in ([0] * 40, [int(i in changed) for i in range(40)]):
        path.write_text(json.dumps(content))
        options = {"cache": True, "batch_size": 4, "shuffle": False, **any_workers}
        with ks.StreamSequence(FromFile(40, str(path)), **options) as data:
            assert stacked(data)[:, 0].tolist() == content
    assert hits(ks.StreamSequence(FromFile(40, str(path)), **options)) == 40
    assert cached_bytes() == 40 * (4 + 8 + 8)


def test_two_sources_that_look_alike_do_not_read_each_others_samples():
    def source(first):
        made = Scaled(6, 1)
        made.values, made.version = list(range(first, first + 6)), functools.partial(max, 9)
        return ks.StreamSequence(made, cache=True, batch_size=2, workers=0)

    train, validation = source(0), source(100)
    for _ in range(3):
        assert (values(train), values(validation)) == ([*range(6)], [*range(100, 106)])


def test_patches_of_one_file_stay_apart(tmp_path):
    source = Scaled(4, 1)
    source.file_paths, source.version = [__file__] * 4, functools.partial(max, 9)
    data = ks.StreamSequence(source, cache=True, batch_size=1, workers=0)
    assert values(data) == values(data) == [0, 1, 2, 3]


@caching
def test_settings_that_change_between_passes_are_taken_up(any_workers, cache):
    source = Scaled(12, 1)
    data = ks.StreamSequence(source, batch_size=2, cache=cache, **any_workers)
    source.scale = 2
    assert values(data) == list(range(0, 24, 2))
    source.scale = 3
    assert values(data) == list(range(0, 36, 3))
    source.values[0] = 100
    assert values(data) == [*range(3, 36, 3), 300]
    data.close()
    assert cached_bytes() <= 13 * 20
    assert values(ks.StreamSequence(Scaled(12, 2), cache=cache, workers=0)) == list(range(0, 24, 2))


@caching
def test_a_setting_that_changes_in_mid_pass_holds_from_the_next_batch(any_workers, cache, recwarn):
    source = Scaled(12, 1)
    batches = iter(
        ks.StreamSequence(source, batch_size=2, shuffle=False, cache=cache, **any_workers)
    )
    next(batches)
    source.scale = -1
    assert values(batches) == list(range(-11, -1))
    is_costly = cache or (any_workers["workers"] and any_workers["use_multiprocessing"])
    assert sum("'scale'" in str(warning.message) for warning in recwarn) == bool(is_costly)


def test_functions_and_arrays_that_change_between_passes_are_taken_up(any_workers):
    x, crop = np.zeros((6, 8, 8, 1), np.uint8), ks.augment.RandomCrop(4)
    data = ks.ArraySequence(x, batch_size=2, augment=crop, **any_workers)
    assert stacked(data).shape == (6, 4, 4, 1)
    crop.size = (6, 6)
    assert stacked(data).shape == (6, 6, 6, 1)
    x[3] = 1
    assert stacked(data).sum() == 36


@pytest.mark.parametrize("workers", [0, 2])
def test_what_reading_itself_changes_is_no_setting(workers):
    class Counting(Scaled):
        reads, lock = 0, None

        def __getitem__(self, i):
            self.lock = self.lock or threading.Lock()
            self.reads += 1
            return super().__getitem__(i)

    source = Counting(12, 1)
    options = {"batch_size": 2, "workers": workers, "use_multiprocessing": False}
    data = ks.StreamSequence(source, cache=True, **options)
    assert [hits(data) for _ in range(4)][2:] == [12, 12]  # Look-ahead outruns the first pass.
    assert len(ks.caches.list_caches()) == 1


class Lazy(Scaled):
    """Opens a file on first use, loads its values late, and counts what is rare."""

    gain, database, loaded, rare = 1, None, None, 0

    def _connect(self):
        self.database = self.database or sqlite3.connect(":memory:", check_same_thread=False)

    def __getitem__(self, i):
        self._connect()
        if self.loaded is None:
            self.loaded = np.arange(len(self))
        if i == 9:
            self.rare += 1
        return np.float32([self.loaded[i] * self.scale * self.gain]), os.getpid()


class Subset:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, i):
        return self.inner[i]

    def version(self, i):
        return 0


@caching
@pytest.mark.parametrize("wrap", [Subset, lambda source: source], ids=["wrapped", "bare"])
def test_what_reading_sets_hides_no_change_and_is_none(any_workers, cache, wrap):
    class Own(Lazy):
        gain = 1

    source = Own(12, 1)
    data = ks.StreamSequence(wrap(source), batch_size=2, shuffle=False, cache=cache, **any_workers)
    assert sum(values(data)) == 66
    assert [hits(data) for _ in range(2)][1] == 12 * bool(cache)
    source.scale += 1
    assert sum(values(data)) == 132
    source.loaded = np.ones(12)
    assert sum(values(data)) == 24


def test_an_attribute_of_the_class_counts():
    class Own(Lazy):
        gain = 1

    data = ks.StreamSequence(Own(12, 1), cache=True, workers=0)
    assert sum(values(data)) == 66
    Own.gain = 0
    assert sum(values(data)) == 0


def test_a_look_at_the_source_or_a_layer_in_it_restarts_nothing():
    source = Lazy(12, 1)
    data = ks.StreamSequence(source, workers=1)
    workers = set(stacked(data, 1))
    source[9]
    assert set(stacked(data, 1)) == workers
    source.scale = 2
    for message in ("'scale'.*no longer be sent", "no longer be sent"):
        with pytest.raises(TypeError, match=message):
            list(data)
    source.database = None
    assert sum(values(data)) == 132
    source = Scaled(4, 1)
    source.layer = keras.layers.Rescaling(2)
    data = ks.StreamSequence(source, cache=True, workers=0)
    list(data), time.sleep(1.1)
    assert hits(data) == 4


def test_a_copy_has_the_new_values_and_leaves_the_cache_right():
    source = Scaled(12, 1)
    data = ks.StreamSequence(source, cache=True, shuffle=False, batch_size=2, workers=0)
    data[0]
    source.scale = 2
    assert values(copy.deepcopy(data)) == list(range(0, 24, 2))
    source.scale = 1
    assert values(data) == list(range(12))


def test_a_source_may_hold_a_memmap_or_an_open_hdf5_file(tmp_path):
    class Mapped(Scaled):
        def __getitem__(self, i):
            return (self.scale[i : i + 1] + self.file["x"][i],)

    source = Mapped(4, np.memmap(tmp_path / "m", np.int32, "w+", shape=4))
    with h5py.File(tmp_path / "x.h5", "w") as source.file:
        source.file["x"] = np.zeros(4, np.int32)
        data = ks.StreamSequence(source, cache=True, workers=0)
        for total in range(3):
            assert sum(values(data)) == total
            time.sleep(0.02)  # File times have a tick.
            source.scale[2] += 1


def test_changed_files_take_the_room_of_their_old_entries(tmp_path):
    folder = image_folder(tmp_path / "images", {"a": 6})
    for value in range(4):
        for path in (folder / "a").iterdir():
            save_image(path, np.full((12, 12, 3), value, np.uint8))
        assert set(stacked(images(folder)).flat) == {value}
        np.save(tmp_path / "x.npy", np.full((5, 2), value, np.int32))
        assert set(stacked(ks.ArraySequence(tmp_path / "x.npy", cache=True, workers=0)).flat) == {
            value
        }
    assert cached_bytes() == 6 * (432 + 8) + 5 * (8 + 8)


def test_entries_of_files_that_grew_or_are_gone_do_not_pile_up(tmp_path):
    for turn in range(12):
        shutil.rmtree(tmp_path / "renamed", ignore_errors=True)
        for number in range(4):
            save_image(tmp_path / f"renamed/a/{turn}-{number}.png", np.zeros((12, 12, 3), np.uint8))
            np.save(tmp_path / f"{number}.npy", np.zeros(1000 + turn, np.uint8))
        list(images(tmp_path / "renamed"))
        list(ks.ArrayFilesSequence(tmp_path / "*.npy", cache=True, workers=0))
        assert cached_bytes() <= 4 * 4 * (440 + 1020)


def test_caches_of_older_releases_and_deleted_folders_are_removed(tmp_path):
    old = tmp_path / "cache" / ".keras_stream-0123"
    old.mkdir(parents=True)
    (old / "about.json").write_text('{"keras_stream_cache": 1, "data": "photos"}')
    (old / "samples.bin").write_bytes(b"dead")
    for name in ("deleted", "disk/unmounted", "kept"):
        with images(image_folder(tmp_path / name, {"a": 1}), cache=old.parent) as data:
            list(data)
        if name != "kept":
            shutil.rmtree(tmp_path / name)
    left = {os.path.basename(cache.data) for cache in ks.caches.list_caches(old.parent)}
    assert (left, old.exists()) == ({"unmounted", "kept"}, False)


def test_cut_cache_files_do_not_kill_the_trainer(tmp_path):
    code = """
        import glob, os, warnings
        import numpy as np
        import keras_stream as ks
        np.save("x.npy", np.arange(64))
        for options in ({"workers": 0}, {"use_multiprocessing": False}, {}):
            data = ks.ArraySequence("x.npy", cache="c", batch_size=4, **options)
            for _ in range(3):
                list(data)
            for path in glob.glob("c/.keras_stream-*/[is]*"):
                os.truncate(path, 0)
            print(sorted(np.concatenate([x for (x,) in data])) == list(range(64)))
    """
    assert run_script(tmp_path, code, env=LIGHT).split() == ["True"] * 3


def test_the_index_needs_no_shared_mapping_which_network_file_systems_lack(tmp_path):
    data = images(image_folder(tmp_path / "images", {"a": 4}))
    assert (hits(data), hits(data)) == (0, 4)
    (cache,) = ks.caches.list_caches()
    assert not [name for name in os.listdir(cache.path) if name.endswith(("-shm", "-wal"))]


def test_without_working_locks_training_goes_on(tmp_path, monkeypatch):
    folder = image_folder(tmp_path / "images", {"a": 8})
    data = images(folder)
    monkeypatch.setattr("keras_stream.cache.store._LOCK_SECONDS", 0.01)
    other_host = sqlite3.connect(f"{ks.caches.list_caches()[0].path}/index.sqlite")
    other_host.execute("BEGIN EXCLUSIVE")
    with pytest.warns(ks.KerasStreamWarning, match="locked"):
        assert len(stacked(data)) == 8
    with pytest.warns(ks.KerasStreamWarning, match="locked.*local disk"):
        assert len(stacked(images(folder))) == 8


def test_filling_from_chunks_inflates_each_once(tmp_path, monkeypatch):
    x = np.arange(400 * 64, dtype=np.int32).reshape(400, 64)
    monkeypatch.setattr(stores, "CHUNK_CACHE_BYTES", x[:50].nbytes)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(50, 8), compression="gzip")
    inflated, read = [], h5py.Dataset.__getitem__
    with h5py.File(tmp_path / "x.h5") as file:
        data = ks.ArraySequence(file["x"], np.arange(400), cache=True, workers=0, batch_size=16)
        monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: inflated.append(1) or read(*a))
        batches = list(data)
    assert np.array_equal(stacked(batches), x[stacked(batches, 1)])
    assert len(inflated) == 8
