"""Gives a build of the kernel seeded, damaged files: python -m tests.kernel.mutate LIBRARY COUNT"""

import logging
import sys
import zlib
from unittest import mock

import numpy as np

from keras_stream.media.image import kernel
from tests.kernel import compare, compare_antialiasing, compare_levels, compare_resizing, png_files
from tests.kernel.files import any_job, assorted


def mutated(rng, original):
    data, scan = bytearray(original), max(0, original.find(b"\xff\xda"))
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, kind = (
            rng.integers(min(len(data), scan + 14) if rng.random() < 0.5 else len(data)),
            rng.integers(8),
        )
        if kind < 3:
            data[at] ^= 1 << rng.integers(8)
        elif kind < 6:
            data[at] = rng.choice([0, 1, 0x11, 0x22, 0xD0, 0xFF, rng.integers(256)])
        elif kind == 6:
            data[at : at + rng.integers(4)] = rng.bytes(rng.integers(1, 40))
        else:
            data[at + 1 :] = b"\xff\xd9"[: rng.integers(3)]
    return bytes(data)


def mutated_png(rng, original):
    """Most damage gets right checksums, or else nothing would look at it."""
    chunks = png_files.split(original)
    kind, at = rng.integers(8), rng.integers(len(chunks))
    name, content = chunks[at]
    if kind == 0:
        return mutated(rng, original)
    if kind == 1:
        chunks.insert(rng.integers(len(chunks)), chunks.pop(at) if at % 2 else chunks[at])
    elif kind == 2:
        chunks[at] = (mutated(rng, name).ljust(4)[:4], content)
    elif kind < 6:
        chunks[at] = (name, mutated(rng, content or b"\0"))
    else:
        rows = zlib.decompress(b"".join(content for name, content in chunks if name == b"IDAT"))
        chunks = [chunk for chunk in chunks if chunk[0] != b"IDAT"]
        chunks.insert(-1, (b"IDAT", zlib.compress(mutated(rng, rows), 1)))
    return png_files.joined(chunks)


def damage_jpegs(rng, count, library):
    files, decoded = list(assorted(rng)), 0
    for _ in range(count // len(files)):
        jobs = [any_job(rng, mutated(rng, file)) for file in files]
        # The kernel must not rely on the caller's reading of the header either.
        jobs.append(kernel.JpegJob(mutated(rng, files[4]), (19, 35, 3)))
        decoded += compare(jobs, library)
    with mock.patch.object(kernel, "library", lambda: library):
        batch = np.empty((200, 19, 35, 3), np.uint8)
        assert kernel.decode_into([mutated(rng, files[4]) for _ in batch], batch)
    return decoded


def damage_pngs(rng, count, library):
    logging.disable()  # libpng's remarks on chunks that hold no pixels.
    files, decoded = list(png_files.assorted(rng)), 0
    for number in range(count // len(files)):
        damaged = [mutated_png(rng, file) for file in files]
        decoded += png_files.compare(damaged, library, keep_indices=number % 2 == 1)
        shape, bits = rng.integers(1, 6, 3).tolist(), int(rng.integers(18))
        kernel.unfilter(bytes(rng.integers(30)), shape, bits, library)
    return decoded


def main(path, count):
    """Prints how many JPEGs and PNGs were decoded all the same."""
    rng, library = np.random.default_rng(0), kernel.load(path)
    print(damage_jpegs(rng, int(count), library), damage_pngs(rng, int(count) // 4, library))
    if hasattr(library, "resize_bilinear"):
        assert compare_resizing(rng, 500, library)
        assert compare_antialiasing(rng, 500, library)
    compare_levels(rng, 200, library)


if __name__ == "__main__":
    main(*sys.argv[1:])
