"""Reads a batch whose samples come from several sides."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.trees import (
    Array,
    Path,
    Tree,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
)
from keras_stream.cache.lookup import load_shared_batch
from keras_stream.loader.collate import stack_alike
from keras_stream.loader.joined_source import Joined
from keras_stream.loader.pipeline import Pipeline
from keras_stream.loader.reader import Reader
from keras_stream.loader.steps import Roles
from keras_stream.loader.together import make_group
from keras_stream.order.batches import Draws
from keras_stream.source import Allocate, Begun, Sample


class JoinedReader(Reader):
    """Has a reader for each side that the batch draws from."""

    def __init__(
        self, reader_for: Callable[..., Reader], pipeline: Pipeline, draws: Draws, *others: Any
    ) -> None:
        super().__init__(pipeline, draws, *others)
        source, self._sides = pipeline.source, []
        assert isinstance(source, Joined)
        for at, places, indices in source.by_side(draws.indices):
            own = Draws(
                indices,
                draws.seed + (at + 1 << 128),  # Or two views of one sample would get one draw.
                draws.pass_number[places] if np.ndim(draws.pass_number) else draws.pass_number,  # type: ignore[index]
                draws.random and source.random[at],
                None if draws.repeats is None else draws.repeats[places],
            )
            shared = self._workspace, self.report, self._distrusted
            self._sides.append((reader_for(pipeline.sides[at], own, *shared), places))
        self._origins: dict[int, tuple[Reader, int]] = {}
        self._side, self._is_grouped = self._sides[0][0], False

    def prepare(self) -> None:
        for reader, _ in self._sides:
            reader.prepare()

    def flush(self) -> int:
        return sum(reader.flush() for reader, _ in self._sides)

    def read_at_once(self, allocate: Allocate) -> Sample | None:
        if not all(reader.may_read_at_once for reader, _ in self._sides):
            return None
        padding = (it.pipeline for it, _ in self._sides if not it.pipeline.source.fixed_shapes)
        if any(side.pad_value != self.pipeline.pad_value for side in padding):
            return None  # A side would pad its batch with its own value.
        if len(self._sides) == 1:
            whole = self._side.read_at_once(allocate)
            return whole and self.renumbered(whole)
        shared = load_shared_batch([(it.lookup, places) for it, places in self._sides], allocate)
        if shared is None:
            shared = self._stack_sides(allocate)
        columns = []
        for reader, places in self._sides:
            if shared is None:
                batch = reader.read_at_once(np.empty)
            else:
                batch = self._assembled(reader, places, shared)
            if batch is None:
                return None
            columns.append(dict(leaves_with_paths(batch)))
        if any(_forms(own) != _forms(columns[0]) for own in columns):
            return None

        def merged(path: Path, first: Array) -> Array:
            if all(own[path] is first for own in columns):
                return first
            rows = allocate((len(self._indices), *first.shape[1:]), first.dtype)
            for own, (_, places) in zip(columns, self._sides, strict=True):
                rows[places] = self._own_rows(own[path], places)
            return rows

        return self.renumbered(map_with_paths(merged, batch))

    def _own_rows(self, leaf: Array, places: Array) -> Array:
        return leaf[places] if len(leaf) == len(self._indices) else leaf

    def _assembled(self, side: Reader, places: Array, shared: Tree) -> Sample:
        """What the side loaded has the rows of all sides, and what it lists only its own."""
        x, y, weight = side.pipeline.source.assemble(side.draws.indices, shared)
        if side.pipeline.renumbering is not None:
            y = map_leaves(lambda leaf: self._own_rows(leaf, places), y)
        return side.renumbered((x, y, weight))

    def _make_group(self) -> None:
        if not self._is_grouped:
            self._is_grouped = True
            make_group([(it.together, it) for it, _ in self._sides if it.together])

    def _stack_sides(self, allocate: Allocate) -> Tree | None:
        """Decode the images of all sides in one group, and copy each to its row once."""
        sides = [reader.together for reader, _ in self._sides]
        if not all(it and it.source.fixed_shapes and not it.source.has_plain for it in sides):
            return None
        self._make_group()
        rows: dict[int, Tree] = {}
        for together, (_, places) in zip(sides, self._sides, strict=True):
            if not (together and (made := together.all_made())):
                return None
            rows.update(zip(places.tolist(), made, strict=True))
        firsts = [dict(leaves_with_paths(rows[places[0]])).keys() for _, places in self._sides]
        if any(paths != firsts[0] for paths in firsts):
            return None
        return stack_alike([rows[at] for at in range(len(rows))], allocate)

    def sample(self, position: int, finished: bool = False) -> Sample | None:
        return super().sample(position, finished) if self._read_side(position) else None

    def flat_sample(self, position: int) -> tuple[Sample, dict[Path, Array]] | None:
        return super().flat_sample(position) if self._read_side(position) else None

    def _read_side(self, position: int) -> bool:
        if not self._origins:
            self._make_group()
            for reader, places in self._sides:
                self._origins.update((row, (reader, at)) for at, row in enumerate(places.tolist()))
        self._side, own = self._origins[position]
        self._row = self._side.sample(own)
        if self._row is None:  # Views know their samples by our numbers.
            number, failures = self._indices[position], self.report.failures
            failures[-1] = failures[-1]._replace(
                sample=self.pipeline.first_number + number, key=self.key(position)
            )
        return self._row is not None

    def _load(self, position: int, begun: Begun | None) -> Tree:
        return self._row

    @property
    def _declared_roles(self) -> Roles:
        return self._side.roles

    def pads(self, path: Path) -> bool:
        return super().pads(path) or any(reader.pads(path) for reader, _ in self._sides)


def _forms(column: dict[Path, Array]) -> dict[Path, object]:
    return {path: (leaf.shape[1:], leaf.dtype) for path, leaf in column.items()}
