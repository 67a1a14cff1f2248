"""Notices that the user has changed what the workers or the cache were given."""

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from keras_stream._util.trees import spread

# A look at one attribute ends here, so that it stays quick for a source that holds all its data.
_MOST_BYTES, _MOST_OBJECTS = 64 << 20, 10_000
_LARGEST_WHOLE_ARRAY, _PIECES, _PIECE_VALUES = 16 << 20, 256, 256

_Name = tuple[int, str]


class Changes:
    """Watches some objects attribute by attribute, but not those that reading itself changes."""

    def __init__(self, objects: Callable[[], list[object]]) -> None:
        self._objects = objects
        self._ignored: set[_Name] = set()
        self._owners: list[object] = []
        self._values: dict[_Name, object] = {}
        self._digests: dict[_Name, bytes] = {}
        self._look()

    def found(self, thorough: bool) -> list[str]:
        """What has changed since the last call. Only a `thorough` look sees changes in place."""
        if not thorough:
            old, new = self._values, _attributes(self._owners)
            if all(old.get(name, old) is new[name] for name in new.keys() - self._ignored):
                return []
        return sorted(name for _, name in self._look() - self._ignored)

    @contextlib.contextmanager
    def by_reading(self) -> Iterator[None]:
        """What changes meanwhile, such as a file opened on first use, is no setting."""
        try:
            yield
        finally:
            self._ignored |= {name for name in self._look() if name[1]}

    def _look(self) -> set[_Name]:
        self._owners = self._objects()
        self._values, old = _attributes(self._owners), self._digests
        whole = {(at, ""): it for at, it in enumerate(self._owners) if not _settings(it)}
        self._digests = new = {n: _digest(it) for n, it in {**whole, **self._values}.items()}
        return {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}


def _settings(owner: object) -> dict[str, object]:
    return {} if isinstance(owner, FunctionType) else getattr(owner, "__dict__", {}).copy()


def _attributes(owners: list[object]) -> dict[_Name, object]:
    return {(at, n): it for at, owner in enumerate(owners) for n, it in _settings(owner).items()}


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
    """Sees what a worker would be sent, but only pieces of large arrays."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, protocol=5)
        self._digest, self._objects = digest, 0

    def reducer_override(self, value: Any) -> Any:
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise _Enough
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            return super().reducer_override(value)
        if value.nbytes <= _LARGEST_WHOLE_ARRAY:
            self._digest.write(value.tobytes())
        else:
            for start in spread(value.size - _PIECE_VALUES, _PIECES).tolist():
                self._digest.write(value.flat[start : start + _PIECE_VALUES].tobytes())
        return str, (f"{value.dtype.str} {value.shape}",)


def _digest(value: object) -> bytes:
    digest = _Digest()
    with contextlib.suppress(Exception):  # What came before a lock or an open file still counts.
        _Pickler(digest).dump(value)
    return bytes(digest.state.digest())
