"""The groups that a mix or a balanced pass draws from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.order.samples import Samples, as_array


class Run(NamedTuple):
    """Neighbouring samples, whose groups occur in no other run."""

    size: int
    groups: Array
    """The group of each, or one group for all."""


class Groups:
    """The group of each of some samples. A run of one group costs no memory, however long."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = [run for run in runs if run.size]
        self._starts = np.cumsum([0, *(run.size for run in self.runs)])

    @classmethod
    def listed(cls, groups: Array) -> "Groups":
        return cls([Run(len(groups), groups)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def at(self, indices: Array) -> Array:
        counts = np.array([len(run.groups) for run in self.runs])
        runs = self._starts.searchsorted(indices, "right") - 1
        within = np.minimum(indices - self._starts[runs], counts[runs] - 1)
        values = np.concatenate([run.groups for run in self.runs])
        return np.asarray(values[(counts.cumsum() - counts)[runs] + within])

    def of(self, samples: Samples) -> "Groups":
        """The groups of these samples, by their positions."""
        if not isinstance(samples, range) or samples.step < 0:
            return Groups.listed(self.at(as_array(samples)))
        runs = []
        for start, (size, groups) in zip(self._starts.tolist(), self.runs, strict=False):
            first, last = (
                len(range(samples.start, at, samples.step)) for at in (start, start + size)
            )
            own = samples[first:last]
            if len(groups) > 1:
                groups = groups[as_array(own) - start]
            runs.append(Run(len(own), groups))
        return Groups(runs)

    def present(self) -> Array:
        """The groups that have a sample, in rising order."""
        return np.unique(np.concatenate([np.zeros(0, int), *(run.groups for run in self.runs)]))

    def members(self) -> list[Samples]:
        """The positions of the samples of each group that is present."""
        found: dict[object, Samples] = {}
        for start, (size, groups) in zip(self._starts.tolist(), self.runs, strict=False):
            if len(groups) == 1:
                found[groups[0]] = range(start, start + size)
                continue
            by_group = np.argsort(groups, kind="stable")
            for own in np.split(by_group, np.flatnonzero(np.diff(groups[by_group])) + 1):
                found[groups[own[0]]] = own + start
        return [found[group] for group in self.present()]


@dataclass(frozen=True)
class Mixing:
    """The group of every sample of a source, each group's weight, and the length of a pass."""

    groups: Groups
    weights: Array
    count: int

    def chances(self, samples: Samples) -> Array:
        """How often each of these is drawn, relative to the others."""
        own = self.groups.at(as_array(samples))
        return np.asarray(self.weights[own] / np.bincount(own)[own])

    def count_for(self, samples: Samples) -> int:
        """The length of a pass over some of the samples, which is shorter in proportion."""
        return max(1, self.count * len(samples) // len(self.groups))
