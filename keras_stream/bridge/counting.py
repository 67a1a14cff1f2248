"""Keeps padding and filler out of a model's losses and metrics.

A weight of 0 is not enough: Keras divides a loss by all positions, and gives `metrics=` no weights
at all. So a batch with padding carries masks in place of its weights. The model's step takes them
off again before any code of the user's sees the batch, and while that step runs, each loss and
metric looks up the mask of the labels that it is given. Other batches pass untouched.
"""

import contextvars
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_stream._util.trees import Array, Tree
from keras_stream.bridge import keras_hook
from keras_stream.bridge.targets import CTC, POOLED, is_of_keras, stock_name

_KEY = "keras_stream"
_PREPARED = "_keras_stream_counts"


def with_masks(batch: tuple[Tree, ...], rows: Array, masks: Mapping[int, Array]) -> Tree:
    """`rows` is False for filler, and `masks` for the padding of each label, by its number.

    A mask has the axes of its label, apart from one for classes or channels.
    """
    x, y, *weight = batch if len(batch) > 1 else (*batch, ())
    extra = {"rows": rows, **{f"label {number}": mask for number, mask in masks.items()}}
    return x, y, {_KEY: extra | {"weight": weight[0]} if weight else extra}


def _extra_of(weight: Any) -> dict[str, Any] | None:
    return weight.get(_KEY) if isinstance(weight, dict) else None


@dataclass
class _Step:
    """The masks of the batch that the model is working on."""

    rows: Any
    masks: dict[int, Any]
    """By the `id` of the labels."""
    averaged_over: list[Any]
    """For each loss so far, the mask that it is a mean over; `None` if it is one over rows."""


_step: contextvars.ContextVar[_Step | None] = contextvars.ContextVar("step", default=None)


def prepare(model: Any, training: bool) -> None:
    """Make the model's step for training or evaluation take batches from `with_masks`."""
    _install()
    step, function = (
        ("train_step", "train_function") if training else ("test_step", "test_function")
    )
    if not hasattr(getattr(model, step), _PREPARED):
        setattr(model, step, _counting_step(model, getattr(model, step)))
        setattr(model, function, None)  # It was made of the plain step.
    for name in ("compute_loss", "compute_metrics"):
        if not hasattr(getattr(model, name), _PREPARED):
            setattr(model, name, _without_masks(getattr(model, name)))


def _without_masks(method: Callable[..., Any]) -> Callable[..., Any]:
    """To build a model, Keras calls these methods itself with the parts of a batch."""

    def plain(value: Any) -> Any:
        extra = _extra_of(value)
        return value if extra is None else extra.get("weight")

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return method(*map(plain, arguments), **{k: plain(v) for k, v in keywords.items()})

    setattr(call, _PREPARED, True)
    return call


