"""Messages and memory segments over a private socket. End-of-file means the peer is dead."""

import errno
import os
import pickle
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_stream.errors import WorkerError
from keras_stream.workers.memory import Handle, Segment

_HEADER = struct.Struct("<Q")
_READ_BYTES = 1 << 16
_MAX_DESCRIPTORS = 250  # Linux passes at most 253 in a message.
# With these, macOS refuses what does not fit yet, even where the socket would otherwise block.
_NO_ROOM = (errno.EMSGSIZE, errno.ENOBUFS)
_ROOM_SECONDS = 0.002


Recipe = tuple[bytes, list[bytearray]]
"""The pickle, and its buffers, of a function that derives a handler from the pool's own."""


class Assignment(NamedTuple):
    """A task for a worker process, with the news since the last one. It is sent as a tuple."""

    task: Any
    handler: int
    """The number of the handler that runs it. The pool's own is 0."""
    after_crash: bool
    bans: list[tuple[int, tuple[str, str]]]
    returned: list[int]
    """The numbers of the segments that the parent no longer needs."""
    recipe: Recipe | None
    """How to make the handler, if the worker does not have it."""
    forgets_handlers: bool
    """True if the worker must first drop all its derived handlers."""


class Channel:
    """One end of a socket. If that does not block, what does not fit waits for `flush`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.outbox: deque[tuple[memoryview, Sequence[Segment]]] = deque()
        self._inbox = bytearray()
        self._descriptors: deque[int] = deque()

    def send(self, message: Any, segments: Sequence[Segment] = ()) -> None:
        body = pickle.dumps((message, [tuple(segment.handle) for segment in segments]), protocol=5)
        self.outbox.append((memoryview(_HEADER.pack(len(body)) + body), segments))
        self.flush()

    def flush(self) -> None:
        while self.outbox:
            data, segments = self.outbox[0]
            descriptors = [part.descriptor for part in segments if part.descriptor is not None]
            try:
                if descriptors:
                    sent = socket.send_fds(self.socket, [data], descriptors)
                else:
                    sent = self.socket.send(data)
            except BlockingIOError:
                return
            except ConnectionError:
                self.outbox.clear()  # The next `receive` reports the death.
                return
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
                time.sleep(_ROOM_SECONDS)  # `select` may call such a socket writable.
                if self.socket.getblocking():
                    continue
                return
            if sent == len(data):
                self.outbox.popleft()
            else:
                self.outbox[0] = (data[sent:], ())

    def receive(self) -> list[tuple[Any, list[Segment]]]:
        """Read once and return the complete messages. Raises `EOFError` if the peer is gone."""
        try:
            data = self._read()
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        self._inbox += data
        messages = []
        while len(self._inbox) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._inbox)[0]
            if len(self._inbox) < end:
                break
            message, handles = pickle.loads(self._inbox[_HEADER.size : end])
            del self._inbox[:end]
            messages.append((message, [self._attach(Handle(*handle)) for handle in handles]))
        return messages

    def close(self) -> None:
        self.socket.close()
        self.outbox.clear()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _read(self) -> bytes:
        if sys.platform == "win32":
            return self.socket.recv(_READ_BYTES)
        data, descriptors, flags, _ = socket.recv_fds(self.socket, _READ_BYTES, _MAX_DESCRIPTORS)
        self._descriptors.extend(descriptors)
        if flags & socket.MSG_CTRUNC:
            raise WorkerError(
                "This process has no file descriptors left for a batch. Raise the limit "
                "(`ulimit -n`), or lower `workers`."
            )
        return data

    def _attach(self, handle: Handle) -> Segment:
        descriptor = self._descriptors.popleft() if self._descriptors else None
        return Segment.attach(handle, descriptor)
