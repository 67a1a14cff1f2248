"""Versions, ranges, waits and queries, on a web server, the Hub and Google's storage."""

import bz2
import gzip
import io
import os
import socket
import tarfile
import time
import traceback
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from fsspec import AbstractFileSystem, register_implementation
from fsspec.spec import AbstractBufferedFile

import keras_stream as ks
from keras_stream.storage import remote
from keras_stream.storage.connection import Connection
from keras_stream.storage.listing import as_path
from keras_stream.storage.refusals import Refusal, refusal_in
from keras_stream.storage.urls import address_of
from tests.support import web_server
from tests.support.helpers import ORDERED, stacked
from tests.support.web_server import ODD_BATCH, ODD_KEYS, png_of

CSV = b"a,b\n" + b"".join(b"%d,%d\n" % (n, n * n % 997) for n in range(2000))
SIGNED = "X-Amz-Credential=hunter2%2Fs3&X-Amz-Date={}&X-Amz-Signature=hunter2%3D%7E"


@pytest.fixture
def server(monkeypatch):
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **keywords):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    with web_server.running() as server:
        yield server


class Plain(AbstractFileSystem):
    """A file system that names no versions, and reads ahead as fsspec does by default."""

    protocol = "plain"
    server = None

    def ls(self, path, detail=True, **options):
        files = self.server.files.items()
        return [{"name": f"top/{name}", "size": len(it), "type": "file"} for name, it in files]

    def _open(self, path, mode="rb", **options):
        return AbstractBufferedFile(self, path, mode)

    def cat_file(self, path, start=None, end=None):
        content = self.server.files[path.rpartition("/")[2]][start:end]
        self.server.sent += len(content)
        return content


@pytest.fixture
def store(request, server, monkeypatch):
    """The URL of the server's files, and the options to read them."""
    root, options = server.url, {}
    if request.param == "hub":
        from huggingface_hub import constants

        # The address for downloads does not follow `endpoint`.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        root, options = "hf://datasets/me/set", {"endpoint": server.url, "token": False}
    elif request.param == "google":
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That would use gRPC.
        pytest.importorskip("gcsfs")
        root, options = "gs://data", {"endpoint_url": server.url, "token": "anon", "project": "p"}
    elif request.param == "plain":
        monkeypatch.setattr(Plain, "server", server)
        register_implementation("plain", Plain)
        root = "plain://top"
    elif request.param == "no version":
        server.habits.append("no version")
    return root, {"storage_options": options, **ORDERED}


def column(url, name="a", **options):
    return stacked(ks.TableSequence(url, name, batch_size=4096, **ORDERED | options)).tolist()


def shard_of(levels, size=3000):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for number, level in enumerate(levels):
            info = tarfile.TarInfo(f"{number:03}.bin")
            info.size = size
            tar.addfile(info, io.BytesIO(bytes([level]) * size))
    return file.getvalue()


def levels_in(data):
    return [content[0] for (batch,) in data for content in batch]


@pytest.mark.parametrize("store", ["web", "no version", "hub", "google", "plain"], indirect=True)
def test_a_file_that_changes_but_keeps_its_size_is_read_anew(server, store):
    root, options = store
    for level in (1, 2):
        server.files.update({"t.csv": b"a\n%d\n" % level, "0.png": png_of(level).ljust(99)})
        assert column(f"{root}/t.csv", **options) == [level]
        images = ks.ImageListSequence([f"{root}/0.png"], image_size=4, cache=True, **options)
        assert stacked(images).max() == level


@pytest.mark.parametrize("store", ["web", "hub", "google", "plain"], indirect=True)
def test_a_pass_downloads_about_the_size_of_a_shard(server, store):
    root, options = store
    server.files["0.tar"] = shard_of(range(20))
    data = ks.WebDatasetSequence(f"{root}/0.tar", "bin", batch_size=2, **options)
    server.sent = 0
    assert levels_in(data) == list(range(20))
    assert server.sent < 1.2 * len(server.files["0.tar"])


