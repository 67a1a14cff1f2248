"""Keeps padding and filler out of a model's losses and metrics.

A weight of 0 is not enough: Keras divides a loss by all positions, and gives `metrics=` no weights
at all. So a batch with padding carries masks in place of its weights. The model's step takes them
off again before any code of the user's sees the batch, and while that step runs, each loss and
metric looks up the mask of the labels that it is given. Other batches pass untouched.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_stream._util.trees import Array, Tree
from keras_stream.bridge import keras_hook
from keras_stream.bridge.masked import Mask, Masks, loss_values, update_metric

_KEY = "keras_stream"
_PREPARED = "_keras_stream_counts"

_masks: contextvars.ContextVar[Masks | None] = contextvars.ContextVar("masks", default=None)


def with_masks(batch: tuple[Tree, ...], rows: Array, masks: Mapping[int, Mask]) -> Tree:
    """The batch with its masks in place of its weights.

    `rows` is False for filler, and `masks` are by the number of their label.
    """
    x, y, *weight = batch if len(batch) > 1 else (batch[0], ())
    # To build a model, tf.distribute adds the parts of a batch up, which it cannot do with bools.
    extra: dict[str, Tree] = {"rows": rows.view(np.uint8)}
    for number, mask in masks.items():
        extra[f"label {number}"] = mask.real.view(np.uint8)
        extra[f"unit {number}"] = np.full(len(rows), mask.unit, np.float32)
    if weight:
        extra["weight"] = weight[0]
    return x, y, {_KEY: extra}


def _extra_of(weight: Any) -> dict[str, Any] | None:
    """What `with_masks` has put in place of the weights; `None` for a user's own weights."""
    return weight.get(_KEY) if isinstance(weight, dict) else None


@contextlib.contextmanager
def _applying(extra: dict[str, Any], y: Any) -> Iterator[Masks]:
    of_labels: dict[int, Mask | None] = {}
    for number, labels in enumerate(keras.tree.flatten(y)):
        real = extra.get(f"label {number}")
        if real is not None:
            real = Mask(ops.cast(real, "bool"), ops.max(extra[f"unit {number}"], initial=0.0))
        of_labels[id(labels)] = real
    with _using(Masks(ops.cast(extra["rows"], "bool"), of_labels)) as masks:
        yield masks


@contextlib.contextmanager
def _using(masks: Masks) -> Iterator[Masks]:
    token = _masks.set(masks)
    try:
        yield masks
    finally:
        _masks.reset(token)


def only(labels: Any, mask: Mask) -> contextlib.AbstractContextManager[Masks]:
    """A context in which a loss of these labels heeds this mask, outside of any step."""
    _install()
    return _using(Masks(ops.ones(labels.shape[:1], "bool"), {id(labels): mask}))


def prepare(model: Any, training: bool) -> None:
    """Make the model's step for training or evaluation take batches from `with_masks`."""
    _install()
    step = "train_step" if training else "test_step"
    function = "train_function" if training else "test_function"
    if not hasattr(getattr(model, step), _PREPARED):
        setattr(model, step, _counting_step(model, getattr(model, step)))
        setattr(model, function, None)  # It was made of the plain step.
    _mask_own_metrics(model)
    for name in ("compute_loss", "compute_metrics"):
        if not hasattr(getattr(model, name), _PREPARED):
            setattr(model, name, _for_building(getattr(model, name)))


def _for_building(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that Keras calls itself, with the parts of a batch, to build a model."""
    names = ("x", "y", "y_pred", "sample_weight")

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        extra = _extra_of(given.get("sample_weight"))
        if extra is None:
            return method(*arguments, **keywords)
        if "sample_weight" in keywords:
            keywords["sample_weight"] = extra.get("weight")
        else:
            arguments = (*arguments[:3], extra.get("weight"), *arguments[4:])
        with _applying(extra, given["y"]):
            return method(*arguments, **keywords)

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
        batch = (x, y, extra["weight"]) if "weight" in extra else (x, y)
        trackers = _StatelessTrackers(model, *state) if state else _Trackers(model)
        with _applying(extra, y) as masks:
            result = step(*trackers.emptied(), batch if masks.of_labels else (x,))
        return trackers.added(result, masks.weight_of_batch())

    setattr(counting_step, _PREPARED, True)
    return counting_step


def _mask_own_metrics(model: Any) -> None:
    """Mask the metrics that the model was not compiled with, which a user's step may update."""

    def masked(metric: Any) -> Callable[..., Any]:
        update = functools.partial(type(metric).update_state, metric)

        def update_state(*arguments: Any, **keywords: Any) -> None:
            names = ("y_true", "y_pred", "sample_weight")
            given = dict(zip(names, arguments, strict=False)) | keywords
            labels, y_pred = given.get("y_true"), given.get("y_pred")
            masks = _masks.get()
            if masks is None or id(labels) not in masks.of_labels or not ops.is_tensor(y_pred):
                update(*arguments, **keywords)
            else:
                update_metric(masks, metric, update, labels, y_pred, given.get("sample_weight"))

        return update_state

    for metric in model.metrics:
        is_plain = type(metric) in (keras.metrics.Mean, keras.metrics.Sum)
        if not (is_plain or hasattr(metric, "metrics") or "update_state" in vars(metric)):
            metric.update_state = masked(metric)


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
        for mean in self._means():
            for variable in mean.variables:
                before = ops.copy(self._get(variable))
                self._before[id(variable)] = before
                self._set(variable, ops.zeros_like(before))
        return []

    def added(self, logs: Any, weight: Any) -> Any:
        """Weigh the step's means into the earlier ones, and return the step's result with those."""
        for mean in self._means():
            scale = ops.divide_no_nan(ops.cast(weight, mean.dtype), self._get(mean.count))
            for variable in mean.variables:
                of_step = self._get(variable) * scale
                self._set(variable, self._before.get(id(variable), 0) + of_step)
            if isinstance(logs, dict) and mean.name in logs:
                logs[mean.name] = ops.divide_no_nan(self._get(mean.total), self._get(mean.count))
        return logs

    def _get(self, variable: Any) -> Any:
        return ops.stop_gradient(ops.convert_to_tensor(variable))

    def _set(self, variable: Any, value: Any) -> None:
        variable.assign(value)


class _StatelessTrackers(_Trackers):
    """The running means on JAX, whose step takes and returns the values of all variables.

    Those of the metrics come last.
    """

    def __init__(self, model: Any, state: Any) -> None:
        super().__init__(model)
        self._places = {id(variable): at for at, variable in enumerate(model.metrics_variables)}
        self._others = state[:-1]
        self._values = list(state[-1])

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
        masks = _masks.get()
        if masks is None or keras.tree.is_nested(y_true) or keras.tree.is_nested(y_pred):
            return plain_loss(loss, y_true, y_pred, sample_weight)
        values, weights = loss_values(masks, loss, y_true, y_pred, sample_weight)
        reducer = _Given(name=loss.name, reduction=loss.reduction, dtype=loss.dtype)
        return plain_loss(reducer, values, values, weights)

    keras_hook.wrap_metric_updates(_update_compiled_metric)
    keras.losses.Loss.__call__ = functools.wraps(plain_loss)(call_loss)


def _update_compiled_metric(metric: Any, y_true: Any, y_pred: Any, weights: Any) -> None:
    masks = _masks.get()
    if masks is None or keras.tree.is_nested(y_true):
        metric.update_state(y_true, y_pred, sample_weight=weights)
    else:
        update = functools.partial(type(metric).update_state, metric)
        update_metric(masks, metric, update, y_true, y_pred, weights)
