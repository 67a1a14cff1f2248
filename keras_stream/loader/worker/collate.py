"""Stacks samples into a batch, and refuses whatever stacking would change in silence."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from keras_stream._util.checks import in_bytes
from keras_stream._util.machine import usable_memory
from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    exact_array,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
    pad_and_stack,
    spell_path,
)
from keras_stream.errors import DataError, Fix, sample_error
from keras_stream.loader.worker.padding import Padding
from keras_stream.loader.worker.slots import Slots, Stack, put_row, slots_for
from keras_stream.order.batches import BatchPlan
from keras_stream.source import Allocate, Axes, Sample, Source

_BRANCHES = (tuple, dict)
_PLAIN_NUMBERS = frozenset([int, float, np.int32, np.int64, np.float32])


def as_leaf(path: TreePath, value: Any) -> Array:
    """Convert one value of a sample to an array. Text becomes an object array."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return value
    if type(value) in _PLAIN_NUMBERS and (array := np.array(value)).dtype.kind != "O":
        return array
    if isinstance(value, str | bytes):
        return np.array(value, dtype=object)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError(
            f"{spell_path(path)} is a masked array, and a batch cannot carry its mask. "
            "Choose a value for the masked places with `.filled(value)`."
        )
    if _holds_mappings(value):  # NumPy would make an array of their keys.
        raise DataError(
            f"{spell_path(path)} is a list of dicts. Use one dict, with an array for each key."
        )
    try:
        array = exact_array(value)
    except ValueError:
        raise DataError(
            f"{spell_path(path)} is a list of arrays with different shapes. "
            "Use a tuple or a dict for several inputs."
        ) from None
    if array.dtype.kind in "biufc" or array.dtype.name == "bfloat16":
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "OSUT":
        text = np.array(value, dtype=object)
        if all(isinstance(item, str | bytes) for item in text.flat):
            return text
    raise DataError(
        f"{spell_path(path)} must be an array of numbers, a number or text. "
        f"Found {type(value).__name__} with dtype {array.dtype}. Convert it to a number type."
    )


def _holds_mappings(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Mapping)


def flatten(sample: Sample) -> dict[TreePath, Array]:
    """The arrays of a sample by their paths."""
    if sample[0] is None:
        raise DataError("x is None. A sample needs an input.")
    leaves: dict[TreePath, Array] = {}
    for number, part in enumerate(sample):
        if isinstance(part, _BRANCHES):
            for path, value in leaves_with_paths(part, (number,)):
                leaves[path] = as_leaf(path, value)
        elif part is not None:  # The usual case, and a walk would cost more than the rest.
            leaves[number,] = as_leaf((number,), part)
    return leaves


def stack_alike(rows: list[Tree], allocate: Allocate) -> Tree | None:
    """Stack trees of number arrays, or give `None` if they differ in any way."""
    stack = Stack(len(rows), allocate)
    for row, tree in enumerate(rows):
        stack.put(row, tree)
    return stack.whole()


def transposed(rows: list[Tree]) -> Tree:
    """Trees that have the same branches as one tree, with the list of their values as each leaf."""
    first = rows[0]
    if isinstance(first, dict):
        return {key: transposed([row[key] for row in rows]) for key in first}
    if isinstance(first, tuple):
        return tuple([transposed(list(column)) for column in zip(*rows, strict=True)])
    return None if first is None else rows


def unstack(batch: Tree, count: int) -> list[Tree]:
    """The `count` rows of a batch, each as a tree of its own."""
    if batch is None:
        return [None] * count
    if not isinstance(batch, _BRANCHES):
        return list(batch)
    branches = batch.values() if isinstance(batch, dict) else batch
    columns = [unstack(branch, count) for branch in branches]
    rows = zip(*columns, strict=True) if columns else [()] * count
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in rows]
    return list(rows)


def finish(source: Source, batch: Sample, allocate: Allocate) -> Sample:
    """Give a batch its final layout."""

    def arrange(path: TreePath, leaf: Array) -> Array:
        if leaf.ndim - 1 != _image_rank(source, path):
            return leaf
        moved = np.moveaxis(leaf, -1, -3)
        arranged = allocate(moved.shape, moved.dtype)
        arranged[...] = moved
        return arranged

    if _has_channels_first(source):
        batch = map_with_paths(arrange, batch)
    return source.finish(batch, allocate)


