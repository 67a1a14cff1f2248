"""Digests that are the same in every run. Splits and resume state hold them, so they must stay.

Of a user's code, only what is named directly counts. No digest of code can be complete, so
whatever rests on one also makes a few samples anew and compares them. `digest_of` includes the
names of classes and modules, so what must outlive a rename is never given an object of ours.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import xxhash

from keras_stream._util.trees import Array


def hash_names(names: Iterable[bytes]) -> Array:
    """A 64-bit hash of each name."""
    digests = bytearray()
    for name in names:
        digests += hashlib.blake2b(name, digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def hash_rows(paths: Sequence[str], files: Array, rows: Array) -> Array:
    """A hash for each row of one of these files, which stays the same if their folder moves."""
    root = len(os.path.commonprefix([os.path.dirname(path) for path in paths]))  # noqa: RUF071
    names = (os.fsencode(path[root:].lstrip("/\\").replace("\\", "/")) for path in paths)
    return np.asarray(hash_names(names)[files] + rows.astype(np.uint64))


def row_identities(paths: Sequence[str], files: Array, rows: Array) -> Array:
    """A number that names each row. The rows of a lone file keep theirs if it is renamed."""
    return hash_rows(paths, files, rows) if len(paths) > 1 else rows


def digest_of(value: Any) -> str:
    """A digest of any value, with the code of the user's functions and classes in it."""
    state = xxhash.xxh3_128()
    _feed(state, value, {})
    return str(state.hexdigest())


def attributes_of(value: object) -> dict[str, Any]:
    """The attributes of the instance itself, in its dict or in slots."""
    members = (item for base in type(value).__mro__ for item in vars(base).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    filled = {
        name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
    }
    return {**filled, **getattr(value, "__dict__", {})}


def is_library(module_name: object) -> bool:
    """Whether a module is installed code, as opposed to the user's own."""
    name = str(module_name).partition(".")[0]
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return name in sys.stdlib_module_names or "-packages" in path or name == "keras_stream"


def _feed(state: Any, value: Any, seen: dict[int, tuple[int, Any]]) -> None:
    if value is None or isinstance(value, str | bytes | int | float | complex | os.PathLike):
        state.update(ascii(value).encode() + b"\0")
    elif id(value) in seen:
        state.update(b"again %d\0" % seen[id(value)][0])
    else:
        if not isinstance(value, tuple):  # Whether equal tuples are one object is chance.
            seen[id(value)] = (len(seen), value)
        state.update(f"<{type(value).__name__}".encode())
        for part in _parts(value):
            _feed(state, part, seen)
        state.update(b">")


def _parts(value: Any) -> list[Any]:
    if isinstance(value, np.memmap) and value.filename:
        if value.mode != "r":
            value.flush()  # Only the first write to a page since then moves the file's times.
        status = os.stat(value.filename)
        place = value.ctypes.data - np.frombuffer(value._mmap, np.uint8).ctypes.data  # type: ignore[attr-defined]
        layout = (value.offset, place, value.shape, value.strides, value.dtype.str)
        return [value.filename, status.st_mtime_ns, status.st_ctime_ns, layout]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return [str(value.dtype), value.shape, xxhash.xxh3_128_digest(content)]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, set | frozenset):
        return sorted(map(digest_of, value))
    if isinstance(value, ModuleType):
        return [value.__name__, str(vars(value).get("__version__"))]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType | type) and is_library(value.__module__):
        return [value.__module__, value.__qualname__]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, named_by(value)]
    if isinstance(value, type):
        own = {
            k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc")) or callable(v)
        }
        return [value.__qualname__, value.__bases__, own]
    if isinstance(value, property | staticmethod | classmethod):
        return [getattr(value, "fget", None) or getattr(value, "__func__", None)]
    with contextlib.suppress(Exception):  # Locks and open files have no state to speak of.
        reduced = value.__reduce_ex__(4)
        items = [list(part) if hasattr(part, "__next__") else part for part in reduced]
        return [type(value), *items]
    return [type(value), getattr(value, "__dict__", None)]


def named_by(function: FunctionType) -> list[Any]:
    """The globals and closure variables of a user's function; nothing for that of a library."""
    if is_library(function.__module__):
        return []
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            named.append(cell.cell_contents)
    return named
