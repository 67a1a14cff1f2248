"""Labels that the user lists, or that a table holds."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, counted, is_integer, some_of
from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array
from keras_stream.data.labels import Labels, Tags, narrow_integers
from keras_stream.data.tables.table import Table
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.source import classes_of

_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})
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


_CLASS_MODES = ("int", "categorical", "binary")
_NO_VALUE = re.compile(r"n/?a|nan|null|none|-|\?|#.*", re.IGNORECASE)
_TRUTH = {"true": "1", "false": "0"}
_MOST_CLASSES = 1 << 20


@dataclass
class LabelReader:
    """Decides what kind of labels the columns of a table are, and reads them."""

    table: Table
    mode: str = "auto"
    class_names: Sequence[str] | None = None
    separator: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        check_choice("label_mode", self.mode, ("auto", *_CLASS_MODES, "float"))
        check_choice("decimal", self.decimal, (None, ".", ","))
        names = self.class_names
        if names is not None and (isinstance(names, str) or len(set(names)) != len(names)):
            raise ArgumentError(
                f"`class_names` must be a list of different names. Received: {names!r:.200}."
            )
        self.class_names = None if names is None else [str(name) for name in names]

    def one_column(self, column: str | int) -> Labels:
        cells = self.table.columns[column]
        if self.separator is not None or any(
            isinstance(cell, list | tuple | set) for cell in cells
        ):
            return self._tags(column)
        self.require_filled(column)
        if self.mode == "float":
            return Labels(self.numbers(column))
        texts = [without_digit_groups(_as_text(cell)) for cell in cells]
        distinct = set(texts)
        if self.class_names is not None and distinct <= set(self.class_names):
            return self._named(texts, column)
        whole = {text: re.sub(r"[.,]0*$", "", text) for text in distinct}
        integers = distinct if self.mode == "auto" and not self.class_names else whole.values()
        if all(map(is_plain_integer, integers)):
            return self.integers(np.array([int(whole[text]) for text in texts]))
        numeric = {text for text in distinct if is_number(text)}
        if self.mode == "auto" and self.class_names is None and numeric:
            fractions = any(not is_plain_integer(text) for text in numeric)
            if (
                numeric == distinct
                or all(map(_NO_VALUE.fullmatch, distinct - numeric))
                or (fractions and len(numeric) > len(distinct) / 2)
            ):
                return Labels(
                    self.numbers(column, Fix("label_mode", '"int"', "if they are class names"))
                )
        return self._named(texts, column)

    def several_columns(self, columns: Sequence[str | int]) -> Labels:
        return self.matrix(np.stack([self.numbers(column) for column in columns], axis=1), columns)

    def matrix(self, values: Array, names: Sequence[str | int] | None = None) -> Labels:
        flags = values.ndim == 2 and bool(((values == 0) | (values == 1)).all())
        named = self.class_names or (list(map(str, names)) if flags and names else None)
        if self.mode != "int":
            return Labels(values, list(named) if named else None)
        if (classes := classes_of(values)) is None:
            raise DataError('`label_mode="int"` needs exactly one 1 in each row of the labels.')
        return Labels(classes, list(named) if named else None)

    def integers(self, values: Array) -> Labels:
        if values.dtype.kind not in "biu":
            raise DataError(
                "Some labels do not fit in 64 bits. Renumber them.",
                Fix("class_names", purpose="to read them as names"),
            )
        values, mode = narrow_integers(values), "int" if self.mode == "auto" else self.mode
        low, count = int(values.min()), int(values.max()) + 1
        if self.class_names is not None and (low < 0 or count > len(self.class_names)):
            raise DataError(
                f"The labels run from {low} to {count - 1}, but `class_names` has "
                f"{len(self.class_names)} names."
            )
        if self.class_names is None and mode == "int" and (low or len(np.unique(values)) != count):
            return Labels(values)  # With gaps, a list of names would not be indexed by label.
        count = 2 if mode == "binary" and count < 2 else min(count, _MOST_CLASSES)
        return Labels.of_classes(values, list(self.class_names or map(str, range(count))), mode)

    def numbers(self, column: str | int, *fixes: Fix) -> Array:
        self.require_filled(column)
        texts = [_as_text(cell) for cell in self.table.columns[column]]
        # Numbers that were never text have Python's spelling.
        typed = not any(isinstance(cell, str) for cell in self.table.columns[column])
        try:
            spelled = [_TRUTH.get(text.lower(), text) for text in texts]
            values = parse_numbers(spelled, self.table.delimiter, "." if typed else self.decimal)
            if bad := [row for row, value in enumerate(values) if value is None]:
                raise DataError(f"expected numbers, but found {self.table.where(bad, texts)}")
            return convert(np.array(values), np.dtype(np.float32), may_round=True)
        except DataError as error:
            raise DataError(
                f"Column {column!r} of {self.table.name}: {error.problem}.", *error.fixes, *fixes
            ) from None

    def require_filled(self, column: str | int) -> None:
        cells = self.table.columns[column]
        if empty := [row for row, cell in enumerate(cells) if _as_text(cell) == ""]:
            raise DataError(
                f"Column {column!r} of {self.table.name} is empty in {counted(len(empty), 'row')}: "
                f"{self.table.where(empty)}. Fill these in or remove the rows."
            )

    def _numbered(self, names: set[str], column: str | int) -> dict[str, int]:
        if self.class_names is not None:
            if unknown := sorted(names - set(self.class_names)):
                raise DataError(
                    f"Column {column!r} of {self.table.name} has {some_of(unknown)}, which "
                    f"`class_names` lacks. It has {some_of(self.class_names, limit=20)}."
                )
            return {name: number for number, name in enumerate(self.class_names)}
        spellings = defaultdict(list)
        for name in sorted(names):
            spellings[name.casefold()].append(name)
        if alike := [group for group in spellings.values() if len(group) > 1 and len(group[0]) > 1]:
            warn(
                f"These labels differ only in letter case, and count as different classes: "
                f"{some_of(alike)}."
            )
        ordered = sorted(names, key=int) if all(map(is_plain_integer, names)) else sorted(names)
        return {name: number for number, name in enumerate(ordered)}

    def _named(self, texts: list[str], column: str | int) -> Labels:
        numbers = self._numbered(set(texts), column)
        values = np.fromiter(map(numbers.__getitem__, texts), np.int32, len(texts))
        return Labels.of_classes(values, list(numbers), "int" if self.mode == "auto" else self.mode)

    def _tags(self, column: str | int) -> Tags:
        def split(cell: Any) -> list[str]:
            parts = (
                cell
                if isinstance(cell, list | tuple | set)
                else _as_text(cell).split(self.separator)
            )
            return [text for text in map(_as_text, parts) if text]

        if self.mode not in ("auto", "categorical") or self.separator == "":
            raise ArgumentError(
                "Several tags in a cell give multi-hot rows, and need a separator. Received: "
                f"label_mode={self.mode!r}, label_separator={self.separator!r}."
            )
        rows = [split(cell) for cell in self.table.columns[column]]
        if empty := [row for row, tags in enumerate(rows) if not tags]:
            warn(
                f"Column {column!r} of {self.table.name} is empty in {counted(len(empty), 'row')}: "
                f"{self.table.where(empty)}. These samples get no tag."
            )
        numbers = self._numbered({tag for tags in rows for tag in tags}, column)
        values = np.array([numbers[tag] for tags in rows for tag in tags], np.int32)
        return Tags(values, list(numbers), starts=np.cumsum([0, *map(len, rows)]))


def _as_text(cell: Any) -> str:
    if cell is None or (isinstance(cell, float | np.floating) and np.isnan(cell)):
        return ""
    if isinstance(cell, bool | np.bool_) or is_integer(cell):
        return str(int(cell))
    return (cell.decode() if isinstance(cell, bytes) else str(cell)).strip()


def labels_from_list(labels: Any, count: int, **options: Any) -> Labels:
    """Read a list or array with one label per file. `options` are those of `LabelReader`."""
    cells = as_column("labels", labels, count)
    reader = LabelReader(Table("the list", {"labels": cells}, range(count), "item"), **options)
    values = None
    if not isinstance(cells[0], str):
        with contextlib.suppress(ValueError):  # Lists of tags are ragged.
            values = np.asarray(cells)
    if (
        values is None
        or values.dtype.kind not in "biuf"
        or (values.ndim == 1 and values.dtype.kind == "f")
    ):
        return reader.one_column("labels")
    if values.ndim == 1 and reader.mode != "float":
        by_name = reader.class_names and {*map(str, np.unique(values))} <= {*reader.class_names}
        return reader.one_column("labels") if by_name else reader.integers(values)
    if np.isnan(values).any():
        rows = np.flatnonzero(np.isnan(values).reshape(count, -1).any(axis=1)).tolist()
        raise DataError(
            f"`labels` has NaN in {reader.table.where(rows)}. Fill these in or remove them."
        )
    return reader.matrix(convert(values, np.dtype(np.float32), may_round=True))


def as_column(name: str, values: Any, count: int) -> Any:
    """One value per file, by position."""
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    if (
        isinstance(values, str | dict | set)
        or not hasattr(values, "__len__")
        or len(values) != count
    ):
        found = (
            f"{len(values):,}"
            if isinstance(values, list | tuple | np.ndarray)
            else repr(values)[:100]
        )
        raise ArgumentError(
            f"`{name}` must list one value for each of the {count:,} paths. Found {found}."
        )
    return values
