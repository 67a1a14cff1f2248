"""What `RowSource` needs of data that has columns: tables, WebDataset shards and records."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from keras_stream._util.trees import Array, Shape
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import ColumnRequests, ColumnType
from keras_stream.errors import KerasStreamError
from keras_stream.media.image.decoding import ImageInfo
from keras_stream.media.image.reader import ImageReader
from keras_stream.parts import Role
from keras_stream.source import Allocate, ReadContext
from keras_stream.storage.local import Storage

Result = TypeVar("Result")
Error = TypeVar("Error", bound=KerasStreamError)


@dataclasses.dataclass(slots=True)
class Ragged:
    """The lists of some rows, end to end. They differ only in length."""

    values: Array
    lengths: Array

    def rows(self) -> list[Array]:
        return np.split(self.values, self.lengths.cumsum()[:-1])

    def padded(self, fill: Any, allocate: Allocate, left: bool, least: int) -> Array:
        longest = int(self.lengths.max(initial=least))
        batch = allocate((len(self.lengths), longest, *self.values.shape[1:]), self.values.dtype)
        steps = np.arange(longest)[::-1] if left else np.arange(longest)
        batch[...] = fill
        batch[steps < self.lengths[:, None]] = self.values
        return batch


class StoredImages(NamedTuple):
    """What a format knows about a column of images without reading any."""

    headers: Sequence[ImageInfo] | None = None
    """Those of some of its files."""
    usual_options: Mapping[str, Any] = {}
    """Image options that hold unless the user gives others."""
    fixed_options: Mapping[str, Any] = {}
    size: Shape = (None, None)
    """The height and width that each image must have."""
    are_masks: bool = False
    reader: type[ImageReader] = ImageReader
    default: Array | None = None
    """The pixels of a cell without a file."""


class Declared(NamedTuple):
    """What a format or its user declares about a column, beyond its form."""

    keeps_type: bool = False
    """True if the user has named the dtype, so that labels keep it."""
    stays_bytes: bool = False
    """True if its cells are not to be decoded, whatever they look like."""
    pad_value: Any = None
    role: Role | None = None
    images: StoredImages = StoredImages()


class Rows(abc.ABC):
    """Some rows of a store. Reading a column raises `DataError` if one of them is bad."""

    indices: Array
    are_final = False
    """True if its arrays may go into a batch without a copy."""

    @functools.cached_property
    def shared(self) -> dict[object, Any]:
        """What one field has made of these rows, for other fields that need it too."""
        return {}

    @abc.abstractmethod
    def numbers(self, column: Name) -> Any:
        """One array, or for cells that differ in shape, a list of arrays."""

    @abc.abstractmethod
    def strings(self, column: Name) -> Any:
        """Like `numbers`, for text or bytes: arrays of Python objects."""

    def first(self, column: Name) -> Any:
        """The numbers of the first row."""
        return self.numbers(column)[0]

    def ragged(self, column: Name) -> Ragged | None:
        """Lists that differ in length, if they can be had without an array for each row."""
        return None

    def side_by_side(self, columns: Sequence[Name], dtype: np.dtype[Any]) -> Array | None:
        """Single numbers as rows, if they are stored next to each other."""
        return None

    @abc.abstractmethod
    def file(self, column: Name) -> bytes:
        """The bytes of the first row."""

    def link(self, column: Name) -> str | None:
        """The path that the first row has in place of the bytes of a file, if it does."""
        return None


class Store(abc.ABC):
    """Some columns, by row number. A copy goes to each worker."""

    name: str
    paths: list[str]
    storage: Storage
    forms: dict[Name, ColumnType]
    """A coded column has the form of its int32 codes."""
    codes: dict[Name, list[str]]
    """The text for each code. It is empty for a column that is not coded."""
    linked: Sequence[Name] = ()
    """The columns in which some cells are paths."""
    bad_counts: Mapping[Name, int] = {}
    """How many cells of each column are known to be bad."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def tell(self, tolerant: bool) -> None:
        """Give the warnings of opening, and unless `tolerant`, raise for a row known to be bad."""

    def declared(self, column: Name) -> Declared:
        return Declared()

    def distinct(self, column: Name) -> Array | None:
        """The different integers of a column, sorted, if they are known without reading it."""
        return None

    def bounds(self, column: Name) -> Array | None:
        """Likewise, the lowest and the highest of them."""
        return None

    @abc.abstractmethod
    def are_bad(self, indices: Array) -> Array:
        """True for each row that is known to be bad without reading it."""

    @abc.abstractmethod
    def check(self, indices: Array) -> None:
        """Raise what is wrong with the first of these rows that is known to be bad."""

    @abc.abstractmethod
    def pick(self, indices: Array) -> Rows: ...

    def row(self, index: int) -> Rows:
        """One row. It raises if that is known to be bad."""
        indices = np.array([index])
        self.check(indices)
        return self.pick(indices)

    def pick_good(self, indices: Array, columns: Sequence[Name]) -> Rows:
        """Those of these rows in which the `columns` can be read. There may be none."""
        return self.pick(indices[~self.are_bad(indices)])

    def pick_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Rows | None:
        """Rows whose every column will be read, or `None` if each must be read by itself."""
        return None if self.are_bad(indices).any() else self.pick(indices)

    def read_spans(self, read: Callable[["Store", range], Result]) -> list[Result]:
        """Call `read` on runs of rows that cover the store. It may be sent to other processes."""
        return [read(self, range(len(self)))]

    @abc.abstractmethod
    def expect(self, indices: Array, files: Sequence[Name]) -> None:
        """Start fetching these rows, which will be read soon, with these columns of files."""

    def cell_error(self, index: int, column: Name, error: Error) -> Error:
        """The error, as one about this cell."""
        return error.within(f"column {column!r}: ")

    @abc.abstractmethod
    def file_of(self, indices: Any) -> Any:
        """The number in `paths` of the file of each row."""

    @abc.abstractmethod
    def place(self, index: int) -> str:
        """What messages call a row."""

    @abc.abstractmethod
    def key(self, index: int) -> str: ...

    @abc.abstractmethod
    def identities(self, indices: Array) -> Array: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class Columns(abc.ABC):
    """Data that has been opened, of which any columns can be put into a store."""

    name: str
    is_columnar = True
    """False if reading one column costs as much as reading all the data."""
    has_na_values: bool | None = None
    """Whether the user has said which texts are nulls; `None` if no argument can say that."""

    @abc.abstractmethod
    def inputs_beside(self, taken: Sequence[Name]) -> list[Name]:
        """The columns of `x` where the user names none. Raises if none is left."""

    @abc.abstractmethod
    def forms(self, hints: ColumnRequests, for_all: Mapping[Name, Any]) -> dict[Name, ColumnType]:
        """What each column holds. `for_all` has the defaults that were not given by name."""

    def check(self, wants: ColumnRequests) -> None:  # noqa: B027
        """Raise if a column without a default is absent, where `store` would not say so."""

    @abc.abstractmethod
    def has_values(self, columns: Sequence[Name]) -> bool:
        """True if any row has something in one of these columns. A class of -1 is nothing."""

    @abc.abstractmethod
    def store(self, wants: ColumnRequests, targets: Collection[Name] = ()) -> Store:
        """Each of `wants` has its form. The `targets` are the labels and weights among them."""
