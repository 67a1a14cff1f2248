"""Memory that two processes can map, and a worker's recycled buffers in it."""

import itertools
import math
import mmap
import os
import pickle
import secrets
import sys
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_stream._util import network_waits
from keras_stream._util.mapping import map_through_libc
from keras_stream._util.trees import Array
from keras_stream.errors import sample_error

_numbers = itertools.count()
_ALIVE = 1


class Handle(NamedTuple):
    """What another process needs to map a segment, beside its file descriptor on POSIX."""

    number: int
    size: int
    tag: str = ""
    copy_on_write: bool = False


class Segment:
    """A block of mapped memory. It has no name that could outlive the processes that map it."""

    def __init__(self, handle: Handle, memory: Any, descriptor: int | None = None) -> None:
        self.handle = handle
        self.memory = memory
        self.descriptor = descriptor
        self.address: int = self.as_array().ctypes.data

    @classmethod
    def private(cls, size: int) -> "Segment":
        """Page-aligned memory for this process alone."""
        return cls(Handle(next(_numbers), size), mmap.mmap(-1, size, access=mmap.ACCESS_COPY))

    @classmethod
    def shared(cls, size: int, copy_on_write: bool = False) -> "Segment":
        """Memory that other processes can map. With `copy_on_write`, their writes stay theirs."""
        handle = Handle(next(_numbers), size, copy_on_write=copy_on_write)
        if sys.platform == "win32":
            handle = handle._replace(tag=f"keras_stream_{secrets.token_hex(16)}")
            memory = mmap.mmap(-1, size + 1, tagname=handle.tag)
            memory[size] = _ALIVE
            return cls(handle, memory)
        descriptor = _nameless_file(size)
        return cls(handle, map_through_libc(descriptor, size, mmap.MAP_SHARED), descriptor)

    @classmethod
    def attach(cls, handle: Handle, descriptor: int | None) -> "Segment":
        """Map another process's segment. Raises `EOFError` if it has died with that process."""
        if sys.platform == "win32":
            access = mmap.ACCESS_COPY if handle.copy_on_write else mmap.ACCESS_WRITE
            memory = mmap.mmap(-1, handle.size + 1, tagname=handle.tag, access=access)
            if memory[handle.size] != _ALIVE:  # A name that is gone opens as new, empty memory.
                raise EOFError
            return cls(handle, memory)
        assert descriptor is not None
        try:
            flags = mmap.MAP_PRIVATE if handle.copy_on_write else mmap.MAP_SHARED
            return cls(handle, map_through_libc(descriptor, handle.size, flags))
        finally:
            os.close(descriptor)

    def as_array(self) -> Array:
        return np.frombuffer(self.memory, np.uint8, self.handle.size)

    def close_descriptor(self, close: Callable[[int], None] = os.close) -> None:
        """Close the descriptor, once the segment has been sent. The mapping stays."""
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            close(descriptor)  # Bound early: at exit, `os` may be gone before the last segment.

    __del__ = close_descriptor


def _nameless_file(size: int) -> int:
    # memfd is not limited by /dev/shm, which is 64 MB in Docker and kills with SIGBUS when full.
    if hasattr(os, "memfd_create") and not os.environ.get("KERAS_STREAM_PORTABLE"):
        descriptor = os.memfd_create("keras_stream")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


# What a marker holds while no single item is being read.
IDLE, WHOLE_TASK = -2, -1
MARKER_BYTES = 24

Banned: TypeAlias = dict[int, tuple[str, str]]
"""Items that must not be read again, with the reason and the built-in error to raise."""
Handler: TypeAlias = Callable[[Any, "Workspace"], Any]

# TensorFlow and JAX use a batch in place, without a copy, when it starts on such a boundary.
ALIGNMENT = 64
# Smaller arrays are cheaper to copy than to lend, and a kept label must not pin a large buffer.
SMALLEST_LENT = 32 * 1024


class Marker:
    """Which item a worker is reading and since when, readable after the worker has died."""

    def __init__(self, memory: Any) -> None:
        self._values = memoryview(memory).cast("d")

    def set(self, item: int) -> None:
        self._values[1] = time.monotonic()
        self._values[0] = item

    def set_on_network(self, waiting: bool) -> None:
        self._values[1] = time.monotonic()
        self._values[2] = waiting

    def get(self) -> tuple[int, float]:
        return int(self._values[0]), self._values[1]

    @property
    def on_network(self) -> bool:
        return bool(self._values[2])


