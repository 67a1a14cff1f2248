"""The two ways to run a reader: as a task on a worker, or here, for a look at the samples."""

import contextlib
import functools
import itertools
import operator
import pickle
import time
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cloudpickle

from keras_stream._util.trees import leaves, map_leaves
from keras_stream.loader.batch_steps import BatchStep, run_steps
from keras_stream.loader.pipeline import Audit, Batch, Failure, Pipeline, Task
from keras_stream.loader.reader import Reader
from keras_stream.loader.seeding import seeder_of
from keras_stream.loader.steps import Roles
from keras_stream.loader.zip_reader import reader_for
from keras_stream.order.batches import Draws
from keras_stream.source import Sample
from keras_stream.workers.memory import Workspace


class Outcome(NamedTuple):
    """One sample as the user's functions left it, or why it was skipped."""

    number: int
    key: str
    sample: Sample | None
    roles: Roles
    failure: Failure | None


def read_here(
    pipeline: Pipeline,
    tasks: Iterable[Draws],
    on_a_copy: bool,
    later_steps: Sequence[BatchStep] | None,
) -> Generator[Outcome, None, None]:
    """Looking writes no cache. A source that opens a file on first use must stay fit to send.

    Without `later_steps`, no step for whole batches runs.
    """
    pipeline = pipeline.copy(cache=None)
    with contextlib.ExitStack() as stack:
        if on_a_copy:
            buffers: list[pickle.PickleBuffer] = []
            pickled = cloudpickle.dumps(pipeline, protocol=5, buffer_callback=buffers.append)
            pipeline = pickle.loads(pickled, buffers=buffers)
            stack.callback(pipeline.close)
        for draws in tasks:
            reader = reader_for(pipeline, draws)
            if later_steps is not None and pipeline.changes_batches(draws.random):
                yield from _rows_of_batch(reader, later_steps)
                continue
            for position, number in enumerate(draws.indices.tolist()):
                if (sample := reader.sample(position)) is not None:
                    yield Outcome(number, reader.key(position), sample, reader.roles, None)
                else:
                    failure = reader.report.failures[-1]
                    yield Outcome(number, failure.key, None, {}, failure)


def _rows_of_batch(reader: Reader, later_steps: Sequence[BatchStep]) -> Iterator[Outcome]:
    batch, draws, pipeline = reader.batch(finished=False), reader.draws, reader.pipeline
    if batch.values is not None:
        values = run_steps(later_steps, batch.values, pipeline.source, draws, pipeline.batch_steps)
        numbers = itertools.cycle((draws.indices if batch.rows is None else batch.rows).tolist())
        for row, number in zip(range(len(leaves(values)[0])), numbers, strict=False):
            sample = map_leaves(operator.itemgetter(row), values)
            yield Outcome(number, pipeline.source.key(number), sample, reader.roles, None)
    for failure in batch.failures:
        yield Outcome(failure.sample, failure.key, None, {}, failure)


class RandomSources(NamedTuple):
    """What a read gives in place of its batch once a cached source has proved to be random."""

    writers: list[int]
    """The runs of the caches that must no longer be used."""


@dataclass
class Read(Task):
    """Read one batch."""

    draws: Draws
    distrusted: Container[int] = ()
    """The runs whose cache entries have proved wrong."""
    first_good_only: bool = False

    def run(self, pipeline: Pipeline, workspace: Workspace) -> Batch | RandomSources:
        read = functools.partial(self._read, pipeline, workspace)
        if workspace.isolated and not pipeline.has_fixed_shapes(self.draws.random):
            batch = seeder_of(pipeline).run(self.draws, read)
        else:
            batch = read()
        random = [own.cache.writer for own in pipeline.all() if own.cache and own.cache.is_random]
        news = [writer for writer in random if writer not in self.distrusted]
        return RandomSources(news) if news else batch

    def _read(self, pipeline: Pipeline, workspace: Workspace) -> Batch:
        started = time.perf_counter()
        reader = reader_for(pipeline, self.draws, workspace, None, self.distrusted)
        batch = reader.batch(self.first_good_only)
        batch.seconds = time.perf_counter() - started
        return batch

    def anticipate(self, pipeline: Pipeline) -> None:
        reader_for(pipeline, self.draws, None, None, self.distrusted).prepare()

    def __repr__(self) -> str:
        return f"the batch of the samples numbered {self.draws.indices.tolist()}"


class SeededAudit(Audit):
    """An audit that leaves the draws of later batches as they would be without it."""

    def run(self, pipeline: Pipeline, workspace: Workspace) -> object:
        if workspace.isolated:
            seeder_of(pipeline)
        return super().run(pipeline, workspace)
