"""The samples of several sources, one after another, with their classes matched by name."""

import copy
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.digest import hash_rows
from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, map_with_paths
from keras_stream.loader.combine.joined_reader import JoinedReader, JoinedSide
from keras_stream.loader.worker.pipeline import CombinedSource, Pipeline
from keras_stream.loader.worker.reader import Shared
from keras_stream.loader.worker.readers import reader_sharing
from keras_stream.loader.worker.recoding import Renumbering
from keras_stream.order import strata
from keras_stream.order.batches import BatchPlan
from keras_stream.order.samples import Samples, as_array, take
from keras_stream.order.shares import names_digest
from keras_stream.parts import Part
from keras_stream.source import Allocate, Axes, Sample, Source


class SideSamples(NamedTuple):
    """Those of some joined samples that come from one side."""

    side: int
    places: Array
    """Where they are among the joined samples that were asked about."""
    indices: Array
    """Their numbers in the side's source."""


def _is_numbered(source: Source) -> bool:
    return isinstance(source.identities(np.zeros(1, int)), np.ndarray)


def _lone_file(source: Source) -> str | None:
    """The file of a source whose samples are the rows of one file, and known by number alone."""
    if not _is_numbered(source):
        return None
    paths = source.file_paths(np.array([0, len(source) - 1]))
    return paths[0] if paths and paths[0] == paths[1] else None


def _joined_parts(sources: Sequence[Source]) -> dict[TreePath, Part]:
    """Each part as the first side declares it, with the axes that vary in any side."""
    parts: dict[TreePath, Part] = {}
    for source in sources:
        for path, part in source.parts.items():
            known = parts.get(path, part)
            parts[path] = known._replace(varying=tuple(sorted({*known.varying, *part.varying})))
    return parts


def _joined_surveys(sources: Sequence[Source]) -> set[str]:
    surveys = set()
    if all("lengths" in source.surveys for source in sources):
        surveys.add("lengths")
    others = [source for source in sources if "labels" not in source.surveys]
    are_listed = (isinstance(source.labels(), np.ndarray) for source in others)
    if len(others) < len(sources) and all(are_listed):
        surveys.add("labels")
    return surveys


