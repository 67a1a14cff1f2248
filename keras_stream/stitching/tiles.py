"""The loader of overlapping tiles, which are cut exactly as the patches for validation are."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import is_integer, is_real
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.fetcher import Reports
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.mode import Mode
from keras_stream.loader.parent.options import DefaultSize, Options
from keras_stream.loader.parent.views import own_share, patches_over
from keras_stream.loader.worker.batch_steps import batch_steps_of
from keras_stream.loader.worker.pipeline import Batch
from keras_stream.loader.worker.steps import centred_steps, steps_of, unaugmented_steps
from keras_stream.order.samples import as_array
from keras_stream.roles import are_coordinates
from keras_stream.source import Source
from keras_stream.sources.patches.source import PatchSource
from keras_stream.sources.patches.view import MOST_PATCHES, patches_of
from keras_stream.stitching.grid import Shape, TileGrid, steps_for

_EVERY_SCENE = Mode(random=False, is_filled=True)
_VALUES_IN_BATCH = 1 << 24
"""The outputs for a batch of the default size have no more, unless a single tile has."""


def scenes_behind(loader: Loader) -> Loader:
    """The loader itself or, for patches, their scenes with the options that the patches have."""
    if loader.cut_from is None or not isinstance(loader.source, PatchSource):
        return loader
    numbers = loader.source.scenes_of(as_array(loader.samples))
    firsts = np.sort(np.unique(numbers, return_index=True)[1])
    names = ("batch_size", "transform", "augment", "batch_transform", "batch_augment", "on_error")
    changes = {name: getattr(loader.options, name) for name in (*names, "workers")}
    return loader.cut_from.view(numbers[firsts], ordered=True, drop_remainder=False, **changes)


def checked_tile(source: Source, tile: Any) -> Shape:
    sides = list(tile) if np.iterable(tile) else None
    axes = (
        source.with_scene_axes(len(sides)) if sides and len(sides) in (2, 3) else source
    ).scene_axes
    if not axes or any(are_coordinates(part.role) for part in source.parts.values()):
        raise ArgumentError(
            "`tile` needs a sequence of images, of volumes, or of one array whose rows are those, "
            "with no boxes or keypoints. Predict the sides of a joined sequence one by one."
        )
    sides = [tile] * axes if sides is None else sides
    if len(sides) != axes or not all(is_integer(side) and side > 0 for side in sides):
        raise ArgumentError(
            f"`tile` must be a positive integer, or one for each of the {axes} axes of these "
            f"scenes. Received: tile={tile!r:.100}."
        )
    return tuple(map(int, sides))


def _checked_overlap(overlap: Any, axes: int) -> tuple[float, ...]:
    shares = list(overlap) if np.iterable(overlap) else [overlap] * axes
    if len(shares) != axes or not all(is_real(share) and 0 <= share < 1 for share in shares):
        raise ArgumentError(
            "`overlap` must be a share of the tile, from 0 to below 1, or one for each of the "
            f"{axes} axes. Received: overlap={overlap!r:.100}."
        )
    return tuple(map(float, shares))


class Needs(NamedTuple):
    """What a model says about its batches."""

    batch_size: int | None
    """The one that it insists on."""
    channels: int
    """Those of all its maps together, or 1 if it does not say."""


class Tiles:
    """The tiles of some scenes, in order, and the loader that reads them."""

    def __init__(
        self, scenes: Loader, size: Shape, overlap: Any, needs: Needs, verbose: bool
    ) -> None:
        steps = steps_for(size, _checked_overlap(overlap, len(size)))
        changes = {"drop_remainder": False, "buckets": None, **_without_crops(scenes.options)}
        own = own_share(scenes.view(ordered=True, mode=_EVERY_SCENE, **changes))
        numbers, devices = as_array(own.samples), own.hosts.devices
        patches = patches_of(own, size, per_sample=1)
        assert isinstance(patches.source, PatchSource)
        shapes = map(tuple, patches.source.shapes.tolist())
        self.size, self.scenes = size, patches.source.scenes
        self.grids = {
            number: TileGrid(shape, size, steps)
            for number, shape in zip(numbers.tolist(), shapes, strict=True)
        }
        """By the number of the scene."""
        self.total = sum(grid.total for grid in self.grids.values())
        if self.total > MOST_PATCHES:
            raise ArgumentError(
                f"These scenes would have {self.total:,} tiles, but the limit is "
                f"{MOST_PATCHES:,}. Raise `tile`, or lower `overlap`."
            )
        batch_size = needs.batch_size or self._batch_size(patches.options, needs, devices)
        self._numbers, self._source = numbers, patches.source.overlapping(steps)
        self._source.verbose &= verbose
        options = dataclasses.replace(patches.options, batch_size=batch_size)
        self.loader = patches_over(own, self._source, options)
        self.loader.fetcher.reports = _ReportsOfScenes(self.loader, scenes)

    def _batch_size(self, options: Options, needs: Needs, devices: int) -> int:
        """A size that takes little filler to give all batches one shape."""
        most = options.batch_size or 1
        if isinstance(most, DefaultSize):
            most = min(most, max(1, _VALUES_IN_BATCH // (math.prod(self.size) * needs.channels)))
        batches = math.ceil(self.total / most)
        return math.ceil(self.total / batches / devices) * devices

    def locate(self, index: int) -> tuple[int, int]:
        """The number of a tile's scene, and its own number there."""
        row, number = self._source.locate(index)
        return self._numbers.item(row), number


def _without_crops(options: Options) -> dict[str, Any]:
    """What takes the crops out of `augment`. Validation would run them, but a tile has its size."""
    changes: dict[str, Any] = {}
    if centred_steps(options.augment):
        scaling = unaugmented_steps(options.augment, centres_crops=False)
        changes.update(
            transform=[*steps_of("transform", options.transform), *scaling], augment=None
        )
    if any(step.centred() for step in batch_steps_of(options.batch_augment, True)):
        changes["batch_augment"] = None
    return changes


class _ReportsOfScenes(Reports):
    """Tells of a bad tile as of a bad scene, and to the sequence that the user has."""

    def __init__(self, tiles: Loader, scenes: Loader) -> None:
        super().__init__(tiles.pipeline)
        self._of_scenes = scenes.fetcher.reports

    def record(self, batch: Batch) -> None:
        source, failures = self._pipeline.source, []
        assert isinstance(source, PatchSource)
        for failure in batch.failures:
            scene = source.scenes_of(np.array([failure.sample])).item()
            failures.append(failure._replace(sample=scene, key=source.scenes.key(scene)))
        self._of_scenes.record(Batch(None, failures=failures, notices=batch.notices))

    def sum_up(self) -> None:
        self._of_scenes.sum_up()
