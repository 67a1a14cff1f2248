"""One function over many items, on short-lived workers, with a progress bar."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_stream.engine.cores import automatic_workers
from keras_stream.engine.pool import InlinePool, Interrupted, Job, Pool, Watch
from keras_stream.engine.process_pool import ProcessPool
from keras_stream.engine.thread_pool import ThreadPool
from keras_stream.engine.workspace import Workspace
from keras_stream.errors import WorkerError
from keras_stream.progress import progress_bar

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


def _patiently(pool: Pool, job: Job) -> Any:
    for _ in range(_ATTEMPTS):
        try:
            return pool.result(job)
        except Interrupted as interruption:
            cause, job = str(interruption), pool.submit(job.task)
    raise WorkerError(f"Workers died {_ATTEMPTS} times ({cause}) on {job.task!r:.300}.")


def _call(function: Callable[[Any], Any], item: Any, workspace: Workspace) -> Any:
    return function(item)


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
        handler = functools.partial(_call, function)
        pool = self._kind(handler, workers, Watch()) if workers > 1 else InlinePool(handler)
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
