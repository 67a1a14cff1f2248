"""Serves texts, and describes their tokenizers."""

import os
from typing import Any

from keras_stream._util.checks import check_integer
from keras_stream._util.trees import Tree
from keras_stream.media.tokens import saved
from keras_stream.media.tokens.tokens import PairTokens, TextOptions, Tokens, WordTokens
from keras_stream.parts import Part, X
from keras_stream.serving.file_format import Description, Unsavable
from keras_stream.serving.inputs import SingleInputs, content_of, wrong_kind
from keras_stream.source import ReadContext
from keras_stream.sources.text.source import TextSource, check_text
from keras_stream.storage.text import UTF8, check_encoding, decode_text

_TAKES: dict[str, type[Tokens]] = {"text": Tokens, "pair": PairTokens, "words": WordTokens}
_ADVICE = (
    "Pass a fast Hugging Face tokenizer or a TextVectorization layer itself, or use it unsaved."
)


def describe_tokens(tokens: Tokens) -> Description | Unsavable:
    tokenizer, options = tokens.as_given()
    if (values := saved.saved(tokenizer)) is None:
        return Unsavable(tokens, saved.code_of(tokenizer), "tokenizer", _ADVICE)
    takes = next(name for name, kind in _TAKES.items() if type(tokens) is kind)
    return {
        "takes": takes,
        "tokenizer": values,
        "sequence_length": options.sequence_length,
        "padding_mask": options.padding_mask,
        "buckets": options.has_buckets,
    }


def tokens_of(description: Description | Unsavable) -> Tokens:
    if isinstance(description, Unsavable):
        tokens: Tokens = description.value
        return tokens
    given = saved.restored(description["tokenizer"])
    length, has_mask = description["sequence_length"], description["padding_mask"]
    options = TextOptions(given, length, has_mask, description["buckets"])
    return _TAKES[description["takes"]](given, options)


class TextInputs(SingleInputs):
    """A string is the text itself. A `Path`, bytes or an open file is read as a text file."""

    kind = "text"

    @staticmethod
    def describe(source: TextSource) -> Description:
        tokens = source.tokens
        return {
            "tokens": tokens and describe_tokens(tokens),
            "pad_value": tokens and tokens.fill,
            "encoding": source.encoding,
            "max_length": source.max_length,
        }

    def __init__(self, description: Description) -> None:
        self._tokens, self.parts = None, {X: Part()}
        if description["tokens"] is not None:
            self._tokens = tokens_of(description["tokens"]).placed(X, "", description["pad_value"])
            self.parts = self._tokens.parts
        self._encoding = check_encoding(description["encoding"]) or UTF8
        self._max_length = description["max_length"]
        if self._max_length is not None:
            check_integer("max_length", self._max_length, 1)

    def read(self, request: Any, reading: ReadContext, name: str) -> Tree:
        if isinstance(request, str):
            text = encodable(request)
        elif isinstance(request, bytes | bytearray | os.PathLike) or hasattr(request, "read"):
            text = decode_text(content_of(request), None, self._encoding)
            check_text(text, None, self._encoding)
        else:
            raise wrong_kind(request, "a text, or the `Path` or bytes of a text file")
        text = text[: self._max_length]
        return self._tokens(text) if self._tokens else text


def encodable(text: str) -> str:
    """The text as a table stores it. JSON can hold half of a surrogate pair."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
