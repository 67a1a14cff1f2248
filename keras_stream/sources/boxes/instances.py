"""The masks and keypoints of one image's objects, where decoding has taken the image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.formats.boxes.annotations import Annotations
from keras_stream.media import keypoints, outlines
from keras_stream.media.boxes import Size, chained, extent
from keras_stream.media.image.geometry import Box, Geometry
from keras_stream.media.image.options import ImageOptions


class Placement(NamedTuple):
    """How an image that was labelled becomes a sample. The cache keeps it in place of masks."""

    height: int
    width: int
    """The size in the file, as `exif_transpose` gives it."""
    rows: int
    columns: int
    """The size that it was decoded at."""
    turn: int = 1
    """The orientation that makes the labels fit that image."""
    is_stretched: bool = False
    """True if some outlines are scaled to a declared size whose sides are swapped."""

    @property
    def drawn(self) -> Size:
        """The size of the image that was labelled."""
        return (self.width, self.height) if self.turn > 4 else (self.height, self.width)

    def fitting(self, options: ImageOptions) -> Geometry:
        return options.for_size(self.height, self.width).geometry(self.rows, self.columns)

    def matrix(self, options: ImageOptions) -> Array:
        """Takes a place in the image that was labelled to one in the sample."""
        turning = Geometry(self.drawn, orientation=self.turn)
        reducing = Geometry((self.height, self.width), size=(self.rows, self.columns))
        return chained(turning.matrix, reducing.matrix, self.fitting(options).matrix)


def masks_of(
    found: Annotations, index: int, kept: Array, placement: Placement, options: ImageOptions
) -> Array:
    """A plane of 0 and 1 for each of the image's objects that is `kept`."""
    assert found.outlines is not None and found.outline_spans is not None
    fitting, matrix = placement.fitting(options), placement.matrix(options)
    masks = np.zeros((int(kept.sum()), *fitting.result), np.uint8)
    shown = fitting.placed or Box(0, 0, *fitting.result)  # No mask reaches into the bars.
    matrix[:, 2] -= (shown.left, shown.top)
    unit = extent(placement.drawn)[:2] if found.is_relative else np.ones(2)
    if placement.is_stretched:
        unit = extent(placement.drawn)[:2] / found.sizes[index, ::-1]
    spans = found.outline_spans[found.span(index)][kept].tolist()
    for mask, (start, end) in zip(masks, spans, strict=True):
        outlines.draw(found.outlines[start:end], placement.drawn, unit, matrix, shown.of(mask))
    return masks


def keypoints_of(
    found: Annotations,
    index: int,
    kept: Array,
    placement: Placement,
    options: ImageOptions,
    flip_idx: Sequence[int],
) -> Array:
    assert found.keypoints is not None
    points = found.keypoints[found.span(index)][kept]
    if found.is_relative:
        points[..., :2] *= extent(placement.drawn)[:2]
    fitting, matrix = placement.fitting(options), placement.matrix(options)
    points = keypoints.moved_by(points, matrix, fitting.result if fitting.window else None)
    if keypoints.mirrors(matrix):
        return keypoints.mirrored(points, flip_idx, "An EXIF orientation")
    return points
