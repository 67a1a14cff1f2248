"""Against a real S3 server process."""

import functools
import http.server
import json
import os
import sys
import threading
import traceback
import uuid

import fsspec
import numpy as np
import pytest
import s3fs
import soundfile
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

import keras_stream as ks
from keras_stream.storage import remote
from keras_stream.storage.connection import Connection
from keras_stream.storage.s3_reads import S3Reads
from tests.support import s3_server
from tests.support.helpers import ORDERED, as_bytes, image_folder, stacked
from tests.support.records import numbered, tf_write
from tests.support.web_server import ODD_BATCH, ODD_KEYS, png_of

pytestmark = pytest.mark.xdist_group("s3")


class Bucket:
    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.files = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        self.files.call_s3("create_bucket", Bucket="data")

    def upload(self, folder):
        name = f"data/{uuid.uuid4().hex}"
        self.files.pipe(
            {
                f"{name}/{p.relative_to(folder)}": p.read_bytes()
                for p in folder.rglob("*")
                if p.is_file()
            }
        )
        return f"s3://{name}"

    def fail(self, **faults):
        (self.folder / "next").write_text(json.dumps({**faults, "round": uuid.uuid4().hex}))
        (self.folder / "next").replace(self.folder / "faults.json")

    def downloads(self):
        return len((self.folder / "downloads").read_text().splitlines())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with s3_server.running(folder) as options:
        yield Bucket(folder, options)


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.01)
    yield server
    server.fail()


def images(place, bucket=None, **options):
    defaults = {
        "image_size": 4,
        "seed": 0,
        "workers": 0,
        "storage_options": bucket and bucket.options,
    }
    return ks.ImageFolderSequence(place, **{**defaults, **options})


def test_a_folder_of_more_than_a_page_of_keys_reads_like_the_local_one(bucket, tmp_path):
    image_folder(tmp_path, {"b/deep": 3, "a": 1})
    for number in range(1005):
        os.link(tmp_path / "a" / "003.png", tmp_path / "a" / f"copy {number}.png")
    url = bucket.upload(tmp_path)
    ours, local = images(url, bucket, workers=2), images(tmp_path)
    assert [path.removeprefix(url) for path in ours.file_paths] == [
        path.removeprefix(str(tmp_path)) for path in local.file_paths
    ]
    assert as_bytes(ours.split(0.1)[1]) == as_bytes(local.split(0.1)[1])
    with pytest.raises(FileNotFoundError, match="holds 'a', 'b'"):
        images(f"{url}/c", bucket)


def test_lists_audio_array_files_and_shards(bucket, tmp_path):
    image_folder(tmp_path, {"images": 3})
    (tmp_path / "table.csv").write_text("id,y\nimages/002,1\nimages/000,0\n")
    soundfile.write(tmp_path / "a.flac", np.random.default_rng(0).uniform(-1, 1, 200_000), 8000)
    np.savez(tmp_path / "a.npz", a=np.arange(4))
    for kind in (None, "GZIP"):
        ks.write_tfrecords(({"id": n} for n in range(40)), tmp_path / "s", kind, prefix=str(kind))
    tf_write(tmp_path / "t.gz", numbered(40), "GZIP")
    url = bucket.upload(tmp_path)
    for make in (
        lambda root, **o: ks.ImageListSequence.from_table(
            f"{root}/table.csv", "id", "y", root, **o
        ),
        lambda root, **o: ks.AudioListSequence(
            [f"{root}/a.flac"], output_sequence_length=99, random_window=True, **o
        ),
        lambda root, **o: ks.ArrayFilesSequence(f"{root}/*.npz", **o),
        lambda root, **o: ks.TFRecordSequence(f"{root}/s", **o),
        lambda root, **o: ks.TFRecordSequence(f"{root}/t*.gz", **o),
    ):
        assert as_bytes(make(url, seed=0, workers=0, storage_options=bucket.options)) == as_bytes(
            make(tmp_path, seed=0, workers=0)
        )


