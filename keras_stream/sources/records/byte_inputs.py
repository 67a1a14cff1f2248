"""Records as plain bytes, for `TFRecordLayer` to reinterpret on the device."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.dtypes import as_dtype, convert
from keras_stream._util.trees import Array, Shape, TreePath
from keras_stream.errors import DataError
from keras_stream.source import Allocate, Axes, Sample
from keras_stream.sources.records.source import RecordSource


class Slot(NamedTuple):
    """Where one feature lies in the model's uint8 inputs."""

    dtype: str
    shape: Shape
    input: str
    start: int = 0

    @property
    def width(self) -> int:
        return as_dtype(self.dtype).itemsize

    @property
    def size(self) -> int:
        return math.prod(size or 0 for size in self.shape) * self.width

    def takes(self, batch: Array) -> bool:
        """True if a batch of the feature has this dtype and shape."""
        if batch.dtype.name != self.dtype or batch.ndim != len(self.shape) + 1:
            return False
        sizes = zip(self.shape, batch.shape[1:], strict=True)
        return all(expected in (None, found) for expected, found in sizes)


class ByteLayout:
    """Where the features lie in a model's inputs. Saved models depend on this.

    Features of fixed shape lie end to end in one input; each other one has an input of its own.
    """

    FIXED = "records"

    def __init__(self, features: Mapping[str, tuple[str, Shape]]) -> None:
        self.slots: dict[str, Slot] = {}
        self.inputs: dict[str, Shape] = {}
        end = 0
        for number, (name, (dtype, shape)) in enumerate(features.items()):
            if None in shape:
                slot = self.slots[name] = Slot(dtype, shape, f"{self.FIXED}_{number}")
                self.inputs[slot.input] = (*shape, slot.width)
            else:
                slot = self.slots[name] = Slot(dtype, shape, self.FIXED, end)
                end += slot.size
                self.inputs[self.FIXED] = (end,)

    def pack(self, values: Mapping[str, Array], allocate: Allocate) -> Any:
        rows: dict[str, list[Array]] = {name: [] for name in self.inputs}
        for name, slot in self.slots.items():
            batch = np.ascontiguousarray(values[name])
            if not slot.takes(batch):
                raise DataError(
                    f"Feature {name!r} is {batch.dtype} {batch.shape[1:]} in this batch, but the "
                    f"layer expects {slot.dtype} {slot.shape}. `transform` and `augment` must keep "
                    "each feature's dtype and shape."
                )
            shape = (
                (len(batch), slot.size) if slot.input == self.FIXED else (*batch.shape, slot.width)
            )
            rows[slot.input].append(batch.reshape(-1).view(np.uint8).reshape(shape))
        inputs = {}
        for name, parts in rows.items():
            inputs[name] = parts[0]
            if len(parts) > 1:
                joined = allocate(
                    (len(parts[0]), sum(part.shape[1] for part in parts)), parts[0].dtype
                )
                inputs[name] = np.concatenate(parts, axis=1, out=joined)
        return inputs if len(inputs) > 1 else inputs.popitem()[1]


class RecordBytesSource(RecordSource):
    """Records whose inputs are handed over as the bytes that `layout` describes."""

    layout: ByteLayout
    narrowed: Mapping[str, str]
    """The 64-bit features of which the device will see only 32 bits, with the type they get."""

    decode_option_names = ()  # The layer decides them.

    def finishing(self) -> object:
        return self.layout.slots

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        x, y, weight = batch
        values: dict[str, Any] = x if isinstance(x, dict) else dict.fromkeys(self.layout.slots, x)
        for name, dtype in self.narrowed.items():
            try:
                convert(values[name], as_dtype(dtype), may_round=True)
            except DataError as error:
                raise DataError(
                    f"Feature {name!r}: {error}, and this backend runs without 64-bit types. Turn "
                    "on its 64-bit mode, or rescale the feature in `transform`."
                ) from None
        return self.layout.pack(values, allocate), y, weight

    def finished_axes(self, axes: Axes) -> Axes:
        moved = {path: own for path, own in axes.items() if path[0]}
        for name, shape in self.layout.inputs.items():
            path: TreePath = (0, name) if len(self.layout.inputs) > 1 else (0,)
            moved[path] = tuple(axis for axis, size in enumerate(shape) if size is None)
        return moved
