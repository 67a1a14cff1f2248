"""Finds the columns that a tokenizer is for: texts, pairs of texts and lists of words."""

from collections.abc import Mapping
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Tree, leaves
from keras_stream.columns.listed.table import Name
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.columns.tables.cells import TEXT, ColumnType
from keras_stream.errors import ArgumentError
from keras_stream.media.tokens.tokens import Tokens


def with_pairs(x: Tree, selection: Selection) -> Tree:
    """`x` with the two columns of each pair as one list, under the name that the first has.

    A pair that is all of `x` needs no name, so that KerasHub's models take it as it is.
    """
    for pair in selection.text.pairs:
        if selection.stack:
            raise ArgumentError(
                f"`stack=True` makes `x` one matrix, which cannot hold the pair {pair!r}. Give `x` "
                "a dict, in which each other list of columns is stacked."
            )
        named = x if isinstance(x, dict) else {}
        if list(pair) in named.values():
            continue
        if not all(column in named.values() for column in pair):
            raise ArgumentError(
                f"`tokenizer` names the pair {pair!r}, so `x` must have both columns, as in "
                f"`x={list(pair)!r}`. It has {some_of(columns_in(x))}."
            )
        if len(named) == 2 and not selection.lengths:
            x = list(pair)
        else:
            kept = {name: column for name, column in named.items() if column != pair[1]}
            x = {name: list(pair) if column == pair[0] else column for name, column in kept.items()}
    return x


def find_tokens(
    tree: Tree, forms: Mapping[Name, ColumnType], selection: Selection
) -> dict[Any, Tokens]:
    """The tokens of each column that has a tokenizer, and of each pair by its tuple."""

    def is_text(column: Name) -> bool:
        return forms[column].kind == TEXT and column not in selection.categorical

    def is_one_text(column: Name) -> bool:
        return is_text(column) and forms[column].shape in ((), (1,))

    x, y = ([leaf for leaf in leaves(side) if not isinstance(leaf, list)] for side in tree[:2])
    inputs: list[Any] = list(filter(is_one_text, x))
    labels = list(filter(is_one_text, y))
    word_lists = [
        column
        for column in x
        if is_text(column) and len(forms[column].shape) == 1 and column not in inputs
    ]
    for pair in selection.text.pairs:
        for column in pair:
            if column not in forms or not is_one_text(column):
                raise ArgumentError(
                    f"`tokenizer` names the pair {pair!r}, but {column!r} does not hold one text "
                    f"in each row. It holds {forms.get(column, 'records')}."
                )
        inputs.append(pair)
    is_for_all = not isinstance(selection.text.tokenizer, Mapping)
    if is_for_all and word_lists == leaves(tree[0]):
        labels = []  # Words are all that the model gets, so a text beside them names a class.
    return selection.text.by_name(inputs, labels, word_lists)
