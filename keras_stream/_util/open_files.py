"""The files and maps that stay open between reads. The limit on them is one for the process."""

import contextlib
import io
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

_Open = TypeVar("_Open")


class Limit:
    """How many things of one kind may stay open, whoever has opened them. The oldest go first."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._opened: deque[tuple[weakref.ref[Kept[Any]], str]] = deque()

    def admit(self, owner: "Kept[Any]", path: str) -> None:
        with contextlib.suppress(IndexError):  # Another thread has made room.
            while len(self._opened) >= self.most:
                reference, oldest = self._opened.popleft()
                if (kept := reference()) is not None:
                    kept.pop(oldest, None)
        self._opened.append((weakref.ref(owner), path))


class Kept(dict[str, _Open]):
    """What one owner has open, by path. Each closes when its last user lets go. A copy is empty."""

    def keep(self, path: str, opened: _Open, limit: Limit) -> _Open:
        limit.admit(self, path)
        self[path] = opened
        return opened

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()


class OpenFile:
    """A descriptor that closes when its last user lets go, so any thread may evict it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self.descriptor, size, offset)
        with self._lock:
            os.lseek(self.descriptor, offset, os.SEEK_SET)
            return os.read(self.descriptor, size)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


class CheckedFile(io.FileIO):
    """A file whose status goes to `check` after each read, and so covers all that was read."""

    check: Callable[[os.stat_result], None]

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self.check(os.fstat(self.fileno()))
        return count

    def readall(self) -> bytes:
        content = super().readall()
        self.check(os.fstat(self.fileno()))
        return content
