"""Predictions and counts of classes for the words of a column of word lists."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, in_blocks, leaves, leaves_with_paths
from keras_stream.columns.rows import Store
from keras_stream.columns.source import RowSource
from keras_stream.columns.token_fields import ByPiece, WordIds
from keras_stream.errors import ArgumentError
from keras_stream.media.tokens.words import NO_WORD
from keras_stream.source import Source

_BLOCK_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class WordPredictions:
    """One sample of what `by_word` returns. `values[i]` is the prediction for `words[i]`."""

    key: str
    words: list[str]
    places: Array
    values: Any


def words_field(source: Source | None) -> tuple[WordIds, Store]:
    inputs = leaves(source.fields[0]) if isinstance(source, RowSource) else []
    fields = [field for field in inputs if isinstance(field, WordIds)]
    if not isinstance(source, RowSource) or len(fields) != 1:
        raise ArgumentError(
            "`seq` must be a table or records with one column of word lists in `x`, and a "
            "`tokenizer` for it."
        )
    return fields[0], source.store


def predictions_by_word(
    field: WordIds, store: Store, indices: Array, keys: Sequence[str], values: Any
) -> list[WordPredictions]:
    """`values` has a prediction for each token of each of these rows."""
    pads_left = next(iter(field.parts.values())).pads_left
    found = []
    for block in in_blocks(range(len(indices)), _BLOCK_ROWS):
        rows = store.pick(indices[block])
        each = zip(block.tolist(), field.words(rows), field.encoded(rows), strict=True)
        for at, words, (_, begun, _) in each:
            key, row = keys[at], np.asarray(values[at])
            if not row.ndim or len(row) < len(begun):
                raise ArgumentError(
                    f"`predictions` must have a value for each of the {len(begun):,} tokens of "
                    f"{key!r}, but has one of shape {row.shape}."
                )
            firsts = np.flatnonzero(begun != NO_WORD)
            places, start = begun[firsts], len(row) - len(begun) if pads_left else 0
            kept = [words[place] for place in places.tolist()]
            found.append(WordPredictions(key, kept, places, row[start + firsts]))
    return found


def count_word_classes(
    source: Source, indices: Array, output: str | None
) -> tuple[Array, Array] | None:
    """The classes that the words of these rows have, and how often, if the labels are of words."""
    if not isinstance(source, RowSource):
        return None
    field = dict(leaves_with_paths(source.fields[1])).get(() if output is None else (output,))
    if not isinstance(field, ByPiece):
        return None
    counts: Counter[int] = Counter()
    for block in in_blocks(np.sort(indices), _BLOCK_ROWS):
        rows = source.store.pick_good(block, field.columns)
        if rows.indices.size:
            counts.update(np.concatenate(list(field.listed.values(rows))).astype(int).tolist())
    present = sorted(number for number in counts if number >= 0)
    return np.array(present, int), np.array([counts[number] for number in present])
