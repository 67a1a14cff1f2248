"""The samples of several sources, one after another, with their classes matched by name."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_stream._util.digest import hash_rows
from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array, Path, Tree, leaves_with_paths, map_with_paths
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.strata import HasStrata
from keras_stream.order.samplers import Samples, as_array, take
from keras_stream.order.shares import names_digest
from keras_stream.source import (
    Allocate,
    Axes,
    Finishes,
    Labelled,
    Reading,
    Sample,
    Source,
    Stored,
    Surveyed,
    Y,
)


@dataclass
class Renumbering:
    """For each label that has classes: the new number of each, and how many there now are."""

    tables: Mapping[Path, tuple[Array, int]]

    def __call__(self, labels: Tree) -> Tree:
        """Works on one sample's labels, and on those of many."""
        return map_with_paths(self._renumbered, labels, Y)

    def _renumbered(self, path: Path, labels: Any) -> Any:
        if path not in self.tables:
            return labels
        (table, count), labels = self.tables[path], np.asanyarray(labels)
        if labels.dtype.kind in "iu" and (numbers := np.ma.filled(labels, -1)).max(initial=0) < len(
            table
        ):
            renumbered = np.where(numbers < 0, numbers, table[numbers.clip(0)]).astype(np.int32)
            return np.ma.array(renumbered, mask=labels.mask) if np.ma.isMA(labels) else renumbered
        if labels.dtype.kind == "f" and labels.shape[-1:] == (len(table),):
            rows = np.zeros((*labels.shape[:-1], count), labels.dtype)
            rows[..., table] = labels
            return rows
        if labels.dtype.kind == "f" and labels.shape[-1:] == (1,) and len(table) == count == 2:
            return 1 - labels if table[0] else labels
        raise ArgumentError(
            f"Labels of {labels.dtype} {labels.shape} for {len(table)} classes cannot be turned "
            f"into those for the {count} classes of all sequences. Give each the same "
            "`class_names`."
        )

    def check_kept(self, before: Tree, after: Tree) -> None:
        old, new = (dict(leaves_with_paths(labels, Y)) for labels in (before, after))
        if not all(np.array_equal(old[path], new.get(path, ())) for path in self.tables):
            raise ArgumentError(
                "A function of one of the joined sequences changes its labels, so their classes "
                "cannot be matched by name. Give that function to `concat` or `mix` instead."
            )


def _is_numbered(source: Source) -> bool:
    return isinstance(source.identities(np.zeros(1, int)), np.ndarray)


def _lone_file(source: Source) -> str | None:
    """The file of a source whose samples are the rows of one file, and known by number alone."""
    if not _is_numbered(source):
        return None
    paths = source.file_paths(np.array([0, len(source) - 1]))
    return paths[0] if paths and paths[0] == paths[1] else None


