"""Turns an array of text targets into classes, by the rule for all labels."""

from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.columns.labels.from_memory import read_cells
from keras_stream.columns.labels.held import Labels, encode_classes
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.columns.labels.options import options_by_output
from keras_stream.columns.labels.values import Origin
from keras_stream.errors import ArgumentError, Fix
from keras_stream.parts import Y
from keras_stream.source import Allocate
from keras_stream.sources.arrays.source import ArraySource
from keras_stream.sources.series.readers import RowReader


def are_texts(targets: Any) -> bool:
    """True for a list, an array or a pandas Series that has a text for each row."""
    is_column = isinstance(targets, np.ndarray) or hasattr(targets, "to_numpy")
    if not (isinstance(targets, list) or (is_column and len(targets.shape) == 1)):
        return False
    if is_column and getattr(targets.dtype, "kind", "O") not in "OUT":
        return False
    return any(isinstance(cell, str) for cell in targets)


class TextTargets(RowReader):
    """Reads the labels that some texts stand for. `like` is the `kind` of earlier ones."""

    def __init__(
        self, texts: Any, label_mode: Any, class_names: Any, like: LabelKind | None
    ) -> None:
        cells = np.asarray(texts, object).tolist()
        origin = Origin("`targets`", "row {:,} (counted from 0)".format, len(cells))
        options = options_by_output(label_mode, class_names, None)[None]
        labels, self.kind = read_cells(cells, origin, options, like, path=Y)
        if type(labels) is not Labels:
            raise ArgumentError(
                "Windows need one label in each row, but `targets` has lists.",
                Fix("label_mode", '"int"', "if each text is one class"),
            )
        super().__init__(ArraySource(labels.values, None, None, x_name="targets"))
        self.class_names, self._mode = labels.class_names, labels.mode

    def read(self, rows: Array, allocate: Allocate = np.empty) -> Tree:
        return encode_classes(super().read(rows, allocate), self.class_names, self._mode)

    def labels(self, rows: Array) -> Tree:
        return super().read(rows)
