"""Seeded permutations that are the same on every machine and NumPy version."""

import numpy as np

from keras_stream._util.trees import Array

# Up to here a permutation is sorted out in full; beyond, it is computed a block at a time.
_LARGEST_STORED = 1 << 18
_BLOCK = 1 << 14
_FEISTEL_ROUNDS = 8
# What a key is derived for. The order of a seed depends on these numbers.
ORDER, CLASS_MEMBERS, BATCH_ORDER, SPLIT, ZIP_SIDE, PACKING = range(1, 7)


def derive_key(seed: int, *purpose: int) -> int:
    """An independent 64-bit key for each purpose. `seed + pass` would make runs overlap."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1, np.uint64)[0])


def scramble(values: Array, key: int) -> Array:
    """Hash integers to uint64 with the SplitMix64 finaliser, which is a bijection."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: Array = mixed ^ (mixed >> np.uint64(31))
    return result


def shuffled_range(size: int, key: int) -> Array:
    return np.argsort(scramble(np.arange(size), key))


class Permutation:
    """A shuffle of `range(size)` whose memory does not grow with `size`."""

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._key = key
        stored = size <= _LARGEST_STORED
        self._block = (0, shuffled_range(size if stored else 0, key))

    def __getitem__(self, positions: Array) -> Array:
        first, values = self._block
        if len(values) < self._size and len(positions):
            low, high = int(positions.min()), int(positions.max())
            if high - low >= _BLOCK:
                return self._compute(positions)
            if low < first or high >= first + len(values):
                first, values = low, self._compute(np.arange(low, min(self._size, low + _BLOCK)))
                self._block = (first, values)
        return np.asarray(values[positions - first])

    def _compute(self, positions: Array) -> Array:
        values = self._feistel(positions.astype(np.uint64))
        # The network permutes a power of two; walking on from values past the end stays exact.
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = self._feistel(values[outside])
            outside = outside[values[outside] >= self._size]
        return values.astype(np.int64)

    def _feistel(self, values: Array) -> Array:
        bits = (self._size - 1).bit_length()
        low_bits, high_bits = bits // 2, bits - bits // 2
        high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
        for round_key in scramble(np.arange(_FEISTEL_ROUNDS), self._key).tolist():
            high, low = low, high ^ (scramble(low, round_key) >> np.uint64(64 - high_bits))
            high_bits, low_bits = low_bits, high_bits
        result: Array = (high << np.uint64(low_bits)) | low
        return result
