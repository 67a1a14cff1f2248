"""A server on loopback that plays a web site, the Hugging Face Hub and Google's storage."""

import contextlib
import gzip
import hashlib
import http.server
import io
import json
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

from PIL import Image

# The level of the image under each key of a bucket; `None` is an empty object that marks a folder.
ODD_KEYS = {
    "": None,
    "/": None,
    "/a": None,
    "/a/": None,
    "/b_$folder$": None,
    "/a/0.png": 0,
    "/a//1.png": 1,
    "//a/2.png": 2,
    "//b/3.png": 3,
    "//b//deep/4.png": 4,
    "/c///5.png": 5,
}
ODD_BATCH = [[0, 1, 2, 3, 4, 5], [0, 0, 0, 1, 1, 2]]


def png_of(level):
    Image.new("RGB", (4, 4), (level,) * 3).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, with the ways that `server.habits` names."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        if server.refusals:
            self.answer(*server.refusals.pop(0))
        elif server.query is not None and url.query != server.query:
            self.answer(403)
        elif path.startswith("/api/datasets/me/set"):
            self.answer(200, body=json.dumps(self.of_hub(path)).encode())
        elif "/storage/v1/b/data" in path:
            self.as_google(path.partition("/b/data")[2], query)
        else:
            name = path.removeprefix("/datasets/me/set/resolve/main")[1:]
            self.send_file(server.files.get(query.get("file", name)))

    def of_hub(self, path):
        listed = [
            {"type": "file", "path": name, "size": len(content), "oid": _hash(content)}
            for name, content in self.server.files.items()
        ]
        return listed if "/tree/" in path else {"id": "me/set"}

    def as_google(self, path, query):
        files, name = self.server.files, path.removeprefix("/o/")
        is_file = path.startswith("/o/") and name in files
        if "get only" in self.server.habits and not is_file:
            self.answer(403, body=b'{"error": {"code": 403, "message": "no access"}}')
        elif query.get("alt") == "media" and is_file:
            generation = self.of_object(name)["generation"]
            is_there = query.get("generation", generation) == generation
            self.send_file(files[name] if is_there else None)
        elif is_file:
            self.answer(200, body=json.dumps(self.of_object(name)).encode())
        elif path in ("/o", "/o/"):
            prefix, items, folders = query.get("prefix", ""), [], set()
            for key in sorted(key for key in files if key.startswith(prefix)):
                head, slash, _ = key[len(prefix) :].partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.of_object(key))
            self.answer(200, body=json.dumps({"items": items, "prefixes": [*folders]}).encode())
        else:
            self.answer(404)

    def of_object(self, name):
        content = self.server.files[name]
        facts = {"bucket": "data", "name": name, "generation": str(int(_hash(content)[:8], 16))}
        if "stores gzip" in self.server.habits:
            content, facts["contentEncoding"] = gzip.compress(content), "gzip"
        return facts | {"size": str(len(content))}

    def send_file(self, content):
        habits = self.server.habits
        if content is None:
            self.answer(404)
            return
        headers = {} if "no version" in habits else {"ETag": f'"{_hash(content)}"'}
        may_compress = "compresses" in habits and "gzip" in self.headers.get("Accept-Encoding", "")
        if may_compress or "stores gzip" in habits:
            content, headers["Content-Encoding"] = gzip.compress(content, mtime=0), "gzip"
        elif "declares gzip" in habits:
            headers["Content-Encoding"] = "gzip"
        if "Range" not in self.headers or "no ranges" in habits:
            self.answer(200, headers, content)
            return
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        first -= first % 512 if "rounds ranges" in habits else 0
        last = min(last, len(content) - 1, first + 4095 if "short ranges" in habits else last)
        if first > last:
            self.answer(416, {"Content-Range": f"bytes */{len(content)}"})
        else:
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            self.answer(206, headers, content[first : last + 1])

    def answer(self, status, headers=(), body=b""):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.sent += len(body)
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def running():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.files, server.habits, server.refusals = {}, [], []
        server.query, server.sent = None, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
