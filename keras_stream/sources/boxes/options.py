"""The options that say which objects are read, and how they are given."""

import dataclasses
from typing import Any

import numpy as np

from keras_stream._util.checks import (
    check_choice,
    check_class_names,
    check_flag,
    check_integer,
    check_kind,
    is_integer,
)
from keras_stream.errors import ArgumentError
from keras_stream.formats.boxes.annotations import Annotations, Wanted
from keras_stream.formats.boxes.skeletons import is_flip
from keras_stream.parts import BoxRole


@dataclasses.dataclass
class BoxOptions:
    """How boxes are found and given. `DetectionSequence` describes each option."""

    images: Any = None
    bounding_box_format: str = "xyxy"
    max_boxes: int | None = None
    subset: str | None = None
    class_names: Any = None
    storage_options: Any = None
    verbose: bool = True
    tolerant: bool = False
    masks: bool = False
    keypoints: bool = False
    flip_idx: Any = None
    left_out: list[str] | None = None
    """For `like`, the classes that the original has not kept."""
    numbered_names: list[str] | None = None
    """For `like`, the classes of the original before any were left out, to name bare numbers."""
    keypoint_count: int = 0
    """For `like`, the number of keypoints that each object of the original has."""

    def __post_init__(self) -> None:
        check_choice(
            "bounding_box_format", self.bounding_box_format, [role.value for role in BoxRole]
        )
        check_kind("subset", self.subset, str | None, 'a name such as "val"')
        self.class_names = check_class_names(self.class_names)
        if self.max_boxes is not None:
            self.max_boxes = check_integer("max_boxes", self.max_boxes, 1, "None")
        check_flag("masks", self.masks)
        check_flag("keypoints", self.keypoints)
        if self.flip_idx is not None:
            if not self.keypoints:
                raise ArgumentError("`flip_idx` is about keypoints, so it needs `keypoints=True`.")
            partners: list[Any] = list(self.flip_idx) if np.iterable(self.flip_idx) else [None]
            if not (all(map(is_integer, partners)) and is_flip(partners, len(partners))):
                raise ArgumentError(
                    "`flip_idx` must name the partner of each keypoint in a mirror image, such as "
                    f"[0, 2, 1] for a nose and two eyes. Received: flip_idx={self.flip_idx!r:.200}."
                )
            self.flip_idx = tuple(map(int, partners))

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.masks, self.keypoints)

    def flip_for(self, found: Annotations) -> tuple[int, ...]:
        """The partner of each keypoint in a mirror image, or nothing if that is not known."""
        if not self.keypoints or found.keypoints is None:
            return ()
        count = found.keypoints.shape[1]
        expected = len(self.flip_idx or ()) or self.keypoint_count or count
        if count != expected:
            giver = "the original sequence" if self.keypoint_count else "`flip_idx`"
            raise ArgumentError(f"The objects have {count} keypoints, but {giver} has {expected}.")
        if self.flip_idx or count == 1:
            return self.flip_idx or (0,)
        flips = [found.flips[name] for name in found.class_names if name in found.flips]
        # A class with fewer keypoints has absent ones after its own.
        told = {(*flip, *range(len(flip), count)) if flip else () for flip in flips}
        return told.pop() if len(told) == 1 and len(min(told)) == count else ()
