"""The arguments that say which columns a sequence reads."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import check_flag, check_kind, is_integer, some_of
from keras_stream._util.dtypes import dtype_name
from keras_stream._util.trees import Tree, TreePath, leaves
from keras_stream.columns.dates.patterns import DateFormat
from keras_stream.columns.imputing import checked_impute
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.columns.labels.options import LabelOptions, options_by_output
from keras_stream.columns.listed.table import Name
from keras_stream.columns.tables.cells import ColumnRequest
from keras_stream.errors import ArgumentError
from keras_stream.media.tokens.tokens import TextOptions, Tokens


def _as_name(argument: str, value: Any) -> Name:
    if isinstance(value, str):
        return str(value)
    if is_integer(value) and value >= 0:
        return int(value)
    raise ArgumentError(
        f"`{argument}` must be a column, a list of columns, or a dict from names to either. Found "
        f"{value!r:.200} in place of a column."
    )


def _as_columns(argument: str, value: Any) -> Name | list[Name]:
    is_list = np.iterable(value) and not isinstance(value, str | bytes | Mapping | set)
    if is_list and (items := list(value)):
        return [_as_name(argument, item) for item in items]
    return _as_name(argument, value)


def _as_tree(argument: str, value: Any) -> Tree:
    """A column, or a dict whose values are columns or lists of them to stack."""
    if value is None:
        return None
    if isinstance(value, Mapping) and value:
        return {str(name): _as_columns(argument, columns) for name, columns in value.items()}
    columns = _as_columns(argument, value)
    return {str(column): column for column in columns} if isinstance(columns, list) else columns


def columns_in(tree: Tree) -> list[Name]:
    """Each column of a tree once, with those of stacked rows."""
    rows = (leaf if isinstance(leaf, list) else [leaf] for leaf in leaves(tree))
    return list(dict.fromkeys(column for row in rows for column in row))


@dataclasses.dataclass
class Settled:
    """What the first data that a selection was read from has decided for later data."""

    tree: Tree
    wants: dict[Name, ColumnRequest]
    tokens: dict[Any, Tokens]
    label_kinds: dict[TreePath, LabelKind]
    varying: set[Name]
    """The columns of lists that differ in length."""
    readers: dict[Name, Any] = dataclasses.field(default_factory=dict)
    """For each column of images or audio, the reader to follow."""
    imputed: dict[Name, str] = dataclasses.field(default_factory=dict)
    """The strategy for each column whose nulls `impute` fills."""


@dataclasses.dataclass
class Selection:
    """The arguments of `TableSequence` and `TFRecordSequence` that say what to read."""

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
    label_separator: Any = None
    directory: Any = None
    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    pad_value: Any = None
    stack: bool = False
    exclude: Any = ()
    impute: Any = None
    date_format: DateFormat = None
    is_probing: bool = False
    """Whether clips are only looked at, so that they need not agree in rate and channels."""
    settled: Settled | None = dataclasses.field(default=None, init=False)
    """Set once the first data has been read."""

    def __post_init__(self) -> None:
        x, y = _as_tree("x", self.x), _as_tree("y", self.y)
        self.tree: Tree = (x, y, _as_tree("sample_weight", self.sample_weight))
        check_flag("lengths", self.lengths)
        check_kind("cast", self.cast, Mapping | None, 'a dict such as {"price": "float32"}')
        self.cast = {
            column: dtype_name(dtype, f"cast[{column!r}]")
            for column, dtype in (self.cast or {}).items()
        }
        if not isinstance(self.default, Mapping):
            one_value = str | bytes | int | float | np.number | None
            check_kind("default", self.default, one_value, "a value or a dict")
        self.masks = self._by_column("masks", self.masks)
        self.categorical = self._by_column("categorical", self.categorical)
        self.exclude = self._by_column("exclude", self.exclude)
        if isinstance(checked_impute(self.impute), Mapping):
            self.impute = self._by_column("impute", self.impute)
            if both := [column for column in self.impute if column in self.named_defaults]:
                raise ArgumentError(f"`impute` and `default` both name {some_of(both)}. Drop one.")
        check_flag("stack", self.stack)
        if self.stack and (self.lengths or isinstance(self.x, Mapping)):
            raise ArgumentError(
                "`stack=True` makes `x` one matrix, so it goes with neither `lengths=True` nor a "
                "dict as `x`. In a dict, each list of columns is stacked without it."
            )
        self._label_options = options_by_output(
            self.label_mode,
            self.class_names,
            self.label_separator,
            y if isinstance(y, dict) else (),
        )

    def _by_column(self, argument: str, given: Any) -> dict[Name, Any]:
        """A column, a list of them or a dict, as a dict whose values may be `None`."""
        if given is None:
            return {}
        if isinstance(given, str):
            given = [given]
        check_kind(argument, given, Iterable, "a list of columns")
        values = given if isinstance(given, Mapping) else {}
        # JSON turns the numbers of columns into text.
        by_text = {str(column): column for column in columns_in(self.tree)}
        names = [_as_name(argument, name) for name in given]
        return {by_text.get(str(name), name): values.get(name) for name in names}

    @property
    def named_defaults(self) -> Mapping[Name, Any]:
        return self.default if isinstance(self.default, Mapping) else {}

    @property
    def default_for_all(self) -> Any:
        return None if isinstance(self.default, Mapping) else self.default

    def label_options(self, path: TreePath) -> LabelOptions:
        """The options of the output of `y` that has this path."""
        return self._label_options[None if None in self._label_options else str(path[1])]
