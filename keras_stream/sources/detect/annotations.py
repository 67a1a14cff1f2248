"""Tells whether a path holds annotations of boxes."""

import contextlib
import itertools
import re
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, DataError, MissingFileError, warn
from keras_stream.formats.boxes import fiftyone, yolo, yolo_rows
from keras_stream.formats.table_files import files_below
from keras_stream.sources.boxes import finding
from keras_stream.storage.choice import storage_for
from keras_stream.storage.local import Storage

_COCO_LISTS = [re.compile(rb'"%b"\s*:\s*\[' % name) for name in (b"images", b"categories")]
_FIFTYONE_BOX = re.compile(rb'"bounding_box"\s*:\s*\[')
_FIFTYONE_LABELS = re.compile(rb'"labels"\s*:\s*\{')
_COCO_SHAPES = {
    "masks": re.compile(rb'"segmentation"\s*:\s*(?:\{|\[[\s[]*(?:-?[\d.]+[\s,]+){5}-?\d)'),
    "keypoints": re.compile(rb'"keypoints"\s*:\s*\[\s*-?\d'),
}
_FILES_TRIED = 20
_LARGEST_LABEL_FILE = 1 << 20


def has_annotations(path: str, storage_options: Any = None) -> bool:
    """True for a Pascal VOC, YOLO or FiftyOne set, and for a COCO file that is named itself."""
    storage = storage_for(path, storage_options)
    with contextlib.suppress(ArgumentError, MissingFileError):
        kind, place = finding.kind_of(storage, path)
        if kind == finding.VOC:
            beside = (storage.join(place, name) for name in storage.names_in(place))
            files = itertools.chain(beside, files_below(storage, place))
            first = next((file for file in files if file.lower().endswith(".xml")), None)
            # Without its zeros, UTF-16 has the same bytes.
            return bool(first) and b"<annotation" in storage.read(str(first)).replace(b"\0", b"")
        if kind == finding.COCO and (place == path or place.endswith(fiftyone.LABELS_FILE)):
            return _is_json_set(storage, place)
        return kind == finding.YOLO and (storage.is_file(path) or _is_yolo(storage, place))
    return False


def possible_shapes(storage: Storage, path: str) -> list[str]:
    """Which of "masks" and "keypoints" the annotations may have. Only reading them all tells."""
    kind, place = finding.kind_of(storage, path)
    if kind == finding.COCO:
        content = storage.read(place)
        return [name for name, pattern in _COCO_SHAPES.items() if pattern.search(content)]
    return list(_COCO_SHAPES) if kind == finding.YOLO else []


def warn_of_annotations(storage: Storage, folder: str) -> None:
    """Warn if a folder that is read as plain images has a file that describes boxes."""
    names = (name for name in storage.names_in(folder) if name.endswith((".json", ".yaml", ".yml")))
    paths = (storage.join(folder, name) for name in itertools.islice(names, _FILES_TRIED))
    if found := [path for path in paths if _describes_boxes(storage, path)]:
        warn(f"{folder!r} is read without its boxes. To read them, name {some_of(found)}.")


def warn_of_other_subsets(storage: Storage, path: str) -> None:
    """Warn if a YOLO description has subsets beside the one that is read."""
    kind, place = finding.kind_of(storage, path)
    if kind != finding.YOLO or not storage.is_file(place):
        return
    facts = yolo.describe(storage.read(place), place)
    read = facts.subsets.get(facts.usual_subset)
    if others := [name for name, images in facts.subsets.items() if images != read]:
        warn(
            f"This is about the subset 'train' of {place!r}. For {some_of(others)}, name the "
            "folder of its labels."
        )


def _describes_boxes(storage: Storage, path: str) -> bool:
    return _is_json_set(storage, path) if path.endswith(".json") else _is_yolo(storage, path)


def _is_yolo(storage: Storage, path: str) -> bool:
    """True if a description has subsets, or a folder has a text file of boxes near its start."""
    with contextlib.suppress(DataError):
        if storage.is_file(path):
            return bool(yolo.describe(storage.read(path), path).subsets)
        first = itertools.islice(files_below(storage, path), 10 * _FILES_TRIED)
        texts = (file for file in first if file.endswith(".txt"))
        small = (file for file in texts if storage.stamp(file)[0] < _LARGEST_LABEL_FILE)
        for file in itertools.islice(small, _FILES_TRIED):
            if yolo_rows.has_boxes(storage.read(file)):
                return True
    return False


def _is_json_set(storage: Storage, path: str) -> bool:
    with storage.open(path) as file:
        head = file.read(1 << 20)
    if not re.match(rb"(\xef\xbb\xbf)?\s*\{", head) or b"\n{" in head:  # It is not one record.
        return False
    content = storage.read(path)
    kinds = (_COCO_LISTS, (_FIFTYONE_LABELS, _FIFTYONE_BOX))
    return any(all(pattern.search(content) for pattern in kind) for kind in kinds)
