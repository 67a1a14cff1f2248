"""One window of rows per sample."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.signatures import VERSION_1, Signature, plain_digest
from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.source import TableSource
from keras_stream.errors import ArgumentError, Fix, warn
from keras_stream.fitted import Fitted, TrainingRows, own_or_whole
from keras_stream.loads import LoadsBatches
from keras_stream.overlapping import Overlapping
from keras_stream.parts import Part
from keras_stream.source import Allocate, Changing, ReadContext, Sample, Source
from keras_stream.sources.series.declaring import named_targets, parts_of
from keras_stream.sources.series.fitting import fit_windows
from keras_stream.sources.series.layout import CODE_OF, layouts_of
from keras_stream.sources.series.options import WindowOptions
from keras_stream.sources.series.preparing import (
    Names,
    Preparation,
    PreparingOptions,
    check_targets,
    names_of,
)
from keras_stream.sources.series.previous import Previous
from keras_stream.sources.series.readers import Readers, RowReader, as_inputs
from keras_stream.sources.series.runs import EACH_FILE, Runs

_LABELS_AT_ONCE = 1 << 16
_LARGEST_LABEL = 1024


class WindowSource(LoadsBatches, Overlapping, Changing):
    """Cuts windows from the rows of `inputs`, and gives each its rows of `targets`."""

    fixed_shapes = True

    def __init__(
        self,
        readers: Readers,
        options: WindowOptions,
        runs: Runs,
        preparing: PreparingOptions,
        previous: Previous,
        series_columns: Sequence[Name] = (),
        time_column: Name | None = None,
    ) -> None:
        self.readers, self.runs, self.options = readers, runs, options
        self.series_columns, self.time_column = series_columns, time_column
        self.preparing, self.previous = preparing, previous
        self._is_plain = not (preparing.scale or preparing.impute)
        self.layouts = {} if self._is_plain else layouts_of(readers)
        self._stride, self._span = options.sequence_stride, options.span
        self._firsts = np.cumsum([0, *self._windows_in_runs().tolist()])
        """The number of the first window of each run, and then the number of windows."""
        self._check_losses()
        self._steps = np.arange(options.sequence_length) * options.sampling_rate
        self._ahead = options.ahead
        self.needs_threads = any(reader.source.needs_threads for reader in readers.present())
        self._sorted_firsts = self._firsts_in_sorted_files()
        self.order_may_differ = not np.array_equal(self._sorted_firsts, self._firsts[:-1])
        self.class_names = None if readers.targets is None else readers.targets.class_names
        self.parts = parts_of(readers, has_horizon=options.horizon is not None)

    @property
    def inputs(self) -> RowReader:
        return self.readers.inputs

    @property
    def targets(self) -> RowReader | None:
        return self.readers.targets

    @property
    def vocabularies(self) -> dict[Name, list[str]]:
        sources = (reader.source for reader in self.readers.present())
        tables = (source for source in sources if isinstance(source, TableSource))
        return {column: own for table in tables for column, own in table.vocabularies.items()}

    def _windows_in_runs(self) -> Array:
        starts = self._first_places(self.runs.starts)
        if self.targets is not None and len(self.targets) != len(self.inputs):
            # As in Keras, targets that the user has shifted end early, and the windows with them.
            first_row = int(self.runs.rows(np.zeros(1, np.int64))[0])
            starts = np.minimum(starts, max(0, len(self.targets) - first_row))
        return np.asarray(-(-starts // self._stride))

    def _first_places(self, starts: Array) -> Array:
        """For each stretch between these places, the number of places where a window can begin."""
        lengths = np.diff(starts)
        span = min(self._span, int(lengths.max()) + 1)  # The user's may not fit NumPy's integers.
        return np.asarray(np.maximum(0, lengths - span + 1))

    def _check_losses(self) -> None:
        """Refuse to lose windows on a guess, and tell of rows that are in no window."""
        runs, span, gaps = self.runs, self._span, self.runs.gaps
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
        source, runs = self.inputs.source, self.runs
        if not source.order_may_differ or runs.is_rearranged:
            return self._firsts[:-1]
        order = source.canonical_order(runs.rows(runs.starts[:-1]))
        counts, firsts = np.diff(self._firsts)[order], np.empty(len(order), np.int64)
        firsts[order] = counts.cumsum() - counts
        return firsts

    def for_functions(self) -> Self:
        source = copy.copy(self)
        sources = (reader.source.for_functions() for reader in self.readers.present())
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
        return np.asarray(self.runs.starts[runs] + (indices - self._firsts[runs]) * self._stride)

    def _target_rows(self, places: Array) -> Array:
        return self.runs.rows(np.add.outer(places, self._ahead))

    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Tree:
        places = self._places(indices)
        _, targets, future, ids = self.readers
        x = self._read("inputs", places[:, None] + self._steps, allocate)
        if future is not None or ids is not None:
            codes = None if ids is None else ids.read(self.runs.rows(places), allocate)
            x = as_inputs(x, self._read_future(indices, places, allocate), codes)
        if targets is None:
            return x, None, None
        return x, self._read("targets", np.add.outer(places, self._ahead), allocate), None

    def _read_future(self, indices: Array, places: Array, allocate: Allocate) -> Tree:
        if self.readers.future is None:
            return None
        return self._read("future", np.add.outer(places, self._ahead), allocate)

    def _read(self, side: str, places: Array, allocate: Allocate) -> Tree:
        reader: RowReader = getattr(self.readers, side)
        rows = self.runs.rows(places)
        if self._is_plain:
            return reader.read(rows, allocate)
        windows = self.previous.filled(side, reader.read(rows), places)
        if side == "targets" and self.preparing.impute:
            check_targets(windows, rows)
        series = self.runs.series_of(places.reshape(len(places), -1)[:, 0])
        return self._preparation.apply(side, windows, series, allocate)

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
        """The series of each window, or one of the ids that tell series apart."""
        runs = self.runs
        if not runs.id_columns or name not in ("series", *self.series_columns):
            raise ArgumentError(
                'Of a window, only its "series" or a column of those can be named, where they are '
                f"given. Found {name!r}."
            )
        series = runs.series_of(self._places(np.arange(len(self))))
        if name in self.series_columns:
            return np.asarray(runs.id_columns[self.series_columns.index(name)][series])
        if len(runs.id_columns) == 1:
            return np.asarray(runs.id_columns[0][series])
        return np.asarray(np.array(list(map(repr, runs.names())))[series])

    # Writing predictions.

    @property
    def step_count(self) -> int:  # type: ignore[override]
        return len(self.options.horizon or ())

    def label_parts(self) -> dict[TreePath, Part]:
        return super().label_parts() | named_targets(self.targets)

    def written_cells(self, names: Sequence[Name], indices: Array) -> list[Array]:
        """The cells of each window's last row."""
        rows = self.runs.rows(self._places(indices) + self._steps[-1])
        return self.inputs.source.written_cells(names, rows)

    def written_steps(self, names: Sequence[Name], indices: Array) -> list[Array]:
        rows = self._target_rows(self._places(indices))
        return self.inputs.source.written_cells(names, rows.ravel())

    def step_keys(self, indices: Array) -> dict[str, Array]:
        series = self.runs.series_of(self._places(indices)).repeat(self.step_count)
        names = map(str, self.series_columns or ["series"])
        keys = {name: ids[series] for name, ids in zip(names, self.runs.id_columns, strict=False)}
        if EACH_FILE in keys:
            at = self.series_columns.index(EACH_FILE)
            keys[EACH_FILE] = np.array([ids[at] for ids in self.series_names()], object)[series]
        keys |= self._step_times(indices)
        return keys | {"step": np.tile(self.options.horizon, len(indices))}

    def _step_times(self, indices: Array) -> dict[str, Array]:
        if self.time_column is not None:
            return {str(self.time_column): self.written_steps([self.time_column], indices)[0]}
        places = np.add.outer(self._places(indices), self._ahead).ravel()
        if self.runs.has_times:
            return {"time": self.runs.time_of(places)}
        return {"row": self.runs.rows(places)}

    # What is fitted.

    def fitting(self) -> str:
        return self.preparing.fitting()

    def fit(self, rows: TrainingRows) -> Mapping[str, Any]:
        return fit_windows(rows)

    def with_fitted(self, fitted: Fitted) -> Self:
        source = super().with_fitted(fitted)
        vars(source).pop("_preparation", None)
        return source

    def fitted_values(self) -> Mapping[str, Any]:
        return own_or_whole(self).values if self.fitting() else {}

    def imputed(self) -> dict[str, Any]:
        """The value for the nulls of each column. That of a category is its text."""
        vocabularies = {f"{CODE_OF}{column}": own for column, own in self.vocabularies.items()}
        return {
            name.removeprefix(CODE_OF): [*vocabularies[name], None][int(value)]
            if name in vocabularies
            else value
            for name, value in self.fitted_values().get("imputed", {}).items()
        }

    def input_names(self) -> dict[str, Names]:
        return {side: names_of(own) for side, own in self.layouts.items() if side != "targets"}

    @functools.cached_property
    def _preparation(self) -> Preparation:
        return Preparation(self.fitted_values(), self.input_names(), self.series_names())

    def series_names(self) -> list[tuple[str, ...]]:
        """The ids of each series as text. The number of a file would be that of another's too."""
        names = self.runs.names()
        if EACH_FILE not in self.series_columns:
            return names
        source, at = self.inputs.source, self.series_columns.index(EACH_FILE)
        paths = source.file_paths(self.runs.rows(self.runs.series_starts[:-1])) or [""] * len(names)
        return [(*ids[:at], path, *ids[at + 1 :]) for ids, path in zip(names, paths, strict=True)]

    def first_windows(self) -> Array:
        """The first window of each stretch of rows that has any."""
        return np.asarray(self._firsts[:-1][np.diff(self._firsts) > 0])

    def scaled_targets(self) -> list[TreePath]:
        return self._preparation.target_paths if self.preparing.scale else []

    def unscaled(self, indices: Array, path: TreePath, values: Array) -> Array:
        return self._preparation.unscaled(path, values, self.runs.series_of(self._places(indices)))

    # Time.

    def rows_spanned(self, indices: Array) -> tuple[Array, Array]:
        places = self._places(indices)
        return places, places + self._span - 1

    def first_target_rows(self, indices: Array) -> Array:
        # Without a `horizon`, any of a window's rows may be what its target is about.
        return self._places(indices) + int(self._ahead.min())

    def time_of(self, rows: Array) -> Array:
        return self.runs.time_of(rows)

    def are_among(self, indices: Array, other: Source, others: Array) -> Array:
        if not (isinstance(other, WindowSource) and self._has_inputs_of(other)):
            return np.zeros(len(indices), bool)
        last_rows = self.runs.rows(self.rows_spanned(indices)[1])
        return np.isin(last_rows, other.runs.rows(other.rows_spanned(others)[1]))

    def _has_inputs_of(self, other: "WindowSource") -> bool:
        is_as_long = len(self.inputs.source) == len(other.inputs.source)
        return is_as_long and self.inputs_digest() == other.inputs_digest()

    def inputs_digest(self) -> str:
        return plain_digest(self.inputs.source.signature())

    # What tells samples apart.

    def key(self, index: int) -> str:
        places = np.concatenate(self.rows_spanned(np.array([index])))
        (first, last), series = self.runs.rows(places), self.runs.series_of(places)[0]
        ids = ", ".join(str(column[series]) for column in self.runs.id_columns)
        return f"rows {first} to {last}" + (f" of series {ids}" if self.runs.id_columns else "")

    def identities(self, indices: Array) -> Array:
        runs = self._run_of(indices)
        return np.asarray(self._sorted_firsts[runs] + indices - self._firsts[runs])

    def canonical_order(self, indices: Array) -> Array:
        return np.argsort(self.identities(indices))

    def signature(self) -> Signature:
        runs, readers = self.runs, self.readers.present()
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
            **({} if self._is_plain else {"preparing": vars(self.preparing)}),
            VERSION_1: {
                "start_index": self.options.start_index,
                "sources": [reader.first_version_signature for reader in readers],
            },
        }

    def _changing(self) -> list[Changing]:
        return [
            reader.source
            for reader in self.readers.present()
            if isinstance(reader.source, Changing)
        ]

    def watched(self) -> list[object]:
        return [thing for source in self._changing() for thing in source.watched()]

    def refresh(self) -> None:
        for source in self._changing():
            source.refresh()
        if self.preparing.impute:
            self.previous.scan(self.readers, self.runs)

    def close(self) -> None:
        for reader in self.readers.present():
            reader.source.close()
