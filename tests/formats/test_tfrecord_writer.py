import os
import shutil
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import keras_stream as ks
from tests.support.helpers import photo, read, run_script, save_image, stacked, start_script
from tests.support.records import both_ways, tf_read

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16"),
    *("float32", "float64", "longdouble", "complex64", "complex128", ml_dtypes.bfloat16),
]

FORMAT_1 = bytes.fromhex(
    "e700000000000000b99505c10a270a0d0a016112080a060a040100feff0a0a0a017412050a030a01780a0a0a016e"
    "12051a030a01039ab70db9017b226b657261735f73747265616d223a312c226665617475726573223a7b2261223a"
    "7b226474797065223a22696e743136222c227368617065223a5b312c325d2c22656e636f64696e67223a22726177"
    "227d2c2274223a7b226474797065223a22737472696e67222c227368617065223a5b5d2c22656e636f64696e6722"
    "3a2274657874227d2c226e223a7b226474797065223a22696e743634222c227368617065223a5b5d2c22656e636f"
    "64696e67223a6e756c6c7d7d7d2e5f6909"
)


def random_bits(rng, dtype, shape):
    dtype = np.dtype(dtype)
    top = 2 if dtype.kind == "b" else 256
    return (
        rng.integers(0, top, int(np.prod(shape)) * dtype.itemsize, np.uint8)
        .view(dtype)
        .reshape(shape)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_every_dtype_round_trips_bit_for_bit(tmp_path, dtype):
    rng = np.random.default_rng(0)
    shapes = {"s": (), "v": (17,), "m": (3, 5)}
    if np.dtype(dtype).name == "float128":  # NumPy does not copy the unused bytes of a single one.
        del shapes["s"]
    columns = {name: random_bits(rng, dtype, (20, *shape)) for name, shape in shapes.items()}

    def sample(row):
        values = {name: column[row, ...] for name, column in columns.items()}
        if row % 3 == 1 and np.dtype(dtype).name not in ("bfloat16", "float128"):
            return {n: v.byteswap().view(v.dtype.newbyteorder()) for n, v in values.items()}
        return {name: np.array(value, order="F") for name, value in values.items()}

    (x,) = both_ways(ks.write_tfrecords(map(sample, range(20)), tmp_path), default=float("nan"))
    for name, column in columns.items():
        assert (x[name].dtype, x[name].shape) == (column.dtype, column.shape)
        assert x[name].tobytes() == column.tobytes()


def test_sizes_may_vary_on_any_axis(tmp_path):
    shapes = [(2, 3, 2), (4, 3, 2), (3, 2, 2), (0, 3, 2), (5, 0, 2)]
    arrays = [np.arange(np.prod(shape)).reshape(shape) for shape in shapes]
    samples = [{"a": a.astype("int16"), "b": a.astype("float32"), "c": a.ravel()} for a in arrays]
    ks.write_tfrecords(samples, tmp_path, shard_size=500)
    for (x,), sample in zip(read(tmp_path, batch_size=1), samples, strict=True):
        for name, value in sample.items():
            np.testing.assert_array_equal(x[name][0], value, strict=True)
    assert read(tmp_path, "a")[0][0].shape == (5, 5, 3, 2)


def test_text_bytes_images_and_class_names(tmp_path):
    png = save_image(tmp_path / "p.png", photo()).read_bytes()
    sample = {
        "text": "\u732b\0",
        "words": ["a", "b"],
        "blob": b"\xff\0\0",
        "image": png,
        "label": 1,
    }
    paths = ks.write_tfrecords([sample], tmp_path / "out", class_names={"label": ["cat", "dog"]})
    data = read(paths, y="label")
    x, _ = data[0]
    np.testing.assert_array_equal(x.pop("image")[0], photo())
    assert {name: value[0] if value.ndim == 1 else list(value[0]) for name, value in x.items()} == {
        name: sample[name] for name in ("text", "words", "blob")
    }
    assert data.class_names == ["cat", "dog"]


@pytest.mark.parametrize("compression", [None, "GZIP", "ZLIB"])
def test_stock_tensorflow_sees_exactly_the_records(tmp_path, compression):
    rng = np.random.default_rng(0)
    samples = [
        {"id": n - 5, "f": rng.random(3, np.float32), "raw": rng.random((20, 20))}
        for n in range(60)
    ]
    paths = ks.write_tfrecords(samples, tmp_path, compression, shard_size=50_000)
    assert len(paths) == 4
    assert sorted(os.listdir(tmp_path)) == [Path(path).name for path in paths]
    records = tf_read(paths, compression)
    assert {tuple(sorted(tf.train.Example.FromString(r).features.feature)) for r in records} == {
        ("f", "id", "raw")
    }
    spec = {"id": ([], tf.int64), "f": ([3], tf.float32), "raw": ([], tf.string)}
    parsed = tf.io.parse_example(records, {n: tf.io.FixedLenFeature(*s) for n, s in spec.items()})
    parsed["raw"] = tf.reshape(tf.io.decode_raw(parsed["raw"], tf.float64), (-1, 20, 20))
    (ours,) = both_ways(tmp_path, batch_size=60)
    for name in spec:
        np.testing.assert_array_equal(parsed[name], [sample[name] for sample in samples])
        np.testing.assert_array_equal(ours[name], parsed[name], strict=True)


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
@pytest.mark.parametrize("size", [10, 40_000, 6_000_000])
def test_our_compressed_shards_need_no_inflated_copy(tmp_path, compression, size):
    rng = np.random.default_rng(0)
    count = 3 if size > 1e6 else 100_000 // (size + 50) + 20  # Several blocks, with framing.
    # Random bytes are stored, not deflated, so the flush marker shows up inside blocks too.
    blobs = [np.frombuffer(rng.bytes(size) + b"\0\0\xff\xff", np.uint8) for _ in range(count)]
    ks.write_tfrecords(({"id": n, "blob": b} for n, b in enumerate(blobs)), tmp_path, compression)
    x, y = next(iter(read(tmp_path, "blob", "id", shuffle=True, inflate_limit=0)))
    np.testing.assert_array_equal(x, [blobs[n] for n in y])


def test_a_shard_copied_alone_keeps_its_types(tmp_path):
    samples = [{"a": np.full((2, 2), n, np.int32)} for n in range(6)]
    paths = ks.write_tfrecords(samples, tmp_path / "all", shard_size=1)
    shutil.copy(paths[4], tmp_path / "renamed")
    np.testing.assert_array_equal(
        read(tmp_path / "renamed", "a")[0][0][0], samples[4]["a"], strict=True
    )


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"a": np.zeros(2, "float64"), "n": 1}, "feature 'a': its dtype is float64.*float32"),
        ({"a": np.zeros((2, 1), "float32"), "n": 1}, "feature 'a': it has rank 2"),
        ({"a": np.zeros(2, "float32"), "n": 1.5}, "feature 'n': its dtype is float64"),
        (
            {"a": np.zeros(2, "float32"), "n": 300},
            "feature 'n': the value 300 does not fit in uint8",
        ),
        ({"a": np.zeros(2, "float32"), "n": None}, "feature 'n': it must be numbers"),
        ({"a": np.zeros(2, "float32"), "m": 1}, "its keys differ.*Missing: 'n'; unexpected: 'm'"),
        ((1, 2), "a sample must be a dict"),
    ],
)
def test_a_sample_that_differs_is_refused_by_name(tmp_path, sample, message):
    good = {"a": np.ones(2, "float32"), "n": np.uint8(1)}
    with ks.TFRecordWriter(tmp_path) as writer:
        writer.write(good)
        with pytest.raises(ValueError, match=f"Sample 1 is refused: {message}"):
            writer.write(sample)
        writer.write({"a": [], "n": 2})
    assert read(writer.paths, "n")[0][0].tolist() == [1, 2]


