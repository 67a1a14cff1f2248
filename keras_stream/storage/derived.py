"""The one store of what is made from a file and kept in the cache folder: indexes and copies.

Whatever is stored here belongs to one version of its files, is whole or counts as absent, and stays
for as long as any process has its `Extent`.
"""

import contextlib
import errno
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from keras_stream._util.checks import in_bytes
from keras_stream._util.files import ABOUT_FILE, user_cache_path
from keras_stream._util.holds import Hold, in_turn
from keras_stream._util.leftovers import nearest_existing, note_use
from keras_stream._util.progress import progress_bar
from keras_stream.errors import ArgumentError, StorageError
from keras_stream.storage import derived_folders
from keras_stream.storage.derived_folders import short_digest
from keras_stream.storage.extent import Extent
from keras_stream.storage.facts_file import read_facts, write_facts
from keras_stream.storage.local import Storage

LIMIT_VARIABLE = "KERAS_STREAM_COPY_LIMIT"
_CHUNK = 4 << 20
_SEAL_BYTES = 16
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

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
        return shutil.disk_usage(nearest_existing(user_cache_path())).free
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

    def take_all(self, stream: BinaryIO) -> None:
        """Write the rest of a stream."""
        with progress_bar("Copying", "B") as bar:
            while chunk := stream.read(_CHUNK):
                self.write(chunk)
                bar.update(len(chunk))


def _not_written(name: str, error: OSError) -> NoRoomError:
    fix = "Set KERAS_STREAM_CACHE to another folder."
    if error.errno in _FULL:
        fix = (
            "Free some space there, as `keras-stream cache clear` does, or set KERAS_STREAM_CACHE "
            "to a folder on a larger disk."
        )
    return NoRoomError(
        f"{name!r} needs a copy, but {user_cache_path()!r} cannot be written to "
        f"({error.strerror}). {fix}"
    )


def _seal(size: int) -> bytes:
    """What follows the content of a copy, so that one which was cut or extended is known."""
    return b"%016x" % size


def stamp_of_copy(copy: Extent) -> tuple[int]:
    """What a copy is pinned by. Another process may write it again, with the same content."""
    return (copy.size + _SEAL_BYTES,)


