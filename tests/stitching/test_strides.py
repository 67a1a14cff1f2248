"""The rule of a stride, against the arithmetic of random chains of convolutions."""

import random

import numpy as np

from keras_stream.stitching.strides import find_stride


def test_any_chain_of_convolutions_is_found_from_a_few_lengths():
    rng = random.Random(0)
    for _ in range(200):
        chain = [(rng.randint(1, 9), rng.randint(1, 5), rng.randint(0, 4)) for _ in range(3)]
        asked = set()

        def size_at(length, chain=chain, asked=asked):
            asked.add(length)
            for kernel, stride, padding in chain:
                if length < 1 or length + padding < kernel:
                    return 0
                length = (length + padding - kernel) // stride + 1
            return length

        stride = find_stride(size_at, rng.randint(1000, 2000))
        assert len(asked) < 30
        lengths = np.arange(300, 3000)
        assert stride.sizes(lengths).tolist() == list(map(size_at, lengths))


def test_sizes_that_follow_no_stride_give_no_rule():
    assert find_stride(lambda length: length * length, 100) is None
    assert find_stride(lambda length: length * 2 // 3, 100) is None
