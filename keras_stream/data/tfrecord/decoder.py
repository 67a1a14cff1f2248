"""Parsed Examples to typed arrays."""

import dataclasses
import io
import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.dtypes import STRING, as_dtype, convert, is_float
from keras_stream._util.trees import Array, Shape, pad_and_stack
from keras_stream.data.audio.clips import as_integers, open_clip
from keras_stream.data.tfrecord.example_table import Column, ExampleTable
from keras_stream.data.tfrecord.feature import SHAPE_SUFFIX, Feature, Packing, known_size
from keras_stream.data.tfrecord.inference import explain_byte_count
from keras_stream.data.tfrecord.messages import (
    BYTES,
    FLOAT,
    INT,
    KIND_NAMES,
    UNSET,
    Bytes,
    Example,
    Value,
    decode_varints,
    packed,
    parse_tensor,
)
from keras_stream.errors import DataError, Fix

DecodeImage = Callable[[Bytes], Array]
_MAX_INFLATED_BYTES = 2**31
PLAIN = Packing()


@dataclasses.dataclass
class FeatureDecoder:
    """Makes one feature's array, from one parsed record or from a column of many."""

    name: str
    feature: Feature
    cast: str | None = None
    pad_value: Any = 0
    packing: Packing = PLAIN
    resized: bool = False
    """Whether image options change the size, so that the stored shape cannot be checked."""
    empty_image: Array | None = dataclasses.field(default=None, repr=False)
    """A list of no images, with the shape and dtype that decoded ones have."""

    def __post_init__(self) -> None:
        self.dtype = as_dtype(self.feature.dtype)

    def decode(self, example: Example, usual_shape: Shape | None, image: DecodeImage) -> Array:
        """`usual_shape` is the shape that our writer stored in the shard's schema."""
        try:
            values = self._decode(example, usual_shape, image)
            return values if self.cast is None else convert(values, as_dtype(self.cast), True)
        except DataError as error:
            problem, fixes = error.problem.rstrip("."), error.fixes
        except (UnicodeDecodeError, zlib.error) as error:
            problem, fixes = str(error), ()
        raise DataError(f"feature {self.name!r}: {problem}", *fixes)

    def _decode(self, example: Example, usual_shape: Shape | None, image: DecodeImage) -> Array:
        shape = self.feature.shape
        if self.packing.values:
            return self._put_together(example, image)
        if self.name in example.steps:
            steps = [self._value(step, shape[1:], image) for step in example.steps[self.name]]
            return self._stack(steps, shape)
        kind, parts = value = example.features.get(self.name, (UNSET, []))
        empty = not parts or (self.feature.encoding == "image" and not any(map(len, parts)))
        if empty and self.feature.default is not None and (kind == UNSET or None not in shape):
            return self.feature._default_array()
        if kind == UNSET and None not in shape[:1] and 0 not in shape:
            raise DataError("it is missing in this record")
        if usual_shape is not None and len(usual_shape) == len(shape) > 1:
            own = example.features.get(self.name + SHAPE_SUFFIX)
            exact = (
                tuple(decode_varints(packed(own[1])).tolist()) if own else (None, *usual_shape[1:])
            )
            if len(exact) != len(shape) or any(size is not None and size < 0 for size in exact):
                raise DataError(f"its stored shape {exact} is not of rank {len(shape)}")
            return _checked(
                self._value(value, (shape[0], *exact[1:]) if not own else exact, image), shape
            )
        return self._value(value, shape, image)

    def _put_together(self, example: Example, image: DecodeImage) -> Array:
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
            items = [_checked(self._item(part, tuple(own), image), inner) for part, own in pairs]
            if not packing.depth:
                return _checked(self._stack(items, (1, *inner))[0], shape)
        else:
            items = self._value(value, (None, *inner), image)
        for level, name in reversed(list(enumerate(packing.lengths, 1))):
            bounds = np.cumsum([0, *numbers(name)]).tolist()
            if bounds[-1] != len(items):
                raise DataError(f"{name!r} counts {bounds[-1]:,} values, not {len(items):,}")
            rows = (list(items[start:end]) for start, end in itertools.pairwise(bounds))
            items = [
                self._stack([np.asarray(it, self._item_dtype) for it in row], shape[level:])
                for row in rows
            ]
        return self._stack(items, shape)

    @property
    def _item_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.empty_image is None else self.empty_image.dtype

    def _value(self, value: Value, shape: Shape, image: DecodeImage) -> Array:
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
        is_list = len(shape) == 4 if encoding == "image" else self.packing.depth > 0
        if len(parts) == 1 and not is_list:
            return self._item(parts[0], shape, image)
        if not shape or (encoding == "image" and len(shape) == 3):
            raise DataError(f"it has {len(parts)} values here, not 1")
        return self._stack([self._item(part, shape[1:], image) for part in parts], shape)

    @property
    def kind(self) -> int:
        if self.feature.encoding or self.feature.dtype == STRING:
            return BYTES
        return FLOAT if is_float(self.dtype) else INT

    def _item(self, content: Bytes, shape: Shape, image: DecodeImage) -> Array:
        if self.feature.encoding == "image":
            pixels = image(content)
            return pixels if self.resized else _checked(pixels, (*shape[:2], None))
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
            if self.empty_image is not None:
                sizes[-3:] = self.empty_image.shape[1:]
            return _checked(np.empty((0, *sizes), self._item_dtype), (*shape[:1], *sizes))
        if self.feature.encoding == "image" and len({it.shape[-3:] for it in items if it.size}) > 1:
            raise DataError(
                "its images differ in size", Fix("image_size", purpose="to resize them")
            )
        largest = tuple(map(max, zip(*(item.shape for item in items), strict=True)))
        stacked = pad_and_stack(items, largest, self.pad_value)
        return _checked(stacked, (*shape[:1], *[None] * (stacked.ndim - 1)))

    @property
    def decodes_columns(self) -> bool:
        feature = self.feature
        simple = feature.encoding in (None, "raw", "text") and self.packing.is_plain
        return simple and None not in feature.shape[1:] and 0 not in feature.shape

    def decode_column(self, table: ExampleTable, column: Column | None) -> tuple[Array, Array]:
        """Decode this feature of all records, and give each one's length along the first axis.

        Raises on anything unusual; `decode` then handles or explains it.
        """
        shape, counts = self.feature.shape, np.zeros(table.count, np.int64)
        values = np.empty(0, self.dtype)
        if column is not None:
            if not (column.single & ((column.kinds == self.kind) | (column.kinds == UNSET))).all():
                raise DataError("an unusual list")
            values, counts[column.rows] = self._column_values(table, column)
        inner = known_size(shape)
        if None in shape:
            lengths, rest = np.divmod(counts, inner)
            if rest.any() or (self.feature.default is not None and not lengths.all()):
                raise DataError("an unusual length")
            longest = int(lengths.max())
            batch = np.empty((table.count, longest * inner), self.dtype)
            filled = np.arange(longest * inner) < counts[:, None]
            batch[filled] = values
            batch = self._cast(batch, filled)
            batch[~filled] = self.pad_value
            return batch.reshape(table.count, longest, *shape[1:]), lengths
        whole = counts == inner
        if not whole.all():
            if self.feature.default is None or counts[~whole].any():
                raise DataError("an unusual length")
            batch = np.empty((table.count, inner), self.dtype)
            batch[~whole] = self.feature._default_array().ravel()
            batch[whole] = values.reshape(-1, inner)
            values = batch
        return self._cast(values.reshape(table.count, *shape)), counts

    def _cast(self, batch: Array, filled: Array | None = None) -> Array:
        if self.cast is None:
            return batch
        if filled is not None:
            batch[~filled] = 0
        return convert(batch, as_dtype(self.cast), may_round=True)

    def _column_values(self, table: ExampleTable, column: Column) -> tuple[Array, Array]:
        if self.kind == INT:
            values, counts = table.integers(column)
            return convert(values, self.dtype), counts
        if self.kind == FLOAT:
            return convert(table.gather(column).view("<f4"), self.dtype), column.sizes >> 2
        if self.feature.encoding == "raw":
            counts, rest = np.divmod(column.sizes, self.dtype.itemsize)
            if rest.any() or (
                self.feature.default is not None and (column.filled & (counts == 0)).any()
            ):
                raise DataError("an unusual length")
            return _valid(table.gather(column).view(self.dtype)), counts
        strings: list[Any] = table.strings(column)
        if self.feature.encoding:
            strings = list(map(bytes.decode, strings))
        return np.array(strings, object)[column.filled], column.filled


@dataclasses.dataclass
class RenumberingDecoder(FeatureDecoder):
    """Gives classes the numbers that they have in other shards."""

    numbers: tuple[int, ...] = ()
    """The new number for each stored one."""

    def decode(self, example: Example, usual_shape: Shape | None, image: DecodeImage) -> Array:
        stored = super().decode(example, usual_shape, image)
        if (stored >= len(self.numbers)).any():
            raise DataError(f"feature {self.name!r}: {stored.max()} is none of its classes")
        renumbered = np.take(self.numbers, np.maximum(stored, 0).astype(np.int64))
        return convert(np.where(stored < 0, stored, renumbered), stored.dtype)

    @property
    def decodes_columns(self) -> bool:
        return False


def _valid(values: Array) -> Array:
    if values.dtype == bool and values.view(np.uint8).max(initial=0) > 1:
        raise DataError("it has bytes other than 0 and 1, so it is not bool")
    return values


def _shaped(values: Array, shape: Shape) -> Array:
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
