"""Names of dtypes, and conversions that refuse to change a value in silence."""

import functools
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError

STRING = "string"
COMMON = (
    *("uint8", "int8", "uint16", "int16", "float16", "float32", "int32", "uint32"),
    *("float64", "int64", "uint64"),
)


@functools.cache
def as_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype
    return np.dtype(object if name == STRING else name)


def dtype_name(value: Any, argument: str = "dtype") -> str:
    """Spell a NumPy, TensorFlow or Python type, or its name, in one way."""
    name = getattr(value, "name", value)
    if name in (str, bytes, "str", "bytes", "object", STRING):
        return STRING
    if name == "bfloat16":
        return "bfloat16"
    try:
        dtype = np.dtype(value if isinstance(value, np.dtype) else name)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if value is None or dtype is None or (dtype.kind not in "biufc" and dtype.name != "bfloat16"):
        raise ArgumentError(
            f'`{argument}` must be a number type such as "float32", "bool" or "string". '
            f"Received: {value!r}."
        )
    if dtype.byteorder == ">":
        raise ArgumentError(
            f"`{argument}` names a type without a byte order. Received: {value!r}. For big-endian "
            'bytes, read them as "uint8" and use `DecodeRaw(..., byte_order="big")`.'
        )
    return dtype.name


def is_float(dtype: np.dtype[Any]) -> bool:
    # NumPy builds a dtype's name on each use, which is slow.
    return dtype.kind in "fc" or (dtype.kind == "V" and dtype.name == "bfloat16")


def convert(values: Array, dtype: np.dtype[Any], may_round: bool = False) -> Array:
    """The values in `dtype`. Raises if any would change, except floats that `may_round`."""
    if values.dtype == dtype:
        return values
    if (
        values.dtype.hasobject
        or dtype.hasobject
        or (values.dtype.kind == "c" and dtype.kind != "c")
    ):
        raise DataError(f"{values.dtype} values cannot be converted to {dtype}")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        if may_round and is_float(dtype):
            lost = np.isfinite(converted) != np.isfinite(values)
        elif is_float(dtype) or is_float(values.dtype):
            lost = (converted != values) & (values == values)
            lost |= (values != values) & (not is_float(dtype))
            if values.dtype.kind in "iu":  # NumPy has compared them as floats.
                lost |= converted.astype(values.dtype) != values
        else:
            lost = (converted.astype(values.dtype) != values) | ((converted < 0) != (values < 0))
    if lost.any():
        raise DataError(f"the value {values[lost].flat[0]} does not fit in {dtype}")
    return converted
