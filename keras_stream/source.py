"""The contract between the engine, which knows no format, and the sources, which do."""

import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from keras_stream.tree import Array, Path, Tree

Sample: TypeAlias = tuple[Tree, Tree, Tree]
"""`(x, y, sample_weight)`; the last two may be `None`."""

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""Gives an uninitialised array that can reach the training process without a copy."""


@dataclass(slots=True)
class Reading:
    """The circumstances in which one batch is read."""

    seed: int = 0
    pass_number: int = 0
    random: bool = False
    """False in `ordered()` views, where nothing may be drawn at random."""
    repeat: int = 0
    """How often the current sample has already been drawn in this pass."""
    notices: dict[str, str] = field(default_factory=dict)
    """Warnings by topic. The user gets the first of each topic, once."""
    cache_hits: int = 0

    def rng(self, index: int, stream: int = 0) -> np.random.Generator:
        key = (stream, self.pass_number, index, self.repeat)
        return np.random.Generator(
            np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=key))
        )


class Source(abc.ABC):
    """Maps a sample number to a sample. A copy goes to each worker, so it holds no open file.

    A sample is made in steps: `load` does the costly part, `assemble` adds labels,
    the user's functions run, and `finish` gives the final layout.
    """

    class_names: list[str] | None = None
    labels: Array | None = None
    classes: Array | None = None
    """One class number per sample, where each sample has exactly one class."""

    fixed_shapes = False
    """Whether all samples are sure to have the same shapes."""
    pads = False
    """Whether samples of different shapes are padded to the largest in their batch."""
    pad_values: Mapping[Path, Any] = {}
    varying_axes: Mapping[Path, tuple[int, ...]] = {}
    """The axes of a sample that are known to differ between samples."""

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

    def finish(self, sample: Sample, batched: bool) -> Sample:
        return sample

    def key(self, index: int) -> str:
        """What messages and results call the sample."""
        return str(index)

    def identities(self, indices: Array) -> Iterator[bytes] | None:
        """Names that stay the same when the data set moves; `None` to use sample numbers."""
        return None

    def file_paths(self, indices: Array) -> list[str] | None:
        return None
