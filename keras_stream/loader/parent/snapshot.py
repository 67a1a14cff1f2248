"""A digest of a value, to tell within one process whether the value has changed."""

import contextlib
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from keras_stream._util.digest import digest_of
from keras_stream._util.generators import is_generator
from keras_stream._util.trees import Array, spread

# The limits of a quick look.
_MOST_BYTES, _MOST_OBJECTS = 64 << 20, 10_000
_LARGEST_WHOLE_ARRAY, _PIECES, _PIECE_VALUES = 16 << 20, 256, 256
_BUFFER_VALUES = 1 << 16


def snapshot(value: object, of_everything: bool) -> tuple[bytes, bool]:
    """The digest, and whether it covers all of the value. Only `of_everything` is sure to."""
    digest = _Digest(of_everything)
    with contextlib.suppress(Exception):  # What came before still counts.
        _Pickler(digest).dump(value)
    return bytes(digest.state.digest()), digest.is_whole


def is_of_keras(kind: type) -> bool:
    return any(str(base.__module__).startswith("keras.") for base in kind.__mro__)


class _Enough(Exception):
    """A quick look has reached its limit."""


class _Digest:
    """The file that a value is pickled into."""

    def __init__(self, of_everything: bool) -> None:
        self.state, self.is_whole = xxhash.xxh3_128(), True
        self._of_everything, self._bytes, self._objects = of_everything, 0, 0

    def write(self, data: Any) -> None:
        self.state.update(data)
        self._bytes += memoryview(data).nbytes
        self._check_limits()

    def count_object(self) -> None:
        self._objects += 1
        self._check_limits()

    def _check_limits(self) -> None:
        if not self._of_everything and (self._bytes > _MOST_BYTES or self._objects > _MOST_OBJECTS):
            self.is_whole = False
            raise _Enough

    def add_array(self, array: Array) -> None:
        is_large = array.nbytes > _LARGEST_WHOLE_ARRAY
        if is_large and isinstance(array, np.memmap) and array.filename and array.mode != "c":
            self._add_pieces(array)
            with contextlib.suppress(OSError):  # The file's times tell of an edit.
                self.write(digest_of(array).encode())
        elif is_large and not self._of_everything:
            self._add_pieces(array)
            self.is_whole = False
        elif array.nbytes <= _BUFFER_VALUES:
            self.write(array.tobytes())
        else:
            self._add_in_place(np.asarray(array))

    def _add_pieces(self, array: Array) -> None:
        for start in spread(array.size - _PIECE_VALUES, _PIECES).tolist():
            self.write(array.flat[start : start + _PIECE_VALUES].tobytes())

    def _add_in_place(self, array: Array) -> None:
        # An axis that is only broadcast holds one value.
        stored = array[tuple(slice(None) if step else slice(1) for step in array.strides) or ...]
        chunks: Any = np.nditer(stored, ["external_loop", "buffered"], buffersize=_BUFFER_VALUES)
        for chunk in chunks:
            self.write(np.ascontiguousarray(chunk).view(np.uint8))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sees what a worker would be sent, but only the identity of a model, generator or file."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, protocol=5)
        self._digest = digest

    def reducer_override(self, value: Any) -> Any:
        self._digest.count_object()
        kind = type(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._digest.add_array(value)
            return str, (f"{value.dtype.str} {value.shape}",)
        # A model's pickle holds the time of day, and workers seed generators themselves.
        if is_of_keras(kind) or is_generator(kind):
            return int, (id(value),)
        if isinstance(value, FunctionType | type):
            return super().reducer_override(value)
        try:
            reducer = self.dispatch_table.get(kind)
            return reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:  # What comes after a lock or an open file counts too.
            return int, (id(value),)
