"""Tells from names which kind of files a folder holds, and whether its subfolders are splits."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_stream.errors import ArgumentError, MissingFileError
from keras_stream.media.audio.files import AUDIO_FILES, OF_VIDEOS
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.media.video.files import VIDEO_FILES
from keras_stream.sources import kinds
from keras_stream.sources.arrays.file_source import ARRAY_FILES
from keras_stream.sources.boxes.splits import find_box_splits
from keras_stream.sources.detect.annotations import has_annotations
from keras_stream.sources.detect.scan_files import are_slices, dicom_among, nifti_among
from keras_stream.sources.images.pair_folders import as_images_and_masks
from keras_stream.sources.text.source import TEXT_FILES
from keras_stream.sources.volumes import challenge
from keras_stream.sources.volumes.scans import SCAN_FILES
from keras_stream.storage.archived import ARCHIVE_ENDING
from keras_stream.storage.choice import storage_for
from keras_stream.storage.local import Storage, is_subfolder
from keras_stream.storage.odd_files import FileKind, is_litter
from keras_stream.storage.split_names import several_splits, split_of
from keras_stream.storage.split_search import SplitSearch

NAMES_LOOKED_AT = 200
_NAMES_FROM_EACH_FOLDER = 50
_MOST_ENTRIES = 10_000
_DEEPEST = 6
_MOST_LAYOUT_FOLDERS = 8


class SampleKind(NamedTuple):
    """A kind of data with a file per sample, and the sequences that read it."""

    name: str
    files: FileKind
    folder_sequence: str
    list_sequence: str | None


IMAGES = SampleKind("images", IMAGE_FILES, "ImageFolderSequence", "ImageListSequence")
AUDIO = SampleKind("audio", AUDIO_FILES, "AudioFolderSequence", "AudioListSequence")
ARRAYS = SampleKind("arrays", ARRAY_FILES, "ArrayFilesSequence", None)
VIDEO = SampleKind("video", VIDEO_FILES, "VideoFolderSequence", "VideoListSequence")
TEXT = SampleKind("text", TEXT_FILES, "TextFolderSequence", None)
SCANS = SampleKind("scans", SCAN_FILES, "VolumeSequence", "VolumeSequence")
KINDS = (IMAGES, AUDIO, ARRAYS, VIDEO)
"""Those that names tell. Text lies beside all data, and counts only where there is nothing else."""


def kind_by_names(names: Iterable[str]) -> SampleKind | None:
    """The kind that most of the first files have."""
    votes = Counter(
        kind
        for name in itertools.islice(names, NAMES_LOOKED_AT)
        for kind in KINDS
        if name.lower().endswith(kind.files.endings)
        and not (kind is AUDIO and name.lower().endswith(OF_VIDEOS))
    )
    return max(votes, key=votes.__getitem__, default=None)


def kind_of_files(storage: Storage, paths: Sequence[str]) -> SampleKind | None:
    """As `kind_by_names`, with a look into the files that may be scans."""
    paths = paths[:NAMES_LOOKED_AT]
    dicom, kind = dicom_among(storage, paths), kind_by_names(paths)
    rivals = sum(path.lower().endswith(kind.files.extensions) for path in paths) if kind else 0
    if len(nifti_among(storage, paths)) >= max(1, rivals):
        return SCANS
    if len(dicom) >= max(1, rivals):
        return SCANS if are_slices(storage, dicom) else IMAGES
    return kind


def kind_of_folder(storage: Storage, path: str) -> SampleKind | None:
    """The kind of the files below a folder, or `None` if it is no folder of a file per sample."""
    if not storage.is_folder(path) or path.lower().rstrip("/").endswith(".zarr"):
        return None
    names = list(itertools.islice(some_files(storage, path), NAMES_LOOKED_AT))
    if any(".tfrecord" in name and "/" not in name for name in names):
        return None
    if kind := kind_of_files(storage, [storage.join(path, name) for name in names]):
        return kind
    texts = sum(name.lower().endswith(".txt") for name in names)
    return TEXT if 2 * texts > max(2, len(names)) else None


def files_and_folders(
    storage: Storage, folder: str, most: int | None = _MOST_ENTRIES
) -> tuple[list[str], list[str]]:
    """The names of the files and of the subfolders, among a folder's first entries."""
    files, folders = [], []
    with storage.scan(folder) as entries:
        for entry in itertools.islice(entries, most):
            if is_litter(entry.name):
                continue
            if is_subfolder(entry):
                folders.append(entry.name)
            else:
                files.append(entry.name)
    return files, sorted(folders)


def within_archive(storage: Storage, path: str) -> str:
    """For an archive of one folder with subfolders, that folder. Any other path stays."""
    if not (ARCHIVE_ENDING.search(os.path.basename(path)) and storage.is_folder(path)):
        return path
    files, folders = files_and_folders(storage, path)
    if files or len(folders) != 1:
        return path
    inner = storage.join(path, folders[0])
    return inner if files_and_folders(storage, inner)[1] else path


