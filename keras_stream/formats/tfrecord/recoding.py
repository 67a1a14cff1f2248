"""What is done to the decoded values of a feature before a field sees them."""

from collections.abc import Callable, Sequence

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array
from keras_stream.errors import DataError, Fix
from keras_stream.parts import NO_CLASS

Recode = Callable[[Array], Array]
"""Gives an array of the same shape, or raises `DataError`."""


def as_texts(values: Array) -> Array:
    """Numbers or bytes as text. A whole number has no decimal point."""
    if values.dtype.hasobject:
        try:
            texts = [content.decode() for content in values.flat]
        except UnicodeDecodeError as error:
            raise DataError(f"it is no UTF-8 text ({error})") from None
    elif values.dtype.kind in "biu":
        texts = list(map(str, values.ravel().tolist()))
    else:
        texts = [str(number).removesuffix(".0") for number in values.flat]
    return np.array(texts, object).reshape(values.shape)


class TextCodes:
    """Gives each text its place in a list."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._codes = {text: code for code, text in enumerate(texts)}

    def __call__(self, texts: Array) -> Array:
        try:
            codes = np.fromiter(map(self._codes.__getitem__, texts.flat), np.int32, texts.size)
        except KeyError as error:
            raise DataError(
                f"it has {error}, but was unreadable when the shards were opened"
            ) from None
        return codes.reshape(texts.shape)


class CheckedClasses:
    """Refuses a single label that is none of the classes that the shards name."""

    def __init__(self, name: str, class_count: int, default: int | None) -> None:
        self._name, self._count, self._default = name, class_count, default

    def __call__(self, labels: Array) -> Array:
        if (strays := labels[(labels < NO_CLASS) | (labels >= self._count)]).size:
            raise DataError(f"it is {strays[0]}, which is none of its {self._count:,} classes")
        unlabelled = labels == NO_CLASS
        if self._default is None and unlabelled.any():
            raise DataError("it is -1, which stands for no label", filling_in(self._name))
        return np.where(unlabelled, np.array(self._default or 0, labels.dtype), labels)


class CheckedAmounts:
    """Takes NaN for a null in a single number, as tables do."""

    def __init__(self, name: str, default: float | None) -> None:
        self._name, self._default = name, default

    def __call__(self, amounts: Array) -> Array:
        nulls = np.isnan(amounts)
        if not np.count_nonzero(nulls):
            return amounts
        if self._default is None:
            raise DataError("it is NaN, which stands for a null", filling_in(self._name))
        return np.where(nulls, np.array(self._default, amounts.dtype), amounts)


def filling_in(name: str) -> Fix:
    return Fix("default", f"{{{name!r}: ...}}", "to fill it in", name)


class FeatureRenumbering:
    """Gives the classes of an input the numbers that they have in other shards."""

    def __init__(self, about: str, own: list[str], first: list[str]) -> None:
        numbers = {name: number for number, name in enumerate(first)}
        if new := [name for name in own if name not in numbers]:
            raise DataError(
                f"{about} has the classes {some_of(new)}, which the original sequence lacks. It "
                f"has {some_of(first, limit=20)}."
            )
        self._numbers = np.array([numbers[name] for name in own])

    def __call__(self, stored: Array) -> Array:
        if (stored >= len(self._numbers)).any():
            raise DataError(f"{stored.max()} is none of its classes")
        renumbered = self._numbers[np.maximum(stored, 0).astype(np.int64)]
        return convert(np.where(stored < 0, stored, renumbered), stored.dtype)
