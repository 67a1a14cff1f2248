"""Computes one loss or metric over only those positions and rows of a batch that count."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_stream.bridge import keras_hook
from keras_stream.bridge.targets import CTC, POOLED, is_of_keras, stock_name


class Mask(NamedTuple):
    """The positions of one label that count."""

    real: Any
    """True where it counts. It has the label's axes, apart from one for classes or channels."""
    unit: Any
    """What a position weighs in a mean over batches. A row of the first batch weighs 1."""


@dataclass
class Masks:
    """The masks of the batch that a model is working on."""

    rows: Any
    """False for filler."""
    of_labels: dict[int, Mask | None]
    """The mask of each label, by the `id` of its tensor."""
    averaged: list[tuple[Mask | None, Any]] = field(default_factory=list)
    """For each loss so far, the mask of its label, and whether it is a mean over the positions."""

    def weight_of_batch(self) -> Any:
        """What the batch's loss weighs among those of other batches."""
        rows = ops.sum(ops.cast(self.rows, "float32"))
        if len(self.averaged) != 1:
            return rows
        mask, is_over_positions = self.averaged[0]
        if mask is None:
            return rows
        positions = ops.sum(ops.cast(mask.real, "float32")) * mask.unit
        return ops.where(is_over_positions, positions, rows)


def _rank(tensor: Any) -> int:
    return len(tensor.shape)


def _size(tensor: Any) -> Any:
    """The number of values. It is a plain number, unless TensorFlow knows it only when it runs."""
    size = 1
    for side in ops.shape(tensor):
        size = size * side
    return size


def _with_rank(tensor: Any, rank: int) -> Any:
    for _ in range(rank - _rank(tensor)):
        tensor = ops.expand_dims(tensor, -1)
    return tensor


def _is_channels_first(tensor: Any, mask: Any) -> bool:
    if (_rank(tensor), _rank(mask)) != (4, 3):
        return False

    def fits(sizes: Any) -> bool:
        pairs = zip(sizes, mask.shape[1:], strict=True)
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    if fits(tensor.shape[1:3]) != fits(tensor.shape[2:]):
        return fits(tensor.shape[2:])
    return bool(keras.config.image_data_format() == "channels_first")


def _by_position(tensor: Any, mask: Any) -> Any:
    """The tensor with the axes of the mask, and then one for the values of a position."""
    if _is_channels_first(tensor, mask):
        return ops.moveaxis(tensor, 1, -1)
    return _with_rank(tensor, _rank(mask) + 1)


def _zeroed(tensor: Any, mask: Any) -> Any:
    """The tensor with 0 where the mask is False."""
    if _is_channels_first(tensor, mask):
        mask = ops.expand_dims(mask, 1)
    return ops.where(_with_rank(mask, _rank(tensor)), tensor, ops.zeros_like(tensor))


def _with_own_mask(mask: Any, tensor: Any) -> Any:
    """The mask joined with any that the tensor carries, as after an Embedding with `mask_zero`."""
    own = keras_hook.mask_of(tensor)
    return mask if own is None or _rank(own) != _rank(mask) else ops.logical_and(mask, own)


def _has_positions(values: Any, real: Any) -> bool:
    """True if the values are sure to be one or more for each position of the mask."""
    if _rank(values) >= _rank(real) and tuple(values.shape)[: _rank(real)] == tuple(real.shape):
        return True
    is_static = None not in (*values.shape, *real.shape)
    return is_static and _rank(values) > 0 and _size(values) == _size(real)


def _spread(of_each: Any, values: Any) -> tuple[Any, Any]:
    """Repeat what is known of each position or row for its values, and say if they divide so."""
    count, total = _size(of_each), _size(values)
    places = ops.arange(total, dtype="int32") // ops.cast(ops.maximum(total // count, 1), "int32")
    spread = ops.take(ops.reshape(of_each, (-1,)), ops.minimum(places, count - 1))
    return ops.reshape(spread, ops.shape(values)), total % count == 0


