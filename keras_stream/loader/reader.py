"""Reads the samples of one batch: load, transform, augment and stack."""

import contextlib
import functools
import pickle
import random
import time
from collections.abc import Container, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from keras_stream._util.padding import pad_value_for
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
    """One pipeline at work on some draws. For a zip, it has a reader for each side."""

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
        self.roles: Roles = {}
        """What the parts of the last sample are."""
        self._workspace = workspace = workspace or private_workspace({})
        self._source, self._distrusted = pipeline.source, distrusted
        self._indices: list[int] = draws.indices.tolist()
        self._steps = pipeline.steps(draws.random)
        self._reading = Reading(
            draws.seed, 0, draws.random, workspace.isolated, notices=self.report.notices
        )
        self._sides = [
            Reader(side, own, workspace, self.report, distrusted)
            for side, own in zip(pipeline.sides, draws.sides, strict=True)
        ]
        self._is_bare = True
        self._spares_taken = 0
        self._lookups: list[Lookup] = []
        self._careful = workspace.careful or bool(
            workspace.banned
            and workspace.banned.keys() & (draws.indices + pipeline.first_number).tolist()
        )

    def prepare(self) -> None:
        """Look all samples up in the cache at once, and start fetching the others."""
        for side in self._sides:
            side.prepare()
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
        self._flush()
        counted = self._sides[0] if self._sides else self
        report.cache_hits = sum(lookup.hits for lookup in counted._lookups)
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
            if read := self._checked_sample(position):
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
        read = self._checked_sample(position, flat=False, finished=finished)
        return None if read is None else read[0]

    def _checked_sample(
        self, position: int, flat: bool = True, finished: bool = False, check_sides: bool = False
    ) -> tuple[Sample, dict[Path, Array]] | None:
        index = self._indices[position]
        sides = self._sides and self._row(position, check_sides)
        if sides is None:
            return None
        try:
            self._workspace.begin(self.pipeline.first_number + index)
            sample = self._make(position, index, tuple(sides))
            if finished and self._needs_finishing:
                sample = finish_one(self._source, sample)
            return sample, flatten(sample) if flat else {}
        except (Exception, SystemExit) as error:
            if sides and flat and not (self._steps or check_sides):  # Find the side at fault.
                return self._checked_sample(position, flat, finished, check_sides=True)
            self.report.failures.append(self.pipeline.failure(index, error, self.key(position)))
            return None

    def _row(self, position: int, flat: bool) -> list[Tree] | None:
        sides = [side._as_side(position, flat) for side in self._sides]
        for side in sides:
            if side is None:
                return None
        return sides

    def _make(self, position: int, index: int, sides: tuple[Tree, ...]) -> Sample:
        reading, draws, steps, pipeline = self._reading, self.draws, self._steps, self.pipeline
        number = draws.pass_number
        reading.pass_number = number if isinstance(number, int) else int(number[position])
        reading.repeat = 0 if draws.repeats is None else int(draws.repeats[position])
        rng = reading.rng(index) if draws.random and pipeline.augment is not None else None
        if rng is not None and pipeline.transform is None and pipeline.cache is None:
            reading.rows_needed = functools.partial(steps[0].rows_needed, rng)
        sample = self._source.assemble(index, sides or self._load(position, index))
        self.roles = self._declared_roles.copy() if steps else self._declared_roles
        for step in steps:
            sample = step.apply(sample, self.roles, rng)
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

    def _flush(self) -> None:
        for side in self._sides:
            side._flush()
        for lookup in self._lookups:
            lookup.flush()

    def _as_side(self, position: int, flat: bool) -> Tree:
        """The sample in its final layout; just `x` where it has no labels."""
        read, spares = self._checked_sample(position, flat, finished=True), self.draws.spares
        for _ in range(spares if read is None else 0):
            self._spares_taken += 1
            spare = len(self._indices) - spares + (self._spares_taken - 1) % spares
            if read := self._checked_sample(spare, flat, finished=True):
                break
        if read is None:
            return None
        x, y, weight = read[0]
        self._is_bare = y is None and weight is None
        return x if self._is_bare else (x, y) if weight is None else read[0]

    def _origin(self, path: Path) -> tuple["Reader", Path]:
        """The side that a part of a row came from, and its path there."""
        if path[0] != 0 or len(path) < 2 or path[1] not in range(len(self._sides)):
            return self, path
        side = self._sides[int(path[1])]
        return side, (0, *path[2:]) if side._is_bare or len(path) == 2 else path[2:]

    @functools.cached_property
    def _needs_finishing(self) -> bool:
        return needs_finishing(self._source)

    @functools.cached_property
    def _declared_roles(self) -> Roles:
        roles: Roles = {
            p: it.role for p, it in self._source.parts.items() if it.role != Role.UNKNOWN
        }
        for at, side in enumerate(self._sides):
            for path, role in side.roles.items():
                roles[(0, at, *path[side._is_bare :])] = role
        return roles

    def final_axes(self, seen: dict[Path, tuple[int, ...]]) -> dict[Path, tuple[int, ...]]:
        """The axes of finished samples that are known or were `seen` to vary."""
        parts = {} if self._steps else self._source.parts
        known = {path: part.varying for path, part in parts.items() if part.varying}
        return dict(finished_axes(self._source, {**known, **seen}))

    # What the collator asks.

    def key(self, position: int) -> str:
        keys = [side.key(position) for side in self._sides]
        return " + ".join(keys) or self._source.key(self._indices[position])

    def known_to_vary(self, path: Path) -> tuple[int, ...]:
        side, own = self._origin(path)
        if self._steps:
            return ()
        if side is self:
            return self._source.parts.get(path, _UNDECLARED).varying
        return side.final_axes({}).get(own) or (side.known_to_vary(own) if side._sides else ())

    def pads(self, path: Path) -> bool:
        side, own = self._origin(path)
        if self.pipeline.pad_to_largest or (side is not self and side.pads(own)):
            return True
        declared = self._source.parts.get(path, _UNDECLARED).pads
        if declared is None:
            return self.pipeline.pads if self._steps else self._source.pads
        return declared

    def pad_value(self, path: Path, dtype: np.dtype[Any], *of_zips: Any) -> Any:
        (side, own), options = self._origin(path), (*of_zips, self.pipeline.pad_value)
        if side is not self:
            return side.pad_value(own, dtype, *options)
        return pad_value_for(options, path, self._source.parts.get(path, _UNDECLARED), dtype)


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
            reader = Reader(pipeline, draws)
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
        reader = Reader(pipeline, self.draws, workspace, distrusted=self.distrusted)
        batch = reader.batch(self.first_good_only)
        batch.seconds = time.perf_counter() - started
        return batch

    def anticipate(self, pipeline: Pipeline) -> None:
        Reader(pipeline, self.draws, distrusted=self.distrusted).prepare()

    def __repr__(self) -> str:
        return f"the batch of the samples numbered {self.draws.indices.tolist()}"


def _seed_global_generators(draws: Draws) -> None:
    """Users' code often draws from these. On a worker process they are ours to seed."""
    repeat = None if draws.repeats is None else draws.repeats.tolist()
    facts = [draws.seed, draws.pass_number, draws.indices.tolist(), repeat]
    key = xxhash.xxh3_128_digest(ascii(facts).encode())
    random.seed(key)
    np.random.seed(np.frombuffer(key, np.uint32))
