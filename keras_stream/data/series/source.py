"""One window of rows per sample."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import check_integer, counted, is_integer, some_of
from keras_stream._util.signatures import VERSION_1, Signature, plain_digest
from keras_stream._util.trees import Array, Tree, leaves_with_paths, map_leaves
from keras_stream.data.arrays.source import ArraySource
from keras_stream.data.series.runs import Runs
from keras_stream.data.tables.table_source import TableSource
from keras_stream.errors import ArgumentError, Fix, warn
from keras_stream.source import (
    Allocate,
    Changing,
    Labelled,
    LoadsBatches,
    Overlapping,
    Part,
    Reading,
    Role,
    Sample,
    Source,
    Stored,
)

ROW = "row"
"""The name in a table's x that stands for all of it."""
_LABELS_AT_ONCE = 1 << 16
_LARGEST_LABEL = 1024
_FEWEST_KEPT = 0.75
"""With a smaller share of the windows, weekends or the like may have been taken for gaps."""


@dataclasses.dataclass
class WindowOptions:
    """See `WindowSequence` for what each one means."""

    sequence_length: int
    sequence_stride: int = 1
    sampling_rate: int = 1
    start_index: int | None = None
    end_index: int | None = None
    horizon: Any = None

    def __post_init__(self) -> None:
        for name in ("sequence_length", "sequence_stride", "sampling_rate"):
            setattr(self, name, check_integer(name, getattr(self, name), 1))
        if is_integer(self.horizon):
            self.horizon = range(
                1, check_integer("horizon", self.horizon, 1, "a list of steps") + 1
            )
        elif np.iterable(self.horizon) and list(self.horizon):
            self.horizon = [check_integer("horizon", step, 0) for step in self.horizon]
        elif self.horizon is not None:
            raise ArgumentError(
                f"`horizon` must be a number of steps, or a list of steps. Found {self.horizon!r}."
            )

    def bounds(self, count: int) -> tuple[int, int]:
        first = check_integer("start_index", self.start_index or 0, 0)
        end = check_integer("end_index", count if self.end_index is None else self.end_index, 1)
        if not first < end <= count:
            raise ArgumentError(
                f"`start_index` and `end_index` must be in order, within the {count:,} rows. "
                f"Received: {self.start_index} and {self.end_index}."
            )
        return first, end

    @property
    def span(self) -> int:
        """The number of rows from a window's first to its last, or to its last target."""
        ahead = self.horizon[-1] if isinstance(self.horizon, range) else max(self.horizon or [0])
        return int((self.sequence_length - 1 + ahead) * self.sampling_rate + 1)


