"""Access to files. Every source goes through this, so that each works on object storage too."""

import contextlib
import dataclasses
import errno
import fnmatch
import functools
import io
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple

from keras_stream._util.machine import usable_memory
from keras_stream._util.mapping import map_to_read
from keras_stream._util.open_files import CheckedFile, Kept, Limit, OpenFile
from keras_stream._util.trees import Array
from keras_stream.errors import (
    DataError,
    ForbiddenError,
    MissingFileError,
    StorageError,
    blames_sample,
)

# Larger files are refused rather than read whole into every worker.
MAX_FILE_BYTES = 2**31 - 2**16
_OPEN_FILES, _MAPS = Limit(64), Limit(4096)
_MOST_MAPPED_AT_ONCE = 64
# Without O_NONBLOCK, opening a named pipe with an image's name would hang.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
MAX_DEPTH = 100
MAX_NAMES_OF_A_FOLDER = 1000
WILDCARD = re.compile(r"[*?\[]")
Read = str | tuple[str, int, int]
"""A whole file, or the (path, offset, size) of a part."""


def _explained(error: OSError) -> Exception:
    if error.errno in _LEADS_NOWHERE:
        return MissingFileError("the file does not exist, or is a link to nothing.")
    return DataError("it is not a regular file.") if error.errno == errno.ENXIO else error


def _open(path: str) -> int:
    try:
        return os.open(path, _OPEN_FLAGS)
    except OSError as error:
        raise _explained(error) from None


