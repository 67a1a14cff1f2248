"""Finds the annotations of each split of a detection set."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_stream.errors import ArgumentError, MissingFileError
from keras_stream.formats.boxes import yolo
from keras_stream.formats.tfrecord.shard_set import is_named_as_shard
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.sources.boxes import finding
from keras_stream.sources.boxes.yolo_sets import YoloOpener
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import Storage
from keras_stream.storage.split_names import TEST, TRAIN, sets_among, split_of, words_in
from keras_stream.storage.split_search import SplitSearch, holds

_NO_BOXES = {"captions", "keypoints", "panoptic", "stuff", "info"}
"""The other files of COCO have these words in their names."""


class BoxSplit(NamedTuple):
    """The arguments of `DetectionSequence` that choose one split."""

    annotations: Any
    images: Any = None
    subset: str | None = None
    own_images: str | None = None
    """The folder within `images` that is named as this split. The annotations may name it too."""


def is_annotation(name: str) -> bool:
    return name.lower().endswith((".json", ".xml", ".txt")) or is_named_as_shard(name)


def _may_name_boxes(name: str) -> bool:
    return is_annotation(name) and not _NO_BOXES & set(words_in(name))


def _names_keypoints(name: str) -> bool:
    return is_annotation(name) and "keypoints" in words_in(name)


def find_box_splits(
    root: Any, images: Any, storage_options: Any, keypoints: bool = False
) -> dict[str, BoxSplit]:
    path = as_path("root", root)
    storage = storage_for(path, storage_options, [str(images)])
    if subsets := _subsets(storage, path, images):
        return {name: BoxSplit(path, images, subset) for name, subset in subsets.items()}
    places = {}
    if keypoints:  # COCO has them in files of their own.
        with contextlib.suppress(ArgumentError, MissingFileError):
            places = _annotations(storage, path, _names_keypoints)
    places = places or _annotations(storage, path, _may_name_boxes)
    found = {name: BoxSplit(place, images) for name, place in places.items()}
    try:
        folders = _image_folders(path if images is None else images, storage_options)
    except (MissingFileError, ArgumentError):  # All splits may share one folder.
        return found
    if images is not None:
        found = {
            name: split._replace(own_images=folders.get(name)) for name, split in found.items()
        }
    if TEST in folders:
        found.setdefault(TEST, BoxSplit(folders[TEST]))
    return found


def _subsets(storage: Storage, path: str, images: Any) -> dict[str, str]:
    """The subset of each split that a YOLO description or Pascal VOC's `ImageSets` lists."""
    names: list[str] = []
    with contextlib.suppress(ArgumentError, MissingFileError):
        kind, place = finding.kind_of(storage, path)
        if kind == finding.YOLO and storage.is_file(place):
            names = list(yolo.describe(storage.read(place), place).subsets)
            # Roboflow names a test set even where it exports none.
            if TEST in names and images is None and not YoloOpener(storage, place).has(TEST):
                names.remove(TEST)
        elif kind == finding.VOC:
            above = os.path.dirname(storage.identify(place).rstrip("/"))
            lists = storage.join(storage.join(above, "ImageSets"), "Main")
            files = storage.names_in(lists) if storage.is_folder(lists) else []
            # The likes of `cat_train.txt` are for one class.
            names = [name[:-4] for name in files if name.endswith(".txt") and "_" not in name]
    by_split = {split: name for name in names if (split := split_of(name))}
    sets = sets_among(by_split)
    return {name: by_split[split] for name, split in sets.items()} if TRAIN in sets else {}


def _annotations(storage: Storage, path: str, is_meant: Callable[[str], bool]) -> dict[str, Any]:
    def is_split(name: str) -> bool:
        return is_meant(name) and not name.lower().endswith((".txt", ".xml"))

    search = SplitSearch(path, storage, "annotation", is_split, in_folders=is_meant)
    return search.places()


def _image_folders(root: Any, storage_options: Any) -> dict[str, str]:
    search = SplitSearch.of_samples(root, IMAGE_FILES, storage_options)
    return search.places()


def has_only_images(path: Any, storage_options: Any) -> bool:
    """True for a folder with no annotations in it, and for image files."""
    is_path = isinstance(path, str | bytes | os.PathLike)
    first = as_path("data", path if is_path else next(iter(path), ""))
    storage = storage_for(first, storage_options)
    if is_path and storage.is_folder(first):

        def has_boxes(name: str) -> bool:
            return is_annotation(name) or name.lower().endswith(yolo.DESCRIPTIONS)

        return not holds(storage, first, has_boxes)
    return first.lower().endswith(IMAGE_FILES.endings)
