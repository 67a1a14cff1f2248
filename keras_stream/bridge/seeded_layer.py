"""Calls a Keras layer on arrays, with the draws that a seed decides."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import Array

# A layer's seeds are set for each call, and TensorFlow reads on threads of its own.
_seeding = threading.RLock()


class SeededLayer:
    """A layer that takes and gives arrays with channels last, and draws alike for one seed."""

    def __init__(self, layer: Any, training: bool) -> None:
        self.layer, self.training = layer, training
        self.name = type(layer).__name__
        self.is_of_keras = all(
            type(one).__module__.startswith("keras.") for one in layers_within(layer)
        )
        self.is_for_images = hasattr(layer, "transform_images")
        self.seeds_torch = False
        """Whether calls also seed PyTorch's own generator, which a model may draw from too."""
        is_first = self.is_for_images and layer.data_format == "channels_first"
        self._order = (0, 3, 1, 2) if is_first else None

    def __call__(self, x: Array, seed: int) -> Array:
        result: Array = self._call(x.transpose(self._order) if self._order else x, seed)
        return result.transpose(0, 2, 3, 1) if self._order else result

    def with_targets(self, images: Array, seed: int, **targets: Any) -> dict[str, Any]:
        """Pass the dict that Keras's image layers take. Boxes are corners in pixels."""
        if not targets:  # Not every layer takes a dict.
            return {"images": self(images, seed)}
        data = {"images": images, **targets}
        pictures = data.keys() & {"images", "segmentation_masks"} if self._order else ()
        data |= {key: data[key].transpose(self._order) for key in pictures}
        with _seeding, self._box_format("xyxy" if "bounding_boxes" in data else None):
            results = dict(self._call(data, seed))
        return results | {key: results[key].transpose(0, 2, 3, 1) for key in pictures}

    @property
    def seeds(self) -> list[Any]:
        return [state for state in self.layer.variables if state.name == "seed_generator_state"]

    def _call(self, data: Any, seed: int) -> Any:
        with _seeding, _torch_seeded(seed) if self.seeds_torch else contextlib.nullcontext():
            rng, seeds = np.random.default_rng(seed), self.seeds
            before = list(map(keras.ops.convert_to_numpy, seeds))
            try:
                for state, value in zip(seeds, before, strict=True):
                    state.assign(np.array([rng.integers(1 << 30), 0], value.dtype))
                result = self.layer(
                    keras.tree.map_structure(_as_tensor, data), training=self.training
                )
                return keras.tree.map_structure(_as_array, result)
            finally:
                for state, value in zip(seeds, before, strict=True):  # A model may have it too.
                    state.assign(value)

    @contextlib.contextmanager
    def _box_format(self, name: str | None) -> Iterator[None]:
        layers = layers_within(self.layer) if name else []
        kept = [
            (one, one.bounding_box_format) for one in layers if hasattr(one, "bounding_box_format")
        ]
        try:
            for one, _ in kept:
                one.bounding_box_format = name
            yield
        finally:
            for one, before in kept:
                one.bounding_box_format = before


def layers_within(layer: Any) -> list[Any]:
    """The layer and all that are nested in it, however deep."""
    found = {id(layer): layer}
    waiting = list(vars(layer).values())
    while waiting:
        value = waiting.pop()
        if isinstance(value, keras.Layer) and id(value) not in found:
            found[id(value)] = value
            waiting += vars(value).values()
        elif isinstance(value, list | tuple | dict):
            waiting += value.values() if isinstance(value, dict) else value
    return list(found.values())


@contextlib.contextmanager
def _torch_seeded(seed: int) -> Iterator[None]:
    """On PyTorch, `RandomElasticTransform` draws from the global generator and not its own."""
    import torch

    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _as_tensor(array: Array) -> Any:
    if array.dtype.hasobject:  # Only TensorFlow has tensors of text, and such layers run on it.
        import tensorflow as tf

        return tf.constant(array, tf.string)
    is_wide = array.dtype.kind == "u" and array.itemsize > 1  # PyTorch has no sums for these.
    return keras.ops.convert_to_tensor(np.ascontiguousarray(array, np.float32 if is_wide else None))


def _as_array(tensor: Any) -> Array:
    array: Array = keras.ops.convert_to_numpy(tensor)
    return array.astype(np.float32) if "float16" in array.dtype.name else array
