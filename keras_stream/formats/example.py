"""`tf.train.Example` and `SequenceExample`, one record at a time, in any valid encoding."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from keras_stream.formats.wire import FIXED32, SIZED, VARINT, Bytes, WireError, fields, sized

UNSET, BYTES, FLOAT, INT = 0, 1, 2, 3
KIND_NAMES = {UNSET: "empty", BYTES: "bytes_list", FLOAT: "float_list", INT: "int64_list"}
# Parsers pass over a field number that Example does not define, so our schema travels in one.
SCHEMA_FIELD = 27507

Value: TypeAlias = tuple[int, list[Bytes]]
"""A kind and its content: the strings of a bytes list, or pieces of a packed number list."""


class Example(NamedTuple):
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
