"""The protocol-buffer wire format, as far as TensorFlow's messages need it."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from keras_stream.errors import DataError
from keras_stream.tree import Array

Bytes: TypeAlias = bytes | bytearray | memoryview
VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
_GROUP_START, _GROUP_END = 3, 4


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
    if len(packed) <= 10 and not isinstance(packed, np.ndarray):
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
