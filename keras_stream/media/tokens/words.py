"""Tokenises a list of words, and finds the first piece of each."""

from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.tokens.bare import BareTokenizer
from keras_stream.media.tokens.tokenizers import Tokenizer

NO_WORD = -1
_EXAMPLE = "a"


class WordEncoder:
    """A function from words to their ids, and for each id the word that it begins, or `NO_WORD`.

    `tokenizer` is the one that was made of what the user has `given`.
    """

    def __init__(self, given: Any, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        bare = BareTokenizer(Tokenizer(given, never_cuts=True), example=_EXAMPLE)
        is_fast = tokenizer.takes_words or hasattr(given, "backend_tokenizer")
        self._adds_spaces = is_fast and _needs_spaces(bare)
        self._added_tokens = _added_tokens(given) if self._adds_spaces else set()
        self._bare = None if tokenizer.takes_words else bare

    def __call__(self, words: list[str]) -> tuple[Array, Array]:
        if self._adds_spaces:
            words = [
                word if word[:1] in ("", " ") or word in self._added_tokens else " " + word
                for word in words
            ]
        encode = self._tokenizer.words if self._tokenizer.takes_words else self._word_by_word
        ids, owners = encode(words)
        begun = owners.copy()
        begun[1:][owners[1:] == owners[:-1]] = NO_WORD
        return ids, begun

    def _word_by_word(self, words: list[str]) -> tuple[Array, Array]:
        """For a tokenizer that does not tell which word each id is from."""
        bare = self._bare
        assert bare is not None
        each: list[list[int]] = [bare(word).tolist() if word else [] for word in words]
        ids = [piece for pieces in each for piece in pieces]
        owners = [number for number, pieces in enumerate(each) for _ in pieces]
        if most := self._tokenizer.most_ids:
            room = max(0, most - len(bare.opening) - len(bare.closing))
            start = max(0, len(ids) - room) if self._tokenizer.cuts_left else 0
            ids, owners = ids[start : start + room], owners[start : start + room]
        ids = bare.opening + ids + bare.closing
        owners = [NO_WORD] * len(bare.opening) + owners + [NO_WORD] * len(bare.closing)
        return np.array(ids[:most], np.int32), np.array(owners[:most], np.int32)


def _added_tokens(given: Any) -> set[str]:
    """Those that a Hugging Face tokenizer finds before it splits a text, such as `</s>`."""
    backend = getattr(given, "backend_tokenizer", given)
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def _needs_spaces(tokenizer: BareTokenizer) -> bool:
    """True if the space before a word is a part of its first piece, as for RoBERTa and GPT-2."""
    alone, after_space, both = (tokenizer(text).tolist() for text in ("a", " a", "a a"))
    return bool(alone != after_space and alone + after_space == both)
