"""Reads the samples of one batch: load, transform, augment and stack."""

import contextlib
import functools
import itertools
import pickle
import random
import time
from collections.abc import Container, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from keras_stream._util.trees import Array, Path, Tree
from keras_stream.cache.lookup import Lookup
from keras_stream.errors import KerasStreamError, blames_sample
from keras_stream.loader.collate import (
    Collator,
    finish,
    finish_one,
    finished_axes,
    flatten,
    needs_finishing,
)
from keras_stream.loader.pipeline import Batch, Failure, Pipeline, Task
from keras_stream.loader.steps import Roles
from keras_stream.order.batches import Draws
from keras_stream.source import Cached, LoadsBatches, Part, Reading, Role, Sample, Stored
from keras_stream.workers.memory import WHOLE_TASK, Workspace, private_workspace

_UNDECLARED = Part()


class Reader:
    """One pipeline at work on some draws."""

    def __init__(
        self,
        pipeline: Pipeline,
        draws: Draws,
        workspace: Workspace | None = None,
        report: Batch | None = None,
        distrusted: Container[int] = (),
    ) -> None:
        self.pipeline, self.draws = pipeline, draws
        self.report = report or Batch(None)
        self._roles: Roles | None = None
        self._workspace = workspace = workspace or private_workspace({})
        self._source, self._distrusted = pipeline.source, distrusted
        self._indices: list[int] = draws.indices.tolist()
        self._steps = pipeline.steps(draws.random)
        self._reading = Reading(
            draws.seed, 0, draws.random, workspace.isolated, notices=self.report.notices
        )
        self._lookups: list[Lookup] = []
        self._careful = workspace.careful or bool(
            workspace.banned
            and workspace.banned.keys() & (draws.indices + pipeline.first_number).tolist()
        )

    def prepare(self) -> None:
        """Look all samples up in the cache at once, and start fetching the others."""
        # After a crash or a time-out, even a look at a file must be traceable to its sample.
        if not self._careful:
            wanted = self.draws.indices[: len(self._indices) - self.draws.spares]
            lookup = self._look_up(wanted)
            if isinstance(self._source, Stored) and self._source.is_remote:
                self._source.expect(lookup.missing() if lookup else wanted, self._reading)

    def batch(self, first_good_only: bool = False) -> Batch:
        report, failed = self.report, None
        self.prepare()
        if not (self._steps or self._careful or self.draws.pad_to or first_good_only):
            try:
                report.values = self._read_at_once()
            except Exception as error:
                if not blames_sample(error) and isinstance(error, KerasStreamError):
                    raise
                failed = f"{type(error).__name__}: {error}"
        if report.values is None:
            self._read_one_by_one(1 if first_good_only else len(self._indices))
            if failed and not report.failures:
                report.notices["fast path"] = (
                    f"Reading a whole batch at once failed ({failed}), although each of its "
                    "samples can be read. The values are right, but loading is slower than it "
                    "should be. Please report this."
                )
        report.cache_hits = self.flush()
        if report.values is not None:
            report.values = finish(self._source, report.values, self._workspace.allocate)
            if not self.pipeline.has_fixed_shapes(self.draws.random):
                report.varying_axes = dict(self.final_axes(report.varying_axes))
        return report

    def _read_at_once(self) -> Sample | None:
        indices, allocate, loaded = self.draws.indices, self._workspace.allocate, None
        if self._lookups:
            loaded = self._lookups[0].load_batch(allocate)
        elif isinstance(self._source, LoadsBatches):
            loaded = self._source.load_batch(indices, allocate, self._reading)
        return None if loaded is None else self._source.assemble(indices, loaded)

    def _read_one_by_one(self, wanted: int) -> None:
        collator = Collator(self, wanted, self._workspace.allocate)
        for position in range(len(self._indices)):
            if read := self.flat_sample(position):
                collator.add(position, *read)
                if len(collator.positions) == wanted:
                    break
        self._workspace.mark(WHOLE_TASK)
        self.report.values = collator.finish() if collator.positions else None
        self.report.varying_axes = collator.varying_axes
        if len(collator.positions) < len(self._indices):
            self.report.rows = self.draws.indices[collator.positions]

    def sample(self, position: int, finished: bool = False) -> Sample | None:
        """One sample, or `None` for one that is skipped; `report.failures` then ends with it."""
        try:
            sample = self._make(position)
            return finish_one(self._source, sample) if finished and self._finishes else sample
        except (Exception, SystemExit) as error:
            self._blame(position, error)
            return None

    def flat_sample(self, position: int) -> tuple[Sample, dict[Path, Array]] | None:
        try:
            sample = self._make(position)
            return sample, flatten(sample)
        except (Exception, SystemExit) as error:
            self._blame(position, error)
            return None

    def is_unfit(self, position: int, sample: Sample) -> bool:
        """Whether the sample cannot go into a batch, which then counts as its failure."""
        try:
            flatten(sample)
        except Exception as error:
            self._blame(position, error)
            return True
        return False

    def _blame(self, position: int, error: BaseException) -> None:
        index = self._indices[position]
        self.report.failures.append(self.pipeline.failure(index, error, self.key(position)))

    def _make(self, position: int) -> Sample:
        reading, draws, steps, pipeline = self._reading, self.draws, self._steps, self.pipeline
        index, number = self._indices[position], draws.pass_number
        self._workspace.begin(pipeline.first_number + index)
        reading.pass_number = number if isinstance(number, int) else int(number[position])
        reading.repeat = 0 if draws.repeats is None else int(draws.repeats[position])
        if not steps:
            return self._source.assemble(index, self._load(position, index))
        rng = reading.rng(index) if draws.random and pipeline.augment is not None else None
        sample = self._source.assemble(index, self._load(position, index))
        self._roles = roles = self._declared_roles.copy()
        for step in steps:
            sample = step.apply(sample, roles, rng)
        return sample

    def _load(self, position: int, index: int) -> Tree:
        if self.pipeline.cache is None:
            return self._source.load(index, self._reading)
        looked_up = not self._careful and position < len(self._indices) - self.draws.spares
        lookup = self._lookups[0] if looked_up else self._look_up(np.array([index]))
        assert lookup is not None
        return lookup.load(index)

    def _look_up(self, indices: Array) -> Lookup | None:
        cache, source = self.pipeline.cache, self._source
        if cache is None or not isinstance(source, Cached):
            return None
        self._lookups.append(Lookup(cache, source, indices, self._reading, self._distrusted))
        for writer, found in self._lookups[-1].by_writer.items():
            if writer != cache.writer:
                self.report.from_other_runs[self.pipeline.first_number, writer] = found[:2]
        return self._lookups[-1]

    def flush(self) -> int:
        """Write what is new to the cache, and count the samples that came from it."""
        for lookup in self._lookups:
            lookup.flush()
        return sum(lookup.hits for lookup in self._lookups)

    @property
    def roles(self) -> Roles:
        """What the parts of the last sample are."""
        return self._declared_roles if self._roles is None else self._roles

    @functools.cached_property
    def _finishes(self) -> bool:
        return needs_finishing(self._source)

    @functools.cached_property
    def _declared_roles(self) -> Roles:
        return {p: it.role for p, it in self._source.parts.items() if it.role != Role.UNKNOWN}

    def final_axes(self, seen: dict[Path, tuple[int, ...]]) -> dict[Path, tuple[int, ...]]:
        """The axes of finished samples that are known or were `seen` to vary."""
        parts = {} if self._steps else self._source.parts
        known = {path: part.varying for path, part in parts.items() if part.varying}
        return dict(finished_axes(self._source, {**known, **seen}))

    # What the collator asks.

    def key(self, position: int) -> str:
        return self._source.key(self._indices[position])

    def known_to_vary(self, path: Path) -> tuple[int, ...]:
        return () if self._steps else self._source.parts.get(path, _UNDECLARED).varying

    def pads(self, path: Path) -> bool:
        declared = self._source.parts.get(path, _UNDECLARED).pads
        if declared is None:
            declared = self.pipeline.pads if self._steps else self._source.pads
        return declared or self.pipeline.pad_to_largest

    def pad_value(self, path: Path, dtype: np.dtype[Any], *of_zips: Any) -> Any:
        part = self._source.parts.get(path, _UNDECLARED)
        return part.fill((*of_zips, self.pipeline.pad_value), path, dtype)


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

    def _load(self, position: int, index: int) -> Tree:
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
        return side.known_to_vary(own) if side.pipeline.sides else side.final_axes({}).get(own, ())

    def pads(self, path: Path) -> bool:
        origin = self._origin(path)
        return super().pads(path) or bool(origin and origin[0].pads(origin[1]))

    def pad_value(self, path: Path, dtype: np.dtype[Any], *of_zips: Any) -> Any:
        if origin := self._origin(path):
            return origin[0].pad_value(origin[1], dtype, *of_zips, self.pipeline.pad_value)
        return super().pad_value(path, dtype, *of_zips)


