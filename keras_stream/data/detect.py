"""Tells what kind of data a path holds, and opens folders and tables without Keras."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_stream._util.checks import some_of
from keras_stream._util.progress import progress_bar
from keras_stream.data.arrays.files import ARRAY_FILES, ArrayFilesSource
from keras_stream.data.audio.clips import AudioOptions, open_clip
from keras_stream.data.audio.source import AUDIO_FILES, AudioSource
from keras_stream.data.files import FileSource, index_folder
from keras_stream.data.images.formats import describe
from keras_stream.data.images.pairs import SegmentationSource, pair_by_stem
from keras_stream.data.images.reader import ImageOptions, ImageReader
from keras_stream.data.images.source import IMAGE_FILES, ImageSource
from keras_stream.data.labels import Labels
from keras_stream.data.tables.file_lists import Column, read_table, resolve_files
from keras_stream.data.tables.label_columns import LabelReader
from keras_stream.errors import BAD_FILE, ArgumentError, warn
from keras_stream.storage.listing import FileKind, Listing, is_litter
from keras_stream.storage.local import Storage, storage_for
from keras_stream.storage.paths import PathTable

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


KINDS = {"images": IMAGE_FILES, "audio": AUDIO_FILES, "arrays": ARRAY_FILES}
ANY_FILE = FileKind("file", tuple(itertools.chain(*(kind.extensions for kind in KINDS.values()))))
_NAMES_LOOKED_AT = 200
_HEADERS, _REMOTE_HEADERS = 500, 32
_TIFFS_DECODED = 5
_MOST_LAYOUT_FOLDERS = 8


class Looked(NamedTuple):
    """One file's number and size, and its header unless that cannot be read."""

    sample: int
    size: int
    header: Any


class Pairing(NamedTuple):
    """The arguments of `SegmentationSequence` that find the pairs."""

    images: str
    masks: str
    mask_suffix: str
    complete: bool


