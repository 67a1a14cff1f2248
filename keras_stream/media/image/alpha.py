"""Keeps a drawing visible when its alpha is not read. `layers/tf_images.py` has the same rule.

Dropping alpha leaves a photo or a cut-out whole, and is right where the band holds other data. But
a drawing is often stored as black ink on a black that is clear, so that only alpha has its shapes.
"""

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError, Fix

GRID_SIDE = 32
"""A grid of at most so many rows and columns settles most images."""
LEAST_CLEAR = 1 / 16
"""The share of that grid which must be clear, to be a ground."""
REACH = 2
"""An outline is measured over so many pixels, to get past its smoothed edge."""
LEAST_HIDDEN = 1 / 4
"""The share of the outline which only alpha shows in a drawing."""
LIGHT_INK = 3 / 4
"""Ink of this brightness gets a black ground, and any other a white one."""


def on_a_ground(pixels: Array) -> Array:
    """A drawing's colours, laid on white or black. Any other image is returned as it is."""
    if pixels.dtype.kind != "u":
        if _is_only_in_alpha(pixels):
            raise DataError(
                f"the picture is only in its alpha band, and {pixels.dtype} has no range to "
                "blend it by.",
                Fix("color_mode", "None", "to keep all bands"),
            )
        return pixels
    top = (1 << 8 * pixels.itemsize) - 1
    ink = pixels[0, :1, :-1] if _is_only_in_alpha(pixels) else _hidden_ink(pixels, top)
    if ink is None:
        return pixels
    ground = 0 if ink.mean() >= LIGHT_INK * top else top
    alpha = pixels[..., -1].astype(f"u{min(8, 2 * pixels.itemsize)}")
    behind = ground * (top - alpha) + top // 2
    blended = np.empty_like(pixels[..., :-1], order="C")
    for band in range(blended.shape[2]):  # NumPy is slow along a short last axis.
        blended[..., band] = (pixels[..., band] * alpha + behind) // top
    return blended


def _is_only_in_alpha(pixels: Array) -> bool:
    """True if all pixels have one colour, but differ in alpha."""
    first = pixels[0, 0]
    middle_row = pixels[len(pixels) // 2]  # It settles most images, so it is looked at first.
    if not (middle_row[:, 0] == first[0]).all():
        return False
    if (pixels[..., -1] == first[-1]).all():
        return False
    return all((pixels[..., band] == value).all() for band, value in enumerate(first[:-1]))


def _hidden_ink(pixels: Array, top: int) -> Array | None:
    """The colours along the outline that equal the clear ground beside them, if there are many."""
    height, width = pixels.shape[:2]
    grid = pixels[:: height // GRID_SIDE + 1, :: width // GRID_SIDE + 1, -1]
    if grid.size - np.count_nonzero(grid) < LEAST_CLEAR * grid.size:
        return None
    alpha = np.ascontiguousarray(pixels[..., -1])
    clear, solid = alpha == 0, alpha > top // 2
    inks, grounds = [], []
    for near, far in (np.s_[:-REACH], np.s_[REACH:]), (np.s_[:, :-REACH], np.s_[:, REACH:]):
        for inside, outside in (near, far), (far, near):
            outline = solid[inside] & clear[outside]
            places = np.unravel_index(np.flatnonzero(outline), outline.shape)
            inks.append(pixels[inside][places])
            grounds.append(pixels[outside][places])
    ink, ground = (np.concatenate(side)[:, :-1].astype(np.int64) for side in (inks, grounds))
    hidden = ink[np.abs(ink - ground).max(axis=1) <= top // 255]
    return hidden if len(hidden) >= max(1, LEAST_HIDDEN * len(ink)) else None


def straightened(pixels: Array) -> Array:
    """Divide out the alpha by which the colours were multiplied."""
    top = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    alpha = pixels[..., -1:]
    colour = pixels[..., :-1] * (top / np.where(alpha > 0, alpha, top))
    if pixels.dtype.kind != "f":
        colour = np.minimum(np.rint(colour), top)
    return np.concatenate([colour.astype(pixels.dtype), alpha], axis=2)