def reader_for(pipeline: Pipeline, draws: Draws, *others: Any) -> Reader:
    return (ZipReader if pipeline.sides else Reader)(pipeline, draws, *others)


class Outcome(NamedTuple):
    """One sample as the user's functions left it, or why it was skipped."""

    number: int
    key: str
    sample: Sample | None
    roles: Roles
    failure: Failure | None


def read_here(
    pipeline: Pipeline, tasks: Iterable[Draws], on_a_copy: bool
) -> Generator[Outcome, None, None]:
    """Looking writes no cache. A source that opens a file on first use must stay fit to send."""
    pipeline = pipeline.copy(cache=None)
    with contextlib.ExitStack() as stack:
        if on_a_copy:
            buffers: list[pickle.PickleBuffer] = []
            pickled = cloudpickle.dumps(pipeline, protocol=5, buffer_callback=buffers.append)
            pipeline = pickle.loads(pickled, buffers=buffers)
            stack.callback(pipeline.close)
        for draws in tasks:
            reader = reader_for(pipeline, draws)
            for position, number in enumerate(draws.indices.tolist()):
                if (sample := reader.sample(position)) is not None:
                    yield Outcome(number, reader.key(position), sample, reader.roles, None)
                else:
                    failure = reader.report.failures[-1]
                    yield Outcome(number, failure.key, None, {}, failure)


