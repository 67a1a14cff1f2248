"""The main loop of a worker process."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from typing import Any

from keras_stream.engine.channel import Channel
from keras_stream.engine.segments import Segment
from keras_stream.engine.shipping import FRAMEWORKS
from keras_stream.engine.workspace import IDLE, WHOLE_TASK, Marker, Workspace
from keras_stream.errors import KerasStreamError, WorkerError


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent alone.
    if sys.platform == "win32":
        connection = socket.fromshare(bytes.fromhex(sys.stdin.readline()))
    else:
        connection = socket.socket(fileno=int(sys.argv[1]))
        connection.set_inheritable(False)
    connection.setblocking(True)
    _die_with_parent()
    try:
        _serve(Channel(connection))
    except EOFError:
        os._exit(0)


def _die_with_parent() -> None:
    """Standard input is a pipe that only the parent holds open, and never writes to."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux" and not os.environ.get("KERAS_STREAM_PORTABLE"):
        import fcntl

        # The kernel sends SIGIO when the pipe closes, which ends even code that holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _messages(channel: Channel) -> Iterator[tuple[Any, list[Segment]]]:
    while True:
        waiting = deque(channel.receive())
        while waiting:
            yield waiting.popleft()


def _serve(channel: Channel) -> None:
    messages = _messages(channel)
    shipped, (marker, *shared) = next(messages)
    try:
        handler = shipped.unpack({part.handle.number: part.as_array() for part in shared})
    except Exception:
        channel.send(("broken", traceback.format_exc()))
        return
    del shipped
    channel.send(("ready", sorted(FRAMEWORKS & sys.modules.keys())))
    workspace = Workspace(Segment.shared, Marker(marker.memory), isolated=True)
    lent: dict[int, Segment] = {}
    announced: set[int] = set()
    for (task, returned), _ in messages:
        workspace.returned.extend(lent.pop(number) for number in returned)
        workspace.mark(WHOLE_TASK)
        packed, segments = workspace.pack(_attempt(handler, task, workspace))
        workspace.mark(IDLE)
        lent.update((segment.handle.number, segment) for segment in segments)
        new = [segment for segment in segments if segment.handle.number not in announced]
        channel.send(("done", (packed, workspace.dropped)), new)
        announced.difference_update(workspace.dropped)
        workspace.dropped = []
        for segment in new:
            announced.add(segment.handle.number)
            segment.close_descriptor()


def _attempt(handler: Any, task: Any, workspace: Workspace) -> tuple[Any, Exception | None]:
    try:
        return handler(task, workspace), None
    except KerasStreamError as error:
        return None, error
    except Exception:
        return None, WorkerError(f"A worker failed:\n{traceback.format_exc()}")
