"""Reads from a web server through fsspec's session.

fsspec itself takes for granted that a range is answered as it was asked, and drops the version
that each answer names.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

from keras_stream.errors import StorageError
from keras_stream.storage.local import check_file_size
from keras_stream.storage.versions import Answer, Facts, version_of

_CONTENT_RANGE = re.compile(r"bytes[ =]([0-9]+)-[0-9]+/([0-9]+|\*)", re.IGNORECASE)
_CODINGS = {"gzip", "deflate", "br", "zstd"}
_KNOWS_NO_RANGE = (400, 405, 416, 501)
MOST_WHOLE_BYTES = 256 << 20
"""What one process keeps of files that come only whole but are read in parts."""


def describe(file_system: Any, url: str, **limit: Any) -> Facts:
    """Ask for the first byte. Unlike HEAD, that tells of ranges, and a signed URL allows it."""

    async def ask() -> Facts:
        async with await _get(file_system, url, "0-0") as answer:
            if answer.status not in _KNOWS_NO_RANGE:
                return _facts_of(answer, url)
        async with await _get(file_system, url) as answer:  # An empty file has no first byte.
            return _facts_of(answer, url)

    facts: Facts = _run(file_system, ask, **limit)
    return facts


def download(file_system: Any, url: str, span: tuple[int, int] | None, **limit: Any) -> Answer:
    """The file, or the (offset, size) of it."""

    async def whole() -> Answer:
        # A gzip file that is declared as gzip is meant as it is stored.
        async with await _get(file_system, url, decodes=not _is_named_gzip(url)) as answer:
            facts = _facts_of(answer, url)
            content = await _body(answer)
            return Answer(content, facts.version, len(content))

    async def part(offset: int, size: int) -> Answer:
        async with await _get(file_system, url, f"{offset}-{offset + size - 1}") as answer:
            facts = _facts_of(answer, url)
            if facts.size is None or (facts.only_whole and facts.size > MOST_WHOLE_BYTES):
                raise ranges_ignored(url.partition("?")[0])
            # Some caches send a whole file that they do not hold yet, or round a range.
            first = 0 if facts.only_whole else int(_range_of(answer)[1])
            if first > offset:
                raise OSError(f"asked for byte {offset:,} and got byte {first:,}")
            content = (await _body(answer))[offset - first :][:size]
        if 0 < len(content) < min(size, facts.size - offset):  # A server may send less at a time.
            rest = await part(offset + len(content), size - len(content))
            if (rest.version, rest.file_size) != (facts.version, facts.size):
                return rest
            content += rest.content
        return Answer(content, facts.version, facts.size)

    found: Answer = _run(file_system, part if span else whole, *span or (), **limit)
    return found


def _run(file_system: Any, ask: Callable[..., Awaitable[Any]], *given: int, **limit: Any) -> Any:
    from fsspec.asyn import sync

    return sync(file_system.loop, ask, *given, **limit)


async def _get(file_system: Any, url: str, span: str = "", decodes: bool = False) -> Any:
    session, settings = await file_system.set_session(), dict(file_system.kwargs)
    # A range counts the bytes as they are sent, so they must be the file's own.
    own = {"Accept-Encoding": "identity", **({"Range": f"bytes={span}"} if span else {})}
    given = dict(settings.get("headers") or {})
    others = {name: value for name, value in given.items() if name.title() not in own}
    settings.update(headers=others | own, auto_decompress=decodes)
    address = file_system.encode_url(url)
    if "?" in url:  # A signature is of the exact spelling, which the client would tidy.
        address = type(address)(quote(url, safe="%/:?#[]@!$&'()*+,;=~"), encoded=True)
    return await session.get(address, **settings)


def _facts_of(answer: Any, url: str) -> Facts:
    answer.raise_for_status()
    if answer.status not in (200, 203, 206):
        raise OSError(f"the server answered {answer.status} in place of the file")
    headers = answer.headers
    version = version_of(headers.get("ETag") or headers.get("Last-Modified") or "")
    coding = headers.get("Content-Encoding", "").lower()
    if coding in _CODINGS and not (coding == "gzip" and _is_named_gzip(url)):
        return Facts(None, version, only_whole=True)
    if answer.status != 206:
        return Facts(answer.content_length, version, only_whole=True)
    size = _range_of(answer)[2]
    return Facts(None, version, only_whole=True) if size == "*" else Facts(int(size), version)


def _range_of(answer: Any) -> re.Match[str]:
    if not (found := _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))):
        raise OSError("the server sent a part without saying which")
    return found


def _is_named_gzip(url: str) -> bool:
    return url.partition("?")[0].lower().endswith((".gz", ".tgz"))


async def _body(answer: Any) -> bytes:
    check_file_size(answer.content_length or 0)
    parts, size = [], 0
    async for part in answer.content.iter_any():
        parts.append(part)
        size = check_file_size(size + len(part))
    return b"".join(parts)


def ranges_ignored(url: str) -> StorageError:
    return StorageError(
        f"The server of {url!r} ignores `Range` or always compresses, so its records cannot be "
        f"read one by one. Such files are kept in memory, up to {MOST_WHOLE_BYTES >> 20} MiB in "
        "all, and these are larger. Download them, or serve them from elsewhere."
    )
