"""Draws samples as a labelled grid. It needs no Keras, so the command line shares it."""

import contextlib
import itertools

from keras_stream._util.checks import check_integer
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.loader import Loader
from keras_stream.preview.cells import Cell, make_cell
from keras_stream.preview.sheet import Preview, lay_out

DEFAULT_COUNT, DEFAULT_SIZE = 12, 160
_MOST_PIXELS = 1 << 26


def draw(
    loader: Loader,
    samples: Array | None = None,
    count: int = DEFAULT_COUNT,
    columns: int | None = None,
    size: int = DEFAULT_SIZE,
) -> Preview:
    """Draw `count` of `samples`, or of those that come next. A skipped one shows its reason."""
    count, size = check_integer("count", count, 1), check_integer("size", size, 32)
    if columns is not None:
        columns = check_integer("columns", columns, 1, "None")
    if min(count, len(loader.source)) * size * size > _MOST_PIXELS:
        raise ArgumentError(
            f"A preview holds at most {_MOST_PIXELS:,} pixels. "
            f"Received: count={count}, size={size}.",
            Fix("count", "", "with a lower number"),
        )
    cells = []
    with contextlib.closing(loader.read_here(samples)) as outcomes:
        for _, key, sample, roles, failure in itertools.islice(outcomes, count):
            if failure is not None:
                cells.append(Cell([], failure.reason, key, failed=True))
            elif sample is not None:
                cells.append(make_cell(sample, key, loader.class_names, roles, size))
    if not cells:
        raise ArgumentError("There is nothing to preview: the sequence has no batches.")
    return lay_out(cells, columns, size, loader.class_names)
