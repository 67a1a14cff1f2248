"""When what was stored for some data is of no more use, be it a copy or a cache of samples."""

import contextlib
import functools
import os
import platform
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from keras_stream._util.holds import is_older

# Data that is missing here may be on another host, or on a disk that is not mounted.
_DOUBTED_SECONDS = 30 * 86400
_FREE_SWEEP_SECONDS, _SWEEP_SHARE = 0.1, 0.05


class Whereabouts(NamedTuple):
    """Where data lay when something was stored for it."""

    place: str
    """The file or folder, or the archive that it is in."""
    host: str
    device: int
    inode: int
    """That of the folder which the files are in."""

    @classmethod
    def of(cls, data: str) -> "Whereabouts | None":
        """`None` unless the data is on a disk."""
        if not os.path.isabs(data):
            return None
        place = nearest_existing(data)
        status = os.stat(place if os.path.isdir(place) else os.path.dirname(place))
        return cls(place, platform.node(), status.st_dev, status.st_ino)

    def is_for_good(self, about_file: Path) -> bool:
        """True if files that are missing there were deleted, or have long been out of use."""
        nearest = nearest_existing(self.place)
        status = os.stat(nearest)
        # A mount leaves a folder on another disk behind, or an empty one on the same.
        is_same_disk = (platform.node(), status.st_dev) == (self.host, self.device)
        if is_same_disk and (status.st_ino == self.inode or not _is_empty_folder(nearest)):
            return True
        return is_older(about_file, _DOUBTED_SECONDS)


def _is_empty_folder(path: str) -> bool:
    with contextlib.suppress(NotADirectoryError), os.scandir(path) as entries:
        return not any(entries)
    return False


def is_missing(path: str) -> bool:
    """True if nothing has this name. A disk that fails, or a lack of rights, raises."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False


def nearest_existing(path: str) -> str:
    """The path, or else the nearest one above it that exists."""
    while not os.path.exists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path


def note_use(about_file: str | Path) -> None:
    """Start the time anew for which missing data is doubted."""
    _note_use(about_file, time.time() // 3600)


@functools.lru_cache(maxsize=1024)
def _note_use(about_file: str | Path, hour: float) -> None:
    with contextlib.suppress(OSError):
        os.utime(about_file)


def supersedes(new: Collection[str], old: Collection[str]) -> bool:
    """True if a set of files is what another has become: it has grown, or moved on by some files.

    A part of a set never supersedes the whole, so two runs that take turns soon both keep theirs.
    """
    shared = len(set(new).intersection(old))
    return 0 < len(old) <= 2 * shared and (shared < len(new) or shared == len(old))


class Sweeps:
    """Sweeps cache folders as often as it is asked to, while that takes a small share of the time.

    So opening many data sets, each of which adds a folder, does not take quadratic time.
    """

    def __init__(self, sweep: Callable[[Path], None]) -> None:
        self._sweep = sweep
        self._paid_at: dict[Path, float] = {}

    def __call__(self, root: Path) -> None:
        start = time.monotonic()
        paid_at = max(start, self._paid_at.get(root, start))
        if (paid_at - start) * _SWEEP_SHARE < _FREE_SWEEP_SECONDS:
            self._sweep(root)
            self._paid_at[root] = paid_at + (time.monotonic() - start) / _SWEEP_SHARE