@pytest.mark.parametrize("store", ["web", "hub", "google"], indirect=True)
@pytest.mark.parametrize("change", ["rewritten", "cut", "removed"])
def test_a_shard_that_changes_while_it_is_read(server, store, monkeypatch, change):
    root, options = store
    if root.startswith("hf:"):  # Its answers name no version.
        monkeypatch.setattr(remote, "RECHECK_SECONDS", 0)
    server.files.update({"0.tar": shard_of(range(20)), "other": b"1"})
    data = ks.WebDatasetSequence(f"{root}/0.tar", "bin", batch_size=2, **options)
    assert levels_in([data[0]]) == [0, 1]
    server.files["0.tar"] = shard_of(range(1, 21 if change == "rewritten" else 3))
    if change == "removed":
        del server.files["0.tar"]
    with pytest.raises(OSError, match="was replaced or removed"):
        data[9]


@pytest.mark.parametrize(
    "habit", ["compresses", "stores gzip", "no ranges", "short ranges", "rounds ranges"]
)
def test_each_way_to_answer_a_range(server, habit):
    server.habits, server.files = [habit], {"t.csv": CSV, "0.tar": shard_of(range(5), 5000)}
    assert column(f"{server.url}/t.csv") == list(range(2000))
    data = ks.WebDatasetSequence(f"{server.url}/0.tar", "bin", batch_size=1, **ORDERED)
    server.sent = 0
    assert levels_in(data) == list(range(5))
    assert server.sent < 1.2 * len(server.files["0.tar"])


def test_an_open_file_never_mixes_two_versions(server):
    server.files["a"] = bytes(200_000)
    with remote.RemoteStorage(server.url, {}).open(f"{server.url}/a") as file:
        assert file.read(2) == bytes(2)
        server.files["a"] = b"1" * 200_000
        with pytest.raises(OSError, match="was replaced"):
            file.read()


@pytest.mark.parametrize("store", ["web", "no version", "plain"], indirect=True)
def test_a_late_column_is_of_the_version_that_was_opened(server, store):
    root, options = store
    server.files["t.csv"] = b"a,b\n1,1\n2,1\n3,2\n4,2\n"
    data = ks.TableSequence(f"{root}/t.csv", "a", **options)
    server.files["t.csv"] = b"a,b\n1,1\n2,2\n3,1\n4,2\n"
    with pytest.raises(OSError, match="was replaced"):
        data.split(0.5, groups="b")


def test_closing_ends_a_wait(server):
    server.refusals, url = [(429, {"Retry-After": "500"})], f"{server.url}/a"
    storage = remote.RemoteStorage(url, {})
    storage.expect(lambda: [url])
    waiting = storage._connect().expected[url]
    while server.refusals:
        time.sleep(0.001)
    storage.close()
    assert "given up" in str(waiting.exception(30))


def test_a_gzip_file_that_is_declared_as_gzip(server):
    server.habits, server.files = ["declares gzip"], {"t.csv.gz": gzip.compress(CSV)}
    assert column(f"{server.url}/t.csv.gz") == list(range(2000))


def test_an_empty_file_has_no_first_byte(server):
    server.files["empty"] = b""
    assert remote.RemoteStorage(server.url, {}).stamp(f"{server.url}/empty")[0] == 0


