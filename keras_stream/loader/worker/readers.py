"""Chooses the reader for a pipeline."""

from collections.abc import Container

from keras_stream.loader.worker.pipeline import Batch, CombinedSource, Pipeline
from keras_stream.loader.worker.reader import Reader, Shared
from keras_stream.loader.worker.source_reader import SourceReader
from keras_stream.order.batches import BatchPlan
from keras_stream.workers.memory import Workspace, private_workspace


def reader_for(
    pipeline: Pipeline,
    plan: BatchPlan,
    workspace: Workspace | None = None,
    distrusted: Container[int] = (),
) -> Reader:
    """The reader of one batch. It uses no cache entry of the `distrusted` runs."""
    shared = Shared(workspace or private_workspace({}), Batch(None), distrusted, [])
    return reader_sharing(pipeline, plan, shared)


def reader_sharing(pipeline: Pipeline, plan: BatchPlan, shared: Shared) -> Reader:
    """A reader that reports to a batch which is already begun, as that of a side does."""
    if isinstance(pipeline.source, CombinedSource):
        return pipeline.source.reader(pipeline, plan, shared)
    if pipeline.cache is not None:
        shared.caches.append(pipeline.cache)
    return SourceReader(pipeline, plan, shared)
