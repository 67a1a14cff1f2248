"""Chooses the columns of a table that make the inputs, targets, series and times of windows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_kind, some_of
from keras_stream._util.dtypes import STRING, dtype_name
from keras_stream._util.trees import leaves
from keras_stream.columns.fields import Field, Numbers, Texts
from keras_stream.columns.listed.table import Name
from keras_stream.columns.plan import Plan
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.columns.statistics import MOST_FREQUENT
from keras_stream.columns.tables.cells import NUMBERS, TEXT, ColumnRequest, ColumnType
from keras_stream.columns.tables.source import TableColumns, TableSource
from keras_stream.columns.tables.store import columns_of
from keras_stream.columns.tables.table import Table
from keras_stream.columns.whole_column import coded_column
from keras_stream.errors import ArgumentError, Fix
from keras_stream.sources.series.preparing import PREVIOUS, PreparingOptions
from keras_stream.sources.series.readers import FUTURE, PAST, ROW, InputColumns, TargetColumns
from keras_stream.sources.series.row_values import RowValues

Named = dict[str, Any]
"""For each input or output, a column or a list of columns to stack."""
Beside = Mapping[str, list[Name]]
"""For "series" and "times", their columns, if they are given as such."""


@dataclasses.dataclass(frozen=True)
class ColumnOptions:
    """The arguments of `WindowSequence` that say how a table's columns are read."""

    columns: Any = None
    cast: Any = None
    default: Any = None
    label_mode: Any = "auto"
    class_names: Any = None
    categorical: Any = None
    exclude: Any = None

    @property
    def vocabularies(self) -> dict[Name, Any]:
        """The columns of `categorical`, each with the vocabulary that is given for it, if any."""
        if isinstance(self.categorical, Mapping):
            return dict(self.categorical)
        return dict.fromkeys(_listed("categorical", self.categorical))

    @property
    def excluded(self) -> list[Name]:
        return _listed("exclude", self.exclude)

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
        names = ["columns", "cast", "default", "class_names", "categorical", "exclude"]
        given = [name for name in names if getattr(self, name) is not None]
        return [*given, "label_mode"] if self._has_mode else given


class Selections(NamedTuple):
    """What to read of a table for the inputs of windows, and for their targets."""

    inputs: Selection
    targets: Selection | None
    future: Selection | None = None
    ids: Selection | None = None
    """The codes of the columns of `series`, of which a window has one each."""


def _listed(argument: str, given: Any) -> list[Name]:
    check_kind(argument, given, str | list | tuple | None, "a list of columns")
    columns = [given] if isinstance(given, str) else list(given or ())
    for column in columns:
        check_kind(argument, column, str | int, "a list of columns")
    return columns


def named(columns: Any, name: str = ROW) -> Named:
    """The user's `columns` or `targets`, with a name for each input or output."""
    tree: Named = Selection(columns if isinstance(columns, Mapping) else {name: columns}).tree[0]
    return tree


