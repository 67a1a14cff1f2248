"""Keras layers as `batch_transform` or `batch_augment`. They run in the training process."""

import copy
import functools
import threading
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.worker.batch_steps import BatchStep
from keras_stream.loader.worker.steps import Roles, check_not_made_of_boxes
from keras_stream.media.boxes import clipped, extent, from_corners, to_corners
from keras_stream.parts import BoxRole, Part, Role
from keras_stream.source import Sample, Source
from keras_stream.sources.boxes.source import BOXES, CLASSES

# A layer's seeds are set for each batch, and TensorFlow reads on threads of its own.
_seeding = threading.RLock()


class LayerStep(BatchStep):
    """A Keras layer as a step. It gets the parts of a batch in the form that it expects."""

    runs_in_parent = True

    def __init__(self, layer: Any, is_random: bool) -> None:
        # Under mixed precision, labels and masks would be rounded along with the images.
        if "float16" in layer.compute_dtype and hasattr(layer, "transform_images"):
            layer = type(layer).from_config({**layer.get_config(), "dtype": "float32"})
        super().__init__(layer, is_random)
        self.mixes_labels = is_random and isinstance(
            layer, keras.layers.MixUp | keras.layers.CutMix
        )

    @property
    def crop_size(self) -> tuple[int, int] | None:
        layer: Any = self.function
        is_crop = isinstance(layer, keras.layers.RandomCrop | keras.layers.CenterCrop)
        return (layer.height, layer.width) if is_crop else None

    def centred(self) -> BatchStep | None:
        layer: Any = self.function
        if self.crop_size:
            layer = keras.layers.CenterCrop(*self.crop_size, data_format=layer.data_format)
        elif not isinstance(layer, keras.layers.Resizing):
            return None
        return LayerStep(layer, is_random=False)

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
            self._call_on_input(parts, images[0], source, rng)
        changed: Sample = map_with_paths(lambda path, _: parts[path], batch)
        return changed

    def _call_on_input(
        self, parts: dict[TreePath, Array], path: TreePath, source: Source, rng: np.random.Generator
    ) -> None:
        x = parts[path]
        parts[path] = self._call(x.astype(np.float32, copy=False) if x.ndim == 4 else x, rng)
        if x.ndim == 4 and parts[path].shape[1:3] != x.shape[1:3]:
            for other, leaf in parts.items():
                role = source.parts.get(other, Part()).role
                if (role is Role.MASK or isinstance(role, BoxRole)) and other[0]:
                    raise DataError(
                        f"{type(self.function).__name__} resizes the images, but cannot "
                        f"resize the masks or boxes, {leaf.shape[1:3]}. Call it in the model."
                    )

    def _transform(
        self,
        parts: dict[TreePath, Array],
        image: TreePath,
        source: Source,
        rng: np.random.Generator,
    ) -> None:
        layer: Any = self.function
        name, pixels = type(layer).__name__, parts[image]
        if pixels.ndim != 4:
            raise DataError(
                f"{name} needs images of shape (batch, height, width, channels), but "
                f"{spell_path(image)} has shape {pixels.shape}."
            )
        roles = {path: source.parts.get(path, Part()).role for path in parts}
        if any(isinstance(role, BoxRole) for role in roles.values()):
            self._transform_with_boxes(parts, image, roles, rng)
            return
        if any(isinstance(part.role, BoxRole) for part in source.parts.values()):
            self._check_lost_boxes(parts, image, rng)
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
        order = _axis_order(layer)
        data = {"images": pixels.transpose(order).astype(np.float32, copy=False)}
        if rows:
            data["labels"] = _side_by_side(rows, 1)
        seed, back = int(rng.integers(1 << 62)), np.argsort(order)

        def moved(plane: Array) -> Array:
            """One plane of the targets, moved. CutMix would give a whole mask three channels."""
            given = {**data, "segmentation_masks": plane[..., None].transpose(order)}
            results.update(self._call(given, np.random.default_rng(seed)))
            return results["segmentation_masks"].transpose(back)[..., 0]

        results: dict[str, Array] = {} if targets else self._call(data, np.random.default_rng(seed))
        if targets:
            planes = np.moveaxis(_side_by_side(targets, 3), 3, 0)
            parts.update(_apart(np.stack(list(map(moved, planes)), axis=3), targets, 3))
        for path, before in targets.items():
            part = source.parts.get(path, Part())
            fill = (part.pad_value or 0) if part.void is None else part.void
            if part.role is Role.MASK and _fills_with_constant(layer):
                is_border = moved(np.full_like(planes[0], layer.fill_value + 1)) == layer.fill_value
                parts[path][is_border] = fill
                if fill < 0 and before.dtype.kind in "bu":
                    before = before.astype(np.int32)
            parts[path] = _as_before(parts[path], before, fill, path, name)
        parts[image] = results["images"].transpose(back)
        if rows:
            parts.update(_apart(results["labels"], rows, 1))

    def _check_lost_boxes(
        self, parts: dict[TreePath, Array], image: TreePath, rng: np.random.Generator
    ) -> None:
        """Refuse a layer that moves boxes, where a function has made other targets of them."""
        if self.mixes_labels:
            return
        count, height, width, _ = parts[image].shape
        box = np.tile(np.array([1, 2, width / 2, height / 3], np.float32), (count, 1, 1))
        trial = {image: parts[image], BOXES: box, CLASSES: np.zeros((count, 1), np.int32)}
        roles: Roles = {BOXES: BoxRole.XYXY, CLASSES: Role.BOX_CLASSES}
        self._transform_with_boxes(trial, image, roles, copy.deepcopy(rng))
        if not np.allclose(trial[BOXES], box, atol=0.01):
            rows = {path: leaf[0] for path, leaf in parts.items()}
            fix = "after the layer in `batch_augment`, and as `batch_transform` of validation"
            check_not_made_of_boxes(rows, (height, width), type(self.function).__name__, fix)

    def _transform_with_boxes(
        self, parts: dict[TreePath, Array], image: TreePath, roles: Roles, rng: np.random.Generator
    ) -> None:
        """Run the layer with the boxes as corners in pixels, which all layers get right."""
        layer: Any = self.function
        own, role = next((path, kind) for path, kind in roles.items() if isinstance(kind, BoxRole))
        beside = next(path for path, kind in roles.items() if kind is Role.BOX_CLASSES)
        refusal = f"{type(layer).__name__} cannot move boxes. Use another layer."
        if self.mixes_labels:
            raise ArgumentError(refusal)
        _check_keras_moves_targets(type(layer).__name__)
        order = _axis_order(layer)
        pixels, classes = parts[image], parts[beside]
        size: Any = pixels.shape[1:3]
        is_crop = isinstance(layer, keras.layers.RandomCrop)
        if is_crop and (layer.height > size[0] or layer.width > size[1]):
            raise ArgumentError(
                f"RandomCrop misplaces boxes if its crop does not fit the images, {size}. Choose a "
                "smaller crop or a larger `image_size`."
            )
        added = 0 if classes.shape[1] else 1  # No layer takes a batch without boxes.
        one_more = ((0, 0), (0, added))
        corners = np.pad(to_corners(parts[own], role, size), (*one_more, (0, 0)))
        classes = np.pad(classes, one_more, constant_values=-1)
        data = {
            "images": pixels.transpose(order).astype(np.float32, copy=False),
            "bounding_boxes": {"boxes": corners.astype(np.float32), "labels": classes},
        }
        try:
            results = self._call(data, rng, bounding_box_format="xyxy")
        except NotImplementedError:
            raise ArgumentError(refusal) from None
        parts[image] = results["images"].transpose(np.argsort(order))
        size, found = parts[image].shape[1:3], results["bounding_boxes"]
        corners, kept = clipped(found["boxes"], extent(size))
        kept &= found["labels"] >= 0
        first = np.argsort(~kept, axis=1, kind="stable")
        boxes = np.where(kept[..., None], from_corners(corners, role, size), 0)
        parts[own] = np.take_along_axis(boxes, first[..., None], 1)
        classes = np.where(kept, found["labels"], -1).astype(classes.dtype)
        parts[beside] = np.take_along_axis(classes, first, 1)

    def _check(
        self, pixels: Array, targets: dict[TreePath, Array], rows: dict[TreePath, Array]
    ) -> None:
        name = type(self.function).__name__
        if targets:
            _check_keras_moves_targets(name)
        if targets and isinstance(self.function, keras.layers.MixUp):
            raise ArgumentError("MixUp cannot blend masks or target images. Use CutMix.")
        for path, leaf in targets.items():
            if leaf.shape[1:3] != pixels.shape[1:3]:
                raise DataError(
                    f"{name} needs {spell_path(path)} in the size of the images, "
                    f"{pixels.shape[1:3]}. Found {leaf.shape[1:3]}."
                )
        for path, leaf in rows.items():
            is_hot = path[0] == 1 and leaf.ndim == 2 and np.isin(leaf, (0, 1)).all()
            if not (leaf.dtype.kind == "f" or is_hot) or leaf.ndim > 2:
                raise DataError(
                    f"{name} mixes samples, so {spell_path(path)} must be classes or rows of "
                    f"floats. Found {leaf.dtype} {leaf.shape}. Convert it in `batch_transform`."
                )

    def _call(self, data: Any, rng: np.random.Generator, **settings: Any) -> Any:
        """Call the layer with seeds from `rng`, and with `settings` as attributes of it.

        Both hold for this call only, also in the layers within it.
        """
        layer: Any = self.function
        within = [one for one in (layer, *vars(layer).values()) if isinstance(one, keras.Layer)]
        seeds = [state for state in layer.variables if state.name == "seed_generator_state"]
        with _seeding:
            before = list(map(keras.ops.convert_to_numpy, seeds))
            kept = [
                (owner, name, getattr(owner, name))
                for owner in within
                for name in settings
                if hasattr(owner, name)
            ]
            try:
                for owner, name, _ in kept:
                    setattr(owner, name, settings[name])
                for seed, value in zip(seeds, before, strict=True):
                    seed.assign(np.array([rng.integers(1 << 30), 0], value.dtype))
                tensors = keras.tree.map_structure(_as_tensor, data)
                return keras.tree.map_structure(_as_array, layer(tensors, training=self.is_random))
            finally:
                for seed, value in zip(seeds, before, strict=True):  # A model may have it too.
                    seed.assign(value)
                for owner, name, setting in kept:
                    setattr(owner, name, setting)


