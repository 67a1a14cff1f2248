"""Reads the headers of a tar archive with `tarfile`, and checks what that takes on trust."""

import contextlib
import re
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from keras_stream.errors import DataError
from keras_stream.storage.compression import is_compressed

MAX_HEADER_BYTES = 1 << 20
_BLOCK, _END, _RECORD = 512, 1024, 10240
_MOST_PADDING = 1 << 20
_PAX = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_EXTENDED = (*_PAX, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=\n]+)=")
# `tarfile` needs quadratic time for these.
_ENDLESS_NUMBER = re.compile(rb"(?<!\d)\d{256}")
_CONTINUED = b"M"
_SPARSE = "a sparse file, which is not read. Make the archive without `--sparse`."


class _UnreadError(Exception):
    """A member that we do not read. The text follows "The archive holds"."""


class _Header(tarfile.TarInfo):
    """A header that is checked before `tarfile` acts on it."""

    def _proc_member(self, tar: Any) -> Any:  # The method that `tarfile` offers to subclasses.
        if self.size < 0:
            raise EOFError(f"{self.name!r} has a negative size")
        if self.type == tarfile.GNUTYPE_SPARSE:
            raise _UnreadError(f"{self.name!r} as {_SPARSE}")
        if self.type == _CONTINUED:
            raise _UnreadError(f"only the rest of {self.name!r}. Join its volumes into one tar.")
        if self.type in _EXTENDED and self.size > MAX_HEADER_BYTES:
            raise _UnreadError(
                f"a name or header of {self.size:,} bytes, past the limit of {MAX_HEADER_BYTES:,}."
            )
        if self.type in _PAX:
            at = tar.fileobj.tell()
            _check_pax(tar.fileobj.read(self.size))
            tar.fileobj.seek(at)
        return super()._proc_member(tar)  # type: ignore[misc]


def _check_pax(records: bytes) -> None:
    at, records = 0, records.rstrip(b"\0")
    while at < len(records):
        found = _PAX_RECORD.match(records, at)
        at += int(found[1]) if found else 0
        if not found or at <= found.end() or records[at - 1 : at] != b"\n":
            raise EOFError("an extended header is malformed")
        if found[2].startswith(b"GNU.sparse."):
            raise _UnreadError(_SPARSE)
    if _ENDLESS_NUMBER.search(records):
        raise _UnreadError("a header with a number that is past the limit of 255 digits.")


def _is_header(block: bytes) -> bool:
    with contextlib.suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape"))
    return False


def is_tar(head: bytes) -> bool:
    """True if these bytes start a tar archive, which may be empty."""
    return _is_header(head[:_BLOCK]) or head[:_BLOCK] == bytes(_BLOCK)


def headers(file: BinaryIO, size: int, name: str) -> Iterator[tarfile.TarInfo]:
    """The header of each member, also where archives are joined end to end."""
    start, is_empty = 0, True
    try:
        while start < size:
            file.seek(start)
            tar: Any = tarfile.TarFile(fileobj=file, tarinfo=_Header, encoding="utf-8")
            while info := tar.next():
                # Global headers would otherwise pile up, and be copied for each member.
                tar.members.clear()
                tar.pax_headers.clear()
                if info.size < 0:
                    raise EOFError(f"{info.name!r} has a negative size")
                if tar.offset > size:
                    raise EOFError(f"it ends within {info.name!r}")
                is_empty = False
                yield info
            start = _next_archive(file, start, tar.offset, size)
    except _UnreadError as error:
        raise DataError(f"{name!r} holds {error}") from None
    except RecursionError:
        raise EOFError("extended headers follow each other without end") from None
    if is_empty and size > _MOST_PADDING:
        raise EOFError("it holds nothing but zeros")


def _next_archive(file: BinaryIO, start: int, end: int, size: int) -> int:
    """Where another archive starts after the members from `start` to `end`, or else `size`.

    `tarfile` takes a damaged header for the end, so the end is checked here.
    """
    file.seek(at := end)
    chunk = _END
    while (blocks := file.read(chunk)) and blocks == bytes(len(blocks)):
        at, chunk = at + len(blocks), min(2 * chunk, _MOST_PADDING)
    at += (len(blocks) - len(blocks.lstrip(b"\0"))) // _BLOCK * _BLOCK
    if at - end < _BLOCK:
        raise EOFError(f"there is neither a member nor an end at byte {end:,}")
    file.seek(at)
    if at >= size or _is_header(file.read(_BLOCK)):
        return at
    # Archives are written in whole records, and old tools fill the last with whatever they had.
    record_end = end + _END + (start - end - _END) % _RECORD
    if end > start and at - end >= _END:
        file.seek(record_end)
        if at < record_end and _is_header(file.read(_BLOCK)):
            return record_end
        file.seek(at)
        rest = file.read(_MOST_PADDING)
        may_hold_members = (
            rest.endswith(bytes(_END))
            or b"ustar" in rest[max(0, record_end - at) :]
            or is_compressed(rest)
            or rest.startswith(b"PK\3\4")
        )
        if at + len(rest) == size and not may_hold_members:
            return size
    raise EOFError(f"its members end at byte {end:,}, but more data follows at {at:,}")
