"""The faster ways to load samples that a source may offer the loader."""

import abc
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from keras_stream._util.trees import Array, Tree, map_leaves
from keras_stream.source import Allocate, ReadContext, Source


class LoadsBatches(Source):
    """A source that can load many samples faster at once."""

    @abc.abstractmethod
    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Tree | None:
        """Load and stack them, or return `None` to decline. Raise only for a bad sample."""

    def load(self, index: int, reading: ReadContext) -> Tree:
        """The row of a batch of one. A source whose `load_batch` may decline overrides this."""
        batch = self.load_batch(np.array([index]), np.empty, reading)
        return map_leaves(lambda values: values[0], batch)


class LoadsInPlace(Source):
    """A source that can write a sample straight into its row of a batch."""

    @abc.abstractmethod
    def load_into(self, index: int, reading: ReadContext, allocate: Allocate) -> list[Array | None]:
        """The parts of a sample, of which each array is the next one that `allocate` gave."""

    def load(self, index: int, reading: ReadContext) -> Tree:
        return tuple(self.load_into(index, reading, np.empty))


class PendingSample(abc.ABC):
    """A sample whose bytes have been read, but not yet decoded."""

    __slots__ = ("result_bytes", "size", "work")
    finish: Callable[[ReadContext], Tree]
    """Completes the sample and gives what `load` does, whether or not it has been decoded."""
    work: int
    """How many of its bytes `decode_together` would work on."""
    result_bytes: int
    """How much memory it will take once it is finished."""
    size: tuple[int, int] | None
    """The height and width of x, where that is one image of which a part could be decoded."""

    @abc.abstractmethod
    def narrow(self, window: tuple[int, int, int, int], size: tuple[int, int] | None) -> None:
        """Decode only a `window` of x (top, left, rows, columns), which is to get this `size`."""


class LoadsTogether(Source):
    """A source that decodes several samples faster together, and then finishes each by itself."""

    has_work = True
    """False if no sample has anything for `decode_together`, so that groups would only cost."""
    has_plain = False
    """True if the files are JPEGs of the output size, which decode straight into a batch."""

    @abc.abstractmethod
    def begin(self, index: int) -> PendingSample:
        """Read the bytes of a sample."""

    @abc.abstractmethod
    def decode_together(self, pending: Sequence[PendingSample]) -> Iterator[int]:
        """Decode the samples, and give the place of each as it becomes ready to be finished."""

    def load_plain(self, indices: Array, allocate: Allocate) -> tuple[Array, list[int]] | None:
        """Decode the samples that need nothing else straight into a batch, and list their rows."""
        return None

    def load(self, index: int, reading: ReadContext) -> Tree:
        return self.begin(index).finish(reading)