def _counting_step(model: Any, step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def counting_step(*arguments: Any) -> Any:
        *state, data = arguments
        extra = _extra_of(data[2]) if isinstance(data, tuple | list) and len(data) == 3 else None
        if extra is None:
            return step(*arguments)
        x, y, _ = data
        labels = keras.tree.flatten(y)
        masks = {
            id(own): extra[f"label {number}"]
            for number, own in enumerate(labels)
            if f"label {number}" in extra
        }
        batch = keras.utils.pack_x_y_sample_weight(x, y if labels else None, extra.get("weight"))
        trackers = (_StatelessTrackers if state else _Trackers)(model, *state)
        token = _step.set(current := _Step(extra["rows"], masks, []))
        try:
            result = step(*trackers.emptied(), batch if labels else (x,))
        finally:
            _step.reset(token)
        return trackers.added(result, _weight_of_batch(current))

    setattr(counting_step, _PREPARED, True)
    return counting_step


def _weight_of_batch(step: _Step) -> Any:
    """What counts of the batch, for each of its rows. Keras weighs a batch's loss by those."""
    is_single = len(step.averaged_over) == 1 and step.averaged_over[0] is not None
    counted = ops.cast(step.averaged_over[0] if is_single else step.rows, "float32")
    return ops.divide_no_nan(ops.sum(counted), ops.cast(ops.shape(counted)[0], "float32"))


class _Trackers:
    """The running means of the losses. The step fills them alone, and the result is weighed in."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._before: dict[int, Any] = {}

    def _means(self) -> list[Any]:
        means = (metric for metric in self._model.metrics if type(metric) is keras.metrics.Mean)
        return [mean for mean in means if mean.name.endswith("loss")]

    def emptied(self) -> list[Any]:
        """Set them to 0, and return the step's arguments before the batch."""
        for variable in (variable for mean in self._means() for variable in mean.variables):
            self._before[id(variable)] = ops.copy(self._get(variable))
            self._set(variable, ops.zeros_like(self._before[id(variable)]))
        return []

    def added(self, logs: Any, weight: Any) -> Any:
        for mean in self._means():
            for variable in mean.variables:
                own = self._get(variable) * ops.cast(weight, variable.dtype)
                self._set(variable, self._before.get(id(variable), 0) + own)
            if isinstance(logs, dict) and mean.name in logs:
                logs[mean.name] = ops.divide_no_nan(self._get(mean.total), self._get(mean.count))
        return logs

    def _get(self, variable: Any) -> Any:
        return ops.stop_gradient(ops.convert_to_tensor(variable))

    def _set(self, variable: Any, value: Any) -> None:
        variable.assign(value)


class _StatelessTrackers(_Trackers):
    """On JAX, a step takes and returns the values of all variables, with the metrics' last."""

    def __init__(self, model: Any, state: Any) -> None:
        super().__init__(model)
        self._places = {id(variable): at for at, variable in enumerate(model.metrics_variables)}
        self._others, self._values = state[:-1], list(state[-1])

    def emptied(self) -> list[Any]:
        super().emptied()
        return [(*self._others, self._values)]

    def added(self, result: Any, weight: Any) -> Any:
        logs, state = result
        self._values = list(state[-1])
        return super().added(logs, weight), (*state[:-1], self._values)

    def _get(self, variable: Any) -> Any:
        return self._values[self._places[id(variable)]]

    def _set(self, variable: Any, value: Any) -> None:
        self._values[self._places[id(variable)]] = value


class _Given(keras.losses.Loss):  # type: ignore[misc]
    """Has Keras reduce the values of another loss, as it must under a distribution."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return y_pred


@functools.cache
def _install() -> None:
    plain_loss = keras.losses.Loss.__call__

    def call_loss(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        step = _step.get()
        if step is None or keras.tree.is_nested(y_true) or keras.tree.is_nested(y_pred):
            return plain_loss(loss, y_true, y_pred, sample_weight)
        values, weights = _loss_values(step, loss, y_true, y_pred, sample_weight)
        reducer = _Given(name=loss.name, reduction=loss.reduction, dtype=loss.dtype)
        return plain_loss(reducer, values, values, weights)

    keras_hook.wrap_metric_updates(_update_metric)
    keras.losses.Loss.__call__ = functools.wraps(plain_loss)(call_loss)


def _rank(tensor: Any) -> int:
    return len(tensor.shape)


def _padded_to_rank(tensor: Any, rank: int) -> Any:
    for _ in range(rank - _rank(tensor)):
        tensor = ops.expand_dims(tensor, -1)
    return tensor


def _zeroed(tensor: Any, mask: Any) -> Any:
    """0 where the mask is False."""
    if _is_channels_first(tensor, mask):
        mask = ops.expand_dims(mask, 1)
    return ops.where(_padded_to_rank(mask, _rank(tensor)), tensor, ops.zeros_like(tensor))


def _is_channels_first(tensor: Any, mask: Any) -> bool:
    if (_rank(tensor), _rank(mask)) != (4, 3):
        return False

    def fits(sizes: Any) -> bool:
        return all(
            None in pair or pair[0] == pair[1] for pair in zip(sizes, mask.shape[1:], strict=True)
        )

    if fits(tensor.shape[1:3]) != fits(tensor.shape[2:]):
        return fits(tensor.shape[2:])
    return bool(keras.config.image_data_format() == "channels_first")


def _with_own_mask(mask: Any, y_pred: Any) -> Any:
    """A model may mask its outputs too, as after an Embedding with `mask_zero`."""
    own = keras_hook.mask_of(y_pred)
    return mask if own is None or _rank(own) != _rank(mask) else ops.logical_and(mask, own)


def _loss_values(step: _Step, loss: Any, y_true: Any, y_pred: Any, weights: Any) -> tuple[Any, Any]:
    """The loss of each position or row, and the weights that make its reduction right."""
    padding, name = step.masks.get(id(y_true)), stock_name(loss)
    y, predicted = (ops.cast(tensor, loss.dtype) for tensor in (y_true, y_pred))
    if name == CTC and padding is not None:
        y = _zeroed(y, padding)
    elif name in POOLED:
        mask = step.rows if padding is None else padding
        y, predicted = _zeroed(y, mask), _zeroed(predicted, mask)
    elif name is not None and padding is not None:  # A user's loss may look for the padding itself.
        y = _padded_to_rank(_zeroed(y, padding), _rank(padding) + 1)
        predicted = _padded_to_rank(predicted, _rank(padding) + 1)
    values = loss.call(y, predicted)
    by_position = padding is not None and _rank(values) >= _rank(padding) and name != CTC
    step.averaged_over.append(padding if by_position else None)
    if not _rank(values):
        return values, weights
    mask = ops.broadcast_to(
        _padded_to_rank(padding if by_position else step.rows, _rank(values)), ops.shape(values)
    )
    mask = _with_own_mask(_with_own_mask(mask, y_pred), values)
    counted = ops.cast(mask, loss.dtype)
    if loss.reduction in ("sum_over_batch_size", "mean"):
        counted = ops.divide_no_nan(counted, ops.mean(counted))
    if weights is not None:
        counted = counted * _like(ops.cast(weights, loss.dtype), counted)
    return ops.where(mask, values, ops.zeros_like(values)), counted


def _like(weights: Any, mask: Any) -> Any:
    """Weights for each row or each position, so that they broadcast to the mask."""
    if _rank(weights) > _rank(mask):
        return ops.mean(weights, axis=tuple(range(_rank(mask), _rank(weights))))
    return _padded_to_rank(weights, _rank(mask))


def _update_metric(metric: Any, y_true: Any, y_pred: Any, weights: Any) -> bool:
    """Update one of the compiled metrics, or return False if the batch has no masks."""
    step = _step.get()
    if step is None or keras.tree.is_nested(y_true):
        return False
    padding = step.masks.get(id(y_true))
    masks = [step.rows] if padding is None else [_with_own_mask(padding, y_pred), step.rows]
    is_stock = is_of_keras(metric) and is_of_keras(keras_hook.function_of(metric) or metric)
    for mask in masks:
        # Metrics of overlap count in integers, and warn of any other weights.
        in_integers = weights is None and "int" in str(metric.dtype)
        counted = ops.cast(mask, "int32" if in_integers else "float32")
        if weights is not None:
            counted = _padded_to_rank(counted, _rank(weights)) if padding is None else counted
            counted = counted * _like(ops.cast(weights, "float32"), counted)
        if is_stock and _rank(y_pred) > 2 - (padding is not None):
            _update_by_position(metric, y_true, y_pred, mask, counted)
            return True
        try:
            metric.update_state(y_true, y_pred, sample_weight=counted)
        except (ValueError, TypeError, RuntimeError):
            continue  # A user's metric may give a value for each row, or one for the batch.
        return True
    return False


def _update_by_position(metric: Any, y_true: Any, y_pred: Any, mask: Any, weights: Any) -> None:
    """Each position becomes a row, the one form in which all of Keras's metrics take weights."""
    if _rank(mask) == 1:  # Only rows are masked, and all axes but the last are positions.
        positions = ops.shape(y_pred)[:-1]
        own = keras_hook.mask_of(y_pred)
        weights = ops.broadcast_to(_padded_to_rank(weights, len(positions)), positions)
        if own is not None and _rank(own) == len(positions):
            weights = weights * ops.cast(own, weights.dtype)
    else:
        y_true = _zeroed(y_true, mask)
    columns = []
    for tensor in (y_true, y_pred):
        if _is_channels_first(tensor, mask):
            tensor = ops.moveaxis(tensor, 1, -1)
        tensor = _padded_to_rank(tensor, _rank(weights) + 1)
        columns.append(ops.reshape(tensor, (-1, *ops.shape(tensor)[_rank(weights) :])))
    metric.update_state(*columns, sample_weight=ops.reshape(weights, (-1,)))
