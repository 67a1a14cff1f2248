"""Several sources side by side, each in an order of its own."""

import dataclasses

import numpy as np

from keras_stream._util.trees import Array, Path, Tree, map_leaves, map_with_paths
from keras_stream.loader.collate import as_leaf
from keras_stream.loader.pipeline import Pipeline
from keras_stream.order.permutation import derive_key
from keras_stream.order.samplers import Plan, Samples, Task
from keras_stream.order.shares import names_digest
from keras_stream.source import Reading, Sample, Source

_SIDE = 5


@dataclasses.dataclass
class Side:
    pipeline: Pipeline
    samples: Samples
    shuffle: bool
    random: bool
    balanced_classes: Array | None


def _places(side: int, path: Path) -> list[Path]:
    """Where a part of a side's sample can end up, with labels and without."""
    return [(0, side, *path), *([(0, side, *path[1:])] if path[0] == 0 else [])]


class ZipSource(Source):
    """Sample i is the i-th of each side's order. A shorter side is shuffled anew when it ends."""

    orders_itself = True

    def __init__(self, sides: list[Side]) -> None:
        self.sides = sides
        sources = [side.pipeline.source for side in sides]
        self.stays_here = any(source.stays_here for source in sources)
        self.is_remote = any(source.is_remote for source in sources)
        self.caches_itself = sides[0].pipeline.is_cached  # Only its hits are counted.
        self.pads = any(side.pipeline.pad_to_largest or side.pipeline.source.pads for side in sides)
        never_padded, pad_values, varying_axes = set(), {}, {}
        for at, (side, source) in enumerate(zip(sides, sources, strict=True)):
            pads = side.pipeline.pad_to_largest or source.pads
            for path in source.never_padded if pads else [(0,), (1,)]:
                never_padded.update(_places(at, path))
            for path, value in source.pad_values.items():
                pad_values.update(dict.fromkeys(_places(at, path), value))
            if not side.pipeline.changes_samples(side.random):
                for path, axes in source.finished_axes(source.varying_axes).items():
                    varying_axes.update(dict.fromkeys(_places(at, path), axes))
        self.never_padded, self.pad_values = never_padded, pad_values
        self.varying_axes = varying_axes
        self._rounds: dict[tuple[int, ...], Task] = {}

    def __len__(self) -> int:
        return max(len(side.samples) for side in self.sides)

    def key(self, index: int) -> str:
        return " + ".join(
            side.pipeline.source.key(int(side.samples[index % len(side.samples)]))
            for side in self.sides
        )

    def load(self, index: int, reading: Reading) -> Tree:
        return tuple(self._load_side(at, index, reading) for at in range(len(self.sides)))

    def expect(self, indices: Array, reading: Reading) -> None:
        for at, side in enumerate(self.sides):
            if side.pipeline.source.is_remote:
                samples = [self._draw(at, index, reading)[0] for index in indices.tolist()]
                side.pipeline.prepare(np.array(samples), reading)

    def _draw(self, at: int, index: int, reading: Reading) -> tuple[int, Reading]:
        """Which of a side's samples stands at `index`, and how it is to be read."""
        side = self.sides[at]
        turn, place = divmod(index, len(side.samples))
        number = reading.pass_number * -(-len(self) // len(side.samples)) + turn
        order = self._round(at, reading.seed, number, reading.random)
        own = Reading(order.seed, number, order.random, reading.isolated, notices=reading.notices)
        own.repeat = 0 if order.repeats is None else int(order.repeats[place])
        return int(order.indices[place]), own

    def _load_side(self, at: int, index: int, reading: Reading) -> Tree:
        side, (sample, own) = self.sides[at], self._draw(at, index, reading)
        try:
            loaded = side.pipeline.sample(sample, own)
        except Exception as error:
            error.sample_key = side.pipeline.source.key(sample)  # type: ignore[attr-defined]
            raise
        reading.cache_hits += own.cache_hits if at == 0 else 0
        return self._finish_side(side, loaded)

    def _round(self, at: int, seed: int, number: int, random: bool) -> Task:
        """One whole shuffle of one side."""
        key, side = (at, seed, number, random), self.sides[at]
        order = self._rounds.get(key)
        if order is None:
            size = len(side.samples)
            plan = Plan(
                side.samples,
                batch_size=size,
                steps=1,
                used=size,
                seed=derive_key(seed, _SIDE, at),
                shuffle=side.shuffle and random,
                random=side.random and random,
                balanced_classes=side.balanced_classes,
            )
            order = plan.task(number, 0)
            self._rounds = {**{k: v for k, v in self._rounds.items() if k[0] != at}, key: order}
        return order

    def _finish_side(self, side: Side, sample: Sample) -> Tree:
        """A side's final layout, as a batch of one; just `x` where it has no labels."""
        source = side.pipeline.source
        if type(source).finish is not Source.finish or source.channels_first:
            batch = map_with_paths(lambda path, leaf: as_leaf(path, leaf)[None], sample)
            sample = map_leaves(lambda leaf: leaf[0], source.finish(batch, np.empty))
        x, y, weight = sample
        if y is None and weight is None:
            return x
        return (x, y) if weight is None else sample

    def signature(self) -> object:
        return [
            (
                names_digest(side.pipeline.source, side.samples, ordered=True),
                side.pipeline.source.signature(),
                side.shuffle,
            )
            for side in self.sides
        ]

    def close(self) -> None:
        for side in self.sides:
            side.pipeline.close()
