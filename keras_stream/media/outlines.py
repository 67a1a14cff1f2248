"""The mask of one object as a few bytes, which are drawn only at the size that is wanted.

The first byte tells the kind. Polygons are float32 points, each polygon ended by a point of NaN.
Runs are uint32: the height, the width, and the lengths of COCO's runs down the columns.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError

_POLYGONS, _RUNS = b"P", b"R"
# pycocotools finds the edges of a polygon on a grid that is this much finer than the pixels.
_FINE = 5
# Decimals that lie on a line of that grid may fall just short of it in float32.
_NUDGE = 1e-3
_FARTHEST = 1e8


def of_polygons(polygons: Iterable[Any]) -> bytes:
    """Each polygon is a row x, y, x, y, ... One of under three points covers nothing."""
    parts = [_POLYGONS]
    for polygon in polygons:
        values = np.array(polygon, np.float64)
        if values.ndim != 1 or len(values) % 2 or not (np.abs(values) < _FARTHEST).all():
            raise ValueError("a polygon must be a list of finite numbers x, y, x, y, ...")
        if len(values) >= 6:
            parts.append(np.append(values, (np.nan, np.nan)).astype(np.float32).tobytes())
    return b"".join(parts)


def of_runs(size: Sequence[int], counts: Any) -> bytes:
    """`counts` are the lengths of the runs, as a list or as COCO's compressed text."""
    height, width = map(int, size)
    runs = _expanded(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    is_sound = runs.ndim == 1 and min(height, width) > 0 and height * width < 1 << 32
    if not (is_sound and ((runs >= 0) & (runs < 1 << 32)).all() and runs.sum() == height * width):
        raise ValueError(f"its runs do not add up to the {height} x {width} pixels of its `size`")
    return _RUNS + np.append((height, width), runs).astype(np.uint32).tobytes()


def of_pixels(mask: Array) -> bytes:
    flat = mask.ravel("F") != 0
    changes = np.flatnonzero(np.diff(flat, prepend=False))
    return of_runs(mask.shape, np.diff(changes, prepend=0, append=len(flat)))


def _expanded(text: str) -> Array:
    """Each character has five bits of a signed number, and a sixth that says that more follow."""
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its `counts` are not COCO's compressed runs")
    lasts = np.flatnonzero(codes < 32)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts - lengths + 1
    shifts = 5 * (np.arange(len(codes)) - firsts.repeat(lengths))
    runs: Array = np.add.reduceat((codes & 31) << shifts, firsts)
    runs -= (codes[lasts] >> 4) << (5 * lengths)
    # From the fourth on, each is stored as its difference from the last run of the same value.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def draw(outline: Array, size: tuple[int, int], unit: Array, matrix: Array, out: Array) -> None:
    """Set the object's pixels in `out` to 1.

    It was marked in an image of this `size`, and `unit` makes pixels of a polygon's x and y. The
    `matrix` takes those pixels to `out`, and may only scale, shift, flip and turn by quarters.
    """
    content = outline.tobytes()
    if content[:1] == _RUNS:
        _draw_runs(np.frombuffer(content[1:], np.uint32), size, matrix, out)
        return
    points = np.frombuffer(content[1:], np.float32).reshape(-1, 2)
    start = 0
    for end in np.flatnonzero(np.isnan(points[:, 0])).tolist():
        _fill((points[start:end] * unit) @ matrix[:, :2].T + matrix[:, 2], out)
        start = end + 1


def _draw_runs(numbers: Array, size: tuple[int, int], matrix: Array, out: Array) -> None:
    height, width = numbers[:2].tolist()
    if (height, width) != size:
        raise DataError(
            f"one of its masks is for an image of {height} x {width}, but its boxes are for one "
            f"of {size[0]} x {size[1]}."
        )
    values = (np.arange(len(numbers) - 2) % 2).astype(np.uint8)
    mask = values.repeat(numbers[2:]).reshape(width, height)
    if matrix[0, 0]:
        mask = mask.T
    for axis, row in enumerate(matrix[::-1]):
        centres = (np.arange(out.shape[axis]) + 0.5 - row[2]) / (row[0] + row[1])
        mask = mask.take(centres.astype(np.intp), axis, mode="clip")
    out |= mask


def _fill(points: Array, out: Array) -> None:
    """Fill the pixels that pycocotools does: in each column, those between two crossing edges."""
    fine = points * _FINE + 0.5
    fine = np.trunc(fine + np.copysign(_NUDGE, fine))
    starts, ends = fine, np.roll(fine, -1, axis=0)
    sides = np.abs(ends - starts)
    is_steep = sides[:, 1] > sides[:, 0]
    runs_back = np.where(is_steep, starts[:, 1] > ends[:, 1], starts[:, 0] > ends[:, 0])[:, None]
    starts, ends = np.where(runs_back, ends, starts), np.where(runs_back, starts, ends)
    # An edge crosses the columns whose middle lies between its ends.
    across = np.sort([starts[:, 0], ends[:, 0]], axis=0)
    first, after = np.ceil((across - _FINE // 2) / _FINE).clip(0, out.shape[1]).astype(np.intp)
    counts = after - first
    edges = np.arange(len(fine)).repeat(counts)
    if not len(edges):
        return
    columns = np.arange(len(edges)) + (first - counts.cumsum() + counts)[edges]
    (left, top), (dx, dy) = starts[edges].T, (ends - starts)[edges].T
    along = columns * _FINE + _FINE // 2 - left
    on_flat = np.trunc(top + dy / dx * (along + (dy < 0)) + 0.5)
    steps = (along + 0.5) * dy / dx
    on_steep = top + np.where(dx > 0, np.ceil(steps) - 1, np.floor(steps))
    heights = (np.where(is_steep[edges], on_steep, on_flat) + 0.5) / _FINE - 0.5
    rows = np.ceil(heights.clip(0, out.shape[0])).astype(np.intp)
    window = out[rows.min() : rows.max(), columns.min() : columns.max() + 1]
    crossings = np.zeros((len(window) + 1, window.shape[1]), np.uint8)
    np.bitwise_xor.at(crossings, (rows - rows.min(), columns - columns.min()), np.uint8(1))
    window |= np.bitwise_xor.accumulate(crossings[:-1], axis=0)
