"""Cuts off what a model has given for the padding around whole scenes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves_with_paths
from keras_stream.loader.worker.pipeline import Batch
from keras_stream.parts import BoxRole, Part, Role

_AXES = {Role.IMAGE: 2, Role.VOLUME: 3}


class PaddedScenes(NamedTuple):
    """The images or volumes of one batch, which are padded at the end of each axis."""

    sizes: Array
    """The size of each, as a row."""
    padded: Array
    channels_first: bool

    @classmethod
    def of(cls, batch: Batch, parts: Mapping[TreePath, Part]) -> "PaddedScenes | None":
        """`None` where nothing was padded, or where outputs may be anchors that boxes refer to."""
        if not batch.input_padding or any(isinstance(own.role, BoxRole) for own in parts.values()):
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
