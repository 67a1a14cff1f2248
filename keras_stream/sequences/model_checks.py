"""Warnings about batches that a model would take in silence, but wrongly."""

from typing import Any

import keras
import numpy as np

from keras_stream.errors import warn


class ModelChecks:
    """Looks at each batch on its way into a model, and tells of each thing once."""

    def __init__(self, model: Any = None) -> None:
        self.watch(model)

    def watch(self, model: Any) -> None:
        losses = keras.tree.flatten(getattr(model, "loss", None))
        self._has_ctc = any(
            isinstance(loss, keras.losses.CTC)
            or str(getattr(loss, "__name__", loss)).lower() == "ctc"
            for loss in losses
        )
        # A model that prepares its inputs itself, as KerasHub's do, may be given other ones.
        is_plain = not hasattr(model, "preprocess_samples")
        inputs = (getattr(model, "inputs", None) or ()) if is_plain else ()
        self._inputs = [(it.name, tuple(it.shape), it.dtype) for it in inputs]
        self._seen: set[object] = set()
        layers = getattr(model, "layers", ())
        self._embeds = any(isinstance(it, keras.layers.Embedding) for it in layers)

    def __call__(self, batch: Any) -> Any:
        if self._has_ctc and isinstance(batch, tuple):
            self._check_ctc(batch[1:2])
        if self._inputs:
            self._check_inputs(batch[0] if isinstance(batch, tuple) else batch)
        return batch

    def _check_ctc(self, y: Any) -> None:
        """Keras's CTC loss takes only 0 for padding, and would count our -1 as labels."""
        for labels in keras.tree.flatten(y):
            if isinstance(labels, np.ndarray) and labels.dtype.kind == "i" and (labels < 0).any():
                self._has_ctc = False
                warn(
                    f"The labels are padded with {labels.min()}, which `keras.losses.CTC` counts "
                    'as labels, so the loss is wrong. Pass `pad_value={"y": 0}` to the sequence, '
                    "and number the classes from 1."
                )

    def _check_inputs(self, x: Any) -> None:
        names = [name for name, _, _ in self._inputs]
        if isinstance(x, dict) and x.keys() >= set(names):
            parts = [x[name] for name in names]
        else:
            parts = [x] if isinstance(x, np.ndarray) else keras.tree.flatten(x)
        if len(parts) != len(names) or not all(isinstance(it, np.ndarray) for it in parts):
            return
        if (shapes := tuple([part.shape[1:] for part in parts])) in self._seen:
            return
        is_first = not self._seen
        self._seen = {shapes}
        for part, (name, shape, dtype) in zip(parts, self._inputs, strict=True):
            problem = _other_size(part, shape) or (is_first and _lost_values(part, dtype))
            if problem := problem or (is_first and self._embeds and _label_padding(part)):
                self._inputs = []
                warn(f"The batches contradict the model's input {name!r}: {problem}")
                return


def _other_size(part: Any, shape: tuple[int | None, ...]) -> str:
    sizes = zip(shape[1:], part.shape[1:], strict=False)
    if len(shape) != part.ndim or all(wanted in (None, found) for wanted, found in sizes):
        return ""
    return (
        f"its samples have shape {shape[1:]}, but theirs {part.shape[1:]}. Give the sequence that "
        "size, or give `keras.Input` None for an axis that may vary."
    )


def _lost_values(part: Any, dtype: str) -> str:
    if "int" not in dtype or part.dtype.kind not in "iuf" or not part.size:
        return ""
    low, high, limits = part.min(), part.max(), np.iinfo(dtype)
    is_scaled = part.dtype.kind == "f" and -1 <= low <= high <= 1 and (part % 1).any()
    if not (is_scaled or low <= limits.min - 1 or high >= limits.max + 1):
        return ""
    return (
        f"it is {dtype}, but they hold {part.dtype} values from {low} to {high}, which Keras casts "
        "to it. Give `keras.Input` the dtype of the batches."
    )


def _label_padding(part: Any) -> str:
    if part.dtype.kind != "i" or part.ndim != 2 or not part.size:
        return ""
    if part.min() != -1 or (part[:, 0] < 0).any() or (part[:, -1] >= 0).all():
        return ""
    return (
        "its rows end in -1, which pads labels, but an Embedding has no such row. If they are made "
        "from the labels, pass `pad_value=0` to the sequence."
    )