@pytest.mark.parametrize("kind", ["busy", "cut", "hang"])
def test_passing_faults_cost_no_sample(bucket, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 2.0)
    data = images(
        bucket.upload(image_folder(tmp_path, {"a": 4})), bucket, on_error="skip", workers=1
    )
    bucket.fail(kind=kind, times=1 if kind == "hang" else 2)
    assert (as_bytes(data), data.skipped) == (as_bytes(images(tmp_path)), [])


@pytest.mark.parametrize("kind", ["busy", "denied"])
def test_a_lasting_fault_is_an_error_without_credentials_and_never_a_bad_sample(
    bucket, tmp_path, kind
):
    data = images(bucket.upload(image_folder(tmp_path, {"a": 2})), bucket, on_error="skip")
    bucket.fail(kind=kind, times=99)
    with pytest.raises(OSError, match=r"00\d.png' failed \d time") as caught:
        list(data)
    assert s3_server.SECRET not in "".join(traceback.format_exception(caught.value))
    bucket.fail()
    assert (len(stacked(data)), data.skipped) == (2, [])


def test_with_a_cache_nothing_is_downloaded_twice_until_it_changes(bucket, tmp_path):
    url = bucket.upload(image_folder(tmp_path / "a", {"a": 6}))
    data = images(url, bucket, cache=tmp_path / "cache")
    list(data)
    before = bucket.downloads()
    assert len(stacked(data)) == 6
    assert bucket.downloads() == before
    written = json.dumps(data.get_state()).encode() + b"".join(
        p.read_bytes() for p in (tmp_path / "cache").rglob("*.*") if p.is_file()
    )
    assert s3_server.SECRET.encode() not in written
    bucket.files.pipe(f"{url}/a/000.png", (tmp_path / "a/a/005.png").read_bytes())
    assert images(url, bucket, cache=tmp_path / "cache", shuffle=False)[0][0][0].max() == 5


def test_credentials_in_a_url_and_a_missing_extra(bucket, monkeypatch):
    with pytest.raises(ValueError, match="storage_options") as caught:
        images("s3://key:hunter2@data/photos", bucket)
    assert "hunter2" not in str(caught.value)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match=r'pip install ".\[s3\]"'):
        images("s3://data/photos", bucket)


