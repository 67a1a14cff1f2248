"""Reads one batch: load the samples, transform and augment each, and stack them."""

import abc
import functools
import itertools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths
from keras_stream.cache.folder import Cache
from keras_stream.errors import KerasStreamError, blames_sample
from keras_stream.loader.worker.batch_steps import run_steps
from keras_stream.loader.worker.collate import (
    Collator,
    finish,
    finish_one,
    finished_axes,
    flatten,
    needs_finishing,
)
from keras_stream.loader.worker.declaring import with_declared
from keras_stream.loader.worker.padding import recognised_padding
from keras_stream.loader.worker.pipeline import Batch, Pipeline
from keras_stream.loader.worker.steps import Roles, Step, Surroundings, UserStep, surroundings
from keras_stream.loader.worker.voids import keeping_voids
from keras_stream.order.batches import BatchPlan
from keras_stream.parts import VOLUME_ROLES, Part, Role, Y, least_length, pads_left
from keras_stream.roles import DeclaredParts
from keras_stream.source import Allocate, ReadContext, Sample
from keras_stream.workers.memory import WHOLE_TASK, Workspace

_UNDECLARED = Part()


class Shared(NamedTuple):
    """What the reader of a batch shares with the readers of its sides."""

    workspace: Workspace
    report: Batch
    """The batch in the making, which collects failures and notices."""
    distrusted: Container[int]
    """The runs whose cache entries have proved wrong."""
    caches: list[Cache]
    """Those of the sources that it reads."""


