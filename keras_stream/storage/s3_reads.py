"""A cheaper way to GET from S3: obstore, with the endpoint and credentials of the s3fs client.

The client's own request path costs more CPU than decoding a photo. Whatever goes wrong here,
the caller asks again through the client, which knows redirects, retries and error codes.
"""

import datetime
import importlib.util
import threading
import time
import urllib.request
from typing import Any

from keras_stream.storage.versions import Answer, version_of

_USED_SECONDS = 240  # The client renews temporary credentials at least 10 minutes early.
_GIVE_UP_AFTER = 100
# With any other option, the request needs headers or settings that only the client knows.
_PLAIN_GROUPS = {
    "client_kwargs": {"region_name", "endpoint_url"},
    "config_kwargs": {"retries", "max_pool_connections"},
}
_PLAIN_OPTIONS = {"anon", "key", "secret", "token", "profile", "endpoint_url", *_PLAIN_GROUPS}


def suits(options: dict[str, Any]) -> bool:
    """True if obstore is installed, and can make the same requests as the client."""
    plain = options.keys() <= _PLAIN_OPTIONS and all(
        set(options.get(group) or ()) <= names for group, names in _PLAIN_GROUPS.items()
    )
    proxied = urllib.request.getproxies().keys() & {"http", "https", "all"}
    return plain and not proxied and importlib.util.find_spec("obstore") is not None


def range_through_client(
    file_system: Any, path: str, span: tuple[int, int], **limit: Any
) -> Answer:
    """The (offset, size) of an object with its version, which s3fs's own reads drop."""
    from fsspec.asyn import sync

    bucket, key, version = file_system.split_path(path)
    asked = {"Bucket": bucket, "Key": key, "Range": f"bytes={span[0]}-{sum(span) - 1}"}
    asked |= file_system.req_kw | ({"VersionId": version} if version else {})
    found = file_system.call_s3("get_object", **asked, **limit)

    async def read() -> Any:
        try:
            return await found["Body"].read()
        finally:
            found["Body"].close()

    return Answer(sync(file_system.loop, read, **limit), version_of(found.get("ETag", "")))


class S3Reads:
    """Reads from S3 through obstore, with a store for each bucket."""

    def __init__(self, file_system: Any, seconds: float) -> None:
        self._file_system, self._seconds = file_system, seconds
        self._stores: dict[str, tuple[float, Any]] = {}
        self._renewing = threading.Lock()
        self._failures_in_a_row = 0

    def get(self, path: str, span: tuple[int, int] | None, most: int) -> Answer | None:
        """The object, or the (offset, size) of it; `None` if the client must be asked."""
        bucket, key, version = self._file_system.split_path(path)
        # obstore takes only tidy keys. S3 Express needs the client's sessions.
        is_odd = not {"", ".", ".."}.isdisjoint(key.split("/"))
        unusual = version or is_odd or bucket.endswith("--x-s3") or ":" in bucket
        if unusual or self._failures_in_a_row >= _GIVE_UP_AFTER:
            return None
        answer = None
        try:
            options = {"range": (span[0], span[0] + span[1])} if span else None
            result = self._store(bucket).get(key, options=options)
            size = result.range[1] - result.range[0]
            if size <= most and (not span or size == span[1]):
                named = version_of(result.meta["e_tag"] or "")
                answer = Answer(result.bytes().to_bytes(), named)  # Raises if it is cut short.
        except Exception:
            answer = None
        self._failures_in_a_row = self._failures_in_a_row + 1 if answer is None else 0
        return answer

    def _store(self, bucket: str) -> Any:
        with self._renewing:
            if bucket not in self._stores or self._stores[bucket][0] < time.monotonic():
                self._stores[bucket] = time.monotonic() + _USED_SECONDS, self._open(bucket)
            return self._stores[bucket][1]

    def _open(self, bucket: str) -> Any:
        from obstore.store import S3Store

        client = self._file_system.s3.meta
        config = {"endpoint": client.endpoint_url, "region": client.region_name or "us-east-1"}
        return S3Store(
            bucket,
            config=config | {"skip_signature": bool(self._file_system.anon)},  # type: ignore[arg-type]
            # Always given, so that obstore never looks for credentials by itself.
            credential_provider=self._credentials().copy,
            client_options={
                "allow_http": True,
                "timeout": datetime.timedelta(seconds=self._seconds),
            },
            retry_config={"max_retries": 0},
        )

    def _credentials(self) -> Any:
        from fsspec.asyn import sync

        client = self._file_system

        async def from_session() -> Any:
            return await (await client.session.get_credentials()).get_frozen_credentials()

        given = client.key or "", client.secret or "", client.token
        key, secret, token = (
            given if client.secret or client.anon else sync(client.loop, from_session)[:3]
        )
        return {
            "access_key_id": key,
            "secret_access_key": secret,
            "token": token,
            "expires_at": None,
        }