@dataclasses.dataclass
class FileSet:
    kind: str
    paths: PathTable
    labels: Labels | None
    _: dataclasses.KW_ONLY
    masks: PathTable | None = None
    pairing: Pairing | None = None
    verbose: bool = False

    @functools.cached_property
    def looked_at(self) -> list[Looked]:
        """A sample spread over all files."""
        storage, found = self.paths.storage, []
        indices = self.paths.spread(_REMOTE_HEADERS if storage.is_remote else _HEADERS)
        read: Any = {"images": describe, "audio": open_clip}.get(self.kind, lambda file: ())
        with progress_bar("Reading headers", "files", len(indices), self.verbose) as bar:
            for index in indices:
                size, header = 0, None
                with contextlib.suppress(*BAD_FILE), storage.open(self.paths[index]) as file:
                    size = file.seek(0, os.SEEK_END)
                    file.seek(0)
                    with contextlib.suppress(Exception):  # Parsers raise all kinds on damage.
                        header = read(file)
                found.append(Looked(index, size, header))
                bar.update(1)
        return found

    @property
    def headers(self) -> list[Any]:
        return [file.header for file in self.looked_at if file.header is not None]

    @functools.cached_property
    def needed(self) -> dict[str, Any]:
        """The options without which the files would not load."""
        needed: dict[str, Any] = {}
        if self.kind == "audio":
            rates = Counter(clip.rate for clip in self.headers)
            if len(rates) > 1:
                needed["sampling_rate"] = rates.most_common(1)[0][0]
            if len({clip.channels for clip in self.headers}) > 1:
                needed["mono"] = True
        elif self.kind == "images":
            tiffs = [it.sample for it in self.looked_at if it.header and it.header.format == "TIFF"]
            some = tiffs[:: 1 + len(tiffs) // _TIFFS_DECODED]
            if 2 * len(tiffs) > len(self.headers) and mostly_bands(map(self.paths.read, some)):
                needed["color_mode"] = None
        return needed

    def source(self, **options: Any) -> FileSource:
        options = {**self.needed, **options}
        if self.masks is not None:
            chosen = ImageOptions(**options)
            return SegmentationSource(self.paths, self.masks, chosen, None, None, None)
        if self.kind == "images":
            return ImageSource(self.paths, ImageOptions(**options), self.labels)
        if self.kind == "audio":
            return AudioSource(self.paths, AudioOptions(**options), self.labels)
        return ArrayFilesSource(self.paths, None, None, self.labels)


def mostly_bands(files: Iterable[bytes]) -> bool:
    """Whether most of these images have bands that are not colours, which no header says."""
    reader, votes = ImageReader(ImageOptions(), []), Counter[bool]()
    for content in files:
        with contextlib.suppress(*BAD_FILE):
            votes[reader.decode_upright(content).colour_bands] += 1
    return votes[False] > votes[True]


def kind_of(names: Iterable[str]) -> str | None:
    votes = Counter(
        kind
        for name in itertools.islice(names, _NAMES_LOOKED_AT)
        for kind, files in KINDS.items()
        if name.lower().endswith(files.extensions)
    )
    return max(votes, key=votes.__getitem__, default=None)


def _entries(storage: Storage, folder: str, most: int | None) -> tuple[list[str], list[str]]:
    """The files and the subfolders."""
    with storage.scan(folder) as found:
        listed = {
            e.name: e.is_dir() for e in itertools.islice(found, most) if not is_litter(e.name)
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


def _data_folders(storage: Storage, path: str, kinds: Container[str | None]) -> list[str]:
    """The subfolders that hold such files; none if so many must be classes."""
    folders = _entries(storage, path, 10_000)[1]
    return [
        name
        for name in (folders if len(folders) <= _MOST_LAYOUT_FOLDERS else ())
        if kind_of(_some_files(storage, storage.join(path, name))) in kinds
    ]


def _folder_kind(storage: Storage, path: str) -> str | None:
    if not storage.is_folder(path):
        return None
    names = list(itertools.islice(_some_files(storage, path), _NAMES_LOOKED_AT))
    return None if any(".tfrecord" in it and "/" not in it for it in names) else kind_of(names)


def find_splits(path: str, storage_options: Any = None) -> list[str]:
    """The paths of the subfolders, the one for training first, if they are splits."""
    storage = storage_for(path, storage_options)
    if _folder_kind(storage, path) is None:
        return []
    return [storage.join(path, name) for name in as_splits(_data_folders(storage, path, KINDS))]


def open_folder(
    path: str, verbose: bool = False, storage_options: Any = None, tolerant: bool = False
) -> FileSet | None:
    """`None` if `path` is no folder of images, audio or array files; it may then be shards.

    With `tolerant`, an image that lacks its mask is left out.
    """
    storage = storage_for(path, storage_options)
    if (kind := _folder_kind(storage, path)) is None:
        return None
    if kind == "images" and (pair := as_images_and_masks(_data_folders(storage, path, [kind]))):
        warn(f"The folders {some_of(pair)} in {path!r} are read as images and masks, not classes.")
        folders = [storage.join(path, name) for name in pair]
        return _open_pairs(folders, verbose, storage_options, tolerant)

    def index(labels: str | None) -> FileSet:
        found = index_folder(
            path, KINDS[kind], labels, "int", None, False, verbose, storage_options
        )
        return FileSet(kind, *found, verbose=verbose)

    files, folders = _entries(storage, path, None)
    loose = sum(name.lower().endswith(KINDS[kind].extensions) for name in files)
    if loose or not folders:
        everything = index(None)
        if 2 * loose >= len(everything.paths):  # A stray subfolder makes no class.
            return everything
    return index("inferred")


def _open_pairs(folders: list[str], verbose: bool, storage_options: Any, skip: bool) -> FileSet:
    images, masks = (
        Listing(folder, IMAGE_FILES, False, verbose, storage_options).flat() for folder in folders
    )
    suffix = mask_suffix(images, masks)
    paths, partners = pair_by_stem(images, masks, "", suffix, skip)
    pairing = Pairing(folders[0], folders[1], suffix, len(paths) == len(images) == len(masks))
    return FileSet("images", paths, None, masks=partners, pairing=pairing, verbose=verbose)


def open_table(
    path: str, path_column: str, label_columns: list[str], directory: str | None, tolerant: bool
) -> FileSet:
    """With `tolerant`, a missing file fails only when it is read."""
    table, beside = read_table(path, [path_column, *label_columns], None)
    paths = resolve_files(Column(table, path_column, beside), ANY_FILE, directory, tolerant, None)
    kind = kind_of(paths[index] for index in paths.spread(_NAMES_LOOKED_AT))
    if kind is None:
        raise ArgumentError(
            f"{os.path.basename(paths[0])!r} in {path!r} is no image, audio or array file."
        )
    reader, labels = LabelReader(table), None
    if label_columns:
        labels = (
            reader.several_columns(label_columns)
            if label_columns[1:]
            else reader.one_column(label_columns[0])
        )
    return FileSet(kind, paths, labels)
