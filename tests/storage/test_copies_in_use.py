"""Copies under the strain of use: files that change, runs side by side, kills and full disks."""

import contextlib
import io
import os
import pickle
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
import time
import zipfile

import numpy as np
import pandas as pd
import psutil
import pytest

import keras_stream as ks
from keras_stream._util import holds, leftovers
from keras_stream._util.files import user_cache_folder
from keras_stream.storage.derived import DerivedFiles
from tests.storage.test_derived import DAY, clean_up, foreign_shards, kept, make_older
from tests.support.helpers import ORDERED, stacked

QUIET = {**ORDERED, "verbose": False}
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path, compression=None),
    "arrow": lambda frame, path: frame.to_feather(path, compression="uncompressed"),
}


def to_bytes(text):
    return np.frombuffer(text.encode(), np.uint8)


def write_table(path, ids):
    ids = np.array(ids)
    WRITERS[path.suffix[1:]](pd.DataFrame({"id": ids, "patient": ids // 10}), path)
    return path


def write_tar(path, count, size=100):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for number in range(count):
            info = tarfile.TarInfo(f"{number}.txt")
            info.size = size
            tar.addfile(info, io.BytesIO(b"%c" % (97 + number % 26) * size))
    return path


def table(path, **options):
    return ks.TableSequence(path, "id", **QUIET, **options)


def opener(kind, folder):
    """Writes data that needs a copy, and gives the call that opens it."""
    if kind == "table":
        path = write_table(folder / "a.csv", range(300))
        return lambda: table(path)
    if kind == "tokens":
        (folder / "a.txt").write_text("some words " * 300)
        return lambda: ks.TokenSequence(folder / "a.txt", 8, tokenizer=to_bytes, **QUIET)
    if kind == "array":
        np.savez_compressed(folder / "a.npz", x=np.arange(3000).reshape(30, -1).T)
        return lambda: ks.ArraySequence(f"{folder}/a.npz/x.npy", **ORDERED)
    if kind == "records":
        foreign_shards(folder, [300])
        return lambda: ks.TFRecordSequence(folder / "0.gz", "n", **QUIET)
    path = write_tar(folder / "a.tar.gz", 20)
    if kind == "archive":
        return lambda: ks.TextFolderSequence(path, labels=None, **QUIET)
    return lambda: ks.WebDatasetSequence(path, "txt", **QUIET)


every_kind = pytest.mark.parametrize(
    "kind", ["table", "tokens", "array", "records", "archive", "shards"]
)


def rows(data):
    return [np.asarray(row).tolist() for batch in data for row in batch[0]]


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def other_process(code, *arguments):
    """Runs code up to the line that it prints. It may then wait for its standard input."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize("how", ["in place", "replaced", "removed"])
def test_a_late_column_comes_from_the_opened_version_or_not_at_all(tmp_path, ending, how):
    path = write_table(tmp_path / f"a.{ending}", range(100))
    data = table(path)
    state = table(path).get_state()
    time.sleep(0.012)
    if how != "in place":
        path.unlink()
    if how != "removed":
        write_table(path, np.random.default_rng(0).permutation(100))
    try:
        halves = data.split(0.3, groups="patient")
    except OSError as error:
        assert "replaced or removed" in str(error)
    else:
        train, test = (set(stacked(half) // 10) for half in halves)
        assert not train & test
    if ending in ("csv", "jsonl"):
        data.set_state(state)
        assert rows(data) == list(range(100))


def test_a_late_column_is_read_after_a_change_of_mode(tmp_path):
    data = table(path := write_table(tmp_path / "a.csv", range(100)))
    time.sleep(0.012)
    path.chmod(0o400)
    assert [half.num_samples for half in data.split(0.3, groups="patient")] == [70, 30]


def test_a_late_column_on_a_server_comes_from_the_opened_version(tmp_path, upload):
    options = upload(path := write_table(tmp_path / "late.csv", range(100)))
    data = table("s3://bucket/late.csv", storage_options=options)
    upload(write_table(path, range(99, -1, -1)))
    with pytest.raises(OSError, match="replaced or removed"):
        data.split(0.3, groups="patient")


def test_text_that_changes_while_it_is_tokenised_leaves_no_copy(tmp_path):
    (path := tmp_path / "a.txt").write_text("old words")

    def editing(text):
        path.write_text("newer words")
        return to_bytes(text)

    with pytest.raises(OSError, match="replaced or removed"):
        ks.TokenSequence(path, 2, tokenizer=editing, **QUIET)
    assert not kept()


@pytest.mark.parametrize("kind", ["tokens", "member"])
def test_a_file_that_is_written_again_in_place_is_refused(tmp_path, kind):
    def write(value):
        np.full(100, value, "uint16").tofile(tmp_path / "a.bin")
        np.savez(tmp_path / "a.npz", **{"w" * value: [0]}, x=np.full(100, value))

    write(1)
    if kind == "tokens":
        data = ks.TokenSequence(tmp_path / "a.bin", 4, "uint16", **QUIET)
    else:
        data = ks.ArraySequence(f"{tmp_path}/a.npz/x.npy", **ORDERED)
    assert set(stacked(data).flat) == {1}
    time.sleep(0.012)
    write(2)
    with pytest.raises(OSError, match="replaced or removed"):
        stacked(data)


@every_kind
def test_a_copy_of_another_length_is_made_again(tmp_path, kind):
    reopen = opener(kind, tmp_path)
    whole = rows(reopen())
    for change in (lambda size: size // 2048 * 1024, lambda size: size + 4, lambda size: 0):
        for copy in kept():
            os.truncate(copy, change(copy.stat().st_size))
        assert kept() and rows(reopen()) == whole


@pytest.mark.parametrize("kind", ["table", "tokens", "array"])
def test_a_copy_that_is_cut_under_a_sequence_is_an_error_until_it_is_made_again(tmp_path, kind):
    reopen = opener(kind, tmp_path)
    whole = rows(running := reopen())
    for copy in kept():
        os.truncate(copy, 0)
    with pytest.raises(OSError, match="replaced or removed"):
        rows(running)
    assert rows(reopen()) == whole
    if kind == "table":
        running.close()
        assert rows(running) == whole


@every_kind
def test_a_sequence_and_its_pickle_keep_their_copy_until_they_are_gone(tmp_path, kind):
    reopen = opener(kind, tmp_path)
    running = reopen()
    whole, before = rows(running), kept()
    running = pickle.loads(pickle.dumps(running))
    time.sleep(0.012)
    for path in tmp_path.iterdir():
        path.chmod(0o600)  # Its stamp is another now.
    assert rows(reopen()) == whole and before < kept()
    assert rows(running) == whole
    del running
    clean_up()
    assert len(kept()) == len(before) and not before & kept()


RUNNING = """
import sys
from keras_stream.storage.derived import DerivedFiles
copy = DerivedFiles(sys.argv[1], "old").made("rows", lambda copy: copy.write(b"old rows"))
print(flush=True)
sys.stdin.readline()
print(copy.read(0, 99), flush=True)
sys.stdin.readline()
"""


def test_a_copy_stays_for_another_process_until_that_is_killed(tmp_path):
    (path := tmp_path / "a").touch()
    with other_process(RUNNING, path) as process:
        DerivedFiles(str(path), "new").made("rows", lambda copy: copy.write(b"new rows"))
        clean_up()
        os.write(process.stdin.fileno(), b"\n")
        assert b"old rows" in process.stdout.readline()
    clean_up()
    assert [copy.read_bytes()[:8] for copy in kept()] == [b"new rows"]


@pytest.mark.long
def test_workers_in_another_process_go_on_while_the_table_grows(tmp_path):
    code = """if True:
        import sys, keras_stream as ks
        data = ks.TableSequence(sys.argv[1], "id", workers=1, verbose=False)
        print(flush=True)
        sys.stdin.readline()
        print(sum(int(x.sum()) for x, in data), flush=True)
    """
    write_table(tmp_path / "0.csv", range(1000))
    with other_process(code, tmp_path) as process:
        write_table(tmp_path / "1.csv", range(10))
        assert table(tmp_path).num_samples == 1010
        assert int(process.communicate(b"\n")[0]) == sum(range(1000))


WRITING = """
import sys
from keras_stream.storage.derived import DerivedFiles
with DerivedFiles(sys.argv[1], 1).writing("rows") as copy:
    copy.write(bytes(100_000))
    print(flush=True)
    sys.stdin.readline()
"""


def test_half_a_copy_stays_while_it_is_written_and_goes_after_a_kill(tmp_path):
    (path := tmp_path / "a").touch()
    with other_process(WRITING, path) as process:
        make_older(half := kept(".*.partial"), 9 * DAY)
        clean_up()
        assert half and kept(".*.partial") == half
        process.send_signal(signal.SIGKILL)
    copies = DerivedFiles(str(path), 1)
    assert copies.extent("rows") is None
    assert copies.made("rows", lambda copy: copy.write(b"all")).read(0, 9) == b"all"
    assert not kept(".*.partial")


def test_the_lock_file_goes_with_its_last_user(tmp_path):
    (path := tmp_path / "a").touch()
    with other_process(RUNNING, path) as process:
        DerivedFiles(str(path), "old").extent("rows")
        assert list(user_cache_folder().glob(".*.lock"))
        process.communicate(b"\n\n")
    assert not list(user_cache_folder().glob(".*.lock"))


def test_without_locks_a_superseded_copy_stays_for_a_day(tmp_path, monkeypatch):
    monkeypatch.setattr(holds.sys, "platform", "win32")
    (path := tmp_path / "a").touch()
    for version in (1, 2):
        DerivedFiles(str(path), version).made("rows", lambda copy: copy.write(b"rows"))
    assert len(kept()) == 2
    make_older(kept("*"), 2 * DAY)
    clean_up()
    assert len(kept()) == 1


@pytest.mark.parametrize("kind", ["texts", "folder", "list", "latest", "cached shards"])
def test_a_growing_data_set_keeps_one_copy(tmp_path, kind):
    for day in range(5):
        if kind == "texts":
            (tmp_path / f"{day}.txt").write_text("some words")
            ks.TokenSequence(tmp_path, 4, tokenizer=to_bytes, end_token=0, **QUIET)
        elif kind == "cached shards":
            write_tar(tmp_path / f"{day}.tar", 2)
            list(ks.WebDatasetSequence(tmp_path, "txt", cache=True, **QUIET))
        else:
            write_table(tmp_path / f"{9 - day}.csv", range(9))
            files = sorted(tmp_path.iterdir())
            table({"folder": tmp_path, "list": files, "latest": files[:3]}[kind])
        assert (len(kept()), len(kept("samples.bin"))) == (1, kind == "cached shards")


def test_sets_of_one_folder_that_take_turns_keep_their_copies(tmp_path):
    files = [write_table(tmp_path / f"{number}.csv", range(9)) for number in range(6)]
    for some in (files, files[:4], files[4:]) * 2:
        table(some)
    assert len(kept()) == 3
    files[5].unlink()
    clean_up()
    assert len(kept()) == 1


def test_deleted_data_loses_its_copy_within_the_same_run(tmp_path):
    table(first := write_table(tmp_path / "a.csv", range(9)))
    first.unlink()
    table(write_table(tmp_path / "b.csv", range(9)))
    assert [cache.data[-5:] for cache in ks.caches.list_caches()] == ["b.csv"]


def test_data_under_an_empty_mount_point_keeps_a_copy_that_was_used_lately(tmp_path):
    (mount := tmp_path / "mount").mkdir()
    path = write_table(mount / "a.csv", range(9))
    table(path)
    make_older(kept("*"), 99 * DAY)
    leftovers._note_use.cache_clear()  # As in a later run.
    table(path)
    mount.rename(tmp_path / "away")
    mount.mkdir()
    clean_up()
    assert kept()
    make_older(kept("*"), 31 * DAY)
    clean_up()
    assert not ks.caches.list_caches()


def test_files_that_are_not_ours_are_never_removed(tmp_path):
    (folder := tmp_path / "data").mkdir()
    table(write_table(folder / "a.csv", range(9)))
    (copy,) = kept()
    foreign = {copy.with_suffix(".backup"), copy.with_name("notes.partial")}
    for path in foreign:
        path.touch()
    (tmp_path / "more").touch()
    shutil.rmtree(folder)
    clean_up()
    assert kept("*") == foreign


@every_kind
def test_only_the_owner_can_read_what_is_stored(tmp_path, kind):
    before = os.umask(0)
    try:
        data = opener(kind, tmp_path)()
        list(side("cached", tmp_path, 0))
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in user_cache_folder().rglob("*")}
    assert data.num_samples and kept("samples.bin") and modes == {0o600, 0o700}


@pytest.mark.parametrize("kind", ["table", "tokens", "array", "archive"])
def test_a_full_disk_names_the_folder_and_the_fix(tmp_path, kind):
    reopen = opener(kind, tmp_path)
    with limited(resource.RLIMIT_FSIZE, 1000), pytest.raises(ks.KerasStreamError) as caught:
        reopen()
    assert str(user_cache_folder()) in str(caught.value) and "Free some" in str(caught.value)
    assert not kept() and not kept(".*.partial")
    assert rows(reopen())


def side(kind, folder, number):
    if kind == "tables":
        return table(write_table(folder / f"{number}.csv", [number]))
    if kind == "records":
        return ks.TFRecordSequence(
            ks.write_tfrecords([{"n": number}], folder / str(number)), "n", **QUIET
        )
    if kind == "members":
        np.savez_compressed(folder / f"{number}.npz", x=[number])
        return ks.ArraySequence(f"{folder}/{number}.npz/x.npy", **ORDERED)
    np.save(folder / f"{number}.npy", [number])
    return ks.ArraySequence(folder / f"{number}.npy", cache=kind == "cached", **ORDERED)


@pytest.mark.parametrize("kind", ["tables", "members", "arrays", "cached"])
def test_open_files_do_not_grow_with_the_sides(tmp_path, kind):
    before = psutil.Process().num_fds()
    data = ks.concat([side(kind, tmp_path, number) for number in range(90)], **ORDERED)
    for _ in range(2):
        assert sorted(stacked(data).flat) == list(range(90))
    assert psutil.Process().num_fds() - before < 70


@pytest.mark.long
@pytest.mark.parametrize("kind", ["tables", "records", "members", "cached"])
def test_open_files_of_workers_do_not_grow_with_the_sides(tmp_path, kind):
    sides = [side(kind, tmp_path, number) for number in range(110)]
    others = set(psutil.Process().children())
    with ks.concat(sides, workers=1) as data:
        for _ in range(3):
            assert sorted(stacked(data).flat) == list(range(110))
        (worker,) = set(psutil.Process().children()) - others
        assert worker.num_fds() < 90


def test_open_files_do_not_grow_with_the_archives(tmp_path):
    for number in range(100):
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("ids.bin", bytes(16))
    before = psutil.Process().num_fds()
    data = ks.TokenSequence(f"{tmp_path}/*.zip/ids.bin", 8, "uint16", **QUIET)
    assert len(stacked(data)) == 99 and psutil.Process().num_fds() - before < 70


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="It counts Linux's descriptors.")
def test_open_files_do_not_grow_with_hdf5_files(tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py")
    monkeypatch.setattr("keras_stream.formats.arrays.libraries._MOST_OPEN", 4)
    before, sides = len(os.listdir("/proc/self/fd")), []
    for number in range(30):
        with h5py.File(path := tmp_path / f"{number}.h5", "w") as file:
            file["x"] = np.full((2, 1), number)
        sides.append(ks.ArraySequence(h5py.File(path)["x"], **ORDERED))
    seq = ks.concat(sides)
    for _ in range(2):
        rows = np.concatenate([x for (x,) in seq])
        assert rows.ravel().tolist() == sorted([*range(30)] * 2)
        assert len(os.listdir("/proc/self/fd")) <= before + 12
