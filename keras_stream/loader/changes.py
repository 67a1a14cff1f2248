"""Notices that the user has changed what the workers or the cache were given."""

import contextlib
import dis
import functools
import numbers
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from keras_stream._util.digest import attributes_of, is_library
from keras_stream._util.trees import spread

# A look at one attribute ends here, so that it stays quick for a source that holds all its data.
_MOST_BYTES, _MOST_OBJECTS = 64 << 20, 10_000
_LARGEST_WHOLE_ARRAY, _PIECES, _PIECE_VALUES = 16 << 20, 256, 256
_DEEPEST = 4

_Name = tuple[Any, ...]
"""The number of a watched object, then the attributes that lead to a value."""


class Change(NamedTuple):
    """What differs since the last look."""

    settings: list[str]
    """Attributes that only the user can have changed."""
    is_suspect: bool = False
    """Whether something else differs, which reading also writes to, such as a buffer."""


class Changes:
    """Watches some objects attribute by attribute, also those of the user's objects in them."""

    def __init__(self, objects: Callable[[], list[object]]) -> None:
        self._objects = objects
        self._by_reading: set[_Name] = set()
        self._values: dict[_Name, object] = {}
        self._digests: dict[_Name, bytes] = {}
        self._settings: list[tuple[_Name, object]] = []
        self._look()

    def found(self, thorough: bool) -> Change:
        """Only a `thorough` look sees changes in place."""
        if not thorough and all(
            getattr(owner, name[-1], None) is self._values[name] for name, owner in self._settings
        ):
            return Change([])
        changed = self._look()
        settings = sorted(".".join(name[1:]) for name in changed - self._by_reading)
        # A number that reading changes is a counter.
        others = (self._values.get(name) for name in changed & self._by_reading)
        return Change(settings, any(not isinstance(value, numbers.Number) for value in others))

    @contextlib.contextmanager
    def by_reading(self) -> Iterator[None]:
        """What changes meanwhile, such as a dict that fills up, is no setting."""
        try:
            yield
        finally:
            self._by_reading |= {name for name in self._look() if name[1:]}
            self._settings = [it for it in self._settings if it[0] not in self._by_reading]

    def _look(self) -> set[_Name]:
        self._values, self._settings, old = {}, [], self._digests
        self._digests = {}
        for number, value in enumerate(self._objects()):
            self._visit((number,), value)
        new = self._digests
        return {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}

    def _visit(self, name: _Name, value: object) -> None:
        kind: Any = type(value)
        is_open = len(name) == 1 or (len(name) < _DEEPEST and not is_library(kind.__module__))
        is_open &= not isinstance(value, FunctionType | type | list | dict | tuple | np.ndarray)
        is_open &= not _is_of_keras(kind)
        attributes = {**_class_attributes(kind), **attributes_of(value)} if is_open else {}
        self._values[name] = value
        self._digests[name] = kind.__qualname__.encode() if attributes else _digest(value)
        for attribute, inner in attributes.items():
            own = (*name, attribute)
            if name in self._by_reading or attribute in _assigned_by_reading(kind):
                self._by_reading.add(own)
            if own not in self._by_reading and getattr(value, attribute, None) is inner:
                self._settings.append((own, value))
            self._visit(own, inner)


def _class_attributes(kind: type) -> dict[str, Any]:
    own = [base for base in reversed(kind.__mro__) if not is_library(base.__module__)]
    items = (item for base in own for item in vars(base).items() if item[0][0] != "_")
    return {name: value for name, value in items if not hasattr(value, "__get__")}


@functools.lru_cache(maxsize=256)
def _assigned_by_reading(kind: type) -> frozenset[str]:
    """The attributes that reading a sample may assign, such as a file opened on first use."""
    waiting, seen, assigned = ["__getitem__", "__call__"], set(), set()
    while waiting:
        seen.add(name := waiting.pop())
        for base in kind.__mro__:
            member = vars(base).get(name)
            if isinstance(member, functools.cached_property):
                assigned.add(name)
            function = getattr(member, "fget", None) or getattr(member, "func", member)
            if isinstance(function, FunctionType):
                steps = dis.get_instructions(function)
                assigned |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
                waiting += set(function.__code__.co_names) - seen
    return frozenset(assigned)


class _Enough(Exception):
    """The look has reached its limit."""


class _Digest:
    """The file that a value is pickled into."""

    def __init__(self) -> None:
        self.state, self._bytes = xxhash.xxh3_128(), 0

    def write(self, data: Any) -> None:
        self.state.update(data)
        self._bytes += memoryview(data).nbytes
        if self._bytes > _MOST_BYTES:
            raise _Enough


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sees what a worker would be sent, but only pieces of large arrays, and nothing of models."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, protocol=5)
        self._digest, self._objects = digest, 0

    def reducer_override(self, value: Any) -> Any:
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise _Enough
        if _is_of_keras(type(value)):  # Its pickle holds the time of day.
            return int, (id(value),)
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            return super().reducer_override(value)
        if value.nbytes <= _LARGEST_WHOLE_ARRAY:
            self._digest.write(value.tobytes())
        else:
            for start in spread(value.size - _PIECE_VALUES, _PIECES).tolist():
                self._digest.write(value.flat[start : start + _PIECE_VALUES].tobytes())
        return str, (f"{value.dtype.str} {value.shape}",)


def _is_of_keras(kind: type) -> bool:
    return any(str(base.__module__).startswith("keras.") for base in kind.__mro__)


def _digest(value: object) -> bytes:
    digest = _Digest()
    with contextlib.suppress(Exception):  # What came before a lock or an open file still counts.
        _Pickler(digest).dump(value)
    return bytes(digest.state.digest())