def test_declared_features_are_enforced(tmp_path):
    features = {"a": ks.Feature("float32", (2,))}
    paths = ks.write_tfrecords([{"a": [0.5, 1]}], tmp_path / "good", features=features)
    np.testing.assert_array_equal(read(paths, "a")[0][0], np.float32([[0.5, 1]]), strict=True)
    with pytest.raises(ValueError, match=r"shape \(3,\), but the schema has \(2,\)"):
        ks.write_tfrecords([{"a": np.zeros(3, "float32")}], tmp_path / "bad", features=features)
    assert not os.listdir(tmp_path / "bad")


def test_existing_shards_are_replaced_only_on_request_and_only_on_success(tmp_path):
    ks.write_tfrecords([{"n": 1}] * 3, tmp_path, shard_size=1)
    ks.write_tfrecords([{"n": 9}], tmp_path, prefix="other")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ks.TFRecordWriter(tmp_path)
    with pytest.raises(ValueError, match="refused"):
        ks.write_tfrecords([{"n": 2}, {"n": "x"}], tmp_path, overwrite=True)
    assert stacked(read(tmp_path, "n")).tolist() == [1, 1, 1, 9]
    ks.write_tfrecords([{"n": 2}], tmp_path, overwrite=True)
    assert stacked(read(tmp_path, "n")).tolist() == [2, 9]


