"""Gives a build of the kernel seeded, damaged files: python -m tests.kernel.mutate LIBRARY COUNT"""

import sys

import numpy as np

from keras_stream.media.image import kernel
from tests.kernel import compare
from tests.kernel.files import any_job, assorted


def mutated(rng, original):
    data, scan = bytearray(original), original.index(b"\xff\xda")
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


def main(path, count):
    rng, library = np.random.default_rng(0), kernel.load(path)
    files, decoded = list(assorted(rng)), 0
    for _ in range(int(count) // len(files)):
        jobs = [any_job(rng, mutated(rng, file)) for file in files]
        # The kernel must not rely on the caller's reading of the header either.
        jobs.append(kernel.JpegJob(mutated(rng, files[4]), (19, 35, 3)))
        decoded += compare(jobs, library)
    print(decoded)


if __name__ == "__main__":
    main(*sys.argv[1:])
