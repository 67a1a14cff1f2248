"""Gives predictions the units of the data, where a source has scaled the targets."""

from typing import Any

import keras
import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, Tree, TreePath, map_with_paths, spell_path
from keras_stream.bridge.joins import leaves_of
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.pipeline import Pipeline

_AS_THEY_ARE = "`model.predict` gives the outputs as they are."


class Unscaling:
    """Undoes the scale in the batches of a pipeline."""

    def __init__(self, model: Any, pipeline: Pipeline) -> None:
        self._model, self._pipeline = model, pipeline
        scaled = (own.source.scaled_targets() for own in pipeline.all())
        self._paths: list[TreePath] = next(filter(None, scaled), [])

    def outputs(self, outputs: Tree, samples: Array) -> Tree:
        """What the model gave for these samples."""
        if not self._paths or not len(samples):
            return outputs
        places, values = zip(*keras.tree.flatten_with_path(outputs), strict=True)
        paths = self._matched([tuple(place) for place in places])
        unscaled = [self._part(path, own, samples) for path, own in zip(paths, values, strict=True)]
        return keras.tree.pack_sequence_as(outputs, unscaled)

    def labels(self, y: Tree, samples: Array) -> Tree:
        """The y of a batch of these samples."""
        if not self._paths or not len(samples):
            return y
        return map_with_paths(lambda path, values: self._part(path, values, samples), y)

    def _matched(self, places: list[TreePath]) -> list[TreePath]:
        """The part of y that each output is about."""
        if len(places) == len(self._paths) == 1:
            return self._paths
        names: list[TreePath] = [(name,) for name in getattr(self._model, "output_names", ())]
        for paths in (places, names):
            if len(paths) == len(places) and set(self._paths) <= set(paths):
                return paths
        targets = some_of([spell_path((1, *path)) for path in self._paths])
        raise ArgumentError(
            f"The scale of {targets} cannot be undone, since it is not known which of the model's "
            f"{len(places)} outputs is about which. Give `targets` and the outputs as dicts with "
            f"the same names. {_AS_THEY_ARE}"
        )

    def _part(self, path: TreePath, values: Array, samples: Array) -> Array:
        values = np.asarray(values)
        if values.shape[:1] != samples.shape:  # `predict` says what is wrong with it.
            return values
        positions, parts = [], []
        for pipeline, own, places, _ in leaves_of(self._pipeline, samples):
            if pipeline.sides:
                raise ArgumentError(
                    f"The `scale` of windows cannot be undone in a zip. {_AS_THEY_ARE}"
                )
            positions.append(places)
            parts.append(pipeline.source.unscaled(own, path, values[places]))
        return np.asarray(np.concatenate(parts)[np.concatenate(positions).argsort()])
