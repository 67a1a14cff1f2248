"""DataFrames of pandas and Polars."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream.data.tables.cells import NUMBERS, Cells, Form, Want, Wants
from keras_stream.data.tables.python_cells import field_of, from_python
from keras_stream.data.tables.table import Chunk, TablePart
from keras_stream.errors import DataError

_ROWS = 1 << 16


class Frame(TablePart):
    """Its rows count by position, whatever its index."""

    name = "the DataFrame"

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def columns(self) -> list[Any]:
        return list(self._frame.columns)

    def chunks(self, wants: Wants, warnings: list[str]) -> Iterator[Chunk]:
        for start in range(0, len(self._frame), _ROWS):
            rows, cells = getattr(self._frame, "iloc", self._frame)[start : start + _ROWS], {}
            for name, want in wants.items():
                with self.naming(name):
                    cells[name] = self._cells(rows, name, want)
            yield len(rows), cells

    def _cells(self, rows: Any, name: Any, want: Want) -> Cells:
        roots = [it for it in self.columns() if it == name]
        roots = roots or [it for it in self.columns() if str(name).startswith(f"{it}.")][:1]
        if not roots:
            return Cells.absent(len(rows))
        if roots[1:]:
            raise DataError("is there more than once. Rename all but one")
        column = rows[roots[0]]
        is_pandas = hasattr(column, "isna")
        if str(column.dtype).startswith("period["):
            column = column.dt.to_timestamp()
        nulls = np.array(column.isna() if is_pandas else column.is_null(), bool)
        # With their nulls, integers would come out as floats.
        present = np.asarray((column.dropna() if is_pandas else column.drop_nulls()).to_numpy())
        if is_pandas and getattr(column.dtype, "tz", None):
            present = column.dropna().dt.tz_convert(None).to_numpy()
        if present.dtype.kind in "biufmM" and present.ndim == 1 and want.cast != STRING:
            values = np.zeros(len(rows), np.int64 if present.dtype.kind in "mM" else present.dtype)
            values[~nulls] = present.view(values.dtype)
            unit = np.datetime_data(present.dtype)[0] if present.dtype.kind in "mM" else ""
            return Cells(Form(NUMBERS, values.dtype.name, unit=unit), values, nulls)
        cells = zip(column.to_list(), nulls.tolist(), strict=True)
        items = [None if null else field_of({roots[0]: it}, name) for it, null in cells]
        return from_python(items, want)
