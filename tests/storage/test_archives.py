"""Paths that go through zip and tar archives."""

import shutil
import tarfile
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile

import keras_stream as ks
from keras_stream.storage.choice import storage_for
from tests.support.helpers import ORDERED, as_bytes, image_folder, photo, read
from tests.support.tables import archived, encoded, tar


@pytest.fixture
def folder(tmp_path):
    return image_folder(tmp_path / "train", {"cat": 6, "dög": 5, "cat-b/deep": 2}, suffix=".jpg")


def images(path, **options):
    return ks.ImageFolderSequence(
        path, **{"image_size": 8, "batch_size": 4, "seed": 1, "workers": 0, **options}
    )


def halves(seq):
    return list(map(as_bytes, seq.split(0.3)))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_the_same_batches_and_split_as_the_folder(folder, kind):
    path = archived(folder, kind)
    for spelling in (f"{path}/train", f"{kind[-3:]}://train::{path}", Path(path, "train/")):
        assert halves(images(spelling)) == halves(images(folder))


@pytest.mark.parametrize("ending", ["tar.zst", "tzst"])
def test_a_tar_compressed_with_zstandard(folder, tmp_path, ending):
    content = Path(archived(folder, "tar")).read_bytes()
    (tmp_path / f"a.{ending}").write_bytes(pa.compress(content, "zstd", asbytes=True))
    assert halves(images(tmp_path / f"a.{ending}/train")) == halves(images(folder))


def test_a_zip_compressed_with_zstandard(tmp_path):
    folder = image_folder(tmp_path / "train", {"cat": 4, "dog": 4})
    writer = (
        zipfile if hasattr(zipfile, "ZIP_ZSTANDARD") else import_module("backports.zstd.zipfile")
    )
    with writer.ZipFile(tmp_path / "a.zip", "w", writer.ZIP_ZSTANDARD) as archive:
        for path in folder.rglob("*"):
            archive.write(path, path.relative_to(folder))
    assert halves(images(tmp_path / "a.zip")) == halves(images(folder))


def test_workers_cache_and_object_storage(folder, any_workers, upload):
    path, expected = archived(folder, "zip"), as_bytes(images(folder).ordered())
    with images(f"{path}/train", cache=True, **any_workers) as seq:
        assert as_bytes(seq.ordered()) == as_bytes(seq.ordered()) == expected
    with images("s3://bucket/train.zip/train", storage_options=upload(path), **any_workers) as seq:
        assert as_bytes(seq.ordered()) == expected


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_every_kind_of_data(tmp_path, kind):
    root = image_folder(tmp_path / "all", {"images": 2, "masks": 0})
    shutil.copytree(root / "images", root / "masks")
    (root / "sounds/a").mkdir(parents=True)
    soundfile.write(root / "sounds/a/0.wav", np.linspace(0, 0.5, 90), 8000)
    np.save(root / "x.npy", np.arange(12).reshape(4, 3))
    ks.write_tfrecords([{"n": n} for n in range(5)], root / "shards")
    (root / "t.csv").write_text("file,label\nimages/001.png,a\nimages/000,b\n")
    makers = [
        lambda at: ks.SegmentationSequence(f"{at}/images", f"{at}/masks", 8, **ORDERED),
        lambda at: ks.AudioFolderSequence(f"{at}/sounds", **ORDERED),
        lambda at: ks.ArraySequence(f"{at}/x.npy", **ORDERED),
        lambda at: ks.ArrayFilesSequence(f"{at}/*.npy", **ORDERED),
        lambda at: read(f"{at}/shards/*.tfrecord"),
        lambda at: ks.ImageListSequence.from_table(f"{at}/t.csv", "file", "label", **ORDERED),
        lambda at: ks.ImageListSequence([f"{at}/images/001.png"], **ORDERED),
        lambda at: ks.TableSequence(f"{at}/t.csv", "label", "file", categorical="label", **ORDERED),
        lambda at: [(ks.load_image(f"{at}/images/001.png"),)],
    ]
    inside = f"{archived(root, kind)}/all"
    for make in makers:
        assert as_bytes(make(inside)) == as_bytes(make(root))