class Packed(NamedTuple):
    """A pickle whose large arrays stay in segments, as (segment number, offset, size)."""

    pickled: bytes
    spans: list[tuple[int, int, int]]

    def unpack(self, roots: dict[int, Array], copy: bool = False) -> Any:
        buffers = [roots[number][offset : offset + size] for number, offset, size in self.spans]
        if copy:
            buffers = [aligned_copy(buffer) for buffer in buffers]
        return pickle.loads(self.pickled, buffers=buffers)


def aligned_size(size: int) -> int:
    return size + -size % ALIGNMENT


def aligned_copy(data: Array) -> Array:
    room = np.empty(data.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(data.shape, data.dtype, room, -room.ctypes.data % ALIGNMENT)
    copy[...] = data
    return copy


def lend(segment: Segment, on_return: Callable[[Segment], None]) -> Array:
    """View a segment, and call `on_return` once the last array derived from the view is gone."""
    root = segment.as_array()
    weakref.finalize(root, on_return, segment).atexit = False
    return root


class Workspace:
    """Hands out aligned arrays for one task at a time. Fresh memory costs more than decoding."""

    def __init__(
        self, new_segment: Callable[[int], Segment], marker: Marker, isolated: bool = False
    ) -> None:
        self.isolated = isolated
        self.marker = marker
        self.mark = marker.set
        self.after_crash = False
        """True if the task is being redone, so that all its work must be traceable to an item."""
        self.banned: Banned = {}
        self.returned: deque[Segment] = deque()
        self.dropped: list[int] = []
        self._new_segment = new_segment
        self._in_use: list[Segment] = []
        self._filled = 0
        self._task_bytes = 0
        self._last_task_bytes = 0

    def run(self, handler: "Handler", task: Any, after_crash: bool) -> Any:
        self.after_crash = after_crash
        network_waits.listener.set(self.marker.set_on_network)
        self.mark(WHOLE_TASK)
        return handler(task, self)

    def begin(self, item: int) -> None:
        """Take the blame for a crash or a time-out from here on. Raises if it has had one."""
        if item in self.banned:
            raise sample_error(*self.banned[item])
        self.mark(item)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST_LENT or dtype.hasobject:
            return np.empty(shape, dtype)
        padded = aligned_size(size)
        if not self._in_use or self._filled + padded > self._in_use[-1].handle.size:
            # Room for what the last task took. Past that it doubles, so that segments are few.
            expected = self._last_task_bytes - self._task_bytes
            room = expected if expected > 0 else self._task_bytes
            self._in_use.append(self._take(max(padded, room)))
            self._filled = 0
        array = np.ndarray(shape, dtype, self._in_use[-1].memory, self._filled)
        self._filled += padded
        self._task_bytes += padded
        return array

    def pack(self, value: Any) -> tuple[Packed, list[Segment]]:
        """End the task. The segments that `value` needs are lent until put into `returned`."""
        spans: list[tuple[int, int, int]] = []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes < SMALLEST_LENT:
                return True
            spans.append(self._locate(np.frombuffer(raw, np.uint8)))
            return False

        pickled = pickle.dumps(value, protocol=5, buffer_callback=keep_in_pickle)
        needed = {number for number, _, _ in spans}
        lent = [segment for segment in self._in_use if segment.handle.number in needed]
        self.returned.extend(segment for segment in self._in_use if segment not in lent)
        self._in_use = []
        self._last_task_bytes, self._task_bytes = self._task_bytes, 0
        return Packed(pickled, spans), lent

    def _locate(self, data: Array) -> tuple[int, int, int]:
        address = data.ctypes.data
        for segment in self._in_use:
            if 0 <= address - segment.address < segment.handle.size:
                return segment.handle.number, address - segment.address, data.size
        copy = self.allocate(data.shape, data.dtype)
        copy[...] = data
        return self._locate(copy)

    def _take(self, size: int) -> Segment:
        while self.returned:
            segment = self.returned.pop()  # The latest is likeliest to be in the CPU cache.
            if segment.handle.size >= size:
                return segment
            self.dropped.append(segment.handle.number)
        # Untouched pages cost nothing, and the room lets batches of varying size fit.
        return self._new_segment(1 << (size - 1).bit_length())


def private_workspace(banned: Banned) -> Workspace:
    workspace = Workspace(Segment.private, Marker(bytearray(MARKER_BYTES)))
    workspace.banned = banned
    workspace.mark(IDLE)
    return workspace
