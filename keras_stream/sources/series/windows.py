"""Opens the data, targets, series and times of windows, from arrays or from a table."""

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, is_integer, some_of
from keras_stream._util.trees import leaves
from keras_stream.columns.listed.table import Name
from keras_stream.columns.selection import columns_in
from keras_stream.errors import ArgumentError, Fix, warn
from keras_stream.formats.tables import is_frame, is_hub_dataset, open_table
from keras_stream.sources.arrays.source import ArraySource
from keras_stream.sources.series.columns import ColumnOptions, Selections, WindowTable, named
from keras_stream.sources.series.leaks import are_among_inputs
from keras_stream.sources.series.options import WindowOptions
from keras_stream.sources.series.readers import InputColumns, RowReader
from keras_stream.sources.series.row_values import RowValues
from keras_stream.sources.series.runs import EACH_FILE, Runs, SettledTimes, UnorderedFiles
from keras_stream.sources.series.source import WindowSource

_ARRAY_ENDINGS = (".npy", ".npz", ".h5", ".hdf", ".hdf5", ".zarr")
_NEXT_ROW = Fix("horizon", "1", "for the row after the window")


class OpenWindows(NamedTuple):
    """The windows of some rows, and what was read for them if the rows are a table's."""

    source: WindowSource
    selections: Selections | None = None


@dataclasses.dataclass(frozen=True)
class WindowOpener:
    """How to cut rows into windows. `WindowSequence` says what each option means."""

    options: WindowOptions
    series: Any = None
    times: Any = None
    max_gap: Any = None
    columns: ColumnOptions = dataclasses.field(default_factory=ColumnOptions)
    csv: dict[str, Any] = dataclasses.field(default_factory=dict)
    storage_options: dict[str, Any] | None = None
    tolerant: bool = False
    verbose: bool = False
    settled: SettledTimes = dataclasses.field(default_factory=SettledTimes)
    """What the times of the original rows have shown, where these are read `like` them."""

    def open(self, data: Any, targets: Any) -> OpenWindows:
        if is_table(data):
            table = self.open_table(data, self.columns.columns, targets)
            selections = self.select(table, targets)
            return OpenWindows(self.of_table(data, table, selections, targets), selections)
        given = [name for name, value in self.csv.items() if value is not None]
        if given := [*self.columns.given(), *given]:
            raise ArgumentError(f"{some_of(given)} apply to a table, but `data` is none.")
        return OpenWindows(self.of_arrays(data, targets))

    # Arrays.

    def of_arrays(self, data: Any, targets: Any) -> WindowSource:
        inputs = _open_arrays("data", data)
        series, times = (
            None if given is None else RowValues.of_array(argument, given, len(inputs))
            for argument, given in self._per_row.items()
        )
        runs = self._runs(len(inputs), series, times)
        return WindowSource(inputs, self._array_targets(inputs, targets), self.options, runs)

    def _array_targets(self, inputs: RowReader, targets: Any) -> RowReader | None:
        horizon = self.options.horizon
        if targets is None:
            return inputs if horizon else None
        reader = _open_arrays("targets", targets)
        if horizon is None and self.series is None and self.times is None:
            return reader  # This is Keras's call, in which the user lines the targets up.
        if len(reader) != len(inputs):
            raise ArgumentError(
                "With `horizon`, `series` or `times`, `targets` needs one value for each of the "
                f"{len(inputs):,} rows, and no shift. Found {len(reader):,}."
            )
        if horizon is None and are_among_inputs(inputs, reader):
            raise ArgumentError(
                "Without `horizon`, a window gets the target of its first row. `targets` is also "
                "in `data`, so each window would hold its own answer.",
                _NEXT_ROW,
            )
        has_all_columns = isinstance(inputs, InputColumns) and self.columns.columns is None
        if self.options.has_last_row and has_all_columns and are_among_inputs(inputs, reader):
            raise ArgumentError(
                "With a `horizon` of 0, a window gets the target of its last row. `targets` is "
                "also a column of `data`, so each window would hold its own answer.",
                _NEXT_ROW,
                Fix("columns", purpose="to leave that column out"),
            )
        return reader

    # Tables.

    @property
    def _per_row(self) -> dict[str, Any]:
        return {"series": self.series, "times": self.times}

    @property
    def _per_row_columns(self) -> dict[str, Name]:
        """Those of `series` and `times` that are given as a column."""
        return {
            argument: given if isinstance(given, str) else int(given)
            for argument, given in self._per_row.items()
            if is_column(given) and (argument, given) != ("series", EACH_FILE)
        }

    def open_table(self, data: Any, inputs: Any, targets: Any) -> WindowTable:
        """The table. The columns that are asked for tell whether a CSV file has a header."""
        asked = [] if inputs is None else columns_in(named(inputs))
        if are_columns(targets):
            asked += columns_in(named(targets))
        asked += self._per_row_columns.values()
        table = open_table(data, self.storage_options, named=asked, **self.csv)
        return WindowTable(table, self.columns, self.tolerant, self.verbose)

    def select(self, table: WindowTable, targets: Any) -> Selections:
        if not are_columns(targets):
            targets = None
        elif self.options.horizon is None:
            raise ArgumentError(
                "`targets` names columns, so it must be said from which rows.",
                _NEXT_ROW,
                Fix("horizon", "[0]", "for its last row"),
            )
        return table.select(targets, self._per_row_columns, self.options.has_last_row)

    def of_table(
        self, data: Any, table: WindowTable, selections: Selections, targets: Any
    ) -> WindowSource:
        """The windows of a table. `targets` counts only where `selections` has none."""
        inputs = table.open_inputs(selections.inputs)
        if selections.targets is None:
            reader = self._array_targets(inputs, targets)
        else:
            reader = table.open_targets(selections.targets)
        series, times = (self._of_rows(argument, table, inputs) for argument in self._per_row)
        files = None
        if len(paths := inputs.source.store.paths) > 1 and not _tells_order(data, len(paths)):
            files = UnorderedFiles(paths, inputs.source.store.file_of(np.arange(len(inputs))))
        runs = self._runs(len(inputs), series, times, files)
        return WindowSource(inputs, reader, self.options, runs, self._per_row_columns.get("series"))

    def _of_rows(self, argument: str, table: WindowTable, inputs: InputColumns) -> RowValues | None:
        given = self._per_row[argument]
        if given is None:
            return None
        if not is_column(given):
            return RowValues.of_array(argument, given, len(inputs))
        if argument in self._per_row_columns:
            return table.row_values(argument, self._per_row_columns[argument])
        # A file's number does not depend on the order of the list, so that hosts agree.
        store = inputs.source.store
        ranks = np.argsort(np.argsort(store.paths or [""]))
        numbers = ranks[store.file_of(np.arange(len(inputs)))]
        return RowValues(numbers, None, np.zeros(len(inputs), bool))

    def _runs(
        self,
        count: int,
        series: RowValues | None,
        times: RowValues | None,
        files: UnorderedFiles | None = None,
    ) -> Runs:
        bounds, is_usable = self.options.bounds(count), None
        both = {"series": series, "times": times}
        given = {argument: values for argument, values in both.items() if values is not None}
        missing = np.logical_or.reduce([values.missing for values in given.values()])
        # Only times can show where a row is left out, so that no window runs across the place.
        if self.tolerant and times is not None and 0 < missing[slice(*bounds)].mean() < 1:
            warn(f"Left out {counted(int(missing.sum()), 'row')} without a time or a series.")
            is_usable = ~missing
        else:
            for argument, values in given.items():
                values.check_filled(argument, bounds, times is not None and not self.tolerant)
        dated = None if times is None else times.as_times(self.settled.spelling)
        return Runs(bounds, series, dated, self.max_gap, files, is_usable, self.settled.rhythm)


