"""Notices that the user has changed what the workers or the cache were given."""

import contextlib
import functools
import numbers
import pathlib
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.digest import attributes_of, is_library
from keras_stream._util.user_code import globals_named, names_in, reading_methods
from keras_stream.loader.parent.snapshot import is_of_keras, snapshot

_DEEPEST = 4
_CONSTANTS = (bool, int, float, str, bytes, pathlib.PurePath)

_Name = tuple[Any, ...]
"""The number of a watched object, or "global"; then the attributes that lead to a value."""
Place = tuple[str | type, str]
"""A module's name or a class, and the name of one of its variables."""


class Change(NamedTuple):
    """What differs since the last look."""

    settings: list[str]
    """Attributes that only the user can have changed."""
    is_suspect: bool = False
    """Whether something else differs, which reading also writes to, such as a buffer."""
    is_partial: bool = False
    """Whether something was too large to be looked at whole."""


class Changes:
    """Watches some objects by attribute, with the user's objects in them and the globals they read.

    Unless it is to look `at_everything`, it takes only pieces of a large value.
    """

    def __init__(self, objects: Callable[[], list[object]], at_everything: bool) -> None:
        self._objects, self._at_everything = objects, at_everything
        self._by_reading: set[_Name] = set()
        self._ever_changed: set[_Name] = set()
        self._digests: dict[_Name, bytes] = {}
        self._settings: list[tuple[_Name, object]] = []
        self._look()

    def is_reassigned(self) -> bool:
        """True if an attribute holds another object than at the last look."""
        return any(
            getattr(owner, name[-1], None) is not self._values[name]
            for name, owner in self._settings
        )

    def found(self, thorough: bool) -> Change:
        """What has changed. Only a `thorough` look sees changes in place, and to globals."""
        if not (thorough or self.is_reassigned()):
            return Change([])
        changed = self._look()
        self._ever_changed |= changed - self._by_reading
        settings = sorted(".".join(name[1:]) for name in changed - self._by_reading)
        # A number that reading changes is a counter.
        others = (self._values.get(name) for name in changed & self._by_reading)
        is_suspect = any(not isinstance(value, numbers.Number) for value in others)
        return Change(settings, is_suspect, not self._has_seen_all)

    def variables(self) -> dict[Place, object]:
        """The variables of modules and classes that an import may give other values than these."""
        changed = {name[:end] for name in self._ever_changed for end in range(1, len(name) + 1)}
        return {
            place: self._values[name]
            for name, place in self._places.items()
            if name not in self._by_reading
            and (name in changed or isinstance(self._values[name], _CONSTANTS))
        }

    @contextlib.contextmanager
    def by_reading(self) -> Iterator[None]:
        """Put what changes meanwhile, such as a dict that fills up, down to reading."""
        try:
            yield
        finally:
            self._by_reading |= {name for name in self._look() if name[1:]}
            self._settings = [pair for pair in self._settings if pair[0] not in self._by_reading]

    def _look(self) -> set[_Name]:
        old, self._digests = self._digests, {}
        self._values: dict[_Name, object] = {}
        self._settings = []
        self._places: dict[_Name, Place] = {}
        self._seen_globals: set[Place] = set()
        self._snapshots: dict[int, bytes] = {}
        self._has_seen_all = True
        for number, value in enumerate(self._objects()):
            self._visit((number,), value)
        new = self._digests
        return {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}

    def _visit(self, name: _Name, value: object) -> None:
        kind: Any = type(value)
        is_open = len(name) == 1 or (len(name) < _DEEPEST and not is_library(kind.__module__))
        is_open &= not isinstance(value, FunctionType | type | list | dict | tuple | np.ndarray)
        is_open &= not (is_of_keras(kind) or isinstance(value, functools.partial | MethodType))
        own_attributes = attributes_of(value) if is_open else {}
        of_classes = _class_attributes(kind) if is_open else {}
        attributes = {key: getattr(base, key) for key, base in of_classes.items()} | own_attributes
        self._values[name] = value
        self._digests[name] = kind.__qualname__.encode() if attributes else self._digest(value)
        for attribute, inner in attributes.items():
            own = (*name, attribute)
            if name in self._by_reading or attribute in _assigned_by_reading(kind):
                self._by_reading.add(own)
            if own not in self._by_reading and getattr(value, attribute, None) is inner:
                self._settings.append((own, value))
            if attribute not in own_attributes:
                self._places[own] = of_classes[attribute], attribute
            self._visit(own, inner)
        self._visit_globals(_functions_run_by(value))

    def _visit_globals(self, functions: Iterable[FunctionType]) -> None:
        for variable in globals_named(functions):
            place = variable.module, variable.name
            if place not in self._seen_globals:
                self._seen_globals.add(place)
                name = ("global", ".".join(place).removeprefix("__main__."))
                self._places[name] = place
                if variable.is_assigned:
                    self._by_reading.add(name)
                self._visit(name, variable.value)

    def _digest(self, value: object) -> bytes:
        if id(value) not in self._snapshots:  # `_values` keeps it alive, and so its id its own.
            self._snapshots[id(value)], is_whole = snapshot(value, self._at_everything)
            self._has_seen_all &= is_whole
        return self._snapshots[id(value)]


def _functions_run_by(value: object) -> Iterable[FunctionType]:
    if isinstance(value, functools.partial):
        return _functions_run_by(value.func)
    if isinstance(value, MethodType):
        return _functions_run_by(value.__func__)
    if isinstance(value, FunctionType):
        return [value]
    kind: type = type(value)
    return () if is_library(kind.__module__) else reading_methods(kind)


def _class_attributes(kind: type) -> dict[str, type]:
    """The class that holds each value."""
    return {
        name: base
        for base in reversed(kind.__mro__)
        if not is_library(base.__module__)
        for name, value in vars(base).items()
        if not name.startswith("_") and not hasattr(value, "__get__")
    }


@functools.lru_cache(maxsize=256)
def _assigned_by_reading(kind: type) -> frozenset[str]:
    """The attributes that reading a sample may assign, such as a file opened on first use."""
    methods = reading_methods(kind)
    assigned = [names_in(method.__code__).assigned_attributes for method in methods]
    cached = [
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, functools.cached_property) and member.func in methods
    ]
    return frozenset(cached).union(*assigned)
