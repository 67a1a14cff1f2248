import os
import tracemalloc

import h5py
import hdf5plugin
import keras
import numpy as np
import pytest
import zarr

import keras_stream as ks
from keras_stream.formats.arrays import stores as array_stores
from tests.support.helpers import children, stacked
from tests.support.models import pooling_model

DATA = np.random.default_rng(0).normal(size=(21, 70, 64)).astype("float32")
ORDERED = {"shuffle": False, "workers": 0}


def saved(folder, array, name="x.npy"):
    np.save(folder / name, array)
    return folder / name


def mapped(folder, array=DATA, mode="r"):
    return np.load(saved(folder, array), mmap_mode=mode)


def in_hdf5(folder, array=DATA, **options):
    return h5py.File(folder / "x.h5", "w").create_dataset("group/x", data=array, **options)


def in_zarr(store, array=DATA):
    return zarr.create_array(store, name="x", data=array, chunks=(4, *array.shape[1:]))


def raw_with_offset(folder):
    (folder / "raw").write_bytes(bytes(4099) + DATA.tobytes())
    return np.memmap(folder / "raw", "float32", "r", 4099, DATA.shape)


def changed_copy_on_write(folder):
    array = mapped(folder, DATA * 0, "c")
    array[:] = DATA
    return array


def replaced_file(folder):
    array = mapped(folder)
    os.replace(saved(folder, -DATA, "other.npy"), folder / "x.npy")
    return array


STORES = {
    "memory": lambda folder: DATA,
    "path": lambda folder: saved(folder, DATA),
    "fortran path": lambda folder: saved(folder, np.asfortranarray(DATA)),
    "big-endian path": lambda folder: saved(folder, DATA.astype(">f4")),
    "memmap": mapped,
    "offset": raw_with_offset,
    "row slice": lambda folder: mapped(folder, np.concatenate([-DATA, DATA]))[21:],
    "reversed view": lambda folder: np.asarray(mapped(folder, DATA[::-1].repeat(2, axis=2)))[
        ::-1, :, 1::2
    ],
    "copy on write": changed_copy_on_write,
    "replaced file": replaced_file,
    "hdf5": in_hdf5,
    "chunked hdf5": lambda folder: in_hdf5(
        folder, DATA.astype(">f4"), chunks=(4, 9, 9), compression="gzip"
    ),
    "zarr": lambda folder: in_zarr(folder / "z"),
    "zarr in memory": lambda folder: in_zarr({}),
}


@pytest.mark.parametrize("store", STORES)
def test_every_store_reads_right_on_workers(tmp_path, store):
    x = STORES[store](tmp_path)
    for transform in (None, lambda x, y: (x, y)):
        batches = list(
            ks.ArraySequence(x, np.arange(21), batch_size=4, workers=1, transform=transform)
        )
        order = stacked(batches, 1)
        assert sorted(order) == list(range(21)) != order.tolist()
        np.testing.assert_array_equal(stacked(batches), DATA[order], strict=True)


def test_dicts_tuples_weights_and_labels(tmp_path):
    labels = np.arange(21) % 3
    data = ks.ArraySequence(
        {"a": mapped(tmp_path), "b": (labels, ["t"] * 21)},
        saved(tmp_path, labels, "y.npy"),
        labels / 2,
        **ORDERED,
    )
    x, y, weights = data[0]
    assert (x["a"].shape, x["b"][1][0], weights[1]) == (DATA.shape, "t", 0.5)
    assert y.tolist() == x["b"][0].tolist() == data.labels.tolist() == labels.tolist()
    assert np.bincount(data.split(0.3)[1].labels).tolist() == [2, 2, 2]


@pytest.mark.parametrize("where", ["file", "memory"])
def test_big_arrays_are_neither_loaded_nor_copied(tmp_path, where):
    shape = (3000, 100_000)
    x = (
        np.zeros(shape, "uint8")
        if where == "memory"
        else np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "uint8", shape)
    )
    x[2999] = 7
    before = children()
    tracemalloc.start()
    try:
        data = ks.ArraySequence(
            x[1:], batch_size=2, shuffle=False, workers=2, transform=lambda x, y: (x, y)
        )
        assert (data[-1][0] == 7).all()
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert all(worker.memory_info().rss < 150e6 for worker in children() - before)


