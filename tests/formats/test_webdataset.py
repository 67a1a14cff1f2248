"""WebDataset shards, against the webdataset package."""

import gzip
import io
import json
import pickle

import numpy as np
import pytest
import soundfile
import webdataset

import keras_stream as ks
from tests.support.helpers import ORDERED, as_bytes, photo
from tests.support.models import pooling_model
from tests.support.tables import encoded, tar, whole


def read(files, *arguments, **options):
    return ks.WebDatasetSequence(files, *arguments, **{**ORDERED, **options})


def oracle(path):
    return list(webdataset.WebDataset(str(path), shardshuffle=False).decode("rgb8"))


@pytest.fixture
def shards(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "train-%03d.tar"), maxcount=5, verbose=0) as writer:
        for n in range(12):
            sample = {"__key__": f"a.b/{n}", "jpg": photo(seed=n), "cls": n % 2, "txt": f"é {n}\n"}
            sample |= {
                "depth.npy": np.full((2, 3), n, "f2"),
                "json": {"box": {"w": n / 2}, "by": "me"},
            }
            writer.write(sample)
    return tmp_path / "train-{000..002}.tar"


def test_members_are_decoded_as_by_webdataset(shards, any_workers):
    expected = oracle(shards)
    with read(shards, ["jpg", "txt", "depth.npy", "json", "__key__"], "cls", **any_workers) as seq:
        x, y = whole(seq)
    for name in ("jpg", "txt", "depth.npy", "__key__"):
        np.testing.assert_array_equal(x[name], [sample[name] for sample in expected])
    assert x["depth.npy"].dtype == np.float16
    assert x["json"]["box"]["w"].tolist() == [sample["json"]["box"]["w"] for sample in expected]
    assert y.tolist() == seq.labels.tolist() == [sample["cls"] for sample in expected]


def test_every_way_to_name_shards(shards, tmp_path, upload):
    paths = sorted(tmp_path.glob("*.tar"))
    expected = as_bytes(read(shards, "jpg", "json.by"))
    for files in (tmp_path, tmp_path / "*.tar", paths, tmp_path / "train-00{0,1,2}.tar"):
        assert as_bytes(read(files, "jpg", "json.by")) == expected
    url = f"s3://bucket/{shards.name}"
    assert as_bytes(read(url, "jpg", "json.by", storage_options=upload(*paths))) == expected
    for path in paths:
        path.with_suffix(".tgz").write_bytes(gzip.compress(path.read_bytes()))
    assert as_bytes(read(tmp_path / "*.tgz", "jpg", "json.by")) == expected
    with pytest.raises(FileNotFoundError, match=r"train-003\.tar"):
        read(tmp_path / "train-{000..003}.tar")


@pytest.mark.backends
def test_fit(shards):
    model = pooling_model((8, 8, 3), "uint8", 2, "sparse_categorical_crossentropy")
    with ks.WebDatasetSequence(shards, "jpg", "cls", image_size=8, batch_size=4, workers=2) as seq:
        assert np.isfinite(model.fit(seq, verbose=0).history["loss"]).all()


@pytest.mark.filterwarnings("ignore:.*not next to each other")
def test_only_neighbours_group_and_case_does_not_count(tmp_path):
    image = encoded(photo())
    members = [("a.PNG", image), ("a.cls", b"1\n"), ("._a.png", b"litter"), ("README", b"")]
    members += [
        ("b.cls", b"0"),
        ("b.jpg", encoded(photo(), "JPEG")),
        ("c.png", image),
        ("a.cls", b"2"),
    ]
    path = tar(tmp_path / "t.tar", members)
    with pytest.raises(ValueError, match=r"2 rows.*t.tar/c', column 'cls' is null or absent"):
        read(path, "jpg;png", "cls")
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 2"):
        assert whole(read(path, "jpg;png", "cls", on_error="skip"))[1].tolist() == [1, 0]


def test_audio_and_compressed_members(tmp_path):
    soundfile.write(file := io.BytesIO(), np.arange(80, dtype="i2"), 8000, format="FLAC")
    members = {
        "a.flac": file.getvalue(),
        "a.json.gz": gzip.compress(json.dumps({"n": [1, 2]}).encode()),
    }
    x, y = read(tar(tmp_path / "t.tar", members), "flac", "json.n", dtype="int16")[0]
    assert (x[0, :, 0].tolist(), y.tolist()) == (list(range(80)), [[1, 2]])


def test_nothing_is_unpickled(tmp_path):
    np.save(file := io.BytesIO(), np.array([{}], object))
    path = tar(tmp_path / "t.tar", {"a.pyd": pickle.dumps([1]), "a.npy": file.getvalue()})
    for name, cause in (("pyd", "holds pickles"), ("npy", "unpickled")):
        with pytest.raises(ValueError, match=cause):
            read(path, name)


def test_a_cut_shard_is_named(shards, tmp_path):
    path = tmp_path / "train-001.tar"
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(ValueError, match=r"train-001.tar' is cut short"):
        read(shards, "jpg")


def test_public_shards(public_data):
    path = public_data / "webdataset/sample.tgz"
    x, y = whole(read(path, "png", "cls"))
    np.testing.assert_array_equal(x, [sample["png"] for sample in oracle(path)])
    assert y.tolist() == [sample["cls"] for sample in oracle(path)]
    path = public_data / "webdataset/compressed.tar"
    assert whole(read(path, "txt"))[0].tolist() == [sample["txt.gz"] for sample in oracle(path)]


def test_a_class_member_may_hold_a_name(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for number, name in enumerate([b"dog\n", b"cat", b"dog"]):
            writer.write({"__key__": str(number), "jpg": photo(), "cls": name})
    seq = read(tmp_path / "a.tar", "jpg", "cls")
    assert seq.class_names == ["cat", "dog"]
    assert seq[0][1].tolist() == [1, 0, 1]
