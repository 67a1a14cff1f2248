"""Finds the columns of a selection in some data, and decides how each is stored."""

from collections.abc import Mapping
from typing import Any

from keras_stream._util.checks import is_integer, some_of
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import Tree, leaves, leaves_with_paths, map_leaves
from keras_stream.columns.defaults import as_plain, default_cell, needs_floats
from keras_stream.columns.imputing import NULL_NUMBER, NULL_TEXT, strategy_for
from keras_stream.columns.inputs import STACKED, check_excluded, check_stackable, without
from keras_stream.columns.labels.options import LabelOptions
from keras_stream.columns.listed.table import Name
from keras_stream.columns.rows import Columns, Store
from keras_stream.columns.selection import Selection, Settled, columns_in
from keras_stream.columns.tables.cells import (
    BYTES,
    NUMBERS,
    RECORDS,
    TEXT,
    ColumnRequest,
    ColumnType,
)
from keras_stream.columns.texts import find_tokens, with_pairs
from keras_stream.errors import ArgumentError, Fix
from keras_stream.media.tokens.tokens import Tokens
from keras_stream.parts import Y

_DEEPEST = 8
_FLOAT64 = "float64"


class Plan:
    """The columns of a selection in some data, with the form that each has there."""

    tree: Tree
    """`(x, y, sample_weight)` with a column, or a list of columns to stack, for each part."""
    wants: dict[Name, ColumnRequest]
    tokens: dict[Any, Tokens]
    """By column, or for a pair by the tuple of its columns."""
    imputed: dict[Name, str]
    """The strategy for each column whose nulls are stored as marks, for `impute` to fill."""

    def __init__(self, columns: Columns, selection: Selection) -> None:
        self.columns, self.selection = columns, selection
        self.coded_for_stack: list[Name] = []
        """The columns of text that are categories only because they are stacked."""
        self._marks: dict[Name, Any] = {}
        if selection.settled is None:
            self._find()
        else:
            self._follow(selection.settled)

    def form(self, column: Name) -> ColumnType:
        """What a column holds, before it is cast or coded."""
        form = self.wants[column].form
        assert form is not None
        return form

    def open_store(self) -> Store:
        store = self.columns.store(self.wants, self._targets)
        # Only the scan tells which whole numbers have gaps that a fraction must fill.
        widened = {}
        for column in (store.bad_counts.keys() & self.wants.keys()) - self._targets:
            want, form, default = self.wants[column], self.form(column), self._for_all
            if want.default is None and not want.cast and self._is_widened(form, default):
                widened[column] = ColumnRequest(form._replace(dtype=_FLOAT64), None, default)
        if not widened:
            return store
        store.close()
        self.wants |= widened
        return self.columns.store(self.wants, self._targets)

    def _use(self, tree: Tree) -> None:
        self.tree = tree
        self._targets = set(columns_in(tree[1:]))
        self._labels: dict[Name, LabelOptions] = {}
        """The columns of `y` that are not stacked and not kept as text."""
        for path, column in leaves_with_paths(tree[1], Y):
            options = self.selection.label_options(path)
            if not isinstance(column, list) and options.mode != "text":
                self._labels[column] = options

    @property
    def _for_all(self) -> Any:
        return as_plain(self.selection.default_for_all)

    # The first data.

    def _find(self) -> None:
        selection = self.selection
        x, y, weight = selection.tree
        if x is None:
            inputs = self.columns.inputs_beside(columns_in((y, weight)))
            x = {str(column): column for column in inputs}
        if selection.lengths and not isinstance(x, dict):
            x = {str(x): x}
        self._use((columns_in(x) if selection.stack else x, y, weight))
        seen: list[Name] = []
        for _ in range(_DEEPEST):
            if selection.exclude:
                seen += columns_in(self.tree)
                self._use((without(self.tree[0], selection.exclude), *self.tree[1:]))
            forms = self._find_forms(columns_in(self.tree), is_first_look=True)
            if all(form.kind != RECORDS for form in forms.values()):
                break
            self._use(_with_fields(self.tree, forms))
        else:
            raise ArgumentError(
                f"{self.columns.name} has records within records past a depth of {_DEEPEST}."
            )
        if selection.exclude:
            check_excluded(selection.exclude, [*self.columns.inputs_beside(()), *seen])
        if selection.stack:
            self._code_stacked_texts(forms)
        self._check_unused(forms)
        self._use((with_pairs(self.tree[0], selection), *self.tree[1:]))
        self.tokens = find_tokens(self.tree, forms, selection)
        self.imputed = {}
        if selection.impute is not None:
            self._choose_imputed(forms)
            forms = self._find_forms(list(forms))
        self.wants = {column: self._want(column, form) for column, form in forms.items()}

    def _code_stacked_texts(self, forms: dict[Name, ColumnType]) -> None:
        selection = self.selection
        check_stackable(self.tree[0], forms, selection.cast)
        for column in self.tree[0]:
            if forms[column].kind == TEXT and column not in selection.categorical:
                selection.categorical[column] = None
                self.coded_for_stack.append(column)

    def _choose_imputed(self, forms: dict[Name, ColumnType]) -> None:
        selection = self.selection
        taken = {*self._targets, *self.tokens, *selection.named_defaults}
        taken.update(*selection.text.pairs)
        inputs = [column for column in columns_in(self.tree[0]) if column not in taken]
        named = selection.impute if isinstance(selection.impute, Mapping) else ()
        if others := set(named).difference(inputs):
            raise ArgumentError(
                f"`impute` names {some_of(sorted(others, key=str))}, but fills only inputs that "
                f"are no labels, weights or tokens: {some_of(inputs, limit=50)}."
            )
        for column in inputs:
            form, is_coded = forms[column], column in selection.categorical
            cast = selection.cast.get(column)
            if strategy := strategy_for(column, form, selection.impute, cast, is_coded):
                self.imputed[column] = strategy
                self._marks[column] = NULL_TEXT if form.kind == TEXT else NULL_NUMBER

    def _find_forms(
        self, columns: list[Name], is_first_look: bool = False
    ) -> dict[Name, ColumnType]:
        hints = {
            column: ColumnRequest(
                None, self._cast(column), self._named(column), is_one_label=self._is_one(column)
            )
            for column in columns
        }
        for_all = {}
        if self._for_all is not None:  # It never stands in for a label or a weight.
            for_all = {column: self._for_all for column in columns if column not in self._targets}
        elif is_first_look and (impute := self.selection.impute) is not None:
            named = impute if isinstance(impute, Mapping) else columns
            for_all = dict.fromkeys((set(named) & set(columns)) - self._targets, NULL_NUMBER)
            for_all = {name: mark for name, mark in for_all.items() if self._named(name) is None}
        as_text = {
            column: hint._replace(cast=STRING)
            for column, hint in hints.items()
            if self._reads_text(column)
        }
        forms = self.columns.forms(hints | as_text, for_all)
        if any(forms[column].shape for column in as_text):  # Lists keep the type of their items.
            as_text = {column: hint for column, hint in as_text.items() if not forms[column].shape}
            forms = self.columns.forms(hints | as_text, for_all)
        return forms

    def _is_one(self, column: Name) -> bool:
        return column in self._labels and self._labels[column].mode not in ("tags", "sequence")

    def _reads_text(self, column: Name) -> bool:
        """True if a cell such as `1,2` holds several labels, and is not one number."""
        is_label = column in self._labels and column not in self.selection.cast
        return is_label and self._labels[column].reads_text

    def _cast(self, column: Name) -> str | None:
        return STRING if column in self.selection.categorical else self.selection.cast.get(column)

    def _named(self, column: Name) -> Any:
        """The default that is meant for this very column."""
        default = as_plain(self._marks.get(column, self.selection.named_defaults.get(column)))
        if default is None and column in self._labels and self._labels[column].allows_empty_cells:
            return []
        return default

    def _check_unused(self, forms: dict[Name, ColumnType]) -> None:
        selection = self.selection
        rows = [path[-1] for path, leaf in leaves_with_paths(self.tree) if isinstance(leaf, list)]
        files = [column for column, form in forms.items() if form.kind == BYTES]
        for argument, names, known in (
            ("cast", selection.cast, [*forms, *rows]),
            ("default", selection.named_defaults, list(forms)),
            ("masks", selection.masks, files),
            ("categorical", selection.categorical, columns_in(self.tree[0])),
        ):
            usable = set(known)
            if unknown := [name for name in names if name not in usable]:
                raise ArgumentError(
                    f"`{argument}` names {some_of(unknown)}, but applies only to "
                    f"{some_of(known, limit=50) if known else 'encoded images'}."
                )

    def _want(self, column: Name, form: ColumnType) -> ColumnRequest:
        selection, cast = self.selection, self._cast(column)
        if column in selection.cast and form.kind == (NUMBERS if cast == STRING else TEXT):
            raise ArgumentError(f"`cast` cannot turn {column!r}, which holds {form}, into {cast}.")
        if form.kind == TEXT and not form.shape and self._reads_text(column):
            cast = STRING
        elif form.kind != (TEXT if cast == STRING else NUMBERS):
            cast = None  # Images are cast once they are decoded.
        if not cast and self._becomes_float32(column, form):
            cast = STACKED
            if self._is_widened(form, NULL_NUMBER) and form.dtype != "bool":
                form = form._replace(dtype=_FLOAT64)  # Later cells may have fractions.
        elif not cast and self._is_widened(form, self._named(column)):
            form = form._replace(dtype=_FLOAT64)
        is_class = form.kind == TEXT and column in self._labels and column not in self.tokens
        default = self._default(column, form._replace(dtype=cast or form.dtype))
        is_coded = is_class or column in selection.categorical or default == NULL_TEXT
        is_one_label = is_class and self._is_one(column)
        return ColumnRequest(form, cast, default, is_coded, is_one_label=is_one_label)

    def _becomes_float32(self, column: Name, form: ColumnType) -> bool:
        """True for stacked numbers, and for imputed ones that have no room for a mark."""
        if form.kind != NUMBERS or column in self._targets or column in self.selection.categorical:
            return False
        is_choice = form.dtype == "bool" or bool(form.class_names)
        return self.selection.stack or (is_choice and column in self.imputed)

    def _is_widened(self, form: ColumnType, default: Any) -> bool:
        is_plain = form.kind == NUMBERS and not (form.unit or form.class_names)
        return is_plain and needs_floats(default, form.dtype)

    def _default(self, column: Name, form: ColumnType) -> Any:
        default = self._named(column)
        if default is None:
            return None if column in self._targets else self.default_for_all(form)
        if default == [] and column not in self.selection.named_defaults:  # No tags.
            if form.shape:
                return [] if form.shape[0] is None else None
            return "" if form.kind == TEXT else None
        if form.kind == TEXT and column in self.selection.categorical and is_integer(default):
            default = str(default)
        if isinstance(default, str) and form.kind == BYTES and not form.media:
            default = default.encode()
        elif isinstance(default, bytes) and form.kind == TEXT:
            default = default.decode()
        try:
            if form.kind == BYTES and not isinstance(default, bytes | list):
                raise ArgumentError(f"`default={default!r:.80}` is not the bytes of a file.")
            default_cell(default, form.dtype or STRING, form.shape, form.kind == TEXT)
        except ArgumentError as error:
            raise ArgumentError(
                f"Column {column!r}: {error.problem}", Fix("cast", purpose="for another type")
            ) from None
        return default

    def default_for_all(self, form: ColumnType) -> Any:
        """What the one default for all columns is in a column of this form, if it suits it."""
        default = self._for_all
        if default is None or form.kind == BYTES:
            return None
        if form.kind == TEXT:  # Beside a number for the numbers, text gets "".
            return default if isinstance(default, str) else ""
        try:
            default_cell(default, form.dtype, form.shape)
        except ArgumentError:  # It need not suit a column that has no nulls.
            return None
        return default

    # Later data.

    def _follow(self, settled: Settled) -> None:
        """Read the data like further rows of the first, but for how it spells its labels."""
        self._use(settled.tree)
        self.tokens, self.wants = settled.tokens, dict(settled.wants)
        self.imputed = settled.imputed
        # `impute` must not make up a whole column that the data lacks.
        needed = {column: self.wants[column]._replace(default=None) for column in self.imputed}
        self.columns.check(self.wants | needed)
        labels = [
            column
            for path, column in leaves_with_paths(self.tree[1], Y)
            if path in settled.label_kinds and not isinstance(column, list)
        ]
        if not labels:
            return
        for column, own in self._find_forms(labels).items():
            if not _reads_like(own, self.form(column)):
                self.wants[column] = self._want(column, own)


def _reads_like(own: ColumnType, first: ColumnType) -> bool:
    """True if labels of this form are read as the first ones, since few cells tell little.

    Otherwise the label rule compares them: one table may name the classes that another numbers.
    """
    if own.kind not in (NUMBERS, TEXT):  # The store says what is wrong with them.
        return True
    if own.class_names or len(own.shape) != len(first.shape):
        return False
    return first.kind == TEXT or (own.kind == NUMBERS and "float" in first.dtype)


def _with_fields(tree: Tree, forms: dict[Name, ColumnType]) -> Tree:
    """The tree with the fields of each column of records in its place."""

    def fields(column: Any) -> Tree:
        if isinstance(column, list):
            return [field for item in column for field in leaves(fields(item))]
        return {name: f"{column}.{name}" for name in forms[column].fields} or column

    return map_leaves(fields, tree)
