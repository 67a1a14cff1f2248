"""The rows of a zip, as a source."""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.loader.combine.zip_reader import ZipReader
from keras_stream.loader.worker.pipeline import CombinedSource, Pipeline
from keras_stream.loader.worker.reader import Shared
from keras_stream.order.batches import BatchPlan, Side
from keras_stream.order.samples import take
from keras_stream.order.shares import names_digest
from keras_stream.roles import ROLES, DeclaredRoles, are_coordinates
from keras_stream.source import Source


class ZipSource(CombinedSource):
    """Counts and names the rows of a zip. All that is in them comes from the sides."""

    def __init__(self, sources: Sequence[Source], sides: Sequence[Side]) -> None:
        self._sides = list(zip(sources, sides, strict=True))
        self.needs_threads = any(source.needs_threads for source in sources)

    def __len__(self) -> int:
        return max(len(side.samples) for _, side in self._sides)

    def reader(self, pipeline: Pipeline, plan: BatchPlan, shared: Shared) -> ZipReader:
        return ZipReader(pipeline, plan, shared)

    def samples_of_sides(self, indices: Array) -> Iterator[tuple[int, Array]]:
        for number, (_, side) in enumerate(self._sides):
            yield number, take(side.unshuffled, np.unique(indices % len(side.samples)))

    def roles_for_sides(self, declared: DeclaredRoles) -> DeclaredRoles:
        """Only a side can make boxes and keypoints follow the resizing of its images."""
        return {key: name for key, name in declared.items() if are_coordinates(ROLES[name])}

    def key(self, index: int) -> str:
        return " + ".join(
            source.key(int(side.unshuffled[index % len(side.samples)]))
            for source, side in self._sides
        )

    def written_cells(self, names: Sequence[str | int], indices: Array) -> list[Array]:
        return [self._written_by_any_side(name, indices) for name in names]

    def _written_by_any_side(self, name: str | int, indices: Array) -> Array:
        """The column of the first side that has it."""
        errors = []
        for source, side in self._sides:
            try:
                own = take(side.unshuffled, indices % len(side.samples))
                return source.written_cells([name], own)[0]
            except ArgumentError as error:
                errors.append(error)
        raise errors[0]

    def signature(self) -> Signature:
        sides = [
            {
                "samples": names_digest(source, side.samples, ordered=True),
                "unshuffled": names_digest(source, side.unshuffled, ordered=True),
                "source": source.signature(),
                "shuffle": side.shuffle,
                "balance": side.balanced_classes,
            }
            for source, side in self._sides
        ]
        sources = [(source, side.samples) for source, side in self._sides]
        return {"kind": "zip", "sides": sides, VERSION_1: {"sides": sources}}