class WindowTable:
    """A table that windows are cut from."""

    def __init__(
        self,
        table: Table,
        options: ColumnOptions,
        preparing: PreparingOptions,
        tolerant: bool,
        verbose: bool,
    ) -> None:
        self.table, self.columns = table, TableColumns(table, verbose)
        self._options, self._tolerant, self._verbose = options, tolerant, verbose
        self._preparing = preparing

    # Choosing.

    def select(self, targets: Any, future: Any, beside: Beside, has_last_row: bool) -> Selections:
        """Decide what to read.

        Args:
            targets, future: Their columns, or `None`.
            beside: The columns of `series` and `times`.
            has_last_row: True if a target comes from the window's last row.
        """
        options = self._options
        outputs = {} if targets is None else named(targets)
        ahead = {} if future is None else named(future, FUTURE)
        if answers := [column for column in columns_in(ahead) if column in columns_in(outputs)]:
            raise ArgumentError(
                f"`future` has {some_of(answers)}, which is among the `targets`, so each window "
                "would hold its own answer. Name only what is known ahead in `future`."
            )
        inputs = {ROW: []} if options.columns is None else named(options.columns)
        self._check_names(beside, own_names={ROW, *inputs, *outputs, *ahead})
        target_forms = self._forms(columns_in(outputs), is_coded=False)
        texts = [name for name, form in target_forms.items() if self._is_text(name, form)]
        if options.columns is None:
            # A target in the window's last row would be the answer among the inputs.
            left_out = {*(target_forms if has_last_row else texts), *options.excluded}
            input_forms = self._all_but(left_out.union(options.vocabularies, *beside.values()))
            inputs = {ROW: list(input_forms)}
        else:
            input_forms = self._forms(columns_in(inputs))
        self._check_inputs(input_forms, beside, are_named=options.columns is not None)
        self._check_inputs(self._forms(columns_in(ahead)), beside, are_named=True)
        inputs, ids = self._with_categories(inputs, ahead, beside)
        if has_last_row and options.columns is None and target_forms.keys() & columns_in(inputs):
            raise ArgumentError(
                "With a `horizon` of 0, a window gets the target of its last row. `categorical` "
                "makes that column an input, so each window would hold its own answer."
            )
        return Selections(
            self._selection(inputs, impute=self._marks(inputs)),
            self._target_selection(outputs, target_forms, texts, input_forms.keys()),
            self._selection(ahead, impute=self._marks(ahead)) if ahead else None,
            self._selection(ids) if ids else None,
        )

    def _marks(self, parts: Named) -> Any:
        """The `impute` with which the store marks the nulls of these inputs. We fill them."""
        if not isinstance(impute := self._preparing.impute, Mapping):
            return MOST_FREQUENT if impute == PREVIOUS else impute
        chosen = {
            column: impute[str(column)] for column in columns_in(parts) if str(column) in impute
        }
        return {
            name: MOST_FREQUENT if own == PREVIOUS else own for name, own in chosen.items()
        } or None

    def _with_categories(self, inputs: Named, ahead: Named, beside: Beside) -> tuple[Named, Named]:
        """The inputs and the ids, in which the categories that have no place yet get their own."""
        placed = columns_in(inputs if self._options.columns is None else (inputs, ahead))
        own = {str(column): column for column in self._options.vocabularies if column not in placed}
        ids = {name: column for name, column in own.items() if column in beside.get("series", ())}
        if (own or ahead) and ROW in inputs:
            inputs = {PAST if name == ROW else name: columns for name, columns in inputs.items()}
        names = [*inputs, *own, *ahead]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ArgumentError(
                f"Two inputs would have the name {some_of(twice)}.",
                Fix("columns", purpose="as a dict with other names"),
            )
        return inputs | {name: column for name, column in own.items() if name not in ids}, ids

    def _target_selection(
        self, outputs: Named, forms: dict[Name, ColumnType], texts: list[Name], inputs: Set[Name]
    ) -> Selection | None:
        if not outputs:
            return None
        options = self._options
        _check_stacks(outputs, texts)
        uncast = list(forms) if options.describes_labels else texts
        amounts = set(inputs - options.vocabularies.keys())
        if isinstance(scale := self._preparing.scale, Mapping):
            amounts |= {name for name in forms if str(name) in scale and name not in texts}
        forecast = {
            name for name, form in forms.items() if name in amounts and not form.class_names
        }
        modes = options.label_mode if options.describes_labels else _modes(outputs, forecast)
        labels = {"y": outputs, "label_mode": modes, "class_names": options.class_names}
        return self._selection(outputs, uncast, is_coded=False, **labels)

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

    def _forms(self, columns: list[Name], is_coded: bool = True) -> dict[Name, ColumnType]:
        """What these columns hold, before a `cast` for all."""
        if not columns:
            return {}
        impute = MOST_FREQUENT if self._preparing.impute else None  # First rows may be all nulls.
        plan = Plan(self.columns, self._selection({ROW: columns}, columns, is_coded, impute=impute))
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

    def _check_names(self, beside: Beside, own_names: set[str]) -> None:
        """Refuse a misspelt column that neither the inputs nor the targets would ask for."""
        options = self._options
        if options.excluded and options.columns is not None:
            raise ArgumentError("`columns` names the inputs itself, so leave `exclude` out.")
        for columns in (*beside.values(), options.excluded, options.vocabularies):
            self.columns.check(dict.fromkeys(columns, ColumnRequest()))
        for option in (options.default, options.cast):
            if isinstance(option, Mapping):
                self.columns.check(dict.fromkeys(option.keys() - own_names, ColumnRequest()))

    def _check_inputs(self, forms: dict[Name, ColumnType], beside: Beside, are_named: bool) -> None:
        """Inputs must be numbers. Dates count as those only if the user has asked for them."""
        options = self._options
        own_casts = options.cast if isinstance(options.cast, Mapping) else {}
        odd = [
            column
            for column, form in forms.items()
            if column not in options.vocabularies
            and (
                self._is_text(column, form)
                or (form.unit and not (are_named or column in own_casts))
            )
        ]
        if not odd:
            return
        purposes = {"times": "with the column of dates", "series": "with a column of ids"}
        purposes = {} if are_named else purposes | {"exclude": "to leave them out"}
        raise ArgumentError(
            f"A window is made of numbers, but there are dates or text in {some_of(odd)}.",
            *(Fix(name, purpose=why) for name, why in purposes.items() if name not in beside),
            Fix("columns", purpose="with those to use"),
            Fix("categorical", f"[{odd[0]!r}]", "for codes"),
            Fix("cast", f'{{{odd[0]!r}: "float32"}}', "if it should hold numbers"),
        )

    def _selection(
        self,
        parts: Named,
        uncast: list[Name] | None = None,
        is_coded: bool = True,
        **more: Any,
    ) -> Selection:
        """The selection of these parts. A `cast` for all is for each column but `uncast`."""
        options, columns = self._options, columns_in(parts)
        used = {*columns, *parts}
        cast = _only(options.cast, used)
        coded = _only(options.vocabularies, set(columns)) if is_coded else {}
        if options.cast_for_all:
            left_out = {*(uncast or ()), *coded}
            cast = {column: options.cast_for_all for column in columns if column not in left_out}
            for name, row in parts.items():  # Codes would widen the type of their row.
                if isinstance(row, list) and coded.keys() & row and name not in columns:
                    cast[name] = options.cast_for_all
        default = _only(options.default, used)
        return Selection(parts, cast=cast, default=default, categorical=coded, **more)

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
        zone = self._zone(column) if coded.unit else ""
        return RowValues(values, coded.texts, np.asarray(coded.missing), zone)

    def _zone(self, column: Name) -> str:
        chunks = self.table.parts[0].chunks({column: ColumnRequest()}, [])
        with contextlib.closing(chunks):  # type: ignore[type-var]
            return next((chunk[column].zone or "" for _, chunk in chunks), "")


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
