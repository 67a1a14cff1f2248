"""The one rule that says what a column of labels becomes. `docs/labels.md` has it as a table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.dtypes import is_float
from keras_stream._util.trees import Array
from keras_stream.columns.labels.cells import AS_TAGS, are_flags
from keras_stream.columns.labels.class_names import (
    check_no_gaps,
    check_reads_as_names,
    class_names_of,
    name_key,
    names_of_numbers,
    number_spelt,
)
from keras_stream.columns.labels.held import check_class_count, narrow_integers
from keras_stream.columns.labels.kind import LabelKind, conformed
from keras_stream.columns.labels.options import LabelOptions
from keras_stream.columns.labels.values import MOST_CLASSES, LabelValues
from keras_stream.columns.numbers import is_plain_integer
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.parts import NO_CLASS
from keras_stream.source import classes_of

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_AS_SEQUENCE = Fix("label_mode", '"sequence"', "to keep their order, with padding")


def decide_labels(
    values: LabelValues, options: LabelOptions, like: LabelKind | None = None
) -> LabelKind:
    """Say what these labels become, or raise an error that names the argument that decides.

    With `like`, the `options` must be those that it gives.
    """
    kind = dataclasses.replace(_Rule(values, options, like).decide(), separator=options.separator)
    return kind if like is None else conformed(kind, like, values)


class _Rule:
    """Decides the kind of one column."""

    def __init__(self, values: LabelValues, options: LabelOptions, like: LabelKind | None) -> None:
        self._values, self._like = values, like
        self._about = values.origin.about
        self._mode = str(options.mode)
        self._names = options.class_names
        self._is_float = is_float(values.dtype)
        if options.shares_names and self._is_float and not values.shape:
            self._names = None

    def decide(self) -> LabelKind:
        values = self._values
        if self._are_named_rows():
            self._names = self._names or values.declared_names
        elif values.texts or values.declared_names:
            return self._of_names()
        if not values.shape:
            return self._of_numbers()
        if None in values.shape:
            return self._of_varying_lists()
        return self._of_rows()

    def _are_named_rows(self) -> bool:
        """True for one-hot, binary or multi-hot floats, stored with the names of their classes."""
        values, names = self._values, self._values.declared_names
        if not (names and self._is_float) or self._names not in (None, names):
            return False
        return values.shape == (len(names),) or (values.shape == (1,) and len(names) == 2)

    # Names.

    def _of_names(self) -> LabelKind:
        values, mode = self._values, self._mode
        if mode == "float" and not values.texts:
            return self._amounts()
        if mode == "float" or (values.shape and mode == "binary"):
            expected = "numbers" if mode == "float" else "one class or a one-hot row"
            raise DataError(
                f"{self._about}: expected {expected}, but found lists of names.", AS_TAGS
            )
        if values.shape:
            mode = self._mode_of_named_lists()
        elif mode == "auto":
            mode = "int"
        table: Array | None
        if values.texts:
            names, table = self._numbered_texts(values.texts)
        else:
            names, table = self._numbered_declared(values.declared_names or [])
        check_class_count(names, mode)
        return LabelKind(mode, _INT32, names, by_name=bool(values.texts), table=table)

    def _numbered_texts(self, texts: list[str]) -> tuple[list[str], Array]:
        values, names = self._values, self._names
        if names is None:
            origin = values.origin_of_texts()
            check_no_gaps(texts, origin)
            if not values.shape:
                check_reads_as_names(texts, origin, self._mode)
            names = class_names_of(texts, origin)
        elif self._are_class_numbers(texts):
            numbers = np.array(list(map(int, texts)))
            self._check_range(numbers, names)
            return names, numbers.astype(np.int32)
        return names, self._numbers_of(texts, names)

    def _are_class_numbers(self, texts: list[str]) -> bool:
        """True for text such as "0" and "2" beside names such as "cat" and "dog"."""
        if not all(map(is_plain_integer, texts)):
            return False
        if self._like is not None:
            return not self._like.by_name
        return not set(texts) <= set(self._names or ())

    def _numbered_declared(self, declared: list[str]) -> tuple[list[str], Array | None]:
        if self._names is None or self._names == declared:
            return declared, None
        are_new = len(self._names) == len(declared) and set(self._names).isdisjoint(declared)
        if are_new and self._like is None:
            return self._names, None
        # The last entry is for the -1 that stands for no label within a list.
        return self._names, np.append(self._numbers_of(declared, self._names), np.int32(NO_CLASS))

    def _numbers_of(self, texts: Sequence[str], names: list[str]) -> Array:
        loose = {name_key(name): number for number, name in enumerate(names)}
        exact = {name: number for number, name in enumerate(names)}
        numbers = [exact.get(text, loose.get(name_key(text))) for text in texts]
        if unknown := sorted(text for text, at in zip(texts, numbers, strict=True) if at is None):
            raise DataError(
                f"{self._about} has {some_of(unknown)}, which `class_names` lacks. It has "
                f"{some_of(names, limit=20)}."
            )
        return np.array(numbers, np.int32)

    def _mode_of_named_lists(self) -> str:
        """Tags never repeat within a sample, and the labels of words or letters mostly do."""
        values = self._values
        if self._mode != "auto":
            return "sequence" if self._mode in ("int", "sequence") else "tags"
        if not values.texts:  # These are numbers, which the table only has names for.
            return "sequence"
        if values.container is set:
            return "tags"
        several, repeating = 0, []
        for block in values.blocks():
            rows = block.row_of_each_value()
            several += int((np.unique(rows, return_counts=True)[1] > 1).sum())
            pairs, counts = np.unique(
                rows * len(values.texts) + block.values.ravel(), return_counts=True
            )
            repeating += np.unique(pairs[counts > 1] // len(values.texts)).tolist()
            if 2 * len(repeating) > several > 1000:
                break
        if not repeating:
            return "tags"
        if 2 * len(repeating) > several:
            return "sequence"
        raise DataError(
            f"{self._about} has lists of names that may be tags, but a name comes twice in "
            f"{values.origin.where(repeating)}.",
            AS_TAGS,
            _AS_SEQUENCE,
        )

    # One number for each sample.

    def _of_numbers(self) -> LabelKind:
        values, mode = self._values, self._mode
        if mode == "float" or (mode == "auto" and self._is_float and not self._names):
            return self._amounts()
        if mode == "tags":
            return self._tags()
        if mode == "sequence":
            return LabelKind("sequence", self._type_of_numbers(), self._names)
        if mode == "auto" and not self._names and not values.known_without_reading():
            return LabelKind("int", values.dtype, has_own_names=True)
        mode = "int" if mode == "auto" else mode
        kind = self._named_by_numbers(mode) or self._class_numbers(mode)
        if kind.class_names:
            check_class_count(kind.class_names, mode)
        return kind

    def _amounts(self) -> LabelKind:
        values = self._values
        dtype = values.dtype if values.keeps_type and self._is_float else _FLOAT32
        if None in values.shape:
            return LabelKind("sequence", dtype, self._names)
        return LabelKind("float", dtype, self._names, row_shape=values.shape)

    def _named_by_numbers(self, mode: str) -> LabelKind | None:
        """The kind for numbers that are themselves names, such as 10 and 20, or 0.5 and 1.5."""
        found, names = self._values.distinct, self._names
        texts = names_of_numbers(found)
        are_whole = all(map(is_plain_integer, texts)) or found.dtype.kind == "b"
        if names is None:
            if are_whole and mode != "tags":
                return None
            if len(found) > MOST_CLASSES:
                raise DataError(
                    f"{self._about} has more than the limit of {MOST_CLASSES:,} classes.",
                    Fix("label_mode", '"float"', "if they are amounts"),
                )
            texts = [str(int(text == "True")) for text in texts] if found.dtype == bool else texts
            names = class_names_of(texts, self._values.origin)
        else:
            spellings = {number_spelt(name): name for name in reversed(names)}
            if found.dtype.kind == "b" and not {"True", "False"} <= spellings.keys():
                return None
            texts = [spellings.get(text, text) for text in texts]
            if are_whole and not self._goes_by_name(texts, names):
                return None
        table = self._numbers_of(texts, names)
        return LabelKind(mode, _INT32, names, by_name=True, table=table, keys=found)

    def _goes_by_name(self, texts: list[str], names: list[str]) -> bool:
        """Among a few labels, 1 may fit both as a name and as a number."""
        if self._like is None:
            return set(texts) <= set(names)
        return self._like.by_name and any(
            number_spelt(name) in ("True", "False") or is_plain_integer(name) for name in names
        )

    def _class_numbers(self, mode: str) -> LabelKind:
        found, names = self._values.distinct, self._names
        dtype = self._type_of_integers(found)
        if names is not None:
            self._check_range(found, names)
            return LabelKind(mode, dtype, names)
        if not found.size:
            return LabelKind(mode, dtype, has_own_names=True)
        low, count = int(found[0]), int(found[-1]) + 1
        if mode == "int" and (low or len(found) != count or count > MOST_CLASSES):
            # With gaps, a list of names would not be indexed by label.
            return LabelKind(mode, dtype, has_own_names=True)
        if low < 0 or count > MOST_CLASSES:
            raise DataError(
                f"`label_mode={mode!r}` needs labels from 0 to at most {MOST_CLASSES - 1:,}, but "
                f"{self._about} has labels from {low} to {count - 1}.",
                Fix("class_names", purpose="with each of them, to take them for names"),
            )
        if mode == "binary" and count > 2 == len(found):
            raise DataError(
                f'`label_mode="binary"` needs the labels 0 and 1, but {self._about} has {low} and '
                f"{count - 1}.",
                Fix("class_names", repr([str(low), str(count - 1)]), "to take them for names"),
            )
        count = max(count, 2) if mode == "binary" else count
        return LabelKind(mode, dtype, list(map(str, range(count))), has_own_names=mode == "int")

    def _type_of_integers(self, found: Array) -> np.dtype[Any]:
        if self._values.keeps_type and not self._is_float:
            return self._values.dtype
        return narrow_integers(found.astype(np.int64) if self._is_float else found).dtype

    def _check_range(self, found: Array, names: list[str]) -> None:
        if found.size and (found.min() < 0 or found.max() >= len(names)):
            raise DataError(
                f"{self._about}: the labels run from {int(found.min())} to {int(found.max())}, "
                f"but `class_names` has {counted(len(names), 'name')}, numbered from 0."
            )

    # Lists of numbers.

    def _tags(self) -> LabelKind:
        found = self._values.distinct
        if len(self._values.shape) > 1 or (self._is_float and (found != np.floor(found)).any()):
            raise DataError(
                f"{self._about}: expected names or integers as tags, but found "
                f"{self._values.dtype} numbers in lists {self._values.shape}."
            )
        return self._named_by_numbers("tags") or dataclasses.replace(
            self._class_numbers("tags"), dtype=_INT32
        )

    def _type_of_numbers(self) -> np.dtype[Any]:
        """The type of the numbers of a sequence."""
        values = self._values
        if values.keeps_type or (values.is_stored and values.shape):
            return values.dtype
        return _FLOAT32 if self._is_float else self._type_of_integers(values.distinct)

    def _sequence(self) -> LabelKind:
        values, names = self._values, self._names
        if names and not self._is_float and values.known_without_reading():
            self._check_range(values.distinct[values.distinct >= 0], names)
        return LabelKind("sequence", self._type_of_numbers(), names)

    def _of_varying_lists(self) -> LabelKind:
        values, mode = self._values, self._mode
        if mode == "float":
            return self._amounts()
        if mode == "binary":
            raise DataError(
                f"{self._about}: expected one class or a one-hot row, but found lists that differ "
                "in length.",
                AS_TAGS,
            )
        if mode in ("tags", "categorical") or values.container is set:
            return self._tags()
        are_rows = len(values.shape) > 1  # Such as boxes, which no tags could be.
        if mode != "auto" or self._is_float or values.container is np.ndarray or are_rows:
            return self._sequence()
        if self._are_all_named():
            return self._tags()
        raise DataError(
            f"{self._about} has lists of integers of different lengths, which may be tags or "
            "tokens.",
            AS_TAGS,
            _AS_SEQUENCE,
        )

    def _are_all_named(self) -> bool:
        return set(map(str, self._values.distinct.tolist())) <= set(self._names or ())

    def _of_rows(self) -> LabelKind:
        values, mode = self._values, self._mode
        if 0 in values.shape:
            raise DataError(f"{self._about}: expected labels, but found only empty lists.", AS_TAGS)
        if mode == "sequence":
            return self._sequence()
        if mode == "float":
            return self._rows()
        if len(values.shape) > 1 and values.is_stored and mode == "auto":
            return LabelKind("stored", values.dtype, self._names, row_shape=values.shape)
        is_hot = self._is_hot()
        if mode == "tags":
            follows_tags = self._like is not None and self._like.mode == "tags"
            is_row = is_hot and values.shape != (1,) and not follows_tags
            return self._rows() if is_row else self._tags()
        if mode == "int":
            return self._one_hot()
        if self._is_float or is_hot or mode == "binary":
            return self._rows()
        return self._of_rows_of_integers()

    def _is_hot(self) -> bool:
        """True for rows of 0 and 1. Of large stored arrays, the first rows tell."""
        for block in self._values.blocks():
            if not are_flags(block.values):
                return False
            if self._values.is_stored and self._mode == "auto":
                break
        return True

    def _of_rows_of_integers(self) -> LabelKind:
        values, names = self._values, self._names
        may_be_tags = names is not None and values.shape != (len(names),) and len(values.shape) == 1
        if self._mode == "categorical":
            if may_be_tags:
                return self._tags()
            raise DataError(
                f"{self._about} has rows of integers other than 0 and 1, so they are not one-hot.",
                Fix("label_mode", '"tags"', "if they are class numbers"),
                Fix("label_mode", '"float"', "to keep them as they are"),
            )
        if values.is_stored:
            return LabelKind("stored", values.dtype, names, row_shape=values.shape)
        if may_be_tags and self._are_all_named():
            return self._tags()
        found = values.distinct
        if not values.keeps_type and (found.astype(np.float32).astype(found.dtype) == found).all():
            return self._rows()
        return LabelKind("stored", self._type_of_integers(found), names, row_shape=values.shape)

    def _names_of_row(self) -> list[str] | None:
        values, names = self._values, self._names
        if names and len(values.shape) == 1 and values.shape[0] not in (1, len(names)):
            fixes = [] if values.column_names else [AS_TAGS]
            raise ArgumentError(
                f"`class_names` has {len(names)} names, but each row of labels has "
                f"{values.shape[0]} numbers. Give a name for each.",
                *fixes,
            )
        if names is None and values.column_names and self._is_hot():
            return values.column_names
        return names

    def _rows(self) -> LabelKind:
        return dataclasses.replace(self._amounts(), class_names=self._names_of_row())

    def _one_hot(self) -> LabelKind:
        if self._values.shape == (1,):
            return LabelKind("stored", self._type_of_numbers(), self._names, row_shape=(1,))
        if any(classes_of(block.values) is None for block in self._values.blocks()):
            raise DataError(
                f'`label_mode="int"` needs exactly one 1 in each row of {self._about}.',
                AS_TAGS,
                _AS_SEQUENCE,
            )
        return LabelKind("int", _INT32, self._names_of_row(), from_one_hot=True)
