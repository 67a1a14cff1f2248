"""Fits `impute` and `scale` on the rows up to the end of the training windows."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, in_blocks, leaves_with_paths, spread
from keras_stream.columns.statistics import fit_columns
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.fitted import TrainingRows
from keras_stream.sources.series.layout import blocks_of, by_name, numbers_in, with_nan
from keras_stream.sources.series.leaks import are_among_inputs
from keras_stream.sources.series.preparing import PREVIOUS

if TYPE_CHECKING:
    from keras_stream.sources.series.source import WindowSource

_WINDOWS_AT_ONCE = 1 << 18
_ROWS_TO_JUDGE = 1024
_EPSILON = np.finfo(np.float64).eps


class _Training:
    """The rows that some training windows stand for: those of their time, and of their series.

    A series that is still too short for a window counts too. One that is held out does not.
    """

    def __init__(self, source: "WindowSource", indices: Array | range) -> None:
        self.source, runs = source, source.runs
        self._is_used = np.zeros(len(runs.series_starts) - 1, bool)
        ends = []
        for block in in_blocks(indices, _WINDOWS_AT_ONCE):
            lasts = source.rows_spanned(block)[1]
            self._is_used[runs.series_of(lasts)] = True
            ends.append(runs.time_of(lasts).max())
        self._end = None if len(indices) == len(source) else max(ends)
        """The time of the last row that counts. Before any split, all do."""
        lasts = source.rows_spanned(source.first_windows())[1]
        has_window = np.zeros(len(self._is_used), bool)
        has_window[runs.series_of(lasts[self._are_early(lasts)])] = True
        self._is_used |= ~has_window

    def _are_early(self, places: Array) -> Array:
        if self._end is None:
            return np.ones(len(places), bool)
        return np.asarray(self.source.runs.time_of(places) <= self._end)

    def blocks(self, side: str) -> Iterator[tuple[Array, dict[str, Array]]]:
        """For some rows at a time, their series and the values of each number."""
        runs, layout = self.source.runs, self.source.layouts[side]
        reader = getattr(self.source.readers, side)
        for places in blocks_of(int(runs.series_starts[-1]), layout):
            series, rows = runs.series_of(places), runs.rows(places)
            kept = self._is_used[series] & self._are_early(places)
            kept &= ~np.isin(rows, reader.bad_rows)
            if kept.any():
                yield series[kept], by_name(layout, reader.read(rows[kept]))


class _Moments:
    """The count, mean and sum of squared deviations of one number in each series."""

    def __init__(self, series: int) -> None:
        self._counts, self._means, self._squares = np.zeros((3, series))

    def add(self, series: Array, values: Array) -> None:
        """Take in more values. Those of one series lie together."""
        if not (is_finite := np.isfinite(values)).all():
            series, values = series[is_finite], values[is_finite]
        if not len(values):
            return
        starts = np.flatnonzero(np.r_[True, series[1:] != series[:-1]])
        values, series = values.astype(np.float64), series[starts]
        counts = np.diff(np.r_[starts, len(values)])
        means = np.add.reduceat(values, starts) / counts
        squares = np.add.reduceat((values - np.repeat(means, counts)) ** 2, starts)
        # Chan's update, which unlike a sum of squares keeps the precision of large values.
        before, shift = self._counts[series], means - self._means[series]
        self._counts[series] = total = before + counts
        self._means[series] += shift * counts / total
        self._squares[series] += squares + shift**2 * before * counts / total

    def result(self) -> tuple[list[float], list[float]]:
        """The mean and deviation of each series, and then of all, which an empty one gets too."""
        total = max(1.0, self._counts.sum())
        mean = (self._counts * self._means).sum() / total
        squares = (self._squares + self._counts * (self._means - mean) ** 2).sum()
        has_own = np.r_[self._counts > 0, False]
        counts = np.where(has_own, np.r_[self._counts, 0], total)
        means = np.where(has_own, np.r_[self._means, 0], mean)
        deviations = np.sqrt(np.where(has_own, np.r_[self._squares, 0], squares) / counts)
        is_constant = deviations <= counts * np.abs(means) * _EPSILON  # But for rounding.
        return means.tolist(), np.where(is_constant, 1.0, deviations).tolist()


def fit_windows(rows: TrainingRows) -> dict[str, Any]:
    """What `Preparation` needs. Of several sources, series with the same ids are one."""
    trainings = [_Training(source, indices) for source, indices in rows if len(indices)]
    first = trainings[0].source
    names = [_names(training.source) for training in trainings]
    if odd := set().union(*names) - set.intersection(*names):
        raise ArgumentError(
            f"Joined windows are fitted together, but only some have {some_of(sorted(odd))}."
        )
    values: dict[str, Any] = {"imputed": _imputed(trainings), "inputs": sorted(names[0])}
    return values | _scales(trainings) if first.preparing.scale else values


def _names(source: "WindowSource") -> set[str]:
    inputs = (layout for side, layout in source.layouts.items() if side != "targets")
    return {number.name for layout in inputs for number in numbers_in(layout)}


def _by_side(source: "WindowSource", names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each of these numbers once, under the first side that has it."""
    left = set(names)
    for side, layout in source.layouts.items():
        if own := list(dict.fromkeys(it.name for it in numbers_in(layout) if it.name in left)):
            left.difference_update(own)
            yield side, own