@pytest.fixture
def waits(monkeypatch):
    """The waits of over half a second, which pass at once."""
    asked = []

    def wait(connection, seconds):
        connection._quiet_until = 0
        asked.extend([round(seconds)] * (seconds > 0.5))

    monkeypatch.setattr(Connection, "_wait", wait)
    return asked


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("40", [40] * 8),
        ("Sun, 06 Nov 1994 08:50:07 GMT", [30] * 8),
        ("Sunday, 06-Nov-94 08:50:07 GMT", [30] * 8),
        ("Sun Nov  6 08:50:07 1994", [30] * 8),
        *((asked, []) for asked in ("0", "-5", "soon", "nan", "Sun, 06 Nov 1994 08:00:00 GMT")),
    ],
)
def test_a_busy_server_is_asked_again_when_it_says(server, waits, status, asked, expected):
    headers = {"Retry-After": asked, "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}
    server.files["a"], server.refusals = b"12", [(status, headers)] * (len(expected) or 5)
    assert remote.RemoteStorage(server.url, {}).read(f"{server.url}/a") == b"12"
    assert waits == expected


@pytest.mark.parametrize(("asked", "expected"), [("250", [250, 250]), ("9" * 400, [])])
def test_waiting_has_a_limit(server, waits, asked, expected):
    server.refusals = [(429, {"Retry-After": asked})] * 9
    with pytest.raises(OSError, match=r"Retry-After.*limit is 600 s"):
        column(f"{server.url}/t.csv")
    assert waits == expected


def test_the_answer_is_found_in_the_errors_of_other_clients():
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    facts = {"HTTPStatusCode": 503, "HTTPHeaders": {"retry-after": "7"}}
    busy = ClientError({"Error": {"Code": "SlowDown"}, "ResponseMetadata": facts}, "GetObject")
    assert refusal_in(translate_boto_error(busy)) == Refusal(503, 7)
    assert refusal_in(OSError("Forbidden: b/data/o\nno access")) == Refusal(403)
    assert refusal_in(OSError("unreachable")) == Refusal(None)


@pytest.mark.parametrize("store", ["google"], indirect=True)
def test_a_403_from_google_is_like_one_from_s3(server, store):
    root, options = store
    server.files, server.habits = {f"{n}.png": png_of(n) for n in (1, 2)}, ["get only"]
    urls = [f"{root}/{n}.png" for n in range(3)]
    data = ks.ImageListSequence(urls, image_size=4, on_error="skip", **options)
    with pytest.warns(ks.KerasStreamWarning, match="0.png.*does not exist, or may not"):
        assert stacked(data)[:, 0, 0, 0].tolist() == [1, 2]
    server.files = {}
    with pytest.raises(OSError, match=r"(?s)failed 1 time.*credentials"):
        list(data)


@pytest.mark.parametrize("store", ["google"], indirect=True)
def test_odd_keys_and_compressed_objects_at_google(server, store):
    root, options = store
    server.files = {f"top{key}": b"" if n is None else png_of(n) for key, n in ODD_KEYS.items()}
    x, y = ks.ImageFolderSequence(f"{root}/top", image_size=4, **options)[0]
    assert [x[:, 0, 0, 0].tolist(), y.tolist()] == ODD_BATCH
    server.files, server.habits = {"t.csv": CSV}, ["stores gzip"]
    assert column(f"{root}/t.csv", **options) == list(range(2000))


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zip_of(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("query", ["download=true&to=a/b.zip", SIGNED, "token=hunter2"])
def test_a_query_hides_no_format(server, tmp_path, query):
    table, lines = b"a\n1\n2\n", b'{"a": 1}\n{"a": 2}\n'
    query = server.query = query.format(1)
    tables = {
        "t.csv": table,
        "t.tsv.bz2": bz2.compress(table),
        "t.jsonl.gz": gzip.compress(lines),
        "t.parquet": written(lambda file: pa.parquet.write_table(pa.table({"a": [1, 2]}), file)),
        "t.csv.zip": zip_of({"t.csv": table}),
    }
    (shard,) = ks.write_tfrecords(({"a": n} for n in (1, 2)), tmp_path)
    server.files = tables | {
        "d.zip": zip_of({"in/t.csv": table, "in/a/0.png": png_of(1), "in/b/0.png": png_of(2)}),
        "0.tar.gz": gzip.compress(shard_of([1, 2])),
        "a.npy": written(lambda file: np.save(file, np.array([1, 2]))),
        "a.tfrecord": Path(shard).read_bytes(),
    }

    def url(name):
        return f"{server.url}/{name}?{query}"

    for place in (*map(url, tables), url("d.zip/in/t.csv"), f"zip://in/t.csv::{url('d.zip')}"):
        assert column(place) == [1, 2]
    assert levels_in(ks.WebDatasetSequence(url("0.tar.gz"), "bin", **ORDERED)) == [1, 2]
    assert stacked(ks.TFRecordSequence(url("a.tfrecord"), "a", **ORDERED)).tolist() == [1, 2]
    assert stacked(ks.ArrayFilesSequence([url("a.npy")], **ORDERED)).tolist() == [[1, 2]]
    assert ks.ImageFolderSequence(url("d.zip/in"), **ORDERED).class_names == ["a", "b"]


def test_a_query_may_choose_the_file_and_name_its_format(server):
    server.files = {"t.csv": b"a\n1\n", "u.csv": b"a\n2\n", "1": png_of(1), "2": png_of(2)}
    assert column([f"{server.url}/get.php?file={name}.csv" for name in "tu"]) == [1, 2]
    urls = [f"{server.url}/a.png?file={n}" for n in (1, 2)]
    data = ks.ImageListSequence(urls, image_size=4, **ORDERED)
    assert (list(data.file_paths), stacked(data)[:, 0, 0, 0].tolist()) == (urls, [1, 2])


def test_a_secret_in_the_options_is_no_part_of_a_path(server):
    server.files, server.query = {"t.csv": b"a\n1\n"}, "dl=1&token=hunter2"
    options = {"params": {"token": "hunter2"}}
    assert column(f"{server.url}/t.csv?dl=1", storage_options=options) == [1]


def test_a_signature_reaches_the_workers_and_nothing_else(server):
    server.files = {"in/t.csv": b"file,y\n1.png,0\n2.png,1\n"}
    server.files |= {f"in/{n}.png": png_of(n) for n in (1, 2)}
    states, options = [], ORDERED | {"image_size": 4, "cache": True}
    for day in (1, 2):
        query = server.query = SIGNED.format(day)
        table, folder = (f"{server.url}/{name}?{query}" for name in ("in/t.csv", "in"))
        data = ks.ImageListSequence.from_table(
            table, "file", "y", folder if day == 1 else None, **options | {"workers": day % 2}
        )
        assert stacked(data)[:, 0, 0, 0].tolist() == [1, 2]
        states.append(data.get_state()["data"])
    assert states[0] == states[1]
    server.query = "expired"
    with pytest.raises(OSError, match="may have expired") as caught:
        column(table)
    shown = [repr(data), *data.file_paths, *traceback.format_exception(caught.value)]
    stored = list(Path(os.environ["KERAS_STREAM_CACHE"]).rglob("*"))
    assert stored and "hunter2" not in str([shown, stored])
    assert not any(b"hunter2" in path.read_bytes() for path in stored if path.is_file())


@pytest.mark.parametrize(
    ("query", "shown"),
    [
        ("sv=1&se=2&sp=r&sr=b&sig=hunter2&snapshot=3", "signed&snapshot=3"),
        ("X-Goog-Date=1&X-Goog-Signature=hunter2", "signed"),
        ("w=1&Expires=1&Signature=hunter2&Key-Pair-Id=hunter2", "signed&w=1"),
        ("AWSAccessKeyId=hunter2&Signature=hunter2&Expires=1", "signed"),
        ("api_key=hunter2&password=hunter2", "api_key=***"),
    ],
)
def test_each_way_to_sign_is_hidden_and_sent(query, shown):
    url = f"http://127.0.0.1/in/t.csv?{query}"
    path = as_path("url", url)
    assert f"?{shown}" in path and "hunter2" not in path and path.endswith("/t.csv")
    assert (address_of(path), as_path("url", path)) == (url, path)


def test_secrets_that_may_choose_the_file_are_told_apart():
    urls = [f"http://127.0.0.1/a.png?key={n}" for n in (1, 2)]
    assert [address_of(path) for path in [as_path("url", url) for url in urls]] == urls
