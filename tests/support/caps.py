"""Caps on memory and work, for input that is past a limit."""

import contextlib
import signal
import sys
import tracemalloc

import pytest


@contextlib.contextmanager
def capped(megabytes=50, cpu_seconds=20):
    """Fail if the block holds more memory than this in Python and NumPy, or hangs."""

    def stop(*_):
        pytest.fail(f"It was still running after {cpu_seconds} s of CPU time.")

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert peak < megabytes, f"It held {peak:.0f} MB."


def calls_of(action):
    """How many functions `action` calls on this thread, which measures work without a clock."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count
