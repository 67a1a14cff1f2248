"""Anything that can be read by offset, as a file object."""

import errno
import io
import os
from collections.abc import Callable
from typing import Any

_LEAST_BLOCK, _MOST_BLOCK = 1 << 16, 8 << 20


class RangeFile(io.RawIOBase):
    """A file that is read by ranges, which grow while they follow one another."""

    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.name, self._size, self._read = name, size, read
        self._position = self._start = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "a seek to before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        end = self._start + len(self._block)
        if not self._start <= self._position < end:
            size = min(4 * len(self._block), _MOST_BLOCK) if self._position == end else 0
            size = max(0, min(max(size, len(buffer), _LEAST_BLOCK), self._size - self._position))
            self._block = self._read(self._position, size) if size else b""
            self._start = self._position
        part = memoryview(self._block)[self._position - self._start :][: len(buffer)]
        memoryview(buffer).cast("B")[: len(part)] = part
        self._position += len(part)
        return len(part)
