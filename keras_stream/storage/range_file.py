"""A remote file as a file object."""

import io
import os
from typing import Any

from keras_stream.storage.local import Storage

_LEAST_BLOCK, _MOST_BLOCK = 1 << 16, 8 << 20


class RangeFile(io.RawIOBase):
    """Its ranged reads grow while they follow one another."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.name = path
        self._storage, self._size = storage, storage.stamp(path)[0]
        self._position = self._start = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = self._start + len(self._block)
        if not self._start <= self._position < end:
            size = min(4 * len(self._block), _MOST_BLOCK) if self._position == end else 0
            size = max(0, min(max(size, len(buffer), _LEAST_BLOCK), self._size - self._position))
            (self._block,) = self._storage.read_ranges([(self.name, self._position, size)])
            self._start = self._position
        part = memoryview(self._block)[self._position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
