"""The parent's handle on one worker process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections import deque

from keras_stream.engine.channel import Channel
from keras_stream.engine.pool import Job
from keras_stream.engine.segments import Segment
from keras_stream.engine.workspace import IDLE, MARKER_BYTES, Marker, Packed

# A fresh interpreter: fork is unsafe beside TensorFlow and JAX, and spawn re-runs `__main__`.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from keras_stream.engine.worker import main; main()"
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


class WorkerProcess:
    def __init__(self, shipped: Packed, shared: list[Segment]) -> None:
        self.jobs: deque[Job] = deque()
        self.segments: dict[int, Segment] = {}
        self.returned: deque[Segment] = deque()
        marker = Segment.shared(MARKER_BYTES)
        self.marker = Marker(marker.memory)
        self.marker.set(IDLE)
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = _launch(theirs)
        ours.setblocking(False)
        self.channel = Channel(ours)
        self.channel.send(shipped, [marker, *shared])

    def assign(self, job: Job) -> None:
        returned = [self.returned.popleft().handle.number for _ in range(len(self.returned))]
        self.jobs.append(job)
        self.channel.send((job.task, returned))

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
