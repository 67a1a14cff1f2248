"""Odd file systems: links that loop, a current folder that is gone, and mounts that fail."""

import errno
import glob
import io
import os
import shutil
import socket

import numpy as np
import pytest

import keras_stream as ks
from keras_stream.errors import StorageError, blames_sample
from keras_stream.formats.arrays.npy import ArrayFile
from keras_stream.storage import remote
from keras_stream.storage.choice import storage_for
from keras_stream.storage.local import Storage
from keras_stream.storage.paths import PathTable
from tests.support.helpers import ORDERED, image_folder, stacked


@pytest.fixture
def photos(tmp_path):
    return image_folder(tmp_path / "photos", {"a": 2, "b": 2})


def numbers(data):
    return stacked(data)[:, 0, 0, 0].tolist()


@pytest.mark.filterwarnings("ignore:.*links to nothing")
def test_a_looping_link_is_one_bad_sample(photos):
    loop = photos / "a" / "loop.png"
    loop.symlink_to(loop.name)
    (photos / "loop").symlink_to("loop")
    good = sorted(photos.glob("[ab]/0*"))
    assert numbers(ks.ImageListSequence(good, **ORDERED)) == [0, 1, 2, 3]
    for data in (
        ks.ImageFolderSequence(photos, on_error="skip", **ORDERED),
        ks.ImageListSequence([*good, loop], on_error="skip", cache=True, **ORDERED),
    ):
        with pytest.warns(ks.KerasStreamWarning, match="Skipped"):
            assert numbers(data) == [0, 1, 2, 3]
        assert [item.key for item in data.skipped] == [str(loop)]
        assert data.get_state()
    with pytest.raises(FileNotFoundError, match="1 of the 5 files"):
        ks.ImageListSequence([*good, photos / "loop" / "0.png"])


def test_absolute_paths_need_no_current_folder(photos, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.arange(3))
    ks.write_tfrecords([{"n": 7}], tmp_path / "shards")
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert numbers(ks.ImageFolderSequence(photos, **ORDERED)) == [0, 1, 2, 3]
    assert numbers(ks.ImageListSequence([photos / "a" / "001.png"], **ORDERED)) == [1]
    assert stacked(ks.ArraySequence(tmp_path / "x.npy", **ORDERED)).tolist() == [0, 1, 2]
    assert stacked(ks.TFRecordSequence(tmp_path / "sh*/*", "n", **ORDERED)).tolist() == [7]
    with pytest.raises(ks.KerasStreamError, match="current folder"):
        ks.ImageFolderSequence("photos")


@pytest.mark.parametrize(
    "pattern",
    [
        "*",
        "**",
        "**/*.png",
        "*/",
        "*/*/00[12].png",
        "photos/**",
        "**/.*",
        "./p*/?/../a/*",
        "*/**/0*",
    ],
)
def test_patterns_match_as_in_the_glob_module(photos, tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    image_folder(photos / ".hidden", {"c": 1})
    (photos / "a" / ".litter").touch()
    (photos / "a" / "nothing.png").symlink_to("nowhere")
    (tmp_path / "linked").symlink_to(photos / "b")
    for spelled in (pattern, f"{tmp_path}/{pattern}"):
        expected = sorted(p for p in glob.glob(spelled, recursive=True) if not os.path.isdir(p))
        assert Storage().glob(spelled) == expected


def test_a_link_to_a_folder_above_does_not_repeat_files(photos):
    (photos / "a" / "up").symlink_to(photos)
    assert len(Storage().glob(f"{photos}/**/*.png")) == 4


def fail_below(monkeypatch, function, name, code):
    real = getattr(os, function)

    def failing(path, *arguments, **options):
        if not isinstance(path, int) and name in os.fsdecode(path):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, function, failing)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize(
    ("function", "name", "action"),
    [
        ("stat", "photos", lambda photos: ks.ImageFolderSequence(photos)),
        ("scandir", "photos/b", lambda photos: ks.ImageFolderSequence(photos)),
        ("open", "unnamed", lambda photos: ks.ImageFolderSequence(photos)),
        ("scandir", "photos/b", lambda photos: Storage().glob(f"{photos}/*/*.png")),
        ("stat", "photos/b", lambda photos: Storage().glob(f"{photos}/**/002.png")),
        ("stat", "002", lambda photos: Storage().stamped(f"{photos}/", [b"b/002.png"])),
        ("scandir", "photos/b", lambda photos: ks.ImageListSequence([photos / "b/002.png"])),
    ],
)
def test_a_failing_mount_is_not_a_missing_file(photos, monkeypatch, code, function, name, action):
    shutil.copy(photos / "a" / "000.png", photos / "a" / "unnamed")
    fail_below(monkeypatch, function, name, code)
    with pytest.raises(StorageError, match=os.strerror(code)):
        action(photos)


def test_a_failing_read_of_an_archive_is_not_damage():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell():
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    with pytest.raises(StorageError, match="Input/output error"):
        ArrayFile(Failing(b"PK" + bytes(99)))


@pytest.mark.parametrize("access", [PathTable.read, PathTable.open])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_vanished_mount_is_told_from_a_missing_file(photos, access, scheme):
    names = [f"{scheme}{path}" for path in sorted(photos.glob("*/*"))]
    paths = PathTable.from_list(storage_for(names[0]), names)
    shutil.rmtree(photos / "a")
    with pytest.raises(FileNotFoundError) as caught:
        access(paths, 0)
    assert blames_sample(caught.value)
    shutil.rmtree(photos)
    for leave in [lambda: None] + [photos.mkdir] * (not scheme):  # An empty mount point.
        leave()
        with pytest.raises(StorageError, match=r"photos/' is now gone, empty or unreadable"):
            access(paths, 0)


def test_a_web_server_that_is_down_is_not_a_missing_file(monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}/a.png"
        with pytest.raises(StorageError, match="Check the network"):
            storage_for(url).stamp(url)
