"""Draws samples as a labelled grid. It needs no Keras, so the command line shares it."""

import contextlib
import itertools

import numpy as np

from keras_stream._util.checks import check_integer
from keras_stream._util.trees import Array
from keras_stream.class_names import class_names_by_path, class_path
from keras_stream.errors import BAD_FILE, ArgumentError, Fix
from keras_stream.loader.parent.loader import Loader
from keras_stream.parts import Part, Y
from keras_stream.preview.cells import Cell, make_cell
from keras_stream.preview.overviews import is_huge, overview
from keras_stream.preview.sheet import Preview, lay_out

__all__ = ["DEFAULT_COUNT", "DEFAULT_SIZE", "Preview", "draw"]

DEFAULT_COUNT = 12
DEFAULT_SIZE = 160
_MOST_PIXELS = 1 << 26


def draw(
    loader: Loader,
    samples: Array | None = None,
    count: int = DEFAULT_COUNT,
    columns: int | None = None,
    size: int = DEFAULT_SIZE,
) -> Preview:
    """Draw `count` of `samples`, or of those that come next. A skipped one shows its reason."""
    count = check_integer("count", count, 1)
    size = check_integer("size", size, 32)
    if columns is not None:
        columns = check_integer("columns", columns, 1, "None")
    if min(count, len(loader.source)) * size * size > _MOST_PIXELS:
        raise ArgumentError(
            f"A preview holds at most {_MOST_PIXELS:,} pixels. "
            f"Received: count={count}, size={size}.",
            Fix("count", "", "with a lower number"),
        )
    names = class_names_by_path(loader.source)
    cells = _with_overviews(loader, samples, count, size) or _read(loader, samples, count, size)
    if not cells:
        raise ArgumentError("There is nothing to preview: the sequence has no batches.")
    void = loader.source.parts.get(Y, Part()).void
    return lay_out(cells, columns, size, names.get(class_path(loader.source)), void)


def _read(loader: Loader, samples: Array | None, count: int, side: int) -> list[Cell]:
    source, cells = loader.source, []
    names, void = class_names_by_path(source), source.parts.get(Y, Part()).void
    steps = (step for own in loader.pipeline.all() for step in own.steps(loader.random))
    keeps_spacing = not any(step.resizes for step in steps)
    with contextlib.closing(loader.read_here(samples)) as outcomes:
        for number, key, sample, roles, failure in itertools.islice(outcomes, count):
            if failure is not None:
                cells.append(Cell([], failure.reason, key, failed=True))
            elif sample is not None:
                spacing = source.voxel_spacing(number) if keeps_spacing else None
                cells.append(make_cell(sample, key, names, roles, side, spacing, void))
    return cells


def _with_overviews(loader: Loader, samples: Array | None, count: int, side: int) -> list[Cell]:
    """The cells, if any of the samples is a scene that is too large to be loaded."""
    if not loader.source.scene_axes:
        return []
    numbers = (number for plan in loader.plans_for(samples) for number in plan.indices.tolist())
    shown = list(itertools.islice(numbers, count))
    with loader.reading_here() as pipeline:
        source = pipeline.source
        huge = {number for number in shown if is_huge(source, number)}
        overviews = {}
        for number in huge:
            try:
                overviews[number] = overview(source, number, class_names_by_path(source), side)
            except BAD_FILE as error:
                reason = pipeline.failure(number, error).reason
                overviews[number] = Cell([], reason, source.key(number), failed=True)
    if not huge:
        return []
    cells = []
    for number in shown:
        if number in huge:
            cells.append(overviews[number])
        else:
            cells += _read(loader, np.array([number]), 1, side)
    return cells
