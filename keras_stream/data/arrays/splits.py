"""Finds the x and y of each split among named arrays, such as `x_train.npy` or `train/x`."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.data.arrays.dataset import arrays_in, is_store
from keras_stream.data.datasets.base import LABEL_NAME
from keras_stream.errors import ArgumentError, Fix, MissingFileError
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path, check_folder
from keras_stream.storage.split_names import TRAIN, parse, sets_among, words_in
from keras_stream.storage.split_search import entries_of

_INPUT_NAMES = ("x", "images", "inputs", "features", "data")
_DEEPEST = 2


def _arrays_below(path: str, names: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each array, with the names of the folders, the file and the groups that lead to it."""
    storage = storage_for(path)
    if is_store(path):
        stem = os.path.splitext(os.path.basename(path.rstrip("/")))[0]
        names = (*names[:-1], stem) if names else ()
        is_one = path.lower().endswith(".npy")
        for inner, array, _ in arrays_in(path):
            yield names if is_one else (*names, *inner.split("/")), array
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


def _picked(arrays: dict[str, Any], wanted: Any) -> Any:
    """A name gives its array, and a list of names a dict; `None` if none of them is there."""
    names = [] if wanted is None else [wanted] if isinstance(wanted, str) else list(wanted)
    found = {name: arrays.get("_".join(words_in(name))) for name in names}
    missing = [name for name, array in found.items() if array is None]
    if len(missing) == len(names):
        return None
    if missing:
        raise MissingFileError(f"There is no array {some_of(missing)} beside {some_of(arrays)}.")
    return found[wanted] if isinstance(wanted, str) else found


def _usual_names(root: str, arrays: dict[str, Any], x: Any, y: Any, weight: Any) -> tuple[Any, Any]:
    given = [[own] if isinstance(own, str) else own or [] for own in (x, y, weight)]
    taken = {"_".join(words_in(name)) for names in given for name in names}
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
    return inputs[0] if x is None else x, labels[0] if y is None and labels else y


def find_array_splits(root: Any, x: Any, y: Any, weight: Any) -> dict[str, tuple[Any, ...]]:
    """The x, y and weights of each set. The arguments are their names, without the split."""
    if not is_store(path := as_path("root", root)):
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
        found[name] = parts = tuple(_picked(by_split[split], own) for own in wanted)
        needed = len(wanted) if name == TRAIN else 1
        for own, part in zip(wanted[:needed], parts, strict=False):
            if own is not None and part is None:
                raise MissingFileError(
                    f"The {name} set in {path!r} has no array {own!r}. It has "
                    f"{some_of(by_split[split])}."
                )
    return found
