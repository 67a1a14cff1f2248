"""Writes a CSV file in which a spreadsheet runs nothing."""

import codecs
import csv
import os
import re
from collections.abc import Iterable, Sequence

import numpy as np

from keras_stream._util.files import atomic_file
from keras_stream._util.trees import Array

# Some spreadsheets skip spaces first, or take the wide signs of East Asian text for the usual ones.
_FORMULA = re.compile(
    r"(?![-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\Z)"
    r"([\t\r]|[\s\0\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20])"
)


def write_csv(
    path: str | os.PathLike[str], header: Sequence[str], blocks: Iterable[Sequence[Array]]
) -> None:
    """Write a file whole or not at all. Each block has an array of numbers or text per column."""
    with atomic_file(os.fspath(path)) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
        writer.writerow(map(_as_text, header))
        for columns in blocks:
            writer.writerows(zip(*map(_cells, columns), strict=True))


def _cells(column: Array) -> list[str]:
    if column.dtype.kind in "OSUT":
        return [_as_text(str(cell)) for cell in column.tolist()]
    if column.dtype.name == "bfloat16":
        column = column.astype(np.float32)
    return list(column.astype(str).tolist())


def _as_text(cell: str) -> str:
    """A leading apostrophe tells a spreadsheet that a cell is text. A number needs none."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
