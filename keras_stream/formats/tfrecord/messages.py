"""TensorFlow's protocol buffers: Example, SequenceExample and TensorProto, in any encoding."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_stream._util.dtypes import as_dtype
from keras_stream._util.trees import Array
from keras_stream.errors import DataError

Bytes: TypeAlias = bytes | bytearray | memoryview
VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
_GROUP_START, _GROUP_END = 3, 4
LONGEST_VARINT = 10
"""In bytes. Only negative numbers have so many."""


class WireError(DataError):
    """Bytes are not the message that they should be."""


def read_varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            break
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise WireError("a number in it does not end")


def fields(data: Bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's number, wire type, and where its content starts and stops."""
    open_groups = 0
    while at < end:
        tag, at = (data[at], at + 1) if data[at] < 0x80 else read_varint(data, at, end)
        wire_type = tag & 7
        if wire_type == SIZED:
            if at < end and data[at] < 0x80:
                size, at = data[at], at + 1
            else:
                size, at = read_varint(data, at, end)
            stop = at + size
        elif wire_type == VARINT:
            stop = read_varint(data, at, end)[1]
        elif wire_type in (FIXED32, FIXED64):
            stop = at + (4 if wire_type == FIXED32 else 8)
        elif wire_type == _GROUP_START or (wire_type == _GROUP_END and open_groups):
            open_groups += 1 if wire_type == _GROUP_START else -1
            continue
        else:
            raise WireError("it has a field of no known type")
        if stop > end or tag < 8:
            raise WireError("a field in it has no number or runs past the end")
        if not open_groups:
            yield tag >> 3, wire_type, at, stop
        at = stop


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def sized(number: int, parts: list[Bytes]) -> list[Bytes]:
    """Wrap parts as one field, without copying them."""
    return [varint(number << 3 | SIZED) + varint(sum(map(len, parts))), *parts]


def decode_varints(packed: Bytes | Array) -> Array:
    """Packed varints to int64."""
    if len(packed) <= LONGEST_VARINT and not isinstance(packed, np.ndarray):
        values, at = [], 0
        while at < len(packed):
            value, at = read_varint(packed, at, len(packed))
            values.append(value & 0xFFFF_FFFF_FFFF_FFFF)
        return np.array(values, np.uint64).view(np.int64)
    data = np.frombuffer(packed, np.uint8)
    ends = np.flatnonzero(data < 0x80)
    if len(ends) == len(data):
        return data.astype(np.int64)
    sizes = ends.copy()
    sizes[1:] -= ends[:-1] + 1
    if data[-1] >= 0x80 or sizes.max() > 9:
        raise WireError("a number in it does not end")
    decoded = data[ends].astype(np.int64)
    longer = np.flatnonzero(sizes)
    for back in range(1, int(sizes.max()) + 1):
        decoded[longer] = decoded[longer] << 7 | data[ends[longer] - back] & 0x7F
        longer = longer[sizes[longer] > back]
    return decoded


