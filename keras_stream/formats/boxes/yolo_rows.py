"""The rows of YOLO's label files: a class, then a box or a polygon, and perhaps more."""

import contextlib
import itertools
import math
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.formats.boxes.annotations import MOST_CLASSES, ONLY_BOXES, Objects, Wanted
from keras_stream.formats.boxes.skeletons import as_triples
from keras_stream.formats.boxes.yolo import text_of
from keras_stream.media.outlines import of_polygons

ANY_CLASS = range(MOST_CLASSES)
_LONG_ROW = re.compile(rb"^[ \t]*+(?:\S++[ \t]++){6}\S.*", re.MULTILINE)
_ROWS_JUDGED = 500
_FEWEST_TELLING_ROWS = 10
_MOST_POINTS = 200
_MOSTLY, _PARTLY = 0.9, 0.5
_SLACK, _ROUNDING = 0.05, 0.004
"""As shares of the image or the box."""


class RowForm(NamedTuple):
    """What the rows of a set hold that have more than five numbers after their class."""

    after_box: int = 0
    """How many numbers, such as those of keypoints, follow a box. With none, rows are polygons."""
    are_scored: bool = False
    """Whether each polygon is followed by a confidence."""
    point_width: int = 0
    """How many numbers each keypoint has, if `kpt_shape` says so."""


def find_form(contents: Iterable[bytes], path: str) -> tuple[RowForm, Iterator[bytes]]:
    """The form of a set that declares none, judged by its first long rows, and all `contents`."""
    rest = iter(contents)
    seen: list[bytes] = []
    rows: list[list[float]] = []
    for content in rest:
        seen.append(content)
        for row in _LONG_ROW.findall(content.replace(b"\r", b"\n")):
            with contextlib.suppress(ValueError):  # `parse` tells of it.
                values = list(map(float, row.split()[1:]))
                if abs(sum(values)) < 1e30:
                    rows.append(values)
        if len(rows) >= _ROWS_JUDGED:
            break
    lengths = set(map(len, rows))
    if len(lengths) == 1 and _start_with_boxes(np.array(rows[:_ROWS_JUDGED]), path):
        form = RowForm(after_box=len(rows[0]) - 4)
    else:
        form = RowForm(are_scored=bool(rows) and all(length % 2 for length in lengths))
    return form, itertools.chain(seen, rest)


def _start_with_boxes(rows: Array, path: str) -> bool:
    """Whether rows of one length are boxes with more numbers, and not polygons.

    Raises:
        DataError: If they make sense both ways, or are too few to rule out chance.
    """
    centres, sides, after = rows[:, :2], rows[:, 2:4], rows[:, 4:]
    is_box = ((sides > 0) & (abs(centres - 0.5) + sides / 2 <= 0.5 + _SLACK)).all(axis=1)
    if is_box.mean() < _PARTLY:
        return False
    count = after.shape[1]
    paired = after[:, : count - count % 2]
    if ((paired == paired.round()) & ((paired == -1) | (paired >= 2))).any():
        return True  # No polygon has the -1 of an absent point, or the number of a track.
    outlines = np.hstack([centres, sides, paired]).reshape(len(rows), -1, 2)
    crosses = np.array([_crosses_itself(line[:_MOST_POINTS]) for line in outlines])
    are_many, are_sound = len(rows) >= _FEWEST_TELLING_ROWS, crosses.mean() <= _PARTLY
    if not crosses.any() and _are_surely_polygons(outlines):
        return False
    # A polygon at the edge of its image has a 0 or a 1 too, so a few of those settle nothing.
    has_visibilities = count % 3 == 0 and np.isin(after[:, 2::3], (0, 1, 2)).all()
    if has_visibilities and (are_many or not are_sound or (after == 2).any()):
        return True
    # One object that is tracked throughout has its confidence, and always the same number.
    is_one_track = count == 2 and np.isin(after[:, 1], (0, 1)).all()
    if is_one_track and are_many:
        return True
    inside = {width: _share_inside(rows, width) for width in (2, 3) if count % width <= 1}
    width = 3 if has_visibilities else max(inside, key=inside.__getitem__)
    fit = min(is_box.mean(), inside[width])
    if fit < _PARTLY and not (has_visibilities or is_one_track):
        return False
    if are_many:
        # As a corner of a polygon, a box's width and height would lie far from the others.
        is_far = (abs(sides - centres) > sides / 2).any(axis=1)
        if fit >= _MOSTLY and (crosses | is_far).mean() > _PARTLY:
            return True
        # A triangle cannot cross itself, so its being sound says nothing against one keypoint.
        if are_sound and (count > 3 or fit < _MOSTLY):
            return False
    raise DataError(
        f"The rows of {path!r} may be polygons, or boxes with {counted(count // width, 'point')} "
        f"each. For boxes, add `kpt_shape: [{count // width}, {width}]` to the set's YAML file. "
        "For polygons, repeat the first point at the end of one of them."
    )


