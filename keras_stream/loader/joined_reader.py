"""Reads a batch whose samples come from several sides."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Path, Tree, leaves_with_paths, map_with_paths
from keras_stream.cache.lookup import load_shared_batch
from keras_stream.loader.joined_source import Joined
from keras_stream.loader.pipeline import Pipeline
from keras_stream.loader.reader import Reader
from keras_stream.loader.steps import Roles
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
        self._side = self._sides[0][0]

    def prepare(self) -> None:
        for reader, _ in self._sides:
            reader.prepare()

    def flush(self) -> int:
        return sum(reader.flush() for reader, _ in self._sides)

    def read_at_once(self, allocate: Allocate) -> Sample | None:
        if not all(reader.may_read_at_once for reader, _ in self._sides):
            return None
        if len(self._sides) == 1:
            whole = self._side.read_at_once(allocate)
            return whole and self.renumbered(whole)
        cached = load_shared_batch([(it.lookup, places) for it, places in self._sides], allocate)
        columns = []
        for reader, _ in self._sides:
            batch = reader.read_at_once(np.empty) if cached is None else reader.assemble(cached)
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
                rows[places] = own[path]
            return rows

        return self.renumbered(map_with_paths(merged, batch))

    def sample(self, position: int, finished: bool = False) -> Sample | None:
        return super().sample(position, finished) if self._read_side(position) else None

    def flat_sample(self, position: int) -> tuple[Sample, dict[Path, Array]] | None:
        return super().flat_sample(position) if self._read_side(position) else None

    def _read_side(self, position: int) -> bool:
        if not self._origins:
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
