"""Reads gzip, bzip2, xz and Zstandard files as their content."""

import bz2
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from isal import igzip, isal_zlib

from keras_stream._util.checks import in_bytes
from keras_stream.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_ENDING = r"\.(?:gz|bz2|xz|zstd?)"
"""A pattern for how the names of such files end. Reading goes by the content alone."""
DECOMPRESSION_ERRORS = (EOFError, zlib.error, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)
_MAGIC_BYTES, _BUFFER_BYTES = 10, 1 << 16


def _open_zstd(file: BinaryIO) -> io.BufferedIOBase:
    # By default, the library refuses the windows of `zstd --long=31`.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdFile(file, options={window: window.bounds()[1]})


_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": igzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,  # A block follows, or the end of an empty stream.
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # A frame, or a skippable frame.
}


def is_compressed(head: bytes) -> bool:
    """True if a file that starts with these bytes is one that `decompressed` unpacks."""
    return any(re.match(magic, head) for magic in _OPENERS)


def decompressed(file: BinaryIO, name: str | None) -> BinaryIO:
    """The content of a file as a stream: the file itself, unless its first bytes say otherwise.

    Damage raises `DataError` with the file's `name`, or with "it". The stream can seek, though
    going back starts it anew. The caller still closes `file`.
    """
    head = file.read(_MAGIC_BYTES)
    file.seek(0)
    for magic, opener in _OPENERS.items():
        if re.match(magic, head):
            return io.BufferedReader(_Decompressing(opener(file), name), _BUFFER_BYTES)
    return file


def decompress(content: bytes, name: str | None, limit: int) -> bytes:
    """The content of a file in memory. It may inflate to at most `limit` bytes."""
    if not is_compressed(content):
        return content
    stream, inflated = decompressed(io.BytesIO(content), name), io.BytesIO()
    while part := stream.read(_BUFFER_BYTES):
        if inflated.tell() + len(part) > limit:
            raise DataError(f"{_subject(name)} inflates past the limit of {in_bytes(limit)}.")
        inflated.write(part)
    return inflated.getvalue()


class _Decompressing(io.RawIOBase):
    """A library's stream of decompressed bytes, with our error in place of its own."""

    def __init__(self, stream: io.BufferedIOBase, name: str | None) -> None:
        self._stream, self._name = stream, name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._checked(lambda: self._stream.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        return self._checked(lambda: self._stream.readinto(buffer))

    def _checked(self, step: Callable[[], int]) -> int:
        try:
            return step()
        except (*DECOMPRESSION_ERRORS, OSError) as error:
            if not is_damage(error):
                raise
            raise DataError(
                f"{_subject(self._name)} is cut short or damaged ({error}). Copy it again."
            ) from None


def is_damage(error: Exception) -> bool:
    """True if a decompressor blames its input, and false if the disk or network failed."""
    # gzip and bzip2 raise an `OSError` too, but one without a number.
    is_unnumbered = type(error) in (OSError, igzip.BadGzipFile) and not getattr(error, "errno", 0)
    return is_unnumbered or isinstance(error, DECOMPRESSION_ERRORS)


def _subject(name: str | None) -> str:
    return "it" if name is None else repr(name)
