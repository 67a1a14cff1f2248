"""Some positions of each class in a mask, on which patches are centred."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError, Fix
from keras_stream.order.samplers import scramble
from keras_stream.scene import Raster
from keras_stream.source import ReadContext, Source
from keras_stream.storage.derived import DerivedFiles, Facts

MOST_POSITIONS = 10_000
MOST_CLASSES = 4096
_WHAT = "class positions", 1
_SLAB_PIXELS = 1 << 21
_MOST_HELD_BYTES = 64 << 20


def _by_class(slab: Array, void: int | None) -> Iterator[tuple[int, Array]]:
    """The rows of each class in a slab with a row for each pixel. The background has none."""
    is_class = slab > 0 if void is None else (slab > 0) & (slab != void)
    if slab.shape[1] > 1:  # Each channel marks a class.
        yield from enumerate(map(np.flatnonzero, is_class.T))
        return
    rows = np.flatnonzero(is_class)
    numbers = slab[rows, 0]
    if slab.dtype.kind == "f" and (is_part := numbers % 1 != 0).any():
        raise DataError(
            f"`foreground` needs masks of class numbers, but y holds {numbers[is_part][0]}.",
            Fix("foreground", "0", "for targets that are amounts"),
        )
    order = np.argsort(numbers, kind="stable")
    numbers, rows = numbers[order], rows[order]
    if len(rows):
        starts = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
        yield from zip(map(int, numbers[[0, *starts]]), np.split(rows, starts), strict=True)


def find_positions(mask: Raster, axes: int, void: int | None) -> Facts:
    """A fair sample of each class's pixels, as their numbers in C order, one class after another.

    It is those with the lowest hashes, so it does not depend on the size of the slabs.
    """
    grid, kept = mask.shape[:axes], dict[int, Array]()
    for window in mask.slabs(axes, _SLAB_PIXELS * mask.dtype.itemsize):
        slab = mask.read(window).reshape(-1, math.prod(mask.shape[axes:]))
        first = np.ravel_multi_index([part.start for part in window], grid)  # A slab is one run.
        for number, rows in _by_class(slab, void):
            places = np.concatenate([kept.get(number, rows[:0]), rows + first])
            if len(places) > MOST_POSITIONS:
                places = places[scramble(places, 0).argpartition(MOST_POSITIONS)[:MOST_POSITIONS]]
            if len(places):
                kept[number] = places
            if len(kept) > MOST_CLASSES:
                raise DataError(
                    f"`foreground` takes at most {MOST_CLASSES:,} classes, but the mask has more.",
                    Fix("foreground", "0", "for targets that are amounts"),
                )
    classes = [np.sort(kept[number]) for number in sorted(kept)]
    places = np.concatenate([np.zeros(0, int), *classes])
    return {
        "places": places.astype(np.min_scalar_type(math.prod(grid))),
        "starts": np.cumsum([0, *map(len, classes)]),
    }


class ClassPositions:
    """Where the classes lie in each scene. That is found once, and the latest stay in memory."""

    def __init__(self, scenes: Source, void: int | None) -> None:
        self._scenes, self._void = scenes, void
        self._held: OrderedDict[int, Facts] = OrderedDict()
        self._held_bytes = 0
        self._lock = threading.Lock()

    def draw(self, scene: int, mask: Raster, rng: np.random.Generator) -> list[int] | None:
        """A pixel of any class that the scene has, with the same chance for each class."""
        found = self.of(scene, mask)
        starts = found["starts"]
        if len(starts) == 1:
            return None
        chosen = rng.integers(len(starts) - 1)
        place = found["places"][rng.integers(starts[chosen], starts[chosen + 1])]
        return list(map(int, np.unravel_index(int(place), mask.shape[: self._scenes.scene_axes])))

    def of(self, scene: int, mask: Raster) -> Facts:
        if (found := self._held.get(scene)) is not None:
            return found
        found = self._stored(scene, mask)
        with self._lock:
            if scene not in self._held:
                self._held[scene] = found
                self._held_bytes += found["places"].nbytes
            while self._held_bytes > _MOST_HELD_BYTES:
                self._held_bytes -= self._held.popitem(last=False)[1]["places"].nbytes
        return found

    def _stored(self, scene: int, mask: Raster) -> Facts:
        def find() -> Facts:
            return find_positions(mask, self._scenes.scene_axes, self._void)

        # What names a sample in the cache also says when its mask has changed.
        space = self._scenes.cache_space()
        if space is None or space.is_private:
            return find()
        (key,) = self._scenes.cache_keys(np.array([scene]), ReadContext())
        if key is None:
            return find()
        name, _, version = key.partition(b"\0")
        store = DerivedFiles.of_group([(space.data, version)], among=(_WHAT, name))
        return store.facts((space.settings, space.maker, mask.shape, self._void), find)
