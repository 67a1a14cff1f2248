"""Opens the data, targets, series and times of windows, from arrays or from a table."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.trees import Array
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.dates.patterns import DateFormat, format_for
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.columns.selection import columns_in
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.formats.tables import open_table
from keras_stream.sources.series.columns import (
    Beside,
    ColumnOptions,
    Selections,
    WindowTable,
    named,
)
from keras_stream.sources.series.given import (
    are_columns,
    are_series_columns,
    array_rows,
    as_name,
    is_column,
    is_stored,
    is_table,
    tells_order,
)
from keras_stream.sources.series.layout import Layout, blocks_of, layouts_of
from keras_stream.sources.series.leaks import are_among_inputs
from keras_stream.sources.series.options import WindowOptions
from keras_stream.sources.series.preparing import PREVIOUS, PreparingOptions, check_targets
from keras_stream.sources.series.previous import Previous
from keras_stream.sources.series.readers import (
    FUTURE,
    PAST,
    InputColumns,
    Readers,
    RowReader,
    TargetColumns,
)
from keras_stream.sources.series.row_values import RowValues
from keras_stream.sources.series.runs import Runs, SettledTimes, UnorderedFiles
from keras_stream.sources.series.source import WindowSource
from keras_stream.sources.series.text_targets import TextTargets, are_texts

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
    future: Any = None
    preparing: PreparingOptions = dataclasses.field(default_factory=PreparingOptions)
    date_format: DateFormat = None
    columns: ColumnOptions = dataclasses.field(default_factory=ColumnOptions)
    csv: dict[str, Any] = dataclasses.field(default_factory=dict)
    storage_options: dict[str, Any] | None = None
    tolerant: bool = False
    verbose: bool = False
    settled: SettledTimes = dataclasses.field(default_factory=SettledTimes)
    """What the times of the original rows have shown, where these are read `like` them."""
    target_kind: LabelKind | None = None
    """Likewise, what their array of text targets has."""
    conventions: Conventions | None = None
    """Likewise, those of their table."""
    lacks_targets: bool = False
    """True for rows that are read `like` others, and lack the targets of those."""

    def open(self, data: Any, targets: Any) -> OpenWindows:
        if self.future is not None and self.options.horizon is None:
            raise ArgumentError("`future` is read in the rows of the horizon.", _NEXT_ROW)
        if self.columns.describes_labels and not (are_columns(targets) or are_texts(targets)):
            raise ArgumentError(
                "`label_mode` and `class_names` need `targets` that name columns, or that are text."
            )
        if is_table(data):
            table = self.open_table(data, self.columns.columns, targets)
            selections = self.select(table, targets)
            return OpenWindows(self.of_table(data, table, selections, targets), selections)
        given = [name for name, value in self.csv.items() if value is not None]
        of_labels = ("label_mode", "class_names") if are_texts(targets) else ()
        if given := [name for name in (*self.columns.given(), *given) if name not in of_labels]:
            raise ArgumentError(f"{some_of(given)} apply to a table, but `data` is none.")
        return OpenWindows(self.of_arrays(data, targets))

    # Arrays.

    def of_arrays(self, data: Any, targets: Any) -> WindowSource:
        inputs = array_rows("data", data)
        series, times = (
            [] if given is None else [RowValues.of_array(argument, given, len(inputs))]
            for argument, given in self._per_row.items()
        )
        readers = Readers(inputs, self._array_targets(inputs, targets), self._array_future(inputs))
        return self._source(readers, series, times)

    def _array_future(self, inputs: RowReader) -> RowReader | None:
        if self.future is None:
            return None
        if are_columns(self.future):
            raise ArgumentError("`future` names columns, but `data` is no table.")
        future = array_rows(FUTURE, self.future)
        if len(future) != len(inputs):
            raise ArgumentError(
                f"`future` needs one value for each of the {len(inputs):,} rows, and no shift. "
                f"Found {len(future):,}."
            )
        return future

    def _array_targets(self, inputs: RowReader, targets: Any) -> RowReader | None:
        horizon = self.options.horizon
        if targets is None:
            return inputs if horizon and not self.lacks_targets else None
        reader: RowReader
        if are_texts(targets):
            labels = self.columns.label_mode, self.columns.class_names
            reader = TextTargets(targets, *labels, self.target_kind)
        else:
            reader = array_rows("targets", targets)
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

    def _listed(self, argument: str) -> list[Any]:
        """What is given as `series` or `times`: some columns, or the values for all rows."""
        given = self._per_row[argument]
        if argument == "series" and are_series_columns(given):
            return list(given)
        return [] if given is None else [given]

    @property
    def per_row_columns(self) -> Beside:
        """The columns of `series` and `times`."""
        columns = {
            argument: [as_name(given) for given in self._listed(argument) if is_stored(given)]
            for argument in self._per_row
        }
        return {argument: own for argument, own in columns.items() if own}

    def open_table(self, data: Any, inputs: Any, targets: Any) -> WindowTable:
        """The table. The columns that are asked for tell whether a CSV file has a header."""
        asked = [] if inputs is None else columns_in(named(inputs))
        for columns in filter(are_columns, (targets, self.future)):
            asked += columns_in(named(columns))
        for columns in (*self.per_row_columns.values(), self.columns.vocabularies):
            asked += columns
        asked += self.columns.excluded
        table = open_table(
            data,
            self.storage_options,
            named=asked,
            date_format=self.date_format,
            earlier=self.conventions,
            **self.csv,
        )
        return WindowTable(table, self.columns, self.preparing, self.tolerant, self.verbose)

    def select(self, table: WindowTable, targets: Any) -> Selections:
        if not are_columns(targets):
            targets = None
        elif self.options.horizon is None:
            raise ArgumentError(
                "`targets` names columns, so it must be said from which rows.",
                _NEXT_ROW,
                Fix("horizon", "[0]", "for its last row"),
            )
        future = self.future if are_columns(self.future) else None
        return table.select(targets, future, self.per_row_columns, self.options.has_last_row)

    def of_table(
        self, data: Any, table: WindowTable, selections: Selections, targets: Any
    ) -> WindowSource:
        """The windows of a table. `targets` counts only where `selections` has none."""
        inputs = table.open_inputs(selections.inputs)
        if selections.targets is None:
            reader = self._array_targets(inputs, targets)
        else:
            reader = table.open_targets(selections.targets)
        if selections.future is None:
            future = self._array_future(inputs)
        else:
            future = table.open_inputs(selections.future)
        ids = None if selections.ids is None else table.open_inputs(selections.ids)
        series, times = (
            [self._of_rows(argument, given, table, inputs) for given in self._listed(argument)]
            for argument in self._per_row
        )
        files = None
        if len(paths := inputs.source.store.paths) > 1 and not tells_order(data, len(paths)):
            files = UnorderedFiles(paths, inputs.source.store.file_of(np.arange(len(inputs))))
        return self._source(Readers(inputs, reader, future, ids), series, times, files)

    def _of_rows(
        self, argument: str, given: Any, table: WindowTable, inputs: InputColumns
    ) -> RowValues:
        if not is_column(given):
            return RowValues.of_array(argument, given, len(inputs))
        if is_stored(given) or argument == "times":
            return table.row_values(argument, as_name(given))
        # A file's number does not depend on the order of the list, so that hosts agree.
        store = inputs.source.store
        ranks = np.argsort(np.argsort(store.paths or [""]))
        numbers = ranks[store.file_of(np.arange(len(inputs)))]
        return RowValues(numbers, None, np.zeros(len(inputs), bool))

    # Both.

    @property
    def time_spelling(self) -> str | None:
        """How to read `times`, if the user or the original rows have said so."""
        column = self.per_row_columns.get("times", ["times"])[0]
        return format_for(self.date_format, column) or self.settled.spelling

    def _source(
        self,
        readers: Readers,
        series: list[RowValues],
        times: list[RowValues],
        files: UnorderedFiles | None = None,
    ) -> WindowSource:
        _check_future(readers)
        count, preparing = len(readers.inputs), self.preparing
        layouts = layouts_of(readers) if preparing.scale or preparing.impute else {}
        if not self.lacks_targets:
            preparing.check(layouts)
        if preparing.impute and not self.tolerant:
            _check_no_null_targets(readers.targets, layouts, self.options)
        strategies = preparing.strategies(layouts)
        previous = Previous(layouts, {name for name, own in strategies.items() if own == PREVIOUS})
        is_usable = self._usable_rows(count, series, times)
        dated = times[0].as_times(self.time_spelling) if times else None
        cut = functools.partial(
            Runs,
            self.options.bounds(count),
            series,
            dated,
            self.max_gap,
            files,
            # Targets that the user has lined up would no longer belong to their windows.
            may_reverse=self.options.horizon is not None,
        )
        runs = cut(is_usable, self.settled.rhythm)
        if (unfilled := previous.scan(readers, runs)).size:
            problem = 'a null has no value before it in its series for `impute="previous"`'
            if len(unfilled) == runs.series_starts[-1]:
                raise DataError(f"In every row, {problem}.", Fix("default", purpose="to fill it"))
            warn(
                f"Left out {counted(len(unfilled), 'row')} in which {problem}, such as row "
                f"{unfilled[0]:,}. Those series start later."
            )
            is_usable = np.ones(count, bool) if is_usable is None else is_usable
            is_usable[unfilled] = False
            runs = cut(is_usable, self.settled.rhythm)
            previous.scan(readers, runs)
        if dated is not None and dated.values.dtype.kind == "M":
            runs.has_local_clock = times[0].has_local_clock(dated.spelling)
        return WindowSource(
            readers,
            self.options,
            runs,
            preparing,
            previous,
            [as_name(given) for given in self._listed("series") if is_column(given)],
            self.per_row_columns.get("times", [None])[0],
        )

    def _usable_rows(
        self, count: int, series: list[RowValues], times: list[RowValues]
    ) -> Array | None:
        """True for each row that has a series and a time, or `None` if all have."""
        bounds = self.options.bounds(count)
        given = [*(("series", ids) for ids in series), *(("times", own) for own in times)]
        missing = np.logical_or.reduce([values.missing for _, values in given])
        # Only times can show where a row is left out, so that no window runs across the place.
        if self.tolerant and times and 0 < missing[slice(*bounds)].mean() < 1:
            warn(f"Left out {counted(int(missing.sum()), 'row')} without a time or a series.")
            return np.asarray(~missing)
        for argument, values in given:
            values.check_filled(argument, bounds, bool(times) and not self.tolerant)
        return None


def _check_no_null_targets(
    targets: RowReader | None, layouts: dict[str, Layout], options: WindowOptions
) -> None:
    if targets is None or isinstance(targets, TargetColumns):  # Their scan has found any.
        return
    first = min(options.start_index or 0, len(targets))
    end = min(options.end_index or len(targets), len(targets))
    for block in blocks_of(end - first, layouts["targets"]):
        try:
            check_targets(targets.read(block + first), block + first)
        except DataError as error:
            skip = Fix("on_error", '"skip"', "to leave out the windows that have such a target")
            raise DataError(error.problem, skip) from None


def _check_future(readers: Readers) -> None:
    """Refuse a `future` that gives the targets away, or that would replace another input."""
    inputs, targets, future, ids = readers
    if future is None:
        return
    if targets is not None and are_among_inputs(future, targets):
        raise ArgumentError(
            "`future` has a copy of the targets, so each window would hold its own answer. Give "
            "it only what is known ahead.",
            *([Fix("targets", purpose="with what to predict")] if targets is inputs else []),
        )
    taken = _names(inputs, PAST) | (set() if ids is None else _names(ids, ""))
    if twice := taken & _names(future, FUTURE):
        raise ArgumentError(f"Two inputs would have the name {some_of(twice)}. Rename one.")


def _names(reader: RowReader, usual: str) -> set[str]:
    row = reader.some_row()
    return set(row) if isinstance(row, dict) else {usual}
