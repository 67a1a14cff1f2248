"""Chooses the field for each name of a selection."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import check_class_names, counted, some_of
from keras_stream._util.trees import Array, Path, leaves, map_with_paths, spell_path
from keras_stream.data.audio.clips import AudioOptions
from keras_stream.data.audio.reader import AudioReader
from keras_stream.data.images.options import ImageOptions
from keras_stream.data.labels import Labels
from keras_stream.data.lists.label_columns import in_class_order
from keras_stream.data.lists.numbers import is_number
from keras_stream.data.lists.table import Name
from keras_stream.data.lists.vocabulary import vocabulary_of
from keras_stream.data.tables.cells import AUDIO, BYTES, IMAGE, NUMBERS
from keras_stream.data.tables.fields import Codes, Field, Numbers, Stack, Texts, TokenIds
from keras_stream.data.tables.media import Audio, Decoded, Files, Images, Media
from keras_stream.data.tables.selection import Plan, Selection
from keras_stream.data.tables.store import RowStore
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.source import Vocabulary
from keras_stream.storage.choice import with_archives
from keras_stream.storage.listing import as_path

_BLOCK_ROWS = 1 << 16


def good_blocks(store: RowStore, step: int = _BLOCK_ROWS) -> Iterator[tuple[Array, Array]]:
    """All row numbers, some at a time, and which of them are good."""
    for start in range(0, len(store), step):
        indices = np.arange(start, min(len(store), start + step))
        yield indices, ~store.are_bad(indices)


class Builder:
    """`layout` is a sample with a field in place of each part."""

    def __init__(
        self,
        store: RowStore,
        plan: Plan,
        selection: Selection,
        decoding: dict[str, Any],
        storage_options: Any,
    ) -> None:
        self._store, self._plan, self._selection, self._decoding = store, plan, selection, decoding
        self._folder, self._storage = None, store.storage
        if selection.directory is not None:
            self._folder = as_path("directory", selection.directory)
            self._storage = with_archives(self._folder, storage_options)
        self.vocabularies = {
            it: vocabulary_of(it, store.codes[it], own) for it, own in selection.categorical.items()
        }
        self._settled = selection.settled
        for column in self._settled.varying & store.forms.keys() if self._settled else ():
            form = store.forms[column]  # A few lists may all have one length by chance.
            store.forms[column] = form._replace(shape=(None, *form.shape[1:]))
        self.layout = map_with_paths(self._field, plan.tree)
        decoded = [it for it in leaves(self.layout) if isinstance(it, Decoded)]
        known = {"data_format", *(name for it in decoded for name in it.option_names)}
        if unused := sorted(decoding.keys() - known):
            raise ArgumentError(
                f"Only encoded images or audio take {some_of(unused)}, and none of "
                f"{some_of(plan.forms)} is of that kind. For a column of file names, use "
                "`ImageListSequence.from_table` or `AudioListSequence.from_table`."
            )
        has_classes = any(it.class_names for it in leaves(self.layout[1]))
        if selection.class_names is not None and not has_classes:
            raise ArgumentError("`class_names` needs a `y` with text or integers.")

    def _field(self, path: Path, column: Any) -> Field:
        if isinstance(column, list):
            fields = [self._stacked(path, it) for it in column]
            is_own = path[-1] not in self._plan.forms
            return Stack(path, fields, self._selection.cast.get(path[-1]) if is_own else None)
        form, stored = self._plan.forms[column], self._store.forms[column]
        if column in self.vocabularies and not path[0]:
            return self._codes(path, column)
        if form.kind == BYTES:
            return self._media(path, column)
        if column in self._plan.tokens:
            tokens = self._plan.tokens[column].placed(path, str(column), self._selection.pad_value)
            return TokenIds(Texts(path, column, form), tokens)
        mode = self._selection.for_label("label_mode", path) if path[0] == 1 else "text"
        if form.kind != NUMBERS and (mode == "text" or stored.kind != NUMBERS):
            if path[0] == 2:
                raise ArgumentError(f"`sample_weight` must be numbers, but {column!r} is {form}.")
            return Texts(path, column, form, self._store.codes[column])
        return self._label(path, column, mode) if path[0] == 1 else Numbers(path, column, stored)

    def _stacked(self, path: Path, column: Name) -> Numbers:
        form = self._store.forms[column]
        if self._plan.forms[column].kind != NUMBERS and column not in self.vocabularies:
            raise ArgumentError(
                f"{spell_path(path)} is a row of numbers, but {column!r} holds "
                f"{self._plan.forms[column]}.",
                Fix("categorical", f"[{column!r}]", "for codes"),
                Fix("cast", f'{{{column!r}: "float32"}}', "to find the cells that are no numbers"),
            )
        if None in form.shape:
            raise ArgumentError(
                f"The lists in {column!r} differ in length, so they fit no row. Give the column a "
                "name of its own."
            )
        return (
            self._codes(path, column)
            if column in self.vocabularies
            else Numbers(path, column, form)
        )

    def _codes(self, path: Path, column: Name) -> Codes:
        table = _renumbering(self._store.codes[column], self.vocabularies[column])
        field = Codes(path, column, self._store.forms[column], table, None)
        vocabulary = Vocabulary(str(column), tuple(self.vocabularies[column]))
        field.parts[path] = field.parts[path]._replace(codes=(vocabulary,))
        return field

    def _label(self, path: Path, column: Name, mode: str) -> Numbers:
        form, own = self._store.forms[column], self._store.codes[column]
        names = check_class_names(self._selection.for_label("class_names", path))
        own, table = own or form.class_names or [], None
        is_integers = np.dtype(form.dtype if form.dtype != "bfloat16" else "f").kind in "biu"
        if not (own or (is_integers and (names or mode not in ("auto", "text")))):
            if mode not in ("auto", "text"):
                raise ArgumentError(
                    f"`label_mode={mode!r}` needs classes, but {column!r} is {form}."
                )
            return Numbers(path, column, form)
        if self._store.codes[column] and not names:
            names = in_class_order(set(own))
            _doubt_classes(column, names, mode, len(self._store))
        if own and names:
            if unknown := sorted(set(own) - set(names)):
                raise DataError(
                    f"Column {column!r} has {some_of(unknown)}, which `class_names` lacks. It has "
                    f"{some_of(names, limit=20)}."
                )
            table = _renumbering(own, names) if own != names or not form.class_names else None
            if table is not None and form.class_names:
                table = np.append(table, np.int32(-1))  # For no label.
        are_numbers = self._settled is not None and path in self._settled.class_names
        keys = None if own or are_numbers or not names else self._as_names(column, names)
        if keys is not None and names:
            table = _renumbering(list(map(str, keys.tolist())), names)
        else:
            names = names or own if own else self._numbered(column, names, mode)
        if mode in ("categorical", "binary") and form.shape:
            raise ArgumentError(
                f"{column!r} holds lists.", Fix("label_mode", '"tags"', "for multi-hot rows")
            )
        if mode in ("categorical", "binary"):
            Labels.of_classes(np.zeros(1, int), names, mode)  # It checks their count.
        mode = "int" if mode in ("auto", "text") else mode
        field = Codes(path, column, form, table, names)
        field.keys = keys
        return field.encoded_as(mode)

    def _integers(self, column: Name) -> Iterator[Array]:
        for indices, good in good_blocks(self._store):
            if good.any():
                numbers = self._store.pick(indices[good]).numbers(column)
                yield np.concatenate(numbers) if isinstance(numbers, list) else numbers

    def _as_names(self, column: Name, names: list[str]) -> Array | None:
        """The integers of a column, if each is one of the names, as in part of a column of text."""
        found: set[int] = set()
        for numbers in self._integers(column):
            found.update(np.unique(numbers).tolist())
            if not set(map(str, found)) <= set(names):
                return None
        is_plain = all(names[it : it + 1] == [str(it)] for it in found)
        return None if is_plain or bool in map(type, found) else np.array(sorted(found))

    def _numbered(self, column: Name, names: list[str] | None, mode: str) -> list[str]:
        """The names for a column of integers, all of which must be class numbers."""
        low = high = 0
        for numbers in self._integers(column):
            low, high = min(low, numbers.min(initial=0)), max(high, int(numbers.max(initial=0)))
        count = len(names) if names else min(max(high + 1, 2 * (mode == "binary")), 1 << 20)
        if low < 0 or high >= count:
            raise DataError(
                f"The labels in {column!r} run from {low} to {high}, which are not the numbers of "
                f"{counted(count, 'class', 'classes')}.",
                Fix("cast", f'{{{column!r}: "string"}}', "to take them for names"),
            )
        return names or list(map(str, range(count)))

    def _media(self, path: Path, column: Name) -> Field:
        form, store = self._plan.forms[column], self._store
        files = Files(store, column, self._storage, self._folder)
        if like := self._settled and self._settled.readers.get(column):
            if isinstance(like, AudioReader):
                return Audio(path, files, like.options, store, None, like)
            return Images(path, files, like.options, False, like)
        kind = form.media or files.media()
        own = (Images if kind == IMAGE else Audio).option_names
        options = {name: it for name, it in self._decoding.items() if name in own}
        if kind == IMAGE:
            return Images(path, files, ImageOptions(**options), column in self._selection.masks)
        if column in self._selection.masks:
            raise ArgumentError(f"`masks` names {column!r}, which holds no images.")
        if kind == AUDIO:
            options |= {"sampling_rate": 1, "mono": True} if self._selection.is_probing else {}
            chosen = AudioOptions(**{"sampling_rate": form.rate, **options})
            return Audio(path, files, chosen, store, self._selection.pad_value)
        return Media(path, files) if files.has_paths else Texts(path, column, form)


def _renumbering(stored: list[str], names: list[str]) -> Array:
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers.get(name, len(names)) for name in stored], np.int32)


def _doubt_classes(column: Name, names: list[str], mode: str, rows: int) -> None:
    others = [name for name in names if not is_number(name)]
    if mode == "auto" and others and len(names) > max(10, 4 * len(others)):
        warn(
            f"Column {column!r} has mostly numbers, but also {some_of(others)}, so each value is "
            f'read as a class. Pass `label_mode="int"` to confirm that, or '
            f'`cast={{{column!r}: "float32"}}` to find the cells that are no numbers.'
        )
    elif mode == "auto" and len(names) > max(100, 0.9 * rows):
        warn(
            f"Nearly every row has its own text in {column!r}, and each is read as a class. Pass "
            f'`label_mode="int"` to confirm that, `label_mode="text"` to keep the text, or '
            f"`tokenizer={{{column!r}: ..., ...}}` with a tokenizer for each column of text."
        )
