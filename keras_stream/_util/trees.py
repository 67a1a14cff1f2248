"""Nested tuples and mappings of arrays. Workers cannot use `keras.tree`, which imports Keras.

Any mapping is a branch, such as what a Hugging Face tokenizer returns, and comes back as a dict.
Each walk rules out arrays and numbers first, because the test for a mapping is slow.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tree: TypeAlias = Any
TreePath: TypeAlias = tuple[int | str, ...]
Shape: TypeAlias = tuple[int | None, ...]

USUAL_LEAVES = frozenset([np.ndarray, int, float, str, bytes, type(None), *np.sctypeDict.values()])


def leaves_with_paths(tree: Tree, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Yield each leaf with the keys that lead to it. `None` is an empty branch."""
    if tree is None:
        return
    if isinstance(tree, tuple):
        for position, branch in enumerate(tree):
            yield from leaves_with_paths(branch, (*path, position))
    elif type(tree) not in USUAL_LEAVES and isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from leaves_with_paths(branch, (*path, key))
    else:
        yield path, tree


def map_with_paths(
    function: Callable[[TreePath, Any], Any], tree: Tree, path: TreePath = ()
) -> Tree:
    """The same tree, with `function(path, leaf)` in place of each leaf."""
    if tree is None:
        return None
    if isinstance(tree, tuple):
        return tuple(
            [map_with_paths(function, branch, (*path, at)) for at, branch in enumerate(tree)]
        )
    if type(tree) not in USUAL_LEAVES and isinstance(tree, Mapping):
        return {key: map_with_paths(function, branch, (*path, key)) for key, branch in tree.items()}
    return function(path, tree)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """The same tree, with `function(leaf)` in place of each leaf."""
    if tree is None:
        return None
    if isinstance(tree, tuple):
        return tuple([map_leaves(function, branch) for branch in tree])
    if type(tree) not in USUAL_LEAVES and isinstance(tree, Mapping):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    return function(tree)


def leaves(tree: Tree) -> list[Any]:
    return [leaf for _, leaf in leaves_with_paths(tree)]


def spell_path(path: TreePath) -> str:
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


def in_blocks(rows: Array | range, size: int) -> Iterator[Array]:
    """These row numbers, as arrays of at most `size`."""
    for start in range(0, len(rows), size):
        own = rows[start : start + size]
        yield np.arange(own.start, own.stop, own.step) if isinstance(own, range) else own


def spread(total: int, count: int) -> Array:
    """At most `count` evenly spaced numbers below `total`, with the first and the last."""
    return np.unique(np.linspace(0, total - 1, count if total else 0).astype(np.int64))


def pad_and_stack(
    rows: list[Array],
    shape: tuple[int, ...],
    fill: Any,
    allocate: Callable[..., Array] = np.empty,
    left: bool = False,
) -> Array:
    """Stack rows that are padded to `shape`. With `left`, their first axis is padded in front."""
    stacked = allocate((len(rows), *shape), rows[0].dtype)
    for at, row in enumerate(rows):
        if row.shape == shape:
            stacked[at, ...] = row
            continue
        start = shape[0] - len(row) if left else 0
        if row.shape[1:] != shape[1:]:
            stacked[at] = fill
            stacked[at, start:][tuple(slice(size) for size in row.shape)] = row
        elif left:
            stacked[at, :start] = fill
            stacked[at, start:] = row
        else:
            stacked[at, : len(row)] = row
            stacked[at, len(row) :] = fill
    return stacked
