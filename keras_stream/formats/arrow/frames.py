"""DataFrames of pandas and Polars."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from keras_stream._util.dtypes import STRING
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import NUMBERS, Cells, ColumnRequest, ColumnRequests
from keras_stream.columns.tables.python_cells import field_of, from_python
from keras_stream.columns.tables.table import Chunk, ReadOptions, TablePart, root_of
from keras_stream.errors import DataError
from keras_stream.formats.arrow.cells import from_arrow
from keras_stream.formats.csv.cells import Spelling, from_text

_ROWS = 1 << 16


class Frame(TablePart):
    """A DataFrame. Its rows count by position, whatever its index."""

    name = "the DataFrame"

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        self._options = options
        self._frame, self._is_pandas = frame, hasattr(frame, "iloc")
        self._counts = Counter(self.columns())

    def columns(self) -> list[Name]:
        return list(self._frame.columns)

    def name_at(self, number: int) -> Name | None:
        """Where columns have numbers for names, a number is a name."""
        if any(isinstance(column, int) for column in self._counts):
            return None
        return super().name_at(number)

    def chunks(self, wants: ColumnRequests, warnings: list[str]) -> Iterator[Chunk]:
        by_position = self._frame.iloc if self._is_pandas else self._frame
        for start in range(0, len(self._frame), _ROWS):
            rows, cells = by_position[start : start + _ROWS], {}
            for name, want in wants.items():
                with self.naming(name):
                    cells[name] = self._cells(rows, name, want)
            yield len(rows), cells

    def _cells(self, rows: Any, name: Name, want: ColumnRequest) -> Cells:
        if (root := root_of(name, self._counts)) is None:
            return Cells.absent(len(rows))
        if self._counts[root] > 1:
            raise DataError("is there more than once. Rename all but one")
        column = rows[root]
        if str(column.dtype).startswith("period["):
            column = column.dt.to_timestamp()
        if root == name and (spelt := self._spelt_numbers(column, name, want)) is not None:
            return spelt
        if (typed := self._as_arrow(column, want)) is not None:
            cells = from_arrow(typed, str(name)[len(str(root)) :].split(".")[1:], want)
            if cells.form and cells.form.unit:
                cells.form = cells.form._replace(dtype="int64")
                cells.values = cells.values.astype(np.int64, copy=False)
            return cells
        nulls = column.isna() if self._is_pandas else column.is_null()
        pairs = zip(column.to_list(), nulls.to_list(), strict=True)
        values = [None if is_null else value for value, is_null in pairs]
        if root != name:
            values = [field_of({root: value}, name) for value in values]
        return from_python(values, want)

    def _spelt_numbers(self, column: Any, name: Name, want: ColumnRequest) -> Cells | None:
        """Text where an earlier table had numbers. One `?` makes pandas read a column as text."""
        earlier, form = self._options.earlier, want.form
        if earlier is None or form is None or form.kind != NUMBERS or form.shape or form.unit:
            return None
        if want.cast == STRING or not str(column.dtype).lower().startswith(("object", "str")):
            return None
        try:
            texts = pa.array(column.to_list(), pa.string(), from_pandas=True).fill_null("")
        except (pa.ArrowException, UnicodeError):
            return None
        mark = earlier.decimals.get(name, "")
        spelling = Spelling(earlier.usual_mark, self._options.decimal, mark)
        return from_text(texts, np.zeros(len(texts), bool), want, spelling)

    def _as_arrow(self, column: Any, want: ColumnRequest) -> Any:
        """The column with its type and its nulls, or `None` if Python's values tell more."""
        if str(column.dtype).lower() == "object":
            return None
        try:
            typed = pa.array(column, from_pandas=True) if self._is_pandas else column.to_arrow()
        except (pa.ArrowException, UnicodeError):
            return None
        kind = typed.type.value_type if pa.types.is_dictionary(typed.type) else typed.type
        # As text, a frame's numbers, truth values and times have Python's spelling.
        return None if want.cast == STRING and pa.types.is_primitive(kind) else typed
