"""Makes the loader of a view's patches."""

import dataclasses
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from keras_stream._util.checks import check_integer, in_bytes, is_integer, is_real
from keras_stream._util.machine import usable_memory
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array, in_blocks, spell_path
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.options import DefaultSize
from keras_stream.loader.parent.views import patches_over
from keras_stream.loader.worker.batch_steps import batch_steps_of
from keras_stream.loader.worker.steps import centred_steps
from keras_stream.order.samples import as_array
from keras_stream.parts import Part, Role, Y
from keras_stream.roles import are_coordinates
from keras_stream.source import Changing, Source
from keras_stream.sources.patches.cutting import Shape, tile_counts
from keras_stream.sources.patches.source import ChangingPatchSource, Chosen, Cuts, PatchSource
from keras_stream.sources.patches.targets import Target, declared_target, target_like

MOST_PATCHES = 1 << 28
_PIXELS_IN_BATCH = 1 << 21
"""A batch of the default size has this many: 32 patches of 256 x 256, or two of 96 x 96 x 96."""
_REQUESTS_AT_ONCE = 16
_FEW_BANDS = 16

_Found = TypeVar("_Found")


def patches_of(scenes: Loader, size: Any, per_sample: Any = 16, foreground: Any = 0) -> Loader:
    """The patches of a view's scenes. They are a grid if the view draws nothing."""
    has_sides = isinstance(size, list | tuple | np.ndarray) and len(size) in (2, 3)
    whole = scenes.source.with_scene_axes(len(size)) if has_sides else scenes.source
    _check_has_scenes(scenes, whole)
    cuts = _checked_cuts(whole.scene_axes, size, per_sample, foreground)
    numbers, tile = as_array(scenes.samples), _tile_size(scenes, cuts.size)
    with scenes.reading_here() as pipeline:
        source = pipeline.source.with_scene_axes(len(tile))
        target = declared_target(source) or _seen_target(scenes, source, numbers)
        is_image = source.parts.get(Y, Part()).role is Role.IMAGE
        lacks_masks = is_image or target in (Target.LABEL, Target.NONE)
        if cuts.foreground and scenes.random and lacks_masks:
            raise ArgumentError(
                "`foreground` centres patches on the classes of a mask, but these scenes have no "
                f"masks. Received: foreground={foreground!r}."
            )
        shapes = _shapes(scenes, source, numbers, tile)
    _check_no_bands(source, shapes, cuts.size)
    count = int(tile_counts(shapes, tile).prod(axis=1).sum()) + len(numbers) * cuts.per_sample
    if count > MOST_PATCHES:
        raise ArgumentError(
            f"These scenes would have {count:,} patches and tiles, but a view takes at most "
            f"{MOST_PATCHES:,}. Raise `size`, or lower `per_sample`."
        )
    kind = ChangingPatchSource if isinstance(scenes.source, Changing) else PatchSource
    origin = (scenes.fetcher.base or scenes.fetcher).pipeline.source
    chosen, pad_value = Chosen(numbers, shapes), scenes.options.pad_value
    patches = kind(whole, origin, chosen, cuts, tile, target, pad_value)
    return loader_over(scenes, patches, cuts.size)


