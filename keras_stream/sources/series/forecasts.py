"""The last window of each series, from which a model predicts past the end of the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.signatures import Signature
from keras_stream._util.trees import Array, Tree, map_leaves
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.source import TableColumns
from keras_stream.columns.tables.written import written_cells
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.source import Allocate
from keras_stream.sources.series.columns import WindowTable
from keras_stream.sources.series.declaring import parts_of
from keras_stream.sources.series.gaps import find_gaps
from keras_stream.sources.series.given import array_rows
from keras_stream.sources.series.previous import filled_forward
from keras_stream.sources.series.readers import RowReader
from keras_stream.sources.series.row_values import RowValues
from keras_stream.sources.series.runs import Runs
from keras_stream.sources.series.source import WindowSource
from keras_stream.sources.series.times import Times
from keras_stream.sources.series.windows import WindowOpener
from keras_stream.storage.odd_files import refuse_unless


class Later(NamedTuple):
    """The rows that follow the end of some series."""

    rows: Array
    """For each series, its rows in the order of time."""
    future: RowReader | None = None
    columns: TableColumns | None = None


class ForecastSource(WindowSource):
    """The last window of some series of another source. It has no targets."""

    def __init__(
        self, past: WindowSource, windows: WindowOpener, series: Array, later: Later | None
    ) -> None:
        vars(self).update(vars(past))
        vars(self).pop("_preparation", None)
        self.options, self.readers = windows.options, past.readers._replace(targets=None)
        self._ahead = self.options.ahead
        self.fitted, self.class_names, self.order_may_differ = None, None, False
        self.parts = parts_of(self.readers, has_horizon=True)
        kept = _long_enough(self.runs, series, self._steps[-1] + 1, windows.tolerant)
        self._ends = self.runs.series_starts[series[kept] + 1]
        self._later = None if later is None else later._replace(rows=later.rows[kept])
        self.needs_threads = any(reader.source.needs_threads for reader in self._all_readers())

    def _all_readers(self) -> list[RowReader]:
        future = self._later and self._later.future
        return self.readers.present() + ([] if future is None else [future])

    def __len__(self) -> int:
        return len(self._ends)

    def _places(self, indices: Array) -> Array:
        return np.asarray(self._ends[indices] - 1 - self._steps[-1])

    def _read_future(self, indices: Array, places: Array, allocate: Allocate) -> Tree:
        if self.readers.future is None:
            return None
        assert self._later is not None
        assert self._later.future is not None
        ends = places + self._steps[-1]
        last = self.readers.future.read(self.runs.rows(ends[:, None]))
        last = self.previous.filled("future", last, ends[:, None])
        later = self._later.future.read(self._later.rows[indices])
        steps = filled_forward(last, later, self.previous.columns("future"))
        chosen = map_leaves(lambda values: values[:, self._ahead - self._steps[-1]], steps)
        return self._preparation.apply("future", chosen, self.runs.series_of(places), allocate)

    def rows_spanned(self, indices: Array) -> tuple[Array, Array]:
        return self._places(indices), self._ends[indices] - 1

    def first_target_rows(self, indices: Array) -> Array:
        raise ArgumentError("A forecast has no targets, so it cannot be split.")

    def written_steps(self, names: Sequence[Name], indices: Array) -> list[Array]:
        later, after = self._later, self._ahead - self._steps[-1]
        if later is not None and later.columns is not None and after.all():
            rows = later.rows[indices][:, after - 1]
            return written_cells(later.columns.table, names, rows.ravel())
        if others := [name for name in names if name not in self.series_columns]:
            raise ArgumentError(
                f"`keep` names {some_of(others)}, but no table has a row for each step of this "
                "forecast. Pass one to `forecast`, or keep only the columns of `series`."
            )
        return [cells.repeat(self.step_count) for cells in self.written_cells(names, indices)]

    def _step_times(self, indices: Array) -> dict[str, Array]:
        """Only a table of the later rows says when they are: months and working days vary."""
        has_rows = self._later is not None and not self.options.has_last_row
        return super()._step_times(indices) if has_rows and self.time_column is not None else {}

    def identities(self, indices: Array) -> Array:
        return indices

    def signature(self) -> Signature:
        return {**super().signature(), "ends": self._ends}


def _spelt(names: list[tuple[str, ...]]) -> str:
    return some_of([", ".join(name) for name in names])


def _long_enough(runs: Runs, series: Array, length: int, tolerant: bool) -> Array:
    """True for each series whose last stretch of rows holds a window."""
    ends = runs.series_starts[series + 1]
    kept = np.asarray(ends - runs.starts[runs.starts.searchsorted(ends) - 1] >= length)
    if not kept.all():
        names = runs.names()
        short = [names[number] for number in series[~kept].tolist()]
        problem = (
            f"A window needs the last {counted(length, 'row')} of its series without a gap, which "
            f"{len(short):,} of the series lack: {_spelt(short)}."
        )
        refuse_unless(tolerant if kept.any() else None, problem)
    return kept


def _reach(windows: WindowOpener) -> int:
    """The number of rows from a window's last to its last target."""
    options = windows.options
    if options.horizon is None:
        raise ArgumentError("Rows after the end are forecast only by a sequence with a `horizon`.")
    return int(max(options.horizon) * options.sampling_rate)


