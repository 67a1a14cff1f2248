"""Cuts other rows into windows as those of one sequence were cut."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from keras_stream.columns.conventions import Conventions
from keras_stream.columns.like import selection_like
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.columns.tables.source import TableSource
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.sources.opened import Opened
from keras_stream.sources.series.columns import Selections, WindowTable
from keras_stream.sources.series.forecasts import (
    forecast_of_arrays,
    forecast_of_ends,
    forecast_of_table,
)
from keras_stream.sources.series.given import are_columns, are_series_columns, is_column, is_table
from keras_stream.sources.series.readers import InputColumns
from keras_stream.sources.series.runs import EACH_FILE
from keras_stream.sources.series.source import WindowSource
from keras_stream.sources.series.text_targets import TextTargets
from keras_stream.sources.series.windows import OpenWindows, WindowOpener


@dataclasses.dataclass(frozen=True)
class WindowRecipe:
    """The options of some windows and what their table settled, without any of their arrays."""

    windows: WindowOpener
    selections: Selections | None
    target_columns: Any
    has_own_targets: bool
    """False if the targets were the data itself, or if there were none."""
    needed: tuple[str, ...]
    """Those of "series", "times" and "future" that were arrays, which other rows must bring."""

    @classmethod
    def of(cls, windows: WindowOpener, opened: OpenWindows, targets: Any) -> Self:
        has_columns = opened.selections is not None
        are_named = {
            "series": is_column(windows.series)
            or (has_columns and are_series_columns(windows.series)),
            "times": is_column(windows.times),
            "future": are_columns(windows.future),
        }
        needed = tuple(
            argument
            for argument, is_named in are_named.items()
            if getattr(windows, argument) is not None and not is_named
        )
        all_rows = dataclasses.replace(windows.options, start_index=None, end_index=None)
        dropped: dict[str, Any] = dict.fromkeys(needed)
        settled = opened.source.runs.settled
        kept = dataclasses.replace(
            windows,
            options=all_rows,
            settled=settled,
            conventions=_conventions(opened.source),
            **dropped,
        )
        if isinstance(opened.source.targets, TextTargets):
            kept = dataclasses.replace(kept, target_kind=opened.source.targets.kind)
        target_columns = targets if opened.selections and opened.selections.targets else None
        return cls(kept, opened.selections, target_columns, targets is not None, needed)

    def like(
        self,
        original: WindowSource,
        options: Options,
        data: Any,
        targets: Any = None,
        *,
        series: Any = None,
        times: Any = None,
        future: Any = None,
        continues: bool = False,
    ) -> "Opened[WindowRecipe]":
        """Open other rows. With `continues`, they are what follows the original ones."""
        if continues:
            return Opened(self._forecast(original, data, options.skips), options, self)
        per_row = {"series": series, "times": times, "future": future}
        source = self._open(original, data, targets, per_row, options.skips)
        return Opened(source, options, self)

    def _open(
        self,
        original: WindowSource,
        data: Any,
        targets: Any,
        per_row: Mapping[str, Any],
        tolerant: bool,
    ) -> WindowSource:
        """The windows of other rows. The arguments are those of `WindowSequence.like`."""
        if per_row["future"] is not None and "future" not in self.needed:
            raise ArgumentError("`like` takes `future` only where the original got it as an array.")
        for argument in self.needed:
            if per_row[argument] is None:
                raise ArgumentError(
                    f"The original sequence got `{argument}` as an array, so `like` needs "
                    f"`{argument}=` for these rows."
                )
        changes = {argument: given for argument, given in per_row.items() if given is not None}
        windows = dataclasses.replace(self.windows, tolerant=tolerant, **changes)
        if not is_table(data):
            return self._for_targets(windows, targets).of_arrays(data, targets)
        if self.selections is None:
            return self._for_targets(windows, targets).open(data, targets).source
        first_inputs = self.selections.inputs.tree[0]
        table = windows.open_table(data, first_inputs, targets)
        if targets is None and self._lacks_the_past(table):
            return self._forecast_of_table(original, windows, table)
        if targets is None and self.target_columns is not None:
            columns = columns_in(self.selections.targets and self.selections.targets.tree[1])
            targets = self.target_columns if table.columns.has_values(columns) else None
        selections = Selections(
            _like(self.selections.inputs, original.inputs, table),
            self._target_selection(original, windows, table, targets),
            self.selections.future
            and _like(self.selections.future, original.readers.future, table),
            self.selections.ids and _like(self.selections.ids, original.readers.ids, table),
        )
        return self._for_targets(windows, targets).of_table(data, table, selections, targets)

    def _lacks_the_past(self, table: WindowTable) -> bool:
        """True if a table lacks the targets that are inputs too, as a test file does."""
        selections = self.selections
        if selections is None or selections.targets is None:
            return False
        inputs = columns_in(selections.inputs.tree[0])
        both = [column for column in columns_in(selections.targets.tree[1]) if column in inputs]
        return bool(both) and not table.columns.has_values(both)

    def _forecast(self, original: WindowSource, data: Any, tolerant: bool) -> WindowSource:
        """The last window of each series. The arguments are those of `WindowSequence.forecast`."""
        windows = dataclasses.replace(self.windows, tolerant=tolerant)
        if data is None:
            return forecast_of_ends(original, windows)
        if "future" in self.needed:
            return forecast_of_arrays(original, windows, data)
        if self.selections is None or not is_table(data):
            raise ArgumentError(
                "`forecast` takes a table where the sequence reads one, and arrays where it got "
                f"`future` as arrays. Received: {data!r:.100}."
            )
        return self._forecast_of_table(original, windows, windows.open_table(data, None, None))

    def _forecast_of_table(
        self, original: WindowSource, windows: WindowOpener, table: WindowTable
    ) -> WindowSource:
        assert self.selections is not None
        if self.needed or EACH_FILE in original.series_columns:
            raise ArgumentError(
                "The rows of another table can continue the series only where `series`, `times` "
                "and `future` name columns that both tables have."
            )
        future = None
        if self.selections.future is not None:
            future = table.open_inputs(
                _like(self.selections.future, original.readers.future, table)
            )
        return forecast_of_table(original, windows, table, future)

    def _for_targets(self, windows: WindowOpener, targets: Any) -> WindowOpener:
        """Rows that lack the targets have no `y`, and only `future` needs rows after a window."""
        if targets is not None or not self.has_own_targets:
            return windows
        options = windows.options
        if windows.future is None:
            options = dataclasses.replace(options, horizon=None)
        return dataclasses.replace(windows, options=options, lacks_targets=True)

    def _target_selection(
        self, original: WindowSource, windows: WindowOpener, table: WindowTable, targets: Any
    ) -> Selection | None:
        assert self.selections is not None
        if not are_columns(targets):
            return None
        if self.selections.targets is not None and targets == self.target_columns:
            return _like(self.selections.targets, original.targets or original.inputs, table)
        return windows.select(table, targets).targets


def _conventions(windows: WindowSource) -> Conventions | None:
    """How the table of these windows is spelt, if they have one."""
    readers = (windows.inputs, windows.targets, windows.readers.future)
    sources = [reader.source for reader in readers if isinstance(reader, InputColumns)]
    each = [source.store.conventions for source in sources if isinstance(source, TableSource)]
    decimals = {column: mark for own in each for column, mark in own.decimals.items()}
    return each[0]._replace(decimals=decimals) if each else None


def _like(selection: Selection, original: object, table: WindowTable) -> Selection:
    """The selection that reads `table` with the first table's columns, types and classes."""
    if not isinstance(original, InputColumns):  # The view that is asked was itself made of arrays.
        return selection
    return selection_like(selection, original.source, table.columns)
