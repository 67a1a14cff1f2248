"""Reads gzip, bzip2, xz and Zstandard files as their content."""

import bz2
import io
import lzma
import os
import re
import sys
from collections.abc import Callable
from typing import Any, BinaryIO, Protocol

from isal import igzip_lib

from keras_stream._util.checks import in_bytes, name_or_it
from keras_stream.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_ENDING = r"\.(?:gz|bz2|xz|zstd?)"
"""A pattern for how the names of such files end. Reading goes by the content alone."""
_AT_THE_END = re.compile(f"{COMPRESSED_ENDING}$", re.IGNORECASE)
_DAMAGE = (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)
_MAGIC_BYTES, _BUFFER_BYTES = 10, 1 << 17


class _Decompressor(Protocol):
    """What the libraries of all four formats have for reading one stream."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def _gzip() -> _Decompressor:
    decompressor: _Decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    return decompressor


def _zstd() -> _Decompressor:
    # By default, the library refuses the windows of `zstd --long=31`.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]})


_FORMATS: dict[bytes, Callable[[], _Decompressor]] = {
    rb"\x1f\x8b": _gzip,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,  # A block follows, or else the end.
    rb"\xfd7zXZ": lzma.LZMADecompressor,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,  # A frame, or a skippable frame.
}


def is_compressed(head: bytes) -> bool:
    """True if a file that starts with these bytes is one that `decompressed` unpacks."""
    return any(re.match(magic, head) for magic in _FORMATS)


def decompressed(file: BinaryIO, name: str | None) -> BinaryIO:
    """The content of a file as a stream: the file itself, unless its first bytes say otherwise.

    Damage raises `DataError` with the file's `name`, or with "it". The stream can seek, though
    going back starts it anew. The caller still closes `file`.
    """
    head = file.read(_MAGIC_BYTES)
    file.seek(0)
    for magic, start_stream in _FORMATS.items():
        if re.match(magic, head):
            return io.BufferedReader(_Decompressing(file, start_stream, name), _BUFFER_BYTES)
    return file


def decompress(content: bytes, name: str | None, limit: int) -> bytes:
    """The content of a file in memory. It may inflate to at most `limit` bytes."""
    if not is_compressed(content):
        return content
    stream, inflated = decompressed(io.BytesIO(content), name), io.BytesIO()
    while part := stream.read(_BUFFER_BYTES):
        if inflated.tell() + len(part) > limit:
            raise DataError(f"{name_or_it(name)} inflates past the limit of {in_bytes(limit)}.")
        inflated.write(part)
    return inflated.getvalue()


class _Decompressing(io.RawIOBase):
    """The content of all streams in a file, one after the other.

    `bz2.open` and `lzma.open` will not do: at padding or damage between two streams, they end
    without a word.
    """

    def __init__(
        self, file: BinaryIO, start_stream: Callable[[], _Decompressor], name: str | None
    ) -> None:
        self._file, self._start_stream, self._name = file, start_stream, name
        self._rewind()

    def _rewind(self) -> None:
        self._file.seek(0)
        self._stream, self._position, self._is_drained = self._start_stream(), 0, False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            raise io.UnsupportedOperation("A compressed file can seek only from its start.")
        if offset < self._position:
            self._rewind()
        while self.read(min(offset - self._position, _BUFFER_BYTES)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = b""
        while len(buffer) and not content and (data := self._next_input()) is not None:
            try:
                content = self._stream.decompress(data, len(buffer))
            except _DAMAGE as error:
                raise self._damaged(error) from None
            if not (data or content or self._stream.eof) and self._is_drained:
                raise self._damaged("its compressed data does not end")
        memoryview(buffer).cast("B")[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _next_input(self) -> bytes | None:
        """What the stream needs to go on, which may be nothing. `None` is the end of the file."""
        if self._stream.eof:
            data = self._stream.unused_data
            while not (data := data.lstrip(b"\0")):  # Zeros may pad a stream.
                if not (data := self._file.read(_BUFFER_BYTES)):
                    return None
            self._stream = self._start_stream()
            return data
        if not self._stream.needs_input:
            return b""
        data = self._file.read(_BUFFER_BYTES)
        self._is_drained = not data  # The stream may still hold content.
        return data

    def _damaged(self, cause: object) -> DataError:
        return DataError(
            f"{name_or_it(self._name)} is cut short or damaged ({cause}). Copy it again."
        )


def without_endings(name: str) -> str:
    """A name without its extension, and without that of any compression."""
    return os.path.splitext(_AT_THE_END.sub("", name))[0]
