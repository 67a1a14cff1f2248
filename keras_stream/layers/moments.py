"""Mean and standard deviation of a stream, per channel."""

import numpy as np

from keras_stream.tree import Array

# Values per step, so that the float64 copy stays small whatever the batch size.
_CHUNK = 1 << 18


class Moments:
    """Merges chunks by Chan's method, which does not cancel as a sum of squares does."""

    def __init__(self, channels: int) -> None:
        self.count = np.zeros(channels)
        self.mean = np.zeros(channels)
        self.low = np.full(channels, np.inf)
        self.high = np.full(channels, -np.inf)
        self._squares = np.zeros(channels)

    def update(self, values: Array) -> None:
        """Add an array whose last axis is the channels. NaN and infinities are ignored."""
        rows = values.reshape(-1, len(self.count))
        step = max(1, _CHUNK // len(self.count))
        for start in range(0, len(rows), step):
            self._merge(rows[start : start + step].T.astype(np.float64, order="C"))

    def _merge(self, chunk: Array) -> None:
        finite = np.isfinite(chunk)
        use = True if finite.all() else finite
        count = finite.sum(axis=1)
        mean = chunk.sum(axis=1, where=use) / np.maximum(count, 1)
        self.low = np.minimum(self.low, chunk.min(axis=1, where=use, initial=np.inf))
        self.high = np.maximum(self.high, chunk.max(axis=1, where=use, initial=-np.inf))
        squares = np.square(chunk - mean[:, None]).sum(axis=1, where=use)
        share = count / np.maximum(self.count + count, 1)
        shift = mean - self.mean
        self._squares += squares + shift * shift * self.count * share
        self.mean += shift * share
        self.count += count

    @property
    def std(self) -> Array:
        deviation: Array = np.sqrt(self._squares / np.maximum(self.count, 1))
        return deviation
