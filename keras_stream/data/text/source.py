"""One text file per sample."""

import codecs
import contextlib
from typing import Any

import numpy as np

from keras_stream._util.checks import check_integer
from keras_stream._util.contents import is_pointer, stand_in
from keras_stream._util.trees import Array, Tree
from keras_stream.data.files import FileSource
from keras_stream.data.labels import Labels
from keras_stream.data.text.tokens import Tokens
from keras_stream.errors import BAD_FILE, ArgumentError, DataError, Fix
from keras_stream.source import Allocate, LoadsBatches, Part, Reading, Surveyed, X
from keras_stream.storage.listing import FileKind
from keras_stream.storage.paths import PathTable

TEXT_FILES = FileKind(
    "text file", (".txt",), unsupported=(".text", ".doc", ".docx", ".pdf", ".rtf")
)


def check_encoding(encoding: Any) -> str:
    """UTF-8 may start with a mark, which is no part of the text."""
    try:
        "".encode(encoding)
        name = codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ArgumentError(
            f'`encoding` must be a name such as "cp1251". Received: {encoding!r}.'
        ) from None
    return "utf-8-sig" if name == "utf-8" else name


def not_text(encoding: str, cause: object) -> DataError:
    problem = f"it is not {encoding.removesuffix('-sig')} text ({cause})."
    return DataError(problem, Fix("encoding", purpose="with the one that it has"))


def checked(text: str, encoding: str) -> str:
    if "\0" in text:
        raise not_text(encoding, "it has zero bytes, as UTF-16 and binary files do")
    if is_pointer(text):
        raise DataError(f"it is {stand_in(text[:256].encode())}.")
    return text


class TextSource(FileSource, LoadsBatches, Surveyed):
    """Gives each file's text, or its tokens."""

    def __init__(
        self,
        paths: PathTable,
        labels: Labels | None = None,
        tokens: Tokens | None = None,
        encoding: str = "utf-8",
        max_length: int | None = None,
    ) -> None:
        super().__init__(paths, labels)
        self._tokens, self._encoding = tokens, check_encoding(encoding)
        self._most = None if max_length is None else check_integer("max_length", max_length, 1)
        self.parts.update(tokens.parts if tokens else {X: Part()})
        if tokens:
            self.stays_here, self.fixed_shapes = tokens.stays_here, bool(tokens.length)
            self.surveys = set() if tokens.length else {"lengths"}

    def _decoding(self) -> tuple[object, object]:
        chosen, code = self._tokens.decoding() if self._tokens else (None, None)
        return (chosen, self._encoding, self._most), code

    def _text(self, path: str) -> str:
        try:
            text = self.paths.access(self.paths.storage.read, path).decode(self._encoding)
        except UnicodeError as error:
            raise not_text(self._encoding, error) from None
        return checked(text, self._encoding)[: self._most]

    def load(self, index: int, reading: Reading) -> Tree:
        text = self._text(self.paths[index])
        return self._tokens(text) if self._tokens else text

    def load_batch(self, indices: Array, allocate: Allocate, reading: Reading) -> Tree:
        texts = map(self._text, self.paths.spelled(indices))
        return self._tokens.stacked(texts, allocate) if self._tokens else np.fromiter(texts, object)

    def survey(self, indices: Array, what: str) -> Array:
        assert self._tokens is not None
        lengths: Array = np.ma.masked_all(len(indices), np.int64)
        self.paths.expect(indices)
        for row, path in enumerate(self.paths.spelled(indices)):
            with contextlib.suppress(*BAD_FILE):
                lengths[row] = self._tokens.count(self._text(path))
        return lengths
