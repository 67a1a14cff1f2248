"""Access to files. Every source goes through this, so that each works on object storage too."""

import contextlib
import glob
import mmap
import os
import re
import stat
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, MissingFileError, StorageError

# Larger files are refused rather than read whole into every worker.
MAX_FILE_BYTES = 2**31 - 2**16
_MAX_OPEN_FILES = 64
# Without O_NONBLOCK, opening a named pipe with an image's name would hang.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def _open(path: str) -> int:
    try:
        return os.open(path, _OPEN_FLAGS)
    except FileNotFoundError:
        raise MissingFileError("the file does not exist, or is a link to nothing.") from None


class _OpenFile:
    """Closes when its last user lets go, so eviction cannot pull it from under another thread."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = _open(path)
        self._lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self.descriptor, size, offset)
        with self._lock:
            os.lseek(self.descriptor, offset, os.SEEK_SET)
            return os.read(self.descriptor, size)

    def map(self) -> memoryview:
        memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_RANDOM"):
            memory.madvise(mmap.MADV_RANDOM)
        return memoryview(memory)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class Storage:
    """The local file system."""

    separator = os.sep
    is_remote = False
    lists_folders = True

    def __init__(self) -> None:
        # Relative paths keep their meaning if the program changes directory later.
        self._start = os.path.join(os.getcwd(), "")
        self._pinned: dict[str, tuple[int, ...]] = {}
        self._open_files: dict[str, _OpenFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open_files": {}}

    def locate(self, path: str) -> str:
        return path if path[:1] == "/" or os.path.isabs(path) else self._start + path

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def identify(self, path: str) -> str:
        """One spelling for each place."""
        return os.path.realpath(self.locate(path))

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(self.locate(path))

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self.locate(path))

    def scan(self, folder: str) -> AbstractContextManager[Iterable[Any]]:
        """The entries of a folder, each with `name`, `is_dir()` and `is_symlink()`."""
        return os.scandir(self.locate(folder))

    def names_in(self, folder: str) -> list[str]:
        with self.scan(folder) as entries:
            return sorted(entry.name for entry in entries)

    def glob(self, pattern: str) -> list[str]:
        found = glob.iglob(pattern, root_dir=self._start, recursive=True)
        return sorted(path for path in found if not self.is_folder(path))

    def stamp(self, path: str) -> tuple[int, ...]:
        """The size, then whatever else changes when the content does."""
        status = os.stat(self.locate(path))
        # Copying tools restore the modification time; nothing can restore the change time.
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def stamped(self, root: str, names: list[bytes]) -> list[bytes | None]:
        """Each name with its file's `stamp`, in bulk; `None` where a change could not be seen."""
        start = os.fsencode(self.locate(root))
        found: list[bytes | None] = []
        for name in names:
            try:
                status = os.stat(name if name[:1] == b"/" else start + name)
            except OSError:
                found.append(None)
            else:
                found.append(
                    b"%b\0%d %d %d" % (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                )
        return found

    def pin(self, paths: Iterable[str]) -> None:
        """Have `read_ranges` and `map_files` refuse these files once they are replaced."""
        for path in paths:
            status = os.stat(self.locate(path))
            self._pinned[path] = (status.st_size, status.st_ino)

    def listed_stamps(self, paths: Iterable[str]) -> Array | None:
        """A stamp for each file from the listing, where asking for one would cost a request."""
        return None

    def open(self, path: str) -> BinaryIO:
        # Opened by name, because some readers look at `file.name`.
        file = open(self.locate(path), "rb", opener=lambda name, _: _open(name))  # noqa: SIM115
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise DataError("it is not a regular file.")
        return file

    def read(self, path: str) -> bytes:
        descriptor = _open(self.locate(path))
        try:
            size = check_file_size(os.fstat(descriptor).st_size)
            data = os.read(descriptor, size)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> list[bytes]:
        """Read each (path, offset, size). A bounded number of files stays open."""
        files = self._open_files
        return [
            (files.get(path) or self._keep_open(path)).read(at, size) for path, at, size in ranges
        ]

    def map_files(self, paths: Sequence[str]) -> list[memoryview] | None:
        """Map a few files, which saves a system call and a copy per read; `None` if it cannot be.

        A mapped file that shrinks kills the process, so this is for worker processes only.
        """
        with contextlib.suppress(OSError, ValueError):
            if len(paths) <= _MAX_OPEN_FILES:
                return [self._open_pinned(path).map() for path in paths]
        return None

    def expect(self, reads: Callable[[], Sequence[str | tuple[str, int, int]]]) -> None:
        """Announce files or ranges that will be read soon."""

    def expect_scans(self, folders: Iterable[str]) -> None:
        """Announce folders that will be listed soon."""

    def close(self) -> None:
        self._open_files.clear()

    def _keep_open(self, path: str) -> _OpenFile:
        if len(self._open_files) >= _MAX_OPEN_FILES:
            self._open_files.pop(next(iter(self._open_files.copy()), ""), None)
        file = self._open_files[path] = self._open_pinned(path)
        return file

    def _open_pinned(self, path: str) -> _OpenFile:
        if path not in self._pinned:
            return _OpenFile(self.locate(path))
        with contextlib.suppress(MissingFileError):
            file = _OpenFile(self.locate(path))
            status = os.fstat(file.descriptor)
            if (status.st_size, status.st_ino) == self._pinned[path]:
                return file
        raise replaced(path)


def replaced(path: str) -> StorageError:
    return StorageError(
        f"{path!r} was replaced or removed after it was indexed. Make the sequence again."
    )


def check_file_size(size: int) -> int:
    if size > MAX_FILE_BYTES:
        raise DataError(f"the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}.")
    return size


def check_no_credentials(url: str) -> None:
    """Paths appear in messages, results and cache keys, so they must hold no secret."""
    if "://" not in url:
        return
    parts = urlsplit(url)
    if ":" in parts.netloc.rpartition("@")[0] or re.search(
        r"(sig|token|key)[^=]*=", parts.query, re.I
    ):
        raise ArgumentError(
            f"A {parts.scheme}:// path has a password or signature in it. "
            "Pass credentials in `storage_options` or the environment instead."
        )


def storage_for(path: str, storage_options: dict[str, Any] | None = None) -> Storage:
    if "://" not in path:
        return Storage()
    from keras_stream.storage.remote import RemoteStorage

    return RemoteStorage(path, storage_options or {})
