"""A list of files with its labels and weights, from Python lists or from a table."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array
from keras_stream.columns.labels.from_memory import in_order_of_names
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.columns.labels.options import LIST_MODES, LabelOptions, options_by_output
from keras_stream.columns.labels.transcripts import Transcripts
from keras_stream.columns.listed.origin import TableFiles, TableOrigin
from keras_stream.columns.listed.reading import (
    as_column,
    read_input,
    read_labels,
    read_weights,
    rows_with_stray_labels,
)
from keras_stream.columns.listed.table import Column, listed
from keras_stream.errors import ArgumentError, KerasStreamError
from keras_stream.media.tokens.tokens import TextOptions, Tokens
from keras_stream.parts import Y
from keras_stream.sources.files.finding import RowPaths, as_files, find_files
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable

_NEEDS_IMAGES = '`label_mode="image"` needs one column, beside images as inputs.'


class Listed(NamedTuple):
    """Files, and what is listed beside them."""

    paths: PathTable
    labels: Any = None
    weights: Array | None = None
    inputs: Mapping[str, Array] = {}
    columns: TableOrigin | None = None
    times: Array | None = None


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
    kinds: dict[str | None, LabelKind] = dataclasses.field(default_factory=dict, init=False)
    """What the first labels of each output turned out to be. Later ones are read as that."""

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

    def read(self, paths: Any, labels: Any, kind: FileKind, targets: bool = False) -> Listed:
        """Find the files, and read what is listed beside them. `targets` allows more files."""
        outputs = list(labels) if isinstance(labels, Mapping) else []
        options = self._options_by_output(outputs, labels is not None)
        tokens = self._tokens(outputs) if labels is not None else self.text.by_name([], [])
        found = self._find(as_files(paths, "paths"), kind)
        read: Any
        if outputs:
            by_name = {
                name: self._labels(labels[name], found, name, options[name], tokens.get(name))
                for name in outputs
                if options[name].mode is not None
            }
            read = Outputs(by_name) if by_name else None
        else:
            target_kind = kind if targets else None
            read = self._labels(labels, found, None, options[None], tokens.get("y"), target_kind)
        unread = list(getattr(read, "unread", ()))
        column = as_column("sample_weight", self.sample_weight, len(found.paths))
        weights = read_weights(_covered(column, unread, unread)) if column else None
        table = found.table()
        if labels is not None and not outputs and options[None].mode is None:
            table.unused_classes = self._unused_classes(labels, found, options[None])
        if not isinstance(paths, TableFiles):
            return Listed(table, read, weights)
        inputs = {
            name: read_input(_covered(column, unread, unread))
            for name, column in paths.inputs.items()
        }
        return Listed(table, read, weights, inputs, paths.origin, paths.times)

    def read_labels(self, column: Column | None) -> Labels | None:
        """Labels that lie beside other samples than files."""
        options = self._options_by_output((), column is not None)[None]
        if column is None or options.mode is None:
            return None
        if options.mode == "image":
            raise ArgumentError(_NEEDS_IMAGES)
        labels, kind = read_labels(column, options, self.kinds.get(None), Y, self.pad_value)
        self.kinds.setdefault(None, kind)
        return labels

    def read_weights(self, count: int) -> Array | None:
        column = as_column("sample_weight", self.sample_weight, count)
        return read_weights(column) if column else None

    def _options_by_output(
        self, outputs: Collection[Any], has_labels: bool
    ) -> dict[str | None, LabelOptions]:
        if not all(isinstance(output, str) for output in outputs):
            raise ArgumentError(
                f"A dict of labels needs a name for each output. Found {some_of(outputs)}."
            )
        options = options_by_output(
            self.label_mode, self.class_names, self.label_separator, outputs, LIST_MODES
        )
        wanted = {output for output, own in options.items() if own.mode is not None} or {None}
        if self.kinds and has_labels and wanted != set(self.kinds):
            known = some_of(self.kinds) if None not in self.kinds else "no names"
            raise ArgumentError(
                f"The labels of the original sequence have {known}, but these have "
                f"{some_of(outputs) if outputs else 'no names'}."
            )
        return options

    def _unused_classes(self, labels: Any, found: RowPaths, options: LabelOptions) -> Array | None:
        """The classes that a split goes by. The labels are unwanted, so none is reported."""
        options = options._replace(mode="auto" if options.separator is None else "tags")
        with contextlib.suppress(KerasStreamError), warnings.catch_warnings(action="ignore"):
            read = dataclasses.replace(self)._labels(labels, found, None, options)
            classes: Array | None = read.strata()
            return classes
        return None

    def _tokens(self, outputs: list[str]) -> dict[str, Tokens]:
        if len(outputs) > 1 and not isinstance(self.text.tokenizer, Mapping | None):
            raise ArgumentError(
                f"Say which outputs are text, as in `tokenizer={{{outputs[0]!r}: tokenizer}}`."
            )
        return self.text.by_name([], outputs or ["y"])

    def _labels(
        self,
        labels: Any,
        found: RowPaths,
        output: str | None,
        options: LabelOptions,
        tokens: Tokens | None = None,
        target_kind: FileKind | None = None,
    ) -> Any:
        """The labels of one output, or the files of `target_kind` that they name."""
        if labels is None or options.mode is None:
            return None
        like, path = self.kinds.get(output), Y if output is None else (1, output)
        names = like.class_names if like else options.class_names
        column = _label_column(labels, len(found.paths), names)
        if tokens:
            self.kinds.setdefault(output, LabelKind("text"))
            return Transcripts.of(column, tokens.placed(path, "", self.pad_value))
        mode = like.mode if like else options.mode
        if target_kind and _names_files(
            column.without(found.missing), mode, target_kind, found.paths[0]
        ):
            return self._targets(column, target_kind)
        if mode == "image":
            raise ArgumentError(_NEEDS_IMAGES)
        strays = rows_with_stray_labels(column, found.missing, options)
        column = _covered(column, strays, found.missing)
        read, kind = read_labels(column, options, like, path, self.pad_value)
        self.kinds.setdefault(output, kind)
        read.columns = _column_names(labels, column)
        if strays:
            read.unread = np.array(strays)
        return read

    def read_targets(self, column: Column | None, kind: FileKind) -> PathTable | None:
        """The files that these labels name, if they name any."""
        is_named = column is not None and _names_files(column, self.label_mode, kind, "")
        return self._targets(column, kind) if column and is_named else None

    def _targets(self, column: Column, kind: FileKind) -> PathTable:
        self.kinds.setdefault(None, LabelKind("image"))
        return self._find(column, dataclasses.replace(kind, rare=kind.rare + kind.targets)).table()

    def _find(self, files: Column, kind: FileKind) -> RowPaths:
        return find_files(files, kind, self.directory, self.allow_missing, self.storage_options)


def _label_column(labels: Any, count: int, class_names: list[str] | None) -> Column:
    column = as_column("labels", labels, count)
    assert column is not None
    if not hasattr(labels, "columns"):
        return column
    header = list(labels.columns)
    order = [header.index(name) for name in in_order_of_names(header, class_names)]
    return listed("labels", labels.to_numpy()[:, order])


def _column_names(labels: Any, column: Column) -> tuple[str, ...]:
    names = column.name if isinstance(column.name, list) else getattr(labels, "columns", ())
    return tuple(map(str, names))


def _names_files(column: Column, mode: str, kind: FileKind, an_input: str) -> bool:
    if isinstance(column.name, list):
        return False
    if mode != "auto":
        return mode == "image"
    known = (*kind.endings, *kind.targets)
    own = "" if kind.extensions else os.path.splitext(an_input)[1].lower()
    endings = tuple(filter(None, (*known, own)))  # A kind for any ending has an empty one.
    return all(
        isinstance(label, str | os.PathLike) and str(label).lower().endswith(endings)
        for label in column.table.columns[column.name]
    )


def _covered(column: Column, rows: list[int], unfit: list[int]) -> Column:
    """The column with another row's cell in `rows`, which have no file and must not spoil it."""
    if not rows:
        return column
    return column.filled(rows, min(set(range(len(column.table.lines))) - set(unfit)))
