"""The hook by which a kind of data is served, and what all kinds share."""

import abc
import contextlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths
from keras_stream.errors import DataError, KerasStreamError, MissingFileError, blames_sample
from keras_stream.parts import Part
from keras_stream.serving.access import allowed_path
from keras_stream.serving.file_format import Description
from keras_stream.source import ReadContext, Sample, Source
from keras_stream.storage.choice import storage_for


class Inputs(abc.ABC):
    """Reads requests as one kind of source reads its samples. `kinds.py` lists them all.

    It is built from the description alone, whether or not that has been in a file, and several
    threads may use it at once.
    """

    kind: ClassVar[str]
    """Its name in the file."""
    parts: Mapping[TreePath, Part]
    """What is known of each part of `x`."""

    @staticmethod
    @abc.abstractmethod
    def describe(source: Any) -> Description:
        """All that decides the source's `x`, and none of its paths or rows."""

    @abc.abstractmethod
    def __init__(self, description: Description) -> None: ...

    @abc.abstractmethod
    def source_for(self, requests: Sequence[Any], notices: dict[str, str]) -> Source:
        """A source without labels, whose samples are the requests."""

    def unscaled(self, outputs: Tree, requests: Sequence[Any]) -> Tree:
        """A model's outputs for these requests, in the units of the data."""
        return outputs


class SingleInputs(Inputs):
    """Reads each request by itself."""

    pads = False

    @abc.abstractmethod
    def read(self, request: Any, reading: ReadContext, name: str) -> Tree:
        """The `x` of one request."""

    def source_for(self, requests: Sequence[Any], notices: dict[str, str]) -> Source:
        reading, values = ReadContext(notices=notices), []
        for number, request in enumerate(requests):
            with naming(name := name_of(request, number)):
                values.append(self.read(request, reading, name))
        return ReadInputs(values, self.parts, self.pads)


class ReadInputs(Source):
    """Inputs that have been read, and wait for their steps."""

    surveys = frozenset({"lengths"})

    def __init__(self, values: list[Tree], parts: Mapping[TreePath, Part], pads: bool) -> None:
        self._values, self.parts, self.pads = values, parts, pads

    def __len__(self) -> int:
        return len(self._values)

    def load(self, index: int, reading: ReadContext) -> Tree:
        return self._values[index]

    def key(self, index: int) -> str:
        return name_of(None, index)

    def survey(self, indices: Array, what: str) -> Array:
        return np.array([self._length((self._values[at], None, None)) for at in indices.tolist()])

    def _length(self, sample: Sample) -> int:
        arrays = {path: leaf for path, leaf in leaves_with_paths(sample) if np.ndim(leaf)}
        varying = (path for path in arrays if self.parts.get(path, Part()).varying)
        return len(arrays[next(varying, next(iter(arrays)))])


def name_of(request: Any, number: int) -> str:
    return os.fspath(request) if isinstance(request, os.PathLike) else f"input {number}"


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise as_error_of(name, error) from None


def as_error_of(name: str, error: BaseException) -> BaseException:
    """The error as one about a request, if the request may be its cause."""
    if isinstance(error, KerasStreamError):
        return error.within(f"Could not read {name}: ")
    if blames_sample(error):
        return DataError(f"Could not read {name}: {type(error).__name__}: {error}")
    return error


def is_file_cell(value: Any) -> bool:
    """True for the dict in which a table of Hugging Face holds a file."""
    return isinstance(value, Mapping) and bool(value) and value.keys() <= {"bytes", "path"}


def content_of(file: Any) -> bytes:
    """The bytes of a path, of a file that is open, or of what Hugging Face's tables hold."""
    if is_file_cell(file):
        file = file.get("bytes") or file.get("path")
    if isinstance(file, str | os.PathLike):
        path = allowed_path(file)
        with contextlib.closing(storage_for(path)) as storage:
            if not storage.is_remote and not storage.is_file(path):
                raise MissingFileError(f"{path!r:.200} is no file.")
            return storage.read(path)
    if hasattr(file, "read") and not isinstance(file, io.TextIOBase):
        file = file.read()
    if not isinstance(file, bytes | bytearray | memoryview):
        raise wrong_kind(file, "a path, bytes, or a file that is open in binary mode")
    return bytes(file)


def wrong_kind(request: Any, expected: str) -> DataError:
    are_several = isinstance(request, list) or hasattr(request, "columns")
    advice = " For several inputs, call `batch`." if are_several else ""
    return DataError(f"expected {expected}, but found a {type(request).__name__}.{advice}")
