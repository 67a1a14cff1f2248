"""Patches of another source's scenes: drawn at random for training, and a grid for scores."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_stream._util.signatures import Signature
from keras_stream._util.trees import Array, Tree, TreePath, map_leaves
from keras_stream.errors import DataError
from keras_stream.loader.worker.voids import with_room_for
from keras_stream.loads import LoadsInPlace
from keras_stream.order.samples import Samples, as_array
from keras_stream.parts import Part, Y
from keras_stream.patched import Patched, Weighing
from keras_stream.scene import Scene
from keras_stream.source import PART_MARK, Allocate, Changing, ReadContext, Sample, Source
from keras_stream.sources.patches import cutting, targets
from keras_stream.sources.patches.cutting import Place, Shape
from keras_stream.sources.patches.foreground import ClassPositions
from keras_stream.sources.patches.targets import Target

_STREAM = 2
"""The draws of a patch's place are independent of those of `augment`."""
_MOST_OPEN_SCENES = 1024
_MOST_DRAWS = 32
"""How often a patch is drawn before one without data is accepted."""


class Cuts(NamedTuple):
    """The arguments of `patches`, checked."""

    size: Shape
    per_sample: int
    foreground: float


class Chosen(NamedTuple):
    """The scenes that patches are cut from."""

    numbers: Array
    shapes: Array
    """A row for each. One that could not be read has the shape of a tile."""


