"""Asks an HTTP server whether it serves parts of a file, which fsspec takes for granted."""

from typing import Any

from keras_stream.errors import StorageError


def ranged_size(file_system: Any, url: str, **limit: Any) -> int | None:
    """The file's size as told with its first byte; `None` if the server sends all of it."""
    from fsspec.asyn import sync

    async def ask() -> int | None:
        session, settings = await file_system.set_session(), dict(file_system.kwargs)
        settings["headers"] = {**settings.get("headers", {}), "Range": "bytes=0-0"}
        async with session.get(file_system.encode_url(url), **settings) as answer:
            if answer.status == 404:
                raise FileNotFoundError(url)
            if answer.status == 416:  # Only an empty file has no first byte.
                return 0
            answer.raise_for_status()
            size = answer.headers.get("Content-Range", "").rpartition("/")[2]
            return int(size) if answer.status == 206 and size.isdecimal() else None

    size: int | None = sync(file_system.loop, ask, **limit)
    return size


def ranges_ignored(url: str) -> StorageError:
    return StorageError(
        f"The server of {url!r} ignores `Range` and always sends the whole file, so its records "
        "cannot be read one by one. Download the file, or serve it from elsewhere."
    )