class WindowSource(LoadsBatches, Labelled, Overlapping, Changing, Stored):
    """`data` and `targets` are sources of single rows, which they give as their x."""

    fixed_shapes = True

    def __init__(
        self, data: LoadsBatches, targets: LoadsBatches | None, options: WindowOptions, runs: Runs
    ) -> None:
        self._data, self._targets, self._runs, self._options = data, targets, runs, options
        self._stride, self._span = options.sequence_stride, options.span
        rate = options.sampling_rate
        lengths = np.diff(runs.starts)
        places = np.maximum(0, lengths - min(self._span, lengths.max() + 1) + 1)
        if targets is not None and len(targets) != len(data):
            places = np.minimum(places, max(0, len(targets) - options.bounds(len(data))[0]))
        self._firsts = np.cumsum([0, *(-(-places // self._stride)).tolist()])
        self._check_lengths(lengths)
        self._steps = np.arange(options.sequence_length) * rate
        self._ahead = np.array(0) if options.horizon is None else np.array(options.horizon)
        self._ahead = self._ahead * rate + self._steps[-1] * (options.horizon is not None)
        self.stays_here = any(it.stays_here for it in self._sources())
        self._sorted_firsts = self._firsts_in_sorted_files()
        self.order_may_differ = not np.array_equal(self._sorted_firsts, self._firsts[:-1])
        first = [self._some_row(it) for it in self._sources()]
        self.parts = {
            path: Part(_role(rows, is_window=not path[0] or options.horizon is not None))
            for path, rows in leaves_with_paths(tuple(first))
        }

    def _firsts_in_sorted_files(self) -> Array:
        """The number that each run's first window would have if the files were listed sorted."""
        data, runs = self._data, self._runs
        if not (isinstance(data, TableSource) and data.order_may_differ) or runs.is_sorted_by_id:
            return self._firsts[:-1]
        order = data.canonical_order(runs.rows(runs.starts[:-1]))
        counts, firsts = np.diff(self._firsts)[order], np.empty(len(order), np.int64)
        firsts[order] = counts.cumsum() - counts
        return firsts

    def _check_lengths(self, lengths: Array) -> None:
        runs, span, told = self._runs, self._span, []
        if not len(self):
            raise ArgumentError(
                f"A window needs {counted(span, 'row')} with its horizon, and a target, but the "
                f"longest stretch of rows has {lengths.max():,}.",
                *[Fix("max_gap", purpose="to allow longer steps in time")] * bool(runs.gaps),
            )
        kept, whole = (
            np.maximum(0, it - span + 1).sum() for it in (lengths, np.diff(runs.series_starts))
        )
        if kept < _FEWEST_KEPT * whole and not runs.has_own_limit:
            told.append(
                f"{1 - kept / whole:.0%} of the windows are left out, because `times` has "
                f"{counted(runs.gaps, 'gap')}."
            )
        if (short := np.flatnonzero(lengths < span)).size:
            told.append(
                f"Left out {counted(lengths[short].sum(), 'row')} in stretches that are shorter "
                f"than a window of {span:,}. They begin at the rows "
                f"{some_of(runs.rows(runs.starts[short]).tolist())}."
            )
        if told:
            longer = "Pass `max_gap=` to choose the longest step in time that is no gap."
            warn(" ".join(told + [longer] * bool(runs.gaps)))

    def _sources(self) -> list[LoadsBatches]:
        return [self._data] + ([] if self._targets is None else [self._targets])

    def for_functions(self) -> Self:
        source = copy.copy(self)
        source.stays_here = any(it.for_functions().stays_here for it in self._sources())
        return source

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _places(self, indices: Array) -> Array:
        runs = self._firsts.searchsorted(indices, "right") - 1
        return np.asarray(self._runs.starts[runs] + (indices - self._firsts[runs]) * self._stride)

    def _some_row(self, source: LoadsBatches) -> Tree:
        bad = source.store.bad if isinstance(source, TableSource) else ()
        good = np.setdiff1d(np.arange(min(len(source), len(bad) + 1)), bad)
        return _rows(source, good[:1] if len(good) else np.zeros(1, int), np.empty, Reading())

    def _y(self, places: Array, allocate: Allocate, reading: Reading) -> Tree:
        if self._targets is None:
            return None
        rows = self._runs.rows(np.add.outer(places, self._ahead))
        return _rows(self._targets, rows, allocate, reading)

    def load_batch(self, indices: Array, allocate: Allocate, reading: Reading) -> Tree:
        places = self._places(indices)
        x = _rows(self._data, self._runs.rows(places[:, None] + self._steps), allocate, reading)
        return x, self._y(places, allocate, reading), None

    def load(self, index: int, reading: Reading) -> Tree:
        return map_leaves(lambda it: it[0], self.load_batch(np.array([index]), np.empty, reading))

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        sample: Sample = loaded
        return sample

    def _label_blocks(self) -> Iterator[Tree]:
        for start in range(0, len(self), _LABELS_AT_ONCE):
            indices = np.arange(start, min(len(self), start + _LABELS_AT_ONCE))
            yield self._y(self._places(indices), np.empty, Reading())

    def labels(self) -> Array | None:
        first = self._targets and self._some_row(self._targets)
        is_small = isinstance(first, np.ndarray) and first.size * self._ahead.size <= _LARGEST_LABEL
        has_holes = isinstance(self._targets, TableSource) and len(self._targets.store.bad)
        return np.concatenate(list(self._label_blocks())) if is_small and not has_holes else None

    def series_ids(self, name: Any, column: Any) -> Array:
        """For `groups`."""
        ids = self._runs.ids(self._places(np.arange(len(self))))
        if ids is None or name not in ("series", column):
            raise ArgumentError(
                f'Of a window, only its "series" can be named, where that is given. Found {name!r}.'
            )
        return ids

    def rows_spanned(self, indices: Array) -> tuple[Array, Array]:
        places = self._places(indices)
        return places, places + self._span - 1

    def first_target_rows(self, indices: Array) -> Array:
        """Without a `horizon`, any of a window's rows may be what its target is about."""
        return self._places(indices) + int(self._ahead.min())

    def are_among(self, indices: Array, other: Source, others: Array) -> Array:
        none = np.zeros(len(indices), bool)
        if not isinstance(other, WindowSource) or len(other._data) != len(self._data):
            return none
        if plain_digest(other._data.signature()) != plain_digest(self._data.signature()):
            return none
        last_rows = self._runs.rows(self.rows_spanned(indices)[1])
        return np.isin(last_rows, other._runs.rows(other.rows_spanned(others)[1]))

    def time_of(self, rows: Array) -> Array:
        return self._runs.time_of(rows)

    def key(self, index: int) -> str:
        places = np.concatenate(self.rows_spanned(np.array([index])))
        (first, last), ids = self._runs.rows(places), self._runs.ids(places)
        return f"rows {first} to {last}" + ("" if ids is None else f" of series {ids[0]}")

    def identities(self, indices: Array) -> Array:
        runs = self._firsts.searchsorted(indices, "right") - 1
        return np.asarray(self._sorted_firsts[runs] + indices - self._firsts[runs])

    def canonical_order(self, indices: Array) -> Array:
        return np.argsort(self.identities(indices))

    def file_paths(self, indices: Array) -> None:
        return None

    def signature(self) -> Signature:
        runs, labels = self._runs, None
        if isinstance(self._targets, TableSource | ArraySource):
            labels = self._targets.values_digest(0)
        data = self._data.signature()
        sources = [data if own is self._data else own.signature() for own in self._sources()]
        return {
            "kind": "windows",
            "sources": sources,
            "labels": labels,
            "starts": runs.starts,
            "first rows": runs.rows(runs.starts[:-1]),
            "steps": self._steps,
            "ahead": self._ahead,
            "stride": self._stride,
            VERSION_1: {"start_index": self._options.start_index},
        }

    def watched(self) -> list[object]:
        return [own for it in self._sources() if isinstance(it, Changing) for own in it.watched()]

    def refresh(self) -> None:
        for source in self._sources():
            if isinstance(source, Changing):
                source.refresh()

    def close(self) -> None:
        for source in self._sources():
            source.close()


def _rows(source: LoadsBatches, rows: Array, allocate: Allocate, reading: Reading) -> Tree:
    """The rows with these numbers, laid out like the numbers."""
    if isinstance(source, TableSource):
        source.store.check(rows.ravel())
    loaded: Any = source.load_batch(rows.ravel(), allocate, reading)
    x = loaded[0].get(ROW, loaded[0]) if isinstance(source, TableSource) else loaded[0]
    return map_leaves(lambda it: it.reshape(*rows.shape, *it.shape[1:]), x)


def _role(rows: Array, is_window: bool) -> Role:
    if rows.ndim > 2 or rows.dtype.hasobject:
        return Role.UNKNOWN
    return Role.SERIES if is_window else Role.NUMBERS
