"""What the target of a patch is, and the weights that say which of its pixels count."""

import enum
from collections.abc import Mapping

import numpy as np

from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves,
    leaves_with_paths,
    map_with_paths,
    spread,
)
from keras_stream.errors import ArgumentError, Fix
from keras_stream.loader.worker.collate import as_leaf
from keras_stream.loader.worker.voids import are_void
from keras_stream.parts import MASK_ROLES, NO_CLASS, WEIGHTS, Part, Role, X, Y
from keras_stream.scene import Raster
from keras_stream.source import Allocate, Sample, Source

_PICTURES = (Role.IMAGE, Role.VOLUME)
_PIXELS_COMPARED = 64


class Target(enum.Enum):
    """What y is."""

    MASK = "mask"
    """Classes of pixels. Those that do not count are void, which any step takes along."""
    PICTURE = "picture"
    """Other values of pixels. Weights are cut with them."""
    LABEL = "label"
    """Whatever holds for the whole scene."""
    NONE = "none"
    """Nothing, unless a function makes a target. Weights are cut for that case."""


def declared_target(scenes: Source) -> Target | None:
    """The kind of target, or `None` if only a look at a scene can tell."""
    y = scenes.parts.get(Y, Part())
    role = y.role
    if role is Role.MASK and y.void is None and not y.is_declared:
        return None  # Depth and elevation are never blended either, but are no classes.
    if role in (*MASK_ROLES, *_PICTURES):
        return Target.MASK if role in MASK_ROLES else Target.PICTURE
    if role is Role.UNKNOWN and Y in scenes.parts:
        return None
    if not any(path[0] == 0 and not part.is_declared for path, part in scenes.parts.items()):
        return None
    return Target.LABEL if any(path[0] == 1 for path in scenes.parts) else Target.NONE


def target_like(y: Raster | None, labels: Tree, axes: int, part: Part) -> Target:
    """The kind of a target that nobody has declared. One integer for each pixel is its class."""
    if y is None:
        return Target.NONE if labels is None else Target.LABEL
    is_mask = y.dtype.kind in "biu" and (y.shape[axes:] in ((), (1,)) or part.role in MASK_ROLES)
    return Target.MASK if is_mask else Target.PICTURE


def parts_of_patches(scenes: Source, target: Target) -> dict[TreePath, Part]:
    """The parts of the scenes, which now have one size."""
    parts = {
        path: part._replace(varying=(), shrunk_to=None, is_resized=False, pads=None)
        if part.role in (*MASK_ROLES, *_PICTURES)
        else part
        for path, part in scenes.parts.items()
    }
    mask, picture = MASK_ROLES[scenes.scene_axes - 2], _PICTURES[scenes.scene_axes - 2]
    if not any(path[0] == 0 for path in parts):
        parts[X] = Part(picture)
    y = parts.get(Y, Part())
    if target is Target.MASK:
        parts[Y] = y._replace(role=mask, void=NO_CLASS if y.void is None else y.void)
    elif target is Target.PICTURE and y.role not in MASK_ROLES:
        parts[Y] = y._replace(role=picture)
    if target in (Target.PICTURE, Target.NONE):
        parts[WEIGHTS] = Part(mask)
    return parts


def input_path(parts: Mapping[TreePath, Part]) -> TreePath:
    """Where the pixels lie in x."""
    return next((path for path, part in parts.items() if not path[0] and part.role in _PICTURES), X)


def batch_of(scenes: Source, numbers: Array, x: Array, y: Array | None) -> Sample:
    """A batch of these patches, which are not copied, with whatever their scenes add to them."""
    cut = [(x[row], None if y is None else y[row]) for row in range(len(x))]
    pairs = zip(numbers.tolist(), cut, strict=True)
    samples = [scenes.scene_sample(number, *own) for number, own in pairs]

    def stacked(path: TreePath, leaf: Array) -> Array | None:
        if leaf is cut[0][0] or leaf is cut[0][1]:
            return x if leaf is cut[0][0] else y
        return np.stack([as_leaf(path, dict(leaves_with_paths(own))[path]) for own in samples])

    batch: Sample = map_with_paths(stacked, samples[0])
    return batch


def _channels_last(labels: Array, part: Part) -> Array:
    return np.moveaxis(labels, 1, -1) if part.channels_first == labels.ndim - 1 > 0 else labels


def mask_weights(y: Tree, of_rows: Array, part: Part, axes: int, allocate: Allocate) -> Array:
    """The weight of its row for each pixel that is not void, while y is still a mask."""
    if not isinstance(y, np.ndarray) or y.ndim - axes not in (1, 2):
        return of_rows
    counts = ~are_void(_channels_last(y, part), NO_CLASS if part.void is None else part.void)
    if counts.ndim - axes == 2:
        counts = counts[..., 0] if counts.shape[-1] == 1 else np.asarray(counts.any(axis=-1))
    weights = allocate(counts.shape, np.dtype(np.float32))
    np.multiply(counts, of_rows.reshape(-1, *[1] * axes), out=weights, casting="unsafe")
    return weights


def picture_weights(y: Tree, weights: Array, part: Part, was_filled: bool) -> Array | None:
    """The weights that were cut with a batch, if they are still those of the pixels of y.

    `was_filled` says that y had one value wherever the weight is 0, which shows if it has moved.
    """
    maps = [_channels_last(leaf, part) for leaf in leaves(y) if leaf.ndim >= weights.ndim]
    if not maps:
        return None if y is None else weights.reshape(len(weights), -1).max(axis=1)
    fits = len(maps) == len(leaves(y))
    fits &= all(labels.shape[: weights.ndim] == weights.shape for labels in maps)
    if weights.all():
        return weights if fits else None
    if fits and not (was_filled and any(_has_moved(labels, weights) for labels in maps)):
        return weights
    raise ArgumentError(
        "Some pixels of these patches do not count, but a function has moved or resized y without "
        "the weights that say which. Move pixels with the steps of `ks.augment`, or choose a "
        "`size` that divides the scenes.",
        Fix("roles", '{"y": "mask"}', "if y holds classes"),
    )


def _has_moved(labels: Array, weights: Array) -> bool:
    """True if most of a patch's pixels without weight vary. A few may, after interpolation."""
    for row, own in zip(labels, weights, strict=True):
        places = np.flatnonzero(own == 0)
        uncounted = row[np.unravel_index(places[spread(len(places), _PIXELS_COMPARED)], own.shape)]
        if len(uncounted) and (uncounted != np.median(uncounted, axis=0)).mean() > 0.5:
            return True
    return False
