"""Pickles the source and the user's functions for the workers."""

import contextlib
import importlib.machinery
import inspect
import io
import pickle
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from keras_stream.errors import ArgumentTypeError
from keras_stream.workers.memory import Packed, Segment, aligned_size

FRAMEWORKS = frozenset({"keras", "tf_keras", "tensorflow", "jax", "jaxlib", "torch"})

_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_SMALLEST_SHARED = 1 << 16
_registry_lock = threading.Lock()


Variables = Mapping[tuple[str | type, str], object]
"""Values by a module's name or a class, and the name of one of its variables."""


class WithVariables:
    """Unpickles as `value`, and sets variables of the modules and classes that this imports."""

    def __init__(self, value: object, variables: Variables) -> None:
        self._value = value
        # A variable that has come to hold open files is one that each worker fills for itself.
        self._variables = {
            place: variable
            for place, variable in variables.items()
            if _is_imported(place[0]) and _can_pickle(variable)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_variables, (self._value, self._variables)


def _is_imported(owner: str | type) -> bool:
    """Whether a worker gets this module or class from its file, and not from this process."""
    name = owner if isinstance(owner, str) else owner.__module__
    module = sys.modules.get(name)
    return module is not None and _is_users(module) and not _goes_by_value(module)


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value, protocol=5, buffer_callback=lambda _: False)
    except Exception:
        return False
    return True


def _set_variables(value: object, variables: Variables) -> object:
    for (owner, name), variable in variables.items():
        target = sys.modules.get(owner) if isinstance(owner, str) else owner
        if target is not None:
            with contextlib.suppress(AttributeError):  # The members of an enum are fixed.
                setattr(target, name, variable)
    return value


def check_can_ship(name: str, value: Any) -> None:
    """Raise an error that names the cause if `value` cannot go to a worker process."""
    _dump(name, value)


def ship(name: str, value: Any) -> tuple[Packed, list[Segment]]:
    """Pickle `value`, with its large arrays in one segment that all workers map."""
    pickled, buffers = _dump(name, value)
    if not buffers:
        return Packed(pickled, []), []
    offsets = np.cumsum([0, *(aligned_size(buffer.nbytes) for buffer in buffers)]).tolist()
    segment = Segment.shared(offsets[-1], copy_on_write=True)
    spans = []
    for offset, buffer in zip(offsets, buffers, strict=False):
        segment.as_array()[offset : offset + buffer.nbytes] = np.frombuffer(buffer, np.uint8)
        spans.append((segment.handle.number, offset, buffer.nbytes))
    return Packed(pickled, spans), [segment]


def as_message(name: str, value: Any) -> tuple[bytes, list[bytearray]]:
    """The pickle of `value` and its buffers, as they are now."""
    pickled, buffers = _dump(name, value)
    return pickled, list(map(bytearray, buffers))


def _dump(name: str, value: Any) -> tuple[bytes, list[memoryview]]:
    # Sending the user's code itself can fail on a global that importing its module would recreate.
    with contextlib.suppress(Exception):
        return _Pickler(by_value=True).result_for(value)
    try:
        return _Pickler(by_value=False).result_for(value)
    except Exception as error:
        raise ArgumentTypeError(
            f"{name} cannot be sent to the worker processes{_culprit(value)}: "
            f"{type(error).__name__}: {error}. Create such objects inside the function or on "
            "first use, or pass `use_multiprocessing=False` to read on threads."
        ) from error


def _culprit(value: Any) -> str:
    for name, part in _parts(value):
        if not _can_pickle(part):
            return f", because it uses `{name}` ({type(part).__name__})"
    return ""


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        with contextlib.suppress(ValueError):  # An empty closure cell.
            variables = inspect.getclosurevars(value)
            yield from {**variables.globals, **variables.nonlocals}.items()
    yield from getattr(value, "__dict__", {}).items()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends code by value where importing its module would fail or load an ML framework."""

    def __init__(self, by_value: bool) -> None:
        self._file = io.BytesIO()
        self._buffers: list[memoryview] = []
        self._by_value = by_value
        self._seen: set[str] = set()
        self._registered: list[ModuleType] = []
        buffers = self._buffers  # A bound method here would make a cycle that pins the arrays.

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes >= _SMALLEST_SHARED:
                buffers.append(buffer.raw())
            return buffer.raw().nbytes < _SMALLEST_SHARED

        super().__init__(self._file, protocol=5, buffer_callback=keep_in_pickle)

    def result_for(self, value: Any) -> tuple[bytes, list[memoryview]]:
        with _registry_lock:
            try:
                self.dump(value)
            finally:
                for module in self._registered:
                    cloudpickle.unregister_pickle_by_value(module)
        return self._file.getvalue(), self._buffers

    def reducer_override(self, value: Any) -> Any:
        if self._by_value and isinstance(value, FunctionType | type):
            self._consider(value.__module__)
        return super().reducer_override(value)

    def _consider(self, name: str) -> None:
        module = sys.modules.get(name)
        if name in self._seen or module is None:
            return
        self._seen.add(name)
        if name in cloudpickle.list_registry_pickle_by_value() or not _is_users(module):
            return
        if _goes_by_value(module):
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)


def _goes_by_value(module: ModuleType) -> bool:
    return not _is_importable(module.__name__) or _loads_framework(module, set())


def _is_users(module: ModuleType) -> bool:
    path = vars(module).get("__file__") or ""
    if module.__name__.partition(".")[0] in ("keras_stream", "__main__"):
        return False
    return path.endswith(".py") and not path.startswith(_INSTALLED) and "-packages" not in path


def _is_importable(name: str) -> bool:
    return importlib.machinery.PathFinder.find_spec(name.partition(".")[0]) is not None


def _loads_framework(module: ModuleType, visited: set[str]) -> bool:
    visited.add(module.__name__)
    for value in list(vars(module).values()):
        if issubclass(type(value), ModuleType):
            homes = [vars(value).get("__name__", "")]
        elif type(value) is FunctionType:
            homes = [value.__module__]
        else:
            kind = value if issubclass(type(value), type) else type(value)
            homes = [base.__module__ for base in kind.__mro__]
        for home in map(str, homes):
            if home.partition(".")[0] in FRAMEWORKS:
                return True
            other = sys.modules.get(home)
            unseen = other and home not in visited and _is_users(other)
            if other and unseen and _loads_framework(other, visited):
                return True
    return False