def is_table(data: Any) -> bool:
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, str | os.PathLike):
        return not os.fspath(first).lower().rstrip("/").endswith(_ARRAY_ENDINGS)
    return is_frame(data) or is_hub_dataset(data)


def is_column(value: Any) -> bool:
    """True for a name or a number, as opposed to a value for each row."""
    return isinstance(value, str) or (is_integer(value) and value >= 0)


def are_columns(targets: Any) -> bool:
    """True if `targets` names columns. A list of integers is a target for each row."""
    if is_integer(targets):
        return True
    names = leaves(tuple(targets) if isinstance(targets, list) else targets)
    return bool(names) and all(map(_is_name_or_names, names))


def _is_name_or_names(value: Any) -> bool:
    if isinstance(value, list):
        return are_columns(value)
    return isinstance(value, str) and not value.endswith(".npy")


def _tells_order(data: Any, count: int) -> bool:
    """True if the user has put `count` files in order, as a list or as in `part-{1..9}.csv`."""
    if isinstance(data, list):
        return len(data) == count
    return not isinstance(data, str | os.PathLike) or "{" in os.fspath(data)


def _open_arrays(argument: str, arrays: Any) -> RowReader:
    if type(arrays) is list:  # A list of rows is one array here, as in Keras.
        try:
            arrays = np.asarray(arrays)
        except ValueError:
            raise ArgumentError(f"The rows of `{argument}` differ in shape.") from None
    return RowReader(ArraySource(arrays, None, None, x_name=argument))
