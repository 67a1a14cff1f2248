"""What each backend needs from a batch on its way into the model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_stream._util.trees import (
    Shape,
    Tree,
    TreePath,
    leaves_with_paths,
    map_with_paths,
    spell_path,
)
from keras_stream.errors import DataError

if TYPE_CHECKING:
    from keras_stream.bridge.handover import Handover, Ready

NARROWED = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}


def is_in_x64_mode() -> bool:
    """True if Keras has been told to keep 64-bit data. Older versions have no such setting."""
    return hasattr(keras.config, "x64_mode") and keras.config.x64_mode() != "off"


def narrows_64_bits() -> bool:
    """True if this backend, as it is set up, turns 64-bit data into 32-bit data."""
    backend = keras.backend.backend()
    if backend == "tensorflow" or is_in_x64_mode():
        return False
    if backend == "jax":
        import jax

        return not jax.config.jax_enable_x64
    return True


def symbolic(leaf: Any) -> Any:
    dtype = "string" if leaf.dtype == object else keras.backend.standardize_dtype(leaf.dtype)
    return keras.KerasTensor(leaf.shape, dtype)


def is_text(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.hasobject


def text_to_tensors(batch: Tree) -> Tree:
    """The batch with TensorFlow's string tensors for its text. Other backends refuse text."""

    def convert(path: TreePath, leaf: Any) -> Any:
        if not is_text(leaf):
            return leaf
        if keras.backend.backend() != "tensorflow":
            raise DataError(
                f"{spell_path(path)} is text, and {keras.backend.backend()} has no string tensors. "
                "Turn it into numbers in `transform`, or leave it out."
            )
        import tensorflow as tf

        return tf.constant(leaf, dtype=tf.string)

    return map_with_paths(convert, batch)


class TensorFlowShapes:
    """The shapes that TensorFlow's batches may have.

    Keras fixes every axis that is equal in the two batches that it probes. This opens those again
    that are known to vary, and those that the model leaves open.
    """

    def __init__(self, usual: Any, probes: Sequence["Ready"], handover: "Handover") -> None:
        import tensorflow as tf

        open_axes = _open_in_model(handover, probes[0].batch)
        for probe in probes:
            open_axes |= _known_to_vary(probe) | handover.shapes.open_axes(probe.batch)
        share = probes[0].origins[-1].loader.batches.share
        is_full = probes[0].size * share.steps == share.used or share.is_filled
        rows = probes[0].size if handover.needs_full_batches and is_full else None

        def opened(path: TreePath, spec: Any) -> Any:
            if type(spec) is not tf.TensorSpec or not spec.shape.rank:
                return spec
            sizes = [
                None if (path, axis) in open_axes else size for axis, size in enumerate(spec.shape)
            ]
            return tf.TensorSpec([rows, *sizes[1:]], spec.dtype)

        self.signature = map_with_paths(opened, usual)
        self._shapes = {
            path: list(spec.shape)
            for path, spec in leaves_with_paths(self.signature)
            if hasattr(spec, "shape")
        }
        self._last_checked: dict[TreePath, Shape] = {}

    def check(self, batch: Tree) -> None:
        shapes = {path: tuple(leaf.shape) for path, leaf in leaves_with_paths(batch)}
        if shapes == self._last_checked:
            return
        fix = (
            "Start the model with a `keras.Input` that has None for each axis that varies, or give "
            "all samples one shape."
        )
        if shapes.keys() != self._shapes.keys():
            raise DataError(
                f"On TensorFlow, Keras fixes the form of all batches from the first two, but a "
                f"later one has other parts, or is the first with padded labels. {fix}"
            )
        for path, shape in shapes.items():
            for axis, size in enumerate(self._shapes[path]):
                if axis and size is not None and shape[axis:][:1] != (size,):
                    raise DataError(
                        f"{spell_path(path)} has shape {shape}, but Keras fixed axis {axis} at "
                        f"{size} from the first two batches. {fix}"
                    )
        self._last_checked = shapes


def _known_to_vary(probe: "Ready") -> set[tuple[TreePath, int]]:
    """The axes of a batch that its sequences know to vary.

    Parts that a wrapper has moved, and masks, vary where they have the size of such an axis.
    """
    found: set[tuple[TreePath, int]] = set()
    for origin in probe.origins:
        shapes = {path: leaf.shape[1:] for path, leaf in leaves_with_paths(origin.batch.values)}
        varying = {path: axes for path, axes in origin.batch.varying_axes.items() if path in shapes}
        sizes = {
            size
            for path, axes in varying.items()
            for axis, size in enumerate(shapes[path])
            if axis in axes
        }
        for path, leaf in leaves_with_paths(probe.batch):
            shape = tuple(leaf.shape)[1:]
            if shapes.get(path) == shape:
                found |= {(path, axis + 1) for axis in varying.get(path, ())}
            else:
                found |= {(path, axis + 1) for axis, size in enumerate(shape) if size in sizes}
    return found


def _open_in_model(handover: "Handover", batch: Tree) -> set[tuple[TreePath, int]]:
    """The axes that the model's inputs leave open, and those of the other parts that match them."""
    shapes = {path: tuple(leaf.shape) for path, leaf in leaves_with_paths(batch)}
    found = set()
    for path, wanted in handover.inputs.items():
        if wanted.shape is None or len(wanted.shape) != len(shapes[path]):
            continue
        for axis in range(1, len(wanted.shape)):
            if wanted.shape[axis] is not None:
                continue
            found.add((path, axis))
            size = shapes[path][axis : axis + 1]
            found |= {
                (other, axis)
                for other, shape in shapes.items()
                if other[0] and shape[axis : axis + 1] == size
            }
    return found
