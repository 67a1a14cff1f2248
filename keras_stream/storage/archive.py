"""One zip or tar archive: an index of a few bytes a member, and reads by offset."""

import contextlib
import functools
import io
import posixpath
import weakref
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import xxhash
from isal import isal_zlib

from keras_stream._util.checks import counted, in_bytes, some_of
from keras_stream._util.progress import progress_bar
from keras_stream.errors import DataError, warn
from keras_stream.storage import members
from keras_stream.storage.compression import decompressed
from keras_stream.storage.derived import Copy, DerivedFiles, Facts
from keras_stream.storage.extent import Extent
from keras_stream.storage.local import Entry, SortedEntries, check_file_size
from keras_stream.storage.members import FOLDER, LOCAL_HEADER, PLAIN, STORED, Member
from keras_stream.storage.range_file import RangeFile
from keras_stream.storage.reached import MAX_NAME_BYTES
from keras_stream.storage.tar_headers import is_tar

MAX_INFLATED_BYTES = 1 << 30
_LARGEST_OPENED_WHOLE = 64 << 20
_COLUMNS = ("method", "offset", "span", "stored", "size", "crc")
_LZMA_BYTES_AT_ONCE = 1024
_CHUNK = 4 << 20
_FOLDER = Member("", FOLDER)


def _hash(name: str) -> int:
    return int(xxhash.xxh3_64_intdigest(name.encode(errors="surrogateescape")))


class _Index(dict[str, Any]):
    """A dict that can be referred to weakly, so that sequences of one archive share it."""


_open_indexes: weakref.WeakValueDictionary[object, _Index] = weakref.WeakValueDictionary()


class Archive:
    """An open zip or tar archive.

    Members are found by the hash of their name. Each folder has its names as one block.
    """

    def __init__(
        self, extent: Extent, name: str, identity: str, stamp: object, encoding: str | None
    ) -> None:
        self.stamp, self._name = stamp, name
        self._copies = DerivedFiles(identity, stamp)
        self.extent = members.uncompressed(extent, name, self._copies)
        key = identity, stamp, encoding
        if (index := _open_indexes.get(key)) is None:
            built = self._copies.facts(("index", 2, encoding), lambda: self._build(encoding))
            index = _open_indexes[key] = _Index(built)
        self._index, self._columns = index, [index[column] for column in _COLUMNS]
        if guessed := index["guessed"]:
            warn(
                f"{name!r} has names in an old code page that it does not name. They are read as "
                f"cp437, such as {guessed[0]!r}. If that is wrong, pass "
                '`storage_options={"metadata_encoding": "gbk"}` or the like.'
            )
        if twice := index["twice"]:
            warn(
                f"{name!r} holds {counted(len(twice), 'name')} more than once: {some_of(twice)}. "
                "The last of each is read, as it would be after unpacking."
            )

    def _build(self, encoding: str | None) -> Facts:
        guessed: list[str] = []
        if is_tar(self.extent.read(0, 512)):
            file = members.scanning(self.extent)
            listed: Iterable[Member] = members.tar_members(file, self.extent.size, self._name)
        else:
            listed = members.zip_members(self.extent, self._name, encoding, guessed)
        found, twice = {"": _FOLDER}, []
        for member in listed:
            if not (name := members.as_unpacked(member.name)):
                continue
            if member.target == members.LINKED:
                with self.open(member) as file:
                    target = file.read(MAX_NAME_BYTES + 1).decode(errors="surrogateescape")
                members.check_name(self._name, target)
                member = Member(name, members.LINK, target=target)
            elif member.method == members.HARD_LINK:
                member = found.get(members.as_unpacked(member.target), member)
            if member.method != FOLDER and name in found:
                twice.append(name)
            self._add(found, name, member)
        links = members.link_targets(found)
        return {**_tables(found, links), "guessed": guessed[:1], "twice": sorted(set(twice))}

    def _add(self, found: dict[str, Member], name: str, member: Member) -> None:
        """Add a member, with the folders that it lies in."""
        while (known := found.get(name)) is None or not known.method == member.method == FOLDER:
            if known and FOLDER in (known.method, member.method):
                other = member if known.method == FOLDER else known
                if other.size or other.target:  # Some tools store a folder as an empty file.
                    raise DataError(
                        f"{self._name!r} holds {name!r} both as a folder and as a file or link. "
                        "Make it again with one of them."
                    )
                member = _FOLDER
            found[name] = member
            name = name.rpartition("/")[0]
            member = _FOLDER

    def real_name(self, name: str) -> str:
        return members.followed(name, self._index["links"])

    def find(self, name: str) -> Member | None:
        if (member := self._look_up(name)) is None:
            member = self._look_up(self.real_name(posixpath.normpath("/" + name).lstrip("/")))
        return member

    def _look_up(self, name: str) -> Member | None:
        hashes, wanted = self._index["hashes"], _hash(name)
        at = hashes.searchsorted(np.uint64(wanted))
        if at == len(hashes) or hashes.item(at) != wanted:
            return None
        return Member(name, *[column.item(at) for column in self._columns])

    def entries(self, folder: Member) -> SortedEntries:
        block = self._index["names"][folder.offset : folder.offset + folder.span]
        text = isal_zlib.decompress(block).decode(errors="surrogateescape")
        files, folders, links = (part.split("\0")[:-1] for part in text.split("/"))
        linked = [Entry(name, True, True) for name in links]
        return SortedEntries(files, [Entry(name, True) for name in folders] + linked)

    def read(self, member: Member) -> bytes:
        return read_whole(self.extent, member)

    def open(self, member: Member) -> BinaryIO:
        if member.size <= _LARGEST_OPENED_WHOLE and member.method != PLAIN:
            return io.BytesIO(self.read(member))
        if member.method in (PLAIN, STORED) or self._copies.extent(member[1:]):
            return self.in_place(member).open()
        stream = _inflating(member, self._stored(member).open())

        def read(offset: int, size: int) -> bytes:
            with _as_bad_member():
                stream.seek(offset)
                return bytes(stream.read(size))

        return io.BufferedReader(RangeFile(member.name, member.size, read))

    def in_place(self, member: Member) -> Extent:
        """The member's bytes, or a copy of them, once its checksum has been checked."""
        if member.method == PLAIN:
            return self.extent.part(member.offset, member.size)
        stored = self._stored(member)
        if member.method != STORED:
            return self._copies.made(member[1:], functools.partial(self._pass_over, member, stored))
        self._copies.facts(("checked", member[1:]), lambda: self._pass_over(member, stored))
        return stored

    def _stored(self, member: Member) -> Extent:
        start = _content_start(self.extent.read(member.offset, LOCAL_HEADER.size))
        return self.extent.part(member.offset + start, member.stored)

    def _pass_over(self, member: Member, stored: Extent, copy: Copy | None = None) -> Facts:
        size = crc = 0
        if copy:
            copy.reserve(member.size)
        stream = _inflating(member, stored.open()) if copy else stored.open()
        with (
            _as_bad_member(),
            progress_bar("Copying" if copy else "Checking", "B", member.size) as bar,
        ):
            while size <= member.size and (chunk := stream.read(_CHUNK)):
                size, crc = size + len(chunk), isal_zlib.crc32(chunk, crc)
                bar.update(len(chunk))
                if copy:
                    copy.write(chunk)
        _check(member, size, crc)
        return {}


