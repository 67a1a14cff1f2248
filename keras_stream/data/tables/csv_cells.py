"""Cells from the text of a CSV file. The first rows settle a column's type."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_stream._util.dtypes import STRING
from keras_stream.data.lists.numbers import is_number, is_plain_integer, parse_numbers
from keras_stream.data.tables.cells import NUMBERS, TEXT, Cells, Form, Want
from keras_stream.data.tables.python_cells import from_python

_MISSING = ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"]
_NO_NUMBER = [*_MISSING, "na", "None", "none", "-", "?", "."]
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_ID = re.compile(r"[-+]?0[0-9]+")
_TRUTH = {"true": True, "false": False}


class Spelling(NamedTuple):
    """How a file writes numbers, and the lack of a value."""

    delimiter: str
    decimal: str | None
    na_values: Sequence[str] | None


def from_text(column: Any, want: Want, spelling: Spelling) -> tuple[Cells, str]:
    """The cells, and any doubt about them."""
    texts, given = pc.utf8_trim(column, " \t\u00a0\0\x1a"), spelling.na_values
    no_number = _among(texts, ["", *(_NO_NUMBER if given is None else given)])
    present = pc.if_else(no_number, None, texts)
    form = want.form or _form(pc.unique(present).drop_null().to_pylist(), want)
    if form is None or form.kind == TEXT:
        values = pc.if_else(_among(texts, ["", *(given or ())]), None, texts)
        odd = values.filter(_among(values, _MISSING if given is None else []))
        doubt = (
            f"has the text {odd[0].as_py()!r}, which is kept as text. If it stands for a missing "
            f"value, pass `na_values=[{odd[0].as_py()!r}]`; if not, `na_values=[]`."
            if len(odd)
            else ""
        )
        return Cells(form, values.to_pylist(), np.array(values.is_null())), doubt
    # Arrow would read ids as numbers, and a point between thousands as the decimal mark.
    unusual = r"^[-+]?0[\dxX]" + r"|^[-+]?\d{1,3}\.\d{3}$" * (spelling.delimiter == ";")
    is_usual = not pc.any(pc.match_substring_regex(present, unusual)).as_py()
    if form.dtype != "bool" and spelling.decimal != "," and is_usual:
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = present.cast("float64" if "float" in form.dtype else "int64")
            values = numbers.fill_null(0).to_numpy()
            if values.dtype.kind == "i" or not (np.abs(values) >= 2**53).any():
                return Cells(
                    form._replace(dtype=values.dtype.name), values, np.array(no_number)
                ), ""
    cells = present.to_pylist()
    numbers = {it for it in cells if it and (want.cast or not _ID.fullmatch(it))}
    parsed = _parsed(list(numbers), spelling)
    return from_python([parsed.get(it, it) for it in cells], want._replace(form=form)), ""


def _among(texts: Any, values: Sequence[str]) -> Any:
    return pc.is_in(texts, pa.array(values, pa.string()))


def _form(texts: list[str], want: Want) -> Form | None:
    if want.cast == STRING:
        return Form(TEXT)
    if want.cast:
        return Form(NUMBERS, want.cast)
    if not texts:
        return None
    if all(map(is_plain_integer, texts)):  # A longer one can only be an id.
        fits = all(len(it) < 19 or (len(it) < 21 and abs(int(it)) < 2**63) for it in texts)
        return Form(NUMBERS, "int64") if fits else Form(TEXT)
    if all(it.lower() in _TRUTH for it in texts):
        return Form(NUMBERS, "bool")
    if all(is_number(it) or _INFINITY.fullmatch(it) for it in texts):
        return Form(NUMBERS, "float64")
    return Form(TEXT)


def _parsed(texts: list[str], spelling: Spelling) -> dict[str, Any]:
    """The value of each text that has one."""
    values: dict[str, Any] = {}
    numbers = parse_numbers(texts, spelling.delimiter, spelling.decimal)
    for text, number in zip(texts, numbers, strict=True):
        if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
            values[text] = int(text)
        elif number is not None or _INFINITY.fullmatch(text):
            values[text] = float(text) if number is None else number
        elif text.lower() in _TRUTH:
            values[text] = _TRUTH[text.lower()]
    return values
