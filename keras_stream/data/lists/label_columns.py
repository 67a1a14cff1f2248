"""Decides what kind of labels a list or table holds, by the rules in `docs/labels.md`."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array, Path
from keras_stream.data.labels import Labels, Sequences, Tags, narrow_integers
from keras_stream.data.lists.cells import (
    GROUPS,
    as_number,
    as_numbers,
    is_empty,
    plain_cells,
    require_filled,
    saved_group,
)
from keras_stream.data.lists.numbers import (
    NO_VALUE,
    is_number,
    is_plain_integer,
    number_column,
    without_digit_groups,
)
from keras_stream.data.lists.table import Column, loosely
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.source import Y, classes_of

CLASS_MODES = ("int", "categorical", "binary")
_FLAGS = {"0", "1", "true", "false"}
_MOST_CLASSES = 1 << 20
_AS_TAGS = Fix("label_mode", '"tags"', "for multi-hot rows")


def _as_text(cell: Any) -> str:
    """One gap makes pandas turn a column of integers into floats."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(cell))


def _are_flags(values: Array | None) -> bool:
    return values is not None and values.ndim == 2 and bool(((values == 0) | (values == 1)).all())


def _as_flags(cells: Any, values: Array | None) -> Array | None:
    """Truth values, also as a table spells them."""
    if values is not None:
        return values if values.dtype.kind == "b" else None
    texts = [str(cell).lower() for cell in cells]
    return np.array(texts) == "true" if set(texts) <= {"false", "true"} else None


def in_class_order(names: set[str]) -> list[str]:
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    if alike := [group for group in spellings.values() if len(group) > 1 and len(group[0]) > 1]:
        warn(
            f"These labels differ only in letter case, Unicode form or a last full stop, and "
            f"count as different classes: {some_of(alike)}."
        )
    if len(names) == 1 and (only := min(names)).lower() == "true":
        names = {only, {"true": "false", "TRUE": "FALSE"}.get(only, "False")}  # True is 1.
    return sorted(names, key=int) if all(map(is_plain_integer, names)) else sorted(names)


class LabelKind(NamedTuple):
    """What some labels turned out to be, so that those of other data are read the same way."""

    mode: str
    class_names: list[str] | None = None
    is_one_class: bool = False
    by_name: bool = False
    """Whether the labels were the names of their classes, and not the numbers."""
    dtype: np.dtype[Any] | None = None
    row_shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, labels: Labels, asked: str, by_name: bool) -> "LabelKind":
        """`asked` is the `label_mode` that gave these labels."""
        values, names, is_one_class = labels.values, labels.class_names, False
        if isinstance(labels, Tags | Sequences):
            mode = "tags" if isinstance(labels, Tags) else "sequence"
        elif values.ndim > 1:
            mode = "float" if asked == "auto" else asked
        elif values.dtype.kind == "f":
            mode = "float"
        elif names and 0 <= values.min() <= values.max() < len(names):
            mode, is_one_class = labels.mode, True
        else:
            mode, names = "auto", None
        return cls(mode, names, is_one_class, by_name, values.dtype, values.shape[1:])


