"""Applies `impute` and `scale` to windows, and undoes the scale of predictions.

What is fitted is plain JSON:

    "inputs":  the names of all numbers in x
    "imputed": {name: value}
    "series":  the ids of each series that has a scale of its own, as lists of text
    "mean", "deviation": {name: a value for each of those series, and last one for all others}
    "targets": [{"path": where it lies in y, "names": a name, or None, for each of its numbers}]
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_choice, some_of
from keras_stream._util.trees import Array, Tree, TreePath, leaves, map_with_paths, spell_path
from keras_stream.columns.imputing import checked_impute
from keras_stream.columns.statistics import MOST_FREQUENT, STRATEGIES
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.source import Allocate
from keras_stream.sources.series.layout import Layout, Number, are_null, numbers_in

PREVIOUS = "previous"

Names = Mapping[TreePath, Sequence[str]]
"""For each part, the name of each number in its flattened row."""


@dataclasses.dataclass(frozen=True)
class PreparingOptions:
    """The arguments `scale` and `impute`, each of which is for all columns or a dict by column."""

    scale: Any = None
    impute: Any = None

    def __post_init__(self) -> None:
        checked_impute(self.impute, (PREVIOUS, *STRATEGIES))
        for scale in self.scale.values() if isinstance(self.scale, Mapping) else [self.scale]:
            check_choice("scale", scale, (None, "series"))
        for argument in ("scale", "impute"):
            given = getattr(self, argument)
            if isinstance(given, Mapping):
                by_text = {str(column): own for column, own in given.items() if own is not None}
                object.__setattr__(self, argument, dict(sorted(by_text.items())) or None)

    def choice(self, argument: str, column: object) -> str | None:
        given = getattr(self, argument)
        choice: str | None = given.get(str(column)) if isinstance(given, Mapping) else given
        return choice

    def strategies(self, layouts: Mapping[str, Layout]) -> dict[str, str]:
        """How each number of the inputs is filled, if it is."""
        return {
            number.name: MOST_FREQUENT if number.is_code and strategy != PREVIOUS else strategy
            for number in _inputs(layouts)
            if number.has_nulls and (strategy := self.choice("impute", number.column))
        }

    def scales(self, number: Number) -> bool:
        return not number.is_code and self.choice("scale", number.column) is not None

    def check(self, layouts: Mapping[str, Layout]) -> None:
        """Refuse a column that these options cannot apply to."""
        inputs = _inputs(layouts)
        targets = list(numbers_in(layouts.get("targets", {})))
        amounts = [number for number in inputs + targets if not number.is_code]
        for argument, numbers in (("impute", inputs), ("scale", amounts)):
            given, known = getattr(self, argument), dict.fromkeys(it.column for it in numbers)
            if isinstance(given, Mapping) and (unknown := given.keys() - known):
                raise ArgumentError(
                    f"`{argument}` names {some_of(sorted(unknown))}, but applies only to the "
                    f"numbers in {some_of(known, limit=50)}."
                )

    def fitting(self) -> str:
        """Those of the options that learn from training rows, as the user wrote them."""
        strategies = self.impute.values() if isinstance(self.impute, Mapping) else [self.impute]
        words = [f"impute={self.impute!r}"] if set(strategies) - {None, PREVIOUS} else []
        return " and ".join([f"scale={self.scale!r}", *words] if self.scale else words)


def _inputs(layouts: Mapping[str, Layout]) -> list[Number]:
    return [it for side in ("inputs", "future") for it in numbers_in(layouts.get(side, {}))]


def check_targets(targets: Tree, rows: Array) -> None:
    """Refuse a null among the targets that were read in these rows."""
    for values in leaves(targets):
        if values.dtype.kind == "f" and (is_null := np.isnan(values)).any():
            row = rows.ravel()[is_null.reshape(rows.size, -1).any(axis=1).argmax()]
            raise DataError(
                f"The target in row {row:,} (counted from 0) is null, and `impute` fills only "
                "inputs."
            )


def names_of(layout: Layout) -> Names:
    return {path: [number.name for number in own] for path, own in layout.items()}


class _Scale(NamedTuple):
    """Each has a row for each series, and a column for each number of a part."""

    mean: Array
    deviation: Array


class Preparation:
    """What was fitted, as tables for some series.

    Args:
        values: What `fit_windows` gave.
        inputs: The names in "inputs" and in any "future".
        series: The ids of the series, as text. The methods take places in this list.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        inputs: Mapping[str, Names],
        series: Sequence[Sequence[str]],
    ) -> None:
        self._values = values
        names = {name for parts in inputs.values() for own in parts.values() for name in own}
        if new := names.difference(values.get("inputs", names)):
            raise ArgumentError(
                f"`scale` and `impute` were fitted on windows without {some_of(sorted(new))}. Open "
                "these rows with `train.like(...)`."
            )
        known = {tuple(ids): place for place, ids in enumerate(values.get("series", ()))}
        self._places = np.array([known.get(tuple(ids), -1) for ids in series], np.int64)
        targets = {tuple(part["path"]): part["names"] for part in values.get("targets", ())}
        self.target_paths = list(targets)
        """Every part of y. It is empty if none of them is scaled."""
        imputed = values.get("imputed", {})
        self._fills = {
            (side, path): np.array([imputed.get(name, np.nan) for name in names])
            for side, parts in inputs.items()
            for path, names in parts.items()
            if not imputed.keys().isdisjoint(names)
        }
        self._scales = {
            (side, path): self._scale(names)
            for side, parts in {**inputs, "targets": targets}.items()
            for path, names in parts.items()
            if not values.get("mean", {}).keys().isdisjoint(names)
        }

    def _scale(self, names: Sequence[str | None]) -> _Scale:
        shape = (len(self._places), len(names))
        scale = _Scale(np.zeros(shape), np.ones(shape))
        for at, name in enumerate(names):
            if name in self._values["mean"]:
                for table, what in zip(scale, _Scale._fields, strict=True):
                    table[:, at] = np.array(self._values[what][name])[self._places]
        return scale

    def apply(self, side: str, windows: Tree, series: Array, allocate: Allocate = np.empty) -> Tree:
        """Fill and scale the "inputs", "future" or "targets" of windows of these series."""

        def prepared(path: TreePath, values: Array) -> Array:
            if values.dtype.hasobject:
                return values
            flat = values.reshape(len(values), -1, math.prod(values.shape[2:]))
            fills, scale = self._fills.get((side, path)), self._scales.get((side, path))
            if fills is not None and (is_null := are_null(flat) & ~np.isnan(fills)).any():
                flat = np.where(is_null, fills, flat)
            dtype = values.dtype
            if scale is not None:
                flat = flat - scale.mean[series, None]
                flat /= scale.deviation[series, None]
                dtype = _as_floats(dtype)
            result = allocate(values.shape, dtype)
            result[...] = flat.reshape(values.shape)
            return result

        return map_with_paths(prepared, windows)

    def unscaled(self, path: TreePath, values: Array, series: Array) -> Array:
        """Predictions or targets for this part of y, in the units of the data."""
        if (scale := self._scales.get(("targets", path))) is None or not len(values):
            return values
        width, shape = scale.mean.shape[1], values.shape[1:]
        ends = {math.prod(shape[start:]) for start in range(len(shape) + 1)}
        if width not in ends and not (len(shape) == 1 and shape[0] % width == 0):
            raise DataError(
                f"{spell_path((1, *path))} has {width} numbers in each step, each with its own "
                f"scale, but the model's output of shape {shape} does not end in them.",
                Fix("targets", purpose="as a dict, for an output for each column"),
            )
        flat = values.astype(np.float64).reshape(len(values), -1, width)
        flat = flat * scale.deviation[series, None] + scale.mean[series, None]
        return np.asarray(flat.reshape(values.shape).astype(_as_floats(values.dtype)))


def _as_floats(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype == np.float64 else np.dtype(np.float32)
