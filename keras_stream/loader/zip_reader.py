"""Reads the rows of a zip from its sides."""

import contextlib
import functools
import itertools
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Path, Tree
from keras_stream.loader.collate import flatten
from keras_stream.loader.joined_reader import JoinedReader
from keras_stream.loader.joined_source import Joined
from keras_stream.loader.pipeline import Pipeline
from keras_stream.loader.reader import Reader
from keras_stream.loader.steps import Roles
from keras_stream.order.batches import Draws
from keras_stream.source import Begun, Sample


class _Side:
    """One side of a zip, with the spare samples that stand in for its bad ones."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.is_bare = reader, True
        draws = reader.draws
        self._spares = itertools.cycle(range(len(draws.indices) - draws.spares, len(draws.indices)))

    def sample(self, position: int, checked: bool) -> Tree:
        """The sample in its final layout; just `x` where it has no labels."""
        reader, spares = self.reader, self.reader.draws.spares
        while True:
            sample = reader.sample(position, finished=True)
            if sample is not None and not (checked and reader.is_unfit(position, sample)):
                x, y, weight = sample
                self.is_bare = y is None and weight is None
                return x if self.is_bare else (x, y) if weight is None else sample
            if not spares:
                return None
            position, spares = next(self._spares), spares - 1


class ZipReader(Reader):
    """Has a reader for each side. A row is left out if a side has no sample for it."""

    def __init__(self, pipeline: Pipeline, draws: Draws, *others: Any) -> None:
        super().__init__(pipeline, draws, *others)
        self._sides = [
            _Side(reader_for(side, own, self._workspace, self.report, self._distrusted))
            for side, own in zip(pipeline.sides, draws.sides, strict=True)
        ]

    def prepare(self) -> None:
        for side in self._sides:
            side.reader.prepare()

    def flush(self) -> int:
        hits = [side.reader.flush() for side in self._sides]
        return hits[0]

    def sample(self, position: int, finished: bool = False) -> Sample | None:
        return super().sample(position) if self._read_sides(position, False) else None

    def flat_sample(self, position: int) -> tuple[Sample, dict[Path, Array]] | None:
        if not self._read_sides(position, False):
            return None
        if not self._steps:
            with contextlib.suppress(Exception):  # Only then is the side at fault looked for.
                return (sample := self._make(position)), flatten(sample)
            if not self._read_sides(position, True):
                return None
        return super().flat_sample(position)

    def _read_sides(self, position: int, checked: bool) -> bool:
        self._row = tuple([side.sample(position, checked) for side in self._sides])
        return not any([side is None for side in self._row])  # noqa: C419 (a list is quicker)

    def _load(self, position: int, begun: Begun | None) -> Tree:
        return self._row

    @functools.cached_property
    def _declared_roles(self) -> Roles:
        return {
            (0, at, *path[side.is_bare :]): role
            for at, side in enumerate(self._sides)
            for path, role in side.reader.roles.items()
        }

    def _origin(self, path: Path) -> tuple[Reader, Path] | None:
        """The side that a part of a row came from, and its path there."""
        if path[0] != 0 or len(path) < 2 or path[1] not in range(len(self._sides)):
            return None
        side = self._sides[int(path[1])]
        return side.reader, (0, *path[2:]) if side.is_bare or len(path) == 2 else path[2:]

    def key(self, position: int) -> str:
        return " + ".join(side.reader.key(position) for side in self._sides)

    def known_to_vary(self, path: Path) -> tuple[int, ...]:
        if self._steps or not (origin := self._origin(path)):
            return ()
        side, own = origin
        return (
            side.known_to_vary(own)
            if isinstance(side, ZipReader)
            else side.final_axes({}).get(own, ())
        )

    def pads(self, path: Path) -> bool:
        origin = self._origin(path)
        return super().pads(path) or bool(origin and origin[0].pads(origin[1]))

    def pad_value(self, path: Path, dtype: np.dtype[Any], *of_zips: Any) -> Any:
        if origin := self._origin(path):
            return origin[0].pad_value(origin[1], dtype, *of_zips, self.pipeline.pad_value)
        return super().pad_value(path, dtype, *of_zips)


def reader_for(pipeline: Pipeline, draws: Draws, *others: Any) -> Reader:
    if isinstance(pipeline.source, Joined):
        return JoinedReader(reader_for, pipeline, draws, *others)
    return (ZipReader if pipeline.sides else Reader)(pipeline, draws, *others)
