"""The columns that `from_table` reads, from the first table and from others like it."""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_kind, some_of
from keras_stream.columns.conventions import Conventions
from keras_stream.columns.labels.options import LIST_MODES, options_by_output
from keras_stream.columns.listed.cells import is_empty
from keras_stream.columns.listed.origin import TableFiles, TableOrigin, files_digest
from keras_stream.columns.listed.table import Column, ListedTable, Name
from keras_stream.columns.listed.times import read_times
from keras_stream.columns.tables.table import Table
from keras_stream.columns.vocabulary import as_codes
from keras_stream.errors import ArgumentError
from keras_stream.formats.tables import is_frame, na_texts, open_table
from keras_stream.sources.files.finding import read_table
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path


class TableContents(NamedTuple):
    """What a list sequence takes, out of a table."""

    files: TableFiles
    labels: Any
    weights: Column | None
    vocabularies: dict[str, list[str]]


@dataclasses.dataclass
class ListedColumns:
    """See `ListSequence.from_table` for what each one means."""

    path_column: Any
    label_columns: Any
    weight_column: Any
    input_columns: Any
    categorical: Any
    decimal: str | None
    delimiter: str | None
    encoding: str | None
    na_values: Any
    start: Any = None
    end: Any = None
    date_format: Any = None
    as_text: list[Name] = dataclasses.field(default_factory=list)
    """The columns whose text must not be taken for numbers."""
    conventions: Conventions | None = None
    """Those of the first table, once it is read."""

    def __post_init__(self) -> None:
        inputs = self.input_columns
        if isinstance(inputs, list | tuple | str):
            inputs = {str(one): one for one in ([inputs] if isinstance(inputs, str) else inputs)}
        check_kind("input_columns", inputs, Mapping | None, "a list of columns, or a dict")
        self.input_columns = {str(name): _as_columns(own) for name, own in (inputs or {}).items()}
        if isinstance(self.label_columns, Mapping):
            outputs = self.label_columns.items()
            self.label_columns = {name: _as_columns(own) for name, own in outputs}
        else:
            self.label_columns = _as_columns(self.label_columns)
        if not all(isinstance(name, Hashable) and name is not None for name in self._wanted):
            received = [self.path_column, self.label_columns, self.weight_column]
            raise ArgumentError(
                "`path_column` and `weight_column` each name one column, and `label_columns` one "
                f"or a list. Received: {received!r:.300}."
            )
        for name in ("start", "end"):
            expected = "the name or number of a column of seconds"
            check_kind(name, getattr(self, name), str | numbers.Integral | None, expected)
        self.as_text = [*self.as_text, *map(self.input_columns.get, self._categories())]

    def keep_text_of_labels(self, options: Mapping[str, Any]) -> None:
        """Note which labels these options of the constructor read as text."""
        outputs = self.label_columns if isinstance(self.label_columns, dict) else ()
        chosen = options_by_output(
            options.get("label_mode", "auto"),
            options.get("class_names"),
            options.get("label_separator"),
            outputs,
            LIST_MODES,
        )
        tokenizer: Any = options.get("tokenizer")
        for output, columns in self._outputs.items():
            own = chosen[output or None]
            by_output = isinstance(tokenizer, Mapping)
            has_tokenizer = (output or "y") in tokenizer if by_output else tokenizer is not None
            if own.reads_text or own.mode in ("text", "image") or has_tokenizer:
                self.as_text += _flattened([columns])

    @property
    def _outputs(self) -> dict[str, Any]:
        if isinstance(self.label_columns, dict):
            return self.label_columns
        return {} if self.label_columns is None else {"": self.label_columns}

    @property
    def _wanted(self) -> list[Any]:
        weights = [] if self.weight_column is None else [self.weight_column]
        others = _flattened([*self._outputs.values(), *self.input_columns.values()])
        times = [name for name in (self.start, self.end) if name is not None]
        return [self.path_column, *weights, *others, *times]

    def _read(self, table: Any, wanted: list[Name], storage_options: Any) -> ListedTable:
        return read_table(
            table,
            wanted,
            storage_options,
            self.delimiter,
            self.encoding,
            decimal=self.decimal,
            na_values=self.na_values,
            date_format=self.date_format,
            as_text=[name for name in self.as_text if name in wanted],
            earlier=self.conventions,
        )

    def _read_one_more(self, storage_options: Any, table: Any, name: Name) -> ListedTable:
        own = dataclasses.replace(self, as_text=[*self.as_text, name])
        return own._read(table, [*self._wanted, name], storage_options)

    def _open(self, storage_options: Any, table: Any, more: Sequence[Name]) -> Table:
        return open_table(
            table,
            storage_options,
            named=[*self._wanted, *more],
            delimiter=self.delimiter,
            encoding=self.encoding,
            date_format=self.date_format,
            lists_files=True,
        )

    def read(self, table: Any, storage_options: Any) -> TableContents:
        return self._contents(
            table, self._read(table, self._wanted, storage_options), storage_options
        )

    def read_like(self, table: Any, storage_options: Any, labelled: bool) -> TableContents:
        """For another table, which may lack the weights, and all of the labels."""
        own = dataclasses.replace(self)  # What these rows settle must not hold for the next.
        if is_frame(table):
            own = dataclasses.replace(own, delimiter=None, encoding=None)
        labels, weights = _flattened(own._outputs.values()), own.weight_column
        if labelled:
            with contextlib.suppress(ArgumentError):  # Reading fewer columns tells what is absent.
                read = own._read(table, own._wanted, storage_options)
                if any(_has_values(read, name) for name in labels):
                    return own._contents(table, read, storage_options)
        if not (labelled and any(own._has(table, name, storage_options) for name in labels)):
            own = dataclasses.replace(own, label_columns=None, weight_column=None)
        elif weights is not None and not own._has(table, weights, storage_options):
            own = dataclasses.replace(own, weight_column=None)
        return own.read(table, storage_options)

    def _has(self, table: Any, name: Name, storage_options: Any) -> bool:
        try:
            return _has_values(self._read(table, [self.path_column, name], storage_options), name)
        except ArgumentError:
            return False

    def _contents(self, table: Any, read: ListedTable, storage_options: Any) -> TableContents:
        if not isinstance(self.date_format, str):  # Further tables keep the order of this one.
            found = read.date_formats.items()
            settled = {str(name).rpartition(".")[0]: own for name, own in found if own}
            self.date_format = {**settled, **(self.date_format or {})} or None
        self.conventions = self.conventions or read.conventions
        place = table
        if isinstance(table, str | bytes | os.PathLike):
            path = as_path("table", table)
            place = storage_for(path, storage_options).locate(path)
        read_more = functools.partial(self._read_one_more, storage_options)
        digest = files_digest(read, self.path_column)
        origin = TableOrigin(
            place,
            read_more,
            self.path_column,
            digest,
            self.input_columns,
            self.start,
            self.end,
            na_texts(self.na_values),
            self.decimal,
            functools.partial(self._open, storage_options),
            {output: own for output, own in self._outputs.items() if isinstance(own, str)},
            read.date_formats,
            self.conventions,
        )
        inputs = {name: Column(read, own) for name, own in self.input_columns.items()}
        vocabularies = {}
        for name, given in self._categories().items():
            inputs[name], vocabularies[name] = as_codes(inputs[name], given)
        labels: Any = {name: Column(read, own) for name, own in self._outputs.items()}
        if not isinstance(self.label_columns, dict):
            labels = labels.get("")
        weights = None if self.weight_column is None else Column(read, self.weight_column)
        times = read_times(read, self.start, self.end)
        files = TableFiles(read, self.path_column, origin, inputs, times)
        return TableContents(files, labels, weights, vocabularies)

    def _categories(self) -> dict[str, Any]:
        """The vocabulary for each name, or `None` where it is to be found."""
        given, inputs = self.categorical, self.input_columns
        given = [given] if isinstance(given, str) else given or ()
        check_kind("categorical", given, Iterable, "a list of inputs")
        chosen = {str(name): given[name] if isinstance(given, Mapping) else None for name in given}
        if unknown := [name for name in chosen if isinstance(inputs.get(name, []), list)]:
            raise ArgumentError(
                f"`categorical` names {some_of(unknown)}, but applies only to single columns among "
                f"`input_columns`, which are {some_of(inputs)}."
            )
        return chosen


def _has_values(table: ListedTable, name: Name) -> bool:
    """Among the classes that a table declares, -1 stands for none."""
    has_classes = name in table.class_names
    return not all(is_empty(cell) or (has_classes and cell == -1) for cell in table.columns[name])


def _as_columns(given: Any) -> Any:
    return list(given) if np.iterable(given) and not isinstance(given, str) else given


def _flattened(groups: Iterable[Any]) -> list[Any]:
    """An empty list gives `None`, which is no column."""
    return [
        name for own in groups for name in ((own or [None]) if isinstance(own, list) else [own])
    ]