def needs_finishing(source: Source) -> bool:
    return source.finishing() is not None or _has_channels_first(source)


def finish_one(source: Source, sample: Sample) -> Sample:
    """One sample as it would be in a batch."""
    if not needs_finishing(source):
        return sample
    batch = map_with_paths(lambda path, leaf: as_leaf(path, leaf)[None], sample)
    finished: Sample = map_leaves(lambda leaf: leaf[0], finish(source, batch, np.empty))
    return finished


def finished_axes(source: Source, axes: Axes) -> Axes:
    """Where `finish` puts these axes of a sample."""
    moved = dict(axes)
    for path, own in axes.items():
        if rank := _image_rank(source, path):
            order = [*range(rank - 3), rank - 1, rank - 3, rank - 2]
            moved[path] = tuple(order.index(axis) for axis in own if axis < rank)
    return source.finished_axes(moved)


def _has_channels_first(source: Source) -> bool:
    return any(part.channels_first for part in source.parts.values())


def _image_rank(source: Source, path: TreePath) -> int | None:
    # A transform may have split an image into a tuple or dict of them.
    part = source.parts.get(path) or source.parts.get(path[:-1])
    return (part.channels_first or None) if part else None


class Rules(Protocol):
    """What a `Collator` asks about the samples that it is given."""

    plan: BatchPlan

    def key(self, position: int) -> str: ...

    def pads(self, path: TreePath) -> bool: ...

    def is_volume(self, path: TreePath) -> bool: ...

    def pads_left(self, path: TreePath) -> bool: ...

    def least_length(self) -> int: ...

    def pad_value(self, path: TreePath, dtype: np.dtype[Any]) -> Any: ...

    def known_to_vary(self, path: TreePath) -> tuple[int, ...]: ...


