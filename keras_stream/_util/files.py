"""Where indexes and caches go, and how a file there appears whole or not at all."""

import contextlib
import hashlib
import os
import re
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Until a file has been left alone this long, another process may be writing it.
ABANDONED_SECONDS = 600
INDEX_FOLDER = "tfrecord-index"
SHARD_FILE = re.compile(
    r"\.?(?P<stem>[0-9a-f]{24})\.(index|[0-9a-f]{24}\.inflated)(\.[0-9a-f]{8}\.partial)?"
)
SAMPLES_PREFIX = ".keras_stream-"
ABOUT_FILE, DATA_FILE = "about.json", "samples.bin"
COPIES_PREFIX = "copies-"
COPY_FILE = re.compile(r"\.?[0-9a-f]{24}\.[0-9a-f]{24}(\.[0-9a-f]{8}\.partial)?|about\.json")
INDEX_FILES = ("index.sqlite", "index.sqlite-wal", "index.sqlite-shm", "index.sqlite-journal")


def user_cache_folder() -> Path:
    if chosen := os.environ.get("KERAS_STREAM_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or base
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    return Path(os.path.expanduser(base), "keras_stream")


def fingerprint(*parts: object) -> str:
    """A file name for values whose `repr` is stable."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


@contextlib.contextmanager
def atomic_file(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """With `durable`, the content is on disk before the name is, so a power cut is safe too."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
