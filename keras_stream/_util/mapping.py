"""Maps of files that keep no descriptor. `mmap.mmap` keeps one, and macOS allows only 256."""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any


@functools.cache
def _libc() -> Any:
    libc, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = [pointer, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype, libc.munmap.argtypes = pointer, [pointer, size]
    libc.madvise.argtypes = [pointer, size, ctypes.c_int]
    return libc


def map_through_libc(descriptor: int, size: int, flags: int, writable: bool = True) -> Any:
    """The start of a file as an array of ctypes. This is not for Windows."""
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = _libc().mmap(None, size, access, flags, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise MemoryError(f"{size:,} bytes cannot be mapped: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return memory


def map_to_read(descriptor: int, size: int, read_ahead: bool = True) -> memoryview:
    """The first `size` bytes of a file. Touching any that it lacks by then kills the process."""
    if not size:
        return memoryview(b"")
    if sys.platform == "win32":
        return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))
    try:
        memory = map_through_libc(descriptor, size, mmap.MAP_SHARED, writable=False)
    except MemoryError as error:
        raise OSError(ctypes.get_errno(), str(error)) from None
    if not read_ahead:
        _libc().madvise(memory, size, mmap.MADV_RANDOM)
    return memoryview(memory).cast("B").toreadonly()


def forget_pages(memory: memoryview) -> None:
    """Leave to the system's cache the pages that were read through a part of a `map_to_read`."""
    if isinstance(memory.obj, ctypes.Array):
        _libc().madvise(memory.obj, len(memory.obj), mmap.MADV_DONTNEED)
