"""For each predicted image, how the pixels of its file became those that the model saw."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree, map_leaves, map_with_paths
from keras_stream.augment._tracing import (
    check_keeps_places,
    is_opaque,
    movement_of,
    unknown_movement,
)
from keras_stream.bridge.joins import Leaf, leaves_of
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.worker.batch_steps import BatchStep
from keras_stream.loader.worker.collate import as_leaf
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.steps import Roles, Step
from keras_stream.media.boxes import Size, chained
from keras_stream.media.image.decoding import describe
from keras_stream.media.image.kernel import JpegJob
from keras_stream.media.image.reader import ImageReader
from keras_stream.media.image.together import Encoded
from keras_stream.source import ReadContext, Sample
from keras_stream.sources.boxes.instances import Placement
from keras_stream.sources.boxes.source import Detection
from keras_stream.sources.images.source import ImageSource

_TRIALS = 8
"""A function of the user's is tried on so many samples, and then on one of each new size."""


class Frame(NamedTuple):
    """One predicted image."""

    source: Detection | ImageSource
    index: int  # type: ignore[assignment]
    placement: Placement
    matrix: Array
    """Takes a place in the image that was labelled to one in the model's input."""
    size: Size
    """The height and width of that input."""


class Reading(NamedTuple):
    """How the images were read for a model."""

    pipeline: Pipeline
    is_random: bool
    batch_steps: Sequence[BatchStep]
    model_size: Sequence[int] | None
    """What the preprocessor of a KerasHub task resizes images to."""

    def frames(self, rows: Array) -> list[Frame]:
        found: dict[int, Frame] = {}
        for leaf in leaves_of(self.pipeline, rows):
            way = _Way(_chain_of(leaf, self.is_random), self)
            found |= zip(leaf.places.tolist(), map(way.frame, leaf.indices.tolist()), strict=True)
        return [found[place] for place in range(len(rows))]


_Chain = list[tuple[Pipeline, list[Step]]]


def _chain_of(leaf: Leaf, random: bool) -> _Chain:
    """The pipelines from a source outwards, each with the steps that it runs."""
    chain: _Chain = []
    for pipeline, lets_draw in reversed([(leaf.pipeline, False), *leaf.joins]):
        steps = [inner for step in pipeline.steps(random) for inner in step.steps()]
        chain.insert(0, (pipeline, steps))
        random = random and lets_draw
    return chain


class _Way:
    """What the images of one source go through."""

    def __init__(self, chain: _Chain, reading: Reading) -> None:
        source = chain[0][0].source
        if not isinstance(source, Detection | ImageSource):
            raise ArgumentError(
                "Boxes can be mapped back for a DetectionSequence, a folder or list of images, and "
                "joins of these. These predictions are about other data."
            )
        self._source, self._chain, self._model_size = source, chain, reading.model_size
        self._batch_steps = [
            step for step in reading.batch_steps if reading.is_random or not step.is_random
        ]
        steps = [step for _, own in chain for step in own]
        drawing = [it for it in steps if it.is_random and (it.moves_pixels or is_opaque(it))]
        for step in (*drawing, *(it.function for it in self._batch_steps if it.is_random)):
            raise unknown_movement(f"{step!r:.200}, which draws at random,")
        self._has_functions = bool(self._batch_steps) or any(map(is_opaque, steps))
        self._known: dict[Size, tuple[Array, Size]] = {}
        self._seen: Counter[bool] = Counter()

    def frame(self, index: int) -> Frame:
        options, placement = self._source.reader.options, self._placement(index)
        size = placement.fitting(options).result
        has_boxes = isinstance(self._source, Detection) and self._source.has_boxes(index)
        self._seen[has_boxes] += 1
        if size not in self._known or (self._has_functions and self._seen[has_boxes] <= _TRIALS):
            self._known[size] = self._through_steps(index, size)
        matrix, size = self._known[size]
        if self._model_size is not None and tuple(self._model_size) != size:
            raise ArgumentError(
                f"The model's preprocessor resizes the {size[0]} x {size[1]} images once more, so "
                "its boxes cannot be mapped back.",
                Fix("image_size", str(tuple(self._model_size)), "to the sequence"),
            )
        return Frame(
            self._source, index, placement, chained(placement.matrix(options), matrix), size
        )

    def _placement(self, index: int) -> Placement:
        source = self._source
        if not isinstance(source, Detection):
            file = source.reader.job_for(source.contents.read(source.paths, index))
            size, small, _ = _sizes(source.reader, file)
            return Placement(*size, *small)
        encoded = source.reader.job_for(source.content(index))
        return source.placement(index, *_sizes(source.reader, encoded), encoded)

    def _through_steps(self, index: int, size: Size) -> tuple[Array, Size]:
        source, matrices, sample = self._source, [], None
        if self._has_functions:
            sample = source.assemble(index, source.load(index, ReadContext()))
        roles: Roles = {path: part.role for path, part in source.parts.items()}
        for pipeline, steps in self._chain:
            if sample and pipeline.recoding:
                sample = pipeline.recoding(sample)
            for step in steps:
                if sample and is_opaque(step):
                    _try_step(step, sample, roles, size)
                else:
                    matrix, size = movement_of(step, size)
                    matrices.append(matrix)
                if sample:
                    sample = step.apply(sample, roles, np.random.default_rng(0))
            if sample and pipeline.renumbering:
                sample = sample[0], pipeline.renumbering(sample[1]), sample[2]
        for batch_step in self._batch_steps:
            assert sample is not None
            sample = self._tried_on_batch(batch_step, sample, size)
        return chained(*matrices), size

    def _tried_on_batch(self, step: BatchStep, sample: Sample, size: Size) -> Sample:
        def run(x: Tree) -> Any:
            batch = map_with_paths(
                lambda path, leaf: as_leaf(path, leaf)[None].copy(), (x, *sample[1:])
            )
            changed = step.apply(batch, self._chain[-1][0].source, np.random.default_rng(0))
            return map_leaves(lambda leaf: np.asarray(leaf)[0], changed)

        what = f"{step.function!r:.200} in `batch_transform`"
        check_keeps_places(lambda x: run(x)[0], sample[0], size, what)
        result: Sample = run(sample[0])
        return result


def _sizes(reader: ImageReader, file: Encoded) -> tuple[Size, Size, int]:
    """An image's size in its file and as it is decoded, and its orientation."""
    if isinstance(file, JpegJob):
        small, turn = file.shape[:2], file.orientation
        size = file.full_size or small
    elif isinstance(file, bytes) and not file.startswith(b"\xff\xd8\xff"):
        info = describe(io.BytesIO(file))
        size = small = info.height, info.width
        turn = info.orientation
    else:  # Only decoding shows whether a rare kind of JPEG is reduced.
        decoded = reader.decode_upright(file)
        small = decoded.pixels.shape[:2]
        return decoded.full_size or small, small, decoded.orientation
    if turn > 4 and reader.options.exif_transpose:
        return size[::-1], small[::-1], turn
    return size, small, turn


def _try_step(step: Step, sample: Sample, roles: Roles, size: Size) -> None:
    def run(x: Array) -> Tree:
        return step.apply((x, *sample[1:]), roles.copy(), None)[0]

    check_keeps_places(run, sample[0], size, f"{step!r:.200} in `transform`")
