"""Cuts the padding of a batch off its labels, and off outputs that have a value for each step."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from keras_stream._util.trees import Array, Tree, TreePath, map_with_paths
from keras_stream.bridge.backends import symbolic
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.setup import fetcher_with
from keras_stream.loader.worker.padding import Padding
from keras_stream.sequences.predicting import Predicted
from keras_stream.stitching.strides import Stride, find_stride
from keras_stream.stitching.unpadding import InputAxes, PaddedScenes, PaddedSteps, cut_steps

_ADDED_STEPS = 16

Shapes = list[tuple[int | None, ...]]


def may_have_steps(model: Any) -> bool:
    """False for a model that is known to give rows of a fixed width."""
    try:
        return any(len(output.shape) > 2 or None in output.shape[1:] for output in model.outputs)
    except (AttributeError, ValueError):  # A subclass, or a model that is not built.
        return True


def with_lengths(loader: Loader) -> Loader:
    """A view whose batches tell their padding. A source that pads them itself keeps no record."""
    pipeline = loader.pipeline
    if not (pipeline.pads or any(part.pads for part in loader.source.parts.values())):
        return loader
    view = loader.view()
    view.fetcher = fetcher_with(loader.fetcher, view.options, label_lengths_needed=True)
    return view


def unpadded_labels(labels: Array, padding: Padding | None) -> list[Array]:
    """One part of y as batches without padding."""
    if padding is None or labels.shape != (len(padding.sizes), *padding.shape):
        return [labels]
    steps = PaddedSteps(padding.sizes[:, 0], padding.shape[0], padding.left)
    return cut_steps(labels, {1: steps})


class Unpadding:
    """Cuts the outputs of one model, batch after batch."""

    def __init__(self, model: Any) -> None:
        self._model, self._may_have_steps = model, may_have_steps(model)
        self._followers: dict[InputAxes, _Followers] = {}

    def outputs(self, outputs: Sequence[Array], batch: Predicted) -> list[list[Array]]:
        """Each output as batches without padding."""
        loader, read = batch.ready.origins[-1]
        if scenes := PaddedScenes.of(read, loader.source.parts):
            return list(map(scenes.cut, outputs))
        x = batch.ready.batch[0]
        by_axis: list[dict[int, PaddedSteps]] = [{} for _ in outputs]
        padded = PaddedSteps.of(read, loader.source.parts, x) if self._may_have_steps else {}
        for inputs, steps in padded.items():
            if inputs not in self._followers:
                self._followers[inputs] = _Followers(self._model, x, inputs, steps, outputs)
            for number, (output, own) in enumerate(zip(outputs, by_axis, strict=True)):
                for axis in range(1, output.ndim):
                    if found := self._followers[inputs].padding_of(number, output, axis, steps):
                        own[axis] = own[axis].beside(found) if axis in own else found
        return list(map(cut_steps, outputs, by_axis))


class _Computation(keras.Operation):  # type: ignore[misc]
    """A model whose shapes follow from what it computes, and not from what its layers declare.

    `MelSpectrogram` declares one frame too many for some lengths.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(name="computation")
        self._model = model

    def call(self, x: Tree) -> Any:
        return self._model(x)


class _Followers:
    """Finds the axes of the outputs that follow the length of some inputs.

    It traces the model's shapes, since as many classes as steps must not pass for steps.
    """

    def __init__(
        self, model: Any, x: Tree, inputs: InputAxes, steps: PaddedSteps, outputs: Sequence[Array]
    ) -> None:
        self._inputs = inputs
        self._x = map_with_paths(lambda _, leaf: symbolic(leaf), x, (0,))
        self._ranks = [output.ndim for output in outputs]
        self._first_shapes = [output.shape for output in outputs]
        self._longer_shapes = self._traced(model, steps.padded + _ADDED_STEPS)
        self._next_shapes = self._traced(model, steps.padded + 1)
        self._shortest_shapes = self._traced(model, 1)
        self._shapes_at = functools.cache(functools.partial(self._traced, _Computation(model)))
        self._strides: dict[tuple[int, int], Stride | None] = {}

    def _traced(self, model: Any, length: int) -> Shapes | None:
        """The shapes of the outputs for inputs of this length, where the model tells."""

        def with_length(path: TreePath, spec: Any) -> Any:
            sizes = enumerate(spec.shape)
            shape = [length if (path, axis) in self._inputs else size for axis, size in sizes]
            return keras.KerasTensor(shape, spec.dtype)

        try:
            specs = model.compute_output_spec(map_with_paths(with_length, self._x, (0,)))
        except Exception:  # Not every model can be traced, or takes another length.
            return None
        shapes = [tuple(spec.shape) for spec in keras.tree.flatten(specs)]
        return shapes if list(map(len, shapes)) == self._ranks else None

    def padding_of(
        self, number: int, output: Array, axis: int, steps: PaddedSteps
    ) -> PaddedSteps | None:
        """The padding that an axis of an output has, if it follows these steps of the input."""
        size = output.shape[axis]
        if self._longer_shapes is None:
            return steps if axis == 1 and output.ndim > 2 and size == steps.padded else None
        if (longer := self._longer_shapes[number][axis]) is None:
            return steps if size == steps.padded else None
        first = self._first_shapes[number][axis]
        keeps_pace = longer == first + _ADDED_STEPS
        if keeps_pace and self._next_shapes and self._next_shapes[number][axis] == first + 1:
            return steps
        if self._shortest_shapes and self._shortest_shapes[number][axis] == longer:
            return None
        stride = self._stride(number, axis, steps.padded, size)
        # A flattened output may have the values of one step anywhere in its row.
        if stride is None or not stride.gain or (stride.gain > 1 and output.ndim == 2):
            return steps if keeps_pace else None  # A U-Net may take only some lengths.
        return PaddedSteps(stride.sizes(steps.lengths), size, steps.left)

    def _stride(self, number: int, axis: int, padded: int, size: int) -> Stride | None:
        """The rule by which `padded` steps have given this size. A short batch may not show it."""

        def size_at(length: int) -> int:
            shapes = self._shapes_at(length)
            return max(0, shapes[number][axis] or 0) if shapes else 0

        stride = self._strides.get((number, axis), Stride(0, 0))
        if stride is not None and stride.sizes(padded) != size:
            stride = find_stride(size_at, padded) if size_at(padded) == size else None
            self._strides[number, axis] = stride
        return stride