def test_no_samples_and_an_unclosed_writer_leave_nothing(tmp_path):
    with pytest.raises(ValueError, match="no samples"):
        ks.write_tfrecords([], tmp_path)
    with pytest.warns(ks.KerasStreamWarning, match="never closed"):
        ks.TFRecordWriter(tmp_path).write({"n": 1})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_a_killed_writer_leaves_nothing_that_reads(tmp_path, moment):
    code = """
        import os, pathlib, sys
        import keras_stream as ks
        replace = pathlib.Path.replace
        def replace_then_die(self, target):
            replace(self, target)
            os.kill(os.getpid(), 9)
        pathlib.Path.replace = replace_then_die
        def samples():
            yield from [{"n": 1}] * 5
            if sys.argv[1] == "writing":
                os.kill(os.getpid(), 9)
        ks.write_tfrecords(samples(), "out", shard_size=1)
    """
    process = start_script(tmp_path, code, moment)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    for files in ("out", "out/*"):
        with pytest.raises(ValueError, match=r"no shards|No file matches|incomplete"):
            read(tmp_path / files)
    assert not [path for path in (tmp_path / "out").glob("*.tfrecord") if moment == "writing"]
    ks.write_tfrecords([{"n": 2}], tmp_path / "out")
    assert stacked(read(tmp_path / "out", "n")).tolist() == [2]


def test_a_full_disk_leaves_nothing(tmp_path):
    code = """
        import resource
        import numpy as np
        import keras_stream as ks
        write = ks.write_tfrecords
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            write([{"a": np.zeros(1000)}] * 100, "out")
        except OSError as error:
            print(error)
    """
    assert "unfinished shards were removed" in run_script(tmp_path, code)
    assert not os.listdir(tmp_path / "out")


def test_writing_shows_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("keras_stream._util.progress._DELAY_SECONDS", 0)
    ks.write_tfrecords([{"n": 1}], tmp_path)
    assert "Writing" in capsys.readouterr().err


def test_format_1_is_what_was_released(tmp_path):
    sample = {"a": np.int16([[1, -2]]), "t": "x", "n": 3}
    (path,) = ks.write_tfrecords([sample], tmp_path)
    assert Path(path).read_bytes() == FORMAT_1
    newer = FORMAT_1.replace(b'"keras_stream":1', b'"keras_stream":2')
    Path(path).write_bytes(newer)
    with pytest.raises(ValueError, match=r"schema version 2.*Upgrade"):
        read(path, check_crc=False)
