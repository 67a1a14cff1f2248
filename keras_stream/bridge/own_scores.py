"""Tries a user's own losses and metrics out, to refuse one from which padding cannot be kept.

One that pools the positions may leave the padding out by itself. It does if its result stays the
same whatever the model predicts there.
"""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.bridge import counting
from keras_stream.bridge.masked import Mask
from keras_stream.bridge.targets import Target
from keras_stream.errors import ArgumentError

_MOST_VALUES = 1 << 25


def check_padding_is_left_out(
    path: TreePath, batch: Mapping[TreePath, Any], real: Array, row: int, target: Target
) -> None:
    """Raise if a user's loss or metric depends on the predictions for padding.

    It is tried on `row`, which has both padding and real positions.
    """
    inputs = [part for place, part in batch.items() if place[0] == 0]
    shape = _shape_of_one_output(target, real, inputs)
    if shape is None:
        return
    labels = batch[path][row : row + 1]
    real = real[row : row + 1]
    usual = np.random.default_rng(0).uniform(0.2, 0.8, shape).astype(np.float32)
    is_first = np.arange(shape[-1]) == 0
    changed = [
        np.where(real[..., None], usual, np.where(is_high, np.float32(0.99), np.float32(0.01)))
        for is_high in (is_first, ~is_first)
    ]
    for function in target.own_functions:
        try:
            first, again, *others = _scores(function, labels, real, [usual, usual, *changed])
        except Exception:  # It needs real predictions, so nothing can be told.
            continue
        if first == again and not np.allclose(others, first, rtol=1e-5):
            name = getattr(function, "__name__", type(function).__name__)
            raise ArgumentError(
                f"`{name}` pools over positions, so the padding of {spell_path(path)} would count "
                "in it. Return a value for each position, build it from Keras's classes such as "
                "`keras.losses.Dice`, or let it leave out the `pad_value` or `ignore_index` itself."
            )


def partly_real_rows(real: Array) -> Array:
    positions = real.reshape(len(real), -1)
    return np.flatnonzero(positions.any(axis=1) & ~positions.all(axis=1))


def _shape_of_one_output(target: Target, real: Array, inputs: list[Any]) -> tuple[int, ...] | None:
    """The shape of the model's output for a batch of one row.

    `None` unless the model gives some values for each position of the labels, unlike for CTC.
    """
    output = target.output_shape or ()
    if len(output) != real.ndim + 1 or output[-1] is None:
        return None
    is_as_input = any(
        tuple(getattr(part, "shape", ()))[: real.ndim] == real.shape for part in inputs
    )
    pairs = zip(output[1:-1], real.shape[1:], strict=True)
    if not all(side == labelled or (side is None and is_as_input) for side, labelled in pairs):
        return None
    shape = (1, *real.shape[1:], output[-1])
    return shape if math.prod(shape) <= _MOST_VALUES else None


def _scores(function: Any, labels: Array, real: Array, predictions: list[Array]) -> list[float]:
    scorer = keras.Model(name="scorer")
    scorer.compile(None, function)
    y = keras.ops.convert_to_tensor(labels)
    scores = []
    for predicted in predictions:
        with counting.only(y, Mask(keras.ops.convert_to_tensor(real), 1.0)):
            scores.append(
                float(scorer.compute_loss(None, y, keras.ops.convert_to_tensor(predicted)))
            )
    return scores
