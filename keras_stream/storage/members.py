"""Lists the members of a zip or tar archive, and says why if that cannot be done."""

import contextlib
import errno
import itertools
import lzma
import posixpath
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from isal import isal_zlib

from keras_stream._util.contents import stand_in
from keras_stream._util.progress import progress_bar
from keras_stream.errors import DataError, KerasStreamError
from keras_stream.storage.compression import decompressed, is_compressed
from keras_stream.storage.derived import DerivedFiles
from keras_stream.storage.extent import Extent
from keras_stream.storage.reached import check_depth
from keras_stream.storage.tar_headers import headers, is_tar

STORED, DEFLATED, BZIP2, LZMA, ZSTANDARD, XZ = 0, 8, 12, 14, 93, 95
"""The methods of zip. Those below are ours."""
PLAIN, FOLDER, LINK, HARD_LINK = 252, 253, 254, 255
LINKED = "\0"
"""The `target` of a link in a zip, until its content has been read."""
LOCAL_HEADER = struct.Struct("<4s22xHH")
INFLATING_ERRORS = (EOFError, zlib.error, isal_zlib.error, lzma.LZMAError, zipfile.BadZipFile)

_BAD_NUMBERS = (struct.error, ValueError, OverflowError)
_OTHER_METHODS = {6: "Implode", 9: "Deflate64", 98: "PPMd"}
_NOT_READ = {
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!": "a RAR archive",
    b"PK\7\x08": "one part of a split zip archive",
}
_END_OF_ZIP = struct.Struct("<4s6xH8xH")
_END_SIGNATURE = b"PK\5\6"
_NO_CONTENT = (tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE, b"V")  # V labels the archive.
_LISTED_FOLDER = b"D"  # In GNU's incremental archives.
_MOST_LINKS_FOLLOWED = 16
_UTF8_FLAG, _UNICODE_NAME = 1 << 11, 0x7075
_MOST_AROUND_CONTENT = LOCAL_HEADER.size + 2 * 0xFFFF
# Each request to a server has a delay, so there it pays to read past small members.
_REMOTE_BUFFER = 8 << 20


class Member(NamedTuple):
    """One entry of an archive."""

    name: str
    method: int
    offset: int = 0
    """Where the content starts, or in a zip the header before it."""
    span: int = 0
    """How many bytes from there are sure to hold all of it."""
    stored: int = 0
    size: int = 0
    crc: int = 0
    target: str = ""
    """What a link leads to."""


def uncompressed(extent: Extent, name: str, copies: DerivedFiles) -> Extent:
    """The archive itself, or the copy of a compressed tar."""
    head = extent.read(0, 512)
    if is_tar(head):
        return extent
    if what := stand_in(head):
        raise DataError(f"{name!r} is {what}.")
    for start, kind in _NOT_READ.items():
        if head.startswith(start):
            raise DataError(f"{name!r} is {kind}, which is not read. Make a zip or tar of it.")
    if is_compressed(head):
        return copies.made(
            "inflated", lambda copy: copy.take_all(decompressed(extent.open(), name))
        )
    return extent


