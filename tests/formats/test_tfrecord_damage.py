import gzip
import os
import shutil
import struct
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import keras_stream as ks
from keras_stream._util.files import user_cache_folder
from keras_stream.errors import StorageError
from keras_stream.formats.tfrecord import index as shard_index
from keras_stream.formats.tfrecord.framing import masked_crc
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.storage.derived import CopyLimit
from keras_stream.storage.local import Storage
from tests.support.helpers import photo, read, save_image, stacked
from tests.support.records import tf_example, tf_write

SAMPLES = [{"id": number, "data": [0.5] * 20} for number in range(10)]
SIZE = len(tf_example(SAMPLES[0])) + 16


def flipped(path, at):
    content = bytearray(Path(path).read_bytes())
    content[at] ^= 0x40
    status = os.stat(path)
    Path(path).write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # As a failing disk would do it.
    return path


def survivors(path, **options):
    data = read(path, "id", on_error="skip", batch_size=10_000, **options)
    with pytest.warns(ks.KerasStreamWarning, match="Skipped"):
        return stacked(data).tolist(), data.skipped


@pytest.mark.parametrize(
    ("within", "message"),
    [
        (0, "its length"),
        (6, "its length"),
        (9, "its length"),
        (40, "a byte in it"),
        (SIZE - 1, "a byte in it"),
    ],
)
@pytest.mark.parametrize("record", [0, 4, 9])
def test_a_flipped_byte(tmp_path, record, within, message):
    path = flipped(tf_write(tmp_path / "a", SAMPLES), record * SIZE + within)
    with pytest.raises(
        ValueError, match=f"{path}', record {record}, offset {record * SIZE}: .*{message}"
    ):
        read(path)
    found, skipped = survivors(path)
    assert found == [number for number in range(10) if number != record]
    assert [item.key for item in skipped] == [f"{path}#{record}"]


def test_checksums_are_checked_on_every_read_unless_turned_off(tmp_path):
    path = tf_write(tmp_path / "a", SAMPLES)
    checked, unchecked = read(path, "id"), read(path, "id", check_crc=False)
    for at in (9, SIZE - 1):
        flipped(path, 3 * SIZE + at)
        with pytest.raises(ValueError, match=f"record 3, offset {3 * SIZE}"):
            checked[0]
        assert unchecked[0][0].tolist() == list(range(10))
        flipped(path, 3 * SIZE + at)