def zipped(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_a_damaged_member_is_a_bad_sample(tmp_path, method):
    members = {f"{name}/0.bmp": encoded(photo(), "BMP") for name in "ab"}
    content = bytearray(zipped(path := tmp_path / "a.zip", members, method).read_bytes())
    content[900] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"a/0.bmp.*damaged in the archive"):
        list(images(path))
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        assert [y.tolist() for _, y in images(path, on_error="skip")] == [[1]]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_cut_archive_is_named(folder, kind):
    path = Path(archived(folder, kind))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(ValueError, match="is cut short or damaged"):
        images(path / "train")


def test_what_cannot_be_read_has_its_cause(tmp_path):
    content = zipped(tmp_path / "a.zip", {"a/0.png": b"x"}).read_bytes()
    at = content.index(b"PK\1\2")
    faults = {
        "needs a password": content[: at + 8] + b"\1" + content[at + 9 :],
        "Deflate64": content[: at + 10] + b"\x09" + content[at + 11 :],
        "a 7z archive": b"7z\xbc\xaf'\x1c",
        "failed download": b"<html>Sign in</html>",
    }
    for cause, changed in faults.items():
        (tmp_path / "a.zip").write_bytes(changed)
        with pytest.raises(ValueError, match=cause):
            images(tmp_path / "a.zip")


def test_limits_on_what_is_inflated(tmp_path, folder, monkeypatch):
    monkeypatch.setattr("keras_stream.storage.archive.MAX_INFLATED_BYTES", 1000)
    with pytest.raises(ValueError, match=r"past the limit of 1\.0 kB"):
        ks.load_image(
            zipped(tmp_path / "a.zip", {"a.png": bytes(2000)}, zipfile.ZIP_DEFLATED) / "a.png"
        )
    monkeypatch.setenv("KERAS_STREAM_COPY_LIMIT", "1000")
    with pytest.raises(OSError, match="KERAS_STREAM_COPY_LIMIT"):
        images(f"{archived(folder, 'gztar')}/train")


def test_member_names_never_become_paths(tmp_path):
    image = encoded(photo())
    path = tar(tmp_path / "a.tgz", {"../out/0.png": image, "/top/0.png": image}, "w:gz")
    assert images(path).class_names == ["out", "top"]
    (secret := tmp_path / "secret.png").write_bytes(image)
    with tarfile.open(tmp_path / "b.tar", "w") as archive:
        link = tarfile.TarInfo("a.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(secret)
        archive.addfile(link)
    with pytest.raises(FileNotFoundError):
        ks.load_image(tmp_path / "b.tar/a.png")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tgz", "b.tar", "secret.png"]


def test_a_replaced_archive_is_noticed(folder):
    seq = images(f"{archived(folder, 'zip')}/train")
    shutil.rmtree(folder / "cat")
    path = archived(folder, "zip")
    with pytest.raises(OSError, match="was replaced"):
        list(seq)
    assert images(f"{path}/train").num_samples == 7


def test_public_archives(public_data):
    def names(file):
        return storage_for(path := str(public_data / "zip" / file)).names_in(path)

    assert names("utf8-osx.zip") == names("utf8-7zip.zip") == ["世界"]
    assert names("unicode-path-extra-field.zip") == ["七个房间.txt"]
    for file in ("zip64.zip", "test-prefix.zip", "go-no-datadesc-sig.zip", "lj_speech_dummy.zip"):
        with zipfile.ZipFile(path := str(public_data / "zip" / file)) as archive:
            for name in (name for name in archive.namelist() if name[-1] != "/"):
                assert storage_for(path).read(f"{path}/{name}") == archive.read(name)
