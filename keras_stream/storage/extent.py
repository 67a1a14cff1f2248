"""A run of bytes that is read in place: a file, a part of one, or an array in memory."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from keras_stream._util.holds import Hold
from keras_stream._util.mapping import forget_pages
from keras_stream._util.trees import Array
from keras_stream.storage.local import Storage, replaced
from keras_stream.storage.range_file import RangeFile

Ranges = Iterable[tuple[int, int]]
"""Offsets, each with a size."""


@dataclass
class Extent:
    """A run of bytes in a file. What is read is sure to come from the version that was pinned."""

    storage: Storage
    path: str
    start: int
    size: int
    hold: Hold | None = None
    """Keeps a copy from being removed while this lives."""

    @classmethod
    def of_file(cls, storage: Storage, path: str, stamp: tuple[int, ...]) -> "Extent":
        storage.pin({path: stamp})
        return cls(storage, path, 0, stamp[0])

    def part(self, offset: int, size: int) -> "Extent":
        return Extent(self.storage, self.path, self.start + offset, size, self.hold)

    def stored(self, ranges: Ranges) -> list[tuple[str, int, int]]:
        """What the storage is asked for."""
        return [(self.path, self.start + offset, size) for offset, size in ranges]

    def read_each(self, ranges: Ranges) -> list[bytes]:
        try:
            return self.storage.read_ranges(self.stored(ranges))
        finally:
            # Afterwards, to cover all that was read; and an error may be due to a change too.
            self.storage.check_pinned((self.path,))

    def read(self, offset: int, size: int) -> bytes:
        return self.read_each([(offset, max(0, min(size, self.size - offset)))])[0]

    def expect(self, ranges: Ranges) -> None:
        self.storage.expect(lambda: self.stored(ranges))

    def open(self, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> BinaryIO:
        return io.BufferedReader(RangeFile(self.path, self.size, self.read), buffer_size)

    def gather(self, offsets: Array, width: int) -> Array:
        """A row of `width` bytes from each offset. For many small ones, a map is far quicker."""
        if not (width and len(offsets)):
            return np.empty((len(offsets), width), np.uint8)
        if (memory := self._memory()) is None:
            parts = self.read_each((offset, width) for offset in offsets.tolist())
            return np.frombuffer(b"".join(parts), np.uint8).reshape(-1, width)
        everywhere = np.ndarray(self.size - width + 1, f"V{width}", memory, strides=(1,))
        rows: Array = everywhere[offsets].view(np.uint8).reshape(-1, width)
        self.storage.check_pinned((self.path,))
        return rows

    def copy_strided(
        self, offset: int, strides: Sequence[int], dtype: np.dtype[Any], out: Array
    ) -> bool:
        """Fill `out` through a map, if there can be one. Its pages do not stay in our memory."""
        if self.storage.is_remote or (memory := self._memory()) is None:
            return False
        out[...] = np.ndarray(out.shape, dtype, memory, offset, strides)
        self.storage.check_pinned((self.path,))
        forget_pages(memory)
        return True

    def _memory(self) -> memoryview | None:
        if (memory := self.storage.mapped(self.path)) is None:
            return None
        if len(memory) < self.start + self.size:
            raise replaced(self.path)
        return memory[self.start : self.start + self.size]


class Held(Extent):
    """Bytes in memory. Workers share them."""

    def __init__(self, content: bytes | memoryview) -> None:
        super().__init__(Storage(), "", 0, len(content))
        self._bytes = np.frombuffer(content, np.uint8)

    def read_each(self, ranges: Ranges) -> list[bytes]:
        return [self._bytes[offset : offset + size].tobytes() for offset, size in ranges]

    def _memory(self) -> memoryview:
        return self._bytes.data
