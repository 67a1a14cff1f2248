"""The one form in which every format hands over its columns, some rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Shape
from keras_stream.columns.listed.table import Name

NUMBERS, TEXT, BYTES, RECORDS = "numbers", "text", "bytes", "records"
IMAGE, AUDIO = "image", "audio"
CHUNK_BYTES = 32 << 20


class ColumnType(NamedTuple):
    """What a column holds."""

    kind: str
    dtype: str = ""
    shape: Shape = ()
    """Not empty for lists, which may differ in their first axis."""
    media: str = ""
    """What the table declares its bytes to be."""
    class_names: list[str] | None = None
    rate: int | None = None
    unit: str = ""
    """Such as "ms", for integers that are times."""
    fields: Sequence[str] = ()
    """Those of records, each of which is a column of its own after a dot."""
    date: str | None = None
    """For a part of dates, such as `date.month`, the format that they have settled. It is empty
    if they need none."""

    @classmethod
    def from_json(cls, items: list[Any]) -> "ColumnType":
        form = cls(*items)
        return form._replace(shape=tuple(form.shape), fields=tuple(form.fields))

    def __str__(self) -> str:
        one = self.media or self.dtype or self.kind
        return f"lists of {one} {self.shape}" if self.shape else one


class ColumnRequest(NamedTuple):
    """How a column is to be stored."""

    form: ColumnType | None = None
    """`None` while it is being found out."""
    cast: str | None = None
    default: Any = None
    is_coded: bool = False
    """Whether each distinct value gets a number."""
    na_values: tuple[str, ...] | None = None
    """The values that the user has declared to be nulls. For `None`, the table fills them in."""
    is_one_label: bool = False
    """True for a label that the user has not declared to be a list."""


ColumnRequests = Mapping[Name, ColumnRequest]


class Problem(NamedTuple):
    """What is wrong with one cell."""

    text: str
    """To follow the name of the column."""
    argument: str = ""
    """The one that gets past it."""
    value: Any = None
    """What the cell holds, if it could be read at all."""


@dataclass
class Cells:
    """One column of some rows."""

    form: ColumnType | None
    """`None` if all are null or empty lists, which tell no type."""
    values: Any
    """Numbers are one array, with lists end to end. Others are a list, with an item a row. Among
    bytes, text is the path of a file."""
    nulls: Array
    sizes: Array | None = None
    """The length of each list of numbers, or of the bytes at each of `places`."""
    places: Array | None = None
    """The address at which each row's bytes lie as they are, or -1."""
    gaps: Array | None = None
    """The nulls within lists of numbers."""
    problems: dict[int, Problem] = field(default_factory=dict)
    lines: Array | None = None
    """In a CSV file, the line on which each row starts."""
    zone: str | None = None
    """For numbers that are typed as dates, their time zone, or else empty text."""
    decimal: str = ""
    """For numbers that were text, the decimal mark, if any of them depends on it."""

    @classmethod
    def absent(cls, count: int) -> "Cells":
        return cls(None, [None] * count, np.ones(count, bool))

    def __len__(self) -> int:
        return len(self.nulls)


def misfit(value: object, expected: object) -> Problem:
    return Problem(f"holds {value!r:.80}, but other rows hold {expected}", "cast", value)
