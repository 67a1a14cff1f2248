"""What all pools have in common, and the two that run tasks in this process."""

import abc
import functools
import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from keras_stream.errors import WorkerError
from keras_stream.workers.memory import (
    IDLE,
    Banned,
    Handler,
    Marker,
    Workspace,
    lend,
    private_workspace,
)

POLL_SECONDS = 0.1
STUCK_SECONDS = 60.0
_handler_numbers = itertools.count(1)


class Interrupted(Exception):
    """A task's worker died, or was stopped for taking too long, while reading `item`."""

    def __init__(self, item: int, cause: str, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.item = item
        self.timed_out = timed_out


class PoolClosed(WorkerError):
    """Another thread closed the pool."""

    def __init__(self) -> None:
        super().__init__("The sequence was closed in the middle of this pass.")


class DerivedHandler:
    """Another handler for the same workers. A worker process derives it from the pool's own."""

    def __init__(self, handler: Handler, derive: Callable[[Any], Handler]) -> None:
        self.handler, self.derive, self.number = handler, derive, next(_handler_numbers)


class Job:
    """A task and, once it is done, its outcome."""

    __slots__ = ("after_crash", "derived", "done", "error", "task", "value")

    def __init__(
        self, task: Any, after_crash: bool = False, derived: DerivedHandler | None = None
    ) -> None:
        self.task, self.derived = task, derived
        self.after_crash = after_crash
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None

    def settle(self, value: Any, error: BaseException | None = None) -> None:
        self.value, self.error, self.done = value, error, True

    def outcome(self) -> Any:
        value, error, self.value, self.error = self.value, self.error, None, None
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # A cycle through the traceback would keep the workers alive.


class Watch:
    """Notices a read that does not end. `on_stuck` gets the item and the seconds so far."""

    def __init__(
        self, timeout: float | None = None, on_stuck: Callable[[int, float], None] | None = None
    ) -> None:
        self._timeout = timeout
        self._on_stuck = on_stuck

    def overdue(self, marker: Marker) -> Interrupted | None:
        on_network, (item, since) = marker.on_network, marker.get()
        if item == IDLE:
            return None
        seconds = time.monotonic() - since
        # Requests have time-outs and retries of their own.
        if self._timeout is not None and seconds > self._timeout and not on_network:
            cause = f"reading it took longer than `timeout={self._timeout}` seconds."
            return Interrupted(item, cause, timed_out=True)
        if self._on_stuck is not None and seconds > STUCK_SECONDS:
            self._on_stuck(item, seconds)
        return None


class Pool(abc.ABC):
    """Runs `handler(task, workspace)` for each task. Any thread may call these methods."""

    closed = False

    @abc.abstractmethod
    def submit(self, job: Job) -> Job: ...

    @abc.abstractmethod
    def result(self, job: Job) -> Any:
        """Wait for the job and return its value, or raise its error. Call it once per job."""

    def close(self) -> None:
        self.closed = True


def _run_here(handler: Handler, job: Job, workspace: Workspace) -> Any:
    """Run a task in this process, with the same buffers and results as on a worker process."""
    value = None
    try:
        handler = job.derived.handler if job.derived else handler
        value = workspace.run(handler, job.task, job.after_crash)
    finally:
        packed, segments = workspace.pack(value)
        workspace.mark(IDLE)
        workspace.dropped.clear()
    give_back = workspace.returned.append
    return packed.unpack({part.handle.number: lend(part, give_back) for part in segments})


class InlinePool(Pool):
    """Runs each task in the thread that asks for its result."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._workspace = private_workspace({})
        self._lock = threading.RLock()

    def submit(self, job: Job) -> Job:
        return job

    def result(self, job: Job) -> Any:
        with self._lock:
            return _run_here(self._handler, job, self._workspace)


_JOIN_SECONDS = 2.0


class _Worker(threading.Thread):
    """A thread that runs jobs. It is a daemon, so that a stuck read does not block exit."""

    def __init__(
        self,
        handler: Handler,
        jobs: queue.SimpleQueue[Job | None],
        settled: threading.Condition,
        banned: Banned,
    ) -> None:
        super().__init__(name="keras_stream worker", daemon=True)
        self.workspace = private_workspace(banned)
        self.job: Job | None = None
        self.dismissed = False
        self._handler = handler
        self._jobs = jobs
        self._settled = settled
        self.start()

    def run(self) -> None:
        while not self.dismissed and self._run_next():
            pass

    def _run_next(self) -> bool:
        job = self.job = self._jobs.get()
        if job is None or self.dismissed:
            return False
        value, error = None, None
        try:
            value = _run_here(self._handler, job, self.workspace)
        except BaseException as raised:
            error = raised
        with self._settled:
            self.job = None
            if not self.dismissed:
                job.settle(value, error)
            self._settled.notify_all()
        return True


def _dismiss(workers: list[_Worker], jobs: queue.SimpleQueue[Job | None]) -> None:
    for worker in workers:
        worker.dismissed = True
    for _ in workers:
        jobs.put(None)


class ThreadPool(Pool):
    """Workers as threads of this process."""

    def __init__(self, handler: Handler, size: int, watch: Watch, banned: Banned) -> None:
        self._watch = watch
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._settled = threading.Condition()
        self._new_worker = functools.partial(_Worker, handler, self._jobs, self._settled, banned)
        self._workers = [self._new_worker() for _ in range(size)]
        self._dismiss = weakref.finalize(self, _dismiss, self._workers, self._jobs)

    def submit(self, job: Job) -> Job:
        self._jobs.put(job)
        return job

    def result(self, job: Job) -> Any:
        with self._settled:
            while not job.done:
                if self.closed:
                    raise PoolClosed
                self._settled.wait(POLL_SECONDS)
                self._replace_overdue()
        return job.outcome()

    def close(self) -> None:
        super().close()
        self._dismiss()
        deadline = time.monotonic() + _JOIN_SECONDS
        for worker in self._workers:
            worker.join(max(0.0, deadline - time.monotonic()))

    def _replace_overdue(self) -> None:
        for place, worker in enumerate(self._workers):
            interruption = self._watch.overdue(worker.workspace.marker)
            if interruption is not None and worker.job is not None and not self.closed:
                worker.dismissed = True  # A thread cannot be killed; it is left behind.
                worker.job.settle(None, interruption)
                self._workers[place] = self._new_worker()
