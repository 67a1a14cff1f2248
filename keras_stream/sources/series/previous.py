"""Fills a null with the last value before it in its series, however far back that lies."""

from collections.abc import Mapping, Set
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, map_with_paths
from keras_stream.sources.series.layout import Layout, are_null, blocks_of, with_nan
from keras_stream.sources.series.readers import Readers, RowReader
from keras_stream.sources.series.runs import Runs

Positions = Mapping[TreePath, list[int]]
"""For each part, some positions in its flattened row."""


class _Stretches(NamedTuple):
    """The stretches of nulls in one column. Only these take memory, and not the rows."""

    starts: Array
    values: Array
    """The value before each. It is NaN for one that begins a series."""


class Previous:
    """The values that fill the columns with these `names`."""

    def __init__(self, layouts: Mapping[str, Layout], names: Set[str]) -> None:
        self._layouts = layouts
        self._positions: dict[str, Positions] = {}
        self._stretches: dict[str, dict[tuple[TreePath, int], _Stretches]] = {}
        for side in sorted(layouts.keys() - {"targets"}):
            positions = {
                path: [at for at, number in enumerate(numbers) if number.name in names]
                for path, numbers in layouts[side].items()
            }
            if any(positions.values()):
                self._positions[side] = positions

    def scan(self, readers: Readers, runs: Runs) -> Array:
        """Find the nulls. Return the rows at the start of each series that cannot be filled."""
        firsts = runs.series_starts[:-1].copy()
        for side in self._positions:
            self._stretches[side] = self._scan(getattr(readers, side), side, runs, firsts)
        counts = firsts - runs.series_starts[:-1]
        return runs.rows(np.repeat(firsts - counts.cumsum(), counts) + np.arange(counts.sum()))

    def _scan(
        self, reader: RowReader, side: str, runs: Runs, firsts: Array
    ) -> dict[tuple[TreePath, int], _Stretches]:
        """It moves `firsts` on to the place of each series from which on all have a value."""
        layout, positions = self._layouts[side], self._positions[side]
        columns = [(path, at) for path, own in positions.items() for at in own]
        found: dict[tuple[TreePath, int], list[_Stretches]] = {column: [] for column in columns}
        carried = dict.fromkeys(columns, np.nan)
        for places in blocks_of(int(runs.series_starts[-1]), layout):
            series, rows = runs.series_of(places), runs.rows(places)
            begins = runs.series_starts[series] == places
            is_good = ~np.isin(rows, reader.bad_rows)
            parts = dict(leaves_with_paths(reader.read(rows[is_good]))) if is_good.any() else {}
            for path, at in columns:
                values = np.full(len(places), np.nan)
                if parts:
                    values[is_good] = with_nan(parts[path].reshape(-1, len(layout[path]))[:, at])
                is_null = np.isnan(values)
                if is_null.any():
                    values = _forward(values, ~is_null | begins, carried[path, at])
                    starts = is_null & (begins | np.r_[True, ~is_null[:-1]])
                    found[path, at].append(_Stretches(places[starts], values[starts]))
                    unfilled = np.isnan(values)
                    np.maximum.at(firsts, series[unfilled], places[unfilled] + 1)
                carried[path, at] = values[-1]
        return {
            column: _Stretches(*map(np.concatenate, zip(*own, strict=True)))
            for column, own in found.items()
            if own
        }

    def columns(self, side: str) -> Positions:
        return self._positions.get(side, {})

    def filled(self, side: str, windows: Tree, places: Array) -> Tree:
        """Fill, in place, the rows that were read at these places."""
        parts = dict(leaves_with_paths(windows))
        for (path, at), (starts, values) in self._stretches.get(side, {}).items():
            column = parts[path].reshape(*places.shape, -1)[..., at]
            if (is_null := are_null(column)).any():
                column[is_null] = values[starts.searchsorted(places[is_null], "right") - 1]
        return windows


def _forward(values: Array, is_kept: Array, before: float) -> Array:
    """Each value that is not kept becomes the last one that is."""
    sources = np.maximum.accumulate(np.where(is_kept, np.arange(1, len(values) + 1), 0))
    return np.asarray(np.r_[before, values][sources])


def filled_forward(earlier: Tree, later: Tree, positions: Positions) -> Tree:
    """The steps of both, in which a null at one of the `positions` has the value before it."""
    firsts = dict(leaves_with_paths(earlier))

    def joined(path: TreePath, values: Array) -> Array:
        steps = np.concatenate([firsts[path], values], axis=1)
        flat = steps.reshape(*steps.shape[:2], -1)
        for at in positions.get(path, ()):
            column = flat[..., at]
            sources = np.where(are_null(column), 0, np.arange(column.shape[1]))
            column[...] = np.take_along_axis(column, np.maximum.accumulate(sources, axis=1), 1)
        return steps

    return map_with_paths(joined, later)
