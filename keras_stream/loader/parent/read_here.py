"""Reads samples in the training process, for a preview or a check."""

import contextlib
import itertools
import operator
import pickle
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import cloudpickle

from keras_stream._util.trees import leaves, map_leaves
from keras_stream.loader.worker.batch_steps import BatchStep, run_steps
from keras_stream.loader.worker.pipeline import Failure, Pipeline
from keras_stream.loader.worker.reader import Reader
from keras_stream.loader.worker.readers import reader_for
from keras_stream.loader.worker.steps import Roles
from keras_stream.order.batches import BatchPlan
from keras_stream.source import Sample


class Outcome(NamedTuple):
    """One sample as the user's functions left it, or why it was skipped."""

    number: int
    key: str
    sample: Sample | None
    roles: Roles
    failure: Failure | None


@contextlib.contextmanager
def to_read_here(pipeline: Pipeline, on_a_copy: bool) -> Iterator[Pipeline]:
    """The pipeline without its cache.

    `on_a_copy` gives it a copy of the source, since a file opened on the original would make it
    unpicklable.
    """
    pipeline = pipeline.copy(cache=None)
    with contextlib.ExitStack() as stack:
        if on_a_copy:
            buffers: list[pickle.PickleBuffer] = []
            pickled = cloudpickle.dumps(pipeline, protocol=5, buffer_callback=buffers.append)
            pipeline = pickle.loads(pickled, buffers=buffers)
            stack.callback(pipeline.close)
        yield pipeline


def read_here(
    pipeline: Pipeline, batches: Iterable[BatchPlan], later_steps: Sequence[BatchStep] | None
) -> Generator[Outcome, None, None]:
    """Read in this process. Without `later_steps`, no step for whole batches runs."""
    for plan in batches:
        reader = reader_for(pipeline, plan)
        if later_steps is not None and pipeline.changes_batches(plan.random):
            yield from _rows_of_batch(reader, later_steps)
            continue
        for position, number in enumerate(plan.indices.tolist()):
            if (sample := reader.sample(position)) is not None:
                yield Outcome(number, reader.key(position), sample, reader.roles, None)
            else:
                failure = reader.report.failures[-1]
                yield Outcome(number, failure.key, None, {}, failure)


def _rows_of_batch(reader: Reader, later_steps: Sequence[BatchStep]) -> Iterator[Outcome]:
    batch, plan, pipeline = reader.batch(finished=False), reader.plan, reader.pipeline
    if batch.values is not None:
        values = run_steps(later_steps, batch.values, pipeline.source, plan, pipeline.batch_steps)
        numbers = itertools.cycle((plan.indices if batch.rows is None else batch.rows).tolist())
        for row, number in zip(range(len(leaves(values)[0])), numbers, strict=False):
            sample = map_leaves(operator.itemgetter(row), values)
            yield Outcome(number, pipeline.source.key(number), sample, reader.roles, None)
    for failure in batch.failures:
        yield Outcome(failure.sample, failure.key, None, {}, failure)
