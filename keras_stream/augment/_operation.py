"""What all operations share: one draw for an image and for all that belongs to it."""

import abc
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves, leaves_with_paths, map_with_paths
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.worker.steps import LOST_BOXES, Roles, Step, check_not_made_of_boxes
from keras_stream.media.boxes import from_corners, moved, to_corners
from keras_stream.media.image.geometry import Geometry
from keras_stream.parts import BoxRole, Role, X
from keras_stream.source import PendingSample, Sample

_SMALLEST_TARGET_SHARE = 1 / 8
_SMALLEST_PICTURE = 32


class Operation(Step):
    """Draws a geometry for the sample's image, and applies it to all that belongs to the image."""

    interpolation = "nearest"
    antialias = False

    @abc.abstractmethod
    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry: ...

    def drawn_for(self, pending: PendingSample, rng: Any) -> Step:
        if pending.size is None:
            return self
        geometry = self._draw(*pending.size, rng)
        if geometry.window is not None:
            pending.narrow(geometry.window, geometry.size)
        return _Drawn(self, geometry)

    def apply(
        self, sample: Sample, roles: Roles, rng: Any, drawn: Geometry | None = None
    ) -> Sample:
        x, y, weight = sample
        if LOST_BOXES in roles:
            size = np.shape(leaves(x)[0])[:2]
            fix = "afterwards, such as in `batch_transform`"
            check_not_made_of_boxes(dict(leaves_with_paths(sample)), size, type(self).__name__, fix)
        # The usual sample needs no walk through its parts.
        if type(x) is np.ndarray and x.ndim == 3 and _is_flat(y) and _is_flat(weight):
            geometry = drawn or self._draw(x.shape[0], x.shape[1], rng)
            method = "nearest" if roles.get(X) is Role.MASK else self.interpolation
            return geometry.apply(x, method, self.antialias), y, weight
        inputs = [(roles.get(path), np.asarray(leaf)) for path, leaf in leaves_with_paths(x, X)]
        images = [
            leaf[0] if role is Role.IMAGE and leaf.ndim == 4 and len(leaf) else leaf
            for role, leaf in inputs
            if leaf.ndim >= 2 and not isinstance(role, BoxRole)
        ]
        if not images or max(map(np.ndim, images)) > 3:
            raise ArgumentError(
                f"{type(self).__name__} needs images of shape (height, width, channels). "
                f"Found {[np.shape(leaf) for leaf in leaves(sample[0])]}."
            )
        first = np.asarray(max(images, key=np.ndim))
        geometry = drawn or self._draw(first.shape[0], first.shape[1], rng)

        def follow(path: TreePath, leaf: Any) -> Any:
            role = roles.get(path) or _likely_role(leaf, first, is_input=not path[0])
            if role not in (Role.IMAGE, Role.MASK) or np.ndim(leaf) not in (2, 3, 4):
                return leaf
            if np.ndim(leaf) == 4:
                return np.stack([follow(path, frame) for frame in leaf])
            image = np.atleast_3d(leaf)
            interpolation = self.interpolation if role is Role.IMAGE else "nearest"
            changed = self._scaled(geometry, image).apply(image, interpolation, self.antialias)
            return changed if np.ndim(leaf) == 3 else changed[..., 0]

        changed: Sample = map_with_paths(follow, sample)
        for path, role in roles.items():
            if isinstance(role, BoxRole):
                changed = _with_boxes_moved(changed, path, role, roles, geometry)
        return changed

    def _scaled(self, geometry: Geometry, image: Array) -> Geometry:
        """The geometry for an image that may be a multiple of the input, as in super-resolution."""
        if geometry.window is None or image.shape[:2] == geometry.source:
            return geometry
        zoomed = geometry.zoomed(image.shape[0] // geometry.source[0])
        if image.shape[:2] != zoomed.source:
            raise DataError(
                f"{type(self).__name__} cannot crop {image.shape} like the {geometry.source[0]} x "
                f"{geometry.source[1]} input: it must have that size or a whole multiple of it. "
                "If one is made from the other, crop first and resize afterwards."
            )
        return zoomed

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


class Crop(Operation):
    """An operation whose result is a window of the image, in `size`."""

    size: tuple[int, int]

    @property
    def crop_size(self) -> tuple[int, int]:  # type: ignore[override]
        return self.size


class _Drawn(Step):
    """An operation whose draw has been made."""

    def __init__(self, operation: Operation, geometry: Geometry) -> None:
        self._operation = operation
        self._geometry = geometry

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        return self._operation.apply(sample, roles, rng, self._geometry)


def _with_boxes_moved(
    sample: Sample, boxes_path: TreePath, role: BoxRole, roles: Roles, geometry: Geometry
) -> Sample:
    """The sample with its boxes moved. One that is cropped away takes its class with it."""
    boxes = dict(leaves_with_paths(sample)).get(boxes_path)
    if boxes is None:
        return sample
    corners, kept = moved(to_corners(boxes, role, geometry.source), geometry)

    def follow(path: TreePath, leaf: Any) -> Any:
        if path == boxes_path:
            return from_corners(corners[kept], role, geometry.result)
        is_beside = path[:-1] == boxes_path[:-1] and roles.get(path) is Role.BOX_CLASSES
        return np.asarray(leaf)[kept] if is_beside else leaf

    changed: Sample = map_with_paths(follow, sample)
    return changed


def _is_flat(part: Any) -> bool:
    """True for a part with fewer than two axes, as usual labels are."""
    return part is None or getattr(part, "ndim", 2) < 2


def _likely_role(leaf: Any, image: Array, is_input: bool) -> Role:
    """The role of a part that no source has declared, judged from its shape.

    A label follows the image only if it covers it, at whatever scale.
    """
    shape = np.shape(leaf)
    height, width = image.shape[:2]
    fits = shape == (height, width) or (len(shape) == 3 and is_input)
    if len(shape) == 3 and shape[0] >= _SMALLEST_TARGET_SHARE * height:
        rounding = max(height, width, *shape[:2])
        fits |= abs(shape[0] * width - shape[1] * height) < rounding
    is_picture = shape[2:] >= (3,) and np.asarray(leaf).dtype == image.dtype
    # No list of points is this large both ways and in the unsigned type of the pixels.
    fits |= is_picture and image.dtype.kind == "u" and min(shape[:2]) >= _SMALLEST_PICTURE
    if not fits:
        return Role.NUMBERS
    return Role.IMAGE if is_input or is_picture else Role.MASK
