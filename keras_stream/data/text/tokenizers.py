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

    def __init__(self, given: Any, limit: int | None = None, never_cuts: bool = False) -> None:
        """Without a `limit`, the tokenizer's own holds, unless it `never_cuts`."""
        kinds = _kinds(given)
        self.pad_id: int | None = getattr(given, "pad_token_id", None)
        self.end_id: int | None = getattr(given, "eos_token_id", None)
        self.stays_here = False
        self.pads_left = getattr(given, "padding_side", None) == "left"
        self.limit = limit
        self._encode: Callable[[str], Any] = given
        if "keras.TextVectorization" in kinds:
            self._encode = _Vectorizer(given)
            own = given.get_config()["output_sequence_length"]
            self.limit = None if never_cuts else limit or own
        elif "transformers.PreTrainedTokenizerBase" in kinds:
            if backend := getattr(given, "backend_tokenizer", None):  # It loads no framework.
                self._encode = _Backend(backend, limit, given.truncation_side)
            else:
                self._encode = functools.partial(given, truncation=bool(limit), max_length=limit)
        elif "tokenizers.Tokenizer" in kinds:
            cut = limit or (None if never_cuts else _setting(given.truncation, "max_length"))
            self._encode = _Backend(given, cut, _setting(given.truncation, "direction") or "right")
            self.pad_id = _setting(given.padding, "pad_id")
            self.pads_left = _setting(given.padding, "direction") == "left"
        elif "tokenizers.CompiledTokenizer" in kinds:
            raise ArgumentTypeError(
                "A compiled tokenizer does not tell how it cuts and pads. As `tokenizer`, pass the "
                "`Tokenizer` that it was compiled from."
            )
        elif callable(given) and not isinstance(given, type):
            self.stays_here = "keras.Layer" in kinds
        else:
            raise ArgumentTypeError(
                "`tokenizer` must be a function from a string to ids, a Hugging Face tokenizer or "
                f"a TextVectorization layer. Received: tokenizer={given!r:.200}."
            )

    def __call__(self, text: str) -> Array:
        return self._ids(text, self._encode(text))

    def settings(self) -> dict[str, Any]:
        """All that it holds, without a class of ours. Resume state of version 1 needs that."""
        encode = self._encode
        is_ours = isinstance(encode, _Backend | _Vectorizer)
        return {
            "pad_id": self.pad_id,
            "end_id": self.end_id,
            "stays_here": self.stays_here,
            "pads_left": self.pads_left,
            "limit": self.limit,
            **(encode.settings() if is_ours else {"function": encode}),  # type: ignore[attr-defined]
        }

    def with_mask(self, text: str) -> tuple[Array, Array]:
        """The ids, and which of them are not padding that a function has added itself."""
        ids = self._ids(text, result := self._encode(text))
        if (mask := _setting(result, "attention_mask")) is None:
            return ids, np.ones(len(ids), bool)
        return ids, _as_array(mask)[: self.limit] != 0

    def _ids(self, text: str, result: Any) -> Array:
        if isinstance(result, Mapping) and "input_ids" in result:
            result = result["input_ids"]
        ids = getattr(result, "ids", result)
        try:
            if type(ids) is list:  # This takes only integers that fit, and is the quickest.
                return np.frombuffer(array.array("i", ids[: self.limit]), _INT32)
            values = _as_array(ids)
            if values.ndim == 1 and (values.dtype.kind in "iu" or not values.size):
                return convert(values[: self.limit], _INT32)
        except (ValueError, TypeError, OverflowError):
            pass
        raise ArgumentError(
            f"`tokenizer` must return a flat list of integers that fit int32. For {text[:60]!r} "
            f"it returned {result!r:.200}."
        )


def _as_array(values: Any) -> Array:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)


def _setting(holder: Any, name: str) -> Any:
    """Before version 1, the tokenizers library has dicts where it now has objects."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


class _Backend:
    """A copy of a tokenizer of the tokenizers library, which pads nothing and cuts as we ask."""

    def __init__(self, tokenizer: Any, limit: int | None, side: str) -> None:
        self._options: dict[str, Any] = {}
        if hasattr(tokenizer, "no_padding"):  # Before version 1.
            self._tokenizer = own = copy.deepcopy(tokenizer)
            own.no_padding()
            own.enable_truncation(limit, direction=side) if limit else own.no_truncation()
        else:
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            cut = limit and importlib.import_module("tokenizers").Truncation(limit, direction=side)
            self._options = {"padding": None, "truncation": cut}

    def settings(self) -> dict[str, Any]:
        return {"backend": self._tokenizer, "options": self._options}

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

    def settings(self) -> dict[str, Any]:
        return {"split": self._split, "standard": self._standard, "words": self._ids}

    def __call__(self, text: str) -> list[int]:
        plain, find = text.encode().translate(*self._standard), self._ids.get
        if self._split == "whitespace":
            return list(map(find, plain.split(), itertools.repeat(1)))
        return [find(letter.encode(), 1) for letter in plain.decode()]