def read_whole(extent: Extent, member: Member) -> bytes:
    """The content of a member of the archive in `extent`."""
    if member.method not in (PLAIN, STORED) and member.size > MAX_INFLATED_BYTES:
        raise DataError(
            f"it would inflate to {in_bytes(member.size)}, past the limit of "
            f"{in_bytes(MAX_INFLATED_BYTES)} for a file that is read whole."
        )
    content = extent.read(member.offset, check_file_size(member.span))
    if member.method == PLAIN:
        return content
    start = _content_start(content)
    with _as_bad_member():
        if member.method == STORED:
            content = content[start : start + member.stored]
        elif member.method == members.DEFLATED:
            stored = memoryview(content)[start : start + member.stored]
            content = isal_zlib.decompressobj(-15).decompress(stored, member.size + 1)
        else:
            stream = _inflating(member, io.BytesIO(content[start : start + member.stored]))
            content = stream.read(member.size + 1)
    _check(member, len(content), isal_zlib.crc32(content))
    return content


def _tables(found: dict[str, Member], links: dict[str, str]) -> Facts:
    children: dict[str, tuple[list[str], ...]] = defaultdict(lambda: ([], [], []))
    for name in list(found)[1:]:
        member = found.get(members.followed(name, links)) if name in links else found[name]
        folder, _, own = name.rpartition("/")
        files, folders, linked_folders = children[folder]
        if member is None or member.method != FOLDER:
            files.append(own + "\0")
        elif name in links:
            linked_folders.append(own + "\0")
        else:
            folders.append(own + "\0")
    names = bytearray()
    for name in [name for name, member in found.items() if member.method == FOLDER]:
        text = "/".join("".join(sorted(group)) for group in children[name])
        block = isal_zlib.compress(text.encode(errors="surrogateescape"))
        found[name] = Member(name, FOLDER, len(names), len(block))
        names += block
    kept = [name for name in found if name not in links]
    hashes = np.fromiter(map(_hash, kept), np.uint64, len(kept))
    order = hashes.argsort()
    facts = {"hashes": hashes[order], "names": np.frombuffer(names, np.uint8), "links": links}
    for place, column in enumerate(_COLUMNS, 1):
        values = np.fromiter((found[name][place] for name in kept), np.uint64, len(kept))
        facts[column] = values[order].astype(np.min_scalar_type(values.max()))
    return facts


def _content_start(header: bytes) -> int:
    signature, name, extra = LOCAL_HEADER.unpack_from(header.ljust(LOCAL_HEADER.size))
    if signature != b"PK\3\4":
        raise DataError("its header in the archive is damaged.")
    return int(LOCAL_HEADER.size + name + extra)


class _SmallReads(io.BufferedReader):
    """Hands out little at a time, because `zipfile` inflates all the LZMA that it gets."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(min(size or 0, _LZMA_BYTES_AT_ONCE))


def _inflating(member: Member, stored: BinaryIO) -> BinaryIO | zipfile.ZipExtFile:
    if member.method in (members.BZIP2, members.ZSTANDARD, members.XZ):
        return decompressed(stored, None)  # These are whole files of their formats.
    if member.method == members.LZMA:
        stored = _SmallReads(stored)  # type: ignore[arg-type]
    info = zipfile.ZipInfo(member.name)
    info.compress_type, info.CRC = member.method, member.crc
    info.compress_size, info.file_size = member.stored, member.size
    return zipfile.ZipExtFile(stored, "r", info)


@contextlib.contextmanager
def _as_bad_member() -> Iterator[None]:
    try:
        yield
    except members.INFLATING_ERRORS as error:
        raise DataError(f"it is damaged in the archive ({error}).") from None
    except DataError:
        raise DataError("it is damaged in the archive: it cannot be decompressed.") from None


def _check(member: Member, size: int, crc: int) -> None:
    if (size, crc) != (member.size, member.crc):
        raise DataError("it is damaged in the archive: its checksum or size is wrong.")
