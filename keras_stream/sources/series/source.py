"""One window of rows per sample."""

import copy
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.signatures import VERSION_1, Signature, plain_digest
from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, map_leaves
from keras_stream.columns.listed.table import Name
from keras_stream.errors import ArgumentError, Fix, warn
from keras_stream.parts import Part, Role, X, Y
from keras_stream.source import (
    Allocate,
    Changing,
    LoadsBatches,
    Overlapping,
    ReadContext,
    Sample,
    Source,
)
from keras_stream.sources.series.options import WindowOptions
from keras_stream.sources.series.readers import RowReader, TargetColumns
from keras_stream.sources.series.runs import Runs

_LABELS_AT_ONCE = 1 << 16
_LARGEST_LABEL = 1024


class WindowSource(LoadsBatches, Overlapping, Changing):
    """Cuts windows from the rows of `inputs`, and gives each its rows of `targets`."""

    fixed_shapes = True

    def __init__(
        self,
        inputs: RowReader,
        targets: RowReader | None,
        options: WindowOptions,
        runs: Runs,
        series_column: Name | None = None,
    ) -> None:
        self.inputs, self.targets, self._runs, self._options = inputs, targets, runs, options
        self._series_column, self.settled_times = series_column, runs.settled
        self._stride, self._span = options.sequence_stride, options.span
        self._firsts = np.cumsum([0, *self._windows_in_runs().tolist()])
        """The number of the first window of each run, and then the number of windows."""
        self._check_losses()
        self._steps = np.arange(options.sequence_length) * options.sampling_rate
        self._ahead: Any = np.int64(0)
        """How far after a window's first row each of its targets is."""
        if options.horizon is not None:
            self._ahead = self._steps[-1] + np.array(options.horizon) * options.sampling_rate
        self.needs_threads = any(reader.source.needs_threads for reader in self._readers())
        self._sorted_firsts = self._firsts_in_sorted_files()
        self.order_may_differ = not np.array_equal(self._sorted_firsts, self._firsts[:-1])
        self.class_names = None if targets is None else targets.class_names
        self.parts = self._declare_parts()

    def _readers(self) -> list[RowReader]:
        return [self.inputs] if self.targets is None else [self.inputs, self.targets]

    def _windows_in_runs(self) -> Array:
        starts = self._first_places(self._runs.starts)
        if self.targets is not None and len(self.targets) != len(self.inputs):
            # As in Keras, targets that the user has shifted end early, and the windows with them.
            first_row = self._options.bounds(len(self.inputs))[0]
            starts = np.minimum(starts, max(0, len(self.targets) - first_row))
        return np.asarray(-(-starts // self._stride))

    def _first_places(self, starts: Array) -> Array:
        """For each stretch between these places, the number of places where a window can begin."""
        lengths = np.diff(starts)
        span = min(self._span, int(lengths.max()) + 1)  # The user's may not fit NumPy's integers.
        return np.asarray(np.maximum(0, lengths - span + 1))

    def _check_losses(self) -> None:
        """Refuse to lose windows on a guess, and tell of rows that are in no window."""
        runs, span, gaps = self._runs, self._span, self._runs.gaps
        lengths = np.diff(runs.starts)
        if not len(self):
            longer = gaps.fixes[:1] or [Fix("max_gap", purpose="to allow longer steps in time")]
            raise ArgumentError(
                f"A window needs {counted(span, 'row')} with its horizon, and a target, but the "
                f"longest stretch of rows has {lengths.max():,}.",
                *(longer if gaps.places.size else ()),
            )
        kept = self._first_places(runs.starts).sum() / self._first_places(runs.series_starts).sum()
        notes = [note] if (note := gaps.check(lost=1 - kept)) else []
        if (short := np.flatnonzero(lengths < span)).size:
            notes.append(
                f"Left out {counted(lengths[short].sum(), 'row')} in stretches that are shorter "
                f"than a window of {span:,}. They begin at the rows "
                f"{some_of(runs.rows(runs.starts[short]).tolist())}."
            )
        if notes and gaps.places.size:
            notes.append("Pass `max_gap=` to choose the longest step in time that is no gap.")
        if notes:
            warn(" ".join(notes))

    def _firsts_in_sorted_files(self) -> Array:
        """The number that each run's first window would have if the files were listed sorted."""
        source, runs = self.inputs.source, self._runs
        if not source.order_may_differ or runs.is_rearranged:
            return self._firsts[:-1]
        order = source.canonical_order(runs.rows(runs.starts[:-1]))
        counts, firsts = np.diff(self._firsts)[order], np.empty(len(order), np.int64)
        firsts[order] = counts.cumsum() - counts
        return firsts

    def _declare_parts(self) -> dict[TreePath, Part]:
        inputs = leaves_with_paths(self.inputs.some_row(), X)
        parts = {path: Part(_role(row, has_steps=True)) for path, row in inputs}
        if self.targets is None:
            return parts
        for path, row in leaves_with_paths(self.targets.some_row(), Y):
            parts[path] = Part(_role(row, has_steps=self._options.horizon is not None))
        if isinstance(self.targets, TargetColumns):
            for path, field in leaves_with_paths(self.targets.fields, Y):
                if field.class_names:
                    parts[path] = Part(Role.CLASS, name=str(field.column))
        return parts

    def for_functions(self) -> Self:
        source = copy.copy(self)
        sources = (reader.source.for_functions() for reader in self._readers())
        source.needs_threads = any(own.needs_threads for own in sources)
        return source

    def __len__(self) -> int:
        return int(self._firsts[-1])

    # Samples.

    def _run_of(self, indices: Array) -> Array:
        return np.asarray(self._firsts.searchsorted(indices, "right") - 1)

    def _places(self, indices: Array) -> Array:
        """The place at which each of these windows begins."""
        runs = self._run_of(indices)
        return np.asarray(self._runs.starts[runs] + (indices - self._firsts[runs]) * self._stride)

    def _target_rows(self, places: Array) -> Array:
        return self._runs.rows(np.add.outer(places, self._ahead))

    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Tree:
        places = self._places(indices)
        x = self.inputs.read(self._runs.rows(places[:, None] + self._steps), allocate)
        if self.targets is None:
            return x, None, None
        return x, self.targets.read(self._target_rows(places), allocate), None

    def load(self, index: int, reading: ReadContext) -> Tree:
        batch = self.load_batch(np.array([index]), np.empty, reading)
        return map_leaves(lambda values: values[0], batch)

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        sample: Sample = loaded
        return sample

    def labels(self) -> Array | None:
        """The targets of all windows, if they are one small array each and none is bad."""
        if self.targets is None or self.targets.bad_rows.size:
            return None
        row = self.targets.some_row()
        if not isinstance(row, np.ndarray) or row.size * self._ahead.size > _LARGEST_LABEL:
            return None
        blocks = []
        for start in range(0, len(self), _LABELS_AT_ONCE):
            places = self._places(np.arange(start, min(len(self), start + _LABELS_AT_ONCE)))
            blocks.append(self.targets.labels(self._target_rows(places)))
        return np.concatenate(blocks)

    def column(self, name: Any) -> Array:
        """The series of each window, which is its only column."""
        ids = self._runs.ids(self._places(np.arange(len(self))))
        if ids is None or name not in ("series", self._series_column):
            raise ArgumentError(
                f'Of a window, only its "series" can be named, where that is given. Found {name!r}.'
            )
        return ids

    # Time.

    def rows_spanned(self, indices: Array) -> tuple[Array, Array]:
        places = self._places(indices)
        return places, places + self._span - 1

    def first_target_rows(self, indices: Array) -> Array:
        # Without a `horizon`, any of a window's rows may be what its target is about.
        return self._places(indices) + int(self._ahead.min())

    def time_of(self, rows: Array) -> Array:
        return self._runs.time_of(rows)

    def are_among(self, indices: Array, other: Source, others: Array) -> Array:
        if not (isinstance(other, WindowSource) and self._has_inputs_of(other)):
            return np.zeros(len(indices), bool)
        last_rows = self._runs.rows(self.rows_spanned(indices)[1])
        return np.isin(last_rows, other._runs.rows(other.rows_spanned(others)[1]))

    def _has_inputs_of(self, other: "WindowSource") -> bool:
        is_as_long = len(self.inputs.source) == len(other.inputs.source)
        return is_as_long and self.inputs_digest() == other.inputs_digest()

    def inputs_digest(self) -> str:
        return plain_digest(self.inputs.source.signature())

    # What tells samples apart.

    def key(self, index: int) -> str:
        places = np.concatenate(self.rows_spanned(np.array([index])))
        (first, last), ids = self._runs.rows(places), self._runs.ids(places)
        return f"rows {first} to {last}" + ("" if ids is None else f" of series {ids[0]}")

    def identities(self, indices: Array) -> Array:
        runs = self._run_of(indices)
        return np.asarray(self._sorted_firsts[runs] + indices - self._firsts[runs])

    def canonical_order(self, indices: Array) -> Array:
        return np.argsort(self.identities(indices))

    def signature(self) -> Signature:
        runs, readers = self._runs, self._readers()
        signatures = {reader: reader.source.signature() for reader in set(readers)}
        return {
            "kind": "windows",
            "sources": [signatures[reader] for reader in readers],
            "labels": None if self.targets is None else self.targets.source.values_digest(0),
            "starts": runs.starts,
            "first rows": runs.rows(runs.starts[:-1]),
            "steps": self._steps,
            "ahead": self._ahead,
            "stride": self._stride,
            VERSION_1: {
                "start_index": self._options.start_index,
                "sources": [reader.first_version_signature for reader in readers],
            },
        }

    def _changing(self) -> list[Changing]:
        return [reader.source for reader in self._readers() if isinstance(reader.source, Changing)]

    def watched(self) -> list[object]:
        return [thing for source in self._changing() for thing in source.watched()]

    def refresh(self) -> None:
        for source in self._changing():
            source.refresh()

    def close(self) -> None:
        for reader in self._readers():
            reader.source.close()


def _role(row: Array, has_steps: bool) -> Role:
    """The role of a part, given a batch of one of its rows."""
    if row.ndim > 2 or row.dtype.hasobject:
        return Role.UNKNOWN
    return Role.SERIES if has_steps else Role.NUMBERS