@dataclass
class Read(Task):
    """Read one batch."""

    draws: Draws
    distrusted: Container[int] = ()
    """The runs whose cache entries have proved wrong."""
    first_good_only: bool = False

    def run(self, pipeline: Pipeline, workspace: Workspace) -> Batch:
        started = time.perf_counter()
        if workspace.isolated and not pipeline.has_fixed_shapes(self.draws.random):
            _seed_global_generators(self.draws)
        reader = reader_for(pipeline, self.draws, workspace, None, self.distrusted)
        batch = reader.batch(self.first_good_only)
        batch.seconds = time.perf_counter() - started
        return batch

    def anticipate(self, pipeline: Pipeline) -> None:
        reader_for(pipeline, self.draws, None, None, self.distrusted).prepare()

    def __repr__(self) -> str:
        return f"the batch of the samples numbered {self.draws.indices.tolist()}"


def _seed_global_generators(draws: Draws) -> None:
    """Users' code often draws from these. On a worker process they are ours to seed."""
    repeat = None if draws.repeats is None else draws.repeats.tolist()
    facts = [draws.seed, draws.pass_number, draws.indices.tolist(), repeat]
    key = xxhash.xxh3_128_digest(ascii(facts).encode())
    random.seed(key)
    np.random.seed(np.frombuffer(key, np.uint32))
