"""Parsed Examples to typed arrays."""

import dataclasses
import io
import itertools
import math
import zlib
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING, as_dtype, convert, is_float
from keras_stream._util.trees import Array, Shape, pad_and_stack
from keras_stream.columns.defaults import default_cell
from keras_stream.columns.rows import Ragged
from keras_stream.errors import DataError
from keras_stream.formats.tfrecord.example_table import ExampleTable, FeatureSpans
from keras_stream.formats.tfrecord.feature import SHAPE_SUFFIX, Feature, Packing, known_size
from keras_stream.formats.tfrecord.inference import explain_byte_count
from keras_stream.formats.tfrecord.messages import (
    BYTES,
    FLOAT,
    INT,
    KIND_NAMES,
    LONGEST_VARINT,
    UNSET,
    Bytes,
    Example,
    Value,
    decode_varints,
    packed,
    parse_tensor,
    read_varint,
)
from keras_stream.media.audio.clips import as_integers, open_clip

_MAX_INFLATED_BYTES = 2**31
PLAIN = Packing()


def list_kind(feature: Feature) -> int:
    """The kind of list in which a record holds this feature."""
    if feature.encoding or feature.dtype == STRING:
        return BYTES
    return FLOAT if is_float(as_dtype(feature.dtype)) else INT


