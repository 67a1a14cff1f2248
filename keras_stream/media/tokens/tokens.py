"""Turns one text of a sample into token ids, padded and with a mask if that is asked for."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import check_flag, check_integer, some_of
from keras_stream._util.digest import digest_of
from keras_stream._util.trees import Array, Tree, TreePath, pad_and_stack
from keras_stream.errors import ArgumentError
from keras_stream.media.tokens.tokenizers import Tokenizer
from keras_stream.media.tokens.words import NO_WORD, WordEncoder
from keras_stream.parts import Part, Role
from keras_stream.source import Allocate

IDS, MASK, SEGMENTS = "token_ids", "padding_mask", "segment_ids"


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """The options for tokenising. `TextFolderSequence` says what each one means."""

    tokenizer: Any = None
    sequence_length: int | None = None
    padding_mask: bool = False
    has_buckets: bool = False
    """With them, `sequence_length` only cuts the inputs, and they decide the padding."""

    def __post_init__(self) -> None:
        check_flag("padding_mask", self.padding_mask)
        if self.sequence_length is not None:
            check_integer("sequence_length", self.sequence_length, 1, "None")
        if self.tokenizer is None and (self.sequence_length or self.padding_mask):
            raise ArgumentError("`sequence_length` and `padding_mask` need a `tokenizer`.")

    @property
    def pairs(self) -> list[tuple[Any, Any]]:
        """The pairs of columns that are to be encoded as one text."""
        names = self.tokenizer if isinstance(self.tokenizer, Mapping) else ()
        pairs = [name for name in names if isinstance(name, tuple)]
        if wrong := [pair for pair in pairs if len(pair) != 2 or pair[0] == pair[1]]:
            raise ArgumentError(
                f"A pair in `tokenizer` must name two different columns. Found {wrong[0]!r}."
            )
        return pairs

    def by_name(
        self, inputs: Sequence[Any], labels: Sequence[Any], word_lists: Sequence[Any] = ()
    ) -> dict[Any, "Tokens"]:
        """The tokens of each text that has a tokenizer, given the names of the texts in x and y.

        A single tokenizer is for those in x, or else for those in y, or else for the lists of words
        in x. The name of a pair is a tuple.
        """
        if self.tokenizer is None:
            return {}
        texts, chosen = [*inputs, *labels, *word_lists], self.tokenizer
        if not isinstance(chosen, Mapping):
            chosen = dict.fromkeys(inputs or labels or word_lists, chosen)
        if not chosen or any(name not in texts for name in chosen):
            named = f" It names {some_of(chosen)}." if chosen else ""
            raise ArgumentError(
                "`tokenizer` is for text in `x` or `y`, and the texts there are "
                f"{some_of(texts)}.{named}"
            )

        def tokens(name: Any, tokenizer: Any) -> Tokens:
            if name in word_lists:
                return WordTokens(tokenizer, self)
            kind = PairTokens if isinstance(name, tuple) else Tokens
            return kind(tokenizer, self, is_target=name not in inputs)

        return {name: tokens(name, tokenizer) for name, tokenizer in chosen.items()}


class Tokens:
    """A function from a text to its part of a sample: the ids, or the ids and their mask.

    Call `placed` before use, since the padding depends on where in the sample they are.
    """

    _is_for_pairs = False

    def __init__(self, tokenizer: Any, options: TextOptions, is_target: bool = False) -> None:
        self._tokenizer = Tokenizer(
            tokenizer, options.sequence_length, is_target=is_target, for_pairs=self._is_for_pairs
        )
        self._has_mask, self._has_buckets = options.padding_mask, options.has_buckets
        self._fill: Any = 0
        self._pads_as_tokenizer = False
        self.length, self.needs_threads = self._tokenizer.limit, self._tokenizer.needs_threads
        self.parts: dict[TreePath, Part] = {}

    def placed(self, path: TreePath, name: str, pad_option: Any) -> Self:
        """A copy for this place in a sample. Labels keep our padding, which losses leave out."""
        placed, is_input = copy.copy(self), path[0] == 0
        if is_input and self._has_buckets:
            placed.length = None
        placed._pads_as_tokenizer = is_input and not self._has_buckets
        ids = Part(
            Role.TOKENS,
            varying=() if placed.length else (0,),
            pads=True,
            usual_pad_value=self._tokenizer.pad_id if is_input else None,
            name=name,
            pads_left=self._tokenizer.pads_left,
        )
        ids_path = (*path, IDS) if self._has_mask or self._is_for_pairs else path
        placed._fill = ids.fill([pad_option], ids_path, np.dtype(np.int32))
        placed.parts = {ids_path: ids}
        if self._has_mask:
            mask = Part(Role.PRESENCE, ids.varying, pads=True, pads_left=ids.pads_left)
            placed.parts[*path, MASK] = mask
        return placed

    def as_given(self) -> tuple[Tokenizer, TextOptions]:
        """The tokenizer, and the options that make these tokens of it."""
        tokenizer = self._tokenizer
        return tokenizer, TextOptions(tokenizer, tokenizer.limit, self._has_mask, self._has_buckets)

    @property
    def fill(self) -> int:
        """What pads the ids."""
        return int(self._fill)

    def decoding(self) -> tuple[object, object]:
        """What the user chose, and the code that makes the ids."""
        chosen = self.length, self._has_mask, int(self._fill), self._pads_as_tokenizer
        return chosen, digest_of(self._tokenizer)

    def settings(self) -> dict[str, Any]:
        """What it holds, as plain values. Resume state of version 1 is checked against them."""
        parts = {
            path: (part.role.value, part.varying, part.usual_pad_value, part.name)
            for path, part in self.parts.items()
        }
        return {
            "tokenizer": self._tokenizer.settings(),
            "has_mask": self._has_mask,
            "has_buckets": self._has_buckets,
            "fill": self._fill,
            "length": self.length,
            "parts": parts,
        }

    def count(self, text: str) -> int:
        return len(self._tokenizer(text))

    def __call__(self, text: str) -> Tree:
        if not self._has_mask:
            return self.padded(self._tokenizer(text), self._fill)
        ids, mask = self._tokenizer.with_mask(text)
        return {IDS: self.padded(ids, self._fill), MASK: self.padded(mask, False)}

    def stacked(self, texts: Iterable[str], allocate: Allocate = np.empty) -> Tree:
        """The batch of these texts."""

        def stack(rows: Sequence[Array], fill: Any) -> Array:
            shape = (max(1, self._padded_length(max(map(len, rows)))),)
            return pad_and_stack(list(rows), shape, fill, allocate, self._tokenizer.pads_left)

        if not self._has_mask:
            return stack(list(map(self._tokenizer, texts)), self._fill)
        ids, masks = zip(*map(self._tokenizer.with_mask, texts), strict=True)
        return {IDS: stack(ids, self._fill), MASK: stack(masks, False)}

    def _padded_length(self, count: int) -> int:
        if self.length:
            return self.length
        return self._tokenizer.padded_length(count) if self._pads_as_tokenizer else count

    def padded(self, row: Array, fill: Any) -> Array:
        """A value for each id, padded as the ids of a single sample are."""
        length = self._padded_length(len(row))
        if len(row) == length:
            return row
        padded = np.full(length, fill, row.dtype)
        start = length - len(row) if self._tokenizer.pads_left else 0
        padded[start : start + len(row)] = row
        return padded


class PairTokens(Tokens):
    """Like `Tokens`, for two texts that become one run of ids, with the segment of each id."""

    _is_for_pairs = True

    def placed(self, path: TreePath, name: str, pad_option: Any) -> Self:
        placed = super().placed(path, name, pad_option)
        segments = placed.parts[*path, IDS]._replace(pad_value=self._tokenizer.pad_segment)
        placed.parts[*path, SEGMENTS] = segments
        return placed

    def of_pair(self, first: str, second: str) -> Tree:
        ids, segments, mask = self._tokenizer.pair(first, second)
        made = {IDS: self.padded(ids, self._fill)}
        if self._has_mask:
            made[MASK] = self.padded(mask, False)
        made[SEGMENTS] = self.padded(segments, self._tokenizer.pad_segment)
        return made


class WordTokens(Tokens):
    """Like `Tokens`, for a text that is already split into words."""

    def __init__(self, tokenizer: Any, options: TextOptions) -> None:
        super().__init__(tokenizer, options)
        self._encode = WordEncoder(tokenizer, self._tokenizer)

    def of_words(self, words: list[str]) -> tuple[Tree, Array]:
        """The part of a sample, and beside each id the number of the word that it begins, or -1."""
        ids, begun = self._encode(words)
        made: Tree = self.padded(ids, self._fill)
        if self._has_mask:
            made = {IDS: made, MASK: self.padded(np.ones(len(ids), bool), False)}
        return made, self.padded(begun, NO_WORD)