def forecast_of_ends(past: WindowSource, windows: WindowOpener) -> ForecastSource:
    if past.readers.future is not None:
        raise ArgumentError(
            "The windows have a `future`, so `forecast` needs the rows after the end that hold it."
        )
    return ForecastSource(past, windows, np.arange(len(past.runs.series_starts) - 1), None)


def forecast_of_arrays(past: WindowSource, windows: WindowOpener, data: Any) -> ForecastSource:
    future, reach = array_rows("data", data), _reach(windows)
    if len(past.runs.series_starts) > 2:
        raise ArgumentError(
            "Arrays do not say which series they continue. Use tables, or `like` with the last "
            "rows of each series and those that follow."
        )
    assert past.readers.future is not None
    shapes = [map_leaves(np.shape, rows.some_row()) for rows in (past.readers.future, future)]
    if len(future) != reach or shapes[0] != shapes[1]:
        raise ArgumentError(
            f"`forecast` needs the {counted(reach, 'row')} of `future` to the end of the horizon, "
            f"each like the earlier ones. Found {len(future):,}, with the shapes {shapes[1]}."
        )
    later = Later(np.arange(reach)[None], future=future)
    return ForecastSource(past, windows, np.zeros(1, np.int64), later)


def forecast_of_table(
    past: WindowSource, windows: WindowOpener, table: WindowTable, future: RowReader | None
) -> ForecastSource:
    reach, columns = _reach(windows), windows.per_row_columns
    ids, times = (_read(table, own, columns.get(own, [])) for own in ("series", "times"))
    if not (ids or times or future):
        raise ArgumentError(
            f"Without `series`, `times` or `future`, nothing is read of {table.columns.name}. Call "
            "`forecast()` without it."
        )
    given = [*ids, *times]
    runs = Runs((0, len(given[0].values) if given else len(future or ())), ids)
    names, counts = runs.names(), np.diff(runs.series_starts)
    if (odd := np.flatnonzero(counts != reach)).size:
        raise DataError(
            f"The horizon reaches {counted(reach, 'row')} past the end of a series, but "
            f"{table.columns.name} has {counts[odd[0]]:,}"
            + (f" for the series {_spelt([names[odd[0]]])}." if ids else ".")
            + " Give it a row for each step, or train with a `horizon` that ends at its last row."
        )
    known = {name: number for number, name in enumerate(past.runs.names())}
    series = np.array([known.get(name, -1) for name in names])
    if new := [name for name in names if name not in known]:
        problem = f"{len(new):,} of the series have no earlier rows: {_spelt(new)}."
        refuse_unless(windows.tolerant if len(new) < len(names) else None, problem)
    rows = runs.rows(np.arange(counts.sum())).reshape(-1, reach)[series >= 0]
    series = series[series >= 0]
    if times:
        read = times[0].as_times(windows.time_spelling)
        rows = np.take_along_axis(rows, read.values[rows].argsort(axis=1), axis=1)
        _check_continues(past.runs, series, read._replace(values=read.values[rows]), windows)
    return ForecastSource(past, windows, series, Later(rows, future, table.columns))


def _read(table: WindowTable, argument: str, columns: list[Name]) -> list[RowValues]:
    read = [table.row_values(argument, column) for column in columns]
    for values in read:
        values.check_filled(argument, (0, len(values.missing)), may_skip=False)
    return read


def _check_continues(runs: Runs, series: Array, later: Times, windows: WindowOpener) -> None:
    """Refuse rows that are not the very next ones of their series, since the steps would shift."""
    last = runs.time_of(runs.series_starts[series + 1] - 1)
    if (last.dtype.kind in "mM") != (later.values.dtype.kind in "mM"):
        raise DataError(f"`times` was {last.dtype}, but is {later.values.dtype} in the later rows.")
    both = np.concatenate([last[:, None], later.values], axis=1)
    times, width = both.ravel(), both.shape[1]
    begins_series = np.arange(1, len(times)) % width == 0
    places = np.flatnonzero((times[1:] <= times[:-1]) & ~begins_series) + 1
    fixes = []
    if not places.size:
        whole = later._replace(values=times)
        places = find_gaps(whole, begins_series, windows.max_gap, windows.settled.rhythm).places
        fixes = [Fix("max_gap", purpose="to allow longer steps in time")]
    if places.size:
        place = places[0]
        name = runs.names()[series[place // width]]
        raise DataError(
            "The rows to forecast must follow the end of their series step by step, but "
            f"{times[place]} comes after {times[place - 1]}"
            + (f" in the series {_spelt([name])}." if name else "."),
            *fixes,
        )