class Collator:
    """Builds one batch. Samples are copied in as they come, while still in the CPU cache."""

    def __init__(self, rules: Rules, capacity: int, allocate: Allocate) -> None:
        self._rules, self._capacity, self._allocate = rules, capacity, allocate
        self._template: Tree = None
        self._first: dict[TreePath, Array] = {}
        self._stacked: dict[TreePath, Array] = {}
        self._ragged: dict[TreePath, list[Array]] = {}
        self._slots: Slots | None = None
        self.positions: list[int] = []
        self.varying_axes: dict[TreePath, tuple[int, ...]] = {}
        """The axes that are known or were seen to vary."""
        self.padding: dict[TreePath, Padding] = {}
        self.input_padding: dict[TreePath, Padding] = {}

    def add_if_alike(self, position: int, sample: Sample) -> bool:
        """Add a sample that is built like the last one, which needs no conversion."""
        if self._slots is None or not put_row(self._slots, sample, len(self.positions)):
            return False
        self.positions.append(position)
        return True

    def add(self, position: int, sample: Sample, leaves: dict[TreePath, Array]) -> None:
        row = len(self.positions)
        if not row:
            self._begin(position, sample, leaves)
        elif leaves.keys() != self._first.keys():
            expected, found = sorted(map(spell_path, self._first)), sorted(map(spell_path, leaves))
            raise self._refusal(position, "parts", expected, found)
        for path, leaf in leaves.items():
            first = self._first[path]
            if leaf.dtype != first.dtype or leaf.shape != first.shape:
                self._accept_difference(position, path, leaves)
            if path in self._ragged:
                self._ragged[path][row:] = [leaf.copy()]  # The source may reuse its array.
            else:
                self._stacked[path][row, ...] = leaf
        self.positions.append(position)
        if not row or self._slots is not None:  # Samples that have no slots are not tried again.
            self._slots = slots_for(sample, self._stacked | self._ragged)

    def finish(self) -> Sample:
        batch: Sample = map_with_paths(lambda path, _: self._column(path), self._template)
        return batch

    def _begin(self, position: int, sample: Sample, leaves: dict[TreePath, Array]) -> None:
        self._template = map_with_paths(lambda path, _: path[0], sample)
        self._first = leaves
        for path, leaf in leaves.items():
            axes = self._rules.known_to_vary(path)
            is_empty = not axes and leaf.shape[:1] == (0,)
            if is_empty and self._rules.pads(path) and self._rules.least_length():
                axes = (0,)  # Whatever a function has made of it, it is an empty list.
            if axes:
                self.varying_axes[path] = axes
            if axes and leaf.ndim and self._rules.pads(path):
                self._ragged[path] = []
            else:
                shape = (self._capacity, *leaf.shape)
                self._stacked[path] = self._new_array(path, shape, leaf, position)

    def _new_array(
        self, path: TreePath, shape: tuple[int, ...], largest: Array, position: int
    ) -> Array:
        """Allocate a batch array, but refuse more than half of the memory.

        Linux would overcommit, and then kill the worker.
        """
        size = math.prod(shape) * largest.itemsize
        if size <= usable_memory() / 2:
            with contextlib.suppress(MemoryError):
                return self._allocate(shape, largest.dtype)
        raise sample_error(
            f"A batch is too large for memory: {spell_path(path)} would take {in_bytes(size)}, "
            f"because sample {self._rules.key(position)!r} has shape {largest.shape}. Shorten or "
            "remove that sample, or lower `batch_size`.",
            "MemoryError",
        )

    def _accept_difference(
        self, position: int, path: TreePath, leaves: dict[TreePath, Array]
    ) -> None:
        leaf, first, name = leaves[path], self._first[path], spell_path(path)
        if leaf.dtype != first.dtype:
            fix = " Convert all samples to one dtype, in the source or in `transform`."
            raise self._refusal(position, f"dtype of {name}", first.dtype, leaf.dtype, fix)
        if leaf.ndim != first.ndim:
            fix = " They need the same number of axes."
            raise self._refusal(position, f"shape of {name}", first.shape, leaf.shape, fix)
        if path in self._ragged:
            return
        if not self._rules.pads(path):
            fixes = [Fix("pad_to_largest", "True")]
            if not self._rules.is_volume(path):
                fixes.insert(0, Fix("image_size", "", "to resize images"))
            fix = " Resize or crop them to one shape, or use `batch_size=1`."
            raise self._refusal(position, f"shape of {name}", first.shape, leaf.shape, fix, *fixes)
        self._ragged[path] = list(self._stacked.pop(path)[: len(self.positions)])

    def _refusal(
        self, position: int, what: str, first: object, found: object, advice: str = "", *fixes: Fix
    ) -> DataError:
        key = self._rules.key
        return DataError(
            f"Two samples of one batch differ in the {what}: {first} for "
            f"{key(self.positions[0])!r}, but {found} for {key(position)!r}.{advice}",
            *fixes,
        )

    def _column(self, path: TreePath) -> Array:
        if path in self._stacked:
            return self._stacked[path][: len(self.positions)]
        rows = self._ragged[path][: len(self.positions)]
        shapes = np.array([row.shape for row in rows])
        shape = shapes.max(axis=0).tolist()
        varying = tuple(np.flatnonzero(shapes.min(axis=0) != shape).tolist())
        axes, plan = {*varying, *self.varying_axes.get(path, ())}, self._rules.plan
        for axis in axes:
            shape[axis] = shape[axis] or self._rules.least_length()
        if plan.lengths is not None:
            for axis in axes:
                # Lengths that the buckets do not describe still must not make endless shapes.
                shape[axis] = 1 << max(0, shape[axis] - 1).bit_length()
            if np.array_equal(shapes[:, 0], plan.lengths[self.positions]):
                shape[0] = plan.pad_to
                axes.add(0)
        self.varying_axes[path] = tuple(axes)
        largest = int(shapes.prod(axis=1).argmax())
        batch = self._new_array(path, (len(rows), *shape), rows[largest], self.positions[largest])
        fill, left = self._rules.pad_value(path, batch.dtype), self._rules.pads_left(path)
        if path[0] == 1:
            self.padding[path] = Padding(shapes, tuple(shape), fill, left)
        elif path[0] == 0:
            self.input_padding[path] = Padding(shapes, tuple(shape), fill, left)
        return pad_and_stack(rows, tuple(shape), fill, lambda *_: batch, left)