def test_chunks_are_inflated_once_or_the_user_is_told(tmp_path, monkeypatch):
    dataset = in_hdf5(tmp_path, chunks=(7, 70, 64), compression="gzip")
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *given: reads.append(1) or read(*given))
    list(ks.ArraySequence(dataset, batch_size=2, workers=0))
    assert len(reads) == 3
    monkeypatch.setattr(array_stores, "CHUNK_CACHE_BYTES", 200_000)
    with pytest.warns(ks.KerasStreamWarning, match="chunks of 7 rows.*cache=True"):
        ks.ArraySequence(dataset)


def test_bad_arrays_fail_in_the_constructor(tmp_path):
    cut = saved(tmp_path, DATA, "cut.npy")
    cut.write_bytes(cut.read_bytes()[:-4])
    np.savez(tmp_path / "a.npz", x=DATA)
    for x, y, message in (
        (DATA, {"k": DATA[:20]}, r"x has 21, y\['k'\] has 20"),
        (saved(tmp_path, np.array([{}, {}])), None, "object array"),
        (cut, None, "truncated"),
        (tmp_path / "a.npz", None, r"a\.npz/x\.npy"),
        (tmp_path / "missing.npy", None, "does not exist"),
        (in_hdf5(tmp_path).file, None, r"keys \['group'\]"),
        (np.zeros(3, "i4,f4"), None, "structured array"),
        (DATA[:0], None, "one row per sample"),
    ):
        with pytest.raises(ValueError, match=message):
            ks.ArraySequence(x, y)


@pytest.mark.backends
def test_segmentation_on_one_array_on_disk(tmp_path):
    x = np.random.default_rng(0).random((14, 12, 18, 16), np.float32)
    data = ks.ArraySequence(
        saved(tmp_path, x),
        saved(tmp_path, np.float32(x[..., :1] > 0.5), "y.npy"),
        batch_size=3,
        seed=0,
    )
    model = keras.Sequential(
        [keras.Input(x.shape[1:]), keras.layers.Conv2D(1, 1, activation="sigmoid")]
    )
    model.compile(keras.optimizers.Adam(0.1), "binary_crossentropy", metrics=["accuracy"])
    assert model.fit(data, epochs=12, verbose=0).history["accuracy"][-1] > 0.85


@pytest.fixture
def npz_files(tmp_path):
    for number in range(8):
        save = np.savez_compressed if number % 2 else np.savez
        save(
            tmp_path / f"{number}.npz",
            rad=np.full((5 if number == 7 else 3, 4), number, ">f4", "F"),
            label=number % 2,
        )
    return tmp_path


def test_array_files_are_padded_and_named_by_key(npz_files):
    for files in (npz_files, npz_files / "*.npz", sorted(npz_files.iterdir())):
        data = ks.ArrayFilesSequence(files, y="label", batch_size=2, **ORDERED)
        x, y = data[3]
        assert (x.dtype, x[:, :, 0].tolist(), y.tolist()) == (
            "float32",
            [[6, 6, 6, 0, 0], [7] * 5],
            [0, 1],
        )
    assert data.labels.tolist() == [0, 1] * 4
    assert ks.ArrayFilesSequence(npz_files, **ORDERED)[0][0].keys() == {"rad", "label"}
    with pytest.raises(ValueError, match=r"0.npz.*no key 'radar'; its keys are \['rad', 'label'\]"):
        ks.ArrayFilesSequence(npz_files, "radar")


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a data file was unpickled",)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (np.zeros((3, 4)), r"float64 \(3, 4\), but the other files.*float32 \(None, 4\)"),
        (np.zeros((3, 5), "float32"), r"float32 \(3, 5\)"),
        (np.zeros(3, "float32"), r"float32 \(3,\)"),
        (np.array([Explosive()]), "object array"),
        (None, "truncated"),
    ],
)
def test_an_odd_array_file_is_named(npz_files, odd, message):
    if odd is None:
        os.truncate(npz_files / "0.npz", 200)
    else:
        np.savez(npz_files / "0.npz", rad=odd)
    with pytest.raises(ValueError, match=f"0.npz.*{message}"):
        ks.ArrayFilesSequence(npz_files, "rad", **ORDERED)[0]


