"""Blocks of memory that two processes can map. None has a name that could outlive them."""

import itertools
import mmap
import os
import secrets
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_stream.tree import Array

_numbers = itertools.count()


class Handle(NamedTuple):
    """What another process needs to map a segment, beside its file descriptor on POSIX."""

    number: int
    size: int
    tag: str = ""
    copy_on_write: bool = False


class Segment:
    def __init__(self, handle: Handle, memory: mmap.mmap, descriptor: int | None = None) -> None:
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
        """With `copy_on_write`, what other processes write stays their own."""
        handle = Handle(next(_numbers), size, copy_on_write=copy_on_write)
        if sys.platform == "win32":
            handle = handle._replace(tag=f"keras_stream_{secrets.token_hex(16)}")
            return cls(handle, mmap.mmap(-1, size, tagname=handle.tag))
        descriptor = _nameless_file(size)
        return cls(handle, mmap.mmap(descriptor, size), descriptor)

    @classmethod
    def attach(cls, handle: Handle, descriptor: int | None) -> "Segment":
        access = mmap.ACCESS_COPY if handle.copy_on_write else mmap.ACCESS_WRITE
        if sys.platform == "win32":
            return cls(handle, mmap.mmap(-1, handle.size, tagname=handle.tag, access=access))
        assert descriptor is not None
        try:
            return cls(handle, mmap.mmap(descriptor, handle.size, access=access))
        finally:
            os.close(descriptor)

    def as_array(self) -> Array:
        return np.frombuffer(self.memory, np.uint8)

    def close_descriptor(self, close: Callable[[int], None] = os.close) -> None:
        """Call once the segment has been sent; the mapping stays."""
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
