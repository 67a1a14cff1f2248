"""Decides, from shapes and values, what in a sample is an image, a mask, a wave or a label."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from PIL import Image

from keras_stream.preview.panels import image_panel, wave_panel
from keras_stream.source import Sample
from keras_stream.tree import Array, leaves_with_paths

_SHORTEST_WAVE = 16
_LONGEST_BYTES = 32
_MOST_PANELS = 4
_MOST_MASK_CLASSES = 64


@dataclasses.dataclass
class Cell:
    """The pictures of one sample, and what is written under them."""

    panels: list[Image.Image]
    label: str
    key: str
    mask_classes: set[int] = dataclasses.field(default_factory=set)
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
    return f"{item!s:.200}"


def _spell(value: Array, names: Sequence[str] | None) -> str:
    if not _is_numeric(value):
        return " ".join(map(_as_text, value.ravel()[:8].tolist()))
    flat = value.ravel()
    if names and value.ndim <= 1:
        if flat.size == 1 and 0 <= flat[0] < len(names) and flat[0] == int(flat[0]):
            return names[int(flat[0])]
        if flat.size == len(names) and np.isin(flat, (0, 1)).all():
            return ", ".join(names[at] for at in np.flatnonzero(flat).tolist()) or "no class"
    items = flat[:8].tolist()
    text = " ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
    return text + " ..." * (flat.size > 8)


def make_cell(
    sample: Sample, key: str, class_names: Sequence[str] | None, has_masks: bool, side: int
) -> Cell:
    images: list[Array] = []
    waves: list[Array] = []
    words: list[str] = []
    mask = None
    for path, leaf in leaves_with_paths(sample[:2]):
        value = np.asarray(leaf, object if isinstance(leaf, bytes) else None)
        is_target = path[0] == 1
        if (image := _as_image(value)) is not None and (not is_target or min(image.shape[:2]) > 4):
            found = _as_mask(image, images[0], has_masks) if is_target and images else None
            if mask is None and found is not None:
                mask = found
            else:
                images.append(image)
        elif (wave := _as_wave(value)) is not None and (not is_target or value.ndim == 2):
            waves.append(wave)
        else:
            text = _spell(value, class_names if is_target else None)
            text = f"{path[-1]}: {text}" if isinstance(path[-1], str) else text
            words.insert(0 if path == (1,) else len(words), text)
    panels = [
        image_panel(image, None if at else mask, side)
        for at, image in enumerate(images[:_MOST_PANELS])
    ]
    panels += [wave_panel(wave, side) for wave in waves[: _MOST_PANELS - len(panels)]]
    classes = set() if mask is None else set(np.unique(mask).tolist()) - {0}
    return Cell(panels, " | ".join(words), key, classes)