@dataclass
class LabelReader:
    """Reads one column, or several as rows. The arguments have been checked."""

    column: Column
    mode: str = "auto"
    class_names: list[str] | None = None
    separator: str | None = None
    pad_value: Any = None
    path: Path = Y
    like: LabelKind | None = None
    """That of other data, which takes the place of `mode` and `class_names`."""

    def __post_init__(self) -> None:
        self._by_name = False
        if self.like:
            self.mode, self.class_names = self.like.mode, self.like.class_names
        self._table, self._name = self.column.table, self.column.name
        self._about = self._table.about(self._name)
        if self.separator is not None and self.mode in ("auto", "categorical"):
            self.mode = "tags"

    def read(self) -> Labels:
        labels = self._read()
        return self._conformed(labels, self.like) if self.like else labels

    def kind_of(self, labels: Labels) -> LabelKind:
        """For what `read` has returned."""
        return LabelKind.of(labels, self.mode, self._by_name)

    def _conformed(self, labels: Labels, like: LabelKind) -> Labels:
        own = self.kind_of(labels)
        are_numbers = like.mode == "auto" and not own.by_name  # Integers or not, as they come.
        if own.row_shape != like.row_shape or not (own.mode == like.mode or are_numbers):
            mode = "integer" if like.mode == "auto" else repr(like.mode)
            shape = f" of shape {like.row_shape}" if like.row_shape else ""
            cells = self._table.columns[self.column.names[0]]
            raise self._refusal(f"{mode} labels{shape}, as the original sequence has", 0, cells)
        if like.dtype is not None and like.dtype.kind == "f":
            labels.values = labels.values.astype(like.dtype, copy=False)
        labels.class_names = like.class_names
        return labels

    def _read(self) -> Labels:
        if isinstance(self._name, list):
            return self._several_columns(self._name)
        cells = self._table.columns[self._name]
        if (values := as_numbers(cells)) is None:
            cells = self._unsaved(plain_cells(self._table, self._name))
            values = as_numbers(cells)
        if self.mode == "sequence":
            return self._sequences(self._split(cells))
        if self.mode == "tags":
            is_hot = _are_flags(values) and len(cells[0]) > 1
            if not (self.separator or self.class_names):
                self._doubt_single_tags(cells)
            return self._rows(np.asarray(values)) if is_hot else self._tags(self._split(cells))
        if self.separator is not None:
            cells = self._split(cells)
            values = as_numbers(cells)
        if values is not None and values.ndim > 1:
            return self._groups_of_one_shape(values)
        if values is None and any(isinstance(cell, GROUPS) for cell in cells):
            return self._other_groups(cells)
        return self._single_values(cells, values)

    def _doubt_single_tags(self, cells: Any) -> None:
        marks = (re.search("[;|,]", cell) for cell in cells if isinstance(cell, str))
        if found := next(filter(None, marks), None):
            warn(
                f"{self._about} has {found.string!r:.100}, which is read as one tag. If it is "
                f"several, pass `label_separator={found[0]!r}`; if not, `class_names`."
            )

    def _unsaved(self, cells: list[Any]) -> list[Any]:
        """Turn lists that were saved as text into lists again."""
        texts = {cell for cell in cells if isinstance(cell, str) and cell}
        if not any(text[0] in "[({" for text in texts) or texts <= set(self.class_names or ()):
            return cells
        groups = {text: saved_group(text) for text in texts}
        if self.mode == "tags":  # A name that stands alone is one tag.
            groups = {text: group for text, group in groups.items() if text[0] in "[({"}
        if unread := sorted(text for text, group in groups.items() if group is None):
            cut = [text for text in unread if re.fullmatch(r"(?s)\[.* \.\.\.\s.*\]", text)]
            if cut or len(unread) < len(texts) / 2:
                row = next(at for at, cell in enumerate(cells) if str(cell) == (cut or unread)[0])
                raise DataError(
                    f"{self._about} holds lists that were saved as text, but "
                    f"{self._table.where([row], cells)} is no whole list. Repair it, and save "
                    "arrays with `.tolist()`.",
                    Fix("class_names", purpose="if the texts are the names of classes"),
                )
            if self.mode == "auto" and (lists := [it for it in texts if it[:2] == "['"]):
                warn(
                    f"{self._about} has both names and lists such as {min(lists)!r}, and each is "
                    'read as one class. Pass `label_mode="int"` to confirm that, or "tags".'
                )
            return cells
        pairs = as_numbers(list(groups.values()))
        if pairs is not None and pairs.shape[1:] == (2,) and not _are_flags(pairs):
            if self.mode in CLASS_MODES:
                return cells
            if self.mode == "auto" and all(text[0] == "(" for text in texts):
                warn(
                    f"{self._about} has texts such as {min(texts)!r}, which are read as class "
                    'names. Pass `label_mode="int"` to confirm that, or "float" for rows.'
                )
                return cells
        return [groups.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]

    def _split(self, cells: Any) -> list[Any]:
        """Each cell as a group. Its text becomes numbers, except in tags."""
        usual = r"[\s,]+" if self.mode != "tags" else "$^"
        cut = re.compile(usual if self.separator is None else re.escape(self.separator))
        filled = [cell for cell in cells if isinstance(cell, str) and cell]
        in_brackets = all(text[0] + text[-1] == "[]" for text in filled) and self.separator

        def items(row: int, cell: Any) -> Any:
            if not isinstance(cell, str):
                return cell if isinstance(cell, GROUPS) else [cell]
            parts = filter(None, map(str.strip, cut.split(cell[1:-1] if in_brackets else cell)))
            try:
                return list(parts if self.mode == "tags" else map(as_number, parts))
            except ValueError:
                raise self._refusal("lists of numbers", row, cells) from None

        if self.mode != "tags":
            require_filled(self._table, self._name, cells)
        return [items(row, cell) for row, cell in enumerate(cells)]

    def _refusal(self, expected: str, row: int, cells: Any, *fixes: Fix) -> DataError:
        found = self._table.where([row], cells)
        return DataError(f"{self._about}: expected {expected}, but found {found}.", *fixes)

    # One value for each sample.

    def _single_values(self, cells: Any, values: Array | None) -> Labels:
        names = self.class_names
        if self.like and names and self.like.is_one_class:
            # Among a few labels, "1" may fit both as a name and as a number.
            texts = [_as_text(cell) for cell in cells]
            if all(map(is_plain_integer, set(texts))):
                if self.like.by_name and any(map(is_plain_integer, names)):
                    return self._named(texts)
                return self._integers(np.array(list(map(int, texts))))
        if self.mode == "float" or (
            self.mode == "auto" and not names and values is not None and values.dtype.kind == "f"
        ):
            return Labels(number_column(self._table, self._name), names)
        if names and (flags := _as_flags(cells, values)) is not None:
            spelled = [name.lower() for name in names]
            if {"false", "true"} <= set(spelled):
                return self._integers(np.where(flags, *map(spelled.index, ("true", "false"))))
            if values is None and not set(map(str, cells)) <= set(names):
                return self._integers(flags)
        is_whole = values is not None and values.dtype.kind != "f"
        if is_whole and not (names and {str(int(n)) for n in np.unique(cells)} <= set(names)):
            return self._integers(np.asarray(values))
        cells = cells if values is None else plain_cells(self._table, self._name)
        require_filled(self._table, self._name, cells)
        texts = [without_digit_groups(str(cell)) for cell in cells]
        distinct = set(texts)
        if names is not None and distinct <= set(names):
            return self._named(texts)
        whole = {text: re.sub(r"[.,]0*$", "", text) for text in distinct}
        if all(
            map(is_plain_integer, distinct if self.mode == "auto" and not names else whole.values())
        ):
            return self._integers(np.array([int(whole[text]) for text in texts]))
        numeric = set(filter(is_number, distinct))
        if self.mode == "auto" and names is None and numeric:
            mostly_fractions = len(numeric) > len(distinct) / 2 and not all(
                map(is_plain_integer, numeric)
            )
            if mostly_fractions or all(map(NO_VALUE.fullmatch, distinct - numeric)):
                fix = Fix("label_mode", '"int"', "if they are class names")
                return Labels(number_column(self._table, self._name, fix))
        return self._named(texts)

    def _integers(self, values: Array) -> Labels:
        if values.dtype.kind not in "biu":
            raise DataError(
                "Some labels do not fit in 64 bits. Renumber them.",
                Fix("class_names", purpose="to read them as names"),
            )
        values, mode = narrow_integers(values), "int" if self.mode == "auto" else self.mode
        low, count = self._checked_range(values)
        if self.class_names is None and mode == "int" and (low or len(np.unique(values)) != count):
            return Labels(values)  # With gaps, a list of names would not be indexed by label.
        count = 2 if mode == "binary" and count < 2 else min(count, _MOST_CLASSES)
        return Labels.of_classes(values, list(self.class_names or map(str, range(count))), mode)

    def _checked_range(self, values: Array) -> tuple[int, int]:
        low, count = int(values.min()), int(values.max()) + 1
        if self.class_names is not None and (low < 0 or count > len(self.class_names)):
            raise DataError(
                f"The labels run from {low} to {count - 1}, but `class_names` has "
                f"{len(self.class_names)} names."
            )
        return low, count

    def _named(self, texts: list[str]) -> Labels:
        numbers, self._by_name = self._numbered(set(texts)), True
        values = np.fromiter(map(numbers.__getitem__, texts), np.int32, len(texts))
        return Labels.of_classes(values, list(numbers), "int" if self.mode == "auto" else self.mode)

    def _numbered(self, names: set[str]) -> dict[str, int]:
        if self.class_names is not None:
            if unknown := sorted(names - set(self.class_names)):
                raise DataError(
                    f"{self._about} has {some_of(unknown)}, which `class_names` lacks. It has "
                    f"{some_of(self.class_names, limit=20)}."
                )
            return {name: number for number, name in enumerate(self.class_names)}
        return {name: number for number, name in enumerate(in_class_order(names))}

    # Several values for each sample.

    def _several_columns(self, names: list[Any]) -> Labels:
        if self.mode in ("tags", "sequence"):
            rows = zip(*(plain_cells(self._table, name) for name in names), strict=True)
            groups = [[cell for cell in row if not is_empty(cell)] for row in rows]
            if self.mode == "sequence":
                return self._sequences(
                    self._split([" ".join(map(_as_text, row)) for row in groups])
                )
            if {_as_text(cell).lower() for row in groups for cell in row} - _FLAGS:
                return self._tags(groups)
        order = self.order_of(names)
        values = np.stack([number_column(self._table, names[at]) for at in order], axis=1)
        return self._rows(values, list(map(str, names)) if _are_flags(values) else None)

    def order_of(self, columns: Sequence[Any]) -> list[int]:
        """The places of the columns that `class_names` names, in its order. Other names rename."""
        own, given = list(map(loosely, columns)), list(map(loosely, self.class_names or ()))
        if sorted(own) == sorted(given) and len(set(own)) == len(own):
            return list(map(own.index, given))
        moved = (
            name for at, name in enumerate(given) if name in own and own[at : at + 1] != [name]
        )
        if len(own) > 1 and any(moved):
            raise ArgumentError(
                f"`class_names` is {some_of(self.class_names or (), limit=20)}, but the label "
                f"columns are {some_of(columns, limit=20)}. Give the same names in any order, or a "
                "new name for each column."
            )
        return list(range(len(own)))

    def _groups_of_one_shape(self, values: Array) -> Labels:
        names, is_whole = self.class_names, values.dtype.kind in "iu" and values.ndim == 2
        if is_whole and names and len(names) != values.shape[1] and not _are_flags(values):
            by_name = set(map(str, np.unique(values))) <= set(names)
            if self.mode == "categorical" or (self.mode == "auto" and by_name):
                return self._tags(list(values))
        if not values.size:
            raise self._refusal("labels", 0, values.tolist(), _AS_TAGS)
        if is_whole and self.mode == "categorical" and not _are_flags(values):
            warn(
                f"{self._about} has rows of numbers other than 0 and 1, which are kept as they "
                'are. Pass `label_mode="float"` to confirm that, or "tags" for multi-hot rows.'
            )
        return self._rows(values)

    def _rows(self, values: Array, names: list[str] | None = None) -> Labels:
        self._require_numbers(np.isnan(values).reshape(len(values), -1).any(axis=1))
        rows = convert(values, np.dtype(np.float32), may_round=True)
        if values.dtype.kind in "iu" and (rounded := values[rows != values]).size:
            warn(
                f"{self._about} has integers such as {rounded[0]}, which float32 rounds. Pass "
                '`label_mode="sequence"` to keep them as integers.'
            )
        if self.class_names and rows.ndim == 2 and rows.shape[1] not in (1, len(self.class_names)):
            raise ArgumentError(
                f"`class_names` has {len(self.class_names)} names, but each row of labels has "
                f"{rows.shape[1]} numbers. Give a name for each.",
                *([] if names else [_AS_TAGS]),
            )
        names = self.class_names or names
        if self.mode != "int":
            return Labels(rows, names)
        if (classes := classes_of(rows)) is None:
            raise DataError('`label_mode="int"` needs exactly one 1 in each row of the labels.')
        return Labels(classes, names)

    def _require_numbers(self, has_nan: Any) -> None:
        if rows := np.flatnonzero(has_nan).tolist():
            raise DataError(
                f"{self._about} has NaN in {self._table.where(rows)}. Fill these in or remove them."
            )

    def _other_groups(self, cells: list[Any]) -> Labels:
        """They hold text, or differ in length, or some are missing."""
        filled = [cell for cell in cells if not is_empty(cell)]
        if self.mode in ("int", "binary"):
            row = next(at for at, cell in enumerate(cells) if isinstance(cell, GROUPS))
            raise self._refusal("one class or a one-hot row", row, cells, _AS_TAGS)
        items = [it for c in filled if not isinstance(c, np.ndarray) for it in self._items(c)]
        if self.mode != "float" and (
            any(isinstance(cell, set) for cell in filled)
            or any(isinstance(item, str) and item for item in items)
        ):
            if any(isinstance(item, int) for item in items) and {type(it) for it in items} != {int}:
                warn(
                    f"{self._about} has lists with both text and integers, which are all read as "
                    'tags. Pass `label_mode="tags"` to confirm that. For two outputs, use a source '
                    "of your own."
                )
            return self._tags(cells)
        if as_numbers(filled) is not None:
            require_filled(self._table, self._name, cells, _AS_TAGS)
        if self.mode == "categorical":
            return self._tags(cells)
        # The text "[7]" may be an array of one, like the others.
        lists = [c for c in filled if isinstance(c, list | tuple)]
        are_lists = len(lists) == len(filled) or any(len(cell) > 1 for cell in lists)
        is_array = any(isinstance(cell, np.ndarray) for cell in filled) and not are_lists
        if self.mode == "float" or is_array or any(type(item) is not int for item in items):
            return self._sequences(self._split(cells))
        if not (self.class_names and set(map(str, items)) <= set(self.class_names)):
            warn(
                f"{self._about} has lists of integers of different lengths, which are read as tags "
                'and give multi-hot rows. Pass `label_mode="tags"` to confirm that, or "sequence" '
                "if they are tokens."
            )
        return self._tags(cells)

    @staticmethod
    def _items(cell: Any) -> Any:
        return cell if isinstance(cell, GROUPS) else [cell]

    def _tags(self, cells: list[Any]) -> Tags:
        def name_of(row: int, tag: Any) -> str:
            if isinstance(tag, str):
                return tag
            if isinstance(tag, GROUPS) or not (tag != tag or float(tag).is_integer()):
                raise self._refusal("names or integers as tags", row, cells)
            return "" if tag != tag else str(int(tag))

        rows = [
            [name for tag in self._items(cell) if (name := name_of(row, tag))]
            for row, cell in enumerate(cells)
        ]
        if empty := [row for row, tags in enumerate(rows) if not tags]:
            warn(f"{self._table.emptiness(self._name, empty)} These samples get no tag.")
        found, names = {tag for tags in rows for tag in tags}, self.class_names
        if names and not found <= set(names) and all(map(is_plain_integer, found)):
            self._checked_range(np.array(list(map(int, found))))
            numbers = {tag: int(tag) for tag in found}
        else:
            names = list(numbers := self._numbered(found))
        values = np.array([numbers[tag] for tags in rows for tag in tags], np.int32)
        return Tags(values, names, starts=np.cumsum([0, *map(len, rows)]))

    def _sequences(self, cells: list[Any]) -> Sequences:
        rows: list[Array] = []
        for row, cell in enumerate(cells):
            if isinstance(cell, set) or (values := as_numbers(cell)) is None:
                raise self._refusal("lists of numbers", row, cells, _AS_TAGS)
            rows.append(values)
        filled = [row for row in rows if len(row)] or [np.zeros(0, np.int32)]
        for at, values in enumerate(rows):
            if len(values) and values.shape[1:] != filled[0].shape[1:]:
                raise self._refusal("arrays that differ only in length", at, cells)
        self._require_numbers([row.dtype.kind == "f" and np.isnan(row).any() for row in rows])
        joined = np.concatenate(filled)
        if joined.dtype.kind == "f" or self.mode == "float":
            joined = convert(joined, np.dtype(np.float32), may_round=True)
        else:
            joined = narrow_integers(joined)
        starts = np.cumsum([0, *map(len, rows)])
        return Sequences.padded_with(self.pad_value, joined, starts, self.class_names, self.path)
