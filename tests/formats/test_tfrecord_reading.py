"""Shards from other writers: finding, indexing, inferring and type checks."""

import gzip
import json
import os
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf

import keras_stream as ks
from keras_stream.formats.tfrecord import index as shard_index
from tests.support.helpers import LIGHT, photo, read, run_script, save_image, stacked
from tests.support.records import both_ways, numbered, tf_example, tf_sequence_example, tf_write


def cache_files(pattern):
    return list(Path(os.environ["KERAS_STREAM_CACHE"]).rglob(pattern))


def test_mixed_compression_exact_shuffle_and_an_empty_shard(tmp_path, any_workers):
    samples = numbered(300)
    for at, compression in enumerate(["", "GZIP", "ZLIB"]):
        tf_write(tmp_path / f"{at}.tfrecord", samples[100 * at :][:100], compression)
        tf_write(tmp_path / f"{at}-empty.tfrecord", [], compression)
    data = read(tmp_path, "data", "id", shuffle=True, seed=0, **any_workers)
    batches = list(data)
    order = stacked(batches, 1)
    assert (len(data), sorted(order)) == (10, list(range(300)))
    assert set(order[:32] // 100) == {0, 1, 2}
    np.testing.assert_array_equal(stacked(batches), np.float32([samples[n]["data"] for n in order]))


def test_lengths_that_look_like_compression_headers(tmp_path):
    for length in (0x9C78, 0x8B1F, 0x088B1F):
        padding = next(
            n for n in range(length - 40, length) if len(tf_example({"b": bytes(n)})) == length
        )
        path = tf_write(tmp_path / str(length), [{"b": bytes(padding)}])
        assert read(path, "b", features={"b": ks.Feature("uint8", (None,))})[0][0].size == padding


def test_concatenated_gzip_members_and_our_shards_compressed_again(tmp_path):
    parts = [tf_write(tmp_path / str(n), numbered(3), "GZIP").read_bytes() for n in range(2)]
    (tmp_path / "joined").write_bytes(b"".join(parts))
    assert read(tmp_path / "joined").num_samples == 6
    (ours,) = ks.write_tfrecords(
        [{"a": np.full(500, n, "int16")} for n in range(99)], tmp_path / "ours"
    )
    plain, flushing = Path(ours).read_bytes(), zlib.compressobj()
    pieces = [
        flushing.compress(plain[at : at + 9000]) + flushing.flush(zlib.Z_SYNC_FLUSH)
        for at in range(0, len(plain), 9000)
    ]
    for content in (
        gzip.compress(plain),
        zlib.compress(plain),
        b"".join(pieces) + flushing.flush(),
    ):
        (tmp_path / "again").write_bytes(content)
        assert stacked(read(tmp_path / "again", "a"))[:, 0].tolist() == list(range(99))


def test_past_the_inflate_limit_the_shuffle_stays_exact(tmp_path):
    samples = numbered(120, 2000)
    path = tf_write(tmp_path / "a.gz", samples, "GZIP")
    with pytest.warns(ks.KerasStreamWarning, match="read in place instead"):
        batches = list(read(path, "data", "id", shuffle=True, inflate_limit=500_000, workers=1))
    assert not cache_files("*.copy")
    expected = np.float32([samples[n]["data"] for n in stacked(batches, 1)])
    np.testing.assert_array_equal(stacked(batches), expected)
    read(path)
    assert len(cache_files("*.copy")) == 1


def test_thousands_of_shards_keep_few_files_open(tmp_path):
    content = tf_write(tmp_path / "0", numbered(2)).read_bytes()
    for number in range(1, 1200):
        (tmp_path / str(number)).write_bytes(content)
    before = psutil.Process().num_fds()
    data = read(tmp_path, "id", shuffle=True)
    assert np.bincount(stacked(data)).tolist() == [1200, 1200]
    assert psutil.Process().num_fds() - before <= 64


def test_the_index_is_kept_elsewhere_and_follows_the_shard(tmp_path, monkeypatch):
    path = tf_write(tmp_path / "a", numbered(5000))
    scans, scan = [], shard_index.scan_shard
    monkeypatch.setattr(shard_index, "scan_shard", lambda *given: scans.append(1) or scan(*given))
    assert [read(path).num_samples for _ in range(2)] == [5000, 5000]
    assert (len(scans), os.listdir(tmp_path)) == (1, ["a"])
    (index,) = cache_files("*.facts")
    assert index.stat().st_size < 24 * 5000
    index.write_bytes(index.read_bytes()[:-9])
    assert (read(path).num_samples, len(scans)) == (5000, 2)
    status = path.stat()
    tf_write(path, [{"ID": s["id"], "data": s["data"]} for s in numbered(5000)])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(path, "ID")[0][0][3] == 3
    monkeypatch.setenv("KERAS_STREAM_CACHE", str(path / "cannot be made"))
    assert read(path).num_samples == 5000


def test_indexing_runs_on_workers_with_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("keras_stream.workers.supervisor._WORTH_WORKERS", 0)
    monkeypatch.setattr(shard_index, "scan_shard", None)  # Only other processes still have it.
    monkeypatch.setattr("keras_stream._util.progress._DELAY_SECONDS", 0)
    for name in "abc":
        tf_write(tmp_path / name, numbered(6000), "GZIP")
    assert read(tmp_path, workers=2).num_samples == 18_000
    assert "Indexing" in capsys.readouterr().err


def test_reading_needs_no_tensorflow(tmp_path):
    tf_write(tmp_path / "a.gz", numbered(5), "GZIP")
    code = """
        import sys
        sys.modules["tensorflow"] = None
        import keras_stream as ks
        print(ks.TFRecordSequence("a.gz", "id", shuffle=False)[0][0])
    """
    assert "[0 1 2 3 4]" in run_script(tmp_path, code, env=LIGHT)


def test_inference(tmp_path):
    png = save_image(tmp_path / "p.png", photo()).read_bytes()
    tensors = [np.arange(2 * n, dtype="float64").reshape(n, 2) for n in (1, 2)]
    samples = [
        {
            "scalar": -(2**63) + n,
            "pair": [0.5, float(n)],
            "ragged": [7] * (n + 1),
            "text": "caf\u00e9".encode(),
            "words": [b"a"] * (n + 1),
            "image": png,
            "tensor": tf.io.serialize_tensor(tensors[n]).numpy(),
        }
        for n in range(2)
    ]
    path = tf_write(tmp_path / "a", samples)
    (x,) = read(path)[0]
    np.testing.assert_array_equal(x.pop("image"), [photo()] * 2)
    assert {name: (value.dtype.name, value.tolist()) for name, value in x.items()} == {
        "scalar": ("int64", [-(2**63), -(2**63) + 1]),
        "pair": ("float32", [[0.5, 0], [0.5, 1]]),
        "ragged": ("int64", [[7, 0], [7, 7]]),
        "text": ("object", ["caf\u00e9"] * 2),
        "words": ("object", [["a", ""], ["a", "a"]]),
        "tensor": ("float64", [[[0, 1], [0, 0]], [[0, 1], [2, 3]]]),
    }
    x, y = both_ways(path, "pair", "ragged", lengths=True)
    assert (x["ragged_length"].tolist(), y.tolist()) == ([1, 2], [[7, -1], [7, 7]])
    options = {"image_size": (5, 6), "color_mode": "grayscale", "data_format": "channels_first"}
    assert read(path, "image", **options)[0][0].shape == (2, 1, 5, 6)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "complex64", "string"]
)
def test_serialized_tensors_match_tensorflow(tmp_path, dtype):
    for shape in ((), (1,), (2, 3), (0, 2)):
        tensor = tf.fill(shape, "a") if dtype == "string" else tf.cast(tf.fill(shape, 3), dtype)
        protos = [
            tf.io.serialize_tensor(tensor).numpy(),
            tf.make_tensor_proto(tensor.numpy()).SerializeToString(),
        ]
        x = read(tf_write(tmp_path / "a", [{"t": proto} for proto in protos]), "t")[0][0]
        assert (x.shape, x.tolist()) == ((2, *shape), [np.array(tensor.numpy()).tolist()] * 2)


