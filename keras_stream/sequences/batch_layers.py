"""Keras layers as `batch_transform` or `batch_augment`. They run in the training process."""

import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import Array, Path, leaves_with_paths, map_with_paths, spell_path
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.batch_steps import BatchStep
from keras_stream.loader.options import Options
from keras_stream.source import Part, Role, Sample, Source

# A layer's seeds are set for each batch, and TensorFlow reads on threads of its own.
_seeding = threading.RLock()


def checked_options(owner: object, keywords: dict[str, Any], *also_known: str) -> Options:
    name = owner if isinstance(owner, str) else type(owner).__name__
    return Options.from_keywords(name, with_layer_steps(keywords), also_known)


def with_layer_steps(keywords: dict[str, Any]) -> dict[str, Any]:
    steps = {
        name: list(_steps(keywords[name], name == "batch_augment")) or None
        for name in ("batch_transform", "batch_augment")
        if keywords.get(name) is not None
    }
    return {**keywords, **steps}


def _steps(given: Any, is_random: bool) -> Iterator[Any]:
    if isinstance(given, list | tuple | keras.Sequential | keras.layers.Pipeline):
        for step in given if isinstance(given, list | tuple) else given.layers:
            yield from _steps(step, is_random)
    elif isinstance(given, type) and issubclass(given, keras.Layer):
        raise ArgumentError(f"Pass a layer, such as `{given.__name__}()`, and not its class.")
    else:
        yield LayerStep(given, is_random) if isinstance(given, keras.Layer) else given


class LayerStep(BatchStep):
    """Hands a layer the parts of a batch in the form that it expects, and puts them back."""

    stays_here = True

    def __init__(self, layer: Any, is_random: bool) -> None:
        super().__init__(layer, is_random)
        self.mixes_labels = is_random and isinstance(
            layer, keras.layers.MixUp | keras.layers.CutMix
        )

    def apply(self, batch: Sample, source: Source, rng: np.random.Generator) -> Sample:
        layer: Any = self.function
        parts = dict(leaves_with_paths(batch))
        inputs = [path for path in parts if not path[0]]
        images = [path for path in inputs if parts[path].ndim == 4] or inputs
        if len(images) != 1:
            raise ArgumentError(
                f"{type(layer).__name__} needs one input, but x has {len(images)}. Call the layer "
                "in the model, or use a function."
            )
        if hasattr(layer, "transform_images"):
            self._transform(parts, images[0], source, rng)
        else:
            parts[images[0]] = self._call(parts[images[0]], rng)
        changed: Sample = map_with_paths(lambda path, _: parts[path], batch)
        return changed

    def _transform(
        self, parts: dict[Path, Array], image: Path, source: Source, rng: np.random.Generator
    ) -> None:
        layer: Any = self.function
        name, pixels = type(layer).__name__, parts[image]
        if pixels.ndim != 4:
            raise DataError(
                f"{name} needs images of shape (batch, height, width, channels), but "
                f"{spell_path(image)} has shape {pixels.shape}."
            )
        others = {path: leaf for path, leaf in parts.items() if path != image}
        targets = {
            path: leaf
            for path, leaf in others.items()
            if path[0] and _is_picture(source.parts.get(path, Part()), leaf, pixels)
        }
        rows = {
            path: leaf for path, leaf in others.items() if path not in targets and self.mixes_labels
        }
        self._check(pixels, targets, rows)
        order = (0, 3, 1, 2) if layer.data_format == "channels_first" else (0, 1, 2, 3)
        data = {"images": pixels.transpose(order).astype(np.float32, copy=False)}
        if rows:
            data["labels"] = _side_by_side(rows, 1)
        if targets:
            data["segmentation_masks"] = _side_by_side(targets, 3).transpose(order)
        # CutMix takes masks with as many channels as the images have, so each goes by itself.
        layers = data.pop("segmentation_masks", None)
        seed = int(rng.integers(1 << 62))
        planes = (
            [] if layers is None else np.split(layers, layers.shape[order.index(3)], order.index(3))
        )
        results = [
            self._call({**data, **extra}, np.random.default_rng(seed))
            for extra in [{"segmentation_masks": plane} for plane in planes] or [{}]
        ]
        back = np.argsort(order)
        parts[image] = results[0]["images"].transpose(back)
        if rows:
            parts.update(_apart(results[0]["labels"], rows, 1))
        if targets:
            moved = [it["segmentation_masks"].transpose(back)[..., :1] for it in results]
            for path, leaf in _apart(np.concatenate(moved, axis=3), targets, 3).items():
                parts[path] = _as_before(leaf, targets[path], path, name)

    def _check(self, pixels: Array, targets: dict[Path, Array], rows: dict[Path, Array]) -> None:
        name = type(self.function).__name__
        if targets and isinstance(self.function, keras.layers.MixUp):
            raise ArgumentError("MixUp cannot blend masks or target images. Use CutMix.")
        for path, leaf in targets.items():
            if leaf.shape[1:3] != pixels.shape[1:3]:
                raise DataError(
                    f"{name} needs {spell_path(path)} in the size of the images, "
                    f"{pixels.shape[1:3]}. Found {leaf.shape[1:3]}."
                )
        for path, leaf in rows.items():
            if leaf.dtype.kind != "f" or leaf.ndim > 2:
                raise DataError(
                    f"{name} mixes samples, so {spell_path(path)} must be classes or rows of "
                    f"floats. Found {leaf.dtype} {leaf.shape}. Convert it in `batch_transform`."
                )

    def _call(self, data: Any, rng: np.random.Generator) -> Any:
        layer: Any = self.function
        seeds = [it for it in layer.variables if it.name == "seed_generator_state"]
        with _seeding:
            before = list(map(keras.ops.convert_to_numpy, seeds))
            try:
                for seed, value in zip(seeds, before, strict=True):
                    seed.assign(np.array([rng.integers(1 << 30), 0], value.dtype))
                tensors = keras.tree.map_structure(_as_tensor, data)
                return keras.tree.map_structure(_as_array, layer(tensors, training=self.is_random))
            finally:
                for seed, value in zip(seeds, before, strict=True):  # A model may have it too.
                    seed.assign(value)


