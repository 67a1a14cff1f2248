"""Where indexes and caches go, and how a file there appears whole or not at all."""

import contextlib
import functools
import hashlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

SAMPLES_PREFIX = ".keras_stream-"
ABOUT_FILE, DATA_FILE = "about.json", "samples.bin"
INDEX_FILES = ("index.sqlite", "index.sqlite-journal")
OWNER_ONLY = 0o600
USER = os.getuid() if hasattr(os, "getuid") else 0


def user_cache_folder() -> Path:
    """The folder for copies, and for sample caches that name no other."""
    return Path(user_cache_path())


def user_cache_path() -> str:
    """The same as text, which is far quicker where it is needed for each of many files."""
    if chosen := os.environ.get("KERAS_STREAM_CACHE"):
        return os.path.abspath(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or base
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    return os.path.join(os.path.expanduser(base), "keras_stream")


def fingerprint(*parts: object) -> str:
    """A file name for values whose `repr` is stable."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def make_private_folder(path: str | Path) -> None:
    """Make a folder that only its owner can enter. Those above it may be shared."""
    os.makedirs(path, 0o700, exist_ok=True)


@contextlib.contextmanager
def atomic_file(
    path: str | Path, durable: bool = False, private: bool = False
) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, with `durable` even after a power cut."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.{secrets.token_hex(4)}.partial")
    opener = functools.partial(os.open, mode=OWNER_ONLY if private else 0o666)
    try:
        with open(temporary, "wb", opener=opener) as file:
            try:
                yield file
            except BaseException:
                with contextlib.suppress(OSError):  # On a full disk, it would hide the first error.
                    file.close()
                raise
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
