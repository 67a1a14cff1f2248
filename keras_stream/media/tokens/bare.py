"""The ids of a text without those that a tokenizer puts around every text."""

import contextlib

from keras_stream._util.trees import Array
from keras_stream.media.tokens.tokenizers import Tokenizer


class BareTokenizer:
    """A function from a part of a text to its ids, so that parts can be joined.

    The `opening` and `closing` ids belong around the whole. They are found by comparing what the
    tokenizer, which must not cut, makes of an `example` and of an empty text.
    """

    def __init__(self, tokenizer: Tokenizer, example: str) -> None:
        self._tokenizer = tokenizer
        self.needs_threads, self.pad_id = tokenizer.needs_threads, tokenizer.pad_id
        self.opening: list[int] = []
        self.closing: list[int] = []
        ids, around = [], []
        with contextlib.suppress(Exception):  # A function need not take every text.
            ids, around = self(example).tolist(), self("").tolist()
        if len(ids) <= len(around):
            return
        for cut in range(len(around) + 1):
            if ids[:cut] + ids[len(ids) - len(around) + cut :] == around:
                self.opening, self.closing = around[:cut], around[cut:]

    def __call__(self, text: str) -> Array:
        ids, is_real = self._tokenizer.with_mask(text)
        own: Array = ids[is_real][len(self.opening) : -len(self.closing) or None]
        return own
