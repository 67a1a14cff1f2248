"""Puts the values that `impute` has found in place of the marks for nulls."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.categories import codes_of
from keras_stream._util.dtypes import is_float
from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, map_with_paths
from keras_stream.columns.fields import Codes, Field, Numbers, Stack
from keras_stream.columns.imputing import NULL_CODE, NULL_NUMBER, NULL_TEXT
from keras_stream.parts import X


class Filling:
    """Fills the nulls in x, for one sample or a batch."""

    def __init__(self, fields: Tree, values: Mapping[str, Any]) -> None:
        self._values = values
        self._fills: dict[TreePath, Array] = {}
        """For each part with imputed columns, the value for each place in its row."""
        for path, field in leaves_with_paths(fields, X):
            if any(str(column) in values for column in field.columns):
                self._fills[path] = self._fills_of(field)

    def _fills_of(self, field: Field) -> Array:
        if not isinstance(field, Numbers):
            return np.array([self._values[str(field.column)] or ""], object)
        dtype = np.dtype(np.int32) if isinstance(field, Codes) else field.dtype
        members = field.members if isinstance(field, Stack) else [(field, range(1))]
        fills = np.full(members[-1][1].stop, NULL_NUMBER if is_float(dtype) else NULL_CODE)
        for member, places in members:
            if str(member.column) in self._values:
                fills[places.start] = self._number_for(member)
        return fills.astype(dtype)

    def _number_for(self, field: Numbers) -> Any:
        value = self._values[str(field.column)]
        if not isinstance(field, Codes):
            return value
        (part,) = field.parts.values()
        vocabulary = part.codes[0].values
        return len(vocabulary) if value is None else codes_of([value], vocabulary)[0]

    def __call__(self, x: Tree, in_place: bool) -> Tree:
        def filled(path: TreePath, values: Any) -> Any:
            return _filled(values, self._fills[path], in_place) if path in self._fills else values

        return map_with_paths(filled, x, X)


def _filled(given: Any, fills: Array, in_place: bool) -> Any:
    values = np.asarray(given, fills.dtype)
    if is_float(fills.dtype):
        are_null = np.isnan(values)
    else:
        are_null = values == (NULL_TEXT if fills.dtype.hasobject else NULL_CODE)
    nulls = np.flatnonzero(are_null)
    if not nulls.size:
        return given
    if not (in_place and values.flags.writeable and values.flags.c_contiguous):
        values = values.copy()
    values.reshape(-1)[nulls] = fills[nulls % len(fills)]
    return values[()] if values.ndim == 0 else values
