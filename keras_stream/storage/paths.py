"""Millions of paths in a few arrays, which the workers share instead of copying."""

import contextlib
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, TypeVar

import numpy as np
import xxhash

from keras_stream._util.digest import digest_of
from keras_stream._util.signatures import blocks_to_compare
from keras_stream._util.trees import Array, spread
from keras_stream.errors import BAD_FILE, ForbiddenError, MissingFileError, StorageError
from keras_stream.storage.local import Storage

_FILES_LOOKED_INTO = 256
_WITNESSES = 16
_END_BYTES = 1 << 16
_T = TypeVar("_T")


class StringTable:
    """A list of file names as one block of bytes."""

    def __init__(self, runs: Iterable[Sequence[str]]) -> None:
        block = bytearray()
        for run in runs:
            if run:
                block += os.fsencode("\0".join(run) + "\0")
        self._bytes = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(self._bytes == 0) + 1
        self._starts = np.concatenate([[0], ends]).astype(np.min_scalar_type(len(block)))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def raw(self, index: int) -> bytes:
        return self._bytes[self._starts.item(index) : self._starts.item(index + 1) - 1].tobytes()

    def take(self, indices: Array) -> list[bytes]:
        block, stops = self._bytes.data, self._starts[indices + 1] - 1
        return [
            bytes(block[a:b])
            for a, b in zip(self._starts[indices].tolist(), stops.tolist(), strict=True)
        ]


class PathTable:
    """Paths spelled as `root + folder + name`, where `root` is what the user typed."""

    def __init__(
        self, storage: Storage, root: str, runs: Iterable[tuple[str, Sequence[str]]]
    ) -> None:
        folders: list[str] = []
        counts: list[int] = []

        def names() -> Iterator[Sequence[str]]:
            for folder, run in runs:
                folders.append(folder)
                counts.append(len(run))
                yield run

        self.storage = storage
        self.root = root
        self.given_as_list = False
        self.unused_classes: Array | None = None
        """The class of each file, where labels were given that `label_mode=None` leaves out."""
        self._names = StringTable(names())
        self._folders = StringTable([folders])
        self._folder_of = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        self._listed_stamps = storage.listed_stamps(self[index] for index in range(len(self)))

    @classmethod
    def from_list(cls, storage: Storage, paths: Sequence[str]) -> "PathTable":
        """A table of these paths, in their order and spelling, with their common folder as root."""
        root = common_folder(paths)
        chunks = (paths[start : start + 65536] for start in range(0, len(paths), 65536))
        runs = (("", [path[len(root) :] for path in chunk]) for chunk in chunks)
        table = cls(storage, root, runs)
        table.given_as_list = True
        return table

    def __len__(self) -> int:
        return len(self._names)

    def relative(self, index: int) -> bytes:
        return self._folders.raw(self._folder_of.item(index)) + self._names.raw(index)

    def __getitem__(self, index: int) -> str:
        return self.root + os.fsdecode(self.relative(index))

    def read(self, index: int) -> bytes:
        return self.access(self.storage.read, self[index])

    def open(self, index: int) -> BinaryIO:
        return self.access(self.storage.open, self[index])

    def access(self, action: Callable[[str], _T], path: str) -> _T:
        """Run an action on a file, and tell a failure of that file from one of the storage."""
        try:
            return action(path)
        except (FileNotFoundError, PermissionError):
            if not self.storage.has_vanished(self.root):
                raise
            raise StorageError(
                f"{path!r} cannot be opened, and its data folder {self.root or '.'!r} is now gone, "
                "empty or unreadable. Check that the disk or mount is still there."
            ) from None
        except ForbiddenError:
            # The credentials are good as long as they open other files.
            others = map(self.__getitem__, self.spread(_WITNESSES))
            if self.storage.lists_folders or not any(map(self.storage.has_optional, others)):
                raise
        raise MissingFileError("the file does not exist, or may not be read (403).")

    def expect(self, indices: Array) -> None:
        self.storage.expect(lambda: [self[index] for index in indices.tolist()])

    def versions(self, indices: Array) -> list[bytes | None]:
        """Each file's name with something that changes when its content does; `None` if gone."""
        names = self._relatives(indices)
        if self._listed_stamps is not None:
            return [
                b"%b\0%d" % pair
                for pair in zip(names, self._listed_stamps[indices].tolist(), strict=True)
            ]
        return self.storage.stamped(self.root, names)

    def spelled(self, indices: Array) -> list[str]:
        """The paths at these indices, far sooner than one by one."""
        if not len(indices):
            return []
        names = os.fsdecode(b"\0".join(self._relatives(indices))).split("\0")
        return [self.root + name for name in names]

    def all(self) -> list[str]:
        return self.spelled(np.arange(len(self)))

    def _relatives(self, indices: Array) -> list[bytes]:
        folders = self._folders.take(self._folder_of[indices])
        return list(map(operator.add, folders, self._names.take(indices)))

    def signature(self) -> object:
        """A digest of every file's size, and both ends of some. Times would not survive a copy."""
        if self._listed_stamps is not None:
            return digest_of(np.sort(self._listed_stamps))
        return files_signature(self.storage, sorted(self.all()))

    def content_signature(self) -> str | None:
        """A digest of what the files hold, for those that hold labels."""
        return content_signature(self.storage, sorted(self.all()))

    def top_folders(self) -> Array:
        """For each file, the folder that it is in or below, right under the root."""
        folders = map(os.fsdecode, self._folders.take(np.arange(len(self._folders))))
        tops = [folder.partition(self.storage.separator)[0] for folder in folders]
        return np.asarray(np.array(tops)[self._folder_of])

    def identities(self, indices: Array) -> Iterator[bytes]:
        separator = os.fsencode(os.sep)
        return (self.relative(index).replace(separator, b"/") for index in map(int, indices))

    def spread(self, count: int) -> list[int]:
        """A fixed, evenly spaced sample of at most `count` indices."""
        return list(spread(len(self), count).tolist())


def common_folder(paths: Sequence[str]) -> str:
    """What all paths start with, up to its last separator."""
    common = os.path.commonprefix([min(paths), max(paths)])  # noqa: RUF071 (cut below)
    return common[: max(common.rfind("/"), common.rfind(os.sep)) + 1]


def files_signature(storage: Storage, paths: Sequence[str]) -> str:
    state = xxhash.xxh3_128()
    every = 1 + len(paths) // _FILES_LOOKED_INTO
    for number, path in enumerate(paths):
        with contextlib.suppress(*BAD_FILE, ForbiddenError):
            stamp = storage.stamp(path)
            state.update(b"%a" % (stamp if storage.is_remote else stamp[:1],))
            if not (number % every or storage.is_remote):
                with storage.open(path) as file:
                    state.update(file.read(_END_BYTES))
                    file.seek(max(0, stamp[0] - _END_BYTES))
                    state.update(file.read())
    return str(state.hexdigest())


def content_signature(storage: Storage, paths: Sequence[str]) -> str | None:
    """A digest of what files with labels hold. A server's stamps already tell of any change."""
    if storage.is_remote:
        return None
    state, sizes = xxhash.xxh3_128(), [0] * len(paths)
    for number, path in enumerate(paths):
        with contextlib.suppress(*BAD_FILE, ForbiddenError):
            sizes[number] = storage.stamp(path)[0]
    for number, blocks in itertools.groupby(blocks_to_compare(sizes), operator.itemgetter(0)):
        with contextlib.suppress(*BAD_FILE, ForbiddenError), storage.open(paths[number]) as file:
            for _, offset, size in blocks:
                file.seek(offset)
                state.update(file.read(size))
    return str(state.hexdigest())
