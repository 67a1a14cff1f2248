"""Labels of file-based sources, and the shapes that Keras's loaders give them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, counted, some_of
from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array, TreePath, pad_and_stack
from keras_stream.errors import ArgumentError
from keras_stream.parts import Part, Role
from keras_stream.source import classes_of

LABEL_MODES = ("int", "categorical", "binary", None)


def narrow_integers(values: Array) -> Array:
    """Use int32, as Keras's loaders do, where that changes no value."""
    narrow = values.astype(np.int32)
    return narrow if np.array_equal(narrow, values) else values


def check_class_count(class_names: Sequence[str], mode: str) -> None:
    if mode == "binary" and len(class_names) != 2:
        raise ArgumentError(
            f'`label_mode="binary"` needs exactly 2 classes. Found {len(class_names)}: '
            f"{some_of(class_names)}."
        )


def encode_classes(numbers: Array, class_names: Sequence[str] | None, mode: str) -> Array:
    """Class numbers in the shape that Keras's loaders give them in this `label_mode`."""
    if mode == "binary":
        return np.asarray(numbers, np.float32)[..., None]
    if mode == "categorical":
        hot: Array = np.asarray(numbers)[..., None] == np.arange(len(class_names or ()))
        return hot.astype(np.float32)
    return numbers


def multi_hot(tags: Sequence[Array] | Array, class_count: int) -> Array:
    """A row of 0 and 1 for the class numbers of each sample. A -1 among them is no class."""
    hot = np.zeros((len(tags), class_count + 1), np.float32)
    for row, numbers in zip(hot, tags, strict=True):
        row[numbers] = 1
    return np.ascontiguousarray(hot[:, :-1])


@dataclass
class Labels:
    """One label per sample. Class labels are stored as numbers and encoded when read."""

    values: Array
    class_names: list[str] | None = None
    mode: str = "int"
    unread = np.zeros(0, np.int64)
    """The samples that had no file and no usable label. Each holds another sample's."""
    columns: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of the columns that make each row, if they have any."""

    @classmethod
    def of_classes(cls, numbers: Array, class_names: list[str], mode: str) -> "Labels":
        check_choice("label_mode", mode, LABEL_MODES)
        check_class_count(class_names, mode)
        if mode != "int" and not 0 <= numbers.min() <= numbers.max() < len(class_names):
            raise ArgumentError(
                f"`label_mode={mode!r}` needs labels from 0 to {len(class_names) - 1}, one for "
                f"each class. Found labels from {numbers.min()} to {numbers.max()}. Renumber "
                "them, or use a list sequence with a name in `class_names` for every number."
            )
        return cls(numbers, class_names, mode)

    @classmethod
    def from_integers(cls, labels: Sequence[Any] | Array, count: int, mode: str) -> "Labels":
        values = np.asarray(labels)
        if values.ndim != 1 or len(values) != count:
            raise ArgumentError(
                f"`labels` needs one label for each of the {counted(count, 'file')}, in the order "
                f"of their sorted paths. Received labels of shape {values.shape}."
            )
        if values.dtype.kind not in "biu":
            if values.dtype.kind == "f" and mode == "int":
                return cls(values.astype(np.float32))
            raise ArgumentError(f"`labels` must be integers. Found {some_of(values[:3].tolist())}.")
        values = narrow_integers(values)
        found = np.unique(values)
        if mode == "int" and not np.array_equal(found, np.arange(len(found))):
            return NumbersWithGaps(values)
        return cls.of_classes(values, [str(value) for value in found], mode)

    @property
    def classes(self) -> Array | None:
        return classes_of(self.values)

    def strata(self) -> Array | None:
        """The classes that these labels would be in another `label_mode`."""
        values = self.values
        if values.ndim == 1 and values.dtype.kind == "f" and (values == np.floor(values)).all():
            return values
        return self.classes

    def signature(self) -> Signature:
        return {
            "kind": "one",
            "values": self.values,
            "class_names": self.class_names,
            "mode": self.mode,
            "unread": self.unread,
        }

    @property
    def part(self) -> Part:
        if self.values.ndim > 2:  # More axes than a row may be a picture.
            return Part()
        if not self.class_names:
            return Part(Role.NUMBERS, columns=self.columns)
        return Part(Role.CLASS, columns=self.columns, is_multi_label=self.values.ndim == 2)

    def parts_at(self, path: TreePath) -> dict[TreePath, Part]:
        return {path: self.part}

    @property
    def needs_threads(self) -> bool:
        return False

    def listed(self) -> Array:
        return self.values

    def encode(self, index: int | Array) -> Array:
        return encode_classes(self.values[index], self.class_names, self.mode)


class NumbersWithGaps(Labels):
    """The integers given for a folder's files, where no list of names would be indexed by them."""

    def signature(self) -> Signature:
        names = [str(value) for value in np.unique(self.values)]
        return {**super().signature(), VERSION_1: {"class_names": names}}


