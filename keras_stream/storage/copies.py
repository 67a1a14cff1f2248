"""What is made once from a file and kept in the user's cache folder: indexes and plain copies."""

import contextlib
import functools
import json
import os
import platform
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.checks import in_bytes
from keras_stream._util.files import (
    ABANDONED_SECONDS,
    ABOUT_FILE,
    COPIES_PREFIX,
    COPY_FILE,
    atomic_file,
    fingerprint,
    user_cache_folder,
)
from keras_stream._util.progress import progress_bar
from keras_stream.errors import ArgumentError, StorageError
from keras_stream.storage.extent import Extent
from keras_stream.storage.local import Storage

# It rises when anything here is stored differently, so that all of it is made anew.
_VERSION = 1
_LIMIT_VARIABLE = "KERAS_STREAM_COPY_LIMIT"
_CHUNK = 4 << 20

Facts = dict[str, Any]
"""Arrays, and values that are fit for JSON."""


class Copy:
    """A copy that is being written. It may take half of the disk's free space."""

    def __init__(self, file: BinaryIO, name: str, folder: Path) -> None:
        self._file, self._name, self._folder = file, name, folder
        chosen = os.environ.get(_LIMIT_VARIABLE)
        if chosen and not chosen.isdecimal():
            raise ArgumentError(f"{_LIMIT_VARIABLE} must be a number of bytes. Found {chosen!r}.")
        self._limit = int(chosen) if chosen else shutil.disk_usage(folder).free // 2

    def tell(self) -> int:
        return self._file.tell()

    def reserve(self, size: int) -> None:
        if self.tell() + size > self._limit:
            raise StorageError(
                f"{self._name!r} cannot be read in place, and its copy would take more than the "
                f"limit of {in_bytes(self._limit)} in {str(self._folder)!r}. That is half of the "
                f"free space, unless {_LIMIT_VARIABLE} names a number of bytes. Set that, or set "
                "KERAS_STREAM_CACHE to a folder on a larger disk."
            )

    def write(self, content: Any) -> None:
        self.reserve(memoryview(content).nbytes)
        self._file.write(content)

    def take_all(self, stream: Any, size: int | None = None) -> None:
        self.reserve(size or 0)
        with progress_bar("Copying", "B", size) as bar:
            while chunk := stream.read(_CHUNK):
                self.write(chunk)
                bar.update(len(chunk))


class Copies:
    """All that is kept of one version of a file. No name in it comes from the file."""

    def __init__(
        self, identity: str, stamp: object, local: Storage | None = None, among: object = ""
    ) -> None:
        """Copies that are read through one `local` storage share its limit on open files.

        `among` tells sets of files apart that start with the same one.
        """
        self._identity, self._version = identity, fingerprint(_VERSION, stamp)
        self._local = local or Storage()
        self._folder = user_cache_folder() / f"{COPIES_PREFIX}{fingerprint(identity, among)}"

    def _path(self, what: object) -> Path:
        return self._folder / f"{self._version}.{fingerprint(what)}"

    def extent(self, what: object) -> Extent | None:
        with contextlib.suppress(OSError):
            # Another process may write it again, but under that name only with the same content.
            path = self._path(what)
            return Extent.of_file(self._local, str(path), (path.stat().st_size,))
        return None

    def made(self, what: object, write: Callable[[Copy], object]) -> Extent:
        while (extent := self.extent(what)) is None:
            with self.writing(what) as copy:
                write(copy)
        return extent

    @contextlib.contextmanager
    def writing(self, what: object) -> Iterator[Copy]:
        with contextlib.ExitStack() as stack:
            try:
                self._prepare()
                file = stack.enter_context(atomic_file(self._path(what), durable=True))
            except OSError as error:
                raise StorageError(
                    f"{self._identity!r} needs a copy, but {str(self._folder.parent)!r} cannot be "
                    f"written to ({error.strerror}). Set KERAS_STREAM_CACHE to another folder."
                ) from None
            yield Copy(file, self._identity, self._folder.parent)

    def facts(self, what: object, build: Callable[[], Facts]) -> Facts:
        """Without a cache folder, they are just not kept."""
        if (facts := self.load(what)) is None:
            self.save(what, facts := build())
        return facts

    def load(self, what: object) -> Facts | None:
        with (
            contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            self._path(what).open("rb") as file,
            np.load(file) as stored,
        ):
            facts = dict(stored)
            return {**json.loads(facts.pop("plain").tobytes()), **facts}
        return None

    def save(self, what: object, facts: Facts) -> None:
        arrays: Any = {name: it for name, it in facts.items() if isinstance(it, np.ndarray)}
        plain = json.dumps({name: it for name, it in facts.items() if name not in arrays})
        with contextlib.suppress(OSError):
            self._prepare()
            with atomic_file(self._path(what)) as file:
                np.savez(file, plain=np.frombuffer(plain.encode(), np.uint8), **arrays)

    def _prepare(self) -> None:
        _remove_dead(self._folder.parent)
        self._folder.mkdir(parents=True, exist_ok=True)
        about = self._folder / ABOUT_FILE
        marker = self._folder / f"{self._version}.{self._version}"
        if not marker.exists():
            for file in self._folder.iterdir():
                if COPY_FILE.fullmatch(file.name) and self._version not in file.name:
                    file.unlink(missing_ok=True)
            holders = (Path(self._identity), *Path(self._identity).parents)
            held = next((str(it) for it in holders if it.is_absolute() and it.is_file()), None)
            facts = {"data": self._identity, "file": held, "host": platform.node()}
            about.write_text(json.dumps(facts))
            marker.touch()


@functools.cache
def _remove_dead(root: Path) -> None:
    """Once a run: what belongs to files that were deleted, and what killed writers left."""
    for folder in root.glob(f"{COPIES_PREFIX}*"):
        with contextlib.suppress(OSError, ValueError, KeyError):  # Whatever is in doubt stays.
            about = json.loads((folder / ABOUT_FILE).read_bytes())
            is_ours = about["file"] and about["host"] == platform.node()
            # Where the folder is gone too, a disk may only be unmounted.
            is_dead = is_ours and os.path.basename(about["file"]) not in os.listdir(
                os.path.dirname(about["file"])
            )
            for file in filter(lambda it: COPY_FILE.fullmatch(it.name), list(folder.iterdir())):
                age = time.time() - file.stat().st_mtime
                if is_dead or (file.suffix == ".partial" and age > ABANDONED_SECONDS):
                    file.unlink()
            if is_dead:
                folder.rmdir()
