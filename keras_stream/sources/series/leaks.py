"""Finds targets that are a copy of an input, so that a window would hold its own answer."""

import numpy as np

from keras_stream._util.trees import Array, leaves, spread
from keras_stream.sources.series.readers import RowReader

_FIRST_ROWS, _SPREAD_ROWS = 16, 1024
_MOST_VALUES = 1 << 22
_WIDEST_OF_FEATURES = 1024
"""Wider rows are pictures or the like, in which single values may agree by chance."""


def are_among_inputs(inputs: RowReader, targets: RowReader) -> bool:
    """True if a number of the targets varies, and equals one of the inputs in the same rows."""
    bad = np.union1d(inputs.bad_rows, targets.bad_rows)
    first = np.setdiff1d(np.arange(min(len(inputs), _FIRST_ROWS)), bad)
    # Neighbouring rows are cheap to read, and rule most targets out.
    if first.size and not _copied(_numbers(inputs, first), _numbers(targets, first)).any():
        return False
    width = max(sum(map(np.size, leaves(rows.some_row()))) for rows in (inputs, targets))
    count = min(_SPREAD_ROWS, max(_FIRST_ROWS, _MOST_VALUES // max(1, width)))
    rows = np.setdiff1d(spread(len(inputs), count), bad)
    if not rows.size:
        return False
    answers = _numbers(targets, rows)
    is_copy = _copied(_numbers(inputs, rows), answers[(answers != answers[:, :1]).any(axis=1)])
    if width > _WIDEST_OF_FEATURES:
        return bool(is_copy.size and is_copy.all())
    return bool(is_copy.any())


def _numbers(reader: RowReader, rows: Array) -> Array:
    """For each number of a row, its values in these rows. As float32, a cast copy is equal."""
    parts = [part for part in leaves(reader.read(rows)) if not part.dtype.hasobject]
    with np.errstate(over="ignore"):
        flat = [part.real.reshape(len(rows), -1).T.astype(np.float32) for part in parts]
    return np.concatenate([np.zeros((0, len(rows)), np.float32), *flat])


def _copied(inputs: Array, targets: Array) -> Array:
    known = {values.tobytes() for values in inputs}
    return np.array([values.tobytes() in known for values in targets], bool)
