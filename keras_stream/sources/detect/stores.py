"""The call for one `.npy`, `.npz`, HDF5 or Zarr file, with a guess at x and y."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_stream._util.checks import some_of, suggestion
from keras_stream._util.dtypes import STRING
from keras_stream.errors import ArgumentError, DataError, KerasStreamError
from keras_stream.formats.arrays.libraries import open_store
from keras_stream.formats.arrays.named import HDF5, LABEL_NAME, ZARR, arrays_in, store_format
from keras_stream.sources.detect.call import Call, Expression, RunOptions
from keras_stream.sources.detect.found import Choice, Found, Hints, Layout

_LONE_ARRAY = "x"


class ArrayType(NamedTuple):
    """The dtype and the whole shape of a stored array."""

    dtype: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class FoundStore(Found):
    """A file of arrays."""

    types: Mapping[str, ArrayType]
    unread: Mapping[str, KerasStreamError]
    """Why each of the other arrays cannot be read."""


def detect_store(path: str, hints: Hints, options: RunOptions) -> FoundStore:
    arguments, types, unread = {}, {}, {}
    for inner, array in arrays_in(path).items():
        name = inner or _LONE_ARRAY
        try:
            store = open_store(array)
        except KerasStreamError as error:
            unread[name] = error.within(f"The array {name!r} cannot be read: ")
            continue
        dtype = STRING if store.dtype.kind in "OSU" else store.dtype.name
        types[name] = ArrayType(dtype, store.shape)
        arguments[name] = _as_argument(path, inner, array)
    for name in (*hints.x, *hints.y):
        if name not in types:
            raise unread.get(name) or ArgumentError(
                f"{path!r} has no array {name!r}.{suggestion(name, types)} It has "
                f"{some_of(types, limit=30)}."
            )
    if not types:
        raise next(iter(unread.values()), DataError(f"{path!r} holds no arrays."))

    x, y = _choose(types, hints)
    sides = [{name: arguments[name] for name in names} for names in (x, y) if names]
    whole = Call.of("ArraySequence", *sides).run(options)
    chosen = Call.of("ArraySequence", *map(_alone_or_by_name, sides))
    return FoundStore(
        path,
        "store",
        Layout.STORE,
        options,
        whole,
        types,
        unread,
        chosen=chosen,
        choice=Choice(x, y),
    )


def _as_argument(path: str, name: str, array: Any) -> Any:
    """The array's path, or else the array with the code that opens it."""
    item = f"[{name!r}]" if name else ""
    if store_format(path) == HDF5:
        return Expression(array, f"h5py.File({path!r}){item}", "h5py")
    if store_format(path) == ZARR:
        return Expression(array, f"zarr.open({path!r}, mode='r'){item}", "zarr")
    return array


def _alone_or_by_name(arrays: dict[str, Any]) -> Any:
    return arrays if len(arrays) > 1 else next(iter(arrays.values()))


def _choose(types: Mapping[str, ArrayType], hints: Hints) -> tuple[Sequence[str], Sequence[str]]:
    """The names of x and y. Arrays that are not named need as many rows as the largest input."""
    others = [name for name in types if name not in hints.y]
    if not others and not hints.x:
        raise ArgumentError(f"No array is left for `x`: there are only {some_of(types)}.")
    largest = max(hints.x or others, key=lambda name: math.prod(types[name].shape))
    alike = [name for name in others if types[name].shape[0] == types[largest].shape[0]]
    labels = [name for name in alike if name not in (largest, *hints.x) and _is_label(name)]
    y = hints.y or labels[:1]
    return hints.x or [name for name in alike if name not in y], y


def _is_label(name: str) -> bool:
    """True also for names such as "y_train"."""
    return bool(LABEL_NAME.fullmatch(name) or LABEL_NAME.fullmatch(name.rpartition("_")[0]))
