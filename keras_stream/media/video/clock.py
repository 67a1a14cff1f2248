"""Makes one steady clock of time stamps that restart or jump, as those of joined recordings do."""

import itertools

import numpy as np

from keras_stream._util.trees import Array

# FFmpeg draws the same lines between an uneven clock and a new one.
_JITTER_SECONDS = 0.1
_JUMP_SECONDS = 10


def restarts(stamps: Array, keys: Array, tick: float) -> Array:
    """The key frames that are shown before the packet that is stored ahead of them."""
    keys = keys[keys > 0]
    return np.asarray(keys[stamps[keys - 1] - stamps[keys] > _JITTER_SECONDS / tick])


def jumps(decoded_at: Array, tick: float) -> Array:
    """The packets at which a broadcast's clock, which may be set anew, goes back or leaps."""
    steps = np.diff(decoded_at) * tick
    usual = np.median(steps) if len(steps) else 0
    return np.flatnonzero((steps < -_JITTER_SECONDS) | (steps > usual + _JUMP_SECONDS)) + 1


def end_to_end(stamps: Array, breaks: Array, usual_step: float) -> Array:
    """The stamps, with each part beginning one of its forerunner's frames after that one's last."""
    parts = np.split(stamps.copy(), breaks)
    for before, part in itertools.pairwise(parts):
        step = np.median(np.diff(np.sort(before))) if len(before) > 1 else usual_step
        part += before.max() + max(1, round(step)) - part.min()
    return np.concatenate(parts)