class JoinedSource(CombinedSource):
    """Numbers the samples of all sides. Their own pipelines read them."""

    def __init__(
        self,
        sources: Sequence[Source],
        samples: Sequence[Samples],
        random: Sequence[bool],
        renumberings: Sequence[Renumbering | None],
        class_names: Any,
        grids: Mapping[int, int],
    ) -> None:
        """`grids` maps each side of drawn patches to the added side that has its tiles."""
        self._grids = grids
        self._samples, self.random, self._renumberings = samples, random, renumberings
        self.class_names, self.starts = class_names, np.cumsum([0, *map(len, samples)])
        self._take_over(sources)

    def _take_over(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._finisher = max(sources, key=lambda source: source.padded_size)
        self.padded_size = self._finisher.padded_size
        self.fixed_shapes = all(source.fixed_shapes for source in sources)
        self.in_patches = any(source.in_patches for source in sources)
        self.pads = any(source.pads for source in sources)
        self.needs_threads = any(source.needs_threads for source in sources)
        self.order_may_differ = any(source.order_may_differ for source in sources)
        self.verbose = all(source.verbose for source in sources)
        self.parts = _joined_parts(sources)
        self.surveys = _joined_surveys(sources)

    def over(self, sources: Sequence[Source]) -> "JoinedSource":
        joined = copy.copy(self)
        joined._take_over(sources)
        return joined

    def __len__(self) -> int:
        return int(self.starts[-1])

    def first_samples(self) -> Samples:
        return range(int(self.starts[-1 - len(self._grids)]))

    def in_order(self, samples: Samples) -> Samples:
        if not self._grids:
            return samples
        indices, parts, has_drawn = as_array(samples), [], False
        for side, places, own in self.by_side(indices):
            if (tiles := self._sources[side].in_order(own)) is own:
                parts.append(indices[places])
                continue
            grid, has_drawn = self._grids[side], True
            every = as_array(self._samples[grid])
            rising = every.argsort()
            parts.append(self.starts[grid] + rising[every.searchsorted(tiles, sorter=rising)])
        return np.concatenate(parts) if has_drawn else samples

    def by_side(self, indices: Array) -> Iterator[SideSamples]:
        """Sort samples by their sides. A side that has none of them is left out."""
        side_of = self.starts.searchsorted(indices, "right") - 1
        by_side = np.argsort(side_of, kind="stable")
        firsts = np.flatnonzero(np.diff(side_of[by_side], prepend=-1)).tolist()
        for first, last in itertools.pairwise([*firsts, len(indices)]):
            places = by_side[first:last]
            side = int(side_of[places[0]])
            own = take(self._samples[side], indices[places] - self.starts[side])
            yield SideSamples(side, places, own)

    def samples_of_sides(self, indices: Array) -> Iterator[tuple[int, Array]]:
        return ((own.side, own.indices) for own in self.by_side(indices))

    def reader(self, pipeline: Pipeline, plan: BatchPlan, shared: Shared) -> JoinedReader:
        sides, passes = [], plan.pass_number
        for side, places, indices in self.by_side(plan.indices):
            own_plan = BatchPlan(
                indices,
                plan.seed + ((side + 1) << 128),  # Or two views of one sample would get one draw.
                passes[places] if isinstance(passes, np.ndarray) else passes,
                plan.random and self.random[side],
                None if plan.repeats is None else plan.repeats[places],
            )
            reader = reader_sharing(pipeline.sides[side], own_plan, shared)
            sides.append(JoinedSide(reader, places))
        return JoinedReader(pipeline, plan, shared, sides)

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        return self._finisher.finish(batch, allocate)

    def finished_axes(self, axes: Axes) -> Axes:
        return self._finisher.finished_axes(axes)

    def finishing(self) -> object:
        return self._finisher.finishing()

    def key(self, index: int) -> str:
        side = int(self.starts.searchsorted(index, "right")) - 1
        key = self._sources[side].key(int(self._samples[side][index - self.starts[side]]))
        return f"{side}:{key}" if key.isdecimal() else key

    def _roots(self) -> list[str]:
        return [source.root() for source in self._sources]

    def root(self) -> str:
        shared = os.path.commonprefix([root for root in self._roots() if root])  # noqa: RUF071
        return shared[: shared.rfind("/") + 1]

    def identities(self, indices: Array) -> Iterator[bytes]:
        """Names under which a sample that comes through two sides is one, or a split would leak.

        Numbers cannot tell whether two sides hold the same data, so equal ones stay together.
        """
        names, roots, cut = np.empty(len(indices), object), self._roots(), len(self.root())
        lone_files = [_lone_file(source) for source in self._sources]
        has_one_file = len(set(lone_files)) == 1
        for side, places, own in self.by_side(indices):
            found, folder = self._sources[side].identities(own), os.fsencode(roots[side][cut:])
            if isinstance(found, np.ndarray):
                if (path := lone_files[side]) and not has_one_file:  # Here it is one of several.
                    found = hash_rows([path], np.zeros(len(own), int), found)
                found = (b"\0%d" % number for number in found.tolist())
            listed = (name if name[:1] == b"\0" else folder + name for name in found)
            names[places] = np.fromiter(listed, object, len(places))
        return iter(names)

    def _is_ordered_by_key(self) -> bool:
        """Whether a side is a list of named samples, which is so on all hosts or on none."""
        return any(source.order_may_differ and not _is_numbered(source) for source in self._sources)

    def canonical_order(self, indices: Array) -> Array:
        """The order of a host that has its files sorted, since such a host does not ask."""
        if self._is_ordered_by_key():
            return super().canonical_order(indices)
        parts = []
        for side, places, own in self.by_side(indices):
            source = self._sources[side]
            if source.order_may_differ:
                places = places[source.canonical_order(own)]
            parts.append(places)
        return np.concatenate(parts)

    def strata(self) -> Array | None:
        parts = []
        for source, samples in zip(self._sources, self._samples, strict=True):
            if (found := source.strata()) is None:
                return None
            parts.append(found[as_array(samples)])
        return np.concatenate(parts)

    def signature(self) -> Signature:
        sources = list(zip(self._sources, self._samples, strict=True))
        sides = [
            {"samples": names_digest(source, samples, ordered=True), "source": source.signature()}
            for source, samples in sources
        ]
        return {"kind": "joined", "sides": sides, VERSION_1: {"sides": sources}}

    def file_paths(self, indices: Array) -> list[str] | None:
        paths = np.empty(len(indices), object)
        for side, places, own in self.by_side(indices):
            source = self._sources[side]
            if not (found := source.file_paths(own)):
                return None
            paths[places] = found
        return list(paths)

    def column(self, name: str | int) -> Array:
        """The column, or the names of the classes of the output, that each side has."""
        parts = [
            strata.named(source, name, as_names=True)[as_array(samples)]
            for source, samples in zip(self._sources, self._samples, strict=True)
        ]
        if len({part.dtype.kind for part in parts}) > 1:
            parts = [part.astype(str) for part in parts]
        return np.concatenate(parts)

    def written_cells(self, names: Sequence[str | int], indices: Array) -> list[Array]:
        columns = np.empty((len(names), len(indices)), object)
        for side, places, own in self.by_side(indices):
            columns[:, places] = self._sources[side].written_cells(names, own)
        return list(columns)

    def label_parts(self) -> dict[TreePath, Part]:
        return self._sources[0].label_parts()

    def _renumbered(self, side: int, labels: Tree) -> Tree:
        renumbering = self._renumberings[side]
        return renumbering(labels) if renumbering else labels

    def labels(self) -> Tree:
        trees = [self._renumbered(side, own.labels()) for side, own in enumerate(self._sources)]
        by_side = [dict(leaves_with_paths(tree)) for tree in trees]
        shapes = [{path: leaf.shape[1:] for path, leaf in leaves.items()} for leaves in by_side]
        if any(own != shapes[0] for own in shapes):
            return None

        def join(path: TreePath, _: Array) -> Array:
            pairs = zip(by_side, self._samples, strict=True)
            parts = [leaves[path][as_array(samples)] for leaves, samples in pairs]
            labels = np.ma.concatenate(parts)
            return labels if np.ma.is_masked(labels) else np.asarray(labels)

        return map_with_paths(join, trees[0])

    def survey(self, indices: Array, what: str) -> Array:
        """Survey each side, or take the labels that it lists. `indices` must rise."""
        parts = []
        for side, _, own in self.by_side(indices):
            source = self._sources[side]
            found = source.survey(own, what) if what in source.surveys else source.labels()[own]
            parts.append(self._renumbered(side, found) if what == "labels" else found)
        joined: Array = np.ma.concatenate(parts)
        return joined
