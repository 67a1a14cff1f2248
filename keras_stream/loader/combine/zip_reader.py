"""Reads the rows of a zip from its sides."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.loader.worker.collate import flatten
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.reader import Reader, Shared
from keras_stream.loader.worker.readers import reader_sharing
from keras_stream.loader.worker.steps import Roles
from keras_stream.order.batches import BatchPlan
from keras_stream.source import Allocate, Sample


class _Side:
    """One side of a zip, with the spare samples that take the place of its bad ones."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.is_bare = True
        """True if its samples have no labels, so that a row holds just their `x`."""
        count = len(reader.plan.indices)
        self._spares = itertools.cycle(range(count - reader.plan.spares, count))

    def sample(self, position: int, checked: bool) -> Tree:
        """Its part of a row, or `None`. If `checked`, a sample that fits no batch is a bad one."""
        reader, spares_left = self.reader, self.reader.plan.spares
        while True:
            sample = reader.sample(position, finished=True)
            if sample is not None and (not checked or reader.leaves_of(position, sample)):
                break
            if not spares_left:
                return None
            position, spares_left = next(self._spares), spares_left - 1
        x, y, weight = sample
        self.is_bare = y is None and weight is None
        if self.is_bare:
            return x
        return (x, y) if weight is None else sample


class ZipReader(Reader):
    """Has a reader for each side. A row is left out if a side has no sample for it."""

    def __init__(self, pipeline: Pipeline, plan: BatchPlan, shared: Shared) -> None:
        super().__init__(pipeline, plan, shared)
        self._sides = [
            _Side(reader_sharing(side, own_plan, shared))
            for side, own_plan in zip(pipeline.sides, plan.sides, strict=True)
        ]

    def prepare(self) -> None:
        for side in self._sides:
            side.reader.prepare()

    def flush(self) -> int:
        """Flush all sides. A row counts as cached if its first side's sample was."""
        hits = [side.reader.flush() for side in self._sides]
        return hits[0]

    def read_at_once(self, allocate: Allocate) -> None:
        return None

    def _make(self, position: int) -> Sample | None:
        return self._row(position, checked=False)

    def _row(self, position: int, checked: bool) -> Sample | None:
        parts = tuple([side.sample(position, checked) for side in self._sides])
        if any([part is None for part in parts]):  # noqa: C419 (a list is quicker)
            return None
        try:
            return self._apply_steps(self._turn_to(position), (parts, None, None), self._row_roles)
        except (Exception, SystemExit) as error:
            self._blame(position, error)
            return None

    def _with_leaves(
        self, position: int, sample: Sample
    ) -> tuple[Sample, dict[TreePath, Array]] | None:
        if self._steps:
            return super()._with_leaves(position, sample)
        with contextlib.suppress(Exception):
            return sample, flatten(sample)
        # Checking each side costs time, so the side at fault is looked for only now.
        row = self._row(position, checked=True)
        if row is None or (leaves := self.leaves_of(position, row)) is None:
            return None
        return row, leaves

    @functools.cached_property
    def _row_roles(self) -> Roles:
        """The roles of the sides, by their paths in a row. It needs a sample of each side."""
        roles: Roles = {}
        for number, side in enumerate(self._sides):
            for path, role in side.reader.roles.items():
                inner = path[1:] if side.is_bare else path
                roles[0, number, *inner] = role
        return roles

    def _origin(self, path: TreePath) -> tuple[Reader, TreePath] | None:
        """The side that a part of a row came from, and its path there."""
        if path[0] != 0 or len(path) < 2 or path[1] not in range(len(self._sides)):
            return None
        side, inner = self._sides[int(path[1])], path[2:]
        return side.reader, (0, *inner) if side.is_bare or not inner else inner

    def key(self, position: int) -> str:
        return " + ".join(side.reader.key(position) for side in self._sides)

    def known_to_vary(self, path: TreePath) -> tuple[int, ...]:
        if self._steps or not (origin := self._origin(path)):
            return ()
        reader, own_path = origin
        if isinstance(reader, ZipReader):
            return reader.known_to_vary(own_path)
        return reader.final_axes({}).get(own_path, ())

    def pads(self, path: TreePath) -> bool:
        if origin := self._origin(path):
            reader, own_path = origin
            return reader.pads(own_path) or super().pads(path)
        return super().pads(path)

    def pads_left(self, path: TreePath) -> bool:
        if origin := self._origin(path):
            reader, own_path = origin
            return reader.pads_left(own_path)
        return False

    def pad_value(self, path: TreePath, dtype: np.dtype[Any], of_zips: Sequence[Any] = ()) -> Any:
        if origin := self._origin(path):
            reader, own_path = origin
            return reader.pad_value(own_path, dtype, (*of_zips, self.pipeline.pad_value))
        return super().pad_value(path, dtype, of_zips)