def _are_surely_polygons(outlines: Array) -> bool:
    """Whether all end where they start, or all are turned boxes, as no keypoints do by chance."""
    corners = outlines.shape[1]
    if corners > 3 and (outlines[:, 0] == outlines[:, -1]).all():
        return True
    if corners != 4:
        return False
    first, second, third, fourth = outlines.swapaxes(0, 1)
    return bool((abs((second - first) - (third - fourth)) <= _ROUNDING).all())


def _share_inside(rows: Array, width: int) -> float:
    """The share of keypoints of `width` numbers that lie in their boxes. (0, 0) is no point."""
    count = (rows.shape[1] - 4) // width
    points = rows[:, 4 : 4 + count * width].reshape(len(rows), count, width)[..., :2]
    centres, sides = rows[:, None, :2], rows[:, None, 2:4]
    is_inside: Any = (abs(points - centres) <= sides * (0.5 + _SLACK)).all(axis=2)
    is_marked = points.any(axis=2)
    return float(is_inside[is_marked].mean()) if is_marked.any() else 1.0


def _crosses_itself(outline: Array) -> bool:
    edges = np.roll(outline, -1, axis=0) - outline
    offsets = outline[None] - outline[:, None]
    side = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    straddles = side * np.roll(side, -1, axis=1) < -1e-12
    return bool((straddles & straddles.T).any())


def parse(
    content: bytes, path: str, known: Container[int], form: RowForm, wanted: Wanted = ONLY_BOXES
) -> Objects:
    """The boxes in one image's text file. `known` has the numbers of the classes."""
    corners, classes, outlines, keypoints = [], [], [], []
    number = 1
    try:
        for number, line in enumerate(text_of(content).splitlines(), 1):  # noqa: B007
            if not (words := line.split()):
                continue
            kind = float(words[0])
            if not (kind.is_integer() and int(kind) in known):
                raise ValueError(f"{kind:g} is not the number of one of the classes")
            shape = _shape(words[1:], form)
            corners.append(_corners(shape))
            classes.append(int(kind))
            if wanted.masks:
                outlines.append(of_polygons([shape]) if len(shape) > 4 else b"")
            if wanted.keypoints:
                keypoints.append(_keypoints(words[5 : 5 + form.after_box], form.point_width))
    except ValueError as error:
        return Objects(problem=f"line {number} of {path!r} is no YOLO box ({error!s:.200})")
    return Objects((0, 0), corners, classes, outlines=outlines, keypoints=keypoints)


def has_boxes(content: bytes) -> bool:
    """True if a text file starts with a row of any form."""
    first = next(filter(None, map(bytes.split, content[:1000].splitlines())), [])
    return bool(parse(b" ".join(first[:5]), "", ANY_CLASS, RowForm()).classes)


def _shape(words: list[str], form: RowForm) -> list[float]:
    """The numbers of a row's box or polygon, without what follows them."""
    count = len(words)
    if count < 4:
        raise ValueError("expected a class and 4 numbers, or a class and the points of a polygon")
    if form.after_box and count > 4:
        if count - 4 not in (form.after_box, form.after_box + 1):
            raise ValueError(f"expected {form.after_box} numbers after the box, found {count - 4}")
        return list(map(float, words[:4]))
    values = list(map(float, words))
    if count % 2:
        if count == 5 and words[0].isdigit() and not words[-1].isdigit():
            raise ValueError("expected the box after the class, found a whole number between them")
        last = values.pop()
        is_confidence = (count == 5 or form.are_scored) and 0 <= last <= 1
        if not (is_confidence or words[-1].isdigit()):
            raise ValueError(f"its last number, {last:g}, is no confidence and no track's number")
    return values


def _keypoints(words: list[str], width: int) -> Array:
    points = as_triples(list(map(float, words)), width)
    if (farthest := np.abs(points[:, :2]).max(initial=0)) >= 2:
        raise ValueError(f"expected keypoints as shares of the image, found {farthest:g}")
    return points


def _corners(values: list[float]) -> tuple[float, ...]:
    if not (min(values) > -1 and max(values) < 2 and math.isfinite(sum(values))):
        odd = next(value for value in values if not -1 < value < 2)
        raise ValueError(f"expected shares of the image from 0 to 1, found {odd:g}")
    if len(values) > 4:
        across, down = values[::2], values[1::2]
        return min(across), min(down), max(across), max(down)
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
