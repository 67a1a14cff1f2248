"""The small pictures that show an image with its mask or boxes, a sound, or a series."""

import colorsys
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from keras_stream._util.trees import Array

PANEL_COLOUR = (240, 241, 244)
_INK = (31, 104, 184)
_MASK_OPACITY = 0.5
_USUAL_VOID = 255
_MOST_LANES = 6
_DOT_RADIUS = 3
# Chosen by eye, since steps in hue alone give several greens.
_FIRST_COLOURS = (
    *((25, 220, 80), (255, 25, 25), (25, 95, 255), (255, 230, 0)),
    *((255, 25, 240), (0, 235, 235), (255, 140, 0), (140, 60, 220)),
)


def class_colour(number: int) -> tuple[int, int, int]:
    """The colour of a class in every picture. Golden-ratio steps keep neighbours far apart."""
    if number < 0 or number == _USUAL_VOID:
        return 255, 255, 255
    if number < len(_FIRST_COLOURS):
        return _FIRST_COLOURS[number]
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


def image_panel(
    pixels: Array, mask: Array | None, side: int, size: tuple[int, int] | None = None
) -> Image.Image:
    """A square picture of (height, width, channels) pixels, under a mask whose class 0 is clear.

    They get this width and height in it, or else the largest that fit.
    """
    transparent = pixels.shape[2] == 4 and pixels.dtype == np.uint8
    if transparent:
        bands = [0, 1, 2, 3]
    elif pixels.shape[2] > 2:
        bands = [0, 1, 2]
    else:
        bands = [0, 0, 0]
    image = Image.fromarray(np.ascontiguousarray(_as_bytes(pixels[..., bands])))
    scale = side / max(image.size)
    size = size or (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
    if transparent:
        image = Image.alpha_composite(Image.new("RGBA", size, PANEL_COLOUR), image).convert("RGB")
    if mask is not None:
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip(size[::-1], mask.shape, strict=True)
        )
        small = mask[np.ix_(rows, columns)]
        blended = np.array(image, np.float32)
        for number in np.unique(small[small != 0]).tolist():
            inside = small == number
            blended[inside] += _MASK_OPACITY * (class_colour(number) - blended[inside])
        image = Image.fromarray(blended.astype(np.uint8))
    panel = Image.new("RGB", (side, side), PANEL_COLOUR)
    panel.paste(image, ((side - size[0]) // 2, (side - size[1]) // 2))
    return panel


def wave_panel(samples: Array, side: int) -> Image.Image:
    """A square picture of (time, channels) samples, with a lane for each channel on one scale."""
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
        lows = np.minimum.reduceat(channel, starts)
        highs = np.maximum.reduceat(channel, starts)
        extremes = np.stack([lows, highs], axis=1)
        heights = (middle - extremes.ravel() * lane * 0.45).tolist()
        draw.line(list(zip(across, heights, strict=True)), fill=_INK)
    return panel


def draw_boxes(panel: Image.Image, size: tuple[int, ...], corners: Array, classes: Array) -> None:
    """Draw boxes on the panel of an image that has this height and width."""
    scale = panel.width / max(size)
    draw = ImageDraw.Draw(panel)
    margins = [(panel.width - round(side * scale)) // 2 for side in size[::-1]] * 2
    for box, number in zip(corners * scale + margins, classes.tolist(), strict=True):
        left, top, right, bottom = box.round().tolist()
        outline = left, top, max(left, right - 1), max(top, bottom - 1)
        draw.rectangle(outline, outline=class_colour(number), width=2)


def draw_instances(panel: Image.Image, objects: Iterable[tuple[Array, int]]) -> None:
    """Lay the mask of each object over the panel of its image, in the colour of its class."""
    for plane, number in objects:
        opacity = Image.fromarray((plane > 0) * np.uint8(255 * _MASK_OPACITY))
        size = [max(1, round(side * panel.width / max(plane.shape))) for side in opacity.size]
        left, top = ((panel.width - side) // 2 for side in size)
        opacity = opacity.resize(size, Image.Resampling.NEAREST)
        panel.paste(class_colour(number), (left, top), opacity)


def draw_keypoints(panel: Image.Image, size: tuple[int, ...], points: Array) -> None:
    """Draw a dot for each x, y and number. The colours show whether left and right are swapped."""
    scale = panel.width / max(size)
    draw = ImageDraw.Draw(panel)
    margins = [(panel.width - round(side * scale)) // 2 for side in size[::-1]]
    is_inside = ((points[:, :2] >= -0.5) & (points[:, :2] + 0.5 <= size[::-1])).all(axis=1)
    centres = (points[is_inside, :2] + 0.5) * scale + margins
    for (x, y), number in zip(centres.tolist(), points[is_inside, 2].tolist(), strict=True):
        dot = x - _DOT_RADIUS, y - _DOT_RADIUS, x + _DOT_RADIUS, y + _DOT_RADIUS
        draw.ellipse(dot, fill=class_colour(int(number)), outline=(0, 0, 0))


def series_panel(values: Array, side: int) -> Image.Image:
    """A square picture with a lane for each of the first few columns, each on its own scale."""
    lanes = np.nan_to_num(values.reshape(len(values), -1)[:, :_MOST_LANES].astype(np.float64))
    low, high = lanes.min(axis=0), lanes.max(axis=0)
    return wave_panel((lanes - (low + high) / 2) / np.where(high > low, high - low, 1), side)
