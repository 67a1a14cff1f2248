"""Stacks samples into a batch, and refuses whatever stacking would change in silence."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.padding import pad_and_stack, usual_pad_value
from keras_stream._util.trees import (
    Array,
    Path,
    Tree,
    exact_array,
    leaves_with_paths,
    map_with_paths,
    spell_path,
)
from keras_stream.errors import DataError
from keras_stream.order.samplers import Task
from keras_stream.source import Allocate, Sample, Source


def as_leaf(path: Path, value: Any) -> Array:
    """Convert one value of a sample to an array. Text becomes an object array."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return value
    if isinstance(value, str | bytes):
        return np.array(value, dtype=object)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError(
            f"{spell_path(path)} is a masked array, and a batch cannot carry its mask. "
            "Choose a value for the masked places with `.filled(value)`."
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


def flatten(sample: Sample) -> dict[Path, Array]:
    if sample[0] is None:
        raise DataError("x is None. A sample needs an input.")
    return {path: as_leaf(path, value) for path, value in leaves_with_paths(sample)}


class Collator:
    """Builds one batch. Samples are copied in as they come, while still in the CPU cache."""

    def __init__(
        self, source: Source, task: Task, allocate: Allocate, pad_all: bool, transformed: bool
    ) -> None:
        self._source = source
        self._task = task
        self._allocate = allocate
        self._pad_all = pad_all
        self._transformed = transformed
        self._template: Tree = None
        self._first_index = 0
        self._first: dict[Path, Array] = {}
        self._stacked: dict[Path, Array] = {}
        self._ragged: dict[Path, list[Array]] = {}
        self.positions: list[int] = []
        self.varying_axes: dict[Path, tuple[int, ...]] = {}

    def add(self, position: int, sample: Sample, leaves: dict[Path, Array]) -> None:
        row = len(self.positions)
        if not row:
            self._begin(position, sample, leaves)
        elif leaves.keys() != self._first.keys():
            self._refuse(position, "parts", lambda parts: sorted(map(spell_path, parts)), leaves)
        for path, leaf in leaves.items():
            first = self._first[path]
            if leaf.dtype != first.dtype or leaf.shape != first.shape:
                self._accept_difference(position, path, leaves)
            if path in self._ragged:
                self._ragged[path].append(leaf.copy())  # The source may reuse its array.
            else:
                self._stacked[path][row, ...] = leaf
        self.positions.append(position)

    def finish(self) -> Sample:
        batch: Sample = map_with_paths(lambda path, _: self._column(path), self._template)
        return batch

    def _pads(self, path: Path) -> bool:
        return self._pad_all or (self._source.pads and path not in self._source.never_padded)

    def _begin(self, position: int, sample: Sample, leaves: dict[Path, Array]) -> None:
        self._template = map_with_paths(lambda path, _: path[0], sample)
        self._first_index = int(self._task.indices[position])
        self._first = leaves
        capacity = 1 if self._task.first_good_only else len(self._task.indices) - position
        for path, leaf in leaves.items():
            if self._pads(path) and leaf.ndim and path in self._source.varying_axes:
                self._ragged[path] = []
            else:
                self._stacked[path] = self._allocate((capacity, *leaf.shape), leaf.dtype)

    def _accept_difference(self, position: int, path: Path, leaves: dict[Path, Array]) -> None:
        leaf, first, name = leaves[path], self._first[path], spell_path(path)
        if leaf.dtype != first.dtype:
            fix = " Convert all samples to one dtype, in the source or in `transform`."
            self._refuse(position, f"dtype of {name}", lambda all_: all_[path].dtype, leaves, fix)
        if not self._pads(path) or leaf.ndim != first.ndim:
            fix = (
                " Resize or crop them to one shape (`image_size=` for images), use `batch_size=1`, "
                "or pass `pad_to_largest=True`."
            )
            fix = fix if leaf.ndim == first.ndim else " They need the same number of axes."
            self._refuse(position, f"shape of {name}", lambda all_: all_[path].shape, leaves, fix)
        if path not in self._ragged:
            self._ragged[path] = list(self._stacked.pop(path)[: len(self.positions)])

    def _refuse(
        self,
        position: int,
        what: str,
        describe: Callable[[dict[Path, Array]], object],
        leaves: dict[Path, Array],
        fix: str = "",
    ) -> None:
        key = self._source.key(int(self._task.indices[position]))
        raise DataError(
            f"Two samples of one batch differ in the {what}: {describe(self._first)} for "
            f"{self._source.key(self._first_index)!r}, but {describe(leaves)} for {key!r}.{fix}"
        )

    def _column(self, path: Path) -> Array:
        if path in self._stacked:
            return self._stacked[path][: len(self.positions)]
        rows = self._ragged[path]
        shapes = np.array([row.shape for row in rows])
        shape = shapes.max(axis=0).tolist()
        varying = tuple(np.flatnonzero(shapes.min(axis=0) != shape).tolist())
        self.varying_axes[path] = varying
        if self._task.lengths is not None:
            declared = () if self._transformed else self._source.varying_axes.get(path, ())
            for axis in {*varying, *declared}:
                # Lengths that the buckets do not describe still must not make endless shapes.
                shape[axis] = 1 << max(0, shape[axis] - 1).bit_length()
            if np.array_equal(shapes[:, 0], self._task.lengths[self.positions]):
                shape[0] = self._task.pad_to
                self.varying_axes[path] = tuple({0, *varying})
        fill = self._source.pad_values.get(path, usual_pad_value(rows[0].dtype, path[0] == 1))
        return pad_and_stack(rows, tuple(shape), fill, self._allocate)
