"""Takes masks, target images, boxes and keypoints to where a Keras layer has taken the pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.worker.batch_steps import Arrays
from keras_stream.loader.worker.voids import with_room_for
from keras_stream.media.boxes import clipped, extent, from_corners, to_corners
from keras_stream.media.image.pixel_map import PixelMap
from keras_stream.media.keypoints import as_points, is_mirrored, mirrored, placed, triangle_in
from keras_stream.parts import BoxRole, Part, Role

_NEAR = 1.0
"""The distance in pixels up to which the layer's own box counts as the one that the map gives."""


def moved_picture(
    path: TreePath, leaf: Array, void: int | None, found: PixelMap, layer: str
) -> Array:
    """A batch of masks or images, moved. A border gets the `void`, if there is one, or else 0."""
    size = leaf.shape[2:4] if leaf.ndim == 5 else leaf.shape[1:3]
    if size != found.source:
        raise DataError(
            f"{layer} needs {spell_path(path)} in the size of the images, {found.source}. "
            f"Found {size}."
        )
    return found.take(leaf, 0) if void is None else found.take(with_room_for(void, leaf), void)


def moved_keypoints(
    keypoints: Array, found: PixelMap, flip_idx: tuple[int, ...] | None, layer: str
) -> Array:
    def one(number: int, own: Array) -> Array:
        points = as_points(own)[..., :2]
        places = found.points(number, points.reshape(-1, 2).astype(np.float64))
        moved = placed(own, places.reshape(points.shape), found.size)
        if flip_idx is None or not moved[..., 2:].any():
            return moved
        triangle = found.points(number, triangle_in(found.source))
        return mirrored(moved, flip_idx, layer) if is_mirrored(triangle, layer) else moved

    return np.stack([one(number, own) for number, own in enumerate(keypoints)])


class Boxes:
    """The boxes of a batch as corners in pixels, with the classes that lie beside them."""

    def __init__(
        self, path: TreePath, arrays: Arrays, parts: Mapping[TreePath, Part], size: tuple[int, int]
    ) -> None:
        role = parts.get(path, Part()).role
        assert isinstance(role, BoxRole)
        self._path, self._role, self._shape = path, role, arrays[path].shape
        self._corners = to_corners(arrays[path].reshape(self._shape[0], -1, 4), role, size)
        beside = (own for own in arrays if parts.get(own, Part()).role is Role.BOX_CLASSES)
        self.classes_path = next((own for own in beside if own[:-1] == path[:-1]), None)
        self._classes: Array = np.zeros(self._corners.shape[:2], np.int32)
        if self.classes_path is not None:
            self._classes = arrays[self.classes_path]
        self._fills = {
            own: parts.get(own, Part()).fill((), own, leaf.dtype)
            for own, leaf in arrays.items()
            if (own[0] == 2 or own[:-1] == path[:-1] != ())
            and leaf.shape[:2] == self._shape[:-1]
            and (leaf.shape[1:3] != size or parts.get(own, Part()).role is Role.INSTANCES)
            and parts.get(own, Part()).role is not Role.CLASS
            and not isinstance(parts.get(own, Part()).role, BoxRole)
        }
        """What pads each part that has a row for each box."""
        self._may_reorder = list(self._fills) == [self.classes_path]

    def for_layer(self) -> dict[str, Array]:
        """The boxes as Keras's layers take them. None takes a batch without any."""
        one_more = ((0, 0), (0, 0 if self._classes.shape[1] else 1))
        return {
            "boxes": np.pad(self._corners, (*one_more, (0, 0))).astype(np.float32),
            "labels": np.pad(self._classes, one_more, constant_values=-1),
        }

    def moved(self, found: PixelMap, of_layer: Any, arrays: Arrays, layer: str) -> Arrays:
        """The boxes and classes that the results show. `of_layer` has the layer's own, if any."""
        if found.is_identity and of_layer is not None and self._may_reorder:
            corners, classes = of_layer["boxes"], of_layer["labels"]  # It may work on boxes alone.
        else:
            corners, classes = self._by_map(found, layer)
            # A map of whole pixels is rounded, so a right box of the layer's is more exact.
            if of_layer is not None and of_layer["boxes"].shape == corners.shape:
                own = clipped(of_layer["boxes"], extent(found.size))[0]
                is_near = (np.abs(own - corners) <= _NEAR).all(axis=-1, keepdims=True)
                corners = np.where(is_near, own, corners)
        corners, kept = clipped(corners, extent(found.size))
        kept &= classes >= 0
        boxes = np.where(kept[..., None], from_corners(corners, self._role, found.size), 0)
        if self.classes_path is None or not self._may_reorder:
            is_gone = ~kept & (self._corners[..., 2:] > self._corners[..., :2]).all(axis=-1)
            changed = {path: arrays[path].copy() for path in self._fills}
            for path, rows in changed.items():
                rows[is_gone] = self._fills[path]
            changed[self._path] = boxes.reshape(self._shape)
            if found.is_identity and of_layer is not None and len(self._shape) == 3:
                most = of_layer["labels"].shape[1]  # The layer may keep only the first boxes.
                return {path: rows[:, :most] for path, rows in changed.items()}
            return changed
        first = np.argsort(~kept, axis=1, kind="stable")
        classes = np.where(kept, classes, -1).astype(self._classes.dtype)
        return {
            self._path: np.take_along_axis(boxes, first[..., None], 1),
            self.classes_path: np.take_along_axis(classes, first, 1),
        }

    def _by_map(self, found: PixelMap, layer: str) -> tuple[Array, Array]:
        """A box keeps its place in its row. Those that a result has gained come in free places."""
        count, places = self._classes.shape
        rows: list[dict[int, tuple[Array, int]]] = [{} for _ in range(count)]
        for number, row in enumerate(rows):
            shown = sorted(found.boxes(number, self._corners), key=lambda box: box[0] != number)
            gained = []
            for sample, place, corners in shown:
                box = corners, self._classes[sample, place]
                if sample == number and place not in row:
                    row[place] = box
                else:
                    gained.append(box)
            if gained and not self._may_reorder:
                raise ArgumentError(
                    f"{layer} gives an image more boxes, which {spell_path(self._path)} has no "
                    "room for. Use a `DetectionSequence`, or leave the layer out."
                )
            free = (place for place in range(places + len(gained)) if place not in row)
            row.update(list(zip(free, gained, strict=False)))
        width = max(places, *(max(row, default=-1) + 1 for row in rows))
        moved, classes = np.zeros((count, width, 4)), np.full((count, width), -1)
        for number, row in enumerate(rows):
            for place, box in row.items():
                moved[number, place], classes[number, place] = box
        return moved, classes
