"""A list of files with its labels and weights, from Python lists or from a table."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_choice, check_class_names, some_of
from keras_stream._util.trees import Array, Path
from keras_stream.data.labels import Labels, Outputs
from keras_stream.data.lists.cells import GROUPS, plain_cells, saved_group
from keras_stream.data.lists.file_lists import Found, as_files, find_files
from keras_stream.data.lists.label_columns import CLASS_MODES, LabelKind, LabelReader
from keras_stream.data.lists.numbers import is_number, number_column
from keras_stream.data.lists.other_columns import TableFiles, TableOrigin, input_values
from keras_stream.data.lists.table import Column, listed
from keras_stream.data.text.tokens import TextOptions, Tokens
from keras_stream.data.text.transcripts import Transcripts
from keras_stream.errors import ArgumentError, DataError, KerasStreamError, warn
from keras_stream.source import Y
from keras_stream.storage.listing import FileKind
from keras_stream.storage.paths import PathTable

_MODES = ("auto", *CLASS_MODES, "float", "tags", "sequence", "image", None)


class Listed(NamedTuple):
    """Files, and what is listed beside them."""

    paths: PathTable
    labels: Any
    weights: Array | None
    inputs: dict[str, Array]
    columns: TableOrigin | None


@dataclasses.dataclass
class ListOptions:
    """See `ImageListSequence` for what each one means."""

    label_mode: Any = "auto"
    class_names: Any = None
    label_separator: Any = None
    sample_weight: Any = None
    directory: str | os.PathLike[str] | None = None
    storage_options: dict[str, Any] | None = None
    verbose: bool = True
    allow_missing: bool = False
    pad_value: Any = None
    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    output: str | None = dataclasses.field(default=None, init=False)
    kinds: dict[str | None, LabelKind] = dataclasses.field(default_factory=dict, init=False)
    """What the first labels of each output turned out to be. Later ones are read as that."""

    def __post_init__(self) -> None:
        if self._by_output():  # Each output's own are checked when it is read.
            return
        check_choice("label_mode", self.label_mode, _MODES)
        self.class_names = check_class_names(self.class_names)
        separator = self.label_separator
        if separator is not None and (
            not (isinstance(separator, str) and separator) or self.label_mode in ("int", "binary")
        ):
            raise ArgumentError(
                "Several tags in a cell give multi-hot rows, and need a separator. Received: "
                f"label_mode={self.label_mode!r}, label_separator={separator!r}."
            )

    def _by_output(self) -> dict[str, Mapping[str, Any]]:
        names = ("label_mode", "class_names", "label_separator")
        given = {name: getattr(self, name) for name in names}
        if isinstance(self.class_names, Mapping) and not all(
            isinstance(own, list | tuple | np.ndarray) for own in self.class_names.values()
        ):
            del given["class_names"]  # Its keys are the names.
        return {name: it for name, it in given.items() if isinstance(it, Mapping)}

    def _for_output(self, output: str) -> "ListOptions":
        own = {
            name: given.get(output, getattr(ListOptions, name))
            for name, given in self._by_output().items()
        }
        options = dataclasses.replace(self, **own)
        options.output, options.kinds = output, self.kinds
        return options

    def for_other_files(
        self, labelled: bool = True, weights: Any = None, allow_missing: bool = False
    ) -> "ListOptions":
        """The same for other files, which have these weights, and labels of the same kinds."""
        options = dataclasses.replace(self, sample_weight=weights, allow_missing=allow_missing)
        options.kinds = self.kinds
        if not labelled:
            options.label_mode, options.class_names, options.label_separator = "auto", None, None
            options.text = TextOptions()
        return options

    @staticmethod
    def shared(keywords: Mapping[str, Any]) -> dict[str, Any]:
        """What follows from the options of every sequence."""
        skips = isinstance(choice := keywords.get("on_error"), str) and choice == "skip"
        return {"allow_missing": skips, "pad_value": keywords.get("pad_value")}

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> "ListOptions":
        shared = {**cls.shared(keywords), "text": TextOptions.take(keywords)}
        names = [
            field.name
            for field in dataclasses.fields(cls)
            if field.init and field.name not in shared
        ]
        return cls(**{name: keywords.pop(name) for name in names if name in keywords}, **shared)

    def read(self, paths: Any, labels: Any, kind: FileKind, targets: bool = False) -> Listed:
        """With `targets`, labels may be files too."""
        outputs = labels if isinstance(labels, Mapping) else {}
        for name, given in self._by_output().items():
            if unknown := [output for output in given if output not in outputs]:
                raise ArgumentError(
                    f"`{name}` names the outputs {some_of(unknown)}, but the labels have "
                    f"{some_of(outputs) if outputs else 'no names'}."
                )
        if not all(isinstance(output, str) for output in outputs):
            raise ArgumentError(
                f"A dict of labels needs a name for each output. Found {some_of(outputs)}."
            )
        read_outputs = {name for name in outputs if self._for_output(name).label_mode} or {None}
        if self.kinds and labels is not None and read_outputs != set(self.kinds):
            known = some_of(self.kinds) if None not in self.kinds else "no names"
            raise ArgumentError(
                f"The labels of the original sequence have {known}, but these have "
                f"{some_of(outputs) if outputs else 'no names'}."
            )
        tokens = self._tokens(list(outputs) or ["y"] * (labels is not None))
        found = self._find(as_files(paths, "paths"), kind)
        count, gone = len(found.paths), found.no_samples
        missing = (found.missing - np.searchsorted(gone, found.missing)).astype(int).tolist()
        if outputs and self.label_mode:
            by_name = {
                name: self._for_output(name)._labels(it, found, missing, None, tokens.get(name))
                for name, it in outputs.items()
            }
            read: Any = Outputs({name: it for name, it in by_name.items() if it is not None})
        else:
            read = self._labels(labels, found, missing, kind if targets else None, tokens.get("y"))

        def kept(column: Column, rows: list[int]) -> Column:
            """Rows without a file, such as a header, must not spoil a column."""
            stand_in = min(set(range(count - len(gone))) - set(rows)) if rows else 0
            return column.without(gone).filled(rows, stand_in) if rows else column.without(gone)

        column = as_column("sample_weight", self.sample_weight, count)
        unread = list(getattr(read, "unread", ()))
        weights = _weights(kept(column, unread)) if column else None
        table = found.table()
        if self.label_mode is None and labels is not None and not outputs:
            table.unused_classes = self._unused_classes(labels, found, missing)
        if not isinstance(paths, TableFiles):
            return Listed(table, read, weights, {}, None)
        inputs = {name: input_values(kept(it, unread)) for name, it in paths.inputs.items()}
        origin = dataclasses.replace(paths.origin, no_samples=gone)
        return Listed(table, read, weights, inputs, origin)

    def _unused_classes(self, labels: Any, found: Found, missing: list[int]) -> Array | None:
        """A split goes by them too. The labels are not wanted, so nothing is said of them."""
        with contextlib.suppress(KerasStreamError), warnings.catch_warnings(action="ignore"):
            options = dataclasses.replace(self, label_mode="auto")
            classes: Array | None = options._labels(labels, found, missing, None, None).strata()
            return classes
        return None

    def _tokens(self, outputs: list[str]) -> dict[str, Tokens]:
        if outputs[1:] and not isinstance(self.text.tokenizer, Mapping | None):
            raise ArgumentError(
                f"Say which outputs are text, as in `tokenizer={{{outputs[0]!r}: tokenizer}}`."
            )
        return self.text.by_name([], outputs)

    @property
    def _path(self) -> Path:
        return Y if self.output is None else (1, self.output)

    def _labels(
        self, labels: Any, found: Found, missing: list[int], kind: Any, tokens: Tokens | None
    ) -> Any:
        """`Labels`, or the files of this `kind` that they name."""
        column = self._in_class_order(labels if self.label_mode else None, len(found.paths))
        column = column and column.without(found.no_samples)
        if column and tokens:
            self.kinds.setdefault(self.output, LabelKind("text"))
            return Transcripts.of(column, tokens.placed(self._path, "", self.pad_value))
        if column and kind and self._names_files(column.without(missing), kind):
            self.kinds.setdefault(self.output, LabelKind("image"))
            return self._find(column, kind).table()
        if not (column and (strays := self._strays(column, missing))):
            return self.read_labels(column)
        stand_in = min(set(range(len(column.table.lines))) - set(missing))
        read = self.read_labels(column.filled(strays, stand_in))
        assert read is not None
        read.unread = np.array(strays)
        return read

    def read_labels(self, column: Column | None) -> Labels | None:
        if column is None or self.label_mode is None:
            return None
        if self.label_mode == "image":
            raise ArgumentError('`label_mode="image"` needs one column, beside images as inputs.')
        labels = (reader := self._reader(column)).read()
        self.kinds.setdefault(self.output, reader.kind_of(labels))
        return labels

    def read_weights(self, count: int) -> Array | None:
        column = as_column("sample_weight", self.sample_weight, count)
        return _weights(column) if column else None

    def _reader(self, column: Column) -> LabelReader:
        mode, path, like = str(self.label_mode), self._path, self.kinds.get(self.output)
        return LabelReader(
            column, mode, self.class_names, self.label_separator, self.pad_value, path, like
        )

    def _find(self, files: Column, kind: FileKind) -> Found:
        return find_files(files, kind, self.directory, self.allow_missing, self.storage_options)

    def _in_class_order(self, labels: Any, count: int) -> Column | None:
        column = as_column("labels", labels, count)
        if column is None or not hasattr(labels, "columns"):
            return column
        order = self._reader(column).order_of(list(labels.columns))
        return listed("labels", labels.to_numpy()[:, order])

    def _names_files(self, column: Column, kind: FileKind) -> bool:
        if like := self.kinds.get(self.output):
            return like.mode == "image"
        if isinstance(column.name, list) or self.label_mode != "auto":
            return self.label_mode == "image" and not isinstance(column.name, list)
        return all(
            isinstance(label, str | os.PathLike) and str(label).lower().endswith(kind.extensions)
            for label in column.table.columns[column.name]
        )

    def _strays(self, column: Column, missing: list[int]) -> list[int]:
        """The rows without a file whose label no row with a file has, such as a header."""
        strays, absent = set(), set(missing)
        for name in column.names if missing else ():
            names = list(map(self._names_in, plain_cells(column.table, name)))
            known = {it for row, own in enumerate(names) if row not in absent for it in own}
            new = {it for row in missing for it in names[row]} - known - {*(self.class_names or ())}
            if are_numbers := all(map(is_number, known)):
                new = {it for it in new if not is_number(it)}
            strays |= {row for row in missing if names[row] & new}
            early = sorted(it for it in new if "" < it < max(known, default=""))
            if early and not (are_numbers or self.class_names):
                warn(
                    f"Only rows without a file have the labels {some_of(early)} in "
                    f"{column.table.name}, so those get no class number, and the classes after "
                    "them move up. Pass `class_names` to fix the numbers."
                )
        return sorted(strays)

    def _names_in(self, cell: Any) -> set[str]:
        if isinstance(cell, str) and (group := saved_group(cell)) is not None:
            cell = group
        elif isinstance(cell, str) and (self.label_separator or self.label_mode == "sequence"):
            cell = re.split(re.escape(self.label_separator or "") or r"[\s,]+", cell)
        return _texts_in(cell)


def _texts_in(cell: Any) -> set[str]:
    if isinstance(cell, GROUPS):
        return {text for item in cell for text in _texts_in(item)} - {""}
    return {str(cell).strip()}


def _weights(column: Column) -> Array:
    values = number_column(column.table, column.name)
    if negative := np.flatnonzero(values < 0).tolist():
        raise DataError(f"Sample weights must not be negative: {column.table.where(negative)}.")
    return values


def as_column(name: str, values: Any, count: int) -> Column | None:
    """One value per file, by position."""
    if values is None or isinstance(values, Column):
        return values
    if hasattr(values, "columns") and hasattr(values, "to_numpy"):
        values = values.to_numpy()
    elif hasattr(values, "to_list"):
        values = values.to_list()
    elif hasattr(values, "__array__"):
        values = np.asanyarray(values)
    is_list = isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0
    if not is_list or isinstance(values, str | bytes) or len(values) != count:
        found = (
            f"{len(values):,}" if is_list and not isinstance(values, str) else repr(values)[:100]
        )
        raise ArgumentError(
            f"`{name}` must list one value for each of the {count:,} paths. Found {found}."
        )
    return listed(name, values)
