"""Array files and shards that are edited, replaced, cut or renamed while they are in use."""

import contextlib
import itertools
import os
import pickle
import shutil
import sys
import time

import h5py
import numpy as np
import pytest
import zarr

import keras_stream as ks
from keras_stream.errors import StorageError, blames_sample
from keras_stream.formats.arrays import stores
from keras_stream.formats.arrays.libraries import open_store
from keras_stream.loader.parent.loader import loader_of
from tests.support.array_files import (
    ROWS,
    Hdf5,
    Memmap,
    Npy,
    ShardedZarr,
    WideNpy,
    WritableHdf5,
    WritableMemmap,
    Zarr,
    Zarr2,
)
from tests.support.helpers import LIGHT, eventually, image_folder, run_script, stacked


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tick():
    """File times may be as coarse as the kernel's timer."""
    time.sleep(0.012)


KINDS = [Npy, WideNpy, Memmap, WritableMemmap, Hdf5, WritableHdf5, Zarr, Zarr2, ShardedZarr]


def each(*kinds):
    return pytest.mark.parametrize("kind", [k() for k in kinds], ids=lambda k: type(k).__name__)


def opened(kind):
    kind.write("x", 1)
    given = kind.open()
    tick()
    return given


def replace(kind, value, dtype="f4"):
    kind.write("new", value, dtype)
    os.rename("x", f"old {value} {dtype}")
    os.rename("new", "x")


def read(store, indices=range(ROWS)):
    out = np.empty((len(indices), *store.shape[1:]), store.dtype)
    edited = store.read(np.array(indices), out)
    return np.unique(out).tolist(), edited


@each(*KINDS)
def test_an_edit_gives_the_new_rows_and_is_reported_once(kind):
    given = opened(kind)
    store = open_store(given)
    versions = [store.version()]
    assert read(store) == ([1], False)
    assert store.version() == versions[0]
    for value in (2, 0, 3):  # Zarr removes chunks that hold only zeros.
        tick()
        kind.edit(given, value)
        assert [read(store), read(store)] == [([value], True), ([value], False)]
        versions.append(store.version())
    assert len(set(versions)) == 4


@each(*KINDS)
def test_an_edit_between_passes_is_taken_up_quietly(kind):
    given = opened(kind)
    store = open_store(given)
    version, _ = store.version(), read(store)
    tick()
    kind.edit(given, 2)
    assert store.version() != version
    version = store.version()
    store.refresh()
    assert (read(store), store.version()) == (([2], False), version)


@each(*KINDS)
def test_a_replaced_file_is_refused_in_mid_pass_and_where_the_user_holds_the_old(kind):
    store = open_store(opened(kind))
    stamp, _ = store.stamp(), read(store)
    replace(kind, 2)
    assert store.stamp() != stamp
    for action in [lambda: read(store)] * 2 + [store.refresh] * kind.held:
        with pytest.raises(StorageError, match=r"x.?' held float32 \(16, .*another file took"):
            action()
    if not kind.held:
        store.refresh()
        assert read(store) == ([2], False)


@each(Npy, WideNpy, Memmap, Hdf5, Zarr)
@pytest.mark.parametrize("dtype", ["i4", "f8", "u1"])
def test_another_dtype_under_the_same_name_is_refused(kind, dtype):
    store = open_store(opened(kind))
    read(store)
    kind.write("x", 1, dtype)
    for action in (lambda: read(store), store.refresh):
        with pytest.raises(StorageError, match=r"held float32.*has changed") as caught:
            action()
        assert not blames_sample(caught.value)


def test_another_order_is_refused_in_mid_pass_and_taken_up_between_passes():
    rows = np.arange(12.0).reshape(4, 3)
    np.save("x.npy", rows)
    store, out = open_store("x.npy"), np.empty((4, 3))
    tick()
    np.save("x.npy", np.asfortranarray(rows))
    with pytest.raises(StorageError, match="its header is now"):
        store.read(np.arange(4), out)
    store.refresh()
    store.read(np.arange(4), out)
    assert out.tolist() == rows.tolist()


@each(*KINDS)
def test_a_removed_file_is_no_bad_sample(kind):
    store = open_store(opened(kind))
    os.rename("x", "elsewhere")
    for action in (lambda: read(store), store.refresh, store.version, store.stamp):
        with pytest.raises(StorageError, match="was removed"):
            action()


@each(Npy, Memmap, Hdf5)
def test_chmod_and_hard_links_are_no_edits(kind):
    store = open_store(opened(kind))
    os.chmod("x", 0o444)
    os.link("x", "backup")
    assert read(store) == ([1], False)


@each(Npy, WideNpy, Hdf5, Zarr)
def test_an_edit_during_a_read_does_not_mix_rows(kind, monkeypatch):
    given = opened(kind)
    store = open_store(given)
    copy, edits = store._copy, [2]

    def interrupted(indices, out):
        copy(indices[:8], out[:8])
        if edits:
            kind.edit(given, edits.pop())
        copy(indices[8:], out[8:])

    monkeypatch.setattr(store, "_copy", interrupted)
    assert read(store) == ([2], True)


