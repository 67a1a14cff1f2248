"""Matches the classes of the sides of a join by name."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.class_names import class_names_by_path
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.worker.recoding import Renumbering


def _is_counting(names: list[str]) -> bool:
    """True for the names "0", "1" and so on, which say no more than the numbers."""
    return names == list(map(str, range(len(names))))


def match_classes(
    loaders: Sequence[Loader],
) -> tuple[dict[TreePath, list[str]], list[Renumbering | None]]:
    """The class names of each label in all sides together, and how each side gets to those."""
    sides = [class_names_by_path(loader.source) for loader in loaders]
    united: dict[TreePath, list[str]] = {}
    tables: list[dict[TreePath, tuple[Array, int]]] = [{} for _ in sides]
    for path in dict.fromkeys(path for side in sides for path in side):
        lists = [side.get(path, []) for side in sides]
        _check_can_match(path, lists)
        if not all(lists):
            continue
        united[path] = names = _united(lists)
        has_declared_side = any(path in loader.source.parts for loader in loaders)
        numbers = {name: number for number, name in enumerate(names)}
        for table, own, loader in zip(tables, lists, loaders, strict=True):
            # A user's own source may give any integers, and renumbering makes them int32.
            is_users = path not in loader.source.parts
            if own != names or (is_users and has_declared_side):
                table[path] = np.array([numbers[name] for name in own], np.int32), len(names)
    return united, [Renumbering(table) if table else None for table in tables]


def _check_can_match(path: TreePath, lists: list[list[str]]) -> None:
    """Refuse sides of which only some have names for a label's classes."""
    are_numbers = {all(map(str.isdecimal, names)) for names in lists}
    if len(are_numbers) > 1 or not (all(lists) or all(map(_is_counting, lists))):
        listed = " and ".join(f"({some_of(names)})" for names in lists)
        raise ArgumentError(
            f"Classes are matched by name, but the names for {spell_path(path)} are {listed}. "
            "Give each sequence `class_names`."
        )


def _united(lists: list[list[str]]) -> list[str]:
    """All the names. If each list is sorted, so are they; otherwise the first order holds."""
    names = list(dict.fromkeys(name for own in lists for name in own))
    _check_letter_case(names, lists)
    order: Any = int if all(map(str.isdecimal, names)) else str
    is_sorted = all(own == sorted(own, key=order) for own in lists)
    return sorted(names, key=order) if is_sorted else names


def _check_letter_case(names: list[str], lists: list[list[str]]) -> None:
    """Refuse names such as "a" and "A", unless one sequence has them both."""
    spellings = defaultdict(set)
    for name in names:
        spellings[name.casefold()].add(name)
    sides = [set(own) for own in lists]
    for alike in spellings.values():
        if len(alike) > 1 and not any(alike <= side for side in sides):
            raise ArgumentError(
                f"The sequences have classes that differ only in letter case: "
                f"{some_of(sorted(alike))}. If they are one class, spell it alike in all. If not, "
                "list them all in the `class_names` of one sequence."
            )