@dataclasses.dataclass
class FeatureDecoder:
    """Makes one feature's array, from one parsed record or from a column of many."""

    name: str
    feature: Feature
    cast: str | None = None
    default: Any = None
    """The value for records that lack the feature. It need only suit the type of `cast`."""
    pad_value: Any = 0
    """Fills the shorter lists within one record."""
    packing: Packing = PLAIN

    def __post_init__(self) -> None:
        feature = self.feature
        self.dtype, self.kind = as_dtype(feature.dtype), list_kind(feature)
        is_number = self.kind != BYTES and not feature.shape and self.packing.is_plain
        self._is_one_number = is_number and feature.dtype in ("int64", "float32")
        if self.default is not None:
            dtype, is_text = self.cast or feature.dtype, feature.encoding == "text"
            self._default = default_cell(self.default, dtype, feature.shape, is_text)

    def decode(self, example: Example, usual_shape: Shape | None) -> Array:
        """The array of one record. `usual_shape` is the one in the schema of our writer's shard."""
        try:
            values = self._one_number(example) if self._is_one_number else None
            return self._cast(self._decode(example, usual_shape) if values is None else values)
        except (UnicodeDecodeError, zlib.error) as error:
            raise DataError(error) from None

    def _one_number(self, example: Example) -> Array | None:
        """The quick way for a single number that is stored as usual, as most labels are."""
        kind, parts = example.features.get(self.name, (UNSET, ()))
        if kind != self.kind or len(parts) != 1 or self.name in example.steps:
            return None
        content = parts[0]
        if kind == FLOAT:
            return np.frombuffer(content, "<f4").reshape(()) if len(content) == 4 else None
        if not 0 < len(content) < LONGEST_VARINT:
            return None
        number, end = read_varint(content, 0, len(content))
        return np.array(number, np.int64) if end == len(content) else None

    def _decode(self, example: Example, usual_shape: Shape | None) -> Array:
        shape = self.feature.shape
        if self.packing.values:
            return self._put_together(example)
        if self.name in example.steps:
            steps = [self._value(step, shape[1:]) for step in example.steps[self.name]]
            return self._stack(steps, shape)
        kind, parts = value = example.features.get(self.name, (UNSET, []))
        if not parts and self.default is not None and (kind == UNSET or None not in shape):
            return self._default.copy()
        if kind == UNSET:
            if shape[:1] == (None,):  # Writers leave an empty list out.
                return self._stack([], shape)
            if 0 not in shape:
                raise DataError("it is missing in this record")
        if usual_shape is not None and len(usual_shape) == len(shape) > 1:
            own = example.features.get(self.name + SHAPE_SUFFIX)
            exact = (
                tuple(decode_varints(packed(own[1])).tolist()) if own else (None, *usual_shape[1:])
            )
            if len(exact) != len(shape) or any(size is not None and size < 0 for size in exact):
                raise DataError(f"its stored shape {exact} is not of rank {len(shape)}")
            return _checked(self._value(value, exact if own else (shape[0], *exact[1:])), shape)
        return self._value(value, shape)

    def _put_together(self, example: Example) -> Array:
        """A feature that TFDS spreads over several lists."""

        def numbers(name: str) -> Array:
            kind, parts = example.features.get(name, (INT, []))
            values = decode_varints(packed(parts))
            if kind not in (INT, UNSET) or (values < 0).any():
                raise DataError(f"{name!r} does not hold sizes")
            return values

        shape, packing = self.feature.shape, self.packing
        value, inner = example.features.get(packing.values, (UNSET, [])), shape[packing.depth :]
        items: Any
        if packing.shape:
            sizes = _shaped(numbers(packing.shape), (len(value[1]), len(inner))).tolist()
            pairs = zip(value[1], sizes, strict=True)
            items = [_checked(self._item(part, tuple(own)), inner) for part, own in pairs]
            if not packing.depth:
                return _checked(self._stack(items, (1, *inner))[0], shape)
        else:
            items = self._value(value, (None, *inner))
        for level, name in reversed(list(enumerate(packing.lengths, 1))):
            bounds = np.cumsum([0, *numbers(name)]).tolist()
            if bounds[-1] != len(items):
                raise DataError(f"{name!r} counts {bounds[-1]:,} values, not {len(items):,}")
            rows = (list(items[start:end]) for start, end in itertools.pairwise(bounds))
            items = [
                self._stack([np.asarray(item, self.dtype) for item in row], shape[level:])
                for row in rows
            ]
        return self._stack(items, shape)

    def _value(self, value: Value, shape: Shape) -> Array:
        kind, parts = value
        encoding = self.feature.encoding
        if kind not in (UNSET, self.kind):
            raise DataError(f"it is a {KIND_NAMES[kind]} here, not a {KIND_NAMES[self.kind]}")
        if self.kind == FLOAT:
            return _shaped(convert(np.frombuffer(packed(parts), "<f4"), self.dtype), shape)
        if self.kind == INT:
            numbers = decode_varints(packed(parts))
            numbers = numbers.view(np.uint64) if self.packing.content == "wrapped" else numbers
            return _shaped(convert(numbers, self.dtype), shape)
        if encoding in (None, "text"):
            strings = [str(part, "utf-8") if encoding else bytes(part) for part in parts]
            return _shaped(np.array(strings, object), shape)
        if len(parts) == 1 and not self.packing.depth:
            return self._item(parts[0], shape)
        if not shape:
            raise DataError(f"it has {len(parts)} values here, not 1")
        return self._stack([self._item(part, shape[1:]) for part in parts], shape)

    def _item(self, content: Bytes, shape: Shape) -> Array:
        if self.feature.encoding == "tensor":
            tensor = parse_tensor(content)
            if tensor.dtype != self.feature.dtype:
                raise DataError(f"it is a {tensor.dtype} tensor here, not {self.feature.dtype}")
            one_of_a_list = tensor.values.ndim == len(shape) - 1
            return _checked(tensor.values[None] if one_of_a_list else tensor.values, shape)
        if self.packing.deflated:
            content = zlib.decompressobj().decompress(content, _MAX_INFLATED_BYTES)
        if self.packing.content == "audio":
            samples = as_integers(open_clip(io.BytesIO(content)), known_size(shape[1:]))
            return _checked(convert(samples if shape[1:] else samples[:, 0], self.dtype), shape)
        try:
            return _valid(_shaped(np.frombuffer(content, self.dtype), shape))
        except ValueError as error:
            problem = explain_byte_count(len(content), Feature(self.feature.dtype, shape))
            raise DataError(problem or str(error)) from None

    def _stack(self, items: list[Array], shape: Shape) -> Array:
        if not items:
            sizes = [size or 0 for size in shape[1:]]
            return _checked(np.empty((0, *sizes), self.dtype), (*shape[:1], *sizes))
        largest = tuple(map(max, zip(*(item.shape for item in items), strict=True)))
        stacked = pad_and_stack(items, largest, self.pad_value)
        return _checked(stacked, (*shape[:1], *[None] * (stacked.ndim - 1)))

    @property
    def decodes_columns(self) -> bool:
        feature = self.feature
        simple = feature.encoding in (None, "raw", "text") and self.packing.is_plain
        return simple and None not in feature.shape[1:] and 0 not in feature.shape

    def decode_column(self, table: ExampleTable, column: FeatureSpans | None) -> Array | Ragged:
        """This feature of all records of the table.

        Raises on anything unusual, which `decode` then handles or explains.
        """
        shape, counts = self.feature.shape, np.zeros(table.count, np.int64)
        values = np.empty(0, self.dtype)
        if column is not None:
            if not (column.single & ((column.kinds == self.kind) | (column.kinds == UNSET))).all():
                raise DataError("an unusual list")
            values, counts[column.rows] = self._column_values(table, column)
        values, inner = self._cast(values), known_size(shape)
        if None in shape:
            lengths, rest = np.divmod(counts, inner)
            if rest.any() or (self.default is not None and not lengths.all()):
                raise DataError("an unusual length")
            return Ragged(values.reshape(-1, *(size or 0 for size in shape[1:])), lengths)
        whole = counts == inner
        if not whole.all():
            if self.default is None or counts[~whole].any():
                raise DataError("an unusual length")
            batch = np.empty((table.count, inner), values.dtype)
            batch[~whole] = self._default.ravel()
            batch[whole] = values.reshape(-1, inner)
            values = batch
        return values.reshape(table.count, *(size or 0 for size in shape))

    def _cast(self, values: Array) -> Array:
        return values if self.cast is None else convert(values, as_dtype(self.cast), may_round=True)

    def _column_values(self, table: ExampleTable, column: FeatureSpans) -> tuple[Array, Array]:
        if self.kind == INT:
            values, counts = table.integers(column)
            return convert(values, self.dtype), counts
        if self.kind == FLOAT:
            return convert(table.gather(column).view("<f4"), self.dtype), column.sizes >> 2
        if self.feature.encoding == "raw":
            counts, rest = np.divmod(column.sizes, self.dtype.itemsize)
            if rest.any() or (self.default is not None and (column.filled & (counts == 0)).any()):
                raise DataError("an unusual length")
            return _valid(table.gather(column).view(self.dtype)), counts
        strings: list[Any] = table.strings(column)
        if self.feature.encoding:
            strings = list(map(bytes.decode, strings))
        return np.array(strings, object)[column.filled], column.filled


def _valid(values: Array) -> Array:
    if values.dtype == bool and values.view(np.uint8).max(initial=0) > 1:
        raise DataError("it has bytes other than 0 and 1, so it is not bool")
    return values


def _shaped(values: Array, shape: Shape) -> Array:
    if shape == (None,) or values.shape == shape:
        return values
    if shape.count(None) > 1:
        raise DataError(f"flat values cannot fill the shape {shape}; only one size may be None")
    known = known_size(shape)
    free = values.size // known if known else 0
    sizes = [free if size is None else size for size in shape]
    if math.prod(sizes) != values.size:
        raise DataError(f"it has {values.size:,} values here, which do not fill the shape {shape}")
    return values.reshape(sizes)


def _checked(values: Array, shape: Shape) -> Array:
    pairs = zip(values.shape, shape, strict=False)
    if values.ndim != len(shape) or any(size not in (None, found) for found, size in pairs):
        raise DataError(f"it has shape {values.shape} here, not {shape}")
    return values