@pytest.mark.parametrize("extra", [{}, {"use_ssl": False}])
def test_plain_options_read_directly_and_others_through_the_client(
    bucket, tmp_path, monkeypatch, extra
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    url = bucket.upload(image_folder(tmp_path, {"a b+c": 2}))
    data = images(url, storage_options=bucket.options | extra)
    asked, fetch = [], Connection._through_client
    monkeypatch.setattr(
        Connection,
        "_through_client",
        lambda *given: asked.append(1) or fetch(*given),
    )
    assert as_bytes(data) == as_bytes(images(tmp_path))
    assert len(asked) == 2 * len(extra)


@pytest.mark.parametrize("credentials", ["options", "token", "environment", "anonymous"])
def test_direct_reads_have_the_clients_credentials(bucket, monkeypatch, credentials):
    options = dict(bucket.options)
    if credentials == "token":
        options["token"] = "dummy-token"
    elif credentials != "options":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", options.pop("key"))
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", options.pop("secret"))
    client = s3fs.S3FileSystem(credentials == "anonymous", **options, skip_instance_cache=True)
    for key in ["a b+c/\u00fc~=&%20#.jpg", "100%.jpg"]:
        bucket.files.call_s3("put_object", Bucket="data", Key=key, Body=b"0123", ACL="public-read")
        assert S3Reads(client, 5).get(f"data/{key}", (1, 2), 9).content == b"12"
        sent = (bucket.folder / "credentials").read_text()
        assert ("dummy-key" in sent) == (credentials != "anonymous")
        assert ("dummy-token" in sent) == (credentials == "token")


def test_the_client_keeps_its_own_way_to_sign(bucket):
    config = remote.RemoteStorage("s3://data", bucket.options)._connect().file_system.config_kwargs
    assert "signature_version" not in config  # Any value turns off the sessions of S3 Express.


def test_a_bucket_that_allows_only_get_object(bucket, tmp_path):
    image_folder(tmp_path, {"a": 3})
    (tmp_path / "t.csv").write_text("file,y\n" + "".join(f"a/00{n}.png,0\n" for n in (7, 0, 1, 2)))
    (shard,) = ks.write_tfrecords(({"n": n} for n in range(3)), tmp_path)
    url, options = bucket.upload(tmp_path), {"storage_options": bucket.options, **ORDERED}
    bucket.fail(get_only=True)
    records = ks.TFRecordSequence(f"{url}/{os.path.basename(shard)}", "n", **options)
    assert records[0][0].tolist() == [0, 1, 2]
    options.update(image_size=4, on_error="skip")
    for cache in (True, None):
        data = ks.ImageListSequence.from_table(f"{url}/t.csv", "file", "y", cache=cache, **options)
        with pytest.warns(ks.KerasStreamWarning, match="007.png.*does not exist, or may not"):
            assert stacked(data)[:, 0, 0, 0].tolist() == [0, 1, 2]
    assert data.get_state()["num_samples"] == 4
    bucket.fail(get_only=True, expired=True)
    with pytest.raises(OSError, match="Check the network, the credentials"):
        list(data)


@pytest.mark.filterwarnings("ignore:.*asynchronous=True")
def test_a_remote_zarr_array_is_not_the_local_folder_of_that_name(bucket, tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "up/a", data=np.arange(4))
    url = bucket.upload(tmp_path / "up") + "/a"
    monkeypatch.chdir(tmp_path)
    zarr.create_array(url.removeprefix("s3://"), data=np.zeros(4, int))
    cached = {"s3": bucket.options, "filecache": {"cache_storage": str(tmp_path / "copies")}}
    for files in (
        s3fs.S3FileSystem(**bucket.options),
        fsspec.url_to_fs(f"filecache::{url}", **cached)[0],
    ):
        store = zarr.storage.FsspecStore(
            AsyncFileSystemWrapper(files), path=url.removeprefix("s3://")
        )
        assert ks.ArraySequence(zarr.open_array(store, mode="r"), shuffle=False)[0][0].tolist() == [
            0,
            1,
            2,
            3,
        ]


class FilesOnly(http.server.SimpleHTTPRequestHandler):
    def list_directory(self, path):
        self.send_error(403)


def test_a_list_of_http_urls_with_a_missing_and_a_changed_file(tmp_path):
    paths = sorted(image_folder(tmp_path, {".": 5}).iterdir())
    handler = functools.partial(FilesOnly, directory=tmp_path)
    options = {"image_size": 4, "shuffle": False, "workers": 0, "on_error": "skip"}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        names = [*(path.name for path in paths), "absent.png"]
        urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in names]
        for changed in range(2):
            with pytest.warns(ks.KerasStreamWarning, match="absent.png"):
                found = as_bytes(ks.ImageListSequence(urls, cache=True, **options))
            assert found == as_bytes(ks.ImageListSequence(paths, **options))
            paths[changed].write_bytes(paths[4].read_bytes())
            os.utime(paths[changed], (0, 0))
        server.shutdown()


@pytest.mark.parametrize("extra", [{}, {"use_ssl": False}], ids=["direct", "client"])
def test_a_shard_that_is_replaced_while_it_is_read(bucket, tmp_path, extra):
    old, new = (
        ks.write_tfrecords(({"n": n + k} for n in range(8)), tmp_path / str(k)) for k in (0, 10)
    )
    url = bucket.upload(tmp_path / "0")
    options = {"batch_size": 2, "shuffle": False, "workers": 0}
    data = ks.TFRecordSequence(url, "n", storage_options=bucket.options | extra, **options)
    assert data[0][0].tolist() == [0, 1]
    bucket.files.put_file(new[0], f"{url}/{os.path.basename(old[0])}")
    with pytest.raises(OSError, match="was replaced"):
        data[3]


