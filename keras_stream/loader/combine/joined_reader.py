"""Reads a batch whose samples come from several sides."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
)
from keras_stream.cache.lookup import load_shared_batch
from keras_stream.loader.worker.collate import stack_alike
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.reader import Reader, Shared
from keras_stream.loader.worker.source_reader import SourceReader, load_group
from keras_stream.loads import LoadsTogether
from keras_stream.order.batches import BatchPlan
from keras_stream.source import Allocate, Sample


class JoinedSide(NamedTuple):
    """The reader of one side, and the positions in the batch that its samples take."""

    reader: Reader
    positions: Array


class JoinedReader(Reader):
    """Has a reader for each side that the batch draws from."""

    def __init__(
        self, pipeline: Pipeline, plan: BatchPlan, shared: Shared, sides: Sequence[JoinedSide]
    ) -> None:
        super().__init__(pipeline, plan, shared)
        self._sides = sides
        self._direct = [side.reader for side in sides if isinstance(side.reader, SourceReader)]
        """The readers of the sides that are no joins themselves."""
        self._is_grouped = False
        self.roles = sides[0].reader.roles

    def prepare(self) -> None:
        for side in self._sides:
            side.reader.prepare()

    def flush(self) -> int:
        return sum(side.reader.flush() for side in self._sides)

    def read_at_once(self, allocate: Allocate) -> Sample | None:
        """If it can, it writes each row once. Otherwise each side makes a batch, to be merged."""
        if not all(self._side_may_read_at_once(side.reader) for side in self._sides):
            return None
        if len(self._sides) == 1:
            whole = self._sides[0].reader.read_at_once(allocate)
            return None if whole is None else self.renumbered(whole)
        loaded = None
        if not any(reader.pipeline.source.labels_follow_loaded for reader in self._direct):
            loaded = self._from_caches(allocate)
            if loaded is None:
                loaded = self._from_group(allocate)
        batches = []
        for side in self._sides:
            if loaded is None:
                batch = side.reader.read_at_once(np.empty)
            else:
                batch = self._assembled(side, loaded)
            if batch is None:
                return None
            batches.append(batch)
        return self._merged(batches, allocate)

    def _side_may_read_at_once(self, reader: Reader) -> bool:
        side = reader.pipeline
        pads_alike = side.source.fixed_shapes or side.pad_value == self.pipeline.pad_value
        return reader.may_read_at_once and pads_alike

    def _from_caches(self, allocate: Allocate) -> Tree | None:
        if len(self._direct) < len(self._sides):
            return None
        pairs = zip(self._direct, self._sides, strict=True)
        return load_shared_batch(
            [(reader.lookup, side.positions) for reader, side in pairs], allocate
        )

    def _from_group(self, allocate: Allocate) -> Tree | None:
        """Decode the images of all sides in one group, and copy each to its row."""
        if len(self._direct) < len(self._sides) or not all(map(_stacks_groups, self._direct)):
            return None
        self._load_first_group()
        rows: list[Tree] = [None] * len(self._indices)
        layouts = set()
        for reader, side in zip(self._direct, self._sides, strict=True):
            if not (loaded := reader.all_loaded()):
                return None
            layouts.add(frozenset(path for path, _ in leaves_with_paths(loaded[0])))
            for position, row in zip(side.positions.tolist(), loaded, strict=True):
                rows[position] = row
        return stack_alike(rows, allocate) if len(layouts) == 1 else None

    def _load_first_group(self) -> None:
        self._is_grouped = True
        load_group([reader for reader in self._direct if reader.decodes_together])

    def _assembled(self, side: JoinedSide, loaded: Tree) -> Sample:
        """A side's batch. What was `loaded` has the rows of all sides, and the rest its own."""
        reader = side.reader
        x, y, weight = reader.pipeline.source.assemble(reader.plan.indices, loaded)
        if reader.pipeline.renumbering is not None:
            y = map_leaves(lambda leaf: self._rows_of(side, leaf), y)
        return reader.renumbered((x, y, weight))

    def _rows_of(self, side: JoinedSide, leaf: Array) -> Array:
        return leaf[side.positions] if len(leaf) == len(self._indices) else leaf

    def _merged(self, batches: list[Sample], allocate: Allocate) -> Sample | None:
        """One batch of those of the sides, or `None` if they differ in a shape or dtype."""
        by_side = [dict(leaves_with_paths(batch)) for batch in batches]
        if any(_forms(leaves) != _forms(by_side[0]) for leaves in by_side):
            return None

        def merge(path: TreePath, first: Array) -> Array:
            if all(leaves[path] is first for leaves in by_side):
                return first
            rows = allocate((len(self._indices), *first.shape[1:]), first.dtype)
            for leaves, side in zip(by_side, self._sides, strict=True):
                rows[side.positions] = self._rows_of(side, leaves[path])
            return rows

        return self.renumbered(map_with_paths(merge, batches[-1]))

    def _make(self, position: int) -> Sample | None:
        if not self._is_grouped:
            self._load_first_group()
        reader, own_position = self._origins[position]
        sample = reader.sample(own_position)
        if sample is None:  # Views know their samples by our numbers.
            number = self.pipeline.first_number + self._indices[position]
            failures = self.report.failures
            failures[-1] = failures[-1]._replace(sample=number, key=self.key(position))
            return None
        try:
            return self._apply_steps(self._turn_to(position), sample, reader.roles)
        except (Exception, SystemExit) as error:
            self._blame(position, error)
            return None

    @functools.cached_property
    def _origins(self) -> dict[int, tuple[Reader, int]]:
        """For each position, the reader of its side and the position there."""
        return {
            position: (side.reader, own_position)
            for side in self._sides
            for own_position, position in enumerate(side.positions.tolist())
        }

    def pads(self, path: TreePath) -> bool:
        return super().pads(path) or any(side.reader.pads(path) for side in self._sides)


def _stacks_groups(reader: SourceReader) -> bool:
    """True if a group is the quickest way to the batch of this side."""
    source = reader.pipeline.source
    has_plain = isinstance(source, LoadsTogether) and source.has_plain
    return reader.decodes_together and source.fixed_shapes and not has_plain


def _forms(leaves: dict[TreePath, Array]) -> dict[TreePath, object]:
    return {path: (leaf.shape[1:], leaf.dtype) for path, leaf in leaves.items()}