def _as_tensor(array: Array) -> Any:
    is_wide = array.dtype.kind == "u" and array.itemsize > 1  # PyTorch has no sums for these.
    return keras.ops.convert_to_tensor(np.ascontiguousarray(array, np.float32 if is_wide else None))


def _as_array(tensor: Any) -> Array:
    array: Array = keras.ops.convert_to_numpy(tensor)
    return array.astype(np.float32) if "float16" in array.dtype.name else array


def _is_picture(part: Part, leaf: Array, images: Array) -> bool:
    if part.role is Role.UNKNOWN:
        return leaf.ndim in (3, 4) and leaf.shape[1:3] == images.shape[1:3]
    return part.role in (Role.IMAGE, Role.MASK) and leaf.ndim in (3, 4)


def _side_by_side(parts: dict[Path, Array], axis: int) -> Array:
    widened = [leaf if leaf.ndim > axis else leaf[..., None] for leaf in parts.values()]
    return np.concatenate(widened, axis=axis, dtype=np.float32, casting="unsafe")


def _apart(joined: Array, parts: dict[Path, Array], axis: int) -> dict[Path, Array]:
    widths = [leaf.shape[axis] if leaf.ndim > axis else 1 for leaf in parts.values()]
    pieces = zip(parts.items(), np.split(joined, np.cumsum(widths)[:-1], axis), strict=True)
    return {path: piece if leaf.ndim > axis else piece[..., 0] for (path, leaf), piece in pieces}


def _as_before(moved: Array, before: Array, path: Path, layer: str) -> Array:
    """A layer may move a mask's numbers, and fill a corner, but never make new ones."""
    if before.dtype.kind == "f":
        return moved.astype(before.dtype)
    with np.errstate(invalid="ignore"):
        numbers = moved.astype(before.dtype)
    if (numbers != moved).any() or len(np.setdiff1d(numbers, before)) > 1:
        raise DataError(
            f"{layer} changed the numbers in {spell_path(path)}, and not only their places. Under "
            'mixed precision, give the layer `dtype="float32"`.'
        )
    return numbers