@each(*KINDS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_relative_name_is_not_followed_into_another_folder(kind, when):
    given = opened(kind)
    os.mkdir("other")
    kind.write("other/x", 2)
    store = open_store(given) if when == "after" else None
    os.chdir("other")
    store = store or open_store(given)
    # A path, which a Zarr array is too, means what it does when it is handed over.
    expected = [2] if when == "before" and not kind.held else [1]
    assert read(store)[0] == expected
    assert store.can_reopen == (when == "after" or not isinstance(kind, Hdf5))


def test_a_zarr_array_whose_name_leads_nowhere_is_not_read_as_zeros():
    given = opened(Zarr())
    os.rename("x", "elsewhere")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        open_store(given)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the file behind a mapping")
def test_a_memmap_is_not_taken_for_a_file_that_differs_only_in_the_middle():
    rows = np.ones((ROWS, 3), "f4")
    given = opened(Memmap())
    rows[5] = 2
    np.save("new.npy", rows)
    os.replace("new.npy", "x")
    assert read(open_store(given))[0] == [1]


@each(Npy, Hdf5, Zarr)
def test_a_copy_that_opens_the_file_late_checks_it(kind):
    given = opened(kind)
    sent = pickle.dumps(open_store(given))
    replace(kind, 2)
    with pytest.raises(StorageError, match="another file took its name"):
        read(pickle.loads(sent))


def test_an_hdf5_handle_that_has_cached_an_older_version_is_not_believed():
    given = opened(Hdf5())
    assert given[:].max() == 1
    Hdf5().edit(given, 2)
    assert read(open_store(given)) == ([2], False)


def test_an_hdf5_file_may_be_closed_and_then_edited():
    Hdf5().write("x", 1)
    with h5py.File("x") as file:
        store = open_store(file["x"])
    assert read(store) == ([1], False)
    tick()
    with h5py.File("x", "r+") as file:
        file["x"][:] = 2
    store.refresh()
    assert read(store) == ([2], False)


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_chunks_of_an_array_with_no_file_do_not_outlive_a_pass(library):
    options = {"data": np.ones((ROWS, 3)), "chunks": (4, 3)}
    if library == "zarr":
        given = zarr.create_array({}, **options)
    else:
        Hdf5().write("x", 5)  # Another file with its name.
        given = h5py.File("x", "w", "core", backing_store=False).create_dataset("x", **options)
    store = open_store(given)
    assert (read(store)[0], store.can_reopen) == ([1], False)
    given[:] = 2
    assert (store.version(), store.stamp(), read(store)[0]) == (None, b"", [2])


@pytest.mark.parametrize(("kept_bytes", "reads"), [(300, 4), (20, 11)])
def test_consecutive_blocks_inflate_each_chunk_once_if_it_fits(monkeypatch, kept_bytes, reads):
    monkeypatch.setattr(stores, "CHUNK_CACHE_BYTES", kept_bytes)
    rows = np.arange(40 * 3.0).reshape(40, 3)
    given = h5py.File("x", "w").create_dataset("x", data=rows, chunks=(11, 1), compression="gzip")
    store, asked, get = open_store(given), [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: asked.append(a[1]) or get(*a))
    out = np.empty_like(rows)
    for start in range(0, 40, 5):
        store.read(np.arange(start, start + 5), out[start : start + 5])
    assert (out.tolist(), store.inflation) == (rows.tolist(), 11)
    assert len(asked) == reads
    store.read(np.array([9, 2, 9, 30]), out[:4])
    assert out[:4].tolist() == rows[[9, 2, 9, 30]].tolist()


def test_cut_files_and_pipes_neither_crash_nor_hang(tmp_path):
    code = """
        import os
        import numpy as np
        from keras_stream import KerasStreamError
        from keras_stream.formats.arrays.libraries import open_store

        def refusal(action):
            try:
                action()
            except KerasStreamError as error:
                return str(error)

        for mode in (None, "r", "c"):
            np.save("x.npy", np.ones((5000, 9)))
            given = np.load("x.npy", mmap_mode=mode) if mode else "x.npy"
            store = open_store(given)
            read = lambda: store.read(np.array([4999]), np.empty((1, 9)))
            read()
            os.truncate("x.npy", 200)
            for action in (read, read, lambda: open_store(given)):
                print("truncated" in refusal(action))
        os.mkfifo("pipe.npy")
        print("not a regular file" in refusal(lambda: open_store("pipe.npy")))
    """
    assert run_script(tmp_path, code, env=LIGHT).split() == ["True"] * 10


# A process takes long to start, so the portable kind runs only where it also fills a cache.
WAYS = [
    *itertools.product(["processes", "threads", "inline"], ["uncached", "cached"]),
    ("portable", "cached"),
]


@pytest.fixture(params=WAYS, ids="-".join)
def options(request, monkeypatch, tmp_path):
    workers, caching = request.param
    if workers == "portable":
        monkeypatch.setenv("KERAS_STREAM_PORTABLE", "1")
    chosen = {"batch_size": 2, "seed": 0, "workers": 0}
    if workers != "inline":
        chosen |= {"workers": 1, "use_multiprocessing": workers != "threads"}
    return chosen | {"cache": tmp_path / "cache"} if caching == "cached" else chosen


def values(batches):
    return np.unique(stacked(batches)).tolist()


@each(Npy, WritableMemmap, Hdf5, WritableHdf5, Zarr)
def test_passes_follow_edits_and_never_a_name_that_another_file_took(kind, options):
    given = opened(kind)
    with ks.ArraySequence(given, **options) as data:
        assert values(data) == [1]
        os.mkdir("other")
        kind.write("other/x", 9)
        tick()
        kind.edit(given, 2)
        with contextlib.chdir("other"):
            assert values(data) == [2]
        replace(kind, 4)
        if kind.held:
            with pytest.raises(OSError, match="another file took its name"):
                values(data)
        else:
            assert values(data) == [4]
        replace(kind, 4, "i4")
        with pytest.raises(OSError, match="has changed"):
            values(data)
    replace(kind, 5)
    with ks.ArraySequence(kind.open(), **{**options, "workers": 0}) as later:
        assert values(later) == [5]


# With a function, small batches are not read in groups, so a pass is not read at once.
UNHURRIED = {
    "batch_size": 1,
    "max_queue_size": 1,
    "transform": lambda x, y: (x, y),
    "on_error": "skip",
}


@each(Npy, WritableMemmap, Hdf5, Zarr)
@pytest.mark.parametrize("change", ["edit", "replace"])
def test_a_change_in_mid_pass_is_told_and_poisons_nothing(kind, change, options, tmp_path):
    given, log = opened(kind), tmp_path / "reads"

    def noted(x, y):
        with log.open("a") as file:
            file.write(".")
        return x, y

    options.update(UNHURRIED, transform=noted)
    with ks.ArraySequence(given, **options) as data:
        batches = iter(data)
        next(batches)
        # A worker that is still reading ahead would meet a half-written file, which is an error.
        started = 1 + len(loader_of(data).server.ahead.under_way)
        assert eventually(lambda: len(log.read_text()) >= started)
        if change == "edit":
            kind.edit(given, 2)
            if isinstance(kind, WritableMemmap):  # It may be elsewhere in the file.
                with pytest.warns(ks.KerasStreamWarning, match="edited in the middle of a pass"):
                    assert values(list(batches)[-1:]) == [2]
            else:
                with pytest.raises(OSError, match="edited in the middle of a pass"):
                    list(batches)
            assert values(data) == [2]
        else:
            replace(kind, 2)
            with pytest.raises(OSError, match=r"another file took|was removed"):
                list(batches)
    with ks.ArraySequence(kind.open(), **{**options, "workers": 0}) as later:
        assert values(later) == [2]


def test_a_shard_that_is_copied_over_is_never_read_or_skipped(options):
    (old,), (new,) = (ks.write_tfrecords([{"x": float(n)}] * ROWS, f"s{n}") for n in (1, 2))
    options.update(UNHURRIED)
    with ks.TFRecordSequence(old, "x", **options) as data:
        batches = iter(data)
        seen = [next(batches)]
        tick()
        shutil.copyfile(new, old)
        with pytest.raises(OSError, match="replaced or removed"):
            seen.extend(batches)
        assert values(seen) == [1]
    with ks.TFRecordSequence(old, "x", **{**options, "workers": 0}) as later:
        assert values(later) == [2]


def test_a_mount_that_vanishes_is_never_skipped(tmp_path, options):
    photos = image_folder(tmp_path / "photos", {"a": 4})
    with ks.ImageFolderSequence(photos, image_size=4, on_error="skip", **options) as data:
        shutil.rmtree(photos / "a")
        with pytest.raises(OSError, match="now gone, empty or unreadable"):
            list(data)
        assert not data.skipped


def test_workers_need_no_current_folder(tmp_path, options):
    opened(Npy())
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir(tmp_path / "gone")
    with ks.ArraySequence(tmp_path / "x", **options) as data:
        assert values(data) == [1]


def test_inode_numbers_that_change_by_themselves_mean_nothing(tmp_path, monkeypatch):
    """As on a mounted bucket."""
    ks.write_tfrecords(({"n": n} for n in range(4)), tmp_path / "shards")
    np.save(tmp_path / "a.npy", np.arange(4))
    numbers, stat = itertools.count(), os.stat

    def renumbered(*arguments, **keywords):
        _, (fields, extras) = stat(*arguments, **keywords).__reduce__()
        return os.stat_result((fields[0], next(numbers), *fields[2:]), extras)

    monkeypatch.setattr(os, "stat", renumbered)
    options = {"shuffle": False, "workers": 0}
    array = np.load(tmp_path / "a.npy", "r")
    for data in (
        ks.TFRecordSequence(tmp_path / "shards", "n", **options),
        ks.ArraySequence(array, **options),
    ):
        assert [x.tolist() for _ in range(2) for (x,) in data] == [[0, 1, 2, 3]] * 2
