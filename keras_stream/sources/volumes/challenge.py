"""The layout of nnU-Net and the Medical Segmentation Decathlon: `imagesTr` and `dataset.json`."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from keras_stream._util.checks import is_integer, some_of
from keras_stream.errors import ArgumentError, DataError
from keras_stream.sources.images.pair_folders import as_images_and_masks
from keras_stream.storage.local import Storage
from keras_stream.storage.split_names import TEST, TRAIN, VALIDATION
from keras_stream.storage.split_search import entries_of

_FOLDER = re.compile(r"(images|labels)(Tr|Va|Val|Ts)")
_SETS = {"Tr": TRAIN, "Va": VALIDATION, "Val": VALIDATION, "Ts": TEST}


class Classes(NamedTuple):
    """What `dataset.json` says of the numbers in the masks."""

    names: list[str] | None = None
    ignored: int | None = None


def is_challenge_folder(folder: str) -> bool:
    return _FOLDER.fullmatch(os.path.basename(folder.rstrip("/" + os.sep))) is not None


def sets_in(storage: Storage, root: str) -> dict[str, tuple[str, str | None]]:
    """The folders of the images and any masks of each set, if a root has this layout."""
    folders = [name for name, is_folder in entries_of(storage, root) if is_folder]
    if len(folders) == 1 and not _FOLDER.fullmatch(folders[0]):  # As in a downloaded archive.
        root = storage.join(root, folders[0])
        folders = [name for name, is_folder in entries_of(storage, root) if is_folder]
    paths = {name: storage.join(root, name) for name in folders}
    return {
        name: (paths[f"images{ending}"], paths.get(f"labels{ending}"))
        for ending, name in _SETS.items()
        if f"images{ending}" in paths
    }


def refuse_whole_set(place: str, paths: Iterable[str]) -> None:
    """Refuse a folder in which masks, or the test set, would be taken for more images."""
    folders = {os.path.basename(os.path.dirname(path)) for path in paths}
    named = as_images_and_masks(list(folders)) or sorted(filter(_FOLDER.fullmatch, folders))
    if len(named) > 1:
        raise ArgumentError(
            f"{place!r} holds {some_of(named)}, which would be read as one set. Give the folders "
            "of the images and the masks, or open all sets with `VolumeSequence.splits`."
        )


def classes_beside(storage: Storage, folder: str) -> Classes:
    """What the `dataset.json` beside a folder of masks says, if there is one."""
    folder = folder.rstrip("/" + os.sep)
    path = storage.join(os.path.dirname(folder), "dataset.json")
    if not (is_challenge_folder(folder) and storage.has_optional(path)):
        return Classes()
    try:
        about = json.loads(storage.read(path))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path!r} is no valid JSON ({error}). Mend or remove it.") from None
    labels: Any = about.get("labels") if isinstance(about, dict) else None
    if not isinstance(labels, dict):
        return Classes()
    if all(len(key) < 10 and key.isdecimal() for key in labels):  # The Decathlon's order.
        labels = {str(name): int(key) for key, name in labels.items()}
        ignored = None
    else:
        ignored = labels.pop("ignore") if is_integer(labels.get("ignore")) else None
    # Names for regions, which are lists of classes, say nothing of single classes.
    numbers = sorted(filter(is_integer, labels.values()))
    are_classes = labels and numbers == list(range(len(labels)))
    return Classes(sorted(labels, key=labels.__getitem__) if are_classes else None, ignored)