def test_a_slow_network_is_no_sample_s_time_out(bucket, tmp_path):
    url = bucket.upload(image_folder(tmp_path, {"a": 2}))
    data = images(url, bucket, on_error="skip", workers=1, timeout=1)
    bucket.fail(kind="hang", times=3)
    assert (as_bytes(data), data.skipped) == (as_bytes(images(tmp_path)), [])


def test_the_sides_of_a_zip_are_fetched_together_and_once(bucket, tmp_path, monkeypatch):
    url = bucket.upload(image_folder(tmp_path, {"a": 6}))
    data = ks.ZipSequence(images(url, bucket), images(tmp_path))
    threads, fetch = [], remote.RemoteStorage._fetch
    monkeypatch.setattr(
        remote.RemoteStorage,
        "_fetch",
        lambda *given: threads.append(threading.current_thread().name) or fetch(*given),
    )
    assert as_bytes(data) == as_bytes(ks.ZipSequence(images(tmp_path), images(tmp_path)))
    assert len(threads) == 6 and "MainThread" not in threads


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(FileNotFoundError, match="bucket or host 'absent'"):
        images("s3://absent/photos", bucket)


def put(bucket, keys):
    """Store a 4x4 image of each level under its key, or an empty object for `None`."""
    for key, level in keys.items():
        content = b"" if level is None else png_of(level)
        bucket.files.call_s3("put_object", Bucket="data", Key=key, Body=content)


@pytest.mark.parametrize("workers", [0, 1])
def test_odd_keys_are_read_as_a_disk_would_name_them(bucket, workers):
    top = uuid.uuid4().hex
    put(bucket, {f"{top}{key}": level for key, level in ODD_KEYS.items()})
    data = images(f"s3://data/{top}", bucket, shuffle=False, workers=workers)
    assert data.class_names == ["a", "b", "c"]
    assert [part.tolist() for part in (data[0][0][:, 0, 0, 0], data[0][1])] == ODD_BATCH


def test_patterns_and_lists_find_odd_keys(bucket):
    top = uuid.uuid4().hex
    put(bucket, {f"{top}{key}": level for key, level in ODD_KEYS.items()})
    for pattern, levels in [("*/*.png", [0, 1, 2, 3, 5]), ("a*/*", [0, 1, 2]), ("**", range(6))]:
        storage = remote.RemoteStorage("s3://data", bucket.options)
        found = map(storage.read, storage.glob(f"s3://data/{top}/{pattern}"))
        assert sorted(found) == sorted(map(png_of, levels)), pattern
    urls = [f"s3://data/{top}/a//1.png", f"s3://data/{top}//b/3.png"]
    data = ks.ImageListSequence(urls, image_size=4, storage_options=bucket.options, **ORDERED)
    assert stacked(data)[:, 0, 0, 0].tolist() == [1, 3]


def test_keys_with_a_leading_slash(bucket):
    top = uuid.uuid4().hex
    put(bucket, {f"/{top}/a/0.png": 1, f"/{top}/b/0.png": 2, f"{top}/c/0.png": 3})
    data = images(f"s3://data//{top}", bucket, shuffle=False)
    assert (data.class_names, stacked(data)[:, 0, 0, 0].tolist()) == (["a", "b"], [1, 2])


def test_keys_that_differ_only_by_a_slash_are_refused(bucket):
    top = uuid.uuid4().hex
    put(bucket, {f"{top}/a/0.png": 1, f"{top}//a/0.png": 2})
    with pytest.raises(ValueError, match="second slash"):
        images(f"s3://data/{top}", bucket)


def test_one_version_of_a_table(bucket):
    s3 = bucket.files.call_s3
    s3("create_bucket", Bucket="versions")
    s3("put_bucket_versioning", Bucket="versions", VersioningConfiguration={"Status": "Enabled"})
    saved = [s3("put_object", Bucket="versions", Key="t.csv", Body=b"a\n%d\n" % n) for n in (1, 2)]
    for number, answer in enumerate(saved, 1):
        url = f"s3://versions/t.csv?versionId={answer['VersionId']}"
        data = ks.TableSequence(url, "a", storage_options=bucket.options, **ORDERED)
        assert stacked(data).tolist() == [number]