def test_the_last_record_counts_as_much_as_the_first(tmp_path):
    usual = {"n": 1, "v": [1.0], "s": b"abcd", "m": 5}
    last = {"n": [1, 2], "v": 1, "s": b"\xff\0\0\0"}
    path = tf_write(tmp_path / "a", [usual] * 3000 + [last])
    assert [x.shape for (x,) in read(path, "n", batch_size=3000)] == [(3000, 1), (1, 2)]
    with pytest.raises(
        ValueError, match=r"float_list in .*record 0 but a int64_list in .*record 3000"
    ):
        read(path, "v")
    with pytest.raises(ValueError, match=r"4 bytes of unknown dtype.*record 3000"):
        read(path, "s")
    with pytest.raises(ValueError, match=r"missing in 1 of 3,001 records.*record 3000.*default="):
        read(path, "m")
    for options in (
        {"default": -1},
        {"default": {"m": -1}},
        {"features": {"m": ks.Feature("int64", default=-1)}},
    ):
        assert both_ways(path, "m", batch_size=4000, **options)[0][-2:].tolist() == [5, -1]


def test_sequence_examples(tmp_path):
    records = [
        tf_sequence_example({"id": 0}, {"steps": [[1.0, 2.0]], "raw": [b"\1\2"], "jagged": [[1]]}),
        tf_sequence_example(
            {"id": 1}, {"steps": [[3.0, 4.0]] * 2, "raw": [b"\3\4"] * 2, "jagged": [[2], [3, 4]]}
        ),
    ]
    features = {"raw": ks.Feature("uint8", (None, 2))}
    (x,) = read(
        tf_write(tmp_path / "a", records), ["id", "steps", "raw", "jagged"], features=features
    )[0]
    assert x["steps"].tolist() == x["raw"].tolist() == [[[1, 2], [0, 0]], [[3, 4], [3, 4]]]
    assert x["jagged"].tolist() == [[[1, 0], [0, 0]], [[2, 0], [3, 4]]]