def some_files(
    storage: Storage, folder: str, most: int | None = _NAMES_FROM_EACH_FOLDER, depth: int = 0
) -> Iterator[str]:
    """A few names from each folder, as paths below the top one."""
    files, folders = files_and_folders(storage, folder)
    yield from files[:most]
    if depth == _DEEPEST:
        return
    for name in folders:
        for file in some_files(storage, storage.join(folder, name), most, depth + 1):
            yield f"{name}/{file}"


def _folders_of(storage: Storage, path: str, wanted: Container[SampleKind | None]) -> list[str]:
    """The subfolders that hold such files. There are none where so many must be classes."""
    _, folders = files_and_folders(storage, path)
    if len(folders) > _MOST_LAYOUT_FOLDERS:
        return []
    return [name for name in folders if kind_of_folder(storage, storage.join(path, name)) in wanted]


def paired_folders(storage: Storage, path: str, kind: SampleKind) -> tuple[str, str] | None:
    """The names of the two subfolders, if they hold images and their masks."""
    pair = as_images_and_masks(_folders_of(storage, path, [kind]))
    return (pair[0], pair[1]) if pair else None


def mask_suffix(images: set[str], masks: set[str]) -> str | None:
    """What the stems of all masks have after their image's, such as "_mask"."""
    if images & masks or not masks:
        return None
    first = min(masks)
    endings = (first[cut:] for cut in range(len(first), 0, -1) if first[:cut] in images)
    return next((end for end in endings if all(mask.endswith(end) for mask in masks)), None)


def masks_beside(storage: Storage, path: str, kind: SampleKind) -> str | None:
    """The folder `masks/train`, for a path such as `images/train`."""
    above, split = os.path.split(path.rstrip("/"))
    root, name = os.path.split(above)
    if not split_of(split) or not as_images_and_masks([name, "masks"]):
        return None
    if (pair := paired_folders(storage, root or ".", kind)) is None:
        return None
    masks = storage.join(storage.join(root, pair[1]), split)
    return masks if storage.is_folder(masks) else None


def find_splits(path: str, storage_options: Any = None) -> list[str]:
    """The folder, file or pattern of each split, the one for training first, if there are such."""
    storage = storage_for(path, storage_options)
    if kind := kind_of_folder(storage, path):
        return _split_folders(storage, within_archive(storage, path), kind, storage_options)
    if storage.is_file(path):
        return []
    for sequence in ("TableSequence", "WebDatasetSequence", "TFRecordSequence"):
        if places := splits_found_by(sequence, path, storage_options):
            return places
    return []


def splits_found_by(sequence: str, path: str, storage_options: Any = None) -> list[str]:
    """The splits that this sequence's `splits` finds, if they are several and a path names each."""
    try:
        splits = kinds.KINDS[sequence].find_splits(path, {"storage_options": storage_options})
    except (MissingFileError, ArgumentError):  # Opening the path will tell of that.
        return []
    places = list(splits.places.values())
    return places if len(places) > 1 and all(isinstance(place, str) for place in places) else []


def _as_splits(folders: Sequence[str]) -> list[str]:
    """All the folders, the one for training first, if they are splits. "train" may be a class."""
    if not several_splits(folders) and [name.lower() for name in folders] != ["train"]:
        return []
    return sorted(folders, key=lambda name: (split_of(name) != "train", not split_of(name), name))


def _split_folders(
    storage: Storage, path: str, kind: SampleKind, storage_options: Any
) -> list[str]:
    if kind is SCANS and (sets := challenge.sets_in(storage, path)):
        filled = [images for images, _ in sets.values() if kind_of_folder(storage, images)]
        return filled if len(filled) > 1 else []
    folders = _folders_of(storage, path, (*KINDS, kind))
    if names := _as_splits(folders):
        return [storage.join(path, name) for name in names]
    if pair := as_images_and_masks(folders):
        images = storage.join(path, pair[0])
        names = _as_splits(_folders_of(storage, images, [IMAGES, SCANS]))
        return [storage.join(images, name) for name in names] if len(names) > 1 else []
    with contextlib.suppress(MissingFileError, ArgumentError):  # Opening it will tell of that.
        if has_annotations(path, storage_options):
            splits = find_box_splits(path, None, storage_options).values()
            places = [split.annotations for split in splits]
            places = [place for place in places if has_annotations(place, storage_options)]
            return places if len(set(places)) > 1 else []
        if _classes_hold_splits(storage, path):
            return list(SplitSearch.of_samples(path, kind.files, storage_options).places().values())
    return []


def _classes_hold_splits(storage: Storage, path: str) -> bool:
    """True for the layout `cat/train`, `cat/test`, `dog/train` and so on."""
    _, classes = files_and_folders(storage, path, 100)
    for name in classes[:3]:
        _, inner = files_and_folders(storage, storage.join(path, name), 100)
        if several_splits(inner):
            return True
    return False
