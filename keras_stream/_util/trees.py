"""Nested tuples and dicts of arrays. Workers cannot use `keras.tree`, which imports Keras."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tree: TypeAlias = Any
Path: TypeAlias = tuple[int | str, ...]
Shape: TypeAlias = tuple[int | None, ...]


def leaves_with_paths(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with the keys that lead to it. `None` is an empty branch."""
    if isinstance(tree, tuple):
        for position, branch in enumerate(tree):
            yield from leaves_with_paths(branch, (*path, position))
    elif isinstance(tree, dict):
        for key, branch in tree.items():
            yield from leaves_with_paths(branch, (*path, key))
    elif tree is not None:
        yield path, tree


def map_with_paths(function: Callable[[Path, Any], Any], tree: Tree, path: Path = ()) -> Tree:
    if isinstance(tree, tuple):
        return tuple(
            [map_with_paths(function, branch, (*path, at)) for at, branch in enumerate(tree)]
        )
    if isinstance(tree, dict):
        return {key: map_with_paths(function, branch, (*path, key)) for key, branch in tree.items()}
    return None if tree is None else function(path, tree)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, tuple):
        return tuple([map_leaves(function, branch) for branch in tree])
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    return None if tree is None else function(tree)


def leaves(tree: Tree) -> list[Any]:
    return [leaf for _, leaf in leaves_with_paths(tree)]


def spell_path(path: Path) -> str:
    """Spell a path into an `(x, y, sample_weight)` sample as a user would: `x['image']`."""
    root = ("x", "y", "sample_weight")[int(path[0])]
    return root + "".join(f"[{key!r}]" for key in path[1:])


def exact_array(value: Any) -> Array:
    """`np.asarray`, except that huge Python integers stay objects rather than being rounded."""
    array = np.asarray(value)
    if isinstance(value, list | tuple) and array.dtype == np.float64 and (array >= 2**63).any():
        items = np.array(value, object)
        if all(isinstance(item, int) for item in items.flat):
            return items.astype(np.uint64) if array.min() >= 0 else items
    return array


def spread(total: int, count: int) -> Array:
    """At most `count` evenly spaced numbers below `total`, with the first and the last."""
    return np.unique(np.linspace(0, total - 1, count if total else 0).astype(np.int64))


def pad_and_stack(
    rows: list[Array], shape: tuple[int, ...], fill: Any, allocate: Callable[..., Array] = np.empty
) -> Array:
    stacked = allocate((len(rows), *shape), rows[0].dtype)
    for at, row in enumerate(rows):
        if row.shape == shape:
            stacked[at, ...] = row
        elif row.shape[1:] == shape[1:]:
            stacked[at, : len(row)] = row
            stacked[at, len(row) :] = fill
        else:
            stacked[at] = fill
            stacked[at][tuple(slice(size) for size in row.shape)] = row
    return stacked
