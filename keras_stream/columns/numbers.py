"""Numbers as people spell them in tables."""

import re
from collections.abc import Collection, Iterable, Sequence

from keras_stream.errors import DataError, Fix

MISSING_WORDS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "\\N", "?"]
)
"""The words that stand for a missing value, even among text."""
NO_NUMBER_WORDS = MISSING_WORDS | {"na", "None", "none", "-", ".", "#DIV/0!", "#VALUE!", "#NUM!"}
"""Those that do so among numbers."""
TRUTH_WORDS = {"true": True, "false": False}
_FULL_WIDTH = {ord(character) + 0xFEE0: character for character in "0123456789+-.,"}
_SPELLINGS = {
    **_FULL_WIDTH,
    **str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"}),
}
_PLAIN_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*)", re.ASCII)
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2}( \d{3})+", re.ASCII)


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}([{grouping} ']\d{{3}})+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_plain_integer(text: str) -> bool:
    """True for an integer as programs spell it. `007` is an id, not a number."""
    return _PLAIN_INTEGER.fullmatch(text) is not None


def without_digit_groups(text: str) -> str:
    """Turn `1 200` into `1200`. Unlike a comma or point, a space cannot be a decimal mark."""
    text = _in_ascii(text)
    if not _GROUPED_INTEGER.fullmatch(text):
        return text
    return re.sub(r"[^-+\d]", "", text)


def is_number(text: str) -> bool:
    """True for a number with either decimal mark."""
    text = _in_ascii(text)
    return bool(_PATTERNS["."].fullmatch(text) or _PATTERNS[","].fullmatch(text))


def _in_ascii(text: str) -> str:
    return text if text.isascii() else text.translate(_SPELLINGS)


def marks_shown(columns: Iterable[Sequence[str]]) -> set[str]:
    """The decimal marks that these columns of numbers leave no doubt about."""
    marks = (_fitting_mark(set(map(_in_ascii, cells))) for cells in columns)
    return set(filter(None, marks))


def usual_mark(delimiter: str, shown: Collection[str], earlier: str | None) -> str:
    """The decimal mark to trust for a number such as `1.250`, which reads either way.

    It is the one that goes with the delimiter, or else that of an `earlier` table. There is none
    if the table has `shown` only the other one.
    """
    usual = "," if delimiter == ";" else "."
    if shown:
        return usual if usual in shown else ""
    return usual if earlier is None else earlier


def parse_numbers(cells: Sequence[str], usual: str, decimal: str | None) -> list[float | None]:
    """Read a column, with `None` for what is no number. One decimal mark holds for all cells."""
    return numbers_and_mark(cells, usual, decimal)[0]


def numbers_and_mark(
    cells: Sequence[str], usual: str, decimal: str | None, earlier: str = ""
) -> tuple[list[float | None], str]:
    """What `parse_numbers` gives, and the decimal mark if any number depends on it.

    The mark of `earlier` rows holds unless the cells show the other one.
    """
    cells = [re.sub(r"^([-+]?)0+(?=\d)", r"\1", _in_ascii(cell)) for cell in cells]
    mark = decimal or _decimal_mark(set(cells), usual, earlier)
    table = str.maketrans({**dict.fromkeys(".,' "), mark: "."})
    numbers = [
        float(cell.translate(table)) if _PATTERNS[mark].fullmatch(cell) else None for cell in cells
    ]
    read = (cell for cell, number in zip(cells, numbers, strict=True) if number is not None)
    return numbers, mark if any("." in cell or "," in cell for cell in read) else ""


def _fitting_mark(cells: set[str]) -> str | None:
    """The decimal mark that fits more of the cells than the other."""
    misfits = {
        mark: sum(not pattern.fullmatch(cell) for cell in cells)
        for mark, pattern in _PATTERNS.items()
    }
    return None if misfits["."] == misfits[","] else min(misfits, key=misfits.__getitem__)


def _decimal_mark(cells: set[str], usual: str, earlier: str) -> str:
    if mark := _fitting_mark(cells) or earlier:
        return mark
    for other in ".,".replace(usual, ""):
        if unclear := [cell for cell in cells if other in cell and is_number(cell)]:
            raise DataError(
                f"{min(unclear)!r} can be read with {other!r} as the decimal mark or as a "
                "thousands mark",
                Fix("decimal", '"."'),
                Fix("decimal", '","'),
            )
    return usual or "."
