"""The contract between the engine, which knows no format, and the sources, which do."""

import abc
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from keras_stream._util.trees import Array, Path, Tree, map_with_paths

Sample: TypeAlias = tuple[Tree, Tree, Tree]
"""`(x, y, sample_weight)`; the last two may be `None`."""

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""Gives an uninitialised array that can reach the training process without a copy."""


RowsNeeded: TypeAlias = Callable[[int, int], int]
"""From an image's height and width, how many of its top rows `augment` will look at."""


class ParallelMap(Protocol):
    """Lets a source spread set-up work over workers. `sizes` are bytes, for the progress bar."""

    def __call__(
        self,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        description: str,
        sizes: Sequence[int] | None = None,
        worthwhile: bool = True,
    ) -> list[Any]: ...


@dataclass(slots=True)
class Reading:
    """The circumstances in which one batch is read."""

    seed: int = 0
    pass_number: int = 0
    random: bool = False
    """False in `ordered()` views, where nothing may be drawn at random."""
    isolated: bool = False
    """True on a worker process, where a crash costs only that worker."""
    repeat: int = 0
    """How often the current sample has already been drawn in this pass."""
    notices: dict[str, str] = field(default_factory=dict)
    """Warnings by topic. The user gets the first of each topic, once."""
    cache_hits: int = 0
    rows_needed: RowsNeeded | None = None

    def rng(self, index: int, stream: int = 0) -> np.random.Generator:
        key = (stream, self.pass_number, index, self.repeat)
        return np.random.Generator(
            np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=key))
        )


def hash_names(names: Iterable[bytes]) -> Array:
    """Splits and resume state depend on these values, so they must never change."""
    digests = bytearray()
    for name in names:
        digests += hashlib.blake2b(name, digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


class Source(abc.ABC):
    """Maps a sample number to a sample. A copy goes to each worker, so it holds no open file.

    A sample is made in steps: `load` does the costly part, `assemble` adds labels,
    and the user's functions run. Then the batch is stacked, and `finish` gives its final layout.
    """

    class_names: list[str] | None = None
    classes: Array | None = None
    """One class number per sample, where each sample has exactly one class."""

    fixed_shapes = False
    """Whether all samples are sure to have the same shapes."""
    pads = False
    """Whether samples of different shapes are padded to the largest in their batch."""
    pad_values: Mapping[Path, Any] = {}
    never_padded: Set[Path] = frozenset()
    varying_axes: Mapping[Path, tuple[int, ...]] = {}
    """The axes of a sample that are known to differ between samples."""

    channels_first: Mapping[Path, int] = {}
    """The parts of a sample that `finish` turns channels first, with the rank that they have."""

    stays_here = False
    """Whether the data cannot go to another process without a copy, so that threads read it."""
    is_remote = False
    order_may_differ = False
    """Whether two hosts could number the same samples differently."""
    orders_itself = False
    """Whether the source shuffles, so that the plan need not."""
    caches_itself = False
    cache_caveat: str | None = None
    surveys_labels = False
    surveys_lengths = False
    """Whether `survey` can find these out."""
    shows_progress = True

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def load(self, index: int, reading: Reading) -> Tree:
        """Read and decode one sample."""

    def load_batch(self, indices: Array, allocate: Allocate, reading: Reading) -> Tree | None:
        """Load many samples at once, stacked; `None` where that is no faster.

        If this raises, the engine loads them one by one to find the bad one.
        """
        return None

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        """Turn what `load` or `load_batch` gave into a sample or a batch."""
        return loaded, None, None

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        def arrange(path: Path, leaf: Array) -> Array:
            if leaf.ndim - 1 != self._image_rank(path):
                return leaf
            moved = np.moveaxis(leaf, -1, -3)
            arranged = allocate(moved.shape, moved.dtype)
            arranged[...] = moved
            return arranged

        return map_with_paths(arrange, batch) if self.channels_first else batch

    def finished_axes(self, axes: Mapping[Path, tuple[int, ...]]) -> dict[Path, tuple[int, ...]]:
        """Where `finish` puts these axes of a sample."""
        moved = dict(axes)
        for path, own in axes.items():
            if rank := self._image_rank(path):
                order = [*range(rank - 3), rank - 1, rank - 3, rank - 2]
                moved[path] = tuple(order.index(axis) for axis in own if axis < rank)
        return moved

    def _image_rank(self, path: Path) -> int | None:
        # A transform may have split an image into a tuple or dict of them.
        return self.channels_first.get(path) or self.channels_first.get(path[:-1])

    def list_labels(self) -> Array | None:
        """The label of every sample, where that is known without reading."""
        return None

    def expect(self, indices: Array, reading: Reading) -> None:  # noqa: B027
        """Hint that these samples will be loaded soon."""

    def cache_space(self) -> tuple[str, object] | None:
        """What users call this data, and all that decides what `load` makes of a file.

        `None` where nothing can be cached.
        """
        return None

    def cache_keys(self, indices: Array, reading: Reading) -> Sequence[bytes | None]:
        """Each differs whenever what `load` gives could; `None` where it must not be cached."""
        return [None] * len(indices)

    def canonical_order(self, indices: Array) -> Array:
        """Positions that sort these samples by key."""
        keys = [self.key(index) for index in indices.tolist()]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    def signature(self) -> object:
        """What tells this data from other data, wherever it is stored. It may read a little."""
        return None

    def survey(self, indices: Array, what: str) -> Array:
        """Read the "labels" or "lengths" of these samples, as an array that masks bad ones."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Let go of whatever reading has opened."""

    def key(self, index: int) -> str:
        """What messages and results call the sample."""
        return str(index)

    def identities(self, indices: Array) -> Iterator[bytes] | Array:
        """Names or numbers that stay the same when the data set moves."""
        return indices

    def file_paths(self, indices: Array) -> list[str] | None:
        return None