def _mask_for(values: Any, real: Any, rows: Any) -> tuple[Any, Any]:
    """Which values count, and whether they are those of positions.

    A user's function may give them for each position, flat or not, for each row, or for neither.
    """
    if real is not None and _rank(values) == _rank(real) and _has_positions(values, real):
        return ops.reshape(real, ops.shape(values)), True
    of_rows, are_rows = _spread(rows, values)
    mask = ops.logical_or(of_rows, ops.logical_not(are_rows))
    if real is None:
        return mask, False
    of_positions, are_positions = _spread(real, values)
    return ops.where(are_positions, of_positions, mask), are_positions


def _weights_for(values: Any, weights: Any, real: Any) -> Any:
    """The user's weights, so that they broadcast to the values."""
    if _rank(weights) <= _rank(values):
        return _with_rank(weights, _rank(values))
    axes = tuple(range(_rank(values), _rank(weights)))
    if real is None or _rank(real) != _rank(weights):
        return ops.mean(weights, axis=axes)
    counted = ops.cast(real, weights.dtype)
    return ops.divide_no_nan(ops.sum(weights * counted, axes), ops.sum(counted, axes))


def _users_values(
    masks: Masks, function: Callable[..., Any], y: Any, y_pred: Any, mask: Mask
) -> Any:
    """What a user's loss or metric function gives for padded labels.

    Where we can leave the padding out, the function gets 0 for it, which none trips over. Otherwise
    it gets the padding as it is, so that it can look for it.
    """
    depth = len(masks.averaged)

    def call(labels: Any) -> Any:
        known = id(labels) in masks.of_labels
        masks.of_labels[id(labels)] = mask  # For losses of Keras's that the function calls.
        try:
            return function(labels, y_pred)
        finally:
            del masks.averaged[depth:]
            if not known:
                del masks.of_labels[id(labels)]

    zeroed = _zeroed(y, mask.real)
    values = call(zeroed)
    if _has_positions(values, mask.real):
        return values
    if None in tuple(values.shape):  # TensorFlow knows only when it runs.
        return call(ops.where(_size(values) == _size(mask.real), zeroed, y))
    return call(y)


def loss_values(masks: Masks, loss: Any, y_true: Any, y_pred: Any, weights: Any) -> tuple[Any, Any]:
    """The loss of each position or row, and the weights that make its reduction right."""
    mask = masks.of_labels.get(id(y_true))
    name = stock_name(loss)
    real = None if mask is None else _with_own_mask(mask.real, y_pred)
    y = ops.cast(y_true, loss.dtype)
    predicted = ops.cast(y_pred, loss.dtype)
    if name in POOLED:
        counting = masks.rows if real is None else real
        values = loss.call(_zeroed(y, counting), _zeroed(predicted, counting))
    elif mask is None:
        values = loss.call(y, predicted)
    elif name is None:
        values = _users_values(masks, loss.call, y, predicted, mask)
    elif name == CTC:
        values = loss.call(_zeroed(y, mask.real), predicted)
    elif loss.get_config().get("axis") == 1:
        values = loss.call(_zeroed(y, real), predicted)
    else:
        values = loss.call(_by_position(_zeroed(y, real), real), _by_position(predicted, real))
    if weights is not None:
        weights = _weights_for(values, ops.cast(weights, loss.dtype), real)
    if not _rank(values):
        masks.averaged.append((None, False))
        return (values if weights is None else values * weights), None
    counts, are_positions = _mask_for(values, None if name == CTC else real, masks.rows)
    masks.averaged.append((mask, are_positions))
    counts = _with_own_mask(_with_own_mask(counts, y_pred), values)
    counted = ops.cast(counts, loss.dtype)
    if loss.reduction in ("sum_over_batch_size", "mean"):
        counted = ops.divide_no_nan(counted, ops.mean(counted))
    values = ops.where(counts, values, ops.zeros_like(values))
    return values, counted if weights is None else counted * weights


