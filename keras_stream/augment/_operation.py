"""What all operations share: one draw for an image and for all that belongs to it."""

import abc
from typing import Any

import numpy as np

from keras_stream.augment._belonging import main_image
from keras_stream.augment._moving import moved_sample
from keras_stream.loader.worker.steps import Roles, Step
from keras_stream.media.image.geometry import Geometry, Movement
from keras_stream.media.image.warping import Fill
from keras_stream.source import PendingSample, Sample


class Operation(Step):
    """Draws a movement for the sample's image, and applies it to all that belongs to the image."""

    interpolation = "nearest"
    antialias = False
    fill: Fill = 0
    moves_pixels = True

    @abc.abstractmethod
    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Movement: ...

    def drawn_for(self, pending: PendingSample, rng: Any) -> Step:
        if pending.size is None:
            return self
        movement = self._draw(*pending.size, rng)
        if isinstance(movement, Geometry) and movement.window is not None:
            pending.narrow(movement.window, movement.size)
        return _Drawn(self, movement)

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        height, width = image_size(sample, roles, type(self).__name__)
        return self._move(sample, roles, self._draw(height, width, rng))

    def _move(self, sample: Sample, roles: Roles, movement: Movement) -> Sample:
        name, fill = type(self).__name__, self.fill if self.fills else None
        return moved_sample(sample, roles, name, movement, self.interpolation, self.antialias, fill)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


class Crop(Operation):
    """An operation whose result is a window of the image, in `size`."""

    size: tuple[int, int]

    @property
    def crop_size(self) -> tuple[int, int]:  # type: ignore[override]
        return self.size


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
