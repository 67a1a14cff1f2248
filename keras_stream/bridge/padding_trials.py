"""Tries a model on a few rows, to learn how much padding it takes and whether padding matters.

It runs before Keras's own call, and changes no weight, seed or metric of the model.
"""

import bisect
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths, map_with_paths
from keras_stream.bridge.keras_hook import layers_of
from keras_stream.bridge.model_checks import built_from_a_batch
from keras_stream.bridge.targets import is_of_keras
from keras_stream.loader.worker.padding import PaddedAxis
from keras_stream.parts import X

Group = Mapping[TreePath, PaddedAxis]
"""Parts of a batch that always have one length."""

# Padding shows most beside few real steps. The odd number keeps strides from hiding it.
_WINDOWS, _SHORT, _PADDED = 4, 8, 19
_TOLERANCE = 1e-5


def table_sizes(model: Any) -> set[int]:
    """The sizes of the model's tables, of which one may have a row for each position."""
    tables = [weight for weight in model.weights if "kernel" not in weight.name]
    for layer in layers_of(model):
        kept = vars(layer).values()
        tables += [it for it in kept if isinstance(it, np.ndarray) or keras.ops.is_tensor(it)]
    return {size for table in tables for size in tuple(table.shape)[:-1] if size}


def build(model: Any, x: Tree, padded: Group) -> None:
    """Build a model that has no weights yet, with the shapes that Keras would build it with."""
    if model.built or not is_of_keras(type(model).train_step):
        return

    def symbolic(path: TreePath, leaf: Array) -> Any:
        shape: list[int | None] = list(leaf.shape)
        if keras.backend.backend() == "tensorflow":
            shape[0] = None
            if path in padded:
                shape[padded[path].axis] = None
        return keras.KerasTensor(shape, keras.backend.result_type(leaf.dtype.name))

    with contextlib.suppress(Exception):  # Keras will say what is wrong.
        model(map_with_paths(symbolic, x, X))
        built_from_a_batch.add(model)


class Trials:
    """Calls one model on rows that are made of the input `x` of one batch."""

    def __init__(self, model: Any, x: Tree) -> None:
        self._model = model
        self._x = x
        self._parts = dict(leaves_with_paths(x, X))
        self._call: Any = functools.partial(model.stateless_call, return_losses=True)
        if keras.backend.backend() == "jax":
            import jax

            self._call = jax.jit(self._call)  # Or each operation would be compiled by itself.

    def longest(self, group: Group, known: int, rungs: Sequence[int]) -> int | None:
        """The greatest length up to the last of `rungs` that the model takes for these inputs.

        The data has the length `known`. Gives `None` if the model takes only certain lengths.
        """
        fullest = self._fullest_row(group)

        def fails(length: int) -> bool:
            row = {path: leaf[[fullest]] for path, leaf in self._parts.items()}
            for path, padded in group.items():
                steps = np.arange(length) % row[path].shape[padded.axis]
                row[path] = row[path].take(steps, padded.axis)
            return self._results(row, self._model.trainable_variables) is None

        if not fails(rungs[-1] + 1):  # Not the rung, which is a multiple of most strides.
            return rungs[-1]
        if fails(known) or fails(max(1, known - 1)):
            return None
        higher = [rung for rung in rungs if rung > known]
        passed = bisect.bisect_left(higher, True, key=fails)
        good = higher[passed - 1] if passed else known
        if passed == len(higher) or fails(good + 1):
            return good
        return good + bisect.bisect_left(range(good + 1, higher[passed]), True, key=fails)

    def ignores_padding(self, group: Group, is_masked: bool, may_grow: bool) -> bool:
        """True if more padding of these inputs leaves the outputs and added losses as they are.

        An output for each position counts only if it `may_grow`. Any other counts only if the
        input `is_masked`, since a maximum over positions may hide the padding by chance.
        """
        fullest = self._fullest_row(group)
        short = {path: leaf[[fullest] * (2 * _WINDOWS)] for path, leaf in self._parts.items()}
        for path, own in group.items():
            short[path] = _windows(self._parts[path][fullest], own.axis - 1)
        longer = short | {path: own.to(_PADDED, short[path]) for path, own in group.items()}
        weights = list(map(_awake, self._model.trainable_variables))
        plain, changed = self._results(short, weights), self._results(longer, weights)
        if plain is None or changed is None:
            return False
        is_left = any(padded.left for padded in group.values())
        real = slice(-_SHORT, None) if is_left else slice(_SHORT)
        for before, after in zip(plain, changed, strict=True):
            if before.shape != after.shape:
                if not (may_grow and after.shape[1:2] == (_PADDED,)):
                    return False
                after = after[:, real]
            elif before.ndim and not is_masked:
                return False
            if not _are_equal(before, after):
                return False
        return True

    def _fullest_row(self, group: Group) -> int:
        counts = [padded.counts(self._parts[path]) for path, padded in group.items()]
        return int(np.sum(counts, axis=0).argmin())

    def _results(self, parts: Mapping[TreePath, Array], weights: list[Any]) -> list[Array] | None:
        """The outputs and the added losses; `None` if the model fails or gives no numbers."""
        # Under PyTorch, an index past the end of a table would make the GPU unusable.
        on_cpu = keras.backend.backend() == "torch"

        def tensor(value: Any) -> Any:
            converted = keras.ops.convert_to_tensor(value)
            return converted.detach().cpu() if on_cpu else converted

        try:
            with keras.device("cpu") if on_cpu else contextlib.nullcontext():
                outputs, _, losses = self._call(
                    list(map(tensor, weights)),
                    list(map(tensor, self._model.non_trainable_variables)),
                    map_with_paths(lambda path, _: tensor(parts[path]), self._x, X),
                )
            results = [
                np.asarray(keras.ops.convert_to_numpy(result), np.float64)
                for result in keras.tree.flatten((outputs, losses))
            ]
        except Exception:
            return None
        # JAX gives NaN for a position past the end of an Embedding.
        return None if any(np.isnan(result).any() for result in results) else results


def _windows(row: Array, axis: int) -> Array:
    """A batch of short parts from all over one row, and as many that repeat one of its steps.

    A maximum over several different steps would often hide the padding.
    """
    length = row.shape[axis]
    starts = np.arange(_WINDOWS) * max(1, length // _WINDOWS)
    offsets = (np.arange(_SHORT), np.zeros(_SHORT, int))
    return np.stack([row.take((start + it) % length, axis) for it in offsets for start in starts])


def _awake(variable: Any) -> Any:
    """The weight, or noise in place of zeros, which would hide what it does once it is trained."""
    values = keras.ops.convert_to_numpy(variable)
    if values.any():
        return variable
    return np.random.default_rng(0).normal(0, 0.1, values.shape).astype(values.dtype)


def _are_equal(before: Array, after: Array) -> bool:
    """True if they are equal but for rounding. Rows that are all the same prove nothing."""
    if before.shape != after.shape or (before.ndim and (before == before[:1]).all()):
        return False
    finite = np.abs(before[np.isfinite(before)])
    return bool(np.allclose(before, after, rtol=0, atol=_TOLERANCE * finite.max(initial=0)))
