"""Tells all processes what is in use in a cache folder, so that none of them removes it.

A hold is a shared lock on one byte of the folder's lock file. So a process needs one descriptor
however much it holds, and the system lifts its holds however it ends.
"""

import contextlib
import errno
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from keras_stream._util.files import OWNER_ONLY, USER, fingerprint

# The system searches a file's locks one by one, so there is a limit. Names that share a byte only
# keep each other for longer.
_BYTES = 1 << 16
# Turns lie after those, so that none waits for a hold.
_TURN_BYTES = 1 << 30
_TURN_PAUSE_SECONDS = 0.01
# Where there are no locks, a file counts as held until it is this old.
_UNLOCKED_SECONDS = 86400


def _lock_bytes(descriptor: int, how: str, start: int, count: int = 1) -> bool:
    """Returns False if another process keeps this one from having them alone."""
    if sys.platform == "win32" or descriptor < 0:
        raise OSError(errno.ENOLCK, "There are no shared locks")
    import fcntl

    kinds = {"shared": fcntl.LOCK_SH, "alone": fcntl.LOCK_EX | fcntl.LOCK_NB, "free": fcntl.LOCK_UN}
    try:
        fcntl.lockf(descriptor, kinds[how], count, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


class _LockFile:
    """This process's locks in one folder. It has one descriptor, since closing any lifts all."""

    def __init__(self, root: str) -> None:
        self._path = os.path.join(root, f".keras_stream.{USER}.lock")
        self._descriptor = -1
        self.users: Counter[int] = Counter()

    def take(self, byte: int, alone: bool = False) -> bool | None:
        """Lock a byte. Returns False if another process is in the way, and `None` if locks fail."""
        self.users[byte] += 1
        with contextlib.suppress(OSError):
            for _ in range(3):
                if self._descriptor < 0:
                    self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, OWNER_ONLY)
                if not _lock_bytes(self._descriptor, "alone" if alone else "shared", byte):
                    return False
                if os.fstat(self._descriptor).st_nlink:
                    return True
                self._close()  # Its last user has just removed it.
        return None

    def release(self, byte: int) -> None:
        with _lock:
            self.users[byte] -= 1
            if self.users[byte]:
                return
            with contextlib.suppress(OSError):
                _lock_bytes(self._descriptor, "free", byte)
            del self.users[byte]
            if not self.users:
                with contextlib.suppress(OSError):
                    is_last = _lock_bytes(self._descriptor, "alone", 0, _BYTES)
                    if is_last and os.fstat(self._descriptor).st_nlink:
                        os.unlink(self._path)
                self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


_lock = threading.RLock()  # The garbage collector may release a hold while another is taken.
_lock_files: dict[str, _LockFile] = {}
_parent_holds = False


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def leave_to_parent() -> None:
    """Take no hold for what is unpickled here, since the parent has one for as long as we live."""
    global _parent_holds
    _parent_holds = True


def _place(folder: str | Path, name: str) -> tuple[_LockFile, int]:
    root, own = os.path.split(folder)
    root = os.path.realpath(root)
    return _lock_files.setdefault(root, _LockFile(root)), int(fingerprint(own, name), 16) % _BYTES


class Hold:
    """Keeps `unless_held` from giving something up, for as long as this object or a copy lives.

    Args:
        folder: One in a cache folder. It need not exist yet.
        name: What is held in it, if not the folder itself.
    """

    def __init__(self, folder: str | Path, name: str = "") -> None:
        self._held = os.fspath(folder), name
        file, byte = _place(folder, name)
        with _lock:
            file.take(byte)
        self._release = weakref.finalize(self, file.release, byte)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def __getstate__(self) -> dict[str, Any]:
        return {"_held": self._held}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not _parent_holds:
            Hold.__init__(self, *self._held)


@contextlib.contextmanager
def unless_held(folder: Path, name: str, files: Iterable[Path]) -> Iterator[bool]:
    """Gives True if no process has this `Hold`. None can then take it before the block ends."""
    file, byte = _place(folder, name)
    with _lock:
        if file.users[byte]:
            yield False
            return
        try:
            if (is_free := file.take(byte, alone=True)) is None:
                is_free = all(is_older(path, _UNLOCKED_SECONDS) for path in files)
            yield is_free
        finally:
            file.release(byte)


@contextlib.contextmanager
def in_turn(folder: str, name: str) -> Iterator[None]:
    """Wait until no other thread or process is in such a block. Without locks, nobody waits."""
    file, _ = _place(folder, name)
    byte = _BYTES + int(fingerprint(os.path.basename(folder), name), 16) % _TURN_BYTES
    with Hold(folder):  # It keeps the lock file from being removed.
        while not _take_alone(file, byte):
            time.sleep(_TURN_PAUSE_SECONDS)
        try:
            yield
        finally:
            file.release(byte)


def _take_alone(file: _LockFile, byte: int) -> bool:
    with _lock:
        if file.users[byte]:
            return False
        if file.take(byte, alone=True) is False:
            file.release(byte)
            return False
        return True


def is_older(path: Path, seconds: float) -> bool:
    """True if a file was last written longer ago than this."""
    return time.time() - path.stat().st_mtime > seconds