class Reader(abc.ABC):
    """Makes one batch with one pipeline. A subclass says where the samples come from.

    A position is a sample's place in `plan.indices`, and an index is its number in the source.
    """

    def __init__(self, pipeline: Pipeline, plan: BatchPlan, shared: Shared) -> None:
        self.pipeline, self.plan = pipeline, plan
        self._workspace, self.report, self._distrusted, _ = shared
        self._source = pipeline.source
        self._indices: list[int] = plan.indices.tolist()
        self._reading = ReadContext(
            plan.seed, 0, plan.random, self._workspace.isolated, notices=self.report.notices
        )
        self._steps = pipeline.steps(plan.random)
        self._early_steps = list(itertools.takewhile(_is_ours, self._steps))
        """Our own steps before the user's first function. They may run in any order of samples."""
        self._late_steps = self._steps[len(self._early_steps) :]
        self._fills, self._keep_voids = pipeline.fills, keeping_voids(self._source)
        self._is_changed = pipeline.changes_samples(plan.random)
        self._is_renumbered = pipeline.renumbering is not None or pipeline.recoding is not None
        self._one_at_a_time = self._workspace.after_crash or self._has_banned_sample()
        """True if even a look at a file must be traceable to its sample."""
        self.roles: Roles = {}
        """What the parts of the last sample are."""

    def _has_banned_sample(self) -> bool:
        banned, first = self._workspace.banned, self.pipeline.first_number
        return bool(banned) and any(first + index in banned for index in self._indices)

    # What a subclass supplies.

    @abc.abstractmethod
    def prepare(self) -> None:
        """Look all samples up in the cache at once, and start fetching the others."""

    @abc.abstractmethod
    def read_at_once(self, allocate: Allocate) -> Sample | None:
        """The whole batch in one go, or `None` if it must be read one sample at a time."""

    @abc.abstractmethod
    def _make(self, position: int) -> Sample | None:
        """Load one sample and run all steps. If it is bad, blame it and give `None`."""

    @abc.abstractmethod
    def flush(self) -> int:
        """Write what is new to the cache, and count the samples that came from it."""

    # A batch.

    def batch(self, first_good_only: bool = False, finished: bool = True) -> Batch:
        """Read the batch. `SourceReader.read_at_once` lists the ways in which that is tried."""
        report, pipeline, plan = self.report, self.pipeline, self.plan
        if first_good_only:
            report.values = self._read_one_by_one(1)
        else:
            self.prepare()
            report.values = self._read_all()
        report.cache_hits = self.flush()
        if report.values is None:
            return report
        if pipeline.batch_steps:
            self._workspace.mark(WHOLE_TASK)
            padded = [*report.padding, *filter(self.pads, self.final_axes(report.varying_axes))]
            steps = pipeline.batch_steps
            report.values = run_steps(
                steps, report.values, self._source, plan, padded=padded, has_voids=self._fills
            )
        if finished and not pipeline.is_finished_later(plan.random):
            report.values = finish(self._source, report.values, self._workspace.allocate)
        if not pipeline.has_fixed_shapes(plan.random):
            report.varying_axes = self.final_axes(report.varying_axes)
        return report

    @property
    def may_read_at_once(self) -> bool:
        return not (self._steps or self._one_at_a_time or self.plan.pad_to)

    def _read_all(self) -> Sample | None:
        values, fault = None, None
        if self.may_read_at_once and not self.pipeline.label_lengths_needed:
            try:
                values = self.read_at_once(self._workspace.allocate)
            except Exception as error:
                if isinstance(error, KerasStreamError) and not blames_sample(error):
                    raise
                fault = f"{type(error).__name__}: {error}"
        if values is not None:
            if self._note_padding(values[1]):
                return values
            self.pipeline.label_lengths_needed = True
        values = self._read_one_by_one(len(self._indices))
        if fault and not self.report.failures:
            self.report.notices["fast path"] = (
                f"Reading a whole batch at once failed ({fault}), although each of its "
                "samples can be read. The values are right, but loading is slower than it "
                "should be. Please report this."
            )
        return values

    def _note_padding(self, y: Tree) -> bool:
        """Find the padding in labels that a source has stacked. False if it looks like labels."""
        if self._source.fixed_shapes:
            return True
        for path, labels in leaves_with_paths(y, Y):
            part = self._source.parts.get(path, _UNDECLARED)
            if part.role is Role.TOKENS and part.void is not None:
                continue  # They say themselves which of them count.
            if self.known_to_vary(path) and self.pads(path) and not labels.dtype.hasobject:
                fill = self.pad_value(path, labels.dtype)
                padding = recognised_padding(labels, fill, self.pads_left(path))
                if padding is None or self.known_to_vary(path) != (0,):
                    return False
                self.report.padding[path] = padding
        return True

    def _read_one_by_one(self, wanted: int) -> Sample | None:
        """Stack the first `wanted` good samples, or give `None` if there is none."""
        collator = Collator(self, wanted, self._workspace.allocate)
        for position in range(len(self._indices)):
            if (sample := self._make(position)) is None:
                continue
            is_added = collator.add_if_alike(position, sample)
            if not is_added and (read := self._with_leaves(position, sample)):
                collator.add(position, *read)
            if len(collator.positions) == wanted:
                break
        self._workspace.mark(WHOLE_TASK)
        self.report.varying_axes, self.report.padding = collator.varying_axes, collator.padding
        self.report.input_padding = collator.input_padding
        if len(collator.positions) < len(self._indices):
            self.report.rows = self.plan.indices[collator.positions]
        return collator.finish() if collator.positions else None

    # A sample.

    def sample(self, position: int, finished: bool = False) -> Sample | None:
        """One sample, or `None` for one that is skipped; `report.failures` then ends with it.

        If `finished`, it has the layout that it would have in a batch.
        """
        sample = self._make(position)
        if sample is None or not (finished and self._needs_finishing):
            return sample
        try:
            return finish_one(self._source, sample)
        except Exception as error:
            self._blame(position, error)
            return None

    @functools.cached_property
    def _needs_finishing(self) -> bool:
        return needs_finishing(self._source)

    def _with_leaves(
        self, position: int, sample: Sample
    ) -> tuple[Sample, dict[TreePath, Array]] | None:
        leaves = self.leaves_of(position, sample)
        return None if leaves is None else (sample, leaves)

    def leaves_of(self, position: int, sample: Sample) -> dict[TreePath, Array] | None:
        """The sample's arrays. If it cannot go into a batch, `None`, and that is its failure."""
        try:
            return flatten(sample)
        except Exception as error:
            self._blame(position, error)
            return None

    def _blame(self, position: int, error: BaseException) -> None:
        """Record a bad sample, or raise where it may not be skipped."""
        index = self._indices[position]
        self.report.failures.append(self.pipeline.failure(index, error, self.key(position)))

    def _turn_to(self, position: int) -> int:
        """Make a sample the one that draws are for and that a crash is traced to."""
        reading, plan, index = self._reading, self.plan, self._indices[position]
        self._workspace.begin(self.pipeline.first_number + index)
        number = plan.pass_number
        reading.pass_number = number if isinstance(number, int) else int(number[position])
        reading.repeat = 0 if plan.repeats is None else int(plan.repeats[position])
        return index

    def _rng(self, index: int) -> np.random.Generator | None:
        is_needed = self.plan.random and self.pipeline.augment is not None
        return self._reading.rng(index) if is_needed else None

    def _apply_steps(self, index: int, sample: Sample, roles: Roles) -> Sample:
        if not self._steps:
            parts = self._source.parts
            if isinstance(parts, DeclaredParts):
                roles = with_declared(roles, sample, parts)
            self.roles = roles
            return self.renumbered(sample) if self._is_renumbered else sample
        rng = self._rng(index)
        sample = self._apply_early_steps(self._early_steps, sample, roles, rng)
        return self._apply_late_steps(sample, roles, rng)

    def _apply_early_steps(
        self, steps: Sequence[Step], sample: Sample, roles: Roles, rng: np.random.Generator | None
    ) -> Sample:
        if self.pipeline.recoding is not None:
            sample = self.pipeline.recoding(sample)
        return self._run(steps, sample, roles, rng)

    def _run(
        self, steps: Sequence[Step], sample: Sample, roles: Roles, rng: np.random.Generator | None
    ) -> Sample:
        if not steps:
            return sample
        around = Surroundings(self._source.parts, self.pad_value, self._fills, self._keep_voids)
        token = surroundings.set(around)
        try:
            for step in steps:
                sample = step.apply(sample, roles, rng)
        finally:
            surroundings.reset(token)
        return sample

    def _apply_late_steps(
        self, sample: Sample, roles: Roles, rng: np.random.Generator | None
    ) -> Sample:
        labels, renumbering = sample[1], self.pipeline.renumbering
        self.roles = roles.copy()
        sample = self._run(self._late_steps, sample, self.roles, rng)
        if renumbering is None:
            return sample
        renumbering.check_kept(labels, sample[1])
        return self.renumbered(sample)

    def renumbered(self, sample: Sample) -> Sample:
        """A sample or batch with the class numbers of its join, or those that the model knows."""
        pipeline = self.pipeline
        if pipeline.renumbering is not None:
            return sample[0], pipeline.renumbering(sample[1]), sample[2]
        return sample if pipeline.recoding is None else pipeline.recoding(sample)

    def final_axes(self, seen: dict[TreePath, tuple[int, ...]]) -> dict[TreePath, tuple[int, ...]]:
        """The axes of finished samples that are known or were `seen` to vary."""
        parts = {} if self._is_changed else self._source.parts
        known = {path: part.varying for path, part in parts.items() if part.varying}
        return dict(finished_axes(self._source, {**known, **seen}))

    # What the collator asks.

    def key(self, position: int) -> str:
        return self._source.key(self._indices[position])

    def known_to_vary(self, path: TreePath) -> tuple[int, ...]:
        return () if self._is_changed else self._source.parts.get(path, _UNDECLARED).varying

    def is_volume(self, path: TreePath) -> bool:
        return self._source.parts.get(path, _UNDECLARED).role in VOLUME_ROLES

    def pads(self, path: TreePath) -> bool:
        declared = self._source.parts.get(path, _UNDECLARED).pads
        if declared is None:
            declared = self.pipeline.pads if self._steps else self._source.pads
        return declared or self.pipeline.pad_to_largest

    def pads_left(self, path: TreePath) -> bool:
        return pads_left(self._source.parts, path)

    def least_length(self) -> int:
        return max(least_length(own.source.parts) for own in self.pipeline.all())

    def pad_value(self, path: TreePath, dtype: np.dtype[Any], of_zips: Sequence[Any] = ()) -> Any:
        """What pads a part. `of_zips` has the `pad_value` of each zip around this reader."""
        part = self._source.parts.get(path, _UNDECLARED)
        return part.fill((*of_zips, self.pipeline.pad_value), path, dtype)


def _is_ours(step: Step) -> bool:
    return not isinstance(step, UserStep)
