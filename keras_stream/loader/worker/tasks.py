"""The tasks that workers run with a pipeline."""

import abc
import contextlib
import functools
import operator
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, map_leaves, spread
from keras_stream.cache.entries import encode
from keras_stream.cache.lookup import Lookup
from keras_stream.errors import blames_sample
from keras_stream.loader.worker.pipeline import Batch, Pipeline, Task
from keras_stream.loader.worker.reader import Shared
from keras_stream.loader.worker.readers import reader_for, reader_sharing
from keras_stream.loader.worker.seeding import seeder_of
from keras_stream.loads import LoadsBatches
from keras_stream.order.batches import BatchPlan
from keras_stream.source import ReadContext
from keras_stream.workers.memory import IDLE, Workspace

_AUDITED = 8


class RandomSources(NamedTuple):
    """The result of a `BatchTask` that has found a cached source to be random."""

    writers: list[int]
    """The runs of the caches that must no longer be used."""


@dataclass
class BatchTask(Task):
    """Read one batch."""

    plan: BatchPlan
    distrusted: frozenset[int] = frozenset()
    """The runs whose cache entries have proved wrong."""
    first_good_only: bool = False

    def run(self, pipeline: Pipeline, workspace: Workspace) -> Batch | RandomSources:
        read = functools.partial(self._read, pipeline, workspace)
        if workspace.isolated and not pipeline.has_fixed_shapes(self.plan.random):
            return seeder_of(pipeline).run(self.plan, read)
        return read()

    def _read(self, pipeline: Pipeline, workspace: Workspace) -> Batch | RandomSources:
        started, shared = time.perf_counter(), Shared(workspace, Batch(None), self.distrusted, [])
        batch = reader_sharing(pipeline, self.plan, shared).batch(self.first_good_only)
        batch.seconds = time.perf_counter() - started
        random = [cache.writer for cache in shared.caches if cache.is_random]
        news = [writer for writer in random if writer not in self.distrusted]
        return RandomSources(news) if news else batch

    def anticipate(self, pipeline: Pipeline) -> None:
        reader_for(pipeline, self.plan, distrusted=self.distrusted).prepare()

    def __repr__(self) -> str:
        return f"the batch of the samples numbered {self.plan.indices.tolist()}"


@dataclass
class JoinedTask(Task):
    """Read several batches, each of which may have shapes of its own."""

    tasks: list[BatchTask]

    def run(self, pipeline: Pipeline, workspace: Workspace) -> list[Batch | RandomSources]:
        return [task.run(pipeline, workspace) for task in self.tasks]

    def anticipate(self, pipeline: Pipeline) -> None:
        for task in self.tasks:
            task.anticipate(pipeline)


@dataclass
class SurveyTask(Task):
    """Read the labels or lengths of some samples."""

    indices: Array
    what: str

    def run(self, pipeline: Pipeline, workspace: Workspace) -> Array:
        workspace.mark(IDLE)  # `timeout` is for one sample.
        return pipeline.source.survey(self.indices, self.what)


@dataclass
class _CacheTask(Task):
    """Works on some samples of the pipeline, or side, with this `first_number`."""

    first_number: int
    indices: Array

    def run(self, pipeline: Pipeline, workspace: Workspace) -> Any:
        own, reading = pipeline.owner_of(self.first_number), ReadContext()
        assert own.cache is not None
        workspace.mark(IDLE)
        return self._run(own, Lookup(own.cache, own.source, self.indices, reading), workspace)

    @abc.abstractmethod
    def _run(self, pipeline: Pipeline, lookup: Lookup, workspace: Workspace) -> Any: ...


@dataclass
class AuditTask(_CacheTask):
    """Make a few samples anew that another run has cached, and say "same", "stale" or "random"."""

    writer: int

    def run(self, pipeline: Pipeline, workspace: Workspace) -> Any:
        if workspace.isolated:  # Later batches must draw as they would without an audit.
            seeder_of(pipeline)
        return super().run(pipeline, workspace)

    def _run(self, pipeline: Pipeline, lookup: Lookup, workspace: Workspace) -> str:
        def make(index: int) -> object:
            return encode(pipeline.source.load(index, ReadContext()), {})

        found = lookup.by_writer.get(self.writer, [])
        for index in [found[place] for place in spread(len(found), _AUDITED)]:
            try:
                workspace.begin(pipeline.first_number + index)
                cached, fresh = lookup.cached(index), make(index)
                if cached and encode(cached[0], {}) != fresh:
                    return "stale" if make(index) == fresh else "random"
            except (Exception, SystemExit) as error:
                if not blames_sample(error):
                    pipeline.failure(index, error)  # It raises, as for any outage.
                return "stale"  # The read that follows says what is wrong.
        return "same"


class FillTask(_CacheTask):
    """Cache neighbouring samples in one go, and say whether there is room for more."""

    def _run(self, pipeline: Pipeline, lookup: Lookup, workspace: Workspace) -> bool:
        source, missing = pipeline.source, lookup.missing()
        assert pipeline.cache is not None and isinstance(source, LoadsBatches)
        with contextlib.suppress(Exception):  # Reading the batches reports whatever is wrong.
            rows = source.load_batch(missing, np.empty, ReadContext()) if len(missing) else None
            for row, index in enumerate(missing.tolist()):
                lookup.keep(index, map_leaves(operator.itemgetter(row), rows), {})
        lookup.flush()
        return pipeline.cache.writable