def encode_varints(values: Array) -> bytes:
    unsigned = values.astype(np.int64).ravel().view(np.uint64)
    if len(unsigned) < 16:
        return b"".join(map(varint, unsigned.tolist()))
    width = max(1, -(-int(unsigned.max()).bit_length() // 7))
    rest = unsigned[:, None] >> np.arange(0, 7 * width, 7, dtype=np.uint64)
    groups = (rest & np.uint64(0x7F)).astype(np.uint8) | (rest >= 0x80).astype(np.uint8) << 7
    needed = rest > 0
    needed[:, 0] = True
    return bytes(groups[needed].tobytes())


UNSET, BYTES, FLOAT, INT = 0, 1, 2, 3
KIND_NAMES = {UNSET: "empty", BYTES: "bytes_list", FLOAT: "float_list", INT: "int64_list"}
# Parsers pass over a field number that Example does not define, so our schema travels in one.
SCHEMA_FIELD = 27507

Value: TypeAlias = tuple[int, list[Bytes]]
"""A kind and its content: the strings of a bytes list, or pieces of a packed number list."""


class Example(NamedTuple):
    """A parsed record, whose values are still views of its bytes."""

    features: dict[str, Value]
    steps: dict[str, list[Value]]
    """The feature lists of a SequenceExample."""
    schema: bytes | None


def parse_example(record: Bytes) -> Example:
    data = memoryview(record)
    features: dict[str, Value] = {}
    steps: dict[str, list[Value]] = {}
    schema, recognised = None, not data
    for number, wire_type, start, stop in fields(data, 0, len(data)):
        if number == SCHEMA_FIELD and wire_type == SIZED:
            schema = bytes(data[start:stop])
        elif number <= 2 and wire_type != SIZED:
            raise WireError(_other_message(number, wire_type))
        elif number <= 2:
            recognised = True
            for entry in _messages(data, [(start, stop)]):
                name, spans = _entry(data, *entry)
                if number == 1:
                    features[name] = _value(data, spans)
                else:
                    steps[name] = [_value(data, [span]) for span in _messages(data, spans)]
    if not recognised:
        raise WireError("it has no features field")
    return Example(features, steps, schema)


def encode_example(features: Mapping[str, Value], schema: bytes | None = None) -> bytes:
    entries: list[Bytes] = []
    for name, (kind, parts) in features.items():
        if kind == BYTES:
            content = [piece for part in parts for piece in sized(1, [part])]
        else:
            content = sized(1, parts) if any(map(len, parts)) else []
        entries += sized(1, [*sized(1, [name.encode()]), *sized(2, sized(kind, content))])
    return b"".join([*sized(1, entries), *(sized(SCHEMA_FIELD, [schema]) if schema else ())])


def _other_message(number: int, wire_type: int) -> str:
    if number == 1 and wire_type == VARINT:
        return "it looks like a tensor from `tf.io.serialize_tensor`"
    return "it looks like a TensorBoard event" if number == 1 else "its second field is no message"


def _messages(data: memoryview, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The spans of field 1 within `spans`."""
    return [
        (start, stop)
        for span in spans
        for number, wire_type, start, stop in fields(data, *span)
        if number == 1 and wire_type == SIZED
    ]


def _entry(data: memoryview, at: int, end: int) -> tuple[str, list[tuple[int, int]]]:
    key, spans = b"", []
    for number, wire_type, start, stop in fields(data, at, end):
        if number == 1 and wire_type == SIZED:
            key = bytes(data[start:stop])
        elif number == 2 and wire_type == SIZED:
            spans.append((start, stop))
    if not spans and key.startswith(b"\n"):
        raise WireError("it looks like a list of Examples, such as ExampleListWithContext")
    try:
        return key.decode(), spans
    except UnicodeDecodeError:
        raise WireError("a feature name in it is not text") from None


def _value(data: memoryview, spans: list[tuple[int, int]]) -> Value:
    kind = UNSET
    parts: list[Bytes] = []
    for span in spans:
        for number, wire_type, start, stop in fields(data, *span):
            if number > INT or wire_type != SIZED:
                continue
            if number != kind:
                kind, parts = number, []
            unpacked = {BYTES: SIZED, FLOAT: FIXED32, INT: VARINT}[kind]
            for inner, inner_type, first, last in fields(data, start, stop):
                if inner != 1 or inner_type not in (SIZED, unpacked):
                    continue
                cut_float = kind == FLOAT and (last - first) % 4
                if cut_float or (kind == INT and last > first and data[last - 1] >= 0x80):
                    raise WireError("a number list in it ends in the middle of a number")
                parts.append(data[first:last])
    return kind, parts


def packed(parts: list[Bytes]) -> Bytes:
    return parts[0] if len(parts) == 1 else b"".join(parts)


# Each type's name, and the field that lists its values unless they are raw bytes.
_DTYPES = {
    1: ("float32", 5),
    2: ("float64", 6),
    3: ("int32", 7),
    4: ("uint8", 7),
    5: ("int16", 7),
    6: ("int8", 7),
    7: ("string", 8),
    8: ("complex64", 9),
    9: ("int64", 10),
    10: ("bool", 11),
    14: ("bfloat16", 13),
    17: ("uint16", 7),
    18: ("complex128", 12),
    19: ("float16", 13),
    22: ("uint32", 16),
    23: ("uint64", 17),
}
_RAW_FIELD = 4
_VARINT_FIELDS = (7, 10, 11, 13, 16, 17)
_UNPACKED = dict.fromkeys(_VARINT_FIELDS, VARINT) | {
    5: FIXED32,
    9: FIXED32,
    6: FIXED64,
    12: FIXED64,
}


class Tensor(NamedTuple):
    """What `tf.io.serialize_tensor` was given."""

    dtype: str
    shape: tuple[int, ...]
    values: Array


def parse_tensor(content: Bytes) -> Tensor:
    """Parse a whole, exact TensorProto: other bytes must not pass for one."""
    data = memoryview(content)
    name, listed, shape, parts, field = "", 0, None, [], 0
    for number, wire_type, start, stop in fields(data, 0, len(data)):
        if number == 1 and wire_type == VARINT and not name:
            name, listed = _DTYPES.get(read_varint(data, start, stop)[0], ("", 0))
        elif number == 2 and wire_type == SIZED and shape is None:
            shape = tuple(_size(data, a, b) for n, _, a, b in fields(data, start, stop) if n == 2)
        elif (
            number > 3
            and (not field or field == number != _RAW_FIELD)
            and wire_type in (SIZED, _UNPACKED.get(number))
        ):
            field = number
            parts.append(data[start:stop])
        elif number != 3:
            raise WireError("it is not a serialized tensor")
    if not name or shape is None or field not in (0, listed, name != "string" and _RAW_FIELD):
        raise WireError("it is not a serialized tensor")
    values = _values(name, field, parts)
    if len(values) != math.prod(shape) or len(shape) > 32 or math.prod(filter(None, shape)) >> 48:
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
    dtype, content = as_dtype(name), packed(parts)
    if field in _VARINT_FIELDS:
        numbers = decode_varints(content)
        return numbers.astype(np.uint16).view(dtype) if "float16" in name else numbers.astype(dtype)
    if len(content) % dtype.itemsize:
        raise WireError("its tensor ends in the middle of a number")
    return np.frombuffer(content, dtype)
