"""Lets storage tell the engine that it waits for the network, which is no sample's fault."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

listener: ContextVar[Callable[[bool], None] | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def waiting_for_network() -> Iterator[None]:
    tell = listener.get() or (lambda waiting: None)
    token = listener.set(None)  # A wait inside this one must not end it.
    tell(True)
    try:
        yield
    finally:
        tell(False)
        listener.reset(token)
