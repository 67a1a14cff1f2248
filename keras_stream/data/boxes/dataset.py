"""What a set of images with boxes holds, and how it is stored in shards."""

import contextlib
import dataclasses
import functools
import re
from typing import Any

import numpy as np

from keras_stream._util.trees import Tree
from keras_stream.data.boxes import opening, records
from keras_stream.data.boxes.corners import extent
from keras_stream.data.boxes.source import USUAL_SIZE, BoxOptions, Detection, open_detection
from keras_stream.data.datasets.base import Size, StoredSample, spell_call, stored_image
from keras_stream.data.datasets.files import ImageFiles, ranges
from keras_stream.errors import ArgumentError, MissingFileError
from keras_stream.source import Reading, Source
from keras_stream.storage.choice import storage_for

_COCO_LISTS = [re.compile(rb'"%b"\s*:\s*\[' % it) for it in (b"images", b"categories")]


def has_annotations(path: str, storage_options: Any = None) -> bool:
    """For a folder, only Pascal VOC files count. The other kinds are named by their file."""
    storage = storage_for(path, storage_options)
    with contextlib.suppress(ArgumentError, MissingFileError):
        kind, found = opening.kind_of(storage, path)
        if kind == opening.VOC:
            first = next(it for it in storage.names_in(found) if it.lower().endswith(".xml"))
            return b"<annotation" in storage.read(storage.join(found, first))
        if kind == opening.COCO and found == path:
            with storage.open(path) as file:
                head = file.read(1 << 20)
            is_one_record = re.match(rb"(\xef\xbb\xbf)?\s*\{", head) and b"\n{" not in head
            return bool(is_one_record) and all(it.search(storage.read(path)) for it in _COCO_LISTS)
        return kind == opening.YOLO and storage.is_file(path)
    return False


@dataclasses.dataclass
class _AsRecords(Source):
    """The features of the Object Detection API, which `DetectionSequence` reads back."""

    boxes: Detection

    def __len__(self) -> int:
        return len(self.boxes)

    def key(self, index: int) -> str:
        return self.boxes.key(index)

    def signature(self) -> object:
        return self.boxes.signature()

    def close(self) -> None:
        self.boxes.close()

    def load(self, index: int, reading: Reading) -> Tree:
        pixels, corners, classes = self.boxes.load(index, reading)
        shares = (corners / extent(pixels.shape[:2])).astype(np.float32)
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
        self.class_names = {records.ID: ["background", *self._boxes.class_names]}

    def source(self, size: Size = None, whole: bool = False) -> Source:
        boxes: Detection = self._boxes.with_decoding({"image_size": size, **self.needed})
        return _AsRecords(boxes) if whole else boxes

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
