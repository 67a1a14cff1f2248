"""One sample to the small pictures and the words that show it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from keras_stream._util.checks import counted
from keras_stream._util.trees import Array, TreePath, leaves_with_paths, spread
from keras_stream.loader.worker.steps import Roles
from keras_stream.media.boxes import to_corners
from keras_stream.media.volume.volume import spelled
from keras_stream.parts import VOLUME_ROLES, BoxRole, Role
from keras_stream.preview.panels import (
    draw_boxes,
    draw_instances,
    draw_keypoints,
    image_panel,
    series_panel,
    wave_panel,
)
from keras_stream.preview.slices import slice_panels, slices_of, telling_places
from keras_stream.roles import are_coordinates, fits
from keras_stream.source import Sample

_SHORTEST_WAVE = 16
_LONGEST_BYTES = 32
_LONGEST_TEXT = 200
_MOST_SPELLED = 8
_MOST_PANELS = 4
_FRAMES_SHOWN = 3
_MOST_MASK_CLASSES = 64
_MOST_VOLUMES = 2


@dataclasses.dataclass
class Cell:
    """The pictures of one sample, and what is written under them."""

    panels: list[Image.Image]
    label: str
    key: str
    classes: set[int] = dataclasses.field(default_factory=set)
    failed: bool = False


def _is_numeric(value: Array) -> bool:
    return bool(value.size) and (value.dtype.kind in "biuf" or value.dtype.name == "bfloat16")


def _as_wave(value: Array) -> Array | None:
    if not _is_numeric(value) or value.ndim not in (1, 2):
        return None
    value = value.reshape(len(value), -1)
    return value if value.shape[1] <= 8 and len(value) >= _SHORTEST_WAVE * value.shape[1] else None


def _as_image(value: Array) -> Array | None:
    if not _is_numeric(value) or value.ndim < 2 or _as_wave(value) is not None:
        return None
    while value.ndim > 3:  # A clip or a volume shows its middle frame.
        value = value[len(value) // 2]
    if value.ndim == 3 and value.shape[0] in (1, 3, 4) and min(value.shape[1:]) > 4:
        return np.moveaxis(value, 0, -1)
    return np.atleast_3d(value)


def _as_mask(target: Array, image: Array, is_mask: bool) -> Array | None:
    if target.shape[:2] != image.shape[:2]:
        return None
    if target.shape[2] > 1:
        one_hot = np.isin(target, (0, 1)).all() and (target.sum(axis=2) <= 1).all()
        return target.argmax(axis=2) if one_hot or is_mask else None
    values = np.unique(target).astype(np.float64)
    whole = np.isfinite(values).all() and (values == np.rint(values)).all()
    # Many values mean a grey image, such as a depth map.
    few = is_mask or len(values) <= _MOST_MASK_CLASSES
    return target[..., 0].astype(np.int64) if whole and few else None


def _as_text(item: object) -> str:
    if isinstance(item, bytes) and len(item) > _LONGEST_BYTES:
        return f"<{len(item):,} bytes>"
    text = str(item)
    return f"{text[:_LONGEST_TEXT]}..." if len(text) > _LONGEST_TEXT else text


def _spell(value: Array, names: Sequence[str] | None) -> str:
    if not _is_numeric(value):
        return " ".join(map(_as_text, value.ravel()[:8].tolist()))
    flat = value.ravel()
    if names and value.ndim <= 1:
        if flat.size == 1 and 0 <= flat[0] < len(names) and flat[0] == int(flat[0]):
            return names[int(flat[0])]
        if flat.size == len(names) and np.isin(flat, (0, 1)).all():
            return ", ".join(names[at] for at in np.flatnonzero(flat).tolist()) or "no class"
        if flat.size == len(names) and flat.min() >= 0 and abs(flat.sum() - 1) < 1e-3:  # Mixed.
            shares = [at for at in np.argsort(-flat)[:3].tolist() if flat[at] >= 0.005]
            return ", ".join(f"{flat[at]:.0%} {names[at]}" for at in shares)
    items = flat[:_MOST_SPELLED].tolist()
    text = " ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
    return f"{text} ..." if flat.size > _MOST_SPELLED else text


def _boxes(sample: Sample, roles: Roles, size: Any) -> tuple[Array, Array] | None:
    """The corners and classes of a sample's boxes, without padding; `None` if it has none."""
    parts = list(leaves_with_paths(sample))
    found = [
        to_corners(np.reshape(leaf, (-1, 4)), role, size)
        for path, leaf in parts
        if isinstance(role := roles.get(path), BoxRole) and fits(role, np.shape(leaf))
    ]
    if not found:
        return None
    corners = np.concatenate(found)
    for path, classes in parts:
        if roles.get(path) is Role.BOX_CLASSES and len(classes) == len(corners):
            return corners[classes >= 0], classes[classes >= 0]
    corners = corners[(corners[:, 2:] > corners[:, :2]).all(axis=1)]
    return corners, np.zeros(len(corners), np.int32)


