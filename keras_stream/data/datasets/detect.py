"""Tells from names and layout what kind of files a path holds, and opens them without Keras."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.data.arrays.dataset import StoreDataset, is_store
from keras_stream.data.boxes.dataset import BoxFiles, has_annotations, warn_of_annotations
from keras_stream.data.boxes.splits import find_box_splits
from keras_stream.data.datasets.base import Code, Dataset, spell_call
from keras_stream.data.datasets.files import (
    ArrayFiles,
    AudioFiles,
    FileDataset,
    ImageFiles,
    TextFiles,
    VideoFiles,
)
from keras_stream.data.files import index_folder
from keras_stream.data.images.pair_folders import as_images_and_masks
from keras_stream.data.images.pairing import pair_by_stem
from keras_stream.data.lists.file_lists import read_table
from keras_stream.data.lists.listed import ListOptions
from keras_stream.data.lists.table import Column
from keras_stream.data.tables.dataset import RowDataset, kind_of
from keras_stream.data.tables.opening import search_shards, search_tables
from keras_stream.data.tfrecord.shard_set import search_records
from keras_stream.errors import BAD_FILE, ArgumentError, MissingFileError, warn
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import FileKind, Listing, is_litter
from keras_stream.storage.local import Storage, is_subfolder
from keras_stream.storage.paths import PathTable
from keras_stream.storage.split_names import SplitOfClasses, several_splits, split_of
from keras_stream.storage.split_search import SplitSearch

# Text lies beside all other data, so it counts only where there is nothing else.
KINDS = (ImageFiles, AudioFiles, ArrayFiles, VideoFiles)
_ANY_FILE = FileKind("file", tuple(end for kind in KINDS for end in kind.files.extensions))
_NAMES_LOOKED_AT = 200
_MOST_LAYOUT_FOLDERS = 8
_SNIFFS_PER_EXTENSION = 3


def _as_splits(folders: Sequence[str]) -> list[str]:
    """All the folders, the one for training first, if they are splits. "train" may be a class."""
    if not several_splits(folders) and [name.lower() for name in folders] != ["train"]:
        return []
    return sorted(folders, key=lambda name: (split_of(name) != "train", not split_of(name), name))


def _mask_suffix(images: PathTable, masks: PathTable) -> str:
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


def _kind_of(names: Iterable[str]) -> type[FileDataset] | None:
    votes = Counter(
        kind
        for name in itertools.islice(names, _NAMES_LOOKED_AT)
        for kind in KINDS
        if name.lower().endswith(kind.files.extensions + kind.files.rare)
    )
    return max(votes, key=votes.__getitem__, default=None)


def _entries(storage: Storage, folder: str, most: int | None) -> tuple[list[str], list[str]]:
    """The files and the subfolders."""
    with storage.scan(folder) as found:
        listed = {
            e.name: is_subfolder(e) for e in itertools.islice(found, most) if not is_litter(e.name)
        }
    files = [name for name, is_folder in listed.items() if not is_folder]
    return files, sorted(name for name, is_folder in listed.items() if is_folder)


def _some_files(storage: Storage, folder: str, depth: int = 0) -> Iterator[str]:
    """A few names from each folder, as paths below the top one."""
    files, folders = _entries(storage, folder, 10_000)
    yield from files[:50]
    for name in folders if depth < 6 else ():
        below = _some_files(storage, storage.join(folder, name), depth + 1)
        yield from (f"{name}/{file}" for file in below)


def _data_folders(storage: Storage, path: str, kinds: Container[object]) -> list[str]:
    """The subfolders that hold such files; none if so many must be classes."""
    folders = _entries(storage, path, 10_000)[1]
    return [
        name
        for name in (folders if len(folders) <= _MOST_LAYOUT_FOLDERS else ())
        if _folder_kind(storage, storage.join(path, name)) in kinds
    ]


def _folder_kind(storage: Storage, path: str) -> type[FileDataset] | None:
    if not storage.is_folder(path) or path.lower().rstrip("/").endswith(".zarr"):
        return None
    names = list(itertools.islice(_some_files(storage, path), _NAMES_LOOKED_AT))
    return (
        None if any(".tfrecord" in it and "/" not in it for it in names) else _kind_or_text(names)
    )


def _kind_or_text(names: list[str]) -> type[FileDataset] | None:
    is_text = 2 * sum(it.lower().endswith(".txt") for it in names) > max(2, len(names))
    return _kind_of(names) or (TextFiles if is_text else None)


def find_splits(path: str, storage_options: Any = None) -> list[str]:
    """The folder, file or pattern of each split, the one for training first, if there are such."""
    storage = storage_for(path, storage_options)
    if kind := _folder_kind(storage, path):
        return _split_folders(storage, path, kind, storage_options)
    if storage.is_file(path):
        return []
    for search in (search_tables, search_shards, search_records):
        with contextlib.suppress(MissingFileError, ArgumentError):  # Opening it will tell of that.
            places = list(search(path, storage_options).places().values())
            if len(places) > 1 and all(isinstance(place, str) for place in places):
                return places
    return []


def _split_folders(
    storage: Storage, path: str, kind: type[FileDataset], storage_options: Any
) -> list[str]:
    folders = _data_folders(storage, path, (*KINDS, kind))
    if names := _as_splits(folders):
        return [storage.join(path, name) for name in names]
    if pair := as_images_and_masks(folders):
        images = storage.join(path, pair[0])
        names = _as_splits(_data_folders(storage, images, [ImageFiles]))
        return [storage.join(images, name) for name in names] if names[1:] else []
    with contextlib.suppress(MissingFileError, ArgumentError):  # Opening it will tell of that.
        if has_annotations(path, storage_options):
            found = find_box_splits(path, None, storage_options).values()
            places = [own.annotations for own in found if has_annotations(own.annotations)]
            return places if len(set(places)) > 1 else []
        inner = (storage.join(path, name) for name in _entries(storage, path, 100)[1][:3])
        if any(several_splits(_entries(storage, folder, 100)[1]) for folder in inner):
            return list(SplitSearch.of_samples(path, kind.files, storage_options).places().values())
    return []


def _masks_beside(storage: Storage, path: str) -> str | None:
    """For the likes of `images/train`, the folder `masks/train`."""
    above, split = os.path.split(path.rstrip("/"))
    root, name = os.path.split(above)
    if not split_of(split) or not as_images_and_masks([name, "masks"]):
        return None
    pair = as_images_and_masks(_data_folders(storage, root or ".", [ImageFiles]))
    masks = storage.join(storage.join(root, pair[1]), split) if pair else None
    return masks if masks and storage.is_folder(masks) else None


def open_folder(
    path: str,
    tolerant: bool,
    verbose: bool = False,
    storage_options: Any = None,
    images: Any = None,
) -> FileDataset | None:
    """`None` if `path` is no folder of a file per sample, nor annotations; it may then be shards.

    With `tolerant`, an image that lacks its mask is left out. `images` is for annotations.
    """
    storage = storage_for(path, storage_options)
    kind = _folder_kind(storage, path)
    if kind is ImageFiles and (pair := as_images_and_masks(_data_folders(storage, path, [kind]))):
        warn(f"The folders {some_of(pair)} in {path!r} are read as images and masks, not classes.")
        folders = [storage.join(path, name) for name in pair]
        return _open_pairs(path, folders, tolerant, verbose, storage_options)
    if kind is ImageFiles and (masks := _masks_beside(storage, path)):
        return _open_pairs(path, [path, masks], tolerant, verbose, storage_options)
    if has_annotations(path, storage_options):
        return BoxFiles(path, images, tolerant, storage_options)
    if kind is None:
        return None
    if kind is ImageFiles:
        warn_of_annotations(storage, path)

    def labelled(labels: str | None) -> FileDataset:
        found = index_folder(path, kind.files, labels, "int", None, False, verbose, storage_options)
        usual = None if kind is ArrayFiles else "inferred"  # The sequence's own default.
        keywords = {} if labels == usual else {"labels": labels}
        call = partial(spell_call, kind.sequences[0], path, **keywords)
        return kind(path, f"a folder of {kind.kind}", *found, call, verbose)

    files, folders = _entries(storage, path, None)
    loose = sum(name.lower().endswith(kind.files.extensions) for name in files)
    if (loose or not folders) and not isinstance(path, SplitOfClasses):
        everything = labelled(None)
        if 2 * loose >= len(everything):  # A stray subfolder makes no class.
            return everything
    return labelled("inferred")


def _open_pairs(
    path: str, folders: list[str], tolerant: bool, verbose: bool, storage_options: Any
) -> FileDataset:
    images, masks = (
        Listing(it, ImageFiles.files, False, verbose, storage_options).flat() for it in folders
    )
    suffix = _mask_suffix(images, masks)
    paths, partners = pair_by_stem(images, masks, "", suffix, tolerant)
    pairing = {"mask_suffix": suffix} if suffix else {}
    if not len(paths) == len(images) == len(masks):
        pairing["on_error"] = "skip"

    def call(**options: Any) -> str:
        return spell_call("SegmentationSequence", *folders, **(options | pairing))

    return ImageFiles(path, "a folder of images", paths, None, call, verbose, partners, folders[1])


def open_table(
    path: str, path_column: str, label_columns: list[str], directory: str | None, tolerant: bool
) -> FileDataset:
    """With `tolerant`, a missing file fails only when it is read."""
    table = read_table(path, [path_column, *label_columns])
    names = label_columns if label_columns[1:] else next(iter(label_columns), None)
    paths, labels, *_ = ListOptions(directory=directory, allow_missing=tolerant).read(
        Column(table, path_column), None if names is None else Column(table, names), _ANY_FILE
    )
    kind = _kind_of(paths[index] for index in paths.spread(_NAMES_LOOKED_AT))
    if kind is None:
        raise ArgumentError(
            f"{os.path.basename(paths[0])!r} in {path!r} is no image, audio or array file."
        )
    call, arguments = None, [path, path_column, *([] if names is None else [names])]
    if sequence := kind.sequences[1]:
        keywords = {} if directory is None else {"directory": directory}
        call = partial(spell_call, f"{sequence}.from_table", *arguments, **keywords)
    return kind(path, "a table", paths, labels, call, verbose=True)


def open_rows(path: str, storage_options: Any = None, **flags: Any) -> Dataset | None:
    """A table, WebDataset shards or a store of arrays; `None` if the path is none of those."""
    if is_store(path):
        return StoreDataset(path, flags.get("x", ()), flags.get("y", ()))
    kind = not has_annotations(path, storage_options) and kind_of(path, storage_options)
    return RowDataset(path, kind, storage_options, **flags) if kind else None


def open_pattern(path: str) -> FileDataset | None:
    """One file or a pattern of files; `None` if they may be shards."""
    storage = storage_for(path)
    is_file, is_folder = storage.is_file(path), storage.is_folder(path)
    is_pattern = not (is_file or is_folder) and bool(set("*?[") & set(path))
    matches = sorted(storage.glob(path)) if is_pattern else [path] * is_file
    if (kind := _kind_of(matches)) is None:
        return None
    endings = kind.files.extensions + kind.files.rare
    if others := [name for name in matches if not name.lower().endswith(endings)]:
        raise ArgumentError(
            f"{path!r} matches {kind.files.noun}s, but also {some_of(others)}. "
            "Narrow the pattern, or name the folder."
        )
    for_folder, for_list = kind.sequences
    listed = [path] if is_file else Code(f"sorted(glob.glob({path!r}, recursive=True))")
    call = None
    if for_list is None:  # The other then takes a pattern.
        call = partial(spell_call, for_folder, path)
    elif is_file or not storage.is_remote:
        call = partial(spell_call, for_list, listed)
    paths = PathTable.from_list(storage, matches)
    return kind(path, f"a list of {kind.kind}", paths, None, call, verbose=True)


def files_left_out(folder: str, datasets: Iterable[object]) -> list[str]:
    """The files below a folder that look like data, but are in none of the sets opened from it."""
    sets = [it for it in datasets if isinstance(it, FileDataset) and "folder" in it.layout]
    if not sets:
        return []
    tables = [table for it in sets for table in (it.paths, it.masks) if table]
    included = {table[at] for table in tables for at in range(len(table))}
    kinds = {it.files for it in sets}
    endings = _ANY_FILE.extensions + tuple(
        it for kind in kinds for it in kind.unsupported + kind.rare
    )
    files = Listing(folder, FileKind("file", ("",)), follow_links=True).flat(any_splits=True)
    found, misses = [], Counter[str]()
    for path in (files[at] for at in range(len(files)) if files[at] not in included):
        extension = os.path.splitext(path)[1].lower()
        if extension in endings or (
            misses[extension] < _SNIFFS_PER_EXTENSION and _holds_data(files.storage, path, kinds)
        ):
            found.append(path)
        else:
            misses[extension] += 1
    return found


def _holds_data(storage: Storage, path: str, kinds: Iterable[FileKind]) -> bool:
    try:
        with storage.open(path) as file:
            head = file.read(64)
    except BAD_FILE:
        return False
    return any(kind.recognise and kind.recognise(head) for kind in kinds)
