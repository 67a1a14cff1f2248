"""What all operations share: one draw for an image and for all that belongs to it."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_size, is_integer
from keras_stream.augment._arguments import as_call
from keras_stream.augment._belonging import main_image, not_for_volumes
from keras_stream.augment._moving import moved_sample
from keras_stream.augment._volumes import (
    INTERPOLATIONS,
    Cut,
    Sides,
    Turn,
    main_volume,
    moved_volumes,
)
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.steps import Roles, Step, has_volumes
from keras_stream.loads import PendingSample
from keras_stream.media.image.geometry import Geometry, Movement
from keras_stream.media.image.warping import Fill
from keras_stream.source import Sample


class Operation(Step):
    """Draws a movement for the sample's image, and applies it to all that belongs to the image."""

    interpolation = "nearest"
    antialias = False
    fill: Fill = 0
    moves_pixels = True
    swap: Sequence[tuple[int, int]] = ()
    """The keypoints that it makes trade places by itself, whatever the annotations say."""

    @abc.abstractmethod
    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Movement: ...

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Cut | Turn:
        """The draw for a volume with these sides."""
        raise not_for_volumes(type(self).__name__)

    def drawn_for(self, pending: PendingSample, rng: Any) -> Step:
        if pending.size is None:
            return self
        movement = self._draw(*pending.size, rng)
        if isinstance(movement, Geometry) and movement.window is not None:
            pending.narrow(movement.window, movement.size)
        return _Drawn(self, movement)

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        if has_volumes(roles) and (volume := main_volume(sample, roles)) is not None:
            return self._move_volume(sample, roles, volume, rng)
        height, width = image_size(sample, roles, type(self).__name__)
        return self._move(sample, roles, self._draw(height, width, rng))

    def _move_volume(self, sample: Sample, roles: Roles, volume: Any, rng: Any) -> Sample:
        name, fill = type(self).__name__, self.fill if self.fills else None
        movement = self._draw_block(volume.shape[:3], rng)
        if self.antialias or self.interpolation not in INTERPOLATIONS:
            raise ArgumentError(
                f'{name} resizes volumes with interpolation="bilinear" or "nearest", and without '
                f"`antialias`. Received: {self!r}."
            )
        blends = self.interpolation != "nearest"
        return moved_volumes(sample, roles, name, volume, movement, blends, fill)

    def _move(self, sample: Sample, roles: Roles, movement: Movement) -> Sample:
        name, fill = type(self).__name__, self.fill if self.fills else None
        return moved_sample(
            sample, roles, name, movement, self.interpolation, self.antialias, fill, bool(self.swap)
        )

    def __repr__(self) -> str:
        return as_call(self)


Size = Sequence[int] | int
"""`(height, width)` for images, `(x, y, z)` for volumes, or one side for a square or a cube."""


class Sizing(Operation):
    """An operation that is told the `size` of its result."""

    size: Any
    """The two or three sides. One that was given alone is there twice."""
    _is_one_side = False

    def _set_size(self, size: Size) -> None:
        has_three = isinstance(size, tuple | list | np.ndarray) and np.size(size) == 3
        if has_three and all(is_integer(side) and side > 0 for side in size):  # type: ignore[union-attr]
            self.size = tuple(np.asarray(size).tolist())
        else:
            self.size, self._is_one_side = check_size("size", size), is_integer(size)

    @property
    def given_size(self) -> Any:
        return self.size[0] if self._is_one_side else self.size

    def _flat_size(self) -> tuple[int, int]:
        if len(self.size) != 2:
            raise ArgumentError(
                "For images, `size` must be (height, width), two positive integers with no "
                f"channel count. Received: size={self.size}. Three sides are for a part that is "
                'a "volume" in `roles`.'
            )
        size: tuple[int, int] = self.size
        return size

    def _block_size(self) -> Sides:
        if len(self.size) == 2 and not self._is_one_side:
            raise ArgumentError(
                "For volumes, `size` must be (x, y, z), or one side for a cube. Received: "
                f"size={self.size}."
            )
        return (self.size[0],) * 3 if self._is_one_side else tuple(self.size)


class Crop(Sizing):
    """An operation whose result is a window of the image or volume, in `size`."""

    @property
    def crop_size(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.size)


class _Drawn(Step):
    """An operation whose draw has been made."""

    def __init__(self, operation: Operation, movement: Movement) -> None:
        self._operation = operation
        self._movement = movement

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        return self._operation._move(sample, roles, self._movement)


def image_size(sample: Sample, roles: Roles, step: str) -> tuple[int, int]:
    x = sample[0]
    is_plain = type(x) is np.ndarray and x.ndim == 3 and len(x) > 3
    shape = x.shape if is_plain else main_image(sample, roles, step).shape
    return shape[0], shape[1]
