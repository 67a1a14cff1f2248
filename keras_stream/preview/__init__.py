"""Reads samples in the calling process, outside any pass, and draws them."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from keras_stream._util.checks import check_integer
from keras_stream.data.images.masks import MaskReader
from keras_stream.data.images.pairs import SegmentationSource
from keras_stream.errors import ArgumentError
from keras_stream.loader.pipeline import Pipeline
from keras_stream.order.samplers import Task
from keras_stream.preview.cells import Cell, make_cell
from keras_stream.preview.sheet import Preview, lay_out
from keras_stream.source import Reading, Source

DEFAULT_COUNT, DEFAULT_SIZE = 12, 160
_MOST_PIXELS = 1 << 26


def _has_masks(source: Source) -> bool:
    readers = getattr(source, "readers", {}).values()
    return isinstance(source, SegmentationSource) or any(isinstance(r, MaskReader) for r in readers)


def _cells(pipeline: Pipeline, tasks: Iterable[Task], side: int) -> Iterator[Cell]:
    source = pipeline.source
    for task in tasks:
        for position, index in enumerate(task.indices.tolist()):
            reading = Reading(task.seed, task.pass_number, task.random)
            reading.repeat = 0 if task.repeats is None else int(task.repeats[position])
            try:
                sample = pipeline.sample(index, reading)
            except Exception as error:
                failure = pipeline.failure(index, error)
                yield Cell([], failure.reason, failure.key, failed=True)
            else:
                key = source.key(index)
                yield make_cell(sample, key, source.class_names, _has_masks(source), side)


def draw_samples(
    pipeline: Pipeline, tasks: Iterable[Task], count: int, columns: int | None, size: int
) -> Preview:
    """Draw the first `count` samples of `tasks`. One that may be skipped shows its reason."""
    count, size = check_integer("count", count, 1), check_integer("size", size, 32)
    if columns is not None:
        columns = check_integer("columns", columns, 1, "None")
    if min(count, len(pipeline.source)) * size * size > _MOST_PIXELS:
        raise ArgumentError(
            f"A preview holds at most {_MOST_PIXELS:,} pixels. Lower `count` or `size`. "
            f"Received: count={count}, size={size}."
        )
    uncached = dataclasses.replace(pipeline, cache=None)  # Looking should write nothing.
    cells = list(itertools.islice(_cells(uncached, tasks, size), count))
    if not cells:
        raise ArgumentError("There is nothing to preview: the sequence has no batches.")
    return lay_out(cells, columns, size, pipeline.source.class_names)
