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

_BITS = {np.dtype(np.float32): np.int32, np.dtype(np.float64): np.int64}
_BLOCK_VALUES = 1 << 15
"""So many are filled at once, which fit the CPU cache."""


class Filling:
    """Fills the nulls in x, for one sample or a batch."""

    def __init__(self, fields: Tree, values: Mapping[str, Any]) -> None:
        self._values = values
        self._fills: dict[TreePath, Array] = {}
        """For each part with imputed columns, the value for each place in its row."""
        self._blocks: dict[TreePath, Array] = {}
        """Those values for many rows end to end, for rows of floats that are imputed throughout."""
        for path, field in leaves_with_paths(fields, X):
            if any(str(column) in values for column in field.columns):
                self._fills[path] = fills = self._fills_of(field)
                if isinstance(field, Stack) and fills.dtype in _BITS and not np.isnan(fills).any():
                    self._blocks[path] = np.tile(fills, -(-_BLOCK_VALUES // len(fills)))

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
            if path not in self._fills:
                return values
            may_write = in_place and _is_writable(values)
            if may_write and path in self._blocks:
                return _filled_floats(values, self._blocks[path])
            return _filled(values, self._fills[path], may_write)

        return map_with_paths(filled, x, X)


def _is_writable(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.flags.writeable and values.flags.c_contiguous


def _filled_floats(rows: Array, fills: Array) -> Array:
    """Fill in place and without a branch for each value, which would cost up to six times as much.

    Of a number and its fill, one is the larger and one the smaller, and for NaN both are the fill.
    So the exclusive or of those two and the fill leaves the number, or the fill in place of NaN.
    """
    flat, as_bits = rows.reshape(-1), _BITS[rows.dtype]
    for start in range(0, len(flat), len(fills)):
        values = flat[start : start + len(fills)]
        own = fills[: len(values)]
        larger = np.fmax(values, own)
        bits = np.fmin(values, own, out=values).view(as_bits)
        bits ^= larger.view(as_bits)
        bits ^= own.view(as_bits)
    return rows


def _filled(given: Any, fills: Array, in_place: bool) -> Any:
    values = np.asarray(given, fills.dtype)
    if is_float(fills.dtype):
        are_null = np.isnan(values)
    else:
        are_null = values == (NULL_TEXT if fills.dtype.hasobject else NULL_CODE)
    nulls = np.flatnonzero(are_null)
    if not nulls.size:
        return given
    if not in_place:
        values = values.copy()
    values.reshape(-1)[nulls] = fills[nulls % len(fills)]
    return values[()] if values.ndim == 0 else values
