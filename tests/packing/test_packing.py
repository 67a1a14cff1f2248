import concurrent.futures
import os
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tensorflow as tf
import tifffile

import keras_stream as ks
from tests.support.helpers import Numbered, image_folder, read, save_image, stacked
from tests.support.records import tf_read


def contents(paths):
    return [(Path(path).name, Path(path).read_bytes()) for path in paths]


def test_a_folder_keeps_its_files_or_is_resized(tmp_path):
    folder = image_folder(tmp_path / "images", {"cat": 5, "dog": 6})
    paths = ks.pack(folder, tmp_path / "kept", num_shards=3)
    stored = {
        tf.train.Example.FromString(r).features.feature["image"].bytes_list.value[0]
        for r in tf_read(paths)
    }
    assert (len(paths), stored) == (3, {path.read_bytes() for path in folder.rglob("*.png")})
    data = read(ks.pack(folder, tmp_path / "small", image_size=4), "image", "label")
    x, y = data[0]
    numbers = x[:, 0, 0, 0].tolist()
    assert (x.shape, data.class_names, y.tolist()) == (
        (11, 4, 4, 3),
        ["cat", "dog"],
        [n > 4 for n in numbers],
    )
    assert sorted(numbers) == list(range(11)) != numbers
    (folder / "cat" / "001.png").write_bytes(b"")
    with pytest.raises(ValueError, match=r"001\.png"):
        ks.pack(folder, tmp_path / "bad")
    with pytest.warns(ks.KerasStreamWarning, match="Left out 1 bad sample"):
        assert read(ks.pack(folder, tmp_path / "bad", on_error="skip")).num_samples == 10


def test_the_output_is_the_same_on_local_workers_and_on_dask(tmp_path):
    from distributed import Client

    data = ks.StreamSequence(Numbered(50, 3), transform=lambda x, y: (x * 2, y))
    local = ks.pack(data, tmp_path / "local", "GZIP", num_shards=4, workers=2)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        remote = ks.pack(
            data, tmp_path / "dask", "GZIP", num_shards=4, executor=client.get_executor()
        )
    assert contents(remote) == contents(local)
    assert sorted(stacked(read(local, "x"))[:, 0]) == list(range(0, 100, 2))


class Flaky:
    """What changes between runs is in the environment, so the source itself stays the same."""

    def __init__(self, scale=1):
        self.scale = scale

    def __len__(self):
        return 400

    def __getitem__(self, i):
        if str(i) == os.environ.get("STOP_AT"):
            raise KeyboardInterrupt
        if str(i) == os.environ.get("BAD"):
            raise ValueError("bad")
        os.environ["READS"] = str(int(os.environ["READS"]) + 1)
        return {"n": i * (self.scale if i == 5 else 1) + int(os.environ.get("OFFSET", 0))}


IN_ORDER = {"num_shards": 4, "workers": 0, "shuffle": False}


def numbers(paths, name="n"):
    return stacked(read(paths, name)).tolist()


@pytest.fixture
def interrupt(tmp_path, monkeypatch):
    def run(source, **options):
        monkeypatch.setenv("READS", "0")
        monkeypatch.setenv("STOP_AT", "333")
        with pytest.raises(KeyboardInterrupt):
            ks.pack(source, tmp_path / "out", **IN_ORDER, **options)
        monkeypatch.delenv("STOP_AT")
        monkeypatch.setenv("READS", "0")
        return tmp_path / "out"

    return run


def test_a_second_run_finishes_an_interrupted_one(tmp_path, interrupt):
    out = interrupt(Flaky())
    with pytest.raises(FileNotFoundError, match="no shards"):
        read(out)
    paths = ks.pack(Flaky(), out, **IN_ORDER)
    assert 100 <= int(os.environ["READS"]) < 200
    assert contents(paths) == contents(ks.pack(Flaky(), tmp_path / "whole", **IN_ORDER))
    assert len(os.listdir(out)) == 4


def test_a_source_with_other_attributes_keeps_no_shard_and_leaves_no_staging(interrupt):
    out = interrupt(Flaky(scale=1))
    (other := out / ".data.b.0123abcd.partial").mkdir()
    paths = ks.pack(Flaky(scale=2), out, **IN_ORDER)
    assert numbers(paths)[4:7] == [4, 10, 6]
    assert set(out.iterdir()) == {other, *map(Path, paths)}


