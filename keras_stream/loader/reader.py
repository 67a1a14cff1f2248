"""Reads the samples of one batch: load, transform, augment and stack."""

import functools
import itertools
from collections.abc import Container
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Path, Tree, leaves_with_paths
from keras_stream.cache.lookup import Lookup, load_shared_batch
from keras_stream.errors import KerasStreamError, blames_sample
from keras_stream.loader.batch_steps import run_steps
from keras_stream.loader.collate import (
    Collator,
    finish,
    finish_one,
    finished_axes,
    flatten,
    needs_finishing,
    stack_alike,
)
from keras_stream.loader.padding import recognised
from keras_stream.loader.pipeline import Batch, Pipeline
from keras_stream.loader.steps import Roles, Step, UserStep
from keras_stream.loader.together import Together, make_group
from keras_stream.order.batches import Draws
from keras_stream.source import (
    Allocate,
    Begun,
    LoadsBatches,
    LoadsTogether,
    Part,
    Reading,
    Role,
    Sample,
    Y,
)
from keras_stream.workers.memory import WHOLE_TASK, Workspace, private_workspace

_UNDECLARED = Part()


def _is_ours(step: Step) -> bool:
    return not isinstance(step, UserStep)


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
        self._own_steps = list(itertools.takewhile(_is_ours, self._steps))
        self._lookups: list[Lookup] = []
        self.together: Together | None = None
        self._is_prepared = False
        self._is_changed = pipeline.changes_samples(draws.random)
        self._drawn: dict[int, tuple[Any, list[Step]]] = {}
        self._careful = workspace.careful or bool(
            workspace.banned
            and workspace.banned.keys() & (draws.indices + pipeline.first_number).tolist()
        )

    def prepare(self) -> None:
        """Look all samples up in the cache at once, and start fetching the others."""
        # After a crash or a time-out, even a look at a file must be traceable to its sample.
        if not self._careful:
            self._is_prepared = True
            wanted = self.draws.indices[: len(self._indices) - self.draws.spares]
            lookup = self._look_up(wanted)
            if self._source.is_remote:
                self._source.expect(lookup.missing() if lookup else wanted, self._reading)
            if isinstance(self._source, LoadsTogether) and self._source.has_work:
                self.together = Together(self._source, len(wanted), self._workspace)

    @property
    def may_read_at_once(self) -> bool:
        return not (self._steps or self._careful or self.draws.pad_to)

    @property
    def lookup(self) -> Lookup | None:
        return self._lookups[0] if self._lookups else None

    def batch(self, first_good_only: bool = False, finished: bool = True) -> Batch:
        report, failed, pipeline, draws = self.report, None, self.pipeline, self.draws
        if not first_good_only:
            self.prepare()
        if self.may_read_at_once and not (first_good_only or pipeline.label_lengths_needed):
            try:
                report.values = self.read_at_once(self._workspace.allocate)
            except Exception as error:
                if not blames_sample(error) and isinstance(error, KerasStreamError):
                    raise
                failed = f"{type(error).__name__}: {error}"
        if report.values is not None and not self._note_padding(report.values[1]):
            report.values, pipeline.label_lengths_needed = None, True
        if report.values is None:
            self._read_one_by_one(1 if first_good_only else len(self._indices))
            if failed and not report.failures:
                report.notices["fast path"] = (
                    f"Reading a whole batch at once failed ({failed}), although each of its "
                    "samples can be read. The values are right, but loading is slower than it "
                    "should be. Please report this."
                )
        report.cache_hits = self.flush()
        if report.values is None:
            return report
        if pipeline.batch_steps:
            self._workspace.mark(WHOLE_TASK)
            report.values = run_steps(pipeline.batch_steps, report.values, self._source, draws)
        if finished and not pipeline.is_finished_later(draws.random):
            report.values = finish(self._source, report.values, self._workspace.allocate)
        if not pipeline.has_fixed_shapes(draws.random):
            report.varying_axes = dict(self.final_axes(report.varying_axes))
        return report

    def _note_padding(self, y: Tree) -> bool:
        """Returns False if a source has padded the labels with what a label may be too."""
        for path, labels in () if self._source.fixed_shapes else leaves_with_paths(y, Y):
            if self.known_to_vary(path) and self.pads(path) and not labels.dtype.hasobject:
                padding = recognised(labels, self.pad_value(path, labels.dtype))
                if padding is None or self.known_to_vary(path) != (0,):
                    return False
                self.report.padding[path] = padding
        return True

    def read_at_once(self, allocate: Allocate) -> Sample | None:
        indices, loaded = self.draws.indices, None
        if self._lookups:
            loaded = load_shared_batch([(self._lookups[0], np.arange(len(indices)))], allocate)
        elif isinstance(self._source, LoadsBatches):
            loaded = self._source.load_batch(indices, allocate, self._reading)
        if loaded is None and self.together and self._source.fixed_shapes:
            loaded = self._stack_together(self.together, allocate)
        return None if loaded is None else self.renumbered(self._source.assemble(indices, loaded))

    def _recoded(self, sample: Sample) -> Sample:
        recoding = self.pipeline.recoding
        return sample if recoding is None else recoding(sample)

    def renumbered(self, sample: Sample) -> Sample:
        if (renumbering := self.pipeline.renumbering) is None:
            return self._recoded(sample)
        return sample[0], renumbering(sample[1]), sample[2]

    def _stack_together(self, together: Together, allocate: Allocate) -> Tree | None:
        """Where this declines, the samples that it has made wait for their turn."""
        source = self._source
        assert isinstance(source, LoadsTogether)
        if not (self._lookups or together.made) and (
            plain := source.load_plain(self.draws.indices, allocate)
        ):
            batch, done = plain
            if len(done) == len(batch):
                return batch
            together.made.update({row: batch[row] for row in done})
        make_group([(together, self)])
        return stack_alike(rows, allocate) if (rows := together.all_made()) else None

    def _read_one_by_one(self, wanted: int) -> None:
        collator = Collator(self, wanted, self._workspace.allocate)
        for position in range(len(self._indices)):
            if read := self.flat_sample(position):
                collator.add(position, *read)
                if len(collator.positions) == wanted:
                    break
        self._workspace.mark(WHOLE_TASK)
        self.report.values = collator.finish() if collator.positions else None
        self.report.varying_axes, self.report.padding = collator.varying_axes, collator.padding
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
        together, index = self.together, self._indices[position]
        if together is None or not together.covers(position):
            made = self.finish(position, None)
        else:
            if position not in together.made:
                make_group([(together, self)], position)
            made = together.take(position)
            self._workspace.begin(self.pipeline.first_number + index)
        if not self._steps:
            return self.renumbered(self._source.assemble(index, made))
        # A user's function may draw from a global generator, so it gets the samples in order.
        sample: Sample = made[0]
        self._roles = roles = self._declared_roles.copy()
        for step in self._steps[len(self._own_steps) :]:
            sample = step.apply(sample, roles, made[1])
        if self.pipeline.renumbering is not None:
            self.pipeline.renumbering.check_kept(made[0][1], sample[1])
            sample = self.renumbered(sample)
        return sample

    def _turn_to(self, position: int) -> int:
        reading, draws, index = self._reading, self.draws, self._indices[position]
        self._workspace.begin(self.pipeline.first_number + index)
        number = draws.pass_number
        reading.pass_number = number if isinstance(number, int) else int(number[position])
        reading.repeat = 0 if draws.repeats is None else int(draws.repeats[position])
        return index

    def _rng(self, index: int) -> np.random.Generator | None:
        is_needed = self.draws.random and self.pipeline.augment is not None
        return self._reading.rng(index) if is_needed else None

    def begin(self, position: int) -> Begun | None:
        index, source = self._turn_to(position), self._source
        assert isinstance(source, LoadsTogether)
        if self._lookups and self._lookups[0].has(index):
            return None
        begun = source.begin(index)
        if self._own_steps and begun.size and not self._lookups:  # A cache needs all the pixels.
            rng, (first, *others) = self._rng(index), self._own_steps
            self._drawn[position] = rng, [first.drawn_for(begun, rng), *others]
        return begun

    def finish(self, position: int, begun: Begun | None) -> Any:
        """What was loaded. With steps: the sample after our own first ones, and its generator."""
        index = self._turn_to(position)
        if not self._steps:
            return self._load(position, begun)
        rng, steps = self._drawn.pop(position, None) or (self._rng(index), self._own_steps)
        sample = self._recoded(self._source.assemble(index, self._load(position, begun)))
        for step in steps:
            sample = step.apply(sample, self._declared_roles, rng)
        return sample, rng

    def _load(self, position: int, begun: Begun | None) -> Tree:
        index, reading = self._indices[position], self._reading
        if self.pipeline.cache is None:
            return begun.finish(reading) if begun else self._source.load(index, reading)
        looked_up = self._is_prepared and position < len(self._indices) - self.draws.spares
        lookup = self._lookups[0] if looked_up else self._look_up(np.array([index]))
        assert lookup is not None
        return lookup.load(index, begun)

    def _look_up(self, indices: Array) -> Lookup | None:
        cache, source = self.pipeline.cache, self._source
        if cache is None:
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
        parts = {} if self._is_changed else self._source.parts
        known = {path: part.varying for path, part in parts.items() if part.varying}
        return dict(finished_axes(self._source, {**known, **seen}))

    # What the collator asks.

    def key(self, position: int) -> str:
        return self._source.key(self._indices[position])

    def known_to_vary(self, path: Path) -> tuple[int, ...]:
        return () if self._is_changed else self._source.parts.get(path, _UNDECLARED).varying

    def pads(self, path: Path) -> bool:
        declared = self._source.parts.get(path, _UNDECLARED).pads
        if declared is None:
            declared = self.pipeline.pads if self._steps else self._source.pads
        return declared or self.pipeline.pad_to_largest

    def pad_value(self, path: Path, dtype: np.dtype[Any], *of_zips: Any) -> Any:
        part = self._source.parts.get(path, _UNDECLARED)
        return part.fill((*of_zips, self.pipeline.pad_value), path, dtype)
