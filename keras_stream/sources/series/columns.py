"""Chooses the columns of a table that make the inputs, targets, series and times of windows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING, dtype_name
from keras_stream._util.trees import leaves
from keras_stream.columns.fields import Field, Numbers, Texts
from keras_stream.columns.listed.table import Name
from keras_stream.columns.plan import Plan
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnRequest, ColumnType
from keras_stream.columns.tables.source import TableColumns, TableSource
from keras_stream.columns.tables.store import columns_of
from keras_stream.columns.tables.table import Table
from keras_stream.columns.whole_column import coded_column
from keras_stream.errors import ArgumentError, Fix
from keras_stream.sources.series.readers import ROW, InputColumns, TargetColumns
from keras_stream.sources.series.row_values import RowValues

Named = dict[str, Any]
"""For each input or output, a column or a list of columns to stack."""


@dataclasses.dataclass(frozen=True)
class ColumnOptions:
    """The arguments of `WindowSequence` that say how a table's columns are read."""

    columns: Any = None
    cast: Any = None
    default: Any = None
    label_mode: Any = "auto"
    class_names: Any = None

    @property
    def cast_for_all(self) -> str | None:
        is_for_all = self.cast is not None and not isinstance(self.cast, Mapping)
        return dtype_name(self.cast, "cast") if is_for_all else None

    @property
    def describes_labels(self) -> bool:
        return self._has_mode or self.class_names is not None

    @property
    def _has_mode(self) -> bool:
        return not (isinstance(self.label_mode, str) and self.label_mode == "auto")

    def given(self) -> list[str]:
        """The names of those that the user has set."""
        names = ["columns", "cast", "default", "class_names"]
        given = [name for name in names if getattr(self, name) is not None]
        return [*given, "label_mode"] if self._has_mode else given


class Selections(NamedTuple):
    """What to read of a table for the inputs of windows, and for their targets."""

    inputs: Selection
    targets: Selection | None


def named(columns: Any) -> Named:
    """The user's `columns` or `targets`, with a name for each input or output."""
    tree: Named = Selection(columns if isinstance(columns, Mapping) else {ROW: columns}).tree[0]
    return tree


