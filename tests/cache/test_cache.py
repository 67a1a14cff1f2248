import os
import signal
import time
import types

import numpy as np
import pytest
import soundfile

import keras_stream as ks
from keras_stream._util.trees import leaves
from keras_stream.loader.parent.loader import loader_of
from keras_stream.storage.local import Storage
from tests.support.helpers import (
    LIGHT,
    Numbered,
    as_bytes,
    image_folder,
    photo,
    run_script,
    save_image,
    stacked,
    start_script,
)
from tests.support.models import recording_model


def hits(data):
    """Read one pass, and count the samples that came from the cache."""
    counts = []
    loader_of(data).observers = [lambda delivery: counts.append(delivery.cache_hits)]
    list(data)
    return sum(counts)


def noise(x, y, rng):
    return x + rng.integers(0, 3, x.shape).astype(x.dtype), y


@pytest.fixture
def folder(tmp_path):
    return image_folder(tmp_path / "images", {"b": 10, "c": 10})


def images(folder, **options):
    defaults = {
        "image_size": 12,
        "batch_size": 4,
        "seed": 0,
        "workers": 0,
        "cache": True,
        "verbose": False,
    }
    return ks.ImageFolderSequence(folder, **{**defaults, **options})


def cache_file(name):
    (cache,) = ks.caches.list_caches()
    return os.path.join(cache.path, name)


class Mixed(Numbered):
    def __getitem__(self, i):
        texts = np.array(["a" * i, b"\0"], object)
        return {
            "n": i,
            "f": np.float16(i),
            "t": "\u732b" * i,
            "o": texts,
            "l": [1.5, i],
            "big": np.full(2, i, ">i2"),
        }, True

    def version(self, i):
        return 1


