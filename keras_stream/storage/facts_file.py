"""A dict of arrays and JSON values as a file: a line of JSON, the arrays' bytes, and a checksum.

NumPy's own `.npz` is several times slower to open, which counts with thousands of shards.
"""

import json
import math
import os
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.lib.format import descr_to_dtype, dtype_to_descr

_ALIGNMENT, _CHECKSUM_BYTES = 16, 8


def write_facts(file: BinaryIO, facts: dict[str, Any]) -> None:
    """Write the facts to an empty file."""
    arrays = {name: value for name, value in facts.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in facts.items() if name not in arrays}
    forms = {name: (dtype_to_descr(array.dtype), array.shape) for name, array in arrays.items()}
    checksum = xxhash.xxh3_64()

    def write(part: bytes) -> None:
        for piece in (part, bytes(_aligned(len(part)) - len(part))):
            file.write(piece)
            checksum.update(piece)

    write(json.dumps([plain, forms]).encode() + b"\n")
    for array in arrays.values():
        write(array.tobytes())
    file.write(checksum.digest())


def read_facts(file: BinaryIO) -> dict[str, Any] | None:
    """The facts in a file, or `None` if it is damaged."""
    content = bytearray(os.fstat(file.fileno()).st_size)
    file.readinto(content)  # type: ignore[attr-defined]
    checksum = xxhash.xxh3_64_digest(memoryview(content)[:-_CHECKSUM_BYTES])
    if checksum != content[-_CHECKSUM_BYTES:]:
        return None
    end = content.index(b"\n") + 1
    plain, forms = json.loads(content[:end])
    arrays = {}
    for name, (dtype, shape) in forms.items():
        start = _aligned(end)
        flat = np.frombuffer(content, descr_to_dtype(dtype), math.prod(shape), start)
        arrays[name], end = flat.reshape(shape), start + flat.nbytes
    return {**plain, **arrays}


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