def loader_over(scenes: Loader, patches: Source, size: Shape) -> Loader:
    """A loader of patches of this size, which has the options and the purpose of their scenes."""
    changes: dict[str, Any] = {"cache": None, "cache_limit": None}
    if isinstance(scenes.options.batch_size, DefaultSize):
        changes["batch_size"] = DefaultSize(np.clip(_PIXELS_IN_BATCH // math.prod(size), 2, 32))
    return patches_over(scenes, patches, dataclasses.replace(scenes.options, **changes))


def _check_has_scenes(scenes: Loader, source: Source) -> None:
    if source.in_patches:
        raise ArgumentError("These are patches already. Call `patches` on their scenes.")
    if scenes.pipeline.sides:
        raise ArgumentError(
            "This sequence joins others. Call `patches` on each of those, and join the results."
        )
    for path, part in source.parts.items():
        if are_coordinates(part.role):
            raise ArgumentError(
                f"{spell_path(path)} holds boxes or keypoints, which `patches` cannot cut. Use "
                "`ks.augment.RandomCrop`, which they follow."
            )
    if not source.scene_axes:
        raise ArgumentError(
            "`patches` needs a sequence of images, of volumes, or of one array whose rows are "
            "(height, width, channels) or (x, y, z, channels). This one has other samples."
        )


def _checked_cuts(axes: int, size: Any, per_sample: Any, foreground: Any) -> Cuts:
    sides = list(size) if isinstance(size, list | tuple | np.ndarray) else [size] * axes
    if len(sides) != axes or not all(is_integer(side) and side > 0 for side in sides):
        raise ArgumentError(
            f"`size` must be a positive integer, or one for each of the {axes} axes of these "
            f"scenes. Received: size={size!r:.100}."
        )
    shape = tuple(map(int, sides))
    if math.prod(shape) > usable_memory() / 2:
        raise ArgumentError(
            f"A patch of `size` {shape} would take at least {in_bytes(math.prod(shape))}, which is "
            "more than half of the memory. Choose a smaller one."
        )
    if not (is_real(foreground) and 0 <= foreground <= 1):
        raise ArgumentError(
            "`foreground` must be a share from 0 to 1, such as 0.33. Received: "
            f"foreground={foreground!r:.100}."
        )
    return Cuts(shape, check_integer("per_sample", per_sample, 1), float(foreground))


def _check_no_bands(source: Source, shapes: Array, size: Shape) -> None:
    """Refuse arrays whose bands would be taken for an axis of the scene, and padded."""
    if any(path[0] == 0 and part.role is not Role.UNKNOWN for path, part in source.parts.items()):
        return
    for axis, side in enumerate(size):
        lengths = shapes[:, axis]
        length, others = int(lengths[0]), np.delete(shapes, axis, axis=1)
        is_thin = length <= _FEW_BANDS and 4 * length <= min(side, others.min())
        if is_thin and (lengths == length).all():
            raise ArgumentError(
                f"These scenes have a size such as {tuple(shapes[0].tolist())}, so patches of "
                f"{size} would be mostly padding. If the axis of {length} holds bands, they must "
                "come last, and the first axis of an `ArraySequence` must count the scenes. Open "
                "a file that is a single scene with `ArrayFilesSequence([path])`. If it is an axis "
                f"of the scene, give a `size` with {length} for it."
            )


def _tile_size(scenes: Loader, size: Shape) -> Shape:
    """The size that the model is trained on. Centre crops of larger tiles would miss pixels."""
    crops = [step.crop_size for step in centred_steps(scenes.options.augment)]
    steps = batch_steps_of(scenes.options.batch_augment, is_random=True)
    crops += [step.crop_size for step in steps if step.crop_size]
    crop = crops[-1] if crops and not scenes.keeps_one_draw else None
    return tuple(crop) if crop and len(crop) == len(size) else size


def _unless_bad(scenes: Loader, read: Callable[[int], _Found], number: int) -> _Found | None:
    """What is read of a scene, or `None` for a bad one that may be skipped."""
    try:
        return read(number)
    except Exception as error:
        scenes.pipeline.failure(number, error)
        return None


def _seen_target(scenes: Loader, source: Source, numbers: Array) -> Target:
    """The kind of target that the first good scene has."""

    def look(number: int) -> Target:
        x, y, *_ = source.open_scene(number)
        pixel = x.read((slice(0, 1),) * source.scene_axes)
        labels = source.scene_sample(number, pixel, None)[1] if y is None else None
        return target_like(y, labels, source.scene_axes, source.parts.get(Y, Part()))

    found = (_unless_bad(scenes, look, number) for number in numbers.tolist())
    return next(filter(None, found), Target.NONE)


def _shapes(scenes: Loader, source: Source, numbers: Array, tile: Shape) -> Array:
    """The size of each scene. A bad one gets a single tile, whose reading tells what is wrong."""

    def shape_of(number: int) -> Shape:
        return _unless_bad(scenes, source.scene_shape, number) or tile

    shapes: list[Shape] = []
    with (
        progress_bar("Reading sizes", "scenes", len(numbers), source.verbose) as bar,
        ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads,
    ):
        for block in in_blocks(numbers, 4 * _REQUESTS_AT_ONCE):
            shapes += (threads.map if source.is_remote else map)(shape_of, block.tolist())
            bar.update(len(block))
    return np.array(shapes, np.int64)
