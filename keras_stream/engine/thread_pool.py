"""Workers as threads of this process."""

import queue
import threading
import time
import weakref
from typing import Any

from keras_stream.engine.pool import POLL_SECONDS, Handler, Job, Pool, PoolClosed, Watch
from keras_stream.engine.workspace import private_workspace, run_here

_JOIN_SECONDS = 2.0


class _Worker(threading.Thread):
    """A daemon, unlike the threads of `concurrent.futures`: a stuck read must not block exit."""

    def __init__(
        self, handler: Handler, jobs: queue.SimpleQueue[Job | None], settled: threading.Condition
    ) -> None:
        super().__init__(name="keras_stream worker", daemon=True)
        self.workspace = private_workspace()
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
            value = run_here(self._handler, job.task, self.workspace)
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
    def __init__(self, handler: Handler, size: int, watch: Watch) -> None:
        self._handler = handler
        self._watch = watch
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._settled = threading.Condition()
        self._workers = [_Worker(handler, self._jobs, self._settled) for _ in range(size)]
        self._dismiss = weakref.finalize(self, _dismiss, self._workers, self._jobs)

    def submit(self, task: Any) -> Job:
        job = Job(task)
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
                self._workers[place] = _Worker(self._handler, self._jobs, self._settled)
