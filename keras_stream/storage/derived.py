"""The one store of what is made from a file and kept in the cache folder: indexes and copies."""

import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from keras_stream._util.checks import in_bytes
from keras_stream._util.files import atomic_file, user_cache_path
from keras_stream._util.progress import progress_bar
from keras_stream.errors import ArgumentError, StorageError
from keras_stream.storage import derived_folders
from keras_stream.storage.derived_folders import short_digest
from keras_stream.storage.extent import Extent
from keras_stream.storage.facts_file import read_facts, write_facts
from keras_stream.storage.local import Storage

LIMIT_VARIABLE = "KERAS_STREAM_COPY_LIMIT"
_CHUNK = 4 << 20

Facts = dict[str, Any]
"""Arrays, and values that are fit for JSON."""


class NoRoomError(StorageError):
    """A copy was not made, since it would pass the limit or the cache folder cannot take it."""


class CopyLimit:
    """The bytes that the copies of one data set may take together.

    That is half of the free disk, unless `KERAS_STREAM_COPY_LIMIT` names a number. `at_most` can
    only lower it.
    """

    def __init__(self, at_most: int | None = None) -> None:
        self._at_most = at_most
        self._sizes: dict[str, int] = {}
        self.used = 0

    def count(self, path: str, size: int) -> None:
        """Note a copy that is in use."""
        self.used += size - self._sizes.get(path, 0)
        self._sizes[path] = size

    def total(self) -> int:
        """The limit, which counts the copies in use as free space."""
        chosen = os.environ.get(LIMIT_VARIABLE)
        if chosen and not chosen.isdecimal():
            raise ArgumentError(f"{LIMIT_VARIABLE} must be a number of bytes. Found {chosen!r}.")
        limit = int(chosen) if chosen else (_free_bytes() + self.used) // 2
        return limit if self._at_most is None else min(limit, self._at_most)

    def room(self) -> int:
        """What is left for more copies."""
        return max(0, self.total() - self.used)

    def explain(self) -> str:
        """The end of a sentence that names the limit, and then how to raise it."""
        return (
            f"the limit of {in_bytes(self.total())} for copies in {user_cache_path()!r}. "
            f"That is half of the free space, unless {LIMIT_VARIABLE} names a number of bytes. "
            "Set that, or set KERAS_STREAM_CACHE to a folder on a larger disk."
        )


def _free_bytes() -> int:
    try:
        return shutil.disk_usage(derived_folders.nearest_existing(user_cache_path())).free
    except OSError:
        return 0


class Copy:
    """A copy that is being written."""

    def __init__(self, file: BinaryIO, name: str, limit: CopyLimit) -> None:
        self._file, self._name, self._limit = file, name, limit
        self._room = limit.room()

    def tell(self) -> int:
        return self._file.tell()

    def reserve(self, size: int) -> None:
        """Raise at once if this many more bytes would pass the limit."""
        if self.tell() + size > self._room:
            raise NoRoomError(
                f"{self._name!r} cannot be read in place, and its copy would pass "
                + self._limit.explain()
            )

    def write(self, content: Any) -> None:
        self.reserve(memoryview(content).nbytes)
        try:
            self._file.write(content)
        except OSError as error:
            raise _not_written(self._name, error) from None

    def take_all(self, stream: BinaryIO, size: int | None = None) -> None:
        """Write the rest of a stream, whose `size` may be known."""
        self.reserve(size or 0)
        with progress_bar("Copying", "B", size) as bar:
            while chunk := stream.read(_CHUNK):
                self.write(chunk)
                bar.update(len(chunk))


def _not_written(name: str, error: OSError) -> NoRoomError:
    return NoRoomError(
        f"{name!r} needs a copy, but {user_cache_path()!r} cannot be written to "
        f"({error.strerror}). Set KERAS_STREAM_CACHE to another folder."
    )


