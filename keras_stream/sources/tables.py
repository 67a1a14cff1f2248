"""Opens the rows of a table, and WebDataset shards."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from keras_stream.columns.conventions import Conventions
from keras_stream.columns.like import selection_like
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.columns.tables.source import TableColumns, TableSource
from keras_stream.columns.tables.table import Table
from keras_stream.formats import tables
from keras_stream.loader.parent.options import Options
from keras_stream.sources.arguments import WITHOUT_KERAS, Caller, file_options, text_options
from keras_stream.sources.keywords import (
    AudioKeywords,
    ColumnKeywords,
    CommonKeywords,
    FileKeywords,
    ImageKeywords,
    MoreImageKeywords,
    MoreKeywords,
    TextKeywords,
    pick,
)
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Splits


class MoreRowKeywords(MoreImageKeywords, AudioKeywords, TextKeywords, FileKeywords, MoreKeywords):
    """The `**options` of `TableSequence` and `WebDatasetSequence`."""


class RowKeywords(MoreRowKeywords, ColumnKeywords, ImageKeywords, CommonKeywords):
    """The `**options` of their openers."""


@dataclasses.dataclass(frozen=True)
class RowRecipe:
    """How some rows were read, and what they have settled."""

    selection: Selection
    storage_options: dict[str, Any] | None
    csv: dict[str, Any] | None
    """The options of a table's files, or `None` for WebDataset shards."""

    def open_rows(self, data: Any, named: list[Any], earlier: Conventions | None = None) -> Table:
        """`named` are columns that the data may have, which help to find a header."""
        if self.csv is None:
            return tables.open_shards(data, self.storage_options, self.selection.date_format)
        return tables.open_table(
            data,
            self.storage_options,
            named=named,
            date_format=self.selection.date_format,
            skip_empty_rows=self.selection.default is None and self.selection.impute is None,
            earlier=earlier,
            **self.csv,
        )

    def like(self, original: TableSource, options: Options, data: Any) -> "Opened[RowRecipe]":
        settled = self.selection.settled
        assert settled is not None
        table = self.open_rows(data, columns_in(settled.tree), original.store.conventions)
        selection = selection_like(self.selection, original, TableColumns(table))
        verbose = original.verbose
        source = TableSource(table, selection, {}, options.skips, verbose, self.storage_options)
        return Opened(source, options, self)


def open_table(
    table: Any,
    x: Any = None,
    y: Any = None,
    *,
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    na_values: Sequence[str] | None = None,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[RowKeywords],
) -> Opened[RowRecipe]:
    """Open what `TableSequence` reads."""
    checked = caller.check(open_table, options)
    csv = {"delimiter": delimiter, "encoding": encoding, "decimal": decimal, "na_values": na_values}
    return _open_rows(table, x, y, csv, caller, options, checked)


def open_webdataset(
    files: Any,
    x: Any = None,
    y: Any = None,
    *,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[RowKeywords],
) -> Opened[RowRecipe]:
    """Open what `WebDatasetSequence` reads."""
    checked = caller.check(open_webdataset, options)
    return _open_rows(files, x, y, None, caller, options, checked)


def _open_rows(
    data: Any,
    x: Any,
    y: Any,
    csv: dict[str, Any] | None,
    caller: Caller,
    options: RowKeywords,
    checked: Options,
) -> Opened[RowRecipe]:
    files, text = file_options(options), text_options(options, checked)
    decoding = caller.image_options(options) | pick(options, AudioKeywords)
    chosen = pick(options, ColumnKeywords)
    selection = Selection(x, y, **chosen, text=text, pad_value=checked.pad_value)
    recipe = RowRecipe(selection, files.storage_options, csv)
    table = recipe.open_rows(data, [*columns_in(selection.tree), *selection.exclude])
    verbose = bool(files.verbose)
    source = TableSource(table, selection, decoding, checked.skips, verbose, files.storage_options)
    return Opened(source, checked, recipe)


def find_table_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    return Splits(tables.search_tables(root, options.get("storage_options")).places())


def find_webdataset_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    return Splits(tables.search_shards(root, options.get("storage_options")).places())
