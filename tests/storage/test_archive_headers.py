"""Odd and lying headers of tar and zip archives, against GNU tar, tarfile and zipfile."""

import gzip
import io
import itertools
import os
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pytest
import webdataset

import keras_stream as ks
from keras_stream.columns.tables.cells import Problem
from keras_stream.errors import DataError
from keras_stream.formats.webdataset import Shard
from keras_stream.storage.archive import Archive
from keras_stream.storage.choice import storage_for
from keras_stream.storage.extent import Held
from keras_stream.storage.members import FOLDER, PLAIN, tar_members
from tests.support.caps import capped
from tests.support.helpers import ORDERED
from tests.support.mutations import compare, mutations
from tests.support.tables import whole

END = bytes(1024)


def entry(name, content=b"", form=tarfile.GNU_FORMAT, **fields):
    info = tarfile.TarInfo(name)
    for field, value in {"size": len(content), **fields}.items():
        setattr(info, field, value)
    return info.tobuf(form) + content + bytes(-len(content) % 512)


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, type=kind, linkname=target)


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def texts(path):
    return whole(ks.WebDatasetSequence(path, "txt", **ORDERED))[0].tolist()


def names_in(path):
    return storage_for(str(path)).names_in(str(path))


ONE, TWO = entry("1.txt", b"one"), entry("2.txt", b"two")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ((ONE + END).ljust(10240, b"x"), ["one"]),
        (ONE + END + b"signed by me\n", ["one"]),
        (ONE + END + TWO + END, ["one", "two"]),
        ((ONE + END).ljust(10240, b"x") + TWO + END, ["one", "two"]),
        (entry("label", type=b"V") + ONE + entry("2.txt", b"two", type=b"Z") + END, ["one", "two"]),
    ],
    ids=["padding", "trailer", "joined", "padded and joined", "types"],
)
def test_what_follows_the_end(tmp_path, content, expected):
    (path := tmp_path / "a.tar").write_bytes(content)
    assert texts(path) == expected
    assert len(names_in(path)) == len(expected)


