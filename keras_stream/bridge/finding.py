"""Finds our sequences inside the data that a model is given."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import keras

from keras_stream._util.digest import is_library, named_by
from keras_stream.loader.parent.loader import HasLoader

_DEEPEST = 6
_MOST_ITEMS = 64
_MOST_OBJECTS = 5000


def may_hold_sequences(dataset: object) -> bool:
    """True if a sequence is among a data set's attributes, or the names that its methods use."""
    level = [dataset]
    seen = {id(dataset)}
    for _ in range(_DEEPEST):
        if any(isinstance(value, HasLoader) for value in level):
            return True
        held = {id(inner): inner for value in level for inner in _held_by(value)}
        level = [inner for number, inner in held.items() if number not in seen][:_MOST_OBJECTS]
        seen |= held.keys()
    return False


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        return itertools.islice(
            value.values() if isinstance(value, Mapping) else value, _MOST_ITEMS
        )
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        return named_by(value)
    if isinstance(value, GeneratorType):
        return value.gi_frame.f_locals.values() if value.gi_frame else ()
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, ModuleType | type | keras.Layer):
        return ()
    classes = (kind for kind in type(value).__mro__ if not is_library(kind.__module__))
    members = (member for kind in classes for member in vars(kind).values())
    return *getattr(value, "__dict__", {}).values(), *members