class Joined(Labelled, Surveyed, Stored, Finishes):
    """Numbers the samples of all sides. Their own pipelines read them."""

    def __init__(
        self,
        sources: Sequence[Source],
        samples: Sequence[Samples],
        random: Sequence[bool],
        renumberings: Sequence[Renumbering | None],
        class_names: Any,
    ) -> None:
        self._samples, self.random, self._renumberings = samples, random, renumberings
        self.class_names, self.starts = class_names, np.cumsum([0, *map(len, samples)])
        self._take_over(sources)

    def _take_over(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._finisher = max(sources, key=lambda source: source.room)
        self.room = self._finisher.room
        self.fixed_shapes = all(it.fixed_shapes for it in sources)
        self.pads = any(it.pads for it in sources)
        self.stays_here = any(it.stays_here for it in sources)
        self.order_may_differ = any(it.order_may_differ for it in sources)
        self.verbose = all(it.verbose for it in sources)
        self.parts = {}
        for path, part in (item for it in sources for item in it.parts.items()):
            known = self.parts.get(path, part)
            self.parts[path] = known._replace(
                varying=tuple(sorted({*known.varying, *part.varying}))
            )
        surveys = [it.surveys for it in sources]
        self.surveys = {"lengths"} if all("lengths" in it for it in surveys) else set()
        if any("labels" in it for it in surveys) and all(
            "labels" in own or isinstance(self._listed(at), np.ndarray)
            for at, own in enumerate(surveys)
        ):
            self.surveys = self.surveys | {"labels"}

    def over(self, sources: Sequence[Source]) -> "Joined":
        """The same samples of sources that decode otherwise."""
        joined = copy.copy(self)
        joined._take_over(sources)
        return joined

    def __len__(self) -> int:
        return int(self.starts[-1])

    def by_side(self, indices: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each side that has some of these samples, their places, and its own numbers for them."""
        sides = self.starts.searchsorted(indices, "right") - 1
        for at, samples in enumerate(self._samples):
            if len(places := np.flatnonzero(sides == at)):
                yield at, places, take(samples, indices[places] - self.starts[at])

    def load(self, index: int, reading: Reading) -> Tree:
        raise DataError("joined samples are read by the pipelines of their sides.")

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        sample: Sample = loaded
        return sample

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        return self._finisher.finish(batch, allocate)

    def finished_axes(self, axes: Axes) -> Axes:
        return self._finisher.finished_axes(axes)

    def finishing(self) -> object:
        return self._finisher.finishing()

    def key(self, index: int) -> str:
        at = int(self.starts.searchsorted(index, "right")) - 1
        key = self._sources[at].key(int(self._samples[at][index - self.starts[at]]))
        return f"{at}:{key}" if key.isdecimal() else key

    def _roots(self) -> list[str]:
        return [it.root() for it in self._sources]

    def root(self) -> str:
        shared = os.path.commonprefix([root for root in self._roots() if root])  # noqa: RUF071
        return shared[: shared.rfind("/") + 1]

    def identities(self, indices: Array) -> Iterator[bytes]:
        """A sample that comes through two sides must have one identity, or a split would leak.

        Numbers cannot tell whether two sides hold the same data, so equal ones stay together.
        """
        names, roots, cut = np.empty(len(indices), object), self._roots(), len(self.root())
        lone_files = [_lone_file(source) for source in self._sources]
        has_one_file = len(set(lone_files)) == 1
        for at, places, own in self.by_side(indices):
            found, folder = self._sources[at].identities(own), os.fsencode(roots[at][cut:])
            if isinstance(found, np.ndarray):
                if (path := lone_files[at]) and not has_one_file:  # Here it is one of several.
                    found = hash_rows([path], np.zeros(len(own), int), found)
                found = (b"\0%d" % number for number in found.tolist())
            listed = (name if name[:1] == b"\0" else folder + name for name in found)
            names[places] = np.fromiter(listed, object, len(places))
        return iter(names)

    def _is_ordered_by_key(self) -> bool:
        """Whether a side is a list of named samples, which is so on all hosts or on none."""
        return any(source.order_may_differ and not _is_numbered(source) for source in self._sources)

    def canonical_order(self, indices: Array) -> Array:
        """A host that has its files sorted does not ask, so the order must be that host's."""
        if self._is_ordered_by_key():
            return super().canonical_order(indices)
        parts = []
        for at, places, own in self.by_side(indices):
            source = self._sources[at]
            if source.order_may_differ:
                places = places[source.canonical_order(own)]
            parts.append(places)
        return np.concatenate(parts)

    def strata(self) -> Array | None:
        parts = []
        for source, samples in zip(self._sources, self._samples, strict=True):
            if not isinstance(source, HasStrata) or (found := source.strata()) is None:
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
        for at, places, own in self.by_side(indices):
            source = self._sources[at]
            if not (found := source.file_paths(own)):
                return None
            paths[places] = found
        return list(paths)

    def _listed(self, at: int) -> Tree:
        return self._sources[at].labels()

    def _renumbered(self, at: int, labels: Tree) -> Tree:
        renumbering = self._renumberings[at]
        return renumbering(labels) if renumbering else labels

    def labels(self) -> Tree:
        sides = [self._renumbered(at, self._listed(at)) for at in range(len(self._sources))]
        columns = [dict(leaves_with_paths(labels)) for labels in sides]
        if len({tuple(sorted((p, it.shape[1:]) for p, it in own.items())) for own in columns}) > 1:
            return None

        def joined(path: Path, _: Array) -> Array:
            parts = (
                own[path][as_array(it)] for own, it in zip(columns, self._samples, strict=True)
            )
            labels = np.ma.concatenate(list(parts))
            return labels if np.ma.is_masked(labels) else np.asarray(labels)

        return map_with_paths(joined, sides[0])

    def survey(self, indices: Array, what: str) -> Array:
        """`indices` must rise."""
        parts = []
        for at, _, own in self.by_side(indices):
            source = self._sources[at]
            is_read = what in source.surveys
            found = source.survey(own, what) if is_read else self._listed(at)[own]
            parts.append(self._renumbered(at, found) if what == "labels" else found)
        joined: Array = np.ma.concatenate(parts)
        return joined
