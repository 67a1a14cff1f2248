"""Samples to Examples, held to one schema."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING, as_dtype, convert, is_float
from keras_stream._util.trees import Array, exact_array
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.formats.tfrecord.feature import SHAPE_SUFFIX, Feature, encode_schema
from keras_stream.formats.tfrecord.framing import MAX_RECORD_BYTES
from keras_stream.formats.tfrecord.messages import (
    BYTES,
    FLOAT,
    INT,
    Value,
    encode_example,
    encode_varints,
)
from keras_stream.media.image.signatures import sniff


class RecordEncoder:
    """Turns samples into records. The first fixes each dtype and rank, unless `declared` does."""

    def __init__(
        self, declared: Mapping[str, Feature], class_names: Mapping[str, Sequence[str]]
    ) -> None:
        for name, feature in declared.items():
            if feature.encoding == "tensor":
                raise ArgumentError(
                    f'Feature {name!r}: encoding="tensor" is for reading other people\'s shards. '
                    "Leave it out; the dtype and shape are stored anyway."
                )
        self._declared = declared
        self._class_names = class_names
        self._features: dict[str, Feature] = {}
        self._schema = b""

    def encode(self, sample: Any, with_schema: bool) -> bytes:
        if not isinstance(sample, Mapping) or not sample:
            raise DataError(f"a sample must be a dict from names to values. Found {sample!r:.100}.")
        expected = self._features.keys() or {*self._declared, *self._class_names, *sample}
        if sample.keys() != expected:
            raise DataError(
                f"its keys differ from the schema. Missing: "
                f"{some_of(sorted(expected - sample.keys()))}; unexpected: "
                f"{some_of(sample.keys() - expected)}."
            )
        features, values = {}, {}
        for name in self._features or sample:
            try:
                features[name], own = self._encode_feature(name, sample[name])
            except (ValueError, OverflowError) as error:
                cause = error if isinstance(error, DataError) else DataError(error)
                raise DataError(f"feature {name!r}: {cause.problem}.", *cause.fixes) from None
            values.update(own)
        schema = self._schema or encode_schema(features, self._class_names)
        record = encode_example(values, schema if with_schema else None)
        if len(record) > MAX_RECORD_BYTES:
            raise DataError(f"it takes {len(record):,} bytes; a record holds at most 2 GB.")
        self._features, self._schema = features, schema
        return record

    def _encode_feature(self, name: Any, value: Any) -> tuple[Feature, dict[str, Value]]:
        if not isinstance(name, str) or not name or name.endswith(SHAPE_SUFFIX):
            raise DataError(f"a name must be text that does not end in {SHAPE_SUFFIX!r}")
        known = self._features.get(name) or self._declared.get(name)
        array = _as_array(value, known)
        feature = self._features.get(name) or _describe(array, known)
        if feature.encoding == "image":
            if not all(isinstance(item, bytes) and sniff(item) for item in array.flat):
                raise DataError("it must be the bytes of an image file")
            if array.ndim != (1 if len(feature.shape) == 4 else 0):
                raise DataError("it must be one image in every sample, or a list in every sample")
            return feature, {name: (BYTES, list(array.flat))}
        _check(array, feature, self._declared.get(name))
        values = {name: _to_value(array, feature)}
        rest = array.shape[1:]
        if rest != feature.shape[1:] or 0 in rest:
            values[name + SHAPE_SUFFIX] = (INT, [encode_varints(np.array(array.shape))])
        return feature, values


def _as_array(value: Any, known: Feature | None) -> Array:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError("it is a masked array; choose a value for the masked places with `.filled`")
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    if hasattr(value, "getpixel"):
        raise DataError("it is a Pillow image; pass `np.asarray(image)` or the bytes of its file")
    array = exact_array(value)
    if array.dtype.kind in "OSUT":
        return np.array(value, object)  # NumPy's own string types drop trailing zero bytes.
    if not isinstance(value, list | tuple | bool | int | float) or isinstance(value, np.generic):
        return array
    # Python's numbers have no width of their own, so they take the schema's.
    if not array.size and known is None:
        raise DataError(
            "an empty list has no dtype, unlike an empty array",
            Fix("features", purpose="to declare one"),
        )
    if known is None or (array.size and known.dtype == STRING):
        return array
    dtype = as_dtype(STRING if known.encoding == "image" else known.dtype)
    if not array.size:
        return array.astype(dtype)
    has_width = isinstance(value, list | tuple) and isinstance(value[0], np.ndarray | np.generic)
    if has_width or (array.dtype.kind == "f" and not is_float(dtype)):
        return array
    return convert(array, dtype, may_round=array.dtype.kind == "f")


def _dtype_of(array: Array) -> str:
    if not array.dtype.hasobject:
        if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
            raise DataError(f"{array.dtype} cannot be stored; convert it to a number type")
        return array.dtype.name
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise DataError(f"it must be numbers, text or bytes. Found {array.tolist()!r:.100}")
    return STRING


def _describe(array: Array, declared: Feature | None) -> Feature:
    """Choose how a feature is stored. Stock TensorFlow reads number lists without help."""
    dtype = declared.dtype if declared else _dtype_of(array)
    encoding = declared.encoding if declared else None
    first = array.flat[0] if array.size else None
    if encoding == "image" or (not declared and isinstance(first, bytes) and sniff(first)):
        rank = 4 if array.ndim else 3  # A list of images has one more axis.
        return Feature(dtype if declared else "uint8", (None,) * rank, "image")
    if dtype == STRING:
        return Feature(
            STRING, array.shape, encoding or ("text" if isinstance(first, str) else None)
        )
    small_integers = array.ndim == 0 or (array.ndim == 1 and dtype in ("int32", "int64"))
    listed = dtype == "float32" or (
        small_integers and as_dtype(dtype).kind in "biu" and dtype != "uint64"
    )
    return Feature(dtype, array.shape, encoding or (None if listed else "raw"))


def _check(array: Array, feature: Feature, declared: Feature | None) -> None:
    dtype = _dtype_of(array)
    if dtype != feature.dtype:
        raise DataError(
            f"its dtype is {dtype}, but the schema has {feature.dtype}. "
            f"Convert it with `.astype({feature.dtype!r})`, or write all samples as {dtype}"
        )
    wanted = declared.shape if declared else (None,) * len(feature.shape)
    if array.ndim != len(wanted):
        raise DataError(
            f"it has rank {array.ndim} {array.shape}, but the schema has rank {len(wanted)}"
        )
    if any(size not in (None, found) for size, found in zip(wanted, array.shape, strict=True)):
        raise DataError(f"it has shape {array.shape}, but the schema has {wanted}")


def _to_value(array: Array, feature: Feature) -> Value:
    if feature.dtype == STRING:
        strings = [item.encode() if isinstance(item, str) else item for item in array.flat]
        if feature.encoding == "text":
            for string in strings:
                string.decode()  # It raises for bytes that are not UTF-8.
        return BYTES, strings
    if feature.encoding is None and feature.dtype != "float32":
        return INT, [encode_varints(array)]
    if array.dtype.byteorder == ">":
        array = array.byteswap()
    return BYTES if feature.encoding else FLOAT, [array.tobytes()]
