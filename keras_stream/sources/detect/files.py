"""The calls for a file per sample: a folder, a pattern, a table of files, or boxes."""

import contextlib
import dataclasses
import glob
import os
import warnings
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, cast

from keras_stream._util.checks import some_of
from keras_stream._util.progress import progress_bar
from keras_stream.errors import BAD_FILE, ArgumentError, DataError, MissingFileError, warn
from keras_stream.loader.parent.options import Options
from keras_stream.media.audio.clips import open_clip
from keras_stream.media.image.decoding import describe
from keras_stream.media.image.options import ImageOptions, size_facts
from keras_stream.scene import is_huge_grid
from keras_stream.sources.arrays.opener import ArrayFiles
from keras_stream.sources.boxes.source import USUAL_SIZE, Detection
from keras_stream.sources.detect import layouts
from keras_stream.sources.detect.annotations import (
    has_annotations,
    possible_shapes,
    warn_of_annotations,
    warn_of_other_subsets,
)
from keras_stream.sources.detect.call import Call, Expression, OpenCall, RunOptions
from keras_stream.sources.detect.found import (
    USUAL_IMAGE_SIZE,
    Found,
    Hints,
    Layout,
    Size,
    given,
    one_or_list,
)
from keras_stream.sources.detect.layouts import (
    ARRAYS,
    AUDIO,
    IMAGES,
    KINDS,
    SCANS,
    VIDEO,
    SampleKind,
)
from keras_stream.sources.detect.scan_files import dicom_among
from keras_stream.sources.detect.scans import challenge_folders, open_scans
from keras_stream.sources.detect.stored import (
    TIFFS_DECODED,
    options_for_bands,
    options_for_clips,
    run_with_any_clips,
)
from keras_stream.sources.files.list_opener import open_from_table, open_list
from keras_stream.sources.files.source import FileSource
from keras_stream.sources.opened import Opened
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import Listing
from keras_stream.storage.local import WILDCARD, Storage
from keras_stream.storage.paths import PathTable
from keras_stream.storage.rasters import extent_of
from keras_stream.storage.split_names import SplitOfClasses

MANY_HEADERS, FEW_HEADERS = 500, 32
_MOST_WITHOUT_SHAPES = 0.1
"""The share of images with unsound masks or keypoints, above which a set counts as one of boxes."""


class Headers(NamedTuple):
    """What the starts of some files say."""

    sizes: list[int]
    """The bytes of each file that was looked at."""
    by_index: dict[int, Any]
    """The header of each one that is readable."""


@dataclasses.dataclass(frozen=True)
class FoundFiles(Found):
    """Files that are each one sample."""

    sample_kind: SampleKind
    headers: Headers | None
    """For images and audio, whose options follow from them."""
    mask_folder: str | None = None
    huge: frozenset[int] = frozenset()
    """Those of the images with a header that are too large to be decoded whole."""

    @property
    def paths(self) -> PathTable:
        return _paths_of(self.whole)


def _paths_of(opened: OpenCall) -> PathTable:
    return cast(FileSource, opened.source).paths


def read_headers(
    paths: PathTable, read: Callable[[BinaryIO], Any], verbose: bool, most: int = MANY_HEADERS
) -> Headers:
    """Look at files from all over the list."""
    headers = Headers([], {})
    indices = paths.spread(FEW_HEADERS if paths.storage.is_remote else most)
    with progress_bar("Reading headers", "files", len(indices), verbose) as bar:
        for index in indices:
            size = 0
            with contextlib.suppress(*BAD_FILE), paths.storage.open(paths[index]) as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(0)
                with contextlib.suppress(Exception):  # Parsers raise all kinds on damage.
                    headers.by_index[index] = read(file)
            headers.sizes.append(size)
            bar.update(1)
    return headers


def _run(call: Call, kind: SampleKind, options: RunOptions) -> OpenCall:
    """Run a call. Images keep their stored size, but the frames of videos never do."""
    if kind is IMAGES:
        call = call.with_options(image_size=None)
    elif kind is VIDEO:
        call = call.with_options(image_size=USUAL_IMAGE_SIZE)
    return run_with_any_clips(call, options)


