"""Whatever a user passes as `tokenizer`, as one function from text to ids."""

import array
import copy
import functools
import importlib
import itertools
import string
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_STANDARDS = {
    None: (None, b""),
    "lower": (_LOWER, b""),
    "strip_punctuation": (None, string.punctuation.encode()),
    "lower_and_strip_punctuation": (_LOWER, string.punctuation.encode()),
}
_UNKNOWN_WORD = 1
_INT32 = np.dtype(np.int32)
_NO_MAX_LENGTH = 2**31
"""transformers gives a tokenizer without a longest length a huge one."""
_TARGET_MODE = "_switch_to_target_mode"
_STEPS_OF_A_CALL = {"__call__", "_encode_plus", "_batch_encode_plus", "__getstate__", _TARGET_MODE}
# A tokenizer of transformers changes its own settings during a call.
_ONE_CALL_AT_A_TIME = threading.Lock()


class Tokenizer:
    """A function from a text to its ids, with the settings of the tokenizer behind it.

    `limit` is the most ids to give. Without it the tokenizer's own longest length holds, unless it
    `never_cuts`. A Hugging Face tokenizer keeps its closing tokens at a cut, and one for
    translation reads a text that `is_target` in its target language. Only one that is `for_pairs`
    can encode two texts as one.
    """

    def __init__(
        self,
        given: Any,
        limit: int | None = None,
        never_cuts: bool = False,
        is_target: bool = False,
        for_pairs: bool = False,
    ) -> None:
        self.pad_id: int | None = getattr(given, "pad_token_id", None)
        self.end_id: int | None = getattr(given, "eos_token_id", None)
        self.pads_left = getattr(given, "padding_side", None) == "left"
        self.cuts_left = getattr(given, "truncation_side", None) == "left"
        self.pad_segment: int = getattr(given, "pad_token_type_id", 0)
        self.needs_threads = False
        self.limit = limit
        self._least_length, self._length_multiple = 0, 1
        self._encode: Callable[..., Any] = given
        kinds = _kinds(given)
        if for_pairs and "keras.Layer" in kinds:
            raise ArgumentError(
                "A Keras layer cannot encode a pair of texts. Give `tokenizer` a Hugging Face "
                "tokenizer or a function of two texts for the pair, or the layer for each column."
            )
        if "keras.TextVectorization" in kinds:
            self._encode = _Vectorizer(given)
            if not limit and not never_cuts:
                self.limit = given.get_config()["output_sequence_length"]
        elif "transformers.PreTrainedTokenizerBase" in kinds:
            self._encode = _of_transformers(given, limit, never_cuts, is_target)
        elif "tokenizers.BaseTokenizer" in kinds:  # Such as BertWordPieceTokenizer.
            self._take_backend(given._tokenizer, never_cuts, for_pairs)
        elif "tokenizers.Tokenizer" in kinds:
            self._take_backend(given, never_cuts, for_pairs)
        elif "tokenizers.CompiledTokenizer" in kinds:
            raise ArgumentTypeError(
                "A compiled tokenizer does not tell how it cuts and pads. As `tokenizer`, pass the "
                "`Tokenizer` that it was compiled from."
            )
        elif callable(given) and not isinstance(given, type):
            self.needs_threads = "keras.Layer" in kinds
        else:
            raise ArgumentTypeError(
                "`tokenizer` must be a function from a string to ids, a Hugging Face tokenizer or "
                f"a TextVectorization layer. Received: tokenizer={given!r:.200}."
            )

    def _take_backend(self, backend: Any, never_cuts: bool, for_pairs: bool) -> None:
        """Follow a `tokenizers.Tokenizer`."""
        truncation, padding = backend.truncation, backend.padding
        own_limit = None if never_cuts else _setting(truncation, "max_length")
        self._encode = _Backend(
            backend,
            self.limit or own_limit,
            _setting(truncation, "direction") or "right",
            splits_special_tokens=getattr(backend, "encode_special_tokens", False),
            strategy=_setting(truncation, "strategy") if for_pairs else None,
        )
        self.pad_segment = _setting(padding, "pad_type_id") or 0
        self.pad_id = _setting(padding, "pad_id")
        self.pads_left = _setting(padding, "direction") == "left"
        self._least_length = _setting(padding, "length") or 0
        self._length_multiple = _setting(padding, "pad_to_multiple_of") or 1

    def __call__(self, text: str) -> Array:
        return self._ids(text, self._encode(text))

    def with_mask(self, text: str) -> tuple[Array, Array]:
        """The ids, and which of them are not padding that a function has added itself."""
        result = self._encode(text)
        ids, mask = self._ids(text, result), _setting(result, "attention_mask")
        if mask is None:
            return ids, np.ones(len(ids), bool)
        return ids, _as_array(mask)[: self.limit] != 0

    def pair(self, first: str, second: str) -> tuple[Array, Array, Array]:
        """The ids of two texts as one, the segment of each id, and which are no padding."""
        encode = self._encode
        if isinstance(encode, _Backend | _Transformers):
            result = encode.pair(first, second)
        else:
            result = encode(first, second)
        segments = _setting(result, "token_type_ids" if isinstance(result, Mapping) else "type_ids")
        if segments is None:
            raise ArgumentError(
                'For a pair, `tokenizer` must return {"input_ids": ..., "token_type_ids": ...}. '
                f"For {first[:60]!r} it returned {result!r:.200}."
            )
        if self.limit and len(segments) > self.limit:  # A cut at the end may lose the second text.
            raise ArgumentError(
                f"`tokenizer` gave {len(segments):,} ids for a pair, but `sequence_length` is "
                f"{self.limit:,}. Raise that, or let a function of your own cut the pair."
            )
        ids, mask = self._ids(first, result), _setting(result, "attention_mask")
        is_real = np.ones(len(ids), bool) if mask is None else _as_array(mask) != 0
        return ids, self._ids(first, segments), is_real

    @property
    def takes_words(self) -> bool:
        """True if `words` can be called."""
        return isinstance(self._encode, _Backend)

    def words(self, words: list[str]) -> tuple[Array, Array]:
        """The ids of these words, and for each id the number of its word, or -1."""
        assert isinstance(self._encode, _Backend)
        result = self._encode.words(words)
        owners = [-1 if word is None else word for word in result.word_ids[: self.limit]]
        return self._ids("", result), np.array(owners, _INT32)

    @property
    def most_ids(self) -> int | None:
        """`limit`, or else the longest length of a tokenizer that transformers runs."""
        return self._encode.most_ids if isinstance(self._encode, _Transformers) else self.limit

    def padded_length(self, count: int) -> int:
        """The length to which the tokenizer's own settings pad this many ids."""
        length = max(count, self._least_length)
        return length + -length % self._length_multiple

    def settings(self) -> dict[str, Any]:
        """What it holds, as plain values. Resume state of version 1 is checked against them."""
        encode = self._encode
        is_wrapped = isinstance(encode, _Backend | _Transformers | _Vectorizer)
        return {
            "pad_id": self.pad_id,
            "end_id": self.end_id,
            "stays_here": self.needs_threads,
            "pads_left": self.pads_left,
            "limit": self.limit,
            **(encode.settings() if is_wrapped else {"function": encode}),  # type: ignore[attr-defined]
        }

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


