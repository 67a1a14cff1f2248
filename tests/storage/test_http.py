"""Against HTTP servers on loopback that lack something."""

import http.server
import threading

import numpy as np
import pytest
import soundfile

import keras_stream as ks
from keras_stream.storage import http_ranges, remote
from tests.support.helpers import ORDERED, as_bytes, image_folder, stacked
from tests.support.records import numbered, tf_write


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        faults, file = self.server.faults, self.server.folder / self.path.lstrip("/")
        if "drops" in faults:
            return
        if not file.is_file():
            self.send_error(403 if "hides" in faults else 404)
            return
        body = whole = file.read_bytes()
        is_part = "Range" in self.headers and "no ranges" not in faults
        self.send_response(206 if is_part else 200)
        if is_part:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = whole[first : last + 1]
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(whole)}")
        if "empty head" in faults and self.command == "HEAD":
            self.send_header("Content-Length", "0")
        elif "no length" not in faults:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if "cuts" in faults else body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults = tmp_path, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "faults", [["no length"], ["no ranges"], ["no length", "no ranges"], ["hides"], ["empty head"]]
)
def test_files_and_shards_are_read_or_refused_with_the_cause(server, tmp_path, monkeypatch, faults):
    soundfile.write(tmp_path / "a.flac", np.random.default_rng(0).uniform(-1, 1, 99_000), 8000)
    for name, kind in (("a", ""), ("b", ""), ("c.gz", "GZIP")):
        tf_write(tmp_path / name, numbered(40), kind)
    server.faults = faults

    def shards(root, *names):
        return ks.TFRecordSequence([f"{root}/{name}" for name in names], **ORDERED)

    for make in (
        lambda root: ks.AudioListSequence([f"{root}/a.flac"], **ORDERED),
        lambda root: shards(root, "c.gz"),
    ):
        assert as_bytes(make(server.url)) == as_bytes(make(tmp_path))
    assert as_bytes(shards(server.url, "a", "b")) == as_bytes(shards(tmp_path, "a", "b"))
    if "no ranges" in faults:
        monkeypatch.setattr(http_ranges, "MOST_WHOLE_BYTES", (tmp_path / "a").stat().st_size)
        with pytest.raises(OSError, match="ignores `Range`"):
            shards(server.url, "a", "b")


@pytest.mark.parametrize("fault", ["drops", "cuts"])
@pytest.mark.parametrize("cache", [None, True])
def test_a_dropped_connection_is_never_a_missing_file(server, tmp_path, fault, cache):
    urls = [f"{server.url}/{path.name}" for path in image_folder(tmp_path, {".": 3}).iterdir()]
    data = ks.ImageListSequence(urls, image_size=4, on_error="skip", cache=cache, **ORDERED)
    server.faults = [fault]
    with pytest.raises(OSError, match="failed 6 time"):
        list(data)
    with pytest.raises(OSError, match="failed 6 time"):
        ks.TFRecordSequence(urls[0], on_error="skip", **ORDERED)
    server.faults = []
    assert (len(stacked(data)), data.skipped) == (3, [])


def test_a_wrong_url_is_not_blamed_on_the_host(server, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"server has no file at .*absent\.csv"):
        ks.TableSequence(f"{server.url}/absent.csv")
    (tmp_path / "photos").write_text("<html>Index of /photos</html>")
    with pytest.raises(FileNotFoundError, match="is a web page"):
        ks.ImageFolderSequence(f"{server.url}/photos")
