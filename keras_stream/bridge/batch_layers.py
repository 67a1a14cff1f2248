"""Keras layers as `batch_transform` or `batch_augment`. They run in the training process.

A layer gets only the images to change. What it has done to them is found by trial, and all other
parts are then mixed or moved alike. So it does not matter what the layer is called.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.augment._batch_parts import BatchParts, mixable, sort_parts
from keras_stream.augment._belonging import check_no_volumes
from keras_stream.bridge import layer_shares
from keras_stream.bridge.layer_targets import Boxes, moved_keypoints, moved_picture
from keras_stream.bridge.layer_tracing import Tracer
from keras_stream.bridge.seeded_layer import SeededLayer
from keras_stream.bridge.slow_layers import LayerClock
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.worker.batch_steps import Arrays, BatchStep
from keras_stream.loader.worker.steps import check_not_made_of_boxes
from keras_stream.loader.worker.voids import declared_void, void_of
from keras_stream.media.image.pixel_map import PixelMap
from keras_stream.parts import BoxRole, Part, Role
from keras_stream.source import Sample, Source

Parts = Mapping[TreePath, Part]


class LayerStep(BatchStep):
    """A Keras layer as a step."""

    runs_in_parent = True

    def __init__(self, layer: Any, is_random: bool, clock: LayerClock | None = None) -> None:
        # Under mixed precision, labels and masks would be rounded along with the images.
        if "float16" in layer.compute_dtype and hasattr(layer, "transform_images"):
            layer = type(layer).from_config({**layer.get_config(), "dtype": "float32"})
        super().__init__(layer, is_random)
        self._layer, self._clock = SeededLayer(layer, training=is_random), clock
        # Whether labels become one-hot rows must be known before any batch is.
        self._mixes = layer_shares.mixes_made_up_images(self._layer) if is_random else False
        self.mixes_labels = bool(self._mixes)
        self._gives_shares: bool | None = None
        self._takes_boxes: bool | None = None
        self._gives_images: bool | None = None
        self._tracer: Tracer | None = None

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
        arrays = dict(leaves_with_paths(batch))
        with self._clock.timing(self.function) if self._clock else contextlib.nullcontext():
            arrays |= self._changed(arrays, source.parts, int(rng.integers(1 << 62)))
        changed: Sample = map_with_paths(lambda path, _: arrays[path], batch)
        return changed

    def _changed(self, arrays: Arrays, parts: Parts, seed: int) -> Arrays:
        path = self._input_of(arrays, parts)
        x = arrays[path]
        is_declared = any(parts.get(other, Part()).is_declared for other in arrays)
        is_image = x.ndim == 4 or (
            x.ndim in (3, 5) and (is_declared or parts.get(path, Part()).role is Role.IMAGE)
        )
        if x.ndim == 4:
            x = x.astype(np.float32, copy=False)
        if self._mixes is None:
            self._mixes = x.dtype.kind == "f" and layer_shares.mixes(self._layer, x.shape[1:])
        if not (is_image or self._mixes):
            return {path: self._layer(x, seed)}
        found = sort_parts(
            arrays, parts, self.name, path if is_image else None, self.follows_mixing
        )
        for kind in (found.images, found.others):
            kind.pop(path, None)
        if is_image and not self._mixes and not found.points:
            self._suspect_lost_boxes(found, arrays, parts, x)
        return self._run(path, x, found, arrays, parts, seed)

    def _input_of(self, arrays: Arrays, parts: Parts) -> TreePath:
        inputs = [path for path in arrays if not path[0]]
        pictures = [path for path in inputs if arrays[path].ndim == 4] or inputs
        images = [path for path in pictures if parts.get(path, Part()).role is not Role.MASK]
        chosen = images or pictures
        if len(chosen) != 1:
            raise ArgumentError(
                f"{self.name} needs one input, but x has {len(chosen)}. Call the layer in the "
                "model, or use a function."
            )
        if self._layer.is_for_images:
            check_no_volumes({path: part.role for path, part in parts.items()}, self.name)
        if self._layer.is_for_images and arrays[chosen[0]].ndim != 4:
            raise DataError(
                f"{self.name} needs images of shape (batch, height, width, channels), but "
                f"{spell_path(chosen[0])} has shape {arrays[chosen[0]].shape}."
            )
        return chosen[0]

    def _suspect_lost_boxes(
        self, found: BatchParts, arrays: Arrays, parts: Parts, x: Array
    ) -> None:
        """Note the error for targets that a function has made of boxes, in case pixels move."""
        if any(isinstance(part.role, BoxRole) for part in parts.values()):
            declared = (path for path in arrays if parts.get(path, Part()).is_declared)
            rows = {path: arrays[path][0] for path in arrays.keys() - set(declared)}
            fix = "after the layer in `batch_augment`, and as `batch_transform` of validation"
            try:
                check_not_made_of_boxes(rows, x.shape[1:3], self.name, fix)
            except ArgumentError as error:
                found.refusal = error

    def _run(
        self, path: TreePath, x: Array, found: BatchParts, arrays: Arrays, parts: Parts, seed: int
    ) -> Arrays:
        if self._mixes and found.refusal:
            raise found.refusal
        size = x.shape[-3:-1] if x.ndim > 3 else x.shape[1:]
        boxes = [
            Boxes(own, arrays, parts, (size[0], size[1]))
            for own in found.points
            if isinstance(parts.get(own, Part()).role, BoxRole)
        ]
        rows = self._rows_to_mix(found, parts, boxes)
        targets: dict[str, Any] = {}
        if rows and self._gives_right_shares(x):
            targets["labels"] = np.eye(len(x), dtype=np.float32)
        if len(boxes) == 1 and self._accepts(boxes[0], x):
            targets["bounding_boxes"] = boxes[0].for_layer()
        changed: Arrays = {}
        if (found.images or found.masks or found.points or found.refusal) and self._traces(x):
            assert self._tracer is not None
            results, where = self._tracer.run(x, seed, **targets)
            changed = self._moved(found, parts, where)
            for own in boxes:
                changed |= own.moved(
                    where, results.get("bounding_boxes"), arrays | changed, self.name
                )
        else:
            results = self._layer.with_targets(x, seed, **targets)
        if rows:
            shares = results.get("labels")
            if shares is None:
                shares = layer_shares.read_shares(self._layer, x.shape, seed)
            changed |= {own: _mixed(shares, leaf) for own, leaf in rows.items()}
        return changed | {path: results["images"]}

    def _rows_to_mix(self, found: BatchParts, parts: Parts, boxes: list[Boxes]) -> Arrays:
        if not self._mixes:
            return {}
        for path in found.points:
            if (role := parts.get(path, Part()).role) in (Role.KEYPOINTS, Role.INSTANCES):
                raise ArgumentError(
                    f"{self.name} mixes samples, but cannot mix the {role.value} in "
                    f"{spell_path(path)}. Leave the layer out."
                )
        return {
            path: mixable(path, leaf, parts.get(path, Part()), self.name)
            for path, leaf in found.others.items()
            if all(path != own.classes_path for own in boxes)
        }

    def _gives_right_shares(self, x: Array) -> bool:
        if self._gives_shares is None:
            self._gives_shares = layer_shares.mixes_labels_rightly(self._layer, x.shape[1:])
        return self._gives_shares

    def _accepts(self, boxes: Boxes, x: Array) -> bool:
        if self._takes_boxes is None:
            self._takes_boxes = False
            few = layer_shares.TRIAL_SIZE
            with contextlib.suppress(Exception):  # Many layers take no boxes.
                given = {name: array[:few] for name, array in boxes.for_layer().items()}
                results = self._layer.with_targets(x[:few], 0, bounding_boxes=given)
                self._takes_boxes = not self._mixes and "boxes" in results["bounding_boxes"]
        return self._takes_boxes

    def _traces(self, x: Array) -> bool:
        """False for a layer whose result is no image, such as features. Its targets stay."""
        if self._tracer is None and self._gives_images is not False:
            result = self._layer(x[: layer_shares.TRIAL_SIZE], 0)
            self._gives_images = getattr(result, "ndim", 0) == x.ndim
            if self._gives_images:
                self._tracer = Tracer(self._layer, x.shape[1:], result.shape[1:], bool(self._mixes))
        return self._tracer is not None

    def _moved(self, found: BatchParts, parts: Parts, where: PixelMap) -> Arrays:
        """The pictures and keypoints, moved. What a trial has shown is refused in every batch."""
        assert self._tracer is not None
        if where.is_identity and not self._tracer.moves:
            return {}
        if found.refusal:
            raise found.refusal
        if found.points and (self._tracer.mirrors or where.has_mirror_images()):
            raise ArgumentError(
                f"{self.name} fills borders with mirror images, and the objects in those would "
                'have no box or keypoints. Pass it `fill_mode="constant"`, or use the steps of '
                "`ks.augment`, such as `RandomAffine` and `RandAugment`."
            )
        moved, fills = {}, self._tracer.fills or not where.is_shown.all()
        for path, leaf in (found.images | found.masks).items():
            # Scores look for a void in a user's own mask only where a step draws at random.
            void = (
                void_of(path, leaf.dtype, parts) if self.is_random else declared_void(path, parts)
            )
            void = void if fills and path in found.masks else None
            moved[path] = moved_picture(path, leaf, void, where, self.name)
        for path, leaf in found.points.items():
            part = parts.get(path, Part())
            if part.role is Role.KEYPOINTS:
                moved[path] = moved_keypoints(leaf, where, part.flip_idx, self.name)
            elif part.role is Role.INSTANCES:
                planes = moved_picture(path, np.moveaxis(leaf, 1, -1), None, where, self.name)
                moved[path] = np.ascontiguousarray(np.moveaxis(planes, -1, 1))
        return moved


def _mixed(shares: Array, rows: Array) -> Array:
    """The rows, mixed. One that is not finite must spoil only those that have a share of it."""
    mixed = np.zeros_like(rows)
    for result, sample in zip(*np.nonzero(shares), strict=True):
        mixed[result] += shares[result, sample] * rows[sample]
    return mixed