def _keypoints(values: Array) -> Array:
    """The x, y and number of each point that is visible."""
    is_flat = values.ndim == 1 and len(values) != 3
    points = values.reshape(-1, 2 if is_flat else values.shape[-1]).astype(np.float64)
    numbers = np.arange(len(points)) % max(1, values.shape[-2] if values.ndim > 1 else len(points))
    is_shown = np.isfinite(points).all(axis=1) & (points[:, 2:] != 0).all(axis=1)
    shown: Array = np.column_stack([points[:, :2], numbers])[is_shown]
    return shown


def _instances(sample: Sample, roles: Roles, size: tuple[int, ...]) -> list[tuple[Array, int]]:
    """The mask and class of each object."""
    by_role = {roles.get(path): np.asarray(leaf) for path, leaf in leaves_with_paths(sample)}
    if (planes := by_role.get(Role.INSTANCES)) is None or planes.shape[1:] != size:
        return []
    classes = by_role.get(Role.BOX_CLASSES, np.zeros(0))
    numbers = classes.tolist() if len(classes) == len(planes) else range(len(planes))
    return list(zip(planes, numbers, strict=True))


def _volume_cell(
    volumes: Sequence[tuple[Array, bool]], side: int, spacing: Sequence[float] | None, void: Any
) -> Cell:
    """Slices of the first volumes. Each comes with whether it is declared as a mask."""
    first, mask, shown = volumes[0][0], None, [volumes[0][0]]
    for voxels, is_mask in volumes[1:]:
        if mask is None and is_mask and voxels.shape[:3] == first.shape[:3]:
            mask = voxels.argmax(axis=3) if voxels.shape[3] > 1 else voxels[..., 0]
        else:
            shown.append(voxels)
    places = telling_places(first.shape, mask, void)
    masks = None
    if mask is not None:
        masks = [np.nan_to_num(own).round().astype(np.int64) for own in slices_of(mask, places)]
    extent, panels = np.multiply(first.shape[:3], spacing or 1).tolist(), []
    for at, voxels in enumerate(shown[:_MOST_VOLUMES]):
        own = np.multiply(places, voxels.shape[:3]) // first.shape[:3]
        panels += slice_panels(slices_of(voxels, own.tolist()), None if at else masks, extent, side)
    label = f"{spelled(first.shape[:3])} voxels"
    if spacing:
        label += f" of {spelled(np.round(spacing, 3))} mm"
    classes = {int(number) for own in masks or () for number in np.unique(own)} - {0}
    return Cell(panels, label, "", classes)


@dataclasses.dataclass
class _Contents:
    """The parts of a sample, sorted by how each is shown."""

    volumes: list[tuple[Array, bool]] = dataclasses.field(default_factory=list)
    """Each with whether it is a mask."""
    images: list[Array] = dataclasses.field(default_factory=list)
    mask: Array | None = None
    """The classes to lay over the first image."""
    points: list[Array] = dataclasses.field(default_factory=list)
    waves: list[Array] = dataclasses.field(default_factory=list)
    series: list[Array] = dataclasses.field(default_factory=list)
    words: list[str] = dataclasses.field(default_factory=list)


