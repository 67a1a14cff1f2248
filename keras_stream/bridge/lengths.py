"""Explains the errors of a model that come from the lengths of inputs and their labels."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.trees import TreePath, spell_path
from keras_stream.bridge.targets import CTC, Target
from keras_stream.errors import DataError
from keras_stream.parts import Part, Role

_ABOUT_SHAPES = re.compile("shape|dimension|size", re.IGNORECASE)
_FOR_TOKENS = (
    "`sequence_length` and a tokenizer's own settings cut and pad only the text. For a label for "
    "each token, leave them out, or give the labels the same length in `transform`, with -1 for "
    "padding and `ignore_class=-1` in the loss."
)
_FOR_BUCKETS = (
    "`buckets` pads each of them on its own, since it cannot know the stride of the model. For a "
    "label for each frame of the output, leave `buckets` out."
)


class Lengths:
    """Notes lengths that differ. Only the model knows if they may, so nothing is refused ahead."""

    def __init__(self) -> None:
        self._first_shapes: dict[TreePath, tuple[int, ...]] = {}
        self._last_shapes: dict[TreePath, tuple[int, ...]] = {}
        self._between_batches = ""
        self._beside_labels = ""

    def note(
        self,
        batch: Mapping[TreePath, Any],
        declared: Mapping[TreePath, Part],
        targets: Mapping[TreePath, Target],
        has_buckets: bool,
    ) -> None:
        shapes = {path: tuple(np.shape(leaf))[1:] for path, leaf in batch.items()}
        if shapes == self._last_shapes:
            return
        self._last_shapes = shapes
        inputs = {path: shape for path, shape in shapes.items() if path[0] == 0 and shape}
        for path, shape in inputs.items():
            if (first := self._first_shapes.setdefault(path, shape)) != shape:
                self._between_batches = (
                    f"{spell_path(path)} has samples of shape {first} in one batch and of {shape} "
                    "in another"
                )
        tokens = [path for path in inputs if declared.get(path, Part()).role is Role.TOKENS]
        if self._beside_labels or not (tokens or (has_buckets and inputs)):
            return
        for path, target in targets.items():
            is_for_steps = target.output_shape is None or len(target.output_shape) > 2
            if not (shapes[path] and is_for_steps) or target.loss == CTC:
                continue
            if all(shape[0] != shapes[path][0] for shape in inputs.values()):
                x, unit = (tokens[0], "tokens") if tokens else (next(iter(inputs)), "steps")
                self._beside_labels = (
                    f"{spell_path(x)} has {inputs[x][0]} {unit} in each row of a batch, "
                    f"but {spell_path(path)} has {shapes[path][0]} labels, and the model fails on "
                    f"them. {_FOR_TOKENS if tokens else _FOR_BUCKETS}"
                )

    def refusal(self, error: Exception, is_predicting: bool) -> DataError | None:
        """The error to give in place of the model's, if the lengths explain that."""
        if is_predicting and self._between_batches and "concatenation axis" in str(error):
            return DataError(
                f"{self._between_batches}, so `model.predict` cannot join the outputs. Give the "
                "sequence one size, as `sequence_length` does for a tokenizer, or use "
                "`ks.predict(model, seq)`, which takes outputs of any shapes."
            )
        if self._beside_labels and _ABOUT_SHAPES.search(str(error)):
            return DataError(self._beside_labels)
        return None
