"""Workers as long-lived processes. The thread that waits for a result does all the talking."""

import contextlib
import gc
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from keras_stream.errors import WorkerError, warn
from keras_stream.workers.channel import Assignment, Channel, Recipe
from keras_stream.workers.memory import (
    IDLE,
    MARKER_BYTES,
    Banned,
    Handler,
    Marker,
    Packed,
    Segment,
    lend,
)
from keras_stream.workers.pool import (
    POLL_SECONDS,
    DerivedHandler,
    Interrupted,
    Job,
    Pool,
    PoolClosed,
    Watch,
)
from keras_stream.workers.shipping import Variables, WithVariables, as_message, ship

# A fresh interpreter: fork is unsafe beside TensorFlow and JAX, and spawn re-runs `__main__`.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from keras_stream.workers.worker import main; main()"
)
_ENVIRONMENT = {
    # The workers are the parallelism.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # A user's function that does import a framework must not take the accelerator.
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    # glibc would return each decoded image to the system and fault the next one in anew.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # Workers are stopped by a signal, which would lose buffered output.
    "PYTHONUNBUFFERED": "1",
}
_EXIT_SECONDS = 2.0
_MOST_HANDLERS = 32


class WorkerProcess:
    """The parent's handle on one worker process."""

    def __init__(self, shipped: Packed, shared: list[Segment]) -> None:
        self.jobs: deque[Job] = deque()
        self._bans_sent = 0
        self._handlers = {0}
        self.segments: dict[int, Segment] = {}
        self.returned: deque[Segment] = deque()
        marker = Segment.shared(MARKER_BYTES)
        self.marker = Marker(marker.as_array())
        self.marker.set(IDLE)
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = _launch(theirs)
        ours.setblocking(False)
        self.channel = Channel(ours)
        self.channel.send(shipped, [marker, *shared])

    def assign(self, job: Job, banned: Banned, recipe: Recipe | None) -> None:
        number = job.derived.number if job.derived else 0
        is_new = number not in self._handlers
        forgets = is_new and len(self._handlers) > _MOST_HANDLERS
        if forgets:
            self._handlers = {0}
        self._handlers.add(number)
        returned = [self.returned.popleft().handle.number for _ in range(len(self.returned))]
        self.jobs.append(job)
        bans = list(banned.items())[self._bans_sent :] if len(banned) > self._bans_sent else []
        self._bans_sent += len(bans)
        assignment = Assignment(
            job.task, number, job.after_crash, bans, returned, recipe if is_new else None, forgets
        )
        self.channel.send(tuple(assignment))

    def stop(self) -> None:
        self.process.kill()
        # A process inside a hung mount cannot die until the mount answers.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        self.disconnect()

    def disconnect(self) -> None:
        self.channel.close()
        self.segments.clear()
        self.returned.clear()
        if self.process.stdin is not None:
            self.process.stdin.close()

    def cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        code = self.process.returncode
        if code is None or code >= 0:
            return f"exit code {code}"
        name = {int(known): known.name for known in signal.Signals}.get(-code, f"signal {-code}")
        return f"{name}, which often means out of memory" if name == "SIGKILL" else name


def _launch(connection: socket.socket) -> "subprocess.Popen[bytes]":
    paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
    # An editable install may be found through an import hook rather than the path.
    paths.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, str(connection.fileno()), json.dumps(paths)]
    environment = {**os.environ, **_ENVIRONMENT}
    if sys.platform == "win32":
        # A virtual environment's python.exe is a launcher, and the socket is shared by process id.
        environment["__PYVENV_LAUNCHER__"] = sys.executable
        command[0] = getattr(sys, "_base_executable", sys.executable)
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            bufsize=0,
            env=environment,
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        assert process.stdin is not None
        process.stdin.write(connection.share(process.pid).hex().encode() + b"\n")
        return process
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        bufsize=0,
        env=environment,
        pass_fds=[connection.fileno()],
        process_group=0,  # Out of reach of the terminal's Ctrl-C.
    )


# A kept batch pins its whole segment, so a user who keeps more batches than this gets copies.
_MAX_KEPT_SEGMENTS = 32
# Workers that die in a row without finishing or being blamed for anything.
_MAX_FUTILE_STARTS = 10

_live_pools: "weakref.WeakSet[ProcessPool]" = weakref.WeakSet()
# Unlike epoll, poll needs no descriptor of its own; unlike select, it takes any descriptor.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def _stop_all(workers: list[WorkerProcess]) -> None:
    for worker in workers:
        worker.process.kill()
    while workers:
        workers.pop().stop()


def _abandon_pools_in_child() -> None:
    """Let go of all pools in a forked child, which must neither use nor keep the workers."""
    for pool in list(_live_pools):
        pool.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_pools_in_child)


