"""Numbers as people spell them in tables."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array
from keras_stream.data.lists.cells import as_numbers, plain_cells, require_filled
from keras_stream.data.lists.table import Name, Table
from keras_stream.errors import DataError, Fix

MISSING_WORDS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "\\N", "?"]
)
"""The words that stand for a missing value, even among text."""
NO_NUMBER_WORDS = MISSING_WORDS | {"na", "None", "none", "-", ".", "#DIV/0!", "#VALUE!", "#NUM!"}
"""Those that do so among numbers."""
NO_VALUE = re.compile(r"n/?a|nan|-?inf|null|none|-|\?|#.*", re.IGNORECASE)
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})
_TRUTH = {"true": "1", "false": "0"}
_PLAIN_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*)", re.ASCII)
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2}([ \u00a0\u202f]\d{3})+", re.ASCII)


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}([{grouping} ']\d{{3}})+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_plain_integer(text: str) -> bool:
    """`007` is an id, not a number."""
    return _PLAIN_INTEGER.fullmatch(text) is not None


def without_digit_groups(text: str) -> str:
    """Turn `1 200` into `1200`. Unlike a comma or point, a space cannot be a decimal mark."""
    if not _GROUPED_INTEGER.fullmatch(text):
        return text
    return re.sub(r"[^-+\d]", "", text)


def is_number(text: str) -> bool:
    text = text.translate(_SPELLINGS)
    return any(pattern.fullmatch(text) for pattern in _PATTERNS.values())


def parse_numbers(cells: Sequence[str], delimiter: str, decimal: str | None) -> list[float | None]:
    """Read a column, with `None` for what is no number. One decimal mark holds for all cells."""
    cells = [re.sub(r"^([-+]?)0+(?=\d)", r"\1", cell.translate(_SPELLINGS)) for cell in cells]
    mark = decimal or _decimal_mark(set(cells), delimiter)
    table = str.maketrans({**dict.fromkeys(".,' "), mark: "."})
    return [float(c.translate(table)) if _PATTERNS[mark].fullmatch(c) else None for c in cells]


def _decimal_mark(cells: set[str], delimiter: str) -> str:
    misfits = {
        mark: sum(not pattern.fullmatch(cell) for cell in cells)
        for mark, pattern in _PATTERNS.items()
    }
    if misfits["."] != misfits[","]:
        return min(misfits, key=misfits.__getitem__)
    # Either mark fits every cell, as with 1,234. Trust only what the delimiter makes usual.
    usual = "," if delimiter == ";" else "."
    other = "." if usual == "," else ","
    for cell in sorted(cell for cell in cells if other in cell and is_number(cell)):
        raise DataError(
            f"{cell!r} can be read with {other!r} as the decimal mark or as a thousands mark",
            Fix("decimal", '"."'),
            Fix("decimal", '","'),
        )
    return usual


def number_column(table: Table, column: Name, *fixes: Fix) -> Array:
    """One float32 for each row."""
    values: Any = as_numbers(table.columns[column])
    is_plain = values is not None and values.ndim == 1 and np.isfinite(values).all()
    cells = [] if is_plain else plain_cells(table, column)
    require_filled(table, column, cells)
    try:
        if not is_plain:
            texts = [_TRUTH.get(text.lower(), text) for text in map(str, cells)]
            # Numbers that were never text have Python's spelling.
            typed = not any(isinstance(cell, str) for cell in cells)
            values = parse_numbers(texts, table.delimiter, "." if typed else table.decimal)
            if bad := [row for row, value in enumerate(values) if value is None]:
                raise DataError(f"expected numbers, but found {table.where(bad, cells)}")
        return convert(np.array(values), np.dtype(np.float32), may_round=True)
    except DataError as error:
        raise DataError(f"{table.about(column)}: {error.problem}.", *error.fixes, *fixes) from None
