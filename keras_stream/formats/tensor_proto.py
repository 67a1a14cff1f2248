"""What `tf.io.serialize_tensor` writes."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_stream.formats.dtypes import as_dtype
from keras_stream.formats.wire import (
    SIZED,
    VARINT,
    Bytes,
    WireError,
    decode_varints,
    fields,
    read_varint,
)
from keras_stream.tree import Array

_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: "string",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}
_FIXED_WIDTH_FIELDS = (4, 5, 6, 9, 12)
_VARINT_FIELDS = (7, 10, 11, 13, 16, 17)
_STRING_FIELD = 8


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    values: Array


def parse_tensor(content: Bytes) -> Tensor:
    """Parse a whole, exact TensorProto: other bytes must not pass for one."""
    data = memoryview(content)
    name, shape, parts, field = None, None, [], 0
    for number, wire_type, start, stop in fields(data, 0, len(data)):
        if number == 1 and wire_type == VARINT:
            name = _DTYPES.get(read_varint(data, start, stop)[0])
        elif number == 2 and wire_type == SIZED:
            shape = tuple(_size(data, a, b) for n, _, a, b in fields(data, start, stop) if n == 2)
        elif number in (*_FIXED_WIDTH_FIELDS, *_VARINT_FIELDS, _STRING_FIELD):
            field = number
            parts.append(data[start:stop])
        elif number != 3:
            raise WireError("it is not a serialized tensor")
    if name is None or shape is None or (field and (name == "string") != (field == _STRING_FIELD)):
        raise WireError("it is not a serialized tensor")
    values = _values(name, field, parts)
    if len(values) != math.prod(shape) or len(shape) > 32 or max(shape, default=0) >= 1 << 31:
        raise WireError(f"its tensor of shape {shape} holds {len(values)} values")
    return Tensor(name, shape, values.reshape(shape))


def _size(data: memoryview, start: int, stop: int) -> int:
    sizes = [
        read_varint(data, a, b)[0] for number, _, a, b in fields(data, start, stop) if number == 1
    ]
    return sizes[-1] if sizes else 0


def _values(name: str, field: int, parts: list[Any]) -> Array:
    if name == "string":
        return np.array([bytes(part) for part in parts], object)
    dtype, content = as_dtype(name), parts[0] if len(parts) == 1 else b"".join(parts)
    if field in _VARINT_FIELDS:
        numbers = decode_varints(content)
        return numbers.astype(np.uint16).view(dtype) if "float16" in name else numbers.astype(dtype)
    if len(content) % dtype.itemsize:
        raise WireError("its tensor ends in the middle of a number")
    return np.frombuffer(content, dtype)