@pytest.mark.parametrize("left", [1, 12, SIZE - 1])
def test_a_cut_off_tail(tmp_path, left):
    path = tf_write(tmp_path / "a", SAMPLES)
    path.write_bytes(path.read_bytes()[: 7 * SIZE + left])
    with pytest.raises(ValueError, match=f"record 7, offset {7 * SIZE}: the file is cut off"):
        read(path)
    assert survivors(path)[0] == list(range(7))


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
@pytest.mark.parametrize("ours", [True, False])
def test_damage_in_compressed_shards(tmp_path, compression, ours):
    rng = np.random.default_rng(0)
    samples = [{"id": n, "data": rng.integers(0, 99, 500).tolist()} for n in range(400)]
    if ours:
        path = Path(ks.write_tfrecords(samples, tmp_path, compression)[0])
    else:
        path = tf_write(tmp_path / "a", samples, compression)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=r"record \d+, offset \d+ of the inflated data.*cut off"):
        read(path)
    found, _ = survivors(path)
    assert found == list(range(len(found)))
    assert len(found) > 190
    for at in (40, len(content) // 2) if ours else (len(content) // 2,):
        path.write_bytes(content[:at] + bytes(20) + content[at + 20 :])
        found, _ = survivors(path)
        assert found == sorted(set(found))
        assert len(found) > (360 if ours else 190)


def test_damage_at_the_start_does_not_lose_the_schema(tmp_path):
    (path,) = ks.write_tfrecords([{"id": np.full((1, 1), n, "int16")} for n in range(3)], tmp_path)
    assert survivors(flipped(path, 30))[0] == [[[1]], [[2]]]


@pytest.mark.parametrize("length", [2**31 - 1, 2**40, 2**64 - 1])
def test_a_huge_length_allocates_nothing_even_with_a_right_checksum(tmp_path, length):
    path = tf_write(tmp_path / "a", SAMPLES)
    header = struct.pack("<Q", length)
    path.write_bytes(path.read_bytes() + header + struct.pack("<I", masked_crc(header)) + bytes(99))
    tracemalloc.start()
    try:
        assert survivors(path)[0] == list(range(10))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_files_that_are_no_shards(tmp_path):
    with pytest.raises(ValueError, match=r"p.png' is not a TFRecord file.*PNG"):
        read(save_image(tmp_path / "p.png", photo()))
    event = tf.compat.v1.Event(wall_time=1.0, step=2).SerializeToString()
    tensor = tf.io.serialize_tensor([1.0]).numpy()
    for record, hint in (
        (event, "TensorBoard event"),
        (tensor, "serialize_tensor"),
        (b"words", ""),
    ):
        with pytest.raises(ValueError, match=f"holds no Examples.*record 0, offset 0.*{hint}"):
            read(tf_write(tmp_path / "a", [record]), on_error="skip")
    with pytest.raises(ValueError, match="no records"):
        read(tf_write(tmp_path / "a", []))


def test_a_record_that_is_no_example_among_good_ones(tmp_path):
    found, skipped = survivors(tf_write(tmp_path / "a", [*SAMPLES, b"\x0a\x7f", *SAMPLES]))
    assert found == list(range(10)) * 2
    assert "no tf.train.Example" in skipped[0].reason


def test_a_shard_that_is_replaced_is_not_read_with_its_old_schema(tmp_path):
    data = read(ks.write_tfrecords([{"a": np.int16([[1, 2]])}], tmp_path), on_error="skip")
    ks.write_tfrecords([{"a": np.uint8([[1, 2, 3, 4]])}], tmp_path, overwrite=True)
    with pytest.raises(OSError, match="replaced or removed"):
        data[0]


def test_missing_shards_are_pointed_out(tmp_path):
    Path(ks.write_tfrecords([{"n": 1}] * 3, tmp_path, shard_size=1)[1]).unlink()
    for files in (tmp_path, tmp_path / "data-*"):
        with pytest.warns(ks.KerasStreamWarning, match="Only 2 of 3 shards"):
            assert read(files, on_error="skip").num_samples == 2


def test_records_that_do_not_fit_are_skipped_and_are_no_class(tmp_path):
    samples = [{"id": n, "label": n % 2} for n in range(4)] + [
        {"id": [1, 2], "label": 300},
        {"label": 0},
    ]
    path, options = tf_write(tmp_path / "a", samples), {"features": {"id": ks.Feature("int64")}}
    assert survivors(path, **options)[0] == [0, 1, 2, 3]
    data = read(path, "id", "label", on_error="skip", cast={"label": "uint8"}, **options)
    assert (data.labels.tolist(), list(data.class_weights())) == ([0, 1, 0, 1, None, 0], [0, 1])


def in_turn(function, jobs, *_):
    return list(map(function, jobs))


@pytest.mark.filterwarnings("ignore:.*read in place")
@pytest.mark.parametrize("how", ["plain", "mapped", "blocks", "in place"])
def test_a_shard_that_is_copied_over_is_refused_though_it_is_open(tmp_path, how):
    def write(name, value):
        if how == "in place":
            return tf_write(tmp_path / name, [{"n": value}] * 8, "GZIP")
        compression = "ZLIB" if how == "blocks" else None
        return ks.write_tfrecords([{"n": value}] * 8, tmp_path / name, compression)[0]

    old, new = write("old", 1), write("new", 2)
    size = max(map(os.path.getsize, (old, new)))
    for path in (old, new) if how == "in place" else ():
        os.truncate(path, size)
    shards = ShardSet(old, in_turn, inflate_limit=0).shards
    first = shards.read(np.arange(8), how == "mapped")
    time.sleep(0.012)
    os.chmod(old, 0o600)
    os.link(old, tmp_path / "backup")
    assert shards.read(np.arange(8), how == "mapped") == first
    shutil.copyfile(new, old)
    with pytest.raises(StorageError, match="replaced or removed"):
        shards.read(np.arange(8), how == "mapped")


def test_a_batch_looks_at_each_of_its_shards_once(tmp_path, monkeypatch):
    shards = ShardSet([tf_write(tmp_path / name, SAMPLES) for name in "abc"], in_turn).shards
    looks, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *given: looks.append(given) or stat(*given))
    shards.read(np.arange(20))
    monkeypatch.undo()
    assert len(looks) == 2


def inflated_copies():
    return list(user_cache_folder().glob("copies-*/*.copy"))


def test_a_refused_shard_leaves_no_inflated_copy(tmp_path):
    length = struct.pack("<Q", 1 << 40)
    (tmp_path / "huge").write_bytes(
        gzip.compress(length + struct.pack("<I", masked_crc(length)) + bytes(1 << 20))
    )
    for path in (tmp_path / "huge", tf_write(tmp_path / "words", [b"words"] * 9, "GZIP")):
        for on_error in ("raise", "skip"):
            with pytest.raises(ks.KerasStreamError):
                read(path, on_error=on_error)
    assert not inflated_copies()


def test_a_damaged_shard_is_inflated_only_for_those_who_go_on_with_it(tmp_path):
    plain = flipped(tf_write(tmp_path / "plain", SAMPLES), 3 * SIZE + 40)
    (tmp_path / "a").write_bytes(gzip.compress(plain.read_bytes()))
    for tolerate in (False, False, True):
        paths = [str(tmp_path / "a")]
        (shard,) = shard_index.index_shards(Storage(), paths, True, CopyLimit(), in_turn, tolerate)
        assert (bool(shard.copy), len(inflated_copies())) == (tolerate, tolerate)