def update_metric(
    masks: Masks, metric: Any, update: Callable[..., Any], y_true: Any, y_pred: Any, weights: Any
) -> None:
    """Update a metric with only what counts. `update` is the metric's own `update_state`."""
    mask = masks.of_labels.get(id(y_true))
    function = keras_hook.function_of(metric)
    weights = None if weights is None else ops.cast(weights, "float32")
    if function is not None and not is_of_keras(function.func):
        _update_users_mean(masks, metric, function, y_true, y_pred, weights)
    elif is_of_keras(metric) and (mask is not None or _rank(y_pred) > 2):
        _update_by_position(masks, metric, update, y_true, y_pred, weights)
    else:
        # A user's class may take weights for each position, flat or not, for each row, or none.
        choices = []
        if mask is not None:
            by_position = _counted(metric, _with_own_mask(mask.real, y_pred), weights)
            choices += [by_position, ops.reshape(by_position, (-1,))]
        choices.append(_counted(metric, masks.rows, weights))
        for choice in choices:
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                update(y_true, y_pred, sample_weight=choice)
                return
        update(y_true, y_pred, sample_weight=weights)


def _counted(metric: Any, mask: Any, weights: Any) -> Any:
    if weights is None:  # Metrics of overlap count in integers, and warn of any other weights.
        return ops.cast(mask, "int32" if "int" in str(metric.dtype) else "float32")
    return ops.cast(mask, "float32") * _weights_for(mask, weights, None)


def _update_users_mean(
    masks: Masks, metric: Any, function: Callable[..., Any], y_true: Any, y_pred: Any, weights: Any
) -> None:
    mask = masks.of_labels.get(id(y_true))
    if mask is None:
        real = None
        values = function(y_true, y_pred)
    else:
        real = _with_own_mask(mask.real, y_pred)
        values = _users_values(masks, function, y_true, y_pred, mask)
    if not _rank(values):
        keras.metrics.Mean.update_state(metric, values, ops.max(ops.cast(masks.rows, "float32")))
        return
    counts, are_positions = _mask_for(values, real, masks.rows)
    counts = _with_own_mask(counts, y_pred)
    counted = ops.cast(counts, "float32") * ops.cast(ops.shape(masks.rows)[0], "float32")
    counted = counted / ops.cast(_size(values), "float32")
    if mask is not None:
        length = ops.cast(_size(mask.real) // _size(masks.rows), "float32")
        counted = counted * ops.where(are_positions, length * mask.unit, 1.0)
    if weights is not None:
        counted = counted * _weights_for(values, weights, real)
    values = ops.where(counts, values, ops.zeros_like(values))
    keras.metrics.Mean.update_state(metric, ops.reshape(values, (-1,)), ops.reshape(counted, (-1,)))


def _update_by_position(
    masks: Masks, metric: Any, update: Callable[..., Any], y_true: Any, y_pred: Any, weights: Any
) -> None:
    """Update one of Keras's metrics with a row for each position.

    That is the one form in which all of them take weights.
    """
    mask = masks.of_labels.get(id(y_true))
    if mask is None:  # All axes but the last are positions.
        positions = ops.shape(y_pred)[:-1]
        real = ops.broadcast_to(_with_rank(masks.rows, len(positions)), positions)
    else:
        real = mask.real
    real = _with_own_mask(real, y_pred)
    counted = _counted(metric, real, weights)
    if mask is not None and isinstance(metric, keras.metrics.Mean):
        counted = counted * mask.unit
    columns = []
    for tensor in (_zeroed(y_true, real), y_pred):
        tensor = _by_position(tensor, real)
        columns.append(ops.reshape(tensor, (-1, *ops.shape(tensor)[_rank(real) :])))
    update(*columns, sample_weight=ops.reshape(counted, (-1,)))
