"""Delivers the batches of one plan, and keeps the workers ahead of the reader."""

import contextlib
import itertools
import operator
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.trees import Array, Path, leaves_with_paths, map_leaves, spell_path
from keras_stream.errors import DataError, SampleError, WorkerError
from keras_stream.loader.fetcher import Crew
from keras_stream.loader.passes import Cursor, Position
from keras_stream.loader.pipeline import Result
from keras_stream.order.samplers import Plan, Task, take
from keras_stream.workers.pool import Job, Pool, PoolClosed

_TASKS_PER_WORKER = 4
_JOINED_BYTES = 2 << 20
_JOINED_SECONDS = 0.02
_MOST_JOINED = 32
_BYTES_PER_WORKER = 96 << 20
# Look-ahead that no reader has wanted for this many requests is dropped.
_PATIENCE = 4
_SEARCH_CHUNK = 256


class _Run(NamedTuple):
    """Consecutive batches that are read as one task."""

    start: Position
    steps: int = 1


class Feed:
    def __init__(self, crew: Crew, plan: Plan, max_queue_size: int | None) -> None:
        self.crew = crew
        self.plan = plan
        self.max_queue_size = max_queue_size or _TASKS_PER_WORKER * max(1, crew.size)
        self.has_text = False
        self._chosen_queue_size = max_queue_size
        self._may_join = max_queue_size is None and crew.pipeline.may_join_batches(plan.random)
        self._pool: Pool | None = None
        self._ahead: dict[_Run, tuple[Job, int]] = {}
        self._ready: dict[Position, tuple[Result, Array]] = {}
        self._span = 1
        self._requests = 0
        self._batch_bytes = 0
        self._signature: dict[Path, np.dtype[Any]] | None = None
        self._stand_in: int | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Feed, (self.crew, self.plan, self._chosen_queue_size)

    def get(self, cursor: Cursor, index: int) -> tuple[Result, Array]:
        """Return a batch and the sample numbers of its rows (none, for a stand-in)."""
        with self._lock:
            position, upcoming = cursor.advance(index)
            wanted = None
            while not cursor.cancelled:
                if position in self._ready:
                    return self._ready.pop(position)
                wanted = wanted or self._runs(position, upcoming, cursor.sequential)
                with contextlib.suppress(PoolClosed):  # Another view closed them; start anew.
                    return self._get(wanted)
            raise WorkerError("The sequence was closed in the middle of this pass.")

    def drop_look_ahead(self) -> None:
        self._pool, self._ahead, self._ready = None, {}, {}

    def _runs(
        self, position: Position, upcoming: Iterator[Position], sequential: bool
    ) -> list[_Run]:
        """Small batches are joined, because a task has a cost of its own that would dominate."""
        span = self._span if sequential and self._may_join else 1
        starts = [
            position,
            *itertools.islice((p for p in upcoming if not p.step % span), self.max_queue_size),
        ]
        return [_Run(p, min(span - p.step % span, self.plan.steps - p.step)) for p in starts]

    def _depth(self) -> int:
        workers = self.crew.size
        if not workers:
            return 0
        if not self._batch_bytes:
            return min(self.max_queue_size, workers - 1)
        affordable = _BYTES_PER_WORKER * max(2, workers) // self._batch_bytes
        return min(self.max_queue_size, max(1, affordable))

    def _get(self, wanted: list[_Run]) -> tuple[Result, Array]:
        pool = self.crew.pool()
        if pool is not self._pool:
            self._pool, self._ahead = pool, {}
        self._requests += 1
        depth, run = self._depth(), wanted[0]
        self._request(pool, wanted[: depth + 1])
        for other, (_, last_wanted) in list(self._ahead.items()):
            if self._requests - last_wanted >= _PATIENCE:
                del self._ahead[other]
        job, _ = self._ahead.pop(run)
        if run.steps > 1:
            return self._split(pool, job, run) or self._get([_Run(run.start)])
        result = self.crew.result(pool, job)
        rows = job.task.indices if result.kept is None else result.kept
        if result.batch is None:
            self._fill_empty(pool, job.task, result)
        self._check(result, job.task, 1)
        self._request(pool, wanted[depth + 1 : self._depth() + 1])  # The first batch gave the size.
        return result, rows

    def _request(self, pool: Pool, runs: list[_Run]) -> None:
        for run in runs:
            known = self._ahead.get(run)
            job = (
                known[0] if known else self.crew.submit(pool, self.plan.task(*run.start, run.steps))
            )
            self._ahead[run] = (job, self._requests)

    def _split(self, pool: Pool, job: Job, run: _Run) -> tuple[Result, Array] | None:
        """Cut a joined task into its batches. After a bad sample, batches are read singly."""
        try:
            joined = self.crew.result(pool, job)
        except (DataError, SampleError):
            joined = None
        if joined is None or joined.kept is not None:
            self._may_join = False
            return None
        self._check(joined, job.task, run.steps)
        number, first = run.start
        bounds = [
            self.plan.start(first + at) - self.plan.start(first) for at in range(run.steps + 1)
        ]
        self._ready = {}
        for step, (start, stop) in enumerate(itertools.pairwise(bounds), first):
            part = Result(map_leaves(operator.itemgetter(slice(start, stop)), joined.batch))
            self._ready[Position(number, step)] = (part, job.task.indices[start:stop])
        result, rows = self._ready.pop(run.start)
        result.notices, result.cache_hits = joined.notices, joined.cache_hits
        return result, rows

    def _check(self, result: Result, task: Task, steps: int) -> None:
        """TensorFlow would cast a later batch to the first one's dtype without a word."""
        leaves = dict(leaves_with_paths(result.batch))
        size = sum([leaf.nbytes for leaf in leaves.values()]) // steps
        self._batch_bytes = max(size, self._batch_bytes * 7 // 8, 1)
        most = min(
            _JOINED_BYTES / self._batch_bytes, _JOINED_SECONDS * steps / (result.seconds or 1)
        )
        while 2 * self._span <= min(most, _MOST_JOINED, self.plan.steps / 16):
            self._span *= 2
        signature = {path: leaf.dtype for path, leaf in leaves.items()}
        if self._signature is None:
            self._signature = signature
            self.has_text = any(dtype.hasobject for dtype in signature.values())
        elif signature != self._signature:
            key = self.crew.pipeline.source.key(int(task.indices[0]))
            raise DataError(
                f"The batch that starts with sample {key!r} has {_describe(signature)}, but "
                f"earlier batches had {_describe(self._signature)}. Give all samples the same "
                "parts and dtypes, in the source or in `transform`."
            )

    def _fill_empty(self, pool: Pool, task: Task, result: Result) -> None:
        """Keras cannot take an empty batch, so repeat the view's first good sample."""
        for indices in self._candidates():
            search = Task(indices, task.seed, task.pass_number, task.random)
            search.one_by_one = search.first_good_only = True
            found = self.crew.result(pool, self.crew.submit(pool, search))
            if found.batch is not None:
                self._stand_in = int((indices if found.kept is None else found.kept)[0])
                result.batch = found.batch
                result.notices["empty batch"] = (
                    "Every sample of a batch was bad. Keras cannot take an empty batch, so "
                    f"{self.crew.pipeline.source.key(self._stand_in)!r} is repeated in its place."
                )
                return
        first = result.failures[0]
        raise DataError(
            f"None of the {counted(len(self.plan.samples), 'sample')} can be read. "
            f"For example {first.key!r}: {first.reason}"
        )

    def _candidates(self) -> Iterator[Array]:
        if self._stand_in is not None:
            yield np.array([self._stand_in])
        total = len(self.plan.samples)
        for start in range(0, total, _SEARCH_CHUNK):
            yield take(self.plan.samples, np.arange(start, min(total, start + _SEARCH_CHUNK)))


def _describe(signature: dict[Path, np.dtype[Any]]) -> str:
    return ", ".join(f"{spell_path(path)} as {dtype}" for path, dtype in signature.items())
