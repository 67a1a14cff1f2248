"""Tells the subfolders that are splits, or images and masks, from those that are classes."""

import os
import re
from collections.abc import Sequence

from keras_stream.sources.paths import PathTable

_SPLIT = re.compile(
    r"(?:[a-z]+[-_])?(train|test|val|dev|eval)(?:ing|id|idation|uation)?"
    r"(?:[-_ ]?(?:set|data|images|\d+))?",
    re.IGNORECASE,
)
_IMAGES = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
_MASKS = re.compile(r"masks?|labels?|annotations?|segmentation(s|class)?|trimaps|gt", re.IGNORECASE)


def as_splits(folders: Sequence[str]) -> list[str]:
    """All the folders, the one for training first, if they are splits. "train" may be a class."""
    roles = {name: match[1].lower() for name in folders if (match := _SPLIT.fullmatch(name))}
    if len(set(roles.values())) < 2 and [name.lower() for name in folders] != ["train"]:
        return []
    return sorted(folders, key=lambda name: (roles.get(name) != "train", name not in roles, name))


def as_images_and_masks(folders: Sequence[str]) -> tuple[str, str] | None:
    images, masks = (list(filter(pattern.fullmatch, folders)) for pattern in (_IMAGES, _MASKS))
    return (images[0], masks[0]) if len(images) == len(masks) == 1 else None


def mask_suffix(images: PathTable, masks: PathTable) -> str:
    """What all masks have after their image's stem, such as "_mask"."""
    stems, others = (
        {os.path.splitext(os.path.basename(table[at]))[0] for at in range(len(table))}
        for table in (images, masks)
    )
    if stems & others:
        return ""
    first = min(others)
    endings = (first[cut:] for cut in range(len(first), 0, -1) if first[:cut] in stems)
    return next((it for it in endings if all(name.endswith(it) for name in others)), "")
