"""Which columns a sequence reads, and how each is stored."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_flag, check_kind, is_integer, some_of
from keras_stream._util.dtypes import STRING, dtype_name
from keras_stream._util.trees import Path, Tree, leaves, leaves_with_paths, map_leaves
from keras_stream.data.lists.table import Name
from keras_stream.data.tables.cells import BYTES, NUMBERS, RECORDS, TEXT, Form, Want
from keras_stream.data.tables.scan import check_columns
from keras_stream.data.tables.store import columns_of, forms_of
from keras_stream.data.tables.table import Table
from keras_stream.data.text.tokens import TextOptions, Tokens
from keras_stream.data.tfrecord.feature import Feature
from keras_stream.errors import ArgumentError, Fix

_LABEL_MODES = ("auto", "int", "categorical", "binary", "tags", "text")
_DEEPEST = 8


def _as_name(argument: str, value: Any) -> Name:
    if isinstance(value, str) or (is_integer(value) and value >= 0):
        return str(value) if isinstance(value, str) else int(value)
    raise ArgumentError(
        f"`{argument}` must be a column, a list of columns, or a dict from names to either. Found "
        f"{value!r:.200} in place of a column."
    )


def _as_columns(argument: str, value: Any) -> Name | list[Name]:
    if np.iterable(value) and not isinstance(value, str | bytes | Mapping | set):
        return [_as_name(argument, it) for it in list(value) or [value]]
    return _as_name(argument, value)


def _as_tree(argument: str, value: Any) -> Tree:
    """A column, or a dict whose values are columns or lists of them to stack."""
    if isinstance(value, Mapping) and value:
        return {str(name): _as_columns(argument, it) for name, it in value.items()}
    columns = None if value is None else _as_columns(argument, value)
    return {str(it): it for it in columns} if isinstance(columns, list) else columns


def columns_in(tree: Tree) -> list[Name]:
    nested = (it if isinstance(it, list) else [it] for it in leaves(tree))
    return list(dict.fromkeys(column for columns in nested for column in columns))


@dataclasses.dataclass
class Settled:
    """What the first table that a selection was read from has decided for later ones."""

    tree: Tree
    wants: dict[Name, Want]
    tokens: dict[Name, Tokens]
    class_names: dict[Path, list[str]] = dataclasses.field(default_factory=dict)
    varying: set[Name] = dataclasses.field(default_factory=set)
    """The columns of lists that differ in length."""
    readers: dict[Name, Any] = dataclasses.field(default_factory=dict)
    """For each column of images or audio, the reader to follow."""


@dataclasses.dataclass
class Selection:
    """The arguments of `TableSequence` that say what to read."""

    x: Any = None
    y: Any = None
    sample_weight: Any = None
    default: Any = None
    cast: Any = None
    lengths: bool = False
    masks: Any = ()
    categorical: Any = ()
    class_names: Any = None
    label_mode: Any = "auto"
    directory: Any = None
    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    pad_value: Any = None
    is_probing: bool = False
    """Whether clips are only looked at, so that they need not agree in rate and channels."""
    settled: Settled | None = dataclasses.field(default=None, init=False)
    """Set by the first `Plan`."""

    def __post_init__(self) -> None:
        weight = self.sample_weight
        weight = None if weight is None else _as_name("sample_weight", weight)
        self.tree: Tree = (_as_tree("x", self.x), _as_tree("y", self.y), weight)
        check_flag("lengths", self.lengths)
        check_kind("cast", self.cast, Mapping | None, 'a dict such as {"price": "float32"}')
        self.cast = {it: dtype_name(to, f"cast[{it!r}]") for it, to in (self.cast or {}).items()}
        for argument in ("masks", "categorical"):
            given = getattr(self, argument)
            given = [given] if isinstance(given, str) else () if given is None else given
            check_kind(argument, given, Iterable, "a list of columns")
            own = given if isinstance(given, Mapping) else {}
            # JSON turns the numbers of columns into text.
            columns = {str(it): it for it in columns_in(self.tree)}
            names = [_as_name(argument, it) for it in given]
            setattr(self, argument, {columns.get(str(it), it): own.get(it) for it in names})
        modes = self.label_mode
        for mode in modes.values() if isinstance(modes, Mapping) else [modes]:
            check_choice("label_mode", mode, _LABEL_MODES)

    def for_label(self, argument: str, path: Path) -> Any:
        """The `class_names` or `label_mode` of one output."""
        if argument == "class_names" and self.settled and path in self.settled.class_names:
            return self.settled.class_names[path]
        given = getattr(self, argument)
        if not isinstance(given, Mapping):
            return given
        outputs = self.tree[1] if isinstance(self.tree[1], dict) else {}
        if unknown := [name for name in given if name not in outputs]:
            raise ArgumentError(
                f"`{argument}` names the outputs {some_of(unknown)}, but `y` has "
                f"{some_of(outputs) if outputs else 'no names'}."
            )
        return given.get(path[-1], getattr(Selection, argument))


class Plan:
    """The columns of a selection in one table, with the form that each has there."""

    tree: Tree
    forms: dict[Name, Form]
    wants: dict[Name, Want]
    tokens: dict[Name, Tokens]

    def __init__(self, table: Table, selection: Selection) -> None:
        self._selection = selection
        if selection.settled is None:
            self._find(table)
            selection.settled = Settled(self.tree, dict(self.wants), self.tokens)
        else:
            self._follow(table, selection.settled)
        if table.key_column:
            self.wants.setdefault(table.key_column, Want(Form(TEXT)))

    def _follow(self, table: Table, settled: Settled) -> None:
        """Read `table` like further rows of the first, but for the classes that it declares."""
        self.tree, self.tokens, self.wants = settled.tree, settled.tokens, dict(settled.wants)
        check_columns(table, self.wants)
        self.forms = {column: want.form for column, want in self.wants.items() if want.form}
        for path, column in leaves_with_paths(self.tree[1], (1,)):
            if path in settled.class_names and self.forms[column].kind in (NUMBERS, TEXT):
                self._follow_classes(table, column)

    def _follow_classes(self, table: Table, column: Name) -> None:
        """One table may spell its classes out where another numbers them."""
        want, first = self.wants[column], self.forms[column]
        own = forms_of(table, {column: Want()})[column]
        if own.class_names or (own.kind == TEXT and first.kind == NUMBERS):
            default = want.default if own.kind == first.kind else None
            self.forms[column], self.wants[column] = own, Want(own, None, default, own.kind == TEXT)

    def _find(self, table: Table) -> None:
        selection = self._selection
        x, y, weight = selection.tree
        if x is None:
            known, taken = columns_of(table), list(map(str, columns_in((y, weight))))
            x = {str(it): it for it in known if not any(_covers(it, own) for own in taken)}
            if not x:
                raise ArgumentError(f"No column is left for `x`: there are only {some_of(known)}.")
        if selection.lengths and not isinstance(x, dict):
            x = {str(x): x}
        self.tree = (x, y, weight)
        for _ in range(_DEEPEST):
            wants = {it: self._hint(it) for it in columns_in(self.tree)}
            self.forms = forms_of(table, wants)
            if all(form.kind != RECORDS for form in self.forms.values()):
                break
            self.tree = map_leaves(self._with_fields, self.tree)
        else:
            raise ArgumentError(
                f"{table.name} has records within records past a depth of {_DEEPEST}."
            )
        self._check_unused()
        self.tokens = selection.text.by_name(*map(self._texts_in, (0, 1)))
        self.wants = {column: self._want(column, form) for column, form in self.forms.items()}

    def _with_fields(self, column: Any) -> Tree:
        if isinstance(column, list):
            nested = map(self._with_fields, column)
            return [own for it in nested for own in leaves(it)]
        return {name: f"{column}.{name}" for name in self.forms[column].fields} or column

    def _hint(self, column: Name) -> Want:
        selection = self._selection
        cast = selection.cast.get(column)
        is_given = isinstance(selection.default, Mapping) and column in selection.default
        return Want(None, STRING if column in selection.categorical else cast, is_given or None)

    def _texts_in(self, side: int) -> list[Name]:
        single = (it for it in leaves(self.tree[side]) if not isinstance(it, list))
        free = (it for it in single if it not in self._selection.categorical)
        return [it for it in free if self.forms[it].kind == TEXT and not self.forms[it].shape]

    def _check_unused(self) -> None:
        selection = self._selection
        rows = [path[-1] for path, it in leaves_with_paths(self.tree) if isinstance(it, list)]
        for argument, names, known in (
            ("cast", selection.cast, [*self.forms, *rows]),
            (
                "default",
                selection.default if isinstance(selection.default, Mapping) else (),
                self.forms,
            ),
            (
                "masks",
                selection.masks,
                [it for it, form in self.forms.items() if form.kind == BYTES],
            ),
            ("categorical", selection.categorical, columns_in(self.tree[0])),
        ):
            if unknown := [name for name in names if name not in known]:
                raise ArgumentError(
                    f"`{argument}` names {some_of(unknown)}, but applies only to "
                    f"{some_of(known, limit=50)}."
                )

    def _want(self, column: Name, form: Form) -> Want:
        selection, cast = self._selection, self._hint(column).cast
        if column in selection.cast and (cast == STRING) != (form.kind != NUMBERS):
            raise ArgumentError(f"`cast` cannot turn {column!r}, which holds {form}, into {cast}.")
        is_label = any(
            it == column and selection.for_label("label_mode", path) != "text"
            for path, it in leaves_with_paths(self.tree[1], (1,))
            if not isinstance(it, list)
        )
        is_class = form.kind == TEXT and is_label and column not in self.tokens
        cast = cast if (form.kind, cast == STRING) in ((NUMBERS, False), (TEXT, True)) else None
        default = self._default(column, form._replace(dtype=cast or form.dtype))
        return Want(form, cast, default, is_class or column in selection.categorical)

    def _default(self, column: Name, form: Form) -> Any:
        given = self._selection.default
        if not isinstance(given, Mapping):  # One for all is for numbers, and "" stands in for text.
            check_kind("default", given, str | int | float | np.number | None, "a value or a dict")
            is_text = isinstance(given, str)
            if given is None or form.kind == BYTES or (is_text and form.kind == NUMBERS):
                return None
            if form.kind == TEXT:
                return given if is_text else ""
        value = given.get(column) if isinstance(given, Mapping) else given
        if form.kind == TEXT and column in self._selection.categorical and is_integer(value):
            value = str(value)
        try:
            if form.kind == BYTES and not isinstance(value, bytes | None):
                raise ArgumentError(f"`default={value!r:.80}` is not the bytes of a file.")
            encoding = "text" if form.kind == TEXT else None
            feature = Feature(form.dtype or STRING, form.shape, encoding, value)
        except ArgumentError as error:
            if not isinstance(given, Mapping):  # It need not suit a column that has no nulls.
                return None
            raise ArgumentError(
                f"Column {column!r}: {error.problem}", Fix("cast", purpose="for another type")
            ) from None
        return value.decode() if encoding and isinstance(value, bytes) else feature.default


def _covers(column: Any, named: str) -> bool:
    """Whether a name, which may have alternatives or a field, is about this column."""
    return any(it == str(column) or it.startswith(f"{column}.") for it in named.split(";"))
