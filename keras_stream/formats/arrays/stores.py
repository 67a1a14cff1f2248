"""Rows of an array, wherever it lives: in memory, in a plain file, or in chunks."""

import itertools
import math
import operator
import os
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.mapping import map_to_read
from keras_stream._util.trees import Array
from keras_stream.errors import DataError, StorageError
from keras_stream.formats.arrays import npy
from keras_stream.scene import Window
from keras_stream.storage.derived import DerivedFiles
from keras_stream.storage.extent import Extent
from keras_stream.storage.local import Storage
from keras_stream.storage.rasters import RawRaster, decoded_once, strides_of

CHUNK_CACHE_BYTES = 128 << 20
# From this size on, a system call per row beats mapping, which would grow the page tables.
_LEAST_READ_ROW = 1 << 14
_LEAST_COPIED_ROW = 1 << 20
_MOST_ATTEMPTS = 10
_lock = threading.Lock()


class ArrayStore:
    """Reads the rows of one array.

    Each read ends with a look at the file, so that it notices a change to anything that was read.
    """

    can_reopen = True
    """Whether a worker process can open the data by itself."""
    inflation = 0.0
    """How many rows are inflated for each one read at random, beyond what is kept in memory."""
    is_open_for_writing = False
    """Whether the user's handle can write, perhaps to other parts of the file than these rows."""
    _watched = ""
    """For a folder: the file in it that holds the shape and dtype."""

    def __init__(self, array: Any, path: str = "", given: Any = None) -> None:
        self.shape = tuple(array.shape)
        dtype = np.dtype(array.dtype)
        self.stored_dtype = dtype
        self.dtype = np.dtype(object) if dtype.kind in "OSUT" else dtype.newbyteorder("=")
        self.row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        self._path = path and Storage().locate(path)
        self.place: tuple[Any, ...] = (os.path.realpath(self._path),) if path else ()
        """Which file this is, and which array in it."""
        self._inode = path and os.stat(path).st_ino
        self._known: tuple[int, ...] = ()
        self._given = given  # The user's own handle.
        self._handle: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_given": None, "_handle": None}

    def read(self, indices: Array, out: Array) -> bool:
        """Copy these rows to `out`, and say whether the file was edited in place.

        After an edit, all of the rows are new ones.
        """
        return self._of_one_version(indices, self._copy, indices, out)

    def read_window(self, row: int, window: Window, out: Array) -> bool:
        """As `read`, for a part of one row."""
        return self._of_one_version(np.array([row]), self._copy_window, row, window, out)

    def _of_one_version(self, indices: Array, copy: Callable[..., None], *what: Any) -> bool:
        first = self._known
        for _ in range(_MOST_ATTEMPTS):
            known = self._known
            try:
                copy(*what)
            except Exception:
                now = self._look(indices)
                if now == known:
                    raise
            else:
                now = self._look(indices)
                if now == known:
                    return known[:2] != first[:2]  # `chmod` moves only the change time.
            self._take_up(now, same_file=True)
        raise self._changed("keeps changing")

    def stamp(self) -> bytes:
        """A value that changes with the file, for the price of one system call."""
        return b"%d %d %d" % self._stat() if self._path else b""

    def version(self) -> object:
        """A value that changes whenever the data does; `None` if that cannot be told."""
        return None

    def refresh(self) -> None:
        """Take up the file as it is now. It may be another one, unless the user holds the old."""
        if self._path:
            self._take_up(self._look(None), same_file=self._is_held())

    def _copy(self, indices: Array, out: Array) -> None:
        raise NotImplementedError

    def _copy_window(self, row: int, window: Window, out: Array) -> None:
        raise NotImplementedError

    def _reopen(self, same_file: bool) -> None:
        """Check the file with `_check_form`, and drop all that was kept of it."""

    def _is_held(self) -> bool:
        return self._given is not None

    def _stat(self) -> tuple[int, ...]:
        try:
            status = os.stat(self._path + self._watched)
        except OSError as error:
            raise self._changed(f"was removed or cannot be reached ({error.strerror})") from error
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _look(self, indices: Array | None) -> tuple[int, ...]:
        return self._stat() if self._path else ()

    def _take_up(self, now: tuple[int, ...], same_file: bool) -> None:
        with _lock:
            try:
                inode = os.stat(self._path).st_ino
                # Mounted buckets renumber the inodes of files that have not changed.
                if same_file and inode != self._inode and self._known not in ((), now):
                    raise DataError("another file took its name")
                self._reopen(same_file)
            except (OSError, ValueError, KeyError) as error:
                raise self._changed(f"has changed: {str(error).rstrip('.')}") from error
            self._known = now
            self._inode = inode

    def _check_form(self, found: Any) -> None:
        if (found.shape, found.dtype) != (self.shape, self.stored_dtype):
            raise DataError(f"it now holds {found.dtype} {found.shape}")

    def _changed(self, change: str) -> StorageError:
        return StorageError(
            f"{self._path!r} held {self.stored_dtype} {self.shape} when the sequence was made, but "
            f"{change}. Once it is complete, open it and make the sequence again."
        )


