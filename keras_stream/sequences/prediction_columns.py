"""Turns the outputs of a model into named columns of numbers or of class names."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, Shape
from keras_stream.bridge.outputs import SIGMOID, SOFTMAX, Output
from keras_stream.errors import ArgumentError, DataError, Fix

MOST_COLUMNS = 1 << 14
"""As many as a spreadsheet has."""
_ROUNDING = 1e-3
_SAY_LOGITS = Fix("from_logits", "True", "for logits, or `False` for probabilities")


class NamedColumns(NamedTuple):
    """The columns of one output."""

    names: list[str]
    of_rows: Callable[[Array], Array]
    """Makes their cells from some rows of the output. The axes after the first are flattened."""


@dataclasses.dataclass(frozen=True)
class Wording:
    """The arguments of `Predictions.to_csv` that say how outputs are written."""

    probabilities: bool
    from_logits: bool | None
    threshold: float
    label_separator: str | None

    def columns(self, output: Output, shape: Shape, is_alone: bool) -> NamedColumns:
        """The columns for an output of which one sample has this shape."""
        *places, width = [int(size or 0) for size in shape] or [1]
        classes = _classes(output, width)
        name = output.name or ("label" if classes else "prediction")
        output = output._replace(name=name)
        is_each_alone = width == 1 or output.is_multi_label or output.activation == SIGMOID
        has_classes = bool(classes or output.activation)
        if self.probabilities and (has_classes or is_alone):
            cells = self._probabilities(output, is_each_alone)
            last = [name] if width == 1 else classes or _numbered(output, width)
            if classes and width > 1 and not is_alone:
                last = [f"{name}_{own}" for own in last]
        elif not classes or (output.is_multi_label and output.columns):
            # Stacked columns may be soft labels or amounts, which no threshold may round.
            cells, last = np.asarray, _numbered(output, width)
        elif width == 1 and not output.is_multi_label:
            cells, last = self._one_of_two(output, classes), [name]
        elif output.is_multi_label:
            cells, last = self._tags(output, classes), [name]
        else:
            cells, last = _likeliest(classes), [name]
        if math.prod(places) * len(last) > MOST_COLUMNS:
            raise ArgumentError(
                f"The output {name!r} of shape {shape} is past the limit of {MOST_COLUMNS:,} "
                'columns. Save it with `ks.predict(model, seq, "out.npy")`.'
            )
        if math.prod(places) > 1:
            last = [
                "_".join([own, *map(str, place)]) for place in np.ndindex(*places) for own in last
            ]
        return NamedColumns(last, lambda rows: cells(rows.reshape(len(rows), *places, width)))

    def _probabilities(self, output: Output, is_each_alone: bool) -> Callable[[Array], Array]:
        is_given = self.from_logits is not None and not output.is_activated
        from_logits = self.from_logits if is_given else output.from_logits
        if from_logits is None:
            raise ArgumentError(
                f"Neither the last layer nor the loss of the model shows whether {output.name!r} "
                "has logits or probabilities.",
                _SAY_LOGITS,
            )

        def checked(rows: Array) -> Array:
            if (odd := rows[(rows < -_ROUNDING) | (rows > 1 + _ROUNDING)]).size:
                raise DataError(
                    f"{output.name!r} should have probabilities, but has {odd[0]}.",
                    Fix("from_logits", "True", "if they are logits"),
                )
            return rows

        def converted(rows: Array) -> Array:
            logits = rows.astype(np.float64)
            with np.errstate(invalid="ignore"):
                if is_each_alone and (output.activation != SOFTMAX or rows.shape[-1] == 1):
                    chances = np.exp(-np.logaddexp(0, -logits))
                else:
                    chances = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
            return np.asarray(chances, np.float64 if rows.dtype == np.float64 else np.float32)

        return converted if from_logits else checked

    def _one_of_two(self, output: Output, classes: list[str]) -> Callable[[Array], Array]:
        probabilities, names = self._probabilities(output, True), np.array(classes, object)
        return lambda rows: _unless_nan(
            rows, names[(probabilities(rows)[..., 0] > self.threshold).astype(int)]
        )

    def _tags(self, output: Output, classes: list[str]) -> Callable[[Array], Array]:
        separator = self.label_separator or output.separator or " "
        probabilities = self._probabilities(output, True)
        if odd := [name for name in classes if separator in name]:
            raise ArgumentError(
                f"Tags are joined with {separator!r}, which is also in {some_of(odd)}.",
                Fix("label_separator", '"|"', "or the like"),
            )
        names = np.array(classes, object)

        def joined(rows: Array) -> Array:
            chosen = (probabilities(rows) > self.threshold).reshape(-1, len(names))
            tags = np.array([separator.join(names[row]) for row in chosen], object)
            return _unless_nan(rows, tags.reshape(rows.shape[:-1]))

        return joined


def _classes(output: Output, width: int) -> list[str] | None:
    """The names of the classes that an output of this width chooses from, if it does."""
    names = output.class_names or []
    only_count = names == list(map(str, range(len(names))))
    if output.is_amount and (only_count or width == 1):  # Integers may be amounts.
        return None
    is_one_of_two = width == 1 and not output.is_multi_label
    if len(names) == (2 if is_one_of_two else width):
        return names
    is_numbered = output.activation == SOFTMAX and only_count and not output.columns
    return list(map(str, range(width))) if is_numbered and width > 1 else None


def _numbered(output: Output, width: int) -> list[str]:
    if len(output.columns) == width:
        return list(output.columns)
    return [output.name] if width == 1 else [f"{output.name}_{at}" for at in range(width)]


def _likeliest(classes: list[str]) -> Callable[[Array], Array]:
    names = np.array(classes, object)
    return lambda rows: _unless_nan(rows, names[rows.argmax(axis=-1)])


def _unless_nan(rows: Array, names: Array) -> Array:
    """A model that gives NaN has chosen no class."""
    return np.where(np.isnan(rows).any(axis=-1), "NaN", names)
