"""Predicted boxes, keypoints and maps in the pixels of their files, and boxes for pycocotools."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_stream._util.checks import check_choice, some_of
from keras_stream._util.trees import Array, Tree
from keras_stream.bridge.keras_hook import is_hub_task
from keras_stream.bridge.outputs import Output
from keras_stream.errors import ArgumentError, DataError, Fix, warn
from keras_stream.loader.parent.loader import Loader
from keras_stream.media.boxes import Size, clipped, extent, from_corners
from keras_stream.media.keypoints import mirrored, mirrors
from keras_stream.parts import BoxRole
from keras_stream.sequences.box_frames import Frame, Reading
from keras_stream.sources.boxes.opener import BoxRecipe
from keras_stream.sources.boxes.source import BOXES, CLASSES, Detection
from keras_stream.sources.images.originals import corners_in_file, keypoints_in_file, map_in_file

# What KerasHub's detectors and others call each part of their result.
_NAMES = {"boxes": ("boxes",), "labels": ("labels", "classes"), "scores": ("confidence", "scores")}
_COUNT = "num_detections"


class BoxResults:
    """What one call of `predict` knows for mapping back. It reads no file until it is asked."""

    def __init__(self, model: Any, view: Loader, recipe: Any, rows: Array, stand_in: Tree) -> None:
        self._rows, self._source, self._recoding = rows, view.source, view.mode.recoding
        self._recipe = recipe if isinstance(recipe, BoxRecipe) else None
        task = model if is_hub_task(model) else None
        converter = getattr(getattr(task, "preprocessor", None), "image_converter", None)
        self._reading = Reading(
            view.pipeline,
            view.mode.random,
            view.options.batch_steps(),
            getattr(converter, "image_size", None),
            stand_in,
        )
        self._model_format = getattr(model, "bounding_box_format", None)

    @functools.cached_property
    def _frames(self) -> list[Frame]:
        return self._reading.frames(self._rows)

    def _role(self, name: str | None) -> BoxRole:
        if name is None:
            name = self._model_format
        if name is None and BOXES in self._source.parts:
            name = self._source.parts[BOXES].role.value
        if name is None and self._recipe:
            name = self._recipe.chosen.bounding_box_format
        if name is None:
            raise ArgumentError(
                "Neither the model nor the sequence says what the four numbers of a box are.",
                Fix("bounding_box_format", '"xyxy"', "or another of Keras's formats"),
            )
        check_choice("bounding_box_format", name, [role.value for role in BoxRole])
        return BoxRole(name)

    def _by_image(self, name: str, given: Any, dtype: Any = np.float64) -> list[Array]:
        if isinstance(given, Mapping):
            key = next((key for key in _NAMES.get(name, (name,)) if key in given), None)
            if key is None:
                raise ArgumentError(f"The dict has {some_of(given)}, but no {name!r}.")
            given = given[key]
        given = _as_numpy(given)
        count = len(list(given)) if np.iterable(given) else None
        if count != len(self._rows):
            raise ArgumentError(
                f"`{name}` needs a row for each of the {len(self._rows):,} `keys`. Received: "
                f"{given if count is None else f'{count:,} rows'}."
            )
        return [np.asarray(_as_numpy(row), dtype) for row in given]

    def _corners(self, frame: Frame, boxes: Array, role: BoxRole) -> tuple[Array, Array]:
        """One image's boxes in its file, and whether each is padding."""
        corners, is_padding = corners_in_file(boxes, role, frame.matrix, frame.size)
        return _in_file(frame, corners), is_padding

    def _mapped(
        self, name: str, given: Any, of_image: Callable[[Frame, Array], Array], dtype: Any
    ) -> Any:
        """What `of_image` makes of each image's values, as a list or an array like `given`."""
        mapped = list(map(of_image, self._frames, self._by_image(name, given, dtype)))
        is_list = isinstance(given, list | tuple) or len({own.shape for own in mapped}) > 1
        return mapped if is_list else np.stack(mapped)

    def boxes(self, boxes: Any, box_format: str | None, keeps_shares: bool = False) -> Any:
        """Boxes, or a detector's dict with its boxes and keypoints, in the pixels of the files."""
        if isinstance(boxes, Mapping):
            if "boxes" not in boxes:
                raise ArgumentError(f"The dict has {some_of(boxes)}, but no 'boxes'.")
            mapped = {**boxes, "boxes": self.boxes(boxes["boxes"], box_format)}
            if "keypoints" in boxes:
                mapped["keypoints"] = self.keypoints(boxes["keypoints"])
            return mapped
        role = self._role(box_format)
        wanted = role if keeps_shares else BoxRole(role.value.removeprefix("rel_"))

        def of_image(frame: Frame, own: Array) -> Array:
            corners, is_padding = self._corners(frame, own, role)
            rows = from_corners(corners, wanted, _file_size(frame))
            rows[is_padding] = own.reshape(-1, 4)[is_padding]
            return rows.reshape(own.shape)

        return self._mapped("boxes", boxes, of_image, np.float64)

    def keypoints(self, keypoints: Any) -> Any:
        def of_image(frame: Frame, own: Array) -> Array:
            points, source = keypoints_in_file(own, frame.matrix), frame.source
            if isinstance(source, Detection) and source.wanted.keypoints and mirrors(frame.matrix):
                return mirrored(points, source.flip_idx, "An EXIF orientation or a step")
            return points

        return self._mapped("keypoints", keypoints, of_image, np.float32)

    def maps(self, maps: Any) -> list[Array]:
        def of_image(frame: Frame, own: Array) -> Array:
            is_first = frame.source.reader.options.data_format == "channels_first"
            return map_in_file(own, frame.matrix, frame.size, frame.placement.drawn, is_first)

        return list(map(of_image, self._frames, self._by_image("maps", maps, None)))

    def output(self, output: Output, values: Any, box_format: str | None) -> Any:
        """One output in the pixels of the files, if its target says that it is about places."""
        if output.is_mask:
            return self.maps(values)
        return self._coordinates(output, values, box_format, keeps_shares=False)

    def as_in_table(self, outputs: Sequence[Output], values: Sequence[Any]) -> list[Any]:
        """The outputs, with declared coordinates as the data has them."""
        if not self._reading.may_move:
            return list(values)
        try:
            pairs = zip(outputs, values, strict=True)
            return [self._coordinates(*pair, None, keeps_shares=True) for pair in pairs]
        except ArgumentError as error:
            raise error.within("The file needs coordinates in the pixels of the data. ") from None

    def _coordinates(
        self, output: Output, values: Any, box_format: str | None, keeps_shares: bool
    ) -> Any:
        if (role := output.coordinates) is None:
            return values
        name = "boxes" if isinstance(role, BoxRole) else "keypoints"
        if not all(frame.keeps_coordinates for frame in self._frames):
            raise ArgumentError(
                f"A function of yours changes the {name}, so the model's outputs may not be in "
                f"its pixels. Undo that in `values`, and pass them as `to_original({name}=...)`."
            )
        if isinstance(role, BoxRole):
            return self.boxes(values, box_format or role.value, keeps_shares)
        return self.keypoints(values)

    def to_coco(
        self, boxes: Any, labels: Any, scores: Any, box_format: str | None
    ) -> list[dict[str, Any]]:
        if not isinstance(boxes, Mapping) and (labels is None or scores is None):
            raise ArgumentError(
                "`to_coco` needs `boxes`, `labels` and `scores`, or one dict with all three."
            )
        given = {"boxes": boxes, "labels": labels, "scores": scores}
        columns = [self._by_image(name, boxes if it is None else it) for name, it in given.items()]
        has_counts = isinstance(boxes, Mapping) and _COUNT in boxes
        counts = self._by_image(_COUNT, boxes) if has_counts else [np.inf] * len(self._rows)
        role, results = self._role(box_format), []
        images = zip(self._frames, self._image_ids(), counts, *columns, strict=True)
        for frame, image_id, count, own, classes, confidences in images:
            corners, is_padding = self._corners(frame, own, role)
            classes, confidences = classes.ravel(), confidences.ravel()
            if not len(corners) == len(classes) == len(confidences):
                raise ArgumentError(
                    f"Each box needs one label and one score, but an image has {len(corners)} "
                    f"boxes, {len(classes)} labels and {len(confidences)} scores."
                )
            is_real = ~is_padding & (classes != -1) & (np.arange(len(classes)) < count)
            if not np.isfinite(np.c_[corners, confidences][is_real]).all():
                key = frame.source.key(frame.index)
                raise DataError(f"The boxes or scores for {key!r} are not all finite numbers.")
            found = _as_xywh(corners[is_real]), classes[is_real], confidences[is_real].tolist()
            results += [
                {"image_id": image_id, "category_id": category, "bbox": box, "score": score}
                for box, label, score in zip(*found, strict=True)
                if (category := self._category(label)) is not None
            ]
        if cut := sum(map(self._hides_objects, self._frames)):
            warn(
                f"The model saw only a crop of {cut:,} of the {len(self._frames):,} images, and "
                "cannot have found what lies outside it. To score whole images, predict on a view "
                "with `augment=None`, an `image_size` and `pad_to_aspect_ratio=True`."
            )
        return results

    def _hides_objects(self, frame: Frame) -> bool:
        """True if a crop cuts a true box or, where there are no annotations, the image."""
        source = frame.source
        if isinstance(source, Detection):
            wanted = _in_file(frame, source.as_drawn(frame.index, frame.placement))
        else:
            wanted = np.array([[0, 0, *_file_size(frame)[::-1]]])
        (seen,), _ = self._corners(frame, np.array([0, 0, *frame.size[::-1]]), BoxRole.XYXY)
        return bool((wanted[:, :2] < seen[:2] - 1).any() or (wanted[:, 2:] > seen[2:] + 1).any())

    def coco_truth(self) -> dict[str, Any]:
        images: list[dict[str, Any]] = []
        objects: list[dict[str, Any]] = []
        for frame, image_id in zip(self._frames, self._image_ids(), strict=True):
            source, index = frame.source, frame.index
            if not isinstance(source, Detection):
                raise ArgumentError(f"{source.key(index)!r} was read without annotations.")
            height, width = _file_size(frame)
            name = source.key(index)
            images.append({"id": image_id, "file_name": name, "height": height, "width": width})
            boxes = _as_xywh(_in_file(frame, source.as_drawn(index, frame.placement)))
            classes = source.annotations.classes[source.annotations.span(index)]
            for box, number in zip(boxes, classes, strict=True):
                category = self._category_ids[source.class_names[number]]
                ids = {"id": len(objects) + 1, "image_id": image_id, "category_id": category}
                objects.append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        categories = [{"id": number, "name": name} for name, number in self._category_ids.items()]
        return {"info": {}, "images": images, "annotations": objects, "categories": categories}

    def _image_ids(self) -> list[Any]:
        """Those of the COCO files, or else the number of each sample."""
        ids = []
        for source, index, *_ in self._frames:
            if not isinstance(source, Detection) or source.annotations.image_ids is None:
                return list(self._rows.tolist())
            ids.append(source.annotations.image_ids[index])
        if twice := [number for number, count in Counter(ids).items() if count > 1]:
            raise ArgumentError(
                f"Several of the joined images have the ids {some_of(twice)}, so COCO could not "
                "tell them apart. Predict each set by itself."
            )
        return ids

    @functools.cached_property
    def _category_ids(self) -> dict[str, Any]:
        """For each class in order, its id in the COCO files, or else its number."""
        sources = [own.source for own in self._reading.pipeline.all() if not own.sides]
        tables = [it.annotations.category_ids for it in sources if isinstance(it, Detection)]
        names = self._source.class_names if tables else []
        if self._recipe and not tables:
            names, tables = self._recipe.chosen.class_names, [self._recipe.category_ids]
        if not all(tables):
            return {name: number for number, name in enumerate(names)}
        pairs = {(name, it[name]) for it in tables if it for name in names if name in it}
        ids = dict(pairs)
        if not len(pairs) == len(ids) == len(set(ids.values())):
            raise ArgumentError(
                "The joined COCO files give their categories different ids. Predict each set by "
                "itself."
            )
        return {name: ids[name] for name in names if name in ids}

    @functools.cached_property
    def _by_label(self) -> list[Any]:
        """The category of each of the model's classes. One that the data lacks has `None`."""
        names = self._source.class_names if CLASSES in self._source.parts else None
        ids = [self._category_ids.get(name) for name in names or self._category_ids]
        if self._recoding is None or CLASSES not in self._recoding.labels.tables:
            return ids
        table, count = self._recoding.labels.tables[CLASSES]
        trained = dict(zip(table.tolist(), ids, strict=True))
        return [trained.get(label) for label in range(count)]

    def _category(self, label: float) -> Any:
        count = len(self._by_label)
        if not (label >= 0 and label % 1 == 0 and label < (count or np.inf)):
            raise ArgumentError(
                f"`labels` must be the numbers of the {count or 'known'} classes, from 0, "
                f"or -1 for padding. Found {label:g}."
            )
        return self._by_label[int(label)] if count else int(label)


def _as_numpy(values: Any) -> Any:
    is_tensor = not isinstance(values, np.ndarray) and keras.ops.is_tensor(values)
    return keras.ops.convert_to_numpy(values) if is_tensor else values


def _file_size(frame: Frame) -> Size:
    """The size that the annotations count in. Label Studio scales polygons to a declared one."""
    source, index, placement = frame[:3]
    if isinstance(source, Detection) and placement.is_stretched:
        found = source.annotations
        if found.are_stretched is not None and found.are_stretched[found.span(index)].any():
            height, width = found.sizes[index].tolist()
            return height, width
    return placement.drawn


def _in_file(frame: Frame, corners: Array) -> Array:
    edges = extent(_file_size(frame))
    return clipped(corners * (edges / extent(frame.placement.drawn)), edges)[0]


def _as_xywh(corners: Array) -> list[list[float]]:
    boxes: list[list[float]] = (
        np.c_[corners[:, :2], corners[:, 2:] - corners[:, :2]].round(3).tolist()
    )
    return boxes