def _sealed_size(path: str) -> int | None:
    """The size of a copy's content, if it is there and whole."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        size = file.seek(-_SEAL_BYTES, os.SEEK_END)
        if file.read(_SEAL_BYTES) == _seal(size):
            return size
    return None


class DerivedFiles:
    """The facts and copies that are kept of one version of a file.

    Each is known by a `what`, which is any value with a stable `repr`.

    Args:
        identity: The file, as `Storage.identify` spells it.
        stamp: Whatever changes when the content does.
        local: Reads the copies.
        by_folder: True if the data set is the file's folder, as with shards.
        limit: The one that the files of a data set share.
    """

    def __init__(
        self,
        identity: str,
        stamp: object,
        local: Storage | None = None,
        *,
        by_folder: bool = False,
        limit: CopyLimit | None = None,
    ) -> None:
        self.limit = limit or CopyLimit()
        self._identity, self._local = identity, local or Storage()
        self._data = os.path.dirname(identity) if by_folder else identity
        self._folder = derived_folders.folder_for(self._data)
        self._edition = derived_folders.edition_of(identity, "", stamp)
        self._sources: Sequence[str] = ()
        self._is_prepared = False
        self._sources_seen: dict[str, set[str]] | None = None

    @classmethod
    def of_group(
        cls,
        stamps: Sequence[tuple[str, object]],
        among: object = "",
        by_folder: bool = False,
        choice: object = "",
    ) -> "DerivedFiles":
        """Those of some files as a whole. They supersede those of the group before it grew.

        Args:
            stamps: The identity and stamp of each file, in their order.
            among: How the files were named, where that bears on what is made of them.
            by_folder: True if the data set is the folder even where it has only one file.
            choice: Whatever else makes another version of the same files.
        """
        sources = [identity for identity, _ in stamps]
        store = cls(sources[0], None, by_folder=by_folder or len(sources) > 1)
        store._edition = derived_folders.edition_of(sources[0], among or sources, (stamps, choice))
        store._sources = sources
        return store

    @property
    def edition(self) -> str:
        """A name for this version of these files."""
        return self._edition

    def _name(self, what: object, kind: str) -> str:
        return f"{self._edition}.{short_digest(what)}.{kind}"

    def _path(self, what: object, kind: str) -> str:
        return f"{self._folder}{os.sep}{self._name(what, kind)}"

    def extent(self, what: object) -> Extent | None:
        """The copy, if it is there and whole. No process removes it while the extent lives."""
        path = self._path(what, "copy")
        if not os.path.exists(path):
            return None
        hold = derived_folders.hold(self._folder, self._edition)
        if (size := _sealed_size(path)) is None:
            return None
        self.limit.count(path, size)
        extent = Extent(self._local, path, 0, size, hold)
        self._local.pin({path: stamp_of_copy(extent)})
        return extent

    def made(self, what: object, write: Callable[[Copy], object]) -> Extent:
        """The copy, which `write` makes unless it is there and whole."""
        while (extent := self.extent(what)) is None:
            with self.writing(what) as copy:
                write(copy)
        return extent

    def made_once(self, what: object, write: Callable[[Copy], object]) -> Extent:
        """As `made`, but of all threads and processes that want the copy, only one writes it."""
        if (extent := self.extent(what)) is not None:
            return extent
        with self.turn(what):
            return self.made(what, write)

    def turn(self, what: object) -> contextlib.AbstractContextManager[None]:
        """A block that one thread of one process is in at a time, so that work is done once."""
        with contextlib.suppress(OSError):  # Writing will tell.
            os.makedirs(os.path.dirname(self._folder), exist_ok=True)
        return in_turn(self._folder, self._name(what, "turn"))

    @contextlib.contextmanager
    def writing(self, what: object, durable: bool = True) -> Iterator[Copy]:
        """Write a copy, which appears if the block ends without an error.

        Waiting for the disk can be saved, with `durable=False`, where readers check what they read.
        """
        path = self._path(what, "copy")
        self.limit.count(path, 0)  # It replaces any that is there.
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(self._new_file(what, "copy", durable))
            except OSError as error:
                raise _not_written(self._identity, error) from None
            yield Copy(file, self._identity, self.limit)
            try:
                file.write(_seal(file.tell()))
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
            note_use(f"{self._folder}{os.sep}{ABOUT_FILE}")
            return read_facts(file)
        return None

    def save(self, what: object, facts: Facts) -> None:
        """Keep the facts, unless the cache folder cannot be written to."""
        with contextlib.suppress(OSError), self._new_file(what, "facts") as file:
            write_facts(file, facts)

    @contextlib.contextmanager
    def _new_file(self, what: object, kind: str, durable: bool = False) -> Iterator[BinaryIO]:
        folder = self._folder
        with _hold_folder(folder), derived_folders.hold(folder, self._edition):
            is_ready = self._is_prepared or self._supersedes_nothing()
            if not (is_ready and os.path.exists(os.path.join(folder, ABOUT_FILE))):
                self.prepare_all([self])
            if self._sources:
                derived_folders.write_sources(folder, self._edition, self._sources)
            with derived_folders.new_file(folder, self._name(what, kind), durable) as file:
                yield file

    def _supersedes_nothing(self) -> bool:
        """True if an earlier listing of the folder had nothing that was made from this file."""
        if (seen := self._sources_seen) is None:
            return False
        source, is_listed = self._edition.partition(".")[0], self._folder in seen
        if not is_listed:
            names = os.listdir(self._folder) if os.path.isdir(self._folder) else []
            seen[self._folder] = {name.lstrip(".").partition(".")[0] for name in names}
        is_new = source not in seen[self._folder]
        seen[self._folder].add(source)
        return is_listed and is_new

    @staticmethod
    def prepare_all(stores: Iterable["DerivedFiles"]) -> None:
        """Get ready to write, which removes outdated files. For many, this lists a folder once."""
        by_folder: dict[str, list[DerivedFiles]] = defaultdict(list)
        for store in stores:
            by_folder[store._folder].append(store)
        for folder, neighbours in by_folder.items():
            editions = {store._edition: store._sources for store in neighbours}
            with _hold_folder(folder):
                derived_folders.prepare(folder, neighbours[0]._data, editions)
            for store in neighbours:
                store._is_prepared = True


class DerivedOfEach:
    """The stores of the many files of one data set, which are written one by one.

    They share a limit, and list each of their folders once rather than for each file.
    """

    def __init__(self) -> None:
        self._limit = CopyLimit()
        self._sources_seen: dict[str, set[str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DerivedOfEach, ()

    def of(self, storage: Storage, path: str) -> DerivedFiles:
        """That of a file as it is now."""
        identity, stamp = storage.identify(path), storage.stamp(path)
        store = DerivedFiles(identity, stamp, by_folder=True, limit=self._limit)
        store._sources_seen = self._sources_seen
        return store


def _hold_folder(folder: str) -> Hold:
    os.makedirs(os.path.dirname(folder), exist_ok=True)  # The lock file lies there.
    return Hold(folder)
