"""Turns Python's values, and text that spells numbers or lists, into `LabelValues`."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, exact_array
from keras_stream.columns.labels.class_names import name_key
from keras_stream.columns.labels.options import CLASS_MODES, LabelOptions
from keras_stream.columns.labels.values import Block, HeldValues, Origin
from keras_stream.columns.listed.cells import (
    GROUPS,
    as_id,
    as_number,
    as_numbers,
    is_empty,
    saved_group,
)
from keras_stream.columns.numbers import TRUTH_WORDS, is_number, is_plain_integer, parse_numbers
from keras_stream.errors import DataError, Fix, warn

AS_TAGS = Fix("label_mode", '"tags"', "for multi-hot rows")
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2}([ \u00a0\u202f]\d{3})+", re.ASCII)
_ABRIDGED_ARRAY = re.compile(r"\[.* \.\.\.\s.*\]", re.DOTALL)


def are_flags(values: Array) -> bool:
    """True for rows of nothing but 0 and 1."""
    return values.ndim == 2 and bool(((values == 0) | (values == 1)).all())


def spelt_values(texts: Sequence[str], origin: Origin, options: LabelOptions) -> list[Any] | None:
    """The number or list that each of these different texts spells; `None` if they are names."""
    texts = [text.strip() for text in texts]
    filled = [text for text in texts if text]
    names = set(map(name_key, options.class_names or ()))
    are_named = options.mode != "float" and set(map(name_key, filled)) <= names
    if not are_named and (groups := _saved_groups(texts, origin, options)) is not None:
        return groups
    if options.separator is not None or options.mode == "sequence":
        return _split(texts, origin, options)
    if are_named or options.mode == "tags":
        return None
    if all(text.lower() in TRUTH_WORDS for text in filled):
        return [TRUTH_WORDS.get(text.lower(), "") for text in texts]
    if options.mode == "float" or all(map(is_number, filled)):
        return numbers_in(texts, origin)
    return None


def numbers_in(texts: Sequence[str], origin: Origin) -> list[Any]:
    """Each text as an int or a float. An empty one stays empty."""
    try:
        floats = parse_numbers(texts, origin.usual_mark, origin.decimal)
    except DataError as error:
        raise DataError(f"{origin.about}: {error.problem}.", *error.fixes) from None
    numbers: list[Any] = []
    for text, number in zip(texts, floats, strict=True):
        if is_plain_integer(text) or _GROUPED_INTEGER.fullmatch(text):
            numbers.append(int("".join(text.split())))
        elif text.lower() in TRUTH_WORDS:
            numbers.append(int(TRUTH_WORDS[text.lower()]))
        else:
            numbers.append(number if text else "")
    if bad := [row for row, number in enumerate(numbers) if number is None]:
        raise DataError(f"{origin.about}: expected numbers, but found {origin.where(bad, texts)}.")
    return numbers


def _saved_groups(texts: list[str], origin: Origin, options: LabelOptions) -> list[Any] | None:
    """The lists that pandas, NumPy or JSON wrote as these texts."""
    groups = {text: saved_group(text) for text in texts if text[:1] in ("[", "(", "{", "s")}
    groups = {text: group for text, group in groups.items() if text[0] != "s" or text == "set()"}
    if not groups:
        return None
    read = {text: group for text, group in groups.items() if group is not None}
    # Among lists of tags, a name that stands alone is one tag.
    others = groups if options.mode == "tags" else filter(None, texts)
    unread = [text for text in others if text not in read]
    abridged = [text for text in unread if _ABRIDGED_ARRAY.fullmatch(text)]
    has_lists_of_names = options.mode == "auto" and any(text[:2] in ("['", '["') for text in read)
    if abridged or (unread and (len(unread) < len(read) or has_lists_of_names)):
        row = texts.index((abridged or unread)[0])
        raise DataError(
            f"{origin.about} holds lists that were saved as text, but {origin.where([row], texts)} "
            "is no whole list. Repair it, and save arrays with `.tolist()`.",
            Fix("label_mode", '"tags"', "if a name that stands alone is one tag"),
            Fix("class_names", purpose="if the texts are the names of classes"),
        )
    if unread:
        return None
    pairs = as_numbers(list(read.values()))
    if pairs is not None and pairs.shape[1:] == (2,) and not are_flags(pairs):
        if options.mode in CLASS_MODES and all(text[0] == "(" for text in read):
            return None
        if options.mode == "int":
            return None
        if options.mode == "auto" and all(text[0] == "(" for text in read):
            raise DataError(
                f"{origin.about} has texts such as {min(read)!r}, which may be ranges or points.",
                Fix("label_mode", '"int"', "if each is the name of a class"),
                Fix("label_mode", '"float"', "for rows of two numbers"),
            )
    return [read.get(text, text) for text in texts]


def _split(texts: list[str], origin: Origin, options: LabelOptions) -> list[Any]:
    """The items of each text. They are numbers, except in tags and in names with a separator."""
    separator = options.separator
    cut = re.compile(r"[\s,]+" if separator is None else re.escape(separator))
    in_brackets = separator and all(text[0] + text[-1] == "[]" for text in texts if text)
    cells: list[Any] = []
    for text in texts:
        items = [item.strip() for item in cut.split(text[1:-1] if in_brackets else text)]
        cells.append([item for item in items if item] if text else "")
    if options.mode == "tags":
        return cells
    numbers: list[Any] = []
    for row, cell in enumerate(cells):
        try:
            numbers.append(cell and list(map(as_number, cell)))
        except ValueError:
            if separator and options.mode == "sequence":
                return cells
            raise origin.refusal("lists of numbers", row, texts) from None
    return numbers


def with_texts_read(cells: list[Any], origin: Origin, options: LabelOptions) -> list[Any]:
    """These cells, with the numbers or lists that their texts spell in place of the texts."""
    first_rows: dict[str, int] = {}
    for row, cell in enumerate(cells):
        if isinstance(cell, str):
            first_rows.setdefault(cell, row)
    if not any(first_rows):
        return cells
    values = spelt_values(list(first_rows), origin.among(first_rows.values()), options)
    if values is None:
        return cells
    spelt = dict(zip(first_rows, values, strict=True))
    return [spelt[cell] if isinstance(cell, str) else cell for cell in cells]


def held_values(cells: Any, origin: Origin, options: LabelOptions) -> HeldValues:
    """Each cell is a name, a number, a list, set or array of those, or "" where it is empty."""
    is_any_set = isinstance(cells, list) and any(isinstance(cell, set) for cell in cells)
    if not is_any_set and (numbers := as_numbers(cells)) is not None:
        return _held_numbers(Block(np.arange(len(numbers)), numbers), origin, cells)
    if empty := [row for row, cell in enumerate(cells) if is_empty(cell)]:
        has_names = any(_holds_text(cell) for cell in cells if isinstance(cell, GROUPS))
        is_tagged = options.mode in ("auto", "categorical") and (has_names or is_any_set)
        if not (options.allows_empty_cells or is_tagged):
            raise DataError(f"{origin.emptiness(empty)} Fill these in or remove the rows.")
        warn(f"{origin.emptiness(empty)} These samples get no tag.")
        cells = [[] if is_empty(cell) else cell for cell in cells]
    if not any(isinstance(cell, GROUPS) for cell in cells):
        return _held_texts(list(map(as_id, cells)), None, origin)
    lists = [cell if isinstance(cell, GROUPS) else [cell] for cell in cells]
    if is_any_set and options.mode in ("sequence", "float"):
        row = next(row for row, cell in enumerate(cells) if isinstance(cell, set))
        raise origin.refusal("lists of numbers", row, cells, AS_TAGS)
    if any(map(_holds_text, lists)):
        held = _held_lists_of_names(lists, origin, options)
    else:
        held = _held_lists_of_numbers(lists, origin)
    if is_any_set:
        held.container = set
    return held


def _holds_text(items: Any) -> bool:
    return not isinstance(items, np.ndarray) and any(isinstance(item, str) for item in items)


def _held_numbers(block: Block, origin: Origin, cells: Any) -> HeldValues:
    values = block.values
    if values.dtype.kind == "f":
        for is_bad, what in ((np.isnan, "NaN"), (np.isinf, "infinity")):
            if (bad := np.flatnonzero(is_bad(values))).size:
                rows = np.unique(block.row_of_each_value()[bad]).tolist()
                raise DataError(
                    f"{origin.about}: expected numbers, but found {what} in {origin.where(rows)}. "
                    "Fill these in or remove the rows."
                )
    shape = values.shape[1:] if block.sizes is None else (None, *values.shape[1:])
    held = HeldValues(origin, shape, values.dtype, block=block)
    if shape and _are_arrays(cells):
        held.container = np.ndarray
    return held


def _are_arrays(cells: Any) -> bool:
    """Among arrays that were saved as text, "[7]" reads as a list."""
    if isinstance(cells, np.ndarray):
        return True
    has_lists = any(not isinstance(cell, np.ndarray) and len(cell) > 1 for cell in cells)
    return not has_lists and any(isinstance(cell, np.ndarray) for cell in cells)


def _held_texts(items: list[str], sizes: Array | None, origin: Origin) -> HeldValues:
    codes: dict[str, int] = {}
    numbers = np.array([codes.setdefault(item, len(codes)) for item in items], np.int32)
    block = Block(np.arange(len(numbers if sizes is None else sizes)), numbers, sizes)
    shape = () if sizes is None else (None,)
    return HeldValues(origin, shape, numbers.dtype, list(codes), block=block)


def _held_lists_of_names(lists: list[Any], origin: Origin, options: LabelOptions) -> HeldValues:
    names = []
    for row, items in enumerate(lists):
        numbers = [item for item in items if not isinstance(item, str)]
        if any(isinstance(item, GROUPS) or not float(item).is_integer() for item in numbers):
            raise origin.refusal("names or integers as tags", row, lists)
        if numbers and "" in items:
            raise DataError(
                f"{origin.about} has NaN in {origin.where([row], lists)}. Fill it in or remove "
                "the row."
            )
        if numbers and options.mode == "auto":
            raise DataError(
                f"{origin.about} has lists with both text and integers, as in "
                f"{origin.where([row], lists)}. For two outputs, pass a dict of labels.",
                Fix("label_mode", '"tags"', "if all are tags"),
            )
        names.append([as_id(item) for item in items if not is_empty(item)])
    sizes = np.array(list(map(len, names)), np.int64)
    return _held_texts([name for own in names for name in own], sizes, origin)


def _held_lists_of_numbers(lists: list[Any], origin: Origin) -> HeldValues:
    arrays = []
    for row, items in enumerate(lists):
        array = as_numbers(sorted(items) if isinstance(items, set) else items)
        if array is None:
            raise origin.refusal("lists of numbers", row, lists, AS_TAGS)
        arrays.append(array)
    filled = [array for array in arrays if len(array)] or [exact_array([0])[:0]]
    for row, array in enumerate(arrays):
        if len(array) and array.shape[1:] != filled[0].shape[1:]:
            raise origin.refusal("arrays that differ only in length", row, lists)
    sizes = np.array(list(map(len, arrays)), np.int64)
    block = Block(np.arange(len(arrays)), np.concatenate(filled), sizes)
    return _held_numbers(block, origin, lists)
