"""A cheaper way to GET from S3: a plain connection fetches a signed URL.

The client's own request path costs more CPU than decoding a photo. Whatever goes wrong here,
the caller asks again through the client, which knows redirects, retries and error codes.
"""

import hashlib
import hmac
import http.client
import os
import ssl
import threading
import time
import urllib.request
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

_VALID_SECONDS = 900
_USED_SECONDS = 240  # The client renews temporary credentials at least 10 minutes early.
_PROBE_KEY = "probe"
_SIGNATURE = "&X-Amz-Signature="


class BucketSigner:
    """Raises `ValueError` unless it arrives at the client's own signature."""

    def __init__(self, file_system: Any, bucket: str) -> None:
        self.expires = time.time() + _USED_SECONDS
        url = urlsplit(file_system.sign(f"{bucket}/{_PROBE_KEY}", expiration=_VALID_SECONDS))
        self.scheme, self.host = url.scheme, url.netloc
        self._folder = url.path.removesuffix(_PROBE_KEY)
        self._query = "&".join(sorted(url.query.partition(_SIGNATURE)[0].split("&")))
        if not self._query:  # Anonymous access.
            return
        fields = parse_qs(self._query)
        scope = fields["X-Amz-Credential"][0].split("/")[-4:]
        self._key = f"AWS4{_secret_of(file_system)}".encode()
        for part in scope:
            self._key = hmac.digest(self._key, part.encode(), "sha256")
        self._heading = f"AWS4-HMAC-SHA256\n{fields['X-Amz-Date'][0]}\n{'/'.join(scope)}\n"
        if self._signature(url.path) != url.query.partition(_SIGNATURE)[2]:
            raise ValueError("the client signs in another way")

    def target(self, key: str) -> str:
        """The path and query that GET the key."""
        path = self._folder + quote(key)
        return f"{path}?{self._query}{_SIGNATURE}{self._signature(path)}" if self._query else path

    def _signature(self, path: str) -> str:
        request = f"GET\n{path}\n{self._query}\nhost:{self.host}\n\nhost\nUNSIGNED-PAYLOAD"
        text = self._heading + hashlib.sha256(request.encode()).hexdigest()
        return hmac.digest(self._key, text.encode(), "sha256").hex()


def _secret_of(file_system: Any) -> str:
    from fsspec.asyn import sync

    async def from_session() -> str:
        credentials = await file_system.session.get_credentials()
        return str((await credentials.get_frozen_credentials()).secret_key)

    return str(file_system.secret or sync(file_system.loop, from_session))


# With any other option, the request needs headers or settings that only the client knows.
_PLAIN_OPTIONS = {
    "": {
        *("anon", "key", "secret", "token", "profile"),
        *("endpoint_url", "client_kwargs", "config_kwargs"),
    },
    "client_kwargs": {"region_name", "endpoint_url"},
    "config_kwargs": {"retries", "max_pool_connections"},
}
_GIVE_UP_AFTER = 100


def can_sign(options: dict[str, Any]) -> bool:
    plain = all(
        (options.get(group, {}) if group else options).keys() <= names
        for group, names in _PLAIN_OPTIONS.items()
    )
    proxied = urllib.request.getproxies().keys() & {"http", "https", "all"}
    return plain and not proxied


class Answer(NamedTuple):
    """The bytes of an object or range, and the version that they are from."""

    content: bytes
    etag: str | None


class SignedReads:
    """Keeps a connection for each thread and host, and a signer for each bucket."""

    def __init__(self, file_system: Any, seconds: float) -> None:
        self._file_system = file_system
        self._seconds = seconds
        self._local = threading.local()
        self._signers: dict[str, BucketSigner] = {}
        self._renewing = threading.Lock()
        self._failures_in_a_row = 0
        self._tls: ssl.SSLContext | None = None

    def get(self, path: str, span: tuple[int, int] | None, most: int) -> Answer | None:
        """The object, or the (offset, size) of it; `None` if the client must be asked."""
        if self._failures_in_a_row >= _GIVE_UP_AFTER:
            return None
        try:
            answer = self._get(path, span, most)
        except Exception:
            answer = None
        self._failures_in_a_row = self._failures_in_a_row + 1 if answer is None else 0
        if answer is None:
            for connection in vars(self._local).values():
                connection.close()  # It opens again by itself.
        return answer

    def _get(self, path: str, span: tuple[int, int] | None, most: int) -> Answer | None:
        bucket, key, version = self._file_system.split_path(path)
        if version:
            return None
        signer, connections = self._signer(bucket), vars(self._local)
        if signer.host not in connections:
            connections[signer.host] = self._connect(signer.scheme, signer.host)
        headers = {"Range": f"bytes={span[0]}-{span[0] + span[1] - 1}"} if span else {}
        connections[signer.host].request("GET", signer.target(key), headers=headers)
        response = connections[signer.host].getresponse()
        size = response.length
        if response.status != (206 if span else 200) or size is None or size > most:
            return None
        answer = Answer(response.read(), response.getheader("ETag"))  # Raises if it is cut short.
        return answer if span is None or len(answer.content) == span[1] else None

    def _signer(self, bucket: str) -> BucketSigner:
        with self._renewing:
            if bucket not in self._signers or self._signers[bucket].expires < time.time():
                self._signers[bucket] = BucketSigner(self._file_system, bucket)
            return self._signers[bucket]

    def _connect(self, scheme: str, host: str) -> http.client.HTTPConnection:
        if scheme == "http":
            return http.client.HTTPConnection(host, timeout=self._seconds)
        self._tls = self._tls or ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
        return http.client.HTTPSConnection(host, timeout=self._seconds, context=self._tls)
