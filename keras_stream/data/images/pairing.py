"""Finds each image's mask by the names of the files."""

import os
import re
from collections import defaultdict

from keras_stream._util.checks import counted, some_of
from keras_stream.data.images.files import IMAGE_FILES
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError, Fix, warn
from keras_stream.storage.paths import PathTable

_Stems = dict[str, list[str]]
_KIND = re.compile(r"[-_. ](?=[^\W\d_])")


def pair_by_stem(
    images: PathTable, masks: PathTable, image_suffix: str, mask_suffix: str, skip: bool
) -> tuple[PathTable, PathTable]:
    """Match by file stem; where stems repeat in subfolders, by relative path without extension."""
    tables, suffixes = (images, masks), (image_suffix, mask_suffix)
    if not all(isinstance(suffix, str) for suffix in suffixes):
        raise ArgumentTypeError(
            f"`image_suffix` and `mask_suffix` must be text. Received: {list(suffixes)!r:.200}."
        )
    sides = [[table[at] for at in range(len(table))] for table in tables]
    if shared := set(sides[0]) & set(sides[1]):  # In one folder, the suffix tells them apart.
        side = int(len(mask_suffix) > len(image_suffix))
        if not suffixes[side]:
            raise ArgumentError(
                f'{min(shared)!r} is both an image and a mask. Pass `mask_suffix`, such as "_mask".'
            )
        marked = {path for path in shared if _stem(path, suffixes[side])[1]}
        sides[side] = [path for path in sides[side] if path in marked or path not in shared]
        sides[1 - side] = [path for path in sides[1 - side] if path not in marked]
    for whole_path in (False, True):
        stems = [_by_stem(*it, whole_path) for it in zip(sides, tables, suffixes, strict=True)]
        paired = [stem for stem in stems[0] if stem in stems[1]]
        stems = [
            _without_other_kinds(own, set(paired), suffix, shared)
            for own, suffix in zip(stems, suffixes, strict=True)
        ]
        clashes = [paths for found in stems for paths in found.values() if len(paths) > 1]
        if not clashes:
            break
    else:
        raise DataError(
            f"These files have the same stem, so they cannot be paired: {some_of(clashes[0])}."
        )
    _report_unmatched(stems, skip and bool(paired))
    chosen = [[found[stem][0] for stem in paired] for found in stems]
    _report_other_folders(chosen, tables)
    return PathTable.from_list(images.storage, chosen[0]), PathTable.from_list(
        masks.storage, chosen[1]
    )


def _stem(name: str, suffix: str) -> tuple[str, bool]:
    """What is left without extension and suffix, and whether the suffix was there."""
    base = os.path.splitext(name)[0]
    if suffix.lower().endswith(IMAGE_FILES.extensions) and not base.endswith(suffix):
        return (name.removesuffix(suffix), True) if name.endswith(suffix) else (base, False)
    return base.removesuffix(suffix), base.endswith(suffix)


def _by_stem(paths: list[str], table: PathTable, suffix: str, whole_path: bool) -> _Stems:
    """Where a stem has a file with the suffix, those without it do not count."""
    stems: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for path in paths:
        stem, has_suffix = _stem(
            path[len(table.root) :] if whole_path else os.path.basename(path), suffix
        )
        stems[stem][has_suffix].append(path)
    return {stem: marked or plain for stem, (plain, marked) in stems.items()}


def _without_other_kinds(stems: _Stems, paired: set[str], suffix: str, shared: set[str]) -> _Stems:
    """Leave out the likes of `a_color.png` beside `a_labelIds.png`, and ADE20K's parts."""

    def belongs_to_a_pair(stem: str, path: str) -> bool:
        folder = os.path.dirname(stem) or os.path.basename(os.path.dirname(path))
        return folder in paired or any(
            stem[: cut.start()] in paired for cut in _KIND.finditer(stem)
        )

    def is_other_kind(stem: str, path: str) -> bool:
        if stem in paired or not paired or (suffix and _stem(path, suffix)[1]):
            return False
        return bool(suffix) or (path in shared and belongs_to_a_pair(stem, path))

    return {stem: paths for stem, paths in stems.items() if not is_other_kind(stem, paths[0])}


def _report_other_folders(chosen: list[list[str]], tables: tuple[PathTable, PathTable]) -> None:
    folders = [
        [os.path.dirname(path[len(table.root) :]).replace(os.sep, "/") for path in paths]
        for paths, table in zip(chosen, tables, strict=True)
    ]
    apart = [at for at, (one, other) in enumerate(zip(*folders, strict=True)) if one != other]
    if apart and all(map(any, folders)):  # A side without subfolders says nothing about them.
        warn(
            f"In {counted(len(apart), 'pair')} the files have the same stem but lie in different "
            f"subfolders, such as {chosen[0][apart[0]]!r} and {chosen[1][apart[0]]!r}. Check that "
            "they belong together."
        )


def _report_unmatched(stems: list[dict[str, list[str]]], go_on: bool) -> None:
    problems = []
    images, masks = stems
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
    first = next(iter(stems[0]), "")
    longer = [stem[len(first) :] for stem in stems[1] if stem.startswith(first) and stem != first]
    if longer and first not in stems[1]:
        raise DataError(
            f"{' '.join(problems)} Did you mean `mask_suffix={min(longer, key=len)!r}`?"
        )
    raise DataError(
        f"{' '.join(problems)} Files are paired by stem, so rename them.",
        Fix("on_error", '"skip"', "to leave them out"),
    )