def test_a_source_that_reads_something_else_now_keeps_no_shard(interrupt, monkeypatch):
    out = interrupt(Flaky())
    monkeypatch.setenv("OFFSET", "1000")
    assert numbers(ks.pack(Flaky(), out, **IN_ORDER)) == list(range(1000, 1400))


def test_what_an_interrupted_run_skipped_is_tried_again(interrupt, monkeypatch):
    monkeypatch.setenv("BAD", "5")
    out = interrupt(Flaky(), on_error="skip")
    with pytest.raises(ValueError, match="sample '5'"):
        ks.pack(Flaky(), out, **IN_ORDER)
    monkeypatch.delenv("BAD")
    assert numbers(ks.pack(Flaky(), out, on_error="skip", **IN_ORDER)) == list(range(400))


def test_a_file_rewritten_at_the_same_size_is_packed_again(tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    for n in range(1000):
        np.save(folder / f"{n:04}.npy", np.zeros(1))
    bad = folder / "0901.npy"
    bad.write_bytes(b"x" * bad.stat().st_size)
    with pytest.raises(ValueError, match="0901"):
        ks.pack(folder, tmp_path / "out", **IN_ORDER)
    for n in (1, 2, 901):
        np.save(folder / f"{n:04}.npy", np.ones(1))
    values = numbers(ks.pack(folder, tmp_path / "out", **IN_ORDER), "x")
    assert np.flatnonzero(values).tolist() == [1, 2, 901]


def test_shards_are_never_packed_over_themselves(tmp_path):
    paths = ks.write_tfrecords([{"a": n, "b": n} for n in range(5)], tmp_path / "own")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.tfrecord").symlink_to(paths[0])
    before, seq = contents(paths), read(paths, "a")
    for source in (seq, ks.ZipSequence(seq, seq), read(tmp_path / "links", "a")):
        with pytest.raises(ValueError, match="holds the shards that are being read"):
            ks.pack(source, tmp_path / "own", overwrite=True)
    assert contents(paths) == before


def test_a_sequence_is_stored_as_it_is_delivered_or_refused(tmp_path):
    class Scaled(ks.ImageFolderSequence):
        def __getitem__(self, i):
            return super().__getitem__(i)[0] / 255

    folder = image_folder(tmp_path / "images", {"cat": 2, "dog": 1})
    options = {"image_size": (8, 10), "workers": 0, "shuffle": False}
    with pytest.raises(ValueError, match="Scaled changes batches in `__getitem__`"):
        ks.pack(Scaled(folder, **options), tmp_path / "scaled")
    seq = ks.ImageFolderSequence(folder, data_format="channels_first", **options)
    packed = read(ks.pack(seq, tmp_path / "first", **IN_ORDER), "x", "y")
    assert (packed[0][0].shape, packed.class_names) == ((3, 3, 8, 10), ["cat", "dog"])
    assert np.array_equal(packed[0][0], seq[0][0])
    swapped = ks.ImageFolderSequence(folder, transform=lambda x, y: (x, 1 - y), **options)
    with pytest.warns(ks.KerasStreamWarning, match=r"class names .* are not stored"):
        paths = ks.pack(swapped, tmp_path / "none", **IN_ORDER)
    assert read(paths, "x", "y").class_names == ["0", "1"]
    paths = ks.pack(swapped, tmp_path / "named", class_names={"y": ["dog", "cat"]}, **IN_ORDER)
    assert read(paths, "x", "y").class_names == ["dog", "cat"]


def test_pixel_weights_are_stored(tmp_path):
    save_image(tmp_path / "images/a.png", np.zeros((2, 2, 3), np.uint8))
    save_image(tmp_path / "masks/a.png", np.uint8([[0, 1], [255, 1]]))
    seq = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", None, ignore_index=255)
    assert numbers(ks.pack(seq, tmp_path / "out", **IN_ORDER), "weight") == [[[1, 1], [0, 1]]]


class Stuck(Numbered):
    def __getitem__(self, i):
        time.sleep(20 if i == 2 else 0)
        return super().__getitem__(i)


@pytest.mark.parametrize("processes", [True, False])
def test_a_sequence_keeps_its_timeout(tmp_path, processes):
    seq = ks.StreamSequence(Stuck(4), timeout=0.3, workers=1, use_multiprocessing=processes)
    options = {"workers": 1, "shuffle": False}
    with pytest.raises(TimeoutError, match=r"sample '2'.*timeout=0\.3"):
        ks.pack(seq, tmp_path / "out", **options)
    with pytest.warns(ks.KerasStreamWarning, match="Left out 1 bad sample: '2'"):
        paths = ks.pack(seq, tmp_path / "out", on_error="skip", **options)
    assert numbers(paths, "x") == [[0], [1], [3]]
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="stop"):
        ks.pack(seq, tmp_path / "other", executor=pool)


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"pass `workers=`\. Received: executor=4"):
        ks.pack(Numbered(3), tmp_path, executor=4)
    with pytest.raises(ValueError, match="`storage_options` is for a source that is a URL"):
        ks.pack(Numbered(3), tmp_path, storage_options={})


