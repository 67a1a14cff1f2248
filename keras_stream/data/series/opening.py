"""Opens the data, targets, series and times of windows, from arrays or from a table."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import is_integer, some_of
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Array, leaves
from keras_stream.data.arrays.source import ArraySource
from keras_stream.data.lists.table import Name, loosely
from keras_stream.data.series.runs import Runs, per_row
from keras_stream.data.series.source import ROW, WindowOptions, WindowSource
from keras_stream.data.tables.cells import NUMBERS, Want
from keras_stream.data.tables.opening import is_hub_dataset, open_table
from keras_stream.data.tables.scan import check_columns
from keras_stream.data.tables.selection import Selection, columns_in
from keras_stream.data.tables.store import columns_of, forms_of
from keras_stream.data.tables.table_source import TableColumns, TableSource
from keras_stream.data.tables.whole_column import coded_column
from keras_stream.errors import ArgumentError, Fix, KerasStreamError, warn
from keras_stream.source import LoadsBatches

EACH_FILE = "__file__"
"""As `series`, it makes each file of a table one."""
_ARRAY_ENDINGS = (".npy", ".npz", ".h5", ".hdf", ".hdf5", ".zarr")


def _is_table(data: Any) -> bool:
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, str | os.PathLike):
        return not os.fspath(first).lower().rstrip("/").endswith(_ARRAY_ENDINGS)
    return hasattr(data, "columns") or is_hub_dataset(data)


def _are_names(value: Any) -> bool:
    if is_integer(value):  # A list of integers is a target for each row.
        return True
    names = leaves(tuple(value) if isinstance(value, list) else value)
    return bool(names) and all(
        _are_names(it) if isinstance(it, list) else isinstance(it, str) and it[-4:] != ".npy"
        for it in names
    )


def _of_arrays(name: str, arrays: Any) -> ArraySource:
    try:
        # A list of rows is one array here, as in Keras.
        return ArraySource(np.asarray(arrays) if type(arrays) is list else arrays, None, None)
    except KerasStreamError as error:
        error.problem = error.problem.replace("`x", f"`{name}")
        raise error.within("") from None
    except ValueError:
        raise ArgumentError(f"The rows of `{name}` differ in shape.") from None


@dataclasses.dataclass
class Windows:
    """See `WindowSequence` for what each one means."""

    options: WindowOptions
    series: Any = None
    times: Any = None
    max_gap: Any = None
    table: dict[str, Any] = dataclasses.field(default_factory=dict)
    csv: dict[str, Any] = dataclasses.field(default_factory=dict)
    storage_options: Any = None
    tolerant: bool = False
    verbose: bool = False

    def open(self, data: Any, targets: Any) -> WindowSource:
        horizon = self.options.horizon
        rows: LoadsBatches
        if is_table := _is_table(data):
            rows = self._open_table(data, targets)
        elif given := [name for name, it in (self.table | self.csv).items() if it is not None]:
            raise ArgumentError(f"{some_of(given)} apply to a table, but `data` is none.")
        else:
            rows = _of_arrays("data", data)
        own: LoadsBatches | None = rows if horizon else None
        if is_table and _are_names(targets):
            if horizon is None:
                raise ArgumentError(
                    "`targets` names columns, so it must be said from which rows.",
                    Fix("horizon", "1", "for the row after the window"),
                    Fix("horizon", "[0]", "for its last row"),
                )
            own = self._columns(targets)
        elif targets is not None:
            own = _of_arrays("targets", targets)
        is_aligned = horizon or self.series is not None or self.times is not None
        if own and is_aligned and len(own) != len(rows):
            raise ArgumentError(
                "With `horizon`, `series` or `times`, `targets` needs one value for each of the "
                f"{len(rows):,} rows, and no shift. Found {len(own):,}."
            )
        series, times = (self._per_row(it, rows) for it in ("series", "times"))
        runs = Runs(*self.options.bounds(len(rows)), series, times, self.max_gap)
        return WindowSource(rows, own, self.options, runs)

    def _open_table(self, data: Any, targets: Any) -> TableSource:
        columns = self.table.get("columns")
        beside = [it for it in (self.series, self.times) if isinstance(it, str) and it != EACH_FILE]
        of_y = columns_in(Selection(targets).tree) if _are_names(targets) else []
        of_x = [] if columns is None else columns_in(Selection(columns).tree)
        named = [*of_x, *of_y, *beside]
        self._table = table = open_table(data, self.storage_options, named=named, **self.csv)
        is_ordered = isinstance(data, list) or self.series is not None or self.times is not None
        if table.paths[1:] and not is_ordered:
            warn(
                f"The files {some_of(table.paths)} are read as one series, in this order. If each "
                f'is a series, pass `series="{EACH_FILE}"`. If not, pass `times`, or list them.'
            )
        if columns is None:
            # A target in the window's last row would be an input too.
            others = {*map(loosely, beside + of_y * (0 in (self.options.horizon or ())))}
            columns = [it for it in columns_of(table) if loosely(it) not in others]
            self._check_unnamed(columns)
        for name in ("default", "cast"):
            if isinstance(value := self.table.get(name), Mapping):
                own = {ROW, *(columns if isinstance(columns, Mapping) else ())}
                check_columns(self._table, dict.fromkeys(value.keys() - own, Want()))
        return self._columns(columns)

    def _check_unnamed(self, columns: list[Name]) -> None:
        """Columns that the user has not chosen must be plain numbers."""
        if not columns:
            raise ArgumentError(
                f"No column of {self._table.name} is left for the windows.",
                Fix("columns", purpose="to name them"),
            )
        cast = self.table.get("cast")
        casts = cast if isinstance(cast, Mapping) else {}
        forms = forms_of(self._table, {it: Want() for it in columns if it not in casts})
        if odd := [name for name, form in forms.items() if form.kind != NUMBERS or form.unit]:
            raise ArgumentError(
                f"A window is made of numbers, but there are dates or text in {some_of(odd)}.",
                *[Fix("times", purpose="with the column of dates")] * (self.times is None),
                *[Fix("series", purpose="with a column of ids")] * (self.series is None),
                Fix("columns", purpose="with those to use"),
                Fix("cast", f'{{{odd[0]!r}: "float32"}}', "if it should hold numbers"),
            )

    def _columns(self, names: Any) -> TableSource:
        """A list of columns is one row."""
        x = names if isinstance(names, Mapping) else {ROW: names}
        used = {*columns_in(Selection(x).tree), *x}
        chosen = {
            name: it for name, it in self.table.items() if name != "columns" and it is not None
        }
        for name, value in chosen.items():
            if isinstance(value, Mapping):
                chosen[name] = {it: own for it, own in value.items() if it in used}
            elif name == "cast":
                cast = (row if isinstance(it, list) else it for row, it in x.items())
                chosen[name] = dict.fromkeys(cast, value)
        try:
            source = TableSource(
                self._table, Selection(x, **chosen), {}, self.tolerant, self.verbose
            )
        except ArgumentError as error:
            fixes = (it for it in error.fixes if it.argument != "categorical")
            raise ArgumentError(error.problem.replace(f"x[{ROW!r}]", "A step"), *fixes) from None
        if not source.fixed_shapes or source.has_work:
            raise ArgumentError(f"Windows need columns of numbers, but {names!r:.200} has others.")
        return source

    def _per_row(self, name: str, rows: LoadsBatches) -> Array | None:
        if (given := getattr(self, name)) is None:
            return None
        if not (isinstance(rows, TableSource) and isinstance(given, str)):
            return per_row(name, given, len(rows))
        if (name, given) == ("series", EACH_FILE):
            # A file's number does not depend on the order of the list, so that hosts agree.
            ranks = np.argsort(np.argsort(rows.store.paths or [""]))
            return np.asarray(ranks[rows.store.file_of(np.arange(len(rows)))])
        form = forms_of(self._table, {given: Want()})[given]
        # As numbers, the ids 1.1 and 1.10 would be one.
        cast = {given: STRING} if name == "series" and "float" in form.dtype else None
        values = coded_column(TableColumns(self._table, self.verbose), given, cast=cast).decoded()
        return values.astype(f"datetime64[{form.unit}]") if form.unit else values