def _found(
    path: str, layout: Layout, kind: SampleKind, opened: OpenCall, options: RunOptions
) -> FoundFiles:
    """Add the options that the headers of the files call for."""
    paths, headers = _paths_of(opened), None
    huge: frozenset[int] = frozenset()
    size: Size | None = USUAL_IMAGE_SIZE if kind is VIDEO else None
    if kind is IMAGES:
        headers = read_headers(paths, describe, options.verbose)
        shared_size, _ = size_facts(list(headers.by_index.values()), ImageOptions())
        sizes = {index: (own.height, own.width) for index, own in headers.by_index.items()}
        huge = frozenset(index for index in sizes if is_huge_grid(sizes[index]))
        size = None if huge else shared_size or USUAL_IMAGE_SIZE
        tiffs = [index for index, header in headers.by_index.items() if header.format == "TIFF"]
        if 2 * len(tiffs) > len(headers.by_index):
            some = (
                extent_of(paths.storage, paths[index]) if index in huge else paths.read(index)
                for index in tiffs[:: 1 + len(tiffs) // TIFFS_DECODED]
            )
            opened = opened.with_decoding(**options_for_bands(some))
    elif kind is AUDIO:
        headers = read_headers(paths, open_clip, options.verbose)
        forms = [(clip.rate, clip.channels) for clip in headers.by_index.values()]
        opened = opened.with_decoding(**options_for_clips(forms))
    return FoundFiles(
        path, kind.name, layout, options, opened, kind, headers, huge=huge, usual_size=size
    )


def detect_folder(path: str, hints: Hints, options: RunOptions) -> FoundFiles | None:
    """The call for a folder of a file per sample or for annotations, if the path is either."""
    storage = storage_for(path, options.storage_options)
    path = layouts.within_archive(storage, path)
    kind = layouts.kind_of_folder(storage, path)
    if kind is SCANS:
        opened, mask_folder = open_scans(storage, path, options)
        found = _found(path, Layout.FOLDER, kind, opened, options)
        return dataclasses.replace(found, mask_folder=mask_folder)
    if kind is IMAGES and (pair := layouts.paired_folders(storage, path, kind)):
        warn(f"The folders {some_of(pair)} in {path!r} are read as images and masks, not classes.")
        images, masks = (storage.join(path, name) for name in pair)
        return _detect_pairs(path, images, masks, options)
    if kind is IMAGES and (flat_set := challenge_folders(storage, path)) and flat_set[1]:
        return _detect_pairs(path, flat_set[0], flat_set[1], options)
    if kind is IMAGES and (masks_beside := layouts.masks_beside(storage, path, kind)):
        return _detect_pairs(path, path, masks_beside, options)
    if has_annotations(path, options.storage_options):
        return _detect_boxes(storage, path, hints.directory, options)
    if kind is None:
        return None
    if kind is IMAGES:
        warn_of_annotations(storage, path)

    call = Call.of(kind.folder_sequence, path)
    # Array files have no labels by default, and the other kinds have those of their folders.
    unlabelled = call if kind is ARRAYS else call.with_options(labels=None)
    labelled = call.with_options(labels="inferred") if kind is ARRAYS else call
    files, folders = layouts.files_and_folders(storage, path, None)
    loose = sum(name.lower().endswith(kind.files.endings) for name in files)
    if kind is IMAGES and not loose:  # DICOM files may have no ending.
        loose = len(dicom_among(storage, [storage.join(path, name) for name in files]))
    if (loose or not folders) and not isinstance(path, SplitOfClasses):
        opened = _run(unlabelled, kind, options)
        if not folders or 2 * loose >= len(opened.source):  # A stray subfolder makes no class.
            return _found(path, Layout.FOLDER, kind, opened, options)
    return _found(path, Layout.FOLDER, kind, _run(labelled, kind, options), options)


def _detect_pairs(path: str, images: str, masks: str, options: RunOptions) -> FoundFiles:
    stems = _stems_in(images, options), _stems_in(masks, options)
    suffixes = given(mask_suffix=layouts.mask_suffix(*stems))
    suffixes = suffixes or given(image_suffix=layouts.mask_suffix(*stems[::-1]))
    call = Call.of("SegmentationSequence", images, masks, **suffixes)
    found = _found(path, Layout.FOLDER, IMAGES, _run(call, IMAGES, options), options)
    return dataclasses.replace(found, mask_folder=masks)


def _stems_in(folder: str, options: RunOptions) -> set[str]:
    paths = Listing(
        folder, IMAGES.files, True, options.verbose, options.storage_options, True
    ).flat()
    return {os.path.splitext(os.path.basename(path))[0] for path in paths.all()}


def _detect_boxes(
    storage: Storage, path: str, images: str | None, options: RunOptions
) -> FoundFiles:
    arguments = [path] if images is None else [path, images]
    opened = _run(Call.of("DetectionSequence", *arguments), IMAGES, options)
    for name in possible_shapes(storage, path):
        opened = _with_shapes(opened, name, options)
    warn_of_other_subsets(storage, path)
    found = _found(path, Layout.BOXES, IMAGES, opened, options)
    return dataclasses.replace(found, usual_size=USUAL_SIZE)


def _with_shapes(opened: OpenCall, name: str, options: RunOptions) -> OpenCall:
    """The call with "masks" or "keypoints" too, unless that would lose many of the images."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The first run has given them.
            richer = opened.call.with_options(**{name: True}).run(options)
    except (DataError, ArgumentError):
        return opened
    before, after = (cast(Detection, own.source).annotations for own in (opened, richer))
    lost = len(after.problems) - len(before.problems)
    if len(after.classes) and lost <= max(1, _MOST_WITHOUT_SHAPES * len(richer.source)):
        return richer
    if lost:
        warn(f"The {name} are not read, since {lost:,} images lack some or have unsound ones.")
    return opened


def detect_table_of_files(path: str, hints: Hints, options: RunOptions) -> FoundFiles:
    arguments = [path, hints.path_column]
    if hints.label_column:
        arguments.append(one_or_list(hints.label_column))
    keywords = given(directory=hints.directory, label_mode=hints.label_mode)

    def run(kind: SampleKind) -> OpenCall:
        if kind is ARRAYS:
            call = Call(kind.folder_sequence, tuple(arguments), keywords, _open_table_of_arrays)
        else:
            call = Call.of(f"{kind.list_sequence}.from_table", *arguments, **keywords)
        return _run(call, kind, options)

    # The names may lack their extensions, so only a sequence of the right kind finds the files.
    errors = []
    for tried in KINDS:
        try:
            opened = run(tried)
        except MissingFileError as error:
            errors.append(error)
            continue
        paths = _paths_of(opened)
        kind = layouts.kind_by_names(paths[at] for at in paths.spread(layouts.NAMES_LOOKED_AT))
        if kind is None:
            raise ArgumentError(
                f"{os.path.basename(paths[0])!r} in {path!r} is no image, audio, video or array "
                "file."
            )
        opened = opened if kind is tried else run(kind)
        return _found(path, Layout.TABLE_OF_FILES, kind, opened, options)
    raise errors[0]


def _open_table_of_arrays(*arguments: Any, **options: Any) -> Opened[Any]:
    """What `from_table` would do for array files, whose sequence has no such method."""

    def open_arrays(paths: Any, labels: Any, **options: Any) -> Opened[Any]:
        checked = Options(on_error=options.get("on_error", Options.on_error))
        return open_list(ArrayFiles(None, None), paths, labels, options, checked)

    return open_from_table(open_arrays, *arguments, **options)


def detect_pattern(path: str, options: RunOptions) -> FoundFiles | None:
    """The call for one file or a pattern of files, if those are a sample each."""
    storage = storage_for(path, options.storage_options)
    if storage.is_file(path):
        matches = [path]
    elif WILDCARD.search(path) and not storage.is_folder(path):
        matches = sorted(storage.glob(path))
    else:
        return None
    if (kind := layouts.kind_of_files(storage, matches)) is None:
        return None
    if kind is SCANS:
        opened = Call.of(kind.folder_sequence, path).run(options)
        return _found(path, Layout.LIST, kind, opened, options)
    dicom = set(dicom_among(storage, matches))
    unnamed = (name for name in matches if not name.lower().endswith(kind.files.endings))
    if others := [name for name in unnamed if name not in dicom]:
        raise ArgumentError(
            f"{path!r} matches {kind.files.noun}s, but also {some_of(others)}. "
            "Narrow the pattern, or name the folder."
        )
    if kind.list_sequence is None:  # The other sequence then takes a pattern.
        call = Call.of(kind.folder_sequence, path)
    else:
        call = Call.of(kind.list_sequence, _as_argument(path, matches, storage))
    return _found(path, Layout.LIST, kind, _run(call, kind, options), options)


def _as_argument(pattern: str, matches: list[str], storage: Storage) -> list[str] | Expression:
    """The files of a pattern, with the code that lists them if Python's `glob` can."""
    if matches == [pattern]:
        return matches
    if not storage.is_remote and sorted(glob.glob(pattern, recursive=True)) == matches:
        return Expression(matches, f"sorted(glob.glob({pattern!r}, recursive=True))", "glob")
    return Expression(matches, None)
