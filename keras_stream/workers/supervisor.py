"""One function over many items, on short-lived workers, with a progress bar."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_stream._util import network_waits
from keras_stream._util.machine import automatic_workers
from keras_stream._util.progress import progress_bar
from keras_stream.errors import WorkerError, sample_error
from keras_stream.workers.memory import IDLE, Workspace
from keras_stream.workers.pool import InlinePool, Interrupted, Job, Pool, ThreadPool, Watch
from keras_stream.workers.process_pool import ProcessPool

_ATTEMPTS = 3


def in_order(pool: Pool, tasks: Iterable[Any], window: int) -> Iterator[Any]:
    """Yield the result of each task, with up to `window` more under way."""
    jobs: deque[Job] = deque()
    for task in tasks:
        jobs.append(pool.submit(task))
        if len(jobs) > window:
            yield _patiently(pool, jobs.popleft())
    while jobs:
        yield _patiently(pool, jobs.popleft())


class _TimedTask(NamedTuple):
    item: Any
    late: dict[int, str]


@dataclasses.dataclass
class Timer:
    """Lets a task that reads many samples have a time limit for each one."""

    workspace: Workspace | None = None
    late: dict[int, str] = dataclasses.field(default_factory=dict)
    """The samples that ran out of time in earlier attempts at this task, with the message."""

    @contextlib.contextmanager
    def reading(self, index: int) -> Iterator[None]:
        if index in self.late:
            raise sample_error(self.late[index], "TimeoutError")
        self.mark(index)
        try:
            yield
        finally:
            self.mark(IDLE)

    def mark(self, index: int) -> None:
        if self.workspace is not None:
            self.workspace.mark(index)


def _patiently(pool: Pool, job: Job) -> Any:
    deaths = 0
    while True:
        try:
            return pool.result(job)
        except Interrupted as interruption:
            task = job.task
            if isinstance(task, _TimedTask) and interruption.timed_out:
                task = _TimedTask(task.item, {**task.late, interruption.sample: str(interruption)})
            elif (deaths := deaths + 1) == _ATTEMPTS:
                raise WorkerError(
                    f"Workers died {deaths} times ({interruption}) on {task!r:.300}."
                ) from None
            job = pool.submit(task)


def _call(function: Callable[[Any], Any], item: Any, workspace: Workspace) -> Any:
    return function(item)


def _call_timed(function: Callable[[Any, Timer], Any], task: Any, workspace: Workspace) -> Any:
    if not isinstance(task, _TimedTask):
        return function(task, Timer())
    network_waits.listener.set(workspace.marker.set_on_network)
    timer = Timer(workspace, task.late)
    timer.mark(IDLE)
    return function(task.item, timer)


class Parallel:
    """A `ParallelMap` with the user's choice of workers."""

    def __init__(
        self, workers: int | str = "auto", use_multiprocessing: bool = True, verbose: bool = True
    ) -> None:
        self._workers = automatic_workers() if workers == "auto" else int(workers)
        self._kind = ProcessPool if use_multiprocessing else ThreadPool
        self._verbose = verbose

    def __call__(
        self,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        description: str,
        sizes: Sequence[int] | None = None,
        worthwhile: bool = True,
    ) -> list[Any]:
        workers = min(self._workers, len(items)) if worthwhile else 0
        return self._run(functools.partial(_call, function), items, description, sizes, workers)

    def timed(
        self,
        function: Callable[[Any, Timer], Any],
        items: Sequence[Any],
        description: str,
        timeout: float | None,
    ) -> list[Any]:
        """A task whose sample takes longer than `timeout` starts again, and that sample fails."""
        tasks = items if timeout is None else [_TimedTask(item, {}) for item in items]
        handler, workers = functools.partial(_call_timed, function), min(self._workers, len(items))
        return self._run(handler, tasks, description, None, workers, timeout)

    def _run(
        self,
        handler: Callable[[Any, Workspace], Any],
        items: Sequence[Any],
        description: str,
        sizes: Sequence[int] | None,
        workers: int,
        timeout: float | None = None,
    ) -> list[Any]:
        apart = workers > 1 or timeout is not None  # Only a worker can be stopped.
        pool = self._kind(handler, workers, Watch(timeout)) if apart else InlinePool(handler)
        steps, unit = (sizes, "B") if sizes is not None else ([1] * len(items), "tasks")
        results = []
        try:
            with progress_bar(description, unit, sum(steps), self._verbose) as bar:
                for step, result in zip(steps, in_order(pool, items, 2 * workers), strict=True):
                    results.append(result)
                    bar.update(step)
        finally:
            pool.close()
        return results
