"""The main loop of a worker process."""

import functools
import itertools
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from keras_stream._util.holds import leave_to_parent
from keras_stream.errors import KerasStreamError, WorkerError
from keras_stream.workers.channel import Assignment, Channel
from keras_stream.workers.memory import IDLE, WHOLE_TASK, Handler, Marker, Segment, Workspace
from keras_stream.workers.shipping import FRAMEWORKS


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent alone.
    if sys.platform == "win32":
        connection = socket.fromshare(bytes.fromhex(sys.stdin.readline()))
    else:
        connection = socket.socket(fileno=int(sys.argv[1]))
        connection.set_inheritable(False)
    connection.setblocking(True)
    if sys.platform != "win32":  # `select` needs a low descriptor, and the parent's may be high.
        with connection:
            connection = connection.dup()
    _die_with_parent()
    try:
        leave_to_parent()
        _serve(Channel(connection))
    except EOFError:
        os._exit(0)


def _die_with_parent() -> None:
    """Exit when standard input closes. Only the parent holds that pipe, and it never writes."""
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


class _Inbox:
    """The messages that have arrived, in order."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: deque[tuple[Any, list[Segment]]] = deque()

    def take(self) -> tuple[Any, list[Segment]]:
        while not self._waiting:
            self._waiting.extend(self._channel.receive())
        return self._waiting.popleft()

    def upcoming_tasks(self, count: int, handler: int) -> list[Any]:
        """Those of the next few tasks that are for this handler."""
        if select.select([self._channel.socket], [], [], 0)[0]:
            self._waiting.extend(self._channel.receive())
        upcoming = (Assignment(*message) for message, _ in itertools.islice(self._waiting, count))
        return [assignment.task for assignment in upcoming if assignment.handler == handler]


def _serve(channel: Channel) -> None:
    inbox = _Inbox(channel)
    shipped, (marker, *shared) = inbox.take()
    arrays = {part.handle.number: part.as_array() for part in shared}
    handlers = {0: _loaded(channel, functools.partial(shipped.unpack, arrays))}
    del shipped
    workspace = Workspace(Segment.shared, Marker(marker.as_array()), isolated=True)
    lent: dict[int, Segment] = {}
    announced: set[int] = set()
    while True:
        assignment = Assignment(*inbox.take()[0])
        if assignment.forgets_handlers:
            handlers = {0: handlers[0]}
        if assignment.recipe:
            derive = functools.partial(_derived, handlers[0], *assignment.recipe)
            handlers[assignment.handler] = _loaded(channel, derive)
        handler = handlers[assignment.handler]
        workspace.banned.update(assignment.bans)
        workspace.returned.extend(lent.pop(number) for number in assignment.returned)
        workspace.mark(WHOLE_TASK)
        if getattr(handler, "anticipates", False):
            for task in [assignment.task, *inbox.upcoming_tasks(1, assignment.handler)]:
                handler.anticipate(task)
        packed, segments = workspace.pack(_attempt(handler, assignment, workspace))
        workspace.mark(IDLE)
        lent.update((segment.handle.number, segment) for segment in segments)
        new = [segment for segment in segments if segment.handle.number not in announced]
        channel.send(("done", (packed, workspace.dropped)), new)
        announced.difference_update(workspace.dropped)
        workspace.dropped = []
        for segment in new:
            announced.add(segment.handle.number)
            segment.close_descriptor()


def _loaded(channel: Channel, load: Callable[[], Handler]) -> Any:
    """Load a handler, and tell the parent how that went."""
    try:
        handler = load()
    except Exception:
        channel.send(("broken", traceback.format_exc()))
        raise EOFError from None
    channel.send(("ready", sorted(FRAMEWORKS & sys.modules.keys())))
    return handler


def _derived(handler: Handler, pickled: bytes, buffers: list[bytearray]) -> Any:
    return pickle.loads(pickled, buffers=buffers)(handler)


def _attempt(
    handler: Handler, assignment: Assignment, workspace: Workspace
) -> tuple[Any, Exception | None]:
    try:
        return workspace.run(handler, assignment.task, assignment.after_crash), None
    except KerasStreamError as error:
        return None, error
    except Exception:
        return None, WorkerError(f"A worker failed:\n{traceback.format_exc()}")
