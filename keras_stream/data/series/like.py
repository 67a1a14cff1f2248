"""Cuts other rows into windows as those of one sequence were cut."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_stream._util.trees import leaves
from keras_stream.data.series.opening import Windows, _are_names, _is_table
from keras_stream.data.series.source import ROW, WindowSource
from keras_stream.data.tables.fields import Stack
from keras_stream.data.tables.like import number_types
from keras_stream.data.tables.opening import open_table
from keras_stream.data.tables.selection import Selection, columns_in
from keras_stream.data.tables.table_source import TableColumns, TableSource
from keras_stream.errors import ArgumentError


@dataclasses.dataclass
class WindowRecipe:
    """The options of some windows and what their table settled, without any of their arrays."""

    windows: Windows
    target_columns: Any
    given_as_arrays: list[str]
    """Those of "targets", "series" and "times" that other rows must bring themselves."""

    @classmethod
    def of(cls, windows: Windows, source: WindowSource, targets: Any) -> "WindowRecipe":
        tables = [rows for rows in source._sources() if isinstance(rows, TableSource)]
        target_columns = targets if tables and _are_names(targets) else None
        arrays = [] if targets is None or target_columns is not None else ["targets"]
        names = {"series": windows.series, "times": windows.times}
        for name, given in names.items():
            if given is not None and not (tables and isinstance(given, str)):
                names[name] = None
                arrays.append(name)
        whole = dataclasses.replace(windows.options, start_index=None, end_index=None)
        table = _settled(windows.table, tables) if tables else windows.table
        kept = dataclasses.replace(windows, options=whole, table=table, **names)
        return cls(kept, target_columns, arrays)

    def for_other_rows(
        self, data: Any, targets: Any, series: Any, times: Any, tolerant: bool
    ) -> tuple[Windows, Any]:
        """The windows to open, and their targets."""
        given = {"series": series, "times": times}
        for name in self.given_as_arrays:
            if name in given and given[name] is None:
                raise ArgumentError(
                    f"The original sequence got `{name}` as an array, so `like` needs `{name}=` "
                    "for these rows."
                )
        changes = {name: value for name, value in given.items() if value is not None}
        windows = dataclasses.replace(self.windows, tolerant=tolerant, **changes)
        has_own_targets = self.target_columns is not None or "targets" in self.given_as_arrays
        if not _is_table(data):
            windows.table, windows.csv = {}, {}
        elif targets is None and self.target_columns is not None:
            columns = columns_in(Selection(self.target_columns).tree)
            named = [*columns_in(Selection(windows.table["columns"]).tree), *columns]
            table = open_table(data, windows.storage_options, named=named, **windows.csv)
            if TableColumns(table).has_values(columns):
                targets = self.target_columns
            else:
                windows.table = {
                    name: _without(own, columns) for name, own in windows.table.items()
                }
        if targets is None and has_own_targets:
            windows.options = dataclasses.replace(windows.options, horizon=None)
        return windows, targets


def _settled(options: dict[str, Any], tables: list[TableSource]) -> dict[str, Any]:
    """The options with the columns and the types that were found."""
    settled = dict(options)
    if options["columns"] is None:
        (row,) = leaves(tables[0].fields)
        assert isinstance(row, Stack)
        settled["columns"] = row.columns
    if isinstance(options["cast"], Mapping | None):
        found = {name: dtype for rows in tables for name, dtype in number_types(rows).items()}
        found.pop(ROW, None)
        settled["cast"] = {**found, **(options["cast"] or {})}
    return settled


def _without(option: Any, columns: list[Any]) -> Any:
    if not isinstance(option, Mapping):
        return option
    return {name: value for name, value in option.items() if name not in columns}