PAX = tarfile.PAX_FORMAT
LIES = {
    "negative size": (ONE + entry("a.txt", size=-512) + END, "negative size"),
    "negative in pax": (ONE + entry("a", form=PAX, pax_headers={"size": "-1536"}) + END, "negat"),
    "huge size": (entry("a.txt", size=1 << 80) + END, "ends within"),
    "huge name": (entry("a", type=b"L", size=1 << 40) + END, "limit of 1,048,576"),
    "long name": (entry("n" * 5000) + END, "limit of 4,096 bytes"),
    "long link": (link("a.txt", "n" * 5000) + END, "limit of 4,096 bytes"),
    "deep name": (entry("d/" * 101 + "a.txt") + END, "limit of 100 folders"),
    "zero in a name": (entry("a", form=PAX, pax_headers={"path": "a\0b"}) + END, "zero byte"),
    "chain": (entry("a", b"name", type=b"L") * 2000 + ONE + END, "without end"),
    "digits": (entry("a", form=PAX, pax_headers={"a": "1" * 500_000}) + END, "255 digits"),
    "records": (entry("a", b"2 " * 400_000 + b"=", type=b"x") + ONE + END, "malformed"),
    "sparse": (entry("a", form=PAX, pax_headers={"GNU.sparse.major": "1"}) + END, "sparse"),
    "volume": (entry("a.txt", b"rest", type=b"M") + END, "volumes"),
    "hole": (ONE + END + b"x" * 512 + TWO + END, "more data follows"),
    "joined askew": (ONE + END + b"x" + TWO + END, "more data follows"),
    "joined to gzip": (ONE + END + gzip.compress(TWO + END), "more data follows"),
    "zeros": (bytes(2 << 20), "nothing but zeros"),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_lying_tar_is_refused_quickly(tmp_path, lie):
    content, cause = LIES[lie]
    (path := tmp_path / "a.tar").write_bytes(content)
    for read in (texts, names_in):
        with capped(), pytest.raises(DataError, match=rf"a\.tar.*{cause}"):
            read(path)


def test_a_lying_zip_is_refused(tmp_path):
    good = zipped({"a": b"1", "b": b"2"})
    first, second = good.index(b"PK\1\2"), good.rindex(b"PK\1\2")
    lies = {
        "should have 2 members": good[: first + 32] + b"\xff" + good[first + 33 :],
        "in one place": good[: second + 42] + bytes(4) + good[second + 46 :],
        "joined end to end": good + good,
        "both as a folder and": zipped({"a": b"1", "a/b": b"2"}),
        "limit of 100 folders": zipped({"d/" * 30_000 + "a": b""}),
    }
    for number, (cause, content) in enumerate(lies.items()):
        (path := tmp_path / f"{number}.zip").write_bytes(content)
        with capped(), pytest.raises(DataError, match=cause):
            names_in(path)
    (path := tmp_path / "folder.zip").write_bytes(zipped({"a": b"", "a/b": b"2"}))
    assert names_in(path / "a") == ["b"]


def test_a_zip_member_inflates_no_further_than_it_says(tmp_path):
    content = zipped({"a": bytes(40 << 20)}, zipfile.ZIP_LZMA)
    at = content.index(b"PK\1\2") + 24
    (path := tmp_path / "a.zip").write_bytes(content[:at] + b"\0\0\1\0" + content[at + 4 :])
    with capped(35), pytest.raises(DataError, match="damaged"):
        storage_for(str(path)).read(f"{path}/a")


def test_links_within_a_shard(tmp_path):
    members = [
        link("./s/0.txt", "../blobs/late"),
        entry("./s/1.txt", b"one"),
        link("./s/2.txt", "1.txt"),
        link("./s/3.txt", "s/1.txt", tarfile.LNKTYPE),
        link("./s/4.txt", "../alias/late"),
        link("./s/5.txt", "4.txt"),
        link("./alias", "blobs"),
        entry("./blobs/late", b"late"),
    ]
    (path := tmp_path / "a.tar").write_bytes(b"".join(members) + END)
    assert texts(path) == ["late", "one", "one", "one", "late", "late"]
    for target in ("1.txt", "/etc/passwd", "../0.txt"):
        (path := tmp_path / f"{len(target)}.tar").write_bytes(
            entry("0.txt", b"zero") + link("1.txt", target) + END
        )
        with pytest.raises(DataError, match="no file in the shard"):
            texts(path)


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("option", ["--format=gnu", "--format=pax", "--format=v7", "--incremental"])
def test_what_gnu_tar_writes(tmp_path, option):
    if b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True, check=True).stdout:
        pytest.skip("needs GNU tar")
    (folder := tmp_path / "é" / ("s" if "v7" in option else "long" * 40)).mkdir(parents=True)
    (folder / "0.txt").write_text("zero")
    (folder / "1.txt").symlink_to("3.txt")
    os.link(folder / "0.txt", folder / "2.txt")
    (folder / "3.txt").write_text("three")
    subprocess.run(["tar", option, "--sort=name", "-cf", "a.tar", "é"], cwd=tmp_path, check=True)
    expected = [path.read_text() for path in sorted(folder.iterdir())]
    assert texts(tmp_path / "a.tar") == expected
    inside = ks.TextFolderSequence(tmp_path / "a.tar", labels=None, **ORDERED)
    assert inside[0][0].tolist() == expected


