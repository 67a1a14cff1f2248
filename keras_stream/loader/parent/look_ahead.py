"""Keeps the workers ahead of the reader."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import TreePath, leaves_with_paths, map_leaves, spell_path
from keras_stream.errors import DataError, SampleError
from keras_stream.loader.parent.fetcher import Fetcher
from keras_stream.loader.worker.pipeline import Batch, Pipeline
from keras_stream.order.batches import BatchSampler
from keras_stream.order.legs import Position
from keras_stream.source import Changing
from keras_stream.workers.pool import Job, Pool

TASKS_PER_WORKER = 4
_JOINED_BYTES = 20 << 20
_JOINED_SECONDS = 0.02
_MOST_JOINED = 32
_MOST_JOINED_IF_PADDED = 8  # One batch says less about the size of the next.
_BYTES_PER_WORKER = 96 << 20
# Look-ahead that no reader has wanted for this many requests is dropped.
_PATIENCE = 4


class _Run(NamedTuple):
    """Consecutive batches that are read as one task."""

    start: Position
    steps: int = 1

    def positions(self) -> list[Position]:
        return [self.start.at(self.start.step + number) for number in range(self.steps)]


class LookAhead:
    """The batches of one view that are under way on one pool. It ends with that pool."""

    def __init__(
        self, fetcher: Fetcher, pool: Pool, batches: BatchSampler, most: int | None
    ) -> None:
        self.pool = pool
        self.under_way: dict[_Run, tuple[Job, int]] = {}
        self.dtypes: dict[TreePath, np.dtype[Any]] = {}
        self._fetcher, self._batches = fetcher, batches
        self._most = most or TASKS_PER_WORKER * max(1, fetcher.workers.size)
        self._is_stacked = fetcher.pipeline.has_fixed_shapes(batches.random)
        """True if a run of batches can be read as one batch, and then cut."""
        self._may_join = most is None and (
            self._is_stacked or _only_pads(fetcher.pipeline, batches.random)
        )
        self.ready: dict[Position, Batch] = {}
        """The rest of the last joined task. The server looks here before it calls `get`."""
        self._span = 1
        self._requests = 0
        self._batch_bytes = 0

    def get(self, position: Position, upcoming: Iterator[Position], sequential: bool) -> Batch:
        """Get a batch, and request those that come next.

        Small batches are joined into one task, because a task's own cost would dominate.
        """
        span = self._span if sequential and self._may_join else 1
        steps = self._batches.share.steps
        # Long runs reach far enough with half as many, and fresh memory costs more than a copy.
        most = self._most // 2 if span >= TASKS_PER_WORKER else self._most
        later = itertools.islice((start for start in upcoming if not start.step % span), most)
        runs = [
            _Run(start, min(span - start.step % span, steps - start.step))
            for start in (position, *later)
        ]
        return self._get(runs)

    def _depth(self, span: int) -> int:
        """How many tasks of `span` batches to request beyond the one that is needed now."""
        workers = self._fetcher.workers.size
        if not workers:
            return 0
        if not self._batch_bytes:
            return min(self._most, workers - 1)
        affordable = _BYTES_PER_WORKER * max(2, workers) // (self._batch_bytes * span)
        return min(self._most, max(1, affordable))

    def _get(self, wanted: list[_Run]) -> Batch:
        self._requests += 1
        span = max(run.steps for run in wanted)
        depth, run = self._depth(span), wanted[0]
        self._request(wanted[: depth + 1])
        for other, (_, last_wanted) in list(self.under_way.items()):
            if self._requests - last_wanted >= _PATIENCE:
                del self.under_way[other]
        job, _ = self.under_way.pop(run)
        if run.steps > 1:
            return self._split(job, run) or self._get([_Run(run.start)])
        batch = self._fetcher.result(self.pool, job)
        self.note(batch)
        self._request(wanted[depth + 1 : self._depth(span) + 1])  # The first batch gave the size.
        return batch

    def _request(self, runs: list[_Run]) -> None:
        for run in runs:
            known = self.under_way.get(run)
            self.under_way[run] = (known[0] if known else self._submit(run), self._requests)

    def _submit(self, run: _Run) -> Job:
        if run.steps == 1 or self._is_stacked:
            return self._fetcher.submit(self.pool, self._batches.plan_at(run.start, run.steps))
        return self._fetcher.submit_joined(self.pool, map(self._batches.plan_at, run.positions()))

    def _split(self, job: Job, run: _Run) -> Batch | None:
        """Take a joined task apart. After a bad sample, batches are read singly."""
        try:
            if self._is_stacked:
                read = [self._fetcher.result(self.pool, job)]
            else:
                read = self._fetcher.joined_results(self.pool, job)
        except (DataError, SampleError):
            read = []
        if not read or any(batch.failures for batch in read):
            self._may_join = False
            return None
        for batch in read:
            self.note(batch, run.steps // len(read))
        batches = self._cut(read[0], run) if self._is_stacked else read
        self.ready = dict(zip(run.positions(), batches, strict=True))
        return self.ready.pop(run.start)

    def _cut(self, joined: Batch, run: _Run) -> list[Batch]:
        first, start_of = run.start.step, self._batches.of(run.start).start
        bounds = [start_of(first + n) - start_of(first) for n in range(run.steps + 1)]
        batches = [
            Batch(map_leaves(operator.itemgetter(rows), joined.values), joined.rows[rows])
            for rows in itertools.starmap(slice, itertools.pairwise(bounds))
        ]
        batches[0].notices, batches[0].cache_hits = joined.notices, joined.cache_hits
        return batches

    def note(self, batch: Batch, steps: int = 1) -> None:
        """Learn how far to read ahead. Refuse a new dtype, which TensorFlow would cast away."""
        leaves = dict(leaves_with_paths(batch.values))
        if not leaves:
            return
        size = sum([leaf.nbytes for leaf in leaves.values()]) // steps
        self._batch_bytes = max(size, self._batch_bytes * 7 // 8, 1)
        most = min(
            _JOINED_BYTES / self._batch_bytes, _JOINED_SECONDS * steps / (batch.seconds or 1)
        )
        longest = _MOST_JOINED if self._is_stacked else _MOST_JOINED_IF_PADDED
        while 2 * self._span <= min(most, longest, self._batches.share.steps / 16):
            self._span *= 2
        dtypes = {path: leaf.dtype for path, leaf in leaves.items()}
        if self.dtypes and dtypes != self.dtypes:
            key = self._fetcher.pipeline.source.key(int(batch.rows[0]))
            raise DataError(
                f"The batch that starts with sample {key!r} has {_describe(dtypes)}, but "
                f"earlier batches had {_describe(self.dtypes)}. Give all samples the same "
                "parts and dtypes, in the source or in `transform`."
            )
        self.dtypes.update(dtypes)


def _only_pads(pipeline: Pipeline, random: bool) -> bool:
    """True if no function runs, and no source of the user's that reading far ahead could upset."""
    if pipeline.changes_samples(random) or pipeline.changes_batches(random):
        return False
    return not any(isinstance(own.source, Changing) for own in pipeline.all())


def _describe(dtypes: dict[TreePath, np.dtype[Any]]) -> str:
    return ", ".join(f"{spell_path(path)} as {dtype}" for path, dtype in dtypes.items())
