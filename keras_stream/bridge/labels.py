"""Finds the positions of a batch's labels that count, and weighs them by class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import check_kind
from keras_stream._util.trees import Array, Path, Tree
from keras_stream.bridge.reading import Delivered
from keras_stream.bridge.targets import Target
from keras_stream.errors import ArgumentError
from keras_stream.loader.padding import before_tail, is_recognisable
from keras_stream.source import NO_CLASS, BoxRole, Part, Role


class LabelMasks:
    """Once a label has had a mask, it has one in every batch, so that their form stays the same."""

    def __init__(self) -> None:
        self._first_shapes: dict[Path, tuple[int, ...]] = {}
        self._ranks: dict[Path, int] = {}

    def of(self, path: Path, labels: Array, origin: Delivered, target: Target) -> Array | None:
        """False where a label is padding or belongs to no class; `None` if none ever does."""
        parts = origin.loader.source.parts
        if labels.ndim < 2 or labels.dtype.kind not in "biuf":
            return None
        if any(isinstance(part.role, BoxRole) for part in parts.values()):
            return None  # Only a user's own loss takes boxes, and it knows them by their -1.
        part = parts.get(path, Part())
        labels = channels_last(labels, part)
        masks = [
            *self._of_padding(path, labels, origin, part, target),
            *_of_voids(labels, part, target),
        ]
        if not masks and path not in self._ranks:
            return None
        least = labels.ndim - 1 if labels.ndim > 2 else 2
        rank = self._ranks[path] = max(self._ranks.get(path, least), least, *map(np.ndim, masks))
        real = np.ones(labels.shape[:rank], bool)
        for mask in masks:
            real &= mask.reshape(*mask.shape, *[1] * (rank - mask.ndim))
        return real

    def _of_padding(
        self, path: Path, labels: Array, origin: Delivered, part: Part, target: Target
    ) -> list[Array]:
        pipeline, masks = origin.loader.pipeline, []
        if not (pipeline.pads or part.pads):
            return []
        if varying := self._varying_axes(path, labels, origin, target):
            masks.append(np.ones(labels.shape[: max(varying) + 1], bool))
        padding = origin.batch.padding.get(path)
        if padding is not None and (real := padding.real_positions(labels)) is not None:
            masks.append(real)
        elif padding is None and labels.dtype.kind == "i":
            is_filled_up = part.role is Role.TOKENS and part.pads and not part.varying
            if is_filled_up or varying:
                fill = part.fill([pipeline.pad_value], path, labels.dtype)
                if is_filled_up or is_recognisable(fill, labels.dtype):
                    masks.append(before_tail(labels, fill))
        return masks

    def _varying_axes(
        self, path: Path, labels: Array, origin: Delivered, target: Target
    ) -> set[int]:
        """Those that are known to vary, were seen to, or are left open by the model."""
        first = self._first_shapes.setdefault(path, labels.shape)
        axes = {
            axis for axis in range(1, labels.ndim) if first[axis:][:1] != labels.shape[axis:][:1]
        }
        for other, own in origin.batch.varying_axes.items():
            # A function or a wrapper may have moved the labels, which then still end in -1.
            is_moved = other[0] == 1 and labels.dtype.kind == "i" and labels.ndim == 2
            if other == path or (is_moved and path not in origin.batch.varying_axes and own):
                axes |= {axis + 1 for axis in own}
        output = target.output_shape or ()
        axes |= {axis for axis in range(1, len(output)) if output[axis] is None}
        if origin.loader.source.parts.get(path, Part()).channels_first and labels.ndim == 4:
            return {1, 2} if axes else set()
        return {axis for axis in axes if axis < labels.ndim}


def channels_last(labels: Array, part: Part) -> Array:
    return np.moveaxis(labels, 1, -1) if part.channels_first and labels.ndim == 4 else labels


def _of_voids(labels: Array, part: Part, target: Target) -> list[Array]:
    masks = []
    if part.void == NO_CLASS and labels.dtype.kind in "if":
        masks.append(labels >= 0)
    elif part.void not in (None, NO_CLASS):
        masks.append(labels != part.void)
    if target.ignore_class is not None and labels.shape[1:] != (1,):
        masks.append(labels != target.ignore_class)
    has_channels = labels.ndim > 3 or (labels.ndim == 3 and labels.shape[2] == 1)
    return [np.asarray(mask.all(axis=-1)) if has_channels else mask for mask in masks]


class ClassWeights:
    """The `class_weight` of `fit`. Unlike Keras's, it also weighs tokens and pixels."""

    def __init__(self, given: Any) -> None:
        check_kind("class_weight", given, Mapping, "a dict from class numbers to weights")
        try:
            weights = {int(number): float(weight) for number, weight in given.items()}
        except (TypeError, ValueError):
            raise ArgumentError(
                "`class_weight` must map class numbers to weights, as `seq.class_weights()` does. "
                f"Received: {given!r:.200}."
            ) from None
        self._numbers = np.array([*sorted(weights), np.inf])
        self._weights = np.array([*(weights[number] for number in sorted(weights)), 1], np.float32)

    def added_to(self, batch: tuple[Tree, ...], target: Target) -> tuple[Tree, ...]:
        if len(batch) != 2 or isinstance(batch[1], tuple | dict):
            raise ArgumentError(
                "`class_weight` needs batches of (x, y) with one label, and no weights of their "
                "own. Put the weights of the classes into `sample_weight` instead."
            )
        classes = np.asarray(batch[1])
        if classes.ndim > 1 and classes.shape[-1] == 1:
            classes = classes[..., 0]
        elif classes.ndim > 1 and not target.is_sparse:
            classes = classes.argmax(axis=-1)
        classes = np.round(classes) if classes.dtype.kind == "f" else classes
        places = self._numbers.searchsorted(classes)
        return *batch, np.where(
            self._numbers[places] == classes, self._weights[places], np.float32(1)
        )
