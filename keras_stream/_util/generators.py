"""Finds the random generators that a user's objects hold, and reads and sets their state."""

import contextlib
import gc
import pickle
import random
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from keras_stream._util.digest import is_library
from keras_stream._util.user_code import globals_named

_LEAVES = (str, bytes, int, float, type(None), np.generic, ModuleType, CodeType, FrameType)


def is_generator(kind: type) -> bool:
    """Whether objects of this class are generators that can be seeded."""
    ours = np.random.Generator | np.random.BitGenerator | np.random.RandomState | random.Random
    if issubclass(kind, ours):
        return not issubclass(kind, random.SystemRandom)
    return issubclass(kind, getattr(sys.modules.get("torch"), "Generator", ()))


def find_generators(roots: Iterable[object]) -> list[Any]:
    """All that these objects lead to, by attributes, containers, closures and named globals."""
    found: list[Any] = []
    seen: dict[int, object] = {}
    level = list(roots)
    while level:
        # A source may hold millions of objects, so each level is sorted out by class first.
        kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, _LEAVES)}
        generators = set(filter(is_generator, kinds))
        opaque = {kind for kind in kinds if issubclass(kind, FunctionType | type | np.ndarray)}
        tuples = [value for value in level if type(value) is tuple]  # These make no cycle.
        kinds.discard(tuple)
        plain, following = [], []
        for value in level:
            kind = type(value)
            if kind not in kinds or id(value) in seen:
                continue
            seen[id(value)] = value
            if kind in generators:
                found.append(value)
            elif kind in opaque:
                following += _held_by(value)
            else:
                plain.append(value)
        level = following + gc.get_referents(*plain, *tuples)
    return found


def _held_by(value: Any) -> list[Any]:
    """What an array, function or class holds. The garbage collector sees too little or much."""
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, FunctionType):
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        held += [variable.value for variable in globals_named([value])]
    else:
        held = [] if is_library(value.__module__) else [*vars(value).values(), value.__bases__]
    return held + _generators_of_library(str(value.__module__))


def _generators_of_library(name: str) -> list[Any]:
    """The generators at the top of an installed module, which may well be the user's own."""
    is_installed = is_library(name) and name.partition(".")[0] not in sys.stdlib_module_names
    variables = getattr(sys.modules.get(name), "__dict__", {}) if is_installed else {}
    return [value for value in list(variables.values()) if is_generator(type(value))]


def state_of(generator: Any) -> bytes:
    """A digest that changes with each draw."""
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    state: object
    if isinstance(generator, np.random.BitGenerator):
        state = generator.state, getattr(generator.seed_seq, "n_children_spawned", 0)
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    elif isinstance(generator, random.Random):
        state = random.Random.getstate(generator)
    else:
        state = generator.get_state().numpy().tobytes()
    return bytes(xxhash.xxh3_128_digest(pickle.dumps(state)))


def seed(generator: Any, key: bytes) -> None:
    """Seed a generator from 16 bytes. This is done in place, since anything may refer to it."""
    number = int.from_bytes(key, "little")
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        type(generator).__init__(generator, number)  # Unlike a new state, this reaches `spawn`.
    elif isinstance(generator, np.random.RandomState):
        kind: Any = type(generator._bit_generator)
        generator.set_state({**kind(number).state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, random.Random):
        random.Random.seed(generator, number)
    else:
        generator.manual_seed(number >> 64)


def state_of_globals() -> object:
    """A value that changes with each draw from a global generator."""
    states = [pickle.dumps(np.random.get_state(legacy=False)), random.getstate()]
    if torch_generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states.append(state_of(torch_generator))
    return states


def seed_globals(key: bytes) -> None:
    """Seed the global generators of Python, NumPy and, where they are loaded, torch and OpenCV."""
    random.seed(key)
    np.random.seed(np.frombuffer(key, np.uint32))
    if torch_generator := getattr(sys.modules.get("torch"), "default_generator", None):
        seed(torch_generator, key)
    with contextlib.suppress(KeyError):
        sys.modules["cv2"].setRNGSeed(int.from_bytes(key[:4], "little", signed=True))
