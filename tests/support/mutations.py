"""Seeded mutations. Set KERAS_STREAM_MUTATIONS to a number for that many times as many."""

import contextlib
import json
import os

import numpy as np

import keras_stream as ks

SCALE = int(os.environ.get("KERAS_STREAM_MUTATIONS", "1"))
TELLING_BYTES = b'\0\1\2\x08\n\r\x12\x1a "#(),-09\x7f\x80\xff'


def mutations(originals, count, within=None):
    """Each original, then copies with a few bytes changed, dropped, added or repeated."""
    rng = np.random.default_rng(0)
    yield from originals
    for number in range(count * SCALE):
        data = bytearray(originals[number % len(originals)])
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, size = (
                int(rng.integers(min(len(data), within or len(data)) + 1)),
                int(rng.integers(1, 9)),
            )
            telling = bytes([TELLING_BYTES[rng.integers(len(TELLING_BYTES))]])
            flipped = bytes(byte ^ 1 << size - 1 for byte in data[at : at + 1])
            changes = [(1, flipped), (1, telling), (1, rng.bytes(1))] * 3
            changes += [(size, b""), (0, telling * size), (0, data[at : at + 4 * size])]
            dropped, added = [*changes, (len(data), b"")][rng.integers(len(changes) + 1)]
            data[at : at + dropped] = added
        yield bytes(data)


def ours(parse, *arguments):
    """`None` for a refusal. Any other error fails the test."""
    with contextlib.suppress(ks.KerasStreamError):
        return parse(*arguments)


def theirs(parse, *arguments):
    with contextlib.suppress(Exception):
        return parse(*arguments)


def compare(inputs, own, other):
    """Both must take some of the inputs, and give the same for those."""
    agreed = 0
    for data in inputs:
        found = ours(own, data)
        if found is not None and (expected := theirs(other, data)) is not None:
            assert found == expected, data
            agreed += 1
    assert agreed >= 10


def exactly(array):
    array = np.asarray(array)
    array = array.astype(array.dtype.newbyteorder("="))
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    10**15,
    10**30,
    1.5,
    1e999,
    "",
    "x",
    "\0",
    [],
    [[]],
    [1],
    {},
    {"a": 1},
]


def _places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[key], (*path, key))


def json_mutations(original, count):
    """The original as text, then well-formed JSON in which one value is of another kind."""
    rng, places = np.random.default_rng(0), list(_places([original]))[1:]
    yield json.dumps(original).encode()
    for _ in range(count * SCALE):
        *path, last = places[rng.integers(len(places))]
        holder = whole = json.loads(json.dumps([original]))
        for key in path:
            holder = holder[key]
        holder[last] = "<here>"
        texts = [*map(json.dumps, ODD_VALUES), "[" * 200 + "]" * 200, "[" * 10**4 + "]" * 10**4]
        yield json.dumps(whole[0]).replace('"<here>"', texts[rng.integers(len(texts))]).encode()


def survives(inputs, parse):
    """The first input is read, some are refused, and only our own errors come out."""
    first, *others = inputs
    parse(first)
    refused = 0
    for data in others:
        try:
            parse(data)
        except ks.KerasStreamError:
            refused += 1
        except Exception as error:
            error.add_note(f"The input was {data!r:.2000}")
            raise
    assert refused