def _axis_order(layer: Any) -> tuple[int, ...]:
    """The transposition from channels last to the layer's data format."""
    return (0, 3, 1, 2) if layer.data_format == "channels_first" else (0, 1, 2, 3)


def _fills_with_constant(layer: Any) -> bool:
    if isinstance(layer, keras.layers.RandomPerspective):  # It has no other mode.
        return True
    return getattr(layer, "fill_mode", None) == "constant"


@functools.cache
def _check_keras_moves_targets(layer: str) -> None:
    """Refuse a Keras that changes a draw as it uses it, as 3.12 does on PyTorch."""
    shift = np.array([[1, 0, 2, 0, 1, 3, 0, 0]], np.float32)
    used = _as_tensor(shift.copy())
    keras.ops.image.affine_transform(np.zeros((1, 4, 4, 4), np.float32), used)
    if not np.array_equal(_as_array(used), shift):
        raise ArgumentError(
            f"On this backend, the layers of Keras {keras.__version__} misplace masks and boxes, "
            f"so {layer} is refused. Upgrade Keras, or use `ks.augment`."
        )


def _as_tensor(array: Array) -> Any:
    if array.dtype.hasobject:  # Only TensorFlow has tensors of text, and such layers run on it.
        import tensorflow as tf

        return tf.constant(array, tf.string)
    is_wide = array.dtype.kind == "u" and array.itemsize > 1  # PyTorch has no sums for these.
    return keras.ops.convert_to_tensor(np.ascontiguousarray(array, np.float32 if is_wide else None))


