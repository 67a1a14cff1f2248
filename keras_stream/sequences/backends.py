"""What each backend needs from a batch on its way into the model."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import (
    Array,
    Path,
    Tree,
    leaves_with_paths,
    map_with_paths,
    spell_path,
)
from keras_stream.errors import DataError
from keras_stream.loader.fetcher import Reports

_NARROWED = {np.dtype(np.int64): np.iinfo(np.int32), np.dtype(np.uint64): np.iinfo(np.uint32)}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def narrows_64_bits() -> bool:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        return False
    if hasattr(keras.config, "x64_mode") and keras.config.x64_mode() != "off":
        return False
    if backend == "jax":
        import jax

        return not jax.config.jax_enable_x64
    return True


def warn_of_narrowing(batch: Tree, reports: Reports) -> None:
    for path, leaf in leaves_with_paths(batch):
        if leaf.dtype.itemsize != 8 or not leaf.size:
            continue
        if leaf.dtype in _NARROWED:
            limits = _NARROWED[leaf.dtype]
            lost = leaf.min() < limits.min or leaf.max() > limits.max
        elif leaf.dtype.kind == "f":
            sizes = np.abs(leaf)
            lost = bool(((sizes > _FLOAT32_MAX) & (sizes < np.inf)).any())
        else:
            continue
        if lost and narrows_64_bits():
            reports.warn_once(
                "narrowing",
                f"{spell_path(path)} holds {leaf.dtype} values from {np.nanmin(leaf)} to "
                f"{np.nanmax(leaf)}, which do not survive: Keras narrows 64-bit data to 32 bits on "
                f"{keras.backend.backend()}. Rescale or re-index them in `transform`, or turn on "
                "the backend's 64-bit mode.",
            )


def text_to_tensors(batch: Tree) -> Tree:
    def convert(path: Path, leaf: Array) -> Any:
        if not leaf.dtype.hasobject:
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
    """On TensorFlow, Keras fixes every axis that is equal in batches 0 and 1, which it probes."""

    def __init__(self) -> None:
        self._first: dict[Path, tuple[int, ...]] = {}
        self._varying: set[tuple[Path, int]] = set()
        self._fixed: dict[Path, list[tuple[int, int]]] = {}

    def probe(
        self, index: int, batch: Tree, varying: Mapping[Path, tuple[int, ...]], model: Any
    ) -> Tree:
        """Make the second probe differ from the first on each axis that may vary."""
        shapes = {path: leaf.shape for path, leaf in leaves_with_paths(batch)}
        if index == 0:
            self._first, self._fixed = shapes, {}
        self._varying |= {(path, axis + 1) for path, axes in varying.items() for axis in axes}
        if index == 0 or shapes.keys() != self._first.keys():
            return batch
        self._varying |= _open_in_model(model, batch)

        def widen(path: Path, leaf: Array) -> Array:
            same = [a for a, size in enumerate(self._first[path]) if a and leaf.shape[a] == size]
            self._fixed[path] = [(a, leaf.shape[a]) for a in same if (path, a) not in self._varying]
            extra = [int(a in same and (path, a) in self._varying) for a in range(leaf.ndim)]
            if not any(extra):
                return leaf
            shape = tuple(np.add(leaf.shape, extra))
            return np.full(shape, "" if leaf.dtype.hasobject else 0, leaf.dtype)

        return map_with_paths(widen, batch)

    def check(self, batch: Tree) -> None:
        if not self._fixed:
            return
        for path, leaf in leaves_with_paths(batch):
            for axis, size in self._fixed.get(path, ()):
                if leaf.ndim <= axis or leaf.shape[axis] != size:
                    self._varying.add((path, axis))
                    raise DataError(
                        f"{spell_path(path)} has shape {leaf.shape}, but Keras fixed axis {axis} "
                        f"at {size} from the first two batches. Start the model with a "
                        "`keras.Input` that has None for this axis, or give all samples one shape."
                    )


def _open_in_model(model: Any, batch: Tree) -> set[tuple[Path, int]]:
    """The axes that the model's inputs leave open, and those of the labels that match them."""
    inputs = getattr(model, "inputs", None) or ()
    parts = list(leaves_with_paths(batch))
    xs = sorted((item for item in parts if item[0][0] == 0), key=lambda item: item[0])
    if [len(tensor.shape) for tensor in inputs] != [leaf.ndim for _, leaf in xs]:
        return set()
    found = set()
    for tensor, (path, leaf) in zip(inputs, xs, strict=True):
        for axis in (a for a in range(1, leaf.ndim) if tensor.shape[a] is None):
            found.add((path, axis))
            for other_path, other in parts:
                if other_path[0] and other.shape[axis : axis + 1] == (leaf.shape[axis],):
                    found.add((other_path, axis))
    return found
