"""PNGs of every kind that the kernel takes, from an encoder of our own, and their comparison."""

import itertools
import re
import struct
import zlib

import numpy as np
from isal import isal_zlib

from keras_stream.media.image import decoding, png

SIGNATURE = b"\x89PNG\r\n\x1a\n"
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
KINDS = [*itertools.product((0, 3), (1, 2, 4, 8)), (0, 16), *itertools.product((2, 4, 6), (8, 16))]
MAX_PIXELS = 1 << 20


def joined(chunks):
    """The file with these (name, content) chunks, each with its right checksum."""
    parts = (
        struct.pack(">I", len(content)) + name + content + zlib.crc32(name + content).to_bytes(4)
        for name, content in chunks
    )
    return SIGNATURE + b"".join(parts)


def split(data):
    """The chunks of a file, whatever their checksums."""
    chunks, at = [], len(SIGNATURE)
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        chunks.append((name, data[at + 8 : at + 8 + length]))
        at += length + 12
    return chunks


def encoded(rng, height, width, kind, filters=range(5), level=1):
    """Any bytes are valid rows. Small steps make ties between the predictors common."""
    colour_type, bits = kind
    row_bytes = -(-width * CHANNELS[colour_type] * bits // 8)
    reach = rng.choice([2, 9, 128])
    rows = rng.integers(-reach, reach, (height, 1 + row_bytes)).astype(np.uint8)
    rows[:, 0] = rng.choice(filters, height)
    chunks = [(b"IHDR", struct.pack(">IIBB3x", width, height, bits, colour_type))]
    if colour_type == 3:
        chunks.append((b"PLTE", rng.bytes(3 << bits)))
        if rng.random() < 0.5:
            chunks.append((b"tRNS", rng.bytes(rng.integers(1 << bits) + 1)))
    stream = zlib.compress(rows.tobytes(), level)
    cuts = [0, *sorted(rng.integers(len(stream), size=rng.integers(3))), None]
    chunks += [(b"IDAT", stream[start:end]) for start, end in itertools.pairwise(cuts)]
    return joined([*chunks, (b"IEND", b"")])


def assorted(rng):
    for number, kind in enumerate(KINDS):
        chunks = split(encoded(rng, *rng.integers(1, 40, 2), kind, level=number % 3))
        notes = [(b"gAMA", b"\0\0\xb1\x8f"), (b"tEXt", b"Title\0A"), (b"sBIT", b"\1\1\1")]
        yield joined([chunks[0], notes[number % 3], *chunks[1:]])


def with_complete_codes(data):
    """zlib refuses a Huffman table with unused codes. ISA-L reads on, and trusts the checksum."""
    chunks = split(data)
    end = [name for name, _ in chunks].index(b"IEND")
    stream = b"".join(content for name, content in chunks[:end] if name == b"IDAT")
    try:
        zlib.decompress(stream)
    except zlib.error as error:
        if re.search("invalid (code lengths|literal/lengths|distances) set", str(error)):
            others = [chunk for chunk in chunks[:end] if chunk[0] != b"IDAT"]
            rows = isal_zlib.decompress(stream)
            return joined([*others, (b"IDAT", zlib.compress(rows)), chunks[end]])
    return data


def compare(files, library, keep_indices=False):
    """All that the kernel decodes must be what the library does, with no error. Counts it."""
    decoded = 0
    for data in files:
        if (found := png.decode(data, MAX_PIXELS, keep_indices, library)) is not None:
            expected = decoding._decode_png(with_complete_codes(data), MAX_PIXELS, keep_indices)
            assert found[0].dtype == expected.pixels.dtype, data
            assert np.array_equal(found[0], expected.pixels), data
            assert (found[1], {}) == (expected.orientation, expected.remarks), data
            decoded += 1
    return decoded
