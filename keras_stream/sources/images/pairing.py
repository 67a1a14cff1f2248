"""Finds each image's mask by the names of the files."""

import os
import re
from collections import defaultdict

from keras_stream._util.checks import counted, some_of
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError, Fix, warn
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.storage.compression import without_endings
from keras_stream.storage.paths import PathTable

_Stems = dict[str, list[str]]
"""The paths of the files that have each stem."""
_KIND = re.compile(r"[-_. ](?=[^\W\d_])")


def pair_by_stem(
    images: PathTable, masks: PathTable, image_suffix: str, mask_suffix: str, skip: bool
) -> tuple[PathTable, PathTable]:
    """Match by file stem; where stems repeat in subfolders, by relative path without extension."""
    if not (isinstance(image_suffix, str) and isinstance(mask_suffix, str)):
        raise ArgumentTypeError(
            "`image_suffix` and `mask_suffix` must be text. "
            f"Received: {[image_suffix, mask_suffix]!r:.200}."
        )
    image_paths, mask_paths = images.all(), masks.all()
    shared = set(image_paths) & set(mask_paths)
    if shared:
        are_masks = _masks_among(shared, image_suffix, mask_suffix)
        image_paths = [path for path in image_paths if path not in are_masks]
        mask_paths = [path for path in mask_paths if path in are_masks or path not in shared]
    for whole_path in (False, True):
        image_stems = _by_stem(image_paths, images, image_suffix, whole_path)
        mask_stems = _by_stem(mask_paths, masks, mask_suffix, whole_path)
        paired = [stem for stem in image_stems if stem in mask_stems]
        image_stems = _without_other_kinds(image_stems, set(paired), image_suffix, shared)
        mask_stems = _without_other_kinds(mask_stems, set(paired), mask_suffix, shared)
        groups = [*image_stems.values(), *mask_stems.values()]
        clashes = [paths for paths in groups if len(paths) > 1]
        if not clashes:
            break
    else:
        raise DataError(
            f"These files have the same stem, so they cannot be paired: {some_of(clashes[0])}."
        )
    _report_unmatched(image_stems, mask_stems, go_on=skip and bool(paired))
    image_paths = [image_stems[stem][0] for stem in paired]
    mask_paths = [mask_stems[stem][0] for stem in paired]
    _report_other_folders(image_paths, images.root, mask_paths, masks.root)
    return (
        PathTable.from_list(images.storage, image_paths),
        PathTable.from_list(masks.storage, mask_paths),
    )


def _masks_among(shared: set[str], image_suffix: str, mask_suffix: str) -> set[str]:
    """The masks among files that both sides list. The longer suffix tells them apart."""
    if not (image_suffix or mask_suffix):
        raise ArgumentError(
            f'{min(shared)!r} is both an image and a mask. Pass `mask_suffix`, such as "_mask".'
        )
    if len(mask_suffix) > len(image_suffix):
        return {path for path in shared if _stem(path, mask_suffix)[1]}
    return {path for path in shared if not _stem(path, image_suffix)[1]}


def _stem(name: str, suffix: str) -> tuple[str, bool]:
    """What is left without extension and suffix, and whether the suffix was there."""
    base = without_endings(name)
    if suffix.lower().endswith(IMAGE_FILES.endings) and not base.endswith(suffix):
        return (name.removesuffix(suffix), True) if name.endswith(suffix) else (base, False)
    return base.removesuffix(suffix), base.endswith(suffix)


def _by_stem(paths: list[str], table: PathTable, suffix: str, whole_path: bool) -> _Stems:
    """The files of each stem. Where one has the suffix, those without it do not count."""
    stems: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for path in paths:
        name = path[len(table.root) :] if whole_path else os.path.basename(path)
        stem, has_suffix = _stem(name, suffix)
        plain, marked = stems[stem]
        if has_suffix:
            marked.append(path)
        else:
            plain.append(path)
    return {stem: marked or plain for stem, (plain, marked) in stems.items()}


def _without_other_kinds(stems: _Stems, paired: set[str], suffix: str, shared: set[str]) -> _Stems:
    """Leave out the likes of `a_color.png` beside `a_labelIds.png`, and ADE20K's parts."""

    def belongs_to_a_pair(stem: str, path: str) -> bool:
        folder = os.path.dirname(stem) or os.path.basename(os.path.dirname(path))
        beginnings = (stem[: cut.start()] for cut in _KIND.finditer(stem))
        return folder in paired or any(beginning in paired for beginning in beginnings)

    def is_other_kind(stem: str, path: str) -> bool:
        if stem in paired or not paired or (suffix and _stem(path, suffix)[1]):
            return False
        return bool(suffix) or (path in shared and belongs_to_a_pair(stem, path))

    return {stem: paths for stem, paths in stems.items() if not is_other_kind(stem, paths[0])}


def _subfolders(paths: list[str], root: str) -> list[str]:
    return [os.path.dirname(path[len(root) :]).replace(os.sep, "/") for path in paths]


def _report_other_folders(
    images: list[str], image_root: str, masks: list[str], mask_root: str
) -> None:
    image_folders = _subfolders(images, image_root)
    mask_folders = _subfolders(masks, mask_root)
    if not (any(image_folders) and any(mask_folders)):
        return  # A side without subfolders says nothing about them.
    apart = [pair for pair, folder in enumerate(image_folders) if folder != mask_folders[pair]]
    if apart:
        warn(
            f"In {counted(len(apart), 'pair')} the files have the same stem but lie in different "
            f"subfolders, such as {images[apart[0]]!r} and {masks[apart[0]]!r}. Check that "
            "they belong together."
        )


def _report_unmatched(images: _Stems, masks: _Stems, go_on: bool) -> None:
    problems = []
    for own, other, noun, lacks in (
        (images, masks, "image", "mask"),
        (masks, images, "mask", "image"),
    ):
        if alone := [paths[0] for stem, paths in own.items() if stem not in other]:
            problems.append(f"No {lacks} for {counted(len(alone), noun)}: {some_of(alone)}.")
    if not problems:
        return
    if go_on:
        warn(f"{' '.join(problems)} They are left out.")
        return
    first = next(iter(images), "")
    longer = [stem[len(first) :] for stem in masks if stem.startswith(first) and stem != first]
    if longer and first not in masks:
        raise DataError(
            f"{' '.join(problems)} Did you mean `mask_suffix={min(longer, key=len)!r}`?"
        )
    raise DataError(
        f"{' '.join(problems)} Files are paired by stem, so rename them.",
        Fix("on_error", '"skip"', "to leave them out"),
    )