def test_storage_options_reach_the_file_system(tmp_path):
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    class Locked(MemoryFileSystem):
        def __init__(self, word, **options):
            super().__init__()
            assert word == "open"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("locked://"))

    fsspec.register_implementation("locked", Locked, clobber=True)
    np.save(tmp_path / "a.npy", np.int16([7]))
    Locked("open").pipe("/packed_arrays/a.npy", (tmp_path / "a.npy").read_bytes())
    options = {"storage_options": {"word": "open"}, **IN_ORDER}
    assert numbers(ks.pack("locked://packed_arrays", tmp_path / "out", **options), "x") == [[7]]


def test_mixed_audio_is_resampled_and_keeps_its_rate(tmp_path, cli):
    (folder := tmp_path / "audio").mkdir()
    for n, rate in enumerate([8000, 8000, 16000]):
        soundfile.write(folder / f"{n}.wav", np.zeros(rate // 10), rate)
    with pytest.raises(ValueError, match=r"sample rates are mixed.*`sampling_rate"):
        ks.pack(folder, tmp_path / "out", **IN_ORDER)
    soundfile.write(folder / "3.wav", np.zeros((800, 2)), 8000)
    with pytest.raises(ValueError, match=r"channel counts are mixed.*`mono"):
        ks.pack(folder, tmp_path / "out", sampling_rate=16000, **IN_ORDER)
    paths = ks.pack(folder, tmp_path / "out", sampling_rate=16000, mono=True, **IN_ORDER)
    assert read(paths, "audio")[0][0].shape == (4, 1600, 1)
    assert numbers(paths, "sampling_rate") == [16000] * 4
    with tarfile.open(shard := tmp_path / "clips.tar", "w") as archive:
        for name in ("0.wav", "2.wav"):
            archive.add(folder / name, name)
    with pytest.raises(ValueError, match="sample rates are mixed"):
        ks.pack(shard, tmp_path / "rows", **IN_ORDER)
    paths = ks.pack(shard, tmp_path / "rows", sampling_rate=4000, **IN_ORDER)
    assert numbers(paths, "sampling_rate") == [4000] * 2
    report = cli("pack", folder, tmp_path / "by_flags", "--sampling-rate", 4000, "--mono", "--json")
    assert numbers(report["paths"], "sampling_rate") == [4000] * 4
    with pytest.raises(ValueError, match="`mono` is for the path of data with audio"):
        ks.pack([{"x": 1}], tmp_path / "other", mono=True, **IN_ORDER)


def test_a_folder_of_many_bands(tmp_path):
    (folder := tmp_path / "tiles").mkdir()
    pixels = np.arange(4 * 4 * 6, dtype=np.uint16).reshape(4, 4, 6)
    tifffile.imwrite(folder / "a.tif", pixels, photometric="minisblack", planarconfig="contig")
    paths = ks.pack(folder, tmp_path / "out", image_size=4, **IN_ORDER)
    assert numbers(paths, "image") == [pixels.tolist()]
