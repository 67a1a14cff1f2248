"""Cuts the padding of a batch off its labels, and off outputs that have a value for each step."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_stream._util.trees import Array, Tree, TreePath, map_with_paths
from keras_stream.bridge.backends import symbolic
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.setup import fetcher_with
from keras_stream.loader.worker.padding import Padding
from keras_stream.sequences.predicting import Predicted
from keras_stream.stitching.unpadding import InputAxes, PaddedScenes, PaddedSteps, cut_steps

_ADDED_STEPS = 16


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
        self._growth: dict[InputAxes, list[list[int | None]] | None] = {}

    def outputs(self, outputs: Sequence[Array], batch: Predicted) -> list[list[Array]]:
        """Each output as batches without padding."""
        loader, read = batch.ready.origins[-1]
        if scenes := PaddedScenes.of(read, loader.source.parts):
            return list(map(scenes.cut, outputs))
        x = batch.ready.batch[0]
        by_axis: list[dict[int, PaddedSteps]] = [{} for _ in outputs]
        padded = PaddedSteps.of(read, loader.source.parts, x) if self._may_have_steps else {}
        for inputs, steps in padded.items():
            if inputs not in self._growth:
                self._growth[inputs] = self._traced(x, inputs, outputs)
            growth = self._growth[inputs]
            for number, (output, own) in enumerate(zip(outputs, by_axis, strict=True)):
                for axis in _axes_of_steps(output, steps, growth[number] if growth else None):
                    own[axis] = own[axis].beside(steps) if axis in own else steps
        return list(map(cut_steps, outputs, by_axis))

    def _traced(
        self, x: Tree, inputs: InputAxes, outputs: Sequence[Array]
    ) -> list[list[int | None]] | None:
        """How much each axis of each output grows with longer inputs, where the model tells."""

        def longer(path: TreePath, leaf: Any) -> Any:
            spec = symbolic(leaf)
            sizes = enumerate(spec.shape)
            shape = [size + _ADDED_STEPS * ((path, axis) in inputs) for axis, size in sizes]
            return keras.KerasTensor(shape, spec.dtype)

        try:
            specs = self._model.compute_output_spec(map_with_paths(longer, x, (0,)))
            return [
                [
                    None if new is None else new - old
                    for new, old in zip(spec.shape, output.shape, strict=True)
                ]
                for spec, output in zip(keras.tree.flatten(specs), outputs, strict=True)
            ]
        except Exception:  # Not every model can be traced, or takes another length.
            return None


def _axes_of_steps(output: Array, steps: PaddedSteps, growth: list[int | None] | None) -> list[int]:
    """The axes with a value for each step. As many classes as steps must not pass for one."""
    axes = []
    for axis in range(1, output.ndim):
        if growth is None:
            is_of_steps = axis == 1 and output.ndim > 2 and output.shape[1] == steps.padded
        elif growth[axis] is None:
            is_of_steps = output.shape[axis] == steps.padded
        else:
            is_of_steps = growth[axis] == _ADDED_STEPS
        if is_of_steps:
            axes.append(axis)
    return axes