@dataclass
class Tags(Labels):
    """Several classes per sample. `values` has all class numbers end to end, cut at `starts`."""

    starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    separator: str | None = None

    @property
    def classes(self) -> None:
        return None

    @property
    def part(self) -> Part:
        return super().part._replace(is_multi_label=True, separator=self.separator)

    def strata(self) -> Array | None:
        return self.values if (np.diff(self.starts) == 1).all() else None

    def signature(self) -> Signature:
        return {**super().signature(), "kind": "tags", "starts": self.starts}

    def listed(self) -> Array:
        return self.encode(np.arange(len(self.starts) - 1))

    def encode(self, index: int | Array) -> Array:
        tags = [self.values[self.starts[row] : self.starts[row + 1]] for row in np.ravel(index)]
        hot = multi_hot(tags, len(self.class_names or ()))
        return hot.reshape(*np.shape(index), -1)


@dataclass
class Sequences(Labels):
    """Numbers of varying length. `values` has all of them end to end, cut at `starts`."""

    starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    fill: Any = -1

    @classmethod
    def padded_with(
        cls, pad_option: Any, values: Array, starts: Array, names: list[str] | None, path: TreePath
    ) -> "Sequences":
        return cls(values, names, starts=starts, fill=Part().fill([pad_option], path, values.dtype))

    @property
    def classes(self) -> None:
        return None

    def strata(self) -> Array | None:
        is_single = self.values.ndim == 1 and (np.diff(self.starts) == 1).all()
        return Labels(self.values).strata() if is_single else None

    def signature(self) -> Signature:
        return {
            **super().signature(),
            "kind": "sequences",
            "starts": self.starts,
            "fill": self.fill,
        }

    def listed(self) -> Array:
        return self.encode(np.arange(len(self.starts) - 1))

    def encode(self, index: int | Array) -> Array:
        rows = [self.values[self.starts[at] : self.starts[at + 1]] for at in np.ravel(index)]
        if not np.ndim(index):
            return rows[0]
        return pad_and_stack(rows, (max(1, *map(len, rows)), *self.values.shape[1:]), self.fill)

    @property
    def part(self) -> Part:
        return Part(Role.TOKENS, varying=(0,), pads=True)


@dataclass
class Outputs:
    """The labels of several outputs, which make y a dict."""

    by_name: dict[str, Labels]

    def __post_init__(self) -> None:
        unread = [labels.unread for labels in self.by_name.values()]
        self.unread: Array = np.unique(np.concatenate(unread))

    @property
    def class_names(self) -> dict[str, list[str]] | None:
        outputs = self.by_name.items()
        return {name: labels.class_names for name, labels in outputs if labels.class_names} or None

    @property
    def classes(self) -> Array | None:
        """Those of the one output that has any."""
        found = [labels.classes for labels in self.by_name.values() if labels.class_names]
        return found[0] if len(found) == 1 else None

    def strata(self) -> Array | None:
        return self.classes

    def signature(self) -> Signature:
        outputs = {name: labels.signature() for name, labels in self.by_name.items()}
        return {"kind": "outputs", "outputs": outputs, "unread": self.unread}

    def parts_at(self, path: TreePath) -> dict[TreePath, Part]:
        each = (labels.parts_at((*path, name)) for name, labels in self.by_name.items())
        return {own: part for parts in each for own, part in parts.items()}

    @property
    def needs_threads(self) -> bool:
        return any(labels.needs_threads for labels in self.by_name.values())

    def listed(self) -> dict[str, Array]:
        return {name: labels.listed() for name, labels in self.by_name.items()}

    def encode(self, index: int | Array) -> dict[str, Array]:
        return {name: labels.encode(index) for name, labels in self.by_name.items()}