def _contents(sample: Sample, class_names: Mapping[TreePath, list[str]], roles: Roles) -> _Contents:
    held = _Contents()
    for path, leaf in leaves_with_paths(sample[:2]):
        value = np.asarray(leaf, object if isinstance(leaf, bytes) else None)
        is_target = path[0] == 1
        role = roles.get(path, Role.UNKNOWN)
        if are_coordinates(role) and not fits(role, value.shape):
            role = Role.UNKNOWN  # A function for batches has made something else of them.
        if role is Role.KEYPOINTS:
            held.points.append(_keypoints(value))
            continue
        if role in (Role.PRESENCE, Role.BOX_CLASSES, Role.INSTANCES) or isinstance(role, BoxRole):
            continue
        is_on_grid = bool(held.volumes) and value.shape[:3] == held.volumes[0][0].shape[:3]
        if (role in VOLUME_ROLES or is_on_grid) and fits(Role.VOLUME, value.shape) and value.size:
            is_mask = role is Role.VOLUME_MASK or (
                role is not Role.VOLUME and is_target and value.dtype.kind in "biu"
            )
            held.volumes.append((value.reshape(*value.shape[:3], -1), is_mask))
            continue
        if role is Role.IMAGE and value.ndim == 4 and len(value):
            held.images += list(value[spread(len(value), _FRAMES_SHOWN)])
            continue
        if role is Role.SERIES and len(value) > 1:
            held.series.append(value)
            continue
        image, wave = _as_image(value), _as_wave(value)
        if role in (Role.IMAGE, Role.MASK) and value.ndim == 3:
            image = value
        elif role is Role.AUDIO:
            image = None
            wave = value.reshape(len(value), -1)
        elif role in (Role.CLASS, Role.NUMBERS, Role.TOKENS, Role.SERIES):
            image = wave = None
        elif image is not None and is_target and min(image.shape[:2]) <= 4:
            image = None
        if image is not None:
            may_be_mask = held.images and (is_target or role is Role.MASK)
            as_mask = _as_mask(image, held.images[0], role is Role.MASK) if may_be_mask else None
            if held.mask is None and as_mask is not None:
                held.mask = as_mask
            else:
                held.images.append(image)
        elif wave is not None and (not is_target or value.ndim == 2):
            held.waves.append(wave)
        else:
            names = class_names.get(path, class_names.get(path[:1]))
            text = _spell(value, None if role is Role.TOKENS else names)
            text = f"{path[-1]}: {text}" if isinstance(path[-1], str) else text
            held.words.insert(0 if path == (1,) else len(held.words), text)
    return held


def make_cell(
    sample: Sample,
    key: str,
    class_names: Mapping[TreePath, list[str]],
    roles: Roles,
    side: int,
    spacing: Sequence[float] | None = None,
    void: int | None = None,
) -> Cell:
    """`spacing` is that of a volume's voxels, and `void` the number in its mask for no class."""
    held = _contents(sample, class_names, roles)
    if held.volumes:
        cell = _volume_cell(held.volumes, side, spacing, void)
        return dataclasses.replace(cell, label=" | ".join([*held.words, cell.label]), key=key)
    classes = set() if held.mask is None else set(np.unique(held.mask).tolist()) - {0}
    panels = [
        image_panel(image, None if at else held.mask, side)
        for at, image in enumerate(held.images[:_MOST_PANELS])
    ]
    panels += [wave_panel(wave, side) for wave in held.waves[: _MOST_PANELS - len(panels)]]
    panels += [series_panel(values, side) for values in held.series[: _MOST_PANELS - len(panels)]]
    if held.images:
        draw_instances(panels[0], _instances(sample, roles, held.images[0].shape[:2]))
    if held.images and (boxes := _boxes(sample, roles, held.images[0].shape[:2])):
        draw_boxes(panels[0], held.images[0].shape[:2], *boxes)
        held.words.insert(0, counted(len(boxes[1]), "box", "boxes"))
        if Role.BOX_CLASSES in roles.values():
            classes |= set(boxes[1].tolist())
    if held.points:
        if held.images:
            draw_keypoints(panels[0], held.images[0].shape[:2], np.concatenate(held.points))
        held.words.insert(0, counted(sum(map(len, held.points)), "keypoint"))
    return Cell(panels, " | ".join(held.words), key, classes)
