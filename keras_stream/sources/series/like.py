"""Cuts other rows into windows as those of one sequence were cut."""

import dataclasses
from typing import Any, Self

from keras_stream.columns.like import selection_like
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.errors import ArgumentError
from keras_stream.sources.series.columns import Selections, WindowTable
from keras_stream.sources.series.readers import InputColumns
from keras_stream.sources.series.source import WindowSource
from keras_stream.sources.series.windows import (
    OpenWindows,
    WindowOpener,
    are_columns,
    is_column,
    is_table,
)


@dataclasses.dataclass(frozen=True)
class WindowRecipe:
    """The options of some windows and what their table settled, without any of their arrays."""

    windows: WindowOpener
    selections: Selections | None
    target_columns: Any
    has_own_targets: bool
    """False if the targets were the data itself, or if there were none."""
    needed: tuple[str, ...]
    """Those of "series" and "times" that were arrays, which other rows must bring themselves."""

    @classmethod
    def of(cls, windows: WindowOpener, opened: OpenWindows, targets: Any) -> Self:
        per_row = {"series": windows.series, "times": windows.times}
        needed = tuple(
            argument
            for argument, given in per_row.items()
            if given is not None and not is_column(given)
        )
        all_rows = dataclasses.replace(windows.options, start_index=None, end_index=None)
        dropped: dict[str, Any] = dict.fromkeys(needed)
        settled = opened.source.settled_times
        kept = dataclasses.replace(windows, options=all_rows, settled=settled, **dropped)
        target_columns = targets if opened.selections and opened.selections.targets else None
        return cls(kept, opened.selections, target_columns, targets is not None, needed)

    def open(
        self,
        original: WindowSource,
        data: Any,
        targets: Any,
        series: Any,
        times: Any,
        tolerant: bool,
    ) -> WindowSource:
        """The windows of other rows. The arguments are those of `WindowSequence.like`."""
        per_row = {"series": series, "times": times}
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
        if targets is None and self.target_columns is not None:
            columns = columns_in(self.selections.targets and self.selections.targets.tree[1])
            targets = self.target_columns if table.columns.has_values(columns) else None
        selections = Selections(
            _like(self.selections.inputs, original.inputs, table),
            self._target_selection(original, windows, table, targets),
        )
        return self._for_targets(windows, targets).of_table(data, table, selections, targets)

    def _for_targets(self, windows: WindowOpener, targets: Any) -> WindowOpener:
        """Rows that lack the targets have no `y`, and need no room for it after each window."""
        if targets is not None or not self.has_own_targets:
            return windows
        options = dataclasses.replace(windows.options, horizon=None)
        return dataclasses.replace(windows, options=options)

    def _target_selection(
        self, original: WindowSource, windows: WindowOpener, table: WindowTable, targets: Any
    ) -> Selection | None:
        assert self.selections is not None
        if not are_columns(targets):
            return None
        if self.selections.targets is not None and targets == self.target_columns:
            return _like(self.selections.targets, original.targets or original.inputs, table)
        return windows.select(table, targets).targets


def _like(selection: Selection, original: object, table: WindowTable) -> Selection:
    """The selection that reads `table` with the first table's columns, types and classes."""
    if not isinstance(original, InputColumns):  # The view that is asked was itself made of arrays.
        return selection
    return selection_like(selection, original.source, table.columns)
