"""What the label rule decides about a column, and how other data is held to that."""

import dataclasses
from typing import Any

import numpy as np

from keras_stream._util.dtypes import convert, is_float
from keras_stream._util.trees import Array, Shape
from keras_stream.columns.labels.held import Labels
from keras_stream.columns.labels.options import LabelOptions
from keras_stream.columns.labels.values import LabelValues
from keras_stream.errors import DataError

_INT32 = np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class LabelKind:
    """What a column of labels turned out to be. Other data is read as the same kind."""

    mode: str
    """A `label_mode` other than "auto", or "stored" for arrays that stay as they are."""
    dtype: np.dtype[Any] = _INT32
    class_names: list[str] | None = None
    by_name: bool = False
    """True if the labels are the names of their classes, and not the numbers."""
    row_shape: Shape = ()
    """The shape of a label that is neither a class nor a list of varying length."""
    from_one_hot: bool = False
    has_own_names: bool = False
    """True if the names only count the integers that were found, so that others may follow."""
    table: Array | None = None
    """The class number for each stored number, or for each of `keys`."""
    keys: Array | None = None
    separator: str | None = None
    """What the data has between the tags of a sample."""

    @classmethod
    def of_folder(cls, labels: Labels, by_name: bool) -> "LabelKind":
        """The kind of the labels that are subfolders, or a list of numbers beside a folder."""
        if is_float(labels.values.dtype):
            return cls("float", labels.values.dtype)
        has_own_names = labels.mode == "int" and not by_name
        return cls(labels.mode, _INT32, labels.class_names, by_name, has_own_names=has_own_names)

    def options(self, separator: str | None) -> LabelOptions:
        """The options that read other labels as this kind."""
        if self.mode == "stored" or (self.mode == "int" and self.has_own_names):
            return LabelOptions()
        return LabelOptions(self.mode, self.class_names, separator)

    def numbers(self, stored: Array) -> Array:
        """The class numbers or the amounts that these stored numbers stand for."""
        if self.from_one_hot:
            return np.asarray(stored.argmax(axis=-1), np.int32)
        if self.table is None:
            return convert(stored, self.dtype, may_round=True)
        return self.table[stored if self.keys is None else self.keys[:-1].searchsorted(stored)]


def conformed(kind: LabelKind, like: LabelKind, values: LabelValues) -> LabelKind:
    """The `kind` of these `values`, with the dtype and names of `like`. Raises if it is another."""
    are_amounts = like.has_own_names and not kind.by_name  # Whole or not, as they come.
    is_same_mode = kind.mode == like.mode or (are_amounts and kind.mode == "float")
    if like.mode == "stored" and values.shape and not values.texts:
        return dataclasses.replace(like, dtype=np.result_type(like.dtype, values.dtype))
    if (
        not is_same_mode
        or kind.row_shape != like.row_shape
        or (like.has_own_names and kind.by_name)
    ):
        expected = "integer" if like.has_own_names else repr(like.mode)
        shape = f" of shape {like.row_shape}" if like.row_shape else ""
        found = f"text such as {values.texts[0]!r}" if values.texts else f"{values.dtype} numbers"
        raise DataError(
            f"{values.origin.about}: expected {expected} labels{shape}, as the original sequence "
            f"has, but found {found}" + (f" in lists {values.shape}." if values.shape else ".")
        )
    if kind.mode != like.mode:
        return kind
    dtype = like.dtype if is_float(like.dtype) else np.promote_types(like.dtype, kind.dtype)
    names = like.class_names
    if names and like.has_own_names and values.known_without_reading():
        is_beyond = ((values.distinct < 0) | (values.distinct >= len(names))).any()
        names = kind.class_names if is_beyond else names
    return dataclasses.replace(kind, dtype=dtype, class_names=names)
