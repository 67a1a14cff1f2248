"""A sample as the arguments of an albumentations pipeline, and its result as a sample."""

from typing import Any

import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.augment._belonging import declared_part, main_image, role_of
from keras_stream.augment._moving import drop_boxes
from keras_stream.errors import ArgumentError
from keras_stream.loader.worker.steps import LOST_BOXES, Roles, check_not_made_of_boxes
from keras_stream.media import boxes, keypoints
from keras_stream.parts import BoxRole, Role
from keras_stream.source import Sample

_STEP = "albumentations"
_TRIANGLE: TreePath = ("triangle",)
# OpenCV takes neither of these.
_STAND_INS: dict[Any, Any] = {np.bool_: np.uint8, np.int64: np.int32}


class Targets:
    """The parts of one sample that belong to its image.

    All boxes go in one array, and so do all keypoints, each with its number as a last column.
    """

    def __init__(self, sample: Sample, roles: Roles, moves: bool) -> None:
        """Unless the pipeline `moves` pixels, it gets only the images."""
        image = main_image(sample, roles, _STEP)
        self._sample, self._size = sample, image.shape[:2]
        self._parts = parts = dict(leaves_with_paths(sample))
        if moves and LOST_BOXES in roles:
            check_not_made_of_boxes(parts, self._size, _STEP, "afterwards")
        self._roles: Roles = {}
        for path, leaf in parts.items():
            may_be_image = np.shape(leaf)[:2] == self._size or (not path[0] and np.ndim(leaf) == 3)
            if moves or may_be_image or roles.get(path) is Role.IMAGE:
                self._roles[path] = role_of(path, leaf, image, roles, _STEP)
        self.arguments: dict[str, Array] = {}
        self.kinds: dict[str, str] = {}
        """What each argument is, by the library's names."""
        self._planes: dict[TreePath, list[str]] = {}
        self._corners: dict[TreePath, Array] = {}
        self._points: dict[TreePath, Array] = {}
        for path, role in self._roles.items():
            if role is Role.IMAGE or (moves and role is Role.MASK):
                self._add_picture(path, role.value)
            elif moves and role is Role.INSTANCES:
                self._add_picture(path, Role.MASK.value)
            elif moves and isinstance(role, BoxRole):
                self._corners[path] = boxes.to_corners(
                    np.reshape(parts[path], (-1, 4)), role, self._size
                )
            elif moves and role is Role.KEYPOINTS:
                self._points[path] = keypoints.as_points(parts[path])
        if "image" not in self.arguments:
            raise ArgumentError("albumentations needs an image, but `x` holds only masks.")
        if self._corners:
            corners = np.concatenate(list(self._corners.values()))
            self._add_rows("bboxes", *boxes.clipped(corners, boxes.extent(self._size)))
        if any(declared_part(path).flip_idx is not None for path in self._points):
            self._points[_TRIANGLE] = keypoints.triangle_in(self._size)
        if self._points:
            each = [points.reshape(-1, points.shape[-1]) for points in self._points.values()]
            places = np.concatenate([points[:, :2] for points in each])
            self._add_rows("keypoints", places, np.concatenate(list(map(_are_marked, each))))

    def _is_stack(self, path: TreePath, picture: Array) -> bool:
        """True for the frames of a clip, or for the masks of several objects."""
        if self._roles[path] is Role.INSTANCES:
            return True
        return picture.ndim == 4 or picture.shape[1:] == self._size != picture.shape[:2]

    def _add_picture(self, path: TreePath, kind: str) -> None:
        picture = np.asarray(self._parts[path])
        names = self._planes[path] = []
        for plane in picture if self._is_stack(path, picture) else [picture]:
            name = f"our_{kind}_{len(self.kinds)}" if kind in self.kinds else kind
            names.append(name)
            # It is a copy, since a transform of the user's may work in place.
            self.arguments[name] = plane.astype(_STAND_INS.get(plane.dtype.type, plane.dtype), "C")
            self.kinds[name] = kind

    def _add_rows(self, kind: str, rows: Array, are_real: Array) -> None:
        numbered = np.column_stack([rows, np.arange(len(rows))])
        self.arguments[kind], self.kinds[kind] = numbered[are_real].astype(np.float32), kind

    def sample_of(self, result: dict[str, Any]) -> Sample:
        parts, size = dict(self._parts), result["image"].shape[:2]
        for path, names in self._planes.items():
            parts[path] = self._picture(path, [result[name] for name in names], size)
        points = _by_part(self._points, result.get("keypoints"), 2)
        triangle = points.pop()[2] if _TRIANGLE in self._points else None
        for path, numbers, rows in points:
            parts[path] = self._keypoints(path, numbers, rows, size)
            if triangle is not None and keypoints.is_mirrored(triangle, _STEP):
                parts[path] = keypoints.mirrored(parts[path], declared_part(path).flip_idx, _STEP)
        for path, numbers, rows in _by_part(self._corners, result.get("bboxes"), 4):
            self._put_boxes(parts, path, numbers, rows, size)
        changed: Sample = map_with_paths(lambda path, _: parts[path], self._sample)
        return changed

    def _picture(self, path: TreePath, planes: list[Array], size: boxes.Size) -> Array:
        given = np.asarray(self._parts[path])
        if not planes:
            return np.empty((0, *size, *given.shape[3:]), given.dtype)
        is_stack = self._is_stack(path, given)
        if given.ndim - is_stack == 3:
            planes = list(map(np.atleast_3d, planes))
        picture = np.stack(planes) if is_stack else planes[0]
        return (
            picture.astype(given.dtype, copy=False)
            if self._roles[path] is not Role.IMAGE
            else picture
        )

    def _keypoints(self, path: TreePath, numbers: Array, places: Array, size: boxes.Size) -> Array:
        _check_no_twins(path, numbers)
        points = self._points[path].reshape(-1, self._points[path].shape[-1])
        is_lost = _are_marked(points)
        is_lost[numbers] = False
        points[numbers, :2] = places
        if points.shape[1] == 3:
            points[is_lost] = 0
        elif is_lost.any():
            raise ArgumentError(
                f"An albumentations transform has removed keypoints of {spell_path(path)}. Give "
                "them a third column for their visibility, which can then be 0."
            )
        return keypoints.moved_by(points, np.eye(2, 3), size).reshape(np.shape(self._parts[path]))

    def _put_boxes(
        self,
        parts: dict[TreePath, Any],
        path: TreePath,
        numbers: Array,
        rows: Array,
        size: boxes.Size,
    ) -> None:
        role, count = self._roles[path], len(self._corners[path])
        assert isinstance(role, BoxRole)
        _check_no_twins(path, numbers)
        corners, kept = np.zeros((count, 4)), np.zeros(count, bool)
        corners[numbers], kept[numbers] = rows, True
        parts[path] = boxes.from_corners(corners, role, size).reshape(np.shape(parts[path]))
        drop_boxes(parts, path, kept, self._roles, size)


def _are_marked(points: Array) -> Array:
    """False for NaN and for (0, 0, 0), which stand for no point."""
    is_marked = np.asarray(np.isfinite(points[:, :2]).all(axis=1))
    return is_marked & points.any(axis=1) if points.shape[1] == 3 else is_marked


def _by_part(
    given: dict[TreePath, Array], result: Any, width: int
) -> list[tuple[TreePath, Array, Array]]:
    """For each part, the numbers of its rows that are left, and their new coordinates."""
    if not given:
        return []
    rows = np.reshape(result, (-1, width + 1))
    numbers, found = rows[:, -1].astype(np.intp), []
    for path, own in given.items():
        count = own.size // own.shape[-1]
        is_own = (numbers >= 0) & (numbers < count)
        found.append((path, numbers[is_own], rows[is_own, :width]))
        numbers = numbers - count
    return found


def _check_no_twins(path: TreePath, numbers: Array) -> None:
    if len(set(numbers.tolist())) < len(numbers):
        raise ArgumentError(
            f"An albumentations transform has made mirror images of the objects in "
            f"{spell_path(path)}. Give it `border_mode=cv2.BORDER_CONSTANT`."
        )
