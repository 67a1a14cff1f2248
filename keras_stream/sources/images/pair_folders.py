"""Tells folders of images from folders of masks by their names."""

from collections.abc import Iterable, Sequence
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.storage.choice import storage_for
from keras_stream.storage.compression import without_endings
from keras_stream.storage.listing import as_path
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.split_names import TRAIN, words_in
from keras_stream.storage.split_search import Candidate, SplitSearch, entries_of, holds

_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
_MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "ann", "trimaps", "gt"),
    *("segmentation", "segmentations", "segmentationclass"),
}


def _are_masks(names: Iterable[str]) -> bool:
    return any(word in _MASK_WORDS for name in names for word in words_in(name))


def as_images_and_masks(folders: Sequence[str]) -> tuple[str, str] | None:
    """The two among these that are called just "images" and "masks", or the like."""
    images = [name for name in folders if name.lower() in _IMAGE_WORDS]
    masks = [name for name in folders if name.lower() in _MASK_WORDS]
    return (images[0], masks[0]) if len(images) == len(masks) == 1 else None


def images_and_masks_in(
    folder: Any, mask_suffix: str, storage_options: Any
) -> tuple[str, str | None]:
    """Where in a folder the images are, and where the masks, if it has any."""
    path = as_path("data", folder)
    storage = storage_for(path, storage_options)
    if not storage.is_folder(path):
        return path, None
    folders = [name for name, is_folder in entries_of(storage, path) if is_folder]
    masks = [name for name in folders if _are_masks([name])]
    images = [name for name in folders if name not in masks]
    images = [name for name in images if name.lower() in _IMAGE_WORDS] or images
    if len(images) == len(masks) == 1:
        return storage.join(path, images[0]), storage.join(path, masks[0])
    if masks:
        raise ArgumentError(
            f"It cannot be told which of {some_of(folders)} in {path!r} are the images and which "
            "the masks. Give the two folders."
        )

    def is_mask(name: str) -> bool:
        return name.endswith(mask_suffix) or without_endings(name).endswith(mask_suffix)

    has_masks = mask_suffix and holds(storage, path, is_mask)
    return path, (path if has_masks else None)


def _holds_masks(candidate: Candidate) -> bool:
    return _are_masks([*candidate.above, *candidate.name.others])


def find_pair_splits(
    root: Any, mask_root: Any, mask_suffix: str, storage_options: Any, kind: FileKind = IMAGE_FILES
) -> dict[str, tuple[Any, Any]]:
    """The folders of images and of masks of each set. With `mask_root`, `root` has only images."""
    search = SplitSearch.of_samples(root, kind, storage_options)
    candidates = search.candidates()
    if mask_root is None:
        of_masks = list(filter(_holds_masks, candidates))
        images = search.places([found for found in candidates if found not in of_masks])
        masks = search.places(of_masks) if of_masks else {}
    else:
        images = search.places(candidates)
        masks = SplitSearch.of_samples(mask_root, kind, storage_options).places()
    found: dict[str, tuple[Any, Any]] = {}
    for name, folder in images.items():
        if name in masks:
            found[name] = folder, masks[name]
        else:
            found[name] = images_and_masks_in(folder, mask_suffix, storage_options)
    if found[TRAIN][1] is None:
        raise ArgumentError(
            f"Found no masks for {images[TRAIN]!r}. Expected folders such as `masks/train` or "
            "`train/masks`. Pass `masks=` with the folder that holds their splits, or "
            "`mask_suffix=` if they lie among the images."
        )
    return found