@pytest.mark.parametrize("extension", ["npz", "npy.gz"])
def test_indexing_holds_a_bounded_number_of_inflated_bytes(tmp_path, monkeypatch, extension):
    monkeypatch.setattr("keras_stream.formats.webdataset.CHUNK_BYTES", 1 << 20)
    save = np.savez_compressed if extension == "npz" else np.save
    save(file := io.BytesIO(), np.zeros(1 << 16, "float32"))
    content = file.getvalue() if extension == "npz" else gzip.compress(file.getvalue())
    members = (entry(f"{number}.{extension}", content) for number in range(100))
    (path := tmp_path / "a.tar").write_bytes(b"".join(members) + END)
    column = "npz.arr_0" if extension == "npz" else "npy"
    with capped(20):
        assert ks.WebDatasetSequence(path, column, **ORDERED).num_samples == 100
    monkeypatch.setattr("keras_stream.formats.webdataset.MAX_INFLATED_BYTES", 100_000)
    with pytest.raises(DataError, match="past the limit of 100"):
        ks.WebDatasetSequence(shutil.copy(path, tmp_path / "b.tar"), column, **ORDERED)


def with_checksums(content):
    """A changed header would otherwise be refused before any field of it is used."""
    blocks = [content[at : at + 512] for at in range(0, len(content), 512)]
    for at, block in enumerate(blocks):
        if block[257:262] == b"ustar":
            total = sum(block[:148]) + 8 * 32 + sum(block[156:])
            blocks[at] = block[:148] + b"%06o\0 " % total + block[156:]
    return b"".join(blocks)


def test_mutated_tars():
    def by_us(content):
        listed = tar_members(io.BytesIO(content), len(content), "a.tar", show=False)
        return [(own.name, own.offset, own.size) for own in listed if own.method == PLAIN]

    def by_tarfile(content):
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:", ignore_zeros=True) as tar:
            files = (own for own in tar if own.isfile() or own.type not in b"123456VD")
            return [(own.name, own.offset_data, own.size) for own in files]

    long = [entry("é" * 60 + ".txt", b"long", form) for form in (tarfile.GNU_FORMAT, PAX)]
    originals = [own + ONE + link("2.txt", "1.txt") + END for own in (b"", *long)]
    compare(map(with_checksums, mutations(originals, 1500, 1700)), by_us, by_tarfile)


def test_mutated_zips(tmp_path):
    numbers = itertools.count()

    def by_us(content):
        archive = Archive(Held(content), "a.zip", str(tmp_path / "a.zip"), next(numbers), "cp437")
        found = (archive.find(name) for name in archive.entries(archive.find("")).files)
        return sorted(archive.read(own) for own in found if own and own.method != FOLDER)

    def by_zipfile(content):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            assert not any({"/", "\\"} & set(name) for name in archive.namelist())
            return sorted(map(archive.read, archive.infolist()))

    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    originals = [zipped({"first": b"one" * 9, "second": b"two"}, method) for method in methods]
    compare(mutations(originals, 500), by_us, by_zipfile)


def test_mutated_shards():
    def by_us(content):
        chunks = Shard("a.tar", Held(content), 0)._samples(lambda extension: True)
        samples = list(itertools.chain.from_iterable(chunks))
        if any(isinstance(value, Problem) for sample in samples for value in sample.values()):
            return None
        return [
            (own["__key__"], own.get("json"), sorted(own.keys() - {"__key__"})) for own in samples
        ]

    def by_webdataset(content):
        files = webdataset.tariterators.tar_file_expander(
            [{"url": "", "stream": io.BytesIO(content)}]
        )
        decode = webdataset.autodecode.Decoder([])
        return [
            (own["__key__"], own.get("json"), sorted(key for key in own if key[:2] != "__"))
            for own in map(decode, webdataset.tariterators.group_by_keys(files))
        ]

    np.savez_compressed(arrays := io.BytesIO(), a=np.arange(3))
    contents = {
        "json": b'{"a": [1, 2]}',
        "npz": arrays.getvalue(),
        "txt.gz": gzip.compress(b"text", mtime=0),
    }
    shards = [
        entry(f"d/key.{extension}", changed) + entry("d/key.cls", b"1") + TWO + END
        for extension, content in contents.items()
        for changed in mutations([content], 200)
    ]
    shards += map(with_checksums, mutations([shards[0]], 300, 12))
    compare(shards, by_us, by_webdataset)