def _as_array(tensor: Any) -> Array:
    array: Array = keras.ops.convert_to_numpy(tensor)
    return array.astype(np.float32) if "float16" in array.dtype.name else array


def _is_picture(part: Part, leaf: Array, images: Array) -> bool:
    if part.role is Role.UNKNOWN:
        return leaf.ndim in (3, 4) and leaf.shape[1:3] == images.shape[1:3]
    return part.role in (Role.IMAGE, Role.MASK) and leaf.ndim in (3, 4)


def _side_by_side(parts: dict[TreePath, Array], axis: int) -> Array:
    widened = [leaf if leaf.ndim > axis else leaf[..., None] for leaf in parts.values()]
    return np.concatenate(widened, axis=axis, dtype=np.float32, casting="unsafe")


def _apart(joined: Array, parts: dict[TreePath, Array], axis: int) -> dict[TreePath, Array]:
    widths = [leaf.shape[axis] if leaf.ndim > axis else 1 for leaf in parts.values()]
    pieces = zip(parts.items(), np.split(joined, np.cumsum(widths)[:-1], axis), strict=True)
    return {path: piece if leaf.ndim > axis else piece[..., 0] for (path, leaf), piece in pieces}


def _as_before(moved: Array, before: Array, fill: int, path: TreePath, layer: str) -> Array:
    """A moved mask in its earlier dtype. The layer may have filled it, but made no new numbers."""
    if before.dtype.kind == "f":
        return moved.astype(before.dtype)
    with np.errstate(invalid="ignore"):
        numbers = moved.astype(before.dtype)
    if (numbers != moved).any() or set(np.setdiff1d(numbers, before).tolist()) - {0, fill}:
        raise DataError(
            f"{layer} changed the numbers in {spell_path(path)}, and not only their places. "
            "Use another layer with masks."
        )
    return numbers
