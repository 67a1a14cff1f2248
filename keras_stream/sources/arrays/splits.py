"""Finds the x and y of each split among named arrays, such as `x_train.npy` or `train/x`."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, Fix, MissingFileError
from keras_stream.formats.arrays.named import LABEL_NAME, arrays_in, is_store
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path, check_folder
from keras_stream.storage.split_names import TRAIN, parse, sets_among, words_in
from keras_stream.storage.split_search import entries_of

_INPUT_NAMES = ("x", "images", "inputs", "features", "data")
_DEEPEST = 2

_Names = str | Sequence[str] | None


def _arrays_below(path: str, names: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each array, with the names of the folders, the file and the groups that lead to it."""
    storage = storage_for(path)
    if is_store(path):
        stem = os.path.splitext(os.path.basename(path.rstrip("/")))[0]
        names = (*names[:-1], stem) if names else ()
        for inner, array in arrays_in(path).items():
            inner_names = inner.split("/") if inner else []
            yield (*names, *inner_names), array
    elif len(names) <= _DEEPEST and storage.is_folder(path):
        for name, _ in entries_of(storage, path):
            yield from _arrays_below(storage.join(path, name), (*names, name))


def _by_split(root: str) -> dict[str, dict[str, Any]]:
    """The arrays of each split, by what is left of their own names."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for names, array in _arrays_below(root):
        named = next(filter(None, map(parse, reversed(names))), None)
        if named is None:
            continue
        words = named.others if parse(names[-1]) else words_in(names[-1])
        name = "_".join(words) or "x"
        if name in found[named.split]:
            raise ArgumentError(
                f"{root!r} has several arrays that could be {name!r} of {named.split!r}, such as "
                f"{'/'.join(names)!r}. Give a narrower folder, or a dict such as "
                '`{"train": (x, y), "test": (x, y)}`.'
            )
        found[named.split][name] = array
    return found


def _listed(names: _Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _picked(arrays: dict[str, Any], wanted: _Names) -> Any:
    """The array that has this name, or a dict for a list of names; `None` if none is there."""
    names = _listed(wanted)
    found = {name: arrays.get("_".join(words_in(name))) for name in names}
    missing = [name for name, array in found.items() if array is None]
    if len(missing) == len(names):
        return None
    if missing:
        raise MissingFileError(f"There is no array {some_of(missing)} beside {some_of(arrays)}.")
    return found[wanted] if isinstance(wanted, str) else found


def _usual_names(
    root: str, arrays: dict[str, Any], x: _Names, y: _Names, weight: _Names
) -> tuple[_Names, _Names]:
    """The names of x and y, where those that the user has not given are told by convention."""
    taken = {"_".join(words_in(name)) for name in [*_listed(x), *_listed(y), *_listed(weight)]}
    free = [name for name in arrays if name not in taken]
    labels = [name for name in free if LABEL_NAME.fullmatch(name.removesuffix("s"))]
    labels = labels or [name for name in free if name == "classes"]
    others = [name for name in free if name not in labels]
    inputs = [name for name in others if name in _INPUT_NAMES] or others
    is_y_unclear = y is None and (len(labels) > 1 or (not labels and x is None and others[1:]))
    if is_y_unclear or (x is None and len(inputs) != 1):
        raise ArgumentError(
            f"The training set in {root!r} has the arrays {some_of(arrays, limit=20)}, and their "
            "names do not tell the inputs from the labels.",
            Fix("x", "...", "and `y=...` with those names"),
        )
    if x is None:
        x = inputs[0]
    if y is None and labels:
        y = labels[0]
    return x, y


def find_array_splits(root: Any, x: Any, y: Any, weight: Any) -> dict[str, tuple[Any, ...]]:
    """The x, y and weights of each set. The arguments are their names, without the split."""
    path = as_path("root", root)
    if not is_store(path):
        check_folder(storage_for(path), path)
    by_split = _by_split(path)
    sets = sets_among(by_split)
    if TRAIN not in sets:
        raise MissingFileError(
            f"Found no arrays in {path!r} that are named as a training set, such as `x_train.npy` "
            "or `train/x`. To divide one set, open it and call `split`."
        )
    wanted = (*_usual_names(path, by_split[sets[TRAIN]], x, y, weight), weight)
    found = {}
    for name, split in sets.items():
        parts = tuple(_picked(by_split[split], names) for names in wanted)
        found[name] = parts
        needed = len(wanted) if name == TRAIN else 1
        for names, part in zip(wanted[:needed], parts, strict=False):
            if names is not None and part is None:
                raise MissingFileError(
                    f"The {name} set in {path!r} has no array {names!r}. It has "
                    f"{some_of(by_split[split])}."
                )
    return found