class DerivedFiles:
    """The facts and copies that are kept of one version of a file.

    Each is known by a `what`, which is any value with a stable `repr`.

    Args:
        identity: The file, as `Storage.identify` spells it. For a group of files, the first.
        stamp: Whatever changes when the content does.
        local: Reads the copies. Those that share one also share its limit on open files.
        among: Tells groups of files apart that start with the same one.
        by_folder: True if the data set is the file's folder, as with shards.
        limit: The one that the files of a data set share.
    """

    def __init__(
        self,
        identity: str,
        stamp: object,
        local: Storage | None = None,
        among: object = "",
        *,
        by_folder: bool = False,
        limit: CopyLimit | None = None,
    ) -> None:
        self.limit = limit or CopyLimit()
        self._identity, self._local = identity, local or Storage()
        self._data = os.path.dirname(identity) if by_folder else identity
        self._folder = derived_folders.folder_for(self._data)
        self._stem, self._version = derived_folders.name_stem(identity, among), short_digest(stamp)
        self._is_prepared = False

    def _path(self, what: object, kind: str) -> str:
        return f"{self._folder}{os.sep}{self._stem}.{self._version}.{short_digest(what)}.{kind}"

    def extent(self, what: object) -> Extent | None:
        """The copy, if it is there."""
        path = self._path(what, "copy")
        try:
            size = os.stat(path).st_size
        except OSError:
            return None
        self.limit.count(path, size)
        # Another process may write it again, but under that name only with the same content.
        return Extent.of_file(self._local, path, (size,))

    def made(self, what: object, write: Callable[[Copy], object]) -> Extent:
        """The copy, which `write` makes if it is not there."""
        while (extent := self.extent(what)) is None:
            with self.writing(what) as copy:
                write(copy)
        return extent

    @contextlib.contextmanager
    def writing(self, what: object, durable: bool = True) -> Iterator[Copy]:
        """Write a copy, which appears if the block ends without an error.

        Waiting for the disk can be saved, with `durable=False`, where readers check what they read.
        """
        path = self._path(what, "copy")
        self.limit.count(path, 0)  # It replaces any that is there.
        with contextlib.ExitStack() as stack:
            try:
                self._prepare()
                file = stack.enter_context(atomic_file(path, durable))
            except OSError as error:
                raise _not_written(self._identity, error) from None
            yield Copy(file, self._identity, self.limit)
            try:
                stack.close()
            except OSError as error:
                raise _not_written(self._identity, error) from None

    def discard(self, what: object) -> None:
        """Remove a copy that is of no use."""
        with contextlib.suppress(OSError):
            os.unlink(self._path(what, "copy"))

    def facts(self, what: object, build: Callable[[], Facts]) -> Facts:
        """The facts, which `build` makes if they are not there."""
        if (facts := self.load(what)) is None:
            facts = build()
            self.save(what, facts)
        return facts

    def load(self, what: object) -> Facts | None:
        """The facts, if they are there and whole."""
        with (
            contextlib.suppress(OSError, ValueError),
            open(self._path(what, "facts"), "rb") as file,
        ):
            return read_facts(file)
        return None

    def save(self, what: object, facts: Facts) -> None:
        """Keep the facts, unless the cache folder cannot be written to."""
        with contextlib.suppress(OSError):
            self._prepare()
            with atomic_file(self._path(what, "facts")) as file:
                write_facts(file, facts)

    def _prepare(self) -> None:
        if not (self._is_prepared and os.path.isdir(self._folder)):
            self.prepare_all([self])

    @staticmethod
    def prepare_all(stores: Iterable["DerivedFiles"]) -> None:
        """Get ready to write, which removes outdated files. For many, this lists a folder once."""
        by_folder: dict[str, list[DerivedFiles]] = defaultdict(list)
        for store in stores:
            by_folder[store._folder].append(store)
        for folder, neighbours in by_folder.items():
            versions = {store._stem: store._version for store in neighbours}
            derived_folders.prepare(folder, neighbours[0]._data, versions)
            for store in neighbours:
                store._is_prepared = True
