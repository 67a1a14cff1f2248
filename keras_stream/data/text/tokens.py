"""One text of a sample to its token ids, padded and with a mask if that is asked for."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_flag, check_integer, some_of
from keras_stream._util.digest import digest_of
from keras_stream._util.trees import Array, Path, Tree, pad_and_stack
from keras_stream.data.text.tokenizers import Tokenizer
from keras_stream.errors import ArgumentError, warn
from keras_stream.source import Allocate, Part, Role

IDS, MASK = "token_ids", "padding_mask"


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """See `TextFolderSequence` for what each one means."""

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

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> "TextOptions":
        taken = {name: keywords.pop(name) for name in TEXT_OPTION_NAMES if name in keywords}
        return cls(**taken, has_buckets=keywords.get("buckets") is not None)

    def by_name(self, inputs: Sequence[Any], labels: Sequence[Any]) -> dict[Any, "Tokens"]:
        """Given the names of the texts. One tokenizer is for those in x, or else those in y."""
        if self.tokenizer is None:
            return {}
        texts, given = [*inputs, *labels], self.tokenizer
        chosen = given if isinstance(given, Mapping) else dict.fromkeys(inputs or labels, given)
        if not chosen or any(name not in texts for name in chosen):
            raise ArgumentError(
                f"`tokenizer` is for text in `x` or `y`, and the texts there are {some_of(texts)}."
                + f" It names {some_of(chosen)}." * bool(chosen)
            )
        return {name: Tokens(it, self) for name, it in chosen.items()}


TEXT_OPTION_NAMES = ("tokenizer", "sequence_length", "padding_mask")


class Tokens:
    """Call `placed` before use, since the padding depends on where in the sample they are."""

    def __init__(self, tokenizer: Any, options: TextOptions) -> None:
        self._tokenizer = Tokenizer(tokenizer, options.sequence_length)
        if self._tokenizer.pads_left:
            warn(
                "The tokenizer pads on the left, but batches are padded on the right. Set it to "
                "the right, or pass a function that pads each text to one length itself."
            )
        self._has_mask, self._has_buckets = options.padding_mask, options.has_buckets
        self._fill: Any = 0
        self.length, self.stays_here = self._tokenizer.limit, self._tokenizer.stays_here
        self.parts: dict[Path, Part] = {}

    def placed(self, path: Path, name: str, pad_option: Any) -> "Tokens":
        placed, own = copy.copy(self), (*path, IDS) if self._has_mask else path
        usual = None if path[0] else self._tokenizer.pad_id
        placed.length = None if self._has_buckets and not path[0] else self.length
        part = Part(Role.TOKENS, () if placed.length else (0,), True, None, usual, name=name)
        placed._fill = part.fill([pad_option], own, np.dtype(np.int32))
        placed.parts = {own: part}
        if self._has_mask:
            placed.parts[*path, MASK] = Part(Role.PRESENCE, part.varying, True)
        return placed

    def decoding(self) -> tuple[object, object]:
        """What the user chose, and the code that makes the ids."""
        return (self.length, self._has_mask, int(self._fill)), digest_of(self._tokenizer)

    def settings(self) -> dict[str, Any]:
        """All that it holds, without a class of ours. Resume state of version 1 needs that."""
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
            return self._padded(self._tokenizer(text), self._fill)
        ids, mask = self._tokenizer.with_mask(text)
        return {IDS: self._padded(ids, self._fill), MASK: self._padded(mask, False)}

    def _padded(self, row: Array, fill: Any) -> Array:
        if not self.length or len(row) == self.length:
            return row
        padded = np.full(self.length, fill, row.dtype)
        padded[: len(row)] = row
        return padded

    def stacked(self, texts: Iterable[str], allocate: Allocate = np.empty) -> Tree:
        def stack(rows: Sequence[Array], fill: Any) -> Array:
            return pad_and_stack(list(rows), (self.length or max(map(len, rows)),), fill, allocate)

        if not self._has_mask:
            return stack(list(map(self._tokenizer, texts)), self._fill)
        ids, masks = zip(*map(self._tokenizer.with_mask, texts), strict=True)
        return {IDS: stack(ids, self._fill), MASK: stack(masks, False)}
