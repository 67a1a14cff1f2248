"""A user's code: what it returns, and what it names and assigns, as read from its bytecode."""

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from keras_stream._util.digest import is_library
from keras_stream._util.trees import USUAL_LEAVES, Tree, map_leaves


def with_dicts(parts: tuple[Tree, ...]) -> Tree:
    """The parts of a sample that user code gave, with a dict in place of any other mapping."""
    for part in parts:
        if type(part) not in USUAL_LEAVES:
            return map_leaves(lambda leaf: leaf, parts)
    return parts


class Names(NamedTuple):
    """The names in one function, with those of the lambdas and comprehensions in it."""

    read_globals: frozenset[str]
    assigned_globals: frozenset[str]
    read_attributes: frozenset[str]
    assigned_attributes: frozenset[str]


class Global(NamedTuple):
    """A variable of a module."""

    module: str
    name: str
    value: Any
    is_assigned: bool
    """Whether the code that reads it also assigns it."""


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    steps = list(_instructions(code))

    def named_by(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations)

    return Names(
        named_by("LOAD_GLOBAL"),
        named_by("STORE_GLOBAL"),
        named_by("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"),
        named_by("STORE_ATTR"),
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def globals_named(functions: Iterable[FunctionType]) -> list[Global]:
    """The variables that these functions read, also through the user's functions and modules."""
    found: dict[tuple[str, str], Any] = {}
    assigned: set[str] = set()
    waiting, seen = list(functions), set()
    while waiting:
        function = waiting.pop()
        if function in seen or is_library(function.__globals__.get("__name__")):
            continue
        seen.add(function)
        names = names_in(function.__code__)
        assigned |= names.assigned_globals | names.assigned_attributes
        for module, name, value in _variables(function.__globals__, names):
            if type(value) is FunctionType:
                waiting.append(value)
            found[module, name] = value
    return [Global(*place, value, place[1] in assigned) for place, value in found.items()]


def _variables(namespace: dict[str, Any], names: Names) -> Iterator[tuple[str, str, Any]]:
    waiting, seen = [(namespace, names.read_globals)], set()
    while waiting:
        variables, wanted = waiting.pop()
        for name in sorted(wanted & variables.keys()):
            value = variables[name]
            if not issubclass(type(value), ModuleType):
                yield str(variables.get("__name__")), name, value
            elif id(value) not in seen and not is_library(value.__name__):
                seen.add(id(value))
                waiting.append((vars(value), names.read_attributes))


@functools.lru_cache(maxsize=256)
def reading_methods(kind: type) -> tuple[FunctionType, ...]:
    """The methods and properties of a class that reading a sample may call."""
    waiting, seen, methods = ["__getitem__", "__call__"], set(), []
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        for base in kind.__mro__:
            function = _function_behind(vars(base).get(name))
            if function is not None:
                methods.append(function)
                waiting += sorted(names_in(function.__code__).read_attributes)
    return tuple(methods)


def _function_behind(member: object) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    return member if isinstance(member, FunctionType) else None


def does_nothing(method: object) -> bool:
    """Whether the body of a function is only a docstring, `pass` or the like."""
    code = getattr(method, "__code__", None)
    idle = ("RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE", "POP_TOP")
    return code is not None and all(step.opname in idle for step in dis.get_instructions(code))
