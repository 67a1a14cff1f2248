"""Which samples make batch k of a pass. The parent decides this, and workers only fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.order.legs import Hardware, Position
from keras_stream.order.samplers import ZIP_SIDE, Buckets, Sampler, derive_key, sampler_for
from keras_stream.order.samples import Samples, take
from keras_stream.order.shares import Hosts, Share

_SPARES = 8


@dataclass(slots=True)
class BatchPlan:
    """The samples of one batch, and all that their random draws depend on."""

    indices: Array
    seed: int = 0
    pass_number: int | Array = 0
    """The number of the pass. A side of a zip has one for each sample."""
    random: bool = False
    repeats: Array | None = None
    """How often each sample was drawn earlier in its pass."""
    lengths: Array | None = None
    """Each sample's length, if there are buckets."""
    pad_to: int = 0
    """The length that the batch is padded to, if there are buckets."""
    sides: Sequence["BatchPlan"] = ()
    """For rows of a zip, the samples that make them up."""
    spares: int = 0
    """How many samples at the end only stand by, to take the place of bad ones."""
    step: int = 0
    """The batch's number in its pass, counted over all hosts."""

    def __reduce__(self) -> tuple[Any, ...]:  # By position, which is quicker to send.
        return BatchPlan, tuple([getattr(self, name) for name in self.__dataclass_fields__])


@dataclass
class Side:
    """One side of a zip."""

    samples: Samples
    shuffle: bool
    random: bool
    balanced_classes: Array | None
    sides: Sequence["Side"]
    """Its own sides, if it is a zip too."""
    unshuffled: Samples
    """The same samples, in the order that they have where nothing is drawn at random."""


class ZipMap:
    """Maps each row of a zip to a sample of each side. A shorter side is shuffled anew as it ends.

    With `spares`, a shorter side also gets its next few samples. It repeats anyway, so its bad
    samples need not cost the other sides theirs.
    """

    def __init__(self, sides: Sequence[Side], seed: int, random: bool, spares: bool) -> None:
        self._rows = max((len(side.samples) for side in sides), default=0)
        self._random, self._spares = random, spares
        self._sides = []
        for number, side in enumerate(sides):
            key = derive_key(seed, ZIP_SIDE, number)
            order = sampler_for(side.samples, side.shuffle and random, side.balanced_classes, key)
            inner = ZipMap(side.sides, key, side.random and random, spares)
            self._sides.append((side, key, order, inner))

    def __call__(self, rows: Array, pass_numbers: int | Array) -> list[BatchPlan]:
        return [self._draw(rows, pass_numbers, *side) for side in self._sides]

    def _draw(
        self,
        rows: Array,
        pass_numbers: int | Array,
        side: Side,
        seed: int,
        sampler: Sampler,
        inner: "ZipMap",
    ) -> BatchPlan:
        size = len(side.samples)
        spares = _SPARES if self._spares and size < self._rows else 0
        rows = np.concatenate([rows, rows[-1] + 1 + np.arange(spares)])
        turns, places = np.divmod(rows, size)
        rounds = np.resize(pass_numbers, len(rows)) * -(-self._rows // size) + turns
        positions, repeats = np.zeros((2, len(rows)), np.int64)
        for number in np.unique(rounds).tolist():
            own = rounds == number
            positions[own], drawn_before = sampler.draw(number, places[own])
            repeats[own] = 0 if drawn_before is None else drawn_before
        samples = side.samples if side.shuffle and self._random else side.unshuffled
        indices, random = take(samples, positions), side.random and self._random
        sides = inner(indices, rounds)
        return BatchPlan(indices, seed, rounds, random, repeats, sides=sides, spares=spares)


@dataclass
class BatchSampler:
    """Cuts the sample numbers that a sampler draws into batches."""

    share: Share
    sampler: Sampler
    batch_size: int
    seed: int
    random: bool
    buckets: Buckets | None
    zip_map: ZipMap
    hosts: Hosts
    is_fixed: bool = False
    """True if every pass is the first."""
    first_step: int = 0
    """The rest of a pass takes its last steps, so that it ends where a whole one does."""
    rest: "BatchSampler | None" = None
    """The batches that finish a pass which was begun on other hardware."""

    @property
    def hardware(self) -> Hardware:
        return Hardware.of(self.hosts, self.batch_size)

    def of(self, position: Position) -> "BatchSampler":
        """The batches that have this position."""
        if position.earlier and self.rest and position.step >= self.rest.first_step:
            return self.rest
        return self

    def is_empty(self, step: int) -> bool:
        """True for a step that is only there because other hosts have samples left."""
        return self.share.is_filled and self.start(step) >= self.share.used

    def start(self, step: int) -> int:
        """The place in the sampler's order at which a batch starts."""
        return self.share.start(step - self.first_step, self.batch_size)

    def plan(self, pass_number: int, step: int, steps: int = 1) -> BatchPlan:
        if self.is_empty(step):  # Reading ahead asks for it, but nothing uses it.
            return self.plan_of(np.zeros(1, np.int64))
        pass_number = 0 if self.is_fixed else pass_number
        places = np.arange(self.start(step), self.start(step + steps))
        indices, repeats = self.sampler.draw(pass_number, places)
        plan = self.plan_of(indices, pass_number)
        plan.repeats, plan.step = repeats, step * self.hosts.total + self.hosts.own
        if self.buckets is not None:
            plan.lengths = self.buckets.lengths[plan.indices]
            plan.pad_to = int(self.buckets.bounds[self.buckets.of(plan.indices).max()])
        return plan

    def plan_at(self, position: Position, steps: int = 1) -> BatchPlan:
        return self.of(position).plan(position.pass_number, position.step, steps)

    def plan_of(self, indices: Array, pass_number: int = 0) -> BatchPlan:
        sides = self.zip_map(indices, pass_number)
        return BatchPlan(indices, self.seed, pass_number, self.random, sides=sides)
