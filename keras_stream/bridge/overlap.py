"""Finds training samples in a validation set."""

import bisect
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.bridge.joins import leaves_of
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.media.segments import TOLERANCE_SECONDS
from keras_stream.order.samples import as_array
from keras_stream.overlapping import Overlapping
from keras_stream.patched import Patched
from keras_stream.sources.files.recordings import RecordingSource

_KEYS_AT_ONCE = 1 << 16


class _Side(NamedTuple):
    """The samples that a view has of one source."""

    origin: int
    pipeline: Pipeline
    indices: Array


def check_apart(training: Loader, validation: Loader) -> None:
    """Refuse training samples in a validation set, unless it is plainly meant to score them."""
    trained = _sides(training)
    shared = total = 0
    example = ""
    for (origin, pipeline, indices), near in _pairs(_sides(validation), trained):
        is_shared = np.zeros(len(indices), bool)
        for other_origin, other, others in near:
            if origin == other_origin:
                is_shared |= np.isin(indices, others)
            elif isinstance(pipeline.source, Overlapping):
                is_shared |= pipeline.source.are_among(indices, other.source, others)
            else:
                is_shared |= _in_same_files(pipeline, indices, other, others)
        if is_shared.any():
            example = pipeline.source.key(int(indices[is_shared.argmax()]))
        shared += int(is_shared.sum())
        total += len(indices)
    if not shared or (shared == total and _is_on_purpose(training, trained, validation, total)):
        return
    raise ArgumentError(
        f"{shared:,} of the {total:,} validation samples are training samples too, such as "
        f"{example!r}, so the score would be too good. Take both sets from one `split`, or "
        "give both the same `validation_split`. To score training samples on purpose, pass the "
        "training set itself, or its `sample` or `subset`."
    )


def _is_on_purpose(training: Loader, trained: list[_Side], validation: Loader, count: int) -> bool:
    """True if these `count` training samples are all there are, or were picked from them.

    Any other part of them, such as one side of a split, was meant to be held out.
    """
    sizes = [len(np.unique(side.indices)) for side in trained]
    whole = {len(training.samples), sum(sizes), *sizes}
    return count >= sum(sizes) or was_picked_from(validation, whole)


def was_picked_from(loader: Loader, sizes: set[int]) -> bool:
    """True if `subset` or `sample` has taken its samples from a view of one of these sizes."""
    views = filter(None, [loader, loader.cut_from])
    return any(size in sizes for view in views for size in view.picked_from)


def _sides(loader: Loader) -> list[_Side]:
    by_origin = defaultdict(list)
    for pipeline, indices, *_ in leaves_of(loader.pipeline, as_array(loader.samples)):
        if pipeline.sides:  # Two zips may share a side, such as the styles for any pictures.
            continue
        if isinstance(patches := pipeline.source, Patched):  # What counts is their scenes.
            scenes = np.unique(patches.scenes_of(indices))
            by_origin[id(patches.origin)].append((Pipeline(patches.scenes), scenes))
        else:
            by_origin[id(origin_of(pipeline, loader))].append((pipeline, indices))
    return [
        _Side(origin, parts[0][0], np.concatenate([indices for _, indices in parts]))
        for origin, parts in by_origin.items()
    ]


def _pairs(sides: list[_Side], others: list[_Side]) -> Iterator[tuple[_Side, list[_Side]]]:
    """Each side, with those of the others that it may share samples with."""
    if len(sides) == len(others) == 1:
        yield sides[0], others
        return
    marks = [set(_marks(side)) for side in sides]
    holders: dict[object, set[int]] = {mark: set() for own in marks for mark in own}
    for number, other in enumerate(others):
        for mark in filter(holders.__contains__, _marks(other)):
            holders[mark].add(number)
    for side, own in zip(sides, marks, strict=True):
        yield side, [others[number] for number in set().union(*(holders[mark] for mark in own))]


def _marks(side: _Side) -> Iterator[object]:
    """Sides that share a sample have one of these in common."""
    yield side.origin
    if isinstance(side.pipeline.source, Overlapping):
        yield side.pipeline.source.inputs_digest()
    for chunk in _files(side.pipeline, side.indices):
        yield from set(chunk)


def origin_of(pipeline: Pipeline, loader: Loader) -> object:
    """The source that a pipeline began with. A view that decodes otherwise has a copy of it."""
    base = loader.fetcher.base
    return base.pipeline.source if base and pipeline is loader.pipeline else pipeline.source


def _in_same_files(pipeline: Pipeline, indices: Array, other: Pipeline, others: Array) -> Array:
    """True for each of the `indices` whose sample is among the `others` by its file and key."""
    if all(isinstance(own.source, RecordingSource) for own in (pipeline, other)):
        return _at_same_times(pipeline, indices, other, others)
    is_shared = np.zeros(len(indices), bool)
    files = {file for chunk in _files(pipeline, indices) for file in chunk}
    keys = {_absolute(other.source.key(index)) for index in _within(other, others, files).tolist()}
    if keys:
        is_shared[:] = [_absolute(pipeline.source.key(index)) in keys for index in indices.tolist()]
    return is_shared


def _at_same_times(pipeline: Pipeline, indices: Array, other: Pipeline, others: Array) -> Array:
    """True for each segment that shares more than a rounding error with one of the `others`."""
    times = defaultdict(list)
    for file, start, end in _segments(other, others):
        times[file].append((start, end))
    starts, ends = {}, {}
    for file, own in times.items():
        own.sort()
        starts[file] = [start for start, _ in own]
        ends[file] = list(itertools.accumulate((end for _, end in own), max))

    def is_shared(file: str, start: float, end: float) -> bool:
        margin = min(TOLERANCE_SECONDS, (end - start) / 4)
        earlier = bisect.bisect_left(starts.get(file, ()), end - margin)
        return earlier > 0 and ends[file][earlier - 1] > start + margin

    return np.fromiter(itertools.starmap(is_shared, _segments(pipeline, indices)), bool)


def _segments(pipeline: Pipeline, indices: Array) -> Iterator[tuple[str, float, float]]:
    assert isinstance(pipeline.source, RecordingSource)
    files = itertools.chain.from_iterable(_files(pipeline, indices))
    return zip(files, *pipeline.source.seconds(indices).T.tolist(), strict=True)


def _files(pipeline: Pipeline, indices: Array) -> Iterator[list[str]]:
    """The absolute paths of the files that hold these samples, a chunk at a time."""
    for start in range(0, len(indices), _KEYS_AT_ONCE):
        paths = pipeline.source.file_paths(indices[start : start + _KEYS_AT_ONCE]) or []
        absolute = {path: _absolute(path) for path in set(paths)}
        yield list(map(absolute.__getitem__, paths))


def _within(pipeline: Pipeline, indices: Array, files: set[str]) -> Array:
    """The samples that lie in one of these files."""
    if not files:
        return indices[:0]
    found = [file in files for chunk in _files(pipeline, indices) for file in chunk]
    return indices[np.flatnonzero(found)]


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)
