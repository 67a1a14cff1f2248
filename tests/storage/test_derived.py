"""The store of indexes and copies: its names, its limit and its cleaning up."""

import gzip
import io
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import keras_stream as ks
from keras_stream._util.files import user_cache_folder
from keras_stream._util.leftovers import Whereabouts
from keras_stream.formats.tfrecord.framing import frame
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.storage import derived_folders
from keras_stream.storage.derived import CopyLimit, DerivedFiles, NoRoomError

DAY = 86400
EXAMPLE = b"\n\x0c\n\n\n\x01n\x12\x05\x1a\x03\n\x01\x07"


def in_turn(function, jobs, sizes):
    return list(map(function, jobs))


def foreign_shards(folder, records=(10, 10, 10)):
    folder.mkdir(parents=True, exist_ok=True)
    for number, count in enumerate(records):
        (folder / f"{number}.gz").write_bytes(gzip.compress(b"".join(frame(EXAMPLE)) * count))
    return folder


def opened(files, **options):
    return ShardSet(files, in_turn, **options)


def kept(pattern="*.copy"):
    return set(user_cache_folder().glob(f"*/{pattern}"))


def make_older(files, seconds):
    for file in files:
        os.utime(file, (time.time() - seconds,) * 2)


def clean_up():
    derived_folders.remove_dead(user_cache_folder())


def test_facts_come_back_as_they_were_or_not_at_all(tmp_path):
    arrays = {
        "odd": np.arange(3, dtype="u1"),
        "turned": np.arange(6.0).reshape(2, 3).T,
        "none": np.zeros((2, 0), ">i4"),
        "text": np.array(["é", "bc"]),
        "scalar": np.array(True),
        "records": np.ones(2, [("a", "i2"), ("b", "f4", (2,))]),
    }
    copies = DerivedFiles(str(tmp_path), 1)
    copies.save("a", {"plain": {"b": [1, None, "\n"]}, **arrays})
    facts = copies.load("a")
    assert facts.pop("plain") == {"b": [1, None, "\n"]}
    for name, array in facts.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
        assert array.flags.aligned and array.flags.writeable
    (file,) = kept("*.facts")
    whole = file.read_bytes()
    for damaged in (b"", whole[:-1], whole[:9] + b"?" + whole[10:]):
        file.write_bytes(damaged)
        assert copies.load("a") is None


def test_caches_are_listed_and_cleared_by_data_set(tmp_path):
    for name in ("cats", "dogs"):
        opened(foreign_shards(tmp_path / name)).copies.save("of the set", {})
    found = sorted(cache.data for cache in ks.caches.list_caches())
    assert found == [f"Indexes and copies of {tmp_path / name}" for name in ("cats", "dogs")]
    (cleared,) = ks.caches.clear_caches(matching="cats")
    assert not os.path.exists(cleared.path) and len(kept()) == 3


def test_a_shard_is_scanned_once_whichever_set_it_is_in(tmp_path):
    opened(foreign_shards(tmp_path))
    assert len(ShardSet(f"{tmp_path}/[01].gz", None).shards) == 20


def test_the_shards_of_a_set_share_the_limit(tmp_path, monkeypatch):
    size = len(b"".join(frame(EXAMPLE)))
    foreign_shards(tmp_path, (10, 10, 1000))
    monkeypatch.setenv("KERAS_STREAM_COPY_LIMIT", str(1015 * size))
    for options, cause in (({"inflate_limit": 15 * size}, "inflate_limit"), ({}, "COPY_LIMIT")):
        with pytest.warns(ks.KerasStreamWarning, match=f"{cause}.*read in place"):
            shards = opened(tmp_path, **options).shards
        assert shards.read(np.arange(1020)) == [b"".join(frame(EXAMPLE))] * 1020
        assert 0 < sum(file.stat().st_size for file in kept()) <= 1015 * size + 3 * 16
    monkeypatch.setenv("KERAS_STREAM_COPY_LIMIT", str(1020 * size))
    assert opened(tmp_path).shards.in_place == []


def test_a_copy_past_the_limit_is_not_made(tmp_path):
    limit = CopyLimit(10)
    (tmp_path / "a").touch()
    first, second = (DerivedFiles(str(tmp_path / name), 1, limit=limit) for name in "ab")
    for _ in range(2):
        assert first.made("a", lambda copy: copy.write(b"123456")).read(0, 9) == b"123456"
    with pytest.raises(NoRoomError, match="would pass the limit"):
        second.made("a", lambda copy: copy.take_all(io.BytesIO(b"123456")))
    assert len(kept()) == 1 and not kept(".*")


def test_shards_are_read_without_a_cache_folder(tmp_path, monkeypatch):
    foreign_shards(tmp_path / "data")
    monkeypatch.setenv("KERAS_STREAM_CACHE", str(tmp_path / "data/0.gz/cache"))
    with pytest.warns(ks.KerasStreamWarning, match="read in place"):
        assert len(opened(tmp_path / "data").shards.read(np.arange(30))) == 30


def test_a_changed_shard_leaves_nothing_of_its_old_version(tmp_path):
    opened(foreign_shards(tmp_path))
    before = kept("*.*.*")
    opened(foreign_shards(tmp_path, [11]))
    assert (len(kept("*.*.*")), len(kept("*.*.*") & before)) == (6, 4)


def test_what_belongs_to_deleted_data_is_removed(tmp_path):
    for name in ("one", "all"):
        opened(foreign_shards(tmp_path / name))
    archive = Path(shutil.make_archive(tmp_path / "a", "gztar", tmp_path / "one"))
    opened(f"{archive}/*.gz")
    clean_up()
    assert len(kept()) == 10
    (tmp_path / "one/0.gz").unlink()
    shutil.rmtree(tmp_path / "all")
    archive.unlink()
    clean_up()
    assert (len(kept()), len(kept("*.facts")), len(kept("about.json"))) == (2, 2, 1)


@pytest.mark.parametrize("elsewhere", [{"host": "another"}, {"device": -1}])
def test_data_that_may_be_elsewhere_keeps_its_copies_for_a_month(tmp_path, monkeypatch, elsewhere):
    find = Whereabouts.of
    monkeypatch.setattr(Whereabouts, "of", lambda data: find(data)._replace(**elsewhere))
    (tmp_path / "other data").touch()
    opened(foreign_shards(tmp_path / "data"))
    shutil.rmtree(tmp_path / "data")
    for days, left in ((29, 3), (31, 0)):
        make_older(kept("*"), days * DAY)
        clean_up()
        assert len(kept()) == left


def test_older_formats_and_the_files_of_killed_writers_are_removed(tmp_path):
    a, b = "a" * 24, "b" * 24
    own = Path(derived_folders.folder_for("s3://bucket/a.zip"))
    DerivedFiles("s3://bucket/a.zip", 1).save("index", {})
    dead = [
        *(f"tfrecord-index/{a}.{end}" for end in ("index", f"{b}.inflated")),
        *(f"copies-{a}/{name}" for name in (f"{a}.{b}", "about.json")),
        f"{own.name}/.{a}.0.1.2.copy.00000000.partial",
    ]
    for name in (*dead, "tfrecord-index/notes.index"):
        (user_cache_folder() / name).parent.mkdir(exist_ok=True)
        (user_cache_folder() / name).write_text("{}")
    make_older(kept("*"), 99 * DAY)
    staying = kept("*") - {user_cache_folder() / name for name in dead}
    assert len(ks.caches.list_caches()) == 3
    opened(foreign_shards(tmp_path, [1]))
    assert staying < kept("*") and len(kept("*")) == len(staying) + 3
