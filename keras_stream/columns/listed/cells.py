"""What one cell of a table or one item of a list holds."""

import contextlib
import decimal
import enum
import json
import numbers
import os
import re
from ast import literal_eval
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, exact_array
from keras_stream.columns.listed.table import ListedTable, Name
from keras_stream.errors import DataError, Fix

GROUPS = (list, tuple, set, np.ndarray)
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_TEXT}|[^()]*)\)|np\.(True|False)_|({_TEXT})")
_TOKEN = re.compile(rf"{_TEXT}|[][(){{}}]|[^][(){{}}\s,]+")
_BRACKETS: dict[str, tuple[str, Any]] = {"[": ("]", list), "(": (")", tuple), "{": ("}", set)}
_DEEPEST = 8


def plain_cells(table: ListedTable, column: Name) -> list[Any]:
    """Each cell as text ("" if it is empty), a number, or one of `GROUPS` that holds those."""
    cells = table.columns[column]
    plain = []
    for row, cell in enumerate(cells):
        try:
            plain.append(cell.strip() if type(cell) is str else _plain(cell))
        except (TypeError, UnicodeDecodeError) as error:
            raise DataError(
                f"{table.about(column)} must hold text, numbers or lists of them, but "
                f"{table.where([row], cells)} holds {error}. Convert it to one of those."
            ) from None
    return plain


def _plain(cell: Any) -> Any:
    if isinstance(cell, numbers.Integral | np.bool_):
        return int(cell)
    if isinstance(cell, numbers.Real | decimal.Decimal):
        # Through text, a float32 0.1 stays 0.1.
        return "" if cell != cell else float(str(cell) if isinstance(cell, np.generic) else cell)
    if isinstance(cell, bytes | os.PathLike):
        return (cell.decode() if isinstance(cell, bytes) else os.fsdecode(cell)).strip()
    if isinstance(cell, str | enum.Enum):
        return str(cell).strip()
    if cell is None or cell is np.ma.masked or type(cell).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(cell, list | tuple | range):
        return [_plain(item) for item in cell]
    if isinstance(cell, set | frozenset):
        return {_plain(item) for item in cell}
    if hasattr(cell, "__array__") and not isinstance(cell, np.generic):
        array = np.asanyarray(cell)
        if array.ndim and array.dtype.kind in "biuf" and not np.ma.is_masked(array):
            return np.asarray(array)
        return [_plain(item) for item in array] if array.ndim else _plain(array[()])
    raise TypeError(f"a {type(cell).__name__}")


def is_empty(cell: Any) -> bool:
    return isinstance(cell, str) and not cell


def require_filled(table: ListedTable, column: Name, cells: Iterable[Any], *fixes: Fix) -> None:
    if empty := [row for row, cell in enumerate(cells) if is_empty(cell)]:
        problem = table.emptiness(column, empty)
        raise DataError(f"{problem} Fill these in or remove the rows.", *fixes)


def as_numbers(cells: Any) -> Array | None:
    """One array, if all cells are numbers or groups of numbers of one shape."""
    if not (len(cells) and isinstance(cells[0], str)) and not np.ma.is_masked(cells):
        with contextlib.suppress(ValueError, TypeError):
            if (values := exact_array(cells)).dtype.kind in "biuf":
                return values
    return None


def as_number(text: str) -> int | float:
    """As programs spell it. Raises `ValueError` for other text."""
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    return int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text.replace("_", " "))


def saved_group(text: str) -> Any:
    """The list, tuple, set or array that Python, NumPy or JSON wrote as this text, or `None`."""
    if text == "set()":
        return set()
    if text[:1] not in _BRACKETS:
        return None
    bare = _NUMPY_SCALAR.sub(lambda found: found[1] or found[2] or found[3], text)
    tokens = _TOKEN.findall(bare)[::-1]
    try:
        group = _take(tokens, 0)
    except (ValueError, SyntaxError, TypeError, IndexError):
        return None
    # Only NumPy writes no commas.
    spaced = isinstance(group, list) and "," not in text and len(group) > 1
    array = as_numbers(group) if spaced else None
    return None if tokens else group if array is None else array


def _take(tokens: list[str], depth: int) -> Any:
    token = tokens.pop()
    if token[0] in "'\"":
        return (json.loads(token) if token[0] == '"' else literal_eval(token)).strip()
    if token in ("None", "null"):
        return ""
    if token not in _BRACKETS or depth == _DEEPEST:
        return as_number(token)
    closing, kind = _BRACKETS[token]
    items = []
    while tokens[-1] != closing:
        items.append(_take(tokens, depth + 1))
    tokens.pop()
    return kind(items)


def as_id(cell: Any) -> str:
    """A DataFrame turns a column of ids into floats as soon as one is missing."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