def test_tensorflow_feature_specs(tmp_path):
    samples = [
        {"m": [1.0, 2.0, 3.0, 4.0], "v": [5] * n, "b": b"\xff", "other": 1} for n in range(3)
    ]
    spec = {
        "m": tf.io.FixedLenFeature([2, 2], tf.float32),
        "v": tf.io.VarLenFeature(tf.int64),
        "b": tf.io.FixedLenFeature([], tf.string),
        "absent": tf.io.FixedLenFeature([2], tf.int64, default_value=[8, 9]),
    }
    with pytest.warns(ks.KerasStreamWarning, match="No record has the feature 'absent'"):
        (x,) = both_ways(tf_write(tmp_path / "a", samples), features=spec)
    expected = tf.io.parse_example(list(map(tf_example, samples)), spec)
    expected["v"] = tf.sparse.to_dense(expected["v"])
    assert {n: v.tolist() for n, v in x.items()} == {
        n: v.numpy().tolist() for n, v in expected.items()
    }


def test_tfds_features(tmp_path):
    def tensor(dtype, sizes, encoding):
        return {"tensor": {"dtype": dtype, "shape": {"dimensions": sizes}, "encoding": encoding}}

    inner = {"featuresDict": {"features": {"ok": tensor("bool", [], "none")}}}
    features = {
        "grid": tensor("float64", ["2", "1"], "zlib"),
        "label": {"classLabel": {"numClasses": "2"}},
        "steps": {"sequence": {"feature": inner, "length": "-1"}},
    }
    (tmp_path / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    (tmp_path / "label.labels.txt").write_text("no\nyes\n")
    sample = {"grid": zlib.compress(np.float64([1, 2]).tobytes()), "label": 1, "steps/ok": [1, 0]}
    tf_write(tmp_path / "set-train.tfrecord-00000-of-00001", [sample])
    data = read(tmp_path, y="label")
    assert (data.class_names, data[0][0]["grid"].tolist()) == (["no", "yes"], [[[1], [2]]])
    np.testing.assert_array_equal(data[0][0]["steps/ok"], [[True, False]], strict=True)
    tf_write(tmp_path / "set-test.tfrecord-00000-of-00001", [sample])
    with pytest.raises(ValueError, match="different splits"):
        read(tmp_path)


def test_float64_read_as_float32_is_diagnosed(tmp_path):
    array = np.random.default_rng(0).random((368, 512))
    theirs = tf_write(tmp_path / "radar.tfrecord", [{"rad": array.tobytes()}])
    (ours,) = ks.write_tfrecords([{"rad": array}], tmp_path / "ours")
    message = r"1,507,328 bytes is twice what float32 \(368, 512\) needs.*float64 fits"
    for path in (theirs, ours):
        with pytest.raises(ValueError, match=f"'rad' in '{re.escape(str(path))}'.*{message}"):
            read(path, features={"rad": ks.Feature("float32", (368, 512))})
        x = read(
            path,
            "rad",
            features={"rad": ks.Feature("float64", (368, 512))},
            cast={"rad": "float32"},
        )[0][0]
        np.testing.assert_array_equal(x[0], array.astype("float32"), strict=True)
    with pytest.raises(ValueError, match=r"1,507,328 bytes of unknown dtype.*float64 \(188416,\)"):
        read(theirs)


@pytest.mark.parametrize(
    ("name", "feature", "message"),
    [
        ("raw", ks.Feature("float32", (2, 3)), r"schema says int32 \(2, 3\)"),
        ("raw", ks.Feature("int32", (3, 2)), r"schema says int32 \(2, 3\)"),
        ("list", ks.Feature("int32", (3,)), "schema says float32"),
    ],
)
def test_same_width_mix_ups_are_caught_by_the_stored_schema(tmp_path, name, feature, message):
    ks.write_tfrecords([{"raw": np.ones((2, 3), "int32"), "list": np.ones(3, "float32")}], tmp_path)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, features={name: feature})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": {"n": ks.Feature("float32")}}, "stored as a int64_list.*cast="),
        ({"features": {"n": ks.Feature("int64", (2,))}}, "has 1 value there"),
        ({"features": {"png": ks.Feature("uint8", (None,))}}, 'pass encoding="image"'),
        ({"x": "lable"}, "no feature 'lable'. Did you mean 'label'.*'label', 'n', 'png'"),
        ({"x": "n", "image_size": 8}, "Only encoded images or audio"),
        ({"x": "n", "cast": {"m": "int8"}}, "`cast` names 'm'"),
        ({"features": {"n": "int64"}}, "must be a `ks.Feature`"),
    ],
)
def test_declarations_that_cannot_hold_fail_in_the_constructor(tmp_path, options, message):
    png = save_image(tmp_path / "p.png", photo()).read_bytes()
    with pytest.raises(ValueError, match=message):
        read(tf_write(tmp_path / "a", [{"n": 300, "label": 1, "png": png}]), **options)


