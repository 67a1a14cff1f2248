"""Cuts off what a model has given for the padding around whole scenes, and after steps."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths
from keras_stream.loader.worker.pipeline import Batch
from keras_stream.parts import BoxRole, Part, Role

_AXES = {Role.IMAGE: 2, Role.VOLUME: 3}

InputAxes = tuple[tuple[TreePath, int], ...]
"""The path and the axis of each of some inputs whose samples have the same lengths."""


def _may_have_anchors(parts: Mapping[TreePath, Part]) -> bool:
    return any(isinstance(part.role, BoxRole) for part in parts.values())


class PaddedScenes(NamedTuple):
    """The images or volumes of one batch, which are padded at the end of each axis."""

    sizes: Array
    """The size of each, as a row."""
    padded: Array
    channels_first: bool

    @classmethod
    def of(cls, batch: Batch, parts: Mapping[TreePath, Part]) -> "PaddedScenes | None":
        """`None` where nothing was padded, or where outputs may be anchors that boxes refer to."""
        if not batch.input_padding or _may_have_anchors(parts):
            return None
        values = dict(leaves_with_paths(batch.values))
        for path, padding in batch.input_padding.items():
            part = parts.get(path, Part())
            axes, channels_first = len(padding.shape) - 1, bool(part.channels_first)
            size = np.shape(values.get(path, ()))[1 + channels_first :][:axes]
            if _AXES.get(part.role) == axes and size == padding.shape[:axes]:  # type: ignore[arg-type]
                return cls(padding.sizes[:, :axes], np.array(size), channels_first)
        return None

    def cut(self, output: Array) -> list[Array]:
        """An output as batches without padding. One that is no map of the scenes stays as it is."""
        axes = len(self.padded)
        has_channels = output.ndim == axes + 2
        first = 1 + (has_channels and self.channels_first)
        size = np.array(output.shape[first:][:axes])
        if not (has_channels or output.shape[1:] == tuple(self.padded)) or not size.all():
            return [output]
        finer = max(1, size[0] // self.padded[0])
        stride = 2 ** max(0, round(np.log2(self.padded[0] / size[0])))
        if (np.abs(size * stride - self.padded * finer) >= stride).any():
            return [output]
        before = [slice(None)] * (first - 1)
        return [
            output[(slice(row, row + 1), *before, *map(slice, own))].copy()
            for row, own in enumerate((-(-self.sizes * finer // stride)).tolist())
        ]


class PaddedSteps(NamedTuple):
    """One padded axis of a batch, such as that of tokens, points or frames."""

    lengths: Array
    padded: int
    left: bool

    @classmethod
    def of(
        cls, batch: Batch, parts: Mapping[TreePath, Part], x: Tree
    ) -> dict[InputAxes, "PaddedSteps"]:
        """The padded axes of a batch's inputs that still have their shape in the model's `x`."""
        if _may_have_anchors(parts):
            return {}
        inputs = dict(leaves_with_paths(x, (0,)))
        groups: dict[object, tuple[list[tuple[TreePath, int]], PaddedSteps]] = {}
        for path, padding in batch.input_padding.items():
            if tuple(np.shape(inputs.get(path, ())))[1:] != padding.shape:
                continue
            for axis in np.flatnonzero((padding.sizes != padding.shape).any(axis=0)).tolist():
                steps = cls(padding.sizes[:, axis], padding.shape[axis], padding.left and not axis)
                key = steps.lengths.tobytes(), *steps[1:]
                groups.setdefault(key, ([], steps))[0].append((path, axis + 1))
        return {tuple(axes): steps for axes, steps in groups.values()}

    def beside(self, other: "PaddedSteps") -> "PaddedSteps":
        """The padding that is common to both, for an axis that may follow either."""
        is_alike = self[1:] == other[1:]
        lengths = np.maximum(self.lengths, other.lengths if is_alike else self.padded)
        return self._replace(lengths=lengths)

    def real(self, row: int, size: int) -> slice:
        """One sample's share of an axis of this size. A model may add or drop steps at an edge."""
        padding = min(size, self.padded - int(self.lengths[row]))
        return slice(padding, None) if self.left else slice(size - padding)


def cut_steps(values: Array, by_axis: Mapping[int, PaddedSteps]) -> list[Array]:
    """A batch as batches without the padding of these axes."""
    if not by_axis:
        return [values]
    rows = []
    for row in range(len(values)):
        index = [slice(row, row + 1), *[slice(None)] * (values.ndim - 1)]
        for axis, steps in by_axis.items():
            index[axis] = steps.real(row, values.shape[axis])
        rows.append(values[tuple(index)].copy())
    return rows
