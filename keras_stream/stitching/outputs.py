"""How one output of a model lies on its tile, and how it becomes classes."""

from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError
from keras_stream.media.image.resizing import resized_along
from keras_stream.stitching.grid import Shape, TileGrid
from keras_stream.stitching.sinks import Form, Write


class Layout(NamedTuple):
    """What one output holds for each tile."""

    channels: int
    dtype: np.dtype[Any]
    """That of the blended values."""
    channel_axis: int | None
    """0 or -1, or `None` if it has no axis for its one channel."""
    is_map: bool = True
    """False if it has one value or row for the whole tile."""
    finer: int = 1
    """The number of its pixels along an axis for each pixel of the tile."""
    coarser: int = 1
    """The reverse."""

    def grid_of(self, grid: TileGrid) -> TileGrid:
        """The grid of the result, for a scene with these tiles."""
        return grid.scaled(self.finer) if self.is_map else grid.of_one_pixel_each()

    def form_of(self, grid: TileGrid) -> Form:
        """The blended array, for a scene with these tiles."""
        return Form(self.grid_of(grid).shape, self.channels, self.dtype, self.channel_axis)

    def arranged(self, output: Array, axes: int) -> Array:
        """The output for one tile as a tile of `grid_of`, with channels last."""
        output = np.asarray(output, self.dtype)
        if not self.is_map:
            return output.reshape(*[1] * axes, self.channels)
        if self.channel_axis != -1:
            output = output[..., None] if self.channel_axis is None else np.moveaxis(output, 0, -1)
        if self.coarser > 1:
            for axis in reversed(range(axes)):
                length = output.shape[axis] * self.coarser
                output = resized_along(output, axis, length, output.dtype.kind == "f")
        return output


def layout_of(name: str, batch: Array, tile: Shape, channels_first: bool) -> Layout:
    """The layout of an output for a batch of tiles, whose channels lie as those of the input do."""
    shape, dtype = batch.shape[1:], batch.dtype
    if dtype.name in ("float16", "bfloat16"):
        dtype = np.dtype(np.float32)
    if dtype.kind not in "biuf" or not batch.size:
        raise ArgumentError(f"{name} is {dtype} of shape {shape}, but only numbers can be blended.")
    if len(shape) <= 1:
        return Layout(shape[0] if shape else 1, dtype, -1 if shape else None, is_map=False)
    if shape == tile:
        return Layout(1, dtype, None)
    if len(shape) == len(tile) + 1:
        axis, size = (0, shape[1:]) if channels_first else (-1, shape[:-1])
        finer, coarser = max(1, size[0] // tile[0]), max(1, tile[0] // size[0])
        if all(own * coarser == side * finer for own, side in zip(size, tile, strict=True)):
            return Layout(shape[axis], dtype, axis, finer=finer, coarser=coarser)
    raise ArgumentError(
        f"{name} has the shape {shape} for a tile of {tile}, so it is not known where in the scene "
        f"it lies. Expected the tile's size with channels {'first' if channels_first else 'last'}, "
        "that size times or divided by one whole number, or one row of values. Pad or resize the "
        "output in the model, or leave it out of the model."
    )


class Classes(NamedTuple):
    """Turns the blended scores of pixels into the numbers of their classes."""

    channels: int
    threshold: float = 0.0
    """Above this, a single channel stands for class 1."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.channels - 1)

    def __call__(self, scores: Array) -> Array:
        """The classes, as one channel."""
        if np.isnan(scores.max()):
            raise DataError(
                "The model gave NaN, which has no class. Replace any NaN of the scene in "
                "`transform`, or leave `class_map` out to see where it lies."
            )
        if self.channels == 1:
            return (scores > self.threshold).astype(self.dtype)
        return np.asarray(scores.argmax(axis=-1, keepdims=True), self.dtype)


class Result(NamedTuple):
    """What becomes of one output."""

    layout: Layout
    classes: Classes | None
    suffix: str
    """What tells its files from those of the other outputs."""

    @property
    def channel_axis(self) -> int | None:
        return self.layout.channel_axis if self.classes is None else None

    def form_of(self, blended: Form) -> Form:
        return blended if self.classes is None else Form(blended.size, 1, self.classes.dtype, None)

    def finishing(self, write: Write) -> Write:
        """What takes blended pixels, and writes those of `form_of`."""
        classes = self.classes
        return write if classes is None else lambda scores: write(classes(scores))
