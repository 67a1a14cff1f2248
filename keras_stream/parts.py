"""What a source declares about the parts of its samples."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.dtypes import convert
from keras_stream._util.trees import TreePath, spell_path
from keras_stream.errors import ArgumentError, DataError, Fix

X: TreePath = (0,)
Y: TreePath = (1,)
WEIGHTS: TreePath = (2,)

NO_CLASS = -1
"""What pads labels, in which 0 is a class."""


class Role(enum.Enum):
    """What a part of a sample is."""

    IMAGE = "image"
    """An image or, with four axes, the frames of a clip."""
    MASK = "mask"
    """Laid out like an image, but its numbers must never be blended."""
    VOLUME = "volume"
    """Voxels with the axes x, y, z and channels."""
    VOLUME_MASK = "volume_mask"
    """Laid out like a volume, but its numbers must never be blended."""
    KEYPOINTS = "keypoints"
    """Points in the image. The last axis starts with x and y, in pixels."""
    AUDIO = "audio"
    CLASS = "class"
    NUMBERS = "numbers"
    TOKENS = "tokens"
    """Numbers of varying length."""
    PRESENCE = "presence"
    """True for each token that is no padding. As weights, 0 for each label that does not count."""
    SERIES = "series"
    """Numbers whose first axis is time."""
    BOX_CLASSES = "box classes"
    """The class of each of the boxes that lie beside it in a dict; -1 for padding."""
    INSTANCES = "instance masks"
    """A plane of 0 and 1 for each of the boxes that lie beside it in a dict."""
    UNKNOWN = "unknown"
    """Whatever a user's own source or function made."""


MASK_ROLES = (Role.MASK, Role.VOLUME_MASK)
VOLUME_ROLES = (Role.VOLUME, Role.VOLUME_MASK)


class BoxRole(enum.Enum):
    """The role of boxes in an image, which also says what their four numbers are."""

    XYXY = "xyxy"
    YXYX = "yxyx"
    XYWH = "xywh"
    CENTER_XYWH = "center_xywh"
    CENTER_YXHW = "center_yxhw"
    REL_XYXY = "rel_xyxy"
    REL_YXYX = "rel_yxyx"
    REL_XYWH = "rel_xywh"
    REL_CENTER_XYWH = "rel_center_xywh"


class Vocabulary(NamedTuple):
    """The values that the codes of a column of categories stand for."""

    column: str
    values: tuple[str, ...]
    places: range | None = None
    """Where the codes lie in a row that has several columns."""


class Part(NamedTuple):
    """What a source declares about one array of its samples."""

    role: Role | BoxRole = Role.UNKNOWN
    varying: tuple[int, ...] = ()
    """The axes that are known to differ between samples."""
    pads: bool | None = None
    """Whether it is padded to the largest in its batch; `None` leaves that to the source."""
    pad_value: Any = None
    """The pad value that was chosen for this very part. It overrides one for all parts."""
    usual_pad_value: Any = None
    """The pad value if the user chooses none."""
    channels_first: int = 0
    """The part's rank, if batches are to have its last axis moved before height and width."""
    name: str = ""
    """What the files call it."""
    codes: tuple[Vocabulary, ...] = ()
    """Its vocabularies, if it holds categories. `concat` refuses parts that differ in them."""
    void: int | None = None
    """Among the classes of pixels or tokens, the number of those that belong to none."""
    shrunk_to: tuple[int, int] | None = None
    """The size that images are shrunk to, if that is only a default."""
    pads_left: bool | None = None
    """Whether a tokenizer pads these ids or this mask in front; `None` for all other parts."""
    is_declared: bool = False
    """True if the user has named it in `roles`."""
    columns: tuple[str, ...] = ()
    """The name of each number, if it is a row of stacked columns."""
    is_resized: bool = False
    """True for an image that decoding resizes, so that it may be stored in any size."""
    is_multi_label: bool = False
    """True for a label with a number for each class, of which a sample may have several."""
    is_truth: bool = False
    """True for a label that the data has as truth values, whose classes are 0 and 1."""
    flip_idx: tuple[int, ...] | None = None
    """Of annotated keypoints, the one that each becomes in a mirror image; empty if unknown."""
    separator: str | None = None
    """Of tags, the `label_separator` that they were read with."""

    def fill(self, options: Sequence[Any], path: TreePath, dtype: np.dtype[Any]) -> Any:
        """The value that pads it. `options` has each `pad_value` that applies.

        The user's choice by name counts most, then the source's, then the user's for all parts.
        """
        if self.role is Role.PRESENCE:
            return False
        names = [*path[:0:-1], self.name, spell_path(path[:1])]
        by_name, for_all = [], []
        for option in options:
            if isinstance(option, Mapping):
                by_name += [option.get(name) for name in names]
            elif path[0] != 2:  # Weights are padded with 0, whatever pads the rest.
                for_all.append(option)
        for value in (*by_name, self.pad_value, *for_all, self.usual_pad_value):
            if value is not None and isinstance(value, str | bytes) == dtype.hasobject:
                try:
                    return value if dtype.hasobject else convert(np.asarray(value), dtype, True)[()]
                except DataError as error:
                    raise ArgumentError(
                        f"{spell_path(path)} cannot be padded: {error}.",
                        Fix("pad_value", '{"x": ..., "y": ...}', "to choose a value for each part"),
                    ) from None
        if dtype.hasobject:
            return ""
        return NO_CLASS if path[0] == 1 and dtype.kind == "i" else 0


def least_length(parts: Mapping[TreePath, Part]) -> int:
    """The length of a padded axis that is empty in every sample of a batch.

    No layer can pool an axis of no positions. But only tokens and lists of categories have a pad
    value that cannot pass for data, so samples without those keep their true shape.
    """
    are_ids = (
        (part.role is Role.TOKENS and part.pads) or (part.codes and part.varying)
        for part in parts.values()
    )
    return int(any(are_ids))


def pads_left(parts: Mapping[TreePath, Part], path: TreePath) -> bool:
    """True if a part is padded in front.

    Lists follow a tokenizer in x, so that labels for each token stay with their tokens.
    """
    part = parts.get(path, Part())
    if part.pads_left is not None:
        return part.pads_left
    if part.role in (Role.IMAGE, Role.MASK, Role.AUDIO, *VOLUME_ROLES):
        return False
    return any(other.pads_left for other_path, other in parts.items() if other_path[0] == 0)