def _kinds(value: object) -> set[str]:
    """The names of its classes, each with its library, so that none of those need be imported."""
    return {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(value).__mro__}


def _as_array(values: Any) -> Array:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)


def _setting(holder: Any, name: str) -> Any:
    """An entry or an attribute. Version 1 of the tokenizers library has objects for its dicts."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _of_transformers(
    given: Any, limit: int | None, never_cuts: bool, is_target: bool
) -> Callable[[str], Any]:
    """The backend alone where it does all the work, which saves workers loading transformers."""
    own_limit = None
    if not limit and not never_cuts and given.model_max_length < _NO_MAX_LENGTH:
        own_limit = int(given.model_max_length)
    own_methods = {
        name
        for base in type(given).__mro__[:-1]
        if not base.__module__.startswith(("transformers.tokenization_", "transformers.utils."))
        for name in vars(base)
    }
    backend = getattr(given, "backend_tokenizer", None)
    if backend is None or own_methods & _STEPS_OF_A_CALL:
        return _Transformers(given, limit, own_limit, is_target and _TARGET_MODE in own_methods)
    return _Backend(
        backend,
        limit or own_limit,
        given.truncation_side,
        splits_special_tokens=given.split_special_tokens,
        cuts_as_model=own_limit is not None,
    )


class _Transformers:
    """Calls a copy of a tokenizer of transformers, which is slow or has steps of its own."""

    def __init__(
        self, tokenizer: Any, limit: int | None, own_limit: int | None, is_target: bool
    ) -> None:
        self._tokenizer, self._limit = copy.deepcopy(tokenizer), limit
        self._is_target = is_target
        self.most_ids = cut = limit or own_limit
        self._options = {"padding": False, "truncation": bool(cut), "max_length": cut}

    def settings(self) -> dict[str, Any]:
        limit = self._limit
        function = functools.partial(self._tokenizer, truncation=bool(limit), max_length=limit)
        return {"function": function}

    def __call__(self, text: str) -> Any:
        with _ONE_CALL_AT_A_TIME:
            if self._is_target:
                return self._tokenizer(text_target=text, **self._options, verbose=False)
            return self._tokenizer(text, **self._options, verbose=False)

    def pair(self, first: str, second: str) -> dict[str, Any]:
        with _ONE_CALL_AT_A_TIME:  # Outside a batch, an empty second text would make no pair.
            batch = self._tokenizer(
                [first], [second], **self._options, return_token_type_ids=True, verbose=False
            )
        return {name: rows[0] for name, rows in batch.items()}


class _Backend:
    """Calls a copy of a `tokenizers.Tokenizer`, which pads nothing and cuts as we ask."""

    def __init__(
        self,
        tokenizer: Any,
        limit: int | None,
        side: str,
        splits_special_tokens: bool,
        cuts_as_model: bool = False,
        strategy: str | None = None,
    ) -> None:
        self._splits_special_tokens, self._cuts_as_model = splits_special_tokens, cuts_as_model
        self._options: dict[str, Any] = {}
        cut = {"direction": side, "strategy": strategy} if strategy else {"direction": side}
        if not hasattr(tokenizer, "no_padding"):  # From version 1 on.
            library = importlib.import_module("tokenizers")
            truncation = library.Truncation(limit, **cut) if limit else None
            self._tokenizer = tokenizer.compile()
            self._options = {"padding": None, "truncation": truncation}
            return
        try:
            self._tokenizer = copy.deepcopy(tokenizer)
        except Exception as error:  # The library raises no class of its own.
            raise ArgumentError(
                f"`tokenizer` cannot be copied ({error}). Pass a function that calls it, as in "
                "`tokenizer=lambda text: own.encode(text)`."
            ) from None
        self._tokenizer.no_padding()
        if limit:
            self._tokenizer.enable_truncation(limit, **cut)
        else:
            self._tokenizer.no_truncation()
        self._restore_flag()

    def _restore_flag(self) -> None:
        """Set the one setting that the library loses in a copy or a pickle."""
        if self._splits_special_tokens:
            self._tokenizer.encode_special_tokens = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._restore_flag()

    def settings(self) -> dict[str, Any]:
        return {
            "backend": self._tokenizer,
            "options": self._options,
            "cuts_as_model": self._cuts_as_model,
        }

    def __call__(self, text: str) -> Any:
        return self._tokenizer.encode(text, **self._options)

    def pair(self, first: str, second: str) -> Any:
        try:
            return self._tokenizer.encode(first, second, **self._options)
        except Exception as error:  # Such as when only one text may be cut, and that is too little.
            raise DataError(f"`tokenizer` cannot encode the pair: {error}") from None

    def words(self, words: list[str]) -> Any:
        return self._tokenizer.encode(words, is_pretokenized=True, **self._options)


class _Vectorizer:
    """Does what a TextVectorization layer does, without TensorFlow, which workers do not load."""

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
            return list(map(find, plain.split(), itertools.repeat(_UNKNOWN_WORD)))
        return [find(letter.encode(), _UNKNOWN_WORD) for letter in plain.decode()]