def _imputed(trainings: list[_Training]) -> dict[str, float]:
    first = trainings[0].source
    strategies = first.preparing.strategies(first.layouts)
    imputed = {}
    for side, names in _by_side(first, [it for it, own in strategies.items() if own != PREVIOUS]):

        def blocks(side: str = side, names: list[str] = names) -> Iterator[list[Array]]:
            for training in trainings:
                for _, columns in training.blocks(side):
                    yield [with_nan(columns[name]) for name in names]

        found = fit_columns([strategies[name] for name in names], blocks, names)
        for name, value in zip(names, found, strict=True):
            if value is None:
                raise DataError(
                    f"{name!r} has no value in the training rows, so `impute` cannot fill it.",
                    Fix("default", f"{{{name!r}: ...}}", "to fill it with a value of yours"),
                )
            imputed[name] = value
    return imputed


def _scales(trainings: list[_Training]) -> dict[str, Any]:
    first = trainings[0].source
    targets = _scaled_targets(first)
    names = [name for part in targets for name in part["names"] if name is not None]
    for side, layout in first.layouts.items():
        if side != "targets":
            names += [it.name for it in numbers_in(layout) if first.preparing.scales(it)]
    places: dict[tuple[str, ...], int] = {}
    own_places = [
        np.array([places.setdefault(ids, len(places)) for ids in training.source.series_names()])
        for training in trainings
    ]
    moments = {name: _Moments(len(places)) for name in names}
    for side, own in _by_side(first, names):
        for training, place_of in zip(trainings, own_places, strict=True):
            for series, columns in training.blocks(side):
                for name in own:
                    moments[name].add(place_of[series], columns[name])
    results = {name: own.result() for name, own in moments.items()}
    return {
        "series": list(map(list, places)),
        "mean": {name: mean for name, (mean, _) in results.items()},
        "deviation": {name: deviation for name, (_, deviation) in results.items()},
        "targets": targets,
    }


def _scaled_targets(source: "WindowSource") -> list[dict[str, Any]]:
    """Each part of y with the names of its numbers that are amounts, or nothing if none is.

    Without a `horizon` the user has lined the targets up, so it is not known when they were.
    """
    reader, options = source.targets, source.preparing
    if reader is None or source.options.horizon is None:
        return []
    rows = np.setdiff1d(spread(len(reader), _ROWS_TO_JUDGE), reader.bad_rows)
    inputs = _names(source)
    parts: list[dict[str, Any]] = []
    for path, values in leaves_with_paths(reader.read(rows) if rows.size else reader.some_row()):
        numbers = source.layouts["targets"].get(path, [])
        are_labels = values.dtype.kind != "f" or np.isin(values, (0, 1)).all()
        if are_labels and reader.fields is None:
            are_labels = not are_among_inputs(source.inputs, reader)
        is_named = isinstance(options.scale, dict)
        names = [
            it.name
            if options.scales(it) and (is_named or it.name in inputs or not are_labels)
            else None
            for it in numbers
        ]
        parts.append({"path": list(path), "names": names})
    return parts if any(any(part["names"]) for part in parts) else []
