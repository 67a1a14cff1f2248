"""Turns a URL with a query into a path that ends in the file's name and holds no secret.

`https://host/t.csv?dl=1` becomes `https://host/t.csv?dl=1#/t.csv`. That is the same URL to a
server, and endings, folders and archives work on it as on any path. Paths appear in messages and
in the cache, so a signature stays behind in this module, and the path only says `?signed`.
"""

import hashlib
import re
from urllib.parse import urlsplit

from keras_stream.errors import ArgumentError, Fix

_ON_THE_WEB = re.compile(r"(?:^|::)https?://")
_OF_ONE_VERSION = re.compile(r"(?:versionId|generation)=")  # In a bucket, `?` is else a wildcard.
_SIGNED = "signed"
_HIDDEN = "=***"
_SECRET = re.compile(
    r"[^=]*(?:(?:sig|token|key|secret|password|credential)[^=]*|auth|jwt|pwd)=(?!\*\*\*)",
    re.IGNORECASE,
)
# For each way to sign, the parameters that show it, and all that only grant access.
_SIGNINGS = [
    ({"x-amz-signature"}, r"x-amz-.*"),
    ({"x-goog-signature"}, r"x-goog-.*"),
    ({"sig", "sv"}, r"sig|s[vtepris]|srt|sip|spr|sdd|ses|sk.*|s[au]oid|scid"),
    ({"signature", "expires"}, r"signature|expires|key-pair-id|keyname|\w+access(key)?id|x-amz-.*"),
    ({"signature", "policy"}, r"signature|policy|key-pair-id"),
]
# The name of a program says nothing about what it sends, but its query may.
_ENDING = re.compile(r"\.(?!(?:php|aspx?|ashx|jsp|cgi|do|pl|py)$)[^./]+$", re.IGNORECASE)

signed_queries: dict[str, str] = {}
"""The true query of each URL whose secrets were taken out."""


def as_named(url: str, archive_ending: re.Pattern[str]) -> str:
    """The path for a URL. One that has no query, or is such a path already, stays as it is."""
    place, _, query = url.partition("?")
    query, _, name = query.partition("#")
    is_web = _ON_THE_WEB.search(place)
    if not (query and (is_web or ("://" in place and _OF_ONE_VERSION.match(query)))):
        return url
    start = len(place) - len(place.rpartition("://")[2].partition("/")[2])
    if not name.startswith("/"):
        archive = archive_ending.search(place, start)
        end = archive.end() if archive else len(place)
        has_ending = archive or _ENDING.search(place, start)
        name = place[place.rindex("/", 0, end) :] if has_ending else ""
        place = place[:end]
    if (shown := _without_secrets(query)) != query:
        signed_queries[f"{place}?{shown}"] = query
    return f"{place}?{shown}#{name}".removesuffix("#")


def _without_secrets(query: str) -> str:
    parameters = query.split("&")
    names = [parameter.partition("=")[0].lower() for parameter in parameters]
    for marks, granting in _SIGNINGS:
        if marks <= set(names):  # A renewed signature leads to the same file, and the same path.
            named = zip(names, parameters, strict=True)
            parameters = [_SIGNED, *(it for name, it in named if not re.fullmatch(granting, name))]
            break
    return "&".join(map(_hidden, parameters))


def _hidden(parameter: str) -> str:
    """Any other secret may also choose the file, so a digest stands for it."""
    if not _SECRET.match(parameter):
        return parameter
    name, _, value = parameter.partition("=")
    return name + _HIDDEN + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:24]


def without_repeated_name(path: str, archive_ending: re.Pattern[str]) -> str:
    """The path as the user spelled it, where the name after `#` only repeats the file's own."""
    url, _, name = path.rpartition("#")
    is_repeated = "?" in url and name.startswith("/") and url.partition("?")[0].endswith(name)
    return url if is_repeated and not archive_ending.search(url) else path


def as_folder(path: str) -> str:
    """The path without a last slash, and such that names can be appended."""
    if "?" in path and "#" not in path and _ON_THE_WEB.search(path):
        place = path.partition("?")[0]
        path += "#/" + place.rpartition("://")[2].partition("/")[2].rpartition("/")[2]
    return path.removesuffix("/")


def address_of(path: str) -> str:
    """What the server is asked for."""
    place, _, query = path.partition("?")
    is_web = _ON_THE_WEB.search(place)
    if not (query and (is_web or _OF_ONE_VERSION.match(query))):
        return path
    query, has_name, name = query.partition("#")
    query, wanted = signed_queries.get(f"{place}?{query}", query), place
    if has_name and name[:1] in ("/", ""):
        scheme, _, rest = place.rpartition("://")
        wanted = f"{scheme}://{rest.rpartition('/')[0] or rest}{name}"
    return f"{wanted}?{query}" if is_web or wanted == place else wanted


def check_no_credentials(url: str) -> None:
    """Refuse a URL with a secret still in it, since paths appear in messages and cache keys."""
    if "://" not in url:
        return
    parts = urlsplit(url)
    if ":" in parts.netloc.rpartition("@")[0] or any(map(_SECRET.match, parts.query.split("&"))):
        raise ArgumentError(
            f"A {parts.scheme}:// path has a password or signature in it. Take it out of the path.",
            Fix("storage_options", purpose="with the credentials, unless the environment has them"),
        )
