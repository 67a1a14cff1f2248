"""Tokenizers as plain values, from which they can be made again with no Keras or transformers."""

from typing import Any, NamedTuple

from keras_stream._util.checks import check_choice
from keras_stream.errors import MissingExtraError
from keras_stream.media.tokens.tokenizers import _STANDARDS, Tokenizer, _Backend, _Vectorizer

_HUGGING_FACE, _VECTORIZATION = "tokenizers.Tokenizer", "keras.layers.TextVectorization"


def saved(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """All that it holds but its `limit`, or `None` if it runs code that is not a library's."""
    encode = tokenizer._encode
    if isinstance(encode, _Vectorizer):
        own = encode.settings()
        words = {number: word.decode() for word, number in own["words"].items()}
        return {
            "type": _VECTORIZATION,
            "standardize": next(name for name, way in _STANDARDS.items() if way == own["standard"]),
            "split": own["split"],
            "vocabulary": [words.get(number, "") for number in range(max(words) + 1)],
        }
    if not (isinstance(encode, _Backend) and hasattr(encode._tokenizer, "to_str")):
        return None
    return {
        "type": _HUGGING_FACE,
        "json": encode._tokenizer.to_str(),
        "encode_special_tokens": bool(encode._splits_special_tokens),
        "padding": {
            "direction": "left" if tokenizer.pads_left else "right",
            "pad_id": tokenizer.pad_id or 0,
            "pad_type_id": tokenizer.pad_segment,
            "length": tokenizer._least_length or None,
            "pad_to_multiple_of": tokenizer._length_multiple,
        },
    }


def code_of(tokenizer: Tokenizer) -> Any:
    """The user's own object, for a tokenizer that cannot be saved."""
    return getattr(tokenizer._encode, "_tokenizer", tokenizer._encode)


class _SavedLayer(NamedTuple):
    """Answers as the TextVectorization layer did."""

    values: dict[str, Any]

    def get_config(self) -> dict[str, Any]:
        return {**self.values, "ngrams": None, "output_mode": "int"}

    def get_vocabulary(self) -> list[str]:
        return list(self.values["vocabulary"])


def restored(values: dict[str, Any]) -> Any:
    """What `tokenizer=` takes, for what `saved` gave."""
    check_choice("type", values["type"], (_HUGGING_FACE, _VECTORIZATION))
    if values["type"] == _VECTORIZATION:
        return _Vectorizer(_SavedLayer(values))
    try:
        import tokenizers
    except ImportError:
        raise MissingExtraError(
            "This preprocessor has a Hugging Face tokenizer. Run `pip install tokenizers`."
        ) from None
    backend = tokenizers.Tokenizer.from_str(values["json"])
    backend.enable_padding(**values["padding"])
    backend.encode_special_tokens = values["encode_special_tokens"]
    return backend