class ProcessPool(Pool):
    """Workers as processes, each of which is replaced when it dies or overstays."""

    def __init__(
        self, handler: Handler, size: int, watch: Watch, banned: Banned, variables: Variables
    ) -> None:
        if sum(not pool.closed for pool in _live_pools) > 1:
            gc.collect()  # Models are cycles, and may be all that keeps an old pool running.
        self._banned, self._variables = banned, variables
        shipped = WithVariables(handler, variables)
        self._shipment = ship("The source or one of your functions", shipped)
        self._recipes: weakref.WeakKeyDictionary[DerivedHandler, Recipe] = (
            weakref.WeakKeyDictionary()
        )
        self._size = size
        self._watch = watch
        self._lock = threading.RLock()
        self._selector = _Selector()
        self._workers: list[WorkerProcess] = []
        self._kept: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._futile_starts = 0
        self._frameworks: list[str] = []
        self._warned = False
        self._next_check = 0.0
        self._stop = weakref.finalize(self, _stop_all, self._workers)
        _live_pools.add(self)
        with self._guard():
            for _ in range(size):
                self._start_worker()

    def submit(self, job: Job) -> Job:
        with self._guard():
            self._assign(job)
        return job

    def result(self, job: Job) -> Any:
        with self._guard():
            self._pump(0)  # Knowing who is free makes the next assignments even.
            while not job.done:
                self._pump(POLL_SECONDS)
            if job.error is None:
                job.settle(*self._unpack(*job.value))
        if self._frameworks and not self._warned:
            self._warned = True
            warn(
                f"The source or one of your functions uses {', '.join(self._frameworks)}, so each "
                "worker loads that too, which takes seconds and hundreds of MB. Use NumPy there, "
                "or move that step into the model."
            )
        return job.outcome()

    def close(self) -> None:
        self.closed = True  # A thread that waits in `result` sees this and lets go of the lock.
        with self._lock:
            self._stop()
            self._shipment = (Packed(b"", []), [])

    def abandon(self) -> None:
        self.closed = True
        self._lock = threading.RLock()
        self._stop.detach()
        for worker in self._workers:
            worker.process.returncode = 0  # Not this process's child.
            worker.disconnect()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        with self._lock:
            try:
                self._check_open()
                yield
            except BaseException:
                # Ctrl-C may have cut a message in two; only new workers are sure to be in step.
                self.close()
                raise

    def _check_open(self) -> None:
        if self.closed or not self._stop.alive:
            raise PoolClosed

    def _start_worker(self) -> None:
        try:
            worker = WorkerProcess(*self._shipment)
        except OSError as error:
            raise WorkerError(
                f"Could not start a worker process: {error}. Lower `workers`, or pass "
                "`use_multiprocessing=False` to read on threads."
            ) from error
        self._workers.append(worker)
        self._selector.register(worker.channel.socket, selectors.EVENT_READ, worker)

    def _assign(self, job: Job) -> None:
        if job.derived and job.derived not in self._recipes:  # All workers must get the same.
            derive = WithVariables(job.derived.derive, self._variables)
            self._recipes[job.derived] = as_message("One of your functions", derive)
        worker = min(self._workers, key=lambda worker: len(worker.jobs))
        worker.assign(job, self._banned, self._recipes[job.derived] if job.derived else None)

    def _pump(self, timeout: float) -> None:
        self._check_open()
        for worker in self._workers:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if worker.channel.outbox else 0)
            self._selector.modify(worker.channel.socket, events, worker)
        for key, _ in self._selector.select(timeout):
            worker = key.data
            worker.channel.flush()
            try:
                for (kind, content), segments in worker.channel.receive():
                    self._handle(worker, kind, content, segments)
            except EOFError:
                self._replace_dead(worker)
        if timeout and time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + POLL_SECONDS
            self._check_workers()

    def _check_workers(self) -> None:
        # With messages unread, the marker is about a later job than the first in the queue.
        talking = {key.data for key, _ in self._selector.select(0)}
        for worker in [worker for worker in self._workers if worker not in talking]:
            if worker.process.poll() is not None:  # Its own child may hold the socket open.
                self._replace_dead(worker)
            elif interruption := self._watch.overdue(worker.marker):
                self._replace(worker, interruption)

    def _handle(self, worker: WorkerProcess, kind: str, content: Any, new: list[Segment]) -> None:
        if kind == "broken":
            raise WorkerError(
                "A worker could not load the source or one of your functions. Make what it "
                f"imports installable, or pass `use_multiprocessing=False`.\n\n{content}"
            )
        if kind == "ready":
            self._frameworks = content
            return
        packed, dropped = content
        self._futile_starts = 0
        worker.segments.update((segment.handle.number, segment) for segment in new)
        for number in dropped:
            worker.segments.pop(number, None)
        numbers = {number for number, _, _ in packed.spans}
        roots = {
            number: lend(worker.segments[number], worker.returned.append) for number in numbers
        }
        worker.jobs.popleft().settle((packed, roots))

    def _unpack(self, packed: Packed, roots: dict[int, Any]) -> Any:
        if len(self._kept) >= _MAX_KEPT_SEGMENTS:
            return packed.unpack(roots, copy=True)
        self._kept.update((id(root), root) for root in roots.values())
        return packed.unpack(roots)

    def _replace_dead(self, worker: WorkerProcess) -> None:
        self._check_open()
        cause = worker.cause_of_death()
        item, _ = worker.marker.get()
        if item != IDLE and worker.jobs:
            self._replace(worker, Interrupted(item, cause))
            return
        self._futile_starts += 1
        if self._futile_starts >= _MAX_FUTILE_STARTS + self._size:
            raise WorkerError(
                f"{self._futile_starts} workers in a row died before reading anything, the last "
                f"with {cause}. Their output is above. Pass `workers=0` to read in this process."
            )
        self._replace(worker, None)

    def _replace(self, worker: WorkerProcess, interruption: Interrupted | None) -> None:
        self._selector.unregister(worker.channel.socket)
        self._workers.remove(worker)
        worker.stop()
        self._start_worker()
        if interruption is not None:
            worker.jobs.popleft().settle(None, interruption)
        while worker.jobs:
            self._assign(worker.jobs.popleft())
