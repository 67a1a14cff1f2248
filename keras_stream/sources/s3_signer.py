"""Signs S3 URLs for many keys after the pattern of one that the client has signed.

The client takes 350 microseconds a URL. It still chooses the endpoint, region and credentials.
"""

import hashlib
import hmac
import time
from typing import Any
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
