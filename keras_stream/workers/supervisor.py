"""Starts a pool on first use, and decides what to do when a worker dies or overstays."""

import atexit
import contextlib
import functools
import itertools
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_stream._util.machine import automatic_workers
from keras_stream._util.progress import progress_bar
from keras_stream.errors import WorkerError
from keras_stream.workers.memory import WHOLE_TASK, Banned, Handler, Workspace
from keras_stream.workers.pool import (
    DerivedHandler,
    InlinePool,
    Interrupted,
    Job,
    Pool,
    PoolClosed,
    ThreadPool,
    Watch,
)
from keras_stream.workers.process_pool import ProcessPool

_DEATHS_TO_BAN = 3
_MOST_UNTRACED_DEATHS = 10
# Less than this is scanned sooner than worker processes start.
_WORTH_WORKERS, _TASKS_WORTH_WORKERS = 16 << 20, 4

_exiting = threading.Event()
atexit.register(_exiting.set)


class Supervisor:
    """Runs tasks to their end. A task whose worker dies is redone, without the item at fault."""

    def __init__(
        self, handler: Handler, workers: int | str, processes: bool, watch: Watch | None = None
    ) -> None:
        self.size = automatic_workers() if workers == "auto" else int(workers)
        self.uses_processes = bool(self.size and processes)
        self.banned: Banned = {}
        self.variables: dict[tuple[str | type, str], object] = {}
        """What worker processes set in the user's modules and classes, after importing them."""
        self._handler, self._watch = handler, watch or Watch()
        self._pool: Pool | None = None
        self._owner = os.getpid()
        self._lock = threading.Lock()

    def pool(self, cancelled: Callable[[], bool] = lambda: False) -> Pool:
        """The running pool. A reader that `close` has `cancelled` must not start a new one."""
        with self._own_lock():
            # At exit, TensorFlow's prefetch thread may still be asking.
            if _exiting.is_set() or cancelled():
                raise PoolClosed
            if self._pool is None or self._pool.closed:
                self._pool = self._new_pool()
            return self._pool

    def _new_pool(self) -> Pool:
        if self.uses_processes:
            return ProcessPool(self._handler, self.size, self._watch, self.banned, self.variables)
        if self.size:
            return ThreadPool(self._handler, self.size, self._watch, self.banned)
        return InlinePool(self._handler)

    def close(self) -> None:
        with self._own_lock():
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _own_lock(self) -> threading.Lock:
        if self._owner != os.getpid():  # Threads and locks do not survive a fork.
            self._owner, self._lock, self._pool = os.getpid(), threading.Lock(), None
        return self._lock

    def result(self, pool: Pool, job: Job) -> Any:
        deaths: Counter[int] = Counter()
        while True:
            try:
                return pool.result(job)
            except Interrupted as stop:
                deaths[stop.item] += 1
                self._judge(job, stop, deaths[stop.item])
                job = pool.submit(Job(job.task, after_crash=True, derived=job.derived))

    def map(
        self, tasks: Iterable[Any], pool: Pool | None = None, derived: DerivedHandler | None = None
    ) -> Iterator[Any]:
        """Yield the result of each task, with a few more under way."""
        pool = pool or self.pool()
        jobs: deque[Job] = deque()
        for task in tasks:
            jobs.append(pool.submit(Job(task, derived=derived)))
            if len(jobs) > 2 * self.size:
                yield self.result(pool, jobs.popleft())
        while jobs:
            yield self.result(pool, jobs.popleft())

    def _judge(self, job: Job, stop: Interrupted, deaths: int) -> None:
        if stop.item == WHOLE_TASK:
            if deaths == _MOST_UNTRACED_DEATHS:
                raise WorkerError(
                    f"Workers died {deaths} times ({stop}) on {job.task!r:.300}. If memory ran "
                    "out, use smaller batches or fewer workers."
                ) from None
        elif stop.timed_out:
            self.banned[stop.item] = (str(stop), "TimeoutError")
        elif deaths == _DEATHS_TO_BAN:
            reason = f"it killed {deaths} workers in a row ({stop})."
            self.banned[stop.item] = (reason, "RuntimeError")


def _call(function: Callable[[Any], Any], item: Any, workspace: Workspace) -> Any:
    return function(item)


def _short_lived(
    function: Callable[[Any], Any], workers: int | str, processes: bool
) -> contextlib.closing[Supervisor]:
    return contextlib.closing(Supervisor(functools.partial(_call, function), workers, processes))


def map_in_parallel(
    function: Callable[[Any], Any], tasks: Iterable[Any], workers: int | str, processes: bool
) -> Iterator[Any]:
    """`map` on short-lived workers, or in this process if there are only a few tasks."""
    tasks = iter(tasks)
    first = list(itertools.islice(tasks, _TASKS_WORTH_WORKERS))
    count = workers if len(first) == _TASKS_WORTH_WORKERS else 0
    with _short_lived(function, count, processes) as pool:
        yield from pool.map(itertools.chain(first, tasks))


def index_in_parallel(
    function: Callable[[Any], Any],
    files: Sequence[Any],
    sizes: Sequence[int],
    workers: int | str = "auto",
    processes: bool = True,
    verbose: bool = True,
) -> list[Any]:
    """A `ParallelMap` on short-lived workers, with a progress bar."""
    count = min(automatic_workers() if workers == "auto" else int(workers), len(files))
    if count == 1 or sum(sizes) <= _WORTH_WORKERS:
        count = 0
    with (
        _short_lived(function, count, processes) as pool,
        progress_bar("Indexing", "B", sum(sizes), verbose) as bar,
    ):
        results = []
        for size, result in zip(sizes, pool.map(files), strict=True):
            results.append(result)
            bar.update(size)
    return results
