"""One sample to the small pictures and the words that show it."""

import colorsys
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from keras_stream._util.trees import Array, Path, leaves_with_paths
from keras_stream.loader.steps import Roles
from keras_stream.source import Role, Sample

PANEL_COLOUR = (240, 241, 244)
_INK = (31, 104, 184)
_MASK_OPACITY = 0.5
_USUAL_VOID = 255


def class_colour(number: int) -> tuple[int, int, int]:
    """The same in every picture. Golden-ratio steps keep neighbouring numbers far apart."""
    if number < 0 or number == _USUAL_VOID:
        return 255, 255, 255
    red, green, blue = colorsys.hsv_to_rgb((number - 1) * 0.618034 % 1, 0.9, 1)
    return int(red * 255), int(green * 255), int(blue * 255)


def _as_bytes(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    # The usual ranges are kept, so that a change of brightness shows. Others are stretched.
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and 32 < high <= 255:
        low, high = 0, 255
    scaled = np.nan_to_num((values - low) / (high - low or 1), posinf=1, neginf=0)
    return np.asarray(np.rint(scaled * 255), np.uint8)


def image_panel(pixels: Array, mask: Array | None, side: int) -> Image.Image:
    """`pixels` is (height, width, channels). Class 0 of `mask` is left clear."""
    transparent = pixels.shape[2] == 4 and pixels.dtype == np.uint8
    bands = [0, 1, 2, 3] if transparent else [0, 1, 2] if pixels.shape[2] > 2 else [0, 0, 0]
    image = Image.fromarray(np.ascontiguousarray(_as_bytes(pixels[..., bands])))
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
    if transparent:
        image = Image.alpha_composite(Image.new("RGBA", size, PANEL_COLOUR), image).convert("RGB")
    if mask is not None:
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip(size[::-1], mask.shape, strict=True)
        )
        small, blended = mask[np.ix_(rows, columns)], np.array(image, np.float32)
        for number in np.unique(small[small != 0]).tolist():
            inside = small == number
            blended[inside] += _MASK_OPACITY * (class_colour(number) - blended[inside])
        image = Image.fromarray(blended.astype(np.uint8))
    panel = Image.new("RGB", (side, side), PANEL_COLOUR)
    panel.paste(image, ((side - size[0]) // 2, (side - size[1]) // 2))
    return panel


def wave_panel(samples: Array, side: int) -> Image.Image:
    """`samples` is (time, channels); each channel gets a lane, scaled to the common peak."""
    panel = Image.new("RGB", (side, side), PANEL_COLOUR)
    draw = ImageDraw.Draw(panel)
    values = np.nan_to_num(samples.astype(np.float64), posinf=0, neginf=0)
    values /= np.abs(values).max() or 1
    lane = side / values.shape[1]
    starts = np.unique(np.arange(side) * len(values) // side)
    across = np.linspace(0, side - 1, len(starts)).repeat(2).tolist()
    for number, channel in enumerate(values.T):
        middle = (number + 0.5) * lane
        draw.line([(0, middle), (side, middle)], fill=(200, 203, 210))
        # The extremes of each column, because taking every n-th value would lose peaks.
        extremes = np.stack([f.reduceat(channel, starts) for f in (np.minimum, np.maximum)], 1)
        heights = (middle - extremes.ravel() * lane * 0.45).tolist()
        draw.line(list(zip(across, heights, strict=True)), fill=_INK)
    return panel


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
        if flat.size == len(names) and flat.min() >= 0 and abs(flat.sum() - 1) < 1e-3:  # Mixed.
            shares = [at for at in np.argsort(-flat)[:3].tolist() if flat[at] >= 0.005]
            return ", ".join(f"{flat[at]:.0%} {names[at]}" for at in shares)
    items = flat[:8].tolist()
    text = " ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
    return text + " ..." * (flat.size > 8)


def make_cell(
    sample: Sample, key: str, class_names: Mapping[Path, list[str]], roles: Roles, side: int
) -> Cell:
    images: list[Array] = []
    waves: list[Array] = []
    words: list[str] = []
    mask = None
    for path, leaf in leaves_with_paths(sample[:2]):
        value = np.asarray(leaf, object if isinstance(leaf, bytes) else None)
        is_target = path[0] == 1
        role = roles.get(path, Role.UNKNOWN)
        if role is Role.PRESENCE:
            continue
        image, wave = _as_image(value), _as_wave(value)
        if role in (Role.IMAGE, Role.MASK) and value.ndim == 3:
            image = value
        elif role is Role.AUDIO:
            image, wave = None, value.reshape(len(value), -1)
        elif role in (Role.CLASS, Role.NUMBERS, Role.TOKENS):
            image = wave = None
        elif image is not None and is_target and min(image.shape[:2]) <= 4:
            image = None
        if image is not None:
            may_be_mask = images and (is_target or role is Role.MASK)
            found = _as_mask(image, images[0], role is Role.MASK) if may_be_mask else None
            if mask is None and found is not None:
                mask = found
            else:
                images.append(image)
        elif wave is not None and (not is_target or value.ndim == 2):
            waves.append(wave)
        else:
            text = _spell(
                value,
                None if role is Role.TOKENS else class_names.get(path, class_names.get(path[:1])),
            )
            text = f"{path[-1]}: {text}" if isinstance(path[-1], str) else text
            words.insert(0 if path == (1,) else len(words), text)
    panels = [
        image_panel(image, None if at else mask, side)
        for at, image in enumerate(images[:_MOST_PANELS])
    ]
    panels += [wave_panel(wave, side) for wave in waves[: _MOST_PANELS - len(panels)]]
    classes = set() if mask is None else set(np.unique(mask).tolist()) - {0}
    return Cell(panels, " | ".join(words), key, classes)
