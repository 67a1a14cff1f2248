"""What a set of images with boxes holds, and how it is stored in shards."""

import contextlib
import dataclasses
import functools
import itertools
import re
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Tree
from keras_stream.data.boxes import opening, records, yolo
from keras_stream.data.boxes.corners import extent, to_corners
from keras_stream.data.boxes.source import USUAL_SIZE, BoxOptions, Detection, open_detection
from keras_stream.data.datasets.base import Size, StoredSample, spell_call, stored_image
from keras_stream.data.datasets.files import ImageFiles, ranges
from keras_stream.data.tables.opening import files_below
from keras_stream.errors import ArgumentError, DataError, MissingFileError, warn
from keras_stream.source import Reading, Source
from keras_stream.storage.choice import storage_for
from keras_stream.storage.local import Storage

_COCO_LISTS = [re.compile(rb'"%b"\s*:\s*\[' % it) for it in (b"images", b"categories")]
_TEXTS_TRIED, _LARGEST_LABEL_FILE = 20, 1 << 20


def has_annotations(path: str, storage_options: Any = None) -> bool:
    """A COCO file counts only where it is named itself."""
    storage = storage_for(path, storage_options)
    with contextlib.suppress(ArgumentError, MissingFileError):
        kind, found = opening.kind_of(storage, path)
        if kind == opening.VOC:
            first = next(it for it in storage.names_in(found) if it.lower().endswith(".xml"))
            return b"<annotation" in storage.read(storage.join(found, first))
        if kind == opening.COCO and found == path:
            return _is_coco(storage, path)
        return kind == opening.YOLO and (storage.is_file(path) or _is_yolo(storage, found))
    return False


def _is_yolo(storage: Storage, path: str) -> bool:
    """Whether a description has subsets, or a folder has a text file of boxes near its start."""
    with contextlib.suppress(DataError):
        if storage.is_file(path):
            return bool(yolo.describe(storage.read(path), path).subsets)
        first = itertools.islice(files_below(storage, path), 10 * _TEXTS_TRIED)
        texts = (it for it in first if it.endswith(".txt"))
        small = (it for it in texts if storage.stamp(it)[0] < _LARGEST_LABEL_FILE)
        some = itertools.islice(small, _TEXTS_TRIED)
        return any(len(yolo.parse(storage.read(it), it, None, False).classes) for it in some)
    return False


def warn_of_annotations(storage: Storage, folder: str) -> None:
    """For a folder that is read as plain images."""
    names = (it for it in storage.names_in(folder) if it.endswith((".json", ".yaml")))
    paths = (storage.join(folder, it) for it in itertools.islice(names, _TEXTS_TRIED))
    if found := [it for it in paths if _describes_boxes(storage, it)]:
        warn(f"{folder!r} is read without its boxes. To read them, name {some_of(found)}.")


def _describes_boxes(storage: Storage, path: str) -> bool:
    return _is_coco(storage, path) if path.endswith(".json") else _is_yolo(storage, path)


def _is_coco(storage: Storage, path: str) -> bool:
    with storage.open(path) as file:
        head = file.read(1 << 20)
    if not re.match(rb"(\xef\xbb\xbf)?\s*\{", head) or b"\n{" in head:  # It is not one record.
        return False
    content = storage.read(path)
    return all(it.search(content) for it in _COCO_LISTS)


@dataclasses.dataclass
class AsRecords(Source):
    """The features of the Object Detection API, which `DetectionSequence` reads back."""

    boxes: Detection

    @property
    def names(self) -> dict[str, list[str]]:
        return {records.ID: ["background", *self.boxes.class_names]}

    def __len__(self) -> int:
        return len(self.boxes)

    def key(self, index: int) -> str:
        return self.boxes.key(index)

    def signature(self) -> object:
        return self.boxes.signature()

    def close(self) -> None:
        self.boxes.close()

    def load(self, index: int, reading: Reading) -> Tree:
        pixels, boxes, classes = self.boxes.load(index, reading)
        size = pixels.shape[:2]
        shares = (to_corners(boxes, self.boxes.role, size) / extent(size)).astype(np.float32)
        return {
            records.IMAGE: self.boxes.content(index),
            **dict(zip(records.SIZE, map(np.int64, pixels.shape), strict=False)),
            **dict(zip(records.CORNERS, shares.T.copy(), strict=True)),
            records.ID: classes.astype(np.int64) + 1,
        }


class BoxFiles(ImageFiles):
    """Images, each with its boxes."""

    def __init__(self, path: str, images: str | None, tolerant: bool, storage_options: Any) -> None:
        options = BoxOptions(images, storage_options=storage_options, tolerant=tolerant)
        opened: Any = open_detection([path], options, {}, None)  # type: ignore[arg-type]
        self._boxes = opened
        call = functools.partial(spell_call, "DetectionSequence", path, *filter(None, [images]))
        super().__init__(path, "boxes", opened.paths, None, call, verbose=True)
        self.class_names = AsRecords(opened).names
        storage = storage_for(path, storage_options)
        kind, found = opening.kind_of(storage, path)
        if kind == opening.YOLO and storage.is_file(found):
            subsets = yolo.describe(storage.read(found), found).subsets
            if others := [name for name, it in subsets.items() if it != subsets.get("train")]:
                warn(
                    f"This is about the subset 'train' of {found!r}. For {some_of(others)}, name "
                    "the folder of its labels."
                )

    def source(self, size: Size = None, whole: bool = False) -> Source:
        boxes: Detection = self._boxes.with_decoding({"image_size": size, **self.needed})
        return AsRecords(boxes) if whole else boxes

    def image_size(self, asked: Size = None) -> Size:
        return asked or USUAL_SIZE

    def image_files(self, index: int) -> dict[str, Any]:
        return {}

    def stored(self, index: int) -> StoredSample:
        pixels, form = stored_image(content := self.read(index))
        _, corners, classes = self._plain.load(index, Reading())
        y = {"boxes": np.column_stack([corners.round(), classes])}
        return StoredSample({"": [content]}, y, [pixels], form)

    def _class_counts(self) -> dict[str, int]:
        names = self._boxes.class_names
        counts = np.bincount(self._boxes.annotations.classes, minlength=len(names))
        return dict(zip(names, counts.tolist(), strict=True))

    def describe(self) -> dict[str, Any]:
        report, counts = super().describe(), self._boxes.annotations.counts
        report["ranges"] |= ranges(**{"boxes an image": counts.tolist()})
        return report | {"annotations": self._boxes.kind, "boxes": int(counts.sum())}