def kinds(folder):
    rng = np.random.default_rng(0)
    for n in range(9):
        save_image(folder / "images" / "a" / f"{n}.jpg", photo(20 + n, 30, n))
        save_image(folder / "masks" / f"{n}.png", photo(20 + n, 30, n)[..., 0] // 64)
        soundfile.write(folder / f"{n}.wav", rng.uniform(-1, 1, 50 + n), 8000)
        np.save(folder / f"{n}.npy", rng.random((n, 2)))
    np.save(folder / "masks" / "big.npy", rng.random((9, 5)))
    ks.write_tfrecords(({"v": rng.random(n), "t": "x" * n} for n in range(9)), folder / "shards")

    def pictures(**options):
        return ks.ImageFolderSequence(
            folder / "images", image_size=8, data_format="channels_first", **options
        )

    return {
        "images": lambda **o: pictures(augment=noise, **o),
        "stored sizes": lambda **o: ks.ImageFolderSequence(
            folder / "images", image_size=None, augment=ks.augment.RandomResizedCrop(8), **o
        ),
        "masks": lambda **o: ks.SegmentationSequence(
            folder / "images", folder / "masks", 8, ignore_index=1, **o
        ),
        "audio": lambda **o: ks.AudioFolderSequence(folder, labels=None, **o),
        "array files": lambda **o: ks.ArrayFilesSequence(folder / "*.npy", **o),
        "array": lambda **o: ks.ArraySequence(folder / "masks" / "big.npy", np.arange(9), **o),
        "records": lambda **o: ks.TFRecordSequence(folder / "shards", **o),
        "zip": lambda **o: ks.ZipSequence(pictures(), pictures(), **o),
        "source": lambda **o: ks.StreamSequence(Mixed(9), **o),
    }


def values(data):
    return [[(leaf.dtype, leaf.tolist()) for leaf in leaves(batch)] for batch in data]


@pytest.mark.parametrize(
    "kind",
    [
        "images",
        "stored sizes",
        "masks",
        "audio",
        "array files",
        "array",
        "records",
        "zip",
        "source",
    ],
)
def test_batches_are_identical_with_and_without_the_cache(tmp_path, kind):
    make = kinds(tmp_path)[kind]
    plain, cached = (
        make(seed=1, batch_size=4, workers=0),
        make(seed=1, batch_size=4, workers=2, cache=tmp_path / "cache"),
    )
    for _ in range(3):
        assert values(cached) == values(plain)
    assert hits(make(workers=0, cache=tmp_path / "cache")) == 9


def test_any_workers_fill_and_read_it(folder, any_workers):
    data = images(folder, **any_workers)
    list(data)
    data.close()
    assert hits(data) == 20
    assert as_bytes(images(folder, **any_workers)) == as_bytes(images(folder, cache=None))


def test_it_is_never_stale(folder):
    data = images(folder)
    assert (hits(data), hits(data)) == (0, 20)
    changed = folder / "b" / "000.png"
    status = changed.stat()
    save_image(changed, np.full((12, 12, 3), 1, np.uint8))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert data.ordered()[0][0][0].max() == 1
    (folder / "c" / "019.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"019\.png"):
        list(data)
    image_folder(folder, {"a": 2})
    assert hits(images(folder)) == 19
    assert as_bytes(images(folder)) == as_bytes(images(folder, cache=None))  # The labels moved up.
    for options in (
        {"image_size": 6},
        {"color_mode": "grayscale"},
        {"dtype": "float32"},
        {"antialias": True},
    ):
        assert hits(images(folder, **options)) == 0


def test_views_share_it_and_it_may_lie_in_the_data_folder(folder):
    train, validation = images(folder, cache=folder).split(0.25)
    assert (hits(train), hits(validation)) == (0, 0)
    again = images(folder, cache=folder)
    assert (hits(again), again.class_names) == (20, ["b", "c"])


def test_arrays_in_memory_are_not_cached():
    with pytest.warns(ks.KerasStreamWarning, match="no effect"):
        ks.ArraySequence(np.zeros(3), cache=True)


class Scaled:
    def __init__(self, count, scale):
        self.values, self.scale = list(range(count)), scale

    def __len__(self):
        return len(self.values)

    def __getitem__(self, i):
        return np.float32([self.values[i] * self.scale]), 0

    def version(self, i):
        return self.values[i]


def test_a_versioned_source_may_grow_but_its_settings_count():
    sources = Scaled(5, 1), Scaled(7, 1), Scaled(7, 100)
    assert [hits(ks.StreamSequence(one, cache=True, workers=0)) for one in sources] == [0, 5, 0]


def test_a_versioned_source_with_keys_may_change_its_order():
    class Keyed(Scaled):
        def key(self, i):
            return self.values[i]

    first, second = Keyed(6, 1), Keyed(6, 1)
    second.values.reverse()
    found = [hits(ks.StreamSequence(source, cache=True, workers=0)) for source in (first, second)]
    assert found == [0, 6]


def test_an_edit_to_a_module_that_the_source_calls_is_noticed():
    helpers = types.ModuleType("own_helpers")

    class Calling(Scaled):
        def __getitem__(self, i):
            return np.float32([helpers.load(i)]), 0

    found = []
    for factor in (1, 1, 255):
        exec(f"def load(i): return i * {factor}", vars(helpers))
        found.append(hits(ks.StreamSequence(Calling(5, 1), cache=True, workers=0)))
    assert found == [0, 5, 0]


@pytest.mark.parametrize("name", ["samples.bin", "index.sqlite"])
@pytest.mark.parametrize("damage", ["cut", "emptied", "scrambled", "deleted"])
def test_a_damaged_cache_gives_no_wrong_sample_and_is_mended(folder, name, damage):
    with images(folder) as data:
        list(data)
    path, size = cache_file(name), os.path.getsize(cache_file(name))
    if damage == "scrambled":
        with open(path, "r+b") as file:
            file.seek(size // 3)
            file.write(np.random.default_rng(0).bytes(size // 2))
    elif damage == "deleted":
        os.unlink(path)
    else:
        os.truncate(path, size // 2 if damage == "cut" else 0)
    assert as_bytes(images(folder)) == as_bytes(images(folder, cache=None))
    assert hits(images(folder)) == 20
    assert os.path.getsize(cache_file("samples.bin")) == 20 * (12 * 12 * 3 + 8)


FILL = """
    import io, os, sys
    import keras_stream as ks
    from tests.support.helpers import as_bytes
    class Dying(io.FileIO):
        def write(self, data):
            if self.tell() > 3000:
                super().write(data[: len(data) // 2])
                os.kill(os.getpid(), 9)
            return super().write(data)
    seed, workers = map(int, sys.argv[1:])
    options = {"image_size": 12, "batch_size": 4, "seed": seed}
    data = ks.ImageFolderSequence("images", cache=True, workers=workers, **options)
    plain = ks.ImageFolderSequence("images", workers=0, **options)
    if sys.argv[2] == "0":
        io.FileIO = Dying
    for _ in range(3):
        assert as_bytes(data) == as_bytes(plain)
"""


def test_a_kill_in_mid_write_leaves_a_cache_that_is_used_and_completed(folder, tmp_path):
    process = start_script(tmp_path, FILL, 0, 0, env=LIGHT)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert hits(images(folder, shuffle=False)) == 6
    assert hits(images(folder)) == 20
    assert as_bytes(images(folder)) == as_bytes(images(folder, cache=None))


def test_two_runs_fill_it_at_once(tmp_path):
    folder = image_folder(tmp_path / "images", {"a": 250})
    runs = [start_script(tmp_path, FILL, seed, 2, env=LIGHT) for seed in (1, 2)]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [("", 0)] * 2
    assert hits(images(folder)) == 250
    assert os.path.getsize(cache_file("samples.bin")) == 250 * (12 * 12 * 3 + 8)


def test_past_the_limit_training_goes_on_with_one_warning(folder):
    data, plain = images(folder, cache_limit=4000, workers=2), images(folder, cache=None)
    with pytest.warns(ks.KerasStreamWarning, match="limit of 4,000 bytes") as caught:
        assert [as_bytes(data) for _ in range(2)] == [as_bytes(plain) for _ in range(2)]
    assert (len(caught), hits(data)) == (1, 7)
    assert os.path.getsize(cache_file("samples.bin")) <= 4000


def test_on_a_full_disk_training_goes_on_with_one_warning(folder, tmp_path):
    code = """
        import resource, warnings
        import keras_stream as ks
        from tests.support.helpers import as_bytes
        options = {"seed": 0, "workers": 0, "batch_size": 4}
        data, plain = (ks.ImageFolderSequence("images", cache=c, **options) for c in (True, None))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        with warnings.catch_warnings(record=True) as caught:
            assert [as_bytes(data) for _ in range(2)] == [as_bytes(plain) for _ in range(2)]
        print(len(caught), caught[0].message)
    """
    assert "1 The cache in" in run_script(tmp_path, code, env=LIGHT)


def test_clearing_deletes_only_what_we_wrote(folder, tmp_path):
    with images(folder, cache=tmp_path) as data:
        list(data)
    (cache,) = ks.caches.list_caches(tmp_path)
    assert (cache.data, cache.size > 20 * 432) == (str(folder), True)
    foreign = [
        tmp_path / ".keras_stream-lookalike" / "samples.bin",
        tmp_path / cache.path / "notes.txt",
    ]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert ks.caches.clear_caches(tmp_path, matching="other data") == []
    assert ks.caches.clear_caches(tmp_path) == [cache]
    assert (os.listdir(cache.path), foreign[0].read_text()) == (["notes.txt"], "mine")
    assert len(stacked(images(folder, cache=None))) == 20


class Slow(Numbered):
    def __getitem__(self, i):
        time.sleep(0.04)
        return super().__getitem__(i)

    def version(self, i):
        return 0


@pytest.mark.backends
def test_the_monitor_logs_waiting_and_advises_once(capsys):
    data = ks.StreamSequence(Slow(40), batch_size=4, max_queue_size=1)
    with pytest.warns(ks.KerasStreamWarning, match=r"waited for data.*cache=True") as caught:
        history = recording_model()[0].fit(
            data, epochs=2, verbose=0, callbacks=[ks.callbacks.InputMonitor(data)]
        )
    assert [one.filename for one in caught if one.category is ks.KerasStreamWarning] == [__file__]
    assert history.history["input_wait"][1] > 0.25
    assert history.history["samples_per_second"][1] > 0
    assert "0% from the cache" in capsys.readouterr().out


@pytest.mark.backends
def test_the_monitor_counts_cache_hits_and_not_validation():
    train, validation = ks.StreamSequence(Slow(16), batch_size=4, cache=True, workers=0).split(0.25)
    callbacks = [ks.callbacks.InputMonitor(train, verbose=False)]
    history = recording_model()[0].fit(
        train, validation_data=validation, epochs=2, verbose=0, callbacks=callbacks
    )
    first, second = history.history["cache_hit_rate"]
    assert first < 0.7  # Keras's probes have filled some.
    assert second == 1


def word_lengths(text):
    return [len(word) for word in text.split()]


@pytest.mark.parametrize("options", [{}, {"padding_mask": True, "pad_value": {"token_ids": 99}}])
def test_padded_batches_that_are_read_in_runs_keep_their_shapes_and_see_edits(tmp_path, options):
    for number in range(130):
        (tmp_path / "texts" / f"c{number % 2}").mkdir(parents=True, exist_ok=True)
        path = tmp_path / "texts" / f"c{number % 2}" / f"{number}.txt"
        path.write_text("a word " * (1 + number % 7))

    def texts(**more):
        usual = {"tokenizer": word_lengths, "batch_size": 2, "seed": 0, "verbose": False}
        return ks.TextFolderSequence(tmp_path / "texts", workers=0, **usual, **options, **more)

    data, plain = texts(cache=True), texts(max_queue_size=1)  # That reads each batch singly.
    assert [as_bytes(data) for _ in range(2)] == [as_bytes(plain) for _ in range(2)]
    path.write_text("quite other words")
    assert as_bytes(data) == as_bytes(plain)
    assert hits(data) == 130


def test_damage_after_entries_have_proved_right_is_still_noticed(folder):
    data, plain = images(folder, workers=1, max_queue_size=1), images(folder, cache=None)
    for number in range(7):
        assert as_bytes(data) == as_bytes(plain)
        if number == 3:
            time.sleep(0.3)  # Look-ahead ends, and the file's time can change.
            with open(cache_file("samples.bin"), "r+b") as file:
                file.write(b"\xee" * 5000)


def test_shards_of_one_name_size_and_age_in_two_folders_stay_apart(tmp_path, monkeypatch):
    for name, first in (("a", 0), ("b", 4)):
        samples = ({"n": n} for n in range(first, first + 4))
        ks.write_tfrecords(samples, tmp_path / name, verbose=False)
    # Unpacking an archive gives many files the same times.
    monkeypatch.setattr(Storage, "stamp", lambda self, path: (os.path.getsize(path), 0, 0))
    for path in tmp_path.glob("*/*.tfrecord"):
        os.utime(path, (0, 0))
    options = {"x": "n", "batch_size": 4, "cache": tmp_path / "cache", "verbose": False}
    data = ks.TFRecordSequence(tmp_path / "*/*.tfrecord", **options, shuffle=False, workers=0)
    for _ in range(2):
        assert stacked(data).tolist() == list(range(8))
