"""Finds the positions of a batch's labels that count, and weighs them by class."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import check_kind
from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.bridge.masked import Mask
from keras_stream.bridge.reading import Delivered
from keras_stream.bridge.targets import Target
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.padding import before_tail
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.voids import with_void
from keras_stream.parts import NO_CLASS, WEIGHTS, Part, Role, Y, pads_left


class LabelMasks:
    """Finds the mask of each label, batch after batch.

    Once a label has had a mask, it has one in every batch, so that their form stays the same.
    """

    def __init__(self) -> None:
        self._first_shapes: dict[TreePath, tuple[int, ...]] = {}
        self._ranks: dict[TreePath, int] = {}

    def of(
        self, path: TreePath, batch: Mapping[TreePath, Any], origin: Delivered, target: Target
    ) -> Mask | None:
        """The mask that is False for padding and for no class; `None` if a label needs none."""
        labels = batch[path]
        parts = origin.loader.source.parts
        if labels.dtype.kind not in "biuf":
            return None
        is_one_class = len(target.output_shape or ()) == 2 and labels.shape[1:] == (1,)
        if labels.ndim == 1 or is_one_class:
            ignored = target.ignore_class
            return None if ignored is None else Mask(labels.reshape(-1) != ignored, 1.0)
        if any(part.role is Role.BOX_CLASSES for part in parts.values()):
            return None  # Only a user's own loss takes boxes, and it knows them by their -1.
        part = part_of(path, labels, origin.loader.pipeline)
        labels = channels_last(labels, part)
        first = self._first_shapes.setdefault(path, labels.shape)
        masks = _of_voids(labels, part, target)
        if parts.get(WEIGHTS, Part()).role is Role.PRESENCE:
            weights = batch.get(WEIGHTS)
            if isinstance(weights, np.ndarray) and weights.shape == labels.shape[:2]:
                masks.append(weights != 0)
        elif origin.loader.source.in_patches and parts.get(Y, Part()).void is None:
            weights = batch.get(WEIGHTS)
            if isinstance(weights, np.ndarray) and weights.ndim > 2:
                masks.append(weights != 0)
        is_padded = origin.loader.pipeline.pads or parts.get(path, Part()).pads
        if is_padded or any(declared.pads for declared in parts.values()):
            if varying := self._varying_axes(path, labels, origin, target):
                masks.append(np.ones(labels.shape[: max(varying) + 1], bool))
            real = _of_padding(path, labels, batch, origin)
            if real is not None:
                masks.append(real)
        if not masks and path not in self._ranks:
            return None
        least = labels.ndim - 1 if labels.ndim > 2 else 2
        rank = max(self._ranks.get(path, least), least, *map(np.ndim, masks))
        self._ranks[path] = rank
        real = np.ones(labels.shape[:rank], bool)
        for mask in masks:
            real &= mask.reshape(*mask.shape, *[1] * (rank - mask.ndim))
        # Any batches before the first mask had the first shape, and Keras weighed them by rows.
        return Mask(real, 1 / max(1, math.prod(first[1:rank])))

    def _varying_axes(
        self, path: TreePath, labels: Array, origin: Delivered, target: Target
    ) -> set[int]:
        """The axes that are known to vary, were seen to, or are left open by the model."""
        first = self._first_shapes[path]
        axes = {
            axis for axis in range(1, labels.ndim) if first[axis:][:1] != labels.shape[axis:][:1]
        }
        for other, varying in origin.batch.varying_axes.items():
            # A function or a wrapper may have moved the labels, which then still end in -1.
            is_moved = other[0] == 1 and labels.dtype.kind == "i" and labels.ndim == 2
            if other == path or (is_moved and path not in origin.batch.varying_axes and varying):
                axes |= {axis + 1 for axis in varying}
        output = target.output_shape or ()
        axes |= {axis for axis in range(1, len(output)) if output[axis] is None}
        if origin.loader.source.parts.get(path, Part()).channels_first and labels.ndim == 4:
            return {1, 2} if axes else set()
        return {axis for axis in axes if axis < labels.ndim}


def _of_padding(
    path: TreePath, labels: Array, batch: Mapping[TreePath, Any], origin: Delivered
) -> Array | None:
    """False where the labels are padding or follow it; `None` if nothing tells of any."""
    inputs = _ids_before(labels, batch)
    real = _unpadded(path, labels, origin, are_next_ids=inputs is not None)
    if real is None or inputs is None or not pads_left(origin.loader.source.parts, path):
        return real
    # The step from the last pad to the first token exists only in rows that are padded.
    real_inputs = _unpadded(path, inputs, origin, are_next_ids=True)
    return real if real_inputs is None else real & real_inputs


def _unpadded(path: TreePath, labels: Array, origin: Delivered, are_next_ids: bool) -> Array | None:
    records = origin.batch.padding
    parts = origin.loader.source.parts
    if path in records:
        return records[path].real_positions(labels)
    if labels.dtype.kind != "i" or labels.ndim != 2:
        return None
    pad_value = origin.loader.pipeline.pad_value
    if path in parts:
        part = parts[path]
        is_filled_up = part.role is Role.TOKENS and part.pads and not part.varying
        if not is_filled_up:
            return None
        return before_tail(
            labels, part.fill([pad_value], path, labels.dtype), pads_left(parts, path)
        )
    for padding in records.values():  # A function may have moved the labels.
        if len(padding.shape) == 1 and padding.fill == NO_CLASS:
            return padding.before_tail(labels)
    for other, part in parts.items():
        if other[0] == 0 and part.role is Role.TOKENS and part.pads and are_next_ids:
            return before_tail(
                labels, part.fill([pad_value], other, labels.dtype), pads_left(parts, other)
            )
    return None


def _ids_before(labels: Array, batch: Mapping[TreePath, Any]) -> Array | None:
    """The input of a language model, if a function has made these labels of the same ids."""
    if labels.dtype.kind != "i" or labels.ndim != 2 or labels.shape[1] < 2:
        return None
    for path, ids in batch.items():
        is_alike = path[0] == 0 and np.shape(ids) == labels.shape
        if is_alike and np.array_equal(ids[:, 1:], labels[:, :-1]):
            return np.asarray(ids)
    return None


def part_of(path: TreePath, labels: Array, pipeline: Pipeline) -> Part:
    """What a source declares about a label.

    A function may have made several labels of one mask, as for deep supervision. Each counts as it.
    """
    part, mask = pipeline.source.parts.get(path, Part()), pipeline.source.parts.get(Y, Part())
    has_positions = labels.ndim > (1 if mask.role is Role.TOKENS else 2)
    if path not in pipeline.source.parts and mask.void is not None and has_positions:
        return mask
    return with_void(part, labels) if labels.ndim > 2 and pipeline.may_mark_voids else part


def channels_last(labels: Array, part: Part) -> Array:
    return np.moveaxis(labels, 1, -1) if part.channels_first and labels.ndim == 4 else labels


def _of_voids(labels: Array, part: Part, target: Target) -> list[Array]:
    """The masks that are False where a label belongs to no class, or to the ignored one."""
    masks = []
    if part.void == NO_CLASS and labels.dtype.kind in "if":
        masks.append(labels >= 0)
    elif part.void not in (None, NO_CLASS):
        masks.append(labels != part.void)
    if target.ignore_class is not None and (target.output_shape or labels.shape[1:] != (1,)):
        masks.append(labels != target.ignore_class)
    rank = 4 if part.role is Role.VOLUME_MASK else 3
    has_channels = labels.ndim > rank or (labels.ndim == 3 and labels.shape[2] == 1)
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

    def added_to(
        self, batch: tuple[Tree, ...], target: Target, mask: Mask | None, of_patches: bool = False
    ) -> tuple[Tree, ...]:
        """The batch with weights. Those `of_patches`, which say what is padding, are multiplied."""
        if of_patches and len(batch) == 3 and isinstance(batch[2], np.ndarray):
            x, y, by_class = self.added_to(batch[:2], target, mask)
            missing = [1] * (by_class.ndim - batch[2].ndim)
            return x, y, by_class * batch[2].reshape(*batch[2].shape, *missing)
        if len(batch) != 2 or isinstance(batch[1], tuple | Mapping):
            raise ArgumentError(
                "`class_weight` needs batches of (x, y) with one label, and no weights of their "
                "own, which `ignore_index` makes too. Pass `class_weight` to SegmentationSequence, "
                "or put the weights of the classes into `sample_weight`."
            )
        classes = np.asarray(batch[1])
        has_class_axis = classes.ndim > (1 if mask is None else mask.real.ndim)
        if has_class_axis and classes.shape[-1] == 1:
            classes = classes[..., 0]
        elif has_class_axis and not target.is_sparse:
            classes = classes.argmax(axis=-1)
        classes = np.round(classes) if classes.dtype.kind == "f" else classes
        places = self._numbers.searchsorted(classes)
        return *batch, np.where(
            self._numbers[places] == classes, self._weights[places], np.float32(1)
        )
