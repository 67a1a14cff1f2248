"""Paths that go through an archive, such as `data.zip/train/cat/0.jpg`."""

import contextlib
import errno
import functools
import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import xxhash

from keras_stream._util.trees import Array
from keras_stream.errors import DataError, ForbiddenError, MissingFileError, located
from keras_stream.storage.archive import Archive
from keras_stream.storage.compression import COMPRESSED_ENDING
from keras_stream.storage.extent import Extent
from keras_stream.storage.local import WILDCARD, Read, Storage
from keras_stream.storage.members import FOLDER, Member

TAR_ENDING = rf"\.(?P<tar>tar({COMPRESSED_ENDING})?|tgz|tbz2?|txz|tzst)"
ARCHIVE_ENDING = re.compile(rf"(\.(zip|7z|rar)|{TAR_ENDING})(?=[/\\]|$)|\.npz(?=[/\\].)", re.I)


class ArchiveStorage(Storage):
    """A storage that shows each archive as a folder, and leaves other paths to the one beneath."""

    def __init__(self, beneath: Storage, encoding: str | None) -> None:
        super().__init__()
        self._beneath, self._encoding = beneath, encoding
        self.separator, self.is_remote = beneath.separator, beneath.is_remote
        self.tars_are_files = False
        """Whether a path that ends in a tar archive means that file."""
        self._archives: dict[str, Archive | None] = {}
        self._extents: dict[str, Extent] = {}

    def _place(self, path: str) -> tuple[Archive | None, str]:
        """The innermost archive that the path goes through, and the name in it."""
        archive, start = None, 0
        for found in ARCHIVE_ENDING.finditer(path):
            if self.tars_are_files and found.end() == len(path) and found["tar"]:
                break
            if (head := path[: found.end()]) not in self._archives:
                self._archives[head] = self._mount(head, archive, _name(head[start:]))
            if inner := self._archives[head]:
                archive, start = inner, found.end()
        return archive, _name(path[start:])

    def _mount(self, path: str, outer: Archive | None, name: str) -> Archive | None:
        if outer is None:
            if not self._is_file_beneath(path):
                return None
            stamp = self._beneath.stamp(path)
            extent = Extent.of_file(self._beneath, path, stamp)
            return Archive(extent, path, self._beneath.identify(path), stamp, self._encoding)
        if (member := outer.find(name)) is None or member.method == FOLDER:
            return None
        identity = self._beneath.identify(path)
        return Archive(outer.in_place(member), path, identity, outer.stamp, self._encoding)

    def _is_file_beneath(self, path: str) -> bool:
        try:
            return self._beneath.is_file(path)
        except ForbiddenError:
            if self._beneath.is_folder(path):  # A policy may allow only what is below it.
                return False
            raise

    def _member(self, archive: Archive, name: str) -> Member:
        if (member := archive.find(name)) is None:
            raise MissingFileError("the file is not in the archive, or is a link to nothing there.")
        if member.method == FOLDER:
            raise DataError("it is a folder, not a regular file.")
        return member

    def holds(self, path: str) -> bool:
        """True if the path leads into an archive."""
        return self._place(path)[0] is not None

    def locate(self, path: str) -> str:
        return self._beneath.locate(path)

    def join(self, folder: str, name: str) -> str:
        if self.is_remote and self.holds(folder):  # This name is no part of a URL.
            return f"{folder.removesuffix('/')}/{name}"
        return self._beneath.join(folder, name)

    def identify(self, path: str) -> str:
        archive, name = self._place(path)
        if archive and name and (real := archive.real_name(name)) != name:
            path = path.rstrip("/\\")[: -len(name)] + real
        return self._beneath.identify(path)

    def is_folder(self, path: str) -> bool:
        return super().is_folder(path) if self.holds(path) else self._beneath.is_folder(path)

    def is_file(self, path: str) -> bool:
        return super().is_file(path) if self.holds(path) else self._beneath.is_file(path)

    def _mode(self, path: str, follow_links: bool = True) -> int:
        archive, name = self._place(path)
        if archive is None:
            if self.is_folder(path):
                return stat.S_IFDIR
            return stat.S_IFREG if self.is_file(path) else 0
        if (member := archive.find(name)) is None:
            return 0
        return stat.S_IFDIR if member.method == FOLDER else stat.S_IFREG

    def has_vanished(self, folder: str) -> bool:
        return not self.holds(folder) and self._beneath.has_vanished(folder)

    def scan(self, folder: str) -> AbstractContextManager[Iterable[Any]]:
        archive, name = self._place(folder)
        if archive is None:
            return self._beneath.scan(folder)
        if (member := archive.find(name)) is None or member.method != FOLDER:
            raise FileNotFoundError(errno.ENOENT, "There is no such folder in the archive", folder)
        return contextlib.nullcontext(archive.entries(member))

    def glob(self, pattern: str) -> list[str]:
        found = ARCHIVE_ENDING.search(pattern)
        if found is None or found.end() == len(pattern):
            return self._beneath.glob(pattern)
        head, rest = pattern[: found.end()], pattern[found.end() :]
        is_pattern = WILDCARD.search(head) and not self._beneath.is_file(head)
        tops = self._beneath.glob(head) if is_pattern else [head]
        if not (tops and all(map(self.holds, tops))):
            return self._beneath.glob(pattern)
        return sorted(path for top in tops for path in self._files_like(glob.escape(top) + rest))

    def _files_like(self, pattern: str) -> Iterator[str]:
        for path in self._matches(pattern):
            archive, name = self._place(os.path.dirname(path))
            member = archive and archive.find(f"{name}/{os.path.basename(path)}".lstrip("/"))
            if member and member.method != FOLDER:
                yield path

    def stamp(self, path: str) -> tuple[int, ...]:
        archive, name = self._place(path)
        if archive is None:
            return self._beneath.stamp(path)
        version = xxhash.xxh3_64_intdigest(ascii(archive.stamp).encode()) >> 1
        return self._member(archive, name).size, version

    def stamped(self, root: str, names: list[bytes]) -> list[bytes | None]:
        if archive := self._place(root)[0]:  # Its members change only when it does.
            version = b"\0%a" % (archive.stamp,)
            return [name + version for name in names]
        if not any(ARCHIVE_ENDING.search(os.fsdecode(name)) for name in names):
            return self._beneath.stamped(root, names)
        archives = [self._place(root + os.fsdecode(name))[0] for name in names]
        return [
            b"%b\0%a" % (name, archive.stamp) if archive else self._beneath.stamped(root, [name])[0]
            for name, archive in zip(names, archives, strict=True)
        ]

    def listed_stamps(self, paths: Iterable[str]) -> Array | None:
        return None if any(self._archives.values()) else self._beneath.listed_stamps(paths)

    def extent(self, path: str) -> Extent:
        """Where the file's bytes lie as they are. A compressed member gets a copy."""
        if path not in self._extents:
            archive, name = self._place(path)
            if archive is None:
                return Extent.of_file(self._beneath, path, self._beneath.stamp(path))
            with located(f"{path!r} cannot be read: ", DataError):
                self._extents[path] = archive.in_place(self._member(archive, name))
        return self._extents[path]

    def keep_to(self, stamps: Mapping[str, tuple[int, ...]]) -> None:
        # An archive is pinned from the start.
        self._beneath.keep_to({path: it for path, it in stamps.items() if not self.holds(path)})

    def pin(self, stamps: Mapping[str, tuple[int, ...]]) -> None:
        self._beneath.pin({path: stamp for path, stamp in stamps.items() if not self.holds(path)})
        for path in filter(self.holds, stamps):
            self.extent(path)

    def check_pinned(self, paths: Iterable[str]) -> None:
        self._beneath.check_pinned(paths)  # Each read from an archive has checked it.

    def open(self, path: str) -> BinaryIO:
        archive, name = self._place(path)
        return archive.open(self._member(archive, name)) if archive else self._beneath.open(path)

    def read(self, path: str) -> bytes:
        archive, name = self._place(path)
        return archive.read(self._member(archive, name)) if archive else self._beneath.read(path)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> list[bytes]:
        wanted = list(ranges)
        if not (self._extents and any(path in self._extents for path, _, _ in wanted)):
            return self._beneath.read_ranges(wanted)
        self.expect(lambda: wanted)
        return [self.extent(path).read(offset, size) for path, offset, size in wanted]

    def map_files(self, paths: Sequence[str]) -> list[Any] | None:
        return None if any(map(self.holds, paths)) else self._beneath.map_files(paths)

    def expect(self, reads: Callable[[], Sequence[Read]]) -> None:
        if not self.is_remote:
            return
        for read in reads():
            archive, name = self._place(read if isinstance(read, str) else read[0])
            if archive is None:
                self._beneath.expect(functools.partial(list, [read]))
            elif not isinstance(read, str):
                self.extent(read[0]).expect([read[1:]])
            elif (member := archive.find(name)) and member.method != FOLDER:
                archive.extent.expect([(member.offset, member.span)])

    def expect_scans(self, folders: Iterable[str]) -> None:
        if not any(self._archives.values()):
            self._beneath.expect_scans(folders)

    def close(self) -> None:
        self._beneath.close()
        archives = (archive.extent for archive in self._archives.values() if archive)
        for extent in (*archives, *self._extents.values()):
            extent.storage.close()


def _name(rest: str) -> str:
    return (rest if os.sep == "/" else rest.replace(os.sep, "/")).strip("/")