class PatchSource(Patched, LoadsInPlace):
    """Each scene's `per_sample` drawn patches, and after all of those, each scene's tiles."""

    def __init__(
        self,
        scenes: Source,
        origin: Source,
        chosen: Chosen,
        cuts: Cuts,
        tile: Shape,
        target: Target,
        pad_value: Any,
    ) -> None:
        self.scenes, self.origin, self.cuts, self.tile = scenes, origin, cuts, tile
        self.target, self._pad_value = target, pad_value
        self._numbers, self.shapes = chosen
        self._drawn = len(chosen.numbers) * cuts.per_sample
        self._lay_tiles(None)
        self.parts = targets.parts_of_patches(scenes, target)
        self._void = self.parts[Y].void if target is Target.MASK else None
        self.weighing = Weighing(False, False)
        if target is not Target.LABEL:
            is_small, is_ragged = chosen.shapes < cuts.size, chosen.shapes % tile
            self.weighing = Weighing(bool(is_small.any()), bool(is_ragged.any()))
        self.fixed_shapes = not any(part.varying for part in self.parts.values())
        self.class_names, self.verbose = scenes.class_names, scenes.verbose
        self.order_may_differ = scenes.order_may_differ
        self.needs_threads = scenes.needs_threads

    def _lay_tiles(self, steps: Shape | None) -> None:
        self._steps = steps
        counts = cutting.tile_counts(self.shapes, self.tile, steps).prod(axis=1)
        self._first_tiles: Array = self._drawn + np.concatenate([[0], counts.cumsum()])

    def overlapping(self, steps: Shape) -> Self:
        """The same, with tiles that lie these steps apart, for predictions that are blended."""
        source = copy.copy(self)
        source._lay_tiles(steps)
        return source

    def _tile_at(self, row: int, number: int) -> Place:
        shape = tuple(self.shapes[row].tolist())
        if self._steps is None:
            return cutting.tile_at(number, self.tile, shape)
        return cutting.overlapping_tile_at(number, self.tile, self._steps, shape)

    def __len__(self) -> int:
        return int(self._first_tiles[-1])

    def for_functions(self) -> Self:
        source = copy.copy(self)
        source.scenes = self.scenes.for_functions()
        source.needs_threads = source.scenes.needs_threads
        return source

    def with_weighing(self, weighing: Weighing) -> Self:
        source = copy.copy(self)
        source.weighing = self.weighing if self.target is Target.LABEL else weighing
        return source

    # Which patch a number stands for.

    def first_samples(self) -> Samples:
        return range(self._drawn)

    def in_order(self, samples: Samples) -> Samples:
        indices = as_array(samples)
        if indices.min() >= self._drawn:
            return samples
        rows, firsts = np.unique(self._rows(indices), return_index=True)
        rows = rows[firsts.argsort()]
        starts, counts = self._first_tiles[rows], np.diff(self._first_tiles)[rows]
        return np.asarray(
            np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        )

    def _rows(self, indices: int | Array) -> Array:
        """The place of each patch's scene among the chosen ones."""
        of_tiles = self._first_tiles.searchsorted(indices, "right") - 1
        return np.where(of_tiles < 0, indices // self.cuts.per_sample, of_tiles)

    def locate(self, index: int) -> tuple[int, int]:
        """The row of a patch's scene, and its number among that scene's draws or tiles."""
        if index < self._drawn:
            return divmod(index, self.cuts.per_sample)
        row = int(self._first_tiles.searchsorted(index, "right")) - 1
        return row, index - self._first_tiles.item(row)

    def scenes_of(self, indices: Array) -> Array:
        return np.asarray(self._numbers[self._rows(indices)])

    def _scene_number(self, index: int) -> int:
        return int(self._numbers[self.locate(index)[0]])

    def _is_weighed(self, index: int) -> bool:
        return self.weighing.drawn if index < self._drawn else self.weighing.tiles

    # What each process keeps.

    @functools.cached_property
    def _open(self) -> Callable[[int], Scene]:
        return functools.lru_cache(_MOST_OPEN_SCENES)(self.scenes.open_scene)

    @functools.cached_property
    def _positions(self) -> ClassPositions:
        return ClassPositions(self.scenes, self._void)

    @functools.cached_property
    def _fill(self) -> Callable[[TreePath, np.dtype[Any]], Any]:
        parts, options = self.parts, [self._pad_value]
        return functools.cache(lambda path, dtype: parts[path].fill(options, path, dtype))

    @functools.cached_property
    def _input_path(self) -> TreePath:
        return targets.input_path(self.parts)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_open", "_positions", "_fill")
        return {name: value for name, value in vars(self).items() if name not in own}

    def close(self) -> None:
        vars(self).pop("_open", None)
        vars(self).pop("_positions", None)
        self.scenes.close()

    # Reading.

    def _scene(self, row: int) -> Scene:
        scene, shape = self._open(self._numbers.item(row)), tuple(self.shapes[row].tolist())
        if (found := scene.x.shape[: len(shape)]) != shape:
            raise DataError(
                f"its scene has the size {found}, but had another or could not be read when "
                "`patches` was called. Call `patches` again."
            )
        return scene

    def prepare(self, index: int) -> None:
        row, _ = self.locate(index)
        mask = self._scene(row).y
        if self.cuts.foreground and index < self._drawn and mask is not None:
            self._positions.of(self._numbers.item(row), mask)

    def load_into(self, index: int, reading: ReadContext, allocate: Allocate) -> list[Array | None]:
        row, number = self.locate(index)
        scene, is_weighed = self._scene(row), self._is_weighed(index)
        size = self.cuts.size if index < self._drawn else self.tile
        axes = len(size)
        x, y, weights = allocate((*size, *scene.x.shape[axes:]), scene.x.dtype), None, None
        if scene.y is not None:
            dtype = scene.y.dtype
            if is_weighed and self._void is not None:
                dtype = with_room_for(self._void, np.empty(0, dtype)).dtype
            y = allocate((*size, *scene.y.shape[axes:]), dtype)
        if index < self._drawn:
            # A side of a zip is read without draws for a score, which no seed may then change.
            rng = (reading if reading.random else ReadContext()).rng(index, _STREAM)
            place = self._draw(self._numbers.item(row), scene, x, y, rng)
        else:
            place = self._tile_at(row, number)
            self._cut(scene, place, x, y)
        reading.notices.update(scene.notices)  # Reading may have added some.
        if is_weighed and self.target is not Target.MASK:
            weights = allocate(size, np.dtype(np.float32))
            weights.fill(1)
            cutting.fill_around(weights, place.counted, 0)
        return [x, y, weights]

    def _cut(self, scene: Scene, place: Place, x: Array, y: Array | None) -> None:
        cutting.cut(scene.x, place.window, x, self._fill(self._input_path, x.dtype))
        if scene.y is not None and y is not None:
            scene.y.read_into(place.window, y[cutting.within_patch(place.window)])
            cutting.fill_around(y, place.counted, self._void or 0)

    def _draw(
        self, number: int, scene: Scene, x: Array, y: Array | None, rng: np.random.Generator
    ) -> Place:
        """Cut a patch at a random place. One without any data is drawn again."""
        size = self.cuts.size
        shape, centre = scene.x.shape[: len(size)], None
        if rng.random() < self.cuts.foreground and scene.y is not None:
            centre = self._positions.draw(number, scene.y, rng)
        counts = [max(1, length - side + 1) for length, side in zip(shape, size, strict=True)]
        for _ in range(_MOST_DRAWS):
            if centre is None:
                shares = rng.random(len(size)).tolist()
                corner = [int(share * count) for share, count in zip(shares, counts, strict=True)]
            else:
                corner = [at - side // 2 for at, side in zip(centre, size, strict=True)]
            window = cutting.window_at(corner, size, shape)
            place = Place(window, cutting.within_patch(window))
            self._cut(scene, place, x, y)
            if centre is not None or max(counts) == 1 or self._has_data(scene, place, x, y):
                break
        return place

    def _has_data(self, scene: Scene, place: Place, x: Array, y: Array | None) -> bool:
        """False if all of x is nodata or all of y is void. The first pixel mostly settles it."""
        nodata = scene.nodata
        if (first := x.item(0)) != first or first == nodata:
            real = x[place.counted]
            if not ((real == real) & (real != nodata)).any():
                return False
        return y is None or y.item(0) != self._void or bool((y != self._void).any())

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        x, y, of_pixels = loaded
        if isinstance(index, np.ndarray):
            first = index.item(0)
            x, y, weight = targets.batch_of(self.scenes, self.scenes_of(index), x, y)
        else:
            first = index
            x, y, weight = self.scenes.scene_sample(self._scene_number(index), x, y)
        if of_pixels is not None:
            if weight is not None:
                of_pixels *= np.reshape(weight, (*np.shape(index), *[1] * len(self.tile)))
            return x, y, of_pixels
        if weight is None and self._is_weighed(first):  # `finish` spreads it over a mask's pixels.
            weight = np.ones(np.shape(index), np.float32)[()]
        return x, y, weight

    def finishing(self) -> object:
        own = self.scenes.finishing()
        return ("patches", own) if any(self.weighing) else own

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        x, y, weights = self.scenes.finish(batch, allocate)
        if not (any(self.weighing) and isinstance(weights, np.ndarray)):
            return x, y, weights
        part = self.parts.get(Y) or self.parts[self._input_path]
        if self.target is Target.MASK:
            if weights.ndim == 1:
                weights = targets.mask_weights(y, weights, part, len(self.tile), allocate)
        elif weights.ndim > 1:
            weights = targets.picture_weights(y, weights, part, self.target is Target.PICTURE)
        return x, y, weights

    # Names.

    def _part_name(self, index: int) -> str:
        row, number = self.locate(index)
        if index < self._drawn:
            return f"[patch {number}]"
        place = self._tile_at(row, number)
        return cutting.spell_window(place.window)

    def key(self, index: int) -> str:
        return self.scenes.key(self._scene_number(index)) + self._part_name(index)

    def identities(self, indices: Array) -> Iterator[bytes]:
        rows = self._rows(indices)
        is_drawn = indices < self._drawn
        parts = np.where(
            is_drawn, -1 - indices % self.cuts.per_sample, indices - self._first_tiles[rows]
        )
        names = self.scenes.identities(self._numbers[rows])
        if isinstance(names, np.ndarray):
            names = (b"\0%d" % number for number in names.tolist())
        for name, part in zip(names, parts.tolist(), strict=True):
            yield b"%b%b%d" % (name, PART_MARK, part)

    def signature(self) -> Signature:
        return {
            "kind": "patches",
            "scenes": self.scenes.signature(),
            "cuts": [list(self.cuts.size), self.cuts.per_sample, self.cuts.foreground],
            "tile": list(self.tile),
            "shapes": self.shapes,
        }

    def file_paths(self, indices: Array) -> list[str] | None:
        return self.scenes.file_paths(self.scenes_of(indices))

    def voxel_spacing(self, index: int) -> tuple[float, ...] | None:
        return self.scenes.voxel_spacing(self._scene_number(index))

    def root(self) -> str:
        return self.scenes.root()

    # What holds for a scene holds for its patches.

    def _of_each(self, of_scenes: Tree) -> Any:
        numbers = self.scenes_of(np.arange(len(self)))
        return map_leaves(lambda values: values[numbers], of_scenes)

    def labels(self) -> Tree:
        return self._of_each(self.scenes.labels())

    def outputs(self) -> Mapping[str, Array]:
        return dict(self._of_each(dict(self.scenes.outputs())))

    def classes(self) -> Array | None:
        found: Array | None = self._of_each(self.scenes.classes())
        return found

    def strata(self) -> Array | None:
        found: Array | None = self._of_each(self.scenes.strata())
        return found

    def column(self, name: str | int) -> Array | None:
        found: Array | None = self._of_each(self.scenes.column(name))
        return found

    def written_cells(self, names: Sequence[str | int], indices: Array) -> list[Array]:
        return self.scenes.written_cells(names, self.scenes_of(indices))

    def label_parts(self) -> dict[TreePath, Part]:
        is_own = self.target in (Target.MASK, Target.PICTURE)
        return super().label_parts() if is_own else self.scenes.label_parts()


class ChangingPatchSource(PatchSource, Changing):
    """Patches of arrays that the user may edit."""

    scenes: Changing

    def watched(self) -> list[object]:
        return self.scenes.watched()

    def refresh(self) -> None:
        self.close()
        self.scenes.refresh()