def test_npy_files_in_class_folders(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        saved(tmp_path / name, DATA[0])
    data = ks.ArrayFilesSequence(tmp_path, labels="inferred", **ORDERED)
    assert (data.class_names, data[0][1].tolist(), data[0][0].shape) == (
        ["cat", "dog"],
        [0, 1],
        (2, 70, 64),
    )


@pytest.mark.backends
def test_padded_and_augmented_npz_files_with_the_clean_array_as_target(tmp_path):
    for number in range(6):
        np.savez(tmp_path / f"{number}.npz", rad=DATA[number, :11, :8])

    def pad(x, y):
        padded = np.pad(x, ((0, 5), (0, 0)))[..., None]
        return padded, padded

    def add_noise(x, y, rng):
        x += rng.normal(0, 0.1, x.shape).astype("float32")
        return x, y

    data = ks.ArrayFilesSequence(
        tmp_path, "rad", batch_size=2, transform=pad, augment=add_noise, shuffle=False
    )
    x, y = data[0]
    np.testing.assert_array_equal(y[:, :11, :, 0], DATA[:2, :11, :8])
    assert 0.05 < (x - y).std() < 0.2
    model = keras.Sequential([keras.layers.Conv2D(1, 1)])
    model.compile(keras.optimizers.SGD(0.2), "mse")
    assert model.fit(data, epochs=6, verbose=0).history["loss"][-1] < 0.05


@pytest.mark.backends
def test_lengths_that_vary_late_through_fit(npz_files):
    data = ks.ArrayFilesSequence(npz_files, "rad", "label", batch_size=2, **ORDERED)
    assert np.isfinite(pooling_model((None, 4)).fit(data, verbose=0).history["loss"]).all()


def test_public_arrays(public_data):
    for path in sorted((public_data / "arrays").iterdir()):
        if path.suffix == ".npz":
            (x,) = ks.ArrayFilesSequence(path, **ORDERED)[0]
            for key, expected in np.load(path).items():
                np.testing.assert_array_equal(x[key][0], expected, strict=True)
        elif path.suffix == ".h5":
            for dataset in h5py.File(path).values():
                np.testing.assert_array_equal(
                    stacked(ks.ArraySequence(dataset, **ORDERED)), dataset[:]
                )
        elif names := np.load(path).dtype.names:
            with pytest.raises(ValueError, match="structured array"):
                ks.ArraySequence(path)
            field = np.load(path, mmap_mode="r")[names[1]]
            np.testing.assert_array_equal(stacked(ks.ArraySequence(field, **ORDERED)), field)
        else:
            np.testing.assert_array_equal(stacked(ks.ArraySequence(path, **ORDERED)), np.load(path))


@pytest.mark.parametrize("name", ["Blosc", "Zstd", "LZ4"])
def test_hdf5_filters_from_plugins_work_on_the_workers(tmp_path, name):
    values = np.arange(8000.0).reshape(8, 1000)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1, 1000), **getattr(hdf5plugin, name)())
    with h5py.File(tmp_path / "a.h5") as file, ks.ArraySequence(file["x"], workers=1) as data:
        np.testing.assert_array_equal(data.ordered()[0][0], values)
        assert "1 process" in repr(data)


def test_an_unknown_hdf5_filter_and_views_are_refused_by_name(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        odd = file.create_dataset("odd", (2,), "i4", compression=399, allow_unknown_filter=True)
        with pytest.raises(ImportError, match=r"filter 399.*hdf5plugin"):
            ks.ArraySequence(odd)
        file["x"], file["text"], file["rows"] = [1], ["a"], np.zeros(2, [("a", "i4")])
        for view in (file["x"].astype("f4"), file["text"].asstr(), file["rows"].fields("a")):
            with pytest.raises(ks.KerasStreamError, match=f"{type(view).__name__} of h5py"):
                ks.ArraySequence(view)