@pytest.mark.parametrize(
    ("value", "options"),
    [
        (300, {"cast": {"v": "uint8"}}),
        (-1, {"cast": {"v": "uint64"}}),
        (0.5, {"cast": {"v": "int32"}}),
        (float("nan"), {"cast": {"v": "int32"}}),
        (1e9, {"cast": {"v": "float16"}}),
        (2, {"features": {"v": ks.Feature("bool")}}),
        (2**31, {"features": {"v": ks.Feature("int32")}}),
    ],
)
def test_conversion_refuses_to_overflow(tmp_path, value, options):
    path = tf_write(tmp_path / "a", [{"v": type(value)(1)}, {"v": value}])
    with pytest.raises(ValueError, match=r"record 1, offset \d+: feature 'v'.*does not fit"):
        read(path, "v", **options)[0]


def test_shards_with_different_stored_types_are_not_mixed(tmp_path):
    for dtype in ("int32", "uint32"):
        ks.write_tfrecords([{"a": np.ones((1, 1), dtype)}], tmp_path, prefix=dtype)
    with pytest.raises(ValueError, match=r"'a' is u?int32.*but u?int32"):
        read(tmp_path)


def test_patterns_that_match_nothing(tmp_path):
    tf_write(tmp_path / "train-0.tfrecords", numbered(1))
    pattern = str(tmp_path / "train-*.tfrecord")
    expected = f"{re.escape(pattern)}.*searched was '{tmp_path}'.*train-0.tfrecords"
    with pytest.raises(FileNotFoundError, match=expected):
        read([tmp_path / "train-0.tfrecords", pattern])
    with pytest.raises(FileNotFoundError, match="empty list"):
        read([])
    with pytest.raises(ValueError, match="more than once"):
        read([pattern + "s", pattern + "s"])


def test_labels_split_and_class_weights(tmp_path):
    samples = [{"id": n, "label": int(n % 4 == 0)} for n in range(80)]
    (tmp_path / "here").mkdir()
    data = read(tf_write(tmp_path / "here" / "a", samples), "id", "label", workers=1)
    assert data.labels.tolist() == [sample["label"] for sample in samples]
    assert data.class_weights() == pytest.approx({0: 80 / 120, 1: 2})
    validation = data.split(0.25)[1]
    assert np.bincount(stacked(validation, 1)).tolist() == [15, 5]
    moved = read(shutil.copytree(tmp_path / "here", tmp_path / "there"), "id", "label")
    assert stacked(moved.split(0.25)[1]).tolist() == stacked(validation).tolist()


def test_stored_shapes_are_not_reinterpreted(tmp_path):
    ks.write_tfrecords([{"a": np.zeros(shape, "int16")} for shape in ((2, 3), (3, 2))], tmp_path)
    with pytest.raises(ValueError, match=r"schema says int16 \(None, None\)"):
        read(tmp_path, features={"a": ks.Feature("int16", (None, 3))})


def test_one_value_that_starts_like_an_image_does_not_make_images(tmp_path):
    samples = [{"raw": b"\0\1\2\3", "text": b"word"}] * 9 + [
        {"raw": b"\xff\xd8\xff\0", "text": b"The ftypavif"}
    ]
    assert read(tf_write(tmp_path / "a", samples), "text")[0][0][-1] == "The ftypavif"
    with pytest.raises(ValueError, match="unknown dtype"):
        read(tmp_path / "a", "raw")
