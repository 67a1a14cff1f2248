"""One text file per sample."""

import contextlib

import numpy as np

from keras_stream._util.checks import check_integer
from keras_stream._util.contents import is_pointer, stand_in
from keras_stream._util.trees import Array, Tree
from keras_stream.columns.labels.held import Labels
from keras_stream.errors import BAD_FILE, DataError
from keras_stream.loads import LoadsBatches
from keras_stream.media.tokens.tokens import Tokens
from keras_stream.parts import Part, X
from keras_stream.source import Allocate, ReadContext
from keras_stream.sources.files.source import FileSource
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable
from keras_stream.storage.text import UTF8, check_encoding, decode_text, not_text

TEXT_FILES = FileKind(
    "text file",
    (".txt",),
    (".doc", ".docx", ".pdf", ".rtf", ".md", ".rst", ".html", ".htm", ".odt", ".epub", ".eml"),
    rare=(".text",),
)


def check_text(text: str, name: str | None, codec: str) -> None:
    """Refuse what could be decoded, but is not the file's text."""
    if "\0" in text:
        raise not_text(name, codec, "it has zero bytes, as UTF-16 and binary files do")
    if is_pointer(text):
        subject = "it" if name is None else repr(name)
        raise DataError(f"{subject} is {stand_in(text[:256].encode())}.")


class TextSource(FileSource, LoadsBatches):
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
        if max_length is not None:
            max_length = check_integer("max_length", max_length, 1)
        self.tokens, self.max_length = tokens, max_length
        self.encoding = check_encoding(encoding) or UTF8
        self.parts.update(tokens.parts if tokens else {X: Part()})
        if tokens:
            self.needs_threads, self.fixed_shapes = tokens.needs_threads, bool(tokens.length)
            self.surveys = set() if tokens.length else {"lengths"}

    def _decoding(self) -> tuple[object, object]:
        chosen, code = self.tokens.decoding() if self.tokens else (None, None)
        return (chosen, self.encoding, self.max_length), code

    def _text(self, path: str) -> str:
        content = self.paths.access(self.paths.storage.read, path)
        text = decode_text(content, None, self.encoding)
        check_text(text, None, self.encoding)
        return text[: self.max_length]

    def load(self, index: int, reading: ReadContext) -> Tree:
        text = self._text(self.paths[index])
        return self.tokens(text) if self.tokens else text

    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> Tree:
        texts = map(self._text, self.paths.spelled(indices))
        return self.tokens.stacked(texts, allocate) if self.tokens else np.fromiter(texts, object)

    def survey(self, indices: Array, what: str) -> Array:
        assert self.tokens is not None
        lengths: Array = np.ma.masked_all(len(indices), np.int64)
        self.paths.expect(indices)
        for row, path in enumerate(self.paths.spelled(indices)):
            with contextlib.suppress(*BAD_FILE):
                lengths[row] = self.tokens.count(self._text(path))
        return lengths
