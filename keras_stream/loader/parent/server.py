"""Serves the batches of one view, in whatever order they are asked for."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.trees import TreePath
from keras_stream.loader.parent.fetcher import Fetcher
from keras_stream.loader.parent.look_ahead import LookAhead
from keras_stream.loader.parent.passes import Cursor
from keras_stream.loader.worker.batch_steps import BatchStep, run_steps
from keras_stream.loader.worker.collate import finish
from keras_stream.loader.worker.pipeline import Batch, none_readable
from keras_stream.order.batches import BatchSampler
from keras_stream.order.legs import Position
from keras_stream.order.samples import Samples, take
from keras_stream.source import Sample
from keras_stream.workers.pool import Pool, PoolClosed

_SEARCH_CHUNK = 256


class BatchServer:
    """Gets each batch from the workers, and runs the steps that must run in this process."""

    def __init__(
        self,
        fetcher: Fetcher,
        batches: BatchSampler,
        samples: Samples,
        later_steps: Sequence[BatchStep],
        max_queue_size: int | None,
    ) -> None:
        self._fetcher, self._batches, self._samples = fetcher, batches, samples
        self._later_steps, self._max_queue_size = later_steps, max_queue_size
        self._lock = threading.RLock()
        self._first_good = 0
        """No sample before this place in `samples` can be read."""
        self.ahead: LookAhead | None = None
        self.has_text = False
        """True once a batch has shown a part that is text."""

    def read(self, cursor: Cursor, index: int, with_filler: bool = False) -> Batch:
        """Read a batch. `with_filler`, one that has no rows still has values, for their shapes."""
        fetcher = self._fetcher
        with self._lock:
            fetcher.take_up_changes(between_passes=cursor.served == cursor.start.step)
            position, upcoming = cursor.advance(index)
            ahead = self.ahead
            is_ready = (
                ahead and position in ahead.ready and not self._batches.is_empty(position.step)
            )
            if ahead and is_ready and not (ahead.pool.closed or cursor.cancelled):
                return ahead.ready.pop(position)  # Most small batches take this short way.
            has_read, fetcher.has_read = fetcher.has_read, True
            with contextlib.nullcontext() if has_read else fetcher.reading_here():
                while True:
                    pool = fetcher.workers.pool(lambda: cursor.cancelled)
                    with contextlib.suppress(PoolClosed):  # If another view closed it, start anew.
                        ahead = self._look_ahead(pool)
                        return self._get(ahead, position, upcoming, cursor.sequential, with_filler)

    def _look_ahead(self, pool: Pool) -> LookAhead:
        ahead = self.ahead
        if ahead is None or ahead.pool is not pool:
            self._fetcher.fill_blocks(pool, self._batches.share.samples)
            self._fetcher.prepare_scenes(pool, self._batches.share.samples)
            ahead = self.ahead = LookAhead(self._fetcher, pool, self._batches, self._max_queue_size)
        return ahead

    def _get(
        self,
        ahead: LookAhead,
        position: Position,
        upcoming: Iterator[Position],
        sequential: bool,
        with_filler: bool,
    ) -> Batch:
        pipeline, is_first = self._fetcher.pipeline, not ahead.dtypes
        if self._batches.is_empty(position.step):
            batch = Batch(None, np.zeros(0, np.int64))
        else:
            batch = ahead.get(position, upcoming, sequential)
        if batch.values is None and with_filler:
            self._add_filler(ahead, position, batch)
        if batch.values is not None and pipeline.is_finished_later(self._batches.random):
            batch.values = self._finish_here(batch.values, position, list(batch.padding))
        if is_first and ahead.dtypes:
            pipeline.check_pad_value(ahead.dtypes)
            pipeline.check_roles(batch.values)
            self.has_text = any(dtype.hasobject for dtype in ahead.dtypes.values())
        return batch

    def _finish_here(self, values: Sample, position: Position, padded: list[TreePath]) -> Sample:
        pipeline, plan = self._fetcher.pipeline, self._batches.plan_at(position)
        done, voids = pipeline.batch_steps, pipeline.may_mark_voids
        values = run_steps(self._later_steps, values, pipeline.source, plan, done, padded, voids)
        return finish(pipeline.source, values, np.empty)

    def _add_filler(self, ahead: LookAhead, position: Position, batch: Batch) -> None:
        """Give a batch without a good sample the values of the view's first good one."""
        samples, failures = self._samples, batch.failures
        for start in range(self._first_good, len(samples), _SEARCH_CHUNK):
            indices = take(samples, np.arange(start, min(len(samples), start + _SEARCH_CHUNK)))
            plan = self._batches.plan_of(indices, position.pass_number)
            job = self._fetcher.submit(ahead.pool, plan, first_good_only=True)
            found = self._fetcher.result(ahead.pool, job)
            if found.values is not None:
                self._first_good = start + int((indices == found.rows[0]).argmax())
                ahead.note(found)
                batch.values, batch.varying_axes = found.values, found.varying_axes
                return
            failures = failures or found.failures
        raise none_readable(counted(len(samples), "sample"), failures[0])
