"""Serves the last rows of a series as one window."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_integer, counted, some_of
from keras_stream._util.trees import (
    Tree,
    TreePath,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
)
from keras_stream.columns.dates.reading import as_text
from keras_stream.columns.tables.source import TableSource
from keras_stream.errors import ArgumentError, DataError
from keras_stream.parts import Part
from keras_stream.serving.arrays import describe_rows_of, forms_of, in_forms
from keras_stream.serving.file_format import Description
from keras_stream.serving.inputs import SingleInputs, name_of, naming, wrong_kind
from keras_stream.serving.keys import is_null, rows_of_frame
from keras_stream.serving.rows import RowInputs, describe_unfilled
from keras_stream.serving.times import TimeCheck, describe_times
from keras_stream.source import ReadContext
from keras_stream.sources.series.layout import are_null
from keras_stream.sources.series.preparing import Preparation
from keras_stream.sources.series.previous import filled_forward
from keras_stream.sources.series.readers import FUTURE, PAST, RowReader, as_inputs, unnamed
from keras_stream.sources.series.runs import EACH_FILE
from keras_stream.sources.series.source import WindowSource

_SERIES = "series"


def _describe_side(source: WindowSource, side: str) -> Description | None:
    reader: RowReader | None = getattr(source.readers, side)
    if reader is None:
        return None
    if isinstance(reader.source, TableSource):
        own = {"rows": describe_unfilled(reader.source)}
    else:
        own = {"arrays": describe_rows_of(reader.source, steps=(None,))}
    return own | {
        "numbers": list(source.input_names().get(side, {}).items()),
        "previous": list(source.previous.columns(side).items()),
    }


class _Side:
    """Reads the past, the future or the ids of a request."""

    def __init__(self, description: Description) -> None:
        self.rows = RowInputs(description["rows"]) if "rows" in description else None
        self._forms = None if self.rows else forms_of(description["arrays"])
        self.names = {tuple(path): names for path, names in description["numbers"]}
        self.previous = {tuple(path): places for path, places in description["previous"]}

    def read(self, steps: Any, notices: dict[str, str]) -> Tree:
        """All the steps, as a batch of one."""
        if self.rows is None:
            values = in_forms(self._forms, steps)
            if len({len(leaf) for leaf in leaves(values)}) > 1:
                raise DataError("its arrays differ in their number of steps.")
        else:
            names = [f"row {number}" for number in range(len(steps))]
            source = self.rows.source_of_rows(steps, names, notices)
            loaded: Any = source.load_batch(np.arange(len(steps)), np.empty, ReadContext())
            values = unnamed(loaded[0])
        return map_leaves(lambda leaf: leaf[None], values)

    def filled(self, steps: Tree) -> Tree:
        return filled_forward(_taken(steps, slice(0)), steps, self.previous)

    def lacks_previous(self, steps: Tree) -> bool:
        """True if a null is left that only an earlier row could fill."""
        parts = dict(leaves_with_paths(steps))
        return any(
            are_null(parts[path].reshape(1, _count(steps), -1)[..., places]).any()
            for path, places in self.previous.items()
        )


def _taken(steps: Tree, places: Any) -> Tree:
    return map_leaves(lambda leaf: leaf[:, places], steps)


def _count(steps: Tree) -> int:
    return int(leaves(steps)[0].shape[1])


def _as_rows(steps: Any) -> list[Any]:
    """A list of dicts, of a DataFrame or of a dict of columns."""
    if isinstance(steps, Mapping) and all(np.ndim(column) for column in steps.values()):
        steps = [dict(zip(steps, row, strict=True)) for row in zip(*steps.values(), strict=True)]
    if isinstance(steps, str | bytes | Mapping) or not np.iterable(steps):
        raise wrong_kind(steps, "the rows of one series")
    return list(rows_of_frame(steps))


def _column(rows: Sequence[Any], column: Any) -> list[Any]:
    """The values in those of the rows that have this column."""
    found = (row.get(column, row.get(str(column))) for row in rows if hasattr(row, "get"))
    return [value for value in found if not is_null(value)]


class WindowInputs(SingleInputs):
    """A request is the rows of one series in the order of time. The last ones make the window.

    With a `future`, it is a dict of the "past" and the "future" rows.
    """

    kind = "windows"

    @staticmethod
    def describe(source: WindowSource) -> Description:
        options, fitted = source.options, source.fitted_values()
        if EACH_FILE in source.series_columns and "series" in fitted:
            raise ArgumentError(
                "Each file is a series with a `scale` of its own, and a request is in none of "
                "them. Give `series` a column of ids."
            )
        has_future = source.readers.future is not None
        return {
            "sequence_length": options.sequence_length,
            "sampling_rate": options.sampling_rate,
            "horizon": list(options.horizon) if has_future else None,
            "past": _describe_side(source, "inputs"),
            "future": _describe_side(source, "future"),
            "ids": _describe_side(source, "ids"),
            "series": [column for column in source.series_columns if column != EACH_FILE],
            "times": {"column": source.time_column, **describe_times(source.runs)},
            "fitted": fitted,
        }

    def __init__(self, description: Description) -> None:
        length = check_integer("sequence_length", description["sequence_length"], 1)
        self._rate = check_integer("sampling_rate", description["sampling_rate"], 1)
        self._span = (length - 1) * self._rate + 1
        horizon = [check_integer("horizon", step, 0) for step in description["horizon"] or ()]
        self._ahead = np.array(horizon, np.int64) * self._rate
        self._past = _Side(description["past"])
        self._future = description["future"] and _Side(description["future"])
        self._ids = description["ids"] and _Side(description["ids"])
        self._series_columns = description["series"]
        self._time_column = description["times"]["column"]
        self._check_times = TimeCheck(description["times"])
        fitted = description["fitted"]
        known = [tuple(ids) for ids in fitted.get("series", ())]
        self._places = {ids: place for place, ids in enumerate(known)}
        names = {"inputs": self._past.names}
        if self._future:
            names["future"] = self._future.names
        any_other = ("",) * (len(self._series_columns) + 2)  # No series has so many ids.
        self._preparation = Preparation(fitted, names, [*known, any_other])
        self.parts: Mapping[TreePath, Part] = {}

    def _split(self, request: Any) -> tuple[Any, Any, Mapping[Any, Any]]:
        """The past, the future, and what else the request says."""
        is_named = isinstance(request, Mapping) and PAST in request
        if self._future and not (is_named and FUTURE in request):
            raise wrong_kind(request, f"a dict with the {PAST!r} and the {FUTURE!r} rows")
        whole = request if is_named else {PAST: request}
        past, future = whole[PAST], whole.get(FUTURE)
        if self._past.rows:
            past = _as_rows(past)
            self._check_count(len(past))
        if self._future and self._future.rows:
            future = _as_rows(future)
        return past, future, whole

    def _check_count(self, count: int) -> None:
        if count < self._span:
            raise DataError(f"a window needs {counted(self._span, 'row')}. Found {count:,}.")

    def _ids_of(self, past: Any, whole: Mapping[Any, Any]) -> dict[Any, Any]:
        """The value of each column of `series`, from the rows or from beside them."""
        rows, ids = [whole, *(past if self._past.rows else ())], {}
        for column in self._series_columns or [_SERIES]:
            values = {as_text(value): value for value in _column(rows, column)}
            if len(values) > 1 and self._series_columns:
                raise DataError(f"it has rows of several series: {some_of(values)} in {column!r}.")
            if values:
                ids[column] = values.popitem()[1]
        return ids

    def _series(self, ids: Mapping[Any, Any], notices: dict[str, str]) -> int:
        """The place of the series among those that have a scale. Any other comes after them."""
        if not self._places or () in self._places:
            return 0
        columns = self._series_columns or [_SERIES]
        if absent := [column for column in columns if column not in ids]:
            raise DataError(f"each series has its own scale, so it needs {some_of(absent)}.")
        for spell in (str, as_text, _as_fraction, _trimmed):
            if (name := tuple(spell(ids[column]) for column in columns)) in self._places:
                return self._places[name]
        notices["new series"] = "A series was not in training, so it gets the scale of all series."
        return len(self._places)

    def read(self, request: Any, reading: ReadContext, name: str) -> Tree:
        past, future, whole = self._split(request)
        notices, ids = reading.notices, self._ids_of(past, whole)
        series = np.array([self._series(ids, notices)])
        if self._past.rows and self._time_column is not None:
            later = _column(future, self._time_column) if self._future and self._future.rows else []
            self._check_times([*_column(past, self._time_column), *later], self._span + len(later))
        is_cut = self._past.rows and not self._past.previous
        steps = self._past.filled(self._past.read(past[-self._span :] if is_cut else past, notices))
        self._check_count(_count(steps))
        x = self._prepared("inputs", _taken(steps, slice(-self._span, None, self._rate)), series)
        ahead = codes = None
        if self._future:
            ahead = self._prepared("future", self._read_future(past, future, notices), series)
        if self._ids:
            codes = _taken(self._ids.read([ids], notices), 0)
        return map_leaves(lambda leaf: leaf[0], as_inputs(x, ahead, codes))

    def _read_future(self, past: Any, future: Any, notices: dict[str, str]) -> Tree:
        side, reach = self._future, int(self._ahead.max())
        has_past = bool(side.rows and self._past.rows)
        # A horizon of 0 is the window's last row, with which arrays of the future then begin.
        needs_last = not self._ahead.all()
        expected = reach + (needs_last and not has_past)
        steps = side.read(future, notices) if len(future) else None
        if (found := 0 if steps is None else _count(steps)) != expected:
            raise DataError(f"its {FUTURE!r} needs {counted(expected, 'row')}. Found {found:,}.")
        if has_past and (needs_last or side.lacks_previous(side.filled(steps))):
            steps = side.read([*past, *future], notices)
        return _taken(side.filled(steps), self._ahead - reach - 1)

    def _prepared(self, side: str, steps: Tree, series: Any) -> Tree:
        if (self._past if side == "inputs" else self._future).lacks_previous(steps):
            raise DataError("it has a null with no value before it. Send earlier rows too.")
        return self._preparation.apply(side, steps, series)

    def unscaled(self, outputs: Tree, requests: Sequence[Any]) -> Tree:
        paths = self._preparation.target_paths
        if not paths:
            return outputs
        places = []
        for number, request in enumerate(requests):
            with naming(name_of(request, number)):
                past, _, whole = self._split(request)
                places.append(self._series(self._ids_of(past, whole), {}))
        if isinstance(outputs, list) and len(paths) > 1:
            outputs = tuple(outputs)

        def unscaled(path: TreePath, values: Any) -> Any:
            own = paths[0] if len(paths) == 1 and not path else path
            if own not in paths or len(values) != len(places):
                raise ArgumentError(
                    f"`outputs` needs one row for each of the {len(places):,} inputs, and the "
                    f"parts that the targets have: {some_of(paths)}."
                )
            return self._preparation.unscaled(own, np.asarray(values), np.array(places))

        return map_with_paths(unscaled, outputs)


def _trimmed(value: Any) -> str:
    """An id as it is read from a CSV file."""
    return as_text(value).strip()


def _as_fraction(value: Any) -> str:
    """An id as a column of floats spells it."""
    return f"{value}.0"