class MemoryStore(ArrayStore):
    """An array that only this process has, perhaps in a `memmap` that no name leads to."""

    can_reopen = False

    def __init__(self, array: Array, memmap: Any = None) -> None:
        super().__init__(array, given=memmap)
        self.array = array

    def __getstate__(self) -> dict[str, Any]:
        self.version()
        # Only contiguous arrays are shared between workers rather than copied to each.
        return {**super().__getstate__(), "array": np.ascontiguousarray(self.array)}

    def read(self, indices: Array, out: Array) -> bool:
        self.version()
        _gather(self.array, indices, out)
        return False

    def read_window(self, row: int, window: Window, out: Array) -> bool:
        self.version()
        out[...] = self.array[row][window]
        return False

    def version(self) -> None:
        if self._given is not None:  # Whoever asks is about to touch the array.
            npy.check_not_cut(self._given)


def _gather(array: Array, indices: Array, out: Array) -> None:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype == out.dtype:
        array.take(indices, axis=0, out=out, mode="clip")  # "raise" would go through a buffer.
    else:
        out[...] = array[indices]


class FileStore(ArrayStore):
    """A `.npy` file, or any strided view of the file behind a `memmap`."""

    _is_view = False

    def __init__(self, path: str, layout: npy.ArrayLayout, memmap: Any = None) -> None:
        npy.check_rows(layout)
        layout.check_fits(path, os.path.getsize(path))
        super().__init__(layout, path, memmap)
        self._view = layout if memmap is not None or self._is_view else None
        self.is_open_for_writing = memmap is not None and memmap.mode != "r"
        self._header = npy.header_text(path)
        self.place += (None if self._view is None else (layout.offset, layout.strides),)
        self.refresh()

    def version(self) -> object:
        if self._given is not None and self._given.mode != "r":
            self._given.flush()  # Only the first write to a page since then moves the file's times.
        return os.path.realpath(self._path), self._stat()

    def _reopen(self, same_file: bool) -> None:
        header = npy.header_text(self._path)
        layout = self._view or npy.read_layout(self._path)
        self._check_form(layout)
        if same_file and header != self._header:
            raise DataError(f"its header is now {header[10:].strip()!r}")
        layout.check_fits(self._path, os.path.getsize(self._path))
        packed = layout.strides[1:] == strides_of(self.shape, layout.dtype)[1:]
        self._direct = packed and layout.dtype == self.dtype and self.row_bytes >= _LEAST_READ_ROW
        self._header = header
        self._layout = layout
        self._handle, self._mapped_size = None, 0
        self._bytes = Extent(Storage(), self._path, 0, os.path.getsize(self._path))

    def _copy_window(self, row: int, window: Window, out: Array) -> None:
        shape, dtype, offset, (step, *strides) = self._layout
        RawRaster(self._bytes, offset + row * step, shape[1:], dtype, strides).read_into(
            window, out
        )

    def _copy(self, indices: Array, out: Array) -> None:
        shape, dtype, offset, strides = self._layout
        if self._direct:
            rows = out.reshape(len(out), -1).view(np.uint8)
            with open(self._path, "rb") as file:
                for row, index in zip(rows, indices.tolist(), strict=True):
                    file.seek(offset + index * strides[0])
                    if file.readinto(row.data) != len(row):
                        raise self._changed("is truncated")
            return
        array = self._handle
        # Touching a mapping past the end of its file would kill the process.
        if array is None or os.stat(self._path).st_size < self._mapped_size:
            with open(self._path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                self._layout.check_fits(self._path, size)
                memory = np.frombuffer(map_to_read(file.fileno(), size), np.uint8)
            array = self._handle = np.ndarray(shape, dtype, memory, offset, strides)
            self._mapped_size = size
        _gather(array, indices, out)


class MemberStore(FileStore):
    """An array in an archive. It has its place in only one version, so no edit is followed."""

    _is_view = True

    def __init__(self, extent: Extent, layout: npy.ArrayLayout) -> None:
        self._extent = extent
        super().__init__(extent.storage.locate(extent.path), layout)

    def _stat(self) -> tuple[int, ...]:
        self._extent.storage.close()  # Rows are read by name, so the check must go by name too.
        self._extent.storage.check_pinned([self._extent.path])
        return super()._stat()


class ChunkedStore(ArrayStore):
    """Reads whole runs of rows, as they are stored, and keeps the latest ones inflated."""

    def __init__(self, dataset: Any, path: str = "", given: Any = None) -> None:
        super().__init__(dataset, path, given)
        self.can_reopen = bool(path)
        self._adopt(dataset)
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": OrderedDict()}

    def version(self) -> object:
        # An edit would go unseen, so nothing outlives a pass.
        self._kept: OrderedDict[int, Array] = OrderedDict()
        return None

    def _adopt(self, dataset: Any) -> None:
        self._check_form(dataset)
        rows = (getattr(dataset, "chunks", None) or (1,))[0]
        self._run = min(rows if isinstance(rows, int) else rows[0], self.shape[0])
        fits_in_cache = self.shape[0] * self.row_bytes <= CHUNK_CACHE_BYTES
        self.inflation = 0 if fits_in_cache else self._run
        self._handle = dataset
        # A new one, since another thread may be about to add old rows to the last.
        self._kept = OrderedDict()
        chunks = getattr(dataset, "chunks", None) or ()
        has_whole_rows = all(map(operator.ge, chunks[1:], self.shape[1:])) and bool(chunks)
        self._inflates_scenes = has_whole_rows and self.row_bytes >= _LEAST_COPIED_ROW
        self._copies: list[DerivedFiles | None] = []

    def _copy_window(self, row: int, window: Window, out: Array) -> None:
        """Where each window would inflate all of its row, that row gets a copy."""
        copies = self._copies
        if not copies:
            version = self.version() if self._inflates_scenes else None
            is_steady = version is not None and not self.is_open_for_writing
            copies.append(DerivedFiles(self.place[0], version) if is_steady else None)
        if (store := copies[0]) is None:
            out[...] = self._dataset()[row, *window]
        else:
            copy = decoded_once(store, (self.place[1:], row), lambda: self._dataset()[row])
            copy.read_into(window, out)

    def _dataset(self) -> Any:
        return self._handle

    def _copy(self, indices: Array, out: Array) -> None:
        kept, size = self._kept, self._run
        if size == 1 and self._copy_slices(indices, out):
            return
        rows_by_run = defaultdict(list)
        for row, run in enumerate((indices // size).tolist()):
            rows_by_run[run].append(row)
        for run, rows in sorted(rows_by_run.items()):
            if size * self.row_bytes > 4 * CHUNK_CACHE_BYTES:
                # The run would not fit. Asked for all rows at once, the library goes by chunks.
                wanted, places = np.unique(indices[rows], return_inverse=True)
                first, last = wanted[[0, -1]].tolist()
                chosen = slice(first, last + 1) if last - first < len(wanted) else wanted
                out[rows] = self._dataset()[chosen][places]
            else:
                at = rows[0] if len(rows) == 1 else np.array(rows)  # A number is far quicker.
                out[at] = self._rows_of(run, size, kept)[indices[at] - run * size]

    def _copy_slices(self, indices: Array, out: Array) -> bool:
        """Copy rows that come in even steps, as in windows, with one read for each stretch.

        Returns False, having copied nothing, if the first step does not rise.
        """
        steps = np.diff(indices.astype(np.int64))
        if not len(steps) or steps[0] < 1:
            return False
        step = int(steps[0])
        bounds = [0, *(np.flatnonzero(steps != step) + 1).tolist(), len(indices)]
        for start, end in itertools.pairwise(bounds):
            out[start:end] = self._dataset()[int(indices[start]) : int(indices[end - 1]) + 1 : step]
        return True

    def _rows_of(self, run: int, size: int, kept: OrderedDict[int, Array]) -> Array:
        with _lock:
            if run in kept:
                kept.move_to_end(run)
                return kept[run]
        rows = np.asarray(self._dataset()[run * size : (run + 1) * size])
        if size > 1:
            with _lock:
                kept[run] = rows
                while len(kept) > max(1, CHUNK_CACHE_BYTES // max(1, size * self.row_bytes)):
                    kept.popitem(last=False)
        return rows
