"""The description of a stored feature, and the schemas that hold them."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_choice, is_integer
from keras_stream._util.dtypes import STRING, dtype_name
from keras_stream._util.trees import Array, Shape
from keras_stream.columns.defaults import as_cell, as_plain, default_cell
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError


@dataclasses.dataclass(frozen=True, init=False)
class Feature:
    """Describes what one feature of a record stores. To convert it, use `cast=`.

    Args:
        dtype: A number type, `"bool"`, `"bfloat16"` or `"string"`.
        shape: The shape in one record; `None` marks an axis that varies. `()` is a scalar.
        encoding: `None` follows the stored kind: number lists by value, bytes as little-endian
            raw. Or `"raw"`, `"image"` (an encoded file), `"tensor"` (`tf.io.serialize_tensor`)
            or `"text"` (UTF-8, read as `str`).
        default: The value for records that lack the feature.
        pad_value: Fills short samples. By default 0, but -1 for signed integer labels.

    Example:

    ```python
    features = {"depth": ks.Feature("float64", (368, 512)), "tags": ks.Feature("int64", (None,))}
    ```
    """

    dtype: str
    shape: Shape
    encoding: str | None
    default: Any
    pad_value: Any

    def __init__(
        self,
        dtype: Any,
        shape: Sequence[int | None] | int = (),
        encoding: str | None = None,
        default: Any = None,
        pad_value: Any = None,
    ) -> None:
        name = dtype_name(dtype)
        check_choice("encoding", encoding, (None, "raw", "image", "tensor", "text"))
        if (name == STRING) != (encoding == "text") and encoding not in (None, "tensor"):
            raise ArgumentError(
                f"encoding={encoding!r} does not go with dtype={name!r}. `dtype` is the type of "
                'the decoded values: "string" for text, a number type for images and raw bytes.'
            )
        values = (name, check_shape(shape), encoding, as_plain(default), as_plain(pad_value))
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)
        if encoding == "image" and len(self.shape) in (1, 2):
            raise ArgumentError(
                "An image's `shape` is (height, width, channels), with a count before it for a "
                f"list of images, or () to take it from the files. Received: shape={shape!r}."
            )
        if self.default is not None:
            self.default_array()
        try:
            if self.pad_value is not None:
                as_cell(self.pad_value, name, encoding == "text").item()
        except (ValueError, TypeError) as error:
            raise ArgumentError(
                f"`pad_value={self.pad_value!r}` does not suit {name}: {error}."
            ) from None

    def default_array(self) -> Array:
        return default_cell(self.default, self.dtype, self.shape, self.encoding == "text")


def known_size(shape: Shape) -> int:
    """The values in the axes that do not vary."""
    return math.prod(size for size in shape if size is not None)


def check_shape(shape: Any) -> Shape:
    sizes = [shape] if is_integer(shape) else shape
    if np.iterable(sizes) and not isinstance(sizes, str):
        sizes = [None if size == -1 else size for size in sizes]
        if all(size is None or (is_integer(size) and size >= 0) for size in sizes):
            return tuple(None if size is None else int(size) for size in sizes)
    raise ArgumentError(
        f"`shape` must be a tuple of sizes, with None where one varies. Received: shape={shape!r}."
    )


def as_features(features: Any) -> dict[str, Feature]:
    """Accept `Feature`s and the `tf.io` feature specs, without importing TensorFlow."""
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise ArgumentTypeError(
            f"`features` must be a dict from names to `ks.Feature`. Received: {features!r:.200}."
        )
    return {name: _as_feature(name, spec) for name, spec in features.items()}


def _as_feature(name: str, spec: Any) -> Feature:
    kind = type(spec).__name__
    if isinstance(spec, Feature):
        return spec
    if kind == "FixedLenFeature":
        return Feature(spec.dtype, spec.shape, default=spec.default_value)
    if kind == "VarLenFeature" or (kind == "RaggedFeature" and not spec.partitions):
        return Feature(spec.dtype, (None,))
    if kind == "FixedLenSequenceFeature":
        return Feature(spec.dtype, (None, *spec.shape), pad_value=spec.default_value)
    raise ArgumentTypeError(
        f"`features[{name!r}]` must be a `ks.Feature`, `tf.io.FixedLenFeature`, `VarLenFeature` or "
        f"`FixedLenSequenceFeature`. Received: {spec!r:.200}."
    )


SCHEMA_VERSION = 1
SHAPE_SUFFIX = ":shape"
"""Names the extra feature of a record whose array differs from the schema past the first axis."""


class Packing(NamedTuple):
    """What TFDS does to a feature beyond its `Feature`."""

    deflated: bool = False
    content: str = ""
    """"floats" in an RGBA image, a "mask", an "audio" file, or uint64 "wrapped" into int64."""
    depth: int = 0
    """The number of sequences around it."""
    values: str = ""
    """The name that its values are stored under, if that is not its own."""
    shape: str = ""
    """The name of the list with each tensor's shape."""
    lengths: tuple[str, ...] = ()
    """The names of the lists with the lengths of inner sequences, outermost first."""

    @property
    def is_plain(self) -> bool:
        return not (self.deflated or self.values or self.content in ("floats", "audio", "wrapped"))


class Schema(NamedTuple):
    """The types that are stored in a set of shards, or beside it."""

    features: dict[str, Feature]
    class_names: dict[str, list[str]]
    packings: Mapping[str, Packing] = {}


def encode_schema(
    features: Mapping[str, Feature], class_names: Mapping[str, Sequence[str]]
) -> bytes:
    described: dict[str, dict[str, Any]] = {
        name: {"dtype": feature.dtype, "shape": feature.shape, "encoding": feature.encoding}
        for name, feature in features.items()
    }
    for name, names in class_names.items():
        described[name]["class_names"] = list(names)
    schema = {"keras_stream": SCHEMA_VERSION, "features": described}
    return json.dumps(schema, separators=(",", ":")).encode()


def decode_schema(text: str, file: str) -> Schema:
    try:
        stored = json.loads(text)
        if stored["keras_stream"] == SCHEMA_VERSION:
            schema = Schema({}, {})
            for name, about in stored["features"].items():
                schema.features[name] = Feature(about["dtype"], about["shape"], about["encoding"])
                if "class_names" in about:
                    schema.class_names[name] = list(about["class_names"])
            return schema
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"The schema stored in {file!r} cannot be read: {error!r}.") from None
    raise DataError(
        f"{file!r} has schema version {stored['keras_stream']!r}; this keras_stream reads version "
        f"{SCHEMA_VERSION}. Upgrade keras_stream."
    )
