"""For each predicted image, how the pixels of its file became those that the model saw."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree, leaves_with_paths, map_leaves, map_with_paths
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
from keras_stream.parts import Y
from keras_stream.roles import ROLES, are_coordinates
from keras_stream.source import ReadContext, Sample
from keras_stream.sources.boxes.instances import Placement
from keras_stream.sources.boxes.source import Detection
from keras_stream.sources.images.originals import matrix_of_declared, sizes_in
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
    keeps_coordinates: bool
    """False if a function of the user's changes the coordinates that `roles` declares."""


class Reading(NamedTuple):
    """How the images were read for a model."""

    pipeline: Pipeline
    is_random: bool
    batch_steps: Sequence[BatchStep]
    model_size: Sequence[int] | None
    """What the preprocessor of a KerasHub task resizes images to."""
    stand_in: Tree = None
    """Made-up coordinates, as y, on which functions are tried where a sample has no labels."""

    @property
    def may_move(self) -> bool:
        """False for data that is no image files, unless decoding or a known step moves pixels."""
        pipelines = list(self.pipeline.all())
        steps = (step for own in pipelines for step in own.steps(self.is_random))
        images = (it for own in pipelines for it in own.source.image_options().values())
        return (
            any(isinstance(own.source, ImageSource) for own in pipelines)
            or any(step.moves_pixels for step in steps)
            or any(options.least_size is not None for options in images)
            or any(type(it) is not BatchStep and not it.is_random for it in self.batch_steps)
        )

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
                "Predictions can be mapped back for detection, segmentation, a folder or list of "
                "images, and joins of these. These predictions are about other data."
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
        self._stand_in, self._keeps_coordinates = reading.stand_in, True
        self._has_declared = not isinstance(source, Detection) and any(
            are_coordinates(ROLES[name]) for name in source.declared_roles.values()
        )

    def frame(self, index: int) -> Frame:
        placement, decoding = self._placement(index)
        size = placement.fitting(self._source.reader.options).result
        has_boxes = isinstance(self._source, Detection) and self._source.has_boxes(index)
        self._seen[has_boxes] += 1
        if size not in self._known or (self._has_functions and self._seen[has_boxes] <= _TRIALS):
            self._known[size] = self._through_steps(index, size)
        matrix, size = self._known[size]
        if self._model_size is not None and tuple(self._model_size) != size:
            raise ArgumentError(
                f"The model's preprocessor resizes the {size[0]} x {size[1]} images once more, so "
                "its predictions cannot be mapped back.",
                Fix("image_size", str(tuple(self._model_size)), "to the sequence"),
            )
        matrix = chained(decoding, matrix)
        return Frame(self._source, index, placement, matrix, size, self._keeps_coordinates)

    def _placement(self, index: int) -> tuple[Placement, Array]:
        """How an image is decoded, and the matrix by which its labels follow."""
        source, reader = self._source, self._source.reader
        if isinstance(source, Detection):
            file = reader.job_for(source.content(index))
            placement = source.placement(index, *sizes_in(reader, file), file)
            return placement, placement.matrix(reader.options)
        file = reader.job_for(source.contents.read(source.paths, index))
        size, small, turn = sizes_in(reader, file)
        placement = Placement(*size, *small)
        if self._has_declared:
            return placement, matrix_of_declared(reader.options, size, small, turn)
        return placement, placement.matrix(reader.options)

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
                    self._try_step(step, sample, roles, size)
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
        def run(x: Tree, y: Tree = sample[1]) -> Any:
            batch = map_with_paths(
                lambda path, leaf: as_leaf(path, leaf)[None].copy(), (x, y, sample[2])
            )
            changed = step.apply(batch, self._chain[-1][0].source, np.random.default_rng(0))
            return map_leaves(lambda leaf: np.asarray(leaf)[0], changed)

        what = f"{step.function!r:.200} in `batch_transform`"
        check_keeps_places(lambda x: run(x)[0], sample[0], size, what)
        self._try_coordinates(run, sample)
        result: Sample = run(sample[0])
        return result

    def _try_step(self, step: Step, sample: Sample, roles: Roles, size: Size) -> None:
        def run(x: Tree, y: Tree = sample[1]) -> Sample:
            return step.apply((x, y, sample[2]), roles.copy(), None)

        check_keeps_places(lambda x: run(x)[0], sample[0], size, f"{step!r:.200} in `transform`")
        self._try_coordinates(run, sample)

    def _try_coordinates(self, run: Callable[[Tree, Tree], Sample], sample: Sample) -> None:
        """Note a function that changes declared coordinates, as into shares or heatmaps."""
        if not self._has_declared:
            return
        y = self._stand_in if sample[1] is None else sample[1]
        try:
            changed = dict(leaves_with_paths(run(sample[0], y)[1], Y))
            for path, values in leaves_with_paths(y, Y):
                if are_coordinates(getattr(self._source.parts.get(path), "role", None)):
                    self._keeps_coordinates &= np.array_equal(
                        np.ravel(values), np.ravel(changed[path]), equal_nan=True
                    )
        except Exception:  # It needs other labels, or has put these elsewhere.
            self._keeps_coordinates = False