class WindowTable:
    """A table that windows are cut from."""

    def __init__(self, table: Table, options: ColumnOptions, tolerant: bool, verbose: bool) -> None:
        self.table, self.columns = table, TableColumns(table, verbose)
        self._options, self._tolerant, self._verbose = options, tolerant, verbose

    # Choosing.

    def select(self, targets: Any, beside: Mapping[str, Any], has_last_row: bool) -> Selections:
        """Decide what to read.

        Args:
            targets: The columns of the targets, or `None`.
            beside: For "series" and "times", their column, if they are given as one.
            has_last_row: True if a target comes from the window's last row.
        """
        options = self._options
        outputs = {} if targets is None else named(targets)
        if options.describes_labels and not outputs:
            raise ArgumentError("`label_mode` and `class_names` need `targets` that name columns.")
        inputs = {ROW: []} if options.columns is None else named(options.columns)
        self._check_names(beside, own_names={ROW, *inputs, *outputs})
        target_forms = self._forms(columns_in(outputs))
        texts = [name for name, form in target_forms.items() if self._is_text(name, form)]
        if options.columns is None:
            # A target in the window's last row would be the answer among the inputs.
            input_forms = self._all_but(
                {*beside.values(), *(target_forms if has_last_row else texts)}
            )
            inputs = {ROW: list(input_forms)}
        else:
            input_forms = self._forms(columns_in(inputs))
        self._check_inputs(input_forms, beside)
        if not outputs:
            return Selections(self._selection(inputs), None)
        _check_stacks(outputs, texts)
        uncast = list(target_forms) if options.describes_labels else texts
        forecast = {
            column
            for column, form in target_forms.items()
            if column in input_forms and not form.class_names
        }
        modes = options.label_mode if options.describes_labels else _modes(outputs, forecast)
        labels = {"y": outputs, "label_mode": modes, "class_names": options.class_names}
        return Selections(self._selection(inputs), self._selection(outputs, uncast, **labels))

    def _all_but(self, left_out: set[Name]) -> dict[Name, ColumnType]:
        """The forms of all other columns. Those of records are their fields."""
        columns = [column for column in columns_of(self.table) if column not in left_out]
        forms = {name: form for name, form in self._forms(columns).items() if name not in left_out}
        if not forms:
            raise ArgumentError(
                f"No column of {self.table.name} is left for the windows.",
                Fix("columns", purpose="to name them"),
            )
        return forms

    def _forms(self, columns: list[Name]) -> dict[Name, ColumnType]:
        """What these columns hold, before a `cast` for all."""
        if not columns:
            return {}
        plan = Plan(self.columns, self._selection({ROW: columns}, uncast=columns))
        return {column: plan.form(column) for column in plan.wants}

    def _is_text(self, column: Name, form: ColumnType) -> bool:
        """True unless it holds numbers, or a `cast` for all makes numbers of most first cells."""
        cast = self._options.cast_for_all
        if form.kind != TEXT or cast is None:
            return form.kind == TEXT
        chunks = self.table.parts[0].chunks({column: ColumnRequest(None, cast)}, [])
        with contextlib.closing(chunks):  # type: ignore[type-var]
            for count, chunk in chunks:
                cells = chunk[column]
                are_numbers = cells.form is not None and cells.form.kind == NUMBERS
                return not (are_numbers and 2 * len(cells.problems) < count)
        return True

    def _check_names(self, beside: Mapping[str, Any], own_names: set[str]) -> None:
        """Refuse a misspelt column that neither the inputs nor the targets would ask for."""
        self.columns.check(dict.fromkeys(beside.values(), ColumnRequest()))
        for option in (self._options.default, self._options.cast):
            if isinstance(option, Mapping):
                self.columns.check(dict.fromkeys(option.keys() - own_names, ColumnRequest()))

    def _check_inputs(self, forms: dict[Name, ColumnType], beside: Mapping[str, Any]) -> None:
        """Inputs must be numbers. Dates count as those only if the user has asked for them."""
        options = self._options
        own_casts = options.cast if isinstance(options.cast, Mapping) else {}
        odd = [
            column
            for column, form in forms.items()
            if self._is_text(column, form)
            or (form.unit and options.columns is None and column not in own_casts)
        ]
        if not odd:
            return
        purposes = {"times": "with the column of dates", "series": "with a column of ids"}
        if options.columns is not None:
            purposes = {}
        raise ArgumentError(
            f"A window is made of numbers, but there are dates or text in {some_of(odd)}.",
            *(Fix(name, purpose=why) for name, why in purposes.items() if name not in beside),
            Fix("columns", purpose="with those to use"),
            Fix("cast", f'{{{odd[0]!r}: "float32"}}', "if it should hold numbers"),
        )

    def _selection(
        self, parts: Named, uncast: list[Name] | None = None, **labels: Any
    ) -> Selection:
        """The selection of these parts. A `cast` for all is for each column but `uncast`."""
        options, columns = self._options, columns_in(parts)
        used = {*columns, *parts}
        cast = _only(options.cast, used)
        if options.cast_for_all:
            left_out = set(uncast or ())
            cast = {column: options.cast_for_all for column in columns if column not in left_out}
        return Selection(parts, cast=cast, default=_only(options.default, used), **labels)

    # Reading.

    def open_inputs(self, selection: Selection) -> InputColumns:
        source = self._open(selection)
        self._check_fixed(leaves(source.fields[0]), (Numbers,))
        return InputColumns(source, self._first_version(source))

    def open_targets(self, selection: Selection) -> TargetColumns:
        source = self._open(selection)
        self._check_fixed(leaves(source.fields[1]), (Numbers, Texts))
        return TargetColumns(source, self._first_version(source))

    def _open(self, selection: Selection) -> TableSource:
        return TableSource(self.table, selection, {}, self._tolerant, self._verbose)

    def _check_fixed(self, fields: list[Field], kinds: tuple[type[Field], ...]) -> None:
        for field in fields:
            if not isinstance(field, kinds) or any(part.varying for part in field.parts.values()):
                raise ArgumentError(
                    f"Windows need a number, or equally many numbers, in each row, but column "
                    f"{field.column!r} of {self.table.name} has something else."
                )

    def _first_version(self, source: TableSource) -> Callable[[], TableSource]:
        return functools.partial(_as_first_version, self.columns, source.tree[0], self._options)

    def row_values(self, argument: str, column: Name) -> RowValues:
        """The column that is given as `series` or `times`."""
        form = self.columns.forms({column: ColumnRequest()}, {})[column]
        # As numbers, the ids 1.1 and 1.10 would be one.
        cast = {column: STRING} if argument == "series" and "float" in form.dtype else None
        coded = coded_column(self.columns, column, tolerant=True, cast=cast)
        values = coded.values.astype(f"datetime64[{coded.unit}]") if coded.unit else coded.values
        return RowValues(values, coded.texts, np.asarray(coded.missing))


def _modes(outputs: Named, forecast: set[Name]) -> dict[str, str]:
    """The `label_mode` of each output. With "text", an input that is forecast stays as stored."""
    return {
        name: "text" if forecast.issuperset(columns_in(columns)) else "auto"
        for name, columns in outputs.items()
    }


def _check_stacks(outputs: Named, texts: list[Name]) -> None:
    for columns in outputs.values():
        if isinstance(columns, list) and (odd := [name for name in columns if name in texts]):
            raise ArgumentError(
                f"A list of `targets` is one row of numbers, but {odd[0]!r} holds text.",
                Fix("targets", f'{{"name": {odd[0]!r}, ...}}', "for an output for each column"),
            )


def _only(option: Any, names: set[Any]) -> Any:
    """An option without the entries for other columns, if it is a dict."""
    if not isinstance(option, Mapping):
        return option
    return {name: value for name, value in option.items() if name in names}


def _as_first_version(columns: TableColumns, parts: Named, options: ColumnOptions) -> TableSource:
    """The source that resume state of version 1 describes. It cast a stack only as a whole."""
    used = {*columns_in(parts), *parts}
    cast = _only(options.cast, used)
    if options.cast_for_all:
        names = (name if isinstance(own, list) else own for name, own in parts.items())
        cast = dict.fromkeys(names, options.cast_for_all)
    selection = Selection(parts, cast=cast, default=_only(options.default, used))
    return TableSource(columns.table, selection, {}, tolerant=True)
