"""Lists of sample numbers."""

from typing import TypeAlias

import numpy as np

from keras_stream._util.trees import Array

BLOCK = 1 << 16

Samples: TypeAlias = range | Array
"""Sample numbers of a source. A range costs no memory."""


def take(samples: Samples, positions: Array) -> Array:
    if isinstance(samples, range):
        return np.asarray(positions * samples.step + samples.start)
    return np.asarray(samples[positions])


def as_array(samples: Samples) -> Array:
    if isinstance(samples, range):
        return np.arange(samples.start, samples.stop, samples.step)
    return samples
