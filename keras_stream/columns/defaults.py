"""The values that fill cells without one."""

from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING, as_dtype, convert
from keras_stream._util.trees import Array, Shape
from keras_stream.errors import ArgumentError, DataError


def as_plain(value: Any) -> Any:
    """A tensor or an array as Python's values."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def as_cell(value: Any, dtype: str, is_text: bool = False) -> Array:
    """A value as an array of this type. Strings become `str` if `is_text`, or else bytes."""
    if dtype != STRING:
        return convert(np.asarray(value), as_dtype(dtype), may_round=True)
    strings = np.array(value, object)
    for place, string in np.ndenumerate(strings):
        if not isinstance(string, str | bytes):
            raise DataError(f"{string!r} is not text")
        if isinstance(string, str) != is_text:
            strings[place] = string.encode() if isinstance(string, str) else string.decode()
    return strings


def default_cell(default: Any, dtype: str, shape: Shape, is_text: bool = False) -> Array:
    """A default, filled out to the shape. An axis that varies is as long as the default gives."""
    try:
        value = as_cell(default, dtype, is_text)
        given = (1,) * (len(shape) - value.ndim) + value.shape
        if not value.size:
            given = (0,) * len(shape)
        sizes = [given[axis] if size is None else size for axis, size in enumerate(shape)]
        if value.size == np.prod(sizes):
            return value.reshape(sizes)
        return np.broadcast_to(value, sizes)
    except (ValueError, TypeError, IndexError) as error:
        raise ArgumentError(
            f"`default={default!r:.200}` does not suit {dtype} of shape {shape}: {error}."
        ) from None


def needs_floats(default: Any, dtype: str) -> bool:
    """True for a fraction or NaN as the default of whole numbers, which then become float64."""
    if dtype == STRING or as_dtype(dtype).kind not in "biu":
        return False
    numbers = default if isinstance(default, list | tuple) else [default]
    return any(isinstance(number, float) and not number.is_integer() for number in numbers)


def is_empty_list(default: Any) -> bool:
    return isinstance(default, list | tuple) and not default
