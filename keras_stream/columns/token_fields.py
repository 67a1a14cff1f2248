"""Fields for a pair of texts, for a list of words, and for what is listed beside such words."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array, Tree, TreePath, spell_path, spread
from keras_stream.columns.fields import Batched, Field, Numbers, Stack, Texts, TokenIds, by_part
from keras_stream.columns.labels.field import LabelField
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Rows, Store
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.media.tokens.tokens import PairTokens, WordTokens
from keras_stream.media.tokens.words import NO_WORD
from keras_stream.parts import NO_CLASS, WEIGHTS, Part, Role

_COMPARED_ROWS = 64


class PairIds(TokenIds):
    """Two columns of text as one run of ids."""

    tokens: PairTokens

    def __init__(self, texts: Sequence[Texts], tokens: PairTokens) -> None:
        super().__init__(texts[0], tokens)
        self._second = texts[1]

    @property
    def columns(self) -> list[Name]:
        return [self.column, self._second.column]

    def values(self, rows: Rows) -> Tree:
        sides = (texts.values(rows).ravel() for texts in (self._texts, self._second))
        return by_part(list(map(self.tokens.of_pair, *sides)))


class WordIds(TokenIds):
    """A list of words as one run of ids."""

    tokens: WordTokens

    def words(self, rows: Rows) -> list[list[str]]:
        return [words.tolist() for words in self._texts.values(rows)]

    def encoded(self, rows: Rows) -> list[tuple[Tree, Array, int]]:
        """For each row, what `WordTokens.of_words` gives, and the number of words."""
        if self not in rows.shared:
            each = self.words(rows)
            rows.shared[self] = [(*self.tokens.of_words(words), len(words)) for words in each]
        encoded: list[tuple[Tree, Array, int]] = rows.shared[self]
        return encoded

    def values(self, rows: Rows) -> Tree:
        return by_part([made for made, _, _ in self.encoded(rows)])


def may_be_for_each_word(stored: Numbers, inputs: Sequence[WordIds], store: Store) -> bool:
    """True if these labels are lists that differ in length, or are as long as those of words."""
    if not inputs or isinstance(stored, Stack) or len(stored.shape) != 1:
        return False
    if stored.shape == (None,):
        return True
    rows = store.pick_good(spread(len(store), _COMPARED_ROWS), inputs[0].columns)
    each = inputs[0].words(rows) if rows.indices.size else []
    alike = sum(stored.shape == (len(words),) for words in each)
    return stored.dtype.kind != "f" and 2 * alike > len(each)


def is_for_each_word(field: Field, path: TreePath) -> TypeGuard[Numbers]:
    """True for the labels and weights that follow a list of words in `x`."""
    if isinstance(field, LabelField):
        return field.kind.mode == "sequence"
    return path[:1] == WEIGHTS and isinstance(field, Numbers) and bool(field.shape)


class ByPiece(Batched):
    """A label or a weight for each word, moved to the word's first piece."""

    def __init__(
        self, path: TreePath, listed: Numbers, inputs: Sequence[WordIds], pad_option: Any
    ) -> None:
        words, *others = inputs
        if others:
            raise ArgumentError(
                f"The lists in {listed.column!r} may be about the words of {words.column!r} or of "
                f"{others[0].column!r}.",
                Fix("tokenizer", f"{{{words.column!r}: tokenizer}}", "to tokenise only one"),
            )
        self.column, self.class_names = listed.column, listed.class_names
        self.listed, self._words = listed, words
        ids = next(iter(words.parts.values()))
        part = Part(Role.TOKENS, ids.varying, True, name=str(self.column), pads_left=ids.pads_left)
        self._is_label = path[0] == 1
        self._dtype: np.dtype[Any] = np.dtype(np.int32 if self._is_label else np.float32)
        if self._is_label:
            part = part._replace(pad_value=NO_CLASS, void=NO_CLASS)
        self._fill = part.fill([pad_option], path, self._dtype)
        self.parts = {path: part}
        if len(listed.shape) != 1 or (self._is_label and listed.dtype.kind not in "biu"):
            expected = "class" if self._is_label else "number"
            raise ArgumentError(
                f"Beside the words of {words.column!r}, the lists in {self.column!r} must have one "
                f"{expected} for each word, but they are {listed.dtype} {listed.shape}.",
                Fix("cast", f'{{{self.column!r}: "int32"}}', "if they are whole numbers"),
            )
        if self._is_label and self._fill >= 0:
            raise ArgumentError(
                f"`pad_value` would pad {spell_path(path)} with {self._fill}, which is a class. "
                "The labels of words need a negative one, and get -1 without it."
            )

    @property
    def columns(self) -> list[Name]:
        return [self.column, self._words.column]

    def values(self, rows: Rows) -> list[Array]:
        aligned = []
        each = zip(self.listed.values(rows), self._words.encoded(rows), strict=True)
        for listed, (_, begun, word_count) in each:
            if len(listed) != word_count:
                as_tags = Fix("label_mode", '"tags"', "if they are about the whole text")
                raise DataError(
                    f"column {self.column!r} has a list of {len(listed):,}, but needs one item for "
                    f"each of the {word_count:,} words in {self._words.column!r}.",
                    *([as_tags] if self._is_label else []),
                )
            values, is_first = np.full(len(begun), self._fill, self._dtype), begun != NO_WORD
            values[is_first] = convert(listed, self._dtype, may_round=True)[begun[is_first]]
            aligned.append(values)
        return aligned

    def decoding(self) -> tuple[object, object]:
        return (self.listed.decoding()[0], self._words.column, float(self._fill)), None
