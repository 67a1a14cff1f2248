"""Signatures: the plain values by which resume state tells one data set from another.

A source's `signature()` is a dict of numbers, text, arrays, and lists and dicts of them. Its keys
and values are a stored format. Nothing in it may come from the name of one of our classes.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from keras_stream._util.trees import Array, spread

Signature = dict[str, Any]

VERSION_1 = "version 1"
"""The key of what only `loader/parent/state_v1.py` reads. It is no part of the digest."""

LABEL_BYTES = 512 << 20
"""Labels are compared whole up to this size. Of larger ones, evenly spaced parts are."""
_BLOCK_BYTES, _MOST_BLOCKS = 256 << 10, 20_000


def plain_digest(value: Any) -> str:
    """A digest of plain values. Any other object is a `TypeError`."""
    return str(xxhash.xxh3_128_hexdigest(json.dumps(_as_json(value)).encode()))


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, np.ndarray):
        return {
            "array": [value.dtype.name, value.shape, xxhash.xxh3_128_hexdigest(as_bytes(value))]
        }
    if isinstance(value, Mapping):
        names = sorted((name for name in value if name != VERSION_1), key=str)
        return {"dict": [[str(name), _as_json(value[name])] for name in names]}
    if type(value) in (list, tuple):
        return [_as_json(item) for item in value]
    return value


def as_bytes(array: Array) -> Any:
    """The values of an array as a buffer. Those of neighbouring rows may be joined."""
    if array.dtype.hasobject:
        return b"".join(b"%a\0" % (item,) for item in array.ravel().tolist())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def rows_to_compare(count: int, size: int) -> Array:
    """Which of `count` rows of labels to read, given their `size` in all."""
    if size <= LABEL_BYTES:
        return np.arange(count)
    return spread(count, max(2, count * LABEL_BYTES // size))


def blocks_to_compare(sizes: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Which parts to read of files that hold labels: the file's number, an offset and a size."""
    firsts = np.cumsum([0, *(-(-size // _BLOCK_BYTES) for size in sizes)])
    total = int(firsts[-1])
    count = min(total, total * LABEL_BYTES // max(1, sum(sizes)), _MOST_BLOCKS)
    blocks = np.arange(total) if count == total else spread(total, count)
    files = firsts.searchsorted(blocks, "right") - 1
    offsets = (blocks - firsts[files]) * _BLOCK_BYTES
    for file, offset in zip(files.tolist(), offsets.tolist(), strict=True):
        yield file, offset, min(_BLOCK_BYTES, sizes[file] - offset)
