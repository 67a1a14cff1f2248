import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import keras_stream as ks
from tests.helpers import Numbered, image_folder, read, stacked
from tests.records import tf_read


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


class Flaky(Numbered):
    reads = 0
    fails_after = np.inf

    def __getitem__(self, i):
        self.reads += 1
        if self.reads > self.fails_after:
            raise KeyboardInterrupt
        return {"n": i}


def test_a_second_run_finishes_an_interrupted_one(tmp_path):
    first, second, options = Flaky(400), Flaky(400), {"num_shards": 4, "workers": 0}
    first.fails_after = 350
    with pytest.raises(KeyboardInterrupt):
        ks.pack(first, tmp_path / "out", **options)
    with pytest.raises(FileNotFoundError, match="no shards"):
        read(tmp_path / "out")
    paths = ks.pack(second, tmp_path / "out", **options)
    assert 100 <= second.reads < 200
    assert contents(paths) == contents(ks.pack(Flaky(400), tmp_path / "whole", **options))
    assert len(os.listdir(tmp_path / "out")) == 4
