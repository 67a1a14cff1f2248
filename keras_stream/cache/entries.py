"""A sample as the bytes of its arrays and a layout in JSON, and back. Nothing is pickled."""

import functools
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree

_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Uncacheable(Exception):
    """The sample holds something that only pickling could store."""


class EntryLayout(NamedTuple):
    """The structure of an entry."""

    node: Any
    parts: list[tuple[np.dtype[Any], tuple[int, ...]]]
    size: int
    notices: dict[str, str]
    stacks: bool
    """Whether samples can be read straight into the rows of a batch."""
    form: str
    """All about the sample but the length of each array."""

    def build(self, arrays: list[Array], batched: bool) -> Tree:
        return _build(self.node, iter(arrays), batched)


def encode(loaded: Tree, notices: dict[str, str]) -> tuple[str, bytes]:
    """A sample's layout as JSON, and the bytes of its arrays."""
    arrays: list[Array] = []
    node = _describe(loaded, arrays)
    parts = [[_spelled(array.dtype), array.shape] for array in arrays]
    text = _to_json([node, parts, notices])
    return text, b"".join([array.tobytes() for array in arrays])


def _spelled(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.kind == "V" else dtype.str  # bfloat16 has no code of its own.


def _describe(value: Any, arrays: list[Array]) -> Any:
    kind = type(value)
    if value is None:
        return None
    if kind in (tuple, list):
        return [kind.__name__, [_describe(item, arrays) for item in value]]
    if kind is dict and all(type(key) in (str, int) for key in value):
        return ["dict", [_describe(item, arrays) for item in value.values()], list(value)]
    if kind in (str, bytes):
        content = value.encode(errors="surrogatepass") if kind is str else value
        arrays.append(np.frombuffer(content, np.uint8))
        return kind.__name__
    if kind in _PYTHON_NUMBERS and (kind is not int or -(2**63) <= value < 2**63):
        arrays.append(np.array(value, _PYTHON_NUMBERS[kind]))
        return "number"
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        if value.dtype.kind == "O":
            return ["objects", [_describe(item, arrays) for item in value.flat], value.shape]
        if value.dtype.kind in "biufcSU" or value.dtype.name == "bfloat16":
            arrays.append(np.asarray(value))
            return "scalar" if isinstance(value, np.generic) else "array"
    raise Uncacheable(kind.__name__)


@functools.lru_cache(maxsize=4096)
def parse_layout(text: str) -> EntryLayout:
    node, listed, notices = json.loads(text)
    if any(dtype == "bfloat16" for dtype, _ in listed):
        import ml_dtypes  # noqa: F401 (slow to load; makes NumPy know the name)
    parts = [(np.dtype(dtype), tuple(shape)) for dtype, shape in listed]
    if any(dtype.hasobject for dtype, _ in parts):
        raise ValueError("bytes from a file must never become pointers")
    size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in parts)
    plain = all(dtype.isnative and dtype.kind not in "SU" for dtype, _ in parts)
    form = _to_json([node, [(dtype, len(shape), shape[1:]) for dtype, shape in listed]])
    return EntryLayout(node, parts, size, notices, plain and _stacks(node), form)


def _stacks(node: Any) -> bool:
    if isinstance(node, list):
        return node[0] in ("tuple", "dict") and all(map(_stacks, node[1]))
    return node not in ("str", "bytes")


def _build(node: Any, arrays: Iterator[Array], batched: bool) -> Any:
    if node is None:
        return None
    if isinstance(node, list):
        items = [_build(child, arrays, batched) for child in node[1]]
        if node[0] == "objects":
            return np.fromiter(items, object, len(items)).reshape(node[2])
        if node[0] == "dict":
            return dict(zip(node[2], items, strict=True))
        return tuple(items) if node[0] == "tuple" else items
    array = next(arrays)
    if batched or node == "array":
        return array
    if node in ("str", "bytes"):
        return array.tobytes().decode(errors="surrogatepass") if node == "str" else array.tobytes()
    return array.item() if node == "number" else array[()]