class unless_outage:
    """Passes over what is wrong with one file or name, but not over a failing disk or mount.

    A generator would do, but from Python 3.12 it leaves the error in a cycle with the callers'
    frames. Their sources would then hold on to their copies until the next garbage collection.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, StorageError) or not isinstance(error, OSError | ValueError):
            return False
        if not blames_sample(error):
            raise StorageError(
                f"Could not read {self._path!r}: {error}. Check the disk or mount."
            ) from error
        return True


def is_subfolder(entry: Any) -> bool:
    """True if an entry of `Storage.scan` is a folder. Its `is_dir` raises for a looping link."""
    try:
        return bool(entry.is_dir())
    except OSError:
        with unless_outage(entry.path):
            raise
    return False


class Entry(NamedTuple):
    """A name in a folder that is not on a local disk, with the methods of `os.DirEntry`."""

    name: str
    folder: bool
    link: bool = False

    def is_dir(self) -> bool:
        return self.folder

    def is_symlink(self) -> bool:
        return self.link


@dataclasses.dataclass
class SortedEntries:
    """The entries of a folder, from a storage that already has its files and folders apart."""

    files: list[str]
    folders: list[Entry]

    def __iter__(self) -> Iterator[Entry]:
        yield from self.folders
        yield from (Entry(name, False) for name in self.files)


class Storage:
    """The local file system."""

    separator = os.sep
    is_remote = False
    lists_folders = True

    def __init__(self) -> None:
        # Relative paths keep their meaning if the program changes directory later.
        self._start = ""
        with contextlib.suppress(FileNotFoundError):  # Absolute paths need no current folder.
            self._start = os.path.join(os.getcwd(), "")
        self._pinned: dict[str, tuple[int, ...]] = {}
        self._open_files: Kept[OpenFile] = Kept()
        self._maps: Kept[tuple[tuple[int, int], memoryview]] = Kept()

    def locate(self, path: str) -> str:
        return path if path[:1] == "/" or os.path.isabs(path) else self._start + path

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def identify(self, path: str) -> str:
        """One spelling for each place."""
        if not (self._start or os.path.isabs(path)):
            raise MissingFileError(
                f"{path!r} is relative to the current folder, which is gone. Give its full path."
            )
        return os.path.realpath(self.locate(path))

    def is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(self._mode(path))

    def is_file(self, path: str) -> bool:
        return stat.S_ISREG(self._mode(path))

    def has_optional(self, path: str) -> bool:
        """True if a file is there that need not be. A server's refusal counts as absence."""
        with contextlib.suppress(ForbiddenError):
            return self.is_file(path)
        return False

    def _mode(self, path: str, follow_links: bool = True) -> int:
        with unless_outage(path):
            return os.stat(self.locate(path), follow_symlinks=follow_links).st_mode
        return 0

    def has_vanished(self, folder: str) -> bool:
        """True if a folder that held files is gone, empty or unreadable, as a lost mount is."""
        with unless_outage(folder), self.scan(folder) as entries:
            return not any(True for _ in entries)
        return True

    def scan(self, folder: str) -> AbstractContextManager[Iterable[Any]]:
        """The entries of a folder, each with `name` and `is_symlink()`; see `is_subfolder`."""
        return os.scandir(self.locate(folder))

    def names_in(self, folder: str) -> list[str]:
        with self.scan(folder) as entries:
            return sorted(entry.name for entry in entries)

    def glob(self, pattern: str) -> list[str]:
        return sorted(path for path in self._matches(pattern) if not self.is_folder(path))

    def _matches(self, pattern: str) -> Iterator[str]:
        # The `glob` module takes a folder that it fails to list for an empty one.
        folder, name = os.path.split(pattern)
        varies = WILDCARD.search(folder) and folder != pattern and not self.is_folder(folder)
        parents = self._matches(folder) if varies else [folder]
        for parent in parents:
            if name == "**" and self.is_folder(parent):
                yield from self._below(parent, Counter())
            elif WILDCARD.search(name):
                yield from self._children(parent, name)
            elif self._mode(path := os.path.join(parent, name), follow_links=False):
                yield path

    def _children(self, folder: str, pattern: str) -> list[str]:
        with unless_outage(folder):
            names = fnmatch.filter(self.names_in(folder), pattern)
            if not pattern.startswith("."):
                names = [name for name in names if not name.startswith(".")]
            return [os.path.join(folder, name) for name in names]
        return []

    def _below(self, path: str, visits: Counter[str], above: tuple[str, ...] = ()) -> Iterator[str]:
        if not self.is_folder(path):
            yield path
        elif (real := self.identify(path)) not in above:  # A link to a folder above never ends.
            visits[real] += 1
            if len(above) > MAX_DEPTH or visits[real] > MAX_NAMES_OF_A_FOLDER:
                raise DataError(
                    f"{path[:200]!r} is past the limit of {MAX_DEPTH} folders within each other, "
                    f"or of {MAX_NAMES_OF_A_FOLDER:,} links to one folder."
                )
            yield path
            for child in self._children(path, "*"):
                yield from self._below(child, visits, (*above, real))

    def stamp(self, path: str) -> tuple[int, ...]:
        """The size, then whatever else changes when the content does."""
        try:
            status = os.stat(self.locate(path))
        except OSError as error:
            raise _explained(error) from None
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
                with unless_outage(root + os.fsdecode(name)):
                    raise
                found.append(None)
            else:
                found.append(
                    b"%b\0%d %d %d" % (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                )
        return found

    def keep_to(self, stamps: Mapping[str, tuple[int, ...]]) -> None:
        """Have `open` read only the version with this `stamp` or size. A file keeps its first."""
        for path, stamp in stamps.items():
            if path not in self._pinned:
                inode = (os.stat(self.locate(path)).st_ino,) if stamp[1:] else ()
                self._pinned[path] = (*stamp, *inode)

    def pin(self, stamps: Mapping[str, tuple[int, ...]]) -> None:
        """As `keep_to`, for files that are read by ranges and then given to `check_pinned`."""
        self.keep_to(stamps)

    def check_pinned(self, paths: Iterable[str]) -> None:
        """Raise unless what was read from these files until now is from the pinned versions."""
        for path in paths:
            if path in self._pinned:
                file = self._open_files.get(path)
                try:
                    status = os.stat(file.descriptor if file else self.locate(path))
                except (FileNotFoundError, NotADirectoryError, PermissionError):
                    raise replaced(path) from None
                self._check_version(path, status)

    def _check_version(self, path: str, status: os.stat_result) -> None:
        pinned = self._pinned.get(path, ())
        if (status.st_size, status.st_mtime_ns)[: len(pinned)] != pinned[:2]:
            raise replaced(path)
        # `chmod` moves the change time, and mounted buckets renumber their inodes.
        if pinned[2:] and status.st_ctime_ns != pinned[2] and status.st_ino != pinned[3]:
            raise replaced(path)

    def listed_stamps(self, paths: Iterable[str]) -> Array | None:
        """A stamp for each file from the listing, where asking for one would cost a request."""
        return None

    def open(self, path: str) -> BinaryIO:
        kind = CheckedFile if path in self._pinned else io.FileIO
        # Opened by name, because some readers look at `file.name`.
        file = kind(self.locate(path), opener=lambda *_: self._descriptor(path))
        if isinstance(file, CheckedFile):
            file.check = functools.partial(self._check_version, path)
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise DataError("it is not a regular file.")
        return io.BufferedReader(file)

    def _descriptor(self, path: str) -> int:
        try:
            return _open(self.locate(path))
        except MissingFileError as error:
            raise replaced(path) if path in self._pinned else error from None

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

    def map_files(self, paths: Sequence[str]) -> list[Any] | None:
        """Map a few files, which saves a system call per read; `None` if it cannot be.

        Their slices are bytes. A mapped file that shrinks kills the process, so this is for
        worker processes only.
        """
        with contextlib.suppress(OSError, ValueError):
            if len(paths) <= _MOST_MAPPED_AT_ONCE:
                return [self._map(path)[1].obj for path in paths]
        return None

    def mapped(self, path: str) -> memoryview | None:
        """A map of the file as it is now, or `None` if there can be none of the pinned version."""
        try:
            status, kept = os.stat(self.locate(path)), self._maps.get(path)
            if kept is None or kept[0] != (status.st_size, status.st_mtime_ns):
                kept = self._maps.keep(path, self._map(path), _MAPS)
        except (OSError, ValueError):
            return None
        return kept[1]

    def _map(self, path: str) -> tuple[tuple[int, int], memoryview]:
        file = OpenFile(self._descriptor(path))
        self._check_version(path, status := os.fstat(file.descriptor))
        # Reading ahead warms a cold file a hundred times sooner, but is wasted if it cannot stay.
        memory = map_to_read(file.descriptor, status.st_size, status.st_size <= usable_memory() / 4)
        return (status.st_size, status.st_mtime_ns), memory

    def expect(self, reads: Callable[[], Sequence[Read]]) -> None:
        """Announce files or ranges that will be read soon."""

    def expect_scans(self, folders: Iterable[str]) -> None:
        """Announce folders that will be listed soon."""

    def close(self) -> None:
        self._open_files.clear()
        self._maps.clear()

    def _keep_open(self, path: str) -> OpenFile:
        return self._open_files.keep(path, OpenFile(self._descriptor(path)), _OPEN_FILES)


def nearest_stamp(path: str) -> tuple[int, ...]:
    """The stamp of a file or, if it is missing, of the folder that its removal changed."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return nearest_stamp(os.path.dirname(path))
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps_below(folder: str) -> dict[str, tuple[int, ...]]:
    """The stamps of a folder and of all that is in it."""
    stamps = {folder: nearest_stamp(folder)}
    with unless_outage(folder), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir(follow_symlinks=False):
                stamps.update(stamps_below(entry.path))
            else:
                stamps[entry.path] = nearest_stamp(entry.path)
    return stamps


def replaced(path: str) -> StorageError:
    """The error for a file that is no longer the version that was pinned."""
    return StorageError(
        f"{path!r} was replaced or removed after it was indexed. Make the sequence again."
    )


def check_file_size(size: int) -> int:
    if size > MAX_FILE_BYTES:
        raise DataError(f"the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}.")
    return size
