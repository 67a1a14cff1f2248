"""What the three ways to run tasks (processes, threads, the calling thread) have in common."""

import abc
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from keras_stream.engine.workspace import IDLE, Marker, Workspace, private_workspace, run_here

Handler: TypeAlias = Callable[[Any, Workspace], Any]

POLL_SECONDS = 0.1
STUCK_SECONDS = 60.0


class Interrupted(Exception):
    """A task's worker died, or was stopped for taking too long, while reading `sample`."""

    def __init__(self, sample: int, cause: str, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.sample = sample
        self.timed_out = timed_out


class PoolClosed(Exception):
    """Another thread closed the pool."""


class Job:
    """A task and, once it is done, its outcome."""

    __slots__ = ("done", "error", "task", "value")

    def __init__(self, task: Any) -> None:
        self.task = task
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
    """Notices a read that does not end. `on_stuck` gets the sample and the seconds so far."""

    def __init__(
        self, timeout: float | None = None, on_stuck: Callable[[int, float], None] | None = None
    ) -> None:
        self._timeout = timeout
        self._on_stuck = on_stuck

    def overdue(self, marker: Marker) -> Interrupted | None:
        on_network, (sample, since) = marker.on_network, marker.get()
        if sample == IDLE:
            return None
        seconds = time.monotonic() - since
        # Requests have time-outs and retries of their own.
        if self._timeout is not None and seconds > self._timeout and not on_network:
            cause = f"reading it took longer than `timeout={self._timeout}` seconds."
            return Interrupted(sample, cause, timed_out=True)
        if self._on_stuck is not None and seconds > STUCK_SECONDS:
            self._on_stuck(sample, seconds)
        return None


class Pool(abc.ABC):
    """Runs `handler(task, workspace)` for each task. Any thread may call these methods."""

    closed = False

    @abc.abstractmethod
    def submit(self, task: Any) -> Job: ...

    @abc.abstractmethod
    def result(self, job: Job) -> Any:
        """Wait for the job and return its value, or raise its error. Call it once per job."""

    def close(self) -> None:
        self.closed = True


class InlinePool(Pool):
    """Runs each task in the thread that asks for its result."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._workspace = private_workspace()
        self._lock = threading.RLock()

    def submit(self, task: Any) -> Job:
        return Job(task)

    def result(self, job: Job) -> Any:
        with self._lock:
            return run_here(self._handler, job.task, self._workspace)
