"""Tells whether a path holds annotations of boxes."""

import contextlib
import itertools
import re
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, DataError, MissingFileError, warn
from keras_stream.formats.boxes import yolo
from keras_stream.formats.tables import files_below
from keras_stream.sources.boxes import finding
from keras_stream.storage.choice import storage_for
from keras_stream.storage.local import Storage

_COCO_LISTS = [re.compile(rb'"%b"\s*:\s*\[' % name) for name in (b"images", b"categories")]
_FILES_TRIED = 20
_LARGEST_LABEL_FILE = 1 << 20


def has_annotations(path: str, storage_options: Any = None) -> bool:
    """True for a Pascal VOC or YOLO set, and for a COCO file that is named itself."""
    storage = storage_for(path, storage_options)
    with contextlib.suppress(ArgumentError, MissingFileError):
        kind, place = finding.kind_of(storage, path)
        if kind == finding.VOC:
            first = next(name for name in storage.names_in(place) if name.lower().endswith(".xml"))
            return b"<annotation" in storage.read(storage.join(place, first))
        if kind == finding.COCO and place == path:
            return _is_coco(storage, path)
        return kind == finding.YOLO and (storage.is_file(path) or _is_yolo(storage, place))
    return False


def warn_of_annotations(storage: Storage, folder: str) -> None:
    """Warn if a folder that is read as plain images has a file that describes boxes."""
    names = (name for name in storage.names_in(folder) if name.endswith((".json", ".yaml")))
    paths = (storage.join(folder, name) for name in itertools.islice(names, _FILES_TRIED))
    if found := [path for path in paths if _describes_boxes(storage, path)]:
        warn(f"{folder!r} is read without its boxes. To read them, name {some_of(found)}.")


def warn_of_other_subsets(storage: Storage, path: str) -> None:
    """Warn if a YOLO description has subsets beside the one that is read."""
    kind, place = finding.kind_of(storage, path)
    if kind != finding.YOLO or not storage.is_file(place):
        return
    subsets = yolo.describe(storage.read(place), place).subsets
    if others := [name for name, images in subsets.items() if images != subsets.get("train")]:
        warn(
            f"This is about the subset 'train' of {place!r}. For {some_of(others)}, name the "
            "folder of its labels."
        )


def _describes_boxes(storage: Storage, path: str) -> bool:
    return _is_coco(storage, path) if path.endswith(".json") else _is_yolo(storage, path)


def _is_yolo(storage: Storage, path: str) -> bool:
    """True if a description has subsets, or a folder has a text file of boxes near its start."""
    with contextlib.suppress(DataError):
        if storage.is_file(path):
            return bool(yolo.describe(storage.read(path), path).subsets)
        first = itertools.islice(files_below(storage, path), 10 * _FILES_TRIED)
        texts = (file for file in first if file.endswith(".txt"))
        small = (file for file in texts if storage.stamp(file)[0] < _LARGEST_LABEL_FILE)
        for file in itertools.islice(small, _FILES_TRIED):
            if len(yolo.parse(storage.read(file), file, None, False).classes):
                return True
    return False


def _is_coco(storage: Storage, path: str) -> bool:
    with storage.open(path) as file:
        head = file.read(1 << 20)
    if not re.match(rb"(\xef\xbb\xbf)?\s*\{", head) or b"\n{" in head:  # It is not one record.
        return False
    content = storage.read(path)
    return all(pattern.search(content) for pattern in _COCO_LISTS)