@contextlib.contextmanager
def as_damage(name: str) -> Iterator[None]:
    """Report what the readers of archives raise within the block as damage to this file."""
    try:
        yield
    except KerasStreamError:
        raise
    except (*INFLATING_ERRORS, tarfile.TarError, *_BAD_NUMBERS, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise DataError(f"{name!r} is cut short or damaged ({error}). Copy it again.") from None


def scanning(extent: Extent) -> BinaryIO:
    """The extent as a file, for a pass that skips much of it."""
    return extent.open(_REMOTE_BUFFER if extent.storage.is_remote else 512)


def tar_members(file: BinaryIO, size: int, name: str, show: bool = True) -> Iterator[Member]:
    """The members of a tar archive, in their order."""
    head = file.read(512)
    if not is_tar(head):
        raise DataError(
            f"{name!r} is no tar archive, or is cut short: it starts with {head[:12]!r}."
        )
    with as_damage(name), progress_bar("Indexing", "B", size, show) as bar:
        for info in headers(file, size, name):
            bar.update(info.offset_data - bar.n)
            check_name(name, info.name)
            if info.issym() or info.islnk():
                check_name(name, info.linkname)
                yield Member(info.name, LINK if info.issym() else HARD_LINK, target=info.linkname)
            elif info.isdir() or info.type == _LISTED_FOLDER or info.name.endswith("/"):
                yield Member(info.name, FOLDER)
            elif info.type not in _NO_CONTENT:  # POSIX takes an unknown type for a file.
                yield Member(info.name, PLAIN, info.offset_data, info.size, info.size, info.size)


def check_name(archive: str, name: str) -> None:
    check_depth(archive, name)
    if "\0" in name:
        raise DataError(f"{archive!r} is damaged: the name {name[:60]!r} has a zero byte in it.")


def as_unpacked(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


def link_targets(found: dict[str, Member]) -> dict[str, str]:
    """The name that each link among these members leads to."""
    return {
        name: posixpath.normpath(posixpath.join(posixpath.dirname(name), member.target))
        if member.method == LINK
        else as_unpacked(member.target)
        for name, member in found.items()
        if member.method in (LINK, HARD_LINK)
    }


def followed(name: str, links: dict[str, str]) -> str:
    """The name with no link in it. One that leads out of the archive names nothing in it."""
    for _ in range(_MOST_LINKS_FOLLOWED):
        head = name if links else ""
        while head and head not in links:
            head = head.rpartition("/")[0]
        if not head:
            break
        name = f"{links[head]}{name[len(head) :]}".removeprefix("./")
    return "" if name == "." else name


def zip_members(
    extent: Extent, name: str, encoding: str | None, guessed: list[str]
) -> list[Member]:
    """The members of a zip archive. Names in an unknown code page are added to `guessed`."""
    with as_damage(name):
        try:
            archive: Any = zipfile.ZipFile(extent.open())
        except (zipfile.BadZipFile, NotImplementedError) as error:
            head = extent.read(0, 12)
            if head.startswith(b"PK") or zipfile.is_zipfile(extent.open()):
                raise EOFError(f"its list of members cannot be read: {error}") from None
            raise DataError(
                f"{name!r} is no zip or tar archive: it starts with {head!r}."
            ) from None
        infos = archive.infolist()
        starts = sorted({info.header_offset for info in infos} | {archive.start_dir})
        _check_all_listed(extent, name, len(infos), starts)
        ends, members = dict(itertools.pairwise(starts)), []
        with progress_bar("Indexing", "members", len(infos)) as bar:
            for info in infos:
                own = _zip_name(info, encoding, guessed)
                check_name(name, own)
                _check_readable(info, own, name)
                offset, stored = info.header_offset, info.compress_size
                if not 0 <= offset < archive.start_dir or info.volume:
                    raise EOFError(f"{own!r} is not in it, as in one part of a split archive")
                span = min(ends[offset] - offset, stored + _MOST_AROUND_CONTENT)
                method = FOLDER if own.endswith("/") else info.compress_type
                target = LINKED if stat.S_ISLNK(info.external_attr >> 16) else ""
                members.append(
                    Member(own, method, offset, span, stored, info.file_size, info.CRC, target)
                )
                bar.update(1)
    return members


def _check_all_listed(extent: Extent, name: str, count: int, starts: list[int]) -> None:
    """Refuse a zip that holds more than `zipfile` has found. `starts` ends with its directory."""
    if len(starts) <= count:
        raise EOFError("several members are said to lie in one place")
    size = _END_OF_ZIP.size
    tail = extent.read(max(0, extent.size - size), size)
    if not tail.startswith(_END_SIGNATURE):  # A comment follows it.
        tail = extent.read(max(0, extent.size - size - 0xFFFF), size + 0xFFFF)
    declared = _END_OF_ZIP.unpack_from(tail, max(0, tail.rfind(_END_SIGNATURE, 0, -size + 4)))[1]
    if count < declared < 0xFFFF:
        raise EOFError(f"it should have {declared:,} members, but lists {count:,}")
    if starts[0] >= size and extent.read(starts[0] - size, 4) == _END_SIGNATURE:
        raise DataError(
            f"{name!r} is several zip archives joined end to end, of which only the last could be "
            "read. Keep them apart."
        )


def _check_readable(info: zipfile.ZipInfo, own: str, name: str) -> None:
    if info.flag_bits & 1:
        raise DataError(
            f"{name!r} is encrypted: {own!r} needs a password. Unpack it, or zip it without one."
        )
    if info.compress_type not in (STORED, DEFLATED, BZIP2, LZMA, ZSTANDARD, XZ):
        method = _OTHER_METHODS.get(info.compress_type, f"method {info.compress_type}")
        raise DataError(
            f"{name!r} holds {own!r} compressed with {method}, which is not read. Unpack it, or "
            "zip it again with Deflate or no compression."
        )


def _zip_name(info: zipfile.ZipInfo, encoding: str | None, guessed: list[str]) -> str:
    name = info.orig_filename
    is_utf8 = info.flag_bits & _UTF8_FLAG
    if b"up" in info.extra or not (is_utf8 or name.isascii()):
        raw, encoding = (name.encode(), None) if is_utf8 else (name.encode("cp437"), encoding)
        try:  # macOS writes UTF-8 without saying so.
            name = _unicode_name(info.extra, raw) or raw.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            guessed.append(name)
    return name.replace("\\", "/")


def _unicode_name(extra: bytes, raw: bytes) -> str | None:
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + size], extra[4 + size :]
        version_and_checksum = struct.pack("<BL", 1, zlib.crc32(raw))
        if kind == _UNICODE_NAME and field[:5] == version_and_checksum and field[5:]:
            return field[5:].decode()
    return None
