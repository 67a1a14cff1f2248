"""Whatever a user passes as `tokenizer`, as one function from text to ids."""

import array
import copy
import functools
import importlib
import itertools
import string
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, ArgumentTypeError

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_STANDARDS = {
    None: (None, b""),
    "lower": (_LOWER, b""),
    "strip_punctuation": (None, string.punctuation.encode()),
    "lower_and_strip_punctuation": (_LOWER, string.punctuation.encode()),
}
_INT32 = np.dtype(np.int32)


def _kinds(value: object) -> set[str]:
    """Its classes, each with its library, so that none of those need be imported."""
    return {f"{it.__module__.partition('.')[0]}.{it.__name__}" for it in type(value).__mro__}


class Tokenizer:
    """Gives at most `limit` ids. A Hugging Face tokenizer keeps its closing tokens at a cut."""

    def __init__(self, given: Any, limit: int | None = None) -> None:
        kinds = _kinds(given)
        self.pad_id: int | None = getattr(given, "pad_token_id", None)
        self.end_id: int | None = getattr(given, "eos_token_id", None)
        self.stays_here = False
        self.limit = limit
        self._encode: Callable[[str], Any] = given
        if "keras.TextVectorization" in kinds:
            self._encode = _Vectorizer(given)
            self.limit = limit or given.get_config()["output_sequence_length"]
        elif "transformers.PreTrainedTokenizerBase" in kinds:
            if backend := getattr(given, "backend_tokenizer", None):  # It loads no framework.
                self._encode = _Backend(backend, limit)
            else:
                self._encode = functools.partial(given, truncation=bool(limit), max_length=limit)
        elif kinds & {"tokenizers.Tokenizer", "tokenizers.CompiledTokenizer"}:
            self._encode, padding = _Backend(given, limit), getattr(given, "padding", None)
            is_dict = isinstance(padding, Mapping)
            self.pad_id = padding["pad_id"] if is_dict else getattr(padding, "pad_id", None)  # type: ignore[index]
        elif callable(given) and not isinstance(given, type):
            self.stays_here = "keras.Layer" in kinds
        else:
            raise ArgumentTypeError(
                "`tokenizer` must be a function from a string to ids, a Hugging Face tokenizer or "
                f"a TextVectorization layer. Received: tokenizer={given!r:.200}."
            )

    def __call__(self, text: str) -> Array:
        result = self._encode(text)
        if isinstance(result, Mapping) and "input_ids" in result:
            result = result["input_ids"]
        ids = getattr(result, "ids", result)
        try:
            if type(ids) is list:  # This takes only integers that fit, and is the quickest.
                return np.frombuffer(array.array("i", ids[: self.limit]), _INT32)
            values = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids)
            if values.ndim == 1 and (values.dtype.kind in "iu" or not values.size):
                return convert(values[: self.limit], _INT32)
        except (ValueError, TypeError, OverflowError):
            pass
        raise ArgumentError(
            f"`tokenizer` must return a flat list of integers that fit int32. For {text[:60]!r} "
            f"it returned {result!r:.200}."
        )


class _Backend:
    """A copy of a tokenizer of the tokenizers library, which pads nothing and cuts as we ask."""

    def __init__(self, tokenizer: Any, limit: int | None) -> None:
        self._options: dict[str, Any] = {}
        if hasattr(tokenizer, "no_padding"):  # Before version 1.
            self._tokenizer = copy.deepcopy(tokenizer)
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(limit) if limit else self._tokenizer.no_truncation()
        else:
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            cut = limit and importlib.import_module("tokenizers").Truncation(limit)
            self._options = {"padding": None, "truncation": cut}

    def __call__(self, text: str) -> Any:
        return self._tokenizer.encode(text, **self._options)


class _Vectorizer:
    """What a TextVectorization layer does, without TensorFlow, which workers do not load."""

    def __init__(self, layer: Any) -> None:
        config, words = layer.get_config(), layer.get_vocabulary()
        standard, self._split = config["standardize"], config["split"]
        is_plain = isinstance(standard, str | None) and self._split in ("whitespace", "character")
        if not is_plain or config["ngrams"] or config["output_mode"] != "int":
            raise ArgumentError(
                "As `tokenizer`, a TextVectorization layer must give integers, with a built-in "
                "`standardize` and `split` and no `ngrams`. Pass this one as `batch_transform`."
            )
        if len(words) <= 2:
            raise ArgumentError(
                "The TextVectorization layer has no vocabulary. Call `adapt` first."
            )
        self._standard = _STANDARDS[standard]
        self._ids = {str(word).encode(): number for number, word in enumerate(words)}

    def __call__(self, text: str) -> list[int]:
        plain, find = text.encode().translate(*self._standard), self._ids.get
        if self._split == "whitespace":
            return list(map(find, plain.split(), itertools.repeat(1)))
        return [find(letter.encode(), 1) for letter in plain.decode()]
